import pytest

from tests.support.catalogue import RULES, SHARES, Catalogue
from tests.support.feed import DAY1, Feed
from watchnext.data.simulation import simulate


@pytest.fixture(scope="session")
def streaming_feed(tmp_path_factory):
    """Shared, so copy it before changing it. Its trained model has published DAY1 under RULES."""
    feed = Feed(tmp_path_factory.mktemp("streaming") / "feed")
    simulate(feed.source, users=2500, videos=420, days=20, **SHARES)
    feed.configure(*RULES)
    assert feed.run(DAY1) == "published" and feed.json("models")[0]["ranker"] == "lightgbm"
    return feed


@pytest.fixture(scope="session")
def catalogue(streaming_feed):
    return Catalogue.read(streaming_feed.source, DAY1)
