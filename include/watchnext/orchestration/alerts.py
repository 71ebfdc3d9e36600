"""Sends the cause of a failure and the next step through Airflow's notifiers, once per occurrence."""

import html
import logging
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

import sqlalchemy as sa
from airflow.configuration import conf
from airflow.sdk import BaseNotifier
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout
from airflow.sdk.log import redact

from watchnext.errors import WatchnextError, describe_outage
from watchnext.hashing import compute_digest
from watchnext.orchestration.attempts import record_dag_failure
from watchnext.orchestration.feeds import get_dag_id, get_dag_workspace, get_run_day
from watchnext.redaction import redact_secrets
from watchnext.registry import alerts, live
from watchnext.registry.tables import get_current_time
from watchnext.reporting.status import Problem
from watchnext.settings import Settings
from watchnext.tasks.remote import RemoteTaskError
from watchnext.workspace import Workspace

logger = logging.getLogger(__name__)

_WEBHOOK_TIMEOUT_SECONDS = 30
_MAX_CAUSE_LENGTH = 1500
_MAX_PENDING_AGE = timedelta(days=1)  # older undelivered alerts are dropped
_REGISTRY_ERRORS = sa.exc.DBAPIError, WatchnextError, OSError


class StoppedByCheck(AirflowFailException):
    """Fails a task with a `Problem`, which becomes its alert unchanged."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.text)
        self.problem = problem


def on_failure(context: Any) -> None:
    workspace, run, error = get_dag_workspace(context["dag"]), context["dag_run"], context.get("exception")
    task = f"Task {context['ti'].task_id} of " if error else ""
    problem = describe_failure(error, f"{task}{run.dag_id}, run {run.run_id},")
    is_daily = run.dag_id == get_dag_id("daily", workspace.settings)
    if is_daily and not isinstance(error, StoppedByCheck):
        record_dag_failure(workspace, run, context["ti"].task_id if error else None, str(redact(problem.cause)))
    if is_daily and _is_old_day(workspace, run):
        logger.info("No alert is sent, because a later day is live.")
    elif run.dag_id in (get_dag_id(kind, workspace.settings) for kind in ("watchdog", "deliver")):
        # Keyed by day, so that a repaired channel does not receive one alert per run of these frequent DAGs.
        send_alert(workspace, problem, [run.dag_id, str(get_current_time().date())], context)
    else:
        send_alert(workspace, problem, [run.dag_id, run.run_id, run.clear_number], context)
    # Airflow's log view collapses the group that callbacks run in, which would leave the traceback as the last entry.
    logger.info("::endgroup::")
    logger.error("%s Details: %s", redact(problem.text), _build_run_url(run))


def send_alert(workspace: Workspace, problem: Problem, deduplication_key: Any, context: Any) -> bool:
    """Returns whether every channel accepted the alert, now or in an earlier call with this `deduplication_key`."""
    problem = problem.model_copy(update={"cause": str(redact(problem.cause))[:_MAX_CAUSE_LENGTH]})
    logger.error("%s", problem.text)
    channels = workspace.settings.operations.alerts.channels
    delivered = [
        _send_to_channel(workspace, channel, compute_digest(deduplication_key), problem, context)
        for channel in channels
    ]
    return all(delivered)


def send_pending_alerts(workspace: Workspace, context: Any) -> bool:
    """Retry the recent undelivered alerts. Returns whether all are now delivered."""
    with workspace.registry.read() as db:
        pending_alerts = alerts.list_pending_alerts(db, since=get_current_time() - _MAX_PENDING_AGE)
    channels = workspace.settings.operations.alerts.channels
    delivered = [
        _send_to_channel(workspace, alert.channel, alert.key, Problem(**alert.problem), context)
        for alert in pending_alerts
        if alert.channel in channels
    ]
    return all(delivered)


def describe_failure(error: object, location: str) -> Problem:
    if isinstance(error, StoppedByCheck):
        return error.problem
    if isinstance(error, AirflowSensorTimeout):
        cause = (
            "The day was still not complete at the source when operations.wait_hours ran out. "
            "A source that gets each day in one load needs source.marker_file or source.complete_query."
        )
    elif isinstance(error, AirflowFailException | WatchnextError | RemoteTaskError):
        cause = str(error)
    elif isinstance(error, BaseException):
        cause = describe_outage(error) or f"{type(error).__name__}: {redact_secrets(str(error))}"
    else:
        cause = "A task exited without an exception (SIGKILL, out of memory or lost worker)."
    next_step = "Published lists are unchanged. Fix the cause, then clear the failed task."
    return Problem(kind="failure", title=f"{location} failed", cause=cause, next_step=next_step)


def _build_run_url(run: Any) -> str:
    base_url = conf.get("api", "base_url", fallback="") or ""
    return f"{base_url.rstrip('/')}/watchnext/dags/{run.dag_id}?{urlencode({'run_id': run.run_id})}"


def _is_old_day(workspace: Workspace, run: Any) -> bool:
    try:
        with workspace.registry.read() as db:
            state = live.get_live_state(db)
    except _REGISTRY_ERRORS:
        return run.run_type == "backfill"
    return state is not None and get_run_day(run, workspace.settings) < state.latest_day


def _send_to_channel(workspace: Workspace, channel: str, key: str, problem: Problem, context: Any) -> bool:
    # If the registry is unavailable, send without deduplication.
    with suppress(*_REGISTRY_ERRORS), workspace.registry.write() as db:
        if (stored_problem := alerts.claim(db, key, channel, problem.model_dump())) is None:
            return True
        problem = Problem(**stored_problem)
    try:
        # Calling the notifier itself would render its text as a template, and that text quotes the data.
        _NOTIFIERS[channel](workspace.settings, problem).notify(context)
    except Exception as error:  # one channel's failure must not silence the other
        # Its message may hold the webhook's URL, which is a secret.
        logger.error("The alert could not be delivered by %s: %s", channel, type(error).__name__)
        delivered = False
    else:
        delivered = True
    with suppress(*_REGISTRY_ERRORS), workspace.registry.write() as db:
        alerts.release(db, key, channel, delivered)
    return delivered


def _create_webhook_notifier(settings: Settings, problem: Problem) -> BaseNotifier:
    from airflow.providers.http.notifications.http import HttpNotifier

    # Chat services read <...> as a link or a mention.
    text = html.escape(f"[watchnext {settings.feed}] {problem.text}", quote=False)
    return HttpNotifier(
        http_conn_id=str(settings.operations.alerts.webhook_connection_id),
        json={"text": text, "feed": settings.feed, **problem.model_dump()},
        extra_options={"timeout": _WEBHOOK_TIMEOUT_SECONDS},
    )


def _create_mail_notifier(settings: Settings, problem: Problem) -> BaseNotifier:
    from airflow.providers.smtp.notifications.smtp import SmtpNotifier

    return SmtpNotifier(
        smtp_conn_id=settings.operations.alerts.email_connection_id,
        to=list(settings.operations.alerts.email_to),
        subject=" ".join(f"[watchnext {settings.feed}] {problem.title}".split()),
        html_content="".join(f"<p>{html.escape(part)}</p>" for part in (problem.cause, problem.next_step)),
    )


_NOTIFIERS = {"webhook": _create_webhook_notifier, "mail": _create_mail_notifier}
