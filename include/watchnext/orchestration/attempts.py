"""Maps a run of the daily DAG to its attempt in the registry. Clearing a finished run begins a new attempt."""

from contextlib import suppress
from typing import Any

from watchnext.errors import InputError
from watchnext.hashing import compute_digest
from watchnext.orchestration.feeds import get_dag_workspace, get_run_day
from watchnext.records import AttemptId
from watchnext.registry import attempts, leases
from watchnext.tasks.progress import record_task_failure, record_task_start
from watchnext.workspace import Workspace


def get_attempt_id(dag_run: Any) -> AttemptId:
    # `start_date` distinguishes a deleted run from its replacement, which has the same id.
    started_at = int(dag_run.start_date.timestamp()) if dag_run.start_date else None
    return AttemptId("dag", compute_digest([dag_run.run_id, dag_run.clear_number, started_at]), dag_run.run_id)


def record_dag_task_start(context: Any) -> None:
    workspace, dag_run = get_dag_workspace(context["dag"]), context["dag_run"]
    day = get_run_day(dag_run, workspace.settings)
    record_task_start(workspace, get_attempt_id(dag_run), day, context["ti"].task_id)


def expire_run_leases(context: Any) -> None:
    """The callback of a failed DAG run. Its working files may hold erased users, and no longer delay an erasure."""
    workspace = get_dag_workspace(context["dag"])
    with suppress(InputError, ValueError), workspace.registry.write() as db:  # the run may name no valid day
        day = get_run_day(context["dag_run"], workspace.settings)
        if all(attempt.state != "running" for attempt in attempts.list_attempts(db, day)):
            leases.expire_run_leases(db, day)


def record_dag_failure(workspace: Workspace, dag_run: Any, task_id: str | None, cause: str) -> None:
    with suppress(InputError, ValueError):  # the failure is that the run names no valid day
        day = get_run_day(dag_run, workspace.settings)
        record_task_failure(workspace, get_attempt_id(dag_run), day, task_id, cause)
