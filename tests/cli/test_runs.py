import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from tests.support.airflow import PROJECT, find_free_port
from tests.support.feed import DAY1, DAY2, DAY3, FIXED_RULE
from tests.support.logs import write_source


def test_rerun_reuses_artifacts_and_adds_no_version(feed):
    def get_artifact_times():
        return {key: time for key, time in feed.artifacts().items() if key.endswith((".npz", ".parquet", "card.json"))}

    before = get_artifact_times(), feed.lists(), feed.json("models")
    assert feed.run(DAY2) == "published"
    assert (get_artifact_times(), feed.lists(), feed.json("models")) == before


def test_rerun_after_source_repair_replaces_that_day(new_feed):
    feed = new_feed
    all_events = pd.read_parquet(feed.source / "events.parquet")
    feed.run(DAY1)
    feed.lose_most_of(DAY2)
    assert (feed.run(DAY2), feed.live()) == ("bad_data", (1, DAY1))
    feed.edit_events(lambda _: all_events)
    assert (feed.run(DAY2), feed.live()) == ("published", (2, DAY2))

    video = feed.lists()["u0"][0]
    late = all_events[all_events.ts.dt.strftime("%F") == DAY2].head(1).assign(user_id="u0", video_id=video)
    feed.edit_events(lambda events: pd.concat([events, late]))
    assert (feed.run(DAY2), feed.live()) == ("published", (3, DAY2))
    assert video not in feed.lists()["u0"]


def test_run_with_persistent_data_fault_stays_bad_data(new_feed):
    feed, path = new_feed, new_feed.source / "videos.parquet"
    videos = pd.read_parquet(path)
    videos.assign(removed_at=videos.video_id[:3].map(lambda _: "2024-01-05")).to_parquet(path)
    feed.run(DAY1)
    videos.to_parquet(path)
    assert feed.run("2024-01-20") == "bad_data" and "removals" in feed.json("report")["summary"]


def test_run_on_future_day_is_refused(new_feed):
    new_feed.edit_events(lambda events: events.assign(ts=events.ts + pd.Timedelta(days=36525)))
    result = new_feed.attempt("run", "--day", "2124-01-16")
    assert result.code == 2 and "to today" in result.err


def test_run_with_later_events_removed_gives_same_lists(feed, unused_feed, tmp_path):
    truncated_feed = unused_feed.copy(tmp_path / "cut")
    truncated_feed.edit_events(lambda events: events[events.ts.dt.strftime("%F") <= DAY2])
    truncated_feed.run(DAY2)
    assert truncated_feed.lists() == feed.lists()


@pytest.mark.parametrize("count", [50, 10_000])
def test_run_with_only_required_columns_lists_every_user(new_feed, tmp_path, count):
    events = pd.read_parquet(new_feed.source / "events.parquet")[["user_id", "video_id", "ts"]]
    events = events[events.ts.dt.strftime("%F") <= DAY2].sort_values("ts").tail(count)
    new_feed.configure()
    new_feed.cli("run", "--day", DAY2, "--source", write_source(tmp_path / "bare", events))
    assert set(new_feed.lists()) == {"", *events.user_id}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--day", DAY3, "--set", "source.events.columns.ts=when"], "when"),
        (["run", "--day", DAY3, "--source", "no/such/folder"], "no/such/folder"),
        (["run", "--day", "2024-06-01"], "2024-06-01"),
        (["run", "--day", DAY3, "--set", "horizon_day=2"], "Did you mean horizon_days"),
        (["run", "--day", DAY3, "--set", "ranker=lightgmb"], "Did you mean lightgbm"),
        (["run", "--day", DAY3, "--config", "no-such.toml"], "no-such.toml"),
        (["rollback", "--to", "99", "--reason", "a typo"], "no model version 99"),
        (["rollback", "--reason", " "], "reason is empty"),
        (["accept", "volume", "--reason", "a typo"], "none"),
        (["unpin"], "No model is pinned"),
        (["unblock", "v1"], "not blocked"),
        (["forget"], "at least one user"),
        (["demo", "--source", "."], "DAY="),
    ],
)
def test_command_with_bad_input_prints_one_line_and_keeps_lists(feed, arguments, message):
    before = feed.lists()
    result = feed.attempt(*arguments)
    assert result.code == 2 and result.err.count("\n") == 1 and message in result.err
    assert feed.lists() == before


def test_doctor_names_each_failed_dependency_without_password(new_feed):
    assert new_feed.cli("doctor").count("ok ") == 4
    new_feed.extra_variables["WATCHNEXT_DATABASE_URL"] = f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/db"
    result = new_feed.attempt("doctor", "--source", "no/such/folder")
    assert result.code == 2 and "the source and the registry" in result.err
    assert "hunter2" not in result.out + result.err


def test_demo_runs_on_simulation_and_keeps_real_feed(feed):
    before = feed.lists()
    feed.configure(FIXED_RULE)
    command = [sys.executable, "-c", "from watchnext.cli.main import main; main()", "demo"]
    variables = os.environ | feed.variables | {"WATCHNEXT_SOURCE": ""}
    result = subprocess.run(command, env=variables, cwd=PROJECT, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    for message in ("published", "SIMULATED", "popularity", "User u", "--html"):
        assert message in result.stdout
    assert feed.lists() == before


def test_real_run_replaces_later_simulated_runs(new_feed):

    simulated = shutil.copytree(new_feed.source, new_feed.home / "simulated")
    new_feed.cli("run", "--day", DAY3, "--source", simulated)
    assert new_feed.json("report")["simulated"]
    assert (new_feed.run(DAY1), new_feed.live()) == ("published", (1, DAY1))
