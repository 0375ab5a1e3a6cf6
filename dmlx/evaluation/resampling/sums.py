"""Sums over every replicate in one pass, for statistics that are functions of sums.

A block regenerates its rows' counts for a few replicates at a time, and takes their dot products with its values. It
costs about a nanosecond for each row and replicate, and its partial has a sum for each replicate, cell and column.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.sources import offsets_of
from dmlx.errors import DmlxError
from dmlx.evaluation.resampling.draws import Draws, counts_in, window_of
from dmlx.jit import helper, kernel

MOST_SUMS = 2**25
_FAN_IN = 4  # a partial can take megabytes
_CHUNK_ROWS = 2048
_ROUNDING = 1e-13


class Tally(NamedTuple):
    """Columns to sum, separately in each of `n_bins` bins of rows."""

    values: Sequence[np.ndarray]  # each (rows,)
    bins: np.ndarray | int = 0
    n_bins: int = 1


class Tallies(NamedTuple):
    units: np.ndarray  # int64 (rows,)
    tallies: Sequence[Tally]


def resampled_sums(blocks: engine.Blocks, draws: Draws) -> engine.Node:
    """From blocks of `Tallies`, a node for a tuple with an array (replicates, cells, bins, columns) for each tally."""
    return blocks.map(_sum_block, draws).reduce("bootstrap-sums", engine.add, fan_in=_FAN_IN)


def cell_means(blocks: engine.Blocks, draws: Draws) -> engine.Node:
    """From blocks of one tally, weights and then weighted values, a node for the means (cells, columns - 1)."""
    return engine.stage("bootstrap-centre")(_means, resampled_sums(blocks, draws._replace(n_resamples=0, n_slots=0)))


def _means(sums: tuple[np.ndarray]) -> np.ndarray:
    totals = sums[0][0, :, 0]
    return totals[:, 1:] / np.where(totals[:, :1] > 0, totals[:, :1], 1)


def centred_squares(weight: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The sum of squared distances from a replicate's own mean. What is only rounding error becomes 0."""
    spread = squares - total**2 / weight
    return np.where(spread <= _ROUNDING * squares, 0.0, spread)


def _sum_block(block: Tallies, draws: Draws) -> tuple[np.ndarray, ...]:
    shapes = [(draws.n_replicates, draws.n_cells * tally.n_bins, len(tally.values)) for tally in block.tallies]
    if (n_sums := sum(map(np.prod, shapes))) > MOST_SUMS:
        raise DmlxError(
            f"This takes {n_sums:,} running sums, and the limit is {MOST_SUMS:,}. "
            "Ask for fewer resamples, or have fewer groups or classes."
        )
    (window, positions), cells = window_of(block.units, draws), draws.cells_of(block.units)
    arranged = [_arrange(tally, cells, positions, draws.n_cells) for tally in block.tallies]
    sums, done, scratch = list(map(np.zeros, shapes)), 0, np.empty(_CHUNK_ROWS, np.uint8)
    for counts in counts_in(window, draws, range(draws.n_replicates)):
        for rows, out in zip(arranged, sums, strict=True):
            _add_products(counts, rows, scratch, out[done : done + len(counts)])
        done += len(counts)
    return tuple(out.reshape(len(out), draws.n_cells, -1, out.shape[-1]) for out in sums)


class _Arranged(NamedTuple):
    """A tally's rows, sorted by cell and bin."""

    starts: np.ndarray  # int64 (cells × bins + 1,)
    positions: np.ndarray  # uint32 (rows,): in the window
    is_run: np.ndarray  # bool (cells × bins,): whether the positions are consecutive, so that no gather is needed
    values: np.ndarray  # float64 (columns, rows)


def _arrange(tally: Tally, cells: np.ndarray, positions: np.ndarray, n_cells: int) -> _Arranged:
    values, n_bins = np.array(tally.values, np.float64), n_cells * tally.n_bins
    starts = np.array([0, len(positions)])
    if n_bins > 1:
        bins = cells * tally.n_bins + tally.bins
        order = np.argsort(bins.astype(np.min_scalar_type(n_bins)), kind="stable")
        starts, positions, values = (
            offsets_of(np.bincount(bins, minlength=n_bins)),
            positions[order],
            values.take(order, 1),
        )
    jumps = np.flatnonzero(np.diff(positions) != 1) + 1
    is_run = np.searchsorted(jumps, starts[:-1], "right") >= np.searchsorted(jumps, starts[1:])
    return _Arranged(starts, positions.astype(np.uint32), is_run, values)


@kernel(writes=("scratch", "out"), reorder_sums=True)
def _add_products(counts: np.ndarray, rows: _Arranged, scratch: np.ndarray, out: np.ndarray) -> None:
    for bin_ in range(len(rows.is_run)):
        for start in range(rows.starts[bin_], rows.starts[bin_ + 1], _CHUNK_ROWS):
            stop = min(start + _CHUNK_ROWS, rows.starts[bin_ + 1])
            positions = rows.positions[start:stop]
            for at in range(len(counts)):
                own = counts[at]
                if rows.is_run[bin_]:
                    _add_dots(own[positions[0] :], rows.values, start, stop, out[at, bin_])
                else:
                    for row in range(len(positions)):
                        scratch[row] = own[positions[row]]
                    _add_dots(scratch, rows.values, start, stop, out[at, bin_])


@helper
def _add_dots(counts: np.ndarray, values: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    for column in range(len(out)):
        own, total = values[column][start:stop], 0.0
        for row in range(len(own)):
            total += counts[row] * own[row]
        out[column] += total
