"""From a source to an immutable snapshot of everything up to the end of a day."""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from datetime import date, timedelta
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import to_mask
from watchnext.data.days import EARLIEST_DAY, get_day_end, get_day_of
from watchnext.data.snapshots.catalogue import find_last_removal, is_removed, is_unpublished
from watchnext.data.snapshots.day_files import store_days
from watchnext.data.snapshots.erased_rows import drop_user_rows, find_erased_ids
from watchnext.data.snapshots.files import store_table
from watchnext.data.snapshots.manifest import (
    DayFile,
    ExcludedDay,
    Export,
    Snapshot,
    UsersVersion,
    list_stored_snapshots,
    read_snapshot,
)
from watchnext.data.snapshots.reading import EventReader
from watchnext.data.snapshots.state import ExportedDay, compute_reader_digest, read_current_state, write_state
from watchnext.data.snapshots.statistics import PROFILED_DAYS, has_qualified_watch, profile_recent_days
from watchnext.data.snapshots.text_embeddings import add_text_embeddings
from watchnext.data.sources.base import open_source
from watchnext.data.sources.schema import EVENT_OPTIONS
from watchnext.data.sources.tables import drop_empty_columns, read_keyed_table
from watchnext.erased_users import NO_ERASED_USERS, ErasedUsers
from watchnext.errors import InputError, SourceUnavailableError
from watchnext.hashing import compute_digest
from watchnext.settings import Settings
from watchnext.storage.store import Store

_COMPARED_DAYS = 3
_LIST_LIFETIME_SECONDS = 86_400  # a removal scheduled before the next export applies to this one


def export_snapshot(
    location: str,
    day: date,
    settings: Settings,
    store: Store,
    forgotten: ErasedUsers = NO_ERASED_USERS,
    last_served: date | None = None,
    blocked_video_ids: Collection[str] = (),
    earlier_snapshot_ids: Mapping[date, str] | None = None,
    find_excluded_days: Callable[[Export], list[ExcludedDay]] = lambda export: [],
) -> Export:
    """Rows of `forgotten` users are left out, and `blocked_video_ids` are recorded. The tables are compared with
    those of the last few days and of `last_served`, so that a fault does not become normal by lasting.
    `earlier_snapshot_ids` name the snapshots whose `users` tables apply at earlier cutoffs.

    Raises InputError where a retry cannot help, and SourceUnavailableError where it can.
    """
    # Once live, a day in the future would archive every real one until then.
    if not EARLIEST_DAY <= day <= (today := get_day_of(time.time(), settings.timezone)):
        raise InputError(f"Cannot export {day}. Give a day from {EARLIEST_DAY} to today, {today}.")
    with open_source(location, settings) as source:
        previous = read_current_state(store, settings.feed, compute_reader_digest(source.name, settings))
        reader = EventReader(source, day, settings, previous)
        reader.read_changes(store)
        partial_columns, rejected = reader.list_partial_columns(), reader.validate()
        tables = {
            name: read_keyed_table(source.engine, source.specs[name], source.read_table(name), settings)
            for name in ("videos", "users")
        }
        empty_tables = [name for name, table in tables.items() if table.rows is None and source.has_table(name)]
        exported = store_days(reader, store, forgotten)
    videos, users = tables["videos"].rows, tables["users"].rows
    if users is not None:
        users = drop_user_rows(users, find_erased_ids([users], forgotten))
    if day not in exported:
        raise InputError(f"All events on {day} belong to forgotten users. Run another day.")

    if settings.text_model:
        videos = add_text_embeddings(videos, settings.text_model, store)
    files, cutoff = [entry.file for entry in exported.values()], get_day_end(day, settings.timezone)
    videos = None if videos is None else _drop_later_uploads(cutoff, videos, files, store)
    snapshot = _build_snapshot(store, day, cutoff, files, videos, users, sorted(blocked_video_ids))
    if settings.labels != snapshot.labels:
        snapshot = snapshot.model_copy(
            update={"id": compute_digest([snapshot.id, settings.labels.model_dump()]), "labels": settings.labels}
        )
    filled = {name for file in files for name in file.filled}
    earlier = _list_compared_snapshots(store, day, last_served)
    export = Export(
        snapshot=snapshot,
        duplicates_by_day={past: entry.duplicates for past, entry in exported.items() if entry.duplicates},
        set_aside=[*rejected, *tables["videos"].rejected, *tables["users"].rejected],
        late_by_day=_count_late_rows(files, previous.days),
        days_reread=reader.changed_days,
        empty_columns=[name for name in EVENT_OPTIONS if name in reader.list_columns() - filled],
        empty_tables=empty_tables,
        earlier_counts={
            table: max(other.counts[table] for other in earlier) for table in ("videos", "users") if earlier
        },
        earlier_removed=max((other.removed_videos for other in earlier), default=0),
        partial_columns=[*partial_columns, *(text for table in tables.values() for text in table.partial_columns)],
        profiles=profile_recent_days(store, files, videos, settings.labels),
        catalogue_video_id=None if videos is None else videos["video_id"][0].as_py(),
        has_qualified_watch=any(
            has_qualified_watch(store.read_table(file.key), videos, settings.labels) for file in reversed(files)
        ),
    )
    earlier_users = _list_users_versions(store, snapshot, earlier_snapshot_ids or {})
    snapshot = _write_snapshot(store, snapshot, find_excluded_days(export), earlier_users)
    write_state(store, settings.feed, reader.create_state().model_copy(update={"days": exported}), day)
    return export.model_copy(update={"snapshot": snapshot})


