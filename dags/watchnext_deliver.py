"""### Copies the served lists to each configured sink

It runs whenever the lists' asset is updated, and every `operations.delivery_minutes` to pick up changes from the
command line. A task is skipped if its sink is current. If one fails, that sink keeps its previous lists, including any
blocked videos and erased users, until a later run succeeds; `watchnext status` shows the lag.
"""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, AssetOrTimeSchedule, DeltaTriggerTimetable, Param, task
from airflow.sdk.exceptions import AirflowSkipException

from watchnext.orchestration.assets import get_sink_asset
from watchnext.orchestration.connections import resolve_sink_connection
from watchnext.orchestration.execution import build_dag_options, open_task_workspace, run_task
from watchnext.orchestration.feeds import get_lists_asset, load_feeds
from watchnext.tasks.delivery import deliver_lists


# The next run is the retry, so a failing sink does not delay the others.
@task(retries=0)
def deliver(name: str, params: Any = None) -> None:
    """Replaces the sink's lists atomically. Safe to kill and to clear."""
    with open_task_workspace() as workspace:
        connection = resolve_sink_connection(name, workspace.settings.sinks[name])
    if not run_task(deliver_lists, name, connection, params["force"]):
        raise AirflowSkipException(f"Sink {name} is current.")


for settings in (workspace.settings for workspace in load_feeds(__file__) if workspace.settings.sinks):
    lists_asset = get_lists_asset(settings)
    timetable = DeltaTriggerTimetable(timedelta(minutes=settings.operations.delivery_minutes))
    with DAG(
        **build_dag_options("deliver", settings),
        schedule=AssetOrTimeSchedule(timetable=timetable, assets=[lists_asset]),
        max_active_runs=1,
        params={"force": Param(False, type="boolean", description="Also rewrite sinks that are current.")},
        doc_md=__doc__,
    ):
        for name in settings.sinks:
            outlets = [get_sink_asset(settings, name)]
            deliver.override(task_id=f"deliver_{name}", inlets=[lists_asset], outlets=outlets)(name)
