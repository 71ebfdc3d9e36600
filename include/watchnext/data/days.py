"""Calendar days in a time zone, which last 23 or 25 hours when the clocks change."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

MICROS = 1_000_000
# Earlier event times are placeholders, such as zero or 1900-01-01.
EARLIEST_DAY = date(1990, 1, 1)


def get_day_start(day: date, timezone: str) -> int:
    """Seconds since the epoch."""
    return int(datetime.combine(day, time(), ZoneInfo(timezone)).timestamp())


def get_day_end(day: date, timezone: str) -> int:
    return get_day_start(day + timedelta(days=1), timezone)


def get_day_of(seconds: float, timezone: str) -> date:
    return datetime.fromtimestamp(seconds, ZoneInfo(timezone)).date()


def list_days_between(first: date, last: date) -> list[date]:
    """Both ends included."""
    return [first + timedelta(days=offset) for offset in range((last - first).days + 1)]
