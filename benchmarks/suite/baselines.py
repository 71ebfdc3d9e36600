"""Popularity, item kNN, EASE and `implicit`'s ALS, with a grid search on a validation split."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits

from benchmarks.suite.protocol import LIST_LENGTH, Lists, TemporalSplit, score_lists

_BATCH_USER_COUNT = 256
_VALIDATION_USER_COUNT = 3_000
_EASE_VIDEO_COUNT = 8_000  # the dense inverse is cubic in this

Parameters = dict[str, float]
Grid = Mapping[str, Sequence[float]]
# Maps user indices and their recency-weighted histories to a dense users-by-videos matrix.
ScoreFunction = Callable[[np.ndarray, sparse.csr_matrix], np.ndarray]


class Interactions:
    """The latest event of each (user, video) pair before the cutoff, by user and then from newest to oldest."""

    def __init__(self, split: TemporalSplit) -> None:
        pairs = split.train.iloc[::-1].drop_duplicates(["user_id", "video_id"])
        users, self.user_ids = pd.factorize(pairs.user_id)
        videos, video_ids = pd.factorize(pairs.video_id)
        order = np.argsort(users, kind="stable")
        self.users, self.videos, self.video_ids = users[order], videos[order], video_ids.to_numpy()
        self.qualified = pairs.qualified.to_numpy()[order]
        self.age_in_horizons = ((split.cutoff - pairs.ts) / pd.Timedelta(days=split.horizon_days)).to_numpy()[order]
        self.recency_rank = np.arange(len(users)) - np.searchsorted(self.users, self.users)
        self.video_counts = np.bincount(videos)

    def build_histories(self, half_life_events: float = np.inf) -> sparse.csr_matrix:
        # The lower limit keeps old events from underflowing to zero, which would mark them as unseen.
        weights = np.exp2(-self.recency_rank / half_life_events).clip(min=1e-6).astype(np.float32)
        return sparse.csr_matrix((weights, (self.users, self.videos)))

    def compute_popularity(self, half_life_horizons: float) -> np.ndarray:
        """Time-decayed qualified watches. Very active users count less, because the metrics average over users."""
        activity = 1 + np.bincount(self.users, np.exp2(-self.age_in_horizons))
        votes = np.exp2(-self.age_in_horizons / half_life_horizons) * activity[self.users] ** -0.5
        return np.bincount(self.videos, votes * self.qualified)


def fit_popularity(data: Interactions) -> ScoreFunction:
    """Returns constant scores, so that the popularity tie-break of `build_lists` orders the videos."""
    return lambda users, histories: np.zeros((len(users), len(data.video_ids)))


def fit_item_knn(data: Interactions, window: int) -> ScoreFunction:
    """Shrunk similarity from co-occurrence within `window` events, with earlier-to-later pairs weighted double."""
    shape = (len(data.video_ids),) * 2
    transitions = sparse.csr_matrix(shape, dtype=np.float32)
    for lag in range(1, window + 1):
        earlier = np.flatnonzero(data.recency_rank >= lag)
        counts = sparse.coo_matrix((np.ones(len(earlier)), (data.videos[earlier], data.videos[earlier - lag])), shape)
        transitions += counts.tocsr().astype(np.float32) * lag**-0.5
    support = data.video_counts + 10.0
    similarity = (transitions + transitions.T / 2).multiply(support[:, None] ** -0.5).multiply(support**-0.25).tocsr()
    return lambda users, histories: (histories @ similarity).toarray()


def fit_ease(data: Interactions, l2: float) -> ScoreFunction:
    """EASE on the most popular videos. The others score 0."""
    videos = np.argsort(-data.compute_popularity(8), kind="stable")[:_EASE_VIDEO_COUNT]
    columns = data.build_histories()[:, videos]
    precision = linalg.inv((columns.T @ columns + l2 * sparse.identity(len(videos), np.float32)).toarray())
    weights = np.ascontiguousarray(np.identity(len(videos), np.float32) - precision / precision.diagonal())

    def score_users(users: np.ndarray, histories: sparse.csr_matrix) -> np.ndarray:
        scores = np.zeros(histories.shape, np.float32)
        scores[:, videos] = histories[:, videos] @ weights
        return scores

    return score_users


def fit_als(data: Interactions, factors: int, alpha: float) -> ScoreFunction:
    confidence = data.build_histories(half_life_events=20) * alpha
    confidence.data += 1
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors, regularization=50, iterations=10, random_state=0)
        model.fit(confidence, show_progress=False)
    return lambda users, histories: model.user_factors[users] @ model.item_factors.T


def build_lists(
    data: Interactions,
    score_users: ScoreFunction,
    user_ids: Sequence[str],
    popularity_half_life: float,
    history_half_life: float = np.inf,
    trend_exponent: float = 0,
) -> Lists:
    """Top unseen videos. Scores are scaled by recent over all-time popularity, raised to `trend_exponent`."""
    popularity = data.compute_popularity(popularity_half_life)
    trend = ((popularity + 0.1) / (data.video_counts + 5)) ** trend_exponent
    histories, length = data.build_histories(history_half_life), min(LIST_LENGTH, len(popularity))
    lists: dict[str | None, list[str]] = {None: list(data.video_ids[np.argsort(-popularity, kind="stable")[:length]])}
    known_users = data.user_ids.get_indexer(user_ids)
    known_users = known_users[known_users >= 0]
    for start in range(0, len(known_users), _BATCH_USER_COUNT):
        users = known_users[start : start + _BATCH_USER_COUNT]
        batch = histories[users]
        costs = -(score_users(users, batch) * trend + 1e-6 * popularity / popularity.max())
        costs[batch.nonzero()] = np.inf
        for user_id, row in zip(data.user_ids[users], costs, strict=True):
            top = np.argpartition(row, length - 1)[:length]
            top = top[np.argsort(row[top], kind="stable")]
            lists[user_id] = list(data.video_ids[top[np.isfinite(row[top])]])
    return lists


@dataclass(frozen=True)
class Baseline:
    fit: Callable[..., ScoreFunction]
    fit_grid: Grid  # arguments of `fit`
    list_grid: Grid  # arguments of `build_lists`, which need no new fit


_TREND_GRID: Grid = {"trend_exponent": (0, 0.25, 0.5, 1)}
_HISTORY_GRID: Grid = {"history_half_life": (3, 20, np.inf), **_TREND_GRID}
BASELINES = {
    "popularity": Baseline(fit_popularity, {}, {"popularity_half_life": (0.125, 0.5, 2, 8)}),
    "item-knn": Baseline(fit_item_knn, {"window": (5, 40)}, _HISTORY_GRID),
    "ease": Baseline(fit_ease, {"l2": (100, 1_000)}, _HISTORY_GRID),
    "als": Baseline(fit_als, {"factors": (32, 128), "alpha": (5, 30)}, _TREND_GRID),
}


def _expand_grid(grid: Grid) -> Iterator[Parameters]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


def tune_baseline(baseline: Baseline, validation: TemporalSplit, fixed: Parameters) -> tuple[Parameters, Parameters]:
    """The arguments of `fit` and of `build_lists` with the best NDCG@20 on a sample of the validation users."""
    data = Interactions(validation)
    user_ids = np.random.default_rng(0).permutation(list(validation.relevant))[:_VALIDATION_USER_COUNT].tolist()
    relevant = {user_id: validation.relevant[user_id] for user_id in user_ids}
    trials = []
    for fit_parameters in _expand_grid(baseline.fit_grid):
        score_users = baseline.fit(data, **fit_parameters)
        for list_parameters in _expand_grid(baseline.list_grid):
            lists = build_lists(data, score_users, user_ids, **fixed | list_parameters)
            trials.append((score_lists(lists, relevant).ndcg20.mean(), fit_parameters, fixed | list_parameters))
    return max(trials, key=lambda trial: trial[0])[1:]


def evaluate_baselines(
    names: Sequence[str], validation: TemporalSplit, tests: Sequence[TemporalSplit]
) -> Iterator[tuple[str, Parameters, list[pd.DataFrame]]]:
    """Each baseline's name, tuned parameters and per-user scores on each test split."""
    popularity = tune_baseline(BASELINES["popularity"], validation, {})
    for name in names:
        baseline, scores = BASELINES[name], []
        fit_parameters, list_parameters = (
            popularity if name == "popularity" else tune_baseline(baseline, validation, popularity[1])
        )
        for split in tests:
            data = Interactions(split)
            lists = build_lists(data, baseline.fit(data, **fit_parameters), list(split.relevant), **list_parameters)
            scores.append(score_lists(lists, split.relevant))
        yield name, fit_parameters | list_parameters, scores
