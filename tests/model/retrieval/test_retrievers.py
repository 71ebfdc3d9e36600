"""Edge cases and planted structure. tests/test_contracts.py has the contract that every retriever shares."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from benchmarks.plugins.watchnext_replication import register_plugins
from tests.support.faults import RANDOM_POOL
from tests.support.logs import make_dataset
from tests.support.model import (
    build_dataset,
    build_lists,
    create_fit_context,
    fit_pipeline,
    get_default_dataset,
    get_tables,
    get_video_ids,
    select_all_users,
    select_users,
)
from watchnext.dataset.interactions import DAY
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.components import RETRIEVERS
from watchnext.model.eligibility import EligibilityRules
from watchnext.model.retrieval import cooccurrence
from watchnext.model.retrieval.base import Query
from watchnext.model.retrieval.generator import fit_retriever

START = pd.Timestamp("2024-01-01", tz="UTC")


@cache
def get_default_context():
    return create_fit_context(get_default_dataset())


def create_query(context, users):
    return Query(users, EligibilityRules.fit(context).apply(users))


def retrieve_ids(name, context, users, k):
    return get_video_ids(context.dataset, fit_retriever(name, context).retrieve(create_query(context, users), k))


@pytest.mark.parametrize("name", RETRIEVERS)
def test_retriever_results_are_distinct_and_eligible(name):
    context = get_default_context()
    query = create_query(context, select_all_users(context.dataset))

    videos = fit_retriever(name, context).retrieve(query, 50)

    np.testing.assert_array_equal(query.eligibility.compute_mask(videos), videos >= 0)
    ordered = np.sort(videos)
    assert (np.diff(ordered)[ordered[:, :-1] >= 0] > 0).all()


@pytest.mark.parametrize("name", RETRIEVERS)
@pytest.mark.parametrize("days_back", [0, 5], ids=["one event", "no event"])
def test_retriever_on_tiny_log_gives_finite_scores(name, days_back):
    dataset = make_dataset({"user_id": ["u"], "video_id": ["v"], "ts": [START]}, {"video_id": ["v", "w"]})
    context = create_fit_context(dataset.truncate(dataset.cutoff - days_back * DAY))
    retriever = fit_retriever(name, context)

    for users in (select_all_users(context.dataset), UserBatch.create_anonymous(context.dataset)):
        query = create_query(context, users)
        assert retriever.retrieve(query, 5).shape == (1, 5)
        scores = retriever.score_variants(query, np.array([[0, 1, -1]], np.int32))
        assert all(np.isfinite(values[:, :2]).all() for values in scores.values())


@pytest.mark.parametrize("name", ["factorization", "covisitation", "ease", "affinity"])
def test_limit_omits_deep_proposals_and_keeps_the_best(name):
    context = get_default_context()
    retriever, query = fit_retriever(name, context), create_query(context, select_all_users(context.dataset))

    full = retriever.retrieve(query, 100)
    limited = retriever.retrieve(replace(query, limits=np.full(len(query), 20)), 100)

    assert (full[:, 25:] >= 0).any() and (limited[:, 25:] == -1).all()
    if name == "factorization":  # which reorders a shortlist of its own
        assert (full[:, :5, None] == limited[:, None, :20]).any(axis=2)[full[:, :5] >= 0].mean() > 0.95
    else:
        np.testing.assert_array_equal(limited[:, :20], full[:, :20])


def test_cooccurrence_of_large_catalogue_shortens_rows_of_rare_videos(monkeypatch):
    context = get_default_context()
    full_lengths = np.diff(fit_retriever("covisitation", context).starts)
    row_budget = np.count_nonzero(full_lengths) // 4
    monkeypatch.setattr(cooccurrence, "_MAX_FULL_ROWS", row_budget)

    lengths = np.diff(fit_retriever("covisitation", context).starts)

    assert lengths.sum() <= 150 * row_budget < full_lengths.sum()
    np.testing.assert_array_equal(lengths > 0, full_lengths > 0)
    most_watched = np.argmax(context.statistics.viewers)
    assert lengths[most_watched] == full_lengths[most_watched]


def test_pool_is_full_distinct_unseen_and_holds_each_retrievers_best():
    dataset = get_default_dataset()
    pipeline = fit_pipeline(dataset)
    batch = pipeline.create_batch(select_all_users(dataset))

    most_active = np.argsort(batch.users.counts)[-20:]
    for user in [*range(0, len(dataset.users), 37), *most_active]:
        unseen = set(pipeline.generator.by_popularity.tolist()) - set(batch.users.get_history(user).tolist())
        pool = batch.pool[user][batch.pool[user] >= 0].tolist()
        assert len(pool) == len(set(pool)) == min(200, len(unseen))
        assert set(pool) <= unseen
        for name, videos in batch.proposals.items():
            # The merge keeps fewer results of a retriever that needs a history where the history is short.
            count = 3 if user in most_active or not pipeline.generator.retrievers[name].needs_history else 1
            assert set(videos[user, :count].tolist()) - {-1} <= set(pool), name


def test_new_upload_without_events_is_in_pools_on_its_first_day():
    videos = get_tables()["videos"]
    old = videos.assign(published_at=videos.published_at.clip(upper=get_tables()["events"].ts.min()))
    upload = videos.head(1).assign(video_id="new", published_at=get_tables()["events"].ts.max())
    dataset = build_dataset(videos=pd.concat([old, upload]))

    pools = fit_pipeline(dataset).create_batch(select_all_users(dataset)).pool

    assert all("new" in pool for pool in get_video_ids(dataset, pools))


def test_softmax_retriever_uses_attributes_of_user_without_history():
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"user_id": range(1002), "country": ["fr", "de"] * 501})
    user_ids = rng.integers(1000, size=4000)
    videos = [f"{users.country[user]}{rng.integers(20)}" for user in user_ids]
    dataset = make_dataset({"user_id": user_ids, "video_id": videos, "ts": START}, users=users)

    lists = retrieve_ids("exposure", create_fit_context(dataset), select_users(dataset, "1000", "1001"), 20)

    assert [{video[:2] for video in row} for row in lists] == [{"fr"}, {"de"}]


def test_random_pool_does_not_change_the_popularity_baseline():
    with register_plugins():
        lists = build_lists(get_default_dataset(), "list_size=10", *RANDOM_POOL)

    assert lists == build_lists(get_default_dataset(), "list_size=10")


def test_forecast_follows_recent_hours_of_popular_videos_and_long_run_of_rare_ones():
    hours = {"fading": np.linspace(0, 200, 600), "rising": np.linspace(200, 239, 200)}
    hours |= {"rare": np.linspace(0, 200, 8), "once": [238]}
    rows = [(video, START + pd.Timedelta(hours=hour)) for video in hours for hour in hours[video]]
    dataset = make_dataset(pd.DataFrame(rows, columns=["video_id", "ts"]).reset_index(names="user_id"))

    order = create_fit_context(dataset).by_popularity

    assert get_video_ids(dataset, order[None]) == [["rising", "fading", "rare", "once"]]


def create_sequence_dataset(sequences, videos=None):
    """Each sequence is one user's videos, an hour apart."""
    rows = [(user, video, hour) for user, sequence in sequences.items() for hour, video in enumerate(sequence)]
    events = pd.DataFrame(rows, columns=["user_id", "video_id", "ts"])
    return make_dataset(events.assign(ts=START + pd.to_timedelta(events.ts, "h")), videos)


