"""Brings a sink up to date with the served lists."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Protocol

from watchnext.delivery.batches import ListBatch, iterate_served_lists
from watchnext.delivery.parquet_sink import ParquetSink
from watchnext.delivery.redis_sink import RedisSink
from watchnext.delivery.sql_sink import SqlSink
from watchnext.errors import InputError
from watchnext.records import SinkConnection
from watchnext.registry import deliveries
from watchnext.registry.locks import hold_lock
from watchnext.registry.tables import get_current_time
from watchnext.settings.integrations import SinkSettings
from watchnext.workspace import Workspace


class Sink(Protocol):
    def has_lists(self) -> bool: ...

    def replace_lists(self, batches: Iterable[ListBatch]) -> None:
        """Atomic for the sink's readers, also if the process is killed."""

    def close(self) -> None: ...


SINK_TYPES: dict[str, Callable[[SinkSettings, SinkConnection, str], Sink]] = {
    "parquet": ParquetSink,
    "redis": RedisSink,
    "sql": SqlSink,
}


def update_sink(workspace: Workspace, name: str, connection: SinkConnection | None = None, force: bool = False) -> bool:
    """Returns False if the sink was current. `connection` is the resolved form of the sink's `connection_id`."""
    settings, registry = workspace.settings.sinks[name], workspace.registry
    if connection is None and settings.connection_id:
        raise InputError(f"Only the deliver DAG can read sinks.{name}.connection_id. Trigger it, or set a url instead.")
    sink = SINK_TYPES[settings.type](settings, connection or SinkConnection(url=str(settings.url)), registry.feed)
    target = deliveries.get_sink_target(name, settings)
    # The lock precedes the read, so an older state never overwrites a newer one.
    with closing(sink), hold_lock(registry, f"sink-{name}"):
        read_at = get_current_time()
        with registry.read() as db:
            fingerprint = deliveries.compute_live_fingerprint(db)
            is_current = fingerprint == deliveries.get_delivered_fingerprint(db, target)
            if fingerprint is None or (is_current and not force and sink.has_lists()):
                return False
            # If this process is killed after the swap, and the lists are then rolled back, the sink must not
            # count as current.
            with registry.write() as writer:
                deliveries.invalidate_delivery(writer, target)
            sink.replace_lists(iterate_served_lists(db))
        with registry.write() as db:
            deliveries.record_delivery(db, target, fingerprint, read_at)
    return True
