"""Videos that the same users watched close together, beyond what their popularity explains.

A similarity is the pair's weighted count minus its expected value, times the square root of the target's trend, over
source count^0.5 × target count^0.25. Without the subtraction, the same hits would lead every row.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from watchnext.dataset.user_batch import UNQUALIFIED_STRENGTH
from watchnext.model.context import FitContext
from watchnext.model.retrieval.item_to_item import ItemToItemRetriever, compute_half_life, compute_neighbor_count
from watchnext.numerics.kernels import kernel, write_ranked
from watchnext.numerics.prefetch import prefetch
from watchnext.numerics.types import Array
from watchnext.settings.section import Section

_COUNT_PRIOR = 5.0
_MAX_OCCURRENCES = 1000  # per video, latest first: more no longer change its neighbors
_MAX_FULL_ROWS = 400_000  # bounds the memory of the matrix, which a serving process holds
_MIN_ROW_LENGTH = 10
_PREFETCH_DISTANCE = 4  # occurrences
_STRENGTHS = np.array([0, UNQUALIFIED_STRENGTH, 1, 0], np.float32)
_DISLIKED, _UNQUALIFIED, _QUALIFIED = range(3)
_MIN_TIME_WEIGHT = 1e-3
_AGE_STEPS = 4  # per horizon
_MAX_AGE_STEP = 255


class _Sequences(NamedTuple):
    """Every user's first event on each video, and an inverted index of those. Packed, since access is random."""

    events: Array  # video << 2 | index into _STRENGTHS; -1 separates two users
    video_starts: Array
    occurrences: Array  # indices into `events`, by video
    occurrence_kinds: Array  # age step << 2 | index into _STRENGTHS


class _CooccurrenceSettings(Section):
    window_size: int = Field(25, ge=1, le=200, description="Maximum distance between the two events of a pair.")
    half_life: float = Field(
        12, gt=0, description="Age, in horizons, at which a pair weighs half; at least the median age."
    )
    backward_weight: float = Field(0.7, ge=0, le=1, description="Weight of a pair in the reverse of its order.")
    neighbors: int | None = Field(
        None, ge=1, le=2000, description="Videos kept per watched video; by default 150, down to 75 on a large log."
    )


@dataclass(frozen=True, eq=False)
class CovisitationRetriever(ItemToItemRetriever):
    """A wide window with time decay: what users with this taste watch now."""

    class Settings(_CooccurrenceSettings):
        pass

    @classmethod
    def fit(cls, context: FitContext, settings: _CooccurrenceSettings) -> Self:
        sequences = context.get_shared(_build_sequences)
        ages = np.arange(_MAX_AGE_STEP + 1) / _AGE_STEPS
        time_weights = np.maximum(0.5 ** (ages / compute_half_life(context, settings.half_life)), _MIN_TIME_WEIGHT)
        kind_weights = np.outer(time_weights, _STRENGTHS).astype(np.float32).ravel()
        forward = (np.arange(1, settings.window_size + 1) ** -0.5).astype(np.float32)
        counts = _sum_weights(sequences, kind_weights)
        shares = (counts / max(counts.sum(), 1e-9)).astype(np.float32)
        counts += _COUNT_PRIOR
        trend = context.trend * (context.statistics.viewers + _COUNT_PRIOR) / counts
        target_scales = counts**-0.25 * np.sqrt(trend) * context.is_eligible
        weights = kind_weights, forward, forward * np.float32(settings.backward_weight)
        scales = np.sqrt(counts), target_scales.astype(np.float32)
        neighbor_count = settings.neighbors or compute_neighbor_count(context, 150)
        lengths = _compute_row_lengths(np.diff(sequences.video_starts), 2 * settings.window_size, neighbor_count)
        return cls(*_count_pairs(sequences, weights, shares, scales, lengths))


