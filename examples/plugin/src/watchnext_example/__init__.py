from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, Field

from watchnext.checks.model.context import Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.model.context import FitContext
from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.model.retrieval.popularity import take_first_eligible
from watchnext.numerics.types import Array
from watchnext.settings.search_space import Range, SearchSpace


@dataclass(frozen=True)
class MostLiked(Retriever):
    """Proposes the videos with the highest share of likes."""

    like_rates: Array
    ranked_videos: Array

    class Settings(BaseModel):
        prior_events: float = Field(20, gt=0, description="Events without a like that are added to each video.")

    search_space: ClassVar[SearchSpace] = {"components.most_liked.prior_events": Range(1.0, 500.0)}

    @classmethod
    def fit(cls, context: FitContext, settings: Settings) -> Self:
        events, video_count = context.dataset.events, len(context.dataset.videos)
        liked = np.zeros(len(events)) if events.liked is None else events.liked
        event_counts = np.bincount(events.video, minlength=video_count)
        like_rates = np.bincount(events.video, liked, video_count) / (event_counts + settings.prior_events)
        order = np.argsort(-like_rates[context.eligible], kind="stable")
        return cls(like_rates.astype(np.float32), context.eligible[order])

    def retrieve(self, query: Query, k: int) -> Array:
        return take_first_eligible(query.eligibility, self.ranked_videos, k)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self.like_rates[video_indices]


@dataclass(frozen=True)
class TagCount(FeatureExtractor):
    tag_counts: Array

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls(np.diff(context.dataset.videos.tag_starts).astype(np.float32))

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        return {"tag_count": Column("video", self.tag_counts)}


class TopVideoShareSettings(BaseModel):
    max_share: float = Field(0.99, gt=0, le=1)


@model_check(settings_class=TopVideoShareSettings)
def check_top_video_share(context: ModelCheckContext, settings: TopVideoShareSettings) -> Finding:
    top20 = context.outcome.top20
    share = float(np.bincount(top20[top20 >= 0], minlength=1).max() / len(top20))
    return Finding(
        passed=share <= settings.max_share,
        figure=share,
        threshold=settings.max_share,
        detail=f"One video is in the top 20 of {share:.0%} of the users.",
        next_step="Check whether a feature favours that video.",
    )
