"""Labelled rows for a ranker: features as they were at a cutoff, labels from the horizon after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from watchnext.dataset.ground_truth import GroundTruth
from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch, concatenate_ranges
from watchnext.model.features.columns import build_feature_matrix
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.numerics.kernels import hash_pairs, hash_to_uniform, rank_rows
from watchnext.numerics.types import Array
from watchnext.settings.model import ModelSettings

_VALIDATION_SHARE = 0.12  # of users, the same ones in every window, who are kept out of training to stop it
_POPULARITY_SHARES = {"uniform": 0, "popularity": 1, "mixed": 0.5}  # of the negatives, by `training.negatives`


@dataclass(frozen=True)
class RowGroups:
    """Groups of consecutive rows, one group per user and cutoff."""

    features: Array
    labels: Array
    sizes: Array
    totals: Array  # each group's relevant videos, including those outside its rows

    @classmethod
    def concatenate(cls, parts: Sequence["RowGroups"]) -> "RowGroups":
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__annotations__))

    def subsample(self, group_count: int) -> "RowGroups":
        """At most `group_count` groups, evenly spread, so that every label window has its share."""
        kept = np.arange(0, len(self.sizes), max(-(-len(self.sizes) // group_count), 1))
        stops = np.cumsum(self.sizes)[kept]
        rows = concatenate_ranges(stops - self.sizes[kept], stops)
        return RowGroups(self.features[rows], self.labels[rows], self.sizes[kept], self.totals[kept])

    def pad(self, values: Array, padding: float) -> Array:
        """A value per row as groups × the largest size."""
        out = np.full((len(self.sizes), self.sizes.max(initial=0)), padding, values.dtype)
        out[np.arange(out.shape[1]) < self.sizes[:, None]] = values
        return out


@dataclass(frozen=True)
class TrainingRows:
    names: Array
    categorical: Array
    personal: Array  # false for a feature of the video alone
    windows: Array  # the start and end of each label window
    train: RowGroups  # sampled negatives; groups without a positive teach nothing and are left out
    validation: RowGroups  # whole pools of other users

    @classmethod
    def concatenate(cls, parts: Sequence["TrainingRows"]) -> "TrainingRows":
        """A feature that exists at only some cutoffs, such as one of a new column, is missing at the others."""
        flags = {
            name: tuple(row)
            for part in parts
            for name, *row in zip(part.names.tolist(), part.categorical, part.personal, strict=True)
        }
        names, (categorical, personal) = list(flags), np.array([*flags.values()], bool).reshape(-1, 2).T
        aligned = [part.select_features(names) for part in parts]
        train, validation = (RowGroups.concatenate(groups) for groups in zip(*aligned, strict=True))
        windows = np.concatenate([part.windows for part in parts])
        return cls(np.array(names, str), categorical.copy(), personal.copy(), windows, train, validation)

    def select_features(self, names: list[str]) -> tuple[RowGroups, RowGroups]:
        """`train` and `validation` with the columns `names`, NaN for those that these rows lack."""
        own = self.names.tolist()
        if own == names:
            return self.train, self.validation
        columns = [own.index(name) if name in own else len(own) for name in names]

        def select(groups: RowGroups) -> RowGroups:
            padded = np.pad(groups.features, ((0, 0), (0, 1)), constant_values=np.nan)
            return replace(groups, features=np.ascontiguousarray(padded[:, columns]))

        return select(self.train), select(self.validation)


def is_validation_user(user_hashes: Array, settings: ModelSettings) -> Array:
    return hash_to_uniform(user_hashes, settings.seed + 2**32) < _VALIDATION_SHARE


def build_training_rows(
    pipeline: FittedPipeline, dataset: Dataset, settings: ModelSettings, max_users: int
) -> TrainingRows:
    """`dataset` must reach a horizon past the pipeline's cutoff; features see only what came before that cutoff."""
    start, end = pipeline.cutoff, pipeline.cutoff + settings.horizon
    truth = GroundTruth.from_window(dataset, start, end, pipeline.generator.eligibility.policy, max_users)
    users, anonymous = (
        UserBatch.from_indices(dataset, truth.users, start),
        pipeline.create_batch(UserBatch.create_anonymous(dataset)),
    )
    columns = pipeline.extract_features(anonymous, anonymous.pool)
    empty = RowGroups(np.empty((0, len(columns)), np.float32), np.empty(0, bool), *np.empty((2, 0), np.int64))
    train, validation = [empty], [empty]
    for rows in pipeline.split_batches(len(truth)):
        part, batch = truth.take(rows), pipeline.create_batch(users.take(rows))
        is_validation = is_validation_user(batch.users.hashes, settings)
        videos = np.where(
            is_validation[:, None], batch.pool, _sample_videos(batch, part, dataset.videos.hashes, settings)
        )
        labels, features = part.to_relevance_mask(videos), pipeline.extract_features(batch, videos)
        for groups, is_member in ((train, ~is_validation & labels.any(axis=1)), (validation, is_validation)):
            mask = (videos >= 0) & is_member[:, None]
            matrix = build_feature_matrix(features, list(columns), videos, mask)
            groups.append(RowGroups(matrix, labels[mask], mask.sum(axis=1)[is_member], part.counts[is_member]))
    return TrainingRows(
        np.array(list(columns), str),
        np.array([column.categorical for column in columns.values()]),
        np.array([column.level != "video" for column in columns.values()]),
        np.array([[start, end]]),
        RowGroups.concatenate(train),
        RowGroups.concatenate(validation),
    )


