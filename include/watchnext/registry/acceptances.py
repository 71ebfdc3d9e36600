"""Accepted data-check failures."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

from watchnext.errors import InputError
from watchnext.records import Acceptance
from watchnext.registry import attempts, audit, runs
from watchnext.registry.database import Transaction
from watchnext.registry.tables import accepted_checks


def accept_checks(
    db: Transaction, names: Sequence[str], day: date | None, days: int, audit_context: audit.AuditContext
) -> tuple[date, date]:
    """Accept the failures that stopped `day`, for up to `days` days. Returns the first and the last day."""
    day, failed = get_failed_checks(db, names, day)
    last_day = day + timedelta(days=days - 1)
    for name in names:
        values = {"last_day": last_day, "violations": failed[name].get("violations")}
        db.upsert(
            accepted_checks, name=name, first_day=day, who=audit_context.who, reason=audit_context.reason, **values
        )
        audit.record(db, "accept", f"{name} from {day} to {last_day}", audit_context)
    return day, last_day


def get_failed_checks(db: Transaction, names: Sequence[str], day: date | None) -> tuple[date, dict[str, Any]]:
    """The day, by default the latest, and the data checks that stopped it. `names` must be among them."""
    run = attempts.get_latest_result(db, day)
    failed = {check["name"]: check for check in run.data_checks if check["blocking"] and not check["passed"]}
    if not names or not set(names) <= set(failed):
        raise InputError(f"Name data checks that stopped {run.day}. Those are: {', '.join(failed) or 'none'}.")
    return run.day, failed


def list_active(db: Transaction, day: date) -> dict[str, list[Acceptance]]:
    """By check name, newest first. An acceptance ends on the first later day on which its check passes."""
    query = db.select(accepted_checks).where(accepted_checks.c.first_day <= day, accepted_checks.c.last_day >= day)
    active: dict[str, list[Acceptance]] = {}
    for row in db.all(query.order_by(accepted_checks.c.first_day.desc())):
        later_runs = {run.day: run for run in runs.list_finished(db, row.first_day + timedelta(days=1), day)}
        checks = (check for run in later_runs.values() for check in run.data_checks)
        has_recovered = any(check["name"] == row.name and check["passed"] for check in checks)
        # Revision 0001 recorded no violations, so a later day's failure cannot be compared with them.
        if not has_recovered and (row.violations is not None or row.first_day == day):
            active.setdefault(row.name, []).append(Acceptance.model_validate(row._asdict()))
    return active
