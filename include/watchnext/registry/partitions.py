"""The storage of one set of lists: a partition of `lists` on PostgreSQL, and a range of its rows on SQLite.

No statement here blocks a reader of the view.
"""

import logging

import sqlalchemy as sa

from watchnext.registry.database import Registry, Transaction
from watchnext.registry.locks import hold_lock, lock_list_rows
from watchnext.registry.tables import SCHEMA, list_rows, list_shards, list_videos, lists, pending_sets, similar_lists

logger = logging.getLogger(__name__)

_SHARED_TABLES = (list_videos, list_rows, similar_lists, list_shards)  # they hold the rows of all sets
_DETACH_TIMEOUT = "60s"
_LOCK_NOT_AVAILABLE = "55P03"  # SQLSTATE
_PARTITIONS = sa.text(
    "SELECT relname, inhdetachpending FROM pg_inherits JOIN pg_class ON pg_class.oid = inhrelid "
    f"WHERE inhparent = '{SCHEMA}.lists'::regclass"
)


def get_partition_name(set_id: int) -> str:
    return f"lists_{set_id:d}"


def get_table_name(db: Transaction, set_id: int) -> str:
    return get_partition_name(set_id) if db.is_postgresql else lists.name


def create_partition(db: Transaction, set_id: int) -> None:
    """CREATE TABLE ... PARTITION OF would lock `lists` exclusively; ATTACH does not."""
    if db.is_postgresql:
        name = f"{SCHEMA}.{get_partition_name(set_id)}"
        db.connection.exec_driver_sql(f"CREATE TABLE {name} (LIKE {SCHEMA}.lists)")
        db.connection.exec_driver_sql(f"ALTER TABLE {SCHEMA}.lists ATTACH PARTITION {name} FOR VALUES IN ({set_id:d})")


def analyze_partition(db: Transaction, set_id: int) -> None:
    """Without statistics, the estimated cost of reading the view would trigger JIT compilation."""
    if db.is_postgresql:
        columns = f"{SCHEMA}.{get_partition_name(set_id)} (set_id, user_id), {SCHEMA}.list_videos (set_id, code)"
        columns += f", {SCHEMA}.list_rows, {SCHEMA}.similar_lists (set_id, video_id)"
        db.connection.exec_driver_sql(f"ANALYZE (SKIP_LOCKED) {columns}")


def get_pending_tables(db: Transaction) -> list[tuple[sa.TableClause, int]]:
    """Each pending set's table and id. A detached partition's rows are no longer visible through `lists`."""
    set_ids = db.column(db.select(pending_sets, pending_sets.c.set_id))
    if not db.is_postgresql:
        return [(lists, set_id) for set_id in set_ids]
    return [
        (sa.table(get_partition_name(set_id), sa.column("set_id"), sa.column("user_id"), schema=SCHEMA), set_id)
        for set_id in set_ids
    ]


def drop_retired_sets(registry: Registry) -> None:
    """Idempotent. A set that a long reader holds is left for the next call."""
    with registry.read() as db:
        set_ids = db.column(db.select(pending_sets, pending_sets.c.set_id).where(pending_sets.c.load_key.is_(None)))
        is_postgresql = db.is_postgresql
    for set_id in set_ids:
        if is_postgresql and not _detach_partition(registry, set_id):
            return
        with registry.write() as db:
            lock_list_rows(db)
            db.delete(pending_sets, pending_sets.c.set_id == set_id)
            for table in _SHARED_TABLES if is_postgresql else (*_SHARED_TABLES, lists):
                db.connection.execute(table.delete().where(table.c.set_id == set_id))
            if is_postgresql:
                db.connection.exec_driver_sql(f"DROP TABLE IF EXISTS {SCHEMA}.{get_partition_name(set_id)}")


def _detach_partition(registry: Registry, set_id: int) -> bool:
    # PostgreSQL allows one pending detach per table, and all feeds share `lists`.
    with hold_lock(registry, "detach", all_feeds=True), registry.engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        connection.detach()  # lock_timeout must not return to the pool
        connection.execute(sa.select(sa.func.set_config("lock_timeout", _DETACH_TIMEOUT, False)))
        is_pending = {row.relname: row.inhdetachpending for row in connection.execute(_PARTITIONS)}
        actions = [f"{name} FINALIZE" for name in is_pending if is_pending[name]]
        if is_pending.get(get_partition_name(set_id)) is False:
            actions.append(f"{get_partition_name(set_id)} CONCURRENTLY")
        try:
            for action in actions:
                connection.exec_driver_sql(f"ALTER TABLE {SCHEMA}.lists DETACH PARTITION {SCHEMA}.{action}")
        except sa.exc.OperationalError as error:
            if getattr(error.orig, "pgcode", None) != _LOCK_NOT_AVAILABLE:
                raise
            logger.warning(
                "A transaction has held `lists` for %s. The next cleanup drops its old sets.", _DETACH_TIMEOUT
            )
            return False
    return True
