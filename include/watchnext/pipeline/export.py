"""Export a snapshot with what the registry knows of earlier days: which were refused, and which were exported."""

from datetime import date, timedelta

from watchnext.checks.acceptance import apply_acceptances
from watchnext.checks.data import check_day_events
from watchnext.checks.model.runner import validate_check_settings
from watchnext.data.snapshots.export import export_snapshot
from watchnext.data.snapshots.manifest import ExcludedDay, Export
from watchnext.data.snapshots.statistics import truncate_export
from watchnext.erased_users import ErasedUsers
from watchnext.registry import acceptances, lists, runs
from watchnext.settings import Settings
from watchnext.workspace import Workspace

_MIN_LOOKBACK_DAYS, _LOOKBACK_HORIZONS = 30, 6


def export_day(
    workspace: Workspace, day: date, settings: Settings, erased_users: ErasedUsers, last_served: date | None = None
) -> Export:
    validate_check_settings(settings.checks)
    first_day = day - timedelta(days=max(_MIN_LOOKBACK_DAYS, _LOOKBACK_HORIZONS * settings.horizon_days))
    with workspace.registry.read() as db:
        earlier_runs = runs.list_finished(db, first_day, day, workspace.simulated)
        blocked_ids = lists.list_blocked_videos(db)
        verdicts = {run.day: run.verdict for run in earlier_runs}
        refused = {past: acceptances.list_active(db, past) for past in verdicts if verdicts[past] == "bad_data"}
    # A day's first export is the closest to the state of `users` on that day.
    earlier_snapshots = {run.day: run.snapshot_id for run in reversed(earlier_runs) if run.verdict != "bad_data"}

    def find_excluded_days(export: Export) -> list[ExcludedDay]:
        """The refused days that still fail in this export. A changed day is not necessarily a repaired one."""
        excluded: list[ExcludedDay] = []
        for past in sorted(refused.keys() & {file.day for file in export.snapshot.days}):
            checks = check_day_events(truncate_export(export, past, excluded, workspace.store), settings)
            checks = apply_acceptances(checks, refused[past])
            if names := [check.name for check in checks if check.blocking and not check.passed]:
                excluded.append(ExcludedDay.create(past, settings.timezone, names))
        return excluded

    return export_snapshot(
        workspace.source,
        day,
        settings,
        workspace.store,
        erased_users,
        last_served,
        blocked_ids,
        earlier_snapshots,
        find_excluded_days,
    )
