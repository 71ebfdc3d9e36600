"""Runs a DAG once through Airflow's own task runner, in this process: no scheduler, no server and no port.

Airflow reads its settings when it is imported, so set the environment before importing this module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from airflow.dag_processing.dagbag import DagBag
from airflow.listeners import hookimpl
from airflow.sdk import DAG
from airflow.sdk.listener import get_listener_manager
from airflow.utils.db import upgradedb

from watchnext.errors import WatchnextError
from watchnext.orchestration.alerts import describe_failure
from watchnext.reporting.status import Problem

_migrate = cache(upgradedb)


@dataclass(frozen=True)
class DagRunResult:
    states: dict[str, str]  # by task id
    problems: dict[str, Problem]  # of the tasks that failed


class _Listener:
    def __init__(self, on_task_start: Callable[[str], object]) -> None:
        self.on_task_start = on_task_start
        self.problems: dict[str, Problem] = {}

    @hookimpl
    def on_task_instance_running(self, task_instance: Any) -> None:
        self.on_task_start(task_instance.task_id)

    @hookimpl
    def on_task_instance_failed(self, task_instance: Any, error: Any) -> None:
        self.problems[task_instance.task_id] = describe_failure(error, task_instance.task_id)


def run_dag(
    dag_id: str, conf: dict[str, Any], on_task_start: Callable[[str], object] = lambda task_id: None
) -> DagRunResult:
    """Calls `on_task_start` with each task id."""
    _migrate()
    bag = DagBag()
    if dag_id not in bag.dags:
        raise WatchnextError(f"{bag.dag_folder} has no DAG {dag_id}. {' '.join(bag.import_errors.values())}")
    listener, manager = _Listener(on_task_start), get_listener_manager()
    manager.add_listener(listener)
    try:
        run = cast(DAG, bag.dags[dag_id]).test(logical_date=None, run_conf=conf)
    finally:
        manager.pm.unregister(listener)
    return DagRunResult({task.task_id: str(task.state) for task in run.get_task_instances()}, listener.problems)
