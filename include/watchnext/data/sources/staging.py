"""Stages a table's chunks in DuckDB, converts them, and counts the rows that cannot be used."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from watchnext.data.arrays import EMBEDDING, TEXT, TIME
from watchnext.data.days import EARLIEST_DAY, MICROS, get_day_start
from watchnext.data.sources.conversion import REASONS, SQL_TYPES, TEXT_TYPES, TOO_EARLY, ColumnConverter
from watchnext.data.sources.engine import Engine, quote_name, quote_text
from watchnext.data.sources.formats import CONDITIONS, TIME_KINDS, TableFormats
from watchnext.data.sources.listing import PartitionSummary
from watchnext.data.sources.rejections import MALFORMED_LINE, SAMPLE_COUNT, Rejection
from watchnext.data.sources.schema import LINE_ERROR, PARTITION, UNMAPPED, Chunk, TableSpec
from watchnext.data.sources.spill import read_spill_file, write_spill_file
from watchnext.errors import InputError
from watchnext.settings import Settings

_BATCH_BYTES = 32 << 20  # small chunks are converted together, since planning the query takes milliseconds
# Under ten digits, since a larger count is a Unix timestamp.
_DURATION_VALUE = r"\s*(\d{1,9}([.,]\d+)?\s*%?|\d+:\d\d(:\d\d)?([.,]\d+)?|PT[\d.HMS]+)\s*"
_RATIO_NAME = re.compile(r"pct|percent|ratio|fraction|rate|progress|completion", re.IGNORECASE)
_ARROW_TYPES = {"VARCHAR": TEXT, "BIGINT": TIME, "DOUBLE": pa.float64(), "BOOLEAN": pa.bool_(), "FLOAT[]": EMBEDDING}
_MAX_DAY_NUMBER = (date.max - date(1970, 1, 2)).days


class StagedTable:
    """Converted rows are in the DuckDB table `name`, with the columns `partition`, `day` and `rejection` added."""

    def __init__(self, engine: Engine, spec: TableSpec, settings: Settings) -> None:
        self.connection, self.directory = engine.connection, engine.directory
        self.spec, self.settings, self.name = spec, settings, spec.name
        self.partitions: dict[int, PartitionSummary] = defaultdict(PartitionSummary)
        self.columns: list[str] = []  # those that some chunk has
        self._deferred: dict[Path, Chunk] = {}  # each batch's rows are in its file
        self._earliest_micros = get_day_start(EARLIEST_DAY, settings.timezone) * MICROS
        columns = ", ".join(f"{quote_name(name)} {SQL_TYPES[kind]}" for name, kind in spec.kinds.items())
        self.connection.execute(
            f"CREATE OR REPLACE TABLE {self.name} (partition INT, day DATE, rejection VARCHAR, {columns})"
        )

    def load(self, chunks: Iterable[Chunk]) -> None:
        """Converts typed rows. Text waits for `convert`, and adds to the evidence that `decide_formats` needs."""
        for batch in self._create_batches(chunks):
            types = self._register_batch(batch)
            self._reject_unmapped_watch_column(batch)
            text_columns = [n for n in types if types[n].id in TEXT_TYPES and self.spec.kinds.get(n) in CONDITIONS]
            for name in text_columns:
                self._gather_evidence(name, has_semicolons=batch.delimiter == ";")
            if text_columns:
                self._deferred[write_spill_file(self.directory, batch.rows)] = replace(batch, rows=pa.table({}))
            else:
                self._convert_batch(batch, {})

    def convert(self, formats: TableFormats) -> None:
        """Afterwards, `partitions` holds the days and the rejections of every loaded row."""
        for path, batch in self._deferred.items():
            self._convert_batch(replace(batch, rows=read_spill_file(path)), formats)
            path.unlink()
        self._deferred = {}

    def list_rejections(self) -> list[Rejection]:
        return [rejection for partition in self.partitions.values() for rejection in partition.rejections]

    def fetch(self, query: str) -> pa.Table:
        return self.cast_columns(self.connection.sql(query).to_arrow_table())

    def cast_columns(self, table: pa.Table) -> pa.Table:
        """To the types that the standard columns have in a snapshot."""
        types = {name: _ARROW_TYPES[SQL_TYPES[kind]] for name, kind in self.spec.kinds.items()}
        return table.cast(pa.schema((field.name, types.get(field.name, field.type)) for field in table.schema))

    def _store_rows(self, rows: pa.Table) -> None:
        self.connection.from_arrow(rows).query("converted", f"INSERT INTO {self.name} BY NAME FROM converted")

    def _create_batches(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for _, similar_chunks in groupby(chunks, lambda chunk: (chunk.rows.schema, chunk.delimiter)):
            tables, byte_count = [], 0
            for chunk in similar_chunks:
                tables.append(self._add_metadata(chunk))
                if (byte_count := byte_count + tables[-1].nbytes) >= _BATCH_BYTES:
                    yield replace(chunk, rows=pa.concat_tables(tables))
                    tables, byte_count = [], 0
            if tables:
                yield replace(chunk, rows=pa.concat_tables(tables))

    def _add_metadata(self, chunk: Chunk) -> pa.Table:
        rows, row_count = chunk.rows, len(chunk.rows)
        for index in rows[PARTITION].unique().to_pylist() if PARTITION in rows.column_names else [chunk.partition]:
            summary = self.partitions[index]
            summary.origin, summary.headers = chunk.origin, list(chunk.headers)
            summary.columns = sorted({*summary.columns, *rows.column_names} & self.spec.kinds.keys())
            summary.has_fixed_columns = chunk.has_fixed_columns
        metadata = {
            PARTITION: np.full(row_count, chunk.partition, np.int32),
            LINE_ERROR: pa.nulls(row_count, pa.string()),
            "$row": np.arange(chunk.first_row, chunk.first_row + row_count),
        }
        return pa.table(metadata | dict(zip(rows.column_names, rows.columns, strict=True)))

    def _register_batch(self, batch: Chunk) -> dict[str, DuckDBPyType]:
        """As the view `batch`. Returns the types of its columns."""
        view = self.connection.register("batch", batch.rows).view("batch")
        return dict(zip(view.columns, view.types, strict=True))

    def _gather_evidence(self, name: str, has_semicolons: bool) -> None:
        kind, value = self.spec.kinds[name], f"clean_value({quote_name(name)}::VARCHAR)"
        if kind in TIME_KINDS:  # only such dates prove an order, and there are few distinct ones
            value = rf"nullif(regexp_extract({quote_name(name)}::VARCHAR, '^\s*(\d\d?[-/]\d\d?[-/]\d{{4}})', 1), '')"
        sums = ", ".join(f"sum(row_count) FILTER ({condition})" for condition in CONDITIONS[kind].values())
        query = f"""SELECT partition, {sums} FROM (
            SELECT "{PARTITION}" AS partition, {value} AS x, {has_semicolons} AS has_semicolons, count(*) AS row_count
            FROM batch GROUP BY ALL) WHERE x IS NOT NULL GROUP BY ALL"""
        for index, *counts in self.connection.execute(query).fetchall():
            evidence = self.partitions[index].evidence.setdefault(name, Counter())
            evidence.update({key: count for key, count in zip(CONDITIONS[kind], counts, strict=True) if count})

    def _convert_batch(self, batch: Chunk, formats: TableFormats) -> None:
        types = self._register_batch(batch)
        names = [name for name in self.spec.kinds if name in types]
        self.columns += [name for name in names if name not in self.columns]
        converter = ColumnConverter(self.spec, self.settings.source, formats, batch.origin, bool(batch.delimiter))
        steps = {name: converter.build_steps(name, types[name]) for name in names}
        query = "FROM batch"
        # One projection per step, so that a macro evaluates its argument once.
        for step, (before, after) in enumerate((("", "$1"), ("$1", "$2"), ("$2", "$3"))):
            values = (
                f"{steps[n][step].replace('{x}', quote_name(n + before))} AS {quote_name(n + after)}" for n in names
            )
            query = f"SELECT *, {', '.join(values)} FROM ({query})"
        day, columns = "NULL::DATE", ", ".join(f"{quote_name(name + '$3')} AS {quote_name(name)}" for name in names)
        if "ts" in names:
            day_number = f'least(to_local("ts$3") // {86_400 * MICROS}, {_MAX_DAY_NUMBER})::INT'
            day = f"""CASE WHEN "ts$3" >= {self._earliest_micros} THEN DATE '1970-01-01' + {day_number} END"""
        rows = self.connection.sql(
            f"""SELECT "{PARTITION}" AS partition, {day} AS day, {self._build_rejection(names)} AS rejection, {columns}
            FROM ({query})"""
        ).to_arrow_table()
        self.connection.unregister("batch")
        self._summarize_rows(rows)
        self._store_rows(rows)

    def _summarize_rows(self, rows: pa.Table) -> None:
        groups = self.connection.from_arrow(rows).aggregate(
            f"partition, day, split_part(rejection, chr(9), 1), count(*), min(rejection, {SAMPLE_COUNT})"
        )
        for index, day, reason, row_count, rejections in groups.order("ALL").fetchall():
            summary = self.partitions[index]
            if reason:
                samples = [_describe_sample(rejection, summary.origin) for rejection in rejections]
                summary.rejections.append(Rejection(day=day, reason=reason, row_count=row_count, samples=samples))
            elif day:
                summary.rows_by_day[day] = summary.rows_by_day.get(day, 0) + row_count

    def _build_rejection(self, names: Sequence[str]) -> str:
        """NULL for a usable row. Otherwise its reason, row number and value, separated by tabs."""
        cases = [(f'"{LINE_ERROR}" IS NOT NULL', MALFORMED_LINE, f'"{LINE_ERROR}"')]
        for name in names:
            kind, present, converted = self.spec.kinds[name], quote_name(name + "$1"), quote_name(name + "$3")
            value = "NULL" if name == "user_id" else f"'''' || left({quote_name(name)}::VARCHAR, 40) || ''''"
            if kind in REASONS:
                is_invalid = f"{converted} IS NULL" + ("" if kind == "id" else f" AND {present} IS NOT NULL")
                cases.append((is_invalid, f"{name} {REASONS[kind]}", value))
            if kind == "time":
                cases.append((f"{converted} IS NULL", f"{name} is empty", value))
                cases.append((f"{converted} < {self._earliest_micros}", f"{name} {TOO_EARLY}", value))
        row = """lpad("$row"::VARCHAR, 12, '0')"""  # padded, so that the first rows sort first
        whens = (f"WHEN {test} THEN concat_ws(chr(9), {quote_text(why)}, {row}, {value})" for test, why, value in cases)
        return f"CASE {' '.join(whens)} END"

    def _reject_unmapped_watch_column(self, batch: Chunk) -> None:
        for name in (name for name in batch.rows.column_names if name.startswith(UNMAPPED)):
            query = f"SELECT 1 FROM batch WHERE regexp_full_match({quote_name(name)}::VARCHAR, $pattern) LIMIT 1"
            if self.connection.execute(query, {"pattern": _DURATION_VALUE}).fetchone():
                header = name.removeprefix(UNMAPPED)
                is_ratio = _RATIO_NAME.search(header) and "duration" not in header.lower()
                column, unit = ("watch_ratio", "watch_ratio_unit") if is_ratio else ("watch_seconds", "watch_unit")
                raise InputError(
                    f"{batch.origin}: numeric column {header} is not read, so a skipped video would count as "
                    f'watched. Map it with source.events.columns = {{ {column} = "{header}" }} and check '
                    f"source.{unit}, or set "
                    'source.events.columns = { watch_seconds = "" } if the log has no watch time.'
                )


def check_columns(spec: TableSpec, partitions: Iterable[PartitionSummary]) -> list[str]:
    """Raises if no partition has a required column. Returns a description of each column that only some have."""
    summaries, descriptions = [summary for summary in partitions if summary.headers], []
    for name in spec.kinds if summaries else ():
        lacking = [summary for summary in summaries if name not in summary.columns]
        if len(lacking) == len(summaries) and name in spec.required_columns:
            raise spec.create_missing_column_error(name, lacking[0].origin, lacking[0].headers)
        if len(lacking) < len(summaries) and (files := [s.origin for s in lacking if s.has_fixed_columns]):
            descriptions.append(
                f"{spec.name}.{name} is missing from {len(files):,} of {len(summaries):,} files, such as {max(files)}"
            )
    return descriptions


def _describe_sample(rejection: str, origin: str) -> str:
    _, row_number, *value = rejection.split("\t", 2)
    return ": ".join([f"{origin}, data row {int(row_number)}", *value])
