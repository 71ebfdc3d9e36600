"""Videos far outside the popular thousands reach the users whose history points to them."""

import numpy as np
import pandas as pd
import pytest

from tests.support.model import get_video_ids, score_all_users, select_users, train_model
from watchnext.pipeline import artifacts

START = pd.Timestamp("2024-01-01", tz="UTC")
HEAD_VIDEO_COUNT, NICHE_COUNT, NICHE_SIZE, USERS_PER_NICHE = 2500, 150, 6, 10
TARGET_USERS = [f"target{niche}" for niche in range(0, NICHE_COUNT, 5)]


def create_events():
    """Each niche's users watch its videos in random order. A target user has watched all of them but the last."""
    rng = np.random.default_rng(0)
    rows = [
        (f"user{rng.integers(6000)}", f"head{video}", rng.uniform(0, 14))
        for video in np.repeat(np.arange(HEAD_VIDEO_COUNT), 25)
    ]
    for niche in range(NICHE_COUNT):
        for member in range(USERS_PER_NICHE):
            rows += [
                (f"fan{niche}-{member}", f"tail{niche}-{index}", rng.uniform(0, 14)) for index in range(NICHE_SIZE)
            ]
        rows += [(f"target{niche}", f"tail{niche}-{index}", 13 + index / 10) for index in range(NICHE_SIZE - 1)]
    events = pd.DataFrame(rows, columns=["user_id", "video_id", "ts"])
    return events.assign(ts=START + pd.to_timedelta(events.ts, "D"))


def get_expected_video(user_id):
    return f"tail{user_id.removeprefix('target')}-{NICHE_SIZE - 1}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    overrides = "training.max_trees=30", "training.max_users=1500", "list_size=10"
    # The default size, for so small a log, cannot represent NICHE_COUNT niches.
    overrides += "factorization.factors=192", "factorization.regularization=3"
    return train_model(
        tmp_path_factory.mktemp("long_tail"), *overrides, events=create_events(), videos=None, users=None
    )


def test_tail_video_is_listed_for_the_right_user_only(model):
    counts, lists = create_events().video_id.value_counts(), score_all_users(*model)

    assert model[2].ranker == "lightgbm"
    assert all((counts > counts[get_expected_video(user_id)]).sum() >= HEAD_VIDEO_COUNT for user_id in TARGET_USERS)
    assert np.mean([get_expected_video(user_id) in lists[user_id][:3] for user_id in TARGET_USERS]) > 0.9
    others = [listed for user_id, listed in lists.items() if user_id.startswith("user")]
    assert np.mean([get_expected_video(TARGET_USERS[0]) in listed for listed in others]) < 0.05


@pytest.mark.parametrize("name", ["covisitation", "sequence", "factorization", "exposure"])
def test_retriever_proposes_tail_video(model, name):
    store, spec, _ = model
    dataset = artifacts.load_spec_dataset(store, spec)
    batch = artifacts.read_fitted_pipeline(store, spec, "serving").create_batch(select_users(dataset, *TARGET_USERS))

    proposals = zip(TARGET_USERS, get_video_ids(dataset, batch.proposals[name]), strict=True)

    assert np.mean([get_expected_video(user_id) in videos for user_id, videos in proposals]) > 0.7
