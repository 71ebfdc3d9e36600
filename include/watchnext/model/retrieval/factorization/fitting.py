"""One fold's video factors at each cutoff, by the solver that the settings choose."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import scipy.sparse as sp

from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import History, UserBatch
from watchnext.model.retrieval.factorization import icd
from watchnext.model.retrieval.factorization.folds import MAX_HISTORY, MIN_HISTORY, assign_folds, select_visible, whiten
from watchnext.model.retrieval.factorization.machine import MachineSide, create_initial_vectors, fit_machine
from watchnext.model.retrieval.factorization.sparse_features import SparseFeatures, build_video_features
from watchnext.model.sampling import UserSampler
from watchnext.numerics.kernels import kernel
from watchnext.numerics.parallel import use_one_blas_thread
from watchnext.numerics.types import Array, Scalar
from watchnext.settings.model import ModelSettings

# From users × videos of confidences, the videos' features, both sides' initial vectors, the penalty and a sweep count.
Solver = Callable[[sp.csr_matrix, Callable[[], SparseFeatures], Array, Array, float, int], tuple[Array, Array]]

_BASE_EVENT_BUDGET = 1_000_000
_FACTOR_COUNTS = {0: 16, 300_000: 32, 1_500_000: 64}  # by the number of events in the log
_MIN_VIDEO_USERS = 2
_MAX_VIDEOS = 200_000  # those with the most users; bounds the memory of a serving process
_NEW_VIDEO_SCALE = 0.01  # of its initial vector, so that a video that joins later does not disturb the fitted users


def fit_fold(
    dataset: Dataset, settings: ModelSettings, fold: int, cutoffs: Sequence[int]
) -> Iterator[dict[str, Array]]:
    """For each of the ascending `cutoffs`, whitened factors from the events before it, without the fold's pairs.

    Each fit continues from the one before, so a later cutoff costs a fraction of the first.
    """
    own, solve = settings.factorization, SOLVERS[settings.factorization.solver]
    event_count = UserSampler.create(dataset, settings, cutoffs[0]).counts.sum()
    width = own.factors or max(count for events, count in _FACTOR_COUNTS.items() if event_count >= events)
    video_factors, sweep_count = np.zeros((len(dataset.videos), width), np.float32), own.iterations
    use_one_blas_thread()
    for cutoff in cutoffs:
        confidences, data_share = _build_matrix(dataset, settings, fold, cutoff)
        user_counts = np.bincount(confidences.indices)
        videos = np.sort(np.argsort(-user_counts, kind="stable")[:_MAX_VIDEOS])
        videos = videos[user_counts[videos] >= _MIN_VIDEO_USERS]
        if len(videos):
            is_new = ~video_factors[videos].any(axis=1)
            initial = create_initial_vectors(dataset.videos.hashes[videos[is_new]], width, settings.seed)
            video_factors[videos[is_new]] = initial * (1 if is_new.all() else _NEW_VIDEO_SCALE)
            get_features = partial(build_video_features, dataset.videos, videos, ("tags", "uploader"))
            vectors = np.zeros((confidences.shape[0], width), np.float32), video_factors[videos]
            fitted = solve(confidences[:, videos], get_features, *vectors, own.regularization, sweep_count)[1]
            video_factors[:], sweep_count = 0, max(own.iterations // 4, 1)
            video_factors[videos] = fitted
        factors = whiten(video_factors[videos], own.regularization)
        yield {"videos": videos, "factors": factors, "data_share": np.array(data_share)}


def _build_matrix(dataset: Dataset, settings: ModelSettings, fold: int, cutoff: int) -> tuple[sp.csr_matrix, float]:
    """The sampled users' confidences, and their share of the events."""
    own, sampler = settings.factorization, UserSampler.create(dataset, settings, cutoff)
    budget = sampler.compute_budget(_BASE_EVENT_BUDGET)
    if own.max_users:
        counts = sampler.counts[sampler.order]
        budget = np.minimum(counts[counts >= MIN_HISTORY][: own.max_users], MAX_HISTORY).sum()
    users, data_share = sampler.sample(budget, MIN_HISTORY, MAX_HISTORY)
    batch = UserBatch.from_indices(dataset, np.sort(users), cutoff)
    hashes = batch.hashes, dataset.videos.hashes
    matrix = sp.csr_matrix(
        _select_fold(batch.history, *hashes, fold, own.folds, np.float32(own.confidence)),
        (len(users), len(dataset.videos)),
    )
    return matrix[np.diff(matrix.indptr) > 0], data_share


@kernel
def _select_fold(
    history: History, user_hashes: Array, video_hashes: Array, fold: int, fold_count: int, confidence: Scalar
) -> tuple[Array, Array, Array]:
    starts = np.zeros(len(history.starts), np.int32)
    videos, confidences = np.empty(len(history.videos), np.int32), np.empty(len(history.videos), np.float32)
    for user in range(len(user_hashes)):
        first, stop, size = history.starts[user], history.starts[user + 1], starts[user]
        folds = assign_folds(user_hashes[user], history.videos[first:stop], video_hashes, fold_count)
        entries = history.videos[first:stop], history.strengths[first:stop], folds
        starts[user + 1] = size + select_visible(entries, fold, confidence, videos[size:], confidences[size:])
    return confidences[: starts[-1]], videos[: starts[-1]], starts


def _solve_als(
    confidences: sp.csr_matrix,
    _: Callable[[], SparseFeatures],
    users: Array,
    videos: Array,
    penalty: float,
    sweep_count: int,
) -> tuple[Array, Array]:
    from implicit.cpu.als import AlternatingLeastSquares

    model = AlternatingLeastSquares(users.shape[1], penalty, iterations=sweep_count, num_threads=1)
    model.user_factors, model.item_factors = users, videos
    model.fit(confidences, show_progress=False)
    return model.user_factors, model.item_factors


def _solve_icd(
    confidences: sp.csr_matrix,
    _: Callable[[], SparseFeatures],
    users: Array,
    videos: Array,
    penalty: float,
    sweep_count: int,
) -> tuple[Array, Array]:
    return icd.run_sweeps(confidences, users, videos, penalty, sweep_count)


def _solve_icd_fm(
    confidences: sp.csr_matrix,
    get_features: Callable[[], SparseFeatures],
    users: Array,
    videos: Array,
    penalty: float,
    sweep_count: int,
) -> tuple[Array, Array]:
    """A user is an id alone, since users are folded in afterwards from their watches."""

    def build_side(members: Array, own: Array, shared: sp.csr_matrix) -> MachineSide:
        matrix = sp.hstack([sp.identity(len(own), np.float32), shared], "csc")
        parameters = np.pad(own[:, :-1], ((0, shared.shape[1]), (0, 0)))
        return MachineSide(matrix, np.ones(len(own), np.float32), members.astype(np.int64), parameters)

    pairs, features = confidences.tocoo(), get_features()
    user_side = build_side(pairs.row, users, sp.csr_matrix((len(users), 0), dtype=np.float32))
    video_side = build_side(pairs.col, videos, features.to_matrix(np.unique(features.keys)))
    fit_machine(user_side, video_side, pairs.data, penalty, max(sweep_count, 2))
    return users, video_side.compute_vectors().T


SOLVERS: dict[str, Solver] = {"implicit": _solve_als, "icd": _solve_icd, "icd_fm": _solve_icd_fm}
