"""Sinks through Airflow connections, assets, OpenLineage, StatsD and MLflow, with Airflow's task runner."""

import io
import json
import multiprocessing
import os
import socket
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import pandas as pd
import pytest
import redis
import s3fs
import sqlalchemy as sa

from tests.support.airflow import PROJECT, run_airflow, wait_until
from tests.support.feed import DAY3, FIXED_RULE
from watchnext.orchestration.local import LocalAirflow, use_environment


@pytest.mark.xdist_group("servers")
def test_deliver_dag_updates_each_sink_through_its_connection(feed, postgres_url, redis_url, s3_options):
    key, url = uuid.uuid4().hex, f"s3://recs/{uuid.uuid4().hex}.parquet"
    aws = {"conn_type": "aws", "login": s3_options["key"], "password": s3_options["secret"]}
    feed.extra_variables |= {
        "AIRFLOW_CONN_CACHE": redis_url.removesuffix("/0"),
        "AIRFLOW_CONN_APP": postgres_url.replace("postgresql+psycopg2", "postgres"),
        "AIRFLOW_CONN_LAKE": json.dumps(aws | {"extra": {"endpoint_url": s3_options["endpoint_url"]}}),
        "no_proxy": "127.0.0.1",
    }
    feed.configure(
        f'sinks.cache={{type="redis", connection_id="cache", key="{key}"}}',
        'sinks.app={type="sql", connection_id="app"}',
        f'sinks.lake={{type="parquet", connection_id="lake", url="{url}"}}',
        'sinks.broken={type="redis", connection_id="missing"}',
    )
    feed.cli("block", feed.lists()["u1"][0])
    result, _ = feed.dag("deliver")
    assert result.states == {f"deliver_{name}": "success" for name in ("cache", "app", "lake")} | {
        "deliver_broken": "failed"
    }
    assert "sinks.broken.connection_id" in result.problems["deliver_broken"].cause

    expected = feed.lists()["u1"]
    assert json.loads(redis.Redis.from_url(redis_url).hget(key, "u1"))["videos"] == expected
    with sa.create_engine(postgres_url, poolclass=sa.NullPool).connect() as connection:
        assert connection.scalar(sa.text("SELECT videos FROM watchnext_lists WHERE user_id = 'u1'")) == expected
    table = pd.read_parquet(io.BytesIO(s3fs.S3FileSystem(**s3_options).cat_file(url)))
    assert table.video_id[table.user_id == "u1"].tolist() == expected
    assert [sink["name"] for sink in feed.json("status")["sinks"] if not sink["is_current"]] == ["broken"]
    assert feed.dag("deliver")[0].states["deliver_cache"] == "skipped"


def collect_lineage(variables):
    """The datasets that the OpenLineage provider extracts from each task."""
    os.environ.update(variables)
    from airflow.dag_processing.dagbag import DagBag
    from airflow.providers.openlineage.extractors.manager import ExtractorManager

    def convert(assets):
        return [(dataset.namespace, dataset.name) for dataset in map(ExtractorManager.convert_to_ol_dataset, assets)]

    return {
        f"{dag.dag_id}.{task.task_id}": (convert(task.inlets), convert(task.outlets))
        for dag in DagBag().dags.values()
        for task in dag.tasks
    }


def test_daily_dag_reports_to_statsd_mlflow_and_openlineage(two_days, tmp_path):
    from mlflow import MlflowClient

    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
        statsd.bind(("127.0.0.1", 0))
        variables = {
            "AIRFLOW__METRICS__STATSD_ON": "true",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(statsd.getsockname()[1]),
            "AIRFLOW__METRICS__METRICS_ALLOW_LIST": r"^watchnext\.",
        }
        environment = LocalAirflow(tmp_path / "airflow", PROJECT).environment | variables
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_environment, [environment]) as airflow:
            feed, tracking_uri = two_days.copy(tmp_path / "feed", airflow), f"sqlite:///{tmp_path}/mlflow.db"
            client = MlflowClient(tracking_uri)
            experiment_id = client.create_experiment("watchnext-default", str(tmp_path / "artifacts"))
            sink = 'sinks.app={type="sql", url="postgresql+psycopg2://me:pass/w@rd@127.0.0.1:5432/shop"}'
            feed.configure(FIXED_RULE, f"mlflow.tracking_uri={tracking_uri}", sink)
            result, _ = feed.dag("daily", day=DAY3, wait=False)
            lineage = airflow.submit(collect_lineage, feed.variables).result()
        statsd.setblocking(False)
        packets = []
        with suppress(BlockingIOError):
            while True:
                packets.append(statsd.recv(65536).decode())

    assert result.states["log_to_mlflow"] == "success"
    assert [run.data.tags["day"] for run in client.search_runs([experiment_id])] == [DAY3]
    gauges = dict(packet.removeprefix("airflow.watchnext.default.").removesuffix("|g").split(":") for packet in packets)
    assert float(gauges["verdict.published"]) == 1 and float(gauges["step_seconds.export"]) > 0
    expected = feed.json("report")["evaluation"]["metrics"]["model"]["all"]["ndcg20"]
    assert float(gauges["ndcg20.model.all"]) == pytest.approx(expected)

    lists = ("watchnext://default", "lists")
    assert lineage["watchnext_daily.export"] == ([("file", str(feed.source))], [])
    assert lineage["watchnext_daily.announce"] == ([], [lists])
    assert lineage["watchnext_deliver.deliver_app"] == (
        [lists],
        [("postgres://127.0.0.1:5432", "shop.watchnext_lists")],
    )


def test_scheduler_delivers_on_its_timetable_and_after_an_asset_event(two_days, tmp_path):
    feed, path = two_days.copy(tmp_path / "feed"), tmp_path / "lists.parquet"
    feed.configure(f'sinks.lake={{type="parquet", url="{path}"}}', "operations.delivery_minutes=1440")
    video_id = feed.lists()[""][0]

    def list_successful_run_types():
        return {run["run_type"] for run in airflow.get("dags/watchnext_deliver/dagRuns", state="success")["dag_runs"]}

    with run_airflow(tmp_path / "airflow", **feed.variables) as airflow:
        airflow.unpause("watchnext_deliver")
        wait_until(lambda: "scheduled" in list_successful_run_types())
        assert video_id in set(pd.read_parquet(path).video_id)
        airflow.trigger("watchnext_promote", action="block", videos=[video_id], reason="a takedown")
        wait_until(lambda: "asset_triggered" in list_successful_run_types())
    assert video_id not in set(pd.read_parquet(path).video_id)
