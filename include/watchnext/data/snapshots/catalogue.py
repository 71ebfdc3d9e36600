"""The publication and removal state of each row of `videos` at a cutoff."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import TIME, to_mask
from watchnext.data.days import MICROS
from watchnext.numerics.types import Array


def is_removed(videos: pa.Table, cutoff: int) -> Array:
    return _compare_times(videos, "removed_at", "less_equal", cutoff)


def is_unpublished(videos: pa.Table, cutoff: int) -> Array:
    return _compare_times(videos, "published_at", "greater_equal", cutoff)


def _compare_times(videos: pa.Table, column: str, comparison: str, cutoff: int) -> Array:
    if column not in videos.column_names:
        return np.zeros(len(videos), bool)
    return to_mask(pc.call_function(comparison, [videos[column], pa.scalar(cutoff * MICROS, TIME)]))


def find_last_removal(videos: pa.Table, start: int, end: float) -> int | None:
    """The latest `removed_at` in (`start`, `end`], in seconds since the epoch, rounded up."""
    rows = is_removed(videos, int(end)) & ~is_removed(videos, start)
    return -(-pc.max(videos["removed_at"].filter(rows)).value // MICROS) if rows.any() else None
