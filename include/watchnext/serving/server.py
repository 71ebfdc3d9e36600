"""Runs the API until SIGTERM or SIGINT."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import uvicorn

from watchnext.errors import InputError
from watchnext.numerics.threads import set_thread_count
from watchnext.serving.app import create_app
from watchnext.serving.auth import is_loopback
from watchnext.serving.poller import RegistryPoller
from watchnext.serving.workers import run_workers
from watchnext.workspace import Workspace

_MIN_TOKEN_LENGTH = 16

logger = logging.getLogger(__name__)


def serve(workspace: Workspace, host: str, port: int, token: str | None, worker_count: int = 1) -> None:
    if not token and not is_loopback(host):
        raise InputError(f"Serving on {host} needs a token. Set WATCHNEXT_SERVE_TOKEN, or leave --host out.")
    if token and (len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()) or " " in token):
        raise InputError(
            f"WATCHNEXT_SERVE_TOKEN needs at least {_MIN_TOKEN_LENGTH} ASCII characters, and no spaces. "
            "Make one with `openssl rand -hex 24`."
        )
    with _bind_socket(host, port) as listener:

        def announce_address() -> None:
            address = f"[{host}]" if ":" in host else host
            print(
                f"Serving on http://{address}:{listener.getsockname()[1]}; the API is described at /docs.", flush=True
            )

        run_server = partial(_run_server, replace(workspace), listener, token)  # a copy has no open connections
        if worker_count == 1:
            run_server(announce_address)
        else:
            workspace.registry.engine.dispose()  # reports an unusable registry once, and not from each worker
            run_workers(run_server, worker_count, announce_address)


def _run_server(
    workspace: Workspace, listener: socket.socket, token: str | None, on_ready: Callable[[], object]
) -> None:
    set_thread_count(workspace.settings.operations.threads)
    poller = RegistryPoller(workspace)
    with poller.run_in_background():
        if not poller.state.sets:
            logger.warning("Feed %s has no live lists, so requests get 503 until it has.", workspace.settings.feed)
        # No access log: it would keep users' ids where `watchnext forget` cannot reach.
        config = uvicorn.Config(
            create_app(poller, token), log_level="warning", access_log=False, proxy_headers=False, ws="none"
        )
        # Uvicorn raises the signal again once it has drained. As an exit, that lets the last exposures be written.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        sys.setswitchinterval(0.0005)  # so that a thread loading lists delays a request less
        gc.collect()
        gc.freeze()  # a full collection over every imported library would stall requests for a tenth of a second
        listener.listen()  # before `on_ready`, or a caller that acts on it could be refused
        on_ready()
        uvicorn.Server(config).run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bound before the lists load, so that a port in use is reported at once. It listens only afterwards."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Give another --port or --host.") from None
    return listener
