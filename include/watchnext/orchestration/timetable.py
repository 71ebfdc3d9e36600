"""The daily DAG's schedule, in which a date means the same day in a backfill, a trigger and the `day` parameter."""

from datetime import UTC, date, datetime, time, timedelta

import pendulum
from airflow.timetables.base import DagRunInfo, DataInterval, TimeRestriction
from airflow.timetables.interval import CronDataIntervalTimetable

from watchnext.data.days import get_day_end, get_day_of, get_day_start

_UTC_DAY_BOUNDARIES = (time(0, 0), time(23, 59))


class FeedDayTimetable(CronDataIntervalTimetable):
    """One run per calendar day in the feed's time zone, which starts when that day ends.

    The base class supplies serialization and the description. Its cron arithmetic mishandles a day without a midnight.
    """

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        lower_bounds = [] if restriction.catchup else [self._get_yesterday()]
        if restriction.earliest:
            lower_bounds.append(self._to_day(restriction.earliest))
        if last_automated_data_interval:
            lower_bounds.append(self._to_local_day(last_automated_data_interval.start) + timedelta(days=1))
        if not lower_bounds or (restriction.latest and max(lower_bounds) > self._to_day(restriction.latest)):
            return None
        return DagRunInfo.interval(*self._get_interval(max(lower_bounds)))

    def infer_manual_data_interval(self, *, run_after: pendulum.DateTime) -> DataInterval:
        """`run_after` is the logical date. The trigger dialog defaults it to now, which selects yesterday."""
        return self._get_interval(min(self._to_day(run_after), self._get_yesterday()))

    def _to_day(self, instant: datetime) -> date:
        """Airflow parses a date without a time zone as UTC, so a UTC day boundary denotes that calendar date."""
        utc_instant = instant.astimezone(UTC)
        if time(utc_instant.hour, utc_instant.minute) in _UTC_DAY_BOUNDARIES:
            return date(utc_instant.year, utc_instant.month, utc_instant.day)
        return self._to_local_day(instant)

    def _to_local_day(self, instant: datetime) -> date:
        return get_day_of(instant.timestamp(), self._timezone.name)

    def _get_yesterday(self) -> date:
        return self._to_local_day(datetime.now(UTC)) - timedelta(days=1)

    def _get_interval(self, day: date) -> DataInterval:
        start, end = (get_boundary(day, self._timezone.name) for get_boundary in (get_day_start, get_day_end))
        return DataInterval(pendulum.from_timestamp(start), pendulum.from_timestamp(end))
