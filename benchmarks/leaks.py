"""Plants leaks of growing size, to find from what size on they are caught.

Usage: python -m benchmarks.leaks {labels,counter} SOURCE FIRST_DAY LAST_DAY [--set KEY=VALUE]...
labels   The model of FIRST_DAY is live. On LAST_DAY, a new feature marks a share of each user's next watches.
counter  On each day, a view_count column holds a share of the holdout's views. This trains nothing.
"""

import argparse
import shutil
from collections import defaultdict
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.replay import run_and_print
from tests.support.faults import add_feature_groups, create_label_leak, register_retrievers
from watchnext.checks.model.lookahead_leakage import check_video_columns
from watchnext.data.days import get_day_end, list_days_between
from watchnext.dataset.interactions import DAY, Dataset
from watchnext.pipeline.artifacts import load_spec_dataset
from watchnext.settings import load_settings, with_overrides
from watchnext.tasks import daily
from watchnext.workspace import Workspace

LABEL_SHARES = (0.01, 0.02, 0.05, 0.2)
VIEW_SHARES = (0.02, 0.05, 0.1, 0.25, 1)


def leak_labels(workspace: Workspace, first: date, last: date) -> None:
    run_and_print(workspace, first)
    full_dataset = _load_dataset(workspace, last)
    settings = with_overrides(workspace.settings, [add_feature_groups("label_leak")])
    for share in LABEL_SHARES:
        home = shutil.copytree(workspace.home, workspace.home.with_name(f"leak-{share}"))
        with register_retrievers(label_leak=create_label_leak(full_dataset, share)):
            run_and_print(replace(workspace, settings=settings, home=home), last, f"{share:.1%} of the labels")


def leak_counter(workspace: Workspace, first: date, last: date) -> None:
    settings, full_dataset = workspace.settings, _load_dataset(workspace, last)
    ts, draws = full_dataset.events.ts, np.random.default_rng(0).random(len(full_dataset.events))
    findings = defaultdict(list)
    for day in list_days_between(first, last):
        dataset = full_dataset.truncate(get_day_end(day, settings.timezone))
        start = dataset.cutoff - settings.horizon
        counted = {
            "no leak, until a day before the holdout": ts < start - DAY,
            "no leak, the day before the holdout": (ts >= start - DAY) & (ts < start),
            "no leak, until five days before": ts < start - 5 * DAY,
            "no leak, the five days before": (ts >= start - 5 * DAY) & (ts < start),
            "no leak, until the holdout": ts < start,
            **{
                f"{share:.0%} of the holdout's views": (ts < start) | (ts < dataset.cutoff) & (draws < share)
                for share in VIEW_SHARES
            },
            f"all views through {last}": ts < full_dataset.cutoff,
        }
        for name, rows in counted.items():
            views = np.bincount(full_dataset.events.video[rows], minlength=len(full_dataset.videos)).astype(float)
            with_views = replace(dataset, videos=replace(dataset.videos, columns={"view_count": views}))
            findings[name].append(check_video_columns(with_views, ["view_count"], settings.horizon, settings.checks))
    for name, daily_findings in findings.items():
        figures, held = (
            [finding.figure for finding in daily_findings],
            sum(not finding.passed for finding in daily_findings),
        )
        print(f"{name:40} {min(figures):.2f} to {max(figures):.2f}, held on {held} of {len(daily_findings)} days")


def _load_dataset(workspace: Workspace, day: date) -> Dataset:
    return load_spec_dataset(workspace.store, daily.export(workspace, day))


def main() -> None:
    leaks = {leak.__name__.removeprefix("leak_"): leak for leak in (leak_labels, leak_counter)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("leak", choices=leaks)
    parser.add_argument("source")
    parser.add_argument("days", nargs=2, type=date.fromisoformat)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        workspace = Workspace(load_settings(None, args.set), Path(directory) / "home", source_override=args.source)
        leaks[args.leak](workspace, *args.days)


if __name__ == "__main__":
    main()
