"""Calls a task function in the interpreter of `operations.python`, which has the same version of watchnext."""

import logging
import pickle
import subprocess
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from watchnext.errors import InputError, WatchnextError, describe_outage
from watchnext.hashing import PACKAGE_DIRECTORY, hash_sources
from watchnext.numerics.threads import set_thread_count
from watchnext.redaction import redact_secrets
from watchnext.workspace import Workspace

logger = logging.getLogger(__name__)

_WORKSPACE_ADAPTER = TypeAdapter(Workspace)  # JSON, because a pickled Path does not load in every Python version
_CHILD_SCRIPT = """
import pathlib, pickle, sys
request = pickle.load(sys.stdin.buffer)
try:
    from watchnext.tasks.remote import execute_call
    result = execute_call(*request)
except ModuleNotFoundError as error:
    result = error
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(result))
"""


class RemoteTaskError(Exception):
    """A failure in the other interpreter that may be transient, so the task is retried."""


def call_in_interpreter(python: str, workspace: Workspace, function: Callable[..., Any], *arguments: Any) -> Any:
    """The child's output is logged. The workspace goes through stdin, because its URLs may contain passwords."""
    if not (Path(python).is_absolute() and Path(python).is_file()):
        raise InputError(f"This worker has no interpreter at {python}. Give operations.python an absolute path to one.")
    package_hash, workspace_json = hash_sources(PACKAGE_DIRECTORY), _WORKSPACE_ADAPTER.dump_json(workspace)
    request = pickle.dumps((package_hash, workspace_json, pickle.dumps((function, arguments))))
    with tempfile.NamedTemporaryFile() as result_file:
        if exit_code := _run_process([python, "-P", "-u", "-c", _CHILD_SCRIPT, result_file.name], request):
            raise RemoteTaskError(f"{python} exited with code {exit_code} (-9 is SIGKILL, usually out of memory).")
        result = pickle.load(result_file)
    if isinstance(result, ModuleNotFoundError):
        raise InputError(f"{python} cannot run the task: {result}. Install watchnext there, with its dependencies.")
    if isinstance(result, WatchnextError | RemoteTaskError):
        raise result
    return result


def execute_call(package_hash: str, workspace_json: bytes, pickled_call: bytes) -> Any:
    """Runs in the child. Returns errors as types that the parent can unpickle without numeric libraries."""
    if package_hash != hash_sources(PACKAGE_DIRECTORY):
        return WatchnextError(
            "Airflow and operations.python have different versions of watchnext. Install one in both."
        )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("watchnext").setLevel(logging.INFO)
    function, arguments = pickle.loads(pickled_call)
    try:
        workspace = _WORKSPACE_ADAPTER.validate_json(workspace_json)
        set_thread_count(workspace.settings.operations.threads)
        return function(workspace, *arguments)
    except WatchnextError as error:
        return WatchnextError(str(error))
    except ModuleNotFoundError:
        raise
    except Exception as error:
        traceback.print_exc()
        return RemoteTaskError(describe_outage(error) or f"{type(error).__name__}: {redact_secrets(str(error))}")


def _run_process(command: list[str], request: bytes) -> int:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                process.stdin.write(request)
            for line in process.stdout:
                logger.info("%s", line.decode(errors="replace").rstrip())
            return process.wait()
        finally:
            process.kill()  # if the task timed out or was cancelled
