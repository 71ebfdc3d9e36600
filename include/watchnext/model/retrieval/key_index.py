"""Videos described by keys, such as tags or uploaders, with a posting list of the best videos under each key."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from watchnext.dataset.user_batch import History
from watchnext.model.context import FitContext
from watchnext.model.eligibility import Eligibility
from watchnext.model.retrieval.base import Query, write_top_eligible
from watchnext.numerics.kernels import kernel, write_ranked
from watchnext.numerics.scratch import get_index_scratch, get_score_scratch
from watchnext.numerics.types import Array

_POSTING_LENGTH = 100
_QUERY_KEYS = 24  # a user's strongest keys, whose posting lists are read
_PRIOR_VIDEOS = 3


@dataclass(frozen=True)
class KeyIndex:
    video_starts: Array  # with `keys` and `key_weights`, a CSR matrix of videos × keys
    keys: Array
    key_weights: Array
    posting_starts: Array  # with `postings` and `posting_shares`, a CSR matrix of keys × videos
    postings: Array
    posting_shares: Array  # the video's share of the forecast watches under the key

    @classmethod
    def build(cls, context: FitContext, matrix: sp.csr_array) -> "KeyIndex":
        """From videos × keys."""
        forecast = np.exp(context.log_popularity_forecast) * context.is_eligible
        by_key = sp.csr_array(matrix.T.multiply(forecast))
        by_key.eliminate_zeros()
        keys = np.repeat(np.arange(by_key.shape[0]), np.diff(by_key.indptr))
        # The prior keeps the one obscure video of a key from counting as a certain watch.
        totals = by_key.sum(axis=1) + _PRIOR_VIDEOS * forecast.sum() / max(len(context.eligible), 1)
        order = np.lexsort((by_key.indices, -by_key.data, keys))
        order = order[np.arange(len(order)) - by_key.indptr[keys] < _POSTING_LENGTH]
        return cls(
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32),
            matrix.data.astype(np.float32),
            np.searchsorted(keys[order], np.arange(by_key.shape[0] + 1)),
            by_key.indices[order].astype(np.int32),
            (by_key.data[order] / totals[keys[order]]).astype(np.float32),
        )

    def retrieve(self, query: Query, weights: Array, k: int) -> Array:
        """`weights` has a value per history entry."""
        size = max(len(self.video_starts), len(self.posting_starts))
        postings = self.posting_starts, self.postings, self.posting_shares
        scratch = get_score_scratch(size), get_index_scratch(size)
        sizes = k, query.compute_limits(k)
        return _retrieve(query.users.history, weights, self._matrix, postings, query.eligibility, *sizes, *scratch)

    def score_pairs(self, history: History, weights: Array, video_indices: Array) -> Array:
        """The weighted sum, over the history, of the dot products of the two videos' keys."""
        return _score_pairs(history, weights, self._matrix, video_indices, get_score_scratch(len(self.posting_starts)))

    @property
    def _matrix(self) -> tuple[Array, Array, Array]:
        return self.video_starts, self.keys, self.key_weights


@kernel
def _sum_keys(
    history: History, user: int, weights: Array, matrix: tuple[Array, Array, Array], totals: Array, touched: Array
) -> int:
    """Add the user's weight on each key to `totals`, list those keys in `touched`, and return their count."""
    (starts, keys, key_weights), videos, count = matrix, history.videos, 0
    for entry in range(history.starts[user], history.starts[user + 1]):
        if weights[entry] > 0:
            for index in range(np.uint64(starts[videos[entry]]), np.uint64(starts[videos[entry] + 1])):
                key = np.uint32(keys[index])
                touched[count] = key
                count += totals[key] == 0
                totals[key] += weights[entry] * key_weights[index]
    return count


@kernel
def _count_history_keys(history: History, video_starts: Array) -> int:
    count = 0
    for video in history.videos:
        count += video_starts[video + 1] - video_starts[video]
    return count


@kernel
def _retrieve(
    history: History,
    weights: Array,
    matrix: tuple[Array, Array, Array],
    postings: tuple[Array, Array, Array],
    eligibility: Eligibility,
    k: int,
    limits: Array,
    totals: Array,
    marks: Array,
) -> Array:
    out, (starts, videos, shares) = np.full((len(history.starts) - 1, k), -1, np.int32), postings
    capacity = max(_count_history_keys(history, matrix[0]), _QUERY_KEYS * _POSTING_LENGTH) + 1
    touched, scores = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    best_keys, best_weights = np.empty(_QUERY_KEYS, np.int32), np.empty(_QUERY_KEYS, np.float32)
    for user in range(len(out)):
        count = _sum_keys(history, user, weights, matrix, totals, touched)
        if not count:
            continue
        for index in range(count):
            key = touched[index]
            scores[index] = totals[key] * shares[starts[key]] if starts[key + 1] > starts[key] else -np.inf
        best_keys[:] = -1
        write_ranked(touched[:count], scores[:count], best_keys)
        for index in range(_QUERY_KEYS):
            best_weights[index] = totals[best_keys[index]]
        for index in range(count):
            totals[touched[index]] = 0
        count = 0
        for rank, key in enumerate(best_keys):
            if key < 0:
                break
            for index in range(starts[key], starts[key + 1]):
                touched[count] = videos[index]
                count += totals[videos[index]] == 0
                totals[videos[index]] += best_weights[rank] * shares[index] + np.float32(1e-20)
        for index in range(count):
            scores[index], totals[touched[index]] = totals[touched[index]], 0
        write_top_eligible(eligibility, user, touched[:count], scores[:count], marks, out[user, : limits[user]])
    return out


@kernel
def _score_pairs(
    history: History, weights: Array, matrix: tuple[Array, Array, Array], video_indices: Array, totals: Array
) -> Array:
    out, (starts, keys, key_weights) = np.zeros(video_indices.shape, np.float32), matrix
    touched = np.empty(_count_history_keys(history, starts) + 1, np.int32)
    for user in range(len(out)):
        count = _sum_keys(history, user, weights, matrix, totals, touched)
        for column in range(video_indices.shape[1] if count else 0):
            video, total = np.uint32(max(video_indices[user, column], 0)), np.float32(0)
            for index in range(np.uint64(starts[video]), np.uint64(starts[video + 1])):
                total += totals[np.uint32(keys[index])] * key_weights[index]
            out[user, column] = total
        for index in range(count):
            totals[touched[index]] = 0
    return out
