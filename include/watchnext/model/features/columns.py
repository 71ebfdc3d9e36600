"""Features, each computed at its own level: once per video, once per user, or per pair."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from watchnext.dataset.interactions import Categories
from watchnext.errors import InputError
from watchnext.numerics.types import Array

# Raise this whenever a feature's meaning changes or a feature is removed. A model of another version is never
# rescored, since it would read the new values as if they were the old.
FEATURE_VERSION = 2

_CATEGORY_BUCKETS = 4093


class Column(NamedTuple):
    level: Literal["video", "user", "pair"]
    values: Array  # float32: per video of the catalogue, per user, or users × the videos asked for
    categorical: bool = False

    def select(self, rows: Array, columns: Array, video_indices: Array) -> Array:
        if self.level == "pair":
            return self.values[rows, columns]
        return self.values[rows] if self.level == "user" else self.values[video_indices[rows, columns]]


def validate_column(name: str, column: Column, video_indices: Array, video_count: int) -> Column:
    """Returns `column` as float32. The kernels that score it check neither its type nor its bounds."""
    expected_shape = {"video": (video_count,), "user": video_indices.shape[:1], "pair": video_indices.shape}
    if column.values.shape != expected_shape[column.level]:
        raise InputError(
            f"The {column.level} feature {name} has the shape {column.values.shape}, and needs "
            f"{expected_shape[column.level]}. Correct its extractor."
        )
    return column if column.values.dtype == np.float32 else column._replace(values=column.values.astype(np.float32))


def build_feature_matrix(
    features: Mapping[str, Column], names: Sequence[str], video_indices: Array, mask: Array
) -> Array:
    """One row for each pair of `video_indices` where `mask` is true. A feature that today's log lacks is missing."""
    rows, columns = np.nonzero(mask)
    out = np.full((len(names), len(rows)), np.nan, np.float32)
    for index, name in enumerate(names):
        if name in features:
            out[index] = features[name].select(rows, columns, video_indices)
    return np.ascontiguousarray(out.T)


def hash_categories(column: Categories) -> Array:
    """A number per category that comes from its text, so it means the same on every day; the last is for missing."""
    return np.array([*(zlib.crc32(name.encode()) % _CATEGORY_BUCKETS for name in column.names), np.nan], np.float32)
