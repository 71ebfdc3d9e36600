"""Which of a user's events exclude their video from that user's list. Retrieval and the metric share this rule."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from watchnext.dataset.interactions import DAY, Dataset, Events
from watchnext.dataset.series import SeriesOrder, SeriesProgress
from watchnext.dataset.user_batch import UserBatch
from watchnext.numerics.kernels import kernel
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array
from watchnext.settings.model import RuleSettings


class Exclusions(NamedTuple):
    """User u's history excludes videos[starts[u]:starts[u + 1]], none of which is a series."""

    starts: Array
    videos: Array
    progress: SeriesProgress | None  # None if the catalogue has no series

    def select_episodes(self, lists: Array, video_count: int) -> Array:
        """`lists`, users × videos, with each series replaced by the user's next episode."""
        return (
            lists if self.progress is None else _select_episodes(lists, self.progress, get_index_scratch(video_count))
        )


@dataclass(frozen=True)
class ExclusionPolicy:
    mode: str = "all"  # rules.exclude_seen
    cooldown_seconds: int = 0  # 0: an exclusion never expires
    rewatchable: Array | None = None  # bool per video; None if no video is
    series_order: SeriesOrder | None = None

    @classmethod
    def from_settings(cls, dataset: Dataset, rules: RuleSettings) -> "ExclusionPolicy":
        flags = dataset.videos.rewatchable
        rewatchable = flags == 1 if flags is not None and (flags == 1).any() else None
        return cls(rules.exclude_seen, round(rules.seen_cooldown_days * DAY), rewatchable, dataset.videos.series_order)

    @property
    def allows_repeats(self) -> bool:
        """Continuing a series is a repeat, since all its episodes have one index."""
        is_partial = self.rewatchable is not None or self.series_order is not None
        return self.mode != "all" or self.cooldown_seconds > 0 or is_partial

    def get_excluding_events(self, events: Events, cutoff: int) -> Array:
        """A mask over `events`, for lists made at `cutoff`. False on an episode, for which `find_progress` decides."""
        mask = self._apply_mode(events, cutoff)
        return mask if self.series_order is None else mask & (self.series_order.ordinals[events.video] < 0)

    def find_exclusions(self, users: UserBatch, cutoff: int) -> Exclusions:
        excluding = (
            users.filter_events(self.get_excluding_events(users.events, cutoff)) if self.allows_repeats else users
        )
        return Exclusions(excluding.history.starts, excluding.history.videos, self.find_progress(users, cutoff))

    def find_progress(self, users: UserBatch, cutoff: int) -> SeriesProgress | None:
        """The next episode follows the furthest qualified watch, and is the first if there is none.

        There is no next episode if an event on it excludes it, or if the latest event on the series is a dislike.
        """
        order, events = self.series_order, users.events
        if order is None:
            return None
        disliked = np.zeros(len(events), bool) if events.disliked is None else events.disliked
        columns = events.video, events.watched_video, events.qualified, disliked, self._apply_mode(events, cutoff)
        scratch = get_index_scratch(users.video_count)
        return SeriesProgress(*_find_progress(users.starts, columns, order.ordinals, order.next_episodes, scratch))

    def _apply_mode(self, events: Events, cutoff: int) -> Array:
        """A dislike always excludes."""
        mask = events.qualified.copy() if self.mode == "qualified" else np.full(len(events), self.mode == "all")
        if self.cooldown_seconds:
            mask &= events.ts >= cutoff - self.cooldown_seconds
        if self.rewatchable is not None:
            mask &= ~self.rewatchable[events.watched_video]
        return mask if events.disliked is None else mask | events.disliked


@kernel
def _find_progress(
    starts: Array, columns: tuple[Array, ...], ordinals: Array, next_episodes: Array, entry_of: Array
) -> tuple[Array, Array, Array]:
    videos, episodes, qualified, disliked, is_excluding = columns
    out_starts, size = np.zeros(len(starts), np.int64), 0
    out_series, out_episodes = np.empty(len(videos), np.int32), np.empty(len(videos), np.int32)
    furthest, last_events = np.empty(len(videos), np.int32), np.empty(len(videos), np.int64)
    for user in range(len(starts) - 1):
        for event in range(starts[user], starts[user + 1]):
            series, episode = videos[event], episodes[event]
            if ordinals[episode] < 0:
                continue
            if entry_of[series] < 0:
                entry_of[series], out_series[size], out_episodes[size], furthest[size] = size, series, series, -1
                size += 1
            entry = entry_of[series]
            last_events[entry] = event
            if qualified[event] and ordinals[episode] > furthest[entry]:
                furthest[entry], out_episodes[entry] = ordinals[episode], next_episodes[episode]
        for event in range(starts[user], starts[user + 1]):
            entry = entry_of[videos[event]]
            if entry >= 0 and is_excluding[event] and out_episodes[entry] == episodes[event]:
                out_episodes[entry] = -1
        for entry in range(out_starts[user], size):
            entry_of[out_series[entry]] = -1
            if disliked[last_events[entry]]:
                out_episodes[entry] = -1
        out_starts[user + 1] = size
    return out_starts, out_series[:size], out_episodes[:size]


@kernel
def _select_episodes(lists: Array, progress: SeriesProgress, episode_of: Array) -> Array:
    out = lists.copy()
    for user in range(len(lists)):
        for entry in range(progress.starts[user], progress.starts[user + 1]):
            episode_of[progress.first_episodes[entry]] = progress.next_episodes[entry]
        for column, video in enumerate(lists[user]):
            if video >= 0 and episode_of[video] >= 0:
                out[user, column] = episode_of[video]
        for entry in range(progress.starts[user], progress.starts[user + 1]):
            episode_of[progress.first_episodes[entry]] = -1
    return out
