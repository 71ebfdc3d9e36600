"""Reads one Parquet, delimited or JSON file as chunks of the columns that a table needs."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from watchnext.data.arrays import TIME
from watchnext.data.sources.engine import Engine, quote_text
from watchnext.data.sources.schema import EXTRA, LINE_ERROR, Chunk, TableSpec, normalize_header
from watchnext.errors import InputError

MAX_CELL_BYTES = 2 << 20  # also of a line
MAX_MALFORMED_LINES = 1_000_000
MAX_EXPANSION_RATIO, UNCHECKED_BYTES = 150, 256 << 20

_BATCH_ROWS = 1 << 19
_MAX_HEADER_LINE = 50
_SURPLUS_FIELDS = 16  # a line with more surplus fields stops the run
_END_MARKER = "\x02"  # appended to a file, since DuckDB silently drops the rows after an unclosed quote
_PADDING = f" \ufeff\x1a{_END_MARKER}"  # with the byte-order mark and the DOS end-of-file character


@dataclass(frozen=True)
class SourceFile:
    stream: IO[bytes]  # decompressed
    stored_stream: IO[bytes]
    size: int  # as stored
    origin: str
    spec: TableSpec
    partition: int = 0
    constants: Mapping[str, Any] = field(default_factory=dict)  # partition columns

    def match_headers(self, headers: Sequence[str]) -> dict[str, int]:
        """Without the constants, which `create_chunks` adds."""
        matched = self.spec.match_headers(self._add_constants(headers), self.origin)
        return {name: index for name, index in matched.items() if index < len(headers)}

    def create_chunks(self, headers: Sequence[str], tables: Iterable[pa.Table], **options: Any) -> Iterator[Chunk]:
        all_headers, first_row = self._add_constants(headers), 1
        matched = self.spec.match_headers(all_headers, self.origin)
        for rows in tables:
            for name in (name for name, index in matched.items() if index >= len(headers)):
                rows = rows.append_column(name, pa.repeat(self.constants[all_headers[matched[name]]], len(rows)))
            yield Chunk(rows, self.origin, all_headers, first_row, partition=self.partition, **options)
            first_row += len(rows)

    def check_expansion(self, byte_count: int, stored_count: int) -> None:
        if byte_count > max(UNCHECKED_BYTES, MAX_EXPANSION_RATIO * stored_count):
            raise InputError(
                f"{self.origin} expands from {stored_count:,} bytes to {byte_count:,}, over the limit of "
                f"{MAX_EXPANSION_RATIO} times. Look for a huge cell or a repeated row, or store it uncompressed."
            )

    def _add_constants(self, headers: Sequence[str]) -> list[str]:
        present = set(map(normalize_header, headers))
        return [*headers, *(name for name in self.constants if normalize_header(name) not in present)]


def read_parquet(file: SourceFile, engine: Engine, encoding: str) -> Iterator[Chunk]:
    with file.stream as stream:
        metadata = pq.read_metadata(stream)
        headers = metadata.schema.to_arrow_schema().names
        selected = {name: headers[index] for name, index in file.match_headers(headers).items()}
        leaves = {i: leaf for i, leaf in enumerate(metadata.schema) if leaf.path.split(".")[0] in selected.values()}
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        file.check_expansion(
            sum(group.column(i).total_uncompressed_size for group in groups for i in leaves), file.size
        )
        # As a dictionary, a repeated large cell is measured before it is expanded.
        text_columns = [leaf.path for leaf in leaves.values() if leaf.physical_type == "BYTE_ARRAY"]
        parquet = pq.ParquetFile(
            stream, metadata=metadata, read_dictionary=text_columns, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        # Spark's INT96 times are in UTC, though Arrow reports them without a zone.
        utc_columns = {leaf.path for leaf in leaves.values() if leaf.physical_type == "INT96"}

        def read_tables() -> Iterator[pa.Table]:
            byte_count = 0
            for batch in parquet.iter_batches(_BATCH_ROWS, columns=sorted(set(selected.values())), use_threads=False):
                byte_count += sum(_measure_text(column, file.origin) for column in batch.columns)
                file.check_expansion(byte_count, file.size)
                yield pa.table({n: batch[h].cast(TIME) if h in utc_columns else batch[h] for n, h in selected.items()})

        yield from file.create_chunks(headers, map(normalize_types, read_tables()))


def normalize_types(table: pa.Table) -> pa.Table:
    """Replace the Arrow types that DuckDB cannot import, or would read as text."""

    def convert(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_timestamp(column.type):
            return column.cast(pa.timestamp("us", column.type.tz), safe=False)
        if column.type == pa.binary(16):
            return column.cast(pa.uuid())
        if pa.types.is_decimal256(column.type):
            return pc.replace_substring_regex(column.cast(pa.string()), r"\.0+$", "")
        if pa.types.is_null(column.type):
            return column.cast(pa.string())
        return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column

    return pa.table(list(map(convert, table.columns)), table.column_names)


def read_delimited(file: SourceFile, engine: Engine, encoding: str) -> Iterator[Chunk]:
    with io.TextIOWrapper(file.stream, encoding) as text:
        if (header := _find_header(text, file)) is None:
            return
        headers, delimiter, consumed = header
        matched, width = file.match_headers(headers), len(headers)
        path = _copy_text(file, text, engine, consumed, f"\n{_END_MARKER}\n")
    cells = [f"c{index}" for index in range(width + _SURPLUS_FIELDS)]
    errors = f"""WHEN c{width - 1} IS NULL OR c{width} IS NOT NULL
        THEN list_count([{", ".join(cells)}]) || ' fields where the header has {width}'"""
    if file.spec.name != "events":
        is_total = f"regexp_full_match(c{min(matched.values())}, '(?i) *(grand )?total:? *')"
        errors += f" WHEN row_number() OVER () = count(*) OVER () AND {is_total} THEN 'a spreadsheet''s totals'"
    # Skips empty rows, and the headers of concatenated files.
    has_value = " OR ".join(
        f"trim(c{index}, '{_PADDING}') NOT IN ('', {quote_text(headers[index].strip())})" for index in matched.values()
    )
    with engine.connection.cursor() as cursor:
        _create_cells_view(cursor, path, file, delimiter, cells)
        values = {name: f"trim(c{index})" for name, index in matched.items()}
        tables = _stream_rows(cursor, file, values, f"CASE {errors} END", has_value)
        yield from file.create_chunks(headers, tables, delimiter=delimiter)


def read_json(file: SourceFile, engine: Engine, encoding: str) -> Iterator[Chunk]:
    """As text, since one key may hold both 7 and "7", and DuckDB's type detection drops the offsets of times."""
    with io.TextIOWrapper(file.stream, encoding) as text:
        start = text.read(4096)
        path = _copy_text(file, text, engine, start, "\n")
    layout = "'array'" if start.lstrip().startswith("[") else "'newline_delimited', ignore_errors = true"
    lines = f"read_json_objects({quote_text(str(path))}, maximum_object_size = {MAX_CELL_BYTES}, format = {layout})"
    with engine.connection.cursor() as cursor:
        keys = cursor.sql(f"SELECT DISTINCT unnest(json_keys(json)) FROM {lines}")
        headers = sorted(key for (key,) in keys.fetchall())
        if not headers and not start.strip():
            return
        if not headers:
            raise InputError(f"{file.origin} has no line that is a JSON object. Write one object per line.")
        selected = {name: headers[index] for name, index in file.match_headers(headers).items()}
        structure = quote_text(json.dumps(dict.fromkeys(selected.values(), "JSON")))
        query = f"SELECT json_type(json) AS type, from_json(json, {structure}) AS cell FROM {lines}"
        cursor.execute(f"CREATE TEMP TABLE cells AS {query}")
        cells = {name: f"cell[{quote_text(key)}]" for name, key in selected.items()}
        for name, cell in cells.items():
            if cursor.execute(f"SELECT 1 FROM cells WHERE is_nested_json({cell}) LIMIT 1").fetchone():
                raise InputError(
                    f"{file.origin}, key {selected[name]} holds nested JSON; the limit is a flat list. "
                    f'Flatten it, or leave it out with {file.spec.setting}.columns.{name.removeprefix(EXTRA)}="".'
                )
        values = {name: f"json_to_text({cell})" for name, cell in cells.items()}
        error = "CASE WHEN type IS DISTINCT FROM 'OBJECT' THEN 'not a JSON object' END"
        yield from file.create_chunks(headers, _stream_rows(cursor, file, values, error), has_fixed_columns=False)


