"""SIMD vectors of floats, for compiled code that must keep its sums in registers.

A lane is one element of a vector. A vector has `LANES` of them, or `TILE` if it holds a value for each row of a tile.
LLVM splits the vectors into the processor's registers. Arithmetic takes a scalar in place of any vector but one.
Indices are into the flat array, and nothing checks them.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic, models, register_model

from dmlx.intrinsics import item_address

LANES = 16
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
TILE = 64 if "+avx512f" in _FEATURES else 16  # four such vectors of sums must fit in registers; no result depends on it
HAS_PAIR_PRODUCTS = "+avx512vnni" in _FEATURES  # whether `add_pair_products` is twice as quick as `multiply_add`
_INT = ir.IntType(32)


class _Lanes(types.Type):
    def __init__(self, dtype: Any, count: int = LANES) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"lanes({dtype}, {count})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


def _call_llvm(builder: Any, name: str, vector: Any, result: Any, args: Any) -> Any:
    suffix = f"v{vector.count}{'f32' if vector.element == ir.FloatType() else 'f64'}"
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name.format(suffix)), args)


def _shuffled(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))([_INT(lane) for lane in lanes]))


def _repeated(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT(0))
    return _shuffled(builder, first, first, [0] * count)


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(_INT, LANES)([_INT(lane) for lane in range(LANES)])
    return builder.icmp_signed("<", lanes, _repeated(builder, builder.trunc(count, _INT), LANES))


def _vector_at(context: Any, builder: Any, signature: Any, args: Any, count: int) -> Any:
    vector = context.get_value_type(_Lanes(signature.args[0].dtype, count))
    return builder.bitcast(item_address(context, builder, signature, args), vector.as_pointer())


def _lanewise(build: Callable[..., Any], *operands: Any, result: Any = None) -> Any:
    """Return an intrinsic's signature and code for ``build(builder, *vectors)``, with scalars repeated in each lane."""
    kind = next(operand for operand in operands if isinstance(operand, _Lanes))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return build(
            builder,
            *(arg if isinstance(arg.type, ir.VectorType) else _repeated(builder, arg, kind.count) for arg in args),
        )

    return (result or kind)(*(kind if isinstance(operand, _Lanes) else kind.dtype for operand in operands)), generate


def _instruction(name: str) -> Callable[..., Any]:
    return lambda builder, *args: _call_llvm(builder, f"llvm.{name}.{{}}", args[0].type, args[0].type, args)


