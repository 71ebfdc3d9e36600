"""Kills a day's run with SIGKILL at random times while reading PostgreSQL's view, then reruns the day.

Every other kill is aimed at publishing, and the rest at the task with the fewest so far, since most tasks are too
short to be hit often by chance.
Usage: python -m benchmarks.kill_drill [--kills 100] [--seed 0] [--postgres URL]
"""

import argparse
import multiprocessing
import random
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from benchmarks.drills import add_postgres_option, compute_fingerprint, create_temporary_database
from watchnext.data.simulation import simulate
from watchnext.settings import Settings, load_settings
from watchnext.tasks.local_runner import list_task_ids, run_day
from watchnext.workspace import Workspace

TASK_IDS = list_task_ids(Settings())
USERS = 1_500
SMALL_SETTINGS = (
    "list_size=20",
    "factorization.folds=2",
    "exposure.fits=1",
    "training.cutoffs=2",
    "training.max_trees=30",
)
# One statement, as an application would send, on users from the first row loaded to the last.
READ_QUERY = sa.text("""
    SELECT user_id, day, model_version, videos FROM watchnext.recommendations
    WHERE feed = 'default' AND user_id IN ('', 'u0', 'u1250', 'u1499', 'u500', 'u999') ORDER BY user_id
""")
_PAUSE_SECONDS, _SLOW_SECONDS = 0.005, 0.25


class RunProcess:
    """A run in a forked process, which avoids repeating the imports."""

    def __init__(self, workspace: Workspace, day: date) -> None:
        context = multiprocessing.get_context("fork")
        self._start_times = context.RawArray("d", len(TASK_IDS))
        self.process = context.Process(target=run_day, args=(replace(workspace), day, self._record_start))
        self.process.start()

    def _record_start(self, stage: str) -> None:
        self._start_times[TASK_IDS.index(stage)] = time.monotonic()

    @property
    def stage(self) -> str:
        return max(zip(self._start_times, TASK_IDS, strict=True))[1] if any(self._start_times) else TASK_IDS[0]

    def get_seconds_since(self, stage: str) -> float:
        start_time = self._start_times[TASK_IDS.index(stage)]
        return time.monotonic() - start_time if start_time else -1


@dataclass
class Reader:
    connection: sa.Connection
    seen: Counter[str]

    def read(self) -> str:
        response = repr(self.connection.execute(READ_QUERY).all())
        self.seen[response] += 1
        return response

    def watch(self, child: RunProcess, until: Callable[[], bool] = lambda: False) -> None:
        last = 0.0
        while child.process.is_alive() and not until():
            # Nothing should change before publishing, and reads without pause would starve a small machine.
            if child.stage == "publish" or time.monotonic() - last > _SLOW_SECONDS:
                self.read()
                last = time.monotonic()
            time.sleep(_PAUSE_SECONDS)


@contextmanager
def open_reader(workspace: Workspace, response_counts: Counter[str]) -> Iterator[Reader]:
    engine = sa.create_engine(str(workspace.database_url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        yield Reader(connection, response_counts)


@contextmanager
def copy_workspace(workspace: Workspace, server: str, artifacts: Path) -> Iterator[Workspace]:
    with TemporaryDirectory() as directory, create_temporary_database(server, copy_of=workspace.database_url) as url:
        yield replace(workspace, home=shutil.copytree(artifacts, Path(directory, "home")), database_url=url)


def kill_once(workspace: Workspace, day: date, reader: Reader, stage: str, delay: float) -> str | None:
    """Returns the stage that the kill hit, or None if the run was over by then."""
    child = RunProcess(workspace, day)
    reader.watch(child, until=lambda: child.get_seconds_since(stage) >= delay)
    child.process.kill()
    child.process.join()
    reader.read()
    return child.stage if child.process.exitcode == -9 else None


def run_to_completion(workspace: Workspace, day: date, reader: Reader | None = None) -> RunProcess:
    child = RunProcess(workspace, day)
    if reader:
        reader.watch(child)
    child.process.join()
    if child.process.exitcode:
        sys.exit(f"A run of {day} failed.")
    return child


def run_drill(directory: Path, server: str, url: str, kills: int, rng: random.Random) -> bool:
    day = simulate(directory / "source", users=USERS, videos=400, days=16)
    start = Workspace(
        load_settings(overrides=SMALL_SETTINGS), directory / "start", url, None, str(directory / "source")
    )
    # Loads the compiled kernels for the forks. It must not train, since OpenMP hangs in a fork once it has run.
    run_day(
        Workspace(
            load_settings(overrides=[*SMALL_SETTINGS, "ranker=tag_rule"]), directory / "warm", None, None, start.source
        ),
        day,
    )
    run_to_completion(start, day - timedelta(days=1))

    with copy_workspace(start, server, start.home) as uninterrupted, open_reader(uninterrupted, Counter()) as reader:
        before, child = reader.read(), run_to_completion(uninterrupted, day, reader)
        ages = [*map(child.get_seconds_since, TASK_IDS), 0]
        seconds = {stage: age - next_age for stage, (age, next_age) in zip(TASK_IDS, pairwise(ages), strict=True)}
        after, expected = reader.read(), compute_fingerprint(uninterrupted)
        # With these artifacts, a run proceeds directly to publishing.
        finished = shutil.copytree(uninterrupted.home, directory / "finished")

    response_counts, kill_counts, mismatch_count, swapped_count = Counter[str](), Counter[str](), 0, 0
    while kill_counts.total() < kills:
        target_task = "publish" if kill_counts.total() % 2 else min(TASK_IDS, key=kill_counts.__getitem__)
        artifacts = finished if target_task == "publish" else start.home
        with copy_workspace(start, server, artifacts) as workspace, open_reader(workspace, response_counts) as reader:
            delay = rng.uniform(0, seconds[target_task])
            if (stage := kill_once(workspace, day, reader, target_task, delay)) != target_task:
                seconds[target_task] /= 2  # the task was faster than in the run that was timed
            if stage is None:
                continue
            kill_counts[stage] += 1
            swapped_count += reader.read() == after
            run_to_completion(workspace, day, reader)
            mismatch_count += compute_fingerprint(workspace) != expected or reader.read() != after
            print(f"Kill {kill_counts.total()} hit {stage}.", file=sys.stderr)

    inconsistent_count = response_counts.total() - response_counts[before] - response_counts[after]
    print(
        f"{kills} kills: {', '.join(f'{kill_counts[stage]} in {stage}' for stage in TASK_IDS)}; "
        f"{swapped_count} after the swap."
    )
    print(
        f"{response_counts.total():,} reads: {response_counts[before]:,} of the old lists, "
        f"{response_counts[after]:,} of the new, {inconsistent_count} of neither."
    )
    print(f"{kills - mismatch_count} of {kills} reruns ended with the models and lists of the uninterrupted run.")
    return before != after and not inconsistent_count and not mismatch_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    add_postgres_option(parser)
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory, create_temporary_database(arguments.postgres) as url:
        passed = run_drill(Path(directory), arguments.postgres, url, arguments.kills, random.Random(arguments.seed))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
