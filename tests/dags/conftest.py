import json
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import StreamRequestHandler, TCPServer

import pytest

from tests.support.airflow import PROJECT
from tests.support.feed import two_days, unused_feed  # noqa: F401
from watchnext.orchestration.local import LocalAirflow, use_environment


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    """A process for Airflow's task runner, since importing Airflow takes over a process's logging."""
    environment = LocalAirflow(tmp_path_factory.mktemp("airflow"), PROJECT).environment
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_environment, [environment]) as process:
        yield process


@pytest.fixture
def feed(two_days, airflow, tmp_path):  # noqa: F811
    """Version 1 is of DAY1, and version 2, which is live, of DAY2."""
    return two_days.copy(tmp_path / "feed", airflow)


@contextmanager
def run_server(server):
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    with server:
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def webhook(feed):
    """The requests that the connection `hook` has received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with run_server(HTTPServer(("127.0.0.1", 0), Handler)) as address:
        feed.extra_variables |= {"AIRFLOW_CONN_HOOK": f"http://{address}", "no_proxy": "127.0.0.1"}
        yield received


@pytest.fixture
def mailbox(feed):
    """The messages that the connection `smtp_default` has received."""
    received = []

    class Handler(StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                if line.upper().startswith(b"DATA"):
                    self.wfile.write(b"354 go on\r\n")
                    received.append(b"".join(iter(self.rfile.readline, b".\r\n")))
                self.wfile.write(b"250 ok\r\n")

    with run_server(TCPServer(("127.0.0.1", 0), Handler)) as address:
        options = "disable_ssl=true&disable_tls=true&from_email=watchnext%40example.com"
        feed.extra_variables["AIRFLOW_CONN_SMTP_DEFAULT"] = f"smtp://{address}?{options}"
        yield received
