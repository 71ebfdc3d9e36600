"""Which state of the served lists each downstream target, the Airflow asset or a sink, last received."""

from datetime import datetime

import sqlalchemy as sa

from watchnext.hashing import compute_digest
from watchnext.registry import assignments, experiments, lists
from watchnext.registry.database import Transaction
from watchnext.registry.tables import audit, deliveries, get_current_time, list_sets, live, runs
from watchnext.settings.integrations import SinkSettings

ASSET_TARGET = "asset"


def get_sink_target(name: str, settings: SinkSettings) -> str:
    """Changes with the sink's destination, so that a new destination is not taken to be current."""
    destination = settings.model_dump() | {"url": (settings.url or "").rpartition("@")[2]}
    return f"sink/{name}/{compute_digest(destination)}"


def compute_live_fingerprint(db: Transaction) -> str | None:
    """Changes with every publish, refresh, rollback, takedown, erasure and enrollment. None if nothing is live."""
    live_sets = experiments.get_live_sets(db)
    set_ids = {arm: [served.id, served.revision] if served.revision else served.id for arm, served in live_sets.items()}
    if not set_ids:
        return None
    phase = experiments.get_running_phase(db)
    enrollment = [phase.split, assignments.get_enrolled_change(db)] if phase else []
    return compute_digest([set_ids, sorted(lists.list_hidden_videos(db)), lists.count_erased_users(db), *enrollment])


def find_delivery(db: Transaction, target: str) -> sa.Row | None:
    return db.first(db.select(deliveries).where(deliveries.c.target == target))


def get_delivered_fingerprint(db: Transaction, target: str) -> str | None:
    delivery = find_delivery(db, target)
    return delivery.fingerprint if delivery else None


def record_delivery(db: Transaction, target: str, fingerprint: str, read_at: datetime | None = None) -> None:
    db.upsert(deliveries, target=target, fingerprint=fingerprint, delivered_at=read_at or get_current_time())


def invalidate_delivery(db: Transaction, target: str) -> None:
    db.update(deliveries, deliveries.c.target == target, fingerprint="")


def find_first_change(db: Transaction, after: datetime | None) -> datetime | None:
    """The first publish, command or verdict after `after`; without it, when the live lists went live."""
    if after is None:
        return db.column(db.select(live, sa.func.min(live.c.since)))[0]
    columns = live.c.since, list_sets.c.refreshed_at, audit.c.at, runs.c.finished_at
    times = [db.column(db.select(column.table, sa.func.min(column)).where(column > after))[0] for column in columns]
    return min(filter(None, times), default=after)
