import jax
import numpy as np
import optax
import pytest
import scipy.sparse as sp
from scipy.optimize import minimize

from watchnext.model.ranking.neural.arrays import apply_in_chunks
from watchnext.model.ranking.neural.ftrl import INITIAL_ACCUMULATOR, Ftrl
from watchnext.model.ranking.neural.tower_training import (
    TOP_COUNT,
    TowerTargets,
    compute_retrieval_loss,
    compute_top_mask,
    train_towers,
)
from watchnext.model.ranking.neural.towers import Bags, Towers
from watchnext.settings.neural import TwoTowerSettings


def test_ftrl_without_penalty_equals_adagrad():
    rng = np.random.default_rng(0)
    expected, squares = rng.standard_normal((6, 4)), INITIAL_ACCUMULATOR
    ftrl = Ftrl(expected.copy(), 0.05, 0)
    for _ in range(30):
        gradient = rng.standard_normal((6, 4)) * (rng.random((6, 1)) < 0.5)
        squares += (gradient**2).mean(axis=1, keepdims=True)
        expected -= 0.05 * gradient / np.sqrt(squares)
        ftrl.update(gradient)
    assert ftrl.table == pytest.approx(expected, abs=1e-12)


def test_ftrl_row_minimizes_the_group_lasso_objective():
    rng = np.random.default_rng(0)
    ftrl = Ftrl(np.zeros((8, 3)), 0.05, 1.5)
    for _ in range(5):
        ftrl.update(rng.standard_normal((8, 3)) * np.linspace(0.1, 3, 8)[:, None])
    assert 0 < ftrl.table.any(axis=1).sum() < 8

    def objective(row, linear_term, curvature):
        return linear_term @ row + curvature * row @ row / 2 + 1.5 * 3**0.5 * np.linalg.norm(row)

    for row, linear_term, squares in zip(ftrl.table, ftrl.linear_terms, ftrl.squares[:, 0], strict=True):
        result = minimize(objective, np.full(3, 0.1), (linear_term, squares**0.5 / 0.05), "Nelder-Mead", tol=1e-10)
        assert row == pytest.approx(result.x, abs=1e-6)


def test_retrieval_loss_with_correction_recovers_the_full_softmax():
    probabilities = 1 / np.arange(1, 201) ** 0.7
    probabilities /= probabilities.sum()
    positives, adam = np.random.default_rng(0).choice(200, (1500, 32), p=probabilities), optax.adam(0.02)

    @jax.jit
    def fit_scores(correction):
        def step(carry, positives):
            gradient = jax.grad(
                lambda scores: compute_retrieval_loss(scores[None].repeat(32, 0), positives, correction)
            )
            updates, state = adam.update(gradient(carry[0]), carry[1])
            return (carry[0] + updates, state), None

        first = np.zeros(200, np.float32)
        return jax.lax.scan(step, (first, adam.init(first)), positives)[0][0]

    def compute_slope(correction):
        return np.polyfit(np.log(probabilities), fit_scores(np.float32(correction)), 1)[0]

    assert compute_slope(np.log(probabilities)) == pytest.approx(1, abs=0.1)
    assert compute_slope(np.zeros(200)) < 0.1


def test_towers_trained_on_fine_scores_recall_more_of_the_fine_top():
    rng, users, videos = np.random.default_rng(0), 512, 200
    clusters = rng.integers(8, size=users)
    fine = np.float32(rng.standard_normal((8, videos)))[clusters]
    watched = compute_top_mask(fine + rng.gumbel(size=fine.shape), 1)
    bags = sp.eye_array(8 + videos, format="csr", dtype=np.float32)

    def compute_overlap(training):
        # No penalty: these videos have only their ids, which so few users cannot lift above it.
        settings = TwoTowerSettings(training=training, epochs=40, sparsity=0)
        targets = TowerTargets(np.zeros_like(fine), fine, watched)
        towers, table = train_towers(settings, bags[clusters], bags[8:], targets, np.random.default_rng(1))
        scores = apply_in_chunks(Towers.encode_users, towers, table[clusters]).T @ apply_in_chunks(
            Towers.encode_videos, towers, table[8:]
        )
        return (compute_top_mask(scores, 2 * TOP_COUNT) & compute_top_mask(fine, TOP_COUNT)).sum() / (users * TOP_COUNT)

    baseline = compute_overlap("watches")
    assert compute_overlap("distillation") > baseline + 0.1
    assert compute_overlap("cascade") > baseline + 0.1


@pytest.mark.parametrize(("vocabulary", "expected"), [([3, 9], [[0, 3], [4, 0]]), ([], [[], []])])
def test_bags_key_outside_vocabulary_counts_as_zero(vocabulary, expected):
    bags = Bags(2, np.array([0, 0, 1, 1, 1]), np.uint64([9, 9, 3, 5, 2**63]), np.float32([1, 2, 4, 8, 16]))
    assert bags.to_matrix(np.uint64(vocabulary)).toarray().tolist() == expected
