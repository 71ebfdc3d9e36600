"""Keeps the served lists in a SQL table. One transaction replaces a feed's rows, so grants and views remain valid."""

from collections.abc import Iterable

import pyarrow as pa
import sqlalchemy as sa
from pyarrow import csv

from watchnext.delivery.batches import ListBatch, encode_videos_as_json
from watchnext.errors import InputError
from watchnext.records import SinkConnection
from watchnext.registry.copying import execute_copy
from watchnext.settings.integrations import SinkSettings


class SqlSink:
    def __init__(self, settings: SinkSettings, connection: SinkConnection, feed: str) -> None:
        try:
            url = sa.make_url(connection.url)
            if url.get_backend_name() in ("postgres", "postgresql"):
                url = url.set(drivername="postgresql+psycopg2")  # for COPY
            self._engine = sa.create_engine(url, hide_parameters=True)
        except ImportError as error:
            raise InputError(f"A SQL sink needs its database's driver: {error}. Install it.") from None
        except (sa.exc.ArgumentError, ValueError):
            raise InputError("A SQL sink's url must be a SQLAlchemy URL whose dialect is installed.") from None
        schema, _, name = settings.table.rpartition(".")
        self._feed = feed
        self._table = sa.Table(
            name,
            sa.MetaData(schema=schema or None),
            sa.Column("feed", sa.String(40), primary_key=True),
            # MySQL's default collation would treat ids that differ in case as duplicates.
            sa.Column(
                "user_id",
                sa.String(256).with_variant(sa.String(256, collation="utf8mb4_bin"), "mysql", "mariadb"),
                primary_key=True,
            ),
            sa.Column("videos", sa.Text().with_variant(sa.JSON, "postgresql"), nullable=False),
            sa.Column("day", sa.Date, nullable=False),
            sa.Column("model_version", sa.Integer, nullable=False),
        )

    def has_lists(self) -> bool:
        with self._engine.connect() as connection:
            query = sa.select(self._table.c.feed).where(self._table.c.feed == self._feed).limit(1)
            return self._has_table(connection) and connection.scalar(query) is not None

    def replace_lists(self, batches: Iterable[ListBatch]) -> None:
        with self._engine.begin() as connection:
            if not self._has_table(connection):
                self._table.create(connection)
        with self._engine.begin() as connection:
            connection.execute(self._table.delete().where(self._table.c.feed == self._feed))
            for batch, videos in encode_videos_as_json(batches):
                feeds, days, versions = (
                    pa.repeat(value, len(videos)) for value in (self._feed, batch.day, batch.model_version)
                )
                rows = pa.record_batch([feeds, batch.user_ids, videos, days, versions], self._table.columns.keys())
                if connection.dialect.name == "postgresql":
                    self._copy_rows(connection, rows)
                else:
                    connection.execute(self._table.insert(), rows.to_pylist())

    def close(self) -> None:
        self._engine.dispose()

    def _has_table(self, connection: sa.Connection) -> bool:
        inspector, table = sa.inspect(connection), self._table
        if not inspector.has_table(table.name, table.schema):
            return False
        column_names = {column["name"].lower() for column in inspector.get_columns(table.name, table.schema)}
        if missing_names := [name for name in table.columns.keys() if name not in column_names]:  # noqa: SIM118
            raise InputError(
                f"The table {table.fullname} exists without the column(s) {', '.join(missing_names)}, and was not "
                "changed. Set the sink's `table` to a new name."
            )
        return True

    def _copy_rows(self, connection: sa.Connection, rows: pa.RecordBatch) -> None:
        buffer = pa.BufferOutputStream()
        csv.write_csv(rows, buffer, csv.WriteOptions(include_header=False))
        table_name = connection.dialect.identifier_preparer.format_table(self._table)
        statement = f"COPY {table_name} ({', '.join(rows.schema.names)}) FROM STDIN (FORMAT csv)"
        execute_copy(connection, statement, buffer.getvalue().to_pybytes())
