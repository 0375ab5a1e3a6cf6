"""Rough float32 distances from a tile of rows to many other rows, for k-means and for the search of neighbours.

A tile is `TILE` rows, transposed so that each column is one *line*: a vector with a lane for each row. One value of
another row then meets the whole tile in a single operation, and finding each row's lowest score needs no step across
lanes. The product is written out here because, with few columns, BLAS spends more time on packing and on storing scores
than on arithmetic.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dmlx.intrinsics import prefetch
from dmlx.jit import helper, read_only, subroutine, unsigned
from dmlx.models.neighbors.lanes import LANES, TILE, load, load_line, splat_line, transpose
from dmlx.simd import (
    absolute,
    add,
    add_pair_products,
    as_float32,
    as_float64,
    if_equal,
    if_less,
    multiply,
    multiply_add,
    not_above,
    store_first,
    store_line,
    subtract,
)

# Beyond these sizes, float32 products may overflow or vanish.
LARGEST_ROUGH = 1e30
SMALLEST_ROUGH = 1e-30

# What `score_rows` sums over the columns, for values a and b: a × b, (a − b)², |a − b| or `add_pair_products`.
PRODUCTS, SQUARES, ABSOLUTES, PAIR_PRODUCTS = range(4)
ROWS_AT_ONCE = 4  # that `score_rows` compares with a tile

_MEDIAN_ROWS = 15
_NO_WIDE = read_only(np.empty((0, 0)))
_NO_NARROW = read_only(np.empty((0, 0), np.float32))


class RawTerms(NamedTuple):
    """Raw values, which stand for the terms (value − centre) × factor, with 0 for NaN.

    The values are in `wide` or in `narrow`, and the other is empty, so that one compiled kernel takes both types.
    """

    wide: np.ndarray  # float64 (rows, columns)
    narrow: np.ndarray  # float32 (rows, columns)
    centres: np.ndarray  # float64 (columns,)
    factors: np.ndarray  # float64 (columns,)

    @classmethod
    def of(cls, values: np.ndarray, centres: np.ndarray, factors: np.ndarray) -> "RawTerms":
        """Return the matrix of float64 `values`, or of any that float32 holds exactly."""
        if values.dtype == np.float64:
            return cls(np.ascontiguousarray(values), _NO_NARROW, centres, factors)
        return cls(_NO_WIDE, np.ascontiguousarray(values, np.float32), centres, factors)


class Tile(NamedTuple):
    """Space for the terms of `TILE` rows."""

    lines: np.ndarray  # float32 (columns rounded up to LANES, TILE)
    square: np.ndarray  # float32 (LANES, LANES): what is about to be transposed

    @classmethod
    def empty(cls, n_columns: int) -> "Tile":
        lines = empty_lines(padded(n_columns) + LANES)
        return cls(lines[LANES:], lines.reshape(-1, LANES)[:LANES])


def typical_row(values: np.ndarray) -> np.ndarray:
    """Return the medians of a few rows. Rough values are taken from there, since an outlier can move the mean far."""
    some = np.sort(values[:: max(1, math.ceil(len(values) / _MEDIAN_ROWS))], axis=0)
    return some[len(some) // 2].astype(np.float64) if len(some) else np.zeros(values.shape[1])


def padded(count: int, multiple: int = LANES) -> int:
    """Round `count` up to a `multiple`."""
    return math.ceil(count / multiple) * multiple


def empty_lines(n_lines: int) -> np.ndarray:
    """Return a float32 array of shape (n_lines, TILE) that starts on a cache line."""
    buffer = np.empty(n_lines * TILE + LANES, np.float32)
    start = -buffer.__array_interface__["data"][0] % 64 // 4
    return buffer[start : start + n_lines * TILE].reshape(n_lines, TILE)


@helper
def rounding_slack(n_columns: int) -> float:
    """Return a bound on a rough score's error, as a share of the sum of its two rows' squared norms."""
    return (n_columns + 16) * 2.0**-23


@helper
def minimum(first: Any, second: Any) -> Any:
    """Return the smaller value in each lane. Where either is NaN, that is the second."""
    return if_less(first, second, first, second)


@helper
def maximum(first: Any, second: Any) -> Any:
    """Return the larger value in each lane. Where either is NaN, that is the second."""
    return if_less(second, first, first, second)


@helper
def load_values(matrix: RawTerms, row: int, column: int) -> Any:
    """Return a row's raw values from `column` on, as float64 lanes, with zeros past its end."""
    width = len(matrix.centres)
    if len(matrix.wide):
        return load(matrix.wide, row * width + column, width - column)
    return as_float64(load(matrix.narrow, row * width + column, width - column))


@helper
def value_at(matrix: RawTerms, row: int, column: int) -> float:
    """Return one raw value, as a float64."""
    if len(matrix.wide):
        return matrix.wide[unsigned(row), unsigned(column)]
    return np.float64(matrix.narrow[unsigned(row), unsigned(column)])


@helper
def load_terms(matrix: RawTerms, row: int, column: int) -> Any:
    """Return the terms for `load_values`."""
    count = len(matrix.centres) - column
    return as_terms(
        load_values(matrix, row, column), load(matrix.centres, column, count), load(matrix.factors, column, count)
    )


@helper
def as_terms(values: Any, centres: Any, factors: Any) -> Any:
    """Return the terms for lanes of raw values."""
    return if_equal(values, values, multiply(subtract(values, centres), factors), 0.0)


