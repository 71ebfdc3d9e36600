import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.airflow import PROJECT
from tests.support.feed import DAY2


def test_version_option_prints_the_package_version(new_feed):
    version = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["version"]
    assert new_feed.cli("--version") == f"watchnext {version}\n"


def test_import_watchnext_loads_no_dependency():
    modules = subprocess.check_output([sys.executable, "-c", "import sys, watchnext; print(*sys.modules)"], text=True)
    assert not {"numpy", "pandas", "pyarrow", "pydantic", "sqlalchemy"} & set(modules.split())


def test_metrics_command_prints_the_report_in_prometheus_format(feed):
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(feed.cli("metrics"))
        for sample in family.samples
    }
    metrics = feed.json("report")["evaluation"]["metrics"]
    assert samples["watchnext_ndcg20", "all", "default", "popularity"] == metrics["popularity"]["all"]["ndcg20"]
    assert [samples["watchnext_verdict", "default", verdict] for verdict in ("published", "held")] == [1, 0]
    assert samples["watchnext_live_model_version", "default"] == 2
    assert samples["watchnext_live_age_seconds", "default"] > 0
    assert samples["watchnext_step_seconds", "default", "factorize"] > 0


def test_deliver_command_with_one_failing_sink_updates_the_others(feed):
    path = feed.directory / "lake/lists.parquet"
    feed.configure('sinks.cache={type="redis", connection_id="cache"}', f'sinks.lake={{type="parquet", url="{path}"}}')
    result = feed.attempt("deliver")
    assert result.code == 2 and "Only the deliver DAG" in result.err
    assert set(pd.read_parquet(path).user_id) == set(feed.lists())
    assert "Sink lake (parquet) is current" in feed.cli("status") and "Sink cache (redis) lags" in feed.cli("status")


def test_run_with_mlflow_logs_one_run_with_parameters_metrics_and_model(feed):
    from mlflow import MlflowClient

    tracking_uri = f"sqlite:///{feed.directory}/mlflow.db"
    client = MlflowClient(tracking_uri)
    experiment_id = client.create_experiment("videos", str(feed.directory / "artifacts"))
    feed.configure(f"mlflow.tracking_uri={tracking_uri}", "mlflow.experiment=videos")
    for _ in range(2):
        feed.run(DAY2)

    (run,), report = client.search_runs([experiment_id]), feed.json("report")
    assert (run.info.status, run.data.tags["verdict"], run.data.tags["version"]) == ("FINISHED", "published", "2")
    assert run.data.params["list_size"] == "20"
    assert run.data.metrics["ndcg20.model.all"] == report["evaluation"]["metrics"]["model"]["all"]["ndcg20"]
    stored = feed.home / "artifacts/default/models" / report["model"]["key"]
    logged = [path for path in Path(run.info.artifact_uri, "model").iterdir() if path.name != "card.json"]
    assert logged and all(path.read_bytes() == (stored / path.name).read_bytes() for path in logged)


@pytest.mark.parametrize(
    ("module", "extra", "setting", "command"),
    [
        ("redis", "redis", 'sinks.cache={type="redis", url="redis://127.0.0.1:1"}', ["deliver"]),
        ("s3fs", "s3", "seed=0", ["lists", "--out", "s3://recs/lists.parquet"]),
        ("mlflow", "mlflow", "mlflow.tracking_uri=sqlite:///unused.db", ["run", "--day", DAY2]),
    ],
)
def test_optional_feature_without_its_package_names_the_extra(feed, monkeypatch, module, extra, setting, command):
    monkeypatch.setitem(sys.modules, module, None)
    feed.configure(setting)
    result = feed.attempt(*command)
    assert result.code == 2 and f"watchnext[{extra}]" in result.err
