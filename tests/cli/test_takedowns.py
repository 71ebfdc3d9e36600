"""Removals, blocks and erasures through the command line, on a small feed with a fixed rule."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE
from tests.support.registry import AUDIT_CONTEXT
from tests.support.serving import Api, open_feed_workspace
from watchnext.data.snapshots import export
from watchnext.pipeline import leases as pipeline_leases
from watchnext.records import AttemptId
from watchnext.registry import leases
from watchnext.settings import Settings
from watchnext.tasks import daily
from watchnext.tasks.erasure import forget
from watchnext.tasks.local_runner import list_task_ids, run_day
from watchnext.tasks.serving_files import restore_serving_files


@pytest.fixture
def feed(new_feed, postgres_url):
    new_feed.extra_variables["WATCHNEXT_DATABASE_URL"] = postgres_url
    assert new_feed.run(DAY2) == "published"
    return new_feed


def edit_videos(feed, transform):
    path = feed.source / "videos.parquet"
    transform(pd.read_parquet(path)).to_parquet(path)


def set_removal_times(feed, times):
    edit_videos(feed, lambda videos: videos.assign(removed_at=videos.video_id.map(times)))


def get_listed_videos(feed):
    return {video_id for video_ids in feed.lists().values() for video_id in video_ids}


def rename_active_users(feed, count):
    """Gives the most active users ids that can be searched for in binary files."""
    events = pd.read_parquet(feed.source / "events.parquet")
    names = {old: f"erased-user-{index:02}" for index, old in enumerate(events.user_id.value_counts().index[:count])}
    feed.edit_events(lambda events: events.replace({"user_id": names}))
    return list(names.values())


def find_files_containing(feed, text):
    paths = [path for path in feed.home.rglob("*") if path.is_file()]
    contents = (
        pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes() for path in paths
    )
    return [path for path, content in zip(paths, contents, strict=True) if text.encode() in content]


def test_run_late_removal_deleted_row_and_block_leave_no_gap(feed):
    removed, deleted, blocked, scheduled = feed.lists()[""][:4]
    set_removal_times(feed, {removed: f"{DAY4}T00:10:00", scheduled: str(datetime.now(UTC).date() + timedelta(30))})
    edit_videos(feed, lambda videos: videos[videos.video_id != deleted])
    feed.cli("block", f" {blocked} ")
    assert feed.run(DAY3) == "published"
    assert get_listed_videos(feed) & {removed, deleted, blocked, scheduled} == {scheduled}
    assert {len(video_ids) for video_ids in feed.lists().values()} == {20}

    feed.cli("rollback", "--reason", "a test")
    assert get_listed_videos(feed) & {removed, deleted, blocked, scheduled} == {scheduled}


@pytest.mark.parametrize("day", [DAY3, DAY1], ids=["bad_data", "backfill"])
def test_export_without_publish_hides_removed_video(feed, day):
    removed = feed.lists()[""][0]
    set_removal_times(feed, {removed: f"{DAY3}T12:00:00"})
    feed.lose_most_of(DAY3)
    assert feed.run(day) == ("bad_data" if day == DAY3 else "archived")
    assert feed.live() == (1, DAY2)
    assert removed not in get_listed_videos(feed)


def test_bad_data_day_hides_deleted_row_until_it_is_restored(feed):
    deleted, videos = feed.lists()[""][0], pd.read_parquet(feed.source / "videos.parquet")
    edit_videos(feed, lambda videos: videos[videos.video_id != deleted])
    feed.lose_most_of(DAY3)
    assert feed.run(DAY3) == "bad_data"
    assert deleted not in get_listed_videos(feed)
    edit_videos(feed, lambda _: videos)
    feed.run(DAY2)
    assert deleted in get_listed_videos(feed)


@pytest.mark.parametrize(
    "corrupt",
    [lambda videos: videos[:10], lambda videos: videos.assign(removed_at="2000-01-01")],
    ids=["truncated", "all_removed"],
)
def test_corrupt_catalogue_keeps_live_lists(feed, corrupt):
    expected = feed.lists()
    edit_videos(feed, corrupt)
    assert feed.run(DAY3) == "bad_data"
    assert feed.lists() == expected


def test_run_cap_that_empties_lists_is_held(feed):
    edit_videos(feed, lambda videos: videos.assign(uploader_id="studio"))
    assert feed.run(DAY3, "rules.max_per_uploader=1") == "held"
    assert "list_length" in feed.json("report")["summary"]
    assert len(feed.lists()[""]) == 20


def test_block_and_forget_trim_ids_and_name_unmatched_ones(feed):
    video_id = feed.lists()[""][0]
    output = " ".join(feed.cli("block", f"{video_id}\t", "", "no-such-video").split())
    assert "Blocked 1 video(s)" in output and "'no-such-video'" in output
    assert "Blocked" not in feed.cli("block", "another-typo")

    assert not feed.json("recommend", " u1 ")["fallback"]
    (feed.directory / "ids.txt").write_bytes(b"u1 \n\n  \nu2\r\nno-such-user\n")
    output = " ".join(feed.cli("forget", "--file", feed.directory / "ids.txt").split())
    assert "Forgot 2 user(s)" in output and "'no-such-user'" in output
    assert not {"u1", "u2"} & feed.lists().keys()
    assert feed.attempt("forget", " ").code == 2


def test_forget_unknown_id_keeps_working_files(feed):
    work_files = {key: time for key, time in feed.artifacts().items() if key.startswith("work/")}
    assert "Forgot" not in feed.cli("forget", "no-such-user")
    assert work_files and work_files.items() <= feed.artifacts().items()


def test_run_with_erasure_in_every_stage_publishes_without_those_users(feed, monkeypatch):
    feed.configure()
    user_ids = rename_active_users(feed, len(list_task_ids(Settings())) + 1)
    workspace, store_days, pending_ids = open_feed_workspace(feed), export.store_days, iter(user_ids)

    def forget_then_store_days(*arguments):
        forget(workspace, [next(pending_ids)], AUDIT_CONTEXT)
        return store_days(*arguments)

    monkeypatch.setattr(export, "store_days", forget_then_store_days)
    run_day(workspace, pd.Timestamp(DAY3).date(), lambda stage: forget(workspace, [next(pending_ids)], AUDIT_CONTEXT))

    assert list(pending_ids) == []
    assert feed.live()[1] == DAY3
    assert not set(user_ids) & feed.lists().keys()
    assert find_files_containing(feed, "erased-user") == []
    assert Api(feed).ask("u1", instant=True)["instant"]


def test_cleanup_after_killed_run_completes_erasure(feed):
    feed.configure(FIXED_RULE)
    (user_id,), workspace = rename_active_users(feed, 1), open_feed_workspace(feed)
    spec = daily.export(workspace, pd.Timestamp(DAY3).date())
    assert f"Unfinished work on {DAY3}" in " ".join(feed.cli("forget", user_id).split())
    feed.cli("cleanup", "--set=operations.retention.in_use_hours=0")
    assert find_files_containing(feed, user_id) == []
    with pytest.raises(Exception, match="clear the whole DAG run"):
        daily.factorize(workspace, spec, 0)


def test_killed_command_defers_erasure_only_until_its_heartbeat_expires(feed, monkeypatch):
    (user_id,), workspace = rename_active_users(feed, 1), open_feed_workspace(feed)
    daily.export(workspace.with_attempt(AttemptId("command")), pd.Timestamp(DAY3).date())
    feed.cli("forget", user_id)
    assert find_files_containing(feed, user_id)
    monkeypatch.setattr(leases, "get_current_time", lambda: datetime.now(UTC) + timedelta(minutes=11))
    restore_serving_files(workspace)
    assert find_files_containing(feed, user_id) == []


def test_command_keeps_its_run_lease_after_an_encoding_longer_than_its_timeout(feed, monkeypatch):
    workspace, load_dataset, day = open_feed_workspace(feed), pipeline_leases.load_dataset, pd.Timestamp(DAY3).date()

    def load_dataset_slowly(*arguments):
        monkeypatch.setattr(leases, "get_current_time", lambda: datetime.now(UTC) + timedelta(minutes=11))
        return load_dataset(*arguments)

    monkeypatch.setattr(pipeline_leases, "load_dataset", load_dataset_slowly)
    daily.export(workspace.with_attempt(AttemptId("command")), day)
    with workspace.registry.read() as db:
        assert day in leases.get_actively_leased_days(db, timedelta(days=1))


def test_cleared_task_of_live_run_after_forget_asks_to_clear_the_run(feed):
    workspace = open_feed_workspace(feed)
    spec = run_day(workspace, pd.Timestamp(DAY2).date())
    feed.cli("forget", "u1")
    with pytest.raises(Exception, match="clear the whole DAG run"):
        daily.train(workspace, spec)
