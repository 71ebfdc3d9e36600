"""The order and data flow of the daily tasks. The daily DAG and `watchnext run` both execute this graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class TaskRunner(Protocol):
    """Airflow's runner returns references to results, and the local runner returns the results themselves.

    A task depends on the results in its arguments, and on those in `after`.
    """

    def call(self, task_id: str, after: Sequence[Any] = (), **arguments: Any) -> Any: ...

    def map(self, task_id: str, mapped_arguments: Any, after: Sequence[Any] = (), **arguments: Any) -> Any:
        """Call the task once for each dict of keyword arguments in `mapped_arguments`."""


class DailyResults(NamedTuple):
    spec: Any
    is_live: Any


def run_daily_graph(runner: TaskRunner, arm_names: Sequence[str]) -> DailyResults:
    spec = runner.call("export")
    fold_arguments = runner.call("check_data", spec=spec)
    fit_arguments = runner.call("plan_fits", after=[fold_arguments], spec=spec)
    folds = runner.map("factorize", fold_arguments, spec=spec)
    fits = runner.map("fit_retrievers", fit_arguments, after=[folds], spec=spec)
    candidates = runner.call("select_candidates", after=[fits], spec=spec)
    model = runner.call("train", after=[candidates], spec=spec)
    evaluation = runner.call("evaluate", after=[model], spec=spec)
    plan_key = runner.call("decide", after=[evaluation], spec=spec)
    shards = runner.call("prepare_scoring", spec=spec, plan_key=plan_key)
    shard_keys = runner.map("score", shards, spec=spec, plan_key=plan_key)
    arms = [{"arm": name} for name in arm_names]
    arm_lists = [runner.map("build_arm", arms, spec=spec, plan_key=plan_key)] if arms else []
    is_live = runner.call(
        "publish", after=arm_lists, spec=spec, plan_key=plan_key, shards=shards, shard_keys=shard_keys
    )
    return DailyResults(spec, is_live)
