"""Lists do not depend on the cache, on how the work is divided, or on the number of threads."""

import re
import threading

import pandas as pd

from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE
from watchnext.data.snapshots import loading, segment_cache, segments
from watchnext.dataset import paging
from watchnext.numerics import disk_arrays, threads
from watchnext.pipeline import fit_retrievers
from watchnext.tasks import daily


def test_run_with_warm_cache_small_shards_and_many_threads_gives_same_lists(
    two_days, unused_feed, tmp_path, monkeypatch
):
    feed = unused_feed.copy(tmp_path / "feed")
    monkeypatch.setattr(threads, "_configured_count", None)
    monkeypatch.setattr(segment_cache, "MIN_SEGMENT_ROWS", 1)
    monkeypatch.setattr(segments, "_ROWS_PER_BUCKET", 100)
    score = daily.score

    def score_as_on_another_worker(*arguments, **options):
        loading._last_loaded.clear()
        return score(*arguments, **options)

    monkeypatch.setattr(daily, "score", score_as_on_another_worker)
    feed.run(DAY1, "ranker=popularity")
    cached = {key: time for key, time in feed.artifacts().items() if key.startswith("segments/")}
    assert feed.run(DAY2, "operations.users_per_shard=300", "operations.threads=24") == "published"
    assert cached and cached.items() < feed.artifacts().items()
    steps = {step["step"] for step in feed.json("report")["steps"]}
    assert {"score 3", "fit retrievers 3"} <= steps
    assert feed.lists() == two_days.lists()


def test_select_candidates_without_mapped_fits_gives_same_lists(two_days, unused_feed, tmp_path, monkeypatch):
    feed = unused_feed.copy(tmp_path / "feed")
    monkeypatch.setattr(daily, "fit_retrievers", lambda *arguments, **options: None)
    assert feed.run(DAY2) == "published"
    assert feed.lists() == two_days.lists()


def test_run_on_a_large_log_fits_one_cutoff_at_a_time_and_gives_same_lists(
    two_days, unused_feed, tmp_path, monkeypatch
):
    feed, fit, thread_ids = unused_feed.copy(tmp_path / "feed"), daily.fit_retrievers, []
    monkeypatch.setattr(threads, "_configured_count", None)
    monkeypatch.setattr(disk_arrays, "_MIN_MAPPED_BYTES", 1)
    monkeypatch.setattr(paging, "_MIN_RELEASED_ROWS", 1)
    monkeypatch.setattr(fit_retrievers, "_MAX_CONCURRENT_EVENTS", 1000)

    def record_thread(*arguments, **options):
        thread_ids.append(threading.get_ident())
        fit(*arguments, **options)

    monkeypatch.setattr(daily, "fit_retrievers", record_thread)
    assert feed.run(DAY2, "operations.threads=2") == "published"
    assert thread_ids == [threading.get_ident()] * 4
    assert feed.lists() == two_days.lists()


def add_late_event_and_correct_another(events):
    late_row, corrected_row = ((events.ts.dt.strftime("%F") == day).idxmax() for day in (DAY2, DAY3))
    corrected = events.assign(user_id=events.user_id.mask(events.index == corrected_row, "corrected"))
    return pd.concat([corrected, events.loc[[late_row]].assign(user_id="late")])


def test_late_and_corrected_days_invalidate_only_what_depends_on_them(unused_feed, tmp_path, monkeypatch):
    monkeypatch.setattr(segment_cache, "MIN_SEGMENT_ROWS", 1)
    feed, cold_feed = (unused_feed.copy(tmp_path / name) for name in ("warm", "cold"))

    def list_written_keys(day):
        """Without the small records that every run writes again."""
        before = feed.artifacts()
        feed.run(day, FIXED_RULE)
        keys = [key for key, _ in feed.artifacts().items() - before.items()]
        return [key for key in keys if not re.search("^exports/|^snapshots/|/plans/|/started$", key)]

    for day in (DAY1, DAY4):
        feed.run(day, FIXED_RULE)
    for changed_feed in (feed, cold_feed):
        changed_feed.edit_events(add_late_event_and_correct_another)
    assert list_written_keys(DAY1) == []
    directories = [key.rpartition("/")[0] for key in list_written_keys(DAY4)]
    assert sorted(name for name in directories if name.startswith(("data/", "segments/"))) == [
        f"{prefix}/{day}" for prefix in ("data/events", "segments") for day in (DAY2, DAY3)
    ]
    assert {name.split("/")[1] for name in directories if name.startswith("work/")} == {DAY4}
    cold_feed.run(DAY4, FIXED_RULE)
    assert {"late", "corrected"} < feed.lists().keys()
    assert feed.lists() == cold_feed.lists()
