"""Vectors of eight integers or floats for the forest's split search, written as portable LLVM.

Every operation rounds as its scalar form does, and sums have a fixed order, so all processors give the same bits. Only
compiled code can call these. Indices are into the flat array, and nothing checks them.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from dmlx.intrinsics import item_address
from dmlx.models.trees.simd import in_all_lanes

WIDTH = 8

_INT = ir.IntType(32)
_LANE_NUMBERS = ir.VectorType(ir.IntType(64), WIDTH)(list(range(WIDTH)))


class _Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


_INTEGERS = _Vector(types.int64)
_FLOATS = _Vector(types.float64)


def _call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _LANE_NUMBERS, in_all_lanes(builder, count, WIDTH))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    vector = context.get_value_type(_Vector(signature.args[0].dtype))
    return builder.bitcast(item_address(context, builder, signature, args), vector.as_pointer()), vector


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Return WIDTH items from array[index] on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args)[0], align=1)

    return _Vector(array.dtype)(array, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write WIDTH items from array[index] on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args)[0], align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, _Vector(array.dtype)), generate


@intrinsic
def clear_first(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """Set `count` int64 items from array[index] on to zero, but at most WIDTH."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, vector = _address(context, builder, signature, args)
        operands = [vector(None), address, _INT(1), _first_lanes(builder, args[2])]
        _call(builder, f"llvm.masked.store.v{WIDTH}i64.p0", ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def keep_first(typing: Any, vector: Any, count: Any, other: Any) -> Any:
    """Return the first `count` lanes of `vector`, and the number `other` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_first_lanes(builder, args[1]), args[0], in_all_lanes(builder, args[2], WIDTH))

    return vector(vector, types.int64, vector.dtype), generate


@intrinsic
def repeat(typing: Any, value: Any) -> Any:
    """Return `value` in every lane."""
    kind = types.unliteral(value)
    return _Vector(kind)(kind), lambda context, builder, signature, args: in_all_lanes(builder, args[0], WIDTH)


@intrinsic
def as_floats(typing: Any, vector: Any) -> Any:
    """Convert int64 to float64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(args[0], context.get_value_type(_FLOATS))

    return _FLOATS(_INTEGERS), generate


@intrinsic
def add(typing: Any, first: Any, second: Any) -> Any:
    name = "fadd" if first == _FLOATS else "add"
    return first(first, first), lambda context, builder, signature, args: getattr(builder, name)(*args)


@intrinsic
def subtract(typing: Any, first: Any, second: Any) -> Any:
    name = "fsub" if first == _FLOATS else "sub"
    return first(first, first), lambda context, builder, signature, args: getattr(builder, name)(*args)


@intrinsic
def multiply(typing: Any, first: Any, second: Any) -> Any:
    return _FLOATS(_FLOATS, _FLOATS), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def divide(typing: Any, first: Any, second: Any) -> Any:
    return _FLOATS(_FLOATS, _FLOATS), lambda context, builder, signature, args: builder.fdiv(*args)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, by adding the upper half to the lower one until one lane is left."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = args[0]
        while half := lanes.type.count // 2:
            orders = (ir.VectorType(_INT, half)(list(range(start, start + half))) for start in (0, half))
            halves = [builder.shuffle_vector(lanes, lanes, order) for order in orders]
            lanes = builder.fadd(*halves) if vector == _FLOATS else builder.add(*halves)
        return builder.extract_element(lanes, _INT(0))

    return vector.dtype(vector), generate


@intrinsic
def keep_greater(typing: Any, best: Any, starts: Any, values: Any, start: Any) -> Any:
    """Return the greater of `best` and `values` in each lane, and `starts` with `start` where that is the value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_greater = builder.fcmp_ordered(">", args[2], args[0])
        greater = builder.select(is_greater, args[2], args[0])
        places = builder.select(is_greater, in_all_lanes(builder, args[3], WIDTH), args[1])
        return context.make_tuple(builder, signature.return_type, [greater, places])

    return types.Tuple([_FLOATS, _INTEGERS])(_FLOATS, _INTEGERS, _FLOATS, types.int64), generate


@intrinsic
def first_greatest(typing: Any, best: Any, starts: Any) -> Any:
    """Return the greatest lane of `best`, and the least start plus lane number among the lanes that equal it.

    The lanes must not be NaN, and negative ones must be equal, so that their bits sort as they do.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        bits = builder.bitcast(args[0], args[1].type)
        greatest = _call(builder, f"llvm.vector.reduce.smax.v{WIDTH}i64", word, [bits])
        is_greatest = builder.icmp_signed("==", bits, in_all_lanes(builder, greatest, WIDTH))
        places = builder.select(is_greatest, builder.add(args[1], _LANE_NUMBERS), args[1].type([-1] * WIDTH))
        place = _call(builder, f"llvm.vector.reduce.umin.v{WIDTH}i64", word, [places])
        return context.make_tuple(builder, signature.return_type, [builder.bitcast(greatest, ir.DoubleType()), place])

    return types.Tuple([types.float64, types.int64])(_FLOATS, _INTEGERS), generate
