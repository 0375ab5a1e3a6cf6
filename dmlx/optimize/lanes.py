"""Rows of weights as `dmlx.simd` vectors of float64: their products, and arrays padded and aligned for them."""

import math
from typing import Any

import numpy as np
from numba.core import types

from dmlx import simd
from dmlx.jit import helper
from dmlx.simd import multiply, multiply_add, reduce_sum, store

N_LANES = simd.WIDTH

# load(array, index) reads float32 or float64 items from array.flat[index] on, as float64.
load = simd.loader(N_LANES, types.float64)
# load_part(array, index, count) reads only the first `count` of them, and leaves 0 in the other lanes.
load_part = simd.partial_loader(N_LANES, types.float64)
# spread(value) returns the value in every lane, as float64.
spread = simd.repeater(N_LANES, types.float64)


@helper
def dot(values: np.ndarray, weights: np.ndarray) -> float:
    """Return Σ values × weights. `weights` must go on to a whole number of vectors, with finite numbers."""
    n_whole = len(values) & -N_LANES
    sums = multiply(load_part(values, n_whole, len(values) - n_whole), load(weights, n_whole))
    for start in range(0, n_whole, N_LANES):
        sums = multiply_add(load(values, start), load(weights, start), sums)
    return reduce_sum(sums)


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
