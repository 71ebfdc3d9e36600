"""Everything fitted at one cutoff. Training, evaluation, batch scoring and live ranking all start from it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.components import FEATURE_EXTRACTORS, RANKERS, get_component_settings
from watchnext.model.context import FitContext
from watchnext.model.features.columns import Column, validate_column
from watchnext.model.postprocessing.rows import Row, RowLists
from watchnext.model.postprocessing.rules import ListRules
from watchnext.model.retrieval.generator import CandidateBatch, CandidateGenerator
from watchnext.model.similarity import VideoSimilarity
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings
from watchnext.settings.neural import HeadWeights

_BATCH_PAIRS = 100_000  # users × pool size: small enough to stay in cache, large enough to amortize Python
BASELINES = {"popularity": "popular_recent", "tag_rule": "tag_rule"}  # each fixed rule, and its retriever


@dataclass(frozen=True)
class FittedPipeline:
    cutoff: int
    generator: CandidateGenerator
    rules: ListRules
    rows: dict[str, Row]
    similarity: VideoSimilarity
    data_shares: dict[str, float]  # by each retriever that samples: the share of the events that its fit used
    extractors: dict[str, Any] = field(metadata={"kinds": FEATURE_EXTRACTORS})

    @classmethod
    def fit(cls, context: FitContext) -> "FittedPipeline":
        extractors = {}
        for name in list_feature_groups(context.settings):
            extractor = FEATURE_EXTRACTORS[name]
            extractors[name] = extractor.fit(context, get_component_settings(name, extractor, context.settings))
        generator = CandidateGenerator.fit(context, list_retrievers(context.settings))
        rows = {
            name: Row.fit(context, row)
            for name, row in sorted(context.settings.rows.items())
            if not context.is_for_training
        }
        postprocessing = ListRules.fit(context), rows, VideoSimilarity.fit(context)
        return cls(context.dataset.cutoff, generator, *postprocessing, context.data_shares, extractors)

    def create_batch(
        self, users: UserBatch, head_weights: HeadWeights | None = None, row: str | None = None
    ) -> CandidateBatch:
        """With `row`, retrieval also applies that row's filters."""
        generator = replace(self.generator, eligibility=self.rows[row].eligibility) if row else self.generator
        return CandidateBatch(generator, users, head_weights)

    def build_rows(
        self, batch: CandidateBatch, video_indices: Array, scores: Array, names: Iterable[str]
    ) -> list[RowLists]:
        ranked = self.rules.rank_pool(batch, video_indices, scores)
        return [self.rows[name].build_lists(batch, ranked, self.similarity) for name in names]

    def find_similar(self, seeds: Array, viewers: UserBatch, size: int, row: str | None = None) -> Array:
        """Seeds × `size`. Row i of `viewers`, and the filters of `row`, limit what may be listed for seed i."""
        rules = self.rows[row].eligibility if row else self.generator.eligibility
        exclusions = rules.find_exclusions(viewers)
        videos = self.similarity.find_similar(self.generator, seeds, viewers, rules.apply(viewers, exclusions), size)
        return exclusions.select_episodes(videos, viewers.video_count)

    def extract_features(self, batch: CandidateBatch, video_indices: Array) -> dict[str, Column]:
        features: dict[str, Column] = {}
        for extractor in self.extractors.values():
            for name, column in extractor.extract(batch, video_indices).items():
                features[name] = validate_column(name, column, video_indices, batch.users.video_count)
        if self.generator.objective_scores is not None:
            features["objective"] = Column("video", self.generator.objective_scores)
        return features

    def split_batches(self, user_count: int) -> Iterator[Array]:
        """Indices 0 to `user_count`, in batches of a size that scores quickly."""
        size = max(_BATCH_PAIRS // self.generator.pool_size, 16)
        return (np.arange(start, min(start + size, user_count)) for start in range(0, user_count, size))


def list_feature_groups(settings: ModelSettings) -> list[str]:
    """Those in `features.groups`, and those that the ranker and the coarse stage need."""
    for_coarse_stage = ("identity",) if settings.coarse != "none" else ()
    return sorted({*settings.features.groups, "catalogue", *RANKERS[settings.ranker].feature_groups, *for_coarse_stage})


def list_retrievers(settings: ModelSettings) -> list[str]:
    """Those that propose candidates, and those whose scores a feature, the ranker or a baseline reads."""
    proposers = [settings.candidates.fill, *(name for name, quota in settings.candidates.quotas.items() if quota)]
    by_features = [name for group in list_feature_groups(settings) for name in FEATURE_EXTRACTORS[group].retrievers]
    return sorted({*proposers, *by_features, *RANKERS[settings.ranker].retrievers, *BASELINES.values()})
