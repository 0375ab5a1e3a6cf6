"""Exact weighted quantiles of groups of values that no single process holds.

Values become sortable int64 keys. Each group has a range of keys that is known to hold its quantile. A pass divides the
range into cells and sums their weights, and the range then shrinks to the least and greatest key of one cell.

There are two ways to make the cells. `count_cells` cuts a range into 512 equal ones. That is cheap for keys in memory,
and takes four or five passes, and never more than eight. `middle_values` reads a table in each pass, so it uses large
sketches: a column of few distinct values takes one pass, most others two, and none more than six. The
unweighted floats of a single block are simply sorted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.columns import Column
from dmlx.data.matrices import MatrixReader
from dmlx.data.matrix_source import feature_blocks
from dmlx.data.plan import Block, block_rows
from dmlx.data.roles import weights_of
from dmlx.data.sketch import MISSING_KEY, Sketch, from_keys, merge_sketches, sketch_of, to_keys
from dmlx.data.table import Table
from dmlx.intrinsics import bit_length
from dmlx.jit import kernel, unsigned

_CELL_BITS = 9
_SKETCH_CELLS = 2**14
_TIE = 1e-14  # a share of the weight that is only rounding
_MIN_KEY = MISSING_KEY + 1
_MAX_KEY = np.iinfo(np.int64).max


class KeyRanges(NamedTuple):
    """The groups whose search goes on, with the least and the greatest candidate key of each."""

    groups: np.ndarray
    low: np.ndarray
    high: np.ndarray


class RangeCells(NamedTuple):
    """The cells of some ranges, in ascending order. Each array has the shape (ranges, cells)."""

    weight: np.ndarray  # int64 or float64
    low: np.ndarray  # the least key in the cell
    high: np.ndarray  # the greatest


def find_quantiles(
    level: float, n_groups: int, make_cells: Callable[[KeyRanges], RangeCells]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys of each group's lower and upper quantile. Each call of `make_cells` is one pass.

    The lower quantile is the least value whose cumulative weight reaches `level` of the total, or key 0 in a group
    without weight. The upper one is the same, unless the weights are floats and reach the level exactly, to within
    rounding. It is then the next value.
    """
    low = np.full(n_groups, _MIN_KEY)
    high = np.full(n_groups, _MAX_KEY)
    groups = np.arange(n_groups)
    rank = None  # for each of `groups`, the weight from the start of its range to its quantile
    while len(groups):
        cells = make_cells(KeyRanges(groups, low[groups], high[groups]))
        cumulative = np.cumsum(cells.weight, axis=1)
        total = cumulative[:, -1]
        is_exact = total.dtype == np.int64
        if rank is None:
            rank = np.ceil(level * total).astype(np.int64) if is_exact else level * total
        if is_exact:
            lower = upper = np.argmax(cumulative >= rank[:, None], axis=1)
        else:
            lower = _cell_reaching(rank - _TIE * total, cumulative, cells.weight)
            upper = _cell_reaching(rank + _TIE * total, cumulative, cells.weight)
        rows = np.arange(len(groups))
        is_tie = lower < upper
        has_weight = total > 0
        low[groups] = np.where(is_tie, cells.high[rows, lower], cells.low[rows, lower]) * has_weight
        high[groups] = np.where(is_tie, cells.low[rows, upper], cells.high[rows, lower]) * has_weight
        is_open = ~is_tie & (low[groups] < high[groups])
        weight_below = np.where(lower > 0, cumulative[rows, lower - 1], 0)
        rank = (rank - weight_below)[is_open]
        groups = groups[is_open]
    return low, high


