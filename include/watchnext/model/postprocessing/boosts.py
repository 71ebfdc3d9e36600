"""Editorial boosts. A factor divides a video's rank, so it means the same whatever the scale of the ranker's scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility
from watchnext.model.filters import compute_filter_mask
from watchnext.model.retrieval.popularity import take_first_eligible
from watchnext.numerics.kernels import gather, rank_rows
from watchnext.numerics.types import Array


@dataclass(frozen=True)
class Boosts:
    factors: Array  # per video, the product of the factors of the boosts that it matches
    outside_scores: Array  # per video, its factor over its rank outside a pool: the pool size plus its popularity rank
    promoted: Array  # the eligible videos that a boost lifts into the range of a pool, best first

    @classmethod
    def fit(cls, context: FitContext) -> Self | None:
        settings, videos = context.settings, context.by_popularity
        if not settings.rules.boosts:
            return None
        factors, outside_scores = np.ones(len(context.dataset.videos)), np.zeros(len(context.dataset.videos))
        for boost in settings.rules.boosts:
            factors[compute_filter_mask(context.dataset, [boost])] *= boost.factor
        factors = factors.clip(1e-30, 1e30)
        outside_scores[videos] = factors[videos] / (settings.candidates.pool_size + 1 + np.arange(len(videos)))
        promoted = videos[outside_scores[videos] * settings.candidates.pool_size > 1]
        promoted = promoted[np.argsort(-outside_scores[promoted], kind="stable")]
        return cls(factors.astype(np.float32), outside_scores.astype(np.float32), promoted)

    def reorder(self, ranked: Array, eligibility: Eligibility, size: int) -> Array:
        """`ranked`, users × videos, with up to `size` promoted videos. One that is in both appears twice."""
        promoted = take_first_eligible(eligibility, self.promoted, min(size, len(self.promoted)))
        ranks = np.arange(1, ranked.shape[1] + 1, dtype=np.float32)
        videos = np.hstack([ranked, promoted])
        scores = np.hstack([gather(self.factors, ranked) / ranks, gather(self.outside_scores, promoted)])
        return rank_rows(videos, np.where(videos >= 0, scores, np.float32(-np.inf)), videos.shape[1])
