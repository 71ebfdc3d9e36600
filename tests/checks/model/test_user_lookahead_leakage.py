import numpy as np
import pandas as pd
import pytest

from tests.support.logs import make_dataset
from watchnext.checks.model.lookahead_leakage import check_user_columns
from watchnext.dataset.interactions import DAY
from watchnext.settings import load_settings

USER_COUNT, GENRE_COUNT, START = 1500, 6, pd.Timestamp("2024-03-01", tz="UTC")


def find_leaking_columns(events, users):
    names = list(users.columns.drop("user_id"))
    settings = load_settings(overrides=[f"features.user_columns={names}"])
    dataset = make_dataset(events, users=users, settings=settings)
    return check_user_columns(dataset, names, 3 * DAY, settings.checks).culprits


def create_events(rng, user_ids, days, taste_share):
    genres = np.where(rng.random(len(days)) < taste_share, user_ids, rng.integers(99, size=len(days))) % GENRE_COUNT
    videos = (40 * rng.random(len(days)) ** 2).astype(int) * GENRE_COUNT + genres
    ts = START + pd.to_timedelta(days + rng.random(len(days)), unit="D")
    return pd.DataFrame({"user_id": user_ids, "video_id": videos, "ts": ts})


@pytest.mark.parametrize("seed", range(3))
def test_check_user_columns_with_nightly_column_flags_only_that_column(seed):
    rng = np.random.default_rng(seed)
    events = create_events(rng, rng.integers(USER_COUNT, size=15_000), rng.integers(15, size=15_000), 0.4)
    holdout = events[events.ts >= START + pd.Timedelta(days=12)]
    users = pd.DataFrame({"user_id": range(USER_COUNT), "age": rng.integers(15, 80, USER_COUNT)})
    users["region"] = users.user_id % GENRE_COUNT
    users["segment"] = (holdout.groupby("user_id").video_id.last() % GENRE_COUNT).astype(str)
    assert find_leaking_columns(events, users) == ("segment",)


def test_check_user_columns_with_favourite_of_users_without_history_flags_it():
    user_ids = np.repeat(np.arange(USER_COUNT), 4)
    events = create_events(np.random.default_rng(0), user_ids, user_ids // 125, 1)
    users = pd.DataFrame({"user_id": range(USER_COUNT)})
    users["favourite_genre"] = users["country"] = users.user_id % GENRE_COUNT
    assert find_leaking_columns(events, users) == ("favourite_genre",)
