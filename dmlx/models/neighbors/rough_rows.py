"""Rows in few bits, from which the brute-force search bounds their keys.

They are float32 or, where the processor multiplies those twice as quickly, 16-bit integers with a scale for each row.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.data.encoding import NO_TERM
from dmlx.jit import helper, kernel
from dmlx.models.neighbors.lanes import HAS_PAIR_PRODUCTS, LANES, splat
from dmlx.models.neighbors.points import COSINE, MANHATTAN, Points
from dmlx.models.neighbors.tiles import (
    ABSOLUTES,
    LARGEST_ROUGH,
    PAIR_PRODUCTS,
    PRODUCTS,
    SMALLEST_ROUGH,
    load_terms,
    padded,
    prefetch_row,
    rounding_slack,
)
from dmlx.simd import absolute, add, multiply, multiply_add, reduce_sum, store_first

_INTEGER_NORM = 32_000  # of a row of integers, so that a product of two fits in an int32
_SMALLEST_SCALED = 1e-36  # a row with a lower squared norm counts as zero
_MIN_INTEGER_COLUMNS = 24
_MIN_EFFECTIVE_COLUMNS = 4
_SAMPLED_ROWS = 32


class RoughRows(NamedTuple):
    """Some rows, in an order of their own."""

    positions: np.ndarray  # int64 (rows,): where each row was before
    terms: np.ndarray  # float32 (rows, ordered columns), or half as many columns whose bits are pairs of int16
    scales: np.ndarray  # float32 (rows,): what the integers are in units of
    biases: np.ndarray  # float32 (rows,): the row's own part of a lower bound
    margins: np.ndarray  # float32 (rows,): its part of the distance from a lower bound to an upper one
    form: int  # for `score_rows`

    @classmethod
    def of(cls, points: Points, positions: np.ndarray, metric: int, form: int, factor: float) -> "RoughRows":
        """Return the rows at `positions`, with their terms multiplied by `factor`."""
        width = len(points.matrix.factors)
        terms = np.empty((len(positions), math.ceil(width / 2) if form == PAIR_PRODUCTS else width), np.float32)
        scales, biases, margins = np.empty((3, len(positions)), np.float32)
        rough = cls(positions.astype(np.int64), terms, scales, biases, margins, form)
        _fill_rough_rows(
            points, metric, float(factor), rough, terms.view(np.int16), np.zeros(padded(width), np.float32)
        )
        return rough


def quickest_form(rows: Points, metric: int) -> int:
    """Return the form of scores that suits these rows.

    Integers are the coarser form. If a few columns hold most of the variance, neighbours are so near beside the rows'
    norms that integers would leave many rows in question.
    """
    if metric == MANHATTAN:
        return ABSOLUTES
    wide, narrow, _, factors = rows.matrix
    if not HAS_PAIR_PRODUCTS or len(factors) < _MIN_INTEGER_COLUMNS:
        return PRODUCTS
    values = wide if len(wide) else narrow
    with np.errstate(all="ignore"):
        variances = (values[:: math.ceil(len(values) / _SAMPLED_ROWS)] * factors).var(axis=0)
        return PAIR_PRODUCTS if variances.sum() > _MIN_EFFECTIVE_COLUMNS * variances.max() else PRODUCTS


@kernel(writes=("rough", "integers", "row_terms"))
def _fill_rough_rows(
    points: Points, metric: int, factor: float, rough: RoughRows, integers: np.ndarray, row_terms: np.ndarray
) -> None:
    """`integers` is a view of `rough.terms`. A row that is too large for float32 gets bounds that rule nothing out."""
    width = len(points.matrix.factors)
    slack = rounding_slack(width + points.active.shape[1])
    if rough.form == PAIR_PRODUCTS:  # rounding each term moves a row by at most half of this share of its norm
        slack += 1.1 * math.sqrt(width) / _INTEGER_NORM
    for i in range(len(rough.positions)):
        row = rough.positions[i]
        prefetch_row(points.matrix, rough.positions[min(i + 8, len(rough.positions) - 1)], min(width, 64))
        target = row_terms if rough.form == PAIR_PRODUCTS else rough.terms[i]
        sizes = splat(0.0)
        for column in range(0, width, LANES):
            terms = load_terms(points.matrix, row, column)
            sizes = add(sizes, absolute(terms)) if metric == MANHATTAN else multiply_add(terms, terms, sizes)
            store_first(target, column, width - column, multiply(terms, factor))
        dense_size = reduce_sum(sizes)
        n_levels = _count_levels(points.active[row])
        size = 1.0 if metric == COSINE else dense_size + n_levels
        error = size * slack + SMALLEST_ROUGH
        rough.biases[i] = (n_levels if metric == MANHATTAN else size) - error
        rough.margins[i] = 2 * error
        if not size < LARGEST_ROUGH:
            rough.biases[i] = -np.inf
            rough.margins[i] = np.inf
            target[:] = 0
        if rough.form == PAIR_PRODUCTS:
            is_scaled = _SMALLEST_SCALED < dense_size < LARGEST_ROUGH
            rough.scales[i] = abs(factor) * math.sqrt(dense_size) / _INTEGER_NORM if is_scaled else 0
            _round_to_integers(row_terms, np.float32(1 / rough.scales[i] if is_scaled else 0), integers[i])


@helper
def _count_levels(active: np.ndarray) -> int:
    count = 0
    for term in active:
        count += term != NO_TERM
    return count


@helper
def _round_to_integers(terms: np.ndarray, factor: float, integers: np.ndarray) -> None:
    for column in range(len(integers)):
        integers[column] = np.int32(np.rint(terms[column] * factor))
