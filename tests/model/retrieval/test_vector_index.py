import numpy as np
import pytest

from tests.support.logs import make_dataset
from tests.support.model import create_fit_context
from watchnext.model.eligibility import Eligibility
from watchnext.model.retrieval import vector_index
from watchnext.model.retrieval.vector_index import VectorIndex

VIDEO_COUNT, QUERY_COUNT, K = 20_000, 100, 50


@pytest.fixture(scope="module")
def context():
    return create_fit_context(
        make_dataset({"user_id": ["u"], "video_id": [0], "ts": ["2024-01-01"]}, {"video_id": range(VIDEO_COUNT)})
    )


@pytest.fixture(autouse=True)
def minimum_scan_size(monkeypatch):
    """As on a log with millions of users."""
    monkeypatch.setattr(vector_index, "_SCANNED_PAIRS", 0)


def measure_recall(context, video_count, is_allowed):
    """Of the index's results among those of an exact search, on vectors around 60 topics."""
    rng = np.random.default_rng(0)
    topics = rng.standard_normal((60, 16))
    vectors, queries = (
        np.float32(topics[rng.integers(60, size=count)] + 0.4 * rng.standard_normal((count, 16)))
        for count in (video_count, QUERY_COUNT)
    )
    biases, videos = np.linspace(2, 0, video_count), np.arange(video_count, dtype=np.int32)
    no_history = np.zeros(QUERY_COUNT + 1, np.int64), np.empty(0, np.int32)
    classes = np.zeros(QUERY_COUNT, np.int32), is_allowed.astype(np.int32)
    eligibility = Eligibility(np.array([[False, True]]), *classes, *no_history)
    index = VectorIndex.build(context, videos, vectors, biases)

    results = index.search(queries, eligibility, K, np.full(QUERY_COUNT, K))

    scores = queries @ vectors.T + biases
    assert (results >= 0).all() and is_allowed[results].all()
    np.testing.assert_allclose(
        index.score_pairs(queries, results, 0), np.take_along_axis(scores, results, 1), atol=1e-4
    )
    exact = np.argsort(-np.where(is_allowed[:video_count], scores, -np.inf))[:, :K]
    return (results[:, :, None] == exact[:, None]).any(axis=2).mean()


def test_search_in_small_catalogue_is_exact(context):
    assert measure_recall(context, 500, np.ones(VIDEO_COUNT, bool)) == 1


def test_search_in_large_catalogue_has_high_recall(context):
    assert measure_recall(context, VIDEO_COUNT, np.ones(VIDEO_COUNT, bool)) > 0.85


def test_search_under_strict_filter_returns_full_results(context):
    assert measure_recall(context, VIDEO_COUNT, np.arange(VIDEO_COUNT) % 50 == 0) > 0.7


def test_search_reaches_the_least_popular_video_of_an_oversized_cluster(context):
    videos, vectors = np.arange(VIDEO_COUNT, dtype=np.int32), np.ones((VIDEO_COUNT, 4), np.float32)
    vectors[-1] = 100
    classes = np.zeros(1, np.int32), np.ones(VIDEO_COUNT, np.int32)
    eligibility = Eligibility(np.array([[False, True]]), *classes, np.zeros(2, np.int64), np.empty(0, np.int32))
    index = VectorIndex.build(context, videos, vectors, np.zeros(VIDEO_COUNT))

    assert index.search(np.ones((1, 4), np.float32), eligibility, 1, np.ones(1, int)).tolist() == [[VIDEO_COUNT - 1]]
