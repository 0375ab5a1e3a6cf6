"""Bin edges from the sketches of many columns, in one kernel call that costs by their cells.

A column with few distinct values gets a bin for each. Otherwise three quarters of the edges follow the weight, as
quantiles do. An eighth crowd towards both tails, and an eighth follow the distance between values, which isolates
sentinels and outliers however rare they are. No value gets more edges than the two that isolate it. Values that
differ only by rounding, such as sums of shares that should all be 1, get no edge between them.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dmlx.data.sketch import Sketches, float_of, from_keys, key_of
from dmlx.jit import helper, kernel, reordering_helper, signed, subroutine

# Values that lie within this share of each other differ only by rounding.
_ROUNDING_64 = 16 * 2.0**-52
_ROUNDING_32 = 8 * 2.0**-23
_UNITS = 2.0**32  # of one share. Shares are summed as whole units, which is exact in any order.
_MAX_FACTOR = 1e290


class Edges(NamedTuple):
    """The edges of several columns, one after another."""

    values: np.ndarray  # float64 or int64
    starts: np.ndarray  # int64 (columns + 1,)

    def by_column(self) -> list[np.ndarray]:
        """Return the ascending edges of each column."""
        return [self.values[start:stop] for start, stop in pairwise(self.starts.tolist())]


class _CellScratch(NamedTuple):
    """Arrays with an entry for each cell of one column."""

    low: np.ndarray  # int64
    high: np.ndarray  # int64
    weight: np.ndarray  # float64, like the rest
    places: np.ndarray
    claims: np.ndarray
    shares: np.ndarray


def choose_edges(sketches: Sketches, is_integer: bool, max_bins: int) -> Edges:
    """Return at most ``max_bins - 1`` edges for each column."""
    sizes = sketches.starts[1:] - sketches.starts[:-1]
    scratch = _CellScratch(*np.empty((2, sizes.max()), np.int64), *np.empty((4, sizes.max())))
    keys = np.empty(np.minimum(sizes, max_bins - 1).sum(), np.int64)
    starts = np.zeros(len(sizes) + 1, np.int64)
    _choose_edges(sketches, bool(is_integer), int(max_bins) - 1, scratch, keys, starts)
    return Edges(from_keys(keys[: starts[-1]], is_integer), starts)


@kernel(writes=("scratch", "keys", "starts"))
def _choose_edges(
    sketches: Sketches, is_integer: bool, max_edges: int, scratch: _CellScratch, keys: np.ndarray, starts: np.ndarray
) -> None:
    """Give each gap between two cells a share of at most one edge. An edge goes where their total completes one."""
    for column in range(len(starts) - 1):
        n_cells = _load_cells(sketches, column, scratch)
        if not is_integer and n_cells > 1:
            n_cells = _join_rounding_gaps(scratch.low[:n_cells], scratch.high, scratch.weight)
        is_short = n_cells <= max_edges + 1
        if not is_short:
            _share_edges(scratch, n_cells, is_integer, max_edges)
        edges = keys[starts[column] :]
        n_edges = 0
        reached = 0.5
        for gap in range(n_cells - 1):
            reached += 1.0 if is_short else scratch.shares[gap]
            if reached >= n_edges + 1 and n_edges < max_edges:
                edges[n_edges] = _middle(scratch.high[gap], scratch.low[gap + 1], is_integer)
                n_edges += 1
        starts[column + 1] = starts[column] + n_edges


@helper
def _load_cells(sketches: Sketches, column: int, scratch: _CellScratch) -> int:
    start = sketches.starts[column]
    low = sketches.low[start : sketches.starts[column + 1]]
    high = sketches.high[start:]
    weight = sketches.weight[start:]
    for cell in range(len(low)):
        scratch.low[cell] = low[cell]
        scratch.high[cell] = high[cell]
        scratch.weight[cell] = weight[cell]
    return len(low)


@helper
def _middle(below: int, above: int, is_integer: bool) -> int:
    """Return a key halfway between two, that is at least the first and less than the second."""
    if is_integer:
        return (below >> 1) + (above >> 1) + (below & above & 1)
    middle = float_of(below) / 2 + float_of(above) / 2
    return key_of(middle) if float_of(below) <= middle < float_of(above) else below


@helper
def _differ_by_rounding(low_key: int, high_key: int, tolerance: float) -> bool:
    """Whole numbers, such as microseconds, are exact."""
    low = float_of(low_key)
    high = float_of(high_key)
    are_exact = (low == np.floor(low)) & (high == np.floor(high))
    is_near = high - low <= tolerance * min(abs(low), abs(high))
    return is_near & (not are_exact)


@helper
def _join_rounding_gaps(low: np.ndarray, high: np.ndarray, weight: np.ndarray) -> int:
    """Merge, in place, each sequence of cells that is no wider than rounding. Return the number of cells left."""
    n_wide_values = 0
    n_narrow_gaps = 0
    for cell in range(len(low)):
        n_wide_values += np.float32(float_of(low[cell])) != float_of(low[cell])
    for gap in range(len(low) - 1):
        n_narrow_gaps += _differ_by_rounding(high[gap], low[gap + 1], _ROUNDING_64)
    # Real float32 values are often neighbours, so their wider margin applies only to the column as a whole.
    if not n_wide_values and _differ_by_rounding(low[0], high[len(low) - 1], _ROUNDING_32):
        return 1
    n_cells = 0 if n_narrow_gaps else len(low)
    first = n_cells
    while first < len(low):
        last = first
        while last + 1 < len(low) and _differ_by_rounding(high[last], low[last + 1], _ROUNDING_64):
            last += 1
        is_joined = _differ_by_rounding(low[first], high[last], _ROUNDING_64)
        for cell in range(first, last + 1):
            if is_joined and cell > first:
                weight[n_cells - 1] += weight[cell]
            else:
                low[n_cells] = low[cell]
                weight[n_cells] = weight[cell]
                n_cells += 1
            high[n_cells - 1] = high[cell]
        first = last + 1
    return n_cells


@helper
def _share_edges(scratch: _CellScratch, n_cells: int, is_integer: bool, n_edges: int) -> None:
    """Fill `scratch.shares`, so that the gaps' shares add up to `n_edges`."""
    weight = scratch.weight
    claims = scratch.claims[: n_cells - 1]
    shares = scratch.shares[: n_cells - 1]
    above = scratch.places  # the weight above each gap, for now
    total = weight[n_cells - 1]
    for gap in range(n_cells - 2, -1, -1):
        above[gap] = total
        total += weight[gap]
    for gap in range(len(claims)):
        claims[gap] = (weight[gap] + weight[gap + 1]) / total
        shares[gap] = 0.0
    _add_shares(claims, 0.75 * n_edges, shares)
    below = 0.0
    for gap in range(len(claims)):
        below += weight[gap]
        above[gap] = min(below, above[gap])
    for gap in range(len(claims)):
        claims[gap] = min((weight[gap] + weight[gap + 1]) / above[gap], _MAX_FACTOR)
    _add_shares(claims, 0.125 * n_edges, shares)
    _distances(scratch.low[:n_cells], is_integer, scratch.places, claims)
    _add_shares(claims, 0.125 * n_edges, shares)
    for gap in range(len(claims)):
        claims[gap] = shares[gap]
        shares[gap] = 0.0
    _add_shares(claims, float(n_edges), shares)


