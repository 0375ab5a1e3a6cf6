"""Machine instructions that Numba does not expose, written as portable LLVM. Only compiled code can call them.

These take and return scalars or arrays. `dmlx.simd` has the operations on vectors.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic


def item_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Return the address of item args[1] of the flat array args[0]."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def vector_address(context: Any, builder: Any, signature: Any, args: Any, n_lanes: int, step: int = 1) -> Any:
    """Return the address of item ``args[1] * step`` of the flat array args[0], as that of a vector of its items."""
    index = builder.mul(args[1], args[1].type(step))
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), n_lanes)
    return builder.bitcast(item_address(context, builder, signature, [args[0], index]), vector.as_pointer())


def in_all_lanes(builder: Any, value: Any, n_lanes: int) -> Any:
    """Return a vector that repeats a scalar."""
    first = builder.insert_element(ir.VectorType(value.type, n_lanes)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), n_lanes)(None))


def call_llvm(builder: Any, name: str, result_type: Any, args: Any) -> Any:
    """Call one of LLVM's own functions."""
    prototype = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)


@intrinsic
def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        address = builder.bitcast(item_address(context, builder, signature, args), cgutils.voidptr_t)
        builder.call(function, [address, word(0), word(3), word(1)])  # for reading, into every cache level, as data
        return context.get_dummy_value()

    return types.void(array, index), generate


@intrinsic
def _load_word(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(item_address(context, builder, signature, args), ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return types.int64(array, index), generate


@intrinsic
def _load_uint16(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(item_address(context, builder, signature, args), ir.IntType(16).as_pointer())
        return builder.zext(builder.load(address, align=1), ir.IntType(64))

    return types.int64(array, index), generate


@intrinsic
def _lowest_bit(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.and_(builder.cttz(args[0], ir.IntType(1)(0)), ir.IntType(64)(127))

    return types.int64(word), generate


@intrinsic
def _bit_length(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(word), generate


@intrinsic
def _count_bits(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(word), generate


@intrinsic
def _take_marks(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        address = vector_address(context, builder, signature, args, vector.count)
        marked = builder.icmp_unsigned("!=", builder.load(address, align=1), vector(None))
        builder.store(vector(None), address, align=1)
        return builder.bitcast(marked, ir.IntType(64))

    return types.uint64(array, index), generate


@intrinsic
def _choose(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic
def _add_pair(typing_context: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(64), 2)
        address = vector_address(context, builder, signature, args, vector.count)
        pair = vector(None)
        for position, value in enumerate(args[2:]):
            pair = builder.insert_element(pair, value, ir.IntType(32)(position))
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)
        return context.get_dummy_value()

    return types.void(array, index, types.int64, types.int64), generate


@intrinsic
def _count_less(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = vector_address(context, builder, signature, args, 16)
        repeated = in_all_lanes(builder, args[2], 16)
        compare = builder.icmp_signed if isinstance(array.dtype, types.Integer) else builder.fcmp_ordered
        is_less = builder.bitcast(compare("<", builder.load(address, align=1), repeated), ir.IntType(16))
        return builder.ctpop(builder.zext(is_less, ir.IntType(64)))

    return types.int64(array, index, array.dtype), generate


@intrinsic
def _array_at(typing_context: Any, address: Any, length: Any, dtype: Any) -> Any:
    kind = types.Array(dtype.instance_type, 1, "C", readonly=True)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), generate


# array_at(address, length, dtype) returns the read-only array there. `numba.carray` needs reference counting.
array_at = cast(Callable[[Any, Any, Any], np.ndarray], _array_at)
# count_less(array, index, value) returns how many of the 16 items from `index` on are less than `value`.
count_less = cast(Callable[[np.ndarray, Any, Any], int], _count_less)
# add_pair(array, index, a, b) adds a and b to the int64 items at index and index + 1, in one vector instruction.
add_pair = cast(Callable[[np.ndarray, Any, Any, Any], None], _add_pair)
# choose(condition, a, b) returns the integer `a if condition else b` without a branch, which could be mispredicted.
choose = cast(Callable[[Any, Any, Any], int], _choose)
# prefetch(array, index) starts to load array.flat[index] into the processor's cache. Any index is safe.
prefetch = cast(Callable[[np.ndarray, Any], None], _prefetch)
# load_uint16(array, index) reads two bytes of a uint8 array as one number. They need not be aligned.
load_uint16 = cast(Callable[[np.ndarray, Any], int], _load_uint16)
# load_word(array, index) reads eight bytes in the same way, as an int64.
load_word = cast(Callable[[np.ndarray, Any], int], _load_word)
# lowest_bit(word) returns the position of the lowest set bit of a 64-bit word.
lowest_bit = cast(Callable[[Any], int], _lowest_bit)
# bit_length(word) and count_bits(word) are Python's int.bit_length and int.bit_count, for a 64-bit word.
bit_length = cast(Callable[[Any], int], _bit_length)
count_bits = cast(Callable[[Any], int], _count_bits)
# take_marks(array, index) sets 64 bytes to zero, and returns a word with a set bit for each byte that was not zero.
take_marks = cast(Callable[[np.ndarray, Any], np.uint64], _take_marks)
