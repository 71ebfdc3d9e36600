import itertools
import runpy

import numpy as np
import pandas as pd
import pytest

from tests.support.logs import export_and_load_dataset, make_dataset
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.metrics import compute_ranking_metrics


def compute_user_metrics(scores, relevant, total, k, **options):
    metrics = compute_ranking_metrics(
        np.array([scores], float), np.array([relevant], bool), np.array([total]), k, **options
    )
    return [values[0] for values in metrics]


def test_metrics_of_one_top_hit_among_ten_relevant_videos():
    assert compute_user_metrics([3, 2, 1], [1, 0, 0], 10, 20) == pytest.approx([0.22, 0.1], abs=0.001)


def test_metrics_of_constant_scores_equal_chance():
    chance = np.sum(1 / np.log2(np.arange(2, 22))) / 200
    scores, relevant = np.zeros(200), np.arange(200) == 0
    assert compute_user_metrics(scores, relevant, 1, 20) == pytest.approx([chance, 0.1])
    assert compute_user_metrics(scores, relevant, 1, 20, optimistic=True)[0] == 1


def test_metrics_never_count_padding_as_a_hit():
    assert compute_user_metrics([1, -np.inf], [0, 1], 1, 20) == [0, 0]


@pytest.mark.parametrize("seed", range(10))
def test_metrics_with_ties_equal_the_mean_over_all_orders(seed):
    rng = np.random.default_rng(seed)
    scores, relevant = rng.integers(3, size=5), rng.random(5) < 0.5
    tie_broken = [
        compute_user_metrics(scores + np.array(order) / 10, relevant, 6, 3)
        for order in itertools.permutations(range(5))
    ]
    assert compute_user_metrics(scores, relevant, 6, 3) == pytest.approx(np.mean(tie_broken, axis=0))


def test_ground_truth_holds_each_new_qualified_watch_once():
    rows = [("seen", 1, 1), ("seen", 2, 60), ("twice", 2, 60), ("twice", 3, 60), ("skip", 2, 1), ("late", 4, 60)]
    events = [{"user_id": "u", "video_id": v, "ts": f"2024-01-0{day}", "watch_seconds": s} for v, day, s in rows]
    dataset = make_dataset(events)
    truth = GroundTruth.from_window(dataset, dataset.cutoff - 3 * 86_400, dataset.cutoff - 86_400, ExclusionPolicy())
    assert dataset.videos.ids.take(truth.videos).to_pylist() == ["twice"]


def test_metrics_agree_with_the_independent_protocol(real_data, tmp_path):
    if not (script := real_data.parent / "yardstick" / "protocol.py").exists():
        pytest.skip(f"There is no independent scorer at {script}.")
    protocol = runpy.run_path(str(script))
    dataset = export_and_load_dataset(real_data / "kuairand", tmp_path, "2022-05-03")
    truth = GroundTruth.from_window(dataset, dataset.cutoff - 2 * 86_400, dataset.cutoff, ExclusionPolicy())
    listed = np.argsort(-np.bincount(truth.videos))[:100]
    scores, relevant = (
        np.tile(-np.arange(100.0), (len(truth), 1)),
        truth.to_relevance_mask(np.tile(listed, (len(truth), 1))),
    )

    lists = pd.DataFrame(
        {"user_id": "", "video_id": dataset.videos.ids.take(listed).to_pylist(), "rank": range(1, 101)}
    )
    expected = protocol["per_user"](lists, protocol["split"](real_data / "kuairand", "2022-05-01", 2).truth)
    assert expected.index.tolist() == dataset.users.ids.take(truth.users).to_pylist()
    np.testing.assert_allclose(compute_ranking_metrics(scores, relevant, truth.counts, 20)[0], expected.ndcg20)
    np.testing.assert_allclose(compute_ranking_metrics(scores, relevant, truth.counts, 100)[1], expected.recall100)


def test_paired_difference_of_zeros_is_exactly_zero():
    assert compute_paired_difference(np.zeros(50)).model_dump() == {"mean": 0, "low": 0, "high": 0}


@pytest.mark.parametrize("users", [300, 3000])
def test_paired_interval_is_not_narrowed_by_repeated_users(users):
    differences = np.random.default_rng(0).normal(size=users)
    once, thrice = (
        compute_paired_difference(differences),
        compute_paired_difference(np.tile(differences, 3), np.tile(np.arange(users), 3)),
    )
    assert once.high - once.low == pytest.approx(2 * 1.96 / users**0.5, rel=0.1)
    assert thrice.model_dump() == pytest.approx(once.model_dump())
