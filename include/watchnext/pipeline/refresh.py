"""Rescores the users who have new events, with the model and the retrievers behind a live set of lists."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import TEXT, hash_ids
from watchnext.data.snapshots.encoding import find_qualified
from watchnext.data.snapshots.later_events import read_later_events
from watchnext.data.snapshots.loading import load_dataset
from watchnext.data.snapshots.manifest import read_snapshot
from watchnext.data.snapshots.segments import Segment
from watchnext.data.sources.schema import WATCH_COLUMNS
from watchnext.dataset.interactions import Dataset, Events
from watchnext.dataset.new_events import append_events, create_events
from watchnext.dataset.user_batch import UserBatch, concatenate_ranges
from watchnext.evaluation.external_lists import find_indices
from watchnext.numerics.mixing import mix
from watchnext.numerics.parallel import parallel_map
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts, score, served_model
from watchnext.pipeline.list_encoding import ListEncoder
from watchnext.records import ModelCard
from watchnext.registry import bulk, lists
from watchnext.settings.labels import LabelSettings
from watchnext.storage.prefixes import WORK_PREFIX
from watchnext.workspace import Workspace


@dataclass(frozen=True)
class NewEvents:
    """Events after a dataset's cutoff, on videos that it knows, sorted by user and time."""

    user_ids: pa.Array  # sorted
    user_indices: Array  # in the dataset; -1 for a user who is not in it
    events: Events  # `user` is an index into `user_ids`

    @classmethod
    def encode(cls, table: pa.Table, dataset: Dataset, labels: LabelSettings) -> Self | None:
        table = table.filter(pc.is_in(table["video_id"], dataset.videos.ids))
        if not len(table):
            return None
        segment = Segment.encode(table)
        user_ids, columns = segment.dictionaries["user_id"], dict(segment.columns)
        videos = find_indices(segment.dictionaries["video_id"], dataset.videos.ids)[columns.pop("video_id")]
        if "surface" in columns:
            surfaces = find_indices(segment.dictionaries["surface"], pa.array(dataset.surfaces, TEXT))
            columns["surface"] = np.append(surfaces, -1)[columns["surface"]]
        columns["user"] = np.repeat(np.arange(len(user_ids)), np.diff(segment.starts))
        # The dataset's columns decide, so that a watch column which only one side has cannot change the labels.
        template = dataset.histories.events
        columns = {name: np.full(len(videos), np.nan) for name in WATCH_COLUMNS} | columns
        columns = {name: values for name, values in columns.items() if getattr(template, name, None) is not None}
        columns["qualified"] = find_qualified(pa.table(columns), dataset.videos.duration_seconds[videos], labels)
        # Hashes only the new ids, however many users the dataset has.
        rows, user_indices = find_indices(dataset.users.ids, user_ids), np.full(len(user_ids), -1)
        user_indices[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        return cls(user_ids, user_indices, create_events(dataset, videos, columns))

    def compute_digests(self) -> Array:
        """A uint64 per user, which changes with any of their events."""
        event_hashes = np.zeros(len(self.events), np.uint64)
        for name, values in vars(self.events).items():
            if values is not None and name != "user":
                event_hashes = mix(event_hashes + np.nan_to_num(values, nan=-1).astype(np.float64).view(np.uint64))
        starts = np.searchsorted(self.events.user, np.arange(len(self.user_ids)))
        return mix(hash_ids(self.user_ids) + np.add.reduceat(event_hashes, starts))

    def create_batch(self, dataset: Dataset, rows: Array) -> UserBatch:
        """The users at `rows`, with their events in `dataset` followed by the new ones."""
        indices = self.user_indices[rows]
        known = UserBatch.from_indices(dataset, indices.clip(0))
        known = known.filter_events(indices[known.rows] >= 0)
        attributes = np.where(indices[:, None] >= 0, known.attributes, np.int32(-1))
        users = replace(known, hashes=hash_ids(self.user_ids.take(rows)), attributes=attributes)
        firsts, stops = (np.searchsorted(self.events.user, rows.astype(np.int32), side) for side in ("left", "right"))
        return append_events(users, self.events.take(concatenate_ranges(firsts, stops)), stops - firsts)


def read_new_events(workspace: Workspace, served: Any) -> NewEvents | None:
    """`served` is a live set. The caller holds a lease on its day."""
    store = workspace.store
    with workspace.registry.read() as db:
        erased_users = lists.get_erased_users(db)
    table = read_later_events(workspace.source, served.day, workspace.settings, store, erased_users)
    if table is None:
        return None
    labels = read_snapshot(store, served.day, served.snapshot_id).labels
    return NewEvents.encode(table, load_dataset(store, served.day, served.snapshot_id), labels)


def score_changed_users(workspace: Workspace, served: Any, new_events: NewEvents) -> pa.Table | None:
    """Rows of `lists` for the users whose new events differ from those behind the set's current revision."""
    store, card, digests = workspace.store, ModelCard.model_validate(served.card), new_events.compute_digests()
    key = _get_digests_key(served, served.revision)
    rows = np.flatnonzero(~np.isin(digests, store.read_arrays(key)["digests"] if store.exists(key) else digests[:0]))
    if not len(rows):
        return None
    with workspace.registry.read() as db:
        spec, video_ids = served_model.build_scoring_spec(db, served, card), bulk.read_video_ids(db, served.id)
    score.prepare_scoring(store, spec, card)
    scoring_spec = artifacts.build_model_spec(card, spec)
    dataset, pipeline = (
        artifacts.load_spec_dataset(store, scoring_spec),
        artifacts.read_fitted_pipeline(store, scoring_spec, "serving"),
    )
    # The stored codes, since an erasure can remove a video from the dataset and shift the indices of the others.
    encoder = ListEncoder(pipeline, find_indices(video_ids, dataset.videos.ids))
    scorer = artifacts.read_ranker(store, card).create_scorer(pipeline)

    def score_batch(batch_rows: Array) -> pa.RecordBatch:
        return encoder.score_users(scorer, new_events.create_batch(dataset, rows[batch_rows]))

    table = pa.Table.from_batches(parallel_map(score_batch, pipeline.split_batches(len(rows))))
    # Read only once the registry has that revision. Without the file, every user with new events is scored again.
    store.write_arrays(_get_digests_key(served, served.revision + 1), {"digests": digests})
    store.delete(_get_digests_key(served, served.revision - 1))
    return table.add_column(0, "user_id", new_events.user_ids.take(rows))


def _get_digests_key(served: Any, revision: int) -> str:
    return f"{WORK_PREFIX}/{served.day}/{served.snapshot_id}/refresh/{served.id}-{revision}.npz"
