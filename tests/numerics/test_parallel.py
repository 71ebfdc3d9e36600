import io
import os
import subprocess
import sys
import threading

from watchnext.cli.options import open_workspace
from watchnext.numerics import threads
from watchnext.numerics.parallel import parallel_map

FOLD = """
from threadpoolctl import threadpool_info
from watchnext.numerics.parallel import parallel_map

parallel_map(__import__, ["implicit.cpu.als"])
print({library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"})
"""


def test_blas_imported_in_worker_thread_is_single_threaded():
    assert subprocess.check_output([sys.executable, "-c", FOLD], text=True).strip() == "{1}"


def test_parallel_map_uses_thread_count_from_settings(monkeypatch):
    monkeypatch.setattr(threads, "_configured_count", None)
    open_workspace(None, ["operations.threads=12"])
    barrier = threading.Barrier(12, timeout=60)
    assert len(set(parallel_map(lambda _: (barrier.wait(), threading.get_ident())[1], range(36)))) == 12


def test_get_cpu_count_under_cgroup_quota_returns_quota(monkeypatch):
    quota_path, exists, open_file = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota_path or exists(path))
    monkeypatch.setattr(
        "builtins.open",
        lambda path, *a, **k: io.StringIO("300000 100000") if path == quota_path else open_file(path, *a, **k),
    )
    assert threads._detect_cpu_count.__wrapped__() == 3


def test_nested_parallel_map_divides_threads(monkeypatch):
    monkeypatch.setattr(threads, "_configured_count", 6)
    barrier = threading.Barrier(6, timeout=60)

    def get_thread_id(_):
        barrier.wait()
        return threading.get_ident()

    thread_ids = parallel_map(lambda _: set(parallel_map(get_thread_id, range(12))), range(2))
    assert list(map(len, thread_ids)) == [3, 3]
