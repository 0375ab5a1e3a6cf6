"""Vector instructions for prediction, written as portable LLVM, which splits the vectors on narrower processors.

Only compiled code can call these. Indices are into the flat array, and nothing checks them.
"""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, register_model

from dmlx.intrinsics import item_address

TILE = 512  # rows that are tested at once: eight registers of AVX-512

_INT = ir.IntType(32)
_BYTES = ir.VectorType(ir.IntType(8), TILE)

_tile_of_bytes = type("TileOfBytes", (types.Type,), {})("tile of bytes")


@register_model(type(_tile_of_bytes))
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _BYTES)


def in_all_lanes(builder: Any, value: Any, n_lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, n_lanes)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, n_lanes)(None))


def _vector_at(context: Any, builder: Any, signature: Any, args: Any, vector: Any) -> Any:
    return builder.bitcast(item_address(context, builder, signature, args), vector.as_pointer())


@intrinsic
def zero_tile(typing: Any) -> Any:
    """Return a tile of TILE bytes, all zero."""
    return _tile_of_bytes(), lambda context, builder, signature, args: _BYTES(None)


@intrinsic
def store_tile(typing: Any, array: Any, index: Any, tile: Any) -> Any:
    """Write a tile to the uint8 array[index:]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _vector_at(context, builder, signature, args, _BYTES), align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, tile), generate


@intrinsic
def move_right(typing: Any, array: Any, index: Any, tile: Any, test: Any) -> Any:
    """Return `tile` with `new` for each byte that is `old`, where ``(array[index:] - shift) & mask > cut``.

    `test` is the bytes (shift, mask, cut, old, new).
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shift, mask, cut, old, new = (in_all_lanes(builder, builder.extract_value(args[3], i), TILE) for i in range(5))
        values = builder.load(_vector_at(context, builder, signature, args, _BYTES), align=1)
        is_past = builder.icmp_unsigned(">", builder.and_(builder.sub(values, shift), mask), cut)
        return builder.select(builder.and_(is_past, builder.icmp_unsigned("==", args[2], old)), new, args[2])

    return tile(array, types.int64, tile, types.UniTuple(types.uint8, 5)), generate


@intrinsic
def array_at(typing: Any, address: Any, length: Any, dtype: Any) -> Any:
    """Return the read-only array at an address. `numba.carray` cannot be used where reference counting is off."""
    kind = types.Array(dtype.instance_type, 1, "C", readonly=True)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), generate
