"""A small simulated feed, operated through the command line and the DAGs."""

import io
import json
import os
import shutil
import sys
from concurrent.futures import Executor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import tomli_w

from watchnext.cli.main import main
from watchnext.data.simulation import FIRST_DAY, simulate
from watchnext.settings import load_settings

DAY1, DAY2, DAY3, DAY4 = (str(FIRST_DAY + timedelta(days=number)) for number in range(15, 19))
QUICK = (
    "list_size=20",
    "factorization.folds=2",
    "exposure.fits=1",
    "training.cutoffs=2",
    "training.max_trees=20",
    "operations.retries=0",
    # Retraining on so small a log moves NDCG@20 by up to 0.025. The gate still rejects a real regression.
    "checks.noise_floor=0.04",
)
FIXED_RULE = "ranker=tag_rule"  # personal lists, at a fraction of the cost


@dataclass(frozen=True)
class CommandResult:
    code: int
    out: str
    err: str


@dataclass
class Feed:
    directory: Path
    airflow: Executor | None = None
    extra_variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def create(cls, directory):
        feed = cls(Path(directory))
        simulate(feed.source, users=1500, videos=300, days=20)
        feed.configure()
        return feed

    def copy(self, directory, airflow=None):
        return Feed(shutil.copytree(self.directory, directory), airflow)

    @property
    def source(self):
        return self.directory / "source"

    @property
    def home(self):
        return self.directory / "home"

    @property
    def variables(self):
        return {
            "WATCHNEXT_HOME": str(self.home),
            "WATCHNEXT_SOURCE": str(self.source),
            "WATCHNEXT_CONFIG": str(self.directory / "feed.toml"),
            "WATCHNEXT_DATABASE_URL": "",
            "WATCHNEXT_ARTIFACTS_URL": "",
            **self.extra_variables,
        }

    def configure(self, *overrides):
        """Overwrite the settings file."""
        values = load_settings(overrides=[*QUICK, *overrides]).model_dump(mode="json", exclude_defaults=True)
        (self.directory / "feed.toml").write_text(tomli_w.dumps(values))

    def edit_events(self, change):
        path = self.source / "events.parquet"
        change(pd.read_parquet(path)).to_parquet(path, index=False)

    def lose_most_of(self, day):
        self.edit_events(lambda events: events[(events.ts.dt.strftime("%F") != day) | (events.index % 50 == 0)])

    def plant_leak(self, day):
        """Give each video its views in the day's holdout. Returns the override that lets the model read it."""
        events, videos = (pd.read_parquet(self.source / f"{name}.parquet") for name in ("events", "videos"))
        age = pd.Timestamp(day, tz="UTC") - events.ts.dt.floor("D")
        views = events.video_id[age.dt.days.between(0, 2)].value_counts()
        videos.assign(views=videos.video_id.map(views).fillna(0)).to_parquet(self.source / "videos.parquet")
        return 'features.video_columns=["views"]'

    def attempt(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.dict(os.environ, self.variables),
            mock.patch.object(sys, "argv", ["watchnext", *map(str, arguments)]),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as exit_info,
        ):
            main()
        code = exit_info.value.code or 0
        return (
            CommandResult(1, out.getvalue(), f"{code}\n")
            if isinstance(code, str)
            else CommandResult(code, out.getvalue(), err.getvalue())
        )

    def cli(self, *arguments):
        result = self.attempt(*arguments)
        assert result.code == 0, result
        return result.out

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json"))

    def run(self, day, *overrides):
        """Returns the day's verdict."""
        result = self.attempt("run", "--day", day, *(f"--set={override}" for override in overrides))
        assert result.code in (0, 3), result
        report = self.json("report", "--day", day)
        assert (result.code == 3) == (report["verdict"] in ("held", "bad_data"))
        return report["verdict"]

    def dag(self, kind, **conf):
        """Run a DAG through Airflow's task runner. Returns its outcome, and the tasks in the order they started."""
        return self.airflow.submit(_run_dag, self.variables, f"watchnext_{kind}", conf).result()

    def lists(self):
        self.cli("lists", "--out", self.directory / "lists.parquet")
        lists = {}
        for user_id, video_id, *_ in pd.read_parquet(self.directory / "lists.parquet").itertuples(index=False):
            lists.setdefault(user_id, []).append(video_id)
        return lists

    def live(self):
        """The live version, and the day of its lists."""
        live = self.json("status")["live"]
        return live["version"], live["day"]

    def artifacts(self):
        """The modification time of each artifact, by key."""
        root = self.home / "artifacts" / "default"
        return {str(path.relative_to(root)): path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file()}


def _run_dag(variables, dag_id, conf):
    with mock.patch.dict(os.environ, variables):
        from watchnext.orchestration.in_process import run_dag

        started = []
        return run_dag(dag_id, conf, started.append), started


@pytest.fixture(scope="session")
def unused_feed(tmp_path_factory):
    """Shared: copy it."""
    return Feed.create(tmp_path_factory.mktemp("unused"))


@pytest.fixture(scope="session")
def two_days(unused_feed, tmp_path_factory):
    """Shared: copy it. Version 1 is of DAY1, and version 2, which is live, of DAY2."""
    feed = unused_feed.copy(tmp_path_factory.mktemp("two_days") / "feed")
    assert [feed.run(DAY1), feed.run(DAY2)] == ["published"] * 2
    return feed