def _measure_text(column: pa.Array, origin: str) -> int:
    """The bytes of a dictionary-encoded column once it is expanded."""
    if not pa.types.is_dictionary(column.type) or not len(column.dictionary):
        return 0
    lengths = pc.binary_length(column.dictionary.cast(pa.large_binary()))
    if pc.max(lengths).as_py() > MAX_CELL_BYTES:
        raise InputError(f"{origin} has a cell over the limit of {MAX_CELL_BYTES >> 20} MiB. Shorten it.")
    return pc.sum(lengths.take(column.indices)).as_py() or 0


def _copy_text(file: SourceFile, text: IO[str], engine: Engine, prefix: str, suffix: str) -> Path:
    """To a local UTF-8 file with one kind of newline, which is what DuckDB's readers require."""
    path = engine.directory / "source.txt"
    with path.open("w", encoding="utf-8", newline="\n") as copy:
        character_count = copy.write(prefix)
        while block := text.read(1 << 22):
            character_count += copy.write(block)
            file.check_expansion(character_count, file.stored_stream.tell())
        copy.write(suffix)
    return path


def _find_header(text: IO[str], file: SourceFile) -> tuple[list[str], str, str] | None:
    """The headers and delimiter of the first line that names the key columns, and any data that was consumed."""
    names, best = file.spec.settings.header, None
    for line in islice(iter(lambda: text.readline(MAX_CELL_BYTES), ""), _MAX_HEADER_LINE):
        for delimiter in ",;\t|\x01" if normalize_header(line) else "":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            score = file.spec.count_keys([*(names or cells), *file.constants]), len(cells)
            if best is None or score > best[0]:
                best = score, (list(names or cells), delimiter, line if names else "")
        if best and (names or best[0][0] == len(file.spec.keys)):
            break
    return best and best[1]


