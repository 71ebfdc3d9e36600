"""The order of episodes. Models treat a series as one video, which has the index of its first episode."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from watchnext.numerics.types import Array


@dataclass(frozen=True)
class SeriesOrder:
    """Each array has an int32 per video."""

    first_episodes: Array  # the video itself if it is not an episode
    next_episodes: Array  # -1 for a last episode, and for a video that is not an episode
    ordinals: Array  # ascending within a series, and equal for equal numbers; -1 if the video is not an episode

    @classmethod
    def create(cls, series_codes: Array, season_numbers: Array | None, episode_numbers: Array) -> Self | None:
        """An episode has both a series and an episode number; a missing season is 1. None without any episode."""
        videos = np.flatnonzero((series_codes >= 0) & ~np.isnan(episode_numbers))
        if not len(videos):
            return None
        seasons = np.ones(len(videos)) if season_numbers is None else np.nan_to_num(season_numbers[videos], nan=1)
        keys = np.array([episode_numbers[videos], seasons, series_codes[videos]])
        order = np.lexsort(keys)
        videos, differences = videos[order], np.diff(keys[:, order], prepend=np.nan) != 0
        is_first, is_new_number = differences[2], differences.any(axis=0)
        first_episodes = np.arange(len(series_codes), dtype=np.int32)
        next_episodes, ordinals = np.full((2, len(series_codes)), -1, np.int32)
        first_episodes[videos] = videos[is_first][np.cumsum(is_first) - 1]
        ordinals[videos] = np.cumsum(is_new_number) - 1
        next_episodes[videos] = np.append(np.where(is_first, -1, videos)[is_new_number], -1)[ordinals[videos] + 1]
        return cls(first_episodes, next_episodes, ordinals)


class SeriesProgress(NamedTuple):
    """The series on which each user of a batch has an event. User u has entries starts[u]:starts[u + 1]."""

    starts: Array
    first_episodes: Array
    next_episodes: Array  # what a list may hold of the series; -1 is nothing
