"""The retrievers' scores as features, raw and relative to the best in the user's pool."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from watchnext.model.context import FitContext
from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import gather, kernel
from watchnext.numerics.scratch import get_score_scratch
from watchnext.numerics.types import Array


@dataclass(frozen=True)
class RetrieverScores(FeatureExtractor):
    """The scores of `retrievers`. A subclass that names a plugin's retriever makes it a feature."""

    # Suffixes of `score_variants`. Each feature costs time per pair, so a variant that adds nothing is left out.
    raw: ClassVar[tuple[str, ...]] = ("",)
    relative: ClassVar[tuple[str, ...]] = ("",)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        features: dict[str, Array] = {}
        pool = batch.merged[0]
        for name in self.retrievers:
            scores, in_pool = batch.score_variants(name, video_indices), batch.score_variants(name, pool)
            features |= {f"{name}{suffix}": scores[suffix] for suffix in self.raw}
            for suffix in self.relative:
                features[f"{name}{suffix}_relative"] = _divide_by_maximum(scores[suffix], in_pool[suffix], pool)
        return {name: Column("pair", values) for name, values in features.items()}


class CovisitationScores(RetrieverScores):
    retrievers = ("covisitation",)
    relative = ("_short", "_long")


class SequenceScores(RetrieverScores):
    retrievers = ("sequence",)
    raw = ("_short",)


class EaseScores(RetrieverScores):
    retrievers = ("ease",)
    raw = ("_long",)
    relative = ("", "_short", "_long")


class FactorizationScores(RetrieverScores):
    retrievers = ("factorization",)
    raw = ("_trending",)
    relative = ("", "_trending")


class MachineScores(RetrieverScores):
    retrievers = ("fm",)


@dataclass(frozen=True)
class WatchRatioScore(FeatureExtractor):
    retrievers: ClassVar[tuple[str, ...]] = ("watch_ratio",)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        return {"watch_ratio": Column("video", batch.generator.retrievers["watch_ratio"].scores)}


@dataclass(frozen=True)
class ExposureScores(FeatureExtractor):
    log_popularity_forecast: Array

    retrievers: ClassVar[tuple[str, ...]] = ("exposure",)

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls(context.log_popularity_forecast.astype(np.float32))

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        scores = batch.score("exposure", video_indices)
        lift = scores - gather(self.log_popularity_forecast, video_indices)
        return {"prior": Column("pair", scores), "lift": Column("pair", lift)}


@dataclass(frozen=True)
class ContentAffinity(FeatureExtractor):
    """How much of the user's history has this video's tags, uploader or title words."""

    retrievers: ClassVar[tuple[str, ...]] = ("affinity",)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        scores = batch.generator.retrievers["affinity"].score_fields(batch.query, video_indices)
        return {name: Column("pair", values) for name, values in scores.items()}


@dataclass(frozen=True)
class Repeats(FeatureExtractor):
    """How often and how recently the user has watched this very video. Empty where repeats are never listed."""

    retrievers: ClassVar[tuple[str, ...]] = ("own_history",)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        if not batch.generator.eligibility.policy.allows_repeats:
            return {}
        scores, pool = batch.score_variants("own_history", video_indices), batch.merged[0]
        relative = _divide_by_maximum(scores[""], batch.score("own_history", pool), pool)
        return {
            f"repeats{suffix}": Column("pair", values) for suffix, values in {**scores, "_relative": relative}.items()
        }


@dataclass(frozen=True)
class MergedRank(FeatureExtractor):
    """The sum of reciprocal ranks by which the pool was chosen; 0 outside the pool."""

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        pool, scores = batch.merged
        if video_indices is not pool:
            scores = _look_up(pool, scores, video_indices, get_score_scratch(batch.users.video_count))
        return {"merged_score": Column("pair", scores)}


@kernel
def _divide_by_maximum(scores: Array, pool_scores: Array, pool: Array) -> Array:
    out = np.empty_like(scores)
    for user in range(len(scores)):
        # Positive floats order like their bits, and only an integer maximum vectorises.
        maximum_bits = np.int32(0)
        for column in range(pool.shape[1]):
            is_counted = (pool[user, column] >= 0) & (pool_scores[user, column] > 0)
            maximum_bits = max(
                maximum_bits, np.float32(pool_scores[user, column]).view(np.int32) if is_counted else np.int32(0)
            )
        maximum = np.int32(maximum_bits).view(np.float32)
        scale = np.float32(1) / maximum if maximum > 1e-30 else np.float32(0)
        for column in range(scores.shape[1]):
            out[user, column] = scores[user, column] * scale
    return out


@kernel
def _look_up(pool: Array, pool_scores: Array, video_indices: Array, score_of: Array) -> Array:
    out = np.zeros(video_indices.shape, np.float32)
    for user in range(len(pool)):
        for column, video in enumerate(pool[user]):
            if video >= 0:
                score_of[video] = pool_scores[user, column]
        for column, video in enumerate(video_indices[user]):
            out[user, column] = score_of[max(video, 0)]
        for video in pool[user]:
            score_of[max(video, 0)] = 0
    return out
