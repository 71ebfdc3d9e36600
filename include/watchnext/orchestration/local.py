"""A private Airflow on this machine, for `make demo`, `make up`, the tests and the drills."""

import importlib.util
import json
import os
import secrets
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from watchnext.errors import InputError, WatchnextError
from watchnext.orchestration.project import PROJECT
from watchnext.workspace import Workspace

USER = "admin"
# `airflow standalone` would open its log servers on every interface.
_COMPONENTS = {
    "api-server": ("airflow", "api-server"),
    "dag-processor": ("airflow", "dag-processor"),
    "scheduler": ("watchnext.orchestration.preloaded", "scheduler", "--skip-serve-logs"),
}
_HEALTH_PATH = "api/v2/monitor/health"
_START_TIMEOUT_SECONDS, _STOP_TIMEOUT_SECONDS = 300, 20

Processes = dict[str, subprocess.Popen[bytes]]


@dataclass(frozen=True)
class LocalAirflow:
    home: Path
    project: Path  # contains dags/ and plugins/
    port: int = 8080
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        # Inherited settings could point at a real Airflow's database, which `migrate` would then change.
        airflow_prefixes = "AIRFLOW__", "AIRFLOW_CONFIG"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(airflow_prefixes)}
        return inherited | {
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(self.port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__CORE__DAGS_FOLDER": str(self.project / "dags"),
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(self.project / "plugins"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",  # new settings can add tasks to the very next run
            "AIRFLOW__CORE__PARALLELISM": "4",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.password_file),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.home / 'airflow.db'}?timeout=60",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONNECT_ARGS": "watchnext.orchestration.sqlite_locks.CONNECT_ARGS",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "300",  # a modified file is still parsed immediately
            "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
            "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "30",  # the server shares its cores with training
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
            **self.variables,
        }

    @property
    def password(self) -> str:
        return json.loads(self.password_file.read_text())[USER]

    @property
    def password_file(self) -> Path:
        return self.home / "passwords.json"

    def call(self, *arguments: str) -> str:
        command = [sys.executable, "-m", "airflow", *arguments]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if result.returncode:
            raise WatchnextError(f"`airflow {' '.join(arguments)}` failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def prepare(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.password_file.exists():
            self.password_file.write_text(json.dumps({USER: secrets.token_urlsafe(12)}))
        self.call("db", "migrate")

    @contextmanager
    def run_processes(self, components: Sequence[str] | None = None) -> Iterator[Processes]:
        """The API server, the DAG processor and the scheduler, each logging to a file in the home."""
        if self._get_json(_HEALTH_PATH) is not None:
            raise WatchnextError(f"Another Airflow is listening at {self.url}. Stop it, or choose another port.")
        processes: Processes = {}
        try:
            for name in components or _COMPONENTS:
                command = [sys.executable, "-m", *_COMPONENTS[name]]
                with (self.home / f"{name}.log").open("ab") as log:
                    processes[name] = subprocess.Popen(
                        command, env=self.environment, stdout=log, stderr=log, start_new_session=True
                    )
                if name == "scheduler":
                    self._wait_until_healthy("scheduler", processes)
                elif name == "api-server":
                    self._wait_until_healthy("metadatabase", processes)
                elif name == "dag-processor":
                    # The execution API initializes on its first request, which takes longer than a task's timeout.
                    self._get_json("execution/health", _START_TIMEOUT_SECONDS)
            yield processes
        finally:
            for process in reversed(processes.values()):
                _stop_process_group(process)

    def require_alive(self, processes: Processes) -> None:
        for name, process in processes.items():
            if process.poll() is not None:
                raise WatchnextError(f"Airflow's {name} stopped. Is port {self.port} free? See {self.home / name}.log.")

    def _wait_until_healthy(self, component: str, processes: Processes) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while (self._get_json(_HEALTH_PATH) or {}).get(component, {}).get("status") != "healthy":
            self.require_alive(processes)
            if time.monotonic() > deadline:
                raise WatchnextError(
                    f"Airflow did not start in {_START_TIMEOUT_SECONDS} s. See the logs in {self.home}."
                )
            time.sleep(0.5)

    def _get_json(self, path: str, timeout_seconds: float = 5) -> Any:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"{self.url}/{path}", timeout=timeout_seconds) as response:
                return json.load(response)
        except (OSError, ValueError):
            return None


def create_local_airflow(workspace: Workspace, directory: str, port: int = 8080) -> LocalAirflow:
    """An Airflow under the workspace's home, whose DAGs use the workspace's settings and source."""
    home = workspace.home / directory
    if importlib.util.find_spec("airflow") is None:
        raise InputError("Airflow is not installed. Run `make venv`, or in a clone: pip install '.[airflow]'")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    values = workspace.settings.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
    if workspace.source_override:  # it may contain a password, so it is passed in the environment
        values["source"] = {k: v for k, v in values.get("source", {}).items() if k not in ("location", "connection_id")}
    config = home / "watchnext.toml"
    config.write_text(tomli_w.dumps(values), encoding="utf-8")
    return LocalAirflow(home, PROJECT, port, workspace.variables | {"WATCHNEXT_CONFIG": str(config)})


def use_environment(environment: Mapping[str, str]) -> None:
    """Replaces `os.environ`. Call it before importing Airflow."""
    os.environ.clear()
    os.environ.update(environment)


def _stop_process_group(process: subprocess.Popen[bytes]) -> None:
    """Terminates the component's process group, including its workers."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_TIMEOUT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
