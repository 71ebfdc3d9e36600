"""Copies of the registry's lists and assignments, so that no request waits for the database or needs it."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from watchnext.numerics.disk_arrays import SpilledArray
from watchnext.numerics.types import Array
from watchnext.registry import assignments, bulk, list_sets
from watchnext.registry.database import Transaction
from watchnext.registry.rows import PADDING_CODE, read_slots
from watchnext.registry.tables import lists
from watchnext.serving.ids import Ids, Texts


class _SpilledBinaryColumn:
    def __init__(self) -> None:
        self._offsets, self._data = array("q", [0]), SpilledArray(np.uint8)

    def __getitem__(self, index: int) -> memoryview:
        """A system call. Through a mapping, random reads would soon make the whole file resident."""
        return self._data.read_rows(self._offsets[index], self._offsets[index + 1]).data

    def append(self, values: Sequence[bytes]) -> None:
        self._offsets.extend((len(self._data) + np.cumsum([len(value) for value in values])).tolist())
        self._data.append(np.frombuffer(b"".join(values), np.uint8))

    def map_column(self) -> pa.Array:
        buffers = [pa.py_buffer(self._offsets), pa.py_buffer(self._data.map_array())]
        return pa.Array.from_buffers(pa.large_binary(), len(self._offsets) - 1, [None, *buffers])


@dataclass(frozen=True)
class StoredLists:
    users: Ids
    codes: _SpilledBinaryColumn
    videos: Texts  # each code's id
    row_codes: _SpilledBinaryColumn | None
    slots: dict[str, slice]  # by row name

    @classmethod
    def load(cls, db: Transaction, set_id: int) -> Self:
        """The lists go to temporary files, and only the ids stay in memory."""
        users, codes, row_codes = _SpilledBinaryColumn(), _SpilledBinaryColumn(), _SpilledBinaryColumn()
        slots = read_slots(db, set_id)
        for rows in list_sets.iterate_rows(
            db, set_id, columns=[lists.c.codes, lists.c.row_codes] if slots else [lists.c.codes]
        ):
            users.append([row[0].encode() for row in rows])
            codes.append([row[1] for row in rows])
            if slots:
                row_codes.append([row[2] for row in rows])
        videos = Texts(bulk.read_video_ids(db, set_id))
        return cls(Ids(users.map_column()), codes, videos, row_codes if slots else None, slots)

    def find_videos(self, user_id: str) -> Iterator[str] | None:
        index = self.users.find(user_id)
        return None if index is None else self._iterate_videos(index)

    def find_row(self, user_id: str, name: str) -> tuple[str | None, Iterator[str]] | None:
        """The seed of a because-you-watched row, and the row's videos."""
        if self.row_codes is None or (index := self.users.find(user_id)) is None:
            return None
        seed, *codes = self.row_codes[index][self.slots[name]].cast("I")
        videos = (self.videos[code].decode() for code in codes if code != PADDING_CODE)
        return None if seed == PADDING_CODE else self.videos[seed].decode(), videos

    def _iterate_videos(self, index: int) -> Iterator[str]:
        """Read only as far as a page needs: most of a list is never shown."""
        for code in self.codes[index].cast("I"):
            yield self.videos[code].decode()


@dataclass(frozen=True)
class AssignmentIndex:
    users: Ids
    arms: Texts
    exposed: Array  # bool; the server sets it, so that it reports each user once

    @classmethod
    def load(cls, db: Transaction, split: str) -> Self:
        rows = assignments.iterate_members(db, split, "arm", "exposed_day")
        users, arms, exposed_days = _read_columns(rows, pa.large_string(), pa.large_string(), pa.date32())
        return cls(Ids(users), Texts(arms), exposed_days.is_valid().to_numpy(zero_copy_only=False, writable=True))


def _read_columns(batches: Iterable[Sequence[Sequence[Any]]], *kinds: pa.DataType) -> list[pa.Array]:
    parts = [[pa.array([], kind)] for kind in kinds]
    for rows in batches:
        for part, kind, values in zip(parts, kinds, zip(*rows, strict=True), strict=True):
            part.append(pa.array(values, kind))
    return [pa.concat_arrays(part) for part in parts]
