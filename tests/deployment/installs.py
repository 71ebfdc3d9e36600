"""Clean environments with the built wheel in them, driven from outside the checkout."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx
import pandas as pd

from tests.support.airflow import PROJECT

PINNED = "--constraint", PROJECT / "requirements.txt"


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


@dataclass(frozen=True)
class Install:
    venv: Path
    directory: Path | None = None  # HOME and the working directory
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def create(cls, venv, *requirements):
        install = cls.create_empty(venv)
        install.add(*requirements)
        return install

    @classmethod
    def create_empty(cls, venv):
        run_uv("venv", "--python", sys.executable, venv)
        return cls(venv)

    def add(self, *requirements):
        run_uv("pip", "install", "--python", self.python, *PINNED, *requirements)

    def at(self, directory, **variables):
        directory.mkdir(parents=True, exist_ok=True)
        return replace(self, directory=directory, variables={name: str(value) for name, value in variables.items()})

    @property
    def python(self):
        return self.venv / "bin/python"

    @property
    def environment(self):
        """Inherits no settings, no credentials and no path to the checkout."""
        return {
            "PATH": f"{self.venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            "AIRFLOW_HOME": str(self.directory),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            **self.variables,
        }

    def attempt(self, *command):
        return subprocess.run(
            list(map(str, command)),
            env=self.environment,
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=1800,
        )

    def run(self, *command):
        result = self.attempt(*command)
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
        return result.stdout

    @contextmanager
    def serve(self, *options):
        """Yields an HTTP client for `watchnext serve`."""
        command = ["watchnext", "serve", "--port", "0", *options]
        with subprocess.Popen(
            command, env=self.environment, cwd=self.directory, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = server.stdout.readline().split()[2].rstrip(";")
                with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
                    yield client
            finally:
                server.terminate()

    def has(self, module):
        return self.attempt(self.python, "-c", f"import {module}").returncode == 0

    def lists(self, *options):
        self.run("watchnext", "lists", "--out", "lists.parquet", *options)
        table = pd.read_parquet(self.directory / "lists.parquet").sort_values("rank")
        return table.groupby("user_id").video_id.agg(list).to_dict()
