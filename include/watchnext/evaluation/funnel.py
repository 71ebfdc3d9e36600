"""What each stage of a funnel with a coarse stage keeps of the next watches, and what it costs."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np

from watchnext.evaluation.holdout import Holdout
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.protocol import PreRankedModel
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.types import Array

_RECALL_BATCHES, _TIMED_BATCHES = 8, 2


def measure_stage_recall(
    holdout: Holdout, pipeline: FittedPipeline, ranker: PreRankedModel, recall_size: int
) -> dict[str, float]:
    """The mean share of a user's next watches among the coarse stage's input, and in the pool that it chooses."""
    pre_rank, users = ranker.create_pre_ranker(pipeline), holdout.users

    def measure_batch(rows: Array) -> Array:
        truth, batch = holdout.truth.take(rows), pipeline.create_batch(users.take(rows))
        stages = batch.retrieve_recall(recall_size), pre_rank(batch).pool, batch.merged[0]
        return np.array([truth.to_relevance_mask(videos).sum(axis=1) / truth.counts for videos in stages])

    batches = islice(pipeline.split_batches(len(users)), _RECALL_BATCHES)
    recalls = np.hstack(parallel_map(measure_batch, batches)).mean(axis=1).tolist()
    return dict(zip(("shortlist", "pool", "sources_pool"), recalls, strict=True))


def measure_stage_microseconds(
    holdout: Holdout, pipeline: FittedPipeline, ranker: PreRankedModel, recall_size: int
) -> dict[str, float]:
    """CPU time per user."""
    pre_rank, score, spent = ranker.create_pre_ranker(pipeline), ranker.fine.create_scorer(pipeline), Counter[str]()

    @contextmanager
    def time_stage(name: str) -> Iterator[None]:
        start = time.process_time_ns()
        yield
        spent[name] += time.process_time_ns() - start

    def run_batch(rows: Array) -> None:
        batch = pipeline.create_batch(holdout.users.take(rows))
        with time_stage("recall"):
            _ = batch.retrieve_recall(recall_size), batch.merged
        with time_stage("coarse"):
            batch = pre_rank(batch)
        with time_stage("fine"):
            scored = score(batch)
        with time_stage("rules"):
            pipeline.rules.build_lists(batch, *scored)

    batches = list(islice(pipeline.split_batches(len(holdout.truth)), _TIMED_BATCHES))
    run_batch(batches[0][:1])  # compiles
    spent.clear()
    for rows in batches:
        run_batch(rows)
    return {name: total / 1000 / sum(map(len, batches)) for name, total in spent.items()}
