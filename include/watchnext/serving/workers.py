"""Runs several server processes on one listening socket."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from watchnext.serving.metrics import METRICS_DIRECTORY_VARIABLE

# Runs one server, and calls its argument once it is about to accept requests.
Worker = Callable[[Callable[[], object]], None]


def run_workers(worker: Worker, worker_count: int, on_ready: Callable[[], object]) -> None:
    """Exits on SIGTERM or SIGINT. If a worker dies, stops the others and exits with 1, for a supervisor to restart."""
    context = multiprocessing.get_context("spawn")  # OpenMP hangs after a fork
    processes: list[BaseProcess] = []
    log_level = logging.getLogger("watchnext").level
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="watchnext-metrics-") as metrics_directory:
        os.environ[METRICS_DIRECTORY_VARIABLE] = metrics_directory
        try:
            # The first worker rebuilds missing working files and compiles kernels for all.
            for batch_size in (1, worker_count - 1):
                pipes = [context.Pipe(duplex=False) for _ in range(batch_size)]
                for _, sender in pipes:
                    process = context.Process(target=_run_worker, args=(worker, sender, log_level))
                    process.start()
                    processes.append(process)
                    sender.close()
                for receiver, _ in pipes:
                    receiver.recv()
            on_ready()
            multiprocessing.connection.wait([process.sentinel for process in processes])
        except EOFError:  # a worker died while it was loading
            pass
        finally:
            for started in processes:
                started.terminate()
            for started in processes:
                started.join()
    exit_codes = [process.exitcode for process in processes]
    sys.exit(f"Error: A worker process ended, so the server stopped. Exit codes: {exit_codes}.")


def _run_worker(worker: Worker, sender: Connection, log_level: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which sends SIGTERM
    logging.basicConfig(format="%(asctime)s %(processName)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("watchnext").setLevel(log_level)
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    worker(lambda: sender.send(None))


def _terminate_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
