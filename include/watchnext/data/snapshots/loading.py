"""From a stored snapshot to the memory-mapped log."""

import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import TEXT, release_memory, to_mask
from watchnext.data.snapshots.catalogue import is_removed
from watchnext.data.snapshots.encoding import EncodedLog, add_attribute_changes, encode_dataset
from watchnext.data.snapshots.manifest import read_snapshot
from watchnext.data.snapshots.segment_cache import iterate_segments
from watchnext.dataset.interactions import Dataset
from watchnext.hashing import get_code_hash
from watchnext.numerics.serialization import pack, unpack
from watchnext.storage.prefixes import WORK_PREFIX
from watchnext.storage.store import Store

_EVENTS_PATH, _STARTS = ".events.", "starts"  # names in the stored archive
_load_lock = threading.Lock()
_last_loaded: dict[tuple[str, str], Dataset] = {}


def load_dataset(store: Store, day: date, snapshot_id: str) -> Dataset:
    """Encoded once per snapshot, and memory-mapped. Callers share the log's arrays, and must not write to them."""
    key = _get_dataset_key(day, snapshot_id)
    with _load_lock:
        if not store.exists(key):
            _last_loaded.clear()
            _write_log(store, key, _encode_snapshot(store, day, snapshot_id, write_cache=True))
            release_memory()
    return read_dataset(store, day, snapshot_id)


def read_dataset(store: Store, day: date, snapshot_id: str) -> Dataset:
    """Never writes: raises FileNotFoundError if `load_dataset` has not encoded the snapshot."""
    key = _get_dataset_key(day, snapshot_id)
    with _load_lock:
        # The version changes when the file is rebuilt, as it is after an erasure.
        if (identity := (store.path(key), store.get_version(key))) not in _last_loaded:
            _last_loaded.clear()
            arrays = store.read_arrays(key)
            dataset = unpack(Dataset, arrays)
            _last_loaded[identity] = dataset.with_events(dataset.events, arrays[_STARTS])
        return _last_loaded[identity]


def load_dataset_shard(
    store: Store, day: date, snapshot_id: str, shard: int, shard_count: int
) -> tuple[Dataset, range]:
    """The shard's range of users, and a log with every user and video. Other users' events may be missing from it."""

    def get_user_range(user_count: int) -> range:
        return range(user_count * shard // shard_count, user_count * (shard + 1) // shard_count)

    return _load_user_range(store, day, snapshot_id, get_user_range)


def load_dataset_without_events(store: Store, day: date, snapshot_id: str) -> Dataset:
    """For callers that read only `users` and `videos`."""
    return _load_user_range(store, day, snapshot_id, lambda _: range(0))[0]


def peek_dataset(store: Store, day: date, snapshot_id: str) -> Dataset:
    """Stores nothing, for callers that would not notice an erasure and so could write its users back."""
    if is_dataset_mapped(store, day, snapshot_id):
        return load_dataset(store, day, snapshot_id)
    return _encode_snapshot(store, day, snapshot_id, write_cache=False).map_dataset()


def is_dataset_mapped(store: Store, day: date, snapshot_id: str) -> bool:
    return store.exists(_get_dataset_key(day, snapshot_id))


def load_titles(store: Store, day: date, snapshot_id: str) -> dict[str, str]:
    """By video id, for the videos that have one. From the snapshot: `Videos.titles` may need the log encoded."""
    videos = read_snapshot(store, day, snapshot_id).videos
    table = store.read_table(videos.key, ["video_id", "title"]) if videos else pa.table({})
    if "title" not in table.column_names:
        return {}
    titled = table.drop_null()
    return dict(zip(titled["video_id"].to_pylist(), titled["title"].to_pylist(), strict=True))


def read_catalogue_ids(store: Store, day: date, snapshot_id: str) -> tuple[set[str], set[str]]:
    """The ids of all rows in `videos`, and of those that were removed when it was exported."""
    snapshot = read_snapshot(store, day, snapshot_id)
    if snapshot.videos is None:
        return set(), set()
    videos = store.read_table(snapshot.videos.key, ["video_id", "removed_at"])
    removed_ids = videos["video_id"].filter(is_removed(videos, snapshot.last_removal or snapshot.cutoff))
    return set(videos["video_id"].to_pylist()), set(removed_ids.to_pylist())


def _get_dataset_key(day: date, snapshot_id: str) -> str:
    return f"{WORK_PREFIX}/{day}/{snapshot_id}/log-{get_code_hash()}.npz"


def _load_user_range(
    store: Store, day: date, snapshot_id: str, get_user_range: Callable[[int], range]
) -> tuple[Dataset, range]:
    key = _get_dataset_key(day, snapshot_id)
    if not store.exists(key) or (store.path(key), store.get_version(key)) in _last_loaded:
        dataset = load_dataset(store, day, snapshot_id)
        return dataset, get_user_range(len(dataset.users))
    with store.open_arrays(key) as archive:
        starts = archive.read_array(_STARTS)
        users = get_user_range(len(starts) - 1)
        rows = range(starts[users.start], starts[users.stop])
        names = archive.locations.keys() - {_STARTS}
        arrays = {name: archive.read_array(name, rows if name.startswith(_EVENTS_PATH) else None) for name in names}
    dataset = unpack(Dataset, arrays)
    return dataset.with_events(dataset.events, starts.clip(rows.start, rows.stop) - rows.start), users


def _write_log(store: Store, key: str, encoded: EncodedLog) -> None:
    columns = {f"{_EVENTS_PATH}{name}": column for name, column in encoded.columns.items()}
    store.write_arrays(key, {**pack(encoded.dataset), **columns, _STARTS: encoded.starts})


def _encode_snapshot(store: Store, day: date, snapshot_id: str, write_cache: bool) -> EncodedLog:
    snapshot = read_snapshot(store, day, snapshot_id)
    videos, users = (store.read_table(file.key) if file else None for file in (snapshot.videos, snapshot.users))
    encoded = encode_dataset(
        iterate_segments(store, snapshot, write_cache), videos, users, snapshot.cutoff, snapshot.labels
    )
    dataset = encoded.dataset
    is_blocked = to_mask(pc.is_in(dataset.videos.ids, pa.array(snapshot.blocked_video_ids, TEXT)))
    excluded = (
        dataset.videos.excluded | is_blocked | (dataset.videos.removed_at <= (snapshot.last_removal or snapshot.cutoff))
    )
    dataset = replace(dataset, videos=replace(dataset.videos, excluded=excluded))
    if snapshot.earlier_users:
        tables = ((version.until, store.read_table(version.key)) for version in reversed(snapshot.earlier_users))
        dataset = replace(dataset, users=add_attribute_changes(dataset.users, tables))
    intervals = [[excluded.start, excluded.end] for excluded in snapshot.excluded_days]
    return replace(encoded, dataset=replace(dataset, excluded_intervals=intervals))
