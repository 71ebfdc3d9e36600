"""Corrupt artifacts, deletions that storage ignores, and full disks, through the command line."""

import errno
import json
import os
import subprocess
import sys

import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support.feed import DAY1, DAY2, DAY3
from watchnext.storage.store import Store

RETENTION = [f"--set=operations.retention.{setting}" for setting in ("work_days=1", "list_sets=1", "in_use_hours=0")]
# With RLIMIT_FSIZE at 0 no file can grow, as on a full disk. Deleting an archive lifts the limit.
FULL_DISK_CLI = """
import resource, sys
from watchnext.cli.main import main

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))

def free_space(event, arguments):
    if event == "os.remove" and str(arguments[0]).endswith(".npz"):
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

sys.addaudithook(free_space)
main()
"""


def find_files(feed, pattern):
    paths = [path for path in (feed.home / "artifacts/default").glob(pattern) if path.is_file()]
    assert paths, pattern
    return paths


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def add_abandoned_file(feed):
    path = feed.home / f"artifacts/default/work/{DAY1}/snapshot/abandoned.npz"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"data")
    return path


def test_run_with_every_artifact_of_its_day_truncated_rebuilds_same_lists(feed):
    expected = feed.lists()
    cards = {path: json.loads(path.read_text())["card"]["day"] for path in find_files(feed, "models/*/card.json")}
    (trees,) = [path.with_name("trees.txt") for path, day in cards.items() if day == DAY2]
    original = trees.read_bytes()
    for path in (trees, *find_files(feed, f"work/{DAY2}/**/*"), *find_files(feed, "data/**/*")):
        truncate_file(path)
    assert feed.run(DAY2) == "published"
    assert feed.lists() == expected and trees.read_bytes() == original


@pytest.mark.parametrize("has_checksums", [True, False])
def test_run_with_truncated_reference_model_names_file(feed, has_checksums):
    for path in find_files(feed, "models/*/card.json"):
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps({key: manifest[key] for key in manifest if has_checksums or key != "checksums"}))
        truncate_file(path.with_name("trees.txt"))
    result = feed.attempt("run", "--day", DAY3)
    assert result.code == 1 and result.err.count("\n") == 1 and "trees.txt is corrupt" in result.err


@pytest.mark.parametrize("arguments", [["doctor"], ["cleanup", *RETENTION], ["forget", "USER"]], ids=lambda a: a[0])
def test_command_with_ignored_deletions_fails(feed, monkeypatch, arguments):
    user_id = max(feed.lists())
    add_abandoned_file(feed)
    monkeypatch.setattr(LocalFileSystem, "rm", lambda *arguments, **options: None)
    result = feed.attempt(*(user_id if argument == "USER" else argument for argument in arguments))
    assert result.code and "still exist after deletion" in " ".join((result.out + result.err).split())


def test_cleanup_on_full_disk_with_sqlite_frees_files_first(feed):
    abandoned = add_abandoned_file(feed)
    command = [sys.executable, "-B", "-c", FULL_DISK_CLI, "cleanup", *RETENTION]
    result = subprocess.run(command, env=os.environ | feed.variables, capture_output=True, text=True)
    assert result.returncode == 0 and not abandoned.exists(), result.stderr


def test_cleanup_on_full_disk_with_nothing_expired_frees_work_of_rollback_target(feed):
    command = [sys.executable, "-B", "-c", FULL_DISK_CLI, "cleanup", *RETENTION]
    result = subprocess.run(command, env=os.environ | feed.variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {key.split("/")[1] for key in feed.artifacts() if key.startswith("work/")} == {DAY2}
    feed.cli("rollback", "--reason", "a test")
    assert feed.json("status")["live"]["day"] == DAY1


def test_cleanup_after_forget_failed_on_full_disk_frees_files_and_completes_erasure(feed, monkeypatch):
    user_id, abandoned, write = max(feed.lists()), add_abandoned_file(feed), Store.write

    def write_unless_full(store, key, fill):
        if is_filled or abandoned.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(store, key, fill)

    monkeypatch.setattr(Store, "write", write_unless_full)
    is_filled = True
    assert "No space left" in feed.attempt("forget", user_id).err
    is_filled = False
    feed.cli("cleanup", *RETENTION)
    store = Store(feed.home / "artifacts/default")
    assert not any(user_id in store.read_table(key)["user_id"].to_pylist() for key in store.find("data/events"))
