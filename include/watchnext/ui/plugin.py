"""What Airflow is told about the pages. Every task loads this, so the pages themselves load on the first request."""

from importlib import import_module
from typing import Any
from urllib.parse import quote, urlsplit

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin

from watchnext.ui.links import PREFIX

AIRFLOW_PATH = urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/")

_PAGES = AIRFLOW_PATH + PREFIX
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="{}" stroke="{}" stroke-width="2" '
    'stroke-linejoin="round"><rect x="2" y="4" width="20" height="16" rx="3"/><path d="M10 9l5 3-5 3z"/></svg>'
)
_LOOK: Any = {
    "name": "watchnext",
    "icon": "data:image/svg+xml," + quote(_ICON.format("#fff", "#1f3a63")),
    "icon_dark_mode": "data:image/svg+xml," + quote(_ICON.format("none", "#dce6f5")),
}
_OURS = {"dag.tags.name": ["watchnext"]}
_OF_DAG = _PAGES + "/dags/{DAG_ID}"
_OF_RUN = _OF_DAG + "?run_id={RUN_ID}"


async def _serve_pages(scope: Any, receive: Any, send: Any) -> None:
    from starlette.concurrency import run_in_threadpool

    # In a thread, so that the first import does not stall the tasks' heartbeats, which share this server.
    module = await run_in_threadpool(import_module, "watchnext.ui.app")
    await module.app(scope, receive, send)


class PagesPlugin(AirflowPlugin):
    name = "watchnext"
    fastapi_apps = [{"name": "watchnext", "app": _serve_pages, "url_prefix": PREFIX}]
    external_views = [
        _LOOK | {"destination": "nav", "href": f"{_PAGES}/", "url_route": "watchnext", "nav_top_level": True},
        *(
            _LOOK | {"destination": place, "href": _OF_RUN, "url_route": f"watchnext-{place}", "applies_to": _OURS}
            for place in ("dag_run", "task_instance")
        ),
    ]
    # Airflow shows whatever follows /plugin/watchnext in the frame of the menu's page.
    ui_actions = [
        _LOOK
        | {"name": "Open in watchnext", "action_type": "link", "destination": place, "applies_to": _OURS}
        | {"href": f"{AIRFLOW_PATH}/plugin/watchnext{page}"}
        for place, page in {"dag": _OF_DAG, "dag_run": _OF_RUN, "task_instance": _OF_RUN}.items()
    ]
