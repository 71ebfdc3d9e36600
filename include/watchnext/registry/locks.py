"""Named per-feed locks for long operations, which must not hold the feed's lock. Always acquired before it."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from watchnext.registry.database import Registry, Transaction


def lock_list_rows(db: Transaction) -> None:
    """Serializes transactions that delete rows of `lists`. SQLite's single writer already does."""
    if db.is_postgresql:
        _acquire_advisory_lock(db, "lists")


@contextmanager
def hold_lock(registry: Registry, name: str, all_feeds: bool = False) -> Iterator[None]:
    """Exclusive across processes, not reentrant, and released when the process dies."""
    if registry.engine.dialect.name == "postgresql":
        with registry.write() as db:
            _acquire_advisory_lock(db, name, all_feeds)
            yield
    else:
        from filelock import FileLock

        with FileLock(f"{registry.engine.url.database}.{'' if all_feeds else registry.feed}.{name}.lock"):
            yield


def _acquire_advisory_lock(db: Transaction, name: str, all_feeds: bool = False) -> None:
    key = f"watchnext/{'' if all_feeds else db.feed}/{name}"
    db.column(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtextextended(key, 0))))
