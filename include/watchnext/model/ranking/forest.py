"""LightGBM's trees, scored for a block of pairs at once, without a branch.

Each feature is reduced to a one-byte bin, so one SIMD instruction applies a split to dozens of pairs. Video features
are binned once per pipeline, and user features once per user. Consecutive trees share a table of their summed leaf
values, indexed by one byte.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from watchnext.model.features.columns import Column
from watchnext.numerics.kernels import kernel
from watchnext.numerics.simd import BYTE_LANES, FLOAT_LANES, add_leaf_codes, count_edges_below
from watchnext.numerics.types import Array

_FIRST_BIN = -128  # signed, since AVX2 has no unsigned comparison
_TABLE_SIZE = 256
_TABLES_PER_PASS = 8  # tables are padded to a multiple of this


class _Split(NamedTuple):
    node: dict[str, Any]
    left_code: int  # of its leftmost leaf
    right_code: int  # of its right child's leftmost leaf


@dataclass(frozen=True)
class _Binning:
    """One column of bins: a numeric feature with one replacement for missing values, or one set of categories."""

    column: int
    edges: Array  # thresholds, or the categories that go left
    missing: np.float32 | None  # replaces NaN; None for categories

    def write_bins(self, values: Array, out: Array) -> None:
        if self.missing is None:
            _bin_categories(values, self.edges, out)
        else:
            _bin_numbers(values, self.missing, self.edges, out)


class VectorizedForest:
    def __init__(self, dump: Mapping[str, Any], names: Sequence[str]) -> None:
        """`dump` is from `Booster.dump_model()`."""
        splits: list[_Split] = []
        tables, tree_starts, tree_tables = [np.zeros(1)], [0], []
        for tree in dump["tree_info"]:
            if len(tables[-1]) * tree["num_leaves"] > _TABLE_SIZE:
                tables.append(np.zeros(1))
            leaf_values = _flatten_tree(tree["tree_structure"], 0, len(tables[-1]), splits)
            tables[-1] = np.add.outer(leaf_values, tables[-1]).ravel()
            tree_starts.append(len(splits))
            tree_tables.append(len(tables) - 1)
        self.tables = np.zeros((-(-len(tables) // _TABLES_PER_PASS) * _TABLES_PER_PASS, _TABLE_SIZE), np.float32)
        for row, table in zip(self.tables, tables, strict=False):
            row[: len(table)] = table
        self.binnings, encoded_splits = _encode_splits(splits, names)
        self.trees = encoded_splits, np.array(tree_starts), np.array(tree_tables, np.int64)
        self.column_count = sum(map(len, self.binnings.values()))

    def bin_videos(self, features: Mapping[str, Column], video_count: int) -> tuple[Array, Array]:
        """Features that today's log lacks are missing for every pair, so they are binned here too."""
        absent = Column("video", np.full(video_count, np.nan, np.float32))
        columns, bins = self._bin_level({name: features.get(name, absent) for name in self.binnings}, "video")
        return columns, np.ascontiguousarray(bins.T)

    def score(self, features: Mapping[str, Column], video_indices: Array, video_bins: tuple[Array, Array]) -> Array:
        """The sum of the trees for users × `video_indices`; padding (-1) scores -inf."""
        levels = self._bin_level(features, "pair"), self._bin_level(features, "user"), video_bins
        return _score(np.ascontiguousarray(video_indices), *levels, self.column_count, self.trees, self.tables)

    def _bin_level(self, features: Mapping[str, Column], level: str) -> tuple[Array, Array]:
        """The columns of the features at `level`, and a row of bins for each."""
        inputs = [
            (binning, feature.values.ravel())
            for name, feature in features.items()
            if feature.level == level
            for binning in self.binnings.get(name, ())
        ]
        bins = np.empty((len(inputs), len(inputs[0][1]) if inputs else 0), np.int8)
        for row, (binning, values) in zip(bins, inputs, strict=True):
            binning.write_bins(values, row)
        return np.array([binning.column for binning, _ in inputs], np.int64), bins


def _flatten_tree(node: dict[str, Any], first_code: int, code_step: int, splits: list[_Split]) -> list[float]:
    """Appends the subtree's splits to `splits` in preorder, and returns its leaf values from left to right."""
    if "leaf_value" in node:
        return [node["leaf_value"]]
    index = len(splits)
    left_values = _flatten_tree(node["left_child"], first_code, code_step, splits)
    right_code = first_code + code_step * len(left_values)
    splits.insert(index, _Split(node, first_code, right_code))
    return left_values + _flatten_tree(node["right_child"], right_code, code_step, splits)


