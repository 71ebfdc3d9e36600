import re
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from tests.support.logs import export, write_source
from watchnext.checks.data import check_export
from watchnext.data.simulation import simulate
from watchnext.data.snapshots.statistics import PROFILED_DAYS, profile_days
from watchnext.settings import Settings
from watchnext.storage.store import Store

DAY = date(2024, 1, 14)


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    directory = tmp_path_factory.mktemp("platform")
    assert simulate(directory, users=4_000, videos=500, days=14) == DAY
    return pd.read_parquet(directory / "events.parquet"), pd.read_parquet(directory / "videos.parquet")


@pytest.fixture
def failures(tmp_path):
    """The names of the checks that fail, with a ? after those that only warn."""

    def run(events, videos, day=DAY, *overrides):
        return list_failed_checks(
            export(write_source(tmp_path / "source", events, videos), tmp_path / "store", day, *overrides)
        )

    return run


def list_failed_checks(done):
    return {check.name + "?" * (not check.blocking) for check in check_export(done, Settings()) if not check.passed}


def change_events(events, change, since=DAY):
    recent = events.ts.dt.date >= since
    return pd.concat([events[~recent], change(events[recent])])


def convert_to_milliseconds(events):
    return events.assign(watch_seconds=events.watch_seconds * 1000)


def with_bot(day):
    times = day.ts.min() + pd.to_timedelta(np.arange(50_000), unit="ms")
    return pd.concat(
        [day, day.sample(50_000, replace=True, random_state=0).assign(user_id="bot", ts=times, liked=True)]
    )


LAST_DAY = {
    "clean": (lambda day: day, set()),
    "holiday": (lambda day: day.sample(frac=0.35, random_state=0), set()),
    "busy day": (lambda day: pd.concat([day, day.assign(user_id=day.user_id + "x")]), set()),
    "bot": (with_bot, set()),
    "video that everyone watched": (lambda day: pd.concat([day, day.assign(video_id="hit", liked=True)[::2]]), set()),
    "stopped at noon": (lambda day: day[day.ts.dt.hour < 12], {"freshness"}),
    "stopped at nine, but for one": (lambda day: pd.concat([day[day.ts.dt.hour < 21], day.tail(1)]), {"freshness"}),
    "lost afternoon": (lambda day: day[~day.ts.dt.hour.between(14, 17)], {"freshness"}),
    "one shard of ten": (lambda day: day[::10], {"volume"}),
    "replayed under new ids": (
        lambda day: pd.concat(day.assign(user_id=day.user_id + "x" * n) for n in range(8)),
        {"volume"},
    ),
    "milliseconds": (convert_to_milliseconds, {"watch_time_unit", "drift"}),
    "nulls": (lambda day: day.assign(watch_seconds=day.watch_seconds.where(day.index % 3 > 0)), {"nulls"}),
    "lost column": (lambda day: day.drop(columns="liked"), {"nulls"}),
    "loaded twice": (lambda day: pd.concat([day, day]), {"duplicates?"}),
    "copies in place of events": (lambda day: pd.concat([day[::3]] * 3), {"duplicates"}),
    "new video ids": (lambda day: day.assign(video_id="yt:" + day.video_id), {"drift", "catalogue_match"}),
    "flag inverted": (lambda day: day.assign(liked=~day.liked), {"drift"}),
    "impossible row": (lambda day: pd.concat([day, day.head(1).assign(watch_seconds=-1)]), {"rows_set_aside?"}),
}


@pytest.mark.parametrize("name", LAST_DAY)
def test_check_export_with_last_day_fault_fails_expected_checks(platform, failures, name):
    (events, videos), (change, expected) = platform, LAST_DAY[name]
    assert failures(change_events(events, change), videos) == expected


def test_watch_time_unit_with_lasting_unit_change_keeps_failing(platform, failures):
    events = change_events(platform[0], convert_to_milliseconds, since=DAY - timedelta(days=8))
    assert "watch_time_unit" in failures(events, platform[1].drop(columns="duration_seconds"))


def test_watch_time_unit_with_milliseconds_throughout_fails(platform, failures):
    events, videos = platform
    assert failures(convert_to_milliseconds(events), videos) == {"watch_time_unit"}
    assert failures(convert_to_milliseconds(events), videos, DAY, "source.watch_unit=milliseconds") == set()
    assert failures(events, videos.assign(duration_seconds=videos.duration_seconds * 1000)) == {"watch_time_unit"}


