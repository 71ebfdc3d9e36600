"""Settings, retrievers and features with deliberate defects, for the tests and benchmarks of the model checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import scipy.sparse as sp
from implicit.cpu.als import AlternatingLeastSquares

from watchnext.dataset.interactions import Dataset
from watchnext.model.components import FEATURE_EXTRACTORS, RETRIEVERS
from watchnext.model.context import FitContext
from watchnext.model.features.retriever_scores import RetrieverScores
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.numerics.kernels import hash_pairs, hash_to_uniform, rank_rows
from watchnext.numerics.types import Array
from watchnext.settings.model import DEFAULT_QUOTAS, FeatureSettings

NO_QUOTAS = [f"candidates.quotas.{name}=0" for name in DEFAULT_QUOTAS]
RANDOM_POOL = ["candidates.fill=random", *NO_QUOTAS]  # needs benchmarks.plugins.watchnext_replication


def add_feature_groups(*names: str) -> str:
    """The override that adds feature groups to the default ones."""
    return f"features.groups={[*FeatureSettings().groups, *names]}"


@contextmanager
def register_retrievers(**retrievers: type) -> Iterator[None]:
    """Registers each retriever, and a feature group of the same name whose one feature is its score."""
    extractors = {name: type(name, (RetrieverScores,), {"retrievers": (name,), "relative": ()}) for name in retrievers}
    with patch.dict(RETRIEVERS.entries, retrievers), patch.dict(FEATURE_EXTRACTORS.entries, extractors):
        yield


@dataclass(frozen=True, eq=False)
class _ExhaustiveRetriever(Retriever):
    """Scores every video of the catalogue."""

    video_hashes: Array

    def retrieve(self, query: Query, k: int) -> Array:
        videos = np.tile(np.arange(len(self.video_hashes), dtype=np.int32), (len(query), 1))
        scores = self.score_pairs(query, videos)
        is_kept = (scores > 0) & query.eligibility.compute_mask(videos)
        return rank_rows(videos, np.where(is_kept, scores, np.float32(-np.inf)), k)


def create_label_leak(full_dataset: Dataset, share: float) -> type:
    """Scores 1 for `share` of the watches in the horizon after each cutoff, like a join without a time condition."""
    events = full_dataset.events
    pairs = hash_pairs(full_dataset.users.hashes[events.user], full_dataset.videos.hashes[events.video])
    is_leaked = events.qualified & (hash_to_uniform(pairs, 1234) < share)

    @dataclass(frozen=True, eq=False)
    class LabelLeak(_ExhaustiveRetriever):
        leaked_pairs: Array

        @classmethod
        def fit(cls, context: FitContext, settings: Any) -> Self:
            cutoff = context.dataset.cutoff
            is_label = (events.ts >= cutoff) & (events.ts < cutoff + context.settings.horizon)
            return cls(context.dataset.videos.hashes, np.unique(np.append(pairs[is_leaked & is_label], np.uint64(0))))

        def score_pairs(self, query: Query, video_indices: Array) -> Array:
            requested = hash_pairs(query.users.hashes[:, None], self.video_hashes[video_indices])
            nearest = self.leaked_pairs[np.searchsorted(self.leaked_pairs, requested, "right") - 1]
            return (nearest == requested).astype(np.float32)

    return LabelLeak


def create_in_sample_factorization(dataset: Dataset) -> type:
    """One factorization of `dataset`, used at every cutoff, so that it scores the pairs that it was fitted on."""
    events = dataset.events.take(np.flatnonzero(dataset.events.qualified))
    shape = len(dataset.users), len(dataset.videos)
    watched = sp.csr_matrix((np.ones(len(events), bool), (events.user, events.video)), shape)
    model = AlternatingLeastSquares(32, 10, 10, iterations=8, num_threads=1, random_state=0)
    model.fit(watched.astype(np.float32), show_progress=False)

    def get_vectors(factors: Array, hashes: Array, requested: Array) -> Array:
        order = np.argsort(hashes)
        rows = order[np.searchsorted(hashes, requested, "right", order) - 1]
        return factors[rows] * (hashes[rows] == requested)[:, None]

    @dataclass(frozen=True, eq=False)
    class InSampleFactorization(_ExhaustiveRetriever):
        video_vectors: Array

        @classmethod
        def fit(cls, context: FitContext, settings: Any) -> Self:
            hashes = context.dataset.videos.hashes
            return cls(hashes, get_vectors(model.item_factors, dataset.videos.hashes, hashes))

        def score_pairs(self, query: Query, video_indices: Array) -> Array:
            user_vectors = get_vectors(model.user_factors, dataset.users.hashes, query.users.hashes)
            return np.einsum("uk,uvk->uv", user_vectors, self.video_vectors[video_indices])

    return InSampleFactorization
