"""The vocabulary of the softmax model: the tokens of an event, a video and a user. Token -1 is padding."""

from dataclasses import dataclass

import numpy as np

from watchnext.dataset.interactions import DAY, HOUR, Events
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.encoding import build_tag_table, get_duration_buckets, group_attribute_values
from watchnext.numerics.kernels import kernel
from watchnext.numerics.types import Array

_TIME_BUCKET_SECONDS = 3 * HOUR
_MAX_SURFACES = 64


class _TokenAllocator:
    def __init__(self) -> None:
        self.size = 0

    def allocate(self, codes: Array, min_count: int = 1, rows: Array | None = None) -> Array:
        """New tokens for the codes that occur at least `min_count` times in `codes[rows]`."""
        counted = codes if rows is None else codes[rows]
        counts = np.bincount(counted[counted >= 0], minlength=codes.max(initial=0) + 1)
        known = np.flatnonzero(counts >= min_count)
        tokens = np.full(len(counts) + 1, -1, np.int32)
        tokens[known] = self.size + np.arange(len(known))
        self.size += len(known)
        return tokens[codes]


@dataclass(frozen=True)
class Tokens:
    size: int
    as_input: Array  # row 2 × video + qualified
    as_target: Array  # per video
    surfaces: Array
    time_buckets: Array
    attributes: Array  # all attributes' tables, joined
    attribute_starts: Array

    @classmethod
    def fit(cls, context: FitContext, known: Array) -> "Tokens":
        """Only the videos `known` get a token of their own. The others are described by uploader, tags and duration."""
        dataset, allocator = context.dataset, _TokenAllocator()
        tags, durations = build_tag_table(dataset.videos, known), get_duration_buckets(dataset.videos)

        def allocate_content() -> Array:
            return np.column_stack([allocator.allocate(tags, 2, known), allocator.allocate(durations, 2, known)])

        # A video or uploader has one token as input and as target, which halves what a rare one has to learn.
        ids = allocator.allocate(np.arange(len(dataset.videos)), 1, known)
        identity = np.column_stack([ids, allocator.allocate(dataset.videos.uploader.codes, 2, known)])
        seen, watched = np.hstack([identity, allocate_content()]), allocate_content()
        as_input = np.stack([np.hstack([seen, np.full_like(watched, -1)]), np.hstack([seen, watched])], axis=1)
        as_target = np.hstack([identity, allocate_content()])
        surfaces = np.full(len(dataset.surfaces) + 1, -1)
        if dataset.histories.events.surface is not None:
            counts = np.zeros(len(dataset.surfaces), np.int64)
            for chunk in dataset.iterate_chunks():
                counts += np.bincount(np.asarray(chunk.surface) + 1, minlength=len(surfaces))[1:]
            common = np.argsort(-counts, kind="stable")[: min(_MAX_SURFACES, np.count_nonzero(counts))]
            surfaces[common] = np.arange(len(common))
        # Rolled so that a missing value, code -1, reads the first cell of its table.
        attributes = [np.roll(allocator.allocate(groups), 1) for groups in group_attribute_values(dataset)]
        surfaces, time_buckets = (
            allocator.allocate(surfaces),
            allocator.allocate(np.arange(DAY // _TIME_BUCKET_SECONDS)),
        )
        return cls(
            allocator.size,
            as_input.reshape(2 * len(ids), -1),
            as_target,
            surfaces,
            time_buckets,
            np.concatenate([np.empty(0, np.int32), *attributes]),
            np.cumsum([1, *map(len, attributes)])[:-1],
        )

    def encode_events(self, events: Events, indices: Array) -> Array:
        tables = self.as_input, self.surfaces, self.time_buckets
        return _encode_events(indices, events.video, events.qualified, events.ts, events.surface, tables)

    def encode_users(self, users: UserBatch) -> Array:
        return self.attributes[self.attribute_starts + users.attributes]


@kernel
def _encode_events(
    indices: Array, video: Array, qualified: Array, ts: Array, surface: Array | None, tables: tuple[Array, ...]
) -> Array:
    as_input, surfaces, time_buckets = tables
    width = as_input.shape[1]
    out = np.empty((len(indices), width + 2), np.int32)
    for row, event in enumerate(indices):
        for column in range(width):
            out[row, column] = as_input[2 * video[event] + qualified[event], column]
        out[row, width] = surfaces[-1] if surface is None else surfaces[surface[event]]
        out[row, width + 1] = time_buckets[ts[event] % DAY // _TIME_BUCKET_SECONDS]
    return out
