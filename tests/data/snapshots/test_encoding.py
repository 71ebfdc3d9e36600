"""The encoded log is a pure function of its snapshot, whatever the cache, segments and buckets."""

import mmap
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support.logs import export, write_source
from watchnext.data.arrays import TEXT, compute_sorted_codes
from watchnext.data.snapshots import loading, segment_cache, segments
from watchnext.data.snapshots.erasure import erase_users
from watchnext.data.snapshots.loading import load_dataset, load_dataset_shard
from watchnext.dataset.user_batch import UserBatch
from watchnext.erased_users import ErasedUsers
from watchnext.numerics import disk_arrays
from watchnext.numerics.serialization import pack
from watchnext.storage.store import Store

DAY_COUNT, EVENTS_PER_DAY = 8, 300
START = pd.Timestamp("2024-03-01", tz="UTC")
EVENT_KEY = ["user_id", "video_id", "ts"]


def create_events(seed=0, start=START):
    """Optional columns are missing on whole days, and many events share a second."""
    rng, count = np.random.default_rng(seed), DAY_COUNT * EVENTS_PER_DAY
    days = np.arange(count) // EVENTS_PER_DAY
    events = {
        "user_id": [f"ü{user}" for user in rng.zipf(1.3, count) % 400],
        "video_id": [str(video) for video in rng.integers(150, size=count)],
        "ts": start + pd.to_timedelta(days * 86_400 + rng.integers(50, size=count), "s"),
        "watch_seconds": np.where(days == 2, np.nan, rng.integers(60, size=count)),
        "liked": pd.array(np.where(days < 3, None, rng.random(count) < 0.2), "boolean"),
        "surface": np.where((days % 3 == 0) | (rng.random(count) < 0.2), None, [f"s{day % 4}" for day in days]),
    }
    return pd.DataFrame(events).drop_duplicates(EVENT_KEY)


def encode_day(directory, events, day_index=DAY_COUNT - 1):
    source = write_source(directory / "source", events, users={"user_id": ["inactive"], "age": ["30"]})
    snapshot = export(source, directory / "store", (START + pd.Timedelta(days=day_index)).date()).snapshot
    return load_dataset(Store(directory / "store"), snapshot.day, snapshot.id), snapshot


@pytest.fixture
def encoded_row_counts(monkeypatch):
    """Each day is a cached segment. Collects the size of each segment that is encoded and not read from the cache."""
    row_counts, encode = [], segments.Segment.encode
    monkeypatch.setattr(segment_cache, "MIN_SEGMENT_ROWS", 1)
    monkeypatch.setattr(segments.Segment, "encode", lambda table: row_counts.append(len(table)) or encode(table))
    return row_counts


@pytest.mark.parametrize(("segment_rows", "bucket_rows"), [(1, 7), (700, 500), (10**6, 10**6)])
def test_load_log_with_any_segment_and_bucket_size_equals_sorted_source(
    tmp_path, monkeypatch, segment_rows, bucket_rows
):
    monkeypatch.setattr(segment_cache, "MIN_SEGMENT_ROWS", segment_rows)
    monkeypatch.setattr(segments, "_ROWS_PER_BUCKET", bucket_rows)
    monkeypatch.setattr(segments, "_MIN_PENDING_VALUES", bucket_rows)
    events = create_events(seed=segment_rows)
    dataset, _ = encode_day(tmp_path, events)

    expected, actual = events.sort_values(["user_id", "ts", "video_id"]), dataset.events
    assert (np.lexsort((actual.ts, actual.user)) == np.arange(len(actual))).all()
    actual = actual.take(np.lexsort((actual.video, actual.ts, actual.user)))
    assert dataset.users.ids.to_pylist() == sorted({*events.user_id, "inactive"})
    assert dataset.users.ids.take(actual.user).to_pylist() == expected.user_id.tolist()
    assert dataset.videos.ids.take(actual.video).to_pylist() == expected.video_id.tolist()
    assert actual.ts.tolist() == [time.timestamp() for time in expected.ts]
    assert [[*dataset.surfaces, ""][code] for code in actual.surface] == expected.surface.fillna("").tolist()
    np.testing.assert_array_equal(actual.watch_seconds, expected.watch_seconds)
    np.testing.assert_array_equal(actual.qualified, expected.watch_seconds >= 30)
    np.testing.assert_array_equal(actual.liked, expected.liked.fillna(False).to_numpy(bool))
    np.testing.assert_array_equal(np.diff(dataset.starts), np.bincount(actual.user, minlength=len(dataset.users)))


@pytest.mark.parametrize("extra_texts", [[], ["abcdefghi"], ["a\0"], [None]])
def test_compute_sorted_codes_sorts_short_and_long_texts_by_their_bytes(extra_texts):
    texts = ["b", "", "abcdefgh", "abcdefgg", "a", "ü", "ab", "10", "9", "a", "😀😀", "abcdefgh", *extra_texts]
    chunked = pa.chunked_array([pa.array(["skipped", *texts[:5]], TEXT)[1:], texts[5:]], TEXT)
    values, (codes,) = compute_sorted_codes(chunked)
    assert values.to_pylist() == sorted(set(texts) - {None}, key=str.encode)
    assert [[*values.to_pylist(), None][code] for code in codes] == texts


