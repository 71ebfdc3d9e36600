"""How much of the fine ranker's top 20 each cut of the recall keeps, what the towers cost, and their size.

The cuts are measured at the end of the day, a horizon after the latest event that the towers learned from.

Usage: python -m benchmarks.coarse_stage SOURCE DAY [--set KEY=VALUE]... [--default-only]
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.neural_ablation import PreparedDay, create_day_parser
from watchnext.dataset.user_batch import UserBatch
from watchnext.evaluation.paired import compute_paired_difference
from watchnext.model.ranking.choices import get_ranker_class
from watchnext.model.ranking.neural.coarse import TwoTowerStage
from watchnext.model.ranking.neural.tower_training import TOP_COUNT
from watchnext.model.ranking.protocol import Ranker
from watchnext.numerics.kernels import rank_rows, sample
from watchnext.numerics.types import Array

USER_COUNT = 1000
DENSE = "sparsity=0"
VARIANTS = [
    [f"start={start}", other]
    for start in ("prior", "popularity")
    for other in ("training=cascade", "training=distillation", "training=watches", DENSE)
]


def measure_cpu_seconds(work: Callable[[], object]) -> float:
    def measure_once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(measure_once() for _ in range(3))


def main(day: PreparedDay, variants: list[list[str]]) -> None:
    dataset, pipeline, recall_size = day.holdout.dataset, day.serving, day.settings.candidates.shortlist_size
    fine, _ = get_ranker_class(day.settings.ranker).fit(day.training_data)
    users = UserBatch.from_indices(dataset, sample(np.arange(len(dataset.users)), dataset.users.hashes, USER_COUNT, 1))
    batch, scorer, pool_size = pipeline.create_batch(users), fine.create_scorer(pipeline), pipeline.generator.pool_size
    recall = batch.retrieve_recall(recall_size)
    top = rank_rows(*scorer(batch.with_pool(recall)), TOP_COUNT)

    def format_recall(pool: Array) -> str:
        return f"keeps {(top[:, :, None] == pool[:, None]).any(axis=2)[top >= 0].mean():.2%}"

    def evaluate(ranker: Ranker) -> Array:
        return day.holdout.evaluate(day.pipeline, ranker.create_scorer(day.pipeline)).ndcg20

    print(f"{day.settings.ranker}'s top {TOP_COUNT} of {recall_size}, cut to {pool_size}, for {len(users)} users")
    for name in ("popular_recent", "exposure"):
        scores = np.where(recall >= 0, batch.score(name, recall), np.float32(-np.inf))
        print(f"cut by {name}: {format_recall(rank_rows(recall, scores, pool_size))}")
    base_ndcg = evaluate(fine)
    print(f"the merged pool: {format_recall(batch.pool)}, holdout NDCG@20 {base_ndcg.mean():.4f}")
    # The batch has cached its candidates, so neither stage's cost includes retrieval.
    fine_cost = measure_cpu_seconds(partial(scorer, batch.with_pool(batch.pool.copy()))) / pool_size
    for variant in variants:
        data = day.get_training_data(*(f"two_tower.{setting}" for setting in variant))
        stage, summary = TwoTowerStage.fit_before(data, fine)
        pre_rank, gap = stage.create_pre_ranker(pipeline), compute_paired_difference(evaluate(stage) - base_ndcg)
        cost = measure_cpu_seconds(partial(pre_rank, batch)) / recall_size
        print(
            f"{' '.join(variant) or 'towers'}: {format_recall(pre_rank(batch).pool)}, NDCG@20 {gap.mean:+.4f} "
            f"[{gap.low:+.4f}, {gap.high:+.4f}], {summary['embeddings_stored']:,} of "
            f"{summary['embeddings_trained']:,} embeddings, {len(stage.to_files()['towers.npz']) / 1000:.0f} kB, "
            f"{cost / fine_cost:.3f} of the fine ranker's cost per pair"
        )


if __name__ == "__main__":
    parser = create_day_parser(__doc__)
    parser.add_argument("--default-only", action="store_true", help="Train only the towers that the settings give.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        day = PreparedDay.prepare(arguments.source, arguments.day, ["coarse=two_tower", *arguments.set], home)
        main(day, [[]] if arguments.default_only else VARIANTS)
