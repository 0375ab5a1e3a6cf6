"""A bounded summary of an ordered column, from which bin edges and quantiles follow.

Values become int64 keys in the same order. A sketch groups the keys that agree but for their last `shift` bits into a
cell, with the smallest shift that leaves at most `capacity` cells. That depends on the set of values alone: not on row
order or blocks, nor on whether a row is repeated or weighted. With few distinct values the sketch is exact.

A block's columns are sorted by NumPy, and one kernel call then groups them all. Merging costs by the cells.
"""

from typing import Any, NamedTuple

import numpy as np

from dmlx.intrinsics import bit_length
from dmlx.jit import helper, kernel, unsigned

MISSING_KEY = np.iinfo(np.int64).min
_MAGNITUDE = np.iinfo(np.int64).max
_SORTED_AT_ONCE = 2**16  # values, whose copies stay in the processor's cache
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # times 2**64


class Sketch(NamedTuple):
    """Cells of neighbouring keys, each with its range and its total weight."""

    low: np.ndarray  # int64 (cells,), ascending: each cell's smallest key
    high: np.ndarray  # int64 (cells,): its largest
    weight: np.ndarray  # float64 (cells,)
    shift: int


class Sketches(NamedTuple):
    """The sketches of several columns, one after another. Column c has the cells ``starts[c] : starts[c + 1]``."""

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray
    shifts: np.ndarray  # int64 (columns,)
    starts: np.ndarray  # int64 (columns + 1,)

    @classmethod
    def of(cls, sketch: Sketch) -> "Sketches":
        """Return the sketches of one column."""
        return cls(*sketch[:3], np.array([sketch.shift], np.int64), np.array([0, len(sketch.low)], np.int64))

    def column(self, position: int) -> Sketch:
        """Return a copy of one column's sketch."""
        cells = slice(self.starts[position], self.starts[position + 1])
        shift = int(self.shifts[position])
        return Sketch(self.low[cells].copy(), self.high[cells].copy(), self.weight[cells].copy(), shift)


