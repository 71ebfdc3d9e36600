"""Every (user, video) pair has a fold, watched or not. A fold's fit and its fold-in see only the other folds' pairs."""

import numpy as np

from watchnext.numerics.kernels import kernel
from watchnext.numerics.types import Array, Scalar

MIN_HISTORY = 2  # a single watch relates no two videos, and co-occurrence already follows it
MAX_HISTORY = 1000  # distinct videos, latest first
_HALF_LIFE = 30  # of an event's confidence, in distinct videos counted back from the latest
_MIN_CONFIDENCE_SHARE = 0.1


@kernel
def get_fold(user_hash: np.uint64, video_hash: np.uint64, fold_count: int) -> np.uint32:
    bits = np.uint32(np.uint32(user_hash) + np.uint32(video_hash >> np.uint64(32)))
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32((bits >> np.uint32(16)) * np.uint32(fold_count)) >> np.uint32(16)


@kernel
def assign_folds(user_hash: np.uint64, videos: Array, video_hashes: Array, fold_count: int) -> Array:
    folds = np.empty(len(videos), np.uint8)
    for index, video in enumerate(videos):
        folds[index] = get_fold(user_hash, video_hashes[video], fold_count)
    return folds


@kernel
def select_visible(
    history: tuple[Array, Array, Array], fold: int, confidence: Scalar, out_videos: Array, out_confidences: Array
) -> int:
    """Write the entries of one user's (videos, strengths, folds) that `fold` may see, and return their count.

    Positions count visible entries only, or a hidden pair would change the others' confidence and so its own score.
    """
    videos, strengths, folds = history
    count, decay = 0, 1.0
    for entry in range(len(videos)):
        if folds[entry] != fold and strengths[entry] > 0 and count < MAX_HISTORY:
            share = _MIN_CONFIDENCE_SHARE + (1 - _MIN_CONFIDENCE_SHARE) * decay
            out_videos[count], out_confidences[count] = videos[entry], 1 + (confidence - 1) * share * strengths[entry]
            count, decay = count + 1, decay * 0.5 ** (1 / _HALF_LIFE)
    return count if count >= MIN_HISTORY else 0


def whiten(video_factors: Array, regularization: float) -> Array:
    """Rotate factors so that their regularized Gram matrix is the identity. Scores are unchanged, fold-in is cheap."""
    gram = (video_factors.T @ video_factors).astype(np.float64)
    root = np.linalg.cholesky(gram + regularization * np.eye(len(gram)))
    return video_factors @ np.linalg.inv(root).T.astype(np.float32)
