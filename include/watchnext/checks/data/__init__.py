"""Data checks, which compare the exported day with the days before it, from the export's statistics."""

from collections.abc import Callable

from watchnext.checks.data import arrival, values
from watchnext.checks.data.context import DataCheckContext
from watchnext.data.snapshots.manifest import Export
from watchnext.records import Check
from watchnext.settings import Settings

_DAY_EVENT_CHECKS = (
    arrival.check_volume,
    arrival.check_freshness,
    values.check_watch_time_unit,
    values.check_nulls,
    values.check_duplicates,
    values.check_drift,
    values.check_catalogue_match,
)
_CHECKS: tuple[Callable[[DataCheckContext], Check], ...] = (
    arrival.check_volume,
    arrival.check_freshness,
    arrival.check_missing_days,
    values.check_watch_time_unit,
    values.check_nulls,
    values.check_duplicates,
    values.check_drift,
    values.check_heartbeats,
    values.check_qualified_watches,
    values.check_catalogue_match,
    values.check_listable_videos,
    values.check_removals,
    arrival.check_table_sizes,
    arrival.check_partial_columns,
    arrival.check_rows_set_aside,
    arrival.check_late_rows,
    arrival.check_excluded_days,
)


def check_export(export: Export, settings: Settings) -> list[Check]:
    context = _create_context(export, settings)
    return [check(context) for check in _CHECKS]


def check_day_events(export: Export, settings: Settings) -> list[Check]:
    """The checks on the last day's events, as opposed to those on `videos` and `users`."""
    context = _create_context(export, settings)
    return [check(context) for check in _DAY_EVENT_CHECKS]


def _create_context(export: Export, settings: Settings) -> DataCheckContext:
    *past, today = export.snapshot.days
    excluded = {entry.day for entry in export.snapshot.excluded_days}
    earlier = [file for file in past[1:] if file.day not in excluded][-settings.data_checks.reference_days :]
    return DataCheckContext(export, settings.data_checks, today, earlier)
