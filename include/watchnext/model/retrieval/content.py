"""Retrievers that match a user's history by what the catalogue says of each video, so a new upload needs no watches."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow.compute as pc
import scipy.sparse as sp

from watchnext.dataset.interactions import DAY, Videos
from watchnext.dataset.user_batch import LONG, MEDIUM, SHORT, UserBatch
from watchnext.model.context import FitContext
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.retrieval.key_index import KeyIndex
from watchnext.numerics.kernels import kernel
from watchnext.numerics.types import Array

_MAX_TITLE_WORD_SHARE = 0.03  # of the titles; a more frequent word says little
_MIN_TITLE_WORD_LIMIT = 20
_FIELD_DECAYS = {"tag": {"": MEDIUM, "_long": LONG}, "uploader": {"": MEDIUM, "_long": LONG}, "title": {"": SHORT}}


@dataclass(frozen=True, eq=False)
class AffinityRetriever(Retriever):
    """Popular videos with the tags, uploaders and title words of the user's history."""

    combined: KeyIndex
    by_field: dict[str, KeyIndex]

    needs_history: ClassVar[bool] = True

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        videos = context.dataset.videos
        matrices = {"tag": build_tag_matrix(videos), "uploader": _build_uploader_matrix(videos)}
        matrices["title"] = _build_title_matrix(videos, context.is_eligible)
        matrices = {name: _normalize(matrix, context.is_eligible) for name, matrix in matrices.items()}
        by_field = {name: KeyIndex.build(context, matrix) for name, matrix in matrices.items() if matrix.nnz}
        return cls(KeyIndex.build(context, sp.hstack(list(matrices.values()), "csr")), by_field)

    def retrieve(self, query: Query, k: int) -> Array:
        return self.combined.retrieve(query, query.memoize(self._weigh)[MEDIUM], k)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self.combined.score_pairs(query.users.history, query.memoize(self._weigh)[MEDIUM], video_indices)

    def score_fields(self, query: Query, video_indices: Array) -> dict[str, Array]:
        """Each field's share of the user's history, at its _FIELD_DECAYS."""
        history, weights = query.users.history, query.memoize(self._weigh)
        return {
            f"{name}_affinity{suffix}": index.score_pairs(history, weights[decay], video_indices)
            for name, index in self.by_field.items()
            for suffix, decay in _FIELD_DECAYS[name].items()
        }

    def attribute_to_history(self, query: Query, video_indices: Array) -> Array:
        single_entries, pairs = query.users.history.split_entries(video_indices)
        return self.combined.score_pairs(single_entries, query.memoize(self._weigh)[MEDIUM], pairs)

    def _weigh(self, users: UserBatch) -> Array:
        return _compute_weight_shares(users.history.starts, users.history.weights, users.history.strengths)


@kernel
def _compute_weight_shares(starts: Array, weights: Array, strengths: Array) -> Array:
    """Decays × entries: shares of the user's total weight plus 1, so that a single event is not the whole taste."""
    out = np.empty((weights.shape[1], len(weights)), np.float32)
    for decay in range(len(out)):
        for user in range(len(starts) - 1):
            total = np.float32(1)
            for entry in range(starts[user], starts[user + 1]):
                total += weights[entry, decay] * strengths[entry]
            for entry in range(starts[user], starts[user + 1]):
                out[decay, entry] = weights[entry, decay] * strengths[entry] / total
    return out


@dataclass(frozen=True, eq=False)
class TagRuleRetriever(Retriever):
    """The fixed-rule baseline: overlap with the last five watches' tags, plus tag affinity that halves each week."""

    index: KeyIndex
    cutoff: int

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        return cls(KeyIndex.build(context, build_tag_matrix(context.dataset.videos)), context.dataset.cutoff)

    def retrieve(self, query: Query, k: int) -> Array:
        return self.index.retrieve(query, query.memoize(self._weigh), k)

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self.index.score_pairs(query.users.history, query.memoize(self._weigh), video_indices)

    def _weigh(self, users: UserBatch) -> Array:
        history = users.history
        is_watch = history.strengths == 1
        running = np.concatenate([[0], np.cumsum(is_watch)])
        later_watches = running[:-1] - np.repeat(running[history.starts[:-1]], np.diff(history.starts))
        age_weeks = np.clip(self.cutoff - users.events.ts[history.last_events], 0, 400 * DAY) / (7 * DAY)
        return (is_watch * (np.exp2(-age_weeks) + (later_watches < 5))).astype(np.float32)


def build_tag_matrix(videos: Videos) -> sp.csr_array:
    shape = len(videos), len(videos.tag_names)
    return sp.csr_array((np.ones(len(videos.tags)), videos.tags, videos.tag_starts), shape, copy=True)


def _build_uploader_matrix(videos: Videos) -> sp.csr_array:
    rows, codes = np.flatnonzero(videos.uploader.codes >= 0), videos.uploader.codes
    return sp.csr_array((np.ones(len(rows)), (rows, codes[rows])), (len(videos), len(videos.uploader.names)))


def _build_title_matrix(videos: Videos, is_eligible: Array) -> sp.csr_array:
    if videos.titles is None:
        return sp.csr_array((len(videos), 0))
    words = pc.split_pattern_regex(pc.utf8_lower(videos.titles), r"[^\pL\pN]+")
    rows, encoded = pc.list_parent_indices(words).to_numpy(), pc.list_flatten(words).dictionary_encode()
    shape = len(videos), len(encoded.dictionary)
    matrix = sp.csr_array((np.ones(len(rows), bool), (rows, encoded.indices.to_numpy())), shape).astype(float)
    title_counts, limit = is_eligible @ matrix, max(_MAX_TITLE_WORD_SHARE * is_eligible.sum(), _MIN_TITLE_WORD_LIMIT)
    is_word = pc.utf8_length(encoded.dictionary).to_numpy() > 0
    kept = pc.sort_indices(encoded.dictionary).to_numpy().astype(np.int64)
    return matrix[:, kept[(is_word & (title_counts > 1) & (title_counts <= limit))[kept]]]


def _normalize(matrix: sp.csr_array, is_eligible: Array) -> sp.csr_array:
    """IDF weights and rows of unit length, so that a dot product is a cosine."""
    weighted = sp.csr_array(matrix.multiply(np.log((is_eligible.sum() + 2) / (is_eligible @ matrix + 1))))
    weighted.sort_indices()
    weighted.data /= np.repeat(np.sqrt(weighted.power(2).sum(axis=1)), np.diff(weighted.indptr))
    return weighted
