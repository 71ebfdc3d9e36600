"""Fetches a query's result as Arrow tables."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.csv
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from watchnext.data.sources.queries import is_redshift

_BATCH_ROWS, _BLOCK_BYTES = 50_000, 16 << 20
_NUMERIC_OID = 1700
# By PostgreSQL type OID. Every other type is parsed from its text.
_POSTGRESQL_TYPES = {16: pa.bool_(), _NUMERIC_OID: pa.decimal128(38, 12)}
_POSTGRESQL_TYPES |= dict.fromkeys((20, 21, 23), pa.int64()) | dict.fromkeys((700, 701), pa.float64())
_MYSQL_TIMESTAMP, _MYSQL_BIT = 7, 16


def fetch_tables(connection: sa.Connection, query: sa.Select[Any], directory: Path) -> Iterator[list[pa.Array]]:
    """The columns of each batch of rows. `directory` is for a temporary file."""
    dialect = connection.dialect
    if dialect.name == "postgresql" and dialect.driver.startswith("psycopg") and not is_redshift(dialect):
        return _copy_from_postgresql(connection, query, directory / "copy.csv")
    return fetch_rows(connection, query)


def fetch_rows(
    connection: sa.Connection, query: sa.Select[Any], batch_rows: int = _BATCH_ROWS
) -> Iterator[list[pa.Array]]:
    with connection.execute(query, execution_options={"yield_per": batch_rows}) as result:
        type_codes = get_type_codes(result)
        for rows in result.partitions(batch_rows):
            columns = zip(zip(*rows, strict=True), type_codes, strict=True)
            yield [_to_arrow(decode_values(values, code, connection.dialect)) for values, code in columns]


def get_type_codes(result: sa.CursorResult[Any]) -> list[Any]:
    return [column[1] for column in result.cursor.description]


def decode_values(values: Sequence[Any], type_code: Any, dialect: sa.Dialect) -> Sequence[Any]:
    """MySQL's drivers give TIMESTAMP without its zone, and BIT and BINARY(16) as bytes."""
    if dialect.name not in ("mysql", "mariadb"):
        return values
    if type_code == _MYSQL_TIMESTAMP:
        return [value.replace(tzinfo=UTC) if isinstance(value, datetime) else value for value in values]
    if type_code == _MYSQL_BIT:
        return [int.from_bytes(value) if isinstance(value, bytes) else value for value in values]
    return [str(UUID(bytes=bytes(v))) if isinstance(v, bytes | bytearray) and len(v) == 16 else v for v in values]


def _copy_from_postgresql(connection: sa.Connection, query: sa.Select[Any], path: Path) -> Iterator[list[pa.Array]]:
    """COPY into Arrow's CSV reader creates no Python object per cell."""
    with connection.execute(query.limit(0)) as result:
        type_codes = get_type_codes(result)
    columns = [
        sa.func.round(sa.func.nullif(column, "NaN"), 12) if code == _NUMERIC_OID else column
        for column, code in zip(query.selected_columns, type_codes, strict=True)
    ]
    compiled = query.with_only_columns(*columns).compile(
        dialect=postgresql.dialect(paramstyle="named"), compile_kwargs={"literal_binds": True}
    )
    statement, dbapi = (
        f"COPY ({compiled}) TO STDOUT (FORMAT csv, HEADER, ENCODING 'UTF8')",
        connection.dialect.loaded_dbapi,
    )
    try:
        with path.open("wb") as file, contextlib.closing(connection.connection.cursor()) as cursor:
            if connection.dialect.driver == "psycopg2":
                cursor.copy_expert(statement, file)
            else:
                with cursor.copy(statement) as copy:
                    file.writelines(copy)
    except dbapi.Error as error:
        connection.invalidate()
        raise sa.exc.DBAPIError.instance(None, None, error, dbapi.Error) from None
    types = {str(index): _POSTGRESQL_TYPES.get(code, pa.string()) for index, code in enumerate(type_codes)}
    with pa.csv.open_csv(
        path,
        pa.csv.ReadOptions(column_names=list(types), skip_rows=1, block_size=_BLOCK_BYTES),
        pa.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        pa.csv.ConvertOptions(column_types=types, null_values=[""], true_values=["t"], false_values=["f"]),
    ) as reader:
        yield from (batch.columns for batch in reader)
    path.unlink()


def _to_arrow(values: Sequence[Any]) -> pa.Array:
    """As text if the values are of several types, as in SQLite."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 or types == {int, float}:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    return pa.array([None if value is None else str(value) for value in values])
