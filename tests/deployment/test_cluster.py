"""Two Celery workers without a shared directory, with Redis, an S3-compatible server and PostgreSQL."""

import json
import re
import shutil
import socket
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import tomli_w

from benchmarks.servers import find_postgres_directory, run_private_postgres
from tests.deployment.compose import Services, read_compose_file, require_programs
from tests.support.airflow import PROJECT, RunningAirflow, find_free_port, wait_until
from tests.support.feed import DAY1, FIXED_RULE, QUICK
from watchnext.data.simulation import simulate
from watchnext.settings import load_settings

pytestmark = pytest.mark.deployment

WORKERS = "worker1", "worker2"
OPERATIONS = "operations.users_per_shard=300", "operations.retries=2", "operations.retry_seconds=0"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def compose(directory, unused_feed):
    return read_compose_file(directory, unused_feed.source)


@pytest.fixture(scope="module")
def project(with_airflow, directory):
    """What the image's home holds, with two more feeds: `films` has a log and a ranker of its own."""
    image = with_airflow.at(directory / "image")
    image.run("watchnext", "init")
    simulate(directory / "films", users=600, videos=250, days=20)
    films = FIXED_RULE, f"source.location={directory / 'films'}"
    for feed, overrides in {"default": (), "stalled": (), "films": films}.items():
        settings = load_settings(overrides=[*QUICK, *OPERATIONS, f"feed={feed}", *overrides])
        text = tomli_w.dumps(settings.model_dump(mode="json", exclude_defaults=True))
        (image.directory / f"dags/watchnext_feeds/{feed}.toml").write_text(text)
    shutil.copy(Path(__file__).with_name("stall_plugin.py"), image.directory / "plugins")
    return image.directory


@pytest.fixture(scope="module")
def services(compose, with_airflow, project, directory):
    require_programs("redis-server", "weed", "wget", "psql", f"{find_postgres_directory()}/pg_ctl")
    variables = {
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        "AIRFLOW__CELERY__WORKER_CONCURRENCY": 1,
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "false",
        "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": 40,
        "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": 60,
        "STALL_MARKER": directory / "stalled",
    }
    for name in ("migrate", "api-server", "dag-processor", "scheduler", "serve", *WORKERS):
        shutil.copytree(project, directory / name)
    with (
        run_private_postgres() as postgres,
        closing(Services(compose, with_airflow, directory, postgres.port, variables)) as services,
    ):
        psql = ["psql", "--set", "ON_ERROR_STOP=1", postgres.url]
        subprocess.run(psql, input=compose["configs"]["databases"]["content"], text=True, check=True)
        services.start("redis", "--bind", "127.0.0.1", "--port", services.ports["6379"])
        inner = "master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc"
        services.start(
            "store",
            *(f"-{port}={find_free_port()}" for port in (*inner, "s3.port.grpc")),
            *(f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")),
            f"-s3.port={services.ports['8333']}",
        )
        for service in ("redis", "store"):
            services.wait_until_healthy(service)
        services.get_install("migrate").run(*services.command("migrate"))
        for service in ("api-server", "dag-processor", "scheduler"):
            services.start(service)
        services.start("serve", "--port", services.ports["8000"])
        for service in ("api-server", "dag-processor", "scheduler", "serve"):
            services.wait_until_healthy(service)
        start_workers(services, WORKERS)
        yield services


def start_workers(services, names):
    for name in names:
        services.start("worker", "--skip-serve-logs", "--celery-hostname", f"celery@{name}", name=name)
    for name in names:
        services.wait_until_healthy("worker", name)


@pytest.fixture(scope="module")
def airflow(services):
    login = {"username": "admin", "password": services.get_install("api-server").variables["ADMIN_PASSWORD"]}
    with httpx.Client(base_url=services.url("8080"), trust_env=False, timeout=120) as api:
        token = api.post("/auth/token", json=login).raise_for_status().json()["access_token"]
        api.headers["Authorization"] = f"Bearer {token}"
        yield RunningAirflow(None, api)


def get_config_options(feed):
    return "--config", f"dags/watchnext_feeds/{feed}.toml"


def test_compose_file_pins_images_has_health_checks_and_binds_loopback(compose, directory, tmp_path):
    assert stat.S_IMODE((directory / ".env").stat().st_mode) == 0o600
    read_compose_file(tmp_path, tmp_path)
    assert not set((directory / ".env").read_text().split()) & set((tmp_path / ".env").read_text().split())

    services = compose["services"]
    images = [service["image"] for service in services.values() if "build" not in service]
    images += re.findall(r"(?m)^FROM (\S+)", (PROJECT / "Dockerfile").read_text())
    assert len(images) == 4 and all(re.search(r":\d+\.\d+", image) for image in images)
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]


