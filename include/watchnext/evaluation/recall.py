"""The ceiling of any ranker: what each retriever, and their merged pool, holds of users' next watches."""

from collections import Counter
from typing import Any

import numpy as np

from watchnext.evaluation.holdout import Holdout, compute_position_scores
from watchnext.model.fitted_pipeline import BASELINES, FittedPipeline
from watchnext.model.metrics import compute_graded_metrics
from watchnext.model.ranking.protocol import ScoredCandidates, Scorer
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import find_in_rows, sample
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.scratch import get_index_scratch
from watchnext.numerics.types import Array

_MAX_USERS = 4000


def create_retriever_scorer(name: str) -> Scorer:
    """Lists one retriever's results in its own order. The list rules add popular videos where it has too few."""

    def score(batch: CandidateBatch) -> ScoredCandidates:
        videos = batch.generator.retrievers[name].retrieve(batch.query, batch.generator.pool_size)
        return _score_by_position(batch, videos)

    return score


def measure_recall(holdout: Holdout, pipeline: FittedPipeline) -> dict[str, Any]:
    """Fields of `Evaluation`, on a sample of the holdout's users. `shortlist` is the union of all proposals.

    A random pool's recall is its expected value.
    """
    generator, users = pipeline.generator, holdout.users
    members = sample(np.arange(len(users)), users.hashes, _MAX_USERS, holdout.start)

    def measure_batch(rows: Array) -> Counter[tuple[str, str]]:
        truth, batch = holdout.truth.take(members[rows]), pipeline.create_batch(users.take(members[rows]))
        union = np.sort(np.hstack(list(batch.proposals.values())), axis=1)
        union = np.where(np.diff(union, axis=1, prepend=-1) > 0, union, np.int32(-1))
        popular = generator.retrievers[BASELINES["popularity"]].retrieve(batch.query, generator.pool_size)
        sums: dict[tuple[str, str], Any] = {
            ("size", "pool"): (batch.pool >= 0).sum(),
            ("size", "shortlist"): (union >= 0).sum(),
        }
        for name, videos in {
            **batch.proposals,
            "shortlist": union,
            "pool": batch.pool,
            "popularity_pool": popular,
        }.items():
            sums["recall", name] = (truth.to_relevance_mask(videos).sum(axis=1) / truth.counts).sum()
        for name, videos in batch.proposals.items():
            sums["size", name] = find_in_rows(videos, batch.pool, get_index_scratch(users.video_count)).sum()
            lists = pipeline.rules.build_lists(batch, *_score_by_position(batch, videos))
            scores = compute_position_scores(lists >= 0)
            sums["ndcg", name] = compute_graded_metrics(scores, truth.to_gains(lists), truth, 20)[0].sum()
        chances = np.minimum(generator.pool_size / np.maximum(len(generator.by_popularity) - batch.users.counts, 1), 1)
        drawable = np.add.reduceat(
            (generator.eligibility.video_classes[truth.videos] > 0).astype(int), truth.starts[:-1]
        )
        sums["recall", "random_pool"] = (chances * drawable / truth.counts).sum()
        return Counter(sums)

    totals: Counter[tuple[str, str]] = Counter()
    for part in parallel_map(measure_batch, pipeline.split_batches(len(members))):
        totals.update(part)
    pool_size = min(generator.pool_size, len(generator.by_popularity))
    return {
        "coverage": {name: float(total / len(members)) for (kind, name), total in totals.items() if kind == "recall"},
        "pool_share": {name: float(totals["size", name] / max(totals["size", "pool"], 1)) for name in generator.quotas},
        "retriever_ndcg20": {name: float(totals["ndcg", name] / len(members)) for name in generator.quotas},
        "funnel": {
            "catalogue": len(generator.by_popularity),
            "shortlist": max(round(totals["size", "shortlist"] / len(members)), pool_size),
            "pool": pool_size,
            "top 20": min(pool_size, 20),
        },
    }


def _score_by_position(batch: CandidateBatch, videos: Array) -> ScoredCandidates:
    is_allowed = batch.query.eligibility.compute_mask(videos)
    return ScoredCandidates(np.where(is_allowed, videos, np.int32(-1)), compute_position_scores(is_allowed))
