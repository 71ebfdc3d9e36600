"""`watchnext refresh`, on a feed whose source ends with the live day until a test adds events."""

from unittest import mock

import pandas as pd
import pyarrow as pa
import pytest

from tests.support.feed import DAY2, DAY3, FIXED_RULE
from tests.support.logs import make_dataset
from tests.support.serving import Api, open_feed_workspace
from watchnext.data.arrays import TEXT, TIME
from watchnext.data.sources.files import FileSource
from watchnext.pipeline import refresh
from watchnext.registry import deliveries
from watchnext.settings.labels import LabelSettings


def truncate_source(feed):
    """One file holds the events up to DAY2. `add_events` writes further files beside it."""
    events = pd.read_parquet(feed.source / "events.parquet")
    (feed.source / "events.parquet").unlink()
    (feed.source / "events").mkdir()
    events[events.ts < pd.Timestamp(DAY3, tz="UTC")].to_parquet(feed.source / "events" / "0.parquet", index=False)
    return feed


def add_events(feed, videos_by_user, hour=11):
    rows = [(user_id, video_id) for user_id, video_ids in videos_by_user.items() for video_id in video_ids]
    events = pd.DataFrame(rows, columns=["user_id", "video_id"]).assign(watch_seconds=60.0)
    events["ts"] = pd.Timestamp(DAY3, tz="UTC") + pd.Timedelta(hours=hour) + pd.to_timedelta(events.index, "s")
    events.to_parquet(feed.source / "events" / f"{len(list((feed.source / 'events').iterdir()))}.parquet", index=False)


def list_changed_users(before, after):
    return {user_id for user_id in before | after if before.get(user_id) != after.get(user_id)}


@pytest.fixture
def feed(two_days, tmp_path):
    return truncate_source(two_days.copy(tmp_path / "feed"))


@pytest.fixture(params=["sqlite", "postgresql"])
def new_feed(request, unused_feed, tmp_path):
    feed = truncate_source(unused_feed.copy(tmp_path / "feed"))
    if request.param == "postgresql":
        feed.extra_variables["WATCHNEXT_DATABASE_URL"] = request.getfixturevalue("postgres_url")
    return feed


def test_refresh_changes_only_users_with_new_events(feed):
    before, status, api = feed.lists(), feed.json("status"), Api(feed)
    with open_feed_workspace(feed).registry.read() as db:
        fingerprint = deliveries.compute_live_fingerprint(db)
    watched = {"u1": before["u1"][:3], "newcomer": before["u2"][:2]}
    add_events(feed, watched | {"u3": ["unknown video"]})

    assert "Refreshed 2 user(s)" in feed.cli("refresh")
    after = feed.lists()
    assert list_changed_users(before, after) == set(watched)
    api.poll()
    for user_id, video_ids in watched.items():
        assert len(after[user_id]) == 20
        assert set(video_ids).isdisjoint(after[user_id])
        assert api.videos(user_id)[:10] == after[user_id][:10]
    assert feed.live() == (2, DAY2)
    assert feed.json("status")["live"]["users"] == status["live"]["users"] + 1
    assert feed.json("report")["day"] == DAY2
    with open_feed_workspace(feed).registry.read() as db:
        assert deliveries.compute_live_fingerprint(db) != fingerprint


@pytest.mark.parametrize(("log_columns", "expected"), [({"watch_seconds": 60.0}, False), ({}, True)])
def test_new_events_without_a_watch_column_qualify_only_if_the_log_has_none(log_columns, expected):
    dataset = make_dataset({"user_id": ["u"], "video_id": "v", "ts": pd.Timestamp(DAY2, tz="UTC"), **log_columns})
    ids = {"user_id": pa.array(["u"], TEXT), "video_id": pa.array(["v"], TEXT)}
    table = pa.table({"ts": pa.array([pd.Timestamp(DAY3, tz="UTC")], TIME), **ids})
    assert refresh.NewEvents.encode(table, dataset, LabelSettings()).events.qualified.tolist() == [expected]


def test_repeated_refresh_scores_only_later_and_late_events(feed):
    assert "are current" in feed.cli("refresh")
    lists = feed.lists()
    add_events(feed, {"u1": lists["u1"][:1], "u2": lists["u2"][:1]})
    assert "Refreshed 2 user(s)" in feed.cli("refresh")
    assert "are current" in feed.cli("refresh")
    late_video = feed.lists()["u2"][0]
    add_events(feed, {"u2": [late_video]}, hour=1)
    assert "Refreshed 1 user(s)" in feed.cli("refresh")
    assert {late_video, lists["u2"][0]}.isdisjoint(feed.lists()["u2"])


