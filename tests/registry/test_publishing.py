import random
import subprocess
import sys

import pyarrow as pa
import pytest
import sqlalchemy as sa

from tests.support.registry import (
    AUDIT_CONTEXT,
    create_card,
    create_plan,
    create_spec,
    finalize_run,
    get_day,
    get_served_videos,
    load_lists,
    publish,
    roll_back,
)
from watchnext.errors import InputError, describe_outage
from watchnext.registry import audit, bulk, database, live, models, runs, tables
from watchnext.registry.database import Registry


def get_overview(registry):
    with registry.read() as db:
        return [
            (model["version"], model["day"].day, model["verdict"], model["live"]) for model in models.list_models(db)
        ]


def get_history(registry, number):
    with registry.read() as db:
        return [card.snapshot_id for card, _ in models.get_model_history(db, get_day(number))]


def test_publish_in_any_order_keeps_latest_day_live(registry):
    days = random.Random(0).sample(range(1, 9), 8)
    for position, number in enumerate(days):
        assert publish(registry, number) == ("published" if number == max(days[: position + 1]) else "archived")
    assert get_served_videos(registry) == ["m8d8-b", "m8d8-c"]
    assert get_history(registry, 4) == ["3-first", "2-first", "1-first"]


def test_rerun_adds_no_version_and_new_export_replaces_its_day(registry):
    publish(registry, 1)
    publish(registry, 1)
    assert get_overview(registry) == [(1, 1, "published", True)]

    publish(registry, 1, export="repaired", by_user={"": ["x"], "ann": ["y"]})
    assert get_served_videos(registry) == ["y"]
    assert get_history(registry, 2) == ["1-repaired"]


@pytest.mark.parametrize("outcome", ["held", "rejected"])
def test_refused_model_is_stored_and_live_model_scores_the_day(registry, outcome):
    publish(registry, 1)
    assert publish(registry, 2, outcome, serving=create_card(create_spec(1))) == outcome
    assert get_served_videos(registry) == ["m1d2-b", "m1d2-c"]
    assert get_overview(registry) == [(1, 1, "published", True), (2, 2, outcome, False)]
    assert get_history(registry, 3) == ["1-first"]


def test_promoted_model_becomes_reference_and_survives_rerun(registry):
    publish(registry, 1)
    publish(registry, 2, "held", serving=create_card(create_spec(1)))
    publish(registry, 3)
    set_id = load_lists(registry, create_spec(3), create_card(create_spec(2)))
    with registry.locked() as db:
        live.promote(db, models.get(db, 2), set_id, AUDIT_CONTEXT)
    assert get_served_videos(registry) == ["m2d3-b", "m2d3-c"]
    assert get_history(registry, 4) == ["2-first"]
    assert publish(registry, 2, "held") == "archived"
    assert get_history(registry, 4) == ["2-first"]


@pytest.mark.parametrize("slow", [create_spec(2, "late"), create_spec(3)], ids=["same day", "next day"])
def test_slow_run_does_not_undo_concurrent_promotion(registry, slow):
    publish(registry, 1)
    publish(registry, 2, "held", serving=create_card(create_spec(1)))
    plan = create_plan(registry, slow, "held", serving=create_card(create_spec(1)))
    set_id = load_lists(registry, create_spec(2), create_card(create_spec(2)))
    with registry.locked() as db:
        live.promote(db, models.get(db, 2), set_id, AUDIT_CONTEXT)
    finalize_run(registry, slow, plan)
    assert get_served_videos(registry) == ["m2d2-b", "m2d2-c"]


def test_each_rollback_goes_further_back_and_is_audited(registry):
    for number in (1, 2, 3):
        publish(registry, number)
    roll_back(registry)
    assert get_served_videos(registry) == ["m2d2-b", "m2d2-c"]
    roll_back(registry)
    assert get_served_videos(registry) == ["m1d1-b", "m1d1-c"]
    with registry.read() as db:
        assert live.get_previous_model(db) is None
        (last,) = audit.list_audit_entries(db, 1)
    assert (last["subject"], last["who"], last["reason"]) == ("version 2 to version 1", "on-call", "a test")


def test_pin_overrides_running_and_old_days_until_unpinned(registry):
    publish(registry, 1)
    publish(registry, 3)
    in_flight = create_plan(registry, create_spec(4))
    roll_back(registry)
    assert finalize_run(registry, create_spec(4), in_flight) == "archived"
    assert publish(registry, 2, serving=create_card(create_spec(1))) == "archived"
    assert get_served_videos(registry) == ["m1d1-b", "m1d1-c"]

    assert publish(registry, 5, serving=create_card(create_spec(1))) == "archived"
    assert get_served_videos(registry) == ["m1d5-b", "m1d5-c"]
    with registry.locked() as db:
        live.unpin(db, AUDIT_CONTEXT)
        with pytest.raises(InputError, match="No model is pinned"):
            live.unpin(db, AUDIT_CONTEXT)
    assert publish(registry, 6) == "published"


def test_failed_load_leaves_no_rows(registry):
    def batches():
        yield pa.record_batch({"user_id": [""], "codes": [bytes(4)]})
        raise OSError("No space left on device")

    publish(registry, 1)
    with pytest.raises(OSError, match="No space"):
        bulk.load_list_set(registry, create_spec(2), create_card(create_spec(2)), ["x"], batches)
    with registry.read() as db:
        assert len(db.all(tables.list_sets.select())) == 1
        assert len(db.all(tables.lists.select())) == 3
    assert publish(registry, 2) == "published"


def test_stalled_writer_loses_lock_to_rollback(postgres_url, monkeypatch):
    registry = Registry(postgres_url, "default")
    publish(registry, 1)
    publish(registry, 2)
    with pytest.raises(sa.exc.DBAPIError) as lost, registry.write() as frozen:
        with monkeypatch.context() as patch:
            patch.setattr(database, "_IDLE_LOCK", "1s")
            frozen.lock()
        roll_back(registry)
        live.get_live_state(frozen)
    assert describe_outage(lost.value) and get_served_videos(registry) == ["m1d1-b", "m1d1-c"]


def test_rerun_keeps_resource_usage_of_first_attempt(registry):
    with registry.write() as db:
        for seconds in (1.0, 9.0, 0.1):
            runs.record_cost(db, "job", "train", tables.get_current_time(), seconds, 100)
        assert [cost["seconds"] for cost in runs.list_step_costs(db, "job")] == [9.0]


PUBLISHER = """
import sys
from tests.support.registry import publish
from watchnext.registry.database import Registry
print(flush=True)
sys.stdin.readline()
registry = Registry(sys.argv[1], "default")
for number in map(int, sys.argv[2:]):
    publish(registry, number)
"""


def test_eight_publishers_on_an_empty_database_never_share_a_version(url, request):
    orders = [map(str, random.Random(seed).sample(range(1, 13), 12)) for seed in range(8)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": request.config.rootpath}
    publishers = [subprocess.Popen([sys.executable, "-c", PUBLISHER, url, *days], **options) for days in orders]
    for publisher in publishers:
        publisher.stdout.readline()
    for publisher in publishers:
        publisher.stdin.close()
    assert [publisher.wait() for publisher in publishers] == [0] * 8

    registry = Registry(url, "default")
    found = get_overview(registry)
    assert [version for version, *_ in found] == list(range(1, 13))
    assert sorted(number for _, number, *_ in found) == list(range(1, 13))
    assert [number for _, number, _, is_live in found if is_live] == [12]
    assert get_served_videos(registry) == ["m12d12-b", "m12d12-c"]
