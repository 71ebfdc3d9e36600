"""A factorization machine, fitted by implicit coordinate descent (iCD; Bayer et al., 2016). The loss is

    Σ watched weight × (score - 1)²  +  Σ all pairs, context weight × video weight × score²  +  penalty × |parameters|²

A side's features x give it a vector p = xW and a term of its own, r = x·b + the interactions within x. The score
p·q + r + t is the dot product of [p, r, 1] and [q, 1, t], so the sum over all pairs needs only Gram matrices.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from watchnext.numerics.kernels import hash_to_uniform, kernel
from watchnext.numerics.types import Array, Scalar

_P, _R, _GRADIENT_P, _GRADIENT_R, _HESSIAN_PP, _HESSIAN_PR, _HESSIAN_RR = range(7)


def create_initial_vectors(hashes: Array, width: int, seed: int) -> Array:
    """Small vectors, each of which depends on its own hash alone."""
    columns = [hash_to_uniform(hashes, seed * width + k) for k in range(width)]
    return (0.2 * (np.column_stack(columns) - 0.5)).astype(np.float32)


def embed(features: sp.spmatrix, parameters: Array) -> Array:
    """[p, r] for each row of `features`."""
    sums = features @ parameters
    squares = features.power(2) @ np.square(parameters[:, :-1]).sum(axis=1)
    sums[:, -1] += 0.5 * (np.square(sums[:, :-1]).sum(axis=1) - squares)
    return sums


@dataclass(frozen=True)
class MachineSide:
    """The contexts, or the videos."""

    features: sp.csc_matrix
    weights: Array  # per row, in the sum over all pairs
    members: Array  # the row of each watched pair
    parameters: Array  # features × [W, b], fitted in place

    def compute_vectors(self) -> Array:
        """[p, r, 1] × rows."""
        sums = embed(self.features, self.parameters)
        return np.ascontiguousarray(np.vstack([sums.T, np.ones(len(sums), sums.dtype)]))


class _WatchedPairs(NamedTuple):
    own: Array
    other: Array
    weights: Array
    errors: Array


def fit_machine(contexts: MachineSide, videos: MachineSide, weights: Array, penalty: float, sweep_count: int) -> None:
    """`weights` has one value per watched pair. A sweep minimizes the loss in every parameter, one after another."""
    left, right = contexts.compute_vectors(), videos.compute_vectors()
    swapped = [*range(len(left) - 2), -1, -2]
    errors = np.einsum("kn,kn->n", left[:, contexts.members], right[swapped][:, videos.members]) - 1
    for _ in range(sweep_count):
        for own, vectors, other, fixed in ((contexts, left, videos, right), (videos, right, contexts, left)):
            gram = ((fixed * other.weights) @ fixed.T)[swapped][:, swapped]
            columns = own.features.indptr, own.features.indices, own.features.data
            watched = _WatchedPairs(own.members, other.members, weights, errors)
            _descend(columns, own.parameters, vectors, own.weights, fixed, gram, watched, penalty)


@kernel
def _descend(
    columns: tuple[Array, Array, Array],
    parameters: Array,
    vectors: Array,
    weights: Array,
    fixed: Array,
    gram: Array,
    watched: _WatchedPairs,
    penalty: float,
) -> None:
    """While one dimension moves, a row's loss is a quadratic in its p and r. Each row holds that quadratic, so that
    the step for a feature reads neither the watched pairs nor the other dimensions."""
    bias = parameters.shape[1] - 1
    state = np.empty((vectors.shape[1], 8), vectors.dtype)  # padding keeps each row within a cache line
    for k in range(bias + 1):
        _build_quadratics(state, k, vectors, weights, fixed, gram, watched)
        for feature in range(len(parameters)):
            parameters[feature, k] += _update_parameter(
                state, columns, feature, parameters[feature, k], k == bias, penalty
            )
        for pair in range(len(watched.own)):
            row = watched.own[pair]
            change = (state[row, _P] - vectors[k, row]) * fixed[k, watched.other[pair]]
            watched.errors[pair] += change + state[row, _R] - vectors[bias, row]
        for row in range(len(state)):
            vectors[k, row] = state[row, _P]
            vectors[bias, row] = state[row, _R]


@kernel
def _build_quadratics(
    state: Array, k: int, vectors: Array, weights: Array, fixed: Array, gram: Array, watched: _WatchedPairs
) -> None:
    bias = len(vectors) - 2
    gradient_p, gradient_r = np.zeros_like(weights), np.zeros_like(weights)
    for dimension in range(len(vectors)):
        values, gram_p, gram_r = vectors[dimension], gram[k, dimension], gram[bias, dimension]
        for row in range(len(values)):
            gradient_p[row] += gram_p * values[row]
            gradient_r[row] += gram_r * values[row]
    for row, weight in enumerate(weights):
        state[row, _P], state[row, _R] = vectors[k, row], vectors[bias, row]
        state[row, _GRADIENT_P], state[row, _GRADIENT_R] = weight * gradient_p[row], weight * gradient_r[row]
        state[row, _HESSIAN_PP], state[row, _HESSIAN_PR] = weight * gram[k, k], weight * gram[k, bias]
        state[row, _HESSIAN_RR] = weight * gram[bias, bias]
    for pair, weight in enumerate(watched.weights):
        row, other_value, error = watched.own[pair], fixed[k, watched.other[pair]], watched.errors[pair]
        state[row, _GRADIENT_P] += weight * error * other_value
        state[row, _GRADIENT_R] += weight * error
        state[row, _HESSIAN_PP] += weight * other_value * other_value
        state[row, _HESSIAN_PR] += weight * other_value
        state[row, _HESSIAN_RR] += weight


@kernel
def _update_parameter(
    state: Array, columns: tuple[Array, Array, Array], feature: int, value: float, is_bias: bool, penalty: float
) -> float:
    """The score is linear in any one parameter, so one Newton step is exact. Also updates the rows that have it."""
    starts, rows, values = columns
    entries = range(np.uint64(starts[feature]), np.uint64(starts[feature + 1]))
    gradient, curvature = penalty * value, penalty
    for entry in entries:
        row = np.uint32(rows[entry])
        p, r, hessian_p, hessian_r = _compute_direction(state, row, values[entry], value, is_bias)
        gradient += p * state[row, _GRADIENT_P] + r * state[row, _GRADIENT_R]
        curvature += p * hessian_p + r * hessian_r
    step = state.dtype.type(-gradient / curvature)
    for entry in entries:
        row = np.uint32(rows[entry])
        p, r, hessian_p, hessian_r = _compute_direction(state, row, values[entry], value, is_bias)
        state[row, _P] += step * p
        state[row, _R] += step * r
        state[row, _GRADIENT_P] += step * hessian_p
        state[row, _GRADIENT_R] += step * hessian_r
    return step


@kernel
def _compute_direction(
    state: Array, row: Scalar, x: float, value: float, is_bias: bool
) -> tuple[float, float, float, float]:
    """How a row's p and r, and then their two gradients, change per unit of the parameter."""
    p, r = (x - x, x) if is_bias else (x, x * (state[row, _P] - x * value))
    cross = state[row, _HESSIAN_PR]
    return p, r, p * state[row, _HESSIAN_PP] + r * cross, p * cross + r * state[row, _HESSIAN_RR]
