"""SIMD vectors for compiled code, written as portable LLVM. A processor with narrower registers splits each vector.

The compiler vectorises long loops well, but a row of 28 numbers spends its time in such a loop's prologue and
remainder. Explicit vectors have neither, stay in registers, and fix the order of a sum. A *lane* is one element of a
vector. Every operation but `multiply_add` rounds as its scalar form does, on every processor.

A vector starts from a function that `loader`, `partial_loader` or `repeater` has made for one number of lanes. All the
other operations take vectors of any length, and arithmetic takes a scalar in place of any vector but one. Indices are
into the flat array, and nothing checks them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, register_model

from dmlx.intrinsics import call_llvm, in_all_lanes, vector_address

WIDTH = 8  # the lanes of `load` and `repeat`: as 64-bit numbers, they fill one register of AVX-512

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


class _Vector(types.Type):
    def __init__(self, dtype: Any, n_lanes: int) -> None:
        self.dtype = dtype
        self.n_lanes = n_lanes
        super().__init__(f"vector({dtype}, {n_lanes})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.n_lanes))


def _suffix(vector: Any) -> str:
    """Return how the name of an LLVM function spells a vector's type."""
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"


def _holds_integers(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _shuffled(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _lane_numbers(integer_type: Any, n_lanes: int) -> Any:
    return ir.VectorType(integer_type, n_lanes)(list(range(n_lanes)))


def _first_lanes(builder: Any, count: Any, n_lanes: int) -> Any:
    """Return a mask of the first `count` lanes."""
    return builder.icmp_signed("<", _lane_numbers(count.type, n_lanes), in_all_lanes(builder, count, n_lanes))


def _converted(context: Any, builder: Any, vector: Any, dtype: Any) -> Any:
    """Return a vector as one of `dtype`, which is its own type or a float."""
    target = context.get_value_type(_Vector(dtype, vector.type.count))
    if vector.type == target:
        return vector
    if _holds_integers(vector):
        return builder.sitofp(vector, target)
    return builder.fpext(vector, target) if dtype == types.float64 else builder.fptrunc(vector, target)


def _sum(builder: Any, first: Any, second: Any) -> Any:
    return builder.add(first, second) if _holds_integers(first) else builder.fadd(first, second)


def _difference(builder: Any, first: Any, second: Any) -> Any:
    return builder.sub(first, second) if _holds_integers(first) else builder.fsub(first, second)


def _llvm_function(name: str) -> Callable[..., Any]:
    return lambda builder, *args: call_llvm(builder, f"llvm.{name}.{_suffix(args[0])}", args[0].type, args)


def _lanewise(build: Callable[..., Any], *operands: Any, result: Any = None) -> Any:
    """Return an intrinsic's signature and code for ``build(builder, *vectors)``, with scalars repeated in each lane."""
    kind = next(operand for operand in operands if isinstance(operand, _Vector))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg if isinstance(arg.type, ir.VectorType) else in_all_lanes(builder, arg, kind.n_lanes) for arg in args
        ]
        return build(builder, *vectors)

    return (result or kind)(*(kind if isinstance(operand, _Vector) else kind.dtype for operand in operands)), generate


def loader(n_lanes: int, dtype: Any = None, step: int = 1) -> Any:
    """Return ``load(array, index)``, which reads `n_lanes` items from ``index * step`` on, as `dtype` if given."""

    @intrinsic
    def load(typing: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = vector_address(context, builder, signature, args, n_lanes, step)
            return _converted(context, builder, builder.load(address, align=1), signature.return_type.dtype)

        return _Vector(dtype or array.dtype, n_lanes)(array, types.int64), generate

    return load


def partial_loader(n_lanes: int, dtype: Any = None) -> Any:
    """Return ``load(array, index, count)``, which reads at most `count` items, and leaves 0 in the other lanes."""

    @intrinsic
    def load_first(typing: Any, array: Any, index: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = vector_address(context, builder, signature, args, n_lanes)
            zeros = context.get_value_type(_Vector(array.dtype, n_lanes))(None)
            operands = [address, _INT32(1), _first_lanes(builder, args[2], n_lanes), zeros]
            vector = call_llvm(builder, f"llvm.masked.load.{_suffix(zeros)}.p0", zeros.type, operands)
            return _converted(context, builder, vector, signature.return_type.dtype)

        return _Vector(dtype or array.dtype, n_lanes)(array, types.int64, types.int32), generate

    return load_first


def repeater(n_lanes: int, dtype: Any = None) -> Any:
    """Return ``repeat(value)``, which puts a number in each of `n_lanes`, as `dtype` if it is given."""

    @intrinsic
    def repeat(typing: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return in_all_lanes(builder, args[0], n_lanes)

        kind = dtype or types.unliteral(value)
        return _Vector(kind, n_lanes)(kind), generate

    return repeat


def transposer(n_lanes: int, step: int) -> Any:
    """Return ``transpose(array, index, square)``, which writes column c of `square` from ``index + c * step`` on.

    The square has `n_lanes` rows and columns. That is a power of two, and `step` is a multiple of it.
    """

    @intrinsic
    def transpose(typing: Any, array: Any, index: Any, square: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            target = vector_address(context, builder, signature, args, n_lanes)
            source = builder.bitcast(context.make_array(square)(context, builder, args[2]).data, target.type)
            rows = [builder.load(builder.gep(source, [_INT32(row)]), align=1) for row in range(n_lanes)]
            half = n_lanes // 2
            orders = [[first + lane // 2 + lane % 2 * n_lanes for lane in range(n_lanes)] for first in (0, half)]
            for _ in range(half.bit_length()):
                rows = [_shuffled(builder, rows[i], rows[i + half], order) for i in range(half) for order in orders]
            for number, row in enumerate(rows):
                builder.store(row, builder.gep(target, [_INT32(number * step // n_lanes)]), align=1)
            return context.get_dummy_value()

        return types.void(array, types.int64, square), generate

    return transpose


load = loader(WIDTH)
repeat = repeater(WIDTH)


def _storing(array: Any, vector: Any, step: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], vector_address(context, builder, signature, args, vector.n_lanes, step), align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, _Vector(array.dtype, vector.n_lanes)), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector from array[index] on."""
    return _storing(array, vector, 1)


@intrinsic
def store_line(typing: Any, array: Any, line: Any, vector: Any) -> Any:
    """Write one line of an array whose last axis is as long as the vector."""
    return _storing(array, vector, vector.n_lanes)


@intrinsic
def store_first(typing: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write at most `count` lanes from array[index] on, rounding them if its floats are narrower."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _converted(context, builder, args[3], array.dtype)
        address = vector_address(context, builder, signature, args, vector.n_lanes)
        operands = [values, address, _INT32(1), _first_lanes(builder, args[2], vector.n_lanes)]
        call_llvm(builder, f"llvm.masked.store.{_suffix(values)}.p0", ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int32, vector), generate


def _converting(vector: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _converted(context, builder, args[0], dtype)

    return _Vector(dtype, vector.n_lanes)(vector), generate


@intrinsic
def as_float64(typing: Any, vector: Any) -> Any:
    return _converting(vector, types.float64)


@intrinsic
def as_float32(typing: Any, vector: Any) -> Any:
    return _converting(vector, types.float32)


@intrinsic
def add(typing: Any, first: Any, second: Any) -> Any:
    return _lanewise(_sum, first, second)


@intrinsic
def subtract(typing: Any, first: Any, second: Any) -> Any:
    return _lanewise(_difference, first, second)


@intrinsic
def multiply(typing: Any, first: Any, second: Any) -> Any:
    return _lanewise(lambda builder, *args: builder.fmul(*args), first, second)


@intrinsic
def divide(typing: Any, first: Any, second: Any) -> Any:
    return _lanewise(lambda builder, *args: builder.fdiv(*args), first, second)


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return first × second + addend, which a processor with a fused instruction rounds only once."""
    return _lanewise(_llvm_function("fmuladd"), first, second, addend)


@intrinsic
def add_pair_products(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """Read the bits of each lane as two int16, and add their two products to the int32 in the bits of `addend`."""

    def build(builder: Any, *args: Any) -> Any:
        count = args[0].type.count
        halves = ir.VectorType(ir.IntType(16), 2 * count)
        factors = (builder.sext(builder.bitcast(arg, halves), ir.VectorType(_INT32, 2 * count)) for arg in args[:2])
        products = builder.mul(*factors)
        even = _shuffled(builder, products, products, range(0, 2 * count, 2))
        sums = builder.add(even, _shuffled(builder, products, products, range(1, 2 * count, 2)))
        return builder.bitcast(builder.add(builder.bitcast(args[2], sums.type), sums), args[2].type)

    return _lanewise(build, first, second, addend)


@intrinsic
def from_integers(typing: Any, vector: Any) -> Any:
    """Return the int32 in the bits of each lane, as a float32."""

    def build(builder: Any, lanes: Any) -> Any:
        return builder.sitofp(builder.bitcast(lanes, ir.VectorType(_INT32, lanes.type.count)), lanes.type)

    return _lanewise(build, vector)


@intrinsic
def absolute(typing: Any, vector: Any) -> Any:
    return _lanewise(_llvm_function("fabs"), vector)


@intrinsic
def square_root(typing: Any, vector: Any) -> Any:
    return _lanewise(_llvm_function("sqrt"), vector)


def _if_floats(relation: str) -> Callable[..., Any]:
    return lambda builder, *args: builder.select(builder.fcmp_ordered(relation, *args[:2]), *args[2:])


@intrinsic
def if_less(typing: Any, first: Any, second: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``if_true if first < second else if_false`` in each lane."""
    return _lanewise(_if_floats("<"), first, second, if_true, if_false)


@intrinsic
def if_equal(typing: Any, first: Any, second: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``if_true if first == second else if_false`` in each lane."""
    return _lanewise(_if_floats("=="), first, second, if_true, if_false)


@intrinsic
def centred(typing: Any, values: Any, centres: Any) -> Any:
    """Return values − centres, with 0 where a value is NaN."""

    def build(builder: Any, values: Any, centres: Any) -> Any:
        return _if_floats("==")(builder, values, values, builder.fsub(values, centres), values.type(None))

    return _lanewise(build, values, centres)


@intrinsic
def replace_past_cut(typing: Any, vector: Any, old: Any, new: Any, values: Any, shift: Any, mask: Any, cut: Any) -> Any:
    """Return unsigned `vector` with `new` in each lane that is `old` and has ``(values - shift) & mask > cut``."""

    def build(builder: Any, vector: Any, old: Any, new: Any, values: Any, shift: Any, mask: Any, cut: Any) -> Any:
        is_past = builder.icmp_unsigned(">", builder.and_(builder.sub(values, shift), mask), cut)
        return builder.select(builder.and_(is_past, builder.icmp_unsigned("==", vector, old)), new, vector)

    return _lanewise(build, vector, old, new, values, shift, mask, cut)


@intrinsic
def keep_first(typing: Any, vector: Any, count: Any, other: Any) -> Any:
    """Return the first `count` lanes of `vector`, and the number `other` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_kept = _first_lanes(builder, args[1], vector.n_lanes)
        return builder.select(is_kept, args[0], in_all_lanes(builder, args[2], vector.n_lanes))

    return vector(vector, types.int64, vector.dtype), generate


@intrinsic
def shifted(typing: Any, earlier: Any, vector: Any) -> Any:
    """Return `vector` moved up by one lane, after the last lane of `earlier`."""
    order = range(vector.n_lanes - 1, 2 * vector.n_lanes - 1)
    return _lanewise(lambda builder, first, second: _shuffled(builder, first, second, order), earlier, vector)


@intrinsic
def not_above(typing: Any, vector: Any, limit: Any) -> Any:
    """Return a bit mask of each lane that is at most `limit`, or where either is NaN."""

    def build(builder: Any, *args: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_unordered("<=", *args), ir.IntType(args[0].type.count))
        return builder.zext(mask, _INT64)

    return _lanewise(build, vector, limit, result=types.int64)


@intrinsic
def reduce_sum(typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, by adding the upper half to the lower one until one lane is left."""

    def build(builder: Any, lanes: Any) -> Any:
        while half := lanes.type.count // 2:
            halves = (_shuffled(builder, lanes, lanes, range(first, first + half)) for first in (0, half))
            lanes = _sum(builder, *halves)
        return builder.extract_element(lanes, _INT32(0))

    return _lanewise(build, vector, result=vector.dtype)


@intrinsic
def keep_greater(typing: Any, best: Any, starts: Any, values: Any, start: Any) -> Any:
    """Return the greater of `best` and `values` in each lane, and `starts` with `start` where that is the value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_greater = builder.fcmp_ordered(">", args[2], args[0])
        greater = builder.select(is_greater, args[2], args[0])
        places = builder.select(is_greater, in_all_lanes(builder, args[3], starts.n_lanes), args[1])
        return context.make_tuple(builder, signature.return_type, [greater, places])

    return types.Tuple([best, starts])(best, starts, best, starts.dtype), generate


@intrinsic
def first_greatest(typing: Any, best: Any, starts: Any) -> Any:
    """Return the greatest lane of float64 `best`, and the least int64 start plus lane number where it is.

    The lanes must not be NaN, and negative ones must be equal, so that their bits sort as they do.
    """
    n_lanes = best.n_lanes

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], args[1].type)
        greatest = call_llvm(builder, f"llvm.vector.reduce.smax.{_suffix(bits)}", _INT64, [bits])
        is_greatest = builder.icmp_signed("==", bits, in_all_lanes(builder, greatest, n_lanes))
        positions = builder.add(args[1], _lane_numbers(_INT64, n_lanes))
        places = builder.select(is_greatest, positions, bits.type([-1] * n_lanes))
        place = call_llvm(builder, f"llvm.vector.reduce.umin.{_suffix(bits)}", _INT64, [places])
        return context.make_tuple(builder, signature.return_type, [builder.bitcast(greatest, ir.DoubleType()), place])

    operands = (_Vector(types.float64, n_lanes), _Vector(types.int64, n_lanes))
    return types.Tuple([types.float64, types.int64])(*operands), generate
