"""Times one day from the CLI and through the daily DAG under a real scheduler, each from an empty home.

Usage: python -m benchmarks.airflow_overhead SOURCE DAY [--set KEY=VALUE]...
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.drills import DAILY, compute_fingerprint, run_scheduler, wait_for_runs
from watchnext.settings import load_settings
from watchnext.workspace import Workspace


def time_cli(workspace: Workspace, day: str, overrides: list[str]) -> float:
    command = [Path(sys.executable).with_name("watchnext"), "run", "--source", workspace.source, "--day", day]
    start = time.perf_counter()
    subprocess.run(
        [*map(str, command), *(f"--set={override}" for override in overrides)],
        env={**os.environ, **workspace.variables, "WATCHNEXT_CONFIG": ""},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start


def time_dag(workspace: Workspace, day: str) -> float:
    """From the run's start to its end, as Airflow records them."""
    with run_scheduler(workspace) as airflow:
        airflow.call("dags", "trigger", DAILY, "--conf", json.dumps({"day": day, "wait": False}))
        (run,) = wait_for_runs(airflow, "manual", 1)
    if run.state != "success":
        sys.exit("The DAG run failed.")
    return (run.end - run.start).total_seconds()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("day")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()

    with TemporaryDirectory() as directory:
        cli_workspace = Workspace(
            load_settings(overrides=arguments.set), Path(directory, "cli"), source_override=arguments.source
        )
        dag_workspace = replace(cli_workspace, home=Path(directory, "dag"))
        cli_seconds, dag_seconds = (
            time_cli(cli_workspace, arguments.day, arguments.set),
            time_dag(dag_workspace, arguments.day),
        )
        is_identical = compute_fingerprint(cli_workspace) == compute_fingerprint(dag_workspace)
    print(
        f"CLI {cli_seconds:.1f} s, DAG {dag_seconds:.1f} s: "
        f"Airflow adds {dag_seconds - cli_seconds:.1f} s ({dag_seconds / cli_seconds:.2f}x)."
    )
    print(f"The model and the lists are {'identical' if is_identical else 'DIFFERENT'}.")
    sys.exit(not is_identical)


if __name__ == "__main__":
    main()