def _create_cells_view(
    cursor: duckdb.DuckDBPyConnection, path: Path, file: SourceFile, delimiter: str, cells: list[str]
) -> None:
    """With the first quoting that parses the whole file: RFC 4180, Spark's, or none in TSV."""
    settings, setting = file.spec.settings, file.spec.setting
    quote = '"' if settings.quote is None else settings.quote
    dialects = [(quote, settings.escape)] if settings.escape else [(quote, quote), (quote, "\\")]
    is_intact = f"bool_or(c0 = '{_END_MARKER}')"
    if delimiter == "\t" and settings.quote is None:
        dialects.append(("", ""))
        # Two stray quotes enclose the rows between them.
        encloses_rows = " OR ".join(f"contains({cell}, chr(9)) AND contains({cell}, chr(10))" for cell in cells)
        is_intact += f" AND count(*) FILTER ({encloses_rows}) = 0"
    columns, failed_rows = dict.fromkeys(cells, "VARCHAR"), []
    for quote, escape in dialects:
        cursor.execute(
            f"""CREATE OR REPLACE TEMP VIEW cells AS FROM read_csv({quote_text(str(path))}, columns = {columns},
            delim = '{delimiter}', quote = {quote_text(quote)}, escape = {quote_text(escape)}, auto_detect = false,
            header = false, nullstr = chr(3), null_padding = true, parallel = false,
            max_line_size = {MAX_CELL_BYTES}, buffer_size = {4 * MAX_CELL_BYTES})"""
        )
        try:
            ((row_count, is_parsed),) = cursor.execute(f"SELECT count(*), {is_intact} FROM cells").fetchall()
        except duckdb.InvalidInputException as error:
            if "Maximum line size" in str(error):
                raise InputError(f"{file.origin} has a line over the limit of {MAX_CELL_BYTES >> 20} MiB.") from None
            # Only the row number, since the rest of the message quotes the row, which may hold a user id.
            failed_rows.append(str(error).partition("\n")[0].rpartition(" ")[2])
            continue
        if is_parsed:
            return
        failed_rows.append(row_count)
    raise InputError(
        f"{file.origin}, data row {failed_rows[0]}: a quote is misplaced or not closed, or there are too many fields. "
        f'Correct it, or set {setting}.quote ("" for none) and {setting}.escape.'
    )


def _stream_rows(
    cursor: duckdb.DuckDBPyConnection, file: SourceFile, values: Mapping[str, str], error: str, where: str = "true"
) -> Iterator[pa.Table]:
    """`values` and `error` are expressions over the relation `cells`. A row with an error has no values."""
    columns = ", ".join(f'CASE WHEN "{LINE_ERROR}" IS NULL THEN {value} END' for value in values.values())
    query = f'SELECT {columns}, "{LINE_ERROR}" FROM (SELECT *, {error} AS "{LINE_ERROR}" FROM cells WHERE {where})'
    malformed_count = 0
    for batch in cursor.sql(query).to_arrow_reader(_BATCH_ROWS):
        malformed_count += len(batch) - batch[LINE_ERROR].null_count
        if malformed_count > MAX_MALFORMED_LINES:
            raise InputError(
                f"{file.origin} has over {MAX_MALFORMED_LINES:,} lines that are not rows, which is the limit "
                f"(one has {batch[LINE_ERROR].drop_null()[0]}). Correct the file."
            )
        yield pa.table(batch.columns, [*values, LINE_ERROR])
