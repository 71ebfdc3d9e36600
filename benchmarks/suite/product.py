"""Runs the product through its CLI on the events before a cutoff, and reads back the lists that it serves."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow.parquet as pq

from benchmarks.suite.protocol import Lists, TemporalSplit

_CHECK_FAILED_EXIT_CODE = 3


def read_lists(path: Path) -> Lists:
    """Reads the output of `watchnext lists`, in which the fallback list has no `user_id`."""
    rows = pd.read_parquet(path).sort_values("rank", kind="stable")
    grouped = rows.video_id.astype(str).groupby(rows.user_id.astype("string").fillna("")).agg(list)
    return {user_id or None: video_ids for user_id, video_ids in grouped.items()}


def run_product(log_directory: Path, split: TemporalSplit, overrides: list[str]) -> tuple[Lists, str]:
    """The lists served after one run from an empty home, and the run's verdict and ranker."""
    executable = str(Path(sys.executable).with_name("watchnext"))
    with TemporaryDirectory() as temporary_directory:
        source, output = Path(temporary_directory, "source"), Path(temporary_directory, "lists.parquet")
        source.mkdir()
        events = pd.read_parquet(next(log_directory.glob("events*")), filters=[("ts", "<", split.cutoff)])
        events.to_parquet(source / "events.parquet", index=False)
        for table in "videos.parquet", "users.parquet":
            if (log_directory / table).exists():
                shutil.copyfile(log_directory / table, source / table)

        environment = {name: value for name, value in os.environ.items() if not name.startswith("WATCHNEXT_")}
        environment |= {"WATCHNEXT_HOME": f"{temporary_directory}/home", "WATCHNEXT_CONFIG": ""}

        def run_command(*arguments: str) -> str:
            result = subprocess.run([executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True)
            # After a failed check the fallback lists are served, and those are scored.
            if result.returncode != _CHECK_FAILED_EXIT_CODE:
                result.check_returncode()
            return result.stdout

        day = split.cutoff.date() - timedelta(days=1)
        defaults = [f"horizon_days={split.horizon_days}"]
        if (source / "users.parquet").exists():
            user_columns = [name for name in pq.read_schema(source / "users.parquet").names if name != "user_id"]
            defaults.append(f"features.user_columns={json.dumps(user_columns)}")
        settings = [f"--set={item}" for item in (*defaults, *overrides)]
        run_command("run", f"--source={source}", f"--day={day}", *settings)
        run_command("lists", f"--out={output}")
        report = json.loads(run_command("report", "--json"))
        return read_lists(output), f"{day} {report['verdict']} by {report['served_by']}"
