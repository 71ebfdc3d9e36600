"""### Turns one day's watch log into everyone's "watch next" list

**A failure never changes the live lists.** Fix the cause at the end of the failed task's log, then clear the task:
finished work is reused. Transient errors are retried; invalid input fails at once.

| The run ends at | It means | Do |
|---|---|---|
| `published` | The new model's lists are live. | Nothing. |
| `archived` | It passed, but a later day is live or a model is pinned. | Nothing. |
| `rejected` | It failed the quality gate. The live model made today's lists. | Look into it if it repeats. |
| `held`, red | A check suspects a leak or a defect. The live model made today's lists. | Read that task's log. |
| `check_data`, red | The export looks broken. The last good lists stay. | Repair the source and clear the run. |

Release a held model, accept a failed data check or roll back with the promote DAG. To run one day, trigger this DAG
with `day`. To run many, use a backfill: days may run in any order, and an old one never displaces a newer.
"""

from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Param, TriggerRule, task
from airflow.sdk.exceptions import AirflowSkipException

from watchnext.orchestration import runtime
from watchnext.orchestration.assets import get_source_asset
from watchnext.orchestration.dag_runner import DagRunner
from watchnext.orchestration.execution import (
    build_dag_options,
    mapped_task,
    open_task_workspace,
    run_source_task,
    run_task,
)
from watchnext.orchestration.feeds import get_lists_asset, get_run_day, load_feeds
from watchnext.orchestration.timetable import FeedDayTimetable
from watchnext.records import TrainingSpec
from watchnext.reporting.waiting import describe_wait
from watchnext.tasks.daily_graph import run_daily_graph

parse_spec = TrainingSpec.model_validate_json


@task.sensor(mode="reschedule")
def wait_for_day(params: Any = None, dag_run: Any = None) -> bool:
    """Waits, without holding a worker, for a later event at the source, or for the marker or query in the settings."""
    if not params["wait"] or run_source_task(runtime.daily.is_complete):
        return True
    with open_task_workspace() as workspace:
        print(describe_wait(workspace.settings, get_run_day(dag_run, workspace.settings)))
    return False


@task
def export() -> str:
    """Copies the log up to the day's end into a snapshot. If it fails, the log names the table, column and fix."""
    return run_source_task(runtime.daily.export).model_dump_json()


@task
def check_data(spec: str) -> list[dict[str, int]]:
    """Fails on `bad_data`. After repairing the source, clear the whole run. Accepting a check starts its own run."""
    if not (folds := run_task(runtime.daily.check_data, parse_spec(spec))):
        with open_task_workspace() as workspace:
            runtime.metrics.emit_metrics(workspace)
            raise runtime.alerts.StoppedByCheck(
                next(runtime.status.find_run_problems(runtime.report.read_report(workspace, parse_spec(spec))))
            )
    return folds


@mapped_task
def factorize(spec: str, fold: int) -> None:
    """Fits one factorization without its fold of (user, video) pairs."""
    run_task(runtime.daily.factorize, parse_spec(spec), fold)


@task
def plan_fits(spec: str) -> list[dict[str, int]]:
    """Lists the cutoffs at which retrievers are fitted: the day's end, the holdout's start and each label window's."""
    return run_task(runtime.daily.plan_fits, parse_spec(spec))


@mapped_task
def fit_retrievers(spec: str, fit: int, cutoff: int) -> None:
    """Fits the retrievers and features at one cutoff. For a label window, it then builds the training rows."""
    run_task(runtime.daily.fit_retrievers, parse_spec(spec), fit, cutoff)


@task
def select_candidates(spec: str) -> None:
    """Concatenates the training rows of all label windows."""
    run_task(runtime.daily.select_candidates, parse_spec(spec))


@task
def train(spec: str) -> None:
    """Trains the ranker on windows before the holdout. If it is killed for memory, lower `training.max_users`."""
    run_task(runtime.daily.train, parse_spec(spec))


@task
def evaluate(spec: str) -> None:
    """Measures the ranker on the holdout, beside the last model that passed, popularity and the tag rule."""
    run_task(runtime.daily.evaluate, parse_spec(spec))


@task
def decide(spec: str) -> str:
    """Checks for leaks, applies the gate, and chooses which model makes the day's lists."""
    return run_task(runtime.daily.decide, parse_spec(spec))


