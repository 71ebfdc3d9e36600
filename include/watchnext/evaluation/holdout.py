"""Measures rankers against what users watched in the last horizon of the log."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from propcache.api import cached_property

from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.metrics import compute_graded_metrics
from watchnext.model.objective import weigh_ground_truth
from watchnext.model.postprocessing.rules import ListRules
from watchnext.model.ranking.protocol import Scorer
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.types import Array
from watchnext.records import Difference, Metrics
from watchnext.settings.model import ModelSettings

RARE_BELOW = 5  # events
MAX_USERS = 15_000  # their paired interval is already a fraction of the gate's noise floor
_NICHE_SHARE = 0.25  # of the regular users: those whose history is most in the tail
_SEGMENT_BITS = {"all": 7, "cold": 1, "rare": 2, "regular": 4, "niche": 8}


@dataclass(frozen=True)
class PerUserMetrics:
    """One system's results, a row per user of the holdout."""

    ndcg20: Array
    ndcg100: Array
    recall100: Array
    optimistic_ndcg20: Array  # if each tied video counted as the first of its ties
    tied_share: Array  # of the user's 20 best scores
    top20: Array  # videos, with a series as its first episode; padded with -1
    tail_hits: Array  # relevant tail videos in the top 100
    listed_segments: Array  # per video: the _SEGMENT_BITS of the users whose lists hold it


@dataclass(frozen=True)
class Holdout:
    dataset: Dataset
    start: int
    truth: GroundTruth

    @classmethod
    def create(cls, dataset: Dataset, settings: ModelSettings, max_users: int = MAX_USERS) -> "Holdout":
        start, policy = dataset.cutoff - settings.horizon, ExclusionPolicy.from_settings(dataset, settings.rules)
        truth = GroundTruth.from_window(dataset, start, dataset.cutoff, policy, max_users)
        return cls(dataset, start, weigh_ground_truth(truth, dataset, start, settings.objective))

    @cached_property
    def users(self) -> UserBatch:
        """As they were known when the holdout began."""
        return UserBatch.from_indices(self.dataset, self.truth.users, self.start)

    @cached_property
    def is_tail(self) -> Array:
        """Per video: outside the most watched videos that make up half of these users' earlier events."""
        counts = np.bincount(self.users.events.video, minlength=len(self.dataset.videos))
        descending = -np.sort(-counts)
        return counts < descending[np.searchsorted(np.cumsum(descending), counts.sum() / 2)]

    @cached_property
    def segment_bits(self) -> Array:
        counts = self.users.counts
        bits, regular = 1 << np.digitize(counts, [1, RARE_BELOW]), np.flatnonzero(counts >= RARE_BELOW)
        tail_shares = self.users.sum_per_user(self.is_tail[self.users.events.video])[regular] / counts[regular]
        bits[regular[np.argsort(-tail_shares, kind="stable")[: int(_NICHE_SHARE * len(regular))]]] |= _SEGMENT_BITS[
            "niche"
        ]
        return bits.astype(np.uint8)

    @cached_property
    def segments(self) -> dict[str, Array]:
        rows = {name: np.flatnonzero(self.segment_bits & bits) for name, bits in _SEGMENT_BITS.items()}
        return {name: members for name, members in rows.items() if len(members)}

    def evaluate(self, pipeline: FittedPipeline, scorer: Scorer) -> PerUserMetrics:
        return self.evaluate_all(pipeline, {"": scorer})[""]

    def evaluate_all(self, pipeline: FittedPipeline, scorers: Mapping[str, Scorer]) -> dict[str, PerUserMetrics]:
        """In one pass, so that the scorers share each batch's histories, candidates and retriever scores."""
        users, is_tail = self.users, self.is_tail

        def evaluate_batch(rows: Array) -> list[tuple[Array, ...]]:
            truth, batch = self.truth.take(rows), pipeline.create_batch(users.take(rows))
            return [_measure_scorer(scorer, batch, pipeline.rules, truth, is_tail) for scorer in scorers.values()]

        batches = parallel_map(evaluate_batch, pipeline.split_batches(len(self.truth)))
        return {name: self._concatenate([batch[index] for batch in batches]) for index, name in enumerate(scorers)}

    def _concatenate(self, batches: list[tuple[Array, ...]]) -> PerUserMetrics:
        ndcg20, ndcg100, recall100, optimistic, tied_share, tail_hits, lists = map(
            np.concatenate, zip(*batches, strict=True)
        )
        listed = self._find_listed_segments(lists)
        return PerUserMetrics(ndcg20, ndcg100, recall100, optimistic, tied_share, lists[:, :20], tail_hits, listed)

    def evaluate_lists(self, lists: Array) -> PerUserMetrics:
        """For finished lists, a row per user. An entry of -1 is a miss that keeps its rank."""
        lists = self.truth.map_to_series(lists)
        in_list, scores = self.truth.to_relevance_mask(lists), compute_position_scores(np.ones(lists.shape, bool))
        ndcg20, ndcg100, recall100, _ = _compute_metrics(scores, lists, self.truth)
        tail_hits = (in_list & self.is_tail[lists])[:, :100].sum(axis=1)
        listed = self._find_listed_segments(lists)
        return PerUserMetrics(
            ndcg20, ndcg100, recall100, ndcg20, np.zeros(len(lists)), lists[:, :20], tail_hits, listed
        )

    def _find_listed_segments(self, lists: Array) -> Array:
        listed = np.zeros(len(self.dataset.videos) + 1, np.uint8)  # the last cell takes the padding
        for bit in (1, 2, 4, 8):
            listed[lists[self.segment_bits & bit > 0]] |= bit
        return listed[:-1]

    def summarize(self, results: PerUserMetrics, catalogue_size: int) -> dict[str, Metrics]:
        tail_counts = np.add.reduceat(self.is_tail[self.truth.videos].astype(int), self.truth.starts[:-1])
        return {
            segment: Metrics(
                users=len(rows),
                ndcg20=results.ndcg20[rows].mean(),
                ndcg100=results.ndcg100[rows].mean(),
                recall100=results.recall100[rows].mean(),
                catalogue_coverage=np.count_nonzero(results.listed_segments & _SEGMENT_BITS[segment])
                / max(catalogue_size, 1),
                tail_recall100=results.tail_hits[rows].sum() / max(tail_counts[rows].sum(), 1),
                top10_concentration=_compute_concentration(results.top20[rows, :10]),
            )
            for segment, rows in self.segments.items()
        }

    def compare(self, model: PerUserMetrics, baseline: PerUserMetrics) -> dict[str, Difference]:
        return {
            segment: compute_paired_difference((model.ndcg20 - baseline.ndcg20)[rows])
            for segment, rows in self.segments.items()
        }


