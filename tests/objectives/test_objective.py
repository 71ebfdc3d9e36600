"""The objectives `watch_time` and `likes`: their metric, their lists and their gate."""

import numpy as np
import pandas as pd
import pytest

from tests.support.feed import DAY3
from tests.support.logs import make_dataset
from tests.support.model import build_dataset, build_settings, create_fit_context, get_tables
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.errors import InputError
from watchnext.evaluation.holdout import Holdout
from watchnext.model.metrics import compute_graded_metrics
from watchnext.model.objective import compute_objective_scores


def build_events(*rows):
    events = pd.DataFrame(rows, columns=["user_id", "video_id", "ts", "watch_seconds", "liked"])
    return events.assign(ts=pd.Timestamp("2024-03-01", tz="UTC") + pd.to_timedelta(events.ts, "D"))


@pytest.mark.parametrize("k", [3, 20])
def test_graded_ndcg_with_ties_equals_the_mean_over_tie_orders(k):
    rng = np.random.default_rng(0)
    gains = (rng.random((30, 25)) < 0.3) * rng.integers(1, 200, (30, 25)).astype(np.float32)
    gains[:, 0] += 1
    rows, videos = np.nonzero(gains)
    truth = GroundTruth(
        np.arange(30), np.searchsorted(rows, np.arange(31)), videos.astype(np.int32), gains=gains[rows, videos]
    )
    candidates, scores = np.argsort(rng.random(gains.shape), axis=1), rng.integers(0, 8, gains.shape)
    discounts = (np.arange(25) < k) / np.log2(np.arange(25) + 2)
    expected = [
        sum(
            gains[user, video] * discounts[np.sort(row)[::-1] == score].mean()
            for video, score in zip(candidates[user], row, strict=True)
        )
        / (np.sort(gains[user])[::-1] @ discounts)
        for user, row in enumerate(scores)
    ]
    assert compute_graded_metrics(scores, truth.to_gains(candidates), truth, k)[0] == pytest.approx(expected)
    subset = truth.take(np.array([7, 2]))
    assert (subset.to_gains(candidates[[7, 2]]) == truth.to_gains(candidates)[[7, 2]]).all()


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("watches", [1, 1, 1]),
        ("watch_time", [1, (40 + 120 / np.log2(3)) / (120 + 40 / np.log2(3)), 1]),
        ("likes", [1 / np.log2(3)]),
    ],
)
def test_holdout_metric_follows_the_objective(objective, expected):
    dataset = make_dataset(
        build_events(
            ("ann", "old", 0, 50, False),
            ("ann", "a", 4, 120, False),
            ("bob", "a", 4, 40, False),
            ("bob", "b", 4, 60, True),
            ("bob", "b", 4.5, 60, False),
            ("bob", "old", 4, 2, True),
            ("cy", "a", 4, 120, False),
        )
    )
    holdout = Holdout.create(dataset, build_settings(f"objective={objective}"))
    lists = np.tile(np.array([0, 1, 2], np.int32), (len(holdout.truth), 1))
    assert holdout.evaluate_lists(lists).ndcg20 == pytest.approx(expected)


def test_objective_scores_ignore_one_extreme_watch_and_later_events():
    events = get_tables()["events"].copy()
    cutoff = int(events.ts.max().floor("D").timestamp()) - 86_400

    def compute_scores(events):
        dataset = build_dataset(events=events).truncate(cutoff)
        return compute_objective_scores(create_fit_context(dataset, "objective=watch_time"))

    expected, is_later = compute_scores(events), events.ts >= pd.Timestamp(cutoff, unit="s", tz="UTC")
    events.loc[is_later, "watch_seconds"] *= 3
    assert (compute_scores(events) == expected).all()
    events.loc[events.ts[~is_later].idxmax(), "watch_seconds"] = 40_000
    assert np.abs(compute_scores(events) - expected).max() < 0.5


def test_watch_time_from_ratio_and_duration_equals_watch_time_from_seconds():
    events, videos = get_tables()["events"], get_tables()["videos"]
    durations = events.video_id.map(videos.set_index("video_id").duration_seconds)
    seconds = events.assign(watch_seconds=events.watch_seconds.clip(upper=durations))
    ratios = seconds.assign(watch_ratio=seconds.watch_seconds / durations).drop(columns="watch_seconds")
    expected, actual = (
        compute_objective_scores(create_fit_context(build_dataset(events=table), "objective=watch_time"))
        for table in (seconds, ratios)
    )
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("objective", "column"), [("likes", "liked"), ("watch_time", "watch_seconds")])
def test_objective_without_its_column_names_the_column(objective, column):
    dataset = make_dataset(build_events(("ann", "a", 0, 50, True)).drop(columns=column))
    with pytest.raises(InputError, match=f"objective={objective} needs the column `{column}`"):
        compute_objective_scores(create_fit_context(dataset, f"objective={objective}"))


@pytest.mark.parametrize(
    ("objective", "column", "metric"),
    [("watch_time", "watch_seconds", "NDCG@20 by watch time"), ("likes", "liked", "NDCG@20 on likes")],
)
def test_changed_objective_is_gated_against_popularity_and_changes_lists(two_days, tmp_path, objective, column, metric):
    feed = two_days.copy(tmp_path / "feed")
    video_means = pd.read_parquet(feed.source / "events.parquet").groupby("video_id")[column].mean()

    def compute_listed_mean():
        return video_means.reindex(np.concatenate(list(feed.lists().values()))).mean()

    default_mean = compute_listed_mean()
    assert feed.run(DAY3, f"objective={objective}") == "published"
    report = feed.json("report")
    assert f"popularity: {metric}" in report["summary"]
    assert report["evaluation"]["reference_key"] is None
    assert compute_listed_mean() > 1.1 * default_mean