@dataclass(frozen=True, eq=False)
class SequenceRetriever(CovisitationRetriever):
    """A narrow, ordered window: what users watch directly after each video."""

    class Settings(_CooccurrenceSettings):
        window_size: int = Field(2, ge=1, le=200, description="Maximum distance between the two events of a pair.")
        half_life: float = Field(
            60, gt=0, description="Age, in horizons, at which a pair weighs half; at least the median age."
        )
        backward_weight: float = Field(0.4, ge=0, le=1, description="Weight of a pair in the reverse of its order.")
        neighbors: int | None = Field(40, ge=1, le=2000, description="Videos kept per watched video.")


def _compute_row_lengths(occurrence_counts: Array, pairs_per_occurrence: int, neighbor_count: int) -> Array:
    """Per video, the most neighbors. Past _MAX_FULL_ROWS, the rows with the least evidence are shortened first."""
    lengths, ratio = np.minimum(occurrence_counts * pairs_per_occurrence, neighbor_count), float(pairs_per_occurrence)
    while lengths.sum() > _MAX_FULL_ROWS * neighbor_count and (ratio := 0.8 * ratio) > 1 / _MAX_OCCURRENCES:
        lengths = np.minimum(lengths, np.maximum(occurrence_counts * ratio, _MIN_ROW_LENGTH).astype(np.int64))
    return lengths


def _build_sequences(context: FitContext) -> _Sequences:
    dataset, video_count = context.dataset, len(context.dataset.videos)
    events, firsts, stops = dataset.histories
    columns = firsts, stops, events.video, events.ts, events.qualified, events.disliked
    step_seconds = context.settings.horizon // _AGE_STEPS
    # NumPy, unlike numba, asks for huge pages, which random access needs.
    capacity = len(dataset.events) + len(firsts) + 1
    packed, age_steps = np.empty(capacity, np.int32), np.zeros(capacity, np.uint8)
    packed = packed[: _deduplicate(*columns, dataset.cutoff, step_seconds, video_count, packed, age_steps)]
    events.release_pages()
    occurrences, kinds = np.empty(len(packed), np.uint32), np.empty(len(packed), np.uint16)
    starts = _invert(packed, age_steps, video_count, occurrences, kinds)
    return _Sequences(packed, starts, occurrences[: starts[-1]], kinds[: starts[-1]])


@kernel
def _deduplicate(
    firsts: Array,
    stops: Array,
    videos: Array,
    ts: Array,
    qualified: Array,
    disliked: Array | None,
    cutoff: int,
    step_seconds: int,
    video_count: int,
    out: Array,
    age_steps: Array,
) -> int:
    """Writes each user's first event on a video, so that one user counts once, and returns the size written."""
    index_of, size = np.zeros(video_count, np.uint32), 1
    out[0] = -1
    for user in range(len(firsts)):
        first = size
        for event in range(firsts[user], stops[user]):
            video = videos[event]
            if index_of[video] < first:
                index_of[video], out[size] = size, video << 2 | _UNQUALIFIED
                age_steps[size] = min((cutoff - ts[event]) / step_seconds, _MAX_AGE_STEP)
                size += 1
            if qualified[event] and out[index_of[video]] & 3 != _DISLIKED:
                out[index_of[video]] = video << 2 | _QUALIFIED
            if disliked is not None and disliked[event]:
                out[index_of[video]] = video << 2 | _DISLIKED
        if size > first:
            out[size] = -1
            size += 1
    return size


