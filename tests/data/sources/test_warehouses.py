"""Airflow connections, MySQL's types, watermarks, and the SQL of warehouses that no test can run."""

import json
import os
import subprocess
import sys
from datetime import UTC, date, datetime

import pandas as pd
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from tests.support.logs import export, write_source
from watchnext.data.days import list_days_between
from watchnext.data.sources.completeness import is_day_complete
from watchnext.data.sources.queries import EventQueries, build_relation, create_bound_function
from watchnext.data.sources.schema import create_table_specs
from watchnext.errors import InputError
from watchnext.settings import load_settings
from watchnext.storage.store import Store

DAY = "2024-03-10"
# In a process of its own, since importing Airflow reconfigures logging.
EXPORT_THROUGH_CONNECTIONS = """
import sys
from datetime import date
from watchnext.data.snapshots.export import export_snapshot
from watchnext.errors import InputError
from watchnext.orchestration.connections import resolve_database_url
from watchnext.settings import Settings
from watchnext.storage.store import Store

for name in sys.argv[2:]:
    location = resolve_database_url(name, "source.connection_id")
    for route, source in {"hook": location, "url": str(location)}.items():
        try:
            store = Store(f"{sys.argv[1]}/{name}{route}")
            result = export_snapshot(source, date(2024, 3, 10), Settings(), store).snapshot.id
        except InputError as error:
            result = error
        print("RESULT", name, route, result)
"""


def execute(url, *statements):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            connection.execute(sa.text(statement))


def load_events(url, events, **options):
    events.to_sql("events", sa.create_engine(url, poolclass=sa.NullPool), index=False, if_exists="append", **options)


def describe_connection(url, connection_type, **extra):
    url = sa.make_url(url)
    fields = {"host": url.host, "port": url.port, "login": url.username, "password": url.password}
    return json.dumps({"conn_type": connection_type, "schema": url.database, "extra": extra, **fields})


def test_export_through_airflow_connections_equals_parquet_and_honours_tls(
    tables, expected_snapshot, postgres_url, mariadb_url, tmp_path
):
    events = tables["events"]
    execute(postgres_url, "CREATE SCHEMA app")
    load_events(postgres_url, events, schema="app")
    load_events(
        mariadb_url, events.assign(ts=events.ts.dt.tz_localize(None)), dtype={"ts": sa.dialects.mysql.DATETIME(fsp=6)}
    )
    connections = {
        "postgres": describe_connection(postgres_url, "postgres", options="-c search_path=app"),
        "postgres_tls": describe_connection(postgres_url, "postgres", options="-c search_path=app", sslmode="require"),
        "mysql": describe_connection(mariadb_url, "mysql"),
        "mysql_tls": describe_connection(mariadb_url, "mysql", ssl_mode="REQUIRED"),
    }
    variables = {f"AIRFLOW_CONN_{name.upper()}": value for name, value in connections.items()}
    command = [sys.executable, "-c", EXPORT_THROUGH_CONNECTIONS, tmp_path, *connections]
    output = subprocess.check_output(command, env=os.environ | variables | {"AIRFLOW_HOME": str(tmp_path)}, text=True)
    results = [line.split(" ", 3)[1:] for line in output.splitlines() if line.startswith("RESULT")]
    assert len(results) == 2 * len(connections)
    for name, route, result in results:
        assert "SSL" in result if name.endswith("tls") else result == expected_snapshot.id, (name, route, result)


@pytest.mark.parametrize("driver", ["mysqldb", "pymysql"])
def test_export_reads_mysql_timestamp_bit_and_binary_columns(mariadb_url, tmp_path, driver):
    user_id, url = "00ff0000-0000-0000-0000-000000000007", mariadb_url.replace("mysql:", f"mysql+{driver}:")
    execute(
        url,
        "CREATE TABLE events (user_id BINARY(16), video_id INT, ts TIMESTAMP, liked BIT(1), watch_seconds TIME)",
        f"INSERT INTO events VALUES (unhex('{user_id.replace('-', '')}'), 7, '2024-03-09 10:30', 1, '00:00:40')",
    )
    event = {"user_id": [user_id], "video_id": 7, "ts": "2024-03-09T15:30Z", "liked": True, "watch_seconds": 40}
    for name in ("liked", "unliked"):
        source = write_source(tmp_path / name, event | {"liked": name == "liked"})
        expected = export(source, tmp_path / "files", DAY, "timezone=Asia/Tokyo").snapshot
        assert export(url, tmp_path / "store", DAY, "timezone=Asia/Tokyo").snapshot == expected
        execute(url, "UPDATE events SET liked = 0, ts = ts")


