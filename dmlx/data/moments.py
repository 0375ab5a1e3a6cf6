"""Weighted mean, variance and range of many columns at once, without the cancellation of raw sums of squares.

One pass sums each column's distances from a *pivot*, which is 0 or one of its values, and their squares. A column whose
pivot turns out to be far from its mean is summed again, around that mean.

Row r is added to partial sum ``r % 32``, called a lane, and the lanes are added in order. That can be vectorised
whether the rows or the columns are contiguous, and a zero adds nothing around the pivot 0. So a matrix in either
order and a sparse matrix give the same bits, on any processor.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, unsigned

_FRACTION_BITS = 2**52 - 1  # of a float64
_BEYOND_FLOAT32 = 2**29 - 1  # those of them that a float32 lacks
_LAST_OF_FLOAT32 = 3 << 29  # the last two that it has
_NOT_WHOLE = 2**52  # a flag beside the fraction bits

_LANES = 32
_STEPS = 4  # values that a lane takes between loading and storing its sums
_STRIP = 512  # lanes, of one or of many columns, whose sums are kept in the processor's first cache together
_MAX_ATTEMPTS = 4
_MAX_CANCELLATION = 64  # how much larger the squares around the pivot may be than those around the mean
_DENSIFIED_COLUMNS = 256  # of a sparse matrix, at a time

# The sums of a column or a lane. `_BITS` is an int64 that is stored as the float64 with the same bits.
_WEIGHT, _SUM, _SQUARES, _LOW, _HIGH, _N_NONZERO, _BITS = range(7)
_NO_SUMS = np.array([0, 0, 0, math.inf, -math.inf, 0, 0])
# A strip has a line for each sum, then one for the pivots and `_STEPS` for the weights.
_PIVOT = 7
_ROW_WEIGHTS = 8
_LINE = _STRIP + 8  # the padding keeps the lines out of each other's cache sets


class Moments(NamedTuple):
    """Statistics of the values that are not missing. An infinity shows in `low` or `high`, and spoils the rest."""

    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # the weighted sum of squared distances from the mean
    low: float = math.inf
    high: float = -math.inf
    used_bits: int = 0  # the union of the values' fraction bits
    has_fractions: bool = False  # whether any value is not a whole number
    n_zeros: int = 0

    @property
    def precision(self) -> float:
        """The share of its size by which rounding may have moved a value: 0 if the values are exact.

        It follows from the values and not from their type, since float32 values are often stored as float64.
        """
        is_float32 = not self.used_bits & _BEYOND_FLOAT32 and self.used_bits & _LAST_OF_FLOAT32
        if not self.has_fractions and max(-self.low, self.high) <= (2**24 if is_float32 else 2**53):
            return 0.0
        # Real variation never comes near the last bits of a float64, so it can be allowed several roundings.
        return 2.0**-23 if is_float32 else 8 * 2.0**-52

    @property
    def variance(self) -> float:
        return self.squares / self.weight if self.weight and self.low < self.high else 0.0

    @property
    def has_infinity(self) -> bool:
        return self.low == -math.inf or self.high == math.inf


class ColumnMoments(NamedTuple):
    """The fields of `Moments`, each as an array with an entry for each column."""

    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray
    used_bits: np.ndarray
    has_fractions: np.ndarray
    n_zeros: np.ndarray

    def by_column(self) -> list[Moments]:
        """Return the moments of each column."""
        return list(map(Moments._make, zip(*(field.tolist() for field in self), strict=True)))


def moments_of(values: np.ndarray, weights: np.ndarray | None = None) -> Moments:
    """Return the moments of float `values`, in which NaN means missing. `weights` must be positive."""
    return column_moments(values[:, None], weights).by_column()[0]


def column_moments(matrix: Any, weights: np.ndarray | None = None) -> ColumnMoments:
    """Return the moments of each column of a float array, or of a SciPy `csr_array` without stored zeros."""
    n_rows = matrix.shape[0]
    weights = np.empty(0) if weights is None else weights
    with np.errstate(all="ignore"):
        pivots, sums = _centred_sums(matrix, weights) if isinstance(matrix, np.ndarray) else _sparse(matrix, weights)
        weight, total, squares, low, high, n_nonzero, bits = sums.T
        offset = np.where(weight > 0, total / weight, 0.0)
        squares = np.maximum(squares - total * offset, 0.0)
    bits = bits.view(np.int64)
    n_zeros = n_rows - n_nonzero.astype(np.int64)
    # Adding zero turns -0.0 into 0.0, and leaves no view of `sums`.
    return ColumnMoments(
        weight + 0.0,
        pivots + offset,
        squares,
        low + 0.0,
        high + 0.0,
        bits & _FRACTION_BITS,
        bits >= _NOT_WHOLE,
        n_zeros,
    )


def _first_pivots(samples: np.ndarray) -> np.ndarray:
    """Return each column's first value if its three `samples` are finite and of one sign, and otherwise 0."""
    first = samples[0].astype(np.float64)
    return np.where((np.abs(np.sign(samples).sum(axis=0)) == 3) & np.isfinite(first), first, 0.0)


