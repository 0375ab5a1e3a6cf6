"""A bounded summary of an ordered column, from which bin edges and quantiles follow.

Values become int64 keys in the same order. A sketch groups the keys that agree but for their last `shift` bits into a
cell, with the smallest shift that leaves at most `capacity` cells. That depends on the set of values alone: not on row
order or blocks, nor on whether a row is repeated or weighted. With few distinct values the sketch is exact.
"""

from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import bit_length
from dmlx.jit import kernel

MISSING_KEY = np.iinfo(np.int64).min
_MAGNITUDE = np.iinfo(np.int64).max


class Sketch(NamedTuple):
    """Cells of neighbouring keys, each with its range and its total weight."""

    low: np.ndarray  # int64 (cells,), ascending: each cell's smallest key
    high: np.ndarray  # int64 (cells,): its largest
    weight: np.ndarray  # float64 (cells,)
    shift: int


def to_keys(values: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort like `values`. NaN becomes MISSING_KEY, and int64 values are their own keys."""
    if values.dtype == np.int64:
        return values
    keys = np.empty(len(values), np.int64)
    _float_keys(values, keys)
    return keys


@kernel(writes=("keys",))
def _float_keys(values: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(values)):
        value = np.float64(values[row]) + 0.0  # adding zero turns -0.0 into 0.0
        bits = np.float64(value).view(np.int64)
        # Flipping all but the sign bit of a negative float makes its bits sort as the float does.
        keys[row] = bits ^ ((bits >> 63) & _MAGNITUDE) if value == value else MISSING_KEY


def from_keys(keys: np.ndarray, is_integer: bool) -> np.ndarray:
    """Return the values that `to_keys` turned into `keys`."""
    return keys if is_integer else (keys ^ ((keys >> 63) & _MAGNITUDE)).view(np.float64)


def sketch_of(values: np.ndarray, weights: np.ndarray | None, capacity: int) -> Sketch:
    """Return the sketch of float or int64 `values`. Missing ones are left out, and `weights` must be positive."""
    if weights is None:
        keys = to_keys(np.sort(values))
        weights = np.empty(0)
    else:
        order = np.argsort(to_keys(values))
        keys = to_keys(values)[order]
        weights = weights[order]
    if len(keys) and MISSING_KEY in (keys[0], keys[-1]):
        present = keys != MISSING_KEY
        keys = keys[present]
        weights = weights[present[: len(weights)]]
    return _collapse(Sketch(keys, keys, weights, 0), capacity)


def merge_sketches(first: Sketch, second: Sketch, capacity: int) -> Sketch:
    """Return the sketch of the values of both."""
    return _collapse(_interleave(first, second), capacity)


def _interleave(first: Sketch, second: Sketch) -> Sketch:
    low, high, weight = (np.concatenate(pair) for pair in zip(first[:3], second[:3], strict=True))
    order = np.argsort(low, kind="stable")
    return Sketch(low[order], high[order], weight[order], max(first.shift, second.shift))


def crowded(sketch: Sketch, n_bins: int) -> np.ndarray:
    """Return a mask of the cells with several values and more weight than a bin, as a tight cluster makes them."""
    return (sketch.low < sketch.high) & (sketch.weight * n_bins > sketch.weight.sum())


def within(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return a mask of the values that fall into one of the cells [low, high]."""
    keys = to_keys(values)
    cell = np.searchsorted(low, keys, "right") - 1
    return (cell >= 0) & (keys <= high[cell])


def refined(sketch: Sketch, replaced: np.ndarray, detail: Sketch) -> Sketch:
    """Return `sketch` with its `replaced` cells exchanged for `detail`, which is a sketch of the values in them."""
    kept = ~replaced
    return _interleave(Sketch(sketch.low[kept], sketch.high[kept], sketch.weight[kept], sketch.shift), detail)


def _collapse(sketch: Sketch, capacity: int) -> Sketch:
    """Group cells that are sorted by `low`. Empty weights stand for ones."""
    size = min(capacity, len(sketch.low))
    out = Sketch(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size), 0)
    n_cells, shift = _group_cells(sketch, capacity, np.zeros(65, np.int64), out)
    return Sketch(out.low[:n_cells], out.high[:n_cells], out.weight[:n_cells], shift)


@kernel(writes=("boundaries", "out"))
def _group_cells(sketch: Sketch, capacity: int, boundaries: np.ndarray, out: Sketch) -> tuple[int, int]:
    low, high, weight, shift = sketch
    # Two neighbours are in different cells for every shift below their highest differing bit.
    for cell in range(1, len(low)):
        if low[cell] != low[cell - 1]:
            boundaries[bit_length(low[cell] ^ low[cell - 1])] += 1
    # Find the smallest shift that leaves at most `capacity` cells.
    n_cells, smallest = 1, 64
    while smallest > shift and n_cells + boundaries[smallest] <= capacity:
        n_cells += boundaries[smallest]
        smallest -= 1
    # Merge the neighbours that agree after that shift.
    n_cells, start = 0, 0
    while start < len(low):
        stop, top, total = start, high[start], 0.0
        while stop < len(low) and low[stop] >> smallest == low[start] >> smallest:
            top = max(top, high[stop])
            total += weight[stop] if len(weight) else 1.0
            stop += 1
        out.low[n_cells], out.high[n_cells], out.weight[n_cells] = low[start], top, total
        n_cells, start = n_cells + 1, stop
    return n_cells, smallest
