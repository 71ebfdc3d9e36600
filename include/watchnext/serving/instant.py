"""Ranks for one user on the spot, through the calls that make the daily lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from watchnext.data.snapshots.loading import read_dataset
from watchnext.dataset.interactions import DAY, Dataset
from watchnext.dataset.new_events import append_events, create_events
from watchnext.dataset.user_batch import UserBatch
from watchnext.errors import WatchnextError
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.fixed import PopularityRule
from watchnext.model.ranking.protocol import Ranker
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts, served_model
from watchnext.pipeline.compatibility import find_incompatibility
from watchnext.records import ModelCard
from watchnext.serving.ids import Ids
from watchnext.settings.neural import HeadWeights
from watchnext.workspace import Workspace


@dataclass(frozen=True)
class Session:
    """What a user has done since the lists were made. Both sequences are oldest first."""

    watched: Sequence[str] = ()
    skipped: Sequence[str] = ()
    surface: str | None = None
    now: float = 0  # seconds since the epoch


class InstantRanker:
    def __init__(self, dataset: Dataset, fitted_pipeline: FittedPipeline, ranker: Ranker) -> None:
        self._dataset, self._fitted_pipeline = dataset, fitted_pipeline
        self._scorer, self.heads = ranker.create_scorer(fitted_pipeline), ranker.heads
        self._users, self._videos = Ids(dataset.users.ids), Ids(dataset.videos.ids)
        self._anonymous = UserBatch.create_anonymous(dataset)
        self._surfaces = {name: code for code, name in enumerate(dataset.surfaces)}

    @classmethod
    def load(cls, workspace: Workspace, served: Any) -> Self:
        """For a live set. Only reads: `restore_serving_files` rebuilds missing working files."""
        store, card = workspace.store, ModelCard.model_validate(served.card)
        if reason := find_incompatibility(card):
            raise WatchnextError(f"Version {served.version} cannot rank: {reason}.")
        with workspace.registry.read() as db:
            spec = served_model.build_serving_spec(db, served, card)
        if not served_model.has_serving_files(store, spec):
            raise WatchnextError(
                f"The working files of {spec.day} are missing for this code, as after an erasure or a deploy. "
                "The watchdog DAG and `watchnext cleanup` rebuild them."
            )
        pipeline_key = artifacts.get_pipeline_key(spec, "serving")
        pipeline_version = store.get_version(pipeline_key)
        dataset = read_dataset(store, spec.day, spec.snapshot_id).select_user_columns(spec.model_settings.user_columns)
        fitted_pipeline = artifacts.read_fitted_pipeline(store, spec, "serving")
        # An erasure shifts indices, so both files must be of one build.
        if store.get_version(pipeline_key) != pipeline_version:
            raise WatchnextError(f"The working files of {spec.day} were rebuilt while they were being read.")
        ranker = cls(dataset, fitted_pipeline, artifacts.read_ranker(store, card))
        ranker._compile()
        return ranker

    def has_video(self, video_id: str) -> bool:
        return self._videos.find(video_id) is not None

    def rank(
        self, user_id: str, session: Session, weights: HeadWeights | None = None, filter_name: str | None = None
    ) -> Iterator[str]:
        """`filter_name` is the row whose filters also apply."""
        batch = self._fitted_pipeline.create_batch(
            self._extend_with_session(self._get_user_batch(user_id), session), weights, filter_name
        )
        return self._iterate_ids(self._fitted_pipeline.rules.build_lists(batch, *self._scorer(batch)))

    def rank_row(
        self, user_id: str, session: Session, weights: HeadWeights | None, name: str
    ) -> tuple[str | None, Iterator[str]]:
        """The seed of a because-you-watched row, and the row's videos."""
        batch = self._fitted_pipeline.create_batch(
            self._extend_with_session(self._get_user_batch(user_id), session), weights
        )
        ((seeds, videos),) = self._fitted_pipeline.build_rows(batch, *self._scorer(batch), [name])
        return next(self._iterate_ids(seeds[None]), None), self._iterate_ids(videos)

    def similar(self, video_id: str, user_id: str, filter_name: str | None = None) -> Iterator[str]:
        """The user only limits what may be shown. An unknown video gets popular ones."""
        viewer, fitted_pipeline = self._get_user_batch(user_id), self._fitted_pipeline
        if (video := self._videos.find(video_id)) is None:
            batch = fitted_pipeline.create_batch(viewer, row=filter_name)
            return self._iterate_ids(
                fitted_pipeline.rules.build_lists(batch, *PopularityRule().create_scorer(fitted_pipeline)(batch))
            )
        return self._iterate_ids(
            fitted_pipeline.find_similar(np.array([video]), viewer, fitted_pipeline.rules.size, filter_name)
        )

    def _get_user_batch(self, user_id: str) -> UserBatch:
        user = self._users.find(user_id)
        return self._anonymous if user is None else UserBatch.from_indices(self._dataset, np.array([user]))

    def _extend_with_session(self, user_batch: UserBatch, session: Session) -> UserBatch:
        events = [(video_id, False) for video_id in session.skipped]
        events += [(video_id, True) for video_id in session.watched]
        known = [(video, watched) for video_id, watched in events if (video := self._videos.find(video_id)) is not None]
        if not known:
            return user_batch
        videos, qualified = zip(*known, strict=True)
        cutoff = self._dataset.cutoff
        added = {
            "qualified": qualified,
            "ts": cutoff + (int(session.now) - cutoff) % DAY,  # this time of day, on the day that the lists are for
            "surface": self._surfaces.get(session.surface or "", -1),
        }
        return append_events(user_batch, create_events(self._dataset, np.array(videos), added), np.array([len(known)]))

    def _iterate_ids(self, codes: Array) -> Iterator[str]:
        return (self._videos[code].decode() for code in codes[0].data if code >= 0)

    def _compile(self) -> None:
        """So that no request waits for a kernel or a network to compile."""
        weights = HeadWeights(**dict.fromkeys(self.heads, 1))
        for user_id in ("", self._users[0].decode()):
            self.rank(user_id, Session())
            for video_id in self._iterate_ids(self._fitted_pipeline.generator.by_popularity[None, :1]):
                self.rank(user_id, Session([video_id]), weights)
                self.similar(video_id, user_id)
            for name in self._fitted_pipeline.rows:
                self.rank_row(user_id, Session(), None, name)
