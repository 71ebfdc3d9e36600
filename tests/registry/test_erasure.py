import time
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tests.support.registry import AUDIT_CONTEXT, get_served_videos, publish
from watchnext.hashing import compute_digest
from watchnext.registry import lists, partitions, retention, schema, tables
from watchnext.registry.database import Registry, create_engine
from watchnext.settings.operations import RetentionSettings


def forget_user(registry, user_id):
    with registry.write() as db:
        return lists.forget(db, [user_id], AUDIT_CONTEXT)


def get_stored_hashes(registry):
    with registry.read() as db:
        return lists.get_erased_users(db).hashes


def test_forget_stores_a_hash_that_differs_between_feeds(registry, url):
    other_registry = Registry(url, "films")
    forget_user(registry, "ann")
    forget_user(other_registry, "ann")
    assert len({compute_digest(b"ann"), *get_stored_hashes(registry), *get_stored_hashes(other_registry)}) == 3


def test_upgrade_keeps_erasures_of_revision_0001(url):
    engine = create_engine(url)
    with engine.begin() as connection:
        if schema_name := schema.get_schema_name(engine):
            connection.execute(sa.schema.CreateSchema(schema_name))
        config = Config(attributes={"connection": connection, "schema": schema_name})
        config.set_main_option("script_location", str(schema.MIGRATIONS))
        command.upgrade(config, "0001")
        connection.execute(tables.forgotten.insert().values(feed="default", digest=compute_digest(b"ann")))
    schema.upgrade(engine)

    registry = Registry(url, "default")
    publish(registry, 1)
    assert get_served_videos(registry, "ann") == get_served_videos(registry, "") != get_served_videos(registry, "bob")
    assert compute_digest(b"ann") not in get_stored_hashes(registry)


def test_forget_during_cleanup_does_not_deadlock(postgres_url, monkeypatch):
    registry, lock, futures = Registry(postgres_url, "default"), partitions.lock_list_rows, []
    for day_number in range(1, 4):
        publish(registry, day_number)
    waiters = sa.text(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    )

    def lock_then_start_forget(db):
        lock(db)
        futures.append(executor.submit(forget_user, registry, "ann"))
        while not futures[0].done():
            with registry.read() as observer:
                if observer.column(waiters)[0]:
                    return
            time.sleep(0.01)

    monkeypatch.setattr(partitions, "lock_list_rows", lock_then_start_forget)
    with ThreadPoolExecutor(1) as executor:
        assert retention.drop_old_sets(registry, RetentionSettings(list_sets=1)) == 1
    assert futures[0].result() == {"ann"}
