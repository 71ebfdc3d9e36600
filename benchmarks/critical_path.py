"""Derives a run's critical path and serial share from the task times in its report.

The critical path is the duration with a worker for every mapped task, without Airflow's scheduling delays. Tasks that
`watchnext run` executes concurrently share its threads, so their times are upper bounds.
Usage, with the feed's WATCHNEXT_* variables set: python -m benchmarks.critical_path [--day DAY]
"""

import argparse
from datetime import date

from benchmarks.pipeline import group_steps, summarize_steps
from watchnext.reporting.report import Report, build_report
from watchnext.workspace import Workspace

MAPPED_STEPS = "factorize", "fit retrievers", "score"


def print_critical_path(report: Report) -> None:
    groups, usages = group_steps(report), summarize_steps(report)
    longest_seconds = {name: max(task.seconds for task in tasks) for name, tasks in groups.items()}
    print(f"{'Step':20}{'Tasks':>6}{'Elapsed':>11}{'Longest':>11}{'Peak':>11}")
    for name, usage in usages.items():
        seconds = f"{usage.seconds:9.1f} s{longest_seconds[name]:9.1f} s"
        print(f"{name:20}{len(groups[name]):6}{seconds}{usage.megabytes:8.0f} MB")
    elapsed_seconds, path_seconds = sum(usage.seconds for usage in usages.values()), sum(longest_seconds.values())
    serial_seconds = sum(usage.seconds for name, usage in usages.items() if name not in MAPPED_STEPS)
    print(f"Elapsed: {elapsed_seconds:.1f} s.")
    print(f"Critical path: {path_seconds:.1f} s, a speedup of {elapsed_seconds / path_seconds:.1f} with more workers.")
    print(f"Serial share, in steps of one task: {serial_seconds / elapsed_seconds:.0%} ({serial_seconds:.1f} s).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--day", type=date.fromisoformat, help="by default the latest")
    day = parser.parse_args().day
    with Workspace.open().registry.read() as db:
        print_critical_path(build_report(db, day))


if __name__ == "__main__":
    main()
