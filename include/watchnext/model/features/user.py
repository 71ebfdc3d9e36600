"""Features of a user alone. They matter in how they switch other features on and off."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from watchnext.dataset.interactions import DAY, HOUR
from watchnext.model.context import FitContext
from watchnext.model.encoding import parse_numeric_attribute
from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column, hash_categories
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import kernel
from watchnext.numerics.types import Array

_ACTIVITY_FEATURES = ("user_events", "user_idle_days", "user_qualified_rate", "user_recent_events", "user_tenure_days")


@dataclass(frozen=True)
class Activity(FeatureExtractor):
    cutoff: int
    horizon: int

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls(context.dataset.cutoff, context.settings.horizon)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        events = batch.users.events
        values = _summarize_activity(batch.users.starts, events.ts, events.qualified, self.cutoff, self.horizon)
        return {name: Column("user", row) for name, row in zip(_ACTIVITY_FEATURES, values, strict=True)}


@kernel
def _summarize_activity(starts: Array, ts: Array, qualified: Array, cutoff: int, horizon: int) -> Array:
    out = np.empty((len(_ACTIVITY_FEATURES), len(starts) - 1), np.float32)
    for user in range(len(starts) - 1):
        first, stop, watch_count, recent_count = starts[user], starts[user + 1], 0, 0
        for event in range(first, stop):
            watch_count += qualified[event]
            recent_count += ts[event] >= cutoff - horizon
        out[0, user] = stop - first
        out[1, user] = max(cutoff - ts[stop - 1], 0) / DAY if stop > first else np.nan
        out[2, user] = (watch_count + 0.5) / (stop - first + 1)
        out[3, user] = recent_count
        out[4, user] = max(cutoff - ts[first], 0) / DAY if stop > first else np.nan
    return out


@dataclass(frozen=True)
class Attributes(FeatureExtractor):
    values: dict[str, Array]  # per attribute, in the dataset's order: the feature for each code, and last for missing

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        values = {}
        for name, attribute in context.dataset.users.attributes.items():
            numbers = parse_numeric_attribute(attribute)
            if numbers is None:
                values[f"user_category.{name}"] = hash_categories(attribute)
            else:
                values[f"user.{name}"] = np.append(numbers, np.nan).astype(np.float32)
        return cls(values)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        return {
            name: Column(
                "user", values[batch.users.attributes[:, index]], categorical=name.startswith("user_category.")
            )
            for index, (name, values) in enumerate(self.values.items())
        }


@dataclass(frozen=True)
class Engagement(FeatureExtractor):
    """What a user has done so far, as raw counts. The neural ranker divides them to get its own rates."""

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        users, events = batch.users, batch.users.events
        # Capped, or one player left running overnight would outweigh all the rest.
        seconds = None if events.watch_seconds is None else np.nan_to_num(events.watch_seconds).clip(0, HOUR)
        counted = {
            "user_watches": events.qualified,
            "user_likes": events.liked,
            "user_dislikes": events.disliked,
            "user_watch_seconds": seconds,
        }
        return {
            name: Column("user", users.sum_per_user(values).astype(np.float32))
            for name, values in counted.items()
            if values is not None
        }
