"""Measures the memory and latency of `watchnext serve`, and the latency of the view, on a feed that has live lists.

It needs wrk. Memory is the server's resident set, mapped pages included.
Usage, with the feed's WATCHNEXT_* variables set: python -m benchmarks.serving_memory [--seconds N]
"""

import argparse
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks.servers import run_watchnext_server
from benchmarks.serving_load import Load, sample_paths
from watchnext.data.snapshots.loading import load_dataset
from watchnext.dataset.interactions import Dataset
from watchnext.registry import lists, live
from watchnext.workspace import Workspace

VIEW_READS = 1000


def measure_view(workspace: Workspace, dataset: Dataset) -> None:
    indices, milliseconds = np.random.default_rng(1).integers(len(dataset.users), size=VIEW_READS), []
    view = lists.recommendations
    with workspace.registry.read() as db:
        for user_id in dataset.users.ids.take(indices).to_pylist():
            start = time.perf_counter()
            db.all(db.select(view).where(view.c.user_id == user_id))
            milliseconds.append(1000 * (time.perf_counter() - start))
    median, p99 = np.percentile(milliseconds, [50, 99])
    print(f"The view, through SQLAlchemy: median {median:.2f} ms  p99 {p99:.2f} ms")


def measure_server(load: Load, paths: tuple[list[str], list[str], list[str]], seconds: int) -> None:
    def print_memory() -> None:
        print(f"  resident: {load.read_server_metric('process_resident_memory_bytes') / 1e6:,.0f} MB", flush=True)

    stored, instant, similar = paths
    print_memory()
    assert load.client.get(instant[0]).json()["instant"], "the server has not loaded the model"
    for name, requests, rate in (
        ("stored, paced", stored, 2000),
        ("instant, cold, paced", instant, 100),
        ("instant, unthrottled", instant, None),
        ("instant, warm, paced", instant, 100),
        ("similar, paced", similar, 100),
    ):
        load.measure_latency(name, requests, rate, seconds)
        print_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=15, help="for each kind of load")
    seconds, workspace = parser.parse_args().seconds, Workspace.open()
    with workspace.registry.read() as db:
        served = live.get_latest_served_set(db)
    dataset = load_dataset(workspace.store, served.day, served.snapshot_id)
    print(f"{len(dataset.events):,} events, {len(dataset.users):,} users, {len(dataset.videos):,} videos")
    measure_view(workspace, dataset)
    paths, start = sample_paths(dataset), time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as directory,
        run_watchnext_server({"WATCHNEXT_SERVE_TOKEN": ""}) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        print(f"The server started in {time.perf_counter() - start:.1f} s.")
        measure_server(Load(client, Path(directory, "paths")), paths, seconds)


if __name__ == "__main__":
    main()
