"""The multi-task neural ranker. Like the trees, it starts from the base score and learns what that misses."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from watchnext.model.features.columns import build_feature_matrix
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.metrics import compute_ranking_metrics
from watchnext.model.ranking.base_score import compute_base_scores, fit_base_weights
from watchnext.model.ranking.neural.arrays import apply_in_chunks, get_named_leaves, replace_leaves
from watchnext.model.ranking.neural.encoding import Encoding
from watchnext.model.ranking.neural.impressions import Impressions
from watchnext.model.ranking.neural.network import NEXT_WATCH, Network
from watchnext.model.ranking.neural.training import BatchSampler, compute_label_baselines, train
from watchnext.model.ranking.protocol import Ranker, ScoredCandidates, Scorer, TrainingData
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.model.training_rows import TrainingRows, is_validation_user
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.serialization import from_bytes, to_bytes
from watchnext.numerics.types import Array
from watchnext.settings.neural import HeadWeights, NeuralSettings
from watchnext.settings.search_space import Range, SearchSpace

_BASE_SCORE, _RANKING_NET = "prior", "ranking_net"
_CURVE_GROUPS = 600
_WINDOW_USERS = 20_000


@dataclass(frozen=True)
class NeuralRanker(Ranker):
    settings: NeuralSettings
    names: list[str]
    base_weights: dict[str, float]
    encoding: Encoding
    network: Network
    spreads: dict[str, list[float]]  # each head's mean and standard deviation over pools

    search_space: ClassVar[SearchSpace] = {
        "neural.learning_rate": Range(0.0005, 0.03),
        "neural.weight_decay": Range(0.03, 30.0),
        "neural.bins": Range(4, 64),
    }
    feature_groups: ClassVar[tuple[str, ...]] = ("engagement", "reactions", "duration")

    @classmethod
    def fit(cls, data: TrainingData) -> tuple[Self, dict[str, Any]]:
        rows, settings = data.require_rows(), data.settings.neural
        names, impressions = rows.names.tolist(), _build_impressions(data, rows)
        baselines, rng = compute_label_baselines(impressions), np.random.default_rng(data.settings.seed)
        encoding = jax.device_put(Encoding.fit(rows.train.features, rows.categorical, settings.bins))
        base_weights = fit_base_weights(rows)
        sampler = BatchSampler(rows.train, impressions, partial(compute_base_scores, base_weights, names), baselines)
        validation, curve = rows.validation.subsample(_CURVE_GROUPS), []
        # No early stop: the heads keep improving after the pool's NDCG has converged.
        for network in train(Network(rng, settings, encoding, baselines), encoding, sampler, settings, rng):
            model = cls(settings, names, base_weights, encoding, network, {})
            predictions = model.predict(validation.features)
            scores = validation.pad(np.sum([*model.compute_terms(predictions, None).values()], axis=0), -np.inf)
            curve.append(
                float(
                    compute_ranking_metrics(scores, validation.pad(validation.labels, False), validation.totals, 20)[
                        0
                    ].mean()
                )
            )
        spreads = {head: [float(predictions[head].mean()), float(predictions[head].std()) + 1e-6] for head in baselines}
        return replace(model, spreads=spreads), {
            "epochs": settings.epochs,
            "learning_curve": [{"epochs": epoch, "ndcg20": value} for epoch, value in enumerate(curve, 1)],
            "heads": list(baselines),
            "impressions": len(impressions.features),
            "rows": len(rows.train.labels),
            "groups": len(rows.train.sizes),
            "label_windows": rows.windows.tolist(),
            "device": jax.default_backend(),
        }

    def to_files(self) -> dict[str, bytes]:
        metadata = {"names": self.names, "spreads": self.spreads, "base_weights": self.base_weights}
        return {
            "network.json": json.dumps(metadata | {"settings": self.settings.model_dump(mode="json")}).encode(),
            "encoding.npz": to_bytes({part.name: getattr(self.encoding, part.name) for part in fields(Encoding)}),
            "network.npz": to_bytes(get_named_leaves(self.network)),
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        metadata, encoding = json.loads(files["network.json"]), Encoding(**from_bytes(files["encoding.npz"]))
        settings = NeuralSettings(**metadata["settings"])
        template = Network(np.random.default_rng(0), settings, encoding, dict.fromkeys(metadata["spreads"], 1.0))
        network = replace_leaves(template, from_bytes(files["network.npz"]))
        return cls(
            settings,
            metadata["names"],
            metadata.get("base_weights", {}),
            jax.device_put(encoding),
            network,
            metadata["spreads"],
        )

    @property
    def heads(self) -> tuple[str, ...]:
        return tuple(self.spreads)

    def create_scorer(self, pipeline: FittedPipeline) -> Scorer:
        return lambda batch: ScoredCandidates(
            batch.pool,
            np.where(batch.pool >= 0, sum(self.decompose_scores(pipeline, batch, batch.pool).values()), -np.inf),
        )

    def decompose_scores(
        self, pipeline: FittedPipeline, batch: CandidateBatch, video_indices: Array
    ) -> dict[str, Array]:
        mask = video_indices >= 0
        predictions = self.predict(
            build_feature_matrix(pipeline.extract_features(batch, video_indices), self.names, video_indices, mask)
        )
        terms = self.compute_terms(predictions, batch.head_weights)
        parts = np.zeros((len(terms), *video_indices.shape), np.float32)
        parts[:, mask] = list(terms.values())
        return dict(zip(terms, parts, strict=True)) | batch.score_objective(video_indices)

    def compute_contributions(self, features: Array) -> Array:
        """Rows × `names`: the decrease of each score when one feature is set to its median."""
        medians = np.sort(features, axis=0)[len(features) // 2]
        changed = np.where(np.eye(len(self.names) + 1, len(self.names), dtype=bool)[:, None], medians, features)
        scores = sum(self.compute_terms(self.predict(changed.reshape(-1, len(self.names))), None).values())
        scores = np.reshape(scores, (len(changed), -1))
        return (scores[-1] - scores[:-1]).T

    def predict(self, features: Array) -> dict[str, Array]:
        """For each row: the base score, each head's prediction and the ranking net's adjustment."""
        outputs = apply_in_chunks(_predict, (self.network, self.encoding), features)
        predictions = dict(zip([*self.network.tasks, _RANKING_NET], outputs, strict=True))
        return {_BASE_SCORE: compute_base_scores(self.base_weights, self.names, features)} | predictions

    def compute_terms(self, predictions: dict[str, Array], weights: HeadWeights | None) -> dict[str, Array]:
        """The terms that sum to the score, from the result of `predict`."""
        terms = {name: predictions[name] for name in (_BASE_SCORE, NEXT_WATCH, _RANKING_NET) if name in predictions}
        for head, (mean, deviation) in self.spreads.items():
            terms[head] = getattr(weights or HeadWeights(), head) * (predictions[head] - mean) / deviation
        return terms


def _predict(model: tuple[Network, Encoding], features: jax.Array) -> jax.Array:
    network, encoding = model
    predictions = network.compute_predictions(network(encoding, features))
    return jnp.stack([*predictions.values(), network.compute_adjustment(predictions)])


def _build_impressions(data: TrainingData, rows: TrainingRows) -> Impressions:
    """From every other label window, since adjacent ones may overlap by half."""
    dataset, names = data.load_dataset(), rows.names.tolist()
    users = ~is_validation_user(dataset.users.hashes, data.settings)

    def build_window(bounds: list[int]) -> Impressions:
        return Impressions.from_window(data.load_pipeline(bounds[0]), dataset, bounds[1], users, _WINDOW_USERS, names)

    return Impressions.concatenate(parallel_map(build_window, rows.windows[::2].tolist()))
