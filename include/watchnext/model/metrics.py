"""The one ranking metric. Early stopping, tuning, the gate and the reports all call `compute_ranking_metrics`."""

import numpy as np

from watchnext.dataset.ground_truth import GroundTruth
from watchnext.numerics.kernels import kernel
from watchnext.numerics.types import Array


def compute_ranking_metrics(
    scores: Array, relevant: Array, totals: Array, k: int, *, optimistic: bool = False
) -> tuple[Array, Array]:
    """NDCG@k and Recall@k per user.

    A row of `scores` and `relevant` holds one user's distinct candidates; -inf is padding. `totals` counts all the
    user's relevant videos, so those outside the pool count as missed. Tied videos share the credit of the ranks
    they span. `optimistic` instead ranks each as if first among its ties, to show how much ties could flatter.
    """
    ideal = np.concatenate([[0], np.cumsum(1 / np.log2(np.arange(2, k + 2)))])
    gain, hits = _sum_gains(np.ascontiguousarray(scores, np.float32), np.ascontiguousarray(relevant), ideal, optimistic)
    return gain / ideal[np.minimum(totals, k)], hits / totals


def compute_graded_metrics(
    scores: Array, gains: Array, truth: GroundTruth, k: int, *, optimistic: bool = False
) -> tuple[Array, Array]:
    """As `compute_ranking_metrics`, for `gains` from `truth.to_gains`. Recall ignores the sizes of the gains."""
    ndcg, recall = compute_ranking_metrics(scores, gains, truth.counts, k, optimistic=optimistic)
    if truth.gains is None:
        return ndcg, recall
    rows = np.repeat(np.arange(len(truth)), truth.counts)
    ranks = np.arange(len(rows)) - truth.starts[rows]
    discounts, descending = (ranks < k) / np.log2(ranks + 2), truth.gains[np.lexsort((-truth.gains, rows))]
    return ndcg * np.bincount(rows, discounts) / np.bincount(rows, discounts * descending), recall


@kernel
def _sum_gains(scores: Array, relevant: Array, ideal: Array, optimistic: bool) -> tuple[Array, Array]:
    k = len(ideal) - 1
    gain, hits = np.zeros(len(scores)), np.zeros(len(scores))
    for user in range(len(scores)):
        row = scores[user]
        for j in range(len(row)):
            if relevant[user, j] and row[j] > -np.inf:
                above, tied = 0, 0
                for other in range(len(row)):
                    above += row[other] > row[j]
                    tied += row[other] == row[j]
                tied = 1 if optimistic else tied
                first, last = min(above, k), min(above + tied, k)
                gain[user] += relevant[user, j] * (ideal[last] - ideal[first]) / tied
                hits[user] += (last - first) / tied
    return gain, hits
