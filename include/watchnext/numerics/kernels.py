"""Compiled loops that every stage shares.

Each output row depends on its own input row alone, and sums run in a fixed order. BLAS promises neither, and
without them a user's list would depend on who else is in the block.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from watchnext.numerics.kernel_cache import enable_cache
from watchnext.numerics.mixing import mix
from watchnext.numerics.simd import FLOAT_LANES, count_edges_below
from watchnext.numerics.types import Array, Scalar

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile once per machine, and release the interpreter lock so that threads share the work."""
    return _compile_kernel(function, {"contract"})


def reducing_kernel(function: Function) -> Function:
    """A kernel that may add within one row in SIMD order, which is still the same for every row."""
    return _compile_kernel(function, {"contract", "reassoc", "nsz"})


def _compile_kernel(function: Function, fastmath: set[str]) -> Function:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    enable_cache(dispatcher)
    return cast(Function, dispatcher)


def hash_to_uniform(hashes: Array, salt: int) -> Array:
    """A number in (0, 1) for each hash. Sampling by it gives the same choice whatever else is in the data."""
    salted = mix(hashes ^ mix(np.array([salt + 1], np.uint64)))
    return ((salted >> np.uint64(12)) + 0.5) / 2.0**52


def hash_pairs(user_hashes: Array, video_hashes: Array) -> Array:
    return mix(user_hashes) ^ video_hashes


def sample(members: Array, hashes: Array, limit: int, salt: int) -> Array:
    """At most `limit` of the positions `members`, in their order, chosen by `hashes[members]`."""
    if len(members) <= limit:
        return members
    return members[np.sort(np.argpartition(hash_to_uniform(hashes[members], salt), limit)[:limit])]


@kernel
def gather(values: Array, indices: Array) -> Array:
    """`values[indices]` for a matrix of indices. Padding (-1) reads index 0."""
    out = np.empty(indices.shape, values.dtype)
    for row in range(len(indices)):
        for column in range(indices.shape[1]):
            out[row, column] = values[np.uint32(max(indices[row, column], 0))]
    return out


@kernel
def _count_above(values: Array, threshold: Scalar) -> Scalar:
    count = np.int32(0)
    for j in range(len(values)):
        count = np.int32(count + np.int32(values[j] > threshold))
    return count


@kernel
def _from_ordered_bits(bits: int) -> Scalar:
    return np.int32(bits if bits >= 0 else bits ^ 0x7FFFFFFF).view(np.float32)


@kernel
def _select_top(values: Array, k: int, out: Array) -> int:
    """Write the positions of the largest float32 values above -inf to `out`, ascending, and return their count.

    They include the `k` largest, with ties going to the lower position, and leave one cell of `out` spare. The
    threshold is found by bisection, since counting vectorises and a heap does not.
    """
    low, high = -0x7F800001, 0x7F800000  # -inf and +inf, as integers that order like the floats
    at_low, at_high = _count_above(values, np.float32(-np.inf)), 0
    while at_low >= len(out) and high - low > 1:
        middle = (low + high) >> 1
        count = _count_above(values, _from_ordered_bits(middle))
        if count >= k:
            low, at_low = middle, count
        else:
            high, at_high = middle, count
    floor, found = _from_ordered_bits(low), 0
    if at_low < len(out):
        for j in range(len(values)):
            out[np.uint64(found)] = j
            found += values[j] > floor
        return found
    tied, room = _from_ordered_bits(high), k - at_high
    for j in range(len(values)):
        if values[j] > tied or (values[j] == tied and room > 0):
            room -= values[j] == tied
            out[found] = j
            found += 1
    return found


@kernel
def write_ranked(items: Array, scores: Array, out: Array) -> None:
    """Write the best `items` to `out`, best first, over its padding of -1. Ties go to the earlier; -inf is left out."""
    capacity = (len(out) + len(out) // 8) // FLOAT_LANES * FLOAT_LANES + FLOAT_LANES
    work = np.empty(3 * capacity + 1, np.int32)
    negated, ranks, top = work[:capacity].view(np.float32), work[capacity : 2 * capacity], work[2 * capacity :]
    count = _select_top(scores, len(out), top)
    for index in range(count):
        negated[index] = -scores[np.uint32(top[index])]
    for offset in range(0, count, FLOAT_LANES):  # the lanes past `count` are not read
        count_edges_below(negated, offset, np.float32(0), negated[:count], 0, ranks)
    for index in range(count):
        rank = np.uint32(ranks[index])
        while rank < len(out) and out[rank] >= 0:
            rank += np.uint32(1)
        if rank < len(out):
            out[rank] = items[np.uint32(top[index])]


@kernel
def rank_rows(items: Array, scores: Array, k: int) -> Array:
    """Each row's `k` best items in order, padded with -1. Ties go to the earlier column; -inf is left out."""
    out = np.full((len(scores), k), -1, np.int32)
    for row in range(len(scores)):
        write_ranked(items[row], scores[row], out[row])
    return out


@kernel
def find_in_rows(items: Array, members: Array, marks: Array) -> Array:
    """`np.isin` row by row. Padding (-1) is false, and `marks` is an index scratch array."""
    out = np.zeros(items.shape, np.bool_)
    for row in range(len(items)):
        for member in members[row]:
            if member >= 0:
                marks[member] = 0
        for column, item in enumerate(items[row]):
            out[row, column] = item >= 0 and marks[item] == 0
        for member in members[row]:
            marks[member] = -1
    return out
