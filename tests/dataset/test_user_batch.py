import numpy as np
import pandas as pd
import pytest

from tests.support.logs import make_dataset
from tests.support.model import select_all_users
from watchnext.dataset.interactions import DAY
from watchnext.dataset.user_batch import UNQUALIFIED_STRENGTH, UserBatch


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    events = {
        "user_id": rng.integers(0, 30, 600).astype(str),
        "video_id": rng.integers(0, 20, 600).astype(str),
        "ts": pd.to_datetime(1_700_000_000 + rng.permutation(10**6)[:600], unit="s"),
        "watch_seconds": rng.choice([1, 600], 600),
        "disliked": rng.random(600) < 0.1,
    }
    return make_dataset(events, users={"user_id": ["1", "2", "idle"], "country": ["de", "fr", "de"]})


def assert_batches_equal(actual, expected):
    for name in ("hashes", "attributes", "starts"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    for name in ("video", "ts", "qualified", "disliked"):
        np.testing.assert_array_equal(getattr(actual.events, name), getattr(expected.events, name))


def test_take_equals_a_batch_of_those_users(dataset):
    rows = np.array([30, 4, 17])

    assert_batches_equal(select_all_users(dataset).take(rows), UserBatch.from_indices(dataset, rows))


def test_from_indices_with_cutoff_drops_later_events(dataset):
    users, cutoff = select_all_users(dataset), dataset.cutoff - 5 * DAY
    expected = users.filter_events(users.events.ts < cutoff)

    assert 0 < len(expected.events) < len(users.events)
    assert_batches_equal(UserBatch.from_indices(dataset, np.arange(len(users)), cutoff), expected)
    assert_batches_equal(select_all_users(dataset.truncate(cutoff)), expected)


def test_history_holds_distinct_videos_latest_first_with_their_strengths(dataset):
    users = select_all_users(dataset)
    events = pd.DataFrame({name: getattr(users.events, name) for name in ("video", "ts", "qualified", "disliked")})
    pairs = events.groupby([users.rows, "video"]).max().rename_axis(["row", "video"]).reset_index()
    expected = pairs.sort_values(["row", "ts"], ascending=[True, False])

    history = users.history

    np.testing.assert_array_equal(np.diff(history.starts), np.bincount(expected.row, minlength=len(users)))
    np.testing.assert_array_equal(history.videos, expected.video)
    np.testing.assert_array_equal(users.events.ts[history.last_events], expected.ts)
    strengths = np.where(expected.disliked, 0, np.where(expected.qualified, 1, UNQUALIFIED_STRENGTH))
    np.testing.assert_allclose(history.strengths, strengths)


def test_history_weights_decay_within_each_user(dataset):
    history = select_all_users(dataset).filter_events(dataset.events.positive).history

    for weights in np.split(history.weights, history.starts[1:-1]):
        assert (weights[:1] == 1).all()
        assert (np.diff(weights, axis=0) < 0).all()
