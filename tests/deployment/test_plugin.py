"""Installs examples/plugin as a separate package, and uses it as docs/plugins.md describes."""

import json
import tomllib

import pytest
import tomli_w

from tests.deployment.installs import Install, run_uv
from tests.support.airflow import PROJECT
from tests.support.feed import DAY1, DAY2

EXAMPLE = PROJECT / "examples/plugin"


@pytest.mark.parametrize(
    "path", ["pyproject.toml", "feed.toml", "src/watchnext_example/__init__.py", "tests/test_components.py"]
)
def test_manual_shows_the_example_package_verbatim(path):
    assert f"\n{(EXAMPLE / path).read_text()}```" in (PROJECT / "docs/plugins.md").read_text()


@pytest.mark.deployment
def test_installed_plugin_runs_in_dag_explain_and_server_and_is_named_when_missing(wheel, unused_feed, tmp_path):
    feed = unused_feed.copy(tmp_path / "feed")
    install = Install.create(tmp_path / "venv", f"{wheel}[airflow]", EXAMPLE, "pytest").at(
        feed.directory, **feed.variables
    )
    install.run(
        "pytest", "-p", "no:cacheprovider", "--rootdir", EXAMPLE, "-c", EXAMPLE / "pyproject.toml", EXAMPLE / "tests"
    )
    settings_file = feed.directory / "feed.toml"
    settings = tomllib.loads(settings_file.read_text()) | tomllib.loads((EXAMPLE / "feed.toml").read_text())
    settings_file.write_text(tomli_w.dumps(settings))
    install.run("watchnext", "init")
    (feed.directory / "dags/watchnext_feeds/default.toml").write_text(settings_file.read_text())
    install.run("airflow", "db", "migrate")

    install.run("airflow", "dags", "test", "watchnext_daily", "--conf", json.dumps({"day": DAY1}))

    report = json.loads(install.run("watchnext", "report", "--json"))
    (check,) = [check for check in report["checks"] if check["name"] == "top_video_share"]
    assert report["verdict"] == "published" and 0 < check["figure"] <= check["threshold"] == 0.995
    assert "tag_count" in report["model"]["training"]["importance"]
    user_id, video_ids = max(install.lists().items())
    explained = json.loads(install.run("watchnext", "recommend", user_id, "--explain", "--json"))
    assert any("most_liked" in video["why"]["sources"] for video in explained["videos"])
    with install.serve() as client:
        response = client.get("/v1/recommendations", params={"user_id": user_id, "instant": True}).json()
    assert response["instant"] and [video["video_id"] for video in response["videos"]] == video_ids

    held = install.attempt("watchnext", "run", "--day", DAY2, "--set", "checks.plugins.top_video_share.max_share=0.01")
    assert held.returncode == 3 and "top_video_share" in held.stdout
    edge = install.attempt("watchnext", "run", "--day", DAY2, "--set", "components.most_liked.prior_events=500")
    assert "components.most_liked.prior_events" in edge.stdout

    run_uv("pip", "uninstall", "--python", install.python, "watchnext-example")
    for command in (["run", "--day", DAY2], ["promote", 2, "--reason", "a test"]):
        result = install.attempt("watchnext", *command)
        assert result.returncode == 2 and "'most_liked'" in result.stderr and "watchnext.retrievers" in result.stderr
    assert install.lists()[user_id]
