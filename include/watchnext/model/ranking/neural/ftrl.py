"""FTRL-proximal with a group lasso: an embedding whose accumulated gradient is below the threshold is exactly zero."""

import numpy as np

from watchnext.numerics.types import Array

INITIAL_ACCUMULATOR = 0.1


class Ftrl:
    """Updates `table` in place. One accumulator per row makes the group lasso's closed form exact."""

    def __init__(self, table: Array, rate: float, penalty: float) -> None:
        self.table, self.rate, self.threshold = table, rate, penalty * table.shape[1] ** 0.5
        self.squares = np.full((len(table), 1), INITIAL_ACCUMULATOR, table.dtype)
        # Started from the table, or the first step would erase its random values.
        self.linear_terms = -table * INITIAL_ACCUMULATOR**0.5 / rate

    def update(self, gradient: Array) -> None:
        rows = np.flatnonzero(gradient.any(axis=1))
        gradient, previous_curvature = gradient[rows], np.sqrt(self.squares[rows]) / self.rate
        self.squares[rows] += (gradient**2).mean(axis=1, keepdims=True)
        curvature = np.sqrt(self.squares[rows]) / self.rate
        linear_terms = self.linear_terms[rows] = (
            self.linear_terms[rows] + gradient - self.table[rows] * (curvature - previous_curvature)
        )
        norms = np.linalg.norm(linear_terms, axis=1, keepdims=True)
        self.table[rows] = -linear_terms / curvature * np.maximum(1 - self.threshold / norms.clip(1e-30), 0)
