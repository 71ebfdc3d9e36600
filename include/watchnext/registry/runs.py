"""Runs: one row for each job, with its export's checks and its latest result, and what each of its steps cost."""

from datetime import date, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from watchnext.errors import InputError
from watchnext.records import AttemptId, Check, TrainingSpec, Verdict
from watchnext.registry import attempts
from watchnext.registry.database import Transaction
from watchnext.registry.tables import get_current_time, runs, snapshots, step_costs


def start(
    db: Transaction, spec: TrainingSpec, data_checks: list[Check], simulated: bool = False, forgotten_users: int = 0
) -> None:
    """A rerun keeps its earlier verdict until it reaches a new one."""
    db.upsert(snapshots, id=spec.snapshot_id, day=spec.day, exported_at=get_current_time())
    db.upsert(
        runs,
        job_key=spec.key,
        day=spec.day,
        snapshot_id=spec.snapshot_id,
        settings_hash=spec.model_settings.hash,
        code_hash=spec.code_hash,
        started_at=get_current_time(),
        running=True,
        data_checks=data_checks,
        simulated=simulated,
        forgotten_users=forgotten_users,
    )


def replace_data_checks(db: Transaction, job_key: str, data_checks: list[Check]) -> None:
    db.update(runs, runs.c.job_key == job_key, data_checks=data_checks)


def has_runs(db: Transaction, simulated: bool) -> bool:
    return db.first(db.select(runs, runs.c.day).where(runs.c.simulated == simulated)) is not None


def is_latest_export(db: Transaction, spec: TrainingSpec) -> bool:
    """Whether no snapshot of the job's day or a later one was exported after the job's."""
    query = db.select(snapshots, snapshots.c.id).where(snapshots.c.day >= spec.day)
    row = db.first(query.order_by(snapshots.c.exported_at.desc()))
    return row is not None and row.id == spec.snapshot_id


def require_any(db: Transaction, done: str) -> None:
    """A shell without the workers' variables opens a new, empty registry, in which anything would seem to succeed."""
    if db.first(db.select(runs, runs.c.day)) is None:
        raise InputError(
            f"{done}, but this registry holds no run of feed {db.feed}. If the feed has run, "
            "set WATCHNEXT_HOME, WATCHNEXT_DATABASE_URL and --config as its workers have them, and repeat this."
        )


def list_unfinished_runs(db: Transaction, hours: float) -> list[sa.Row]:
    """Runs that began lately and have not ended. One that was killed looks the same as one at work."""
    query = db.select(runs, *runs.c["day", "job_key", "snapshot_id", "started_at"]).order_by(runs.c.day)
    return db.all(query.where(runs.c.running, runs.c.started_at > get_current_time() - timedelta(hours=hours)))


def finish(
    db: Transaction, job_key: str, verdict: Verdict, summary: str, attempt_id: AttemptId | None = None, **columns: Any
) -> None:
    """Needs the feed's lock."""
    ending = {"running": False, "finished_at": get_current_time(), "finished_change": db.change}
    db.update(runs, runs.c.job_key == job_key, verdict=verdict, summary=summary, **ending, **columns)
    attempts.record_result(db, attempt_id or AttemptId("command"), job_key)


def get(db: Transaction, job_key: str) -> sa.Row:
    row = db.first(db.select(runs).where(runs.c.job_key == job_key))
    if row is None:
        raise InputError("The registry no longer holds this run's export. Run the day again from its first task.")
    return row


def find_previous_evaluated_day(db: Transaction, day: date) -> date | None:
    query = db.select(runs, sa.func.max(runs.c.day)).where(runs.c.day < day, runs.c.evaluation.is_not(None))
    return db.column(query)[0]


def list_recent_runs(db: Transaction, days: int) -> list[dict[str, Any]]:
    """The last verdict on each of the latest days that have one, newest first."""
    row_number = sa.func.row_number().over(partition_by=runs.c.day, order_by=runs.c.finished_change.desc())
    names = "day", "verdict", "version", "served_version", "summary", "finished_at"
    ranked = (
        db.select(runs, *runs.c[names], row_number.label("row_number")).where(runs.c.verdict.is_not(None)).subquery()
    )
    query = sa.select(*ranked.c[names]).where(ranked.c.row_number == 1).order_by(ranked.c.day.desc()).limit(days)
    return [row._asdict() for row in db.all(query)]


def record_cost(db: Transaction, job_key: str, step: str, started_at: datetime, seconds: float, peak: int) -> None:
    """Keeps the slowest attempt, since a rerun that finds its output stored says nothing about the work."""
    values = {"started_at": started_at, "seconds": seconds, "peak_megabytes": peak}
    db.upsert(step_costs, step_costs.c.seconds < seconds, job_key=job_key, step=step, **values)


def list_step_costs(db: Transaction, job_key: str) -> list[dict[str, Any]]:
    query = db.select(step_costs, *step_costs.c["step", "started_at", "seconds", "peak_megabytes"])
    rows = db.all(query.where(step_costs.c.job_key == job_key).order_by(step_costs.c.started_at))
    return [row._asdict() for row in rows]


def list_finished(db: Transaction, first_day: date, end_day: date, simulated: bool | None = None) -> list[sa.Row]:
    """The runs with a verdict from `first_day` to the day before `end_day`, in the order in which they finished."""
    query = db.select(runs, *runs.c["day", "verdict", "snapshot_id", "data_checks"]).order_by(runs.c.finished_change)
    query = query.where(runs.c.verdict.is_not(None), runs.c.day >= first_day, runs.c.day < end_day)
    return db.all(query if simulated is None else query.where(runs.c.simulated == simulated))
