"""Records where an attempt at a day is, and why it failed, for the pages and `watchnext status`."""

import logging
from datetime import date

from watchnext.errors import SourceUnavailableError, WatchnextError, describe_outage
from watchnext.records import AttemptId
from watchnext.registry import attempts
from watchnext.workspace import Workspace

logger = logging.getLogger(__name__)


def record_task_start(workspace: Workspace, attempt_id: AttemptId, day: date, task_id: str) -> None:
    with workspace.registry.write() as db:
        attempts.record_progress(db, attempt_id, day, task_id, is_simulated(workspace))


def record_task_failure(
    workspace: Workspace, attempt_id: AttemptId, day: date, task_id: str | None, cause: str
) -> None:
    """Never raises on an outage, which would replace the error that is being reported."""
    try:
        with workspace.registry.write() as db:
            attempts.record_failure(db, attempt_id, day, task_id, cause)
    except Exception as error:
        if not (isinstance(error, WatchnextError) or describe_outage(error)):
            raise
        logger.warning("The failure was not recorded in the registry: %s", type(error).__name__)


def describe_error(error: BaseException) -> str:
    """The text of an unexpected exception is omitted, because it may contain a secret or a user's data."""
    if isinstance(error, WatchnextError | SourceUnavailableError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "The command was interrupted."
    return describe_outage(error) or f"{type(error).__name__}. The log has the traceback."


def is_simulated(workspace: Workspace) -> bool:
    return bool(workspace.source_override or workspace.settings.source.location) and workspace.simulated
