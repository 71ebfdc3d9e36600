"""A DAG's trigger form, filled in and with its effects stated. Airflow cannot fill its own from a link.

The browser sends it to Airflow's API as the visitor, so Airflow's permissions and audit log apply.
"""

from collections.abc import Collection
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from watchnext.errors import InputError
from watchnext.registry import attempts, live
from watchnext.registry.database import Transaction
from watchnext.settings import Settings
from watchnext.tasks import admin, previews
from watchnext.ui.links import Links
from watchnext.ui.rendering import render_template
from watchnext.workspace import Workspace

QueryText = Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")]  # PostgreSQL rejects NUL in text

_WAITING_RUN_EFFECT = (
    "The waiting run continues: it runs the day again once the source is complete, or times out. "
    "To stop it, mark it as failed in Airflow."
)


class FormRequest(BaseModel):
    action: Literal["promote", "rollback", "unpin", "accept", "block", "run"]
    version: int | None = Field(None, ge=1)
    day: date | None = None
    checks: list[QueryText] | None = None
    videos: list[QueryText] | None = None
    wait: bool = True


def render_form_page(
    workspace: Workspace, links: Links, request: FormRequest, active_dag_run_ids: Collection[str] | None = None
) -> str:
    with workspace.registry.read() as db:
        try:
            preview, conf = _prepare_action(db, workspace.settings, request, active_dag_run_ids)
        except InputError as error:
            return render_template("form_unavailable.html", links=links, reason=str(error))
        state = live.get_live_state(db)
    dag_kind = "daily" if request.action == "run" else "promote"
    return render_template("form.html", links=links, preview=preview, dag_kind=dag_kind, conf=conf, live=state)


def get_run_progress(workspace: Workspace, links: Links, dag_run_id: str) -> dict[str, str]:
    """The state of a daily DAG run, for the form that started it."""
    with workspace.registry.read() as db:
        matches = [attempt for attempt in attempts.list_attempts(db) if attempt.dag_run_id == dag_run_id]
    if not matches:
        return {"state": "queued", "message": "The day's run is queued…"}
    attempt = matches[-1]
    if attempt.error:
        message = f"{attempt.day} failed at {attempt.task_id}: {attempt.error}"
    elif attempt.verdict:
        message = f"{attempt.day} ended as {attempt.verdict}. {attempt.summary}"
    else:
        message = f"{attempt.day} is {attempt.state}: {attempt.task_id}…"
    return {"state": attempt.state, "message": message, "url": links.get_run_url(attempt.day, attempt.key)}


def _prepare_action(
    db: Transaction, settings: Settings, request: FormRequest, active_dag_run_ids: Collection[str] | None
) -> tuple[previews.Preview, dict[str, Any]]:
    """The effects, and the configuration of the DAG run."""
    conf = {"action": request.action, "state_token": admin.compute_state_token(db)}
    match request.action:
        case "promote" if request.version:
            return previews.preview_promotion(db, request.version), conf | {"version": request.version}
        case "rollback":
            version = admin.select_rollback_target(db, request.version)[0].version
            return previews.preview_rollback(db, version), conf | {"version": version}
        case "unpin":
            return previews.preview_unpin(db), conf
        case "block":
            return previews.preview_block(db, request.videos or []), {"action": "block", "videos": request.videos}
        case "accept" if request.day:
            preview = previews.preview_acceptance(db, settings, request.checks or [], request.day)
            state_token = admin.compute_state_token(db, request.day)
            return preview, conf | {"day": str(request.day), "checks": request.checks, "state_token": state_token}
        case "run" if request.day:
            states = {attempt.state for attempt in attempts.list_attempts(db, request.day, active_dag_run_ids)}
            if "running" in states or ("waiting" in states and request.wait):
                raise InputError(f"A run of {request.day} is in progress already.")
            preview = previews.preview_run(db, request.day, request.wait)
            if "waiting" in states:
                preview.effects.append(_WAITING_RUN_EFFECT)
            return preview, {"day": str(request.day), "wait": request.wait}
    raise InputError(f"The address names no {'version' if request.action == 'promote' else 'day'}.")
