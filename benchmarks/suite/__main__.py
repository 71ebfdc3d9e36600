"""Measures list quality against tuned baselines on public logs, then time and memory on simulated logs."""

import argparse
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

from benchmarks.suite.baselines import BASELINES, evaluate_baselines
from benchmarks.suite.converters import CONVERTERS, write_tables
from benchmarks.suite.load_logs import LAST_DAY, LOAD_SHAPES, write_load_log
from benchmarks.suite.product import run_product
from benchmarks.suite.protocol import format_scores, load_events, score_lists, split_events

# By log name: the horizon in days, and the test days.
TEST_DAYS = {
    "kuairand-full": (2, ["2022-05-01", "2022-05-03"]),
    "kuairand": (2, ["2022-05-01", "2022-05-03"]),
    "movielens": (7, ["2022-10-15", "2022-11-15"]),
    "movietweetings": (7, ["2013-09-09", "2013-09-16", "2013-09-23"]),
    "yambda": (7, ["2024-10-12", "2024-10-19"]),
}
SYSTEMS = [*BASELINES, "watchnext"]


def measure_quality(name: str, directory: Path, systems: list[str], overrides: list[str]) -> None:
    events, horizon_days = load_events(directory), TEST_DAYS[name][0]
    days = [date.fromisoformat(day) for day in TEST_DAYS[name][1]]
    tests = [split_events(events, day, horizon_days) for day in days]
    # The validation horizon ends at the first test cutoff, so tuning reads no test event.
    validation = split_events(events, days[0] - timedelta(days=horizon_days), horizon_days)
    if not all(split.relevant for split in (validation, *tests)):
        sys.exit(f"{directory} has no qualified watch in a validation or test window. Use the complete {name} log.")
    baselines = [system for system in systems if system in BASELINES]
    for system, parameters, scores in evaluate_baselines(baselines, validation, tests):
        print(f"{name:15} {system:11} {format_scores(scores)}  {parameters}", flush=True)
    if "watchnext" in systems:
        scores, verdicts = [], []
        for split in tests:
            lists, verdict = run_product(directory, split, overrides)
            scores.append(score_lists(lists, split.relevant))
            verdicts.append(verdict)
        print(f"{name:15} {'watchnext':11} {format_scores(scores)}  {', '.join(verdicts)}", flush=True)


def measure_load(name: str, directory: Path, scale: float, overrides: list[str]) -> None:
    write_load_log(LOAD_SHAPES[name], directory, scale)
    # A new interpreter, because a child's reported peak memory is never below its parent's.
    command = [sys.executable, "-m", "benchmarks.pipeline", f"--source={directory}", f"--day={LAST_DAY}"]
    subprocess.run(command + [f"--set={item}" for item in overrides], check=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("--originals", type=Path, help="holds kuairand/, movielens/ or movietweetings/, as published")
    parser.add_argument("--data", type=Path, default=Path("build/benchmark"), help="converted and generated logs")
    parser.add_argument("--logs", nargs="+", choices=[*TEST_DAYS, *LOAD_SHAPES], help="default: all that are available")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--scale", type=float, default=1, help="size of the simulated logs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the product")
    arguments = parser.parse_args(argv)

    for name in arguments.logs or [*TEST_DAYS, *LOAD_SHAPES]:
        directory = arguments.data / name
        if name in LOAD_SHAPES:
            measure_load(name, directory, arguments.scale, arguments.set)
            continue
        if arguments.originals and name in CONVERTERS:
            subdirectory, convert = CONVERTERS[name]
            if (arguments.originals / subdirectory).is_dir():
                write_tables(convert(arguments.originals / subdirectory), directory)
        if directory.is_dir():
            measure_quality(name, directory, arguments.systems, arguments.set)
        elif arguments.logs:
            parser.error(f"{directory} does not exist: pass the publisher's files with --originals, or set --data")
        else:
            print(f"{name:15} skipped: {directory} does not exist", flush=True)


if __name__ == "__main__":
    main()
