import os
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support.feed import two_days, unused_feed  # noqa: F401
from tests.support.servers import redis_url, s3_options  # noqa: F401
from tests.support.simulated_feed import empty_feed, first_run, live_feed  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("real_data")


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds kuairand/ and movietweetings/."""
    if not os.environ.get("WATCHNEXT_REAL_DATA"):
        pytest.skip("needs the real logs: set WATCHNEXT_REAL_DATA")
    return Path(os.environ["WATCHNEXT_REAL_DATA"])


@pytest.fixture
def postgres_url():
    """The URL of an empty database, dropped after the test."""
    yield from create_database()


@pytest.fixture(scope="module")
def module_postgres_url():
    yield from create_database()


def create_database():
    if not os.environ.get("WATCHNEXT_TEST_POSTGRES_URL"):
        pytest.skip("needs a PostgreSQL server: set WATCHNEXT_TEST_POSTGRES_URL")
    server = sa.create_engine(os.environ["WATCHNEXT_TEST_POSTGRES_URL"], isolation_level="AUTOCOMMIT")
    name = f"watchnext_{uuid.uuid4().hex}"
    with server.connect() as connection:
        connection.execute(sa.text(f"CREATE DATABASE {name}"))
    yield server.url.set(database=name).render_as_string(hide_password=False)
    with server.connect() as connection:
        connection.execute(sa.text(f"DROP DATABASE {name} WITH (FORCE)"))
    server.dispose()