def _cell_reaching(rank: np.ndarray, cumulative: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the first cell of each range whose cumulative weight reaches `rank`, or else the last that has weight."""
    last = weight.shape[1] - 1 - np.argmax(weight[:, ::-1] > 0, axis=1)
    return np.minimum((cumulative < rank[:, None]).sum(axis=1), last)


def count_cells(
    bounds: KeyRanges, keys: np.ndarray, weights: np.ndarray, order: np.ndarray, ranges: np.ndarray
) -> RangeCells:
    """Return equal cells of `bounds`, whose group i has the rows ``order[ranges[i, 0] : ranges[i, 1]]``.

    `weights` are int64, so cells can be merged in any order.
    """
    shape = (len(ranges), 2**_CELL_BITS)
    cells = RangeCells(np.zeros(shape, np.int64), np.full(shape, _MAX_KEY), np.full(shape, _MIN_KEY))
    _fill_cells(bounds, keys, weights, order, ranges, cells)
    return cells


def merge_cells(first: RangeCells, second: RangeCells) -> RangeCells:
    """Combine two results of `count_cells` for the same bounds."""
    low = np.minimum(first.low, second.low)
    high = np.maximum(first.high, second.high)
    return RangeCells(first.weight + second.weight, low, high)


@kernel(writes=("out",))
def _fill_cells(
    bounds: KeyRanges, keys: np.ndarray, weights: np.ndarray, order: np.ndarray, ranges: np.ndarray, out: RangeCells
) -> None:
    for group in range(len(ranges)):
        low = bounds.low[group]
        high = bounds.high[group]
        rows = order[ranges[group, 0] : ranges[group, 1]]
        shift = unsigned(max(0, bit_length(unsigned(high) - unsigned(low)) - _CELL_BITS))
        for i in range(len(rows)):
            key = keys[rows[i]]
            if low <= key <= high and weights[rows[i]]:
                cell = (unsigned(key) - unsigned(low)) >> shift
                out.weight[group, cell] += weights[rows[i]]
                out.low[group, cell] = min(out.low[group, cell], key)
                out.high[group, cell] = max(out.high[group, cell], key)


def middle_values(table: Table, columns: Sequence[Column], weight: str | None) -> dict[str, np.ndarray]:
    """Return the lower and the upper median of each column, as `Column.ordered` reads it. Each must have a value."""
    if (
        weight is None
        and columns
        and len(table) <= block_rows(len(columns))
        and not any(column.is_integer for column in columns)
    ):
        names = [column.name for column in columns]
        middles = feature_blocks(table, names, []).map(_middles_of_block, MatrixReader(columns))
        return dict(zip(names, engine.compute_one(middles.reduce("median-sort", engine.add)), strict=True))
    lower, upper = find_quantiles(0.5, len(columns), partial(_sketch_columns, table, columns, weight))
    keys = np.column_stack([lower, upper])
    return {column.name: from_keys(pair, column.is_integer) for column, pair in zip(columns, keys, strict=True)}


def lower_quantile(table: Table, name: str, weight: str | None, level: float) -> float:
    """Return the least value of a column of floats whose cumulative weight reaches `level` of the total."""
    lower, _ = find_quantiles(level, 1, partial(_sketch_columns, table, [Column(name, "numbers")], weight))
    return float(from_keys(lower, False)[0])


def _middles_of_block(block: Block, reader: MatrixReader) -> np.ndarray:
    """Return both medians of each column of floats, for a table of one block. Sorting puts NaN last."""
    lines = np.sort(reader.dense(block.rows, order="F").T, axis=1)
    n_values = lines.shape[1] - np.count_nonzero(np.isnan(lines), axis=1)
    places = np.column_stack([(n_values - 1) // 2, n_values // 2])
    return np.take_along_axis(lines, places, axis=1).astype(np.float64) + 0.0  # adding zero turns -0.0 into 0.0


def _sketch_columns(table: Table, columns: Sequence[Column], weight: str | None, bounds: KeyRanges) -> RangeCells:
    columns = [columns[group] for group in bounds.groups]
    names = [column.name for column in columns] + ([] if weight is None else [weight])
    by_block = table.blocks(names).map(_sketch_block, columns, weight, bounds)
    sketches = engine.compute_one(by_block.reduce("median-sketch", _merge_sketch_lists))
    shape = (len(sketches), max(len(sketch.weight) for sketch in sketches))
    cells = RangeCells(np.zeros(shape), np.zeros(shape, np.int64), np.zeros(shape, np.int64))
    for row, sketch in enumerate(sketches):
        for padded, values in zip(cells, (sketch.weight, sketch.low, sketch.high), strict=True):
            padded[row, : len(values)] = values
    return cells


def _sketch_block(block: Block, columns: list[Column], weight: str | None, bounds: KeyRanges) -> list[Sketch]:
    weights = weights_of(block, weight)
    sketches = []
    for column, low, high in zip(columns, bounds.low, bounds.high, strict=True):
        keys = to_keys(column.ordered(block.rows))
        is_inside = (keys >= low) & (keys <= high) & (True if weights is None else weights > 0)
        sketches.append(sketch_of(keys[is_inside], None if weights is None else weights[is_inside], _SKETCH_CELLS))
    return sketches


def _merge_sketch_lists(earlier: list[Sketch], later: list[Sketch]) -> list[Sketch]:
    return [merge_sketches(*pair, _SKETCH_CELLS) for pair in zip(earlier, later, strict=True)]
