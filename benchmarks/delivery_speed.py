"""Times the delivery of synthetic lists to each sink, and reports the delivering process's peak memory.

Usage: python -m benchmarks.delivery_speed EMPTY_DATABASE_URL [--users N] [--parquet URL] [--redis URL] [--sql URL]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import registry_speed
from watchnext.delivery.sinks import SINK_TYPES, update_sink
from watchnext.settings import Settings
from watchnext.tasks.resource_usage import track_resource_usage
from watchnext.workspace import Workspace


def load_lists(database_url: str, user_count: int) -> None:
    registry = Workspace(Settings(), Path(), database_url).registry
    registry_speed.publish(registry, 0, registry_speed.create_synthetic_lists(user_count))


def time_delivery(database_url: str, sink_type: str, url: str) -> None:
    settings = Settings.model_validate({"sinks": {sink_type: {"type": sink_type, "url": url}}})
    with track_resource_usage() as usage:
        update_sink(Workspace(settings, Path(), database_url), sink_type, force=True)
    print(f"{sink_type}: {usage.seconds:.1f} s, {usage.peak_bytes >> 20} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database_url")
    parser.add_argument("--users", type=int, default=800_000)
    for name in SINK_TYPES:
        parser.add_argument(f"--{name}", metavar="URL")
    arguments = parser.parse_args()
    # One process per measurement, so that no peak carries over.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        executor.submit(load_lists, arguments.database_url, arguments.users).result()
        for name in SINK_TYPES:
            if sink_url := getattr(arguments, name):
                executor.submit(time_delivery, arguments.database_url, name, sink_url).result()
