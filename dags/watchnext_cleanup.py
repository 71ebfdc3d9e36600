"""### Bounds the growth of the registry and the artifacts

Removes what is older than `operations.retention` allows. It never removes what is live, pinned, the target of a
rollback, or in use by a run, and it may run at any time. A failure does not affect the served lists: clear the task.
"""

from airflow.sdk import DAG, CronTriggerTimetable, task

from watchnext.orchestration.execution import build_dag_options, run_task
from watchnext.orchestration.feeds import load_feeds
from watchnext.tasks import retention


@task
def clean_up() -> None:
    """The same as `watchnext cleanup`. It also completes a `watchnext forget` that was interrupted."""
    print(run_task(retention.clean_up))


for settings in (workspace.settings for workspace in load_feeds(__file__)):
    with DAG(
        **build_dag_options("cleanup", settings),
        schedule=CronTriggerTimetable("0 12 * * *", timezone=settings.timezone),
        max_active_runs=1,
        doc_md=__doc__,
    ):
        clean_up()
