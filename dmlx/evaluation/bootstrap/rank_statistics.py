"""Quantiles and areas, by walking up sorted rows with each replicate's counts.

The sorted rows come in segments, which may lie in different tasks. A walk asks for a step over all of them, combines
what they give, and asks again if a segment has to know what came before it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.metrics.confusion import ratio

_AS_FLOAT = np.arange(256.0)  # a look-up is quicker than converting one count at a time


class Order(NamedTuple):
    """Rows sorted by cell and then by key, with NaN last."""

    starts: np.ndarray  # int64 (segments + 1,)
    positions: np.ndarray  # uint32 (rows,): in the window
    values: np.ndarray  # float64 (rows,)
    ends_tie: np.ndarray  # bool (rows,)


class Segments(NamedTuple):
    """Each (segments,). A segment lies in one cell, and is either whole ties or a piece of a single tie."""

    cells: np.ndarray
    is_tie: np.ndarray
    continues: np.ndarray  # whether it is a further piece of the tie before

    @classmethod
    def whole_cells(cls, n_cells: int) -> "Segments":
        return cls(np.arange(n_cells), np.zeros(n_cells, bool), np.zeros(n_cells, bool))

    @property
    def are_cells(self) -> bool:
        return len(self.cells) == self.cells[-1] + 1


# Arrays are (replicates, segments, any). A step takes counts, an order, and what was given with the request.
Step = Callable[[np.ndarray, Order, Any], np.ndarray]
Ask = Callable[[Step, np.ndarray | None], np.ndarray]
Walk = Callable[[Ask, Segments], np.ndarray]  # gives (replicates, cells, results)


def _by_cell(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.flatnonzero(np.diff(cells, prepend=-1)), axis=1)


def _before(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """For each segment, the sum of the earlier ones in its cell."""
    sums = np.zeros_like(values)
    for at in np.flatnonzero(cells[1:] == cells[:-1]):
        sums[:, at + 1] = sums[:, at] + values[:, at]
    return sums


def walk_areas(ask: Ask, segments: Segments, with_precision: bool) -> np.ndarray:
    """The fields of `Areas`. Keys are negated scores, and values are weights, negated for the negatives."""
    if segments.are_cells:
        sums = ask(partial(_area_sums, with_precision=with_precision), None)
    else:
        sums = _joined_area_sums(ask, segments, with_precision)
    area, precision, found, mistaken = np.moveaxis(sums, -1, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.stack([area / (2 * found * mistaken), precision / found, found], axis=-1)


def _joined_area_sums(ask: Ask, segments: Segments, with_precision: bool) -> np.ndarray:
    """The pieces of a tie are first added up. What lies above only adds to an area, but precision is walked again."""
    alone, heads = ask(partial(_area_sums, with_precision=False), None), np.flatnonzero(~segments.continues)
    weights, is_tie, cells = np.add.reduceat(alone[..., 2:], heads, 1), segments.is_tie[heads], segments.cells[heads]
    above, (positive, negative) = _before(weights, cells), np.moveaxis(weights, -1, 0)
    area = 2 * above[..., 0] * negative + np.where(is_tie, positive * negative, alone[:, heads, 0])
    precision = positive * ratio(above[..., 0] + positive, (above + weights).sum(axis=-1))
    if with_precision:
        walked = ask(partial(_area_sums, with_precision=True), above[:, np.cumsum(~segments.continues) - 1])
        precision = np.where(is_tie, precision, walked[:, heads, 1])
    return _by_cell(np.stack([area, precision, positive, negative], axis=-1), cells)


def _area_sums(counts: np.ndarray, order: Order, above: np.ndarray | None, with_precision: bool) -> np.ndarray:
    """Twice the area, the summed precision, and the weights of positives and negatives, which start from `above`."""
    out = np.zeros((len(counts), len(order.starts) - 1, 4))
    out[..., 2:] = 0 if above is None else above
    _fill_areas(counts, order, with_precision, out)
    return out


@kernel(writes=("out",))
def _fill_areas(counts: np.ndarray, order: Order, with_precision: bool, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            rows = slice(order.starts[segment], order.starts[segment + 1])
            own = Order(order.starts, order.positions[rows], order.values[rows], order.ends_tie[rows])
            # With a constant flag, the walk that needs no precision is compiled without its division.
            if with_precision:
                _walk_segment(counts[at], own, True, out[at, segment])
            else:
                _walk_segment(counts[at], own, False, out[at, segment])


@helper
def _walk_segment(counts: np.ndarray, rows: Order, with_precision: bool, out: np.ndarray) -> None:
    area, precision, found, mistaken = 0.0, 0.0, out[2], out[3]
    found_before, mistaken_before = found, mistaken
    for row in range(len(rows.positions)):
        weight = _AS_FLOAT[counts[rows.positions[row]]] * rows.values[row]
        found, mistaken = found + 0.5 * (abs(weight) + weight), mistaken + 0.5 * (abs(weight) - weight)
        if rows.ends_tie[row]:
            area += (mistaken - mistaken_before) * (found + found_before)
            if with_precision and found > 0:
                precision += (found - found_before) * found / (found + mistaken)
            found_before, mistaken_before = found, mistaken
    out[0], out[1], out[2], out[3] = area, precision, found, mistaken


def walk_quantiles(ask: Ask, segments: Segments, shares: Sequence[float]) -> np.ndarray:
    """Quantiles of the values that are not NaN, interpolated as in NumPy. `shares` must ascend."""
    drawn, cells = ask(_count_drawn, None), segments.cells
    last = _by_cell(drawn, cells) - 1
    places = np.array(shares) * last
    lower = places.astype(np.int64)
    ranks = np.stack([lower, np.minimum(lower + 1, last)], axis=-1).reshape(*lower.shape[:2], -1)
    own = ranks[:, cells] - _before(drawn, cells)
    values = _by_cell(ask(_values_at, np.where(own < drawn, own, -1)), cells)
    low, high = values[..., ::2], values[..., 1::2]
    return np.where(last < 0, np.nan, low + (places - lower) * (high - low))


def _count_drawn(counts: np.ndarray, order: Order, given: None) -> np.ndarray:
    out = np.empty((len(counts), len(order.starts) - 1, 1), np.int64)
    _fill_drawn(counts, order, out)
    return out


@kernel(writes=("out",))
def _fill_drawn(counts: np.ndarray, order: Order, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            rows, own = slice(order.starts[segment], order.starts[segment + 1]), counts[at]
            positions, values, total = order.positions[rows], order.values[rows], 0
            for row in range(len(positions)):
                total += own[positions[row]] * (values[row] == values[row])
            out[at, segment, 0] = total


def _values_at(counts: np.ndarray, order: Order, ranks: np.ndarray) -> np.ndarray:
    """The value at each rank among a segment's draws, or 0 for a negative rank."""
    out = np.zeros(ranks.shape)
    _fill_values(counts, order, ranks, out)
    return out


@kernel(writes=("out",))
def _fill_values(counts: np.ndarray, order: Order, ranks: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            own, row, passed = counts[at], order.starts[segment], 0  # `passed` counts the draws before `row`
            for which in range(ranks.shape[2]):
                rank = ranks[at, segment, which]
                if rank >= 0:
                    row, passed = _row_at(own, order.positions, rank, row, passed)
                    out[at, segment, which] = order.values[row]


@helper
def _row_at(counts: np.ndarray, positions: np.ndarray, rank: int, row: int, passed: int) -> tuple[int, int]:
    while passed <= rank:
        passed += signed(counts[positions[unsigned(row)]])
        row += 1
    while passed > rank:
        row -= 1
        passed -= signed(counts[positions[unsigned(row)]])
    return row, passed
