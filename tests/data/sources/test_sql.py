import socket
import traceback
from datetime import date
from types import SimpleNamespace

import pandas as pd
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

from tests.support.logs import create_erased_users, export, write_source
from watchnext.data.sources import completeness
from watchnext.data.sources.completeness import is_day_complete, probe_source
from watchnext.data.sources.sql import SqlSource
from watchnext.delivery.files import export_lists
from watchnext.errors import InputError, SourceUnavailableError
from watchnext.settings import load_settings
from watchnext.storage.store import Store
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace

SMALL_MODEL = [
    "horizon_days=1",
    "list_size=10",
    "factorization.folds=2",
    "exposure.fits=1",
    "candidates={pool_size=100, shortlist_size=200}",
    "training={cutoffs=2, max_users=1000, max_trees=20}",
]


class Warehouse:
    def __init__(self, url):
        self.url, self.engine = url, sa.create_engine(url, poolclass=sa.NullPool)

    def load(self, **tables):
        for name, table in tables.items():
            table.to_sql(name, self.engine, index=False, if_exists="append", method="multi", chunksize=1_000)

    def run(self, statement):
        with self.engine.begin() as connection:
            connection.execute(sa.text(statement))


@pytest.fixture(params=["sqlite", "postgresql"])
def warehouse(request, tmp_path):
    sqlite = f"sqlite:///{tmp_path}/warehouse.db"
    return Warehouse(sqlite if request.param == "sqlite" else request.getfixturevalue("postgres_url"))


