"""Inner loops that keep a vector in registers. Numba's own loops store it and check for overlap at every step.

LLVM splits each vector into whatever the CPU has. Offsets are flat and unchecked.
"""

from typing import Any

from llvmlite import ir
from numba import float32, int32, intp, void
from numba.core import cgutils
from numba.extending import intrinsic

# Numba supplies an intrinsic's first argument, which its type hints do not say.
untyped_intrinsic: Any = intrinsic

FLOAT_LANES = 64
BYTE_LANES = 256

_INT8, _INT32 = ir.IntType(8), ir.IntType(32)


@untyped_intrinsic
def count_edges_below(typing: Any, values: Any, offset: Any, missing: Any, edges: Any, first: Any, out: Any) -> Any:
    """For FLOAT_LANES float32 `values` from `offset`, writes `first` plus the number of `edges` below each to `out`.

    NaN is read as `missing`. `out` is int8 or int32.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, thresholds, target = _unpack_arrays(context, builder, signature, arguments, (0, 3, 5))
        lanes = _load(builder, source, arguments[1], FLOAT_LANES)
        replacement = _broadcast(builder, arguments[2], FLOAT_LANES)
        lanes = builder.select(builder.fcmp_unordered("uno", lanes, lanes), replacement, lanes)
        count_type = ir.VectorType(_INT32, FLOAT_LANES)
        counts = cgutils.alloca_once_value(builder, _broadcast(builder, arguments[4], FLOAT_LANES))
        with cgutils.for_range(builder, thresholds.nitems) as loop:
            edge = _broadcast(builder, builder.load(builder.gep(thresholds.data, [loop.index])), FLOAT_LANES)
            is_above = builder.zext(builder.fcmp_ordered(">", lanes, edge), count_type)
            builder.store(builder.add(builder.load(counts), is_above), counts)
        result = builder.trunc(builder.load(counts), ir.VectorType(target.data.type.pointee, FLOAT_LANES))
        _store(builder, result, target, arguments[1])

    return void(values, intp, float32, edges, int32, out), generate


@untyped_intrinsic
def add_leaf_codes(typing: Any, splits: Any, first: Any, stop: Any, bins: Any, out: Any, offset: Any) -> Any:
    """Adds the code of the leaf that each of BYTE_LANES rows reaches in one tree to `out`, from `offset`.

    `splits[first:stop]` are the tree's, in preorder: int32 (offset into `bins`, threshold, code of the leftmost leaf,
    code of the right child's leftmost leaf), with each of the last three repeated in all four bytes. A row is at a
    split exactly when its code so far is that of the split's leftmost leaf.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table, source, target = _unpack_arrays(context, builder, signature, arguments, (0, 3, 4))
        vector, index = ir.VectorType(_INT8, BYTE_LANES), arguments[1].type
        codes = cgutils.alloca_once_value(builder, vector([0] * BYTE_LANES))
        with cgutils.for_range(builder, arguments[2], start=arguments[1]) as loop:
            split = builder.gep(table.data, [builder.mul(loop.index, index(4))])
            column, *words = (builder.load(builder.gep(split, [index(field)])) for field in range(4))
            threshold, left, right = (
                builder.bitcast(_broadcast(builder, word, BYTE_LANES // 4), vector) for word in words
            )
            current = builder.load(codes)
            is_above = builder.icmp_signed(">", _load(builder, source, column, BYTE_LANES), threshold)
            goes_right = builder.and_(builder.icmp_signed("==", current, left), is_above)
            builder.store(builder.select(goes_right, right, current), codes)
        total = builder.add(_load(builder, target, arguments[5], BYTE_LANES), builder.load(codes))
        _store(builder, total, target, arguments[5])

    return void(splits, intp, intp, bins, out, intp), generate


def _unpack_arrays(context: Any, builder: Any, signature: Any, arguments: Any, indices: tuple[int, ...]) -> list[Any]:
    return [context.make_array(signature.args[index])(context, builder, arguments[index]) for index in indices]


def _broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, lane_count)(None))


def _load(builder: Any, array: Any, offset: Any, lane_count: int) -> Any:
    vector = ir.VectorType(array.data.type.pointee, lane_count)
    return builder.load(builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer()), align=1, typ=vector)


def _store(builder: Any, vector: Any, array: Any, offset: Any) -> None:
    builder.store(vector, builder.bitcast(builder.gep(array.data, [offset]), vector.type.as_pointer()), align=1)
