"""Each sink against its real server, with synthetic lists in a PostgreSQL registry."""

import io
import json
import multiprocessing
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pandas as pd
import pytest
import redis
import s3fs
import sqlalchemy as sa

from tests.support.registry import AUDIT_CONTEXT, publish, roll_back
from watchnext.delivery import sinks
from watchnext.errors import InputError
from watchnext.records import SinkConnection
from watchnext.registry import lists
from watchnext.registry.tables import get_current_time
from watchnext.reporting.status import build_status
from watchnext.settings import Settings
from watchnext.workspace import Workspace

pytestmark = pytest.mark.xdist_group("servers")

USER_IDS = ["", "ann", 'Zoë "O\'Hara", \\N', *(f"u{index}" for index in range(5_100))]  # more than one batch


class SinkFixture:
    """`read_lists` returns {user id: (model version, video ids)} from one read of the sink."""

    def __init__(self, workspace, connection, read_lists):
        self.workspace, self.connection, self.read_lists = workspace, connection, read_lists
        self.registry = workspace.registry

    def deliver(self):
        return sinks.update_sink(self.workspace, "test", self.connection)

    def publish(self, number):
        by_user = {user_id: [f"day{number}-{index % 7}", 'shared"\\é'] for index, user_id in enumerate(USER_IDS)}
        publish(self.registry, number, by_user=by_user)
        return {user_id: (number, videos) for user_id, videos in by_user.items()}


def create_workspace(tmp_path, postgres_url, **sink):
    return Workspace(Settings.model_validate({"sinks": {"test": sink}}), tmp_path, postgres_url)


@pytest.fixture
def redis_sink(tmp_path, postgres_url, redis_url):
    client, key = redis.Redis.from_url(redis_url, decode_responses=True), uuid.uuid4().hex

    def read_lists():
        values = {user_id: json.loads(value) for user_id, value in client.hgetall(key).items()}
        return {user_id: (value["model_version"], value["videos"]) for user_id, value in values.items()}

    return SinkFixture(create_workspace(tmp_path, postgres_url, type="redis", url=redis_url, key=key), None, read_lists)


def create_sql_sink(tmp_path, postgres_url, url):
    engine = sa.create_engine(url, poolclass=sa.NullPool)

    def read_lists():
        with engine.connect() as connection:
            query = 'SELECT user_id, model_version, CAST(videos AS TEXT) FROM "My Lists"'
            return {row[0]: (row[1], json.loads(row[2])) for row in connection.exec_driver_sql(query)}

    return SinkFixture(
        create_workspace(tmp_path, postgres_url, type="sql", url=url, table="My Lists"), None, read_lists
    )


@pytest.fixture
def postgresql_sink(tmp_path, postgres_url):
    return create_sql_sink(tmp_path, postgres_url, postgres_url)


@pytest.fixture
def sqlite_sink(tmp_path, postgres_url):
    return create_sql_sink(tmp_path, postgres_url, f"sqlite:///{tmp_path}/sink.db")


@pytest.fixture
def s3_sink(tmp_path, postgres_url, s3_options):
    url = f"s3://recs/{uuid.uuid4().hex}/lists.parquet"
    filesystem = s3fs.S3FileSystem(use_listings_cache=False, max_concurrency=1, **s3_options)

    def read_lists():
        found = {}
        for row in pd.read_parquet(io.BytesIO(filesystem.cat_file(url))).itertuples():
            found.setdefault(row.user_id, (row.model_version, []))[1].append(row.video_id)
        return found

    workspace = create_workspace(tmp_path, postgres_url, type="parquet", url=url)
    return SinkFixture(workspace, SinkConnection(url=url, options=s3_options), read_lists)


def deliver_and_get_killed(workspace_fields, connection):
    """Receives SIGKILL after the sink has taken the first batch."""
    iterate_served_lists = sinks.iterate_served_lists

    def iterate_first_batch(db):
        yield next(iterate_served_lists(db))
        os.kill(os.getpid(), signal.SIGKILL)

    sinks.iterate_served_lists = iterate_first_batch
    sinks.update_sink(Workspace(*workspace_fields), "test", connection)


