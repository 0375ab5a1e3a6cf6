"""Sums over every replicate in one pass, for statistics that are functions of sums.

A block regenerates its rows' counts for a few replicates at a time, and takes their dot products with its values. It
costs about a quarter of a nanosecond for each row and replicate, and gives a sum for each replicate, cell and column.

Variances need sums of products, which cancel unless the values are measured from a point near their mean. No one point
suits all replicates, since only some of them draw an outlier. So each replicate measures from its *anchor*: the values
of the first row that it draws.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.sources import offsets_of
from dmlx.errors import DmlxError
from dmlx.evaluation.bootstrap.draws import Draws, counts_in, window_of
from dmlx.jit import kernel, reordering_helper

MAX_SUMS = 2**25
_FAN_IN = 4  # a partial result can take megabytes
_CHUNK_ROWS = 2048
_ROUNDING = 1e-13


class Summands(NamedTuple):
    """Columns to sum, separately in each of `n_bins` bins of rows.

    If `is_anchored`, the first column holds weights. The sums are then of the weights, of each other column's weighted
    distance from its anchor, and of the weighted product of each distance with itself and with those after it.
    """

    values: Sequence[np.ndarray]  # each (rows,)
    bins: np.ndarray | int = 0
    n_bins: int = 1
    is_anchored: bool = False

    @property
    def n_anchors(self) -> int:
        return len(self.values) - 1 if self.is_anchored else 0

    @property
    def n_sums(self) -> int:
        return len(self.values) + self.n_anchors * (self.n_anchors + 1) // 2


class SummandBlock(NamedTuple):
    """A block's rows: the sampling unit of each, and the columns to sum."""

    units: np.ndarray  # int64 (rows,)
    summands: Sequence[Summands]


def resampled_sums(blocks: engine.Blocks, draws: Draws) -> engine.Task:
    """Return a task for the sums of `SummandBlock`s: an array (replicates, cells, bins, sums) for each `Summands`."""
    return blocks.map(_sum_block, draws).reduce("bootstrap-sums", _merge, _without_anchors, fan_in=_FAN_IN)


class _AnchoredSums(NamedTuple):
    sums: np.ndarray  # (replicates, cells, bins, sums)
    anchors: np.ndarray  # (replicates, cells, bins, anchors)


def _merge(first: list[_AnchoredSums], second: list[_AnchoredSums]) -> list[_AnchoredSums]:
    return list(map(_merge_sums, first, second))


def _merge_sums(first: _AnchoredSums, second: _AnchoredSums) -> _AnchoredSums:
    """Add the sums, after moving those of `second` to the anchors of `first`."""
    merged = first.sums + second.sums
    if not (n_anchors := first.anchors.shape[-1]):
        return _AnchoredSums(merged, first.anchors)
    anchors = np.where(first.sums[..., :1] > 0, first.anchors, second.anchors)
    weight = second.sums[..., :1]
    totals = second.sums[..., 1 : 1 + n_anchors]
    shifts = np.where(weight > 0, second.anchors - anchors, 0.0)
    moved = weight * shifts
    merged[..., 1 : 1 + n_anchors] += moved
    for column, (x, y) in enumerate(combinations_with_replacement(range(n_anchors), 2), 1 + n_anchors):
        merged[..., column] += shifts[..., x] * (totals[..., y] + moved[..., y]) + shifts[..., y] * totals[..., x]
    return _AnchoredSums(merged, anchors)


def _without_anchors(total: list[_AnchoredSums]) -> tuple[np.ndarray, ...]:
    return tuple(part.sums for part in total)


