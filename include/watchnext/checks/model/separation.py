"""How well each feature, alone, tells the videos that a user watched from the user's other candidates."""

from dataclasses import dataclass

import numpy as np

from watchnext.model.training_rows import RowGroups
from watchnext.numerics.types import Array

_MAX_GROUPS = 2000
_TAIL_ROWS, _ASSUMED_MISSES = 100, 3  # the misses keep a lucky handful of rows from counting


@dataclass(frozen=True)
class Separation:
    auc: Array  # per feature: a half is chance, and less means that lower values are watched
    error: Array  # its standard error
    groups: int

    @classmethod
    def from_rows(cls, rows: RowGroups) -> "Separation":
        """Each negative meets one positive of its own group. A missing value is the lowest, and a tie is half a win."""
        rows = rows.subsample(_MAX_GROUPS)
        group = np.repeat(np.arange(len(rows.sizes)), rows.sizes)
        counts = np.bincount(group[rows.labels], minlength=len(rows.sizes))
        negatives = np.flatnonzero(~rows.labels & (counts[group] > 0))
        own = group[negatives]
        positives = np.flatnonzero(rows.labels)[(np.cumsum(counts) - counts)[own] + negatives % counts[own]]
        _, first, pairs = np.unique(own, return_index=True, return_counts=True)
        if not len(first):
            return cls(np.full(rows.features.shape[1], 0.5), np.ones(rows.features.shape[1]), 0)
        values = np.where(np.isnan(rows.features), -np.inf, rows.features)
        watched, passed_over = values[positives], values[negatives]
        wins = (watched > passed_over).astype(np.float32) + (watched >= passed_over)
        per_group = np.add.reduceat(wins, first).astype(float) / (2 * pairs[:, None])
        return cls(per_group.mean(axis=0), per_group.std(axis=0) / len(first) ** 0.5, len(first))

    @property
    def strength(self) -> Array:
        """The AUC of each feature when it is read in its better direction."""
        return np.maximum(self.auc, 1 - self.auc)


def compute_tail_precision(rows: RowGroups) -> Array:
    """Per feature, the share of watches among the rows with its highest values, or its lowest if that is more."""
    rows = rows.subsample(_MAX_GROUPS)
    found, last = np.zeros(rows.features.shape[1]), min(_TAIL_ROWS, len(rows.labels)) - 1
    for feature, values in enumerate(rows.features.T):
        for signed in (values, -values):
            ranked = np.where(np.isnan(signed), np.inf, signed)
            edge = np.partition(ranked, last)[last]
            # Ties at the edge may be a handful of rows or nearly all of them.
            for tail in (rows.labels[ranked < edge], rows.labels[ranked <= edge]):
                found[feature] = max(found[feature], tail.sum() / (len(tail) + _ASSUMED_MISSES))
    return found