def test_equal_timestamps_are_ordered_by_ids_alone_and_differently_for_each_user(tmp_path):
    def list_orders(events, directory):
        dataset = encode_day(tmp_path / directory, events, day_index=0)[0]
        video_ids = np.array(dataset.videos.ids.take(dataset.events.video).to_pylist())
        return dict(
            zip(dataset.users.ids.to_pylist(), map("".join, np.split(video_ids, dataset.starts[1:-1])), strict=True)
        )

    events = pd.DataFrame([(f"u{user}", video, START) for user in range(600) for video in "abc"], columns=EVENT_KEY)
    orders = list_orders(events, "all")
    counts = Counter(order for order in orders.values() if order)
    assert len(counts) == 6 and all(70 < count < 130 for count in counts.values())
    # Other users and videos shift the indices of these, and the source's rows are reversed.
    others = pd.DataFrame([("other", "0", START)], columns=EVENT_KEY)
    assert list_orders(pd.concat([events[900:], others])[::-1], "part").items() - orders.items() == {("other", "0")}


def test_events_within_one_second_keep_their_order(tmp_path):
    video_ids = [str(video) for video in np.random.default_rng(0).permutation(50)]
    events = pd.DataFrame({"user_id": "u", "video_id": video_ids, "ts": START + pd.to_timedelta(range(50), "ms")})
    dataset = encode_day(tmp_path, events, day_index=0)[0]
    assert dataset.videos.ids.take(dataset.events.video).to_pylist() == video_ids


def test_load_log_with_warm_cache_encodes_only_new_and_changed_days(tmp_path, encoded_row_counts):
    events = create_events()
    encode_day(tmp_path / "warm", events, DAY_COUNT - 2)
    late_event = events.iloc[:1].assign(user_id="late")
    encoded_row_counts.clear()
    warm, snapshot = encode_day(tmp_path / "warm", events := pd.concat([events, late_event]))
    assert sorted(encoded_row_counts) == sorted([snapshot.days[0].rows, snapshot.days[-1].rows])
    np.testing.assert_equal(pack(warm), pack(encode_day(tmp_path / "cold", events)[0]))

    unused_keys = segment_cache.list_unused_segments(Store(tmp_path / "warm/store"), {snapshot.id})
    assert [key.split("/")[1] for key in unused_keys] == [str(START.date())]


@pytest.mark.usefixtures("encoded_row_counts")
def test_erase_users_leaves_no_cached_segment_with_the_user(tmp_path):
    events = create_events()
    events.loc[0, "user_id"] = "erased-user"
    encode_day(tmp_path, events)
    store, hasher = Store(tmp_path / "store"), ErasedUsers(b"key")

    def is_cached():
        return any(b"erased-user" in store.read_bytes(key) for key in store.find("segments"))

    assert is_cached()
    erase_users(store, ErasedUsers(b"key", frozenset([hasher.hash_id("erased-user")])))
    assert not is_cached()


def test_load_log_maps_event_columns_with_narrow_types(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_arrays, "_MIN_MAPPED_BYTES", 1000)
    dataset, _ = encode_day(tmp_path, create_events())
    for events in (dataset.events, dataset.truncate(dataset.cutoff - 86_400).events):
        columns = [column for name in vars(dataset.events) if (column := getattr(events, name)) is not None]
        assert all(isinstance(column.base, mmap.mmap) for column in columns)
        assert sum(column.itemsize for column in columns) == 20


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_load_log_shard_reads_only_its_users_events(tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(disk_arrays, "_MIN_MAPPED_BYTES", 1000)
    url = f"{protocol}://{tmp_path}/store"
    snapshot = export(write_source(tmp_path / "source", create_events()), url, "2024-03-08").snapshot
    dataset = load_dataset(Store(url), snapshot.day, snapshot.id)
    loading._last_loaded.clear()
    shards = [load_dataset_shard(Store(url), snapshot.day, snapshot.id, shard, 3) for shard in range(3)]
    assert [user for _, users in shards for user in users] == list(range(len(dataset.users)))
    for part, users in shards:
        expected = dataset.events.take(slice(dataset.starts[users.start], dataset.starts[users.stop]))
        np.testing.assert_equal(pack(part), pack(replace(dataset, events=expected)))
        np.testing.assert_array_equal(part.starts, replace(dataset, events=expected).starts)


@pytest.mark.parametrize("seconds_after_start", [0, 25, 3 * 86_400 + 1])
def test_before_gives_same_events_by_column_and_by_history(tmp_path, seconds_after_start):
    dataset, cutoff = encode_day(tmp_path, create_events())[0], int(START.timestamp()) + seconds_after_start
    expected = replace(dataset, events=dataset.events.take(dataset.events.ts < cutoff))
    earlier = dataset.truncate(cutoff + 86_400).truncate(cutoff)
    batch = UserBatch.from_indices(earlier, np.arange(len(dataset.users)))
    for events, starts in ((batch.events, batch.starts), (earlier.events, earlier.starts)):
        np.testing.assert_equal(pack(events), pack(expected.events))
        np.testing.assert_array_equal(starts, expected.starts)
