"""After any failure during a run, the served lists are unchanged and a rerun completes the day."""

import errno
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from tests.support.airflow import PROJECT
from tests.support.feed import DAY1, DAY2, FIXED_RULE
from watchnext.storage.store import Store


@pytest.fixture(scope="module")
def uninterrupted(unused_feed, tmp_path_factory):
    feed = unused_feed.copy(tmp_path_factory.mktemp("uninterrupted") / "feed")
    feed.run(DAY2, FIXED_RULE)
    return feed.lists()


@contextmanager
def listen_to_engines(event, listener):
    sa.event.listen(sa.Engine, event, listener)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, event, listener)


def assert_outage(result, message):
    assert result.code == 1 and result.err.count("\n") == 1 and message in result.err, result


def test_run_with_full_disk_at_each_write_keeps_lists_and_resumes(new_feed, uninterrupted, monkeypatch):
    new_feed.run(DAY1)
    before, write, failed = new_feed.lists(), Store.write, set()

    def write_but_fail_once(store, key, fill):
        def fill_and_fail(file):
            fill(file)
            if key not in failed and "/" in key:  # not the file of `watchnext lists`
                failed.add(key)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        write(store, key, fill_and_fail)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", write_but_fail_once)
        while (result := new_feed.attempt("run", "--day", DAY2)).code:
            assert_outage(result, "No space left")
            assert new_feed.lists() == before
    assert len(failed) > 8 and not [key for key in new_feed.artifacts() if key.endswith(".partial")]
    assert new_feed.lists() == uninterrupted


def test_run_with_full_registry_keeps_lists_and_resumes(new_feed, uninterrupted):
    new_feed.run(DAY1)
    before = new_feed.lists()

    def limit_page_count(driver, _):
        (pages,) = driver.execute("PRAGMA page_count").fetchone()
        driver.execute(f"PRAGMA max_page_count = {pages + 8}")

    with listen_to_engines("connect", limit_page_count):
        assert_outage(new_feed.attempt("run", "--day", DAY2), "disk is full")
    assert new_feed.lists() == before
    new_feed.run(DAY2)
    assert new_feed.lists() == uninterrupted


@pytest.mark.parametrize("table", ["list_shards", "live"], ids=["before the copy", "after the swap"])
def test_publish_with_lost_connection_keeps_lists_and_resumes(new_feed, uninterrupted, postgres_url, table):
    new_feed.extra_variables["WATCHNEXT_DATABASE_URL"] = postgres_url
    new_feed.run(DAY1)
    before, administrator = new_feed.lists(), sa.create_engine(postgres_url, poolclass=sa.NullPool)

    def terminate_backend(connection, cursor, statement, *_):
        if statement.startswith(f"INSERT INTO watchnext.{table} "):
            with administrator.connect() as other:
                other.execute(sa.select(sa.func.pg_terminate_backend(cursor.connection.get_backend_pid(), 60_000)))

    with listen_to_engines("after_cursor_execute", terminate_backend):
        assert_outage(new_feed.attempt("run", "--day", DAY2), "The database failed")
    assert new_feed.lists() == before and len(new_feed.json("models")) == 1
    new_feed.run(DAY2)
    assert new_feed.lists() == uninterrupted


def test_kill_drill_with_six_kills_passes(postgres_url):
    command = [sys.executable, "-m", "benchmarks.kill_drill", "--kills", "6", "--postgres", postgres_url]
    result = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert result.returncode == 0 and re.search(r"^6 kills", result.stdout), result.stdout + result.stderr
