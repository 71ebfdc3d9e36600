import pytest

from benchmarks.plugins.watchnext_replication import register_plugins


@pytest.fixture
def replication_plugins():
    with register_plugins():
        yield