def test_nulls_with_empty_watch_column_fails(platform, failures):
    events = platform[0].assign(watch_seconds=np.nan)
    assert failures(events, platform[1]) == {"nulls"}
    assert failures(events, platform[1], DAY, 'source.events.columns.watch_seconds=""') == set()


def test_check_export_after_outage_does_not_block(platform, failures):
    events, videos = platform
    yesterday = events.ts.dt.day == DAY.day - 1
    assert failures(events[~yesterday], videos) == {"missing_days?"}
    assert failures(events[~yesterday | (events.index % 50 == 0)], videos) == set()


def test_table_sizes_with_shrinking_catalogue_fails(platform, failures):
    events, videos = platform
    assert failures(events, videos.head(0)) == {"table_sizes?"}
    assert failures(events, videos, DAY - timedelta(days=1)) == set()
    assert failures(events, videos.head(0)) == {"table_sizes"}
    assert failures(events, videos.head(100)) == {"table_sizes", "catalogue_match"}


def test_listable_videos_without_eligible_video_fails(platform, failures):
    events, videos = platform
    removed, later = videos.assign(removed_at="2000-01-01"), videos.assign(published_at="2030-01-01")
    assert failures(events, later) == failures(events, removed) == {"listable_videos"}
    assert failures(events, removed.head(5)) == {"listable_videos", "catalogue_match"}


def test_catalogue_match_with_different_id_formats_gives_rate_and_examples(platform, tmp_path):
    events, videos = platform
    source = write_source(tmp_path / "source", events, videos.assign(video_id="id-" + videos.video_id))
    (check,) = (check for check in check_export(export(source, tmp_path, DAY), Settings()) if not check.passed)
    assert (check.name, check.blocking, check.figure) == ("catalogue_match", True, 0)
    assert re.search(r"0\.0% .* events has 'v\d+' and videos has 'id-v0'", check.detail)


def test_qualified_watches_with_only_short_watches_fails(platform, failures):
    assert failures(platform[0].assign(watch_seconds=10), None) == {"qualified_watches"}


def test_removals_with_renamed_column_fails(platform, failures):
    events, videos = platform
    videos = videos.assign(removed_at=np.where(videos.index < 3, "2024-01-05", None))
    assert failures(events, videos, DAY - timedelta(days=1)) == failures(events, videos) == set()
    assert failures(events, videos.rename(columns={"removed_at": "deleted_at"})) == {"removals"}


def test_late_rows_are_reported(platform, tmp_path):
    events, videos = platform
    late = events[events.ts.dt.day == 12].tail(7).index
    export(write_source(tmp_path / "source", events.drop(late), videos), tmp_path / "store", "2024-01-13")
    done = export(write_source(tmp_path / "source", events, videos), tmp_path / "store", DAY)
    (check,) = (check for check in check_export(done, Settings()) if check.name == "late_rows")
    assert (check.passed, check.figure) == (True, 7)
    assert "7 on 2024-01-12" in check.detail


def test_first_days_and_tiny_logs_pass(platform, failures):
    events, videos = platform
    for day in range(1, 6):
        assert failures(events[events.ts >= "2024-01-01 22:00Z"], videos, date(2024, 1, day)) == set()
    for seed in range(10):
        tiny = events.sample(50, random_state=seed)
        assert failures(tiny, videos, tiny.ts.max().date()) == set()


@pytest.mark.parametrize(
    ("name", "last", "expected"),
    # MovieTweetings all but stops from the evening of 11 June until the morning of the 13th.
    [("kuairand", "2022-05-05", {}), ("movietweetings", "2013-09-30", {"2013-06-12": {"volume"}})],
)
def test_data_checks_on_real_days_give_expected_results(real_data, tmp_path, name, last, expected):
    done, store, verdicts = export(real_data / name, tmp_path, last), Store(tmp_path), {}
    files = done.snapshot.days
    profiles = profile_days(
        ((file.day, store.read_table(file.key)) for file in files),
        store.read_table(done.snapshot.videos.key),
        done.snapshot.labels,
    )
    for count, file in enumerate(files, 1):
        snapshot = done.snapshot.model_copy(update={"days": files[:count]})
        then = done.model_copy(update={"snapshot": snapshot, "profiles": profiles[:count][-PROFILED_DAYS:]})
        verdicts[str(file.day)] = list_failed_checks(then)
    assert {day: names for day, names in verdicts.items() if names} == expected
