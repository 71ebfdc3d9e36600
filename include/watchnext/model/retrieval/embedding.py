"""Retrieval by the videos' content vectors: the `embedding` column, supplied or computed from text."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp

from watchnext.dataset.user_batch import MEDIUM, SHORT, UserBatch
from watchnext.model.context import FitContext
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.retrieval.vector_index import VectorIndex
from watchnext.numerics.kernels import gather, sample
from watchnext.numerics.types import Array

_DIMENSIONS = 64  # longer vectors are reduced to their principal components
_COVARIANCE_VIDEOS = 20_000
_POPULARITY_WEIGHT = 0.05  # in cosine per unit of log popularity
_VIDEOS_PER_BATCH = 50_000


@dataclass(frozen=True, eq=False)
class EmbeddingRetriever(Retriever):
    """Scores are cosines with the user's history. Retrieval also favours popular videos."""

    vectors: Array  # per video: unit length, or zero without an embedding
    biases: Array  # per video, as in `index`; 0 if it is not indexed
    index: VectorIndex | None  # None if no eligible video has an embedding

    needs_history: ClassVar[bool] = True

    @classmethod
    def fit(cls, context: FitContext, settings: Any) -> Self:
        embeddings, no_values = context.dataset.videos.embeddings, np.empty(0, np.float32)
        if embeddings is None:
            return cls(no_values, no_values, None)
        has_embedding = np.asarray(embeddings.any(axis=1))
        if not len(videos := context.by_popularity[has_embedding[context.by_popularity]]):
            return cls(no_values, no_values, None)
        sampled = sample(np.sort(videos), context.dataset.videos.hashes, _COVARIANCE_VIDEOS, context.settings.seed)
        vectors = _reduce_dimensions(embeddings, sampled) * has_embedding[:, None]
        biases = np.zeros(len(vectors), np.float32)
        biases[videos] = _POPULARITY_WEIGHT * context.log_popularity_forecast[videos]
        return cls(vectors, biases, VectorIndex.build(context, videos, vectors[videos], biases[videos]))

    @property
    def has_input(self) -> bool:
        return self.index is not None

    def retrieve(self, query: Query, k: int) -> Array:
        if self.index is None:
            return np.full((len(query), k), -1, np.int32)
        profiles = query.memoize(self._compute_profiles)[""]
        return self.index.search(profiles, query.eligibility, k, query.compute_limits(k) * profiles.any(axis=1))

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self._compute_cosines(query, video_indices, "")

    def score_variants(self, query: Query, video_indices: Array) -> dict[str, Array]:
        return {suffix: self._compute_cosines(query, video_indices, suffix) for suffix in ("", "_short")}

    def _compute_cosines(self, query: Query, video_indices: Array, suffix: str) -> Array:
        if self.index is None:
            return np.zeros(video_indices.shape, np.float32)
        scores = self.index.score_pairs(query.memoize(self._compute_profiles)[suffix], video_indices, 0)
        return scores - gather(self.biases, video_indices)

    def _compute_profiles(self, users: UserBatch) -> dict[str, Array]:
        """By suffix, the direction of each user's history at one decay."""
        history, shape = users.history, (len(users), len(self.vectors))
        profiles = {}
        for suffix, decay in (("", MEDIUM), ("_short", SHORT)):
            weights = sp.csr_array(
                (history.weights[:, decay] * history.strengths, history.videos, history.starts), shape
            )
            profiles[suffix] = _normalize(weights @ self.vectors)
        return profiles


def _reduce_dimensions(embeddings: Array, sampled: Array) -> Array:
    """Unit vectors, centred on the `sampled` videos, since a direction that all share says nothing about taste."""
    fitted = _normalize(embeddings[sampled].astype(np.float64)).astype(np.float64)
    mean = fitted.mean(axis=0)
    components = np.linalg.eigh((fitted - mean).T @ (fitted - mean))[1][:, ::-1][:, :_DIMENSIONS]
    batches = (embeddings[start : start + _VIDEOS_PER_BATCH] for start in range(0, len(embeddings), _VIDEOS_PER_BATCH))
    return np.vstack([_normalize((_normalize(batch.astype(np.float64)) - mean) @ components) for batch in batches])


def _normalize(vectors: Array) -> Array:
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)).astype(np.float32)
