"""Tests what a published account of building a video feed reports, on the holdout of one day of any log.

Usage: python -m benchmarks.claims [CLAIM]... [--source SOURCE --day DAY] [--set KEY=VALUE]...
With no source it runs on simulated data.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.plugins.watchnext_replication import register_plugins
from tests.support.faults import NO_QUOTAS, RANDOM_POOL, create_in_sample_factorization, register_retrievers
from watchnext.checks.gate import format_interval
from watchnext.checks.model.lists import check_personalization
from watchnext.data.simulation import simulate
from watchnext.evaluation.holdout import Holdout
from watchnext.pipeline.evaluate import create_spec_holdout, evaluate
from watchnext.pipeline.validate import build_check_context
from watchnext.records import Evaluation
from watchnext.settings import load_settings
from watchnext.tuning.compare import Variant, measure_variants
from watchnext.workspace import Workspace

# The account's own design: a pool of popular and new videos, and trees on plain features, with no exposure model.
PLAIN_GROUPS = ["popularity", "quality", "freshness", "tastes", "duration", "activity"]
PLAIN = [
    *NO_QUOTAS,
    "candidates.quotas.new_uploads=10",
    "candidates.fill=popular_recent",
    f"features.groups={PLAIN_GROUPS}",
]
FACTORIZATION_QUOTA = 50


@dataclass(frozen=True)
class Bench:
    workspace: Workspace
    day: date

    def measure(self, *overrides: str) -> Variant:
        name = " ".join(overrides)
        return measure_variants(self.workspace, {name: overrides}, [self.day])[name]

    def measure_with_feature(self, group: str) -> Variant:
        return self.measure(*PLAIN, f"features.groups={[*PLAIN_GROUPS, group]}")

    def evaluate_variant(self, variant: Variant) -> Evaluation:
        return evaluate(self.workspace.store, variant.days[0].spec, variant.days[0].card, None)

    def measure_coverage(self, *overrides: str) -> float:
        return self.evaluate_variant(self.measure(*overrides, "ranker=popularity")).coverage["pool"]

    def get_holdout(self) -> Holdout:
        return create_spec_holdout(self.workspace.store, self.measure(*PLAIN).days[0].spec)


def measure_pools(bench: Bench) -> Iterator[str]:
    for name, overrides in {"random": [*PLAIN, *RANDOM_POOL], "popular and new": PLAIN, "default": []}.items():
        yield f"{name} pool covers {bench.measure_coverage(*overrides):.1%}"


def measure_negatives(bench: Bench) -> Iterator[str]:
    for kind in ("uniform", "mixed", "pool"):
        variant = bench.measure(*PLAIN, f"training.negatives={kind}")
        (day,), workspace = variant.days, bench.workspace
        context = build_check_context(
            workspace.store, day.spec, workspace.settings, day.card, None, bench.evaluate_variant(variant), []
        )
        gain = np.array(list(day.card.training["importance"].values()))[context.training_rows.personal].sum()
        yield (
            f"{kind}: NDCG@20 {variant.mean():.4f}; personal features make {gain:.1%} of the gain in training, "
            f"and {check_personalization(context).figure:.1%} of the variance in scores"
        )


def measure_factorization(bench: Bench) -> Iterator[str]:
    base, holdout = bench.measure(*PLAIN), bench.get_holdout()
    yield f"without: NDCG@20 {base.mean():.4f}; pool covers {bench.measure_coverage(*PLAIN):.1%}"
    with register_retrievers(
        saw_training=create_in_sample_factorization(holdout.dataset.truncate(holdout.start)),
        saw_holdout=create_in_sample_factorization(holdout.dataset),
    ):
        for name in ("factorization", "saw_training", "saw_holdout"):
            variant = bench.measure_with_feature(name)
            importance = variant.days[0].card.training["importance"]
            gain = sum(share for feature, share in importance.items() if feature.startswith(name))
            covered = bench.measure_coverage(*PLAIN, f"candidates.quotas.{name}={FACTORIZATION_QUOTA}")
            yield (
                f"{name}: as a feature {format_interval(variant.compute_difference(base))} with "
                f"{gain:.0%} of the gain; as a retriever {covered:.1%}"
            )


def measure_video_ids(bench: Bench) -> Iterator[str]:
    """A video is new if it had no event at the latest cutoff that the ranker was trained on."""
    holdout, base = bench.get_holdout(), bench.measure(*PLAIN)
    truth, known = (
        holdout.truth,
        holdout.dataset.truncate(holdout.start - bench.workspace.settings.horizon).events.video,
    )
    users, new = np.repeat(np.arange(len(truth)), truth.counts), ~np.isin(truth.videos, known)
    for name, variant in {"without ids": base, "with ids": bench.measure_with_feature("video_id")}.items():
        listed = (variant.days[0].outcome.top20[users] == truth.videos[:, None]).any(axis=1)
        yield (
            f"{name}: {format_interval(variant.compute_difference(base))}; "
            f"the top 20 holds {listed[new].mean():.1%} of {new.sum():,} "
            f"watches of new videos, and {listed[~new].mean():.1%} of the others"
        )


def measure_ties(bench: Bench) -> Iterator[str]:
    rankers = {"tag rule": [*PLAIN, "ranker=tag_rule"], "three trees": [*PLAIN, "training.max_trees=3"], "default": []}
    for name, overrides in rankers.items():
        variant = bench.measure(*overrides)
        yield f"{name}: strict {variant.mean('optimistic_ndcg20'):.4f}, fair {variant.mean():.4f}"


def measure_tag_rule(bench: Bench) -> Iterator[str]:
    rule = bench.measure(*PLAIN, "ranker=tag_rule").mean()
    yield f"tag rule: NDCG@20 {rule:.4f}"
    for name, overrides in {"popularity": [*PLAIN, "ranker=popularity"], "plain trees": PLAIN, "default": []}.items():
        ndcg = bench.measure(*overrides).mean()
        yield f"{name}: {ndcg:.4f}, {ndcg / rule:.1f} times the rule's"


CLAIMS: dict[str, Callable[[Bench], Iterator[str]]] = {
    claim.__name__.removeprefix("measure_"): claim
    for claim in (
        measure_pools,
        measure_negatives,
        measure_factorization,
        measure_video_ids,
        measure_ties,
        measure_tag_rule,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claims", nargs="*", help=f"any of {', '.join(CLAIMS)}; by default all")
    parser.add_argument("--source")
    parser.add_argument("--day", type=date.fromisoformat)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    if set(args.claims) - set(CLAIMS) or bool(args.source) != bool(args.day):
        parser.error(f"the claims are {', '.join(CLAIMS)}, and --source and --day go together")
    with TemporaryDirectory() as directory, register_plugins():
        source = args.source or f"{directory}/source"
        workspace = Workspace(load_settings(None, args.set), Path(directory), source_override=source)
        bench = Bench(workspace, args.day or simulate(source))
        for name in args.claims or CLAIMS:
            for line in CLAIMS[name](bench):
                print(f"{name:14} {line}", flush=True)


if __name__ == "__main__":
    main()
