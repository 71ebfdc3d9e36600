"""Upgrades a feed that the first release wrote. That release is built from git history."""

import json
import re
import subprocess
from dataclasses import dataclass
from typing import Any

import pytest

from tests.deployment.installs import Install, run_uv
from tests.support.airflow import PROJECT
from tests.support.feed import DAY1, DAY2, DAY3, DAY4, Feed

pytestmark = pytest.mark.deployment

RELEASED_COMMIT = "d25ec5b"
SIMULATE = "from watchnext.data.simulation import simulate; simulate('source', users=1500, videos=300, days=20)"
# Literal text, because these must stay what a user of the release wrote. The gate has its default thresholds.
SETTINGS = """
list_size = 20
factorization.folds = 2
exposure.fits = 1
training = { cutoffs = 2, max_trees = 20 }
"""
EXPERIMENT_SETTINGS = """
[experiment]
name = "ranker_vs_tags"
arms.tags = { share = 0.5, settings.ranker = "tag_rule" }
arms.ranker = { share = 0.5 }
"""
READ_COMMANDS = [
    ("models",),
    ("status",),
    ("experiment", "report"),
    *(("report", "--day", day) for day in (DAY1, DAY2, DAY3)),
]
# These depend on the clock, or are advice that is composed when a report is read.
UNSTORED_FIELDS = {"age_hours", "problems", "next_step"}


@dataclass(frozen=True)
class ReleasedState:
    lists: dict[str, list[str]]
    outputs: dict[tuple[str, ...], Any]
    blocked_video_id: str
    erased_user_id: str


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    source_directory = tmp_path_factory.mktemp("released_source")
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=PROJECT)
    subprocess.run(["tar", "-x", "-C", source_directory], input=archive, check=True)
    install = Install.create_empty(tmp_path_factory.mktemp("released_venv"))
    constraints = source_directory / "requirements.txt"
    run_uv("pip", "install", "--python", install.python, "--constraint", constraints, source_directory)
    return install


@pytest.fixture(params=["sqlite", "postgresql"])
def feed(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else ""
    return Feed(tmp_path, extra_variables={"WATCHNEXT_DATABASE_URL": url})


def write_released_state(release, feed):
    install, settings_file = release.at(feed.directory, **feed.variables), feed.directory / "feed.toml"
    install.run("python", "-c", SIMULATE)
    settings_file.write_text(SETTINGS)
    for day in (DAY1, DAY2):
        install.run("watchnext", "run", "--day", day)
    install.run("watchnext", "rollback", "--reason", "complaints")
    install.run("watchnext", "unpin", "--reason", "resolved")
    settings_file.write_text(SETTINGS + EXPERIMENT_SETTINGS)
    install.run("watchnext", "run", "--day", DAY3)
    lists = install.lists()
    blocked_video_id, erased_user_id = lists[""][0], max(lists)
    install.run("watchnext", "block", blocked_video_id, "--reason", "takedown")
    install.run("watchnext", "forget", erased_user_id, "--reason", "request")
    outputs = {command: json.loads(install.run("watchnext", *command, "--json")) for command in READ_COMMANDS}
    return ReleasedState(install.lists(), outputs, blocked_video_id, erased_user_id)


def find_differences(expected, actual, path=""):
    """Paths at which `actual` lacks or changes a value of `expected`. It may have additional fields."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected.keys() - UNSTORED_FIELDS:
            yield from find_differences(expected[key], actual.get(key, "<missing>"), f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*pair, f"{path}[{index}]")
    elif expected != actual:
        yield f"{path}: {expected!r} became {actual!r}"


def test_upgrade_from_release_keeps_stored_state_then_publishes_and_rolls_back(release, feed):
    released = write_released_state(release, feed)
    actions = {entry["action"] for entry in released.outputs[("status",)]["actions"]}
    assert actions == {"rollback", "unpin", "block", "forget"}
    assert [model["verdict"] for model in released.outputs[("models",)][:3]] == ["published"] * 3
    assert len(released.lists) > 1000 and released.outputs["experiment", "report"]

    feed.cli("db", "upgrade")

    assert feed.lists() == released.lists
    for command, expected in released.outputs.items():
        assert list(find_differences(expected, feed.json(*command))) == [], command
    user_id = max(released.lists)
    explained = feed.json("recommend", user_id, "--explain")
    assert [video["video_id"] for video in explained["videos"]] == released.lists[user_id]

    released_live = feed.live()
    assert feed.run(DAY4) == "published", feed.json("report")["summary"]
    new_lists = feed.lists()
    assert new_lists != released.lists
    assert released.erased_user_id not in new_lists
    assert not any(released.blocked_video_id in video_ids for video_ids in new_lists.values())

    feed.cli("rollback", "--reason", "back to the lists of the release")
    assert feed.live() == released_live
    assert feed.lists() == released.lists


def test_settings_file_with_every_released_setting_loads(release, tmp_path):
    release.at(tmp_path).run("watchnext", "init")
    commented = (tmp_path / "dags/watchnext_feeds/default.toml").read_text()
    text, setting_count = re.subn(r"(?m)^# (\w+ = \S)", r"\1", commented)
    assert setting_count > 100
    (tmp_path / "feed.toml").write_text(text)

    assert Feed(tmp_path).json("status")["feed"] == "default"