def _encode_splits(splits: list[_Split], names: Sequence[str]) -> tuple[dict[str, list[_Binning]], Array]:
    """The binnings by feature name, and the splits in the format of `add_leaf_codes`."""
    by_column: dict[tuple[int, str | float], list[int]] = defaultdict(list)
    for index, (node, _, _) in enumerate(splits):
        if node["decision_type"] == "==":
            key = node["threshold"]
        elif node["missing_type"] == "NaN":
            key = -np.inf if node["default_left"] else np.inf
        else:
            key = 0.0  # LightGBM reads a missing value as zero where it saw none in training
        by_column[node["split_feature"], key].append(index)
    binnings: dict[str, list[_Binning]] = defaultdict(list)
    encoded = np.array([(0, _FIRST_BIN, split.left_code, split.right_code) for split in splits], int).reshape(-1, 4)
    for column, ((feature, key), indices) in enumerate(by_column.items()):
        encoded[indices, 0] = column * BYTE_LANES
        if isinstance(key, str):
            binning = _Binning(column, np.sort(np.array(key.split("||"), np.float32)), None)
        else:
            thresholds = _round_down_to_float32(np.array([splits[index].node["threshold"] for index in indices]))
            edges, bins = np.unique(thresholds, return_inverse=True)
            encoded[indices, 1] += bins
            binning = _Binning(column, edges, np.float32(key))
        binnings[names[feature]].append(binning)
    encoded[:, 1:] = (encoded[:, 1:] & 0xFF) * 0x01010101
    return dict(binnings), encoded.astype(np.uint32).view(np.int32)


def _round_down_to_float32(thresholds: Array) -> Array:
    """The largest float32 that is at most each threshold, which splits float32 values exactly as it does."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


@kernel
def _bin_numbers(values: Array, missing: np.float32, edges: Array, out: Array) -> None:
    vectorized_count = len(values) // FLOAT_LANES * FLOAT_LANES
    for offset in range(0, vectorized_count, FLOAT_LANES):
        count_edges_below(values, offset, missing, edges, _FIRST_BIN, out)
    for index in range(vectorized_count, len(values)):
        out[index] = _FIRST_BIN + np.searchsorted(edges, missing if np.isnan(values[index]) else values[index])


@kernel
def _bin_categories(values: Array, left_categories: Array, out: Array) -> None:
    for index, value in enumerate(values):
        position = min(np.searchsorted(left_categories, value), len(left_categories) - 1)
        out[index] = _FIRST_BIN + (left_categories[position] != value)


@kernel
def _gather_block(
    video_indices: Array,
    first: int,
    count: int,
    pairs: tuple[Array, Array],
    users: tuple[Array, Array],
    videos: tuple[Array, Array],
    out: Array,
) -> None:
    """Writes the bins of `count` pairs, from the flat index `first`, to `out`, which is columns × BYTE_LANES."""
    (pair_columns, pair_bins), (user_columns, user_bins), (video_columns, video_bins) = pairs, users, videos
    width, block_videos = video_indices.shape[1], video_indices.ravel()[first : first + count]
    for row, column in enumerate(pair_columns):
        source, target = pair_bins[row, first:], out[column]
        for lane in range(count):
            target[lane] = source[lane]
    for user in range(first // width, (first + count - 1) // width + 1):
        for row, column in enumerate(user_columns):
            out[column, max(user * width - first, 0) : (user + 1) * width - first] = user_bins[row, user]
    flat_bins, stride = video_bins.ravel(), np.uint64(len(video_columns))
    offsets = np.maximum(block_videos, 0).astype(np.uint64) * stride
    for row, column in enumerate(video_columns):
        source, target = flat_bins[row:], out[column]
        for lane in range(count):
            target[lane] = source[offsets[lane]]


@kernel
def _score(
    video_indices: Array,
    pairs: tuple[Array, Array],
    users: tuple[Array, Array],
    videos: tuple[Array, Array],
    column_count: int,
    trees: tuple[Array, Array, Array],
    tables: Array,
) -> Array:
    (splits, tree_starts, tree_tables), flat_videos = trees, video_indices.ravel()
    bins, codes = np.zeros((column_count, BYTE_LANES), np.int8), np.empty((len(tables), BYTE_LANES), np.uint8)
    out, flat_codes, flat_tables = np.zeros(len(flat_videos), np.float32), codes.ravel(), tables.ravel()
    for first in range(0, len(out), BYTE_LANES):
        scores = out[first : first + BYTE_LANES]
        _gather_block(video_indices, first, len(scores), pairs, users, videos, bins)
        flat_codes[:] = 0
        for tree, table in enumerate(tree_tables):
            add_leaf_codes(splits, tree_starts[tree], tree_starts[tree + 1], bins, codes, table * BYTE_LANES)
        for table in range(0, len(tables), _TABLES_PER_PASS):
            own_codes, own_tables = flat_codes[table * BYTE_LANES :], flat_tables[table * _TABLE_SIZE :]
            for lane in range(len(scores)):
                total = np.float32(0)
                for step in range(_TABLES_PER_PASS):
                    code = own_codes[np.uint64(step * BYTE_LANES) + np.uint64(lane)]
                    total += own_tables[np.uint64(step * _TABLE_SIZE) + code]
                scores[lane] += total
        for lane in range(len(scores)):
            if flat_videos[first + lane] < 0:
                scores[lane] = -np.inf
    return out.reshape(video_indices.shape)
