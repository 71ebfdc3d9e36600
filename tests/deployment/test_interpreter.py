"""`operations.python`, from an Airflow that has watchnext's code and none of its numeric libraries."""

import json

import pytest

from tests.deployment.installs import Install
from tests.support.feed import DAY1, DAY2

pytestmark = pytest.mark.deployment

RUN_DAGS = """
import json, os, pathlib, sys
from watchnext.orchestration.in_process import run_dag

results = []
for kind, conf, settings in json.loads(sys.argv[1]):
    pathlib.Path(os.environ["WATCHNEXT_CONFIG"]).write_text(settings)
    started = []
    outcome = run_dag(f"watchnext_{kind}", conf, started.append)
    results.append([started, {task: problem.cause for task, problem in outcome.problems.items()}])
pathlib.Path("results.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def bare_airflow(wheel, tmp_path_factory):
    install = Install.create(tmp_path_factory.mktemp("bare"), "apache-airflow", "pygal")
    install.add("--no-deps", wheel)
    install = install.at(tmp_path_factory.mktemp("bare_home"))
    install.run("watchnext", "init")
    (install.directory / "dags/watchnext_feeds/default.toml").unlink()
    assert not install.has("numpy") and install.has("watchnext.ui.app")
    return install


@pytest.fixture
def feed(unused_feed, tmp_path):
    return unused_feed.copy(tmp_path / "feed")


def create_settings_text(feed, python):
    feed.configure(f"operations.python={python}", "operations.retries=1", "operations.retry_seconds=0")
    return (feed.directory / "feed.toml").read_text()


def run_dags(install, feed, runs):
    """For each run, the tasks that started and the causes of those that failed. Airflow starts once for all."""
    install.at(install.directory, **feed.variables).run("python", "-c", RUN_DAGS, json.dumps(runs))
    return json.loads((install.directory / "results.json").read_text())


def test_every_dag_with_external_interpreter_runs_and_gives_same_lists(
    bare_airflow, feed, without_airflow, expected_lists
):
    confs = {
        "daily": {"day": DAY1},
        "tune": {"day": DAY2, "trials": 1, "splits": 1},
        "promote": {"action": "rollback", "version": 1, "reason": "a test"},
        "experiment": {},
        "cleanup": {},
        "watchdog": {},
    }
    settings = create_settings_text(feed, without_airflow.python)
    for started, problems in run_dags(bare_airflow, feed, [(kind, conf, settings) for kind, conf in confs.items()]):
        assert started and not problems
    assert feed.lists() == expected_lists


def test_external_interpreter_with_permanent_error_fails_without_retry(
    bare_airflow, feed, without_airflow, wheel, tmp_path
):
    empty, newer = Install.create(tmp_path / "empty", "pydantic"), Install.create(tmp_path / "newer", "pydantic")
    newer.add("--no-deps", wheel)
    (next(newer.venv.glob("lib/*/site-packages/watchnext")) / "new.py").write_text("NEW = 1")
    feed.edit_events(lambda events: events.drop(columns="video_id"))
    causes = {
        without_airflow.python: "video_id",
        tmp_path / "nowhere": "no interpreter at",
        empty.python: "Install watchnext there",
        newer.python: "different versions",
    }
    runs = [("daily", {"day": DAY1, "wait": False}, create_settings_text(feed, python)) for python in causes]
    for (started, problems), message in zip(run_dags(bare_airflow, feed, runs), causes.values(), strict=True):
        assert started == ["wait_for_day", "export"] and message in problems["export"]
