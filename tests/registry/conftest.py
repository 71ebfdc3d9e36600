import pytest

from watchnext.registry.database import Registry


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/registry.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def registry(url):
    registry = Registry(url, "default")
    yield registry
    registry.engine.dispose()
