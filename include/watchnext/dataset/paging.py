"""Keeps the pages of a large memory-mapped log out of a process's resident memory once they have been read.

They stay in the page cache, so reading them again costs a minor page fault and no I/O.
"""

import mmap
from typing import cast

from watchnext.numerics.types import Array

_MIN_RELEASED_ROWS = 30_000_000  # a shorter log takes about 0.5 GB, and stays resident
_FAULT_BYTES = 1 << 21  # one page fault maps at most this much around its address


def release_pages(column: Array, start: int = 0, stop: int | None = None) -> None:
    """Unmaps the rows from `start` to `stop`. Discards any write to `column`, whose mapping is copy-on-write."""
    if _is_releasable(column):
        first_byte = max(start * column.itemsize - _FAULT_BYTES, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        stop_byte = (len(column) if stop is None else stop) * column.itemsize + _FAULT_BYTES + mmap.PAGESIZE
        cast(mmap.mmap, column.base).madvise(mmap.MADV_DONTNEED, first_byte, stop_byte - first_byte)


def read_rows(column: Array, rows: Array | slice) -> Array:
    """`column[rows]`, leaving none of its pages resident."""
    values = column[rows]
    if not (_is_releasable(column) and len(values)):
        return values
    if isinstance(rows, slice):
        values, (start, stop, _) = values.copy(), rows.indices(len(column))
    else:
        start, stop = (0, len(column)) if rows.dtype == bool else (int(rows.min()), int(rows.max()) + 1)
    release_pages(column, start, stop)
    return values


def _is_releasable(column: Array) -> bool:
    return len(column) >= _MIN_RELEASED_ROWS and isinstance(column.base, mmap.mmap)
