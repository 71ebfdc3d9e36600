"""A real Airflow on a free loopback port, with a login. Starting one costs tens of CPU seconds, so share it."""

import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from watchnext.orchestration.local import USER, LocalAirflow

PROJECT = Path(__file__).parents[2]


@dataclass(frozen=True)
class RunningAirflow:
    local: LocalAirflow  # has `url`, `password`, `home`, and `call` for Airflow's command line
    api: httpx.Client  # logged in

    def get(self, path, **query):
        return self.api.get(f"/api/v2/{path}", params=query).raise_for_status().json()

    def post(self, path, **body):
        return self.api.post(f"/api/v2/{path}", json=body).raise_for_status().json()

    def wait_for_dag(self, dag_id):
        wait_until(lambda: self.api.get(f"/api/v2/dags/{dag_id}").is_success)

    def unpause(self, dag_id):
        """A DAG with a schedule then starts its latest interval too."""
        self.wait_for_dag(dag_id)
        self.api.patch(f"/api/v2/dags/{dag_id}", json={"is_paused": False}).raise_for_status()

    def trigger(self, dag_id, **conf):
        """Returns the run's id."""
        self.unpause(dag_id)
        return self.post(f"dags/{dag_id}/dagRuns", logical_date=None, conf=conf)["dag_run_id"]

    def states(self, dag_id, run_id):
        tasks = self.get(f"dags/{dag_id}/dagRuns/{run_id}/taskInstances")["task_instances"]
        return {task["task_id"]: task["state"] for task in tasks}

    def finish(self, dag_id, run_id):
        """Wait for the run's end, and return each task's state."""
        wait_until(lambda: self.get(f"dags/{dag_id}/dagRuns/{run_id}")["state"] in ("success", "failed"))
        return self.states(dag_id, run_id)


@contextmanager
def run_airflow(home, project=PROJECT, components=None, before_start=None, **variables):
    """Every DAG starts paused. `variables` join the environment; `components=["api-server"]` is only the UI."""
    variables = {"AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "true"} | {
        name: str(value) for name, value in variables.items()
    }
    local = LocalAirflow(Path(home), Path(project), find_free_port(), variables)
    local.prepare()
    if before_start:
        before_start(local)
    with local.run_processes(components), httpx.Client(base_url=local.url, trust_env=False, timeout=120) as api:
        login = api.post("/auth/token", json={"username": USER, "password": local.password}).raise_for_status()
        api.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        yield RunningAirflow(local, api)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_seconds=900):
    """The timeout only ends a hang; it asserts nothing about speed."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(1)
    return result
