"""The videos that users went on to watch: the labels of training and of the holdout."""

from dataclasses import dataclass, replace

import numpy as np

from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch, concatenate_ranges
from watchnext.numerics.kernels import kernel, sample
from watchnext.numerics.types import Array


@dataclass(frozen=True)
class GroundTruth:
    """Per user, the distinct videos with a qualified watch in a window that the exclusion policy allows listing."""

    users: Array  # ascending; each has at least one video
    starts: Array
    videos: Array  # ascending within a user
    excluded_share: float = 0  # of the window's distinct (user, video) watches, removed by the policy
    first_episodes: Array | None = None  # of SeriesOrder; a watch of any episode makes its series relevant
    gains: Array | None = None  # for each of `videos`, under an objective other than `watches`

    @classmethod
    def from_window(
        cls, dataset: Dataset, start: int, end: int, policy: ExclusionPolicy, max_users: int | None = None
    ) -> "GroundTruth":
        """With `max_users`, for a sample of the users who watched anything in [start, end)."""
        active = find_active_users(dataset, start, end)
        users = sample(active, dataset.users.hashes, max_users or len(active), end)
        return cls.from_users(dataset, users, start, end, policy)

    @classmethod
    def from_users(cls, dataset: Dataset, users: Array, start: int, end: int, policy: ExclusionPolicy) -> "GroundTruth":
        """For those of the ascending `users` who have a label in [start, end). Copies all their events."""
        batch, video_count = UserBatch.from_indices(dataset, users), len(dataset.videos)
        pairs = batch.rows * video_count + batch.events.video
        watched = np.unique(pairs[dataset.find_labels(batch.events, start, end)])
        excluded = np.sort(_find_excluded_pairs(batch, pairs, start, policy))
        kept = watched[np.searchsorted(excluded, watched, "left") == np.searchsorted(excluded, watched, "right")]
        rows, first = np.unique(kept // video_count, return_index=True)
        videos, excluded_share = (
            (kept % video_count).astype(np.int32),
            1 - len(kept) / len(watched) if len(watched) else 0,
        )
        first_episodes = None if policy.series_order is None else policy.series_order.first_episodes
        return cls(users[rows].astype(np.int32), np.append(first, len(kept)), videos, excluded_share, first_episodes)

    def __len__(self) -> int:
        return len(self.users)

    @property
    def counts(self) -> Array:
        return np.diff(self.starts)

    def take(self, rows: Array) -> "GroundTruth":
        first, stop = self.starts[rows], self.starts[rows + 1]
        starts = np.concatenate([[0], np.cumsum(stop - first)])
        entries = concatenate_ranges(first, stop)
        gains = None if self.gains is None else self.gains[entries]
        return replace(self, users=self.users[rows], starts=starts, videos=self.videos[entries], gains=gains)

    def to_gains(self, video_indices: Array) -> Array:
        """As `to_relevance_mask`, with each relevant video's gain in place of true. Without `gains`, that mask."""
        mask = self.to_relevance_mask(video_indices)
        if self.gains is None:
            return mask
        videos = self.map_to_series(video_indices[mask])
        pairs = np.repeat(np.arange(len(self)), self.counts) << 32 | self.videos
        gains = np.zeros(mask.shape, np.float32)
        gains[mask] = self.gains[np.searchsorted(pairs, np.nonzero(mask)[0] << 32 | videos)]
        return gains

    def to_relevance_mask(self, video_indices: Array) -> Array:
        """For users × videos, true where the user watched the video. Padding (-1) is false.

        Of several episodes of one series in a row of `video_indices`, only the first can be true.
        """
        videos = np.ascontiguousarray(self.map_to_series(video_indices), np.int32)
        return _find_relevant(self.starts, self.videos, videos, self.first_episodes is not None)

    def map_to_series(self, video_indices: Array) -> Array:
        """Replaces each episode with the first of its series, as in `videos`. Padding (-1) stays."""
        if self.first_episodes is None:
            return video_indices
        return np.where(video_indices >= 0, self.first_episodes[video_indices], np.int32(-1))


def _find_excluded_pairs(batch: UserBatch, pairs: Array, start: int, policy: ExclusionPolicy) -> Array:
    """`pairs` holds each event's row * video count + video."""
    is_earlier = batch.events.ts < start
    excluded = pairs[is_earlier & policy.get_excluding_events(batch.events, start)]
    if policy.series_order is None or not (progress := policy.find_progress(batch.filter_events(is_earlier), start)):
        return excluded
    series_pairs = (
        np.repeat(np.arange(len(batch)), np.diff(progress.starts)) * batch.video_count + progress.first_episodes
    )
    return np.concatenate([excluded, series_pairs[progress.next_episodes < 0]])


def find_active_users(dataset: Dataset, start: int, end: int) -> Array:
    """The users with a qualified watch in [start, end)."""
    is_active = _has_watch(dataset.starts, dataset.events.ts, dataset.events.qualified, start, end)
    dataset.events.release_pages()
    return np.flatnonzero(is_active)


@kernel
def _has_watch(starts: Array, ts: Array, qualified: Array, start: int, end: int) -> Array:
    mask = np.zeros(len(starts) - 1, np.bool_)
    for user in range(len(mask)):
        for event in range(starts[user + 1] - 1, starts[user] - 1, -1):
            if ts[event] < start or mask[user]:
                break
            mask[user] = qualified[event] and ts[event] < end
    return mask


@kernel
def _find_relevant(starts: Array, videos: Array, video_indices: Array, counts_once: bool) -> Array:
    mask, is_used = np.zeros(video_indices.shape, np.bool_), np.zeros(len(videos), np.bool_)
    for user in range(len(mask)):
        for column in range(video_indices.shape[1]):
            low, high, video = starts[user], starts[user + 1] - 1, video_indices[user, column]
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if videos[middle] < video else (low, middle)
            if low == high and videos[low] == video and not is_used[low]:
                mask[user, column], is_used[low] = True, counts_once
    return mask
