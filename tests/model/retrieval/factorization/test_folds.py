"""No pair is scored by a fit that saw it, whichever solver made the fit."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu

from tests.support.logs import make_dataset
from tests.support.model import select_all_users
from watchnext.model.context import FitContext
from watchnext.model.eligibility import EligibilityRules
from watchnext.model.retrieval.base import Query
from watchnext.model.retrieval.factorization.fitting import SOLVERS, fit_fold
from watchnext.model.retrieval.factorization.folds import assign_folds, select_visible
from watchnext.model.retrieval.generator import fit_retriever
from watchnext.model.sampling import UserSampler
from watchnext.settings import load_settings

USER_COUNT, VIDEO_COUNT, FITTED_USER_COUNT = 400, 120, 300
START = pd.Timestamp("2024-01-01", tz="UTC")
for_each_solver = pytest.mark.parametrize("solver", SOLVERS)


def build_settings(solver, *overrides):
    values = [f"solver={solver}", "regularization=3", *overrides]
    return load_settings(overrides=["horizon_days=2", *(f"factorization.{value}" for value in values)]).model_settings


def build_dataset(watched, days):
    """Padded ids sort like numbers, so an index in the dataset is one in `watched`."""
    users, videos = np.nonzero(watched)
    user_ids, video_ids = (np.array([f"{n:03}" for n in range(size)]) for size in watched.shape)
    ts = START + pd.to_timedelta(days[users, videos], "D")
    catalogue = {"video_id": video_ids, "tags": [f"tag{n % 7}" for n in range(VIDEO_COUNT)]}
    events = {"user_id": user_ids[users], "video_id": video_ids[videos], "ts": ts}
    return make_dataset(events, catalogue, {"user_id": user_ids}, day="2024-01-10")


def sample_watches(probability=0.08):
    rng = np.random.default_rng(0)
    return rng.random((USER_COUNT, VIDEO_COUNT)) < probability, rng.integers(10, size=(USER_COUNT, VIDEO_COUNT))


def fit_folds(dataset, settings):
    """Each fold's factors when the holdout begins, and each fold's at the dataset's cutoff."""
    cutoffs = [dataset.cutoff - settings.horizon, dataset.cutoff]
    folds = [fit_fold(dataset, settings, fold, cutoffs) for fold in range(settings.factorization.folds)]
    return list(zip(*folds, strict=True))


def compute_scores(dataset, settings):
    """Users × videos, at each of the two cutoffs."""
    scores, videos = [], np.tile(np.arange(VIDEO_COUNT, dtype=np.int32), (USER_COUNT, 1))
    for past, folds in zip(
        (dataset.truncate(dataset.cutoff - settings.horizon), dataset), fit_folds(dataset, settings), strict=True
    ):
        context, users = FitContext(past, settings, lambda folds=folds: folds), select_all_users(past)
        query = Query(users, EligibilityRules.fit(context).apply(users))
        scores.append(fit_retriever("factorization", context).score_pairs(query, videos))
    return scores


def compute_auc(scores, watched):
    return mannwhitneyu(scores[watched], scores[~watched]).statistic / (watched.sum() * (~watched).sum())


@for_each_solver
@pytest.mark.parametrize("user_kind", ["fitted", "folded in", "long history"])
@pytest.mark.parametrize("change", ["add", "remove"])
def test_pair_does_not_change_its_own_score(solver, user_kind, change):
    (watched, days), settings = sample_watches(), build_settings(solver, f"max_users={FITTED_USER_COUNT}")
    # Every user is active in both horizons, so that the order of the sample does not depend on one event.
    watched[:, :2], days[:, :2] = True, [7, 9]
    dataset = build_dataset(watched, days)
    user = UserSampler.create(dataset, settings, dataset.cutoff).order[-1 if user_kind == "folded in" else 0]
    if user_kind == "long history":
        watched[user, :100] = True
    video = np.flatnonzero(watched[user] == (change == "remove"))[-1]
    days[user, video] = 5
    before = compute_scores(build_dataset(watched, days), settings)
    watched[user, video] ^= True

    for old, new in zip(before, compute_scores(build_dataset(watched, days), settings), strict=True):
        assert old[user, video] == new[user, video] != 0
        assert (old[user] != new[user]).mean() > 0.5  # the other folds do see it


@for_each_solver
def test_scores_of_random_watches_equal_those_of_other_pairs(solver):
    watched, days = sample_watches()

    _, scores = compute_scores(build_dataset(watched, days), build_settings(solver))

    assert compute_auc(scores, watched) == pytest.approx(0.5, abs=0.025)


@for_each_solver
def test_scores_recover_planted_clusters(solver):
    is_same_cluster = np.arange(USER_COUNT)[:, None] % 4 == np.arange(VIDEO_COUNT) % 4
    dataset = build_dataset(*sample_watches(np.where(is_same_cluster, 0.4, 0.01)))

    assert compute_auc(compute_scores(dataset, build_settings(solver))[1], is_same_cluster) > 0.9


@for_each_solver
def test_holdout_fit_does_not_depend_on_holdout_events(solver):
    (watched, days), settings = sample_watches(), build_settings(solver)

    full, truncated = (fit_folds(build_dataset(pairs, days), settings) for pairs in (watched, watched & (days < 8)))

    np.testing.assert_equal(full[0], truncated[0])
    assert not np.allclose(full[1][0]["factors"], truncated[1][0]["factors"])


@for_each_solver
def test_log_of_single_watches_scores_zero(solver):
    dataset = build_dataset(np.eye(USER_COUNT, VIDEO_COUNT, dtype=bool), sample_watches()[1])

    assert not np.any(compute_scores(dataset, build_settings(solver)))


def test_fold_in_approximates_the_direct_solve_on_the_other_folds():
    dataset, settings = build_dataset(*sample_watches()), build_settings("icd")
    users, confidence = select_all_users(dataset), np.float32(settings.factorization.confidence)
    history = users.get_history(0)
    folds = assign_folds(users.hashes[0], np.arange(VIDEO_COUNT, dtype=np.int32), dataset.videos.hashes, 5)
    scores = compute_scores(dataset, settings)[1][0]

    for fold, arrays in enumerate(fit_folds(dataset, settings)[1]):
        videos, confidences = np.empty(len(history), np.int32), np.empty(len(history), np.float32)
        count = select_visible(
            (history, np.ones(len(history), np.float32), folds[history]), fold, confidence, videos, confidences
        )
        factors, confidences = arrays["factors"].astype(float), confidences[:count]
        visible = factors[videos[:count]]
        curvature = np.eye(factors.shape[1]) + (confidences - 1) * visible.T @ visible
        expected = factors[folds == fold] @ np.linalg.solve(curvature, confidences @ visible)

        assert videos[:count].tolist() == history[folds[history] != fold].tolist()
        assert np.linalg.norm(scores[folds == fold] - expected) < 0.1 * np.linalg.norm(expected)
