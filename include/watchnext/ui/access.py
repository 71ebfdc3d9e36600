"""What the pages ask of Airflow: who is visiting, which feeds they may read, and which day a DAG run was for."""

from dataclasses import dataclass
from typing import Annotated, Literal

import sqlalchemy as sa
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models.dag import DagModel, DagTag
from airflow.models.dagrun import DagRun
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState
from fastapi import Depends, HTTPException

from watchnext.orchestration.feeds import FEED_TAG, find_workspace, get_dag_id, get_run_day
from watchnext.settings import Settings
from watchnext.ui.links import Links
from watchnext.ui.plugin import AIRFLOW_PATH
from watchnext.workspace import Workspace

_DAG_KINDS = "daily", "promote", "experiment", "deliver"
_workspaces: dict[str, Workspace] = {}  # by feed, each with its pool of connections


@dataclass(frozen=True)
class FeedContext:
    workspace: Workspace
    links: Links


def list_readable_feeds(user: GetUserDep) -> dict[str, str]:
    """The DAG file of each feed whose daily DAG the visitor may read."""
    query = (
        sa.select(DagModel.dag_id, DagModel.fileloc, DagTag.name)
        .join(DagTag, DagTag.dag_id == DagModel.dag_id)
        .where(DagTag.name.startswith(FEED_TAG), DagModel.dag_id.startswith(_get_feed_dag_id("daily", "default")))
        .where(~DagModel.is_stale)
        .order_by(DagModel.dag_id)
    )
    with create_session() as session:
        rows = session.execute(query).all()
    readable = {
        feed: str(file)
        for dag, file, tag in rows
        if dag == _get_feed_dag_id("daily", feed := tag.removeprefix(FEED_TAG)) and _is_authorized("GET", dag, user)
    }
    if not readable:
        raise HTTPException(403, "Airflow has no watchnext daily DAG that you may read. If it is new, try again soon.")
    return readable


ReadableFeeds = Annotated[dict[str, str], Depends(list_readable_feeds)]


def open_feed(feed: str, readable: ReadableFeeds) -> FeedContext:
    if feed not in readable:
        raise HTTPException(403, "There is no such feed, or you may not read its daily DAG.")
    with create_session() as session:
        tags = session.scalars(sa.select(DagTag.name).where(DagTag.dag_id == _get_feed_dag_id("daily", feed))).all()
    workspace = find_workspace(readable[feed], tags)
    if _workspaces.get(feed) != workspace:
        _workspaces[feed] = workspace
    dag_ids = {kind: _get_feed_dag_id(kind, feed) for kind in _DAG_KINDS}
    return FeedContext(_workspaces[feed], Links(AIRFLOW_PATH, feed, dag_ids, list(readable)))


def require_user_data_access(feed: str, user: GetUserDep) -> None:
    """Watch histories are personal data, so the read permission that every viewer role has is not sufficient."""
    if not _is_authorized("PUT", dag := _get_feed_dag_id("daily", feed), user):
        raise HTTPException(403, f"A user's list and watch history require permission to edit the DAG {dag}.")


def list_active_dag_run_ids(feed: str) -> set[str]:
    """The daily DAG's runs that are queued or running."""
    query = sa.select(DagRun.run_id).where(DagRun.dag_id == _get_feed_dag_id("daily", feed))
    with create_session() as session:
        return set(session.scalars(query.where(DagRun.state.in_([DagRunState.QUEUED, DagRunState.RUNNING]))))


def get_dag_page_url(dag: str, run_id: str | None, readable: dict[str, str]) -> str:
    """The page of a daily run, of the experiment, or otherwise the overview."""
    with create_session() as session:
        tags = session.scalars(sa.select(DagTag.name).where(DagTag.dag_id == dag, DagTag.name.startswith(FEED_TAG)))
        context = open_feed(next(iter(tags), "").removeprefix(FEED_TAG), readable)
        links = context.links
        if dag == links.dags["experiment"]:
            return links.get_page_url("experiment")
        run = session.scalar(sa.select(DagRun).where(DagRun.dag_id == dag, DagRun.run_id == run_id))
        if run is None or dag != links.dags["daily"]:
            return links.get_overview_url()
        return links.get_page_url("run", day=get_run_day(run, context.workspace.settings), run_id=run_id)


def _is_authorized(method: Literal["GET", "PUT"], dag: str, user: GetUserDep) -> bool:
    details = DagDetails(id=dag, team_name=DagModel.get_team_name(dag))
    return get_auth_manager().is_authorized_dag(method=method, details=details, user=user)


def _get_feed_dag_id(kind: str, feed: str) -> str:
    return get_dag_id(kind, Settings.model_construct(feed=feed))
