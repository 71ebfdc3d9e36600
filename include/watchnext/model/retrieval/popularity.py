"""Retrievers that rank videos the same way for every user."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from watchnext.dataset.interactions import DAY
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility, mark_excluded
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.statistics import NOW, RECENT, STEADY
from watchnext.numerics.kernels import gather, kernel
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array


@dataclass(frozen=True)
class NonPersonalizedRetriever(Retriever):
    scores: Array  # per video
    order: Array  # the eligible videos with a score other than zero, best first

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        scores = cls.score_videos(context).astype(np.float32)
        scored = context.eligible[scores[context.eligible] != 0]
        return cls(scores, scored[np.argsort(-scores[scored], kind="stable")])

    @classmethod
    def score_videos(cls, context: FitContext) -> Array:
        raise NotImplementedError

    def retrieve(self, query: Query, k: int) -> Array:
        return take_first_eligible(query.eligibility, self.order, k)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return gather(self.scores, video_indices)


class RecentPopularityRetriever(NonPersonalizedRetriever):
    """Qualified watches with a half-life of half a horizon. Also the popularity baseline."""

    half_life_index: ClassVar[int] = RECENT

    @classmethod
    def score_videos(cls, context: FitContext) -> Array:
        return context.statistics.watched[:, cls.half_life_index]


class CurrentPopularityRetriever(RecentPopularityRetriever):
    half_life_index = NOW


class SteadyPopularityRetriever(RecentPopularityRetriever):
    half_life_index = STEADY


class NewcomerPopularityRetriever(NonPersonalizedRetriever):
    """What users watch in their first horizon, which is often the back catalogue. Proposes to users with no history."""

    @classmethod
    def score_videos(cls, context: FitContext) -> Array:
        return context.statistics.newcomer_share

    def retrieve(self, query: Query, k: int) -> Array:
        videos = super().retrieve(query, k)
        videos[query.users.counts > 0] = -1
        return videos


class NewUploadRetriever(NonPersonalizedRetriever):
    @classmethod
    def score_videos(cls, context: FitContext) -> Array:
        age_seconds = context.dataset.cutoff - context.dataset.videos.published_at
        is_fresh = age_seconds <= context.settings.rules.fresh_days * DAY
        return np.where(is_fresh, np.exp(context.log_popularity_forecast), 0)


def take_first_eligible(eligibility: Eligibility, order: Array, k: int) -> Array:
    """Users × k: the first videos of `order` that each user may be shown."""
    return _take_first_eligible(eligibility, order, k, get_index_scratch(len(eligibility.video_classes)))


@kernel
def _take_first_eligible(eligibility: Eligibility, order: Array, k: int, marks: Array) -> Array:
    out, classes = np.full((len(eligibility.user_classes), k), -1, np.int32), eligibility.video_classes
    for user in range(len(out)):
        allowed, count = eligibility.allowed[eligibility.user_classes[user]], 0
        mark_excluded(eligibility, user, marks, 0)
        for video in order:
            if count == k:
                break
            if marks[video] < 0 and allowed[classes[video]]:
                out[user, count] = video
                count += 1
        mark_excluded(eligibility, user, marks, -1)
    return out
