"""Per-thread work arrays as long as the catalogue, so that a live request does not allocate and clear one.

A kernel that writes to one must restore every cell before it returns.
"""

import threading

import numpy as np

from watchnext.numerics.types import Array

_buffers = threading.local()


def get_index_scratch(size: int) -> Array:
    """int32, filled with -1."""
    return _get_buffer("indices", size, np.int32(-1))


def get_score_scratch(size: int) -> Array:
    """float32, filled with 0."""
    return _get_buffer("scores", size, np.float32(0))


def _get_buffer(name: str, size: int, fill_value: np.generic) -> Array:
    buffer = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < size:
        setattr(_buffers, name, buffer := np.full(size, fill_value))
    return buffer
