"""Turns the calls of a task graph into Airflow tasks and dependencies."""

from collections.abc import Sequence
from typing import Any


class DagRunner:
    """Use it inside `with DAG(...)`. `tasks` are `@task` functions, which are looked up by name."""

    def __init__(self, *tasks: Any) -> None:
        self._tasks = {task.function.__name__: task for task in tasks}

    def call(self, task_id: str, after: Sequence[Any] = (), **arguments: Any) -> Any:
        return list(after) >> self._tasks[task_id](**arguments)

    def map(self, task_id: str, mapped_arguments: Any, after: Sequence[Any] = (), **arguments: Any) -> Any:
        return list(after) >> self._tasks[task_id].partial(**arguments).expand_kwargs(mapped_arguments)
