"""The HTTP API in this process. There are no polling threads: a test calls `poll`."""

import os
from unittest import mock

from fastapi.testclient import TestClient

from watchnext.serving.app import create_app
from watchnext.serving.poller import RegistryPoller
from watchnext.workspace import Workspace


def open_feed_workspace(feed):
    with mock.patch.dict(os.environ, feed.variables):
        return Workspace.open()


class Api:
    def __init__(self, feed, token=None):
        self.poller = RegistryPoller(open_feed_workspace(feed))
        self.client = TestClient(create_app(self.poller, token), base_url="http://127.0.0.1")
        self.poll()

    def poll(self):
        self.poller.refresh_takedowns()
        self.poller.refresh_state(timeout_seconds=900)
        self.poller.write_exposures()

    def ask(self, user_id, **query):
        return self.client.get("/v1/recommendations", params={"user_id": user_id, **query}).raise_for_status().json()

    def videos(self, user_id, **query):
        return get_video_ids(self.ask(user_id, **query))

    def similar(self, video_id, **query):
        return self.client.get("/v1/similar", params={"video_id": video_id, **query}).raise_for_status().json()


def get_video_ids(response):
    return [video["video_id"] for video in response["videos"]]
