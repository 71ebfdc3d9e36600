"""A feed's status and the problems that need an operator, for the CLI, the watchdog DAG and the UI."""

from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field

from watchnext.data.days import get_day_end, get_day_of
from watchnext.records import LIVE_CANNOT_SCORE
from watchnext.registry import acceptances, attempts, audit, lists, live, runs
from watchnext.registry.attempts import Attempt
from watchnext.registry.tables import get_current_time
from watchnext.reporting.report import Report, build_report
from watchnext.reporting.sinks import SinkStatus, list_sink_statuses
from watchnext.settings import Settings
from watchnext.workspace import Workspace

_MAX_ROW_COUNT = 7


class Problem(BaseModel):
    kind: str  # names its section of docs/runbook.md
    title: str
    cause: str
    next_step: str
    # The attempt that explains the problem, for the overview's link.
    run_day: date | None = Field(None, exclude=True)
    attempt_key: str | None = Field(None, exclude=True)

    @property
    def text(self) -> str:
        return f"{self.title}. {self.cause} Next: {self.next_step}"


class LiveLists(BaseModel):
    version: int
    ranker: str
    day: date
    users: int
    since: datetime
    age_hours: float  # since the end of `day`
    pinned_at: datetime | None
    previous: int | None  # the version that a rollback would restore


class Status(BaseModel):
    feed: str
    live: LiveLists | None
    problems: list[Problem]
    runs: list[dict[str, Any]]
    unfinished: list[date]
    attempts: list[Attempt]  # the days' last attempts that are waiting, running or failed
    acceptances: list[dict[str, Any]]  # in force for the day after the latest verdict
    blocked: list[str]
    actions: list[dict[str, Any]]
    sinks: list[SinkStatus]


def build_status(
    workspace: Workspace, at: datetime | None = None, active_dag_run_ids: Collection[str] | None = None
) -> Status:
    settings, at = workspace.settings, at or get_current_time()
    with workspace.registry.read() as db:
        state, previous, recent = (
            live.get_live_state(db),
            live.get_previous_model(db),
            runs.list_recent_runs(db, _MAX_ROW_COUNT),
        )
        report = build_report(db) if recent else None
        unfinished = sorted(
            {run.day for run in runs.list_unfinished_runs(db, settings.operations.retention.in_use_hours)}
        )
        blocked, actions = lists.list_blocked_videos(db), audit.list_audit_entries(db, _MAX_ROW_COUNT)
        day_attempts = attempts.select_day_attempts(attempts.list_attempts(db, None, active_dag_run_ids)).values()
        accepted = acceptances.list_active(db, report.day + timedelta(days=1)) if report else {}
        sinks = list_sink_statuses(db, settings, at)
    open_attempts = [attempt for attempt in day_attempts if attempt.state in ("waiting", "running", "failed")]
    served = None
    if state:
        served = LiveLists(
            version=state.model.version,
            ranker=state.model.card.ranker,
            day=state.day,
            users=state.users,
            since=state.since,
            age_hours=(at - _get_day_end(state.day, settings)) / timedelta(hours=1),
            pinned_at=state.pinned_at,
            previous=previous.version if previous else None,
        )
    problems = list(find_run_problems(report)) if report else []
    problems += [
        _describe_failed_attempt(attempt)
        for attempt in open_attempts
        if attempt.error and (report is None or (attempt.day >= report.day and attempt.updated_at > report.finished_at))
    ][-1:]
    if report and not report.simulated:
        problems += _find_freshness_problems(report.day, served, settings, at)
    if served and served.pinned_at and at - served.pinned_at > timedelta(days=settings.operations.alerts.pin_days):
        problems.append(
            Problem(
                kind="long-pin",
                title=f"Version {served.version} has been pinned since {served.pinned_at:%Y-%m-%d}",
                cause="New models are trained but none goes live.",
                next_step="If the reason for the rollback is past: `watchnext unpin`.",
            )
        )
    problems += _find_sink_problems(sinks, settings)
    return Status(
        feed=settings.feed,
        live=served,
        problems=problems,
        runs=recent,
        unfinished=unfinished,
        attempts=open_attempts,
        acceptances=[
            {"name": name, **entries[0].model_dump(exclude={"violations"})} for name, entries in accepted.items()
        ],
        blocked=blocked,
        actions=actions,
        sinks=sinks,
    )


