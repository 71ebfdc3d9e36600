"""Groups a snapshot's day files into segments, and caches each encoded segment for the following days."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from watchnext.data.snapshots.manifest import DayFile, Snapshot, list_stored_snapshots
from watchnext.data.snapshots.segments import Segment
from watchnext.hashing import compute_digest, get_code_hash
from watchnext.numerics.parallel import get_cpu_count, parallel_map
from watchnext.numerics.progress import log_progress
from watchnext.numerics.serialization import pack, unpack
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.prefixes import SEGMENTS_PREFIX
from watchnext.storage.store import Store

MIN_SEGMENT_ROWS = 250_000  # fewer are encoded faster than they are stored
_MAX_ROWS_IN_MEMORY = 8_000_000


def iterate_segments(store: Store, snapshot: Snapshot, write_cache: bool) -> Iterator[Segment]:
    """In order of time."""
    groups = _group_days(snapshot.days)
    batch_size = max(min(get_cpu_count(), _MAX_ROWS_IN_MEMORY // max(map(_count_rows, groups))), 1)
    starts = range(0, len(groups), batch_size)
    for start in log_progress(starts, len(starts), "Encoding days"):
        yield from parallel_map(
            lambda days: _load_segment(store, days, write_cache), groups[start : start + batch_size]
        )


def list_unused_segments(store: Store, snapshot_ids: Collection[str]) -> list[str]:
    """The keys of the cached segments that none of these snapshots would read."""
    keys = set(store.find(SEGMENTS_PREFIX))
    for snapshot in list_stored_snapshots(store) if keys else ():
        for days in _group_days(snapshot.days) if snapshot.id in snapshot_ids else ():
            with suppress(FileNotFoundError):  # a corrupt day file was deleted
                keys.discard(_get_segment_key(store, days))
    return sorted(keys)


def clear_segment_cache(store: Store) -> None:
    """File by file, since removing a directory fails while another process writes to it."""
    for key in store.find(SEGMENTS_PREFIX):
        store.delete(key)


def _group_days(days: Sequence[DayFile]) -> list[list[DayFile]]:
    """Greedily from the oldest day, so that a new day changes only the last group."""
    groups: list[list[DayFile]] = []
    row_count = MIN_SEGMENT_ROWS
    for day in days:
        if row_count >= MIN_SEGMENT_ROWS:
            groups.append([])
            row_count = 0
        groups[-1].append(day)
        row_count += day.rows
    return groups


def _count_rows(days: Sequence[DayFile]) -> int:
    return sum(day.rows for day in days)


def _get_segment_key(store: Store, days: Sequence[DayFile]) -> str:
    """A day file is named by its content, except that an erasure rewrites it under the same key."""
    versions = [[day.key, store.get_version(day.key)] for day in days]
    return f"{SEGMENTS_PREFIX}/{days[-1].day}/{compute_digest([versions, get_code_hash()])}.npz"


def _load_segment(store: Store, days: Sequence[DayFile], write_cache: bool) -> Segment:
    key = _get_segment_key(store, days) if _count_rows(days) >= MIN_SEGMENT_ROWS else None
    if key:
        with suppress(FileNotFoundError, CorruptArtifactError):
            return unpack(Segment, store.read_arrays(key))
    segment = Segment.encode(pa.concat_tables([store.read_table(day.key) for day in days], promote_options="default"))
    if key and write_cache:
        with suppress(FileNotFoundError):  # an erasure has cleared the cache during the write
            store.write_arrays(key, pack(segment))
    return segment
