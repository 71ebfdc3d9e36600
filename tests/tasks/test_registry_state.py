"""Tasks that depend on the registry's state, on synthetic lists and files."""

import os
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from tests.support.registry import create_spec, get_day, publish
from watchnext.pipeline import realized_quality
from watchnext.registry import assignments, deliveries, experiments, leases, tables
from watchnext.settings import load_settings
from watchnext.storage.prefixes import LIST_SAMPLES_PREFIX
from watchnext.tasks.progress import describe_error
from watchnext.tasks.retention import clean_up
from watchnext.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(load_settings(), tmp_path)
    publish(workspace.registry, 10)
    yield workspace
    workspace.registry.engine.dispose()


def write_file(workspace, key, age_days):
    workspace.store.write_bytes(key, b"content")
    timestamp = (tables.get_current_time() - timedelta(days=age_days)).timestamp()
    os.utime(workspace.store.path(key), (timestamp, timestamp))


@pytest.mark.parametrize(("timeout_minutes", "is_kept"), [(10, True), (-1, False)])
def test_cleanup_keeps_working_files_until_their_lease_expires(workspace, timeout_minutes, is_kept):
    key = f"work/{get_day(1)}/snapshot/serving.npz"
    write_file(workspace, key, age_days=9)
    with workspace.registry.write() as db:
        leases.acquire_lease(db, "holder", get_day(1), timedelta(minutes=timeout_minutes))
    clean_up(workspace)
    assert (key in workspace.store.find("work")) == is_kept


def test_cleanup_removes_studies_older_than_model_days(workspace):
    write_file(workspace, "tuning/old/tuned.toml", age_days=61)
    write_file(workspace, "tuning/recent/tuned.toml", age_days=59)
    clean_up(workspace)
    assert list(workspace.store.find("tuning")) == ["tuning/recent/tuned.toml"]


def test_fingerprint_changes_when_users_are_enrolled(workspace):
    arms = ["experiment.name=test", "experiment.arms.a.share=0.5", "experiment.arms.b={share=0.5,settings={seed=1}}"]
    experiment = load_settings(overrides=arms).experiment
    with workspace.registry.locked() as db:
        experiments.serve(db, experiment, {})
        fingerprint = deliveries.compute_live_fingerprint(db)
    assignments.enroll_users(workspace.registry, experiment.split, get_day(11), {"ann": "b"})
    with workspace.registry.read() as db:
        assert deliveries.compute_live_fingerprint(db) != fingerprint


@pytest.mark.parametrize(("revision", "is_replaced"), [(0, True), (1, False)])
def test_list_sample_is_not_replaced_by_refreshed_lists(workspace, monkeypatch, revision, is_replaced):
    class Users:
        ids, hashes = pa.array(["ann"]), np.zeros(1)

        def __len__(self):
            return 1

    monkeypatch.setattr(realized_quality, "load_spec_dataset", lambda store, spec: SimpleNamespace(users=Users()))
    key = f"{LIST_SAMPLES_PREFIX}/{get_day(10)}.parquet"
    workspace.store.write_table(key, pa.table({"user_id": ["bob"]}))
    with workspace.registry.write() as db:
        db.update(tables.list_sets, revision=revision)
    realized_quality.record_list_sample(workspace, create_spec(10))
    assert ("ann" in workspace.store.read_table(key)["user_id"].to_pylist()) == is_replaced


def test_recorded_storage_error_contains_no_secret():
    cause = describe_error(OSError("cannot open sftp://user:hunter2@storage.invalid/lists?token=hunter3"))
    assert "hunter" not in cause and "storage.invalid" in cause
