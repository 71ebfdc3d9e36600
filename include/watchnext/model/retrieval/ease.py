"""EASE (Steck, 2019): a ridge regression of each video on the others, solved in closed form and then pruned."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field
from scipy.linalg import lapack

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.retrieval.item_to_item import ItemToItemRetriever, compute_half_life, compute_neighbor_count
from watchnext.model.sampling import UserSampler
from watchnext.numerics.kernels import kernel, write_ranked
from watchnext.numerics.types import Array
from watchnext.settings.section import Section

_BASE_EVENT_BUDGET = 2_500_000
_MAX_USER_VIDEOS = 1000  # latest first; a user's cost is the square of this
_USERS_PER_BATCH = 10_000


@dataclass(frozen=True, eq=False)
class EaseRetriever(ItemToItemRetriever):
    class Settings(Section):
        max_videos: int | None = Field(
            None,
            ge=2,
            le=30_000,
            description="Most watched videos to solve for; by default 1,000 to 4,000, by log size.",
        )
        regularization: float = Field(500, gt=0, description="L2 penalty on the weights.")
        half_life: float = Field(
            24, gt=0, description="Age, in horizons, at which an event weighs half; at least the median age."
        )
        neighbors: int | None = Field(
            None,
            ge=1,
            le=30_000,
            description="Weights kept per watched video; by default 300, down to 150 on a large log.",
        )

    @classmethod
    def fit(cls, context: FitContext, settings: Settings) -> Self:
        dataset, recent_events = context.dataset, context.statistics.events
        size = settings.max_videos or int(np.clip(len(dataset.events) // 250, 1000, 4000))
        videos = np.argsort(-recent_events, kind="stable")[:size]
        videos = np.sort(videos[context.statistics.viewers[videos] > 1]).astype(np.int32)
        lengths = np.zeros(len(dataset.videos) + 1, np.int64)
        if len(videos) < 2:
            return cls(lengths, np.empty(0, np.int32), np.empty(0, np.float32))
        gram = _compute_gram(context, videos, compute_half_life(context, settings.half_life))
        gram.flat[:: len(videos) + 1] += settings.regularization
        # The transpose is in LAPACK's column order, so both steps work in place, on the upper triangle of `gram`.
        factor, _ = lapack.spotrf(gram.T, lower=True, clean=False, overwrite_a=True)
        precision = lapack.spotri(factor, lower=True, overwrite_c=True)[0].T
        scales = np.sqrt(context.trend[videos]) * context.is_eligible[videos] / -precision.diagonal()
        columns, weights = _prune(
            precision,
            scales.astype(np.float32),
            min(settings.neighbors or compute_neighbor_count(context, 300), len(videos)),
        )
        lengths[videos + 1] = (columns >= 0).sum(axis=1)
        return cls(np.cumsum(lengths), videos[columns[columns >= 0]], weights[columns >= 0])


def _compute_gram(context: FitContext, videos: Array, half_life: float) -> Array:
    """The upper triangle of X'X, where X is users × `videos`, weighted by strength and recency."""
    dataset, sampler = context.dataset, UserSampler.create(context.dataset, context.settings, context.dataset.cutoff)
    users, context.data_shares["ease"] = sampler.sample(
        sampler.compute_budget(_BASE_EVENT_BUDGET), 2, 10 * _MAX_USER_VIDEOS
    )
    column_of = np.full(len(dataset.videos), -1, np.int32)
    column_of[videos] = np.arange(len(videos))
    gram, users = np.zeros((len(videos), len(videos)), np.float32), np.sort(users)
    for start in range(0, len(users), _USERS_PER_BATCH):
        batch = UserBatch.from_indices(dataset, users[start : start + _USERS_PER_BATCH])
        history = batch.history
        ages = (dataset.cutoff - batch.events.ts[history.last_events]) / context.settings.horizon
        values = (history.strengths * np.maximum(np.exp2(-ages / half_life), 0.01) ** 0.5).astype(np.float32)
        _add_outer_products(history.starts, column_of[history.videos], values, gram)
    return gram


@kernel
def _add_outer_products(starts: Array, columns: Array, values: Array, gram: Array) -> None:
    for user in range(len(starts) - 1):
        entries = starts[user] + np.flatnonzero(columns[starts[user] : starts[user + 1]] >= 0)[:_MAX_USER_VIDEOS]
        entries = entries[np.argsort(columns[entries])]
        own_columns, own_values = columns[entries].astype(np.uint32), values[entries]
        for first in range(len(entries)):
            row, value = gram[own_columns[first]], own_values[first]
            for second in range(np.uint64(first), np.uint64(len(entries))):
                row[own_columns[second]] += value * own_values[second]


@kernel
def _prune(precision: Array, scales: Array, count: int) -> tuple[Array, Array]:
    """Each row's `count` weights of largest magnitude, as columns padded with -1 and their values."""
    size = len(precision)
    for block in range(0, size, 64):  # mirrors the upper triangle, in blocks that stay in cache
        for row in range(block, size):
            for column in range(block, min(block + 64, row)):
                precision[row, column] = precision[column, row]
    columns, weights = np.full((size, count), -1, np.int32), np.zeros((size, count), np.float32)
    indices, magnitudes = np.arange(size).astype(np.int32), np.empty(size, np.float32)
    for row in range(size):
        for column in range(size):
            magnitude = abs(precision[row, column] * scales[column])
            magnitudes[column] = magnitude if magnitude > 0 and column != row else -np.inf
        write_ranked(indices, magnitudes, columns[row])
        for index, column in enumerate(columns[row]):
            weights[row, index] = precision[row, column] * scales[column]
    return columns, weights
