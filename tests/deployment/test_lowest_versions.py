"""Runs the product on the lowest version of each direct dependency that pyproject.toml allows."""

import json

import pytest

from tests.deployment.installs import Install, run_uv
from tests.support.airflow import PROJECT
from tests.support.feed import DAY1, DAY2

pytestmark = pytest.mark.deployment


@pytest.fixture(scope="module")
def lowest_versions(wheel, tmp_path_factory):
    install = Install.create_empty(tmp_path_factory.mktemp("lowest_versions"))
    requirements = "--requirements", PROJECT / "pyproject.toml", "--extra", "neural"
    run_uv("pip", "install", "--python", install.python, "--resolution", "lowest-direct", *requirements)
    install.add("--no-deps", wheel)
    return install


def test_commands_and_server_on_lowest_versions_work(lowest_versions, unused_feed, tmp_path):
    feed = unused_feed.copy(tmp_path / "feed")
    install = lowest_versions.at(feed.directory, **feed.variables)
    assert "rollback" in install.run("watchnext", "--help")
    install.run("watchnext", "doctor")
    install.run("watchnext", "run", "--day", DAY1, "--set", "ranker=neural", "--set", "neural.epochs=1")
    install.run("watchnext", "run", "--day", DAY2)
    install.run("watchnext", "tune", "--day", DAY2, "--trials", 1, "--splits", 1)
    install.run("watchnext", "report", "--html", "report.html")
    models = json.loads(install.run("watchnext", "models", "--json"))
    assert [model["ranker"] for model in models if model["verdict"]] == ["neural", "lightgbm"]

    user_id, video_ids = max(install.lists().items())
    with install.serve() as client:
        response = client.get("/v1/recommendations", params={"user_id": user_id, "instant": True}).json()
    assert response["instant"] and [video["video_id"] for video in response["videos"]] == video_ids
