"""Streams the served lists from one registry transaction, and converts them to the layouts of files and sinks."""

import json
from collections.abc import Iterable, Iterator
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.registry import assignments, bulk, experiments, live, rows
from watchnext.registry.database import Transaction

RANKED_SCHEMA = pa.schema(
    {
        "user_id": pa.string(),
        "video_id": pa.string(),
        "rank": pa.int32(),
        "day": pa.date32(),
        "model_version": pa.int32(),
    }
)


class ListBatch(NamedTuple):
    user_ids: pa.Array
    videos: pa.ListArray  # of dictionary-encoded ids, best first
    day: date
    model_version: int

    def to_ranked_rows(self) -> pa.RecordBatch:
        """One row per user and video, in RANKED_SCHEMA."""
        user_indices = self.videos.value_parent_indices().to_numpy()
        row_count = len(user_indices)
        columns = [
            self.user_ids.take(user_indices),
            self.videos.values.dictionary_decode(),
            np.arange(1, row_count + 1, dtype=np.int32) - self.videos.offsets.to_numpy()[user_indices],
            pa.repeat(pa.scalar(self.day, pa.date32()), row_count),
            pa.repeat(pa.scalar(self.model_version, pa.int32()), row_count),
        ]
        return pa.record_batch(columns, schema=RANKED_SCHEMA)


def iterate_served_lists(db: Transaction) -> Iterator[ListBatch]:
    """Each user's list from the user's experiment arm, without hidden videos. The empty user id is the fallback."""
    live.require_live_state(db)
    live_sets = {live_set.id: live_set for live_set in experiments.get_live_sets(db).values()}
    return (
        ListBatch(batch["user_id"], batch["videos"], live_sets[set_id].day, live_sets[set_id].version)
        for set_id, condition in assignments.get_arm_conditions(db).items()
        for batch in bulk.iterate_lists(db, set_id, condition)
    )


def iterate_served_row(db: Transaction, name: str) -> Iterator[ListBatch]:
    """Each user's videos in the named row, without hidden videos."""
    state = live.require_live_state(db)
    batches = bulk.iterate_lists(db, state.set_id, slot=rows.require_slot(rows.read_slots(db, state.set_id), name))
    return (ListBatch(batch["user_id"], batch["videos"], state.day, state.model.version) for batch in batches)


def encode_videos_as_json(batches: Iterable[ListBatch]) -> Iterator[tuple[ListBatch, pa.Array]]:
    """Each batch with one JSON array per user. A video id is escaped once per set, not once per list."""
    dictionary = escaped_ids = None
    for batch in batches:
        videos = batch.videos.values
        if dictionary is None or not dictionary.equals(videos.dictionary):
            dictionary = videos.dictionary
            escaped_ids = pa.array([json.dumps(video_id) for video_id in dictionary.to_pylist()], pa.string())
        items = pa.ListArray.from_arrays(batch.videos.offsets, pc.take(escaped_ids, videos.indices))
        yield batch, pc.binary_join_element_wise("[", pc.binary_join(items, ","), "]", "")
