"""How close a video's content vector is to the user's history."""

from dataclasses import dataclass
from typing import ClassVar

from watchnext.model.features.base import FeatureExtractor
from watchnext.model.features.columns import Column
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.types import Array


@dataclass(frozen=True)
class EmbeddingSimilarity(FeatureExtractor):
    """Empty for a catalogue without embeddings."""

    retrievers: ClassVar[tuple[str, ...]] = ("embedding",)

    def extract(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        if not batch.generator.retrievers["embedding"].has_input:
            return {}
        scores = batch.score_variants("embedding", video_indices)
        return {f"embedding{suffix}": Column("pair", values) for suffix, values in scores.items()}
