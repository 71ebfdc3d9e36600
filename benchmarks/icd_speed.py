"""Times iCD beside implicit's ALS, to the same holdout quality, on one loss, from one start and on all cores.
First times a sweep of each iCD solver as users, videos and watches all grow tenfold.

Usage: python -m benchmarks.icd_speed [--source build/load] [--day 2024-02-26] [--horizon-days 3]
"""

import argparse
import time
from collections.abc import Callable
from datetime import date
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

from benchmarks.experiment_errors import export_dataset
from watchnext.dataset.exclusion import ExclusionPolicy
from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import DAY, Dataset
from watchnext.model.metrics import compute_ranking_metrics
from watchnext.model.retrieval.factorization import icd
from watchnext.model.retrieval.factorization.fitting import SOLVERS
from watchnext.model.retrieval.factorization.machine import create_initial_vectors
from watchnext.model.retrieval.factorization.sparse_features import SparseFeatures, build_video_features
from watchnext.numerics.kernels import sample
from watchnext.numerics.parallel import get_cpu_count
from watchnext.numerics.types import Array

FACTORS, CONFIDENCE, REGULARIZATION, SWEEPS, MEASURED_USERS = 32, 10.0, 50.0, 10, 10_000
SHARE_OF_BEST, GROWTH_USERS = 0.99, 40_000


class Point(NamedTuple):
    sweep: int
    seconds: float
    cpu_seconds: float
    ndcg: float


class Curve:
    """Quality against time. The clocks are paused while quality is measured."""

    def __init__(self, compute_ndcg: Callable[[Array, Array], float]) -> None:
        self.compute_ndcg, self.spent, self.since = compute_ndcg, np.zeros(2), self.read_clocks()
        self.points: list[Point] = []

    @staticmethod
    def read_clocks() -> Array:
        return np.array([time.perf_counter(), time.process_time()])

    def record(self, users: Array, videos: Array) -> None:
        self.spent += self.read_clocks() - self.since
        self.points.append(Point(len(self.points) + 1, self.spent[0], self.spent[1], self.compute_ndcg(users, videos)))
        self.since = self.read_clocks()


def split_holdout(dataset: Dataset, start: int) -> tuple[sp.csr_matrix, Callable[[Array, Array], float]]:
    """The watches before `start` of the users who have any, and the NDCG@20 of vectors on their later ones."""
    events, width = dataset.truncate(start).events, len(dataset.videos)
    seen = sp.csr_matrix((np.ones(len(events), bool), (events.user, events.video)), (len(dataset.users), width))
    watches = events.take(np.flatnonzero(events.qualified))
    known, rows = np.unique(watches.user, return_inverse=True)
    watched = sp.csr_matrix((np.ones(len(rows), bool), (rows, watches.video)), (len(known), width))
    truth = GroundTruth.from_window(dataset, start, dataset.cutoff, ExclusionPolicy())
    truth = truth.take(
        sample(np.flatnonzero(np.isin(truth.users, known)), dataset.users.hashes[truth.users], MEASURED_USERS, 0)
    )
    relevant, excluded = (
        truth.to_relevance_mask(np.tile(np.arange(width), (len(truth), 1))),
        seen[truth.users].nonzero(),
    )

    def compute_ndcg(users: Array, videos: Array) -> float:
        scores = users[np.searchsorted(known, truth.users)] @ videos.T
        scores[excluded] = -np.inf
        return float(compute_ranking_metrics(scores, relevant, truth.counts, 20)[0].mean())

    return watched.astype(np.float32), compute_ndcg


def print_scaling(watched: sp.csr_matrix, features: SparseFeatures, start: Array) -> None:
    """Ten copies of a sample, side by side, have ten times its watches and a hundred times its pairs."""
    small = CONFIDENCE * watched[:GROWTH_USERS]
    large = sp.block_diag([small] * 10, "csr")
    rows = np.concatenate([features.rows + copy * features.size for copy in range(10)])
    repeated = SparseFeatures(10 * features.size, rows, np.tile(features.keys, 10), np.tile(features.values, 10))
    for solver in ("icd", "icd_fm"):
        seconds = []
        # The first run compiles.
        for matrix, get_features, videos in [(small, lambda: features, start)] * 2 + [
            (large, lambda: repeated, np.tile(start, (10, 1)))
        ]:
            users = np.zeros((matrix.shape[0], FACTORS), np.float32)
            start_time = time.process_time()
            SOLVERS[solver](matrix, get_features, users, videos.copy(), REGULARIZATION, 3)
            seconds.append(time.process_time() - start_time)
        print(f"{solver}: ten times the users and videos take {seconds[2] / seconds[1]:.1f} times the CPU seconds.")


def main(source: str, day: date, horizon_days: int) -> None:
    dataset = export_dataset(source, day)
    watched, compute_ndcg = split_holdout(dataset, dataset.cutoff - horizon_days * DAY)
    start = create_initial_vectors(dataset.videos.hashes, FACTORS, 0)
    print(f"{watched.shape[0]:,} users, {watched.nnz:,} watched pairs, {FACTORS} factors, {get_cpu_count()} cores")
    print_scaling(
        watched, build_video_features(dataset.videos, np.arange(len(dataset.videos)), ("tags", "uploader")), start
    )

    confidences, vectors = CONFIDENCE * watched, (np.zeros((watched.shape[0], FACTORS), np.float32), start)
    icd_curve = Curve(compute_ndcg)
    for _ in range(SWEEPS):
        vectors = icd.run_sweeps(confidences, *vectors, REGULARIZATION, 1)
        icd_curve.record(*vectors)

    als_curve = Curve(compute_ndcg)
    model = AlternatingLeastSquares(FACTORS, REGULARIZATION, CONFIDENCE, iterations=SWEEPS, num_threads=get_cpu_count())
    model.user_factors, model.item_factors = np.zeros((watched.shape[0], FACTORS), np.float32), start.copy()
    model.fit(watched, False, lambda *_: als_curve.record(model.user_factors, model.item_factors))

    print("sweep  implicit: seconds, NDCG@20  iCD: seconds, NDCG@20")
    for a, b in zip(als_curve.points, icd_curve.points, strict=True):
        print(f"{a.sweep:5} {a.seconds:17.2f} {a.ndcg:9.4f} {b.seconds:12.2f} {b.ndcg:9.4f}")
    target = SHARE_OF_BEST * max(point.ndcg for point in als_curve.points)
    slow, fast = (
        next((point for point in curve.points if point.ndcg >= target), None) for curve in (als_curve, icd_curve)
    )
    if not (slow and fast):
        raise SystemExit(f"iCD did not reach NDCG@20 {target:.4f}.")
    print(
        f"To NDCG@20 {target:.4f}, {SHARE_OF_BEST:.0%} of implicit's best: implicit {slow.seconds:.2f} s "
        f"({slow.sweep} sweeps), iCD {fast.seconds:.2f} s ({fast.sweep}). iCD is {slow.seconds / fast.seconds:.1f} "
        f"times as fast, and {slow.cpu_seconds / fast.cpu_seconds:.1f} times in CPU seconds."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="build/load")
    parser.add_argument("--day", type=date.fromisoformat, default="2024-02-26")
    parser.add_argument("--horizon-days", type=int, default=3)
    with threadpool_limits(1, "blas"):
        main(**vars(parser.parse_args()))
