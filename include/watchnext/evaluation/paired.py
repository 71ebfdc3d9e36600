"""Paired intervals: both systems are measured on the same users, so who those users are cancels out."""

import numpy as np

from watchnext.numerics.types import Array
from watchnext.records import Difference

_RESAMPLES = 2000
_NORMAL_FROM = 2000  # users; from here on the bootstrap only repeats the normal interval, at far greater cost


def compute_paired_difference(differences: Array, users: Array | None = None) -> Difference:
    """The mean difference and its 95% interval, resampling users. Give `users` to keep one user's days together."""
    rows = np.arange(len(differences)) if users is None else np.unique(users, return_inverse=True)[1]
    totals, counts, mean = np.bincount(rows, differences), np.bincount(rows), float(differences.mean())
    if len(totals) >= _NORMAL_FROM:
        half = 1.96 * float(np.sqrt(np.sum((totals - mean * counts) ** 2))) / len(differences)
        return Difference(mean=mean, low=mean - half, high=mean + half)
    draws = np.random.default_rng(0).integers(len(totals), size=(_RESAMPLES, len(totals)), dtype=np.int32)
    low, high = np.percentile(totals[draws].sum(axis=1) / counts[draws].sum(axis=1), [2.5, 97.5])
    return Difference(mean=mean, low=low, high=high)
