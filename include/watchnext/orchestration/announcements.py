"""Keeps the DAGs from updating the lists' asset twice for one state of the served lists."""

from typing import Any

from airflow.sdk.exceptions import AirflowSkipException

from watchnext.tasks.announcements import record_announcement
from watchnext.workspace import Workspace


def announce_once(workspace: Workspace, task_instance: Any) -> None:
    """Skips the running task, and with it the asset event, if the served lists were announced already."""
    # Clearing raises `max_tries` to `retries` more than the tries so far, so this is 0 on the first try after it too.
    retry_count = task_instance.try_number - 1 - (task_instance.max_tries - task_instance.task.retries)
    # A failed try may have recorded the announcement before Airflow stored the asset event.
    if not record_announcement(workspace) and retry_count <= 0:
        raise AirflowSkipException("The served lists have not changed since the last announcement.")
