"""### Updates the lists of users who have new events

It exists where `operations.refresh_minutes` is set. It scores with the live model and trains nothing. A failure leaves
the live lists as they are, and the next run covers the same events.
"""

from datetime import timedelta

from airflow.sdk import DAG, DeltaTriggerTimetable, task
from airflow.sdk.exceptions import AirflowSkipException

from watchnext.orchestration.assets import get_source_asset
from watchnext.orchestration.execution import build_dag_options, open_task_workspace, run_task
from watchnext.orchestration.feeds import get_lists_asset, load_feeds
from watchnext.registry.live import get_live_state
from watchnext.tasks.announcements import record_announcement
from watchnext.tasks.refresh import refresh_lists


@task
def refresh() -> None:
    """The same as `watchnext refresh`. Skipped if no list has changed."""
    with open_task_workspace() as workspace, workspace.registry.read() as db:
        if get_live_state(db) is None:
            raise AirflowSkipException("No lists are live yet.")
    user_count, message = run_task(refresh_lists, with_source=True)
    if not user_count:
        raise AirflowSkipException(message)
    print(message)
    with open_task_workspace() as workspace:
        record_announcement(workspace)


for workspace in load_feeds(__file__):
    settings = workspace.settings
    if minutes := settings.operations.refresh_minutes:
        with DAG(
            **build_dag_options("refresh", settings),
            schedule=DeltaTriggerTimetable(timedelta(minutes=minutes)),
            max_active_runs=1,
            doc_md=__doc__,
        ):
            refresh.override(inlets=[get_source_asset(workspace)], outlets=[get_lists_asset(settings)])()
