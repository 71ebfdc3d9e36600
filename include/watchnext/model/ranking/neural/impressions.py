"""Impressions with their engagement labels, and each video's features at the cutoff before them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.features.columns import build_feature_matrix
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.numerics.kernels import sample
from watchnext.numerics.types import Array

_MAX_IMPRESSIONS_PER_USER = 32  # limits the weight of a bot


@dataclass(frozen=True)
class Impressions:
    """Groups of consecutive rows, one group per user and cutoff."""

    features: Array
    sizes: Array
    qualified: Array
    durations: Array
    labels: dict[str, Array]  # by head; NaN where missing

    @classmethod
    def from_window(
        cls, pipeline: FittedPipeline, dataset: Dataset, end: int, user_mask: Array, max_users: int, names: list[str]
    ) -> "Impressions":
        """Of the eligible videos, from the pipeline's cutoff to `end`, for at most `max_users` of `user_mask`."""
        is_eligible, events = pipeline.generator.eligibility.video_classes > 0, dataset.events
        is_selected = (
            (events.ts >= pipeline.cutoff) & (events.ts < end) & is_eligible[events.video] & user_mask[events.user]
        )
        is_selected &= ~dataset.is_excluded(events.ts)
        dataset = replace(dataset, users=dataset.users.select_at(pipeline.cutoff))
        active = sample(np.unique(events.user[is_selected]), dataset.users.hashes, max_users, end)

        def build_batch(members: Array) -> Impressions:
            batch = UserBatch.from_indices(dataset, members)
            times = batch.events.ts
            impressions = batch.filter_events(
                (times >= pipeline.cutoff) & (times < end) & is_eligible[batch.events.video]
            )
            impressions = impressions.filter_events(~dataset.is_excluded(impressions.events.ts))
            impressions = impressions.filter_events(
                np.arange(len(impressions.events)) - impressions.starts[impressions.rows] < _MAX_IMPRESSIONS_PER_USER
            )
            mask, window_events = np.arange(_MAX_IMPRESSIONS_PER_USER) < impressions.counts[:, None], impressions.events
            videos = np.full(mask.shape, -1, np.int32)
            videos[mask] = window_events.video
            columns = pipeline.extract_features(
                pipeline.create_batch(batch.filter_events(times < pipeline.cutoff)), videos
            )
            labels = {
                "like": window_events.liked,
                "dislike": window_events.disliked,
                "watch_time": window_events.watch_seconds,
            }
            return cls(
                build_feature_matrix(columns, names, videos, mask),
                impressions.counts,
                window_events.qualified,
                dataset.videos.duration_seconds[window_events.video],
                {
                    head: np.full(len(window_events), np.nan, np.float32)
                    if values is None
                    else values.astype(np.float32)
                    for head, values in labels.items()
                },
            )

        return cls.concatenate(
            [build_batch(active[rows]) for rows in pipeline.split_batches(len(active))] or [build_batch(active)]
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Impressions"]) -> "Impressions":
        columns = zip(*((part.features, part.sizes, part.qualified, part.durations) for part in parts), strict=True)
        features, sizes, qualified, durations = map(np.concatenate, columns)
        labels = {head: np.concatenate([part.labels[head] for part in parts]) for head in parts[0].labels}
        return cls(features, sizes, qualified, durations, labels)

    @property
    def utility(self) -> Array:
        return self.qualified + np.nan_to_num(self.labels["like"]) - np.nan_to_num(self.labels["dislike"])
