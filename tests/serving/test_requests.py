import random

import pyarrow as pa
import pytest
from fastapi.testclient import TestClient

from tests.support.feed import DAY2
from tests.support.serving import get_video_ids
from watchnext.serving.app import create_app
from watchnext.serving.ids import Ids

TOKEN = "a-token-of-some-length"


def test_recommendations_return_published_list_or_fallback(api, published):
    answer = api.ask("u7", k=3)
    assert answer["videos"] == [{"video_id": one, "rank": rank} for rank, one in enumerate(published["u7"][:3], 1)]
    assert (answer["model_version"], answer["day"], answer["arm"]) == (2, DAY2, None)
    assert not answer["fallback"] and not answer["instant"]
    for stranger in ("u07", "", "\0", "Zoë'; --"):
        answer = api.ask(stranger)
        assert (get_video_ids(answer), answer["fallback"], answer["user_id"]) == (published[""], True, stranger)


def test_pages_concatenate_to_list_without_exclusions(api, published):
    unwanted, found, offset = published["u7"][2:5], [], 0
    while offset is not None:
        answer = api.ask("u7", k=6, offset=offset, exclude=unwanted)
        found, offset = found + answer["videos"], answer["next_offset"]
    assert [one["video_id"] for one in found] == [one for one in published["u7"] if one not in unwanted]
    assert [one["rank"] for one in found] == list(range(1, 18))


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ("k=5", 422, "user_id"),
        ("user_id=u&k=0", 422, "Parameter k"),
        ("user_id=u&k=1001", 422, "1000"),
        ("user_id=u&k=many", 422, "integer"),
        ("user_id=u&offset=-1", 422, "offset"),
        ("user_id=u&like=nan", 422, "like"),
        ("user_id=u&watch_time=101", 422, "100"),
        ("user_id=" + "u" * 257, 422, "256"),
        ("user_id=u" + "&watched=v1" * 201, 422, "200"),
        ("user_id=u" + "&exclude=v1" * 1001, 422, "1000"),
        ("user_id=u" + "&exclude=v1" * 3000, 414, "32,768"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_returns_its_cause(api, query, status, words):
    response = api.client.get(f"/v1/recommendations?{query}")
    assert response.status_code == status
    assert words in response.json()["detail"]


def test_token_is_required_except_for_health_and_docs(api):
    client = TestClient(create_app(api.poller, TOKEN))
    for path in ("/v1/recommendations?user_id=u7", "/v1/similar?video_id=v1", "/metrics"):
        given = [{}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": f"Bearer {TOKEN}"}]
        assert [client.get(path, headers=headers).status_code for headers in given] == [401, 401, 200]
    assert [client.get(path).status_code for path in ("/health", "/docs")] == [200, 200]
    assert client.get("/openapi.json").json()["paths"]["/v1/similar"]["get"]["security"] == [{"HTTPBearer": []}]


def test_list_route_rejects_methods_other_than_get(api):
    path = "/v1/recommendations?user_id=u7"
    assert [api.client.request(method, path).status_code for method in ("GET", "HEAD", "POST")] == [200, 405, 405]


def test_server_without_token_accepts_only_loopback_host(api):
    hosts = {"localhost:80": 200, "[::1]:80": 200, "127.0.0.1": 200, "127.0.0.1.example.test": 403}
    assert {host: api.client.get("/metrics", headers={"Host": host}).status_code for host in hosts} == hosts


def test_openapi_document_describes_parameters_and_responses(api):
    document = api.client.get("/openapi.json").json()
    parameters = {one["name"] for one in document["paths"]["/v1/recommendations"]["get"]["parameters"]}
    assert {"user_id", "k", "watched", "exclude", "like"} <= parameters
    schemas = document["components"]["schemas"]
    assert set(schemas["Recommendations"]["required"]) == set(api.ask("u7"))
    assert set(schemas["Recommendations"]["properties"]) == {*api.ask("u7"), "because_you_watched"}  # only with `row`
    assert set(schemas["Videos"]["properties"]) == set(api.similar("v1"))


def test_metrics_count_requests_by_kind(api):
    client = TestClient(create_app(api.poller), base_url="http://127.0.0.1")
    for query in ("user_id=u7", "user_id=u8", "user_id=u7&watched=v1", "user_id=nobody", "k=0"):
        client.get(f"/v1/recommendations?{query}")
    lines = client.get("/metrics").text.splitlines()
    for kind, status, count in (("stored", 200, 2), ("instant", 200, 1), ("fallback", 200, 1), ("other", 422, 1)):
        assert f'watchnext_request_seconds_count{{kind="{kind}",status="{status}"}} {count}.0' in lines
    assert 'watchnext_model_version{arm="main"} 2.0' in lines


def test_ids_find_returns_index_or_none():
    rng = random.Random(0)
    words = list({"".join(rng.choices("07aZé\uffff😀 ", k=rng.randrange(4))) for _ in range(400)})
    held = words[::2]
    texts = Ids(pa.array(["sliced off", *held]).slice(1))
    assert [texts.find(word) for word in words] == [held.index(word) if word in held else None for word in words]
    assert Ids(pa.array([], pa.string())).find("") is None