@helper
def _distances(keys: np.ndarray, is_integer: bool, places: np.ndarray, out: np.ndarray) -> None:
    """Write the width of each gap, as a share of the largest finite value. A gap to infinity has the most, 2."""
    for cell in range(len(keys)):
        places[cell] = float(keys[cell]) if is_integer else float_of(keys[cell])
    last = len(keys) - 1
    lowest = places[1] if math.isinf(places[0]) else places[0]
    highest = places[last - 1] if math.isinf(places[last]) else places[last]
    factor = min(1 / max(abs(lowest), abs(highest)), _MAX_FACTOR)
    for gap in range(last):
        out[gap] = min(2.0, places[gap + 1] * factor - places[gap] * factor) if factor else 2.0


@subroutine
def _add_shares(claims: np.ndarray, total: float, shares: np.ndarray) -> None:
    """Add shares in proportion to `claims` that sum to `total`, except that none exceeds 1.

    The sum is a concave function of the factor, so Newton's method approaches the factor from below.
    """
    largest = 0  # Floats that are not negative sort as their bits do, and a maximum of integers is vectorised.
    for position in range(len(claims)):
        largest = max(largest, signed(np.float64(claims[position]).view(np.int64)))
    factor = min(total / len(claims) / np.int64(largest).view(np.float64), _MAX_FACTOR)
    while factor < _MAX_FACTOR:
        n_capped, units = _count_shares(claims, factor * _UNITS)
        growth = (total - n_capped) * _UNITS / units
        if not units or growth < 1 + 1e-6:
            break
        factor = min(factor * growth, _MAX_FACTOR)
    for position in range(len(claims)):
        shares[position] += min(1.0, claims[position] * factor)


@reordering_helper
def _count_shares(claims: np.ndarray, factor: float) -> tuple[int, float]:
    """Return how many claims get a whole share, and the units that the others get."""
    n_capped = 0
    units = 0.0
    for position in range(len(claims)):
        share = np.ceil(claims[position] * factor)
        n_capped += share >= _UNITS
        units += share if share < _UNITS else 0.0
    return n_capped, units


def capped_shares(claims: np.ndarray, total: float) -> np.ndarray:
    """Return shares in proportion to `claims` that add up to `total`, except that none exceeds 1."""
    shares = np.zeros(len(claims))
    _capped_shares(claims / claims.max(), float(total), shares)
    return shares


@kernel(writes=("shares",))
def _capped_shares(claims: np.ndarray, total: float, shares: np.ndarray) -> None:
    _add_shares(claims, total, shares)
