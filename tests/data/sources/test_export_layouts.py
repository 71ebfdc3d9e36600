"""Directories as Spark, Hive, Athena, BigQuery and Redshift write them."""

import gzip
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support.logs import export, export_and_load_dataset, make_dataset, write_source
from watchnext.checks.data import check_export
from watchnext.data.sources import readers
from watchnext.data.sources.completeness import probe_source
from watchnext.errors import InputError
from watchnext.settings import Settings, load_settings
from watchnext.storage.store import Store

DAY = "2024-03-10"
EVENT = "user_id,video_id,ts\n1,a,2024-03-10\n"


@pytest.fixture
def export_files(tmp_path):
    def write_and_export(files, *overrides):
        for name, content in files.items():
            (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return export(tmp_path / "source", tmp_path / "store", DAY, *overrides)

    return write_and_export


@pytest.fixture
def read_videos(export_files, tmp_path):
    def read(files, *overrides):
        snapshot = export_files({"events.csv": EVENT, **files}, *overrides).snapshot
        return Store(tmp_path / "store").read_table(snapshot.videos.key).to_pydict()

    return read


def to_parquet(table):
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
    return sink.getvalue().to_pybytes()


def to_json(events):
    return events.to_json(orient="records", lines=True, date_format="iso").encode()


def to_string_views(events):
    table = pa.Table.from_pandas(events)
    return to_parquet(table.set_column(1, "video_id", table["video_id"].cast(pa.string_view())))


LAYOUTS = {
    "events/20240311_0001_abc": lambda events: events.to_parquet(),
    "events/part-0.c000": lambda events: gzip.compress(to_json(events)),
    "events/000000000000.json.gz": lambda events: gzip.compress(to_json(events)),
    "events/0000_part_00.gz": lambda events: gzip.compress(events.to_csv(index=False, sep="|").encode()),
    "events/array.json": lambda events: events.to_json(orient="records", date_format="iso", indent=2),
    "events/views.snappy.parquet": to_string_views,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_export_of_warehouse_file_equals_plain_parquet(tables, export_files, tmp_path, name):
    expected = export(write_source(tmp_path / "plain", tables["events"]), tmp_path / "expected", DAY).snapshot
    markers = {"events/_SUCCESS": "", "events/day=1_$folder$": "", "events/empty": "", "events/manifest": "{}"}
    assert export_files({name: LAYOUTS[name](tables["events"]), **markers}).snapshot == expected


def test_export_without_header_line_uses_header_setting(export_files):
    setting = 'source.events.header=["user_id", "video_id", "ts"]'
    assert export_files({"events/0000": "1|a|2024-03-10\n2|a|2024-03-10"}, setting).snapshot.counts["events"] == 2


def test_export_reads_hive_partition_columns_from_paths(tmp_path):
    write_source(tmp_path, {"user_id": [1], "video_id": 1, "ts": DAY})
    for user_id, value in enumerate(["DE", "S%C3%A3o%2FTom%C3%A9", "__HIVE_DEFAULT_PARTITION__"], 1):
        write_source(tmp_path / "users" / f"country={value}", None, users={"user_id": [user_id]})
    countries = export_and_load_dataset(tmp_path, tmp_path / "store", DAY).users.attributes["country"]
    assert (countries.names, countries.codes.tolist()) == (["DE", "São/Tomé"], [0, 1, -1])


def test_export_with_unlistable_directory_stops(export_files, monkeypatch):
    list_directory = LocalFileSystem.ls

    def deny_one_directory(fs, path, **options):
        if path.endswith("month=2"):
            raise PermissionError(13, "Permission denied", path)  # root ignores file modes
        return list_directory(fs, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", deny_one_directory)
    with pytest.raises(InputError, match=r"Permission denied.*month=2"):
        export_files({"events/month=2/a.csv": EVENT, "events/month=3/a.csv": EVENT})


def test_check_export_names_a_column_that_only_some_files_have(export_files):
    files = {"events/a.csv": EVENT, "events/b.csv": "user_id,video_id,ts,ms\n2,a,2024-03-10,40"}
    checks = check_export(export_files(files, "source.events.columns.watch_seconds=ms"), Settings())
    (failed,) = (check for check in checks if not check.passed)
    assert failed.detail == "events.watch_seconds is missing from 1 of 2 files, such as events/a.csv."


@pytest.mark.parametrize(
    ("name", "text", "overrides", "titles"),
    [
        ("videos.tsv", 'video_id\ttitle\na\t"Cut\nb\tWhole\nc\t12"\n', [], ['"Cut', "Whole", '12"']),
        ("videos.tsv", 'video_id\ttitle\na\t"Hi" there\nb\t"Open\n', [], ['"Hi" there', '"Open']),
        ("videos.tsv", 'video_id\ttitle\na\t"Two\n""lines"""\n', [], ['Two\n"lines"']),
        ("videos.csv", 'video_id,title\na,"The \\"big\\" day, 2"\n', [], ['The "big" day, 2']),
        ("videos.csv", 'video_id,title\na,"C:\\"\nb,5" disk\nc,\'Tis', [], ["C:\\", '5" disk', "'Tis"]),
        ("videos.csv", 'video_id,title\na,"Open\nb,x', ['source.videos.quote=""'], ['"Open', "x"]),
        ("videos.csv", "video_id,title\na,'x, y'", ['source.videos.quote="\'"'], ["x, y"]),
    ],
)
def test_export_with_quotes_keeps_every_row(read_videos, name, text, overrides, titles):
    assert read_videos({name: text}, *overrides)["title"] == titles


def test_export_with_null_as_a_word_rejects_rows_without_ids(export_files):
    rows = "".join(f"{user},a,2024-03-10\n" for user in range(2, 40))
    result = export_files({"events.csv": f"{EVENT}{rows}NULL,a,2024-03-10\n1,NULL,2024-03-10\n"})
    assert (result.snapshot.counts["events"], result.rows_set_aside) == (39, 2)


@pytest.mark.parametrize("timezone", ["UTC", "Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize(
    "placeholders",
    [
        ["0001-01-01", "0001-01-01T00:00:00+09:00", "infinity", "-infinity", "0000-00-00 00:00:00", "9999-12-31"],
        np.array(["0001-01-01", "9999-12-31T23:59:59"], "datetime64[us]"),
    ],
)
def test_make_log_with_placeholder_removed_at_removes_nothing(placeholders, timezone):
    videos = {"video_id": range(len(placeholders)), "removed_at": placeholders}
    dataset = make_dataset({"user_id": [1], "video_id": 1, "ts": DAY}, videos, settings=Settings(timezone=timezone))
    assert np.isnan(dataset.videos.removed_at).all()


def test_make_log_reads_clock_and_iso_durations_as_seconds():
    events = {"user_id": range(5), "video_id": 1, "ts": DAY}
    events["watch_seconds"] = ["00:00:05", "PT1M0S", "P0DT1H0M1.5S", "1 day 00:00:01", "2000"]
    dataset = make_dataset(events, settings=load_settings(overrides=["source.watch_unit=milliseconds"]))
    assert dataset.events.watch_seconds.tolist() == [5, 60, 3601.5, 86_401, 2]


def test_export_gives_extra_columns_one_type_in_any_format(read_videos, tmp_path):
    videos = {"video_id": ["a"], "age": Decimal("12.50"), "ends": pd.Timestamp("2024-03-01", tz="UTC"), "own": True}
    setting = 'features.video_columns=["age", "ends", "own"]'
    expected = {"extra.age": [12.5], "extra.ends": [1_709_251_200], "extra.own": ["true"], "video_id": ["a"]}
    assert read_videos({"videos/0": pd.DataFrame(videos).to_parquet()}, setting) == expected
    assert read_videos({"videos/0": pd.DataFrame(videos).to_csv(index=False)}, setting) == expected


def create_dated_file(date_text, row_count=200):
    return "user_id,video_id,ts\n" + "".join(f"{user},a,{date_text} 10:00\n" for user in range(row_count))


def test_export_decides_the_date_order_once_per_table(export_files):
    files = {"events/1.csv": create_dated_file("10/03/2024") + "1,a,03/13/2024 10:00\n"}
    with pytest.raises(InputError, match=r"1 month-first and 200 could be either.*source\.date_order"):
        export_files(files)
    result = export_files({"events/0.csv": create_dated_file("28/02/2024")})
    assert [(str(file.day), file.rows) for file in result.snapshot.days] == [("2024-02-28", 200), (DAY, 200)]
    # A new file alone is ambiguous, and the unchanged ones settle it.
    result = export_files({"events/2.csv": create_dated_file("09/03/2024")})
    assert ([str(day) for day in result.days_reread], result.rows_set_aside) == (["2024-03-09"], 1)


def test_export_with_time_format_setting_reads_two_digit_years(export_files):
    result = export_files({"events.csv": create_dated_file("10/03/24")}, "source.events.time_format=%d/%m/%y %H:%M")
    assert result.snapshot.days[0].hours[10] == 200


OVERSIZED = {
    "cell.parquet": (lambda: to_parquet(pa.table({"user_id": ["x" * 3_000_000], "video_id": [1], "ts": [1]})), "cell"),
    "cells.parquet": (
        lambda: to_parquet(pa.table({name: pa.repeat("x" * 10_000, 500) for name in ("user_id", "video_id", "ts")})),
        "expands",
    ),
    "line.csv": (lambda: EVENT + "x" * 3_000_000 + ",a,2024-03-10\n", "line over the limit"),
    "repeated.csv.gz": (lambda: gzip.compress((EVENT + "1,a,2024-03-10\n" * 500_000).encode()), "expands"),
    "malformed.csv": (lambda: EVENT + "x\n" * 101, "over 100 lines"),
    "deep.jsonl": (lambda: json.dumps({"user_id": 1, "video_id": 1, "ts": DAY, "surface": [[1]]}), "nested JSON"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_export_and_probe_beyond_a_limit_name_the_file(export_files, tmp_path, monkeypatch, name):
    monkeypatch.setattr(readers, "UNCHECKED_BYTES", 4 << 20)
    monkeypatch.setattr(readers, "MAX_MALFORMED_LINES", 100)
    create_content, cause = OVERSIZED[name]
    with pytest.raises(InputError, match=f"events/{name}.*{cause}"):
        export_files({"events/a.csv": EVENT, f"events/{name}": create_content()})
    with pytest.raises(InputError, match=f"events/{name}.*{cause}"):
        probe_source(str(tmp_path / "source"), Settings())


def test_probe_source_with_invalid_videos_fails_as_the_export_does(tables, tmp_path):
    source = write_source(tmp_path, tables["events"], tables["videos"].assign(removed_at="soon"))
    with pytest.raises(InputError, match="Cannot tell whether this video was removed"):
        probe_source(source, Settings())


def test_probe_source_with_invalid_last_day_fails_as_the_export_does(export_files, tmp_path):
    files = {"events/1.csv": create_dated_file("2024-03-01", 2_000), "events/2.csv": EVENT + f",a,{DAY}\n" * 10}
    with pytest.raises(InputError, match=f"10 of 11 rows of events on {DAY}"):
        export_files(files)
    with pytest.raises(InputError, match=f"10 of 11 rows of events sampled on {DAY}"):
        probe_source(str(tmp_path / "source"), Settings())


MOMENT = pd.Timestamp("2024-03-10T01:00Z")
LOCAL_MOMENT = MOMENT.tz_convert("Asia/Tokyo").tz_localize(None)
ARROW_VALUES = {
    "ts": [
        *(pa.array([MOMENT], pa.timestamp(unit, "Europe/Paris")) for unit in ("ms", "us", "ns")),
        *(pa.array([LOCAL_MOMENT], pa.timestamp(unit)) for unit in ("ms", "ns")),
        *(pa.array([MOMENT.value // 10**9], type_) for type_ in (pa.uint32(), pa.float64(), pa.decimal128(20, 3))),
        pa.array([MOMENT.value], pa.uint64()),
    ],
    "user_id": [
        *(pa.array([7], type_) for type_ in (pa.uint8(), pa.uint64(), pa.float32(), pa.decimal256(50, 2))),
        pa.array([b"7"]),
        pa.array(["7"]).dictionary_encode(),
    ],
    "watch_seconds": [
        *(pa.array([pd.Timedelta(seconds=40)], pa.duration(unit)) for unit in ("s", "ns")),
        pa.array(np.array([40], np.float16)),
        pa.array([40], pa.time32("s")),
    ],
    "liked": [pa.array([1], pa.int8()), pa.array([1.0]), pa.array(["Y"])],
}


def test_export_of_any_arrow_type_gives_the_same_event(export_files):
    event = {"ts": [MOMENT], "user_id": ["7"], "video_id": ["a"], "watch_seconds": [40.0], "liked": [True]}
    variants = [event, *(event | {name: values} for name, arrays in ARROW_VALUES.items() for values in arrays)]
    files = {f"events/{index}.parquet": to_parquet(pa.table(columns)) for index, columns in enumerate(variants)}
    files["videos.parquet"] = to_parquet(pa.table({"video_id": ["a"], "published_at": ARROW_VALUES["ts"][2]}))
    result = export_files(files, "timezone=Asia/Tokyo")
    assert (result.snapshot.counts["events"], *result.duplicates_by_day.values()) == (1, len(variants) - 1)


def test_export_with_invalid_time_format_names_the_setting(export_files):
    with pytest.raises(InputError, match="time_format"):
        export_files({"events.csv": EVENT}, "source.events.time_format=%Q")


@pytest.mark.parametrize(
    "removed_at",
    [
        ["1970-01-01", "1969-12-31T19:00:00", "1970-01-01T05:30:00Z", "1900-01-01", "2024-01-01"],
        np.array(["1970-01-01", "1970-01-01", "1753-01-01", "1899-12-30", "2024-01-01"], "datetime64[us]"),
    ],
    ids=["text", "timestamp"],
)
def test_zero_date_in_removed_at_does_not_remove_the_video(removed_at):
    videos = {"video_id": range(5), "removed_at": removed_at}
    dataset = make_dataset({"user_id": [1], "video_id": 1, "ts": DAY}, videos)
    assert np.isnan(dataset.videos.removed_at).tolist() == [True, True, True, True, False]
