"""Error rates of the experiment analysis on a real log: A/A tests, and tests with a known injected lift.

Every split is a new experiment name, assigned by the product's hash and read daily by the product's analysis.

Usage: python -m benchmarks.experiment_errors SOURCE LAST_DAY [--days N] [--splits N] [--share CONTROL]
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
from scipy.stats import binomtest

from watchnext.data.days import get_day_end, get_day_start, list_days_between
from watchnext.data.snapshots.export import export_snapshot
from watchnext.data.snapshots.loading import load_dataset
from watchnext.dataset.interactions import Dataset
from watchnext.experiments.analysis import Population, analyze_looks
from watchnext.experiments.assignment import assign
from watchnext.experiments.report import Lift, Look
from watchnext.settings import Settings
from watchnext.settings.experiments import ExperimentSettings
from watchnext.storage.store import Store

INJECTED_LIFT, LOST_USER_SHARE = 0.05, 0.06


def export_dataset(source: str, day: date) -> Dataset:
    with tempfile.TemporaryDirectory() as directory:
        return load_dataset(
            Store(directory), day, export_snapshot(source, day, Settings(), Store(directory)).snapshot.id
        )


class Split:
    def __init__(self, dataset: Dataset, days: list[date], number: int, share: float) -> None:
        arms = {"a": {"share": share}, "b": {"share": 1 - share}}
        self.settings = ExperimentSettings.model_validate(
            {"name": f"split{number}", "arms": arms, "analysis": {"days": len(days)}}
        )
        self.dataset, self.start, self.ends = (
            dataset,
            get_day_start(days[0], "UTC"),
            {day: get_day_end(day, "UTC") for day in days},
        )
        self.in_b = np.array(assign(self.settings, dataset.users.ids.to_pylist())) == "b"

    def analyze_looks(self, lift: float = 0, lost: float = 0, last_only: bool = False) -> list[Look]:
        """With arm b watching `lift` more from the start, and the share `lost` of its users missing."""
        events = self.dataset.events
        assert events.watch_seconds is not None, "the log needs watch_seconds"
        treated = self.in_b[events.user] & (events.ts >= self.start)
        lifted = replace(events, watch_seconds=events.watch_seconds * (1 + lift * treated))
        users = np.delete(np.arange(len(self.in_b)), np.flatnonzero(self.in_b)[: int(lost * self.in_b.sum())])
        members = Population(users, self.in_b[users].astype(int), np.full(len(users), self.start))
        ends = dict([max(self.ends.items())]) if last_only else self.ends
        return analyze_looks(replace(self.dataset, events=lifted), members, self.settings, ends, self.start)


def select_lifts(looks: list[Look], metric: str = "watch_seconds") -> list[Lift]:
    return [look.lifts["b"][metric] for look in looks if look.lifts]


def main(source: str, last_day: date, days: int, splits: int, share: float) -> None:
    dataset, read_days = (
        export_dataset(source, last_day),
        list_days_between(last_day - timedelta(days=days - 1), last_day),
    )
    outcomes: dict[str, list[bool]] = defaultdict(list)
    sizes = []
    for number in range(splits):
        split = Split(dataset, read_days, number, share)
        null_looks = split.analyze_looks()
        outcomes["A/A: false alarm on the split"].append(not null_looks[-1].sample_ratio_passed)
        outcomes[f"{LOST_USER_SHARE:.0%} of an arm lost: caught"].append(
            not split.analyze_looks(lost=LOST_USER_SHARE, last_only=True)[0].lifts
        )
        if not null_looks[-1].lifts:
            continue
        for metric in null_looks[-1].lifts["b"]:
            findings = {lift.finding for lift in select_lifts(null_looks, metric)}
            outcomes[f"A/A, {metric}: a win at any look"].append("better" in findings)
            outcomes[f"A/A, {metric}: a win or a loss at any look"].append(bool(findings & {"better", "worse"}))
        bounds = [(lift.low, lift.high) for lift in select_lifts(split.analyze_looks(INJECTED_LIFT))]
        covered = [low is None or high is None or low <= INJECTED_LIFT <= high for low, high in bounds]
        outcomes[f"Planted {INJECTED_LIFT:.0%}: covered at every look"].append(all(covered))
        last = select_lifts(null_looks)[-1]
        if last.detectable:
            sizes.append((last.detectable, last.variance_removed))
            (power_lift,) = select_lifts(split.analyze_looks(last.detectable, last_only=True))
            outcomes["Planted detectable lift: found at the last look"].append(power_lift.finding == "better")
    detectable, removed = np.mean(sizes, axis=0)
    print(f"{len(dataset.users):,} users, {days} daily looks; detectable {detectable:.1%}, CUPED removed {removed:.0%}")
    for name, hits in sorted(outcomes.items()):
        low, high = binomtest(sum(hits), len(hits)).proportion_ci()
        print(f"{name:<58}{np.mean(hits):>7.1%}  ({low:.1%} to {high:.1%}, {len(hits)} splits)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("last_day", type=date.fromisoformat)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--splits", type=int, default=1000)
    parser.add_argument("--share", type=float, default=0.5)
    main(**vars(parser.parse_args()))
