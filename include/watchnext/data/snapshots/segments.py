"""An external merge sort of events by user. Memory grows with users and videos, and by a few bytes per event.

A segment holds consecutive days. It is encoded independently of all other days, so that it can be cached.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import (
    TEXT,
    compute_sorted_codes,
    hash_ids,
    release_memory,
    to_mask,
    to_microseconds,
    to_numpy,
)
from watchnext.data.days import MICROS
from watchnext.numerics.disk_arrays import SpilledArray
from watchnext.numerics.mixing import mix
from watchnext.numerics.progress import log_progress
from watchnext.numerics.types import Array

USER, _VIDEO = "user_id", "video_id"
_ROWS_PER_BUCKET = 1_000_000
_MIN_PENDING_VALUES = 2_000_000
_MISSING_VALUES = {"i": -1, "f": np.nan, "b": False}  # by dtype kind


@dataclass(frozen=True)
class Segment:
    """Rows are sorted by user id, time, and a hash of the user and video ids."""

    dictionaries: dict[str, pa.Array]  # sorted distinct values of each text column
    columns: dict[str, Array]  # all but `user_id`; text is int32 indices into its dictionary, -1 where missing
    starts: Array  # user i of the dictionary has rows starts[i]:starts[i + 1]

    @classmethod
    def encode(cls, events: pa.Table) -> Self:
        """`events` is in order of time."""
        dictionaries, columns = {}, {}
        for name, column in zip(events.column_names, events.columns, strict=True):
            if column.type == TEXT:
                dictionaries[name], (columns[name],) = compute_sorted_codes(column)
            elif pa.types.is_timestamp(column.type):
                columns[name] = to_microseconds(column) // MICROS
            else:
                columns[name] = to_mask(column) if column.type == pa.bool_() else to_numpy(column)
        users = columns.pop(USER)
        order, starts = _argsort_stably(users), np.append(0, np.bincount(users).cumsum())
        _shuffle_ties(order, users, columns[_VIDEO], to_microseconds(events["ts"]), dictionaries)
        return cls(dictionaries, {name: values[order] for name, values in columns.items()}, starts)


class DictionaryMerger:
    """The sorted union of text arrays. Holds each distinct value once, and an int32 for each value added."""

    def __init__(self) -> None:
        self._values = pa.array([], TEXT)
        self._pending: list[pa.Array] = []
        self._codes: list[Array] = []

    def add(self, values: pa.Array) -> None:
        self._pending.append(values)
        # Each flush hashes the known values again, so it waits until they are a small part of the work.
        if sum(map(len, self._pending)) >= max(4 * len(self._values), _MIN_PENDING_VALUES):
            self._flush()

    def finish(self) -> tuple[pa.Array, list[Array]]:
        """The union, and for each added array the index of each of its values."""
        self._flush()
        order = to_numpy(pc.sort_indices(self._values))
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        for codes in self._codes:
            codes[:] = ranks[codes]
        return self._values.take(order), self._codes

    def _flush(self) -> None:
        # Codes follow first appearance, so the known values keep theirs.
        encoded = pa.concat_arrays([self._values, *self._pending]).dictionary_encode()
        bounds = np.cumsum([len(self._values), *map(len, self._pending)])
        self._codes += [to_numpy(encoded.indices[start:stop]).copy() for start, stop in pairwise(bounds)]
        self._values, self._pending = encoded.dictionary, []
        release_memory()


class SegmentMerger:
    """Call `add_segment` in order of time, then `merge_dictionaries`, then `iterate_buckets`."""

    def __init__(self) -> None:
        self._mergers: dict[str, DictionaryMerger] = defaultdict(DictionaryMerger)
        self._columns: dict[str, SpilledArray] = {}
        self._starts = SpilledArray(np.int64)
        self._offsets: list[dict[str, int]] = []  # per segment: its first row in each spilled column, and in `_starts`
        self._codes: dict[str, list[Array]] = {}  # per text column and segment: local index to global index
        self.starts = np.zeros(1, np.int64)  # user u has rows starts[u]:starts[u + 1] of the result

    def add_segment(self, segment: Segment) -> None:
        offsets = {USER: len(self._starts)}
        self._starts.append(segment.starts)
        for name, values in segment.columns.items():
            if name not in self._columns:
                self._columns[name] = SpilledArray(values.dtype)
            offsets[name] = len(self._columns[name])
            self._columns[name].append(values)
        for name, dictionary in segment.dictionaries.items():
            self._mergers[name].add(dictionary)
        self._offsets.append(offsets)

    def merge_dictionaries(self, extra_values: dict[str, pa.Array]) -> tuple[dict[str, pa.Array], dict[str, Array]]:
        """Each text column's sorted distinct values, including `extra_values`, and the indices of those."""
        dictionaries, extra_codes = {}, {}
        for name, values in extra_values.items():
            self._mergers[name].add(values)
        for name, merger in self._mergers.items():
            dictionaries[name], codes = merger.finish()
            remaining = iter(codes)
            self._codes[name] = [next(remaining) if name in offsets else codes[0][:0] for offsets in self._offsets]
            if name in extra_values:
                extra_codes[name] = next(remaining)
        self._mergers.clear()
        counts = np.zeros(len(dictionaries[USER]), np.int64)
        for offsets, users in zip(self._offsets, self._codes[USER], strict=True):
            counts[users] += np.diff(self._starts.read_rows(offsets[USER], offsets[USER] + len(users) + 1))
        self.starts = np.append(0, counts.cumsum())
        return dictionaries, extra_codes

    def iterate_buckets(self) -> Iterator[dict[str, Array]]:
        """The columns of consecutive ranges of users, sorted by user and then by time. Yields at least one."""
        bounds = np.searchsorted(self.starts, np.arange(_ROWS_PER_BUCKET, self.starts[-1], _ROWS_PER_BUCKET))
        ranges = list(pairwise([0, *np.unique(bounds).tolist(), len(self.starts) - 1]))
        for first_user, stop_user in log_progress(ranges, len(ranges), "Sorting user buckets"):
            parts = [self._read_users(index, first_user, stop_user) for index in range(len(self._offsets))]
            order = _argsort_stably(np.concatenate([part[USER] for part in parts]))
            yield {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def _read_users(self, segment_index: int, first_user: int, stop_user: int) -> dict[str, Array]:
        offsets, users = self._offsets[segment_index], self._codes[USER][segment_index]
        first, stop = np.searchsorted(users, np.array([first_user, stop_user], np.int32)).tolist()
        starts = self._starts.read_rows(offsets[USER] + first, offsets[USER] + stop + 1)
        part = {USER: np.repeat(users[first:stop], np.diff(starts))}
        for name, column in self._columns.items():
            if name not in offsets:
                part[name] = np.full(starts[-1] - starts[0], _MISSING_VALUES[column.dtype.kind], column.dtype)
                continue
            part[name] = values = column.read_rows(offsets[name] + starts[0], offsets[name] + starts[-1])
            if name in self._codes and len(codes := self._codes[name][segment_index]):
                part[name] = np.where(values < 0, values, codes[values])
        return part


def _shuffle_ties(order: Array, users: Array, videos: Array, times: Array, dictionaries: dict[str, pa.Array]) -> None:
    """Sorts each run of equal user and time in `order` by a hash of the two ids, in place.

    The order of video ids would be the same for every user, and so pass for a watch order in a log of whole days.
    """
    is_tie = np.append(False, (np.diff(users[order]) == 0) & (np.diff(times[order]) == 0))
    if not len(indices := np.flatnonzero(is_tie | np.append(is_tie[1:], False))):
        return
    rows, run_indices = order[indices], np.cumsum(~is_tie[indices]).astype(np.uint64)
    user_hashes, video_hashes = (
        _hash_codes(dictionaries[name], codes[rows]) for name, codes in ((USER, users), (_VIDEO, videos))
    )
    keys = run_indices << np.uint64(32) | mix(user_hashes + mix(video_hashes)) >> np.uint64(32)
    order[indices] = rows[np.argsort(keys, kind="stable")]


def _hash_codes(dictionary: pa.Array, codes: Array) -> Array:
    return hash_ids(dictionary.take(codes)) if len(codes) < len(dictionary) else hash_ids(dictionary)[codes]


def _argsort_stably(users: Array) -> Array:
    """Sorting user and row number as one integer is several times quicker than a stable argsort."""
    return np.sort(users.astype(np.int64) << 32 | np.arange(len(users))) & 0xFFFFFFFF
