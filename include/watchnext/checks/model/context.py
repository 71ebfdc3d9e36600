"""The inputs and the result type of a model check."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from propcache.api import cached_property

from watchnext.checks.model.separation import Separation
from watchnext.dataset.user_batch import UserBatch
from watchnext.evaluation.holdout import Holdout, PerUserMetrics
from watchnext.model.fitted_pipeline import FittedPipeline, list_feature_groups
from watchnext.model.ranking.protocol import Ranker, TrainingData
from watchnext.model.training_rows import RowGroups, TrainingRows, build_training_rows
from watchnext.numerics.types import Array
from watchnext.records import Evaluation, ModelCard
from watchnext.settings.checks import CheckSettings
from watchnext.settings.model import FeatureSettings, ModelSettings

History = list[tuple[ModelCard, Evaluation]]

_LABELLED_USERS = 1500


class DoesNotApply(Exception):
    """The check has nothing to measure. The message says why."""


@dataclass(frozen=True)
class Finding:
    passed: bool
    figure: float
    threshold: float
    detail: str
    next_step: str
    blocking: bool = True
    # The features or columns at fault. Promoting a held model waives these for its successors.
    culprits: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelCheckContext:
    """A trained model that was measured on a holdout with watches in it."""

    limits: CheckSettings
    model_settings: ModelSettings
    card: ModelCard
    ranker: Ranker
    training_data: TrainingData
    fitted_pipeline: FittedPipeline  # as fitted when the holdout began
    holdout: Holdout
    outcome: PerUserMetrics
    evaluation: Evaluation
    reference: ModelCard | None
    reference_outcome: PerUserMetrics | None
    history: History  # newest first, back to the latest model that a person promoted
    compute_rewritten_share: Callable[
        [ModelCard], float
    ]  # of the rows in `videos` or `users`, since that model's snapshot

    @cached_property
    def trained_history(self) -> History:
        """The trailing days that measured a trained model with today's holdout length and treatment of repeats."""
        return [
            (card, evaluation)
            for card, evaluation in self.history
            if card.trained
            and evaluation.metrics
            and evaluation.holdout_end - evaluation.holdout_start == self.model_settings.horizon
            and card.recipe["rules"].get("exclude_seen", "all") == self.model_settings.rules.exclude_seen
        ]

    @cached_property
    def training_rows(self) -> TrainingRows:
        if "label_windows" not in self.card.training:
            raise DoesNotApply(f"{self.card.ranker} does not learn from the pool's features")
        return self.training_data.load_rows()

    @cached_property
    def holdout_rows(self) -> RowGroups:
        """Drawn from the holdout exactly as the training rows were from their windows, so that the two compare."""
        rows = build_training_rows(self.fitted_pipeline, self.holdout.dataset, self.model_settings, _LABELLED_USERS)
        return rows.select_features(self.training_rows.names.tolist())[0]

    @cached_property
    def in_training(self) -> Separation:
        return Separation.from_rows(self.training_rows.train)

    @cached_property
    def added_features(self) -> Array:
        """True for each of `training_rows.names` that no default group makes, which this package does not test."""
        batch = self.fitted_pipeline.create_batch(UserBatch.create_anonymous(self.holdout.dataset))
        usual = set(list_feature_groups(self.model_settings.model_copy(update={"features": FeatureSettings()}))) - {
            "catalogue"
        }
        groups = [group for name, group in self.fitted_pipeline.extractors.items() if name not in usual]
        return np.isin(
            self.training_rows.names, [name for group in groups for name in group.extract(batch, batch.pool)]
        )
