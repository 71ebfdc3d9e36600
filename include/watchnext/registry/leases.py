"""Leases on a day's working files. An erasure defers the deletion of those files until no lease covers the day."""

from datetime import date, timedelta

import sqlalchemy as sa

from watchnext.registry.database import Transaction
from watchnext.registry.tables import get_current_time, leases, runs


def acquire_lease(db: Transaction, holder: str, day: date, timeout: timedelta) -> None:
    db.upsert(leases, holder=holder, day=day, renewed_at=get_current_time(), expires_at=get_current_time() + timeout)


def renew_lease(db: Transaction, holder: str, timeout: timedelta) -> bool:
    """False if `holder` has no lease."""
    return bool(
        db.update(
            leases, leases.c.holder == holder, renewed_at=get_current_time(), expires_at=get_current_time() + timeout
        )
    )


def release_lease(db: Transaction, holder: str) -> None:
    db.delete(leases, leases.c.holder == holder)


def delete_expired_leases(db: Transaction, max_idle_time: timedelta) -> int:
    return db.delete(leases, _is_expired(max_idle_time))


def get_leased_days(db: Transaction) -> set[date]:
    return set(db.column(db.select(leases, leases.c.day)))


def get_actively_leased_days(db: Transaction, max_idle_time: timedelta) -> set[date]:
    """Ignores expired leases without deleting them, so it needs no write."""
    return set(db.column(db.select(leases, leases.c.day).where(~_is_expired(max_idle_time))))


def _is_expired(max_idle_time: timedelta) -> sa.ColumnElement[bool]:
    return (leases.c.expires_at <= get_current_time()) | (leases.c.renewed_at <= get_current_time() - max_idle_time)


def expire_run_leases(db: Transaction, day: date) -> None:
    """Unlike a release, an expiry makes the next erasure pass rescan what the runs of `day` have stored."""
    run_keys = db.select(runs, runs.c.job_key).where(runs.c.day == day)
    db.update(leases, leases.c.holder.in_(run_keys), expires_at=get_current_time())
