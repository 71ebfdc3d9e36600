"""Tests on the shared feed assert `published`, so its settings must leave the gate able to refuse a model."""

from benchmarks.plugins.watchnext_replication import register_plugins
from tests.support.faults import RANDOM_POOL
from tests.support.feed import DAY2, DAY3


def test_shared_feed_with_small_random_pool_is_rejected(feed):
    with register_plugins():
        assert feed.run(DAY3, *RANDOM_POOL, "candidates.pool_size=40") == "rejected"
    assert feed.json("models")[1]["day"] == DAY2 and feed.live()[0] == 2
