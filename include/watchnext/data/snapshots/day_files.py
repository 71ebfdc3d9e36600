"""Stores the day files of an export, without the rows of erased users."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import chain

import pyarrow as pa

from watchnext.data.arrays import TEXT
from watchnext.data.snapshots.erased_rows import drop_user_rows, find_erased_ids
from watchnext.data.snapshots.files import store_table
from watchnext.data.snapshots.reading import EventReader
from watchnext.data.snapshots.state import ExportedDay
from watchnext.data.snapshots.statistics import describe_day
from watchnext.data.sources.tables import drop_empty_columns
from watchnext.erased_users import ErasedUsers
from watchnext.numerics.progress import log_progress
from watchnext.storage.store import Store

_CONCURRENT_DAYS = 2


def store_days(reader: EventReader, store: Store, erased_users: ErasedUsers) -> dict[date, ExportedDay]:
    """Every day of the export, oldest first. At most `_CONCURRENT_DAYS` are in memory."""
    unchanged_days = sorted(reader.day_fingerprints.keys() - set(reader.changed_days))
    entries = {day: reader.previous.days[day] for day in unchanged_days}
    # Days stored before the latest erasure are filtered again from the store, which spares the source.
    stale = {
        day: entries.pop(day)
        for day in unchanged_days
        if entries[day].erased_users_fingerprint != erased_users.fingerprint
    }
    erased_ids = _find_erased_ids(reader, store, stale.values(), erased_users)

    def store_day(day: date, all_events: pa.Table, duplicate_count: int) -> None:
        if len(events := drop_empty_columns(drop_user_rows(all_events, erased_ids)).combine_chunks()):
            key = store_table(store, f"events/{day}", events).key
            entries[day] = ExportedDay(
                file=describe_day(events, key, day, reader.settings.timezone),
                fingerprint=reader.day_fingerprints[day],
                erased_users_fingerprint=erased_users.fingerprint,
                duplicates=duplicate_count,
            )

    with ThreadPoolExecutor(_CONCURRENT_DAYS) as pool:
        stored = pool.map(lambda day: store_day(day, *reader.staged.read_day(day)), reader.changed_days)
        list(log_progress(stored, len(reader.changed_days), "Storing days"))
    for day, entry in stale.items():
        if len(drop_user_rows(store.read_table(entry.file.key, ["user_id"]), erased_ids)) == entry.file.rows:
            entries[day] = entry.model_copy(update={"erased_users_fingerprint": erased_users.fingerprint})
        else:
            store_day(day, store.read_table(entry.file.key), entry.duplicates)
    return dict(sorted(entries.items()))


def _find_erased_ids(
    reader: EventReader, store: Store, stale: Iterable[ExportedDay], erased_users: ErasedUsers
) -> pa.Array:
    """Hashes each distinct user id once, however many days hold it."""
    if not erased_users:
        return pa.array([], TEXT)
    staged = reader.staged
    staged.connection.execute("CREATE TABLE user_ids (user_id VARCHAR)")
    changed_days = map(staged.read_rows, reader.changed_days)
    stale_days = (store.read_table(entry.file.key, ["user_id"]) for entry in stale)
    for events in chain(changed_days, stale_days):
        staged.connection.from_arrow(events.select(["user_id"])).distinct().insert_into("user_ids")
    return find_erased_ids([staged.fetch("SELECT DISTINCT user_id FROM user_ids")], erased_users)
