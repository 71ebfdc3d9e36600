"""What each retriever and feature group is worth: the defaults, with one of them removed or added.

A retriever is removed with both its quota and its feature group. Each is fitted once per cutoff for all variants.

Usage: python -m benchmarks.ablation SOURCE HORIZON_DAYS DAY [DAY ...] [--only TEXT]... [--set KEY=VALUE]...
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.components import FEATURE_EXTRACTORS
from watchnext.model.context import FitContext
from watchnext.model.retrieval import generator
from watchnext.model.retrieval.base import Retriever
from watchnext.pipeline.evaluate import create_spec_holdout
from watchnext.records import Difference
from watchnext.settings import Settings, load_settings
from watchnext.tuning.compare import BASE, Variant, measure_variants
from watchnext.workspace import Workspace

_POPULARITY = "ranker=popularity"
_OPTIONAL_GROUPS = "reactions", "attributes", "fm", "watch_ratio"


def list_variants(defaults: Settings) -> dict[str, list[str]]:
    """Overrides by variant name. None may change a retriever's own settings, since the fits are shared."""
    groups, candidates = list(defaults.features.groups), defaults.candidates
    retrievers = [candidates.fill, *(name for name, quota in candidates.quotas.items() if quota)]

    def remove_retriever(name: str) -> list[str]:
        remaining = [group for group in groups if name not in FEATURE_EXTRACTORS[group].retrievers]
        fill = "popular_recent" if name == candidates.fill else candidates.fill
        return [f"candidates.quotas.{name}=0", f"candidates.fill={fill}", f"features.groups={remaining}"]

    return {
        **{f"- retriever {name}": remove_retriever(name) for name in retrievers},
        **{
            f"- features {name}": [f"features.groups={[group for group in groups if group != name]}"]
            for name in groups
            if not FEATURE_EXTRACTORS[name].retrievers
        },
        **{f"+ features {name}": [f"features.groups={[*groups, name]}"] for name in _OPTIONAL_GROUPS},
    }


@contextmanager
def share_retriever_fits() -> Iterator[None]:
    """Within one day's snapshot."""
    fit_retriever, fits = generator.fit_retriever, dict[tuple[str, int], Retriever]()

    def fit_once(name: str, context: FitContext) -> Retriever:
        if (key := (name, context.dataset.cutoff)) not in fits:
            fits[key] = fit_retriever(name, context)
        return fits[key]

    with patch.object(generator, "fit_retriever", fit_once):
        yield


def format_difference(difference: Difference) -> str:
    return f"{difference.mean:+.4f} ± {difference.high - difference.mean:.4f}"


def print_segments(workspace: Workspace, model: Variant, popularity: Variant) -> None:
    segments = [create_spec_holdout(workspace.store, day.spec).segments for day in model.days]
    gains = [
        (day.outcome.ndcg20 - baseline.outcome.ndcg20)
        for day, baseline in zip(model.days, popularity.days, strict=True)
    ]
    for name in ("cold", "rare", "regular", "niche"):
        rows = [by_name.get(name, np.arange(0)) for by_name in segments]
        users = np.concatenate([day.users[members] for day, members in zip(model.days, rows, strict=True)])
        if len(users):
            difference = compute_paired_difference(
                np.concatenate([gain[members] for gain, members in zip(gains, rows, strict=True)]), users
            )
            print(f"{name} users ({len(users):,}): NDCG@20 over popularity {format_difference(difference)}")


def main(source: str, horizon_days: int, days: list[date], only: list[str], overrides: list[str]) -> None:
    settings = load_settings(overrides=[f"horizon_days={horizon_days}", *overrides])
    variants = list_variants(settings)
    variants = {name: variants[name] for name in variants if not only or any(text in name for text in only)}
    variants = {BASE: [], _POPULARITY: [_POPULARITY], **variants}
    results = {name: Variant([]) for name in variants}
    with TemporaryDirectory() as home:
        workspace = Workspace(settings, Path(home), source_override=source)
        for day in days:
            with share_retriever_fits():
                for name, variant in measure_variants(workspace, variants, [day]).items():
                    results[name].days.extend(variant.days)
        base, popularity = results.pop(BASE), results.pop(_POPULARITY)
        for name, variant in {"defaults": base, "popularity": popularity}.items():
            print(f"{name}: NDCG@20 {variant.mean():.4f}, Recall@100 {variant.mean('recall100'):.4f}")
        print_segments(workspace, base, popularity)
    for name, variant in results.items():
        ndcg, recall = (
            format_difference(variant.compute_difference(base, metric)) for metric in ("ndcg20", "recall100")
        )
        print(f"{name:30} NDCG@20 {ndcg}  Recall@100 {recall}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("horizon_days", type=int)
    parser.add_argument("days", nargs="+", type=date.fromisoformat, help="each is the last day of a holdout")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="variants whose name contains it")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="overrides")
    main(**vars(parser.parse_args()))