def test_cluster_with_two_feeds_matches_single_process_lists(
    services, airflow, expected_lists, without_airflow, project, tmp_path
):
    runs = {dag: airflow.trigger(dag, day=DAY1) for dag in ("watchnext_daily", "watchnext_daily_films")}
    for dag, run_id in runs.items():
        assert airflow.finish(dag, run_id)["published"] == "success"

    reader, films = (
        services.get_install("serve"),
        without_airflow.at(tmp_path, WATCHNEXT_CONFIG=project / get_config_options("films")[1]),
    )
    films.run("watchnext", "run", "--day", DAY1)
    assert reader.lists() == expected_lists
    assert reader.lists(*get_config_options("films")) == films.lists() != expected_lists

    shards = [
        list(services.directory.glob(f"{name}/logs/dag_id=watchnext_daily/*/task_id=score/*")) for name in WORKERS
    ]
    assert all(shards), "each worker scores"
    assert not list(services.directory.glob("*/.watchnext"))
    assert "films" in airflow.api.get("/watchnext/feeds/default").raise_for_status().text

    # The server has been up since before there was a model, and must fetch it from the store.
    user, videos = max(expected_lists.items())
    headers = {"Authorization": f"Bearer {reader.variables['WATCHNEXT_SERVE_TOKEN']}"}
    with httpx.Client(base_url=services.url("8000"), headers=headers, trust_env=False, timeout=120) as api:
        query = {"user_id": user, "instant": True}
        wait_until(lambda: api.get("/v1/recommendations", params=query).json().get("instant"))
        assert [video["video_id"] for video in api.get("/v1/recommendations", params=query).json()["videos"]] == videos


def test_cluster_with_worker_killed_during_shard_publishes_same_lists(services, airflow, expected_lists):
    dag, marker, reader = "watchnext_daily_stalled", services.directory / "stalled", services.get_install("serve")
    run_id = airflow.trigger(dag, day=DAY1)
    wait_until(lambda: marker.exists() or airflow.get(f"dags/{dag}/dagRuns/{run_id}")["end_date"])
    killed_worker = marker.readlink().name
    services.kill(killed_worker)
    assert json.loads(reader.run("watchnext", "status", "--json", *get_config_options("stalled")))["live"] is None

    assert airflow.finish(dag, run_id)["published"] == "success"
    assert airflow.get(f"dags/{dag}/dagRuns/{run_id}/taskInstances/score/1")["try_number"] > 1
    assert reader.lists(*get_config_options("stalled")) == expected_lists
    start_workers(services, [killed_worker])


def test_forget_and_cleanup_on_object_store_delete_data(services, unused_feed, expected_lists):
    install, user = services.get_install("migrate"), max(expected_lists)
    feed = install.at(install.directory, **install.variables | {"WATCHNEXT_CONFIG": "upkeep.toml"})
    (feed.directory / "upkeep.toml").write_text('feed = "upkeep"\nranker = "tag_rule"')
    feed.run("watchnext", "run", "--day", DAY1, "--source", unused_feed.source)
    write_partial_file = "import s3fs; s3fs.S3FileSystem().pipe('watchnext/artifacts/upkeep/left.partial', b'half')"
    feed.run("python", "-c", write_partial_file)
    assert " 0 file(s)" in feed.run("watchnext", "cleanup")
    assert " 1 file(s)" in feed.run("watchnext", "cleanup", "--set=operations.retention.in_use_hours=0")
    assert user in feed.lists()
    feed.run("watchnext", "forget", user, "--reason", "a test")
    assert user not in feed.lists()


@pytest.mark.parametrize("fault", ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL"])
def test_doctor_with_object_store_error_prints_one_line(services, fault):
    install = services.get_install("migrate")
    with closing(socket.socket()) as unused_socket:  # holds a port on which nothing listens
        unused_socket.bind(("127.0.0.1", 0))
        invalid_values = {
            "AWS_SECRET_ACCESS_KEY": "wrong",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{unused_socket.getsockname()[1]}",
        }
        variables = install.variables | {fault: invalid_values.get(fault, ""), "AWS_MAX_ATTEMPTS": 1}
        result = install.at(install.directory, **variables).attempt("watchnext", "doctor")
    assert "FAILED storage: Storage failed" in result.stdout and "Traceback" not in result.stderr
