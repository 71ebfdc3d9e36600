"""The solvers against the loss written out over every pair, in float64."""

import tracemalloc
from itertools import combinations, pairwise

import numpy as np
import pytest
import scipy.sparse as sp

from watchnext.model.retrieval.factorization import icd
from watchnext.model.retrieval.factorization.machine import MachineSide, fit_machine

CONFIDENCE, PENALTY = 5.0, 0.3


def run_coordinate_descent(loss, cells):
    """Plain coordinate descent. The loss is a parabola in any one cell, so three values give its minimum."""
    for array, index in cells:
        start, values = array[index], []
        for offset in (-1, 0, 1):
            array[index] = start + offset
            values.append(loss())
        array[index] = start - (values[2] - values[0]) / (2 * (values[2] - 2 * values[1] + values[0]))


def create_matrix(seed):
    rng = np.random.default_rng(seed)
    return rng.random((6, 7)) < 0.35, rng.normal(size=(6, 4)), rng.normal(size=(7, 4))


def compute_matrix_loss(watched, users, videos):
    scores = users @ videos.T
    fit = np.where(watched, CONFIDENCE * (scores - 1) ** 2, scores**2).sum()
    return fit + PENALTY * ((users**2).sum() + (videos**2).sum())


@pytest.mark.parametrize("seed", range(3))
def test_icd_step_equals_coordinate_descent_on_the_dense_loss(seed):
    watched, users, videos = create_matrix(seed)

    updated, rotated = icd.descend(sp.csr_matrix(CONFIDENCE * watched), users, videos, PENALTY)

    expected = users @ np.linalg.lstsq(videos, rotated)[0]
    assert compute_matrix_loss(watched, expected, rotated) == pytest.approx(compute_matrix_loss(watched, users, videos))
    run_coordinate_descent(
        lambda: compute_matrix_loss(watched, expected, rotated), [(expected, index) for index in np.ndindex(6, 4)]
    )
    np.testing.assert_allclose(updated, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_icd_sweeps_decrease_the_loss_and_converge_to_the_direct_solution(seed):
    watched, *initial = create_matrix(seed)
    steps = [initial]

    for _ in range(150):
        steps.append(icd.run_sweeps(sp.csr_matrix(CONFIDENCE * watched), *steps[-1], PENALTY, 1))

    assert all(b <= a + 1e-12 for a, b in pairwise(compute_matrix_loss(watched, *step) for step in steps))
    users, videos = steps[-1]
    for user, row in zip(users, watched, strict=True):
        curvature = videos.T @ videos + (CONFIDENCE - 1) * videos[row].T @ videos[row] + PENALTY * np.eye(4)
        np.testing.assert_allclose(user, np.linalg.solve(curvature, CONFIDENCE * videos[row].sum(0)), atol=5e-3)


def test_icd_result_does_not_depend_on_the_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    confidences = sp.csr_matrix(CONFIDENCE * (rng.random((300, 40)) < 0.05))
    initial = np.zeros((300, 8), np.float32), rng.standard_normal((40, 8), np.float32)
    expected = icd.run_sweeps(confidences, *initial, PENALTY, 1)

    monkeypatch.setattr(icd, "_WATCHES_PER_THREAD", 50)

    for split, single_threaded in zip(icd.run_sweeps(confidences, *initial, PENALTY, 1), expected, strict=True):
        np.testing.assert_array_equal(split, single_threaded)


def create_machine(seed):
    rng = np.random.default_rng(seed)
    pairs = np.array(np.nonzero(rng.random((6, 7)) < 0.35))

    def side(rows, features, members):
        values = rng.random((rows, features)) * (rng.random((rows, features)) < 0.6)
        return MachineSide(sp.csc_matrix(values), rng.random(rows), members, 0.5 * rng.normal(size=(features, 4)))

    return side(6, 5, pairs[0]), side(7, 4, pairs[1]), 1 + rng.random(pairs.shape[1])


def compute_dense_scores(contexts, videos):
    """Biases, and an interaction for every two features of the joined row."""
    parameters = np.vstack([contexts.parameters, videos.parameters])
    rows = np.array([[[*c, *v] for v in videos.features.toarray()] for c in contexts.features.toarray()])
    pairs = combinations(range(len(parameters)), 2)
    return rows @ parameters[:, -1] + sum(
        rows[..., a] * rows[..., b] * (parameters[a, :-1] @ parameters[b, :-1]) for a, b in pairs
    )


def compute_machine_loss(contexts, videos, weights):
    scores = compute_dense_scores(contexts, videos)
    watched = weights @ (scores[contexts.members, videos.members] - 1) ** 2
    size = (contexts.parameters**2).sum() + (videos.parameters**2).sum()
    return watched + contexts.weights @ scores**2 @ videos.weights + PENALTY * size


@pytest.mark.parametrize("seed", range(3))
def test_gram_matrices_give_the_dense_sum_over_all_pairs(seed):
    contexts, videos, _ = create_machine(seed)
    left, right, scores = (
        contexts.compute_vectors(),
        videos.compute_vectors()[[0, 1, 2, 4, 3]],
        compute_dense_scores(contexts, videos),
    )

    by_gram = np.sum(((left * contexts.weights) @ left.T) * ((right * videos.weights) @ right.T))

    np.testing.assert_allclose(left.T @ right, scores)
    assert by_gram == pytest.approx(contexts.weights @ scores**2 @ videos.weights, rel=1e-12)


@pytest.mark.parametrize("seed", range(2))
def test_machine_sweep_equals_coordinate_descent_on_the_dense_loss(seed):
    fast, slow = create_machine(seed), create_machine(seed)
    cells = [(side.parameters, (row, k)) for side in slow[:2] for k, row in np.ndindex(side.parameters.T.shape)]

    fit_machine(*fast, PENALTY, 2)

    run_coordinate_descent(lambda: compute_machine_loss(*slow), 2 * cells)
    for actual, expected in zip(fast[:2], slow[:2], strict=True):
        np.testing.assert_allclose(actual.parameters, expected.parameters, atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_machine_sweeps_decrease_the_loss(seed):
    machine = create_machine(seed)
    losses = [compute_machine_loss(*machine)]

    for _ in range(20):
        fit_machine(*machine, PENALTY, 1)
        losses.append(compute_machine_loss(*machine))

    assert all(b <= a + 1e-12 for a, b in pairwise(losses))
    assert losses[-1] < 0.9 * losses[0]


def sweep_matrix(size):
    icd.run_sweeps(CONFIDENCE * sp.identity(size, format="csr"), *np.ones((2, size, 4)), PENALTY, 1)


def sweep_machine(size):
    sides = [
        MachineSide(sp.identity(size, format="csc"), np.ones(size), np.arange(size), np.ones((size, 4))) for _ in "cv"
    ]
    fit_machine(*sides, np.ones(size), PENALTY, 1)


@pytest.mark.parametrize("sweep", [sweep_matrix, sweep_machine])
def test_sweep_memory_grows_linearly(sweep):
    """The larger case has ten billion pairs, so a sweep that visited them would not end either."""
    sweep(10)
    peaks = []
    for size in (10_000, 100_000):
        tracemalloc.start()
        sweep(size)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert peaks[1] < 12 * peaks[0]