def _list_users_versions(store: Store, snapshot: Snapshot, snapshot_ids: Mapping[date, str]) -> list[UsersVersion]:
    """Each kept `users` table that differs from the next one, oldest first."""
    if snapshot.users is None:
        return []
    kept = []
    for day, snapshot_id in sorted(snapshot_ids.items()):
        with contextlib.suppress(InputError):  # expired
            kept.append(read_snapshot(store, day, snapshot_id))
    tables = [(earlier.users, earlier.cutoff) for earlier in (*kept, snapshot) if earlier.users]
    return [
        UsersVersion(key=file.key, rows=file.rows, until=until)
        for (file, _), (next_file, until) in pairwise(tables)
        if file.key != next_file.key
    ]


def _count_late_rows(files: list[DayFile], known: dict[date, ExportedDay]) -> dict[date, int]:
    first, last = min(known, default=date.max), max(known, default=date.min)
    before = {day: entry.file.rows for day, entry in known.items()}
    gained = {file.day: file.rows - before.get(file.day, 0) for file in files if first <= file.day <= last}
    return {day: rows for day, rows in gained.items() if rows > 0}


def _list_compared_snapshots(store: Store, day: date, last_served: date | None) -> list[Snapshot]:
    earlier = {day - timedelta(days=back) for back in range(1, _COMPARED_DAYS + 1)}
    if last_served and last_served < day:
        earlier.add(last_served)
    return [snapshot for past in earlier for snapshot in list_stored_snapshots(store, past)]


def _drop_later_uploads(cutoff: int, videos: pa.Table, files: list[DayFile], store: Store) -> pa.Table | None:
    """Leave out later uploads, which would change an old day's id. One with a recent event keeps its row."""
    later = is_unpublished(videos, cutoff)
    if not later.any():
        return videos
    unwatched_ids = videos["video_id"].filter(later)
    for file in files[-PROFILED_DAYS:]:
        video_ids = store.read_table(file.key, ["video_id"])["video_id"]
        watched_ids = video_ids.filter(pc.is_in(video_ids, unwatched_ids))
        unwatched_ids = unwatched_ids.filter(pc.invert(pc.is_in(unwatched_ids, watched_ids)))
    known = videos.filter(~to_mask(pc.is_in(videos["video_id"], unwatched_ids)))
    return drop_empty_columns(known) if len(known) else None


def _build_snapshot(
    store: Store,
    day: date,
    cutoff: int,
    days: list[DayFile],
    videos: pa.Table | None,
    users: pa.Table | None,
    blocked_video_ids: list[str],
) -> Snapshot:
    video_file, user_file = (
        store_table(store, name, table) if table is not None and len(table) else None
        for name, table in (("videos", videos), ("users", users))
    )
    keys = [file.key for file in (*days, video_file, user_file) if file]
    catalogue = pa.table({}) if videos is None else videos
    last_removal = find_last_removal(catalogue, cutoff, time.time() + _LIST_LIFETIME_SECONDS)
    removed = is_removed(catalogue, last_removal or cutoff)
    # Omitted when empty, so that ids of stored snapshots stay valid.
    takedowns = [last_removal, blocked_video_ids] if last_removal or blocked_video_ids else []
    return Snapshot(
        id=compute_digest([cutoff, keys, *takedowns]),
        day=day,
        cutoff=cutoff,
        days=days,
        videos=video_file,
        users=user_file,
        last_removal=last_removal,
        blocked_video_ids=blocked_video_ids,
        removed_videos=int(removed.sum()),
        listable_videos=int((~removed & ~is_unpublished(catalogue, cutoff)).sum()),
    )


def _write_snapshot(
    store: Store, snapshot: Snapshot, excluded_days: list[ExcludedDay], earlier_users: list[UsersVersion]
) -> Snapshot:
    if excluded_days or earlier_users:
        intervals = [[excluded.start, excluded.end] for excluded in excluded_days]
        snapshot_id = compute_digest(
            [snapshot.id, intervals, [[version.key, version.until] for version in earlier_users]]
        )
        update = {"id": snapshot_id, "excluded_days": excluded_days, "earlier_users": earlier_users}
        snapshot = snapshot.model_copy(update=update)
    store.write_bytes(snapshot.key, snapshot.model_dump_json().encode())
    if not all(map(store.exists, snapshot.files)):
        store.delete(snapshot.key)
        raise SourceUnavailableError("A cleanup removed a file that this export had found stored. Export again.")
    return snapshot
