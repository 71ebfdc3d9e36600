"""Merges the retrievers' results into one pool per user, by reciprocal rank."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from propcache.api import cached_property

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.components import RETRIEVERS, get_component_settings
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility, EligibilityRules, mark_excluded
from watchnext.model.objective import compute_objective_scores
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.numerics.kernels import gather, kernel, write_ranked
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.scratch import get_index_scratch, get_score_scratch
from watchnext.numerics.types import Array
from watchnext.settings.neural import HeadWeights

_RANK_OFFSET = 60
_OBJECTIVE_RECALL_SCALE = 3  # under an objective, the pool is chosen from this many times more proposals
_HALF_DEPTH_EVENTS = 25  # with this many events, the ranks of a retriever that needs a history count double
_MIN_LIMIT = 20  # so that each retriever's own NDCG@20 can be measured on its proposals
_MAX_RANK_IN_POOLS = 2  # a proposal whose rank, divided by its depth, is past this many pool sizes is not needed


@dataclass(frozen=True)
class CandidateGenerator:
    """The retrievers as fitted at one cutoff."""

    eligibility: EligibilityRules
    by_popularity: Array  # every eligible video
    pool_size: int
    quotas: dict[str, int]  # the number of videos that each retriever proposes
    retrievers: dict[str, Any] = field(metadata={"kinds": RETRIEVERS})
    objective_scores: Array | None = None  # per video, what the objective adds to a ranker's score

    @classmethod
    def fit(cls, context: FitContext, names: Iterable[str]) -> "CandidateGenerator":
        """Those of `names` that have no quota propose nothing, but a feature or a ranker reads their scores."""
        settings = context.settings.candidates
        quotas = {name: quota for name, quota in sorted(settings.quotas.items()) if quota}
        quotas[settings.fill] = settings.pool_size
        if not context.exclusion_policy.allows_repeats:
            quotas.pop("own_history", None)
        names, by_popularity = list(names), context.by_popularity  # computed once, before the threads start
        retrievers = dict(zip(names, parallel_map(lambda name: fit_retriever(name, context), names), strict=True))
        for name in sorted(context.data_shares):  # so that the stored order does not depend on timing
            context.data_shares[name] = context.data_shares.pop(name)
        quotas = {name: quotas[name] for name in quotas if retrievers[name].has_input or name == settings.fill}
        return cls(
            EligibilityRules.fit(context),
            by_popularity,
            settings.pool_size,
            quotas,
            retrievers,
            compute_objective_scores(context),
        )


def fit_retriever(name: str, context: FitContext) -> Retriever:
    return RETRIEVERS[name].fit(context, get_component_settings(name, RETRIEVERS[name], context.settings))


class CandidateBatch:
    """One batch of users at one cutoff. Each result is computed once, on first use."""

    def __init__(
        self, generator: CandidateGenerator, users: UserBatch, head_weights: HeadWeights | None = None
    ) -> None:
        self.generator, self.users, self.head_weights = generator, users, head_weights
        self.query = Query(users, generator.eligibility.apply(users))
        self._results: dict[Any, Any] = {}  # shared with the copies that `with_pool` makes

    @property
    def proposals(self) -> dict[str, Array]:
        """By retriever, users × its quota."""
        if "proposals" not in self._results:
            self._results["proposals"] = self._retrieve(self._recall_scale)
        return self._results["proposals"]

    @property
    def merged(self) -> tuple[Array, Array]:
        """Users × pool size: the videos, best first and padded with -1, and their sums of reciprocal ranks."""
        if "merged" not in self._results:
            self._results["merged"] = self._merge_pool()
        return self._results["merged"]

    @cached_property
    def pool(self) -> Array:
        """What a ranker scores."""
        return self.merged[0]

    def retrieve_recall(self, size: int) -> Array:
        """A pool of `size` videos, with every quota scaled to match, for a coarse stage to cut."""
        if (key := ("recall", size)) not in self._results:
            self._results[key] = self._merge(self._retrieve(size / self.generator.pool_size), size)[0]
        return self._results[key]

    def with_pool(self, video_indices: Array) -> "CandidateBatch":
        """The same users with other videos to score. No feature of a pair changes with them."""
        other = copy(self)
        other.pool = video_indices
        return other

    def score(self, retriever: str, video_indices: Array) -> Array:
        return self.score_variants(retriever, video_indices)[""]

    def score_variants(self, retriever: str, video_indices: Array) -> dict[str, Array]:
        score = self.generator.retrievers[retriever].score_variants
        if "merged" not in self._results or video_indices is not self.merged[0]:
            return score(self.query, video_indices)
        if (key := ("scores", retriever)) not in self._results:
            self._results[key] = score(self.query, video_indices)
        return self._results[key]

    def score_objective(self, video_indices: Array, share: float = 1) -> dict[str, Array]:
        """The objective's term of a score, by name. Empty for the objective `watches`."""
        scores = self.generator.objective_scores
        return {} if scores is None else {"objective_term": np.float32(share) * gather(scores, video_indices)}

    @property
    def _recall_scale(self) -> int:
        return 1 if self.generator.objective_scores is None else _OBJECTIVE_RECALL_SCALE

    @cached_property
    def _history_depths(self) -> Array:
        return self.users.counts / (self.users.counts + _HALF_DEPTH_EVENTS)

    def _merge_pool(self) -> tuple[Array, Array]:
        size = self.generator.pool_size
        videos, scores = self._merge(self.proposals, self._recall_scale * size)
        if (objective_scores := self.generator.objective_scores) is None:
            return videos, scores
        weighted = scores * np.exp(gather(objective_scores, videos))
        columns = np.argsort(np.where(videos >= 0, -weighted, np.inf), axis=1, kind="stable")[:, :size]
        return np.take_along_axis(videos, columns, 1), np.take_along_axis(scores, columns, 1)

    def _retrieve(self, scale: float) -> dict[str, Array]:
        retrievers, quotas = self.generator.retrievers, self.generator.quotas
        limits = np.ceil(self._history_depths * (_MAX_RANK_IN_POOLS * self.generator.pool_size * scale))
        limited = replace(self.query, limits=np.maximum(limits, _MIN_LIMIT).astype(np.int64))
        return {
            name: retrievers[name].retrieve(
                limited if retrievers[name].needs_history else self.query, round(quota * scale)
            )
            for name, quota in quotas.items()
        }

    def _merge(self, proposals: dict[str, Array], size: int) -> tuple[Array, Array]:
        needs_history = [self.generator.retrievers[name].needs_history for name in proposals]
        depths = np.where(needs_history, self._history_depths[:, None], 1)
        return merge_proposals(self.query, list(proposals.values()), size, depths)


