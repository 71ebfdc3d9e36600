import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.support.logs import export, export_and_load_dataset, make_dataset, write_source
from watchnext.data.arrays import hash_ids
from watchnext.data.snapshots import loading
from watchnext.data.snapshots.loading import load_dataset, load_titles
from watchnext.data.snapshots.manifest import read_snapshot
from watchnext.dataset.interactions import Categories
from watchnext.errors import InputError
from watchnext.storage.store import Store

DAY = date(2024, 3, 8)


@pytest.fixture
def snapshot_id(tmp_path):
    directories = iter(range(100))

    def export_tables(tables, *overrides, suffix="parquet"):
        directory = tmp_path / str(next(directories))
        return export(
            write_source(directory, **tables, suffix=suffix), directory / "store", DAY, *overrides
        ).snapshot.id

    return export_tables


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "jsonl", "jsonl.gz"])
def test_id_ignores_format_row_order_and_duplicates(tables, snapshot_id, suffix):
    shuffled = {
        name: pd.concat([t, t.head(9)]).sample(frac=1, random_state=1).iloc[:, ::-1] for name, t in tables.items()
    }
    assert snapshot_id(shuffled, suffix=suffix) == snapshot_id(tables)


def test_snapshot_id_ignores_later_rows(tables, snapshot_id):
    later = tables["events"].assign(ts=pd.Timestamp("2024-03-09", tz="UTC"), watch_seconds=-1.0, shared=True)
    upload = pd.DataFrame({"video_id": ["new"], "published_at": [pd.Timestamp("2024-03-09", tz="UTC")]})
    grown = {"events": pd.concat([tables["events"], later]), "videos": pd.concat([tables["videos"], upload])}
    assert snapshot_id(tables | grown) == snapshot_id(tables)


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [("events", "watch_seconds", 1.25), ("events", "video_id", "x"), ("videos", "tags", "c"), ("users", "age", 99)],
)
def test_id_changes_with_one_cell(tables, snapshot_id, table, column, value):
    before = snapshot_id(tables)
    tables[table].loc[tables["events"].ts.idxmin() if table == "events" else 3, column] = value
    assert snapshot_id(tables) != before


def test_snapshot_id_ignores_subdirectories_column_names_and_units(tables, snapshot_id, tmp_path):
    source = tmp_path / "source"
    write_source(source, None, tables["videos"], tables["users"])
    plays = tables["events"].assign(watch_seconds=(tables["events"].watch_seconds * 1000).round())
    for day, rows in plays.rename(columns={"ts": "at", "watch_seconds": "ms"}).groupby(plays.ts.dt.day):
        write_source(source / "plays" / f"day={day}", rows, suffix="csv" if day % 2 else "parquet")
    (source / "plays" / "_SUCCESS").touch()
    settings = 'source.events={table="plays", columns={ts="at", watch_seconds="ms"}}', "source.watch_unit=milliseconds"
    assert export(source, tmp_path / "store", DAY, *settings).snapshot.id == snapshot_id(tables)


def test_source_and_store_may_be_remote(tables, snapshot_id, tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(write_source(tmp_path / "source", **tables), f"{root}/source", recursive=True)
    assert export(f"{root}/source", f"{root}/store", DAY).snapshot.id == snapshot_id(tables)
    assert len(export_and_load_dataset(f"{root}/source", f"{root}/store", DAY).users) == 45
    memory.rm(root, recursive=True)


def test_concurrent_exports_share_files_and_equal_sequential_ones(tables, tmp_path):
    source, days = write_source(tmp_path / "source", **tables), [f"2024-03-{day:02}" for day in range(10, 2, -1)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda day: export(source, tmp_path / "together", day).snapshot, days))
    store = Store(tmp_path / "together")
    assert together == [export(source, tmp_path / "in_turn", day).snapshot for day in days]
    assert together == [read_snapshot(store, snapshot.day, snapshot.id) for snapshot in together]
    assert len(store.find("data")) == 10 + 2


def test_log_agrees_with_pandas(tables, tmp_path):
    dataset = export_and_load_dataset(write_source(tmp_path / "source", **tables), tmp_path / "store", DAY)
    past = tables["events"].query("ts < '2024-03-09 00:00Z'").astype({"user_id": str}).sort_values(["user_id", "ts"])
    duration = past.video_id.map(tables["videos"].set_index("video_id").duration_seconds)
    assert dataset.users.ids.take(dataset.events.user).to_pylist() == list(past.user_id)
    assert dataset.videos.ids.take(dataset.events.video).to_pylist() == list(past.video_id)
    assert list(dataset.events.ts) == [int(ts.timestamp()) for ts in past.ts]
    assert list(dataset.events.qualified) == list(past.watch_seconds >= np.fmin(30, 0.9 * duration.where(duration > 0)))
    assert list(dataset.events.liked) == list(past.liked)
    assert [dataset.surfaces[code] for code in dataset.events.surface] == list(past.surface)
    assert dataset.events.shared is None
    assert list(dataset.videos.in_catalogue) == [True] * 30 + [False] * 2
    assert dataset.users.attributes["country"].names == ["DE", "NA", "US"]
    assert dataset.users.attributes["age"].names[0] == "20"
    assert dataset.users.attributes["age"].codes[0] == -1
    tags = np.split(dataset.videos.tags, dataset.videos.tag_starts[1:-1])
    joined = ["|".join(dataset.videos.tag_names[tag] for tag in some) for some in tags]
    assert joined == [*tables["videos"].tags.fillna(""), "", ""]


