import random

import pyarrow as pa
import pytest

from benchmarks import registry_speed
from tests.support.registry import AUDIT_CONTEXT, create_card, create_spec, get_served_videos, publish, roll_back
from watchnext.errors import InputError
from watchnext.registry import bulk, lists, live, tables
from watchnext.registry.database import Registry


def export_lists(registry):
    with registry.read() as db:
        batches = bulk.iterate_lists(db, live.require_live_state(db).set_id)
        return {row["user_id"]: row["videos"] for batch in batches for row in batch.to_pylist()}


def list_stored_users(registry):
    with registry.read() as db:
        return {row.user_id for row in db.all(tables.lists.select())}


def test_view_and_export_return_loaded_lists_without_blocked_videos(registry):
    rng = random.Random(0)
    videos = [str(number) for number in range(600)] + ['a"b', "NULL", "{x,y}", "é\\", "007"]
    users = ["", "007", "7", "O'Hara; --", "Zoë", " ", "\t"]
    by_user = {user: rng.sample(videos, rng.choice([1, 100, 605])) for user in users} | {"seen it all": []}
    blocked = rng.sample(videos[:600], 50)
    publish(registry, 1, by_user=by_user)
    with registry.locked() as db:
        lists.block(db, blocked, AUDIT_CONTEXT)

    expected = {user: [video for video in ranked if video not in blocked] for user, ranked in by_user.items()}
    assert {user: get_served_videos(registry, user) for user in by_user} == expected
    assert get_served_videos(registry, "a stranger") == expected[""]
    assert export_lists(registry) == expected


def test_block_after_rollback_applies_until_unblock(registry):
    publish(registry, 1, by_user={"": ["a"], "ann": ["a", "b"]})
    publish(registry, 2)
    with registry.locked() as db:
        lists.block(db, ["a"], AUDIT_CONTEXT)
    roll_back(registry)
    assert get_served_videos(registry) == ["b"]

    with pytest.raises(InputError, match="typo is not blocked"), registry.locked() as db:
        lists.unblock(db, ["a", "typo"], AUDIT_CONTEXT)
    assert get_served_videos(registry) == ["b"]
    with registry.locked() as db:
        lists.unblock(db, ["a"], AUDIT_CONTEXT)
    assert get_served_videos(registry) == ["a", "b"]


def test_forget_deletes_user_from_stored_and_later_sets(registry):
    publish(registry, 1)
    publish(registry, 2)
    with registry.write() as db:
        lists.forget(db, ["ann"], AUDIT_CONTEXT)
    assert get_served_videos(registry) == get_served_videos(registry, "")
    publish(registry, 3)
    assert list_stored_users(registry) == {"", "bob"}


def test_forget_with_fallback_id_raises(registry):
    with pytest.raises(InputError, match="no empty one"), registry.write() as db:
        lists.forget(db, [""], AUDIT_CONTEXT)


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_forget_during_load_excludes_user(registry):
    def batches():
        yield pa.record_batch({"user_id": ["", "ann", "bob"], "codes": [bytes(4)] * 3})
        with registry.locked() as db:
            lists.forget(db, ["ann"], AUDIT_CONTEXT)

    bulk.load_list_set(registry, create_spec(1), create_card(create_spec(1)), ["x"], batches)
    assert list_stored_users(registry) == {"", "bob"}


@pytest.mark.parametrize(("users", "analysed"), [(20, False), (20, True)])
def test_view_on_postgresql_costs_less_than_jit_threshold(postgres_url, users, analysed):
    registry = Registry(postgres_url, "default")
    registry_speed.publish(registry, 0, registry_speed.create_synthetic_lists(100_000), video_count=100_000)
    condition = lists.recommendations.c.user_id.in_([f"u{number:08}" for number in range(users)])
    with registry.read() as db:
        if analysed:
            db.connection.exec_driver_sql("ANALYZE")
        query = db.select(lists.recommendations).where(condition)
        text = query.compile(registry.engine, compile_kwargs={"literal_binds": True})
        plan = db.connection.exec_driver_sql(f"EXPLAIN (FORMAT JSON) {text}").scalar()[0]["Plan"]
        assert plan["Total Cost"] < float(db.connection.exec_driver_sql("SHOW jit_above_cost").scalar())
