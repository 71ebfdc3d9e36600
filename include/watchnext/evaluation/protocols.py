"""Three ways to split a log, to measure which context features help a factorization machine, and which users."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch, concatenate_ranges
from watchnext.errors import InputError
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.metrics import compute_ranking_metrics
from watchnext.model.retrieval.side_features import HALF_LIFE, FactorizationMachine
from watchnext.model.statistics import RECENT, VideoStatistics
from watchnext.numerics.kernels import hash_pairs, hash_to_uniform, sample
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.types import Array
from watchnext.records import Difference
from watchnext.settings.model import ModelSettings
from watchnext.settings.side_features import CONTEXT_LETTERS, ContextFeature

_K = 100
_COLD_SHARE = 0.2
_MAX_CASES, _MAX_VIDEOS, _BATCH_SIZE = 10_000, 30_000, 100


@dataclass(frozen=True)
class ProtocolSplit:
    training: Dataset
    popularity: Array  # per video: the baseline, and what scales the machine's scores
    half_life: float  # of a training example's weight, in seconds
    cases: GroundTruth  # a user may have several
    known_until: Array  # per case: its user's events before this index of the whole log are known


class FeatureSetResult(BaseModel, frozen=True):
    features: str
    recall100: float
    ndcg100: float
    relative_recall100: float | None  # as a multiple of popularity's, unless that is zero
    relative_ndcg100: float | None
    ndcg100_difference: Difference  # from popularity


class ProtocolReport(BaseModel, frozen=True):
    protocol: str
    cases: int
    videos: int
    results: list[FeatureSetResult]  # popularity comes first


def split_cold_start(dataset: Dataset, settings: ModelSettings) -> ProtocolSplit:
    """A fifth of the users are held out whole, so that only their attributes are known."""
    is_held_out = hash_to_uniform(dataset.users.hashes, settings.seed) < _COLD_SHARE
    truth = GroundTruth.from_window(dataset, int(dataset.events.ts.min()), dataset.cutoff, ExclusionPolicy())
    truth = truth.take(np.flatnonzero(is_held_out[truth.users]))
    return _create_split_without_decay(dataset, ~is_held_out[dataset.events.user], truth, dataset.starts[truth.users])


def split_offline(dataset: Dataset, settings: ModelSettings) -> ProtocolSplit:
    """The last watch of each user who has two. Training sees what others did later, which inflates every metric."""
    rows = _find_first_watches(dataset)
    users, first, counts = np.unique(dataset.events.user[rows], return_index=True, return_counts=True)
    users, last = users[counts > 1], rows[first + counts - 1][counts > 1]
    is_kept = np.ones(len(dataset.events), bool)
    is_kept[concatenate_ranges(last, dataset.starts[users + 1])] = False
    return _create_split_without_decay(dataset, is_kept, _create_single_watch_cases(dataset, last), last)


def split_instant(dataset: Dataset, settings: ModelSettings) -> ProtocolSplit:
    """Parameters stop at the start of the holdout. Each watch in it is predicted from all that its user did before."""
    training, rows = dataset.truncate(dataset.cutoff - settings.horizon), _find_first_watches(dataset)
    rows = rows[dataset.events.ts[rows] >= training.cutoff]
    popularity = VideoStatistics.compute(training, settings.horizon).watched[:, RECENT]
    return ProtocolSplit(
        training, popularity, HALF_LIFE * settings.horizon, _create_single_watch_cases(dataset, rows), rows
    )


PROTOCOLS: dict[str, Callable[[Dataset, ModelSettings], ProtocolSplit]] = {
    "cold-start": split_cold_start,
    "offline": split_offline,
    "instant": split_instant,
}


def run_protocol(
    dataset: Dataset, settings: ModelSettings, protocol: str, feature_sets: Sequence[tuple[ContextFeature, ...]]
) -> ProtocolReport:
    split = PROTOCOLS[protocol](dataset, settings)
    if not (len(split.cases) and split.training.events.qualified.any()):
        raise InputError(
            f"The {protocol} protocol leaves no qualified watches to {'train' if len(split.cases) else 'test'} on. "
            "Give a later day, a longer log, or for instant another horizon_days."
        )
    hashes = hash_pairs(
        dataset.users.hashes[split.cases.users], dataset.videos.hashes[split.cases.videos[split.cases.starts[:-1]]]
    )
    sampled = sample(np.arange(len(hashes)), hashes, _MAX_CASES, settings.seed)
    split = replace(split, cases=split.cases.take(sampled), known_until=split.known_until[sampled])
    videos = np.sort(np.argsort(-split.popularity, kind="stable")[:_MAX_VIDEOS])
    popularity = split.popularity[videos].astype(np.float32)

    def evaluate_feature_set(kinds: tuple[ContextFeature, ...]) -> tuple[Array, Array]:
        variant = settings.model_copy(update={"fm": settings.fm.model_copy(update={"context_features": kinds})})
        fitted, vectors = FactorizationMachine.train(split.training, variant, split.half_life, videos, popularity)
        return _compute_case_metrics(dataset, split, videos, lambda users: fitted.encode_users(users) @ vectors.T)

    metrics = [
        _compute_case_metrics(dataset, split, videos, lambda _: popularity),
        *parallel_map(evaluate_feature_set, feature_sets),
    ]
    letters = {kind: letter for letter, kind in CONTEXT_LETTERS.items()}
    names = ["popularity", *("+".join(letters[kind] for kind in kinds) or "none" for kinds in feature_sets)]
    base_ndcg, base_recall = metrics[0]
    results = [
        FeatureSetResult(
            features=name,
            recall100=recall.mean(),
            ndcg100=ndcg.mean(),
            relative_recall100=recall.mean() / base_recall.mean() if base_recall.any() else None,
            relative_ndcg100=ndcg.mean() / base_ndcg.mean() if base_ndcg.any() else None,
            ndcg100_difference=compute_paired_difference(ndcg - base_ndcg, split.cases.users),
        )
        for name, (ndcg, recall) in zip(names, metrics, strict=True)
    ]
    return ProtocolReport(protocol=protocol, cases=len(sampled), videos=len(videos), results=results)


def _compute_case_metrics(
    dataset: Dataset, split: ProtocolSplit, videos: Array, score: Callable[[UserBatch], Array]
) -> tuple[Array, Array]:
    """NDCG and recall per case, among all the `videos` that its user has not seen."""
    column_of = np.full(len(dataset.videos), -1)
    column_of[videos] = np.arange(len(videos))
    parts = []
    for rows in np.array_split(np.arange(len(split.cases)), -(-len(split.cases) // _BATCH_SIZE)):
        cases = split.cases.take(rows)
        users = UserBatch.from_indices(dataset, cases.users)
        known_counts = split.known_until[rows] - dataset.starts[cases.users]
        users = users.filter_events(np.arange(len(users.events)) < (users.starts[:-1] + known_counts)[users.rows])
        scores = np.full((len(rows), len(videos) + 1), -np.inf, np.float32)  # the last column takes the index -1
        scores[:, :-1] = score(users)
        scores[users.rows, column_of[users.events.video]] = -np.inf
        parts.append(
            compute_ranking_metrics(
                scores, cases.to_relevance_mask(np.tile(np.append(videos, -1), (len(rows), 1))), cases.counts, _K
            )
        )
    ndcg, recall = np.hstack(parts)
    return ndcg, recall


def _find_first_watches(dataset: Dataset) -> Array:
    """Indices of the qualified watches of videos that the user had not seen, since no others are ever listed."""
    pairs = dataset.events.user.astype(np.int64) * len(dataset.videos) + dataset.events.video
    first = np.sort(np.unique(pairs, return_index=True)[1])
    return first[dataset.events.qualified[first]]


def _create_single_watch_cases(dataset: Dataset, rows: Array) -> GroundTruth:
    return GroundTruth(dataset.events.user[rows], np.arange(len(rows) + 1), dataset.events.video[rows])


def _create_split_without_decay(
    dataset: Dataset, is_kept: Array, cases: GroundTruth, known_until: Array
) -> ProtocolSplit:
    """The cases are spread over the whole log, so old and new watches have equal weight."""
    events = dataset.events.take(np.flatnonzero(is_kept))
    popularity = np.bincount(events.video[events.qualified], minlength=len(dataset.videos))
    return ProtocolSplit(replace(dataset, events=events), popularity, np.inf, cases, known_until)
