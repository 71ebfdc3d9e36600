"""The simulated source and the example user of `make demo` and `make up`."""

from dataclasses import replace
from datetime import date, timedelta

from watchnext.data.simulation import FIRST_DAY, simulate
from watchnext.registry import live, runs
from watchnext.registry.browsing import list_example_users
from watchnext.registry.tables import FALLBACK_USER
from watchnext.settings import with_overrides
from watchnext.workspace import Workspace

_SIMULATED_DAY_COUNT = 35


def has_real_runs(workspace: Workspace) -> bool:
    with workspace.registry.read() as db:
        return runs.has_runs(db, simulated=False)


def create_simulated_workspace(workspace: Workspace, last_day: date | None = None) -> tuple[Workspace, date]:
    """The workspace with a simulated source, and that source's last day. A feed with real runs is left alone."""
    if has_real_runs(workspace):
        workspace = replace(workspace, settings=with_overrides(workspace.settings, ["feed=simulated"]))
    # One directory per use, so that a demo does not overwrite the source of a running Airflow.
    directory = workspace.simulation_directory / ("recent" if last_day else "demo")
    first_day = last_day - timedelta(days=_SIMULATED_DAY_COUNT - 1) if last_day else FIRST_DAY
    return replace(workspace, source_override=str(directory)), simulate(
        directory, days=_SIMULATED_DAY_COUNT, first_day=first_day
    )


def find_example_user(workspace: Workspace) -> str:
    with workspace.registry.read() as db:
        return next(iter(list_example_users(db, live.require_live_state(db).set_id, 1)), FALLBACK_USER)
