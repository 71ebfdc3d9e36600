"""Retrievers whose score is a weighted sum, over a user's history, of the rows of a sparse video × video matrix."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from watchnext.dataset.user_batch import LONG, MEDIUM, SHORT, History
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility
from watchnext.model.retrieval.base import Query, Retriever, write_top_eligible
from watchnext.numerics.kernels import kernel
from watchnext.numerics.prefetch import prefetch
from watchnext.numerics.scratch import get_index_scratch, get_score_scratch
from watchnext.numerics.types import Array

_RETRIEVAL_ENTRIES = 3000  # matrix entries read per user to retrieve, but at least _MIN_ROW_ENTRIES of each row
_MIN_ROW_ENTRIES = 32
_LARGE_LOG_EVENTS = 6_000_000
_AGE_SAMPLE_SIZE = 10_000
_PREFETCH_DISTANCE = 3  # history entries


def compute_neighbor_count(context: FitContext, maximum: int) -> int:
    """Scoring costs events × neighbors, so a large log keeps down to half of `maximum`."""
    return round(maximum * np.clip(_LARGE_LOG_EVENTS / max(len(context.dataset.events), 1), 0.5, 1))


def compute_half_life(context: FitContext, minimum: float) -> float:
    """In horizons: `minimum`, or the median age of an event if that is more, so that a long log is not discarded."""
    (events, firsts, stops), event_count = context.dataset.histories, len(context.dataset.events)
    if not event_count:
        return minimum
    ends, sampled = np.cumsum(stops - firsts), np.arange(0, event_count, event_count // _AGE_SAMPLE_SIZE + 1)
    users = np.searchsorted(ends, sampled, "right")
    median_time = float(np.median(events.ts[stops[users] - (ends[users] - sampled)]))
    return max(minimum, (context.dataset.cutoff - median_time) / context.settings.horizon)


@dataclass(frozen=True, eq=False)
class ItemToItemRetriever(Retriever):
    """A CSR matrix with a row per watched video, each row in descending order of magnitude."""

    starts: Array
    neighbors: Array
    similarities: Array

    needs_history: ClassVar[bool] = True

    def retrieve(self, query: Query, k: int) -> Array:
        size, matrix = query.users.video_count, (self.starts, self.neighbors, self.similarities)
        scratch = get_score_scratch(size), get_index_scratch(size)
        return _retrieve(query.users.history, matrix, query.eligibility, k, query.compute_limits(k), size, *scratch)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self.score_variants(query, video_indices)[""]

    def score_variants(self, query: Query, video_indices: Array) -> dict[str, Array]:
        return self._score_history(query.users.history, video_indices)

    def attribute_to_history(self, query: Query, video_indices: Array) -> Array:
        scores = self._score_history(*query.users.history.split_entries(video_indices))
        return scores[""] + scores["_long"]

    def _score_history(self, history: History, video_indices: Array) -> dict[str, Array]:
        matrix = self.starts, self.neighbors, self.similarities
        scores = _score_pairs(history, matrix, video_indices, get_index_scratch(len(self.starts)))
        return {"": scores[MEDIUM], "_short": scores[SHORT], "_long": scores[LONG]}


@kernel
def _retrieve(
    history: History,
    matrix: tuple[Array, Array, Array],
    eligibility: Eligibility,
    k: int,
    limits: Array,
    video_count: int,
    totals: Array,
    marks: Array,
) -> Array:
    (starts, neighbors, similarities), weights = matrix, history.weights
    out = np.full((len(history.starts) - 1, k), -1, np.int32)
    capacity = min(video_count, _RETRIEVAL_ENTRIES + _MIN_ROW_ENTRIES * len(history.videos)) + 1
    touched, scores = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    for user in range(len(out)):
        first, stop, count = history.starts[user], history.starts[user + 1], np.uint64(0)
        row_limit = max(_RETRIEVAL_ENTRIES // max(stop - first, 1), _MIN_ROW_ENTRIES)
        for entry in range(first, stop):
            upcoming = starts[history.videos[min(entry + _PREFETCH_DISTANCE, len(history.videos) - 1)]]
            for offset in (0, 16, 32):
                prefetch(neighbors, upcoming + offset)
                prefetch(similarities, upcoming + offset)
            video = history.videos[entry]
            weight = np.float32(0.5) * weights[entry, SHORT] + weights[entry, MEDIUM] + weights[entry, LONG]
            length = min(starts[video + 1] - starts[video], row_limit) if weight > 0 else 0
            for index in range(np.uint64(starts[video]), np.uint64(starts[video] + length)):
                neighbor = np.uint32(neighbors[index])
                touched[count] = neighbor
                count += np.uint64(marks[neighbor] < 0)
                marks[neighbor] = 0
                totals[neighbor] += weight * similarities[index]
        for index in range(count):
            neighbor = np.uint32(touched[index])
            scores[index] = totals[neighbor] if totals[neighbor] > 0 else -np.inf
            totals[neighbor], marks[neighbor] = 0, -1
        if count:
            write_top_eligible(eligibility, user, touched[:count], scores[:count], marks, out[user, : limits[user]])
    return out


@kernel
def _score_pairs(history: History, matrix: tuple[Array, Array, Array], video_indices: Array, column_of: Array) -> Array:
    (starts, neighbors, similarities), weights = matrix, history.weights
    out, width = np.zeros((3, *video_indices.shape), np.float32), video_indices.shape[1]
    columns, values = np.empty(width + 1, np.int32), np.empty(width + 1, np.float32)
    for user in range(len(video_indices)):
        requested, short, medium, long = video_indices[user], out[0, user], out[1, user], out[2, user]
        for column in range(width):
            if requested[column] >= 0:
                column_of[np.uint32(requested[column])] = column
        for entry in range(history.starts[user], history.starts[user + 1]):
            upcoming = starts[history.videos[min(entry + _PREFETCH_DISTANCE, len(history.videos) - 1)]]
            for offset in range(0, 80, 16):
                prefetch(neighbors, upcoming + offset)
                prefetch(similarities, upcoming + offset)
            video, count = history.videos[entry], np.uint64(0)
            # Matches are compacted without a branch, which would be mispredicted for a third of the entries.
            for index in range(np.uint64(starts[video]), np.uint64(starts[video + 1])):
                match = column_of[np.uint32(neighbors[index])]
                columns[count], values[count] = match, similarities[index]
                count += np.uint64(match >= 0)
            short_weight, medium_weight, long_weight = weights[entry, 0], weights[entry, 1], weights[entry, 2]
            for index in range(count):
                target = np.uint32(columns[index])
                short[target] += short_weight * values[index]
                medium[target] += medium_weight * values[index]
                long[target] += long_weight * values[index]
        for column in range(width):
            if requested[column] >= 0:
                last = column_of[np.uint32(requested[column])]
                if last == column:
                    column_of[np.uint32(requested[column])] = -1
                else:  # a video requested twice
                    short[column], medium[column], long[column] = short[last], medium[last], long[last]
    return out
