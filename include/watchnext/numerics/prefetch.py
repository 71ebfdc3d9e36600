"""A hint that starts loading a cache line, for kernels whose next random access is known in advance."""

from typing import Any

from llvmlite import ir
from numba import intp, void
from numba.core import cgutils

from watchnext.numerics.simd import untyped_intrinsic


@untyped_intrinsic
def prefetch(typing: Any, array: Any, flat_index: Any) -> Any:
    """Changes no result, and is safe for an index outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        address, integer = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, integer, integer, integer])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, integer(0), integer(3), integer(1)])  # for reading, into every level, data

    return void(array, intp), generate
