"""Sparse features for a factorization machine. Each is a 64-bit key, so a vocabulary is one sorted array."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from watchnext.dataset.interactions import Videos
from watchnext.dataset.user_batch import concatenate_ranges
from watchnext.numerics.types import Array

_KIND_BITS = 3


class FeatureEntries(NamedTuple):
    """Row `rows[i]` has the feature `codes[i]` of one kind, with a value. Code -1 is missing."""

    rows: Array
    codes: Array
    values: Array | float = 1.0


class SparseFeatures(NamedTuple):
    size: int
    rows: Array
    keys: Array
    values: Array

    @classmethod
    def from_entries(cls, size: int, kinds: Sequence[FeatureEntries]) -> "SparseFeatures":
        """Every row also gets a constant feature, which acts as the intercept."""
        parts = []
        for kind, (rows, codes, values) in enumerate([FeatureEntries(np.arange(size), np.zeros(size, int)), *kinds]):
            keys = codes.astype(np.int64) << _KIND_BITS | kind
            parts.append([column[codes != -1] for column in np.broadcast_arrays(rows, keys, np.float32(values))])
        return cls(size, *map(np.concatenate, zip(*parts, strict=True)))

    def to_matrix(self, vocabulary: Array) -> sp.csr_matrix:
        """Rows × `vocabulary`; any other feature is left out."""
        columns = np.searchsorted(vocabulary, self.keys)
        is_known = np.append(vocabulary, -1)[columns] == self.keys
        return sp.csr_matrix(
            (self.values[is_known], (self.rows[is_known], columns[is_known])), (self.size, len(vocabulary))
        )


def build_video_features(videos: Videos, video_indices: Array, kinds: Collection[str]) -> SparseFeatures:
    rows, first, stop = (
        np.arange(len(video_indices)),
        videos.tag_starts[video_indices],
        videos.tag_starts[video_indices + 1],
    )
    tag_rows = np.repeat(rows, stop - first)
    entries = {
        "id": FeatureEntries(rows, video_indices),
        "tags": FeatureEntries(
            tag_rows, videos.tags[concatenate_ranges(first, stop)], 1 / np.sqrt((stop - first)[tag_rows])
        ),
        "uploader": FeatureEntries(rows, videos.uploader.codes[video_indices]),
    }
    return SparseFeatures.from_entries(
        len(video_indices), [values for kind, values in entries.items() if kind in kinds]
    )
