"""Videos that are similar to a given one: watched by the same users beyond chance, and alike in content."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from watchnext.dataset.interactions import Events
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility
from watchnext.model.retrieval.base import Query
from watchnext.model.retrieval.generator import CandidateGenerator
from watchnext.numerics.kernels import gather, rank_rows
from watchnext.numerics.types import Array

SIMILAR_COUNT = 20  # per video, in the published table

_BEHAVIOR_RETRIEVER = "covisitation"
_CONTENT_RETRIEVERS = ("affinity", "embedding")
# Independent of the requested size, so that a longer answer starts with the published one.
_BEHAVIOR_CANDIDATES, _CONTENT_CANDIDATES = 60, 40
_TARGET_PRIOR_VIEWERS, _SEED_PRIOR_VIEWERS = 20, 50
_MAX_BEHAVIOR_WEIGHT = 2


@dataclass(frozen=True)
class VideoSimilarity:
    """The retrievers predict the next watch, and so favor popular and trending videos. This divides that out."""

    target_weights: Array  # per video
    behavior_weights: Array  # per seed, against 1 for each content retriever; it grows with the seed's viewers

    @classmethod
    def fit(cls, context: FitContext) -> Self:
        viewers = context.statistics.viewers
        target_weights = np.sqrt(viewers / context.trend) * (viewers + _TARGET_PRIOR_VIEWERS) ** -0.75
        behavior_weights = _MAX_BEHAVIOR_WEIGHT * viewers / (viewers + _SEED_PRIOR_VIEWERS)
        return cls(target_weights.astype(np.float32), behavior_weights.astype(np.float32))

    def find_similar(
        self, generator: CandidateGenerator, seeds: Array, viewers: UserBatch, eligibility: Eligibility, size: int
    ) -> Array:
        """Seeds × `size`, padded with -1 where too few videos are related. A series is its first episode.

        Row i of `viewers` and of `eligibility` only limits what may be listed for seed i.
        """
        count, order = len(seeds), generator.eligibility.policy.series_order
        seeds = (seeds if order is None else order.first_episodes[seeds]).astype(np.int32)
        times = np.full(count, generator.eligibility.cutoff)
        events = Events(np.arange(count, dtype=np.int32), seeds, times, np.ones(count, bool))
        query = Query(replace(viewers, starts=np.arange(count + 1), events=events), eligibility)
        behavior = generator.retrievers.get(_BEHAVIOR_RETRIEVER)
        contents = [generator.retrievers[name] for name in _CONTENT_RETRIEVERS if name in generator.retrievers]
        contents = [retriever for retriever in contents if retriever.has_input]
        proposals = [retriever.retrieve(query, _CONTENT_CANDIDATES) for retriever in contents]
        proposals += [behavior.retrieve(query, _BEHAVIOR_CANDIDATES)] if behavior else []
        videos = np.sort(np.hstack([np.full((count, 1), -1, np.int32), *proposals]), axis=1)
        videos[(np.diff(videos, axis=1, prepend=-1) == 0) | (videos == seeds[:, None])] = -1
        is_candidate, scores = eligibility.compute_mask(videos), np.zeros(videos.shape, np.float32)
        for retriever in contents:
            scores += _scale_to_maximum(retriever.score_pairs(query, videos), is_candidate)
        if behavior:
            lifts = behavior.score_pairs(query, videos) * gather(self.target_weights, videos)
            scores += self.behavior_weights[seeds, None] * _scale_to_maximum(lifts, is_candidate)
        return rank_rows(videos, np.where(scores > 0, scores, np.float32(-np.inf)), size)


def _scale_to_maximum(scores: Array, is_candidate: Array) -> Array:
    scores = np.where(is_candidate, np.maximum(scores, 0), np.float32(0))
    return scores / np.maximum(scores.max(axis=1, keepdims=True), np.float32(1e-30))
