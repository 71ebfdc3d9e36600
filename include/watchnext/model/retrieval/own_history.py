"""A user's own videos, for feeds whose exclusion policy allows repeats. Also the own-history baseline."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from watchnext.dataset.interactions import DAY
from watchnext.dataset.user_batch import UNQUALIFIED_STRENGTH, History, UserBatch
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility
from watchnext.model.retrieval.base import Query, Retriever, write_top_eligible
from watchnext.numerics.kernels import kernel
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array

_HALF_LIVES = np.array([1.5, 0.25, 8.0])  # in horizons
_VARIANTS = ("", "_short", "_long", "_days", "_qualified_rate", "_liked", "_recency")
_SAME_DAY_STRENGTH = 0.3  # returning on another day says more than a replay within one


@dataclass(frozen=True, eq=False)
class OwnHistoryRetriever(Retriever):
    cutoff: int
    horizon: int

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls(context.dataset.cutoff, context.settings.horizon)

    def retrieve(self, query: Query, k: int) -> Array:
        scores, marks = query.memoize(self._summarize)[:, 0].copy(), get_index_scratch(query.users.video_count)
        return _retrieve(query.users.history, scores, query.eligibility, k, marks)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self.score_variants(query, video_indices)[""]

    def score_variants(self, query: Query, video_indices: Array) -> dict[str, Array]:
        scratch = get_index_scratch(query.users.video_count)
        values = _look_up(query.users.history, query.memoize(self._summarize), video_indices, scratch)
        return dict(zip(_VARIANTS, values, strict=True))

    def _summarize(self, users: UserBatch) -> Array:
        events, scratch = users.events, get_index_scratch(users.video_count)
        ages = np.maximum(self.cutoff - events.ts, 0)
        columns = users.starts, events.video, ages, events.qualified, events.liked
        return _summarize_events(users.history, *columns, self.horizon, scratch)


@kernel
def _summarize_events(
    history: History,
    starts: Array,
    videos: Array,
    ages: Array,
    qualified: Array,
    liked: Array | None,
    horizon: int,
    entry_of: Array,
) -> Array:
    """History entries × _VARIANTS."""
    out = np.zeros((len(history.videos), len(_VARIANTS)), np.float32)
    counts, last_days = np.zeros(len(out), np.int32), np.full(len(out), -1)
    for user in range(len(starts) - 1):
        for entry in range(history.starts[user], history.starts[user + 1]):
            entry_of[history.videos[entry]] = entry
        for event in range(starts[user], starts[user + 1]):
            entry, age, day = entry_of[videos[event]], ages[event] / horizon, (ages[event] - 1) // DAY + 1
            is_new_day = day != last_days[entry]
            strength = (1 if qualified[event] else UNQUALIFIED_STRENGTH) * (1 if is_new_day else _SAME_DAY_STRENGTH)
            for scale in range(3):
                out[entry, scale] += strength * np.exp2(-min(age / _HALF_LIVES[scale], 60))
            out[entry, 3] += is_new_day
            out[entry, 4] += qualified[event]
            if liked is not None and liked[event]:
                out[entry, 5] = 1
            out[entry, 6], last_days[entry] = 1 / (1 + age), day
            counts[entry] += 1
        for entry in range(history.starts[user], history.starts[user + 1]):
            entry_of[history.videos[entry]] = -1
            out[entry, 4] /= counts[entry] + 1
    return out


@kernel
def _retrieve(history: History, scores: Array, eligibility: Eligibility, k: int, marks: Array) -> Array:
    out = np.full((len(history.starts) - 1, k), -1, np.int32)
    for user in range(len(out)):
        first, stop = history.starts[user], history.starts[user + 1]
        write_top_eligible(eligibility, user, history.videos[first:stop], scores[first:stop], marks, out[user])
    return out


@kernel
def _look_up(history: History, values: Array, video_indices: Array, entry_of: Array) -> Array:
    out = np.zeros((values.shape[1], *video_indices.shape), np.float32)
    for user in range(len(video_indices)):
        for entry in range(history.starts[user], history.starts[user + 1]):
            entry_of[history.videos[entry]] = entry
        for column, video in enumerate(video_indices[user]):
            if video >= 0 and entry_of[video] >= 0:
                for variant in range(len(out)):
                    out[variant, user, column] = values[entry_of[video], variant]
        for entry in range(history.starts[user], history.starts[user + 1]):
            entry_of[history.videos[entry]] = -1
    return out
