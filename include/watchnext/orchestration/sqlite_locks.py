"""Lets the local Airflow create a backfill while its scheduler is writing.

Airflow does that in a savepoint which reads and then writes. SQLite never waits for the lock in such a transaction,
and fails with "database is locked". Taking the lock first makes it wait.
"""

import sqlite3
from typing import Any


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        if sql.startswith("SAVEPOINT") and not self.connection.in_transaction:
            super().execute("BEGIN IMMEDIATE")
        return super().execute(sql, parameters)


class _Connection(sqlite3.Connection):
    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


CONNECT_ARGS = {"factory": _Connection}