def _sample_videos(batch: CandidateBatch, truth: GroundTruth, video_hashes: Array, settings: ModelSettings) -> Array:
    """Each user's positives and a draw of negatives, in random order, since LightGBM breaks ties by row order."""
    videos, width, user_hashes = batch.pool, batch.pool.shape[1], batch.users.hashes[:, None]
    if settings.training.negatives != "pool":
        videos = _draw_from_catalogue(batch, truth, settings)
    is_positive = truth.to_relevance_mask(videos)
    keys = np.where(
        videos >= 0,
        is_positive + hash_to_uniform(hash_pairs(user_hashes, video_hashes[videos]), settings.seed),
        -np.inf,
    )
    drawn = rank_rows(videos, keys.astype(np.float32), width)
    row_counts = is_positive.sum(axis=1, keepdims=True) * (1 + settings.training.negatives_per_positive)
    drawn[np.arange(width) >= row_counts] = -1
    keys = np.where(
        drawn >= 0, hash_to_uniform(hash_pairs(user_hashes, video_hashes[drawn]), settings.seed + 1), -np.inf
    )
    return rank_rows(drawn, keys.astype(np.float32), width)


def _draw_from_catalogue(batch: CandidateBatch, truth: GroundTruth, settings: ModelSettings) -> Array:
    """Users × some distinct eligible videos: the positives, and negatives from outside the pool as well."""
    eligible, width = batch.generator.by_popularity, batch.pool.shape[1]
    popularity = batch.generator.retrievers["popular_recent"].scores[eligible].astype(float) + 1e-9
    share = _POPULARITY_SHARES[settings.training.negatives]
    cumulative = np.cumsum(share * popularity / popularity.sum() + (1 - share) / len(eligible))
    draws = hash_to_uniform(
        hash_pairs(batch.users.hashes[:, None], np.arange(2 * width, dtype=np.uint64)), settings.seed
    )
    positives = np.full((len(truth), width // 2 + 1), -1, np.int32)
    counts = np.minimum(truth.counts, positives.shape[1])
    positives[np.arange(positives.shape[1]) < counts[:, None]] = truth.videos[
        concatenate_ranges(truth.starts[:-1], truth.starts[:-1] + counts)
    ]
    videos = np.sort(np.hstack([positives, eligible[np.searchsorted(cumulative, draws * cumulative[-1])]]), axis=1)
    is_distinct = np.diff(videos, axis=1, prepend=-1) > 0
    return np.where(is_distinct & batch.query.eligibility.compute_mask(videos), videos, np.int32(-1))
