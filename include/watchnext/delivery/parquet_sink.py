"""Keeps the served lists in one Parquet file, which each delivery replaces atomically."""

from collections.abc import Iterable

from watchnext.delivery.batches import ListBatch
from watchnext.delivery.files import open_destination, write_lists
from watchnext.records import SinkConnection
from watchnext.settings.integrations import SinkSettings
from watchnext.storage.store import PARTIAL_SUFFIX


class ParquetSink:
    def __init__(self, settings: SinkSettings, connection: SinkConnection, feed: str) -> None:
        self._store, self._key = open_destination(connection.url, **connection.options)

    def has_lists(self) -> bool:
        return self._store.exists(self._key)

    def replace_lists(self, batches: Iterable[ListBatch]) -> None:
        # A killed delivery's partial file may hold users who were erased since.
        for path in self._store.fs.glob(self._store.path(f"{self._key}.*{PARTIAL_SUFFIX}")):
            self._store.delete(path.rpartition("/")[2])
        write_lists(self._store, self._key, batches)

    def close(self) -> None:
        """fsspec owns the connections."""
