"""One row for each DAG run, clearing or command. A later attempt never changes an earlier one's row."""

from collections.abc import Collection
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel

from watchnext.errors import InputError
from watchnext.records import AttemptId, AttemptOrigin, Evaluation, Verdict
from watchnext.registry.database import Transaction
from watchnext.registry.tables import attempts, get_current_time, runs

AttemptState = Verdict | Literal["waiting", "running", "failed", "interrupted"]

WAIT_TASK_ID = "wait_for_day"
_POST_VERDICT_TASK_IDS = ("announce", "log_to_mlflow", "verdict", "held")
_TASK_TIMEOUT = timedelta(hours=25)  # longer than the largest operations.poll_seconds
_MAX_ERROR_LENGTH = 1500
_RESULT_COLUMNS = tuple(sorted({*attempts.c.keys()} & {*runs.c.keys()} - {"feed", "started_at"}))


class Attempt(BaseModel, frozen=True):
    """An attempt without its checks and metrics."""

    key: str
    day: date
    state: AttemptState
    origin: AttemptOrigin
    dag_run_id: str | None
    started_at: datetime
    updated_at: datetime
    task_id: str | None  # the task that started last, or that failed
    error: str | None  # a task can also fail after the verdict
    verdict: Verdict | None
    summary: str | None
    finished_at: datetime | None
    superseded: bool | None
    version: int | None
    served_version: int | None
    settings_hash: str | None
    code_hash: str | None
    simulated: bool


def record_progress(db: Transaction, attempt_id: AttemptId, day: date, task_id: str, simulated: bool) -> None:
    """Record that `task_id` has started. Only a restart of the failed task itself clears a failure."""
    attempt_id = _resolve_attempt_id(db, attempt_id, task_id)
    is_retry = attempts.c.error.is_(None) | (attempts.c.task_id == task_id)
    _upsert(db, attempt_id, is_retry, day=day, task_id=task_id, error=None, simulated=simulated)


def record_failure(db: Transaction, attempt_id: AttemptId, day: date, task_id: str | None, error: str) -> None:
    """Keeps the first failure. With no `task_id`, it applies only to an unfinished attempt, at its last task."""
    values = {"error": error[:_MAX_ERROR_LENGTH]}
    if task_id:
        attempt_id = _resolve_attempt_id(db, attempt_id, task_id)
        _upsert(db, attempt_id, attempts.c.error.is_(None), day=day, task_id=task_id, **values)
    else:
        is_unfinished = attempts.c.error.is_(None) & attempts.c.verdict.is_(None)
        db.update(attempts, attempts.c.key == attempt_id.key, is_unfinished, updated_at=get_current_time(), **values)


def record_result(db: Transaction, attempt_id: AttemptId, job_key: str) -> None:
    """Copy the job's result, which its next attempt overwrites in `runs`."""
    (run,) = db.all(db.select(runs, *runs.c[_RESULT_COLUMNS]).where(runs.c.job_key == job_key))
    _upsert(db, attempt_id, None, error=None, **run._asdict())


def list_attempts(
    db: Transaction, day: date | None = None, active_dag_run_ids: Collection[str] | None = None
) -> list[Attempt]:
    """By day, then oldest first.

    An attempt with neither a verdict nor an error is `interrupted` if it started no task for a day, or if
    `active_dag_run_ids` is known and omits its DAG run.
    """
    columns = attempts.c[tuple(name for name in Attempt.model_fields if name != "state")]
    query = db.select(attempts, *columns).order_by(attempts.c.day, attempts.c.started_at)
    rows = db.all(query if day is None else query.where(attempts.c.day == day))
    newest_keys = {row.dag_run_id: row.key for row in rows}
    deadline = get_current_time() - _TASK_TIMEOUT

    def get_state(row: sa.Row) -> AttemptState:
        if row.error or row.verdict:
            return "failed" if row.error else row.verdict
        if row.dag_run_id and active_dag_run_ids is not None:
            is_active = row.dag_run_id in active_dag_run_ids
        else:
            is_active = row.updated_at > deadline
        if not is_active or (row.dag_run_id and newest_keys[row.dag_run_id] != row.key):
            return "interrupted"
        return "waiting" if row.task_id == WAIT_TASK_ID else "running"

    return [Attempt(state=get_state(row), **row._asdict()) for row in rows]


def select_day_attempts(all_attempts: list[Attempt]) -> dict[date, Attempt]:
    """The attempt that represents each day: the last to start or finish, but no backfill replaces a publication."""
    selected: dict[date, Attempt] = {}
    published: dict[date, Attempt] = {}
    for attempt in sorted(all_attempts, key=lambda attempt: attempt.finished_at or attempt.started_at):
        is_backfill = not attempt.error and (attempt.superseded or attempt.verdict == "archived")
        selected[attempt.day] = published.get(attempt.day, attempt) if is_backfill else attempt
        if attempt.verdict == "published":
            published[attempt.day] = selected[attempt.day] = attempt
    return dict(sorted(selected.items()))


def find_result(db: Transaction, **columns: Any) -> sa.Row | None:
    """The newest attempt with a verdict, on the latest day, among those whose `columns` have these values."""
    query = db.select(attempts).where(attempts.c.verdict.is_not(None)).filter_by(**columns)
    return db.first(query.order_by(attempts.c.day.desc(), attempts.c.finished_change.desc()))


def get_latest_result(db: Transaction, day: date | None = None, version: int | None = None) -> sa.Row:
    """The last verdict on a day or a model; with neither, on the latest day."""
    filters = {name: value for name, value in {"day": day, "version": version}.items() if value is not None}
    if row := find_result(db, **filters):
        return row
    subject = (f" for {day}" if day else "") + (f" that trained version {version}" if version is not None else "")
    failures = db.select(attempts).where(attempts.c.error.is_not(None)).filter_by(**filters)
    if failure := db.first(failures.order_by(attempts.c.updated_at.desc())):
        hint = f"The last attempt at {failure.day} failed in task {failure.task_id}: {failure.error}"
    else:
        hint = "`watchnext status` shows the last ones."
    raise InputError(f"Feed {db.feed} has no finished run{subject}. {hint}")


def get_evaluations(db: Transaction, first_day: date, last_day: date) -> dict[str, Evaluation]:
    """By attempt key, for the attempts whose holdout could be measured."""
    as_text = sa.cast(attempts.c.evaluation, sa.Text)  # pydantic parses it without building dictionaries first
    query = db.select(attempts, attempts.c.key, as_text).where(attempts.c.day.between(first_day, last_day))
    rows = db.all(query.where(attempts.c.evaluation.is_not(None)))
    return {key: evaluation for key, text in rows if (evaluation := Evaluation.model_validate_json(text)).metrics}


def _resolve_attempt_id(db: Transaction, attempt_id: AttemptId, task_id: str) -> AttemptId:
    """Clearing a task that follows the verdict continues the attempt that reached that verdict."""
    is_post_verdict = attempt_id.dag_run_id and task_id in _POST_VERDICT_TASK_IDS
    result = find_result(db, dag_run_id=attempt_id.dag_run_id) if is_post_verdict else None
    return replace(attempt_id, key=result.key) if result else attempt_id


def _upsert(db: Transaction, attempt_id: AttemptId, condition: sa.ColumnElement[bool] | None, **values: Any) -> None:
    values["updated_at"] = get_current_time()
    identity = {"feed": db.feed, "started_at": get_current_time(), **vars(attempt_id)}
    statement = db.upsert_into(attempts).values(identity | values)
    db.connection.execute(
        statement.on_conflict_do_update(index_elements=list(attempts.primary_key), set_=values, where=condition)
    )
