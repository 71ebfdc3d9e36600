"""What a component is fitted on: the events before one cutoff, and what several components derive from them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from propcache.api import cached_property

from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.interactions import DAY, Dataset
from watchnext.model.filters import compute_filter_mask
from watchnext.model.statistics import STEADY, VideoStatistics
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings

Result = TypeVar("Result")

_TREND_PRIOR_VIEWERS = 5


@dataclass(frozen=True)
class FitContext:
    dataset: Dataset  # holds no event at or after its cutoff
    settings: ModelSettings
    load_fold_factors: Callable[[], list[dict[str, Array]]]  # each fold's fit at this cutoff
    is_for_training: bool = False  # the fit only builds training rows, and makes no list
    data_shares: dict[str, float] = field(default_factory=dict)  # by each fit that samples: the share of events used
    _shared: dict[Any, Any] = field(default_factory=dict)
    _shared_lock: Any = field(default_factory=threading.RLock)

    @cached_property
    def statistics(self) -> VideoStatistics:
        return VideoStatistics.compute(self.dataset, self.settings.horizon, self.exclusion_policy.mode == "none")

    @cached_property
    def log_popularity_forecast(self) -> Array:
        return self.statistics.compute_log_forecast()

    @cached_property
    def trend(self) -> Array:
        """Forecast over all-time popularity. A model fitted on old events knows taste, but not what is current."""
        viewers = self.statistics.viewers + _TREND_PRIOR_VIEWERS
        forecast = np.exp(self.log_popularity_forecast) + 0.05 / max(self.statistics.volume[STEADY], 1)
        return forecast / viewers * self.statistics.viewers.sum().clip(1)

    @cached_property
    def is_listable(self) -> Array:
        """True for the videos that exist, are published, are neither removed nor excluded, and pass `rules.filters`."""
        videos, cutoff = self.dataset.videos, self.dataset.cutoff
        exists = videos.in_catalogue | ~np.isnan(self.statistics.first_seen)
        is_available = ~videos.excluded & ~(videos.published_at >= cutoff) & ~(videos.removed_at <= cutoff)
        return exists & is_available & compute_filter_mask(self.dataset, self.settings.rules.filters)

    @cached_property
    def is_eligible(self) -> Array:
        """True for the videos that retrievers may propose. A series with a listable episode is its first episode."""
        if (order := self.dataset.videos.series_order) is None:
            return self.is_listable
        return np.bincount(order.first_episodes[self.is_listable], minlength=len(self.is_listable)) > 0

    @cached_property
    def eligible(self) -> Array:
        return np.flatnonzero(self.is_eligible).astype(np.int32)

    @cached_property
    def by_popularity(self) -> Array:
        return self.eligible[np.argsort(-self.log_popularity_forecast[self.eligible], kind="stable")]

    @cached_property
    def age_days(self) -> Array:
        """Since publication, or since the first event where that is unknown; NaN with neither."""
        published = self.dataset.videos.published_at
        return (self.dataset.cutoff - np.where(np.isnan(published), self.statistics.first_seen, published)) / DAY

    @cached_property
    def exclusion_policy(self) -> ExclusionPolicy:
        return ExclusionPolicy.from_settings(self.dataset, self.settings.rules)

    @cached_property
    def active_user_count(self) -> int:
        return int(np.count_nonzero(np.diff(self.dataset.starts)))

    def get_shared(self, build: Callable[["FitContext"], Result]) -> Result:
        """`build(self)`, computed once for all components."""
        with self._shared_lock:  # retrievers are fitted concurrently
            if build not in self._shared:
                self._shared[build] = build(self)
        return self._shared[build]