def test_sequence_retriever_ranks_the_successor_above_the_predecessor():
    sequences = {f"u{user}": [f"{user % 10}{step}" for step in "abc"] for user in range(200)}
    dataset = create_sequence_dataset(sequences | {"target": ["3b"]})

    assert retrieve_ids("sequence", create_fit_context(dataset), select_users(dataset, "target"), 2) == [["3c", "3a"]]


@pytest.mark.parametrize("column", ["tags", "uploader_id", "title"])
def test_affinity_retriever_finds_video_without_events_by_each_field(column):
    videos = {"video_id": [f"v{index}" for index in range(40)], column: [f"x{index % 20}" for index in range(40)]}
    dataset = create_sequence_dataset({f"u{index}": [f"v{index}"] for index in range(20)}, videos)

    assert retrieve_ids("affinity", create_fit_context(dataset), select_users(dataset, "u7"), 5) == [["v27"]]


def test_ease_scores_equal_the_closed_form():
    rng, regularization = np.random.default_rng(0), 20
    watched = rng.random((400, 30)) < np.where(np.arange(400)[:, None] % 3 == np.arange(30) % 3, 0.5, 0.1)
    watched[:, :2] |= watched.sum(axis=1, keepdims=True) < 2
    users, videos = np.nonzero(watched)
    dataset = make_dataset({"user_id": users + 1000, "video_id": videos + 1000, "ts": START})
    overrides = f"components.ease.regularization={regularization}", "components.ease.half_life=1e9"
    context = create_fit_context(dataset, *overrides)
    precision = np.linalg.inv(watched.T.astype(float) @ watched + regularization * np.eye(30))
    expected = (np.eye(30) - precision / precision.diagonal()) * np.sqrt(context.trend)

    ease = fit_retriever("ease", context)

    weights = np.zeros((30, 30))
    weights[np.repeat(np.arange(30), np.diff(ease.starts)), ease.neighbors] = ease.similarities
    np.testing.assert_allclose(weights, expected, atol=1e-4 * expected.max())
    batch = select_all_users(dataset)
    scores = ease.score_variants(create_query(context, batch), np.tile(np.arange(30, dtype=np.int32), (400, 1)))
    history_weights = np.zeros((400, 30))
    history_weights[users, batch.history.videos] = batch.history.weights[:, 1]
    np.testing.assert_allclose(scores[""], history_weights @ expected, atol=1e-3 * expected.max())
