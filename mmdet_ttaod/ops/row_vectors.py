"""Numba intrinsics that treat a row of 32 floats as one vector, so that sums stay in registers.

Numba's own loops over so few channels spend most of their time on set-up. LLVM splits the vector to suit the CPU.
NumPy has no bf16, so an int16 array holds bf16 values.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_LLVM_ROW = ir.VectorType(ir.FloatType(), 32)
_INT32 = ir.IntType(32)
_INT32_ROW, _INT16_ROW = ir.VectorType(_INT32, 32), ir.VectorType(ir.IntType(16), 32)
_FMA_FLAGS = ('contract',)


class _Row(types.Type):
    def __init__(self) -> None:
        super().__init__('mmdet_ttaod.row')


@register_model(_Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: _Row) -> None:
        super().__init__(manager, row, _LLVM_ROW)


_ROW = _Row()


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Returns a pointer to one row of a C-contiguous array that is viewed as rows of 32 elements."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = _INT16_ROW if signature.args[0].dtype == types.int16 else _LLVM_ROW
    return builder.gep(builder.bitcast(data, row.as_pointer()), [arguments[1]])


@intrinsic
def zeros(_: Any) -> Any:
    return _ROW(), lambda *_: _LLVM_ROW(None)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = builder.load(_get_row_pointer(context, builder, signature, arguments), align=2)
        if array.dtype == types.int16:
            row = builder.bitcast(builder.shl(builder.zext(row, _INT32_ROW), _INT32_ROW(16)), _LLVM_ROW)
        return row

    return _ROW(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row = arguments[2]
        if array.dtype == types.int16:  # round to nearest, ties away from zero
            rounded = builder.add(builder.bitcast(row, _INT32_ROW), _INT32_ROW(0x8000))
            row = builder.trunc(builder.lshr(rounded, _INT32_ROW(16)), _INT16_ROW)
        builder.store(row, _get_row_pointer(context, builder, signature, arguments), align=2)

    return types.none(array, types.intp, _ROW), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetches the cache line of the element at the flat `index`, which may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        read, l2_locality, data_cache = _INT32(0), _INT32(2), _INT32(1)
        builder.call(
            builder.module.declare_intrinsic('llvm.prefetch', fnty=function_type),
            [address, read, l2_locality, data_cache],
        )

    return types.none(array, types.intp), emit


@intrinsic
def add_scaled(_: Any, total: Any, scale: Any, row: Any) -> Any:
    """`total + scale * row`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, scale, row = arguments
        first = builder.insert_element(_LLVM_ROW(None), scale, _INT32(0))
        scales = builder.shuffle_vector(first, first, _INT32_ROW(None))
        return builder.fadd(total, builder.fmul(scales, row, flags=_FMA_FLAGS), flags=_FMA_FLAGS)

    return _ROW(_ROW, types.float32, _ROW), emit


@intrinsic
def dot(_: Any, left: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _LLVM_ROW])
        reduce_add = cgutils.get_or_insert_function(builder.module, function_type, 'llvm.vector.reduce.fadd.v32f32')
        products = builder.fmul(*arguments, flags=_FMA_FLAGS)
        return builder.call(reduce_add, [ir.FloatType()(-0.0), products], fastmath=('reassoc', *_FMA_FLAGS))

    return types.float32(_ROW, _ROW), emit
