"""What all DAGs and tasks share: options, the workspace, the interpreter, and which errors are retried."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, timedelta
from typing import Any, TypeVar, TypeVarTuple

from airflow.sdk import get_current_context, task
from airflow.sdk.exceptions import AirflowFailException

from watchnext.errors import WatchnextError
from watchnext.numerics.threads import set_thread_count
from watchnext.orchestration import runtime
from watchnext.orchestration.connections import resolve_database_url
from watchnext.orchestration.feeds import build_dag_tags, get_dag_id, get_dag_workspace, get_run_day
from watchnext.settings import Settings
from watchnext.workspace import Workspace

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


def build_dag_options(kind: str, settings: Settings) -> dict[str, Any]:
    operations = settings.operations
    return {
        "dag_id": get_dag_id(kind, settings),
        "tags": build_dag_tags(settings),
        "catchup": False,
        # The settings files are part of the DAG bundle, and a cleared run must read the current ones.
        "disable_bundle_versioning": True,
        # A task's callback receives the exception. The DAG's callback covers a task that was killed.
        "on_failure_callback": _handle_daily_run_failure if kind == "daily" else _handle_failure,
        "default_args": {
            "retries": operations.retries,
            "retry_delay": timedelta(seconds=operations.retry_seconds),
            "retry_exponential_backoff": 2,
            "on_failure_callback": _handle_failure,
            "on_execute_callback": _record_task_start if kind == "daily" else None,
            "weight_rule": "watchnext.orchestration.priority.BackfillsLast",
        },
    }


def mapped_task(function: Callable[..., Any]) -> Any:
    """`@task`, with the docstring as `doc_md`, which Airflow omits for a mapped task."""
    return task(doc_md=function.__doc__)(function)


@contextmanager
def open_task_workspace(with_source: bool = False) -> Iterator[Workspace]:
    """The workspace of the running task's feed. A WatchnextError fails the task without retries."""
    try:
        context = get_current_context()
        workspace = get_dag_workspace(context["dag"]).with_attempt(runtime.attempts.get_attempt_id(context["dag_run"]))
        set_thread_count(workspace.settings.operations.threads)
        yield _resolve_source_connection(workspace) if with_source else workspace
    except WatchnextError as error:
        raise AirflowFailException(str(error)) from None


def run_task(
    function: Callable[[Workspace, *Arguments], Result], *arguments: *Arguments, with_source: bool = False
) -> Result:
    """Calls `function` on the running task's workspace, in the interpreter of `operations.python` if that is set."""
    with open_task_workspace(with_source) as workspace:
        return _call(workspace, function, *arguments)


def run_source_task(function: Callable[[Workspace, date, *Arguments], Result], *arguments: *Arguments) -> Result:
    """Like `run_task`, for a function that reads the source. Its second argument is the run's day."""
    with open_task_workspace(with_source=True) as workspace:
        day = get_run_day(get_current_context()["dag_run"], workspace.settings)
        return _call(workspace, function, day, *arguments)


def _record_task_start(context: Any) -> None:
    runtime.attempts.record_dag_task_start(context)


def _handle_failure(context: Any) -> None:
    runtime.alerts.on_failure(context)


def _handle_daily_run_failure(context: Any) -> None:
    _handle_failure(context)
    runtime.attempts.expire_run_leases(context)


def _call(workspace: Workspace, function: Callable[..., Result], *arguments: Any) -> Result:
    if python := workspace.settings.operations.python:
        return runtime.remote.call_in_interpreter(python, workspace, function, *arguments)
    return function(workspace, *arguments)


def _resolve_source_connection(workspace: Workspace) -> Workspace:
    connection_id = workspace.settings.source.connection_id
    if not connection_id:
        return workspace
    return replace(workspace, source_override=resolve_database_url(connection_id, "source.connection_id"))
