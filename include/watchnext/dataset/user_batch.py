"""A batch of users with everything that a model may know about them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from propcache.api import cached_property

from watchnext.dataset.interactions import Dataset, Events, count_events_before
from watchnext.numerics.kernels import kernel
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array

SHORT, MEDIUM, LONG = range(3)  # the columns of History.weights
_DECAY_FACTORS = 0.5 ** (1 / np.array([3.0, 20.0, 500.0]))  # half-lives in distinct videos, back from the latest
UNQUALIFIED_STRENGTH = 0.4


def concatenate_ranges(starts: Array, stops: Array) -> Array:
    """`range(start, stop)` for each pair, joined."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)


class History(NamedTuple):
    """Each user's distinct videos, latest first. User u has entries starts[u]:starts[u + 1]."""

    starts: Array
    videos: Array
    last_events: Array  # index of the user's latest event on the video
    strengths: Array  # 0 after a dislike, else 1 after a qualified watch, else UNQUALIFIED_STRENGTH
    weights: Array  # entries × 3: the strength, decayed by position

    def split_entries(self, video_indices: Array) -> tuple["History", Array]:
        """For one user: each entry as a history of its own, and the user's row of `video_indices` repeated for each."""
        return self._replace(starts=np.arange(len(self.videos) + 1)), np.tile(video_indices, (len(self.videos), 1))


@dataclass(frozen=True)
class UserBatch:
    hashes: Array  # uint64 per user
    attributes: Array  # int32, users × the dataset's attributes; -1 is missing
    starts: Array  # user u has events starts[u]:starts[u + 1], oldest first
    events: Events
    video_count: int

    def __len__(self) -> int:
        return len(self.hashes)

    @staticmethod
    def from_indices(dataset: Dataset, users: Array, cutoff: int | None = None) -> "UserBatch":
        """With an earlier `cutoff`, the users' events and attributes as they were then."""
        source, firsts, stops = dataset.histories
        first, stop, table = firsts[users], stops[users], dataset.users
        if cutoff is not None and cutoff < dataset.cutoff:
            stop, table = first + count_events_before(first, stop, source.ts, cutoff), table.select_at(cutoff)
        attributes = np.empty((len(users), len(table.attributes)), np.int32)
        for column, attribute in enumerate(table.attributes.values()):
            attributes[:, column] = attribute.codes[users]
        starts = np.concatenate([[0], np.cumsum(stop - first)])
        events = source.take(concatenate_ranges(first, stop))
        return UserBatch(table.hashes[users], attributes, starts, events, len(dataset.videos))

    @staticmethod
    def create_anonymous(dataset: Dataset) -> "UserBatch":
        """One user with no history and no attributes, whose list is the fallback."""
        attributes = np.full((1, len(dataset.users.attributes)), -1, np.int32)
        events = dataset.histories.events.take(np.arange(0))
        return UserBatch(np.zeros(1, np.uint64), attributes, np.zeros(2, np.int64), events, len(dataset.videos))

    @cached_property
    def counts(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    @cached_property
    def rows(self) -> Array:
        """Each event's user, as a row of this batch."""
        return np.repeat(np.arange(len(self)), self.counts)

    @cached_property
    def history(self) -> History:
        events, scratch = self.events, get_index_scratch(self.video_count)
        disliked = np.zeros(len(events), bool) if events.disliked is None else events.disliked
        return History(*_build_history(self.starts, events.video, events.qualified, disliked, scratch))

    def get_history(self, user_index: int) -> Array:
        """The distinct videos of one user, latest first."""
        return self.history.videos[self.history.starts[user_index] : self.history.starts[user_index + 1]]

    def take(self, rows: Array) -> "UserBatch":
        starts = np.concatenate([[0], np.cumsum(self.counts[rows])])
        events = self.events.take(concatenate_ranges(self.starts[rows], self.starts[rows + 1]))
        return UserBatch(self.hashes[rows], self.attributes[rows], starts, events, self.video_count)

    def filter_events(self, mask: Array) -> "UserBatch":
        """The same users with only the events where `mask` is true."""
        starts = np.concatenate([[0], np.cumsum(mask)])[self.starts]
        return UserBatch(self.hashes, self.attributes, starts, self.events.take(np.flatnonzero(mask)), self.video_count)

    def sum_per_user(self, event_values: Array) -> Array:
        return np.bincount(self.rows, event_values, len(self))


@kernel
def _build_history(
    starts: Array, videos: Array, qualified: Array, disliked: Array, entry_of: Array
) -> tuple[Array, ...]:
    out_starts, out_videos = np.zeros(len(starts), np.int64), np.empty(len(videos), np.int32)
    last_events, strengths = np.empty(len(videos), np.int64), np.empty(len(videos), np.float32)
    weights, size = np.empty((len(videos), 3), np.float32), 0
    for user in range(len(starts) - 1):
        for event in range(starts[user + 1] - 1, starts[user] - 1, -1):
            video = videos[event]
            if entry_of[video] < 0:
                entry_of[video], out_videos[size], last_events[size] = size, video, event
                strengths[size] = UNQUALIFIED_STRENGTH
                size += 1
            if disliked[event]:
                strengths[entry_of[video]] = 0
            elif qualified[event] and strengths[entry_of[video]] > 0:
                strengths[entry_of[video]] = 1
        short = medium = long = 1.0
        for entry in range(out_starts[user], size):
            entry_of[out_videos[entry]], strength = -1, strengths[entry]
            weights[entry, 0], weights[entry, 1], weights[entry, 2] = (
                strength * short,
                strength * medium,
                strength * long,
            )
            # The floors keep the products of these weights out of the slow subnormal range.
            short, medium = max(short * _DECAY_FACTORS[0], 1e-9), max(medium * _DECAY_FACTORS[1], 1e-9)
            long = max(long * _DECAY_FACTORS[2], 0.1)
        out_starts[user + 1] = size
    return out_starts, out_videos[:size], last_events[:size], strengths[:size], weights[:size]
