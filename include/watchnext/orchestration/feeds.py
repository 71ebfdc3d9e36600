"""The feeds that an Airflow runs, and the ids of their DAGs. DAG parsing reads only the settings files."""

from collections.abc import Collection
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import Asset

from watchnext.data.days import get_day_of
from watchnext.errors import InputError
from watchnext.orchestration.project import SETTINGS_DIRECTORY
from watchnext.settings import Settings
from watchnext.workspace import Workspace

FEED_TAG = "feed:"
CUSTOM_SETTINGS_TAG = "settings:custom"


def load_feeds(dag_file: str) -> list[Workspace]:
    """One workspace per TOML file in SETTINGS_DIRECTORY, or that of WATCHNEXT_CONFIG if there is none."""
    directory = Path(dag_file).parent / SETTINGS_DIRECTORY
    workspaces = [Workspace.open(file) for file in sorted(directory.glob("*.toml"))] or [Workspace.open()]
    if len({workspace.settings.feed for workspace in workspaces}) < len(workspaces):
        raise InputError(f"Two settings files in {directory} name the same feed. Give each its own `feed`.")
    return workspaces


def build_dag_tags(settings: Settings) -> list[str]:
    return ["watchnext", FEED_TAG + settings.feed, *([CUSTOM_SETTINGS_TAG] if settings != Settings() else [])]


def find_workspace(dag_file: str, tags: Collection[str]) -> Workspace:
    """The workspace of the DAG with these tags. A host without its settings file must not fall back to the defaults."""
    feed = next(tag.removeprefix(FEED_TAG) for tag in tags if tag.startswith(FEED_TAG))
    for workspace in load_feeds(dag_file):
        if workspace.settings.feed == feed and (CUSTOM_SETTINGS_TAG not in tags or workspace.settings != Settings()):
            return workspace
    raise InputError(
        f"This Airflow component cannot see the settings of feed {feed}. Give it the {SETTINGS_DIRECTORY} directory "
        "beside the DAG files, or WATCHNEXT_CONFIG, as the DAG processor has them."
    )


def get_dag_workspace(dag: Any) -> Workspace:
    return find_workspace(dag.fileloc, dag.tags)


def get_dag_id(kind: str, settings: Settings) -> str:
    return f"watchnext_{kind}" + ("" if settings.feed == "default" else f"_{settings.feed}")


def get_lists_asset(settings: Settings) -> Asset:
    """Updated whenever a feed's live lists are replaced."""
    return Asset(name=f"watchnext_lists_{settings.feed}", uri=f"watchnext://{settings.feed}/lists")


def get_run_day(dag_run: Any, settings: Settings) -> date:
    """The `day` parameter, or else the data interval's day. A manual run with neither runs yesterday."""
    if requested_day := (dag_run.conf or {}).get("day"):
        return date.fromisoformat(requested_day)
    if dag_run.data_interval_start:
        return get_day_of(dag_run.data_interval_start.timestamp(), settings.timezone)
    return get_day_of(dag_run.run_after.timestamp(), settings.timezone) - timedelta(days=1)
