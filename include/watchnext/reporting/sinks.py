"""How far each sink lags behind the served lists."""

from datetime import datetime

from pydantic import BaseModel

from watchnext.registry import deliveries
from watchnext.registry.database import Transaction
from watchnext.settings import Settings


class SinkStatus(BaseModel):
    name: str
    type: str
    is_current: bool
    delivered_at: datetime | None
    lag_seconds: float  # since the first change that the sink lacks


def list_sink_statuses(db: Transaction, settings: Settings, at: datetime) -> list[SinkStatus]:
    fingerprint = deliveries.compute_live_fingerprint(db) if settings.sinks else None
    statuses = []
    for name, sink in settings.sinks.items():
        delivery = deliveries.find_delivery(db, deliveries.get_sink_target(name, sink))
        is_current = fingerprint == (delivery.fingerprint if delivery else None)
        delivered_at = delivery.delivered_at if delivery else None
        changed_at = at if is_current else deliveries.find_first_change(db, after=delivered_at) or at
        lag_seconds = max((at - changed_at).total_seconds(), 0)
        statuses.append(
            SinkStatus(
                name=name, type=sink.type, is_current=is_current, delivered_at=delivered_at, lag_seconds=lag_seconds
            )
        )
    return statuses