def test_cached_log_equals_the_first(tables, tmp_path):
    tables["videos"] = tables["videos"].assign(views=range(30), rating=["PG", "R"] * 15)
    source, store = write_source(tmp_path / "source", **tables, suffix="csv"), Store(tmp_path / "store")
    snapshot = export(source, store.root, DAY, 'features.video_columns=["views", "rating"]').snapshot
    first = load_dataset(store, DAY, snapshot.id)
    assert load_dataset(store, DAY, snapshot.id) is first
    assert load_titles(store, DAY, snapshot.id)["007"] == 'Vidéo "7", again'
    loading._last_loaded.clear()
    store.delete("data")
    again = load_dataset(store, DAY, snapshot.id)
    assert again is not first
    assert again.users.ids == first.users.ids
    np.testing.assert_equal(vars(again.events), vars(first.events))
    np.testing.assert_equal(again.videos.columns["views"], [*range(30), np.nan, np.nan])
    assert isinstance(again.videos.columns["rating"], Categories)
    assert again.videos.columns["rating"].names == ["PG", "R"]


def test_export_deduplicates_at_subsecond_precision(tmp_path):
    times = ["2024-03-08T10:00:00.001Z", "2024-03-08T10:00:00.002Z", "2024-03-08T11:00:00.002+01:00"]
    done = export(write_source(tmp_path / "s", {"user_id": 1, "video_id": 2, "ts": times}), tmp_path / "store", DAY)
    assert (done.snapshot.counts["events"], done.duplicates_by_day) == (2, {DAY: 1})


def test_ids_are_opaque_text_and_integers_join_them():
    events = {"user_id": [7, 7, 7], "video_id": ["007", "7", "7.0"], "ts": "2024-03-08"}
    dataset = make_dataset(events, {"video_id": [7], "duration_seconds": [9.0]}, {"user_id": ["7", "Null"]})
    assert dataset.videos.ids.to_pylist() == ["007", "7", "7.0"]
    assert list(dataset.videos.in_catalogue) == [False, True, False]
    assert dataset.users.ids.to_pylist() == ["7", "Null"]
    assert dataset.events.qualified.all()


def test_id_hashes_depend_on_the_id_alone_and_spread_evenly():
    ids = [f"user-{number:0{number % 20}}" for number in range(20_000)]
    hashes = hash_ids(pa.array(ids))
    assert len(set(hashes)) == len(ids)
    assert list(hash_ids(pa.array(ids[::-1])[5:50])) == list(hashes[::-1][5:50])
    assert np.bincount((hashes % np.uint64(5)).astype(int)).min() > 3_800


def test_export_on_daylight_saving_change_ends_at_local_midnight(tmp_path):
    times = ["2024-10-26 23:59", "2024-10-27 02:30", "2024-10-27 23:59", "2024-10-27T22:59:30Z", "2024-10-27T23:00Z"]
    source = write_source(tmp_path / "source", {"user_id": 1, "video_id": 2, "ts": times}, suffix="csv")
    snapshot = export(source, tmp_path / "store", "2024-10-27", "timezone=Europe/Paris").snapshot
    assert snapshot.cutoff == pd.Timestamp("2024-10-27T23:00Z").timestamp()
    assert [(file.rows, len(file.hours)) for file in snapshot.days] == [(1, 24), (3, 25)]


def test_export_with_history_days_keeps_only_those(tables, tmp_path):
    done = export(write_source(tmp_path / "source", **tables), tmp_path / "store", DAY, "source.history_days=3")
    assert [file.day.day for file in done.snapshot.days] == [6, 7, 8]


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda events: events.drop(columns="ts"), [], r"no column ts.*source\.events\.columns\.ts"),
        (lambda events: events.query("ts < '2024-03-07 00:00Z'"), [], "no events on 2024-03-08.*2024-03-06"),
        (lambda events: events.head(0), [], "no events on 2024-03-08"),
        (lambda events: events.assign(ts=[[1]] * len(events)), [], "ts is not a time"),
        (lambda events: events.assign(liked=[{"a": 1}] * len(events)), [], "column liked holds struct"),
        (lambda events: events, ['features.video_columns=["views"]'], "no column views"),
        (lambda events: events, ["source.events.columns.when=ts"], "no such standard column"),
        (lambda events: events, ["source.events.columns.shared=sent"], "no column sent"),
        (lambda events: events, ["source.users.table=people"], "no people table"),
        (lambda events: events, ["source.events.query=SELECT 1"], "needs a database"),
    ],
)
def test_bad_input_names_its_cause_and_stores_nothing(tables, tmp_path, change, overrides, message):
    source = write_source(tmp_path / "source", change(tables["events"]), tables["videos"])
    with pytest.raises(InputError, match=message):
        export(source, tmp_path / "store", DAY, *overrides)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["events.parquet"], "Cannot read events.parquet"),
        (["events.csv.gz"], "Cannot read events.csv.gz"),
        (["events.xlsx"], "no events table, only events.xlsx"),
        (["events.csv", "events.jsonl"], "Keep one"),
        (["events/notes.pdf"], "events/notes.pdf is not named as"),
        ([], "is not a directory"),
    ],
)
def test_export_with_unreadable_directory_names_the_cause(tmp_path, files, message):
    for name in files:
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_text("not what its name says")
    with pytest.raises(InputError, match=message):
        export(tmp_path / "source", tmp_path / "store", DAY)


def test_manifest_module_imports_no_numeric_library():
    code = "import sys, watchnext.data.snapshots.manifest; "
    code += "assert not {'pyarrow', 'numpy', 'sqlalchemy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
