"""Named rows. They reuse the scores of the main list's pool, so a row costs no further pass of the ranker."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility, EligibilityRules, mark_excluded
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.model.retrieval.popularity import take_first_eligible
from watchnext.model.similarity import VideoSimilarity
from watchnext.numerics.kernels import kernel, rank_rows
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array
from watchnext.settings.catalogue import RowSettings

_FILL_CANDIDATES = 4  # per position of a row


class RowLists(NamedTuple):
    seeds: Array  # per user, the watched video behind a because-you-watched row; otherwise -1
    videos: Array  # users × the row's size, padded with -1


@dataclass(frozen=True)
class Row:
    size: int
    because_you_watched: int
    eligibility: EligibilityRules  # the feed's rules and the row's filters
    by_popularity: Array  # the videos that the row may hold for some user
    fill_retriever: str

    @classmethod
    def fit(cls, context: FitContext, settings: RowSettings) -> Self:
        eligibility = EligibilityRules.fit(context, settings.filters)
        videos = context.by_popularity[eligibility.video_classes[context.by_popularity] > 0]
        return cls(settings.size, settings.because_you_watched, eligibility, videos, context.settings.candidates.fill)

    def build_lists(self, batch: CandidateBatch, ranked: Array, similarity: VideoSimilarity) -> RowLists:
        """`ranked` is the batch's pool, best first."""
        exclusions = batch.query.memoize(batch.generator.eligibility.find_exclusions)
        eligibility, seeds = self.eligibility.apply(batch.users, exclusions), np.full(len(ranked), -1, np.int32)
        if self.because_you_watched:
            seeds = _find_seeds(batch, self.because_you_watched)
            videos = similarity.find_similar(batch.generator, seeds.clip(0), batch.users, eligibility, self.size)
            videos[seeds < 0] = -1
        else:
            videos = self._select_videos(batch, ranked, eligibility)
        return RowLists(seeds, exclusions.select_episodes(videos, batch.users.video_count))

    def _select_videos(self, batch: CandidateBatch, ranked: Array, eligibility: Eligibility) -> Array:
        """The pool's videos first, then the row's popular ones in the order of the fill retriever's scores."""
        marks = get_index_scratch(batch.users.video_count)
        videos = _take_distinct_eligible(ranked, eligibility, self.size, marks)
        if (is_full := videos[:, -1] >= 0).all():
            return videos
        candidates = take_first_eligible(eligibility, self.by_popularity, _FILL_CANDIDATES * self.size)
        candidates[is_full] = -1
        scores = np.where(candidates >= 0, batch.score(self.fill_retriever, candidates), np.float32(-np.inf))
        videos = np.hstack([videos, rank_rows(candidates, scores, self.size)])
        return _take_distinct_eligible(videos, eligibility, self.size, marks)


def drop_skips(users: UserBatch) -> UserBatch:
    """So that the latest event on a series names an episode that the user watched. Dislikes are kept."""
    events = users.events
    return users.filter_events(events.qualified if events.disliked is None else events.qualified | events.disliked)


def _find_seeds(batch: CandidateBatch, position: int) -> Array:
    """Each user's latest qualified watch at `position` 1, and so on; -1 if there are fewer.

    A series counts once. A disliked video is left out, as is one that the user may no longer be shown.
    """
    users, eligibility = batch.query.memoize(drop_skips), batch.query.eligibility
    history = users.history
    videos = users.events.watched_video[history.last_events]
    rows = np.repeat(np.arange(len(users)), np.diff(history.starts))
    classes = batch.generator.eligibility.episode_classes[videos]
    entries = np.flatnonzero((history.strengths == 1) & eligibility.allowed[eligibility.user_classes[rows], classes])
    bounds = np.searchsorted(entries, history.starts)
    has_seed, seeds = np.diff(bounds) >= position, np.full(len(users), -1, np.int32)
    seeds[has_seed] = videos[entries[bounds[:-1][has_seed] + position - 1]]
    return seeds


@kernel
def _take_distinct_eligible(candidates: Array, eligibility: Eligibility, size: int, marks: Array) -> Array:
    out, classes = np.full((len(candidates), size), -1, np.int32), eligibility.video_classes
    for user in range(len(out)):
        allowed, count = eligibility.allowed[eligibility.user_classes[user]], 0
        mark_excluded(eligibility, user, marks, 0)
        for video in candidates[user]:
            if video >= 0 and allowed[classes[video]] and marks[video] < 0:
                out[user, count], marks[video] = video, 0
                count += 1
                if count == size:
                    break
        mark_excluded(eligibility, user, marks, -1)
        for video in out[user, :count]:
            marks[video] = -1
    return out
