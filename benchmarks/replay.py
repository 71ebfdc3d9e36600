"""Runs consecutive days through the pipeline, to count false alarms.

Usage: python -m benchmarks.replay SOURCE FIRST_DAY LAST_DAY [--set KEY=VALUE]...
A failed check that holds the model is marked with !; the others warn.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

from watchnext.checks.model.runner import CHECKS
from watchnext.data.days import list_days_between
from watchnext.reporting.report import Report, read_report
from watchnext.settings import load_settings
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace


def run_and_print(workspace: Workspace, day: date, label: str = "") -> Report:
    report = read_report(workspace, run_day(workspace, day))
    metrics = report.evaluation.metrics if report.evaluation else {}
    values = " ".join(f"{name} {segments['all'].ndcg20:.4f}" for name, segments in metrics.items())
    failed = " ".join(f"{check.name}{'!' * check.blocking}" for check in report.checks if not check.passed)
    print(f"{label or day} {report.verdict:9} {report.served_by} | {values} | {failed}", flush=True)
    return report


def replay_days(workspace: Workspace, days: Sequence[date]) -> None:
    reports = [run_and_print(workspace, day) for day in days]
    print(dict(Counter(report.verdict for report in reports)))
    checks_by_name = defaultdict(list)
    for check in (check for report in reports for check in report.checks):
        is_first_model = check.name == "metric_jump" and not check.blocking  # its figure is no ratio
        if check.name in (*CHECKS, "quality") and check.figure is not None and not is_first_model:
            checks_by_name[check.name].append(check)
    for name, checks in checks_by_name.items():
        values, failures = [check.figure or 0 for check in checks], sum(not check.passed for check in checks)
        print(f"{name:20} {min(values):.3f} to {max(values):.3f}, limit {checks[-1].threshold:.3f}, {failures} failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("days", nargs=2, type=date.fromisoformat)
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        workspace = Workspace(load_settings(None, args.set), Path(directory) / "home", source_override=args.source)
        replay_days(workspace, list_days_between(*args.days))


if __name__ == "__main__":
    main()