def to_keys(values: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort like `values`. NaN becomes MISSING_KEY, and int64 values are their own keys."""
    if values.dtype == np.int64:
        return values
    keys = np.empty(values.shape, np.int64)
    _float_keys(values.ravel(), keys.ravel())
    return keys


@helper
def key_of(value: float) -> int:
    """Return the key of one float."""
    bits = np.float64(np.float64(value) + 0.0).view(np.int64)  # adding zero turns -0.0 into 0.0
    return _flipped(bits) if value == value else MISSING_KEY


@helper
def float_of(key: int) -> float:
    """Return the float that has this key."""
    return np.int64(_flipped(key)).view(np.float64)


@helper
def _flipped(bits: int) -> int:
    """Flipping all but the sign bit of a negative float makes its bits sort as the float does."""
    return bits ^ ((bits >> 63) & _MAGNITUDE)


@kernel(writes=("keys",))
def _float_keys(values: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(values)):
        keys[row] = key_of(values[row])


def from_keys(keys: np.ndarray, is_integer: bool) -> np.ndarray:
    """Return the values that `to_keys` turned into `keys`."""
    return keys if is_integer else (keys ^ ((keys >> 63) & _MAGNITUDE)).view(np.float64)


def sketch_of(values: np.ndarray, weights: np.ndarray | None, capacity: int) -> Sketch:
    """Return the sketch of float or int64 `values`. Missing ones are left out, and `weights` must be positive."""
    return sketch_columns(values[None, :], weights, capacity).column(0)


def sketch_columns(columns: np.ndarray, weights: np.ndarray | None, capacity: int) -> Sketches:
    """Return what `sketch_of` does for each row of `columns`, which has the shape (columns, rows)."""
    n_columns, n_rows = columns.shape
    out = _allocate(np.full(n_columns, n_rows), capacity, spare=0)
    step = min(n_columns, max(1, _SORTED_AT_ONCE // max(1, n_rows)))
    for first in range(0, n_columns, step):
        part = columns[first : first + step]
        part_out = out._replace(shifts=out.shifts[first : first + step], starts=out.starts[first : first + step + 1])
        _collapse(to_keys(np.sort(part)).ravel(), np.empty(0), np.arange(len(part) + 1) * n_rows, capacity, part_out)
        if weights is not None:
            slots = np.empty(2 << (2 * min(capacity, n_rows)).bit_length(), np.int32)
            _weigh_cells(to_keys(part), weights, slots, part_out)
    return _trimmed(out)


@kernel(writes=("slots", "sketches"))
def _weigh_cells(keys: np.ndarray, weights: np.ndarray, slots: np.ndarray, sketches: Sketches) -> None:
    """Sum each cell's weights in the order of the rows. A hash table, `slots`, finds a cell faster than a sort can."""
    for column in range(len(keys)):
        shift = sketches.shifts[column]
        low = sketches.low[sketches.starts[column] : sketches.starts[column + 1]]
        totals = sketches.weight[sketches.starts[column] :]
        for slot in range(len(slots)):
            slots[slot] = -1
        for cell in range(len(low)):
            slots[_slot_of(low[cell], shift, low, slots)] = cell
            totals[cell] = 0.0
        for row in range(len(weights)):
            if keys[column, row] != MISSING_KEY:
                totals[unsigned(slots[_slot_of(keys[column, row], shift, low, slots)])] += weights[row]


@helper
def _slot_of(key: int, shift: int, low: np.ndarray, slots: np.ndarray) -> int:
    """Return the slot of the cell that `key` falls into or, if that has none yet, a free slot."""
    slot = hashed(key >> shift, len(slots))
    while slots[slot] >= 0 and (low[unsigned(slots[slot])] ^ key) >> shift:
        slot = (slot + unsigned(1)) & unsigned(len(slots) - 1)
    return slot


@helper
def hashed(word: int, size: int) -> int:
    """Return a slot in a hash table whose `size` is a power of two, by Fibonacci hashing."""
    return (unsigned(word) * unsigned(_GOLDEN_RATIO)) >> unsigned(65 - bit_length(size))


def sketch_sparse(matrix: Any, weights: np.ndarray | None, capacity: int) -> Sketches:
    """Return the sketch of each column of a SciPy `csr_array`. `weights` must come from `summable`."""
    n_rows, n_columns = matrix.shape
    weights = np.ones(n_rows) if weights is None else weights
    entry_weights = np.repeat(weights, np.diff(matrix.indptr))
    # All the zeros of a column become one more entry.
    zero_weights = weights.sum() - np.bincount(matrix.indices, entry_weights, n_columns)
    with_zeros = np.flatnonzero(zero_weights)
    columns = np.concatenate([matrix.indices, with_zeros], dtype=np.int32)
    keys = np.concatenate([to_keys(matrix.data), np.zeros(len(with_zeros), np.int64)])
    entry_weights = np.concatenate([entry_weights, zero_weights[with_zeros]])
    starts = np.concatenate([[0], np.cumsum(np.bincount(columns, minlength=n_columns))])
    by_key = np.argsort(keys)
    order = np.empty_like(by_key)
    _sort_by_column(by_key, columns[by_key], starts.copy(), order)
    out = _allocate(np.diff(starts), capacity, spare=0)
    _collapse(keys[order], entry_weights[order], starts, capacity, out)
    return _trimmed(out)


@kernel(writes=("next_places", "out"))
def _sort_by_column(entries: np.ndarray, columns: np.ndarray, next_places: np.ndarray, out: np.ndarray) -> None:
    """Do a counting sort, which keeps the order of each column's entries."""
    for position in range(len(entries)):
        out[next_places[columns[position]]] = entries[position]
        next_places[columns[position]] += 1


def summable(weights: np.ndarray) -> np.ndarray:
    """Round a block's weights up, by at most 2**-50 of their total, so that every sum of them is exact."""
    _, exponent = np.frexp(min(weights.sum(), np.finfo(np.float64).max))
    return np.ldexp(np.maximum(1, np.ceil(np.ldexp(weights, 51 - exponent))), exponent - 51)


def merge_sketches(first: Sketch, second: Sketch, capacity: int) -> Sketch:
    """Return the sketch of the values of both."""
    return merge_column_sketches(Sketches.of(first), Sketches.of(second), capacity).column(0)


def merge_column_sketches(first: Sketches, second: Sketches, capacity: int) -> Sketches:
    """Return each column's sketch over the rows of both."""
    sizes = np.diff(first.starts + second.starts)
    out = _allocate(sizes, capacity, spare=int(sizes.max()))
    _merge(first, second, capacity, out)
    return _trimmed(out)


def crowded(sketch: Sketch, n_bins: int) -> np.ndarray:
    """Return a mask of the cells with several values and more weight than a bin, as a tight cluster makes them."""
    return (sketch.low < sketch.high) & (sketch.weight * n_bins > sketch.weight.sum())


def within(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return a mask of the values that fall into one of the cells [low, high]."""
    keys = to_keys(values)
    cell = np.searchsorted(low, keys, "right") - 1
    return (cell >= 0) & (keys <= high[cell])


def crowded_columns(sketches: Sketches, n_bins: int) -> np.ndarray:
    """Return a mask of the columns that have a `crowded` cell."""
    mask = np.zeros(len(sketches.shifts), bool)
    filled = np.flatnonzero(np.diff(sketches.starts))
    if len(filled) and sketches.shifts.any():
        starts = sketches.starts[filled]
        totals = np.add.reduceat(sketches.weight, starts)
        if (np.maximum.reduceat(sketches.weight, starts) * n_bins > totals).any():
            heaviest = np.maximum.reduceat(sketches.weight * (sketches.low < sketches.high), starts)
            mask[filled] = heaviest * n_bins > totals
    return mask


def refined(sketch: Sketch, replaced: np.ndarray, detail: Sketch) -> Sketch:
    """Return `sketch` with its `replaced` cells exchanged for `detail`, which is a sketch of the values in them."""
    low, high, weight = (np.concatenate([old[~replaced], new]) for old, new in zip(sketch[:3], detail[:3], strict=True))
    order = np.argsort(low)
    return Sketch(low[order], high[order], weight[order], max(sketch.shift, detail.shift))


def _allocate(sizes: np.ndarray, capacity: int, spare: int) -> Sketches:
    size = int(np.minimum(sizes, capacity).sum()) + spare
    starts = np.zeros(len(sizes) + 1, np.int64)
    # The C library keeps one large allocation for the next batch, where it would return three smaller ones.
    low, high, weight = np.empty((3, size), np.int64)
    return Sketches(low, high, weight.view(np.float64), starts[1:].copy(), starts)


def _trimmed(out: Sketches) -> Sketches:
    size = out.starts[-1]
    low, high, weight = (field[:size].copy() if 2 * size < len(field) else field[:size] for field in out[:3])
    return Sketches(low, high, weight, out.shifts, out.starts)


def _collapse(keys: np.ndarray, weights: np.ndarray, starts: np.ndarray, capacity: int, out: Sketches) -> None:
    """Group each column's sorted keys into cells. Missing keys may lie at either end. Empty weights stand for ones."""
    firsts = np.empty(min(capacity, len(keys)) + 2, np.int64)
    _group_keys(keys, weights, starts, capacity, firsts, out)


@kernel(writes=("firsts", "out"))
def _group_keys(
    all_keys: np.ndarray, weights: np.ndarray, starts: np.ndarray, capacity: int, firsts: np.ndarray, out: Sketches
) -> None:
    for column in range(len(starts) - 1):
        start = starts[column]
        stop = starts[column + 1]
        while start < stop and all_keys[start] == MISSING_KEY:
            start += 1
        while start < stop and all_keys[stop - 1] == MISSING_KEY:
            stop -= 1
        keys = all_keys[start:stop]
        shift = _smallest_shift(keys, 0, capacity)
        n_cells = _find_cells(keys, shift, firsts)
        offset = out.starts[column]
        for cell in range(n_cells):
            first = firsts[cell]
            end = firsts[cell + 1]
            total = 0.0 if len(weights) else float(end - first)
            for position in range(start + first, start + end if len(weights) else 0):
                total += weights[unsigned(position)]
            _set_cell(out, offset + cell, keys[unsigned(first)], keys[unsigned(end - 1)], total)
        out.shifts[column] = shift
        out.starts[column + 1] = offset + n_cells


@helper
def _set_cell(out: Sketches, cell: int, low: int, high: int, weight: float) -> None:
    out.low[unsigned(cell)] = low
    out.high[unsigned(cell)] = high
    out.weight[unsigned(cell)] = weight


@helper
def _smallest_shift(keys: np.ndarray, least: int, capacity: int) -> int:
    """Return the smallest shift from `least` on that leaves at most `capacity` cells of the sorted `keys`."""
    most = 63 if len(keys) > capacity else least
    shift = least  # which is tried first, since it often is the answer
    while least < most:
        n_cells = 1
        for position in range(len(keys) - 1):
            n_cells += (keys[position] ^ keys[position + 1]) >> shift != 0
        if n_cells <= capacity:
            most = shift
        else:
            least = shift + 1
        shift = (least + most) // 2
    return least


@helper
def _find_cells(keys: np.ndarray, shift: int, firsts: np.ndarray) -> int:
    """Write the position of each cell's first key and then the number of keys. Return the number of cells."""
    firsts[0] = 0
    n_cells = min(1, len(keys))
    for position in range(len(keys) - 1):
        firsts[unsigned(n_cells)] = position + 1  # This is overwritten unless a cell starts here, which saves a branch.
        n_cells += (keys[position] ^ keys[position + 1]) >> shift != 0
    firsts[n_cells] = len(keys)
    return n_cells


@kernel(writes=("out",))
def _merge(first: Sketches, second: Sketches, capacity: int, out: Sketches) -> None:
    for column in range(len(first.shifts)):
        start = out.starts[column]
        shift = max(first.shifts[column], second.shifts[column])
        end = start
        left = first.starts[column]
        right = second.starts[column]
        left_end = first.starts[column + 1]
        right_end = second.starts[column + 1]
        while left < left_end or right < right_end:
            if right == right_end or (left < left_end and first.low[left] >> shift <= second.low[right] >> shift):
                end = _append_cell(first, left, shift, out, start, end)
                left += 1
            else:
                end = _append_cell(second, right, shift, out, start, end)
                right += 1
        out.shifts[column] = _smallest_shift(out.low[start:end], shift, capacity)
        if out.shifts[column] > shift:
            cells = range(start, end)
            end = start
            for cell in cells:
                end = _append_cell(out, cell, out.shifts[column], out, start, end)
        out.starts[column + 1] = end


@helper
def _append_cell(source: Sketches, cell: int, shift: int, out: Sketches, start: int, end: int) -> int:
    """Add a cell to the cells [start, end) of `out`, or to the last if it agrees with that. Return the new end."""
    low = source.low[unsigned(cell)]
    high = source.high[unsigned(cell)]
    weight = source.weight[unsigned(cell)]
    last = unsigned(end - 1)
    if end > start and (out.low[last] ^ low) >> shift == 0:
        _set_cell(out, end - 1, min(out.low[last], low), max(out.high[last], high), out.weight[last] + weight)
        return end
    _set_cell(out, end, low, high, weight)
    return end + 1