@subroutine
def fill_tile(matrix: RawTerms, positions: np.ndarray, lines: np.ndarray, square: np.ndarray) -> None:
    """Write the terms of the rows at the first `TILE` `positions` to `lines`. The last row fills any spare lanes."""
    width = len(matrix.centres)
    for first in range(0, TILE, LANES):
        for column in range(0, width, LANES):
            count = width - column
            centres = load(matrix.centres, column, count)
            factors = load(matrix.factors, column, count)
            if len(matrix.narrow) and _suit_float32(centres, factors, count):
                # What rounding takes from a centre is put back, so a large offset still costs no precision.
                rough_centres = as_float32(centres)
                rough_factors = as_float32(factors)
                corrections = as_float32(multiply(subtract(as_float64(rough_centres), centres), factors))
                for lane in range(LANES):
                    row = _row_with_prefetch(matrix.narrow, positions, first + lane, column)
                    values = load(matrix.narrow, row * width + column, count)
                    terms = multiply_add(subtract(values, rough_centres), rough_factors, corrections)
                    store_first(square, lane * LANES, LANES, if_equal(values, values, terms, 0.0))
            else:
                for lane in range(LANES):
                    row = _row_with_prefetch(matrix.wide, positions, first + lane, column)
                    store_first(
                        square, lane * LANES, LANES, as_terms(load_values(matrix, row, column), centres, factors)
                    )
            transpose(lines, column * TILE + first, square)


@helper
def _row_with_prefetch(values: np.ndarray, positions: np.ndarray, index: int, column: int) -> int:
    """Return the row at `index` of `positions`, or the last one, and start to load `LANES` columns of a later row."""
    last = len(positions) - 1
    first = positions[unsigned(min(index + 2 * LANES, last))] * values.shape[1] + column
    prefetch(values, first)
    if values.itemsize == 8:
        prefetch(values, first + min(LANES // 2, values.shape[1] - column - 1))
    prefetch(values, first + min(LANES, values.shape[1] - column) - 1)
    return positions[unsigned(min(index, last))]


@helper
def _suit_float32(centres: Any, factors: Any, count: int) -> bool:
    """Return whether the first `count` lanes can be centred and scaled in float32, without overflow or underflow."""
    are_moderate = not_above(maximum(absolute(centres), factors), LARGEST_ROUGH) & ~not_above(factors, SMALLEST_ROUGH)
    return are_moderate == (1 << min(count, LANES)) - 1


@helper
def prefetch_row(matrix: RawTerms, row: int, n_columns: int) -> None:
    """Start to load a row's first `n_columns` into the processor's cache."""
    first = row * len(matrix.centres)
    if len(matrix.wide):
        for column in range(0, n_columns + 7, 8):
            prefetch(matrix.wide, first + min(column, n_columns - 1))
    else:
        for column in range(0, n_columns + 15, 16):
            prefetch(matrix.narrow, first + min(column, n_columns - 1))


@helper
def squared_norms(lines: np.ndarray, n_columns: int) -> Any:
    """Return the squared norm of each row of a tile."""
    norms = splat_line(0)
    for column in range(n_columns):
        norms = multiply_add(load_line(lines, column), load_line(lines, column), norms)
    return norms


@helper
def score_rows(form: int, lines: np.ndarray, rows: np.ndarray, biases: np.ndarray, scores: np.ndarray) -> None:
    """Give each of the float32 `rows` a line of `scores`: its bias plus the sum of `form` against the tile.

    `scores` needs a multiple of `ROWS_AT_ONCE` lines. `form` should be a constant, so that it is compiled away.
    """
    last = len(rows) - 1
    for row in range(0, len(rows), ROWS_AT_ONCE):
        first = unsigned(row)
        second = unsigned(min(row + 1, last))
        third = unsigned(min(row + 2, last))
        fourth = unsigned(min(row + 3, last))
        a = splat_line(biases[first])
        b = splat_line(biases[second])
        c = splat_line(biases[third])
        d = splat_line(biases[fourth])
        for column in range(rows.shape[1]):
            line = load_line(lines, column)
            a = _accumulate(form, line, rows[first, column], a)
            b = _accumulate(form, line, rows[second, column], b)
            c = _accumulate(form, line, rows[third, column], c)
            d = _accumulate(form, line, rows[fourth, column], d)
        store_line(scores, row, a)
        store_line(scores, row + 1, b)
        store_line(scores, row + 2, c)
        store_line(scores, row + 3, d)


@helper
def _accumulate(form: int, line: Any, value: float, sums: Any) -> Any:
    if form == PRODUCTS:
        return multiply_add(line, value, sums)
    if form == PAIR_PRODUCTS:
        return add_pair_products(line, value, sums)
    differences = subtract(line, value)
    return multiply_add(differences, differences, sums) if form == SQUARES else add(absolute(differences), sums)


@helper
def shared_levels(level_lines: np.ndarray, active: np.ndarray) -> Any:
    """Count, for each row of a tile, the categorical columns in which it has the same level as the row `active`.

    `level_lines` has a line for each such column, with the tile's terms as floats, and NaN for no term.
    """
    counts = splat_line(0)
    for column in range(len(active)):
        counts = if_equal(load_line(level_lines, column), active[column], add(counts, 1), counts)
    return counts


def as_lines(values: np.ndarray, filler: float) -> np.ndarray:
    """Return `values`, (rows, columns), as float32 (tiles, columns, TILE), with `filler` in the spare lanes."""
    n_rows, n_columns = values.shape
    filled = np.full((padded(n_rows, TILE), n_columns), filler, np.float32)
    filled[:n_rows] = values
    return np.ascontiguousarray(filled.reshape(len(filled) // TILE, TILE, n_columns).transpose(0, 2, 1))


def as_level_lines(active: np.ndarray) -> np.ndarray:
    """Return each tile's `level_lines`, for `shared_levels`."""
    return as_lines(np.where(active < 0, np.nan, active), np.nan)
