"""Compares the start-up cost of `--help`, `status` and DAG parsing with an earlier commit's.

Both are installed with the Airflow extra into new environments, each with its own pinned requirements.

Usage: python -m benchmarks.startup [--baseline d25ec5b] [--repeats 7]
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

PROJECT = Path(__file__).parents[1]
_PRINT_COST = "print(time.process_time() - start, len(sys.modules) - module_count)"
_CLI = f"""
import atexit, sys, time
start, module_count = time.process_time(), len(sys.modules)
atexit.register(lambda: {_PRINT_COST})
from watchnext.cli.main import main
main()
"""
# The DAG processor has imported Airflow before it parses a file.
_PARSE_DAG = f"""
import runpy, sys, time
import airflow.dag_processing.dagbag, airflow.sdk
start, module_count = time.process_time(), len(sys.modules)
runpy.run_path("dags/watchnext_daily.py")
{_PRINT_COST}
"""
CASES = {"--help": [_CLI, "--help"], "status": [_CLI, "status"], "daily DAG": [_PARSE_DAG]}


def install_commit(commit: str, directory: Path) -> None:
    """Extracts the commit into `directory`, and installs it into `directory`/.venv."""
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=PROJECT)
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    for command in (
        ["venv", "--python", sys.executable],
        ["pip", "install", "--python", ".venv", "--constraint", "requirements.txt", ".[airflow]"],
    ):
        subprocess.run([sys.executable, "-m", "uv", "--quiet", *command], cwd=directory, check=True)


def measure_startup(directory: Path, arguments: list[str]) -> tuple[float, int]:
    """CPU seconds, and the number of modules imported."""
    command, environment = [str(directory / ".venv/bin/python"), "-c", *arguments], {"HOME": str(directory)}
    seconds, module_count = subprocess.check_output(command, cwd=directory, env=environment, text=True).split()[-2:]
    return float(seconds), int(module_count)


def main(baseline: str, repeats: int) -> None:
    with TemporaryDirectory() as temporary_directory:
        directories = {baseline: Path(temporary_directory, "baseline"), "HEAD": Path(temporary_directory, "head")}
        for commit, directory in directories.items():
            install_commit(commit, directory)
        for case, arguments in CASES.items():
            for commit, directory in directories.items():
                # The minimum omits the first call, which compiles bytecode and creates the registry.
                seconds, module_count = min(measure_startup(directory, arguments) for _ in range(repeats))
                print(f"{case:10} {commit:10} {seconds:6.3f} s of CPU {module_count:5} modules", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="d25ec5b")
    parser.add_argument("--repeats", type=int, default=7)
    main(**vars(parser.parse_args()))