@intrinsic
def load(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """Return the first `count` of `LANES` lanes from array[index:], and zeros in the others."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        address = _vector_at(context, builder, signature, args, LANES)
        operands = [address, _INT(1), _first_lanes(builder, args[2]), vector(None)]
        return _call_llvm(builder, "llvm.masked.load.{}.p0", vector, vector, operands)

    return _Lanes(array.dtype)(array, types.int64, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, count: Any, lanes: Any) -> Any:
    """Write the first `count` of `LANES` lanes to array[index:], rounding them if its floats are narrower."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(_Lanes(array.dtype))
        values = args[3] if lanes.dtype == array.dtype else builder.fptrunc(args[3], vector)
        operands = [
            values,
            _vector_at(context, builder, signature, args, LANES),
            _INT(1),
            _first_lanes(builder, args[2]),
        ]
        _call_llvm(builder, "llvm.masked.store.{}.p0", vector, ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64, lanes), generate


@intrinsic
def load_line(typing: Any, array: Any, line: Any) -> Any:
    """Return one line of an array whose last axis has `TILE` items."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _vector_at(context, builder, signature, [args[0], args[1].type(0)], TILE)
        return builder.load(builder.gep(first, [args[1]]), align=4)

    return _Lanes(array.dtype, TILE)(array, types.int64), generate


@intrinsic
def store_line(typing: Any, array: Any, line: Any, lanes: Any) -> Any:
    """Write one line of an array whose last axis has `TILE` items."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _vector_at(context, builder, signature, [args[0], args[1].type(0)], TILE)
        builder.store(args[2], builder.gep(first, [args[1]]), align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, _Lanes(array.dtype, TILE)), generate


@intrinsic
def transpose(typing: Any, lines: Any, index: Any, square: Any) -> Any:
    """Write the columns of a `square` of `LANES` rows to lines[index:], lines[index + TILE:] and so on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = _vector_at(context, builder, signature, args, LANES)
        source = builder.bitcast(context.make_array(square)(context, builder, args[2]).data, target.type)
        rows = [builder.load(builder.gep(source, [_INT(row)]), align=4) for row in range(LANES)]
        half = LANES // 2
        interleavings = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
        for _ in range(half.bit_length()):
            rows = [_shuffled(builder, rows[i], rows[i + half], lanes) for i in range(half) for lanes in interleavings]
        for number, row in enumerate(rows):
            builder.store(row, builder.gep(target, [_INT(number * TILE // LANES)]), align=4)
        return context.get_dummy_value()

    return types.void(lines, types.int64, square), generate


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Return `value` in each of `LANES` lanes."""
    return _Lanes(value)(value), lambda context, builder, signature, args: _repeated(builder, args[0], LANES)


@intrinsic
def splat_line(typing: Any, value: Any) -> Any:
    """Return `value` as a float32 in each of `TILE` lanes."""
    signature = _Lanes(types.float32, TILE)(types.float32)
    return signature, lambda context, builder, signature, args: _repeated(builder, args[0], TILE)


@intrinsic
def widened(typing: Any, lanes: Any) -> Any:
    """Return float32 lanes as float64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(args[0], context.get_value_type(signature.return_type))

    return _Lanes(types.float64, lanes.count)(lanes), generate


@intrinsic
def narrowed(typing: Any, lanes: Any) -> Any:
    """Return float64 lanes rounded to float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptrunc(args[0], context.get_value_type(signature.return_type))

    return _Lanes(types.float32, lanes.count)(lanes), generate


@intrinsic
def add(typing: Any, first: Any, second: Any) -> Any:
    return _lanewise(lambda builder, *args: builder.fadd(*args), first, second)


@intrinsic
def subtract(typing: Any, first: Any, second: Any) -> Any:
    return _lanewise(lambda builder, *args: builder.fsub(*args), first, second)


@intrinsic
def multiply(typing: Any, first: Any, second: Any) -> Any:
    return _lanewise(lambda builder, *args: builder.fmul(*args), first, second)


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    return _lanewise(_instruction("fmuladd"), first, second, addend)


@intrinsic
def add_pair_products(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """Read the bits of each lane as two int16, and add their two products to the int32 in the bits of `addend`."""

    def build(builder: Any, *args: Any) -> Any:
        count = args[0].type.count
        halves = ir.VectorType(ir.IntType(16), 2 * count)
        factors = (builder.sext(builder.bitcast(arg, halves), ir.VectorType(_INT, 2 * count)) for arg in args[:2])
        products = builder.mul(*factors)
        even = _shuffled(builder, products, products, range(0, 2 * count, 2))
        sums = builder.add(even, _shuffled(builder, products, products, range(1, 2 * count, 2)))
        return builder.bitcast(builder.add(builder.bitcast(args[2], sums.type), sums), args[2].type)

    return _lanewise(build, first, second, addend)


@intrinsic
def from_integers(typing: Any, lanes: Any) -> Any:
    """Return the int32 in the bits of each lane, as a float32."""

    def build(builder: Any, vector: Any) -> Any:
        return builder.sitofp(builder.bitcast(vector, ir.VectorType(_INT, vector.type.count)), vector.type)

    return _lanewise(build, lanes)


@intrinsic
def absolute(typing: Any, lanes: Any) -> Any:
    return _lanewise(_instruction("fabs"), lanes)


@intrinsic
def square_root(typing: Any, lanes: Any) -> Any:
    return _lanewise(_instruction("sqrt"), lanes)


@intrinsic
def if_less(typing: Any, first: Any, second: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``if_true if first < second else if_false`` in each lane."""

    def build(builder: Any, *args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return _lanewise(build, first, second, if_true, if_false)


@intrinsic
def if_equal(typing: Any, first: Any, second: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``if_true if first == second else if_false`` in each lane."""

    def build(builder: Any, *args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *args[:2]), *args[2:])

    return _lanewise(build, first, second, if_true, if_false)


@intrinsic
def not_above(typing: Any, lanes: Any, limit: Any) -> Any:
    """Return a bit mask of each lane that is at most `limit`, or where either is NaN."""

    def build(builder: Any, *args: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_unordered("<=", *args), ir.IntType(args[0].type.count))
        return builder.zext(mask, ir.IntType(64))

    return _lanewise(build, lanes, limit, result=types.int64)


@intrinsic
def reduce_sum(typing: Any, lanes: Any) -> Any:
    """Return the sum of the lanes, in a fixed order: the halves are added until one lane is left."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0]
        while (half := vector.type.count // 2) > 0:
            halves = (_shuffled(builder, vector, vector, range(first, first + half)) for first in (0, half))
            vector = builder.fadd(*halves)
        return builder.extract_element(vector, _INT(0))

    return lanes.dtype(lanes), generate


@intrinsic
def shifted(typing: Any, earlier: Any, lanes: Any) -> Any:
    """Return `lanes` moved up by one, after the last lane of `earlier`."""
    order = range(LANES - 1, 2 * LANES - 1)
    return _lanewise(lambda builder, first, second: _shuffled(builder, first, second, order), earlier, lanes)
