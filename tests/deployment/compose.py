"""The services of docker-compose.yaml as processes on loopback, with that file's commands, variables and health checks.

No container runs. Each service gets its own directory instead, and a free port for each of its addresses.
"""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from contextlib import suppress

import psutil
import pytest

from tests.support.airflow import PROJECT, find_free_port, wait_until

_ADDRESS = re.compile(r"\b(?:postgres|redis|store|api-server|127\.0\.0\.1):(\d+)")


def require_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on the PATH: see docs/deployment.md")


def read_compose_file(directory, source):
    """The resolved Compose configuration, with the secrets that `make .env` writes to `directory`."""
    require_programs("make", "docker-compose")
    subprocess.run(["make", "--silent", "--file", PROJECT / "Makefile", ".env"], cwd=directory, check=True)
    command = [
        shutil.which("docker-compose"),
        "--file",
        PROJECT / "docker-compose.yaml",
        "--env-file",
        directory / ".env",
    ]
    variables = {"SOURCE": str(source), "HOME": str(directory)}
    return json.loads(subprocess.check_output([*command, "config", "--format", "json"], env=variables))


class Services:
    def __init__(self, compose, install, directory, postgres_port, variables):
        self.compose, self.install, self.directory, self.variables = compose, install, directory, variables
        self.ports = defaultdict(find_free_port, {"5432": postgres_port})  # by the port in the file
        self.processes = {}

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def get_install(self, service, name=None):
        """The service's directory and environment. `name` identifies a replica."""
        directory, definition = self.directory / (name or service), self.compose["services"][service]
        variables = {key: self._localize(value, service, directory) for key, value in definition["environment"].items()}
        api = {"AIRFLOW__API__HOST": "127.0.0.1", "AIRFLOW__API__PORT": self.ports["8080"]}
        return self.install.at(directory, **variables | api | self.variables)

    def command(self, service, name=None):
        directory, definition = self.directory / (name or service), self.compose["services"][service]
        return [
            self._localize(argument, service, directory)
            for argument in [*(definition["entrypoint"] or []), *definition["command"]]
        ]

    def start(self, service, *options, name=None):
        install, command = self.get_install(service, name), [*self.command(service, name), *map(str, options)]
        with (install.directory / "output.log").open("ab") as log:
            self.processes[name or service] = subprocess.Popen(
                command, env=install.environment, cwd=install.directory, stdout=log, stderr=log
            )

    def wait_until_healthy(self, service, name=None):
        install, process = self.get_install(service, name), self.processes[name or service]
        kind, *arguments = self.compose["services"][service]["healthcheck"]["test"]
        check = [self._localize(argument, service, install.directory) for argument in arguments]

        def is_healthy():
            assert process.poll() is None, (install.directory / "output.log").read_text()[-5000:]
            return install.attempt(*(["sh", "-c"] if kind == "CMD-SHELL" else []), *check).returncode == 0

        wait_until(is_healthy)

    def kill(self, name):
        """Simulates a lost host: SIGKILL for the process and all its descendants."""
        process = self.processes.pop(name)
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            parent.suspend()  # or it might replace its children
            for member in (*parent.children(recursive=True), parent):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()

    def close(self):
        for name in reversed(list(self.processes)):
            self.kill(name)

    def _localize(self, text, service, directory):
        mounts = {volume["target"]: volume["source"] for volume in self.compose["services"][service].get("volumes", [])}
        if text == "/source":
            return mounts[text]
        text = _ADDRESS.sub(lambda match: f"127.0.0.1:{self.ports[match[1]]}", text)
        for container_value, local_value in {
            "$$(hostname)": directory.name,
            "$$": "$",
            "0.0.0.0": "127.0.0.1",
            "redis-cli": f"redis-cli -p {self.ports['6379']}",
            "/home/airflow": str(directory),
            "=/data": f"={directory}",
        }.items():
            text = text.replace(container_value, local_value)
        return text
