"""Makes lists, rows and similar videos, in the registry's format: little-endian uint32 codes of listable videos."""

import numpy as np
import pyarrow as pa

from watchnext.dataset.user_batch import UserBatch
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.protocol import Scorer
from watchnext.model.similarity import SIMILAR_COUNT
from watchnext.numerics.types import Array


class ListEncoder:
    def __init__(self, pipeline: FittedPipeline, videos: Array | None = None) -> None:
        """`videos` are those of a stored set, by code, with -1 for one that the dataset no longer has."""
        self._pipeline, classes = pipeline, pipeline.generator.eligibility.episode_classes
        self.videos = np.flatnonzero(classes) if videos is None else videos  # by code
        self._codes = np.full(len(classes) + 1, -1, np.int32)  # the last cell maps padding to itself
        self._codes[self.videos[self.videos >= 0]] = np.flatnonzero(self.videos >= 0)
        self.columns = ["codes", "row_codes"] if pipeline.rows else ["codes"]

    def encode(self, lists: Array) -> pa.Array:
        """One value per row of `lists`, without the padding."""
        codes = self._codes[lists]
        return _to_binary(codes[codes >= 0], (codes >= 0).sum(axis=1))

    def score_users(self, scorer: Scorer, users: UserBatch) -> pa.RecordBatch:
        """The users' values of `columns`. registry/rows.py has the layout of `row_codes`."""
        pipeline, batch = self._pipeline, self._pipeline.create_batch(users)
        scored = scorer(batch)
        columns = [self.encode(pipeline.rules.build_lists(batch, *scored))]
        if pipeline.rows:
            rows = pipeline.build_rows(batch, *scored, sorted(pipeline.rows))
            codes = self._codes[np.column_stack([part for row in rows for part in row])]
            columns.append(_to_binary(codes, np.full(len(codes), codes.shape[1])))
        return pa.record_batch(columns, self.columns)

    def encode_similar(self, seeds: Array, anonymous: UserBatch) -> pa.Array:
        """For no user in particular, so under the filters of the fallback list."""
        return self.encode(self._pipeline.find_similar(seeds, anonymous.take(np.zeros(len(seeds), int)), SIMILAR_COUNT))


def _to_binary(codes: Array, lengths: Array) -> pa.Array:
    offsets = np.concatenate([[0], 4 * np.cumsum(lengths)]).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(codes.astype("<u4", order="C"))]
    return pa.Array.from_buffers(pa.binary(), len(lengths), buffers)
