"""Out-of-fold matrix factorization: each pair is scored by the one fit that never saw it."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from watchnext.dataset.user_batch import History, UserBatch
from watchnext.model.context import FitContext
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.retrieval.factorization.folds import (
    MAX_HISTORY,
    MIN_HISTORY,
    assign_folds,
    get_fold,
    select_visible,
)
from watchnext.model.retrieval.vector_index import VectorIndex
from watchnext.numerics.kernels import gather, rank_rows, reducing_kernel
from watchnext.numerics.prefetch import prefetch
from watchnext.numerics.types import Array, Scalar
from watchnext.settings.factorization import FactorizationSettings

_SOLVER_STEPS = 3
_TREND_POWER = 0.5
_PREFETCHED_VIDEOS = 200  # more would evict the first from the cache


@dataclass(frozen=True, eq=False)
class OutOfFoldRetriever(Retriever):
    factors: Array  # rows × folds × factors, whitened; the last row is zeros
    row_of: Array  # per video; -1 if no fold has fitted it
    video_hashes: Array
    confidence: float
    trend_scales: Array  # per video
    index: VectorIndex  # of fold 0, which finds the videos that each pair's own fold then scores

    Settings: ClassVar[type] = FactorizationSettings
    needs_history: ClassVar[bool] = True

    @classmethod
    def fit(cls, context: FitContext, settings: FactorizationSettings) -> Self:
        folds, row_of = context.load_fold_factors(), np.full(len(context.dataset.videos), -1, np.int32)
        fitted = np.unique(np.concatenate([fold["videos"] for fold in folds]))
        row_of[fitted] = np.arange(len(fitted))
        factors = np.zeros((len(fitted) + 1, len(folds), folds[0]["factors"].shape[1]), np.float32)
        for index, fold in enumerate(folds):
            factors[row_of[fold["videos"]], index] = fold["factors"]
        context.data_shares["factorization"] = float(folds[0]["data_share"])
        scales, videos = (context.trend**_TREND_POWER).astype(np.float32), context.by_popularity
        videos = videos[row_of[videos] >= 0]
        vectors = factors[row_of[videos], 0] * scales[videos, None]
        search = VectorIndex.build(context, videos, vectors, np.zeros(len(videos)))
        return cls(factors, row_of, context.dataset.videos.hashes, settings.confidence, scales, search)

    def retrieve(self, query: Query, k: int) -> Array:
        vectors = np.ascontiguousarray(query.memoize(self._fold_in)[:, 0])
        limits = query.compute_limits(k) * (vectors[:, 0] != 0)
        videos = self.index.search(vectors, query.eligibility, k + k // 4, limits + limits // 4)
        scores = self.score_variants(query, videos)["_trending"]
        return rank_rows(videos, np.where(scores > 0, scores, np.float32(-np.inf)), k)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        vectors, hashes = query.memoize(self._fold_in), (query.users.hashes, self.video_hashes)
        return _score_pairs(vectors, self.factors, self.row_of, *hashes, video_indices)

    def score_variants(self, query: Query, video_indices: Array) -> dict[str, Array]:
        scores = self.score_pairs(query, video_indices)
        return {"": scores, "_trending": scores * gather(self.trend_scales, video_indices)}

    def _fold_in(self, users: UserBatch) -> Array:
        hashes = users.hashes, self.video_hashes
        return _fold_in(users.history, self.factors, self.row_of, *hashes, np.float32(self.confidence))


@reducing_kernel
def _score_pairs(
    vectors: Array, factors: Array, row_of: Array, user_hashes: Array, video_hashes: Array, video_indices: Array
) -> Array:
    out = np.zeros(video_indices.shape, np.float32)
    for user in range(len(out)):
        for column in range(video_indices.shape[1] if vectors[user, :, 0].any() else 0):
            video = video_indices[user, column]
            if video >= 0 and row_of[video] >= 0:
                fold, row = get_fold(user_hashes[user], video_hashes[video], factors.shape[1]), np.uint32(row_of[video])
                total = np.float32(0)
                for k in range(factors.shape[2]):
                    total += vectors[user, fold, k] * factors[row, fold, k]
                out[user, column] = total
    return out


@reducing_kernel
def _fold_in(
    history: History, factors: Array, row_of: Array, user_hashes: Array, video_hashes: Array, confidence: Scalar
) -> Array:
    """Users × folds × factors: for each fold, the ALS user step on the other folds' pairs."""
    _, fold_count, width = factors.shape
    out, work = np.zeros((len(user_hashes), fold_count, width), np.float32), np.empty((3, width), np.float32)
    videos, confidences = np.empty(MAX_HISTORY, np.int32), np.empty(MAX_HISTORY, np.float32)
    watched = np.empty((min(MAX_HISTORY, len(history.videos)), width), np.float32)
    for user in range(len(out)):
        first, stop = history.starts[user], history.starts[user + 1]
        if stop - first < MIN_HISTORY:
            continue
        folds = assign_folds(user_hashes[user], history.videos[first:stop], video_hashes, fold_count)
        entries = history.videos[first:stop], history.strengths[first:stop], folds
        for video in history.videos[first : min(stop, first + _PREFETCHED_VIDEOS)]:
            for offset in range(0, fold_count * width, 16):
                prefetch(factors, np.int64(row_of[video]) * fold_count * width + offset)
        for fold in range(fold_count):
            count = select_visible(entries, fold, confidence, videos, confidences)
            for entry in range(count):
                row = row_of[videos[entry]]
                for k in range(width):
                    watched[entry, k] = factors[row, fold, k]
            if count:
                _solve_user(watched[:count], confidences, out[user, fold], work)
    return out


@reducing_kernel
def _dot(left: Array, right: Array) -> Scalar:
    total = np.float32(0)
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@reducing_kernel
def _solve_user(watched: Array, confidences: Array, vector: Array, work: Array) -> None:
    """Conjugate gradients from a zero `vector`. Whitening makes the all-pairs term the identity."""
    residual, direction, product = work[0], work[1], work[2]
    width = len(vector)
    residual[:] = 0
    for entry in range(len(watched)):
        for k in range(width):
            residual[k] += confidences[entry] * watched[entry, k]
    for k in range(width):
        direction[k] = residual[k]
    norm = _dot(residual, residual)
    tolerance = norm * np.float32(1e-4)
    for _ in range(min(len(watched), _SOLVER_STEPS)):
        if norm <= tolerance:
            break
        for k in range(width):
            product[k] = direction[k]
        for entry in range(len(watched)):
            score = np.float32(0)
            for k in range(width):
                score += watched[entry, k] * direction[k]
            score *= confidences[entry] - np.float32(1)
            for k in range(width):
                product[k] += score * watched[entry, k]
        step = norm / _dot(direction, product)
        for k in range(width):
            vector[k] += step * direction[k]
            residual[k] -= step * product[k]
        norm, previous = _dot(residual, residual), norm
        for k in range(width):
            direction[k] = residual[k] + norm / previous * direction[k]
