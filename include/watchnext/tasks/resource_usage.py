"""Measures a task's duration and peak memory, for the report."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

import psutil

from watchnext.records import TrainingSpec
from watchnext.registry import runs
from watchnext.registry.tables import get_current_time
from watchnext.workspace import Workspace

logger = logging.getLogger(__name__)

_SAMPLE_INTERVAL_SECONDS = 0.02


@dataclass
class ResourceUsage:
    started_at: datetime
    seconds: float = 0.0
    peak_bytes: int = 0  # of the whole process, so concurrent tasks in one process report the same peak


@contextmanager
def track_resource_usage() -> Iterator[ResourceUsage]:
    """Samples the RSS, because the process's high-water mark would include earlier tasks' peaks."""
    process, stopped, start = psutil.Process(), threading.Event(), time.perf_counter()
    usage = ResourceUsage(get_current_time(), peak_bytes=process.memory_info().rss)

    def sample_memory() -> None:
        while not stopped.wait(_SAMPLE_INTERVAL_SECONDS):
            usage.peak_bytes = max(usage.peak_bytes, process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    try:
        yield usage
    finally:
        stopped.set()
        sampler.join()
        usage.seconds = time.perf_counter() - start


def record_resource_usage(workspace: Workspace, spec: TrainingSpec, step: str, usage: ResourceUsage) -> None:
    megabytes = round(usage.peak_bytes / 1e6)
    logger.info("%s: %.1f s, %d MB", step, usage.seconds, megabytes)
    with workspace.registry.write() as db:
        runs.record_cost(db, spec.key, step, usage.started_at, usage.seconds, megabytes)
