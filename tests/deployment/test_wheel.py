import json

import pytest

from tests.support.feed import DAY1

pytestmark = pytest.mark.deployment


def test_daily_dag_from_wheel_gives_expected_lists(with_airflow, unused_feed, expected_lists, tmp_path):
    airflow = with_airflow.at(tmp_path, WATCHNEXT_SOURCE=unused_feed.source)
    airflow.run("watchnext", "init")
    (tmp_path / "dags/watchnext_feeds/default.toml").write_text((unused_feed.directory / "feed.toml").read_text())
    airflow.run("airflow", "db", "migrate")
    airflow.run("airflow", "dags", "test", "watchnext_daily", "--conf", json.dumps({"day": DAY1}))
    assert airflow.lists() == expected_lists
    airflow.run("watchnext", "report", "--html", "report.html")
    assert "published" in (tmp_path / "report.html").read_text()


def test_serve_without_airflow_returns_instant_lists(one_process, expected_lists):
    assert not one_process.has("airflow")
    user, videos = max(expected_lists.items())
    with one_process.serve() as client:
        response = client.get("/v1/recommendations", params={"user_id": user, "instant": True}).json()
    assert response["instant"] and [video["video_id"] for video in response["videos"]] == videos


@pytest.mark.parametrize(
    ("module", "extra", "setting", "command"),
    [
        ("redis", "redis", 'sinks.cache = {type = "redis", url = "redis://127.0.0.1:1"}', ["deliver"]),
        ("s3fs", "s3", "", ["lists", "--out", "s3://recs/lists.parquet"]),
        ("mlflow", "mlflow", 'mlflow.tracking_uri = "sqlite:///mlflow.db"', ["run", "--day", DAY1]),
    ],
)
def test_optional_feature_without_its_extra_names_it(
    one_process, unused_feed, tmp_path, module, extra, setting, command
):
    assert not one_process.has(module)
    (config := tmp_path / "feed.toml").write_text(f"{setting}\n{(unused_feed.directory / 'feed.toml').read_text()}")
    install = one_process.at(one_process.directory, WATCHNEXT_SOURCE=unused_feed.source, WATCHNEXT_CONFIG=config)
    result = install.attempt("watchnext", *command)
    assert result.returncode == 2 and f"watchnext[{extra}]" in result.stderr
