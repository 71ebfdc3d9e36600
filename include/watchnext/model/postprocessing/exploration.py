"""Reserves a few ranks of each list for new uploads that have too few viewers for a ranker to judge them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from watchnext.dataset.interactions import DAY
from watchnext.model.context import FitContext
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import find_in_rows, hash_pairs, hash_to_uniform, rank_rows
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array

_ENOUGH_VIEWERS = 50
_CANDIDATES = 64  # new uploads drawn for each user, so that all are considered equally often at a fixed cost
_NOISE = 0.5  # of a score
_CONTENT_RETRIEVERS = ("affinity", "embedding")


@dataclass(frozen=True)
class Exploration:
    videos: Array  # the new uploads, shuffled
    video_hashes: Array  # for each of `videos`
    ranks: Array  # the reserved ones, from 1
    salt: int

    @classmethod
    def fit(cls, context: FitContext) -> Self | None:
        """None if there is nothing to explore."""
        rules, dataset, eligible = context.settings.rules, context.dataset, context.eligible
        ranks = rules.exploration_interval * np.arange(1, rules.exploration_slots + 1)
        ranks = ranks[ranks <= context.settings.list_size]
        is_new = dataset.cutoff - dataset.videos.published_at[eligible] <= rules.fresh_days * DAY
        videos = eligible[is_new & (context.statistics.viewers[eligible] < _ENOUGH_VIEWERS)]
        if not (len(ranks) and len(videos)):
            return None
        salt = dataset.cutoff + context.settings.seed
        videos = videos[np.argsort(hash_to_uniform(dataset.videos.hashes[videos], salt), kind="stable")]
        return cls(videos, dataset.videos.hashes[videos], ranks, salt)

    def insert_videos(self, batch: CandidateBatch, ranked: Array) -> Array:
        """`ranked`, users × videos, with a column at each reserved rank. It is -1 where no upload matches the user."""
        user_hashes, count = batch.users.hashes[:, None], len(self.videos)
        indices = (
            (hash_to_uniform(user_hashes, self.salt) * count).astype(int) + np.arange(min(count, _CANDIDATES))
        ) % count
        candidates, scores = self.videos[indices], np.zeros(indices.shape, np.float32)
        for name in _CONTENT_RETRIEVERS:
            if name in batch.generator.retrievers:
                scores += batch.generator.retrievers[name].score_pairs(batch.query, candidates)
        top = np.ascontiguousarray(ranked[:, : self.ranks[-1]])
        is_listed = find_in_rows(candidates, top, get_index_scratch(batch.users.video_count))
        is_match = (scores > 0) & ~is_listed & batch.query.eligibility.compute_mask(candidates)
        # Without noise, the best of several similar uploads would take all their likely viewers.
        rows, columns = np.nonzero(is_match)
        hashes = hash_pairs(batch.users.hashes[rows], self.video_hashes[indices[rows, columns]])
        scores[rows, columns] *= 1 + _NOISE * hash_to_uniform(hashes, self.salt)
        chosen = rank_rows(candidates, np.where(is_match, scores, np.float32(-np.inf)), len(self.ranks))
        columns = np.minimum(self.ranks - 1 - np.arange(len(self.ranks)), ranked.shape[1])
        order = np.argsort(np.concatenate([columns, np.arange(ranked.shape[1])]), kind="stable")
        return np.ascontiguousarray(np.hstack([chosen, ranked])[:, order])
