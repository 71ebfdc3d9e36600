"""Arrays backed by files, which the operating system pages in and out."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

BLOCK_BYTES = 1 << 22
_MIN_MAPPED_BYTES = 1 << 20  # a mapping holds a file descriptor, so smaller arrays are copied


@dataclass(frozen=True)
class ArrayLocation:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int  # of the first element, in bytes from the start of the file
    fortran_order: bool = False

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def slice_rows(self, start: int, stop: int) -> Self:
        """For a one-dimensional array."""
        return replace(self, shape=(stop - start,), offset=self.offset + start * self.dtype.itemsize)

    def map_array(self, file: IO[bytes]) -> NDArray[Any]:
        """Stays valid after `file` is closed. Copy-on-write, since numba treats a read-only array as another type."""
        buffer: bytearray | mmap.mmap
        if self.byte_count < _MIN_MAPPED_BYTES or self.offset % self.dtype.alignment:
            file.seek(self.offset)
            buffer, start = bytearray(file.read(self.byte_count)), 0
        else:
            start = self.offset % mmap.ALLOCATIONGRANULARITY
            length = start + self.byte_count
            buffer = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=self.offset - start)
        return np.ndarray(self.shape, self.dtype, buffer, start, order="F" if self.fortran_order else "C")


class SpilledArray:
    """A one-dimensional array that grows in a file in TMPDIR. The file has no name, so no data outlives the process."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype, self._length = np.dtype(dtype), 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._length

    def append(self, values: NDArray[Any]) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(values, self.dtype).data)
        self._file.flush()
        self._length += len(values)

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """A read-only copy. Thread-safe."""
        size = self.dtype.itemsize
        return np.frombuffer(os.pread(self._file.fileno(), (stop - start) * size, start * size), self.dtype)

    def iterate_blocks(self) -> Iterator[bytes]:
        self._file.seek(0)
        while block := self._file.read(BLOCK_BYTES):
            yield block

    def map_array(self) -> NDArray[Any]:
        return ArrayLocation(self.dtype, (self._length,), 0).map_array(self._file)
