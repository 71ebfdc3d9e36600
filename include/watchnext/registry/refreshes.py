"""Replaces some users' lists in the live sets. A set's `revision` counts its refreshes."""

from collections.abc import Mapping

import pyarrow as pa
import sqlalchemy as sa

from watchnext.registry import experiments, partitions
from watchnext.registry.copying import insert_batch
from watchnext.registry.database import Registry, Transaction
from watchnext.registry.lists import get_erased_users, split_id_batches
from watchnext.registry.locks import lock_list_rows
from watchnext.registry.tables import FALLBACK_USER, get_current_time, list_sets, lists


def replace_lists(registry: Registry, live_set_ids: set[int], rows_by_set: Mapping[int, pa.Table]) -> bool:
    """In one transaction. Returns False, and changes nothing, unless `live_set_ids` are still the live sets.

    A live set without an entry in `rows_by_set` gives its fallback list to the users that it lacks, since the view
    expects every user of the main set in the set of their arm.
    """
    with registry.write() as db:
        lock_list_rows(db)  # `forget` holds it too, so no erasure can commit during this transaction
        if not db.is_postgresql:
            db.lock()  # SQLite does not wait for a transaction that has read
        if {live_set.id for live_set in experiments.get_live_sets(db).values()} != live_set_ids:
            return False
        erased_users, added_counts, all_user_ids = get_erased_users(db), {}, set()
        for set_id, rows in rows_by_set.items():
            kept = rows.filter([user_id not in erased_users for user_id in rows["user_id"].to_pylist()])
            added_counts[set_id] = _replace_rows(db, set_id, kept)
            all_user_ids.update(kept["user_id"].to_pylist())
        for set_id in live_set_ids - rows_by_set.keys():
            if added_count := _add_fallback_copies(db, set_id, all_user_ids):
                added_counts[set_id] = added_count
        # The feed's lock comes last, so that a rollback or a takedown never waits for the rows.
        db.lock()
        for set_id, added_count in added_counts.items():
            counters = {"revision": list_sets.c.revision + 1, "users": list_sets.c.users + added_count}
            db.update(list_sets, list_sets.c.id == set_id, refreshed_at=get_current_time(), **counters)
    return True


def _replace_rows(db: Transaction, set_id: int, rows: pa.Table) -> int:
    """Returns the number of users who had no row."""
    deleted_count = sum(
        db.connection.execute(lists.delete().where(lists.c.set_id == set_id, lists.c.user_id.in_(batch))).rowcount
        for batch in split_id_batches(rows["user_id"].to_pylist())
    )
    for batch in rows.combine_chunks().to_batches(100_000):
        insert_batch(db, partitions.get_table_name(db, set_id), set_id, batch)
    return len(rows) - deleted_count


def _add_fallback_copies(db: Transaction, set_id: int, user_ids: set[str]) -> int:
    query = sa.select(lists.c.user_id).where(lists.c.set_id == set_id)
    batches = split_id_batches(sorted(user_ids))
    missing_ids = user_ids - {
        user_id for batch in batches for user_id in db.column(query.where(lists.c.user_id.in_(batch)))
    }
    if not missing_ids:
        return 0
    fallback = db.connection.execute(lists.select().filter_by(set_id=set_id, user_id=FALLBACK_USER)).one()._asdict()
    db.connection.execute(lists.insert(), [fallback | {"user_id": user_id} for user_id in sorted(missing_ids)])
    return len(missing_ids)
