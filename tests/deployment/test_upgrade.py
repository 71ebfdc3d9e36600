"""Upgrades a registry that is in use, to this version plus one more migration."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import sqlalchemy as sa

from tests.support.feed import Feed
from tests.support.registry import get_served_videos, publish
from watchnext.registry import schema
from watchnext.registry.database import Registry

NEXT_MIGRATION = f"""
import sqlalchemy as sa
from alembic import context, op

revision, down_revision = "9000", "{schema.REVISIONS[-1]}"

def upgrade():
    for table in ("audit", "lists"):
        op.add_column(table, sa.Column("note", sa.Text), schema=context.config.attributes["schema"])
"""


@contextmanager
def add_migration(directory, extra_statement=""):
    migrations = shutil.copytree(schema.MIGRATIONS, directory / "migrations", dirs_exist_ok=True)
    (migrations / "versions/9000_next.py").write_text(NEXT_MIGRATION + extra_statement)
    with mock.patch.multiple(schema, MIGRATIONS=migrations, REVISIONS=[*schema.REVISIONS, "9000"]):
        yield


@pytest.fixture(params=["sqlite", "postgresql"])
def feed(request, tmp_path):
    url = f"sqlite:///{tmp_path}/registry.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    feed = Feed(tmp_path, extra_variables={"WATCHNEXT_DATABASE_URL": url})
    feed.configure()
    assert "is made" in feed.cli("db", "upgrade")
    return feed


@pytest.fixture
def registry(feed):
    registry = Registry(feed.variables["WATCHNEXT_DATABASE_URL"], "default")
    publish(registry, 1)
    yield registry
    registry.engine.dispose()


def read_view(connection):
    view = sa.table("recommendations", sa.column("videos"), schema=schema.get_schema_name(connection.engine))
    return connection.execute(sa.select(view)).all()


def test_db_upgrade_keeps_readers_connected_and_older_code_refuses_registry(feed, registry, tmp_path):
    with registry.engine.connect() as reader:
        before = read_view(reader)
        reader.rollback()
        with add_migration(tmp_path):
            refused = feed.attempt("models")
            assert refused.code == 2 and "watchnext db upgrade" in refused.err
            assert "now at revision 9000" in feed.cli("db", "upgrade")
            assert "already" in feed.cli("db", "upgrade")
            assert [model["version"] for model in feed.json("models")] == [1]
        assert read_view(reader) == before and len(before) == 3
    for command in (["models"], ["db", "upgrade"]):
        refused = feed.attempt(*command)
        assert refused.code == 2 and "Upgrade watchnext" in refused.err


def test_db_upgrade_with_failing_migration_changes_nothing(feed, registry, tmp_path):
    with add_migration(tmp_path, extra_statement="    raise OSError('No space left on device')"):
        assert feed.attempt("db", "upgrade").code == 1
    assert schema.get_stored_revision(registry.engine) == schema.REVISIONS[-1]
    assert get_served_videos(registry) == ["m1d1-b", "m1d1-c"]
    with add_migration(tmp_path):  # a column left behind would clash
        feed.cli("db", "upgrade")


@pytest.mark.parametrize("feed", ["postgresql"], indirect=True)
def test_db_upgrade_behind_open_transaction_times_out(feed, registry, tmp_path):
    with registry.engine.connect() as reader, add_migration(tmp_path):
        read_view(reader)
        result = feed.attempt("db", "upgrade")
        assert result.code == 1 and "lock timeout" in result.err
        reader.rollback()
        feed.cli("db", "upgrade")