def test_refresh_keeps_blocks_and_erasures_even_during_scoring(new_feed):
    feed = new_feed
    feed.run(DAY2, FIXED_RULE)
    lists, score_changed_users = feed.lists(), refresh.score_changed_users
    feed.cli("forget", "u1", "--reason", "request")
    feed.cli("block", *lists["u3"][1:], "--reason", "rights")
    add_events(feed, {user_id: lists[user_id][:1] for user_id in ("u1", "u2", "u3")})

    def score_then_forget(*arguments):
        rows = score_changed_users(*arguments)
        feed.cli("forget", "u2", "--reason", "request")
        return rows

    with mock.patch.object(refresh, "score_changed_users", score_then_forget):
        feed.cli("refresh")
    after = feed.lists()
    assert {"u1", "u2"}.isdisjoint(after)
    assert after["u3"] and set(after["u3"]).isdisjoint(lists["u3"])


def test_refresh_updates_rows_and_each_arm_and_keeps_similar_videos(new_feed):
    feed = new_feed
    feed.configure(
        FIXED_RULE,
        "rows.again.because_you_watched=1",
        "experiment.name=test",
        'experiment.arms={control={share=0.5}, popular={share=0.5, settings={ranker="popularity"}}}',
    )
    feed.run(DAY2)
    before = feed.lists()
    user_ids, video_id = [f"u{number}" for number in range(1, 9)], before["u1"][0]
    arms = {user_id: feed.json("recommend", user_id)["arm"] for user_id in user_ids}
    assert set(arms.values()) == {"control", "popular"}
    similar = feed.json("similar", video_id)
    add_events(feed, {user_id: before[user_id][:1] for user_id in user_ids})
    feed.cli("refresh")

    after = feed.lists()
    assert list_changed_users(before, after) == set(user_ids)
    for user_id in user_ids:
        assert feed.json("recommend", user_id)["arm"] == arms[user_id]
        assert arms[user_id] == "control" or after[user_id][:-1] == before[user_id][1:]
    assert feed.json("similar", video_id) == similar
    feed.cli("lists", "--row", "again", "--out", feed.directory / "row.parquet")
    row = pd.read_parquet(feed.directory / "row.parquet").query("user_id == 'u1'")
    assert row.video_id.iloc[0] in [video["video_id"] for video in similar["videos"]]


def test_refresh_does_not_read_exported_files(new_feed):
    new_feed.run(DAY2, FIXED_RULE)
    add_events(new_feed, {"u1": new_feed.lists()["u1"][:1]})
    with mock.patch.object(
        FileSource, "read_partitions", autospec=True, side_effect=FileSource.read_partitions
    ) as read:
        assert "Refreshed 1 user(s)" in new_feed.cli("refresh")
    assert [key.rpartition("/")[2] for call in read.call_args_list for key in call.args[1]] == ["1.parquet"]


def test_refresh_is_discarded_after_a_concurrent_rollback(feed):
    add_events(feed, {"u1": feed.lists()["u1"][:1]})
    score_changed_users, rolled_back = refresh.score_changed_users, {}

    def score_then_roll_back(*arguments):
        rows = score_changed_users(*arguments)
        feed.cli("rollback", "--reason", "incident")
        rolled_back.update(feed.lists())
        return rows

    with mock.patch.object(refresh, "score_changed_users", score_then_roll_back):
        assert "discarded" in feed.cli("refresh")
    assert feed.lists() == rolled_back


def test_failed_refresh_changes_nothing_and_is_repeated(feed):
    before = feed.lists()
    add_events(feed, {"u1": before["u1"][:1]})
    with mock.patch("watchnext.registry.refreshes.insert_batch", side_effect=KeyError), pytest.raises(KeyError):
        feed.cli("refresh")
    assert feed.lists() == before
    assert "Refreshed 1 user(s)" in feed.cli("refresh")


def test_refresh_after_a_code_change_keeps_the_lists(feed):
    add_events(feed, {"u1": feed.lists()["u1"][:1]})
    with mock.patch("watchnext.tasks.refresh.get_code_hash", return_value="other"):
        assert "model code has changed" in feed.cli("refresh")


def test_refresh_with_unreadable_events_or_without_live_lists_is_bad_input(feed, unused_feed, tmp_path):
    pd.DataFrame({"user_id": ["u1"] * 9, "video_id": "v1", "ts": "noon"}).to_parquet(
        feed.source / "events" / "1.parquet"
    )
    result = feed.attempt("refresh")
    assert result.code == 2 and "noon" in result.err
    result = unused_feed.copy(tmp_path / "unused").attempt("refresh")
    assert result.code == 2 and "no live lists" in result.err


def test_refresh_after_an_erasure_that_removes_a_video_lists_the_right_videos(unused_feed, tmp_path):
    feed = truncate_source(unused_feed.copy(tmp_path / "feed"))
    (feed.source / "videos.parquet").unlink()
    event = {"user_id": "gone", "video_id": "a first id", "ts": pd.Timestamp(DAY2, tz="UTC"), "watch_seconds": 60.0}
    pd.DataFrame([event]).to_parquet(feed.source / "events" / "gone.parquet")
    feed.run(DAY2, "ranker=popularity")
    before = feed.lists()["u1"]
    feed.cli("forget", "gone", "--reason", "request")
    add_events(feed, {"u1": before[:1]})
    feed.cli("refresh")
    assert feed.lists()["u1"][:10] == before[1:11]
