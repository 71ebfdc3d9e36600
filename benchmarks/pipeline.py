"""Times `watchnext run` from an empty home: seconds and peak memory per step, and the peers beside it if given.

Without a source it runs on the simulated platform at several sizes. It publishes to PostgreSQL if given a server.
Usage: python -m benchmarks.pipeline [--source DIRECTORY... --day DAY] [--set KEY=VALUE]... [--peers PYTHON SCRIPT]
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.drills import add_postgres_option, create_temporary_database
from watchnext.data.simulation import simulate
from watchnext.reporting.report import Report, StepCost, build_report
from watchnext.settings import load_settings
from watchnext.workspace import Workspace

SIMULATED_USERS = 20_000, 100_000, 500_000
_WARM_UP_USERS = 3_000


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    megabytes: float


def run_timed(command: list[str], variables: dict[str, str]) -> tuple[ResourceUsage, str]:
    """The duration and peak memory of the process, including imports, and its stdout."""
    start = time.perf_counter()
    # Importing watchnext sets this, and a peer must run with OpenMP's own default.
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    with subprocess.Popen(command, env=inherited | variables, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{output}{Path(command[0]).name} ended with code {os.waitstatus_to_exitcode(status)}.")
    return ResourceUsage(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6), output


def run_day(source: str, day: date, overrides: list[str], server: str | None) -> tuple[ResourceUsage, Report]:
    with TemporaryDirectory() as home, create_temporary_database(server) if server else nullcontext() as url:
        workspace = Workspace(load_settings(overrides=overrides), Path(home), url, None, source)
        command = [str(Path(sys.executable).with_name("watchnext")), "run", "--day", str(day)]
        cost, _ = run_timed(
            command + [f"--set={item}" for item in overrides], workspace.variables | {"WATCHNEXT_CONFIG": ""}
        )
        with workspace.registry.read() as db:
            return cost, build_report(db)


def group_steps(report: Report) -> dict[str, list[StepCost]]:
    """The tasks of each step, such as its folds or shards, in the order in which they started."""
    groups = defaultdict(list)
    for step in sorted(report.steps, key=lambda step: step.started_at):
        groups[step.step.rstrip(" 0123456789")].append(step)
    return groups


def summarize_steps(report: Report) -> dict[str, ResourceUsage]:
    """Folds and shards count as one step each, from the first one's start to the last one's end."""
    costs = {}
    for name, parts in group_steps(report).items():
        span = max(part.started_at + timedelta(seconds=part.seconds) for part in parts) - parts[0].started_at
        costs[name] = ResourceUsage(span.total_seconds(), max(part.peak_megabytes for part in parts))
    return costs


def print_result(name: str, total: ResourceUsage, report: Report) -> None:
    print(f"\n{name}: {report.verdict}, lists by {report.served_by}")
    for step, cost in (summarize_steps(report) | {"whole run, with imports": total}).items():
        print(f"  {step:24} {cost.seconds:8.1f} s {cost.megabytes:7.0f} MB", flush=True)


def print_peer_results(peers: list[str], source: str, day: date, horizon_days: int, own_usage: ResourceUsage) -> None:
    """The script times each peer's fit and recommend alone; the memory is that of its whole process."""
    for peer in ("implicit-als", "rectools-two-stage"):
        total, output = run_timed([*peers, source, str(horizon_days), str(day), "--time", "--only", peer], {})
        seconds = float(output.split()[-2])
        print(f"  {peer:24} {seconds:8.1f} s {total.megabytes:7.0f} MB  {seconds / own_usage.seconds:.1f} times ours")


def iterate_simulated_sources(directory: str) -> Iterator[tuple[str, str, date]]:
    """One at a time, since a child's peak memory is never reported below its parent's."""
    for users in SIMULATED_USERS:
        yield f"{users:,} simulated users", f"{directory}/{users}", simulate(f"{directory}/{users}", users=users)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", nargs="+", default=[], metavar="DIRECTORY", help="smallest first")
    parser.add_argument("--day", type=date.fromisoformat)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--peers", nargs=2, metavar=("PYTHON", "SCRIPT"), help="timed on the first source")
    add_postgres_option(parser, required=False)
    arguments = parser.parse_args()
    if bool(arguments.source) != bool(arguments.day):
        parser.error("give --source and --day together")

    with TemporaryDirectory() as directory:
        # Compiled kernels are cached on a machine's first run, which is no part of a day's cost.
        run_day(f"{directory}/warm", simulate(f"{directory}/warm", users=_WARM_UP_USERS), arguments.set, None)
        first = None
        for name, source, day in [
            (item, item, arguments.day) for item in arguments.source
        ] or iterate_simulated_sources(directory):
            total, report = run_day(source, day, arguments.set, arguments.postgres)
            print_result(name, total, report)
            if first:
                print(f"  {total.seconds / first.seconds:.1f} times the time of the first")
            elif arguments.peers:
                print_peer_results(
                    arguments.peers, source, day, load_settings(overrides=arguments.set).horizon_days, total
                )
            first = first or total


if __name__ == "__main__":
    main()
