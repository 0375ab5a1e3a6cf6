"""SIMD vectors of 16 floats, for compiled code that must keep its sums in registers.

A lane is one element of a vector. LLVM splits the vectors on narrower processors. Indices are into the flat array, and
nothing checks them.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from dmlx.intrinsics import item_address

LANES = 16
_INT = ir.IntType(32)


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes({dtype})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


def _call_llvm(builder: Any, name: str, vector: Any, result: Any, args: list[Any], **flags: Any) -> Any:
    suffix = f"v{LANES}{'f32' if vector.element == ir.FloatType() else 'f64'}"
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name.format(suffix)), args, **flags)


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(_INT, LANES)([_INT(lane) for lane in range(LANES)])
    return builder.icmp_signed("<", lanes, _repeated(builder, builder.trunc(count, _INT)))


@intrinsic
def load(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """Return the first `count` lanes from array[index:], and zeros in the others."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        address = builder.bitcast(item_address(context, builder, signature, args), vector.as_pointer())
        operands = [address, _INT(1), _first_lanes(builder, args[2]), vector(None)]
        return _call_llvm(builder, "llvm.masked.load.{}.p0", vector, vector, operands)

    return _Lanes(array.dtype)(array, types.int64, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, count: Any, lanes: Any) -> Any:
    """Write the first `count` lanes to array[index:], rounding them if its floats are narrower."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(_Lanes(array.dtype))
        address = builder.bitcast(item_address(context, builder, signature, args), vector.as_pointer())
        values = args[3] if lanes.dtype == array.dtype else builder.fptrunc(args[3], vector)
        operands = [values, address, _INT(1), _first_lanes(builder, args[2])]
        _call_llvm(builder, "llvm.masked.store.{}.p0", vector, ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64, lanes), generate


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Return `value` in every lane."""
    return _Lanes(value)(value), lambda context, builder, signature, args: _repeated(builder, args[0])


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return first × second + addend in each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "llvm.fmuladd.{}", args[0].type, args[0].type, list(args))

    return first(first, first, first), generate


@intrinsic
def standardised(typing: Any, narrow: Any, centres: Any, factors: Any) -> Any:
    """Return (narrow − centres) × factors in the wider type, or 0 for NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms = builder.fmul(builder.fsub(builder.fpext(args[0], args[1].type), args[1]), args[2])
        return builder.select(builder.fcmp_ordered("ord", args[0], args[0]), terms, terms.type(None))

    return centres(narrow, centres, centres), generate


@intrinsic
def minimum(typing: Any, first: Any, second: Any) -> Any:
    """Return the smaller value in each lane. Where either is NaN, that is the second."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), *args)

    return first(first, first), generate


@intrinsic
def reduce_min(typing: Any, lanes: Any) -> Any:
    """Return the smallest lane. No lane may be NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0].type
        return _call_llvm(builder, "llvm.vector.reduce.fmin.{}", vector, vector.element, list(args), fastmath=("nnan",))

    return lanes.dtype(lanes), generate


@intrinsic
def reduce_sum(typing: Any, lanes: Any) -> Any:
    """Return the sum of the lanes, in an order that depends on the processor type alone."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0].type
        operands = [vector.element(-0.0), args[0]]
        return _call_llvm(
            builder, "llvm.vector.reduce.fadd.{}", vector, vector.element, operands, fastmath=("reassoc",)
        )

    return lanes.dtype(lanes), generate


@intrinsic
def not_above(typing: Any, lanes: Any, limit: Any) -> Any:
    """Return a bit mask of each lane that is at most `limit`, or where either is NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.fcmp_unordered("<=", args[0], _repeated(builder, args[1]))
        return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(lanes, lanes.dtype), generate
