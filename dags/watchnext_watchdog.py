"""### Alerts on problems that fail no task

Every hour it checks for a missed deadline, stale lists, a lagging sink, a long pin, and a pinned model that can no
longer score. It sends each alert once, retries any DAG's undelivered alerts, and emits the feed's metrics. It works
while the daily DAG is paused or stuck, so keep it unpaused. `watchnext status` shows the same problems. A failed
`look` means that an alert could not be delivered.

It also updates the lists' asset after a change that no DAG announced, such as a rollback, block or erasure from the
command line, and completes erasures and rebuilds the working files that the HTTP server reads.
"""

from typing import Any

from airflow.sdk import DAG, CronTriggerTimetable, get_current_context, task

from watchnext.errors import WatchnextError
from watchnext.orchestration.alerts import send_alert, send_pending_alerts
from watchnext.orchestration.announcements import announce_once
from watchnext.orchestration.execution import build_dag_options, open_task_workspace, run_task
from watchnext.orchestration.feeds import get_lists_asset, load_feeds
from watchnext.orchestration.metrics import emit_metrics
from watchnext.reporting.status import build_status
from watchnext.tasks import serving_files


@task
def look() -> None:
    """The limits and the channels are in `operations.alerts`."""
    with open_task_workspace() as workspace:
        emit_metrics(workspace)
        context = get_current_context()
        delivered = [send_pending_alerts(workspace, context)]
        # The daily DAG alerts on its own verdicts and failures.
        problems = [
            problem
            for problem in build_status(workspace).problems
            if problem.kind not in ("held", "bad_data", "failure")
        ]
        delivered += [send_alert(workspace, problem, [problem.title, problem.cause], context) for problem in problems]
    if not all(delivered):
        raise WatchnextError("An alert was not delivered. Check the connections named in operations.alerts.")


@task
def announce(ti: Any = None) -> None:
    """Updates the lists' asset. Skipped if the served lists have not changed since its last update."""
    with open_task_workspace() as workspace:
        announce_once(workspace, ti)


@task
def restore_serving_files() -> None:
    """Deletes killed runs' files that hold erased users, and rebuilds the live lists' missing working files."""
    run_task(serving_files.restore_serving_files)


for settings in (workspace.settings for workspace in load_feeds(__file__)):
    with DAG(
        **build_dag_options("watchdog", settings),
        schedule=CronTriggerTimetable("5 * * * *", timezone="UTC"),
        max_active_runs=1,
        doc_md=__doc__,
    ):
        look()
        restore_serving_files()
        announce.override(outlets=[get_lists_asset(settings)])()
