"""Executes the daily graph in one process, without Airflow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any

from watchnext.records import AttemptId, TrainingSpec
from watchnext.settings import Settings
from watchnext.tasks import daily, stages
from watchnext.tasks.daily_graph import run_daily_graph
from watchnext.tasks.progress import describe_error, record_task_failure, record_task_start
from watchnext.workspace import Workspace


class _BadDataError(Exception):
    """Stops the graph after `check_data` has recorded the verdict `bad_data`."""


class _LocalRunner:
    def __init__(self, workspace: Workspace, spec: TrainingSpec, on_task_start: Callable[[str], object]) -> None:
        self.workspace, self.spec, self.on_task_start = workspace, spec, on_task_start

    def call(self, task_id: str, after: Sequence[Any] = (), **arguments: Any) -> Any:
        if task_id == "export":
            return self.spec
        self.on_task_start(task_id)
        result = getattr(daily, task_id)(self.workspace, **arguments)
        if task_id == "check_data" and not result:
            raise _BadDataError
        return result

    def map(self, task_id: str, mapped_arguments: Any, after: Sequence[Any] = (), **arguments: Any) -> list[Any]:
        tasks = [partial(getattr(daily, task_id), self.workspace, **arguments, **own) for own in mapped_arguments]
        self.on_task_start(task_id)
        if task_id == "factorize":
            return stages.parallel.parallel_map(lambda task: task(), tasks)
        if task_id == "fit_retrievers":
            return stages.fit_retrievers.run_fits(self.workspace.store, self.spec, tasks)
        return [task() for task in tasks]  # each of the other mapped tasks uses every core


class _TaskIdRecorder(list[str]):
    def call(self, task_id: str, *_: Any, **__: Any) -> None:
        self.append(task_id)

    map = call


def list_task_ids(settings: Settings) -> list[str]:
    """In execution order."""
    run_daily_graph(recorder := _TaskIdRecorder(), _list_arm_names(settings))
    return recorder


def run_day(workspace: Workspace, day: date, on_task_start: Callable[[str], object] = lambda _: None) -> TrainingSpec:
    """Each call is one attempt in the registry."""
    attempt_id, task_ids = AttemptId("command"), []
    workspace = workspace.with_attempt(attempt_id)

    def start_task(task_id: str) -> None:
        task_ids.append(task_id)
        record_task_start(workspace, attempt_id, day, task_id)
        on_task_start(task_id)

    spec = None
    try:
        start_task("export")
        spec = daily.export(workspace, day)
        with stages.leases.send_heartbeats(workspace, spec.key), suppress(_BadDataError):
            run_daily_graph(_LocalRunner(workspace, spec, start_task), _list_arm_names(workspace.settings))
    except (Exception, KeyboardInterrupt) as error:
        record_task_failure(workspace, attempt_id, day, task_ids[-1], describe_error(error))
        if spec:
            stages.leases.release_run_lease(workspace, spec)  # unlike a DAG task, a failed command is not resumed
        raise
    if workspace.settings.mlflow.tracking_uri:
        stages.mlflow_logging.log_run(workspace, spec)
    return spec


def _list_arm_names(settings: Settings) -> list[str]:
    return list(settings.experiment.build_model_settings_by_arm(settings))
