"""The overview's calendar: which days it covers, and each day's state."""

import calendar
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import groupby

from watchnext.data.days import list_days_between
from watchnext.registry.attempts import Attempt

_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Calendar:
    attempts: dict[date, Attempt]  # the one that represents each day
    today: date
    days: list[date]  # the window; the calendar shows each month that it touches in full
    expected_days: tuple[date, date]  # the first and the last day that should have a verdict

    @classmethod
    def create(cls, attempts: dict[date, Attempt], today: date, day_count: int, until: date | None) -> "Calendar":
        """The window ends at `until`; by default yesterday, or the last attempt if that is out of reach of it."""
        past_days = [day for day in attempts if day <= today] or [today - _DAY]
        first_day, last_day = min(past_days), max(past_days)
        if last_day < today - _DAY < last_day + day_count * _DAY:
            last_day = today - _DAY
        end = min(until or last_day, today)
        start = max(min(first_day, end), end - (day_count - 1) * _DAY)
        return cls(attempts, today, list_days_between(start, end), (first_day, last_day))

    @property
    def months(self) -> dict[date, list[date]]:
        """Whole weeks from Monday, by each month's first day."""
        first_days = dict.fromkeys(day.replace(day=1) for day in self.days)
        return {first: list(calendar.Calendar().itermonthdates(first.year, first.month)) for first in first_days}

    @property
    def previous_end(self) -> date:
        return self.days[0].replace(day=1) - _DAY

    @property
    def next_end(self) -> date | None:
        next_month = (self.days[-1].replace(day=28) + 4 * _DAY).replace(day=1)
        month_length = calendar.monthrange(next_month.year, next_month.month)[1]
        return next_month.replace(day=month_length) if next_month <= self.today else None

    @property
    def gaps(self) -> list[tuple[date, date]]:
        return group_consecutive_days([day for day in self.days if self.get_state(day) == "missing"])

    def get_state(self, day: date) -> str:
        if day in self.attempts:
            return self.attempts[day].state
        return "missing" if self.expected_days[0] <= day <= self.expected_days[1] else "not_run"


def group_consecutive_days(days: list[date]) -> list[tuple[date, date]]:
    """The first and last day of each unbroken range in the sorted `days`, newest first."""
    groups = [[day for _, day in group] for _, group in groupby(enumerate(days), lambda pair: pair[1] - pair[0] * _DAY)]
    return [(group[0], group[-1]) for group in reversed(groups)]
