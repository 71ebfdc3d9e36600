"""A source that is a database. Its partitions are days, and only those that changed are fetched."""

import time
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import sqlalchemy as sa
from propcache.api import cached_property
from pydantic import TypeAdapter

from watchnext.data.days import EARLIEST_DAY, get_day_end, get_day_of, get_day_start, list_days_between
from watchnext.data.sources.connection import Database
from watchnext.data.sources.engine import Engine
from watchnext.data.sources.fetching import decode_values, fetch_rows, fetch_tables, get_type_codes
from watchnext.data.sources.files import file_exists
from watchnext.data.sources.listing import Listing
from watchnext.data.sources.queries import (
    DAY,
    UNDATED,
    Column,
    EventQueries,
    bind_like,
    build_relation,
    create_bound_function,
    get_ticks_per_second,
)
from watchnext.data.sources.readers import normalize_types
from watchnext.data.sources.schema import PARTITION, Chunk, create_table_specs, normalize_header
from watchnext.errors import InputError
from watchnext.hashing import compute_digest
from watchnext.settings import Settings

_UNDATED_KEY, _WHOLE_TABLE_KEY = "undated", "all"
_SAMPLE_ROWS, _SENSOR_BATCH_ROWS = 50_000, 1_000


class SqlSource:
    def __init__(self, location: str, settings: Settings, engine: Engine) -> None:
        self.settings, self.engine, self.specs = settings, engine, create_table_specs(settings)
        self.database = Database(location)
        self.name = self.database.name
        self._headers: dict[str, list[str] | None] = {}
        self._relations: dict[str, sa.FromClause] = {}

    def close(self) -> None:
        self.database.close()

    def has_table(self, table: str) -> bool:
        if table not in self._headers:
            self._headers[table] = headers = self._read_headers(table)
            self._relations[table] = build_relation(self.specs[table], headers or [], self.database.dialect)
        return self._headers[table] is not None

    def read_table(self, table: str) -> Iterator[Chunk]:
        if self.has_table(table):
            yield from self._read_chunks(table, self._get_columns(table))

    def list_partitions(self, first_day: date, last_day: date, previous: Listing) -> Listing:
        watermark = self._get_watermark_column()
        last_value = None if watermark is None else self._parse_watermark(watermark, previous.watermark)
        changed = [] if watermark is None or last_value is None else [watermark >= bind_like(last_value)]
        if (queries := self._queries) is None or (earliest_day := self._find_earliest_day(queries, changed)) is None:
            return Listing(fingerprints={_WHOLE_TABLE_KEY: ""}, volatile={_WHOLE_TABLE_KEY})
        # With a watermark, later days are listed too, since a change is seen only once.
        end_day = (last_day if watermark is None else get_day_of(time.time(), self.settings.timezone)) + self._margin
        start_day = max(first_day if watermark is None else EARLIEST_DAY, min(earliest_day, last_day)) - self._margin
        days = list_days_between(start_day, end_day)
        if watermark is None:
            listing = Listing(fingerprints=self._compute_fingerprints(queries, days))
        else:
            listing = self._list_changes(queries, days, watermark, last_value, previous)
        recent = {
            str(day)
            for day in list_days_between(last_day - (self.settings.source.reread_days - 1) * DAY, last_day)
            if day >= first_day
        }
        needed = {_UNDATED_KEY, *map(str, list_days_between(first_day - self._margin, last_day + self._margin))}
        fingerprints = dict.fromkeys(recent, "") | listing.fingerprints
        update = {"fingerprints": fingerprints, "volatile": recent, "unneeded": fingerprints.keys() - needed}
        return listing.model_copy(update=update)

    def read_partitions(self, indices: Mapping[str, int]) -> Iterator[Chunk]:
        columns = self._get_columns("events")
        if _WHOLE_TABLE_KEY in indices or (queries := self._queries) is None:
            yield from self._read_chunks("events", columns, partitions=[indices[_WHOLE_TABLE_KEY]])
            return
        days = sorted(date.fromisoformat(key) for key in indices if key != _UNDATED_KEY)
        # Each gap between the days is a partition of its own, since the filter may merge ranges.
        starts = sorted({*days, *(day + DAY for day in days)})
        partitions = [indices.get(key) for key in (_UNDATED_KEY, *map(str, starts))]
        where = queries.build_filter(days, includes_undated=_UNDATED_KEY in indices)
        yield from self._read_chunks(
            "events", {**columns, PARTITION: queries.build_day_index(starts) - UNDATED}, where, partitions
        )

    def read_later_times(self, day: date) -> Iterator[tuple[str | None, Iterator[Chunk]]]:
        ts, queries = self._get_columns("events")["ts"], self._queries
        query = sa.select(ts).where(sa.true() if queries is None else ts >= queries.get_bound(day + DAY - self._margin))
        with self.database.connect("events") as connection:
            for index, (times,) in enumerate(fetch_rows(connection, query, _SENSOR_BATCH_ROWS)):
                yield None, iter([Chunk(normalize_types(pa.table({"ts": times})), "table events", partition=index)])

    def read_sample(self) -> Iterator[Chunk]:
        self._get_watermark_column()
        if self._queries:
            self._compute_fingerprints(self._queries, [get_day_of(time.time(), self.settings.timezone)])
        return islice(self._read_chunks("events", self._get_columns("events"), limit=_SAMPLE_ROWS), 1)

    def has_marker(self, marker: str) -> bool:
        return file_exists(marker)

    def run_complete_query(self, query: str, day: date) -> bool:
        """`:start` and `:end` compare with a column that has no zone as the export reads it: in `timezone`."""
        zone, is_postgresql = ZoneInfo(self.settings.timezone), self.database.dialect.name == "postgresql"
        start, end = (datetime.fromtimestamp(edge(day, zone.key), zone) for edge in (get_day_start, get_day_end))
        values = {"day": day, "start": start, "end": end}
        if not is_postgresql and (":start" in query or ":end" in query):
            values |= {"start": self._format_like_ts(start), "end": self._format_like_ts(end)}
        text = sa.text(query)
        with self.database.connect("source.complete_query") as connection:
            if is_postgresql:
                connection.execute(sa.select(sa.func.set_config("TimeZone", zone.key, True)))
            names = text.compile().params
            typed = (sa.bindparam(name, values[name], bind_like(values[name]).type) for name in names if name in values)
            return bool(connection.scalar(text.bindparams(*typed)))

    def _format_like_ts(self, moment: datetime) -> Any:
        sample = self._latest_ts
        if isinstance(sample, str) and self._queries:
            zone = datetime.fromisoformat(sample.removesuffix(" UTC") + "Z" * sample.endswith(" UTC")).tzinfo
            return moment.astimezone(zone or moment.tzinfo).replace(tzinfo=None).isoformat(sample[10:11] or " ")
        return (
            moment.replace(tzinfo=None)
            if isinstance(sample, datetime) and not sample.tzinfo
            else moment.astimezone(UTC)
        )

    @cached_property
    def _latest_ts(self) -> Any:
        """Any value for a column of times, and otherwise the largest, which shows the unit or the text format."""
        ts = self._get_columns("events")["ts"]
        sample = self._fetch_value(sa.select(ts).where(ts.is_not(None)).limit(1))
        return sample if isinstance(sample, date) else self._fetch_value(sa.select(sa.func.max(ts)))

    @property
    def _margin(self) -> timedelta:
        """How far a row can sort from its day: text with mixed offsets sorts by local time."""
        return DAY * isinstance(self._latest_ts, str)

    @cached_property
    def _queries(self) -> EventQueries | None:
        """None if `ts` does not sort chronologically, so that all rows must be read."""
        columns, sample = self._get_columns("events"), self._latest_ts
        if (get_bound := create_bound_function(sample, self.settings.timezone)) is None:
            return None
        ts, is_unordered = columns["ts"], None
        if isinstance(sample, str):
            is_unordered = sa.and_(ts.not_like("____-__-__%"), ts != "")
        elif not isinstance(sample, date) and get_ticks_per_second(sample) != 1:
            is_unordered = sa.and_(
                ts >= get_day_start(EARLIEST_DAY, self.settings.timezone), ts < get_bound(EARLIEST_DAY)
            )
        if is_unordered is not None and self._fetch_value(sa.select(ts).where(is_unordered).limit(1)) is not None:
            return None
        return EventQueries(columns, get_bound)

    def _find_earliest_day(self, queries: EventQueries, where: list[Column]) -> date | None:
        ts = queries.columns["ts"]
        earliest = self._fetch_value(sa.select(sa.func.min(ts)).where(ts >= queries.get_bound(EARLIEST_DAY), *where))
        if isinstance(earliest, int | float | Decimal):
            earliest = datetime.fromtimestamp(float(earliest) / (get_ticks_per_second(earliest) or 1), UTC)
        try:
            return date.max if earliest is None else date.fromisoformat(str(earliest)[:10]) - DAY
        except ValueError:
            return None

    def _compute_fingerprints(self, queries: EventQueries, days: list[date]) -> dict[str, str]:
        with self.database.connect("events") as connection:
            query = queries.build_summary(
                days,
                list(queries.columns.values()),
                lambda columns: queries.build_checksums(columns, connection.dialect),
            )
            return {
                # The last digits of a sum of floats depend on the order of the rows.
                _get_key(days, index): compute_digest(
                    [list(queries.columns), [f"{v:.11g}" if isinstance(v, float) else str(v) for v in values]]
                )
                for index, *values in map(list, connection.execute(query))
            }

    def _list_changes(
        self, queries: EventQueries, days: list[date], watermark: Column, last_value: Any, previous: Listing
    ) -> Listing:
        """Looks only at rows from the last watermark on. Rows may still be added with exactly that value."""
        where = [] if last_value is None else [watermark >= bind_like(last_value)]
        latest = self._fetch_value(sa.select(sa.func.max(watermark)).where(*where))
        if (latest := last_value if latest is None else latest) is None:
            raise InputError(f"source.watermark_column {watermark.name} has no value. Fill it, or remove the setting.")

        def count_rows(columns: list[Column]) -> list[Column]:
            return [
                sa.func.count(),
                sa.func.count(sa.case((columns[0] == bind_like(latest), 1))),
                sa.func.max(columns[0]),
            ]

        fingerprints, counts = {} if last_value is None else dict(previous.fingerprints), {}
        with self.database.connect("events") as connection:
            result = connection.execute(queries.build_summary(days, [watermark], count_rows, *where))
            type_code = get_type_codes(result)[-1]
            for index, row_count, latest_count, largest in map(list, result):
                key, (largest,) = _get_key(days, index), decode_values([largest], type_code, connection.dialect)
                counts[key] = latest_count
                if largest != last_value or row_count != previous.watermark_counts.get(key):
                    fingerprints[key] = compute_digest([fingerprints.get(key), str(largest), row_count])
        encoded = TypeAdapter(type(latest)).dump_json(latest).decode()
        return Listing(fingerprints=fingerprints, watermark=encoded, watermark_counts=counts)

    def _get_watermark_column(self) -> Column | None:
        if not (name := self.settings.source.watermark_column) or not self.has_table("events"):
            return None
        for column in self._relations["events"].c:
            if normalize_header(column.name) == normalize_header(name):
                return column
        raise InputError(
            f"Table {self.specs['events'].source_name} has no column {name}. Correct source.watermark_column."
        )

    def _parse_watermark(self, column: Column, encoded: str | None) -> Any:
        sample = encoded and self._fetch_value(sa.select(column).where(column.is_not(None)).limit(1))
        return None if sample is None or encoded is None else TypeAdapter(type(sample)).validate_json(encoded)

    def _fetch_value(self, query: sa.Select[Any]) -> Any:
        with self.database.connect("events") as connection:
            result = connection.execute(query)
            (type_code,) = get_type_codes(result)
            return decode_values([result.scalar()], type_code, connection.dialect)[0]

    def _read_headers(self, table: str) -> list[str] | None:
        spec = self.specs[table]
        with self.database.connect(table) as connection:
            if spec.settings.query or "." in spec.source_name or sa.inspect(connection).has_table(spec.source_name):
                relation = build_relation(spec, [], connection.dialect)
                return list(connection.execute(sa.select(sa.text("*")).select_from(relation).limit(0)).keys())
        if spec.must_exist:
            raise InputError(
                f"{self.name} has no table {spec.source_name}. Give its name in {spec.setting}.table, "
                f"or a SELECT in {spec.setting}.query."
            )
        return None

    def _get_columns(self, table: str) -> dict[str, Column]:
        self.has_table(table)
        spec, columns = self.specs[table], list(self._relations[table].c)
        matched = spec.match_headers(self._headers[table] or [], f"Table {spec.source_name}")
        return {name: columns[index] for name, index in matched.items()}

    def _read_chunks(
        self,
        table: str,
        columns: Mapping[str, Column],
        where: Column | None = None,
        partitions: list[int | None] | None = None,
        limit: int | None = None,
    ) -> Iterator[Chunk]:
        """A PARTITION column holds indices into `partitions`; rows that map to None are dropped."""
        query = sa.select(*(column.label(f"c{index}") for index, column in enumerate(columns.values()))).limit(limit)
        first_row, headers = 1, self._headers[table] or []
        with self.database.connect(table) as connection:
            for arrays in fetch_tables(
                connection, query if where is None else query.where(where), self.engine.directory
            ):
                values = dict(zip(columns, arrays, strict=True))
                indices = values.get(PARTITION, pa.repeat(0, len(arrays[0])))
                values[PARTITION] = pa.array(partitions or [0], pa.int32()).take(indices)
                rows = normalize_types(pa.table(values).filter(values[PARTITION].is_valid()))
                yield Chunk(rows, f"table {table}", headers, first_row)
                first_row += len(rows)


def _get_key(days: list[date], index: int) -> str:
    return _UNDATED_KEY if index == UNDATED else str(days[index])
