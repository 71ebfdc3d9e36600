"""The coarse stage's two towers, and the embeddings that they read."""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from numpy.random import Generator

from watchnext.dataset.user_batch import MEDIUM, UserBatch
from watchnext.model.features.identity import Identity
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.neural.layers import Dense, Perceptron
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.types import Array
from watchnext.settings.neural import TwoTowerSettings

_MIN_HISTORY_WEIGHT = 0.05
_IN_HISTORY = np.uint64(0x9E3779B97F4A7C15)  # separates a video's keys in a history from its keys as a candidate


@dataclass(frozen=True)
class Bags:
    """For each of `size` users or videos, the keys whose weighted embeddings add up to its tower's input."""

    size: int
    owners: Array
    keys: Array
    weights: Array

    @classmethod
    def from_users(cls, pipeline: FittedPipeline, users: UserBatch) -> "Bags":
        identity, history = _get_identity(pipeline), users.history
        rows, weights = np.repeat(np.arange(len(users)), np.diff(history.starts)), history.weights[:, MEDIUM]
        entries = np.flatnonzero(weights >= _MIN_HISTORY_WEIGHT)
        attributes, seen = identity.encode_attributes(users), identity.videos[history.videos[entries]]
        (members, columns), (indices, fields) = np.nonzero(attributes), np.nonzero(seen)
        owners = np.concatenate([members, rows[entries[indices]]])
        keys = np.concatenate([attributes[members, columns], seen[indices, fields] ^ _IN_HISTORY])
        norms = np.sqrt(np.bincount(rows[entries], weights[entries] ** 2, len(users)) + 1)
        values = np.concatenate([np.ones(len(members)), weights[entries[indices]]]) / norms[owners]
        return cls(len(users), owners, keys, values.astype(np.float32))

    @classmethod
    def from_videos(cls, pipeline: FittedPipeline, videos: Array) -> "Bags":
        keys = _get_identity(pipeline).videos[videos]
        rows, fields = np.nonzero(keys)
        return cls(len(keys), rows, keys[rows, fields], np.ones(len(rows), np.float32))

    def to_matrix(self, vocabulary: Array) -> sp.csr_array:
        """Owners × the sorted `vocabulary`. A key outside it, such as a new upload's id, counts as zeros."""
        columns = np.searchsorted(vocabulary, self.keys)
        known = np.flatnonzero(columns < len(vocabulary))
        known = known[vocabulary[columns[known]] == self.keys[known]]
        return sp.csr_array((self.weights[known], (self.owners[known], columns[known])), (self.size, len(vocabulary)))


class Towers(eqx.Module):
    user: Perceptron
    video: Perceptron
    log_scale: Array  # of the cosine
    log_sharpness: Array  # of the whole score, where training compares it with the fine ranker's

    def __init__(self, rng: Generator, settings: TwoTowerSettings) -> None:
        sizes = settings.embedding_size, settings.width, settings.width, settings.output_size
        self.user, self.video = (
            Perceptron([Dense(rng, *sizes[i : i + 2], bias=rng.normal(0, 0.1, sizes[i + 1])) for i in range(3)])
            for _ in range(2)
        )
        self.log_scale = self.log_sharpness = np.zeros((), np.float32)

    def encode_users(self, embeddings: jax.Array) -> jax.Array:
        return _normalize(self.user(embeddings))

    def encode_videos(self, embeddings: jax.Array) -> jax.Array:
        """Scaled, so that a product with a user's vector is the scaled cosine."""
        return _normalize(self.video(embeddings)) * jnp.exp(self.log_scale)


def compute_start_scores(settings: TwoTowerSettings, batch: CandidateBatch, video_indices: Array) -> Array:
    """What the towers add to. Embeddings cannot follow current popularity, so each day's retrievers supply it."""
    if settings.start == "prior":
        return batch.score("exposure", video_indices)
    return np.log(batch.score("popular_recent", video_indices) + np.float32(1e-5))


def _normalize(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt((vectors**2).sum(axis=0) + 1e-12)


def _get_identity(pipeline: FittedPipeline) -> Identity:
    identity = pipeline.extractors["identity"]
    assert isinstance(identity, Identity)
    return identity