def centred_squares(weight: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the sum of squared distances from a replicate's mean. What is only rounding error becomes 0."""
    spread = squares - total**2 / weight
    return np.where(spread <= _ROUNDING * squares, 0.0, spread)


def _sum_block(block: SummandBlock, draws: Draws) -> list[_AnchoredSums]:
    shapes = [(draws.n_replicates, draws.n_cells * summands.n_bins, summands.n_sums) for summands in block.summands]
    if (n_sums := sum(map(np.prod, shapes))) > MAX_SUMS:
        raise DmlxError(
            f"This takes {n_sums:,} running sums, and the limit is {MAX_SUMS:,}. "
            "Ask for fewer resamples, or have fewer groups or classes."
        )
    window, positions = window_of(block.units, draws)
    cells = draws.cells_of(block.units)
    arranged = [_arrange(summands, cells, positions, draws.n_cells) for summands in block.summands]
    results = [
        _AnchoredSums(np.zeros(shape), np.zeros((*shape[:2], summands.n_anchors)))
        for shape, summands in zip(shapes, block.summands, strict=True)
    ]
    scratch = np.empty(_CHUNK_ROWS, np.uint8)
    n_done = 0
    for counts in counts_in(window, draws, range(draws.n_replicates)):
        batch = slice(n_done, n_done + len(counts))
        for rows, result in zip(arranged, results, strict=True):
            _add_products(counts, rows, scratch, result.sums[batch], result.anchors[batch])
        n_done += len(counts)
    return [
        _AnchoredSums(
            *(part.reshape(draws.n_replicates, draws.n_cells, summands.n_bins, part.shape[-1]) for part in result)
        )
        for summands, result in zip(block.summands, results, strict=True)
    ]


class _Arranged(NamedTuple):
    """The rows of one `Summands`, sorted by cell and bin."""

    starts: np.ndarray  # int64 (cells × bins + 1,)
    positions: np.ndarray  # uint32 (rows,): in the window
    is_contiguous: (
        np.ndarray
    )  # bool (cells × bins,): whether the positions are consecutive, so that no gather is needed
    values: np.ndarray  # float64 (columns, rows)


def _arrange(summands: Summands, cells: np.ndarray, positions: np.ndarray, n_cells: int) -> _Arranged:
    values = np.array(summands.values, np.float64)
    n_bins = n_cells * summands.n_bins
    starts = np.array([0, len(positions)])
    if n_bins > 1:
        bins = cells * summands.n_bins + summands.bins
        order = np.argsort(bins.astype(np.min_scalar_type(n_bins)), kind="stable")
        starts = offsets_of(np.bincount(bins, minlength=n_bins))
        positions = positions[order]
        values = values.take(order, 1)
    jumps = np.flatnonzero(np.diff(positions) != 1) + 1
    is_contiguous = np.searchsorted(jumps, starts[:-1], "right") >= np.searchsorted(jumps, starts[1:])
    return _Arranged(starts, positions.astype(np.uint32), is_contiguous, values)


@kernel(writes=("scratch", "out", "anchors"), reorder_sums=True)
def _add_products(
    counts: np.ndarray, rows: _Arranged, scratch: np.ndarray, out: np.ndarray, anchors: np.ndarray
) -> None:
    """Add each replicate's counts times the values to `out`, a chunk of rows at a time, which stays in cache."""
    for bin_ in range(len(rows.is_contiguous)):
        for start in range(rows.starts[bin_], rows.starts[bin_ + 1], _CHUNK_ROWS):
            stop = min(start + _CHUNK_ROWS, rows.starts[bin_ + 1])
            positions = rows.positions[start:stop]
            for replicate in range(len(counts)):
                row_counts = counts[replicate]
                chunk_counts = row_counts[positions[0] :]
                if not rows.is_contiguous[bin_]:
                    for row in range(len(positions)):
                        scratch[row] = row_counts[positions[row]]
                    chunk_counts = scratch
                _add_chunk(chunk_counts, rows.values, start, stop, out[replicate, bin_], anchors[replicate, bin_])


@reordering_helper
def _add_chunk(
    counts: np.ndarray, values: np.ndarray, start: int, stop: int, out: np.ndarray, anchors: np.ndarray
) -> None:
    if not len(anchors):
        _add_dots(counts, values, start, stop, out)
        return
    if out[0] == 0:
        _set_anchors(counts, values, start, stop, anchors)
    weights = values[0][start:stop]
    product_column = 1 + len(anchors)
    for x in range(len(anchors)):
        for y in range(x, len(anchors)):
            weight, total, product = _anchored_sums(
                counts, weights, values[1 + x][start:stop], values[1 + y][start:stop], anchors[x], anchors[y]
            )
            out[0] += weight if y == 0 else 0.0
            out[1 + x] += total if y == x else 0.0
            out[product_column] += product
            product_column += 1


@reordering_helper
def _set_anchors(counts: np.ndarray, values: np.ndarray, start: int, stop: int, anchors: np.ndarray) -> None:
    for row in range(start, stop):
        if counts[row - start] > 0 and values[0, row] > 0:
            for column in range(len(anchors)):
                anchors[column] = values[1 + column, row]
            return


@reordering_helper
def _anchored_sums(
    counts: np.ndarray, weights: np.ndarray, x: np.ndarray, y: np.ndarray, x_anchor: float, y_anchor: float
) -> tuple[float, float, float]:
    """Return the sums of the drawn weights, of those times x, and of those times x and y, measured from the anchors."""
    weight = 0.0
    total = 0.0
    product = 0.0
    for row in range(len(weights)):
        drawn = counts[row] * weights[row]
        weighted = drawn * (x[row] - x_anchor)
        weight += drawn
        total += weighted
        product += weighted * (y[row] - y_anchor)
    return weight, total, product


@reordering_helper
def _add_dots(counts: np.ndarray, values: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """Take two columns at a time, since converting the counts to floats is most of the work."""
    for column in range(0, len(out), 2):
        partner = min(column + 1, len(out) - 1)
        first = values[column][start:stop]
        second = values[partner][start:stop]
        first_total = 0.0
        second_total = 0.0
        for row in range(len(first)):
            count = np.float64(counts[row])
            first_total += count * first[row]
            second_total += count * second[row]
        out[column] += first_total
        out[partner] += second_total if partner > column else 0.0