@kernel
def _invert(events: Array, age_steps: Array, video_count: int, occurrences: Array, kinds: Array) -> Array:
    """A counting sort, which returns each video's start. A video past _MAX_OCCURRENCES has its latest first."""
    starts = np.zeros(video_count + 2, np.int64)
    for event in events:
        if event >= 0:
            starts[(event >> 2) + 2] += 1
    starts = np.cumsum(starts)
    for index, event in enumerate(events):
        if event >= 0:
            target = starts[(event >> 2) + 1]
            occurrences[target], kinds[target] = index, np.int64(age_steps[index]) << 2 | event & 3
            starts[(event >> 2) + 1] += 1
    for video in range(video_count):
        first, stop = starts[video], starts[video + 1]
        if stop - first > _MAX_OCCURRENCES:
            offsets, own_kinds = np.zeros(_MAX_AGE_STEP + 2, np.int64), kinds[first:stop].copy()
            for kind in own_kinds:
                offsets[(kind >> 2) + 1] += 1
            offsets = first + np.cumsum(offsets)
            for index, occurrence in enumerate(occurrences[first:stop].copy()):
                target = offsets[own_kinds[index] >> 2]
                occurrences[target], kinds[target] = occurrence, own_kinds[index]
                offsets[own_kinds[index] >> 2] += 1
    return starts[:-1]


@kernel
def _sum_weights(sequences: _Sequences, kind_weights: Array) -> Array:
    starts, counts = sequences.video_starts, np.zeros(len(sequences.video_starts) - 1)
    for video in range(len(counts)):
        for kind in sequences.occurrence_kinds[starts[video] : starts[video + 1]]:
            counts[video] += kind_weights[kind]
    return counts


@kernel
def _count_pairs(
    sequences: _Sequences,
    weights: tuple[Array, Array, Array],
    shares: Array,
    scales: tuple[Array, Array],
    lengths: Array,
) -> tuple[Array, Array, Array]:
    """The CSR matrix, one row at a time, so that memory is that of the result."""
    events, video_starts, occurrences, kinds = sequences
    (kind_weights, forward, backward), (source_scales, target_scales) = weights, scales
    starts, scores = np.zeros(len(shares) + 1, np.int64), np.empty(len(shares), np.float32)
    neighbors, similarities = np.full(lengths.sum(), -1, np.int32), np.empty(lengths.sum(), np.float32)
    totals, touched = np.zeros(len(shares), np.float32), np.empty(len(shares) + 1, np.int32)
    for source in range(len(shares)):
        count, used_weight, row_total = np.uint64(0), _COUNT_PRIOR, np.float32(0)
        for entry in range(
            video_starts[source], min(video_starts[source + 1], video_starts[source] + _MAX_OCCURRENCES)
        ):
            upcoming = np.int64(occurrences[min(entry + _PREFETCH_DISTANCE, len(occurrences) - 1)])
            for offset in range(-len(forward), len(forward) + 16, 16):
                prefetch(events, upcoming + offset)
            weight = kind_weights[kinds[entry]]
            used_weight += weight
            for step in (1, -1):
                position = np.int64(occurrences[entry])
                for distance in range(len(forward)):
                    position += step
                    event = events[np.uint64(position)]
                    if event < 0:
                        break
                    touched[count] = target = np.uint32(event >> 2)
                    count += np.uint64(totals[target] == 0)
                    value = (
                        weight
                        * (forward[distance] if step > 0 else backward[distance])
                        * _STRENGTHS[np.uint32(event & 3)]
                    )
                    totals[target] += value + np.float32(1e-20)  # a touched total is never zero
        for index in range(count):
            row_total += totals[np.uint32(touched[index])]
        for index in range(count):
            target = np.uint32(touched[index])
            totals[target] = score = (totals[target] - row_total * shares[target]) * target_scales[target]
            scores[index] = score if score > 1e-12 else -np.inf
        row = neighbors[starts[source] : starts[source] + lengths[source]]
        if count:
            write_ranked(touched[:count], scores[:count], row)
        size, scale = starts[source], source_scales[source] / used_weight
        for neighbor in row:
            if neighbor >= 0:
                similarities[size] = totals[neighbor] * scale
                size += 1
        starts[source + 1] = size
        for index in range(count):
            totals[np.uint32(touched[index])] = 0
    return starts, neighbors[: starts[-1]], similarities[: starts[-1]]
