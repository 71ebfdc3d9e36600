"""Times the pages through a real Airflow API server, with a year of runs and 800,000 users in the registry.

One simulated day is run for real, and its report is stored again under each of the other days.

Usage: python -m benchmarks.ui_speed [--url EMPTY_DATABASE_URL]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import httpx

from benchmarks.registry_speed import create_synthetic_lists
from tests.support.airflow import run_airflow
from watchnext.data.simulation import simulate
from watchnext.records import Decision, PublishPlan, TrainingSpec
from watchnext.registry import bulk, runs
from watchnext.reporting.report import Report, read_report
from watchnext.settings import load_settings
from watchnext.tasks import publishing
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace

RUNS, USERS, REQUESTS, TARGET_MS = 365, 800_000, 20, 300
PAGES = {"overview": "", "overview, 365 days": "?days=365", "run": "/run"}
IMPORTS = """
import time
start = time.process_time()
import airflow.plugins_manager, airflow.sdk
loaded = time.process_time()
import watchnext_ui
print(loaded - start, time.process_time() - loaded)
"""


def store_run_copy(workspace: Workspace, report: Report, day_offset: int) -> None:
    """The settings or the code change every month, and only the last day's lists are kept."""
    model_settings = workspace.settings.model_settings.model_copy(update={"seed": day_offset // 60})
    spec = TrainingSpec(
        day=report.day + timedelta(day_offset),
        snapshot_id=str(day_offset),
        model_settings=model_settings,
        code_hash=str(day_offset // 45),
    )
    assert report.model and report.evaluation
    card, set_id = report.model.model_copy(update={"key": spec.key, "day": spec.day}), None
    if day_offset == RUNS - 1:
        videos, batches = [f"v{n}" for n in range(3_000)], create_synthetic_lists(USERS).to_batches(100_000)
        set_id = bulk.load_list_set(workspace.registry, spec, card, videos, lambda: batches)
    decision = Decision(outcome="passed", summary=report.summary, checks=report.checks)
    plan = PublishPlan(card=card, evaluation=report.evaluation, decision=decision, serving=card, live_set_id=None)
    with workspace.registry.locked() as db:
        runs.start(db, spec, [], simulated=True)
        for cost in report.steps:
            runs.record_cost(db, spec.key, cost.step, cost.started_at, cost.seconds, cost.peak_megabytes)
        publishing.finalize_run(db, spec, plan, set_id)


def time_requests(api: httpx.Client, address: str, requests: int = REQUESTS) -> list[float]:
    times = []
    for _ in range(requests):
        start = time.perf_counter()
        api.get(address).raise_for_status()
        times.append(1000 * (time.perf_counter() - start))
    return times


def main(directory: Path, url: str | None) -> None:
    day = simulate(directory / "source", users=3_000, videos=400, days=16)
    workspace = Workspace(load_settings(), directory / "home", url, source_override=str(directory / "source"))
    report = read_report(workspace, run_day(workspace, day))
    for day_offset in range(1, RUNS):
        store_run_copy(workspace, report, day_offset)

    with run_airflow(directory / "airflow", components=["api-server"], **workspace.variables) as airflow:
        airflow.local.call("dags", "reserialize")
        (first,) = time_requests(airflow.api, "/watchnext/feeds/default", 1)
        print(f"the server's first page, which loads the pages' code: {first:.0f} ms")
        airflow_median = statistics.median(time_requests(airflow.api, "/ui/dags"))
        print(f"Airflow's own list of DAGs: median {airflow_median:.0f} ms")
        for name, page in PAGES.items():
            times = time_requests(airflow.api, f"/watchnext/feeds/default{page}")
            median = statistics.median(times)
            ratios = f"{median / airflow_median:.1f} times Airflow's, {median / TARGET_MS:.0%} of {TARGET_MS} ms"
            print(f"{name}: median {median:.0f} ms ({ratios}), slowest {max(times):.0f} ms")

    process_options = {"env": airflow.local.environment, "cwd": airflow.local.project / "plugins"}
    base, plugin = map(float, subprocess.check_output([sys.executable, "-c", IMPORTS], **process_options).split()[-2:])
    print(f"loading the plugin: {1000 * plugin:.1f} ms of CPU, {plugin / base:.2%} of importing Airflow")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="By default, SQLite in a temporary folder.")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), parser.parse_args().url)
