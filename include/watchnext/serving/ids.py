"""Finds an id among millions without a Python object for each."""

import numpy as np
import pyarrow as pa


class Texts:
    """An Arrow column of text or bytes, read straight from its buffers, which is far quicker than Arrow's scalars."""

    def __init__(self, column: pa.Array) -> None:
        column = column.cast(pa.large_binary())
        _, offsets, data = column.buffers()
        self._offsets = memoryview(offsets).cast("q")[column.offset : column.offset + len(column) + 1]
        self._data = memoryview(data or b"")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        return self._data[self._offsets[index] : self._offsets[index + 1]].tobytes()


class Ids(Texts):
    """Distinct texts in hash buckets. A binary search would wait for memory at each of its twenty steps."""

    def __init__(self, column: pa.Array) -> None:
        super().__init__(column)
        self._buckets = max(len(self), 1)
        buckets = np.fromiter(map(hash, map(self.__getitem__, range(len(self)))), np.int64) % self._buckets
        self._starts = np.append(0, np.bincount(buckets, minlength=self._buckets).cumsum()).astype(np.int32).data
        self._indices = np.argsort(buckets).astype(np.int32).data

    def find(self, text: str) -> int | None:
        encoded = text.encode()
        bucket = hash(encoded) % self._buckets
        for index in self._indices[self._starts[bucket] : self._starts[bucket + 1]]:
            if self[index] == encoded:
                return index
        return None
