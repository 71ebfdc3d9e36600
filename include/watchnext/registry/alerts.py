"""Delivery state of each alert on each channel. Delivery is at least once."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from watchnext.registry.database import Transaction
from watchnext.registry.tables import alerts, get_current_time

LEASE_DURATION = timedelta(minutes=10)  # a sender that has not finished by then was killed


def claim(db: Transaction, key: str, channel: str, problem: dict[str, str]) -> dict[str, str] | None:
    """The `problem` of the first claim, or None if the alert was sent or another sender holds its lease."""
    lease = {"claimed_at": get_current_time()}
    row = {
        "feed": db.feed,
        "key": key,
        "channel": channel,
        "at": get_current_time(),
        "problem": problem,
        "sent": False,
        **lease,
    }
    is_unclaimed = alerts.c.claimed_at.is_(None) | (alerts.c.claimed_at <= get_current_time() - LEASE_DURATION)
    retry = {"index_elements": list(alerts.primary_key), "set_": lease, "where": ~alerts.c.sent & is_unclaimed}
    statement = db.upsert_into(alerts).values(row).on_conflict_do_update(**retry)
    return db.connection.scalar(statement.returning(alerts.c.problem))


def release(db: Transaction, key: str, channel: str, delivered: bool) -> None:
    """Ends the lease. An alert that was not delivered can be claimed again at once."""
    db.update(alerts, alerts.c.key == key, alerts.c.channel == channel, ~alerts.c.sent, sent=delivered, claimed_at=None)


def list_pending_alerts(db: Transaction, since: datetime) -> list[sa.Row]:
    """Oldest first."""
    return db.all(db.select(alerts).where(~alerts.c.sent, alerts.c.at > since).order_by(alerts.c.at))
