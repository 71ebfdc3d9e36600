"""Tracks which state of the served lists the Airflow asset has announced."""

from watchnext.registry import deliveries
from watchnext.workspace import Workspace


def record_announcement(workspace: Workspace) -> bool:
    """Record the current state as announced. Returns whether it differs from the last announced state."""
    with workspace.registry.read() as db:
        fingerprint = deliveries.compute_live_fingerprint(db)
        if fingerprint is None or fingerprint == deliveries.get_delivered_fingerprint(db, deliveries.ASSET_TARGET):
            return False
    with workspace.registry.write() as db:
        deliveries.record_delivery(db, deliveries.ASSET_TARGET, fingerprint)
    return True
