"""Real servers on loopback, for the benchmarks and the tests that start and stop them."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@contextmanager
def run_watchnext_server(variables: Mapping[str, str], *options: str) -> Iterator[str]:
    """Yields the server's URL, and stops it with SIGTERM."""
    command = [str(Path(sys.executable).with_name("watchnext")), "serve", "--port", "0", *options]
    with subprocess.Popen(command, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            tokens = process.stdout.readline().split()
            assert tokens[:2] == ["Serving", "on"], "the server did not start"
            yield tokens[2].rstrip(";")
        finally:
            process.terminate()


def find_postgres_directory() -> Path | None:
    """Debian keeps them off the PATH."""
    pg_ctl = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return Path(pg_ctl).parent if pg_ctl else None


@dataclass(frozen=True)
class Cluster:
    """A private PostgreSQL server, which a test may stop."""

    directory: Path
    port: int

    @property
    def url(self) -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def start(self) -> None:
        options = f"-p {self.port} -k {self.directory} -c listen_addresses=127.0.0.1 -c fsync=off"
        self.call("pg_ctl", "start", "-t", "600", "-l", str(self.directory / "log"), "-o", options)

    def stop(self) -> None:
        if (self.directory / "postmaster.pid").exists():
            self.call("pg_ctl", "stop", "-t", "600", "-m", "fast")

    def call(self, program: str, *arguments: str) -> None:
        command = [f"{find_postgres_directory()}/{program}", "-D", str(self.directory), *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self.directory, user=self.directory.owner())


@contextmanager
def run_private_postgres() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as directory:
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(directory, "nobody")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            cluster = Cluster(Path(directory), probe.getsockname()[1])
        cluster.call("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()
