"""Rare users get the ratio list, and the others the factorization machine. Each crosses over as its history grows."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np

from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.fixed import rank_by_retriever
from watchnext.model.ranking.fm import FactorizationMachineRanker, describe_training
from watchnext.model.ranking.protocol import Ranker, ScoredCandidates, Scorer, TrainingData
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.types import Array
from watchnext.settings.search_space import Range, SearchSpace

_FILE = "routing.json"


@dataclass(frozen=True)
class HybridRanker(Ranker):
    rare_below: int

    uses_training_rows: ClassVar[bool] = False
    retrievers: ClassVar[tuple[str, ...]] = ("watch_ratio", "fm")
    search_space: ClassVar[SearchSpace] = {
        **FactorizationMachineRanker.search_space,
        "hybrid.viewers_power": Range(0.15, 1.5),
        "hybrid.min_ratio": Range(0.02, 0.5),
    }

    @classmethod
    def fit(cls, data: TrainingData) -> tuple[Self, dict[str, Any]]:
        return cls(data.settings.hybrid.rare_below), describe_training(data)

    def to_files(self) -> dict[str, bytes]:
        return {_FILE: json.dumps(asdict(self)).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(**json.loads(files[_FILE]))

    def create_scorer(self, pipeline: FittedPipeline) -> Scorer:
        def score(batch: CandidateBatch) -> ScoredCandidates:
            pairs = zip(*(rank_by_retriever(batch, name) for name in self.retrievers), strict=True)
            return ScoredCandidates(*(np.where(self._is_rare(batch), rare, regular) for rare, regular in pairs))

        return score

    def decompose_scores(
        self, pipeline: FittedPipeline, batch: CandidateBatch, video_indices: Array
    ) -> dict[str, Array]:
        is_rare = self._is_rare(batch)
        return {
            "watch_ratio": batch.score("watch_ratio", video_indices) * is_rare,
            "fm": batch.score("fm", video_indices) * ~is_rare,
        }

    def _is_rare(self, batch: CandidateBatch) -> Array:
        return batch.users.counts[:, None] < self.rare_below
