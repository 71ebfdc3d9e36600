"""Removes erased users from stored artifacts, and finds data files that nothing references.

Tables with a `user_id` column are rewritten in place. Working files index users by position and cannot be filtered,
so a snapshot's working directory is marked stale, under `stale/<day>/<snapshot id>`, and later deleted whole.
"""

import contextlib
from collections import Counter
from collections.abc import Collection
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.snapshots.erased_rows import drop_user_rows, find_erased_ids
from watchnext.data.snapshots.files import write_data
from watchnext.data.snapshots.manifest import list_stored_snapshots
from watchnext.data.snapshots.segment_cache import clear_segment_cache
from watchnext.data.snapshots.state import read_state
from watchnext.erased_users import ErasedUsers
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.prefixes import DATA_PREFIX, EXPORTS_PREFIX, RESULTS_PREFIX
from watchnext.storage.store import PARTIAL_SUFFIX, Store

WORK, STALE = "work", "stale"
# Every Parquet file under these prefixes has a `user_id` column.
USER_DATA_PREFIXES = (f"{DATA_PREFIX}/events", f"{DATA_PREFIX}/users", RESULTS_PREFIX)
_ROWS_PER_BATCH = 5_000_000


def erase_users(store: Store, erased_users: ErasedUsers, leased_days: Collection[date] = ()) -> Counter[str]:
    """Remove the rows of `erased_users`, and return the number of removed rows per user id. Idempotent.

    Each file is replaced atomically under its old key, so every snapshot stays readable and keeps its id and counts.
    """
    clear_segment_cache(store)
    work_keys = store.find(WORK)
    keys = [key for prefix in USER_DATA_PREFIXES for key in store.find(prefix) if key.endswith(".parquet")]
    keys += [key for key in work_keys if key.endswith("/assignments.parquet")]
    snapshot_files = {f"{snapshot.day}/{snapshot.id}": set(snapshot.files) for snapshot in list_stored_snapshots(store)}
    # Without its snapshot, the users in a working directory are unknown.
    for directory in {"/".join(key.split("/")[1:3]) for key in work_keys} - snapshot_files.keys():
        store.write_bytes(f"{STALE}/{directory}", b"stale")

    row_counts: Counter[str] = Counter()
    batch: dict[str, pa.Table] = {}
    for key in keys:
        try:
            batch[key] = store.read_table(key, ["user_id"])
        except FileNotFoundError:  # deleted by a concurrent cleanup
            pass
        except CorruptArtifactError:  # cannot be filtered, and may hold the users
            _mark_stale(store, [key], snapshot_files)
            store.delete(key)
        if key == keys[-1] or sum(map(len, batch.values())) >= _ROWS_PER_BATCH:
            row_counts += _rewrite_files(store, batch, erased_users, snapshot_files, leased_days)
            batch = {}
    return row_counts


def delete_stale_work(store: Store, leased_days: Collection[date]) -> list[date]:
    """Delete the stale working directories of all days but `leased_days`. Returns the days that still have one."""
    deferred_days = set()
    if markers := store.find(STALE):
        clear_segment_cache(store)  # again, since leased work may have cached a day before it was rewritten
    for marker in markers:
        directory = marker.removeprefix(f"{STALE}/")
        if (day := date.fromisoformat(directory.partition("/")[0])) in leased_days:
            deferred_days.add(day)
        else:
            store.delete(f"{WORK}/{directory}")
            store.delete(marker)
    if not leased_days:
        # A killed writer's partial file cannot be filtered. Under a lease, its writer may still be running.
        for key in (key for prefix in (*USER_DATA_PREFIXES, WORK) for key in store.find(prefix)):
            if key.endswith(PARTIAL_SUFFIX):
                store.delete(key)
    return sorted(deferred_days)


def list_unused_files(store: Store) -> list[str]:
    """Keys under data/ that no stored snapshot lists and the next export will not look for.

    A running export writes its files before its snapshot. If they are deleted under it, it fails and is retried.
    """
    stored = store.find(DATA_PREFIX)
    needed = {key for snapshot in list_stored_snapshots(store) for key in snapshot.files}
    for key in store.find(EXPORTS_PREFIX):
        needed.update(day.file.key for day in read_state(store, key).days.values())
    return [key for key in stored if key not in needed]


def _mark_stale(store: Store, keys: Collection[str], snapshot_files: dict[str, set[str]]) -> None:
    for directory, files in snapshot_files.items():
        if not files.isdisjoint(keys):
            store.write_bytes(f"{STALE}/{directory}", b"stale")


def _rewrite_files(
    store: Store,
    user_columns: dict[str, pa.Table],
    erased_users: ErasedUsers,
    snapshot_files: dict[str, set[str]],
    leased_days: Collection[date],
) -> Counter[str]:
    user_ids = find_erased_ids(user_columns.values(), erased_users)
    matches = {
        key: table["user_id"].filter(pc.is_in(table["user_id"], user_ids)) for key, table in user_columns.items()
    }
    affected_keys = [key for key, rows in matches.items() if len(rows)]
    # Marked before the rewrite, after which a retry could not tell which snapshots held the users.
    _mark_stale(store, affected_keys, snapshot_files)
    if affected_keys:
        delete_stale_work(store, leased_days)  # frees space for the rewrite
    for key in affected_keys:
        with contextlib.suppress(FileNotFoundError):  # deleted by a concurrent cleanup
            write_data(store, key, drop_user_rows(store.read_table(key), user_ids))
    return Counter(user_id for key in affected_keys for user_id in matches[key].to_pylist())
