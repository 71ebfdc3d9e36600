"""Rankers that list one retriever's results. The fixed rules among them are every model's baselines."""

from typing import Any, ClassVar, Self

import numpy as np

from watchnext.model.fitted_pipeline import BASELINES, FittedPipeline
from watchnext.model.ranking.protocol import Ranker, ScoredCandidates, Scorer, TrainingData
from watchnext.model.retrieval.generator import CandidateBatch


def rank_by_retriever(batch: CandidateBatch, name: str) -> ScoredCandidates:
    """A pool's worth of the retriever's own results, with its scores."""
    videos = batch.generator.retrievers[name].retrieve(batch.query, batch.generator.pool_size)
    is_allowed = batch.query.eligibility.compute_mask(videos)
    scores = np.where(is_allowed, batch.score(name, videos), np.float32(-np.inf))
    return ScoredCandidates(np.where(is_allowed, videos, np.int32(-1)), scores)


class RetrieverRanker(Ranker):
    trained: ClassVar[bool] = False
    uses_training_rows: ClassVar[bool] = False

    @classmethod
    def fit(cls, data: TrainingData) -> tuple[Self, dict[str, Any]]:
        return cls(), {}

    def create_scorer(self, pipeline: FittedPipeline) -> Scorer:
        return lambda batch: rank_by_retriever(batch, self.retrievers[0])


class PopularityRule(RetrieverRanker):
    retrievers = (BASELINES["popularity"],)


class TagRule(RetrieverRanker):
    retrievers = (BASELINES["tag_rule"],)
