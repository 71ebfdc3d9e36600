"""Keeps the converted events of an export in files by day, so that sorting a day reads only that day's rows."""

from collections import defaultdict
from datetime import date, timedelta
from functools import reduce
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import to_mask, to_numpy
from watchnext.data.days import MICROS, get_day_end, get_day_start
from watchnext.data.sources.engine import Engine
from watchnext.data.sources.heartbeats import build_merge_query
from watchnext.data.sources.schema import EVENT_KEY, TableSpec
from watchnext.data.sources.spill import read_spill_file, write_spill_file
from watchnext.data.sources.staging import StagedTable
from watchnext.settings import Settings

_EPOCH = date(1970, 1, 1)
_METADATA_COLUMNS = ["partition", "day", "rejection"]


class StagedEvents(StagedTable):
    """Only the usable events from `first_day` to `last_day` are kept, and the DuckDB table stays empty."""

    def __init__(self, engine: Engine, spec: TableSpec, settings: Settings, first_day: date, last_day: date) -> None:
        super().__init__(engine, spec, settings)
        self._first_day, self._last_day = first_day, last_day
        self._empty_table = self.fetch(f"FROM {self.name}").drop_columns(_METADATA_COLUMNS)
        self._paths: dict[date, list[Path]] = defaultdict(list)

    def read_rows(self, *days: date) -> pa.Table:
        """Unsorted and with duplicates. The columns are in sort order."""
        names = [*EVENT_KEY, *sorted(set(self.columns) - set(EVENT_KEY))]
        tables = [self.cast_columns(read_spill_file(path)) for day in days for path in self._paths.get(day, ())]
        return pa.concat_tables([self._empty_table, *tables], promote_options="default").select(names)

    def read_day(self, day: date) -> tuple[pa.Table, int]:
        """The distinct events in snapshot order, and the number of duplicates. Thread-safe."""
        has_heartbeats = self.settings.source.heartbeat_gap_seconds
        rows = (self._merge_heartbeats(day) if has_heartbeats else self.read_rows(day)).combine_chunks()
        rows = rows.sort_by([(name, "ascending") for name in rows.column_names])
        events = _drop_repeated_rows(rows)
        return events, len(rows) - len(events)

    def _merge_heartbeats(self, day: date) -> pa.Table:
        # A viewing may cross midnight.
        rows = self.read_rows(*(day + timedelta(days=offset) for offset in (-1, 0, 1)))
        start, end = (edge(day, self.settings.timezone) * MICROS for edge in (get_day_start, get_day_end))
        distinct = "SELECT DISTINCT * REPLACE (epoch_us(ts) AS ts) FROM heartbeats"
        query = build_merge_query(distinct, rows.column_names, self.settings.source)
        with self.connection.cursor() as cursor:
            viewings = cursor.register("heartbeats", rows).sql(query).filter(f"ts >= {start} AND ts < {end}")
            return self.cast_columns(viewings.to_arrow_table())

    def _store_rows(self, rows: pa.Table) -> None:
        # Rejected rows get the day 1970-01-01, which is before `first_day`.
        day_numbers = np.where(
            to_mask(rows["rejection"].is_null()), to_numpy(rows["day"].cast("int32").fill_null(0)), 0
        )
        events = rows.drop_columns(_METADATA_COLUMNS)
        if (np.diff(day_numbers) < 0).any():  # daily files are in order already
            order = np.argsort(day_numbers, kind="stable")
            events, day_numbers = events.take(order), day_numbers[order]
        starts = np.flatnonzero(np.diff(day_numbers, prepend=-1))
        for start, end in pairwise([*starts, len(events)]):
            if self._first_day <= (day := _EPOCH + timedelta(days=int(day_numbers[start]))) <= self._last_day:
                self._paths[day].append(write_spill_file(self.directory, events[start:end]))


def _drop_repeated_rows(rows: pa.Table) -> pa.Table:
    """`rows` are sorted. Two nulls are equal."""
    differences = (
        pc.coalesce(pc.not_equal(column[1:], column[:-1]), pc.xor(column[1:].is_null(), column[:-1].is_null()))
        for column in rows.columns
    )
    is_new = to_mask(reduce(pc.or_, differences))
    return rows if is_new.all() else rows.filter(np.append(True, is_new))
