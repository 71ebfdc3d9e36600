"""What follows a `bad_data` day, and how far an acceptance reaches."""

from datetime import date

import pandas as pd
import pytest

from tests.support.logs import write_source
from watchnext.data.simulation import simulate
from watchnext.data.snapshots.loading import load_dataset
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import DAY
from watchnext.registry import runs
from watchnext.registry.audit import AuditContext
from watchnext.settings import Settings
from watchnext.tasks import admin, daily
from watchnext.tasks.local_runner import run_day
from watchnext.workspace import Workspace


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulation")
    simulate(directory, users=4_000, videos=300, days=14)
    return pd.read_parquet(directory / "events.parquet")


@pytest.fixture
def workspace(tmp_path, postgres_url):
    workspace = Workspace(Settings(), tmp_path / "home", postgres_url, source_override=str(tmp_path / "source"))
    yield workspace
    workspace.registry.engine.dispose()


def check_day(workspace, events, day_number):
    """Returns whether the day may go on, its data checks by name, and its log."""
    write_source(workspace.source, events)
    spec = daily.export(workspace, date(2024, 1, day_number))
    passed = daily.check_data(workspace, spec)
    with workspace.registry.locked() as db:
        if passed:
            runs.finish(db, spec.key, "published", "")
        checks = {check["name"]: check for check in runs.get(db, spec.key).data_checks}
    return passed, checks, load_dataset(workspace.store, spec.day, spec.snapshot_id)


def thin_days(events, steps):
    """Keep every `steps[day]`-th event of each day in `steps`."""
    return events[events.index % events.ts.dt.day.map(steps).fillna(1) == 0]


def accept(workspace, name, day_number):
    admin.accept(workspace, [name], date(2024, 1, day_number), AuditContext("ana", "an outage"))


def count_labels(log, days_back):
    end = log.cutoff - days_back * DAY
    return len(GroundTruth.from_window(log, end - DAY, end, ExclusionPolicy()))


def test_export_after_bad_data_excludes_the_day_until_repaired_or_accepted(workspace, events):
    assert not check_day(workspace, thin_days(events, {12: 20}), 12)[0]
    partly_repaired = thin_days(events, {12: 15})
    passed, checks, log = check_day(workspace, partly_repaired, 13)
    assert passed
    assert not checks["excluded_days"]["passed"]
    assert "2024-01-12 (volume" in checks["excluded_days"]["detail"]
    assert count_labels(log, 1) == 0 < count_labels(log, 2)
    assert log.is_excluded(log.events.ts).sum() == (partly_repaired.ts.dt.day == 12).sum()

    _, checks, log = check_day(workspace, events, 13)
    assert checks["excluded_days"]["passed"]
    assert count_labels(log, 1) > 0

    accept(workspace, "volume", 12)
    assert count_labels(check_day(workspace, thin_days(events, {12: 20}), 13)[2], 1) > 0


def test_acceptance_covers_only_a_continuation_of_the_failure(workspace, events):
    assert not check_day(workspace, thin_days(events, {10: 6}), 10)[0]
    accept(workspace, "volume", 10)
    assert check_day(workspace, thin_days(events, {10: 6}), 10)[0]
    assert check_day(workspace, thin_days(events, {10: 6, 11: 6}), 11)[0]

    passed, checks, _ = check_day(workspace, thin_days(events, {10: 6, 11: 40}), 11)
    assert not passed
    assert "worse than, the failure accepted on 2024-01-10" in checks["volume"]["detail"]
    copies = [
        events[events.ts.dt.day == 11].assign(user_id=lambda day, n=n: day.user_id + "x" * n) for n in range(1, 7)
    ]
    assert check_day(workspace, pd.concat([events, *copies]), 11)[1]["volume"]["blocking"]

    assert check_day(workspace, events, 11)[0]
    assert not check_day(workspace, thin_days(events, {12: 6}), 12)[0]


def test_run_day_on_the_third_day_without_videos_publishes(workspace, events):
    write_source(workspace.source, events)
    for day_number in (2, 3):
        spec = run_day(workspace, date(2024, 1, day_number))
        with workspace.registry.read() as db:
            assert runs.get(db, spec.key).verdict == "published"
