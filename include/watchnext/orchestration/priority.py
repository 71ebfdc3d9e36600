"""Schedules the latest run before backfills. By default, Airflow gives free slots to the oldest day first."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.plugins_manager import AirflowPlugin
from airflow.task.priority_strategy import PriorityWeightStrategy

from watchnext.orchestration.timetable import FeedDayTimetable

_RUN_ID_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d")


class BackfillsLast(PriorityWeightStrategy):
    def get_weight(self, ti: Any) -> int:
        return 0 if ti.run_id.startswith("backfill__") or _is_older_than_a_day(ti.run_id) else ti.task.priority_weight


class PriorityPlugin(AirflowPlugin):
    """Loaded through the package's `airflow.plugins` entry point."""

    name = "watchnext_priority"
    priority_weight_strategies = [BackfillsLast]  # noqa: RUF012
    timetables = [FeedDayTimetable]  # noqa: RUF012


def _is_older_than_a_day(run_id: str) -> bool:
    """A backfill that reprocesses a run keeps its id, and sets its run type only after the weights are computed."""
    match = _RUN_ID_TIMESTAMP.search(run_id)
    return match is not None and datetime.fromisoformat(match[0]) < datetime.now(UTC) - timedelta(days=1)
