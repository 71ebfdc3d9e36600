"""The interface of a source, and which implementation a location names."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import date
from typing import Protocol

import fsspec

from watchnext.data.sources.engine import Engine, open_engine
from watchnext.data.sources.files import FileSource
from watchnext.data.sources.listing import Listing
from watchnext.data.sources.schema import Chunk, TableSpec
from watchnext.errors import InputError
from watchnext.settings import Settings


class Source(Protocol):
    """`events` consists of partitions, which are read again only when they change: files, or days of a SQL table."""

    name: str  # without secrets
    engine: Engine
    specs: dict[str, TableSpec]

    def has_table(self, table: str) -> bool: ...

    def read_table(self, table: str) -> Iterator[Chunk]:
        """Nothing for an optional table that is absent."""

    def list_partitions(self, first_day: date, last_day: date, previous: Listing) -> Listing:
        """At least the partitions with events on those days or without a valid time."""

    def read_partitions(self, indices: Mapping[str, int]) -> Iterator[Chunk]:
        """The events of the partitions whose keys are given, labelled with their indices."""

    def read_later_times(self, day: date) -> Iterator[tuple[str | None, Iterator[Chunk]]]:
        """At least the `ts` of each event after `day`, in parts, likeliest first, with a fingerprint if cacheable."""

    def read_sample(self) -> Iterator[Chunk]: ...

    def has_marker(self, marker: str) -> bool: ...

    def run_complete_query(self, query: str, day: date) -> bool: ...

    def close(self) -> None: ...


def is_database(location: str) -> bool:
    scheme, separator, _ = location.partition("://")
    return bool(separator) and scheme.split("::")[0] not in fsspec.available_protocols()


@contextmanager
def open_source(location: str, settings: Settings) -> Iterator[Source]:
    if not location.strip():
        raise InputError("No source was given. Pass a directory or a SQLAlchemy URL, or set source.location.")
    with open_engine(settings) as engine:
        source: Source
        if is_database(location):
            from watchnext.data.sources.sql import SqlSource  # SQLAlchemy is slow to import

            source = SqlSource(location, settings, engine)
        else:
            source = FileSource(location, settings, engine)
        with closing(source):
            yield source
