"""Helpers for the drills: temporary databases, a scheduler, and a fingerprint of a feed's output."""

import argparse
import os
import socket
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import date, datetime

import sqlalchemy as sa

from watchnext.hashing import compute_digest
from watchnext.orchestration.local import LocalAirflow, create_local_airflow
from watchnext.registry import live, models, tables
from watchnext.workspace import Workspace

DAILY = "watchnext_daily"


def add_postgres_option(parser: argparse.ArgumentParser, required: bool = True) -> None:
    default = os.environ.get("WATCHNEXT_TEST_POSTGRES_URL")
    help_text = "a server on which to create and drop databases; by default WATCHNEXT_TEST_POSTGRES_URL"
    parser.add_argument("--postgres", metavar="URL", default=default, required=required and not default, help=help_text)


@contextmanager
def create_temporary_database(server_url: str, copy_of: str | None = None) -> Iterator[str]:
    server = sa.create_engine(server_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    name, template = f"watchnext_{uuid.uuid4().hex}", sa.make_url(copy_of).database if copy_of else "template1"
    with server.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield server.url.set(database=name).render_as_string(hide_password=False)
    finally:
        with server.connect() as connection:
            connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@dataclass(frozen=True)
class FeedFingerprint:
    models: list[tuple[date, str]]  # each registered model's day, and a hash of its files
    live_day: date
    lists: str  # a hash of every live list


def compute_fingerprint(workspace: Workspace) -> FeedFingerprint:
    from watchnext.pipeline.artifacts import read_model_files
    from watchnext.registry.bulk import iterate_lists

    with workspace.registry.read() as db:
        cards = [
            models.get(db, version).card for version in db.column(db.select(tables.models, tables.models.c.version))
        ]
        state = live.require_live_state(db)
        lists = compute_digest([compute_digest(batch.to_pydict()) for batch in iterate_lists(db, state.set_id)])
    workspace.registry.engine.dispose()
    # Not through LightGBM, whose threads would hang every later fork of this process.
    files = [(card.day, read_model_files(workspace.store, card)) for card in cards]
    hashes = [
        (day, compute_digest({name: compute_digest(data) for name, data in model_contents.items()}))
        for day, model_contents in files
    ]
    return FeedFingerprint(sorted(hashes), state.day, lists)


@contextmanager
def run_scheduler(workspace: Workspace) -> Iterator[LocalAirflow]:
    """The Airflow of `make up`, with only the daily DAG switched on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        airflow = create_local_airflow(workspace, "airflow", probe.getsockname()[1])
    airflow = replace(airflow, variables={**airflow.variables, "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "true"})
    airflow.prepare()
    airflow.call("dags", "reserialize")
    airflow.call("dags", "unpause", DAILY)
    with airflow.run_processes():
        yield airflow


@dataclass(frozen=True)
class DagRunRecord:
    state: str
    start: datetime
    end: datetime


def wait_for_runs(airflow: LocalAirflow, run_type: str, count: int) -> list[DagRunRecord]:
    """Waits until `count` runs have finished, and returns them in the order of their days."""
    query = "SELECT state, start_date, end_date FROM dag_run WHERE run_type = ? AND end_date ORDER BY run_after"
    while True:
        with closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60)) as metadata:
            rows = metadata.execute(query, [run_type]).fetchall()
        if len(rows) >= count:
            return [DagRunRecord(state, *map(datetime.fromisoformat, times)) for state, *times in rows]
        time.sleep(1)
