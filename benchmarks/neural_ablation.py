"""The neural ranker without each of its parts, on one day's holdout, and what the like weight does to the lists.

Usage: python -m benchmarks.neural_ablation SOURCE DAY [--set KEY=VALUE]... [--seeds N]
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from itertools import product

import numpy as np
from scipy.special import expit
from scipy.stats import kendalltau

from watchnext.data.snapshots.export import export_snapshot
from watchnext.evaluation.holdout import Holdout
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.hashing import get_code_hash
from watchnext.model.features.columns import build_feature_matrix
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.metrics import compute_ranking_metrics
from watchnext.model.ranking.boosting import BoostedTrees
from watchnext.model.ranking.neural.impressions import Impressions
from watchnext.model.ranking.neural.ranker import NeuralRanker
from watchnext.model.ranking.neural.tower_training import compute_top_mask
from watchnext.model.ranking.protocol import Ranker, TrainingData
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.evaluate import create_spec_holdout
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline, select_candidates
from watchnext.pipeline.train import create_training_data
from watchnext.records import TrainingSpec
from watchnext.settings import Settings, load_settings, with_overrides
from watchnext.settings.neural import HeadWeights
from watchnext.storage.store import Store

VARIANTS = (
    "neural.bins=1",
    "neural.cross=dcn",
    "neural.cross=none",
    "neural.attention=false",
    "neural.watch_time_loss=squared",
)
LIKE_WEIGHTS = (0, 0.25, 0.5, 1, 2)


@dataclass(frozen=True)
class PreparedDay:
    """All that the variants share. Only the networks are fitted again."""

    settings: Settings
    training_data: TrainingData
    holdout: Holdout
    pipeline: FittedPipeline
    serving: FittedPipeline

    @classmethod
    def prepare(cls, source: str, day: date, overrides: list[str], home: str) -> "PreparedDay":
        settings, store = load_settings(overrides=overrides), Store(home)
        snapshot = export_snapshot(source, day, settings, store).snapshot
        spec = TrainingSpec(
            day=day, snapshot_id=snapshot.id, model_settings=settings.model_settings, code_hash=get_code_hash()
        )
        ensure_fitted_pipeline(store, spec, "holdout")
        select_candidates(store, spec)
        stored = create_training_data(store, spec)
        training_data = TrainingData(
            stored.settings, cache(stored.load_dataset), cache(stored.load_rows), cache(stored.load_pipeline)
        )
        pipelines = (
            artifacts.read_fitted_pipeline(store, spec, "holdout"),
            artifacts.read_fitted_pipeline(store, spec, "serving"),
        )
        return cls(settings, training_data, create_spec_holdout(store, spec), *pipelines)

    def get_training_data(self, *overrides: str) -> TrainingData:
        return replace(self.training_data, settings=with_overrides(self.settings, overrides).model_settings)


def compute_concordance(predicted: Array, true: Array) -> float:
    """Of the pairs whose true values differ, the share put in the right order, a tie counting half.

    That is XAUC for watch times and AUC for likes.
    """

    def count_untied_pairs(values: Array) -> float:
        return float(len(values) ** 2 - (np.unique(values, return_counts=True)[1].astype(float) ** 2).sum())

    predicted, true = predicted[np.isfinite(true)], true[np.isfinite(true)]
    return (
        1 + kendalltau(predicted, true).statistic * (count_untied_pairs(predicted) / count_untied_pairs(true)) ** 0.5
    ) / 2


def score_pools(day: PreparedDay, trees: Ranker, names: list[str]) -> tuple[Array, Array, Array]:
    """The holdout users' pools: the features, which videos were watched, and the trees' scores."""
    scorer, outputs = trees.create_scorer(day.pipeline), []
    for rows in day.pipeline.split_batches(len(day.holdout.truth)):
        batch = day.pipeline.create_batch(day.holdout.users.take(rows))
        is_watched = day.holdout.truth.take(rows).to_relevance_mask(batch.pool)
        features = build_feature_matrix(
            day.pipeline.extract_features(batch, batch.pool), names, batch.pool, np.ones(batch.pool.shape, bool)
        )
        scores = np.where(batch.pool >= 0, scorer(batch).scores, -np.inf)
        outputs.append((features.reshape(*scores.shape, -1), is_watched, scores))
    features, watched, scores = map(np.concatenate, zip(*outputs, strict=True))
    return features, watched, scores


def main(day: PreparedDay, seeds: int) -> None:
    dataset, names = day.holdout.dataset, day.training_data.load_rows().names.tolist()
    impressions = Impressions.from_window(
        day.pipeline, dataset, dataset.cutoff, np.ones(len(dataset.users), bool), len(dataset.users), names
    )
    features, watched, trees = score_pools(day, BoostedTrees.fit(day.training_data)[0], names)
    print(f"{len(impressions.features):,} held-out impressions, {len(watched):,} users, {seeds} seeds")
    lists: dict[str, list[Array]] = defaultdict(list)
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(name: str, scores: Array, like_logits: Array | None = None) -> None:
        scores = np.where(np.isfinite(trees), scores.reshape(trees.shape), -np.inf)
        lists[name].append(compute_ranking_metrics(scores, watched, day.holdout.truth.counts, 20)[0])
        if like_logits is not None:
            rates = expit(like_logits.reshape(trees.shape)[compute_top_mask(scores, 20)])
            figures[name]["predicted like rate of the top 20"].append(rates.mean())

    record("lightgbm", trees)
    record("prior alone", features[..., names.index("prior")])
    for variant, seed in product(("neural", *VARIANTS), range(seeds)):
        model = NeuralRanker.fit(day.get_training_data(f"seed={seed}", *[variant] * (variant in VARIANTS)))[0]
        outputs = model.predict(impressions.features)
        for head in model.heads:
            figure = "XAUC" if head == "watch_time" else f"{head} AUC"
            figures[variant][figure].append(compute_concordance(outputs[head], impressions.labels[head]))
        outputs = model.predict(features.reshape(-1, len(names)))
        scores = np.sum([*model.compute_terms(outputs, None).values()], axis=0)
        record(variant, scores)
        if variant == "neural":
            record("no ranking net", scores - outputs["ranking_net"])
            record("mean of neural and lightgbm", (scores + trees.ravel()) / 2)
            for weight in LIKE_WEIGHTS if "like" in model.heads else ():
                steered = np.sum([*model.compute_terms(outputs, HeadWeights(like=weight)).values()], axis=0)
                record(f"like weight {weight}", steered, outputs["like"])
    for name, runs in lists.items():
        gap = compute_paired_difference(np.mean(runs, axis=0) - lists["lightgbm"][0])
        print(f"{name}: NDCG@20 {np.mean(runs):.4f}, less lightgbm's {gap.mean:+.4f} [{gap.low:+.4f}, {gap.high:+.4f}]")
        for figure, by_seed in figures[name].items():
            print(f"    {figure} {np.mean(by_seed):.4f} ({min(by_seed):.4f} to {max(by_seed):.4f})")


def create_day_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("source")
    parser.add_argument("day", type=date.fromisoformat)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


if __name__ == "__main__":
    parser = create_day_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        main(
            PreparedDay.prepare(arguments.source, arguments.day, ["ranker=neural", *arguments.set], home),
            arguments.seeds,
        )
