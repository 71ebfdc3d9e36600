"""The exposure model: the log popularity forecast, plus this user's lift over it for each video."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.retrieval.softmax.encoder import EncoderInput, embed, encode_users
from watchnext.model.retrieval.softmax.tokens import Tokens
from watchnext.model.retrieval.softmax.training import fit_embeddings
from watchnext.model.retrieval.vector_index import VectorIndex
from watchnext.numerics.types import Array
from watchnext.settings.model import ExposureSettings

_INELIGIBLE_SCORE = -30.0


@dataclass(frozen=True, eq=False)
class SoftmaxRetriever(Retriever):
    tokens: Tokens
    embeddings: Array
    index: VectorIndex

    Settings: ClassVar[type] = ExposureSettings

    @classmethod
    def fit(cls, context: FitContext, settings: ExposureSettings) -> Self:
        tokens, embeddings, fit_count = fit_embeddings(context, settings)
        videos = context.by_popularity
        forecast, vectors = context.log_popularity_forecast[videos], embed(tokens.as_target[videos], embeddings)
        # Centered on the mean watch, so that a lift of zero means the same for every user and day.
        vectors -= (np.exp(forecast) / max(np.exp(forecast).sum(), 1e-30)).astype(np.float32) @ vectors
        vectors *= np.float32(settings.weight / fit_count)
        return cls(tokens, embeddings, VectorIndex.build(context, videos, vectors, forecast))

    def retrieve(self, query: Query, k: int) -> Array:
        return self.index.search(query.memoize(self._encode), query.eligibility, k, query.compute_limits(k))

    def score_pairs(self, query: Query, video_indices: Array) -> Array:
        return self.index.score_pairs(query.memoize(self._encode), video_indices, _INELIGIBLE_SCORE)

    def _encode(self, users: UserBatch) -> Array:
        return encode_users(EncoderInput.from_users(users, self.tokens), self.embeddings)
