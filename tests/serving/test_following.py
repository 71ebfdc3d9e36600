import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.servers import find_postgres_directory, run_private_postgres, run_watchnext_server
from tests.support.airflow import wait_until
from tests.support.feed import DAY1, DAY2, FIXED_RULE
from tests.support.serving import Api, get_video_ids
from watchnext.serving import poller


def test_server_before_first_publish_waits_for_lists(unused_feed, tmp_path):
    feed = unused_feed.copy(tmp_path / "feed")
    api = Api(feed)
    assert [api.client.get(path).status_code for path in ("/health", "/v1/recommendations?user_id=u7")] == [503, 503]
    feed.run(DAY1, FIXED_RULE)
    api.poll()
    assert (api.client.get("/health").json()["status"], api.ask("u7")["day"]) == ("ok", DAY1)


def test_block_removes_video_from_every_response(feed):
    api = Api(feed)

    def answers():
        return [api.videos("u7"), api.videos(""), api.videos("u7", watched="v1"), get_video_ids(api.similar("v1"))]

    before = answers()
    blocked = {videos[0] for videos in before}
    feed.cli("block", *blocked, "--reason", "a takedown")
    api.poller.refresh_takedowns()
    assert answers() == [[one for one in videos if one not in blocked] for videos in before]


def test_forget_gives_user_fallback_at_once_and_after_restart(feed, published):
    user_id = next(user_id for user_id, videos in published.items() if videos != published[""])
    running = Api(feed)
    feed.cli("forget", user_id, "--reason", "on request")
    running.poll()
    for api in (running, Api(feed)):
        assert (api.ask(user_id)["fallback"], api.videos(user_id)) == (True, published[""])
        answer = api.ask(user_id, watched="v1")
        assert (answer["instant"], get_video_ids(answer)) == (True, api.videos("stranger", watched="v1"))


def test_server_without_working_files_writes_nothing_and_ranks_once_cleanup_rebuilds_them(feed, published, monkeypatch):
    monkeypatch.setattr(poller, "_MODEL_RETRY_SECONDS", 0)
    shutil.rmtree(feed.home / "artifacts/default/work")
    artifacts, api = feed.artifacts(), Api(feed)
    answer = api.ask("u7", instant=True)
    assert (answer["instant"], get_video_ids(answer)) == (False, published["u7"])
    assert feed.artifacts() == artifacts

    feed.cli("cleanup")
    artifacts = feed.artifacts()
    wait_until(lambda: api.poll() or api.ask("u7", instant=True)["instant"])
    assert api.videos("u7", instant=True) == published["u7"]
    assert feed.artifacts() == artifacts


def test_server_without_artifacts_serves_stored_lists_as_degraded(feed, published):
    shutil.rmtree(feed.home / "artifacts")
    api = Api(feed)
    answer = api.ask("u7", watched=published["u7"][0])
    assert (answer["instant"], get_video_ids(answer)) == (False, published["u7"][1:])
    assert api.similar("v1")["fallback"]
    assert api.client.get("/health").json()["status"] == "degraded"


@pytest.mark.parametrize(("token", "words"), [("", "needs a token"), ("short", "at least 16")])
def test_serve_on_other_host_without_valid_token_fails(feed, token, words):
    feed.extra_variables["WATCHNEXT_SERVE_TOKEN"] = token
    done = feed.attempt("serve", "--host", "0.0.0.0", "--port", 0)
    assert done.code == 2 and words in done.err


def test_serve_on_used_port_fails_in_one_line(feed):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = feed.attempt("serve", "--port", taken.getsockname()[1])
    assert done.code == 2 and "another --port" in done.err


@pytest.mark.skipif(not find_postgres_directory(), reason="needs PostgreSQL's server programs")
def test_server_across_publish_database_restart_and_rollback_fails_no_request(feed):
    stop, seen = threading.Event(), set()

    def keep_asking(client):
        while not stop.wait(0.05):
            for query in ({}, {"instant": True}):
                answer = client.get("/v1/recommendations", params={"user_id": "u7", **query}).raise_for_status().json()
                seen.add((answer["model_version"], answer["day"], *get_video_ids(answer)))

    with run_private_postgres() as cluster:
        feed.extra_variables["WATCHNEXT_DATABASE_URL"] = cluster.url
        feed.run(DAY1)
        expected = {(1, DAY1, *feed.lists()["u7"])}
        with (
            run_watchnext_server(feed.variables, "--set=serving.poll_seconds=0.1") as url,
            httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
            ThreadPoolExecutor(1) as pool,
        ):
            asking = pool.submit(keep_asking, client)
            try:
                feed.run(DAY2)
                expected.add((2, DAY2, *feed.lists()["u7"]))
                wait_until(lambda: asking.done() or len(seen) > 1)
                cluster.stop()
                wait_until(lambda: client.get("/health").raise_for_status().json()["registry_seen_seconds_ago"] > 1)
                assert client.get("/health").json()["status"] == "degraded"
                cluster.start()
                feed.cli("rollback", "--reason", "a test")
                wait_until(lambda: client.get("/health").json()["arms"]["main"]["model_version"] == 1)
            finally:
                stop.set()
            asking.result()
    assert seen == expected