def find_run_problems(report: Report) -> Iterator[Problem]:
    origin: dict[str, Any] = {"run_day": report.day, "attempt_key": report.attempt_key}
    if report.stopped_by_check:
        what = f"Version {report.version} was held" if report.verdict == "held" else "The export failed its checks"
        title = f"{what} on {report.day}"
        cause = " ".join([report.summary, *(note for note in report.notes if note == LIVE_CANNOT_SCORE)])
        yield Problem(kind=report.verdict, title=title, cause=cause, next_step=report.next_step, **origin)
    for arm, version in (report.evaluation.held_arms if report.evaluation else {}).items():
        yield Problem(
            kind="held-arm",
            title=f"Version {version} of arm {arm} was held on {report.day}",
            cause=" ".join(check.detail for check in report.checks if check.name.startswith(f"arm {arm}: ")),
            next_step=f"Fix the arm's settings. If the gain is real: `watchnext promote {version} --reason TEXT`.",
            **origin,
        )
    if report.pin_cannot_score:
        yield Problem(
            kind="pinned-model-cannot-score",
            title=f"{report.day} got no new lists",
            cause=f"Version {report.served_version} is pinned, and is unusable or worse under this code.",
            next_step="`watchnext unpin` and run the day again, or deploy the earlier code.",
        )


def _describe_failed_attempt(attempt: Attempt) -> Problem:
    retry = "clear the failed task" if attempt.dag_run_id else "run the day again"
    return Problem(
        kind="failure",
        title=f"The run of {attempt.day} failed" + (f" at {attempt.task_id}" if attempt.task_id else ""),
        cause=attempt.error or "",
        next_step=f"Fix the cause, then {retry}.",
        run_day=attempt.day,
        attempt_key=attempt.key,
    )


def _find_freshness_problems(
    last_verdict: date, served: LiveLists | None, settings: Settings, at: datetime
) -> Iterator[Problem]:
    limits = settings.operations.alerts
    due = get_day_of((at - timedelta(hours=limits.deadline_hours)).timestamp(), settings.timezone) - timedelta(days=1)
    if last_verdict < due:
        yield Problem(
            kind="missed-deadline",
            title=f"{due} has no verdict {limits.deadline_hours:g} hours after its end",
            cause=f"The latest day with one is {last_verdict}.",
            next_step="Open the daily DAG: it is paused, waiting for the source, or has a failed task.",
        )
    if served and served.age_hours > limits.stale_hours:
        restored = (
            served.pinned_at and served.pinned_at > _get_day_end(last_verdict, settings) and served.day < last_verdict
        )
        first = "A rollback brought them back, so" if restored else "Fix what stops the daily DAG, then"
        yield Problem(
            kind="stale-lists",
            title="The live lists are stale",
            cause=f"They are from {served.day}, which ended more than {limits.stale_hours:g} hours ago.",
            next_step=f"{first} run the latest day.",
        )


def _find_sink_problems(sinks: list[SinkStatus], settings: Settings) -> Iterator[Problem]:
    for sink in sinks:
        if sink.lag_seconds > 60 * settings.operations.alerts.sink_lag_minutes:
            updated = f"was last updated at {sink.delivered_at:%Y-%m-%d %H:%M} UTC" if sink.delivered_at else "is empty"
            yield Problem(
                kind="sink-lag",
                title=f"Sink {sink.name} lags behind the served lists",
                cause=f"It {updated}, and lacks any later publish, rollback, takedown or erasure.",
                next_step="Open the deliver DAG: it is paused, or its task's log names the cause.",
            )


def _get_day_end(day: date, settings: Settings) -> datetime:
    return datetime.fromtimestamp(get_day_end(day, settings.timezone), UTC)
