"""Vectors of eight float64 lanes for kernels, written as portable LLVM. Only compiled code can use them.

The compiler vectorises long loops well, but a row of 28 numbers spends its time in such a loop's prologue and
remainder. Explicit vectors have neither, stay in registers, and fix the order of a sum. A processor with narrower
registers splits each vector. No index is checked.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from dmlx.intrinsics import item_address
from dmlx.jit import helper

N_LANES = 8

_INDEX = ir.IntType(32)
_VECTOR = ir.VectorType(ir.DoubleType(), N_LANES)


class _Float64Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Float64Lanes")


@register_model(_Float64Lanes)
class _Float64LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_LANES = _Float64Lanes()


def _vector_address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """Return the address of item args[1] of the flat array args[0] as that of a vector, and the vector's type."""
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), N_LANES)
    return builder.bitcast(item_address(context, builder, signature, args), vector.as_pointer()), vector


def _widened(builder: Any, vector: Any) -> Any:
    return vector if vector.type == _VECTOR else builder.fpext(vector, _VECTOR)


def _shuffled(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(order))(order))


def _repeated(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, N_LANES)(None), value, _INDEX(0))
    return _shuffled(builder, vector, [0] * N_LANES)


@intrinsic
def _spread(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _repeated(builder, args[0])

    return _LANES(types.float64), generate


@intrinsic
def _load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, _ = _vector_address(context, builder, signature, args)
        return _widened(builder, builder.load(address, align=4))

    return _LANES(array, index), generate


@intrinsic
def _load_part(typing_context: Any, array: Any, index: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, vector = _vector_address(context, builder, signature, args)
        numbers = ir.VectorType(_INDEX, N_LANES)(list(range(N_LANES)))
        mask = builder.icmp_signed("<", numbers, _repeated(builder, args[2]))
        prototype = ir.FunctionType(vector, [address.type, _INDEX, mask.type, vector])
        name = f"llvm.masked.load.v{N_LANES}f{signature.args[0].dtype.bitwidth}.p0"
        function = cgutils.get_or_insert_function(builder.module, prototype, name)
        return _widened(builder, builder.call(function, [address, _INDEX(4), mask, vector(None)]))

    return _LANES(array, index, types.int32), generate


@intrinsic
def _store(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _vector_address(context, builder, signature, args)[0], align=8)
        return context.get_dummy_value()

    return types.void(array, index, _LANES), generate


@intrinsic
def _multiply_add(typing_context: Any, first: Any, second: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prototype = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.fmuladd.v{N_LANES}f64")
        return builder.call(function, args)

    return _LANES(_LANES, _LANES, _LANES), generate


@intrinsic
def _multiply(typing_context: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(*args)

    return _LANES(_LANES, _LANES), generate


@intrinsic
def _centred(typing_context: Any, values: Any, centres: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", args[0], args[0]), builder.fsub(*args), _VECTOR(None))

    return _LANES(_LANES, _LANES), generate


@intrinsic
def _total(typing_context: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0]
        while (half := vector.type.count // 2) > 0:
            numbers = list(range(2 * half))
            vector = builder.fadd(
                _shuffled(builder, vector, numbers[:half]), _shuffled(builder, vector, numbers[half:])
            )
        return builder.extract_element(vector, _INDEX(0))

    return types.float64(_LANES), generate


# spread(value) returns a vector with the value in every lane.
spread = cast(Callable[[Any], Any], _spread)
# load(array, index) reads eight float32 or float64 items from array.flat[index] on.
load = cast(Callable[[np.ndarray, Any], Any], _load)
# load_part(array, index, count) reads only the first `count` of them, and leaves 0 in the other lanes.
load_part = cast(Callable[[np.ndarray, Any, Any], Any], _load_part)
# store(array, index, lanes) writes eight items of a float64 array.
store = cast(Callable[[np.ndarray, Any, Any], None], _store)
# multiply(a, b) returns a × b, and multiply_add(a, b, c) returns a × b + c.
multiply = cast(Callable[[Any, Any], Any], _multiply)
multiply_add = cast(Callable[[Any, Any, Any], Any], _multiply_add)
# centred(values, centres) returns values − centres, with 0 where a value is NaN.
centred = cast(Callable[[Any, Any], Any], _centred)
# total(lanes) returns the sum of the lanes.
total = cast(Callable[[Any], float], _total)


@helper
def dot(values: np.ndarray, weights: np.ndarray) -> float:
    """Return Σ values × weights. `weights` must go on to a whole number of vectors, with finite numbers."""
    n_whole = len(values) & -N_LANES
    sums = multiply(load_part(values, n_whole, len(values) - n_whole), load(weights, n_whole))
    for start in range(0, n_whole, N_LANES):
        sums = multiply_add(load(values, start), load(weights, start), sums)
    return total(sums)


@helper
def add_multiple(values: np.ndarray, factor: float, weights: np.ndarray) -> None:
    """Add factor × values to `weights`, which are as for `dot`."""
    n_whole = len(values) & -N_LANES
    factors = spread(factor)
    rest = load_part(values, n_whole, len(values) - n_whole)
    store(weights, n_whole, multiply_add(rest, factors, load(weights, n_whole)))
    for start in range(0, n_whole, N_LANES):
        store(weights, start, multiply_add(load(values, start), factors, load(weights, start)))


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float64, first: int = 0) -> np.ndarray:
    """Return an array whose item number `first` starts a cache line, so that no vector from there on spans two."""
    itemsize = np.dtype(dtype).itemsize
    size = math.prod(shape)
    buffer = np.empty(size + 64 // itemsize, dtype)
    skip = (-buffer.ctypes.data // itemsize - first) % (64 // itemsize)
    return buffer[skip : skip + size].reshape(shape)


def padded(weights: np.ndarray, first: int = 0) -> np.ndarray:
    """Return a copy of a matrix with zeros after each row, so that `dot` can take a row from column `first` on."""
    n_rows, n_columns = weights.shape
    result = aligned_empty((n_rows, (n_columns // N_LANES + 2) * N_LANES), first=first)
    result[:, :n_columns] = weights
    result[:, n_columns:] = 0
    return result
