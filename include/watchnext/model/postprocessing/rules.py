"""The last stage: turns scored candidates into lists, under the boosts, the caps and the quota of fresh videos."""

from dataclasses import dataclass

import numpy as np

from watchnext.dataset.user_batch import concatenate_ranges
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility, mark_excluded
from watchnext.model.postprocessing.boosts import Boosts
from watchnext.model.postprocessing.exploration import Exploration
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import kernel, rank_rows
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array

_MAX_CAPPED_SCAN = 50_000  # popular videos tried per user, under a cap that the pool alone cannot satisfy


@dataclass(frozen=True)
class ListRules:
    size: int
    fresh_share: float
    is_fresh: Array  # per video
    fresh_by_popularity: Array
    starts: Array  # video v counts against counters[starts[v]:starts[v + 1]]
    counters: Array
    caps: Array  # per counter
    boosts: Boosts | None
    has_series: bool
    exploration: Exploration | None

    @classmethod
    def fit(cls, context: FitContext) -> "ListRules":
        settings, videos, eligible = context.settings.rules, context.dataset.videos, context.eligible
        first, stop = videos.tag_starts[eligible], videos.tag_starts[eligible + 1]
        owners = np.concatenate([np.repeat(eligible, stop - first), eligible])
        keys = np.concatenate([videos.tags[concatenate_ranges(first, stop)], videos.uploader.codes[eligible]])
        is_uploader = np.arange(len(keys)) >= len(keys) - len(eligible)
        caps = np.where(is_uploader, settings.max_per_uploader, settings.max_per_tag)
        rows = np.flatnonzero((keys >= 0) & (caps > 0))
        rows = rows[np.argsort(owners[rows], kind="stable")]
        _, first_use, counters = np.unique((2 * keys + is_uploader)[rows], return_index=True, return_inverse=True)
        starts, is_fresh = (
            np.searchsorted(owners[rows], np.arange(len(videos) + 1)),
            context.age_days <= settings.fresh_days,
        )
        fresh = is_fresh, context.by_popularity[is_fresh[context.by_popularity]]
        capped, has_series = (starts, counters, caps[rows][first_use]), videos.series_order is not None
        return cls(
            context.settings.list_size,
            settings.fresh_share,
            *fresh,
            *capped,
            Boosts.fit(context),
            has_series,
            Exploration.fit(context),
        )

    @property
    def is_active(self) -> bool:
        """Whether the top 20 of a list can differ from the order of the scores."""
        explores_top = self.exploration and self.exploration.ranks[0] <= 20
        return bool(len(self.caps) or self.fresh_share or self.boosts or explores_top)

    def rank_pool(self, batch: CandidateBatch, video_indices: Array, scores: Array) -> Array:
        """All scored videos, best first, after the boosts. A boosted video can appear twice."""
        ranked = rank_rows(video_indices, scores, video_indices.shape[1])
        return self.boosts.reorder(ranked, batch.query.eligibility, self.size) if self.boosts else ranked

    def build_lists(self, batch: CandidateBatch, video_indices: Array, scores: Array) -> Array:
        """Users × list size: videos, best first, padded with -1 where a user has nothing more to be shown."""
        lists = self._select_videos(batch, video_indices, scores)
        if self.exploration:  # into finished lists, whose ranks no cap will shift
            lists = self._enforce_rules(batch, self.exploration.insert_videos(batch, lists))
        if not self.has_series:
            return lists
        exclusions = batch.query.memoize(batch.generator.eligibility.find_exclusions)
        return exclusions.select_episodes(lists, batch.users.video_count)

    def _select_videos(self, batch: CandidateBatch, video_indices: Array, scores: Array) -> Array:
        """A series is still its first episode here."""
        ranked = (
            self.rank_pool(batch, video_indices, scores)
            if self.is_active
            else rank_rows(video_indices, scores, self.size)
        )
        if not self.is_active and ranked[:, -1].min(initial=0) >= 0:
            return ranked
        return self._enforce_rules(batch, ranked)

    def _enforce_rules(self, batch: CandidateBatch, ranked: Array) -> Array:
        fillers = batch.generator.by_popularity[: _MAX_CAPPED_SCAN if len(self.caps) else None]
        return _apply_rules(
            ranked,
            fillers,
            batch.query.eligibility,
            (self.starts, self.counters, self.caps),
            (self.is_fresh, self.fresh_by_popularity, float(self.fresh_share)),
            self.size,
            get_index_scratch(batch.users.video_count),
        )


@kernel
def _apply_rules(
    ranked: Array,
    fillers: Array,
    eligibility: Eligibility,
    capped: tuple[Array, Array, Array],
    freshness: tuple[Array, Array, float],
    size: int,
    marks: Array,
) -> Array:
    """Take the ranked videos in order, then the popular ones, skipping what a rule forbids."""
    (starts, counters, caps), (is_fresh, fresh_fillers, fresh_share) = capped, freshness
    out, used, width = np.full((len(ranked), size), -1, np.int32), np.zeros(len(caps), np.int32), ranked.shape[1]
    for user in range(len(ranked)):
        allowed = eligibility.allowed[eligibility.user_classes[user]]
        mark_excluded(eligibility, user, marks, 0)
        count = fresh_count = next_any = next_fresh = 0
        while count < size and next_any < width + len(fillers):
            needs_fresh = fresh_count + 1 <= fresh_share * (count + 1) + 1e-9 and next_fresh < width + len(
                fresh_fillers
            )
            index = next_fresh if needs_fresh else next_any
            next_fresh, next_any = next_fresh + needs_fresh, next_any + (not needs_fresh)
            if index < width:
                video = ranked[user, index]
            else:
                video = fresh_fillers[index - width] if needs_fresh else fillers[index - width]
            if video < 0 or marks[video] >= 0 or (needs_fresh and not is_fresh[video]):
                continue
            has_room = allowed[eligibility.video_classes[video]]
            for entry in range(starts[video], starts[video + 1]):
                has_room &= used[counters[entry]] < caps[counters[entry]]
            if has_room:
                for entry in range(starts[video], starts[video + 1]):
                    used[counters[entry]] += 1
                out[user, count], marks[video] = video, 0
                count, fresh_count = count + 1, fresh_count + is_fresh[video]
        mark_excluded(eligibility, user, marks, -1)
        for video in out[user, :count]:
            marks[video] = -1
            for entry in range(starts[video], starts[video + 1]):
                used[counters[entry]] = 0
    return out
