"""One model version, on the snapshot of the day that trained it."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch
from watchnext.errors import InputError
from watchnext.evaluation.external_lists import find_indices
from watchnext.hashing import get_code_hash
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.choices import get_ranker_class
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.compatibility import can_reproduce
from watchnext.pipeline.evaluate import compute_model_metrics, create_spec_holdout
from watchnext.pipeline.explain import explain_videos
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline, select_candidates
from watchnext.pipeline.leases import hold_lease
from watchnext.pipeline.train import create_training_data
from watchnext.records import ModelCard, TrainingSpec
from watchnext.registry import lists, models
from watchnext.settings.model import ModelSettings
from watchnext.workspace import Workspace


class Model:
    """Methods rebuild the working files that cleanup has removed, and need the model's snapshot."""

    def __init__(self, workspace: Workspace, model: models.Model) -> None:
        if model.expired or not can_reproduce(model.card):
            cause = "cleanup has removed its files" if model.expired else "this code cannot score with it"
            raise InputError(f"Cannot load version {model.version}: {cause}. Choose another from `list_models()`.")
        self.version: int = model.version
        self.card: ModelCard = model.card
        self._workspace, self._store = workspace, workspace.store
        model_settings = ModelSettings.model_validate(model.card.recipe)
        self._spec = TrainingSpec(
            day=model.card.day,
            snapshot_id=model.card.snapshot_id,
            model_settings=model_settings,
            code_hash=get_code_hash(),
        )

    def __repr__(self) -> str:
        return f"Model(version={self.version}, ranker={self.card.ranker!r}, day={self.card.day})"

    def recommend(self, user_ids: Iterable[str | int] | str, count: int = 20) -> pd.DataFrame:
        """Rows of user_id, video_id, rank and fallback, which is true for an unknown or erased user."""
        requested_ids = list(dict.fromkeys(map(str, [user_ids] if isinstance(user_ids, str | int) else user_ids)))
        with hold_lease(self._workspace, self.card.day):
            dataset, pipeline = self._load_pipeline()
            user_indices = self._find_users(dataset, requested_ids)
            ranked = self._build_lists(dataset, pipeline, user_indices, count)
            rows = np.nonzero(is_listed := ranked >= 0)[0]
            columns = {
                "user_id": pa.array(requested_ids, pa.string()).take(rows),
                "video_id": dataset.videos.ids.take(ranked[is_listed]),
                "rank": is_listed.cumsum(axis=1)[is_listed],
                "fallback": user_indices[rows] < 0,
            }
            return pa.table(columns).to_pandas()

    def explain(self, user_id: str | int, count: int = 20) -> pd.DataFrame:
        """A row per listed video: its `sources`, its `lift` over the user's mean candidate, and that lift's `parts`."""
        with hold_lease(self._workspace, self.card.day):
            dataset, pipeline = self._load_pipeline()
            user_indices = self._find_users(dataset, [str(user_id)])
            ranked = self._build_lists(dataset, pipeline, user_indices, count)
            videos, ranker = ranked[ranked >= 0], artifacts.read_ranker(self._store, self.card)
            users = (
                UserBatch.from_indices(dataset, user_indices)
                if user_indices[0] >= 0
                else UserBatch.create_anonymous(dataset)
            )
            frame = pd.DataFrame(
                [reason.model_dump() for reason in explain_videos(dataset, pipeline, ranker, users, videos)]
            )
            titles = dataset.videos.titles
            frame.insert(0, "title", None if titles is None else titles.take(videos).to_pylist())
            frame.insert(0, "video_id", dataset.videos.ids.take(videos).to_pylist())
            frame.insert(0, "rank", np.arange(1, len(videos) + 1))
            return frame

    def get_events(self, before_holdout: bool = False) -> pd.DataFrame:
        """The snapshot's events, with `qualified`. `before_holdout` keeps those that a competitor may learn from."""
        with hold_lease(self._workspace, self.card.day):
            dataset = artifacts.load_spec_dataset(self._store, self._spec)
            end = dataset.cutoff - self._spec.model_settings.horizon * before_holdout
            is_visible = ~self._get_erased_mask(dataset.users.ids)
            events = dataset.events.take(np.flatnonzero((dataset.events.ts < end) & is_visible[dataset.events.user]))
            columns = {
                "user_id": dataset.users.ids.take(events.user),
                "video_id": dataset.videos.ids.take(events.watched_video),
                "ts": pa.array(events.ts.astype(np.int64), pa.timestamp("s", "UTC")),
            }
            for name in ("qualified", "watch_seconds", "watch_ratio", "liked", "disliked", "shared"):
                if (values := getattr(events, name)) is not None:
                    columns[name] = values
            return pa.table(columns).to_pandas()

    def get_training_rows(self) -> pd.DataFrame:
        """The ranker's features, with `label`, `split` (train or validation) and `group`, one user at one cutoff."""
        if not get_ranker_class(self.card.ranker).uses_training_rows:
            raise InputError(f"Version {self.version} has the ranker {self.card.ranker}, which uses no training rows.")
        with hold_lease(self._workspace, self.card.day):
            select_candidates(self._store, self._spec, stages=())
            rows = create_training_data(self._store, self._spec).load_rows()
            frames, first_group = [], 0
            for split, groups in (("train", rows.train), ("validation", rows.validation)):
                group_indices = first_group + np.repeat(np.arange(len(groups.sizes)), groups.sizes)
                keys = pd.DataFrame({"split": split, "group": group_indices, "label": groups.labels})
                frames.append(keys.join(pd.DataFrame(groups.features, columns=rows.names.tolist())))
                first_group += len(groups.sizes)
            return pd.concat(frames, ignore_index=True)

    def get_user_metrics(self) -> pd.DataFrame:
        """A row per user of the holdout. The means are the report's figures."""
        with hold_lease(self._workspace, self.card.day):
            holdout = create_spec_holdout(self._store, self._spec)
            if not len(holdout.truth):
                raise InputError(f"The holdout of {self.card.day} has no qualified watches. Load a later version.")
            results = compute_model_metrics(self._store, self._spec, self.card, holdout)
            segments = np.empty(len(holdout.truth), object)
            for name in holdout.segments.keys() & {"cold", "rare", "regular"}:
                segments[holdout.segments[name]] = name
            user_ids = holdout.dataset.users.ids.take(holdout.truth.users)
            columns = {"user_id": user_ids, "segment": segments, "relevant_videos": holdout.truth.counts}
            columns |= {name: getattr(results, name) for name in ("ndcg20", "ndcg100", "recall100")}
            return pa.table(columns).filter(~self._get_erased_mask(user_ids)).to_pandas()

    def _load_pipeline(self) -> tuple[Dataset, FittedPipeline]:
        ensure_fitted_pipeline(self._store, self._spec, "serving")
        return artifacts.load_spec_dataset(self._store, self._spec), artifacts.read_fitted_pipeline(
            self._store, self._spec, "serving"
        )

    def _find_users(self, dataset: Dataset, user_ids: list[str]) -> Array:
        """-1 for an unknown or erased user."""
        ids = pa.array(user_ids, dataset.users.ids.type)
        return np.where(self._get_erased_mask(ids), -1, find_indices(ids, dataset.users.ids))

    def _get_erased_mask(self, user_ids: pa.Array) -> Array:
        """Working files can still hold an erased user while another process leases them."""
        with self._workspace.registry.read() as db:
            erased_users = lists.get_erased_users(db)
        if not erased_users:
            return np.zeros(len(user_ids), bool)
        return np.array([user_id in erased_users for user_id in user_ids.to_pylist()], bool)

    def _build_lists(self, dataset: Dataset, pipeline: FittedPipeline, user_indices: Array, count: int) -> Array:
        """Users × list size, with -1 for hidden videos and for those beyond `count`."""
        if count < 1:
            raise InputError(f"count must be at least 1, but is {count}.")
        scorer = artifacts.read_ranker(self._store, self.card).create_scorer(pipeline)

        def build_lists(users: UserBatch) -> Array:
            batch = pipeline.create_batch(users)
            return pipeline.rules.build_lists(batch, *scorer(batch))

        ranked = np.repeat(build_lists(UserBatch.create_anonymous(dataset)), len(user_indices), axis=0)
        known_rows = np.flatnonzero(user_indices >= 0)
        for rows in pipeline.split_batches(len(known_rows)):
            ranked[known_rows[rows]] = build_lists(UserBatch.from_indices(dataset, user_indices[known_rows[rows]]))
        with self._workspace.registry.read() as db:
            hidden_ids = pa.array(lists.list_hidden_videos(db), dataset.videos.ids.type)
        ranked[np.isin(ranked, find_indices(hidden_ids, dataset.videos.ids))] = -1
        return np.where((ranked >= 0).cumsum(axis=1) <= count, ranked, -1)
