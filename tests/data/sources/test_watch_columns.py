import pytest

from tests.support.logs import export, export_and_load_dataset, write_source
from watchnext.errors import InputError
from watchnext.storage.store import Store

DAY = "2024-03-10"


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("name", ["watch_time", "playSeconds", "watched_pct", "ms_played", "Duration", "play_time_ms"])
def test_export_with_unmapped_watch_column_names_it(tables, tmp_path, name, suffix):
    source = write_source(tmp_path / "source", tables["events"].rename(columns={"watch_seconds": name}), suffix=suffix)
    with pytest.raises(InputError, match=f"column {name} is not read"):
        export(source, tmp_path / "store", DAY)
    unmapped = export(source, tmp_path / "store", DAY, 'source.events.columns.watch_seconds=""')
    mapped = export(source, tmp_path / "store", DAY, f"source.events.columns.watch_seconds={name}")
    assert "watch_seconds" in mapped.snapshot.days[-1].filled.keys() - unmapped.snapshot.days[-1].filled.keys()


def test_export_with_timestamp_or_video_length_columns_succeeds(tables, tmp_path):
    events = tables["events"].drop(columns="watch_seconds")
    events = events.assign(view_time=events.ts, play_time=1_709_000_000, video_duration=60, player_version=3)
    assert export(write_source(tmp_path / "source", events), tmp_path / "store", DAY).snapshot.counts["events"] == 600


@pytest.mark.parametrize(
    ("columns", "overrides", "expected"),
    [
        ({"watch_seconds": [5, 10, 40]}, [], [False, False, True]),
        ({"watch_seconds": [5, 10, 40]}, ["labels.min_watch_seconds=10"], [False, True, True]),
        ({"watch_seconds": [5, 10, 40]}, ["labels.min_watch_ratio=0.05"], [True, True, True]),
        ({"watch_ratio": [0.5, 0.9, 1.4]}, [], [False, True, True]),
        ({"watch_ratio": [5, 90, None]}, ["source.watch_ratio_unit=percent"], [False, True, False]),
    ],
)
def test_log_qualified_follows_label_settings(tmp_path, columns, overrides, expected):
    events = {"user_id": [1, 2, 3], "video_id": "a", "ts": DAY, **columns}
    source = write_source(tmp_path / "source", events, {"video_id": ["a"], "duration_seconds": 100})
    assert export_and_load_dataset(source, tmp_path / "store", DAY, *overrides).events.qualified.tolist() == expected


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_export_stores_series_and_content_columns(tmp_path, suffix):
    videos = {
        "description": ["A pilot", None],
        "embedding": [[0.5, -1.0], None],
        "episode_number": [1, 2],
        "rewatchable": [True, False],
        "season_number": [1, None],
        "series_id": ["s", "s"],
        "video_id": ["a", "b"],
    }
    source = write_source(tmp_path / "source", {"user_id": [1], "video_id": "a", "ts": DAY}, videos, suffix=suffix)
    snapshot = export(source, tmp_path / "store", DAY).snapshot
    assert Store(tmp_path / "store").read_table(snapshot.videos.key).to_pydict() == videos
