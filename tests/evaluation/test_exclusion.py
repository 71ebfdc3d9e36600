"""Lists and the metric apply one rule to the videos that a user has seen."""

import numpy as np
import pandas as pd
import pytest

from tests.support.logs import make_dataset
from tests.support.model import build_lists, build_settings, fit_pipeline, score_all_users, train_model
from watchnext.evaluation.holdout import Holdout
from watchnext.evaluation.recall import create_retriever_scorer
from watchnext.pipeline.evaluate import evaluate

START = pd.Timestamp("2024-01-01", tz="UTC")
# Video id: the day of the user's event, and its watch seconds. The holdout is days 18 and 19.
HISTORY = {"old": (1, 60), "recent": (16, 60), "skipped": (16, 1), "disliked": (1, 60), "music": (16, 60)}
CASES = [
    ((), False, set()),
    (("rules.exclude_seen=qualified",), False, {"skipped"}),
    (("rules.exclude_seen=none",), False, {"old", "recent", "skipped", "music"}),
    (("rules.seen_cooldown_days=7",), False, {"old"}),
    (("rules.exclude_seen=qualified", "rules.seen_cooldown_days=7"), False, {"old", "skipped"}),
    ((), True, {"music"}),
]


def build_dataset(has_rewatchable):
    """In the holdout, the user watches every video of HISTORY again, and one new video."""
    rows = [("user", video, day, seconds, video == "disliked") for video, (day, seconds) in HISTORY.items()]
    rows += [("user", video, 19, 60, False) for video in [*HISTORY, "new"]] + [("other", "new", 10, 60, False)]
    events = pd.DataFrame(rows, columns=["user_id", "video_id", "ts", "watch_seconds", "disliked"])
    videos = pd.DataFrame({"video_id": [*HISTORY, "new"]})
    if has_rewatchable:
        videos["rewatchable"] = videos.video_id.isin(["music", "disliked"])
    return make_dataset(events.assign(ts=START + pd.to_timedelta(events.ts, "D")), videos)


@pytest.mark.parametrize(("overrides", "has_rewatchable", "repeats"), CASES)
def test_lists_and_ground_truth_allow_the_same_repeats(overrides, has_rewatchable, repeats):
    dataset, expected = build_dataset(has_rewatchable), repeats | {"new"}
    holdout = Holdout.create(dataset, build_settings(*overrides))
    past = dataset.truncate(holdout.start)

    assert set(build_lists(past, *overrides)["user"]) == expected
    assert set(dataset.videos.ids.take(holdout.truth.videos).to_pylist()) == expected
    assert holdout.truth.excluded_share == pytest.approx(1 - len(expected) / 6)
    results = holdout.evaluate(fit_pipeline(past, *overrides), create_retriever_scorer("exposure"))
    assert (results.ndcg20.tolist(), results.recall100.tolist()) == ([pytest.approx(1)], [1])


def test_model_with_repeats_allowed_lists_each_users_favorites(tmp_path):
    rng = np.random.default_rng(0)
    favorites, users = rng.integers(500, size=(800, 3)), rng.integers(800, size=16_000)
    videos = np.where(
        rng.random(len(users)) < 0.7,
        favorites[users, rng.integers(3, size=len(users))],
        rng.integers(500, size=len(users)),
    )
    events = pd.DataFrame(
        {"user_id": users, "video_id": videos, "ts": START + pd.to_timedelta(rng.uniform(0, 14, len(users)), "D")}
    )

    model = train_model(tmp_path, "rules.exclude_seen=none", "list_size=20", events=events, videos=None, users=None)

    lists, evaluation = score_all_users(*model), evaluate(*model, None)
    assert np.mean([str(video) in lists[str(user)][:10] for user in range(800) for video in favorites[user]]) > 0.9
    ndcg = {system: segments["all"].ndcg20 for system, segments in evaluation.metrics.items()}
    assert ndcg["model"] > 0.95 * ndcg["own_history"] > 5 * ndcg["popularity"]
    assert evaluation.excluded_share == 0
