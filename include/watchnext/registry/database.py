"""One feed's view of the registry database, and the two kinds of transaction on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

from watchnext.errors import InputError
from watchnext.registry.schema import ensure_schema
from watchnext.registry.tables import SCHEMA, feeds

_SQLITE_WAIT_SECONDS = 600  # a writer waits behind another's whole load
_IDLE_LOCK = "60s"
# By the system's defaults, a task would wait two hours for a server that has vanished without a word.
_POSTGRES_OPTIONS = {
    "application_name": "watchnext",
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}


@dataclass(frozen=True)
class Transaction:
    """Statements on one feed's rows."""

    connection: sa.Connection
    feed: str

    def select(self, table: sa.Table, *columns: Any) -> sa.Select[Any]:
        return sa.select(*(columns or [table])).select_from(table).where(table.c.feed == self.feed)

    def all(self, query: sa.Executable) -> list[sa.Row]:
        return list(self.connection.execute(query))

    def column(self, query: sa.Executable) -> list[Any]:
        return list(self.connection.scalars(query))

    def first(self, query: sa.Select[Any]) -> sa.Row | None:
        return self.connection.execute(query.limit(1)).first()

    def insert(self, table: sa.Table, **values: Any) -> None:
        self.connection.execute(table.insert().values(feed=self.feed, **values))

    def insert_missing(self, table: sa.Table, rows: list[dict[str, Any]]) -> None:
        self.connection.execute(
            self.upsert_into(table).on_conflict_do_nothing(), [{"feed": self.feed, **row} for row in rows]
        )

    def upsert(self, table: sa.Table, only_if: sa.ColumnElement[bool] | None = None, **values: Any) -> None:
        statement = self.upsert_into(table).values(feed=self.feed, **values)
        self.connection.execute(
            statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=values, where=only_if)
        )

    def update(self, table: sa.Table, *where: sa.ColumnElement[bool], **values: Any) -> int:
        return self.connection.execute(table.update().where(table.c.feed == self.feed, *where).values(values)).rowcount

    def delete(self, table: sa.Table, *where: sa.ColumnElement[bool]) -> int:
        return self.connection.execute(table.delete().where(table.c.feed == self.feed, *where)).rowcount

    def upsert_into(self, table: sa.Table) -> Any:
        """An INSERT that has the dialect's ON CONFLICT clauses."""
        if self.is_postgresql:
            from sqlalchemy.dialects import postgresql

            return postgresql.insert(table)
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)

    @property
    def is_postgresql(self) -> bool:
        return self.connection.dialect.name == "postgresql"

    def lock(self) -> None:
        """Wait for the feed's other writers, and keep them out until this transaction ends."""
        if self.is_postgresql:
            # A worker that freezes, or loses its network, must not keep a rollback waiting.
            self.column(sa.select(sa.func.set_config("idle_in_transaction_session_timeout", _IDLE_LOCK, True)))
        statement = self.upsert_into(feeds).values(feed=self.feed, change=1, last_version=0)
        self.connection.execute(
            statement.on_conflict_do_update(index_elements=[feeds.c.feed], set_={"change": feeds.c.change + 1})
        )

    @property
    def change(self) -> int:
        """Grows with every locked transaction of the feed."""
        return self.connection.scalar(self.select(feeds, feeds.c.change)) or 0


class Registry:
    def __init__(self, url: str | sa.URL, feed: str) -> None:
        self.engine = create_engine(url)
        self.feed = feed
        self._change = sa.select(feeds.c.change).where(feeds.c.feed == feed)
        try:
            ensure_schema(self.engine)
        except BaseException:
            self.engine.dispose()  # a pooled SQLite connection would keep its shared lock
            raise

    def change(self) -> int:
        """`Transaction.change` at half the cost, for a server that keeps asking."""
        with self.engine.connect() as connection:
            return connection.scalar(self._change) or 0

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """Every statement sees the registry as it stood at the first one."""
        with self.engine.connect() as connection:
            if connection.dialect.name == "postgresql":
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield Transaction(connection, self.feed)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Without the feed's lock. Begin with a write: SQLite does not wait for a transaction that has read."""
        with self.engine.begin() as connection:
            yield Transaction(connection, self.feed)

    @contextmanager
    def locked(self) -> Iterator[Transaction]:
        with self.write() as transaction:
            transaction.lock()
            yield transaction

    def purge_journal(self) -> None:
        """SQLite's write-ahead log would keep deleted rows readable for as long as any reader stays connected."""
        if self.engine.dialect.name == "sqlite":
            with self.engine.connect() as connection:
                connection.connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")


def create_engine(given: str | sa.URL) -> sa.Engine:
    try:
        url = sa.make_url(given)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unreadable")
    options: dict[str, Any] = {
        "hide_parameters": True,
        "json_serializer": lambda value: to_json(value, inf_nan_mode="null").decode(),
    }
    if url.get_backend_name() in ("postgresql", "postgres"):
        url = url.set(drivername="postgresql+psycopg2", query={**_POSTGRES_OPTIONS, **url.query})
        return sa.create_engine(url, pool_pre_ping=True, isolation_level="READ COMMITTED", **options)
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise InputError(
            "WATCHNEXT_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:///FILE. "
            "Leave it unset for SQLite in WATCHNEXT_HOME."
        )
    engine = sa.create_engine(
        url,
        connect_args={"timeout": _SQLITE_WAIT_SECONDS, "isolation_level": None},
        execution_options={"schema_translate_map": {SCHEMA: None}},
        **options,
    )
    # Python's driver would begin no transaction for reads and DDL. Erased users must not linger in free pages.
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    sa.event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA secure_delete = ON"))
    return engine