def _measure_scorer(
    scorer: Scorer, batch: CandidateBatch, rules: ListRules, truth: GroundTruth, is_tail: Array
) -> tuple[Array, ...]:
    videos, scores = scorer(batch)
    lists = truth.map_to_series(rules.build_lists(batch, videos, scores))
    best = -np.sort(-scores, axis=1)[:, :21]
    is_same = np.pad((best[:, 1:] == best[:, :-1]) & np.isfinite(best[:, 1:]), ((0, 0), (1, 1)))
    in_list = truth.to_relevance_mask(lists)
    by_score = _compute_metrics(scores, videos, truth)
    by_list = _compute_metrics(compute_position_scores(lists >= 0), lists, truth)
    # Exploration and a short list change the metrics at 100. `is_active` covers exploration in the top 20.
    if rules.exploration or rules.size < 100:
        by_score[1:3] = by_list[1:3]
    # Scores let ties share credit, but describe a list only if no rule or filler has changed it.
    has_no_filler = np.isfinite(scores).sum(axis=1) >= (lists >= 0).sum(axis=1)
    follows_scores = has_no_filler & (not rules.is_active) & (rules.size >= 20)
    tied_share = (is_same[:, 1:] | is_same[:, :-1])[:, :20].mean(axis=1)
    tail_hits = (in_list & is_tail[lists])[:, :100].sum(axis=1)
    return *np.where(follows_scores, by_score, by_list), tied_share, tail_hits, lists


def compute_position_scores(is_ranked: Array) -> Array:
    """Scores that keep each row's order, with -inf where `is_ranked` is false."""
    return np.where(is_ranked, -np.arange(is_ranked.shape[1], dtype=np.float32), np.float32(-np.inf))


def _compute_metrics(scores: Array, videos: Array, truth: GroundTruth) -> Array:
    """The first four fields of PerUserMetrics × users."""
    gains = truth.to_gains(videos)
    ndcg20 = compute_graded_metrics(scores, gains, truth, 20)[0]
    optimistic = compute_graded_metrics(scores, gains, truth, 20, optimistic=True)[0]
    return np.array([ndcg20, *compute_graded_metrics(scores, gains, truth, 100), optimistic])


def _compute_concentration(top10: Array) -> float:
    """The share of all top-10 positions that the 10 most listed videos take."""
    counts = np.bincount(top10[top10 >= 0])
    return float(np.sort(counts)[-10:].sum() / max(counts.sum(), 1))