@pytest.mark.parametrize("server", ["postgres_url", "mariadb_url"])
@pytest.mark.parametrize("query", ["SELEC 1", "SELECT nothing", "SELECT no_function(1)"])
def test_export_with_invalid_query_is_not_retried(request, tmp_path, server, query):
    with pytest.raises(InputError, match="Cannot read events"):
        export(request.getfixturevalue(server), tmp_path, DAY, f"source.events.query={query}")


@pytest.mark.parametrize("server", ["sqlite", "postgres_url", "mariadb_url"])
def test_complete_query_compares_times_without_zone_in_the_feed_zone(request, tmp_path, server):
    url = f"sqlite:///{tmp_path}/log.db" if server == "sqlite" else request.getfixturevalue(server)
    query = "source.complete_query=SELECT count(*) FROM events WHERE ts >= :end"
    settings = load_settings(overrides=[query, "timezone=Asia/Tokyo"])
    for ts, expected in (("2024-03-10 23:59", False), ("2024-03-11 00:01", True)):
        load_events(url, pd.DataFrame({"user_id": [1], "video_id": 1, "ts": pd.Timestamp(ts)}))
        assert is_day_complete(url, date(2024, 3, 10), settings, Store(tmp_path)) == expected


@pytest.mark.parametrize("first_load", [1, pd.Timestamp("2024-03-10", tz="UTC")])
def test_export_with_watermark_examines_only_rows_from_its_last_value(tables, postgres_url, tmp_path, first_load):
    events = tables["events"].assign(loaded_at=first_load)
    second_load = first_load + (1 if first_load == 1 else pd.Timedelta(days=1))
    by_day = dict(list(events.groupby(events.ts.dt.day)))

    def export_day(day):
        result = export(
            postgres_url, tmp_path / "store", day, "source.watermark_column=loaded_at", "source.reread_days=1"
        )
        fresh = export(postgres_url, tmp_path / f"fresh{len(list(tmp_path.iterdir()))}", day)
        return [day.day for day in result.days_reread], result.snapshot == fresh.snapshot

    load_events(postgres_url, events)
    assert export_day("2024-03-08") == ([*range(1, 9)], True)
    load_events(postgres_url, by_day[2].assign(user_id=98))
    load_events(postgres_url, by_day[4].assign(user_id=98, loaded_at=second_load))
    assert export_day(DAY) == ([2, 4, 9, 10], True)
    assert export_day(DAY) == ([10], True)
    # An edit below the watermark goes unseen, which proves that the history is not aggregated.
    execute(postgres_url, "UPDATE events SET liked = true WHERE ts < '2024-03-02'")
    assert export_day(DAY) == ([10], False)


def test_export_reads_three_part_table_name(tables, expected_snapshot, postgres_url, tmp_path):
    execute(postgres_url, 'CREATE SCHEMA "App"')
    load_events(postgres_url, tables["events"], schema="App")
    table = f"source.events.table={sa.make_url(postgres_url).database}.App.events"
    assert export(postgres_url, tmp_path / "store", DAY, table).snapshot == expected_snapshot


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [
        ("bigquery", "my-project.log.events", ["FROM `my-project`.`log`.`events`", ":TIMESTAMP)s", "AS STRING)"]),
        ("snowflake", "ANALYTICS.PUBLIC.EVENTS", ["FROM analytics.public.events", "events_table.ts <"]),
        ("trino", "hive.my-log.events", ['FROM hive."my-log".events']),
    ],
)
def test_queries_compile_in_warehouse_dialects(monkeypatch, name, table, expected):
    # Snowflake's dialect imports ORM classes that SQLAlchemy 2.1 has made private. These queries use no ORM.
    for module, class_name in ((orm.context, "ORMSelectCompileState"), (orm.context, "ORMCompileState")):
        monkeypatch.setattr(module, class_name, getattr(module, f"_{class_name}"), raising=False)
    pytest.importorskip({"bigquery": "sqlalchemy_bigquery", "snowflake": "snowflake.sqlalchemy"}.get(name, name))
    dialect = sa.dialects.registry.load(name)(paramstyle="pyformat")
    spec = create_table_specs(load_settings(overrides=[f"source.events.table={table}"]))["events"]
    names = ["user_id", "video_id", "ts", "watch_seconds", "liked"]
    relation = build_relation(spec, [column.upper() if name == "snowflake" else column for column in names], dialect)
    columns = dict(zip(names, relation.c, strict=True))
    queries = EventQueries(columns, create_bound_function(datetime(2024, 3, 1, tzinfo=UTC), "Asia/Tokyo"))
    days = list_days_between(date(2024, 3, 1), date(2024, 3, 4))
    summary = queries.build_summary(days, list(relation.c), lambda values: queries.build_checksums(values, dialect))
    compiled = summary.compile(dialect=dialect)
    assert [fragment for fragment in expected if fragment not in str(compiled)] == []
    assert "DATETIME" not in str(compiled)
    assert datetime(2024, 2, 29, 15, tzinfo=UTC) in compiled.params.values()
