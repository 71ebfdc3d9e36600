"""Sets of lists that load shard by shard, have 32-bit codes, and are dropped without blocking a reader."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
import sqlalchemy as sa
from alembic import command

from tests.support.registry import (
    AUDIT_CONTEXT,
    create_card,
    create_plan,
    create_spec,
    finalize_run,
    get_served_videos,
    publish,
    roll_back,
)
from watchnext.errors import WatchnextError
from watchnext.registry import bulk, list_sets, lists, live, partitions, retention, schema, tables
from watchnext.registry.database import Registry, create_engine
from watchnext.settings.operations import RetentionSettings

SPEC, CARD = create_spec(9), create_card(create_spec(9))
on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


def create_shard(**codes_by_user):
    codes = [np.array(codes, "<u4").tobytes() for codes in codes_by_user.values()]
    user_ids = [user_id.removeprefix("fallback") for user_id in codes_by_user]
    return lambda: [pa.record_batch({"user_id": user_ids, "codes": codes})]


def open_set(registry, shard_count=2):
    return list_sets.open_pending_set(registry, SPEC, CARD, tables.MAIN_ARM, shard_count)


def list_stored_rows(registry):
    with registry.read() as db:
        return sorted((row.set_id, row.user_id) for row in db.all(tables.lists.select()))


def list_partitions(registry):
    return {name for name in sa.inspect(registry.engine).get_table_names(tables.SCHEMA) if name.startswith("lists_")}


def test_view_and_export_with_codes_above_16_bits_return_their_videos(registry):
    codes = [65_536, 0, 69_999, 256, 65_535]
    video_ids = [f"v{code}" for code in range(70_000)]
    set_id = bulk.load_list_set(registry, SPEC, CARD, video_ids, create_shard(fallback=[1], ann=codes))
    finalize_run(registry, SPEC, create_plan(registry, SPEC))
    with registry.read() as db:
        exported = pa.Table.from_batches(bulk.iterate_lists(db, set_id))["videos"].to_pylist()
    assert get_served_videos(registry) == exported[1] == [f"v{code}" for code in codes]


@on_postgresql
def test_load_shard_runs_concurrently_and_stays_invisible_until_published(registry):
    publish(registry, 1)
    shards, barrier = [create_shard(fallback=[0], ann=[1]), create_shard(bob=[1, 0])], threading.Barrier(2, timeout=60)

    def load(shard):
        def read_shard():
            yield from shards[shard]()
            barrier.wait()  # both have copied their rows, and neither has committed

        bulk.load_shard(registry, open_set(registry), shard, read_shard)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(load, range(2)))
    assert get_served_videos(registry) == ["m1d1-b", "m1d1-c"]
    bulk.load_list_set(registry, SPEC, CARD, ["a", "b"], pytest.fail, pytest.fail)
    finalize_run(registry, SPEC, create_plan(registry, SPEC))
    assert (get_served_videos(registry, "ann"), get_served_videos(registry, "bob")) == (["b"], ["b", "a"])
    with registry.read() as db:
        assert db.column(db.select(tables.list_sets, tables.list_sets.c.users).filter_by(day=SPEC.day)) == [2]


def test_forget_between_shards_deletes_user_from_pending_set(registry):
    set_id = open_set(registry)
    bulk.load_shard(registry, set_id, 0, create_shard(fallback=[0], ann=[0]))
    with registry.write() as db:
        lists.forget(db, ["ann", "bob"], AUDIT_CONTEXT)
    bulk.load_shard(registry, set_id, 1, create_shard(bob=[0], cy=[0]))
    assert list_stored_rows(registry) == [(set_id, ""), (set_id, "cy")]


def test_drop_old_sets_removes_abandoned_load_only_after_in_use_hours(registry):
    set_id = open_set(registry)
    bulk.load_shard(registry, set_id, 0, create_shard(fallback=[0]))
    retention.drop_old_sets(registry, RetentionSettings())
    assert list_stored_rows(registry) == [(set_id, "")]
    retention.drop_old_sets(registry, RetentionSettings(in_use_hours=0))
    assert list_stored_rows(registry) == [] and open_set(registry) > set_id


def test_load_shard_into_retired_set_stores_nothing(registry):
    set_id = open_set(registry)
    with registry.locked() as db:
        list_sets.retire_sets(db, [], tables.get_current_time())
    with pytest.raises(WatchnextError, match="Cleanup removed"):
        bulk.load_shard(registry, set_id, 0, create_shard(fallback=[0]))
    assert list_stored_rows(registry) == []


@on_postgresql
def test_drop_old_sets_during_long_read_defers_drop_and_forget_still_reaches_it(registry, monkeypatch):
    for day in (1, 2, 3):
        publish(registry, day)
    before, keep = list_partitions(registry), RetentionSettings(list_sets=1)
    monkeypatch.setattr(partitions, "_DETACH_TIMEOUT", "100ms")
    with registry.read() as reader:
        lists.recommend(reader, "ann")
        assert retention.drop_old_sets(registry, keep) == 1
        assert get_served_videos(registry) == ["m3d3-b", "m3d3-c"] and list_partitions(registry) == before
    with registry.write() as db:
        lists.forget(db, ["ann"], AUDIT_CONTEXT)
        for name in before:
            assert set(db.column(sa.text(f"SELECT user_id FROM watchnext.{name}"))) == {"", "bob"}
    retention.drop_old_sets(registry, keep)
    assert list_partitions(registry) == before - {min(before)}


def test_upgrade_from_16_bit_codes_keeps_lists_rollback_and_grants(url, monkeypatch):
    engine, upgrade, time = create_engine(url), command.upgrade, datetime(2024, 1, 1, tzinfo=UTC)
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0001"))
        schema.upgrade(engine)
    metadata, name = sa.MetaData(), schema.get_schema_name(engine)
    codes_by_day = {1: [256, 1, 0], 2: [2, 299]}
    with engine.begin() as connection:

        def insert(table_name, *rows):
            table = sa.Table(table_name, metadata, schema=name, autoload_with=connection)
            connection.execute(table.insert(), list(rows))

        for day, codes in codes_by_day.items():
            card = create_card(create_spec(day))
            common = {"feed": "default", "day": card.day, "live_change": day}
            model = {"version": day, "key": card.key, "ranker": "lightgbm", "card": card.model_dump(mode="json")}
            insert("models", common | model | {"created_at": time, "promoted": False, "expired": False})
            origin = list_sets.build_origin_columns(create_spec(day), card, "main")
            del origin["rules_hash"]
            insert("list_sets", common | origin | {"users": 1, "loaded_at": time})
            packed = {"": b"", "ann": np.array(codes, "<u2").tobytes()}
            insert("lists", *({"set_id": day, "user_id": user, "codes": packed[user]} for user in packed))
            videos = [{"code": code.to_bytes(2, "little"), "video_id": f"v{code}"} for code in range(300)]
            insert("list_videos", *({"set_id": day, **video} for video in videos))
        insert("feeds", {"feed": "default", "change": 2, "last_version": 2, "latest_day": card.day})
        insert("live", {"feed": "default", "arm": "main", "set_id": 2, "day": card.day, "version": 2, "since": time})
        if name:
            connection.exec_driver_sql("GRANT SELECT ON watchnext.recommendations TO PUBLIC")

    schema.upgrade(engine)
    registry = Registry(url, "default")
    assert get_served_videos(registry) == ["v2", "v299"] and get_served_videos(registry, "") == []
    roll_back(registry)
    assert get_served_videos(registry) == ["v256", "v1", "v0"]
    with registry.read() as db:
        assert live.require_live_state(db).set_id == 1
        if name:
            assert db.column(
                sa.select(sa.func.has_table_privilege("public", "watchnext.recommendations", "SELECT"))
            ) == [True]