@task
def prepare_scoring(spec: str, plan_key: str) -> list[dict[str, int]]:
    """Splits the users into shards. There are none for an old day, or when these lists are already loaded."""
    return run_task(runtime.daily.prepare_scoring, parse_spec(spec), plan_key)


@mapped_task
def score(spec: str, plan_key: str, shard: int, shards: int) -> str:
    """Makes the lists of one range of users."""
    return run_task(runtime.daily.score, parse_spec(spec), plan_key, shard, shards)


@mapped_task
def build_arm(spec: str, plan_key: str, arm: str) -> None:
    """Trains, scores and loads one arm of the experiment. Its lists go live together with the main ones."""
    run_task(runtime.daily.build_arm, parse_spec(spec), plan_key, arm)


@task(trigger_rule=TriggerRule.NONE_FAILED)
def publish(spec: str, plan_key: str, shards: list[dict[str, int]], shard_keys: Any) -> bool:
    """Loads the lists, then records the verdict and swaps them in together. Safe to kill and to clear."""
    return run_task(runtime.daily.publish, parse_spec(spec), plan_key, shards, list(shard_keys or []))


@task
def announce(spec: str, is_live: bool, outlets: Any = None, outlet_events: Any = None, ti: Any = None) -> None:
    """Updates the lists' asset, for downstream DAGs. Skipped unless this run changed the served lists."""
    if not is_live:
        raise AirflowSkipException("This day's lists did not go live.")
    with open_task_workspace() as workspace:
        runtime.announcements.announce_once(workspace, ti)
    outlet_events[outlets[0]].extra = {"day": str(parse_spec(spec).day)}


@task
def log_to_mlflow(spec: str) -> None:
    """Logs the settings, the metrics and the model to MLflow. A failure does not affect the verdict or the lists."""
    run_task(runtime.delivery.log_to_mlflow, parse_spec(spec))


@task.branch
def verdict(spec: str) -> str:
    """Its log holds the day's report: quality beside the baselines, every check, and the cost of each step."""
    with open_task_workspace() as workspace:
        report = runtime.report.read_report(workspace, parse_spec(spec))
        runtime.metrics.emit_metrics(workspace)
    print(runtime.report_text.render_to_string(runtime.report_text.format_full_report(report)))
    return report.verdict


@task
def held(spec: str) -> None:
    """Fails, so that an operator reviews the model. If the gain is real, release it with the promote DAG."""
    with open_task_workspace() as workspace:
        for problem in runtime.status.find_run_problems(runtime.report.read_report(workspace, parse_spec(spec))):
            raise runtime.alerts.StoppedByCheck(problem)


SUCCESSFUL_VERDICTS = {
    "published": "The new model's lists are live.",
    "archived": "The model passed, but a later day is live or a model is pinned.",
    "rejected": "The model failed the quality gate. The live model made the day's lists. See the log of `verdict`.",
}

for workspace in load_feeds(__file__):
    settings = workspace.settings
    with DAG(
        **build_dag_options("daily", settings),
        schedule=FeedDayTimetable("0 0 * * *", timezone=settings.timezone),
        max_active_runs=1000,  # a waiting run counts as active, and must not block others; pools limit the load
        doc_md=__doc__,
        params={
            "day": Param(None, type=["null", "string"], format="date", description="By default, yesterday."),
            "wait": Param(True, type="boolean", description="Turn off if you know that the day is complete."),
        },
    ):
        operations = settings.operations
        wait_task = wait_for_day.override(poke_interval=operations.poll_seconds, timeout=3600 * operations.wait_hours)()
        runner = DagRunner(
            export.override(inlets=[get_source_asset(workspace)]),
            check_data,
            factorize,
            plan_fits,
            fit_retrievers,
            select_candidates,
            train,
            evaluate,
            decide,
            prepare_scoring,
            score,
            build_arm,
            publish,
        )
        spec, is_live = run_daily_graph(runner, list(settings.experiment.build_model_settings_by_arm(settings)))
        wait_task >> spec
        announce.override(outlets=[get_lists_asset(settings)])(spec, is_live)
        if settings.mlflow.tracking_uri:
            is_live >> log_to_mlflow(spec)
        verdict_tasks = [
            EmptyOperator(task_id=name, doc_md=description) for name, description in SUCCESSFUL_VERDICTS.items()
        ]
        is_live >> verdict(spec) >> [*verdict_tasks, held(spec)]
