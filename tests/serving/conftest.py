import pytest

from tests.support.feed import two_days, unused_feed  # noqa: F401
from tests.support.serving import Api


@pytest.fixture
def feed(two_days, tmp_path):  # noqa: F811
    """Version 1 is of DAY1, and version 2, which is live, of DAY2."""
    return two_days.copy(tmp_path / "feed")


@pytest.fixture(scope="session")
def api(two_days):  # noqa: F811
    """Shared: change nothing beneath it."""
    return Api(two_days)


@pytest.fixture(scope="session")
def published(two_days):  # noqa: F811
    return two_days.lists()
