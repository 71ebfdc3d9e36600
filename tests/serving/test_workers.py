"""`watchnext serve --workers`, as real processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest


@pytest.fixture
def server(two_days, tmp_path):
    """The parent process, its two workers, and the base URL."""
    command = [Path(sys.executable).with_name("watchnext"), "serve", "--port=0", "--workers=2"]
    environment = os.environ | two_days.variables | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as parent:
        try:
            address = re.search(r"http://[^;]+", parent.stdout.readline())
            assert address, parent.stderr.read()
            children = psutil.Process(parent.pid).children()
            yield parent, [child for child in children if "--multiprocessing-fork" in child.cmdline()], address[0]
        finally:
            parent.terminate()


def test_each_worker_serves_lists_and_metrics_count_both(server, published, tmp_path):
    parent, workers, url = server
    user_id = max(published)
    assert len(workers) == 2
    for suspended in workers:
        suspended.suspend()
        try:
            response = httpx.get(f"{url}/v1/recommendations", params={"user_id": user_id, "k": 5}, timeout=60)
        finally:
            suspended.resume()
        assert [video["video_id"] for video in response.json()["videos"]] == published[user_id][:5]
    while 'seconds_count{kind="stored",status="200"} 2.0' not in (metrics := httpx.get(f"{url}/metrics").text):
        # A worker records a request after it has sent the response.
        assert not re.search(r'seconds_count{kind="other",status="200"} \d{3}', metrics), metrics
    parent.terminate()
    assert parent.wait(60) == 0 and not any(worker.is_running() for worker in workers)
    assert not list(tmp_path.iterdir())


def test_killed_worker_stops_server_with_error(server):
    parent, workers, _ = server
    workers[0].kill()
    assert parent.wait(60) == 1 and "A worker process ended" in parent.stderr.read()
    assert not workers[1].is_running()