def merge_proposals(
    query: Query, proposals: list[Array], size: int, depths: Array | None = None
) -> tuple[Array, Array]:
    """Users × `size`: the videos with the largest sums of reciprocal ranks, and those sums.

    Ranks are divided by `depths`, users × proposals, which is 1 by default. So an uncertain retriever places fewer
    videos in the pool, but still its best ones.
    """
    depths = np.ones((len(query), len(proposals))) if depths is None else depths
    starts, count = np.cumsum([0, *(videos.shape[1] for videos in proposals)]), query.users.video_count
    videos, scratch = (
        np.concatenate(proposals, axis=1, dtype=np.int32),
        (get_score_scratch(count), get_index_scratch(count)),
    )
    return _merge(videos, starts, depths.astype(np.float32), query.eligibility, size, *scratch)


@kernel
def _merge(
    proposals: Array, starts: Array, depths: Array, eligibility: Eligibility, size: int, totals: Array, marks: Array
) -> tuple[Array, Array]:
    """Eligibility is enforced here, whatever a retriever returned."""
    pool, pool_scores = np.full((len(proposals), size), -1, np.int32), np.zeros((len(proposals), size), np.float32)
    touched, scores = np.empty(starts[-1] + 1, np.int32), np.empty(starts[-1], np.float32)
    classes = eligibility.video_classes
    for user in range(len(pool)):
        allowed, count = eligibility.allowed[eligibility.user_classes[user]], 0
        mark_excluded(eligibility, user, marks, 0)
        for retriever in range(len(starts) - 1):
            depth, own = depths[user, retriever], proposals[user, starts[retriever] : starts[retriever + 1]]
            for rank in range(len(own) if depth > 0 else 0):
                if own[rank] < 0:
                    break
                video = np.uint32(own[rank])
                if video < len(classes) and marks[video] < 0 and allowed[np.uint32(classes[video])]:
                    touched[np.uint64(count)] = video
                    count += totals[video] == 0
                    totals[video] += depth / (np.float32(_RANK_OFFSET) * depth + np.float32(rank + 0.5))
        mark_excluded(eligibility, user, marks, -1)
        for index in range(count):
            scores[index] = totals[np.uint32(touched[index])]
        write_ranked(touched[:count], scores[:count], pool[user])
        for column in range(min(count, size)):
            pool_scores[user, column] = totals[np.uint32(pool[user, column])]
        for index in range(count):
            totals[np.uint32(touched[index])] = 0
    return pool, pool_scores
