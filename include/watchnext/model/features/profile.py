"""How a video compares with the user's usual video: in popularity, in age when watched, and in duration."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from watchnext.dataset.interactions import DAY
from watchnext.dataset.user_batch import LONG, MEDIUM, History
from watchnext.model.context import FitContext
from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import gather, kernel
from watchnext.numerics.types import Array


@dataclass(frozen=True)
class Profile(FeatureExtractor):
    """Separates users who follow hits and new releases from those who browse the tail and the back catalogue."""

    log_viewer_share: Array  # per video, as are the next two
    age_days: Array
    log_age_days: Array
    cutoff: int

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        shares = np.log((context.statistics.viewers + 1) / (context.active_user_count + 1)).astype(np.float32)
        age_days = context.age_days.clip(0).astype(np.float32)
        return cls(shares, age_days, np.log1p(age_days), context.dataset.cutoff)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        history = batch.users.history
        days_ago = ((self.cutoff - batch.users.events.ts[history.last_events]) / DAY).astype(np.float32)
        log_age_when_watched = np.log1p(np.maximum(self.age_days[history.videos] - days_ago, 0))
        usual_share = _average(history, MEDIUM, self.log_viewer_share[history.videos])
        usual_age = _average(history, MEDIUM, log_age_when_watched)
        return {
            "user_mainstream": Column("user", usual_share),
            "user_video_age": Column("user", usual_age),
            "popularity_gap": Column("pair", gather(self.log_viewer_share, video_indices) - usual_share[:, None]),
            "age_gap": Column("pair", gather(self.log_age_days, video_indices) - usual_age[:, None]),
        }


@dataclass(frozen=True)
class DurationFit(FeatureExtractor):
    log_seconds: Array  # per video

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        seconds = context.dataset.videos.duration_seconds
        return cls(np.log(np.where(seconds > 0, seconds, np.nan)).astype(np.float32))

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        history = batch.users.history
        watched = np.where(history.strengths == 1, self.log_seconds[history.videos], np.float32(np.nan))
        gap = gather(self.log_seconds, video_indices) - _average(history, LONG, watched)[:, None]
        return {"log_duration": Column("video", self.log_seconds), "duration_gap": Column("pair", gap)}


@kernel
def _average(history: History, decay: int, values: Array) -> Array:
    """Per user, the weighted mean of the history entries' `values` that are not NaN; NaN if there are none."""
    out = np.empty(len(history.starts) - 1, np.float32)
    for user in range(len(out)):
        total = weight = 0.0
        for entry in range(history.starts[user], history.starts[user + 1]):
            if not np.isnan(values[entry]):
                total += history.weights[entry, decay] * values[entry]
                weight += history.weights[entry, decay]
        out[user] = total / weight
    return out
