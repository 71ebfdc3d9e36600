"""Both rankers through the checks, the registry, a rollback and the server."""

import os
from unittest import mock

import pytest
from fastapi.testclient import TestClient

from tests.support.feed import DAY1, DAY2, DAY3, FIXED_RULE
from watchnext.serving.app import create_app
from watchnext.serving.poller import RegistryPoller
from watchnext.workspace import Workspace


@pytest.mark.parametrize("ranker", ["fm", "hybrid"])
def test_ranker_is_published_restored_by_rollback_and_served(ranker, unused_feed, tmp_path):
    feed = unused_feed.copy(tmp_path / "feed")
    assert feed.run(DAY1, f"ranker={ranker}") == "published"
    assert feed.json("report")["served_by"] == ranker
    first_lists = feed.lists()

    assert feed.run(DAY2, FIXED_RULE) == "published"
    feed.cli("rollback", "--reason", "a test")
    assert feed.lists() == first_lists

    assert feed.run(DAY3, FIXED_RULE) == "archived"
    assert feed.live() == (1, DAY3)
    lists = feed.lists()
    assert len(set(map(tuple, lists.values()))) > 100

    with mock.patch.dict(os.environ, feed.variables):
        poller = RegistryPoller(Workspace.open())
    with poller.run_in_background(), TestClient(create_app(poller), "http://localhost") as client:

        def get_videos(**parameters):
            return [
                video["video_id"] for video in client.get("/v1/recommendations", params=parameters).json()["videos"]
            ]

        assert all(get_videos(user_id=user, instant=True) == lists[user] for user in list(lists)[:30])
        remaining = lists[""][1:]
        assert (get_videos(user_id="new", watched=lists[""][0])[:-1] == remaining) == (ranker == "hybrid")
        assert get_videos(user_id="new", watched=lists[""][:5])[:-5] != lists[""][5:]
