import pytest

from tests.support.feed import FIXED_RULE, two_days, unused_feed  # noqa: F401


@pytest.fixture
def feed(two_days, tmp_path):  # noqa: F811
    return two_days.copy(tmp_path / "feed")


@pytest.fixture
def new_feed(unused_feed, tmp_path):  # noqa: F811
    feed = unused_feed.copy(tmp_path / "new_feed")
    feed.configure(FIXED_RULE)
    return feed