CLOCKS = {
    "with a zone": lambda ts: ts,
    "local": lambda ts: ts.dt.tz_convert("America/Los_Angeles").dt.tz_localize(None),
    "epoch": lambda ts: ts.dt.as_unit("ms").astype("int64"),
    "text": lambda ts: [at.tz_convert("Asia/Tokyo" if at.second % 2 else "UTC").isoformat() for at in ts],
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_export_from_sql_equals_directory(tables, warehouse, tmp_path, clock):
    zone = "timezone=UTC" if clock == "with a zone" else "timezone=America/Los_Angeles"
    tables["videos"]["published_at"] = tables["videos"].published_at.astype(str)  # SQLite would drop the zone
    directory = write_source(tmp_path / "directory", **tables)
    warehouse.load(**tables | {"events": tables["events"].assign(ts=CLOCKS[clock](tables["events"].ts))})
    for day in ("2024-03-08", "2024-03-09", "2024-03-10"):
        done = export(warehouse.url, tmp_path / "sql", day, zone)
        assert done.snapshot == export(directory, tmp_path / "files", day, zone).snapshot
    assert [day.day for day in done.days_reread] == [7] * (clock == "text") + [8, 9, 10]


def test_export_rereads_only_recent_changed_and_missing_days(tables, warehouse, tmp_path, monkeypatch):
    events = tables["events"].assign(ts=tables["events"].ts.dt.as_unit("ms").astype("int64"))
    warehouse.load(events=events)
    first = export(warehouse.url, tmp_path / "store", "2024-03-09", "source.reread_days=1")
    on_day = dict(list(events.groupby(tables["events"].ts.dt.day)))
    warehouse.load(events=on_day[2].head(4).assign(user_id=99))
    warehouse.run(f"UPDATE events SET liked = NOT liked WHERE ts = {on_day[4].ts.min()}")
    warehouse.run(f"DELETE FROM events WHERE ts BETWEEN {on_day[5].ts.min()} AND {on_day[5].ts.max()}")
    (tmp_path / "store" / first.snapshot.days[6].key).unlink()
    fetched, read_partitions = [], SqlSource.read_partitions

    def record_chunks(*arguments):
        fetched.extend(chunks := list(read_partitions(*arguments)))
        return chunks

    monkeypatch.setattr(SqlSource, "read_partitions", record_chunks)

    done = export(warehouse.url, tmp_path / "store", "2024-03-10", "source.reread_days=1")

    monkeypatch.undo()
    assert [day.day for day in done.days_reread] == [2, 4, 7, 10]
    assert sum(len(chunk.rows) for chunk in fetched) == 4 + sum(len(on_day[day]) for day in (2, 4, 7, 10))
    assert done.late_by_day == {date(2024, 3, 2): 4}
    assert done.snapshot == export(warehouse.url, tmp_path / "fresh", "2024-03-10").snapshot


def test_export_of_stored_days_applies_erasures_and_keeps_rejections(tables, warehouse, tmp_path):
    events = tables["events"].sort_values("ts", ignore_index=True)
    events.loc[0, "watch_seconds"], events.loc[1, "ts"] = -1, pd.NaT
    warehouse.load(events=pd.concat([events, events[5:7]]))
    export(warehouse.url, tmp_path / "store", "2024-03-10")
    for number, (unit, reread) in enumerate([("seconds", 3), ("minutes", 10)]):
        again, fresh = (
            export(
                warehouse.url,
                tmp_path / store,
                "2024-03-10",
                f"source.watch_unit={unit}",
                forgotten=create_erased_users("39"),
            )
            for store in ("store", f"fresh{number}")
        )
        assert again.snapshot == fresh.snapshot
        assert (len(again.days_reread), again.rows_set_aside, sum(again.duplicates_by_day.values())) == (reread, 2, 2)


def test_export_quotes_identifiers_and_keeps_query_text(tables, warehouse, tmp_path):
    expected = export(
        write_source(tmp_path / "directory", tables["events"]), tmp_path / "files", "2024-03-10"
    ).snapshot.id
    warehouse.load(**{"Play; Log": tables["events"].rename(columns={"ts": "Seen At"})})
    named = ["source.events.table=Play; Log", "source.events.columns.ts=seen_at"]
    query = """source.events.query=SELECT *, "Seen At" AS ts FROM "Play; Log" WHERE surface NOT LIKE '% :x%' -- all;"""
    assert export(warehouse.url, tmp_path / "store", "2024-03-10", *named).snapshot.id == expected
    assert export(warehouse.url, tmp_path / "store", "2024-03-10", query).snapshot.id == expected
    with pytest.raises(InputError, match="has no table events"):
        export(warehouse.url, tmp_path / "store", "2024-03-10")
    with pytest.raises(InputError, match=r"Cannot read events from .*nowhere"):
        export(warehouse.url, tmp_path / "store", "2024-03-10", "source.events.query=SELECT * FROM nowhere")


def test_export_reads_postgresql_types(postgres_url, tmp_path):
    user = "00000000-0000-0000-0000-000000000007"
    Warehouse(postgres_url).run(f"""
        CREATE SCHEMA app;
        CREATE VIEW app.plays AS SELECT '{user}'::uuid user_id, 7.00::numeric video_id,
            interval '61.802 s' watch_seconds,
            unnest(array['2024-03-09T20:00Z', '2024-03-10T20:00Z']::timestamptz[]) ts, 1::smallint liked;
        CREATE VIEW videos AS SELECT 7 video_id, array['b', 'a'] tags, NULL::timestamptz removed_at,
            '2024-01-01'::date published_at, 80.10 duration_seconds
    """)
    events = {"user_id": user, "video_id": 7, "watch_seconds": 61.802, "liked": True}
    videos = {"video_id": [7], "tags": "a|b", "published_at": "2024-01-01", "duration_seconds": 80.1}
    directory = write_source(tmp_path / "directory", events | {"ts": ["2024-03-09 20:00", "2024-03-10 20:00"]}, videos)
    url = f"{postgres_url}?options=-ctimezone%3DAmerica/New_York"
    done = export(url, tmp_path / "sql", "2024-03-10", "source.events.table=app.plays")
    assert done.snapshot == export(directory, tmp_path / "files", "2024-03-10").snapshot


def test_day_is_complete_by_later_event_query_or_marker(tables, warehouse, tmp_path):
    wrong_clock = tables["events"].head(1).assign(ts=pd.Timestamp("2150-01-01", tz="UTC"))
    events = pd.concat([tables["events"], wrong_clock])
    warehouse.load(events=events, loads=pd.DataFrame({"day": [date(2024, 3, 10)]}))
    directory = write_source(tmp_path / "directory", events, suffix="csv")
    (tmp_path / "directory" / "_done_2024-03-10").touch()

    def complete(source, *overrides):
        return [
            is_day_complete(source, date(2024, 3, day), load_settings(overrides=overrides), Store(tmp_path / "store"))
            for day in (9, 10)
        ]

    assert complete(warehouse.url) == complete(directory) == [True, False]
    assert complete(warehouse.url, "source.complete_query=SELECT count(*) FROM loads WHERE day = :day") == [False, True]
    assert complete(directory, "source.marker_file=_done_{day}") == [False, True]
    assert complete(warehouse.url, f"source.marker_file={directory}/_done_{{day}}") == [False, True]
    assert probe_source(warehouse.url, load_settings()).endswith("liked, surface); no videos; no users")


@pytest.mark.parametrize("kind", ["sql", "files"])
def test_recent_day_is_complete_only_after_a_poll_without_new_rows(tables, warehouse, tmp_path, monkeypatch, kind):
    events, start = tables["events"], pd.Timestamp("2024-03-10 12:00", tz="UTC").timestamp()

    def poll(minutes, new_events):
        monkeypatch.setattr(completeness, "time", SimpleNamespace(time=lambda: start + 60 * minutes))
        if kind == "sql":
            warehouse.load(events=new_events)
        elif len(new_events):
            new_events.to_parquet(tmp_path / "source/events" / f"{minutes}.parquet")
        source = warehouse.url if kind == "sql" else str(tmp_path / "source")
        return is_day_complete(source, date(2024, 3, 9), load_settings(), Store(tmp_path / "store"))

    (tmp_path / "source/events").mkdir(parents=True)
    results = [poll(0, events[:300]), poll(5, events[300:]), poll(6, events[:0]), poll(10, events[:0])]
    assert results == [False, False, False, True]


@pytest.mark.parametrize(
    ("url", "error"),
    [
        ("postgresql://ann:hunter2@127.0.0.1:{port}/log", SourceUnavailableError),
        ("postgresql://ann@127.0.0.1:{port}/log?password=hunter2", SourceUnavailableError),
        ("postgresql://ann:x@hunter2@127.0.0.1:{port}/log", InputError),
        ("postgresql://ann:hunter2@127.0.0.1:port/log", InputError),
        ("nosuch://ann:hunter2@127.0.0.1:{port}/log", InputError),
        ("postgresql:/ann:hunter2@127.0.0.1/log", InputError),
        ("host=127.0.0.1 password=hunter2", InputError),
        ("sqlite:///{directory}/absent.db", InputError),
    ],
)
def test_export_with_connection_failure_classifies_it_and_redacts_password(tmp_path, url, error):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        with pytest.raises(error) as caught:
            export(url.format(port=closed_port.getsockname()[1], directory=tmp_path), tmp_path / "store", "2024-03-10")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


def test_export_retries_lost_connection_but_not_missing_database(postgres_url, tmp_path):
    Warehouse(postgres_url).run(
        "CREATE VIEW events AS SELECT 1 user_id, 1 video_id, now() ts WHERE pg_terminate_backend(pg_backend_pid())"
    )
    with pytest.raises(SourceUnavailableError):
        export(postgres_url, tmp_path, "2024-03-10")
    with pytest.raises(InputError, match="does not exist"):
        export(f"{postgres_url}_absent", tmp_path, "2024-03-10")


def test_kuairand_gives_the_same_lists_from_parquet_csv_and_postgresql(real_data, postgres_url, tmp_path):
    tables = {
        name: pd.read_parquet(real_data / "kuairand" / f"{name}.parquet") for name in ("events", "videos", "users")
    }
    directory, warehouse = write_source(tmp_path / "csv", **tables, suffix="csv"), Warehouse(postgres_url)
    for name, table in tables.items():
        table.head(0).to_sql(name, warehouse.engine, index=False)
        with warehouse.engine.begin() as connection, (tmp_path / "csv" / f"{name}.csv").open() as file:
            connection.connection.cursor().copy_expert(f"COPY {name} FROM STDIN (FORMAT csv, HEADER)", file)

    def run(name, source):
        workspace = Workspace(load_settings(overrides=SMALL_MODEL), tmp_path / name, source_override=str(source))
        spec = run_day(workspace, date(2022, 4, 30))
        export_lists(workspace, f"{tmp_path}/{name}.parquet")
        return spec.snapshot_id, pq.read_table(tmp_path / f"{name}.parquet")

    snapshot_id, lists = run("from_parquet", real_data / "kuairand")
    assert len(lists["video_id"].unique()) > 100  # the ranker made them, not the fallback rule
    assert run("from_csv", directory) == run("from_sql", postgres_url) == (snapshot_id, lists)
