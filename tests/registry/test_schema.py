import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.support.registry import get_served_videos, publish
from watchnext.errors import InputError
from watchnext.registry import tables
from watchnext.registry.database import Registry


def test_migrations_build_the_tables_that_the_code_declares(postgres_url):
    engine = Registry(postgres_url, "default").engine
    with engine.connect() as connection:
        options = {"include_schemas": True, "version_table_schema": tables.SCHEMA}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata) == []
        assert sa.inspect(connection).get_table_names("public") == []


def test_registry_with_newer_revision_raises(registry, url):
    prefix = "watchnext." if registry.engine.dialect.name == "postgresql" else ""
    with registry.engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE {prefix}alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="Upgrade watchnext"):
        Registry(url, "default")


@pytest.mark.parametrize(
    "url", ["mysql://me:hunter2@127.0.0.1/x", "me:hunter2", "sqlite://", "postgresql://a:hunter2@b:c"]
)
def test_registry_with_invalid_url_raises_without_password(url):
    with pytest.raises(InputError, match="WATCHNEXT_DATABASE_URL") as caught:
        Registry(url, "default")
    assert "hunter2" not in str(caught.value)


def test_feeds_in_one_database_are_isolated(registry, url):
    films = Registry(url, "films")
    publish(registry, 5)
    assert publish(films, 2) == "published"
    assert (get_served_videos(registry), get_served_videos(films)) == (["m5d5-b", "m5d5-c"], ["m2d2-b", "m2d2-c"])
