import logging
import sys

import pytest

from watchnext.errors import WatchnextError
from watchnext.registry.audit import AuditContext
from watchnext.settings import load_settings
from watchnext.tasks import admin, retention
from watchnext.tasks.remote import RemoteTaskError, call_in_interpreter
from watchnext.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(load_settings(), tmp_path / "home")


def test_remote_call_returns_the_result(workspace):
    assert call_in_interpreter(sys.executable, workspace, retention.clean_up).startswith("Removed 0")


def test_remote_call_with_permanent_error_raises_watchnext_error(workspace):
    with pytest.raises(WatchnextError, match="has no live lists"):
        call_in_interpreter(sys.executable, workspace, admin.unpin, AuditContext("tester", "test"))


def test_remote_call_with_transient_error_names_the_cause_and_logs_the_traceback(workspace, caplog):
    workspace.home.write_text("a file in place of the directory")
    with caplog.at_level(logging.INFO, "watchnext"), pytest.raises(RemoteTaskError, match=r"^Storage failed"):
        call_in_interpreter(sys.executable, workspace, retention.clean_up)
    assert "Traceback" in caplog.text
