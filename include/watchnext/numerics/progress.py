"""Logs how far a long loop has come."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

LOG_INTERVAL_SECONDS = 15.0


def log_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yields `items`. A loop that ends within LOG_INTERVAL_SECONDS logs nothing."""
    started_at = logged_at = time.monotonic()
    for done_count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - logged_at >= LOG_INTERVAL_SECONDS and done_count < total:
            remaining_seconds, logged_at = (now - started_at) * (total - done_count) / done_count, now
            logger.info("%s: %d of %d, about %.0f s left", description, done_count, total, remaining_seconds)
