"""The watched videos behind each recommendation."""

import numpy as np

from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import rank_rows
from watchnext.numerics.types import Array

_MIN_SHARE = 0.4  # of the strongest watch's contribution


def find_influential_watches(batch: CandidateBatch, videos: Array, count: int) -> Array:
    """For a batch of one user, `videos` × up to `count` watched videos, strongest first and padded with -1.

    Each retriever that can attribute its scores counts by the share of its best score that a watch supplies.
    """
    history, videos = batch.users.history, videos.astype(np.int32)[None]
    totals = np.zeros((len(history.videos), videos.shape[1]), np.float32)
    for name in batch.generator.quotas if totals.size else ():
        contributions = batch.generator.retrievers[name].attribute_to_history(batch.query, videos)
        if contributions is not None and (best_score := contributions.sum(axis=0).max()) > 0:
            totals += contributions / best_score
    totals[history.strengths < 1] = 0  # a skip can raise a score, but is no watch
    is_named = (
        (totals > 0) & (totals >= _MIN_SHARE * totals.max(axis=0, initial=0)) & (history.videos[:, None] != videos)
    )
    scores = np.ascontiguousarray(np.where(is_named, totals, np.float32(-np.inf)).T)
    return rank_rows(np.tile(history.videos, (len(scores), 1)), scores, count)
