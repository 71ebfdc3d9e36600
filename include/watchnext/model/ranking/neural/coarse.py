"""The coarse stage: two towers cut each user's `candidates.shortlist_size` candidates down to the pool."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.neural.arrays import apply_in_chunks, get_named_leaves, replace_leaves
from watchnext.model.ranking.neural.tower_training import TowerTargets, train_towers
from watchnext.model.ranking.neural.towers import Bags, Towers, compute_start_scores
from watchnext.model.ranking.protocol import InsufficientDataError, Ranker, Scorer, TrainingData
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import rank_rows, reducing_kernel
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.serialization import from_bytes, to_bytes
from watchnext.numerics.types import Array
from watchnext.settings.neural import TwoTowerSettings

_MIN_EMBEDDING_USERS = 5  # behind an embedding on the user's side, so that none describes one person
_TRAINING_VIDEOS_PER_CANDIDATE = 3  # the towers train on the most often retrieved videos, this many times the recall


@dataclass(frozen=True)
class TwoTowerStage(Ranker):
    """Wraps the fine ranker, so that later stages need no change."""

    fine: Ranker
    settings: TwoTowerSettings
    recall_size: int
    towers: Towers
    vocabulary: Array  # sorted keys
    table: Array  # an embedding for each; none is all zeros

    @classmethod
    def fit_before(cls, data: TrainingData, fine: Ranker) -> tuple[Self, dict[str, Any]]:
        dataset, settings, recall_size = (
            data.load_dataset(),
            data.settings.two_tower,
            data.settings.candidates.shortlist_size,
        )
        start = dataset.cutoff - data.settings.horizon
        # Cascade training needs no labels, and so can use the latest pipeline, which was fitted on them.
        pipeline = data.load_pipeline(dataset.cutoff if settings.training == "cascade" else start)
        policy, max_users = pipeline.generator.eligibility.policy, -(-settings.max_pairs // recall_size)
        truth = GroundTruth.from_window(dataset, start, dataset.cutoff, policy, max_users)
        if not len(truth):
            raise InsufficientDataError("the coarse stage needs qualified watches in the horizon before the holdout")
        users, score = UserBatch.from_indices(dataset, truth.users, start), fine.create_scorer(pipeline)

        def score_recall(rows: Array) -> tuple[Array, Array]:
            batch = pipeline.create_batch(users.take(rows))
            recall = batch.retrieve_recall(recall_size)
            if settings.training == "watches":
                return recall, compute_start_scores(settings, batch, recall)
            return score(batch.with_pool(recall))

        batches = list(pipeline.split_batches(len(truth)))
        recall, fine_scores = map(np.concatenate, zip(*parallel_map(score_recall, batches), strict=True))
        counts = np.bincount(recall[recall >= 0])
        videos = np.argsort(-counts, kind="stable")[: _TRAINING_VIDEOS_PER_CANDIDATE * recall_size]
        videos = np.sort(videos[counts[videos] > 0]).astype(np.int32)
        column_of = np.full(len(dataset.videos) + 1, -1)
        column_of[videos] = np.arange(len(videos))
        fine_targets = np.full((len(truth), len(videos) + 1), -np.inf, np.float32)  # the last column takes the others
        fine_targets[np.arange(len(truth))[:, None], column_of[recall]] = fine_scores

        def score_start(rows: Array) -> Array:
            return compute_start_scores(
                settings, pipeline.create_batch(users.take(rows)), np.tile(videos, (len(rows), 1))
            )

        watched = truth.to_relevance_mask(np.tile(videos, (len(truth), 1)))
        targets = TowerTargets(np.concatenate(parallel_map(score_start, batches)), fine_targets[:, :-1], watched)
        user_bags, video_bags = Bags.from_users(pipeline, users), Bags.from_videos(pipeline, videos)
        keys = np.unique(user_bags.keys)
        shared = keys[np.bincount(user_bags.to_matrix(keys).indices, minlength=len(keys)) >= _MIN_EMBEDDING_USERS]
        vocabulary, rng = np.union1d(shared, video_bags.keys), np.random.default_rng(data.settings.seed)
        towers, table = train_towers(
            settings, user_bags.to_matrix(vocabulary), video_bags.to_matrix(vocabulary), targets, rng
        )
        is_nonzero = table.any(axis=1)
        summary = {"users": len(truth), "embeddings_trained": len(table), "embeddings_stored": int(is_nonzero.sum())}
        return cls(fine, settings, recall_size, towers, vocabulary[is_nonzero], table[is_nonzero]), summary

    def to_files(self) -> dict[str, bytes]:
        arrays = {"vocabulary": self.vocabulary, "table": self.table, "recall_size": np.array(self.recall_size)}
        arrays |= get_named_leaves(self.towers)
        return self.fine.to_files() | {
            "towers.json": self.settings.model_dump_json().encode(),
            "towers.npz": to_bytes(arrays),
        }

    @classmethod
    def load_before(cls, files: Mapping[str, bytes], fine: Ranker) -> Self:
        settings, arrays = TwoTowerSettings.model_validate_json(files["towers.json"]), from_bytes(files["towers.npz"])
        towers = replace_leaves(Towers(np.random.default_rng(0), settings), arrays)
        return cls(fine, settings, int(arrays["recall_size"]), towers, arrays["vocabulary"], arrays["table"])

    def create_pre_ranker(self, pipeline: FittedPipeline) -> Callable[[CandidateBatch], CandidateBatch]:
        eligible = pipeline.generator.by_popularity
        embeddings = Bags.from_videos(pipeline, eligible).to_matrix(self.vocabulary) @ self.table
        videos = np.zeros((len(pipeline.generator.eligibility.video_classes), self.settings.output_size), np.float32)
        videos[eligible] = apply_in_chunks(Towers.encode_videos, self.towers, embeddings).T

        def pre_rank(batch: CandidateBatch) -> CandidateBatch:
            recall = batch.retrieve_recall(self.recall_size)
            embeddings = Bags.from_users(pipeline, batch.users).to_matrix(self.vocabulary) @ self.table
            users = np.ascontiguousarray(apply_in_chunks(Towers.encode_users, self.towers, embeddings).T)
            scores = _score_pairs(users, videos, recall) + compute_start_scores(self.settings, batch, recall)
            return batch.with_pool(rank_rows(recall, scores, pipeline.generator.pool_size))

        return pre_rank

    def create_scorer(self, pipeline: FittedPipeline) -> Scorer:
        pre_rank, score = self.create_pre_ranker(pipeline), self.fine.create_scorer(pipeline)
        return lambda batch: score(pre_rank(batch))

    def decompose_scores(
        self, pipeline: FittedPipeline, batch: CandidateBatch, video_indices: Array
    ) -> dict[str, Array]:
        return self.fine.decompose_scores(pipeline, batch, video_indices)

    @property
    def heads(self) -> tuple[str, ...]:
        return self.fine.heads


@reducing_kernel
def _score_pairs(users: Array, videos: Array, video_indices: Array) -> Array:
    out = np.full(video_indices.shape, -np.inf, np.float32)
    for user in range(len(out)):
        for column, video in enumerate(video_indices[user]):
            if video >= 0:
                total = np.float32(0)
                for k in range(users.shape[1]):
                    total += users[user, k] * videos[video, k]
                out[user, column] = total
    return out
