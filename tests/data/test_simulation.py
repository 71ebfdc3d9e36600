from datetime import date

import numpy as np
import pandas as pd

from tests.support.logs import export, simulate_dataset
from watchnext.data.simulation import Simulator, simulate

SMALL = {"users": 2_000, "videos": 400, "days": 14}


def test_simulation_with_same_seed_is_identical(tmp_path):
    def snapshot_id(name, seed):
        return export(tmp_path / name, tmp_path / "store", simulate(tmp_path / name, seed, **SMALL)).snapshot.id

    assert snapshot_id("first", 1) == snapshot_id("again", 1) != snapshot_id("other", 2)


def test_simulation_ends_on_requested_day(tmp_path):
    last = simulate(tmp_path, users=200, videos=20, days=3, first_day=date(2025, 6, 1))
    assert last == pd.read_parquet(tmp_path / "events.parquet").ts.max().date() == date(2025, 6, 3)


def test_cold_users_new_uploads_and_skips(tmp_path):
    dataset = simulate_dataset(tmp_path, **SMALL)
    age = dataset.events.ts - dataset.videos.published_at[dataset.events.video]
    assert 0.45 < np.mean(np.diff(dataset.starts) == 0) < 0.65
    assert age.min() >= 0
    assert np.mean(age < 7 * 86_400) > 0.15
    assert 0.3 < dataset.events.qualified.mean() < 0.7
    assert (
        dataset.events.liked[dataset.events.qualified].mean()
        > 5 * dataset.events.liked[~dataset.events.qualified].mean()
    )


def test_users_respond_to_what_they_are_shown():
    platform, rng = Simulator(**SMALL), np.random.default_rng(0)
    users = np.arange(SMALL["users"])
    shown = rng.integers(SMALL["videos"], size=(len(users), 30))
    suited = shown[users, platform.taste[users[:, None], platform.topic[shown]].argmax(axis=1)]

    def share_watched(videos):
        events = platform.watch(users, videos, np.full(len(users), platform.start), rng)
        return np.mean(events["watch_seconds"].to_numpy() / platform.duration[videos])

    assert share_watched(suited) > 1.5 * share_watched(shown[:, 0])


def test_simulation_with_better_lists_has_more_watches():
    platform, rng = Simulator(**SMALL), np.random.default_rng(0)
    ids = np.array(platform.video_ids(np.arange(SMALL["videos"])).to_pylist())

    def group_by_taste(users):
        return [ids[np.argsort(-platform.taste[int(user[1:]), platform.topic] * platform.appeal)] for user in users]

    suited = platform.react(13, group_by_taste)
    assert suited == platform.react(13, group_by_taste)
    assert len(suited) > 3 * len(platform.react(13, lambda users: [rng.permutation(ids) for _ in users])) > 0
    assert set(platform.react(13, lambda users: [["v1"]] * len(users))["video_id"].to_pylist()) <= {"v1"}
    assert len(platform.react(13, lambda users: [[]] * len(users))) == 0
