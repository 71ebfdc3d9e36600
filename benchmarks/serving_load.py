"""Puts `watchnext serve` under load with wrk, then rolls back, publishes and restarts PostgreSQL beneath it.

It starts a PostgreSQL of its own, and first runs the day twice, for a model to serve and one to roll back to.

Usage: python -m benchmarks.serving_load SOURCE DAY [--set KEY=VALUE ...] [--seconds N]
"""

import argparse
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from urllib.parse import urlencode

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import Cluster, run_private_postgres, run_watchnext_server
from watchnext.dataset.interactions import Dataset
from watchnext.pipeline.artifacts import load_spec_dataset
from watchnext.registry.audit import AuditContext
from watchnext.settings import load_settings
from watchnext.tasks import admin
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace

PATHS, CONNECTIONS = 100_000, 8
AUDIT_CONTEXT = AuditContext("benchmark", "a drill")


@dataclass(frozen=True)
class Load:
    client: httpx.Client
    paths_file: Path

    @contextmanager
    def run_processes(self, name: str, paths: list[str], rate: int | None, seconds: int = 0) -> Iterator[None]:
        """At least `rate` a second, at random moments, or else as many as two connections get.

        Lasts for `seconds`, or without it until the block ends.
        """
        self.paths_file.write_text("\n".join(paths))
        # A connection pauses for half of this on average. What is taken off leaves it the time for its answers.
        pause, connections = (int(1900 * CONNECTIONS / rate) - 2, CONNECTIONS) if rate else (0, 2)
        script = Path(__file__).with_suffix(".lua")
        options = [
            "-t1",
            f"-c{connections}",
            f"-d{seconds or 3600}s",
            "--timeout=10s",
            f"-s{script}",
            str(self.client.base_url),
        ]
        cpu_before = self.read_server_metric("process_cpu_seconds")
        command = ["wrk", *options, str(self.paths_file), str(pause)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            try:
                yield
            finally:
                if not seconds:
                    wrk.send_signal(signal.SIGINT)
            requests, micros, median, p99, failed = map(float, wrk.communicate()[0].splitlines()[-1].split())
        cpu = (self.read_server_metric("process_cpu_seconds") - cpu_before) / requests
        print(
            f"{name:<24}{requests / micros * 1e6:>7,.0f}/s  median {median / 1000:.2f} ms  p99 {p99 / 1000:.2f} ms  "
            f"server CPU {cpu * 1000:.2f} ms each  {failed:.0f} of {requests:,.0f} failed",
            flush=True,
        )

    def measure_latency(self, name: str, paths: list[str], rate: int | None, seconds: int) -> None:
        with self.run_processes(name, paths, rate, seconds):
            pass

    def read_server_metric(self, name: str) -> float:
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return next(family for family in families if family.name == name).samples[0].value

    def follow(self, label: str, change: Callable[[], object]) -> None:
        before = self.read_server_metric("watchnext_model_version")
        change()
        start = time.perf_counter()
        while self.read_server_metric("watchnext_model_version") == before:
            time.sleep(0.1)
        print(f"The server followed {label} in {time.perf_counter() - start:.1f} s.")


def sample_paths(dataset: Dataset) -> tuple[list[str], list[str], list[str]]:
    """Requests for stored lists, instant lists and similar videos. Users are uniform, and videos follow the events."""
    rng = np.random.default_rng(0)
    users = dataset.users.ids.take(rng.integers(len(dataset.users), size=PATHS)).to_pylist()
    events = dataset.events.take(rng.integers(len(dataset.events), size=3 * PATHS))
    videos = dataset.videos.ids.take(events.video).to_pylist()
    stored = [f"/v1/recommendations?{urlencode({'user_id': user})}" for user in users]
    instant = [f"{path}&{urlencode({'watched': videos[i::PATHS]}, True)}" for i, path in enumerate(stored)]
    return stored, instant, [f"/v1/similar?{urlencode({'video_id': video})}" for video in videos[:PATHS]]


def run_drill(load: Load, workspace: Workspace, cluster: Cluster, day: date) -> None:
    load.follow("a rollback", lambda: admin.roll_back(workspace, None, AUDIT_CONTEXT))
    cluster.stop()
    time.sleep(2)
    cluster.start()
    admin.unpin(workspace, AUDIT_CONTEXT)
    load.follow("a publish, after a database restart,", lambda: run_day(workspace, day))


def main(source: str, day: date, overrides: list[str], seconds: int) -> None:
    with tempfile.TemporaryDirectory() as home, run_private_postgres() as cluster:
        for ranker in (["ranker=popularity"], []):
            workspace = Workspace(load_settings(None, overrides + ranker), Path(home), cluster.url, None, source)
            dataset = load_spec_dataset(workspace.store, run_day(workspace, day))
        stored, instant, similar = sample_paths(dataset)
        variables = {"WATCHNEXT_HOME": home, "WATCHNEXT_DATABASE_URL": cluster.url}
        with run_watchnext_server(variables) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            load, response = Load(client, Path(home) / "paths"), client.get(instant[0]).json()
            assert (response["instant"], response["model_version"]) == (True, 2), "the model did not go live"
            megabytes = load.read_server_metric("process_resident_memory_bytes") / 1e6
            print(f"{len(dataset.users):,} users; the server holds {megabytes:,.0f} MB.")
            for name, paths, rate in (
                ("/health, unthrottled", ["/health"], None),
                ("stored, unthrottled", stored, None),
                ("stored, paced", stored, 2000),
                ("instant, unthrottled", instant, None),
                ("instant, paced", instant, 200),
                ("similar, paced", similar, 200),
            ):
                load.measure_latency(name, paths, rate, seconds)
            with load.run_processes("both, during the drill", stored + instant[: PATHS // 10], 1000):
                run_drill(load, workspace, cluster, day)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("day", type=date.fromisoformat)
    parser.add_argument("--set", dest="overrides", action="append", default=[])
    parser.add_argument("--seconds", type=int, default=20, help="for each kind of load")
    main(**vars(parser.parse_args()))
