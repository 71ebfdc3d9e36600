"""Redis, MariaDB and an S3-compatible server, on loopback ports."""

import getpass
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager

import pytest
import sqlalchemy as sa

S3_KEY, S3_SECRET, REDIS_PASSWORD = "test-key", "test-secret-value", "test-redis-password"
STARTUP_TIMEOUT_SECONDS = 180


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_server(command, directory, probe, **variables):
    """Yields once `probe` no longer raises."""
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]} on the PATH")
    with (directory / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=directory, env=os.environ | variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while True:
            try:
                probe()
                break
            except Exception:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    import redis

    (port,) = find_free_ports(1)
    url = f"redis://:{REDIS_PASSWORD}@127.0.0.1:{port}/0"
    command = [
        "redis-server",
        "--bind",
        "127.0.0.1",
        "--port",
        str(port),
        "--save",
        "",
        "--requirepass",
        REDIS_PASSWORD,
    ]
    with run_server(command, tmp_path_factory.mktemp("redis"), redis.Redis.from_url(url).ping):
        yield url


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    """fsspec storage options of a server that has the bucket `recs`."""
    import s3fs

    names = [f"{part}.port{suffix}" for part in ("s3", "master", "volume", "filer") for suffix in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    options = {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}"}
    command = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3"),
        *("-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=0"),
        *(f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]

    def write_object():
        socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
        filesystem = s3fs.S3FileSystem(**options)
        filesystem.makedirs("recs", exist_ok=True)
        filesystem.pipe_file("recs/probe", b"ready")

    credentials = {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        with run_server(command, tmp_path_factory.mktemp("s3"), write_object, **credentials):
            yield options


def use_s3_endpoint(monkeypatch, endpoint_url):
    """Through the environment, which fsspec and deltalake both read."""
    variables = {
        "AWS_ACCESS_KEY_ID": S3_KEY,
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_ENDPOINT_URL": endpoint_url,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def mariadb_server(tmp_path_factory):
    """An engine of a server whose time zone is not UTC, and that has no TLS."""
    pytest.importorskip("MySQLdb")
    if not shutil.which("mariadb-install-db"):
        pytest.skip("needs mariadb-install-db on the PATH")
    directory, (port,) = tmp_path_factory.mktemp("mariadb"), find_free_ports(1)
    options = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
    install = ["mariadb-install-db", *options, "--auth-root-authentication-method=normal"]
    subprocess.run(install, check=True, capture_output=True)
    options += [f"--user={getpass.getuser()}", "--socket=server.sock", "--default-time-zone=-05:00"]
    engine = sa.create_engine(f"mysql://root@127.0.0.1:{port}", poolclass=sa.NullPool)
    command = ["mariadbd", *options, "--bind-address=127.0.0.1", f"--port={port}"]
    with run_server(command, directory, lambda: engine.connect().close()):
        yield engine


@pytest.fixture
def mariadb_url(mariadb_server):
    """The URL of an empty database."""
    name = f"watchnext_{uuid.uuid4().hex}"
    with mariadb_server.connect() as connection:
        connection.execute(sa.text(f"CREATE DATABASE {name} CHARACTER SET utf8mb4"))
    return str(mariadb_server.url.set(database=name))
