"""A user's page.

Explaining needs the whole log and the model in memory. A short-lived process does that, which keeps both out of
Airflow's API server, on which every running task depends.
"""

import json
import logging
import os
import subprocess
import sys
import threading

from watchnext.errors import InputError
from watchnext.registry import browsing, experiments, live
from watchnext.registry.tables import MAIN_ARM
from watchnext.reporting.user_list import UserList
from watchnext.tasks.lists import recommend
from watchnext.ui.links import Links
from watchnext.ui.rendering import render_template
from watchnext.workspace import Workspace

logger = logging.getLogger(__name__)

_VIDEO_COUNT, _EXAMPLE_COUNT = 20, 5
_LOCK_TIMEOUT_SECONDS, _PROCESS_TIMEOUT_SECONDS = 10, 120
_explain_lock = threading.Lock()


def render_user_page(workspace: Workspace, links: Links, user_id: str) -> str:
    with workspace.registry.read() as db:
        state = live.get_live_state(db)
        examples = browsing.list_example_users(db, state.set_id, _EXAMPLE_COUNT) if state else []
        daily_rules = experiments.get_live_sets(db)[MAIN_ARM].daily_rules if state else None
    found, error_message = None, ""
    if state and user_id.strip():
        try:
            found = _explain_in_subprocess(workspace, user_id)
        except InputError as error:
            found, error_message = recommend(workspace, user_id, _VIDEO_COUNT), str(error)
    return render_template(
        "user.html",
        links=links,
        live=state,
        examples=examples,
        found=found,
        error_message=error_message,
        daily_rules=daily_rules,
    )


def _explain_in_subprocess(workspace: Workspace, user_id: str) -> UserList:
    python = workspace.settings.operations.python
    libraries = {} if python else {"PYTHONPATH": os.pathsep.join(sys.path)}
    if not _explain_lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
        raise InputError("Another list is being explained, so this one has no reasons. Reload the page.")
    try:
        process = subprocess.run(
            [python or sys.executable, "-P", "-m", __name__],
            input=json.dumps([workspace.settings.feed, user_id]),
            env=os.environ | workspace.variables | {"WATCHNEXT_CONFIG": ""} | libraries,
            capture_output=True,
            encoding="utf-8",
            timeout=_PROCESS_TIMEOUT_SECONDS,
            check=True,
        )
    except (subprocess.SubprocessError, OSError) as error:
        logger.error("Could not explain a list: %s\n%s", error, getattr(error, "stderr", ""))
        raise InputError("The reasons could not be worked out. The API server's log says why.") from None
    finally:
        _explain_lock.release()
    answer = json.loads(process.stdout.splitlines()[-1])
    if isinstance(answer, str):
        raise InputError(answer)
    return UserList.model_validate(answer)


def _explain_as_json(feed: str, user_id: str) -> object:
    try:
        workspace = Workspace.open(overrides=[f'feed="{feed}"'])
        return recommend(workspace, user_id, _VIDEO_COUNT, explained=True).model_dump(mode="json")
    except InputError as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps(_explain_as_json(*json.load(sys.stdin))))
