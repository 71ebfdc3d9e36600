from datetime import date

import numpy as np
import pandas as pd
import pytest

from tests.support.logs import create_erased_users, export, write_source
from watchnext.checks.data import check_export
from watchnext.data.sources import staging
from watchnext.data.sources.completeness import is_day_complete
from watchnext.data.sources.files import FileSource
from watchnext.settings import Settings
from watchnext.storage.store import Store


@pytest.fixture
def opened_files(monkeypatch):
    names, read_file = [], FileSource._read_file

    def record(source, path, *arguments):
        names.append(path.rpartition("/")[2].removesuffix(".parquet"))
        return read_file(source, path, *arguments)

    monkeypatch.setattr(FileSource, "_read_file", record)
    return names


def write_days(events, directory, days):
    (directory / "events").mkdir(parents=True, exist_ok=True)
    for day in days:
        events[events.ts.dt.day == day].to_parquet(directory / "events" / f"{day:02}.parquet")
    return directory


def test_export_reads_only_new_files_and_those_that_share_a_changed_day(tables, tmp_path, opened_files):
    events, source = tables["events"], tmp_path / "source"

    def export_day(day, **options):
        opened_files.clear()
        result = export(source, tmp_path / "store", f"2024-03-{day:02}", **options)
        opened = sorted(opened_files)
        fresh = export(source, tmp_path / f"fresh{len(list(tmp_path.iterdir()))}", f"2024-03-{day:02}", **options)
        assert result.snapshot == fresh.snapshot
        return opened, [day.day for day in result.days_reread]

    write_days(events, source, range(1, 10))
    export_day(8)
    assert export_day(9) == (["09"], [9])
    write_days(events, source, [10])
    assert export_day(10) == (["10"], [10])
    events[events.ts.dt.day == 3].assign(user_id=99).to_parquet(source / "events" / "late.parquet")
    assert export_day(10) == (["03", "late"], [3])
    (source / "events" / "03.parquet").unlink()
    assert export_day(10) == (["late"], [3])
    assert export_day(5) == export_day(10) == export_day(10, forgotten=create_erased_users("7")) == ([], [])


def test_export_with_small_batches_gives_the_same_snapshot(tables, tmp_path, monkeypatch):
    source = write_days(pd.concat([tables["events"]] * 2), tmp_path / "source", range(1, 11))
    expected = export(source, tmp_path / "expected", "2024-03-10", "timezone=Asia/Tokyo")
    monkeypatch.setattr(staging, "_BATCH_BYTES", 10_000)
    assert export(source, tmp_path / "store", "2024-03-10", "timezone=Asia/Tokyo") == expected


def test_export_beyond_the_memory_limit_spills_and_removes_its_files(tmp_path):
    row_count = 1_200_000  # about 200 MB once converted
    rng = np.random.default_rng(0)
    events = pd.DataFrame(
        {"user_id": np.arange(row_count), "ts": 1_709_251_200 + rng.integers(864_000, size=row_count)}
    )
    source = write_source(tmp_path / "source", events.assign(video_id=events.user_id.astype(str) + "v" * 100))
    overrides = "source.memory_megabytes=128", f"source.spill_directory={tmp_path / 'spill'}"
    assert export(source, tmp_path / "store", "2024-03-10", *overrides).snapshot.counts["events"] == row_count
    assert not list((tmp_path / "spill").iterdir())


def test_day_is_complete_reads_each_file_once(tables, tmp_path, opened_files):
    source = write_days(tables["events"], tmp_path / "source", range(1, 10))

    def poll():
        opened_files.clear()
        return is_day_complete(str(source), date(2024, 3, 9), Settings(), Store(tmp_path / "store")), len(opened_files)

    assert [poll(), poll()] == [(False, 9), (False, 0)]
    write_days(tables["events"], source, [10])
    assert [poll(), poll()] == [(True, 1), (True, 0)]


@pytest.mark.parametrize("values", ["increments", "positions"])
def test_export_merges_heartbeats_into_viewings_across_midnight(tmp_path, values):
    starts = pd.date_range("2024-03-08 23:59:45", periods=40, freq="1h", tz="UTC")
    viewings = pd.DataFrame({"user_id": np.arange(40) % 3, "video_id": "a", "ts": starts, "watch_seconds": 50.0})
    heartbeats = pd.concat(
        viewings.assign(
            ts=starts + pd.Timedelta(seconds=10 * beat),
            watch_seconds=10.0 + 10 * beat * (values == "positions"),
            liked=beat == 3,
        )
        for beat in range(5)
    )
    source = write_days(heartbeats, tmp_path / "source", (8, 9, 10))
    checks = check_export(export(source, tmp_path / "store", "2024-03-10"), Settings())
    assert "source.heartbeat_gap_seconds" in next(check.detail for check in checks if not check.passed)

    overrides = "source.heartbeat_gap_seconds=120", f"source.heartbeat_values={values}"
    for day in ("2024-03-08", "2024-03-09", "2024-03-10"):
        merged = export(source, tmp_path / "store", day, *overrides)
    expected = export(write_source(tmp_path / "viewings", viewings.assign(liked=True)), tmp_path / "expected", day)
    assert merged.snapshot == expected.snapshot
