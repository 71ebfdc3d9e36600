"""Modules that only a running task or callback needs: `runtime.daily` imports that module on first use.

Parsing the daily DAG therefore loads neither the registry nor the reports. To add a module, list it in both places.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from watchnext.orchestration import alerts, announcements, attempts, metrics
    from watchnext.reporting import report, report_text, status
    from watchnext.tasks import daily, delivery, remote

_PACKAGES = {
    **dict.fromkeys(("alerts", "announcements", "attempts", "metrics"), "watchnext.orchestration"),
    **dict.fromkeys(("report", "report_text", "status"), "watchnext.reporting"),
    **dict.fromkeys(("daily", "delivery", "remote"), "watchnext.tasks"),
}


def _load_module(name: str) -> ModuleType:
    if name not in _PACKAGES:
        raise AttributeError(f"There is no runtime module {name!r}. Add it to _PACKAGES.")
    return import_module(f"{_PACKAGES[name]}.{name}")


if not TYPE_CHECKING:  # mypy would otherwise accept any attribute
    __getattr__ = _load_module