@pytest.mark.parametrize("sink_name", ["redis_sink", "postgresql_sink", "s3_sink"])
def test_sink_polled_across_every_change_and_a_kill_shows_only_whole_sets(request, sink_name):
    sink = request.getfixturevalue(sink_name)
    states, observed, stopped = [sink.publish(1)], [], threading.Event()
    sink.deliver()

    def poll():
        while not stopped.is_set():
            if (state := sink.read_lists()) not in observed[-1:]:
                observed.append(state)

    def deliver_and_wait(expected):
        assert sink.deliver() and not sink.deliver()
        assert sink.read_lists() == expected
        states.append(expected)
        while observed[-1:] != [expected] and not poller.done():
            time.sleep(0.01)

    with ThreadPoolExecutor(1) as executor:
        poller = executor.submit(poll)
        try:
            second = sink.publish(2)
            fields = sink.workspace.settings, sink.workspace.home, sink.workspace.database_url
            process = multiprocessing.get_context("spawn").Process(
                target=deliver_and_get_killed, args=(fields, sink.connection)
            )
            process.start()
            process.join()
            assert process.exitcode == -signal.SIGKILL
            assert sink.read_lists() == states[0]
            deliver_and_wait(second)

            roll_back(sink.registry)
            deliver_and_wait(states[0])

            with sink.registry.locked() as db:
                lists.block(db, ["day1-0"], AUDIT_CONTEXT)
            unblocked = {user: (1, [v for v in videos if v != "day1-0"]) for user, (_, videos) in states[0].items()}
            deliver_and_wait(unblocked)

            with sink.registry.write() as db:
                lists.forget(db, ["ann"], AUDIT_CONTEXT)
            deliver_and_wait({user_id: value for user_id, value in unblocked.items() if user_id != "ann"})
        finally:
            stopped.set()
    poller.result()
    assert observed == states


def test_sql_sink_without_copy_support_holds_the_lists(sqlite_sink):
    expected = sqlite_sink.publish(1)
    sqlite_sink.deliver()
    assert sqlite_sink.read_lists() == expected


def test_sql_sink_with_foreign_table_changes_nothing(postgresql_sink):
    postgresql_sink.publish(1)
    with postgresql_sink.registry.write() as db:
        db.connection.exec_driver_sql("""CREATE TABLE "My Lists" AS SELECT 'default' feed""")
    with pytest.raises(InputError, match="was not changed"):
        postgresql_sink.deliver()
    with postgresql_sink.registry.read() as db:
        assert db.column(sa.text('SELECT feed FROM "My Lists"')) == ["default"]


def test_redis_sink_after_data_loss_is_refilled_and_never_overwrites_foreign_key(redis_sink, redis_url):
    expected, client = redis_sink.publish(1), redis.Redis.from_url(redis_url)
    key = redis_sink.workspace.settings.sinks["test"].key
    client.set(key, "not ours")
    with pytest.raises(InputError, match="holds other data"):
        redis_sink.deliver()
    for _ in range(2):
        client.delete(key)
        assert redis_sink.deliver()
    assert redis_sink.read_lists() == expected and client.ttl(key) == -1


def test_parquet_sink_deletes_partial_file_of_killed_delivery(tmp_path, postgres_url):
    workspace = create_workspace(tmp_path, postgres_url, type="parquet", url=f"{tmp_path}/out/lists.parquet")
    publish(workspace.registry, 1)
    (tmp_path / "out").mkdir()
    for name in ("lists.parquet.0123.partial", "unrelated.partial"):
        (tmp_path / "out" / name).write_text("ann")
    sinks.update_sink(workspace, "test")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"lists.parquet", "unrelated.partial"}


def test_status_with_lagging_sink_reports_it_until_delivery(sqlite_sink):
    def get_lag_state(minutes):
        status = build_status(sqlite_sink.workspace, get_current_time() + timedelta(minutes=minutes))
        return status.sinks[0].is_current, "sink-lag" in {problem.kind for problem in status.problems}

    sqlite_sink.publish(1)
    assert [get_lag_state(0), get_lag_state(60)] == [(False, False), (False, True)]
    sqlite_sink.deliver()
    assert get_lag_state(60) == (True, False)
    with sqlite_sink.registry.locked() as db:
        lists.block(db, ["day1-0"], AUDIT_CONTEXT)
    assert [get_lag_state(0), get_lag_state(60)] == [(False, False), (False, True)]
