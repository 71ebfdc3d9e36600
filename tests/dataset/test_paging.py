"""Reading a large log leaves none of its pages resident, and gives the same values."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.logs import make_dataset
from watchnext.dataset import interactions, paging
from watchnext.dataset.interactions import Events
from watchnext.numerics.disk_arrays import SpilledArray
from watchnext.numerics.serialization import pack

ROW_COUNT = 4_000_000


def get_resident_bytes(column):
    mapping = Path("/proc/self/smaps").read_text().partition(f"\n{column.ctypes.data:x}-")[2]
    return 1024 * int(mapping.partition("Rss:")[2].split()[0])


@pytest.fixture
def column(monkeypatch):
    monkeypatch.setattr(paging, "_MIN_RELEASED_ROWS", ROW_COUNT)
    spilled = SpilledArray(np.int32)
    spilled.append(np.arange(ROW_COUNT))
    return spilled.map_array()


@pytest.mark.parametrize(
    "rows",
    [
        np.arange(0, ROW_COUNT, 999),
        np.array([ROW_COUNT - 1]),
        np.arange(2_000_000, 2_000_100),
        np.arange(0),
        np.arange(ROW_COUNT) % 1000 == 0,
        slice(1_500_000, 2 * ROW_COUNT),
    ],
)
def test_take_leaves_no_page_resident(column, rows):
    taken = Events(column, column, column, column).take(rows)
    np.testing.assert_array_equal(taken.video, np.arange(ROW_COUNT)[rows])
    assert get_resident_bytes(column) == 0


def test_release_pages_unmaps_a_scanned_column_and_keeps_its_values(column):
    total = column.sum()
    assert get_resident_bytes(column) >= column.nbytes
    Events(column, column, column, column).release_pages()
    assert get_resident_bytes(column) == 0
    assert column.sum() == total


def test_chunked_scans_equal_scans_of_whole_columns(monkeypatch):
    monkeypatch.setattr(interactions, "_ROWS_PER_CHUNK", 7)
    rng, start = np.random.default_rng(0), 1_709_251_200
    columns = {name: rng.integers(50, size=100) for name in ("user_id", "video_id", "watch_seconds")}
    whole = make_dataset({**columns, "ts": start + rng.integers(1000, size=100)})
    for dataset in (whole, whole.truncate(start + 600), whole.truncate(start)):
        events, chunks = dataset.events, [pack(chunk) for chunk in dataset.iterate_chunks()]
        np.testing.assert_equal(
            {name: np.concatenate([one[name] for one in chunks]) for name in chunks[0]}, pack(events)
        )
        is_label = events.qualified & (events.ts >= start + 200) & (events.ts < start + 800)
        np.testing.assert_array_equal(dataset.find_label_rows(start + 200, start + 800), np.flatnonzero(is_label))
        expected_counts = np.bincount(events.user[events.ts < start + 400], minlength=len(dataset.users))
        np.testing.assert_array_equal(dataset.count_user_events(start + 400), expected_counts)
