"""Times the registry on synthetic lists: loading, reading through the view, rolling back, and writing a file.

Usage: python -m benchmarks.registry_speed EMPTY_DATABASE_URL [--users N] [--videos N] [--sets N]
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from watchnext.records import ModelCard, TrainingSpec
from watchnext.registry import bulk, list_sets, lists, live, models, partitions
from watchnext.registry.audit import AuditContext
from watchnext.registry.database import Registry
from watchnext.registry.schema import get_schema_name
from watchnext.registry.tables import get_current_time
from watchnext.settings.model import ModelSettings

LIST_SIZE, BLOCKED, READS = 100, 100, 2_000
AUDIT_CONTEXT = AuditContext("benchmark", "timing")
QUERY = """SELECT videos, day, model_version FROM {}.recommendations
WHERE feed = 'default' AND user_id IN (:user_id, '') ORDER BY user_id DESC LIMIT 1"""


@contextmanager
def print_duration(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - start:.3f} s")


def create_synthetic_lists(users: int, video_count: int = 3_000) -> pa.Table:
    codes = np.random.default_rng(0).integers(video_count, size=(users + 1, LIST_SIZE), dtype="<u4")
    packed = pa.Array.from_buffers(pa.binary(4 * LIST_SIZE), users + 1, [None, pa.py_buffer(codes)])
    return pa.table({"user_id": ["", *(f"u{n:08}" for n in range(users))], "codes": packed.cast(pa.binary())})


def publish(registry: Registry, number: int, table: pa.Table, video_count: int = 3_000) -> int:
    spec = TrainingSpec(
        day=date(2024, 1, 1) + timedelta(number), snapshot_id=str(number), model_settings=ModelSettings(), code_hash=""
    )
    hashes = {"snapshot_id": spec.snapshot_id, "settings_hash": "", "code_hash": ""}
    card = ModelCard(key=spec.key, day=spec.day, ranker="random", feature_version=0, recipe={}, trained=False, **hashes)
    set_id = bulk.load_list_set(
        registry, spec, card, [f"v{n}" for n in range(video_count)], lambda: table.to_batches(100_000)
    )
    with registry.locked() as db:
        live.swap_live_set(db, set_id, models.register(db, card))
    return set_id


def time_reads(registry: Registry, label: str, user_ids: list[str]) -> None:
    query, times = sa.text(QUERY.format(get_schema_name(registry.engine) or "main")), []
    with registry.engine.connect() as connection:
        for user_id in user_ids:
            start = time.perf_counter()
            connection.execute(query, {"user_id": user_id}).one()
            times.append(1000 * (time.perf_counter() - start))
    print(f"read {label}: median {statistics.median(times):.2f} ms, p99 {np.percentile(times, 99):.2f} ms")


def main(url: str, users: int, sets: int, videos: int) -> None:
    registry, table = Registry(url, "default"), create_synthetic_lists(users, videos)
    for number in range(sets):
        with print_duration(f"load and publish {users:,} users"):
            set_id = publish(registry, number, table, videos)
    with registry.locked() as db:
        lists.block(db, [f"v{n}" for n in range(BLOCKED)], AUDIT_CONTEXT)
    time_reads(registry, "a user's list", [f"u{n:08}" for n in np.random.default_rng(1).integers(users, size=READS)])
    time_reads(registry, "the fallback", [f"stranger{n}" for n in range(READS)])
    with print_duration("read every list"), registry.read() as db:
        for _ in bulk.iterate_lists(db, set_id):
            pass
    with print_duration("roll back"), registry.locked() as db:
        previous = live.get_previous_model(db)
        served = live.get_last_served_set(db, previous) if previous else None
        assert previous and served
        live.roll_back(db, previous, served.id, AUDIT_CONTEXT)
    with print_duration("drop a set"):
        with registry.locked() as db:
            list_sets.retire_sets(db, [set_id], get_current_time())
        partitions.drop_retired_sets(registry)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--users", type=int, default=800_000)
    parser.add_argument("--videos", type=int, default=100_000)
    parser.add_argument("--sets", type=int, default=4, choices=range(2, 400), metavar="N")
    main(**vars(parser.parse_args()))
