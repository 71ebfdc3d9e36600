import os
import subprocess
import sys

import pandas as pd
import pytest

from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE

EAGER_CLEANUP = [
    f"--set=operations.retention.{name}"
    for name in ("list_sets=1", "work_days=1", "snapshot_days=1", "model_days=1", "in_use_hours=0")
]
WITH_IMPORTS = """
import atexit, sys
from watchnext.cli.main import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def test_rollback_restores_lists_without_importing_model_code(feed, new_feed):
    new_feed.configure()
    new_feed.run(DAY1)
    command = [sys.executable, "-c", WITH_IMPORTS, "rollback", "--reason", "clicks fell"]
    output = subprocess.run(command, env=os.environ | feed.variables, capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pyarrow", "airflow", "alembic"} & set(output.split())
    assert feed.lists() == new_feed.lists()


def test_rollback_after_video_removal_keeps_it_hidden(feed):
    video, path = feed.lists()[""][0], feed.source / "videos.parquet"
    videos = pd.read_parquet(path)
    videos.assign(removed_at=videos.video_id.map({video: DAY3})).to_parquet(path)
    feed.configure(FIXED_RULE)
    feed.run(DAY3)
    feed.cli("rollback", "--reason", "clicks fell")
    feed.cli("block", video, "--reason", "and by hand")
    feed.cli("unblock", video, "--reason", "by hand only")
    assert feed.live() == (2, DAY2)
    assert not any(video in video_ids for video_ids in feed.lists().values())
    assert video not in feed.cli("recommend", "stranger").split()


def test_pinned_model_scores_each_day_until_unpinned(feed):
    feed.configure(FIXED_RULE)
    feed.cli("rollback", "--reason", "clicks fell")
    assert (feed.run(DAY3), feed.live()) == ("archived", (1, DAY3))
    assert "pinned" in feed.attempt("promote", 3, "--reason", "too soon").err
    feed.cli("unpin")
    assert (feed.run(DAY4), feed.live()) == ("published", (4, DAY4))


def test_rolled_back_model_after_unpin_is_not_served_again(new_feed):
    feed = new_feed
    feed.configure()
    assert [feed.run(DAY1, feed.plant_leak(DAY1)), feed.run(DAY2)] == ["held", "published"]
    feed.cli("rollback", "--reason", "clicks fell")
    feed.cli("unpin")
    assert (feed.run(DAY3, feed.plant_leak(DAY3)), feed.live()) == ("held", (2, DAY3))


def test_cleanup_keeps_live_lists_and_rollback_target(feed):
    feed.configure(FIXED_RULE)
    feed.run(DAY3)
    target = feed.lists()
    feed.run(DAY4)
    live, before = feed.lists(), feed.artifacts()
    assert "Removed 0 set(s) of lists and 0 file(s)" in feed.cli("cleanup", "--set=operations.retention.list_sets=4")
    assert "Removed 2 set(s)" in feed.cli("cleanup", *EAGER_CLEANUP)

    after = feed.artifacts()
    assert {key.split("/")[1] for key in after if key.startswith(("work/", "snapshots/"))} == {DAY3, DAY4}
    assert all(key in after for key in before if DAY4 in key)  # live serving reads the snapshot and the fitted pipeline
    assert feed.lists() == live
    assert "cleanup has removed" in feed.attempt("rollback", "--to", 1, "--reason", "too old").err
    feed.cli("rollback", "--reason", "a test")
    assert feed.lists() == target


def test_rollback_to_version_without_stored_lists_scores_latest_day(feed):
    feed.run(DAY3, FIXED_RULE)
    feed.cli("cleanup", "--set=operations.retention.list_sets=1")
    feed.cli("rollback", "--to", 1, "--reason", "both were bad")
    assert feed.live() == (1, DAY3)


def test_forget_removes_user_from_all_files_across_rollback_and_reruns(new_feed):
    feed, user = new_feed, "u0-asked-to-be-forgotten"
    feed.edit_events(lambda events: events.replace({"user_id": {events.user_id.mode()[0]: user}}))

    def find_files_with_user():
        files = [path for path in feed.home.rglob("*") if path.is_file()]
        return [path for path in files if user.encode() in _read_decoded(path)]

    feed.run(DAY2)
    feed.run(DAY3)
    assert {path.suffix for path in find_files_with_user()} >= {".parquet", ".npz"}
    feed.cli("forget", user)
    assert find_files_with_user() == [] and feed.json("recommend", user)["fallback"]

    feed.cli("rollback", "--reason", "a test")
    assert user not in feed.lists()
    for day in (DAY1, DAY3, DAY4):
        feed.run(day)
    assert user not in feed.lists() and find_files_with_user() == []


def _read_decoded(path):
    return pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes()


@pytest.mark.parametrize(
    "command", [["cleanup", *EAGER_CLEANUP], ["forget", "u1"], ["block", "v1", "--reason=a claim"]]
)
def test_command_with_wrong_registry_fails_and_deletes_no_model(feed, command):
    feed.extra_variables["WATCHNEXT_DATABASE_URL"] = f"sqlite:///{feed.directory}/other.db"
    result = feed.attempt(*command)
    assert result.code == 2 and "WATCHNEXT_DATABASE_URL" in result.err
    assert sum(key.endswith("card.json") for key in feed.artifacts()) == 2
