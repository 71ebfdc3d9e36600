"""Inserts Arrow columns into a table, with COPY on PostgreSQL."""

import io
import struct

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from watchnext.registry.database import Transaction
from watchnext.registry.tables import SCHEMA

# https://www.postgresql.org/docs/current/sql-copy.html, "Binary Format"
_COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + struct.pack(">ii", 0, 0)
_COPY_TRAILER = struct.pack(">h", -1)


def insert_batch(db: Transaction, table_name: str, set_id: int, batch: pa.RecordBatch) -> None:
    """Each row gets `set_id`. The columns of `batch` are text or binary, without nulls."""
    if not len(batch):
        return
    target = f"{table_name} (set_id, {', '.join(batch.column_names)})"
    if db.is_postgresql:
        _copy_batch(db, f"COPY {SCHEMA}.{target} FROM STDIN (FORMAT binary)", set_id, batch)
    else:
        rows = zip([set_id] * len(batch), *(column.to_pylist() for column in batch.columns), strict=True)
        db.connection.exec_driver_sql(f"INSERT INTO {target} VALUES (?{', ?' * batch.num_columns})", list(rows))


def _copy_batch(db: Transaction, statement: str, set_id: int, batch: pa.RecordBatch) -> None:
    fields = [pa.scalar(struct.pack(">hii", 1 + batch.num_columns, 4, set_id))]
    for column in batch.columns:
        values = column.cast(pa.binary())
        sizes = pc.binary_length(values).to_numpy().astype(">i4")
        fields += [
            pa.Array.from_buffers(pa.binary(4), len(sizes), [None, pa.py_buffer(sizes)]).cast(pa.binary()),
            values,
        ]
    rows = pc.binary_join_element_wise(*fields, b"")
    body = rows.buffers()[2][: rows.total_values_length]
    execute_copy(db.connection, statement, b"".join([_COPY_HEADER, body, _COPY_TRAILER]))


def execute_copy(connection: sa.Connection, statement: str, data: bytes) -> None:
    """Runs a `COPY … FROM STDIN` statement through psycopg2."""
    driver = connection.dialect.loaded_dbapi
    try:
        connection.connection.cursor().copy_expert(statement, io.BytesIO(data), size=1 << 20)
    except driver.Error as error:
        # SQLAlchemy has no COPY, so it cannot wrap this error as it does all the others.
        raise sa.exc.DBAPIError.instance(statement, None, error, driver.Error) from None
