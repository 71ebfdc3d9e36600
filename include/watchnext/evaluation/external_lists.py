"""Maps a table of lists made elsewhere to video indices, and determines whether they predate a holdout."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.dataset.interactions import Dataset
from watchnext.hashing import compute_digest
from watchnext.numerics.types import Array
from watchnext.records import ListsProvenance


class IndexedLists:
    def __init__(self, table: pa.Table, dataset: Dataset) -> None:
        """`table` is a list table, as `data.sources.external_lists` describes it."""
        self.table = table
        videos = table["videos"].combine_chunks()
        self._starts = videos.offsets.to_numpy()
        self._video_indices = np.append(find_indices(videos.values, dataset.videos.ids), np.int32(-1))
        self._width = max(int(np.diff(self._starts).max(initial=0)), 1)
        self._user_rows = find_indices(dataset.users.ids, table["user_id"].combine_chunks())
        self._fallback_row = table["user_id"].index("").as_py()

    def get_lists(self, users: Array) -> Array:
        """Users × ranks. A user without a list, or with index -1, gets the fallback. -1 is padding or an unknown id."""
        rows = np.where((users >= 0) & (self._user_rows[users] >= 0), self._user_rows[users], self._fallback_row)
        cells = self._starts[rows, None] + np.arange(self._width)
        is_listed = (rows >= 0)[:, None] & (cells < self._starts[rows + 1, None])
        return self._video_indices[np.where(is_listed, cells, -1)]

    def compute_hash(self) -> str:
        return compute_digest(
            b"".join(array.tobytes() for array in (self._starts, self._video_indices, self._user_rows))
        )

    def describe_provenance(self, users: Array, holdout_start: int) -> ListsProvenance:
        start, table = datetime.fromtimestamp(holdout_start, UTC), self.table
        as_of, read_at = pc.max(table["as_of"]).as_py(), pc.max(table["read_at"]).as_py()
        began = f"the holdout began on {start:%Y-%m-%d %H:%M} UTC"
        if late_count := count_late_lists(table, holdout_start) if as_of else 0:
            timing = "after_holdout_start"
            note = (
                f"{late_count:,} of {len(table):,} lists were made after {began}, so this is not a fair comparison: "
                "they may have learned from its watches, or excluded them as already seen."
            )
        elif as_of or (read_at and read_at <= start):
            timing, note = "before_holdout", f"The lists were made before {began}."
        else:
            timing = "unknown"
            note = (
                f"The lists have no day or created_at column, and were read after {began}. If they were also made "
                "after it, this is not a fair comparison."
            )
        missing_count = int((self._user_rows[users] < 0).sum())
        if missing_count:
            consequence = (
                "get the fallback list" if self._fallback_row >= 0 else "score 0, since there is no fallback list"
            )
            note += f" {missing_count:,} of {len(users):,} users have no list, and {consequence}."
        is_unknown = self._video_indices[:-1] < 0
        if is_unknown.any():
            note += f" {is_unknown.mean():.1%} of the listed video ids are not in the log, and count as misses."
        return ListsProvenance(timing=timing, users_without_list=missing_count, note=note)


def count_late_lists(table: pa.Table, cutoff: int) -> int:
    """Lists that were, or may have been, made after `cutoff`."""
    latest_times = pc.coalesce(table["as_of"], table["read_at"])
    return pc.sum(pc.greater(latest_times, datetime.fromtimestamp(cutoff, UTC)), min_count=0).as_py()


def find_indices(ids: pa.Array | pa.ChunkedArray, known_ids: pa.Array) -> Array:
    """The index of each of `ids` in `known_ids`, or -1."""
    return pc.index_in(ids, known_ids).fill_null(-1).to_numpy()
