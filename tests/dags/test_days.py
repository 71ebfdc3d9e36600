"""A date selects the same day in a backfill and in a trigger, in every time zone."""

import shutil
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.support.airflow import PROJECT
from tests.support.scheduling import (
    find_feed_timezone,
    get_priority_weight,
    get_triggered_day,
    list_backfill_days,
    reprocess_scheduled_run,
)
from watchnext.errors import InputError
from watchnext.settings import load_settings

# In Santiago, 2024-09-08 has no midnight.
TIMEZONES = ["UTC", "Asia/Tokyo", "America/Los_Angeles", "Pacific/Kiritimati", "America/Santiago"]
DAYS = ["2024-09-07", "2024-09-08", "2024-09-09"]


def parse_instant(text, timezone):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(timezone)).astimezone(UTC)


@pytest.mark.parametrize("timezone", TIMEZONES)
@pytest.mark.parametrize("end_time", ["00:00", "23:59:59"])
def test_backfill_with_dates_in_utc_or_the_feed_timezone_runs_exactly_those_days(airflow, timezone, end_time):
    for input_timezone in ("UTC", timezone):
        for days in (DAYS, DAYS[:1], DAYS[1:2]):
            bounds = (parse_instant(text, input_timezone) for text in (days[0], f"{days[-1]}T{end_time}"))
            assert airflow.submit(list_backfill_days, timezone, *bounds).result() == days


@pytest.mark.parametrize("timezone", TIMEZONES)
def test_trigger_with_logical_date_runs_that_day(airflow, timezone):
    for input_timezone in ("UTC", timezone):
        for day in DAYS:
            assert airflow.submit(get_triggered_day, timezone, parse_instant(day, input_timezone)).result() == day


def test_trigger_with_the_default_logical_date_runs_yesterday(airflow):
    before = datetime.now(ZoneInfo("Asia/Tokyo"))
    day = airflow.submit(get_triggered_day, "Asia/Tokyo", before).result()
    assert day in {str(now.date() - timedelta(days=1)) for now in (before, datetime.now(before.tzinfo))}


@pytest.mark.parametrize(
    ("run_type", "age_hours", "expected"),
    [("scheduled", 20, 1), ("manual", 0, 1), ("backfill", 1, 0), ("scheduled", 30, 0), ("manual", 30, 0)],
)
def test_priority_of_backfilled_and_reprocessed_runs_is_lowest(airflow, run_type, age_hours, expected):
    run_id = f"{run_type}__{(datetime.now(UTC) - timedelta(hours=age_hours)).isoformat()}"
    assert airflow.submit(get_priority_weight, run_id).result() == expected


def test_reprocessed_run_loses_its_priority_and_is_not_pinned_to_its_bundle_version(airflow, tmp_path):
    shutil.copy(PROJECT / "dags" / "watchnext_daily.py", tmp_path)
    (tmp_path / "watchnext_feeds").mkdir()
    (tmp_path / "watchnext_feeds/films.toml").write_text('feed = "films"')

    before, after = airflow.submit(reprocess_scheduled_run, tmp_path, "watchnext_daily_films").result()

    assert after["run_id"].startswith("scheduled__") and after["run_type"] == "backfill"
    assert (before["priority"], after["priority"]) == (1, 0)
    assert (before["deployed_version"], after["deployed_version"]) == ("first-commit", "second-commit")
    assert after["worker_version"] is None  # a worker then checks out the bundle's latest version


def test_host_without_the_settings_file_refuses_to_use_the_defaults(airflow, tmp_path):
    dag_file, settings = str(tmp_path / "watchnext_daily.py"), load_settings(overrides=["timezone=Asia/Tokyo"])
    assert airflow.submit(find_feed_timezone, dag_file, load_settings()).result() == "UTC"
    with pytest.raises(InputError, match="cannot see the settings of feed default"):
        airflow.submit(find_feed_timezone, dag_file, settings).result()

    (tmp_path / "watchnext_feeds").mkdir()
    (tmp_path / "watchnext_feeds/default.toml").write_text('timezone = "Asia/Tokyo"')
    assert airflow.submit(find_feed_timezone, dag_file, settings).result() == "Asia/Tokyo"
