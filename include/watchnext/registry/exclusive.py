"""Reads a SQLite registry on a full disk."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from watchnext.registry.database import Transaction, create_engine
from watchnext.registry.schema import ensure_schema

# Any other open connection prevents the lock, so a long wait would not help.
_PRAGMAS = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA busy_timeout = 5000"


@contextmanager
def read_exclusively(url: str | sa.URL, feed: str) -> Iterator[Transaction]:
    """The first connection to a WAL database allocates a shared-memory file, except in exclusive locking mode."""
    engine = create_engine(url)
    sa.event.listen(engine, "connect", lambda driver, _: driver.executescript(_PRAGMAS))
    try:
        ensure_schema(engine)
        with engine.connect() as connection:
            yield Transaction(connection, feed)
    finally:
        engine.dispose()
