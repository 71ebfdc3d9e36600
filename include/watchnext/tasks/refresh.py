"""Between two daily runs, updates the lists of the users who have new events. Safe to kill and to repeat."""

from typing import NamedTuple

from watchnext.hashing import get_code_hash
from watchnext.records import INCUMBENT
from watchnext.registry import experiments, live
from watchnext.registry.locks import hold_lock
from watchnext.settings.experiments import MAIN_ARM
from watchnext.tasks import stages
from watchnext.workspace import Workspace


class RefreshResult(NamedTuple):
    user_count: int  # 0 if the live lists are unchanged
    message: str


def refresh_lists(workspace: Workspace) -> RefreshResult:
    """Every arm of an experiment is refreshed by its own model, and all are published together."""
    with workspace.registry.read() as db:
        live.require_live_state(db)
    with hold_lock(workspace.registry, "refresh"):
        with workspace.registry.read() as db:
            live_sets = experiments.get_live_sets(db)
        main = live_sets[MAIN_ARM]
        scorable = [served for served in live_sets.values() if served.card["ranker"] != INCUMBENT]
        # Only a daily run checks that new code scores the live model as well as the old code did.
        if any(served.code_hash != get_code_hash() for served in scorable):
            return RefreshResult(0, f"The model code has changed since the lists of {main.day}. Run a day first.")
        with stages.leases.hold_lease(workspace, main.day):
            rows_by_set = {}
            if new_events := stages.refresh.read_new_events(workspace, main):
                for served in scorable:
                    if (rows := stages.refresh.score_changed_users(workspace, served, new_events)) is not None:
                        rows_by_set[served.id] = rows
            if not rows_by_set:
                return RefreshResult(0, f"The lists of {main.day} are current: no user has new events on known videos.")
            live_set_ids = {served.id for served in live_sets.values()}
            if not stages.refreshes.replace_lists(workspace.registry, live_set_ids, rows_by_set):
                return RefreshResult(0, "Other lists went live during the refresh, so it was discarded. Repeat it.")
    user_count = max(map(len, rows_by_set.values()))
    return RefreshResult(
        user_count, f"Refreshed {user_count:,} user(s) in the lists of {main.day}, version {main.version}."
    )
