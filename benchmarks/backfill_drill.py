"""Backfills days through a real scheduler, four at a time and backwards, and compares with running them in order.

Usage: python -m benchmarks.backfill_drill SOURCE LAST_DAY [--days 14] [--set KEY=VALUE]... [--postgres URL]
"""

import argparse
import sys
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.drills import (
    DAILY,
    FeedFingerprint,
    add_postgres_option,
    compute_fingerprint,
    create_temporary_database,
    run_scheduler,
    wait_for_runs,
)
from watchnext.registry import runs
from watchnext.settings import load_settings
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace

MAX_ACTIVE_RUNS = 4


def backfill_in_reverse(workspace: Workspace, days: list[date]) -> FeedFingerprint:
    with run_scheduler(workspace) as airflow:
        date_options = "--from-date", str(days[0]), "--to-date", str(days[-1])
        order_options = "--max-active-runs", str(MAX_ACTIVE_RUNS), "--run-backwards"
        airflow.call("backfill", "create", "--dag-id", DAILY, *date_options, *order_options)
        dag_runs = wait_for_runs(airflow, "backfill", len(days))
    max_concurrency = max(sum(other.start <= run.start < other.end for other in dag_runs) for run in dag_runs)
    success_count = sum(run.state == "success" for run in dag_runs)
    print(f"Backfill: {success_count} of {len(dag_runs)} runs succeeded, at most {max_concurrency} at a time.")
    return _summarize(workspace, days)


def run_in_order(workspace: Workspace, days: list[date]) -> FeedFingerprint:
    for day in days:
        run_day(workspace, day)
    print("In order, without Airflow:")
    return _summarize(workspace, days)


def _summarize(workspace: Workspace, days: list[date]) -> FeedFingerprint:
    with workspace.registry.read() as db:
        print(
            "  verdicts, oldest first:",
            *(run["verdict"] for run in reversed(runs.list_recent_runs(db, len(days)))),
            flush=True,
        )
    return compute_fingerprint(workspace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("last_day", type=date.fromisoformat)
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    add_postgres_option(parser)
    arguments = parser.parse_args()
    days = [arguments.last_day - timedelta(days=offset) for offset in reversed(range(arguments.days))]

    with (
        TemporaryDirectory() as directory,
        create_temporary_database(arguments.postgres) as backfill_url,
        create_temporary_database(arguments.postgres) as sequential_url,
    ):
        workspace = Workspace(
            load_settings(overrides=arguments.set), Path(directory, "one"), backfill_url, None, arguments.source
        )
        backfilled = backfill_in_reverse(workspace, days)
        expected = run_in_order(replace(workspace, home=Path(directory, "two"), database_url=sequential_url), days)
    print(f"Models identical byte for byte: {len(set(expected.models) & set(backfilled.models))} of {len(days)}.")
    print(
        f"Live lists, of {backfilled.live_day}: {'identical' if expected.lists == backfilled.lists else 'DIFFERENT'}."
    )
    sys.exit(backfilled != expected)


if __name__ == "__main__":
    main()