def _sampled_rows(n_rows: int) -> list[int]:
    return [0, n_rows // 2, n_rows - 1]


def _needs_new_pivot(sums: np.ndarray) -> np.ndarray:
    offset = sums[:, _SUM] / sums[:, _WEIGHT]
    squares = sums[:, _SQUARES]
    cancels = (sums[:, _SUM] * offset > squares * (1 - 1 / _MAX_CANCELLATION)) | (squares == math.inf)
    return cancels & np.isfinite(offset)


def _centred_sums(matrix: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a pivot near the mean of each column, and the sums around it, float64 (columns, 7)."""
    pivots = _first_pivots(matrix[_sampled_rows(len(matrix))]) if len(matrix) else np.zeros(matrix.shape[1])
    sums = _sums_around(matrix, weights, pivots)
    # Under a huge weight or a large offset, even the rounding error of a mean can outweigh the spread.
    for _ in range(_MAX_ATTEMPTS - 1):
        again = np.flatnonzero(_needs_new_pivot(sums))
        if not len(again):
            break
        pivots[again] += sums[again, _SUM] / sums[again, _WEIGHT]
        sums[again] = _sums_around(matrix[:, again], weights, pivots[again])
    return pivots, sums


def _sums_around(matrix: np.ndarray, weights: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    n_rows, n_columns = matrix.shape
    sums = np.full((n_columns, len(_NO_SUMS)), _NO_SUMS)
    panels = matrix.T.reshape(n_columns, n_rows) if matrix.flags.f_contiguous else matrix.reshape(1, matrix.size)
    strip = np.ones((_ROW_WEIGHTS + _STEPS) * _LINE)
    _sum_panels(panels, weights, pivots, strip, np.empty((2, _STRIP), np.uint32), sums)
    return sums


@kernel(writes=("strip", "places", "sums"))
def _sum_panels(
    panels: np.ndarray, weights: np.ndarray, pivots: np.ndarray, strip: np.ndarray, places: np.ndarray, sums: np.ndarray
) -> None:
    """Add to `sums` each of `panels`, which holds one or all of the columns, row after row."""
    lanes = places[0]
    columns = places[1]
    width = len(pivots) // max(1, len(panels))
    stride = _LANES * width  # from a value to the next one of its lane
    for panel in range(len(panels)):
        values = panels[panel]
        for first in range(0, min(stride, len(values)), _STRIP):
            n_lanes = min(_STRIP, stride - first)
            for place in range(n_lanes):
                lanes[place] = np.uint32(first + place) // np.uint32(width)
                columns[place] = panel * width + first + place - lanes[place] * width
                strip[_PIVOT * _LINE + place] = pivots[columns[place]]
                for field in range(_PIVOT):
                    strip[field * _LINE + place] = _NO_SUMS[field]
            _sum_strip(values[first:], stride, weights, lanes[:n_lanes], strip)
            for place in range(n_lanes):
                _add_lane(strip[place:], sums[columns[place]])


@helper
def _sum_strip(values: np.ndarray, stride: int, weights: np.ndarray, lanes: np.ndarray, strip: np.ndarray) -> None:
    step = 0
    while step * stride < len(values):
        rest = values[step * stride :]
        n_steps = _STEPS if (_STEPS - 1) * stride + len(lanes) <= len(rest) else 1
        n_lanes = min(len(lanes), len(rest))
        for ahead in range(n_steps if len(weights) else 0):
            row_weights = weights[(step + ahead) * _LANES :]
            line = strip[(_ROW_WEIGHTS + ahead) * _LINE :]
            for place in range(n_lanes):
                line[place] = row_weights[lanes[place]]
        if n_steps == _STEPS:  # a constant number of steps lets the compiler vectorise over the lanes
            _add_steps(rest, stride, _STEPS, n_lanes, strip)
        else:
            _add_steps(rest, stride, 1, n_lanes, strip)
        step += n_steps


@helper
def _add_steps(values: np.ndarray, stride: int, n_steps: int, n_lanes: int, strip: np.ndarray) -> None:
    for place in range(n_lanes):
        sums = _load(strip, place, _LINE)
        pivot = strip[unsigned(_PIVOT * _LINE + place)]
        for step in range(n_steps):
            value = np.float64(values[unsigned(step * stride + place)])
            sums = _with_value(sums, value, pivot, strip[unsigned((_ROW_WEIGHTS + step) * _LINE + place)])
        _store(strip, place, _LINE, sums)


@helper
def _load(array: np.ndarray, first: int, step: int) -> tuple:
    return (
        array[unsigned(first + _WEIGHT * step)],
        array[unsigned(first + _SUM * step)],
        array[unsigned(first + _SQUARES * step)],
        array[unsigned(first + _LOW * step)],
        array[unsigned(first + _HIGH * step)],
        array[unsigned(first + _N_NONZERO * step)],
        array[unsigned(first + _BITS * step)],
    )


@helper
def _store(array: np.ndarray, first: int, step: int, sums: tuple) -> None:
    array[unsigned(first + _WEIGHT * step)] = sums[_WEIGHT]
    array[unsigned(first + _SUM * step)] = sums[_SUM]
    array[unsigned(first + _SQUARES * step)] = sums[_SQUARES]
    array[unsigned(first + _LOW * step)] = sums[_LOW]
    array[unsigned(first + _HIGH * step)] = sums[_HIGH]
    array[unsigned(first + _N_NONZERO * step)] = sums[_N_NONZERO]
    array[unsigned(first + _BITS * step)] = sums[_BITS]


@helper
def _with_value(sums: tuple, value: float, pivot: float, weight: float) -> tuple:
    """Return `sums` with one more value, which may be missing."""
    is_present = value == value
    distance = value - pivot if is_present else 0.0
    bits = np.float64(value if is_present else 0.0).view(np.int64) & _FRACTION_BITS
    flags = np.int64(bits | (_NOT_WHOLE if value > np.floor(value) else 0)).view(np.float64)
    n_nonzero = 1.0 if value != 0 else 0.0
    weighted = weight * distance
    return _joined(sums, (weight if is_present else 0.0, weighted, weighted * distance, value, value, n_nonzero, flags))


@helper
def _joined(sums: tuple, more: tuple) -> tuple:
    bits = np.float64(sums[_BITS]).view(np.int64) | np.float64(more[_BITS]).view(np.int64)
    return (
        sums[_WEIGHT] + more[_WEIGHT],
        sums[_SUM] + more[_SUM],
        sums[_SQUARES] + more[_SQUARES],
        more[_LOW] if more[_LOW] < sums[_LOW] else sums[_LOW],
        more[_HIGH] if more[_HIGH] > sums[_HIGH] else sums[_HIGH],
        sums[_N_NONZERO] + more[_N_NONZERO],
        np.int64(bits).view(np.float64),
    )


@helper
def _add_lane(lane: np.ndarray, sums: np.ndarray) -> None:
    _store(sums, 0, 1, _joined(_load(sums, 0, 1), _load(lane, 0, _LINE)))


def _sparse(matrix: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what `_centred_sums` does. Only the columns with missing values or a pivot other than 0 are densified."""
    n_rows, n_columns = matrix.shape
    if not n_rows:
        return _centred_sums(matrix.toarray(), weights)
    sums = np.full((n_columns, len(_NO_SUMS)), _NO_SUMS)
    starts = matrix.indptr.astype(np.int64)
    indices = matrix.indices.astype(np.int32, copy=False)
    _sum_entries(starts, indices, matrix.data, weights, np.zeros((n_columns, 2)), sums)
    has_missing = sums[:, _WEIGHT] > 0
    has_zeros = sums[:, _N_NONZERO] < n_rows
    np.minimum(sums[:, _LOW], 0.0, out=sums[:, _LOW], where=has_zeros)
    np.maximum(sums[:, _HIGH], 0.0, out=sums[:, _HIGH], where=has_zeros)
    sums[:, _WEIGHT] = _sums_around(np.zeros((n_rows, 1), matrix.dtype), weights, np.zeros(1))[0, _WEIGHT]
    pivots = _first_pivots(matrix[_sampled_rows(n_rows)].toarray())
    dense = np.flatnonzero(has_missing | (pivots != 0) | _needs_new_pivot(sums))
    if len(dense):
        columns = matrix[:, dense].tocsc()
        for first in range(0, len(dense), _DENSIFIED_COLUMNS):
            part = slice(first, first + _DENSIFIED_COLUMNS)
            pivots[dense[part]], sums[dense[part]] = _centred_sums(columns[:, part].toarray(), weights)
    return pivots, sums


@kernel(writes=("lane_sums", "sums"))
def _sum_entries(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    lane_sums: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add compressed sparse rows to `sums` around the pivot 0, but count missing values in place of the weight."""
    for lane in range(_LANES):
        for row in range(lane, len(starts) - 1, _LANES):
            weight = weights[row] if len(weights) else 1.0
            for entry in range(starts[row], starts[row + 1]):
                value = np.float64(values[entry])
                total = sums[indices[entry]]
                pending = lane_sums[indices[entry]]
                before = (0.0, pending[0], pending[1], total[_LOW], total[_HIGH], total[_N_NONZERO], total[_BITS])
                after = _with_value(before, value, 0.0, weight)
                total[_WEIGHT] += value != value
                pending[0] = after[_SUM]
                pending[1] = after[_SQUARES]
                for field in range(_LOW, _PIVOT):
                    total[field] = after[field]
        for row in range(lane, len(starts) - 1, _LANES):
            for entry in range(starts[row], starts[row + 1]):
                pending = lane_sums[indices[entry]]
                sums[indices[entry], _SUM] += pending[0]
                sums[indices[entry], _SQUARES] += pending[1]
                pending[0] = 0.0
                pending[1] = 0.0


def merge_moments(first: Moments, second: Moments) -> Moments:
    """Return the moments of the values of both."""
    if not first.weight or not second.weight:
        return first if first.weight else second
    both = (ColumnMoments(*(np.array([field]) for field in moments)) for moments in (first, second))
    return merge_column_moments(*both).by_column()[0]


def merge_column_moments(first: ColumnMoments, second: ColumnMoments) -> ColumnMoments:
    """Return each column's moments over the rows of both, by the pairwise update of Chan, Golub and LeVeque."""
    with np.errstate(all="ignore"):
        weight = first.weight + second.weight
        # Starting from the heavier side keeps its mean exact, however far off the lighter one is.
        is_first_heavier = first.weight >= second.weight
        start = np.where(is_first_heavier, first.mean, second.mean)
        lighter = np.minimum(first.weight, second.weight)
        step = np.where(lighter > 0, np.where(is_first_heavier, second.mean, first.mean) - start, 0.0)
        share = np.where(lighter > 0, lighter / weight, 0.0)
        return ColumnMoments(
            weight,
            start + step * share,
            first.squares + second.squares + step * step * share * np.maximum(first.weight, second.weight),
            np.minimum(first.low, second.low),
            np.maximum(first.high, second.high),
            first.used_bits | second.used_bits,
            first.has_fractions | second.has_fractions,
            first.n_zeros + second.n_zeros,
        )
