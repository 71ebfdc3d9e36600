"""Features of a video alone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from propcache.api import cached_property

from watchnext.dataset.interactions import Categories
from watchnext.model.context import FitContext
from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column, hash_categories
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.model.statistics import NOW, RECENT, STEADY
from watchnext.numerics.types import Array

_SHARE_FLOOR = 1e-5


@dataclass(frozen=True)
class VideoFeatures(FeatureExtractor):
    """A subclass gives a value per video. A name that starts with `category.` is categorical."""

    values: dict[str, Array]

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls({name: values.astype(np.float32) for name, values in cls.compute_values(context).items()})

    @classmethod
    def compute_values(cls, context: FitContext) -> dict[str, Array]:
        raise NotImplementedError

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        return self._columns

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return {name: Column("video", values, name.startswith("category.")) for name, values in self.values.items()}


class Popularity(VideoFeatures):
    @classmethod
    def compute_values(cls, context: FitContext) -> dict[str, Array]:
        statistics = context.statistics
        shown, watched = np.log(statistics.shown + _SHARE_FLOOR), np.log(statistics.watched + _SHARE_FLOOR)
        return {
            "popularity": context.log_popularity_forecast,
            "watched_now": watched[:, NOW],
            "watched_recent": watched[:, RECENT],
            "watched_steady": watched[:, STEADY],
            "shown_latest": shown[:, -1],
            "shown_recent": shown[:, RECENT],
            "trend_short": shown[:, NOW] - shown[:, RECENT],
            "trend_long": shown[:, RECENT] - shown[:, STEADY],
            "trend_all_time": np.log(context.trend),
            "watched_by_newcomers": np.log(statistics.newcomer_share + _SHARE_FLOOR),
            "watched_by_returning": np.log(statistics.returning_share + _SHARE_FLOOR),
            "seen_share": -np.log1p(-statistics.seen_share),
        }


class Quality(VideoFeatures):
    @classmethod
    def compute_values(cls, context: FitContext) -> dict[str, Array]:
        return {"qualified_rate": context.statistics.qualified_rate}


class Reactions(VideoFeatures):
    """Off by default: trees use these rates to identify a video, and overfit to its labels."""

    @classmethod
    def compute_values(cls, context: FitContext) -> dict[str, Array]:
        return {name: getattr(context.statistics, name) for name in ("like_rate", "dislike_rate", "completion")}


class Freshness(VideoFeatures):
    @classmethod
    def compute_values(cls, context: FitContext) -> dict[str, Array]:
        return {"age_days": context.age_days}


class Catalogue(VideoFeatures):
    """The columns named in `features.video_columns`. They hold today's values, whatever the cutoff."""

    @classmethod
    def compute_values(cls, context: FitContext) -> dict[str, Array]:
        values = {}
        for name in context.settings.features.video_columns:
            column = context.dataset.videos.columns.get(name)
            if isinstance(column, Categories):
                values[f"category.{name}"] = hash_categories(column)[column.codes]
            elif column is not None:
                values[f"video.{name}"] = column
        return values
