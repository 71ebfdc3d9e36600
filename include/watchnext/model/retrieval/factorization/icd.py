"""Matrix factorization by implicit coordinate descent (iCD; Bayer et al., 2016), on the loss that `implicit` has:

    Σ watched confidence × (score - 1)²  +  Σ unwatched score²  +  regularization × |vectors|²

The sum of score² over all pairs equals sum(P'P * Q'Q), so a sweep visits only the watched ones.
"""

from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from watchnext.numerics.kernels import reducing_kernel
from watchnext.numerics.parallel import get_cpu_count, parallel_map, use_one_blas_thread
from watchnext.numerics.types import Array

_WATCHES_PER_THREAD = 50_000  # fewer take less time than starting a thread


def run_sweeps(
    confidences: sp.csr_matrix, users: Array, videos: Array, regularization: float, sweep_count: int
) -> tuple[Array, Array]:
    """User and video vectors, continued from `users` and `videos`. The CPU count does not change them."""
    by_video = confidences.T.tocsr()
    use_one_blas_thread()
    for _ in range(sweep_count):
        users, videos = descend(confidences, users, videos, regularization)
        videos, users = descend(by_video, videos, users, regularization)
    return users, videos


def descend(watched: sp.csr_matrix, own: Array, other: Array, regularization: float) -> tuple[Array, Array]:
    """Minimize the loss in each coordinate of `own`, once. Returns both sides, in new axes.

    Rotating both sides changes neither a score nor the penalty. In the axes where the other side's Gram matrix is
    diagonal, unwatched pairs no longer couple the coordinates, so a step is cheaper and converges faster.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(other.T @ other)
    eigenvalues, eigenvectors = (
        eigenvalues[::-1],
        np.ascontiguousarray(eigenvectors[:, ::-1]),
    )  # descending converges faster
    own, other, diagonal = (
        own @ eigenvectors,
        other @ eigenvectors,
        eigenvalues + eigenvalues.dtype.type(regularization),
    )
    starts, confidences = watched.indptr, watched.data.astype(own.dtype, copy=False)

    def solve_rows(rows: tuple[int, int]) -> None:
        first, stop = rows
        _descend_rows(starts[first : stop + 1], watched.indices, own[first:stop], other, diagonal, confidences)

    part_count = min(watched.nnz // _WATCHES_PER_THREAD, 4 * get_cpu_count())
    if part_count < 2:
        solve_rows((0, len(own)))
    else:
        edges = np.searchsorted(starts, np.arange(part_count) * (watched.nnz // part_count))
        parallel_map(solve_rows, pairwise([*edges, len(own)]))
    return own, other


@reducing_kernel
def _descend_rows(starts: Array, columns: Array, own: Array, other: Array, diagonal: Array, confidences: Array) -> None:
    width, max_count = len(diagonal), np.max(np.diff(starts)) if len(own) else 0
    zero, extra_weights = own.dtype.type(0), np.empty(max_count, own.dtype)
    # For one row's watched pairs: the other side's vectors, transposed, and half the gradient beyond the all-pairs term
    other_vectors, gradients = np.empty((width, max_count | 1), own.dtype), np.empty(max_count, own.dtype)
    for row in range(len(own)):
        first, count = starts[row], starts[row + 1] - starts[row]
        for j in range(count):
            column, score = np.uint32(columns[first + j]), zero
            for k in range(width):
                score += own[row, k] * other[column, k]
            for k in range(width):
                other_vectors[k, j] = other[column, k]
            extra_weights[j] = confidences[first + j] - 1
            gradients[j] = extra_weights[j] * score - confidences[first + j]
        for k in range(width):
            gradient, curvature = diagonal[k] * own[row, k], zero
            for j in range(count):
                gradient += gradients[j] * other_vectors[k, j]
                curvature += extra_weights[j] * other_vectors[k, j] * other_vectors[k, j]
            step = -gradient / (curvature + diagonal[k])
            own[row, k] += step
            for j in range(count):
                gradients[j] += extra_weights[j] * step * other_vectors[k, j]
