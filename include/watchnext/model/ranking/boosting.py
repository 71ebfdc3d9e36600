"""LightGBM lambdarank. The trees start from the base score and learn what it misses."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import lightgbm as lgb
import numpy as np
from propcache.api import cached_property

from watchnext.model.features.columns import build_feature_matrix
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.metrics import compute_ranking_metrics
from watchnext.model.ranking.base_score import (
    blend_with_prior,
    compute_base_scores,
    compute_prior_share,
    fit_base_weights,
)
from watchnext.model.ranking.forest import VectorizedForest
from watchnext.model.ranking.objective_share import select_objective_share
from watchnext.model.ranking.protocol import Ranker, ScoredCandidates, Scorer, TrainingData
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.model.training_rows import RowGroups, TrainingRows
from watchnext.numerics.parallel import get_cpu_count
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings
from watchnext.settings.search_space import Range, SearchSpace

_EVALUATION_INTERVAL = 8  # trees between two evaluations of the metric
_EARLY_STOPPING_ROUNDS = 4  # evaluations
_SMALL_LOG_USERS = 100_000
_TOTAL_LEARNING_RATE, _MAX_LEARNING_RATE = 16, 0.1
_BASE_SHARE = 0.7  # of the base score's best weights, which leaves part of its signal to the correlated features


@dataclass(frozen=True)
class BoostedTrees(Ranker):
    booster: lgb.Booster
    names: list[str]
    base_weights: dict[str, float]
    objective_share: float = 1

    search_space: ClassVar[SearchSpace] = {
        "training.learning_rate": Range(0.01, 0.4),
        "training.leaves": Range(4, 64),
        "training.min_leaf_rows": Range(10, 3000),
        "training.feature_fraction": Range(0.15, 1.0),
        "training.l2": Range(0.1, 1000.0),
    }

    @classmethod
    def fit(cls, data: TrainingData) -> tuple[Self, dict[str, Any]]:
        rows, model_settings = data.require_rows(), data.settings
        base_weights = {name: _BASE_SHARE * weight for name, weight in fit_base_weights(rows).items()}
        booster, curve = _boost(rows, base_weights, model_settings, _get_max_trees(data))
        trees = select_tree_count(curve)
        booster = lgb.Booster(model_str=booster.model_to_string(trees))
        if prior_share := compute_prior_share(rows, curve[trees]):
            booster = _scale_leaves(booster, 1 - prior_share)
            base_weights = blend_with_prior(base_weights, prior_share)
        names = rows.names.tolist()

        def predict(features: Array) -> Array:
            return booster.predict(features) + compute_base_scores(base_weights, names, features)

        model = cls(booster, names, base_weights, select_objective_share(rows, model_settings, predict))
        gains = model.booster.feature_importance("gain")
        return model, {
            "trees": model.booster.num_trees(),
            "learning_curve": [{"trees": count, "ndcg20": float(users.mean())} for count, users in curve.items()],
            "importance": dict(zip(model.names, (gains / max(gains.sum(), 1e-12)).tolist(), strict=True)),
            "prior_share": prior_share,
            "objective_share": model.objective_share,
            "rows": len(rows.train.labels),
            "groups": len(rows.train.sizes),
            "label_windows": rows.windows.tolist(),
        }

    def to_files(self) -> dict[str, bytes]:
        return {
            "trees.txt": self.booster.model_to_string().encode(),
            "features.json": json.dumps(self.names).encode(),
            "base_weights.json": json.dumps(self.base_weights).encode(),
            "objective_share.json": json.dumps(self.objective_share).encode(),
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        base_weights = json.loads(files.get("base_weights.json", "{}"))  # feature version 1 stored none
        booster, names = lgb.Booster(model_str=files["trees.txt"].decode()), json.loads(files["features.json"])
        return cls(booster, names, base_weights, json.loads(files.get("objective_share.json", "1")))

    @cached_property
    def forest(self) -> VectorizedForest:
        return VectorizedForest(self.booster.dump_model(), self.names)

    def create_scorer(self, pipeline: FittedPipeline) -> Scorer:
        forest, video_bins = self.forest, None

        def score(batch: CandidateBatch) -> ScoredCandidates:
            nonlocal video_bins
            columns = pipeline.extract_features(batch, batch.pool)
            if video_bins is None:
                video_bins = forest.bin_videos(columns, batch.users.video_count)
            scores = forest.score(columns, batch.pool, video_bins)
            for name, weight in self.base_weights.items():
                scores += np.float32(weight) * columns[name].values
            return ScoredCandidates(
                batch.pool, sum(batch.score_objective(batch.pool, self.objective_share).values(), scores)
            )

        return score

    def decompose_scores(
        self, pipeline: FittedPipeline, batch: CandidateBatch, video_indices: Array
    ) -> dict[str, Array]:
        features = build_feature_matrix(
            pipeline.extract_features(batch, video_indices),
            self.names,
            video_indices,
            np.ones(video_indices.shape, bool),
        )
        parts = self.compute_contributions(features).T.reshape(-1, *video_indices.shape)
        return dict(zip(self.names, parts, strict=True)) | batch.score_objective(video_indices, self.objective_share)

    def compute_contributions(self, features: Array) -> Array:
        """Rows × `names`: what each feature adds to the score, up to a constant."""
        parts = np.asarray(self.booster.predict(features, pred_contrib=True))[:, :-1]
        for name, weight in self.base_weights.items():
            parts[:, self.names.index(name)] += weight * features[:, self.names.index(name)]
        return parts


def _get_max_trees(data: TrainingData) -> int:
    """Scoring costs users × trees, and the second half of the trees adds under 1% to NDCG@20."""
    return data.settings.training.max_trees or (256 if len(data.load_dataset().users) <= _SMALL_LOG_USERS else 128)


def _boost(
    rows: TrainingRows, base_weights: dict[str, float], model_settings: ModelSettings, max_trees: int
) -> tuple[lgb.Booster, dict[int, Array]]:
    settings, names, validation = model_settings.training, rows.names.tolist(), rows.validation
    parameters = {
        "objective": "lambdarank",
        "metric": "None",
        "num_leaves": settings.leaves,
        "learning_rate": settings.learning_rate or min(_TOTAL_LEARNING_RATE / max_trees, _MAX_LEARNING_RATE),
        "min_data_in_leaf": min(settings.min_leaf_rows, max(len(rows.train.labels) // 50, 1)),
        "feature_fraction": settings.feature_fraction,
        "lambda_l2": settings.l2,
        "extra_trees": True,
        "max_bin": 63,
        "bin_construct_sample_cnt": 50_000,
        "deterministic": True,
        "force_col_wise": True,
        "seed": model_settings.seed,
        # On a busy machine threads wait for each other at every split, so a second one has to be worth it.
        "num_threads": min(get_cpu_count(), 1 + len(rows.train.labels) // 150_000),
        "verbosity": -1,
    }

    def build_dataset(groups: RowGroups, reference: lgb.Dataset | None = None) -> lgb.Dataset:
        return lgb.Dataset(
            groups.features,
            groups.labels,
            reference,
            group=groups.sizes,
            init_score=compute_base_scores(base_weights, names, groups.features),
            categorical_feature=np.flatnonzero(rows.categorical).tolist(),
            params=parameters,
        )

    curve: dict[int, Array] = {}
    relevant = validation.pad(validation.labels, False)

    def evaluate(scores: Array, _: lgb.Dataset) -> tuple[str, float, bool]:
        curve[trees] = compute_ranking_metrics(validation.pad(scores, -np.inf), relevant, validation.totals, 20)[0]
        return "ndcg20", float(curve[trees].mean()), True

    train_set = build_dataset(rows.train)
    booster = lgb.Booster(parameters, train_set).add_valid(build_dataset(validation, train_set), "validation")
    for trees in range(1, max_trees + 1):
        booster.update()
        if trees % _EVALUATION_INTERVAL == 0 or trees == max_trees:
            booster.eval_valid(evaluate)
            if trees - select_tree_count(curve) >= _EARLY_STOPPING_ROUNDS * _EVALUATION_INTERVAL:
                break
    return booster, curve


def _scale_leaves(booster: lgb.Booster, factor: float) -> lgb.Booster:
    for index, tree in enumerate(booster.dump_model()["tree_info"]):
        for leaf in range(tree["num_leaves"]):
            booster.set_leaf_output(index, leaf, factor * booster.get_leaf_output(index, leaf))
    return lgb.Booster(model_str=booster.model_to_string())


def select_tree_count(curve: Mapping[int, Array]) -> int:
    """The most trees that are not measurably worse than the best; `curve` has each user's NDCG@20 by tree count.

    Taking the best count itself would let noise stop a good model after a handful of trees.
    """
    best = max(curve.values(), key=np.mean)
    return max(count for count, ndcg in curve.items() if (best - ndcg).mean() <= (best - ndcg).std() / len(ndcg) ** 0.5)
