"""The histograms of many nodes over one shard, and their sums over shards.

Only occupied bins are listed, so a category of thousands of levels costs no more cells than its node has rows. A cell,
like a node's totals, holds the weight of each class, or the weight and the weighted target, and last the distinct rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel, unsigned
from dmlx.models.trees import histogram as histograms
from dmlx.models.trees.grower import BATCH, Workspace
from dmlx.models.trees.histogram import TARGET, BinnedRows, Histograms, is_regression, row_of, span_of
from dmlx.models.trees.layout import BinLayout
from dmlx.models.trees.rescaling import rescale_nodes
from dmlx.models.trees.spread.routing import Route, follow
from dmlx.models.trees.training import TrainingRows, TreeParams

ROWS = -1
_NEVER = 2**62


class Request(NamedTuple):
    """Node i, counting through the routes' targets, wants the histograms of `features[ends[i] : ends[i + 1]]`."""

    routes: Sequence[Route]
    features: np.ndarray  # uint16
    ends: np.ndarray  # int64 (nodes + 1,)
    most_cells: int
    bounds: np.ndarray  # float64 (nodes, 2): if nodes round their targets anew, each one's lowest and highest


class Counts(NamedTuple):
    """The answer to a `Request`. Histogram h has the cells from `ends[h]` to `ends[h + 1]`, by ascending bin."""

    totals: np.ndarray  # int64 (nodes, width)
    squares: np.ndarray  # int64 (nodes,): for regression, the sum of SQUARE
    low: np.ndarray  # int64 (nodes,): for regression, equal to `high` only if all the node's targets are equal
    high: np.ndarray
    ends: np.ndarray  # int64 (histograms + 1,)
    bins: np.ndarray  # uint16 (cells,)
    cells: np.ndarray  # int64 (cells, width)
    bounds: np.ndarray  # float64 (nodes, 2): as in the request, but of the rows that were counted


def cell_width(params: TreeParams) -> int:
    return max(2, params.n_classes) + 1


def cell_bytes(params: TreeParams) -> int:
    return 8 * cell_width(params) + 2


def count(shard: TrainingRows, request: Request, params: TreeParams) -> Counts:
    """Answer `request` for the rows of one shard."""
    rows = shard.binned
    if params.rules.target_unit:
        rows = rows._replace(stats=rows.stats.copy())  # other tasks share the original
    n_nodes, width, first = len(request.ends) - 1, cell_width(params), 0
    out = Counts(
        totals=np.zeros((n_nodes, width), np.int64),
        squares=np.zeros(n_nodes, np.int64),
        low=np.full(n_nodes, np.iinfo(np.int64).max),
        high=np.full(n_nodes, np.iinfo(np.int64).min),
        ends=np.zeros(len(request.features) + 1, np.int64),
        bins=np.empty(request.most_cells, np.uint16),
        cells=np.zeros((request.most_cells, width), np.int64),
        bounds=np.zeros((n_nodes, 2)),
    )
    space = params.to_depth(0).workspace(len(rows.bins))
    space.histograms.class_of_slot[:2] = 0, 1  # regression's two slots never move
    for route in request.routes:
        targets, _ = follow(route, shard, params, space)
        if params.rules.target_unit:
            rescale_nodes(rows.stats, space.samples, targets, request.bounds[first:], out.bounds[first:])
        _count(rows, params.layout, targets, first, request.features, request.ends, space, out)
        first += len(targets)
    return _trimmed(out)


def _trimmed(counts: Counts) -> Counts:
    """With copies, since Dask would take a view for smaller than what it keeps alive."""
    if (n_cells := counts.ends[-1]) == len(counts.bins):
        return counts
    return counts._replace(bins=counts.bins[:n_cells].copy(), cells=counts.cells[:n_cells].copy())


@kernel(writes=("space", "out"))
def _count(
    rows: BinnedRows,
    layout: BinLayout,
    targets: np.ndarray,
    first: int,
    features: np.ndarray,
    ends: np.ndarray,
    space: Workspace,
    out: Counts,
) -> None:
    """Answer for the request's nodes from `first` on, which are `targets`."""
    scratch = space.histograms
    for node in range(first, first + len(targets)):
        samples = space.samples[targets[node - first]["start"] : targets[node - first]["stop"]]
        n_slots = _write_totals(rows, samples, node, scratch, out) if len(samples) else 0
        for start in range(ends[node], ends[node + 1], BATCH):
            batch, base = features[start : min(start + BATCH, ends[node + 1])], 0
            histograms.add_samples(rows, layout, samples, batch, n_slots, True, scratch)
            for at in range(len(batch)):
                _write_cells(base, layout.n_bins[batch[at]], n_slots, start + at, scratch, out)
                base += span_of(layout.n_bins[batch[at]])


@helper
def _write_totals(rows: BinnedRows, samples: np.ndarray, node: int, scratch: Histograms, out: Counts) -> int:
    """Returns the slots of a cell in `scratch`."""
    totals = histograms.tally(rows, samples, scratch)
    n_slots = totals.n_slots
    if is_regression(rows):
        target, n_slots = rows.stats[row_of(samples[0]), TARGET], 2
        out.low[node], out.high[node], out.squares[node] = target - (totals.n_slots > 1), target, totals.squares
    for slot in range(n_slots):
        out.totals[node, scratch.class_of_slot[slot]] = scratch.totals[slot]
    out.totals[node, ROWS] = len(samples)
    return n_slots


@helper
def _write_cells(base: int, n_bins: int, n_slots: int, histogram: int, scratch: Histograms, out: Counts) -> None:
    """Move one feature's histogram out of `scratch`."""
    occupied, first = scratch.occupied[: histograms.list_occupied(base, n_bins, scratch)], out.ends[histogram]
    sums, counts = scratch.sums[base * n_slots :], scratch.counts[base:]
    for at in range(len(occupied)):
        bin_, cell = occupied[at], out.cells[unsigned(first + at)]
        out.bins[unsigned(first + at)], cell[ROWS] = bin_, counts[bin_]
        for slot in range(n_slots):
            cell[scratch.class_of_slot[slot]] = sums[unsigned(bin_ * n_slots + slot)]
    out.ends[histogram + 1] = first + len(occupied)
    histograms.clear(occupied, sums, counts, n_slots)


def merge(first: Counts, second: Counts) -> Counts:
    ends = np.zeros_like(first.ends)
    _count_union(first, second, ends)
    out = Counts(
        first.totals + second.totals,
        first.squares + second.squares,
        np.minimum(first.low, second.low),
        np.maximum(first.high, second.high),
        ends,
        np.empty(ends[-1], np.uint16),
        np.zeros((ends[-1], first.cells.shape[1]), np.int64),
        np.column_stack([np.minimum(first.bounds, second.bounds)[:, 0], np.maximum(first.bounds, second.bounds)[:, 1]]),
    )
    _add_cells(first, second, out)
    return out


@helper
def _bin_or_never(counts: Counts, cell: int, histogram: int) -> int:
    return counts.bins[unsigned(cell)] if cell < counts.ends[histogram + 1] else _NEVER


@kernel(writes=("ends",))
def _count_union(first: Counts, second: Counts, ends: np.ndarray) -> None:
    here, there, n_cells = 0, 0, 0
    for histogram in range(len(ends) - 1):
        while here < first.ends[histogram + 1] or there < second.ends[histogram + 1]:
            one, other = _bin_or_never(first, here, histogram), _bin_or_never(second, there, histogram)
            here, there, n_cells = here + (one <= other), there + (other <= one), n_cells + 1
        ends[histogram + 1] = n_cells


@kernel(writes=("out",))
def _add_cells(first: Counts, second: Counts, out: Counts) -> None:
    here, there = 0, 0
    for histogram in range(len(out.ends) - 1):
        for cell in range(out.ends[histogram], out.ends[histogram + 1]):
            one, other = _bin_or_never(first, here, histogram), _bin_or_never(second, there, histogram)
            out.bins[cell] = min(one, other)
            if one <= other:
                add_cell(first.cells[here], out.cells[cell])
            if other <= one:
                add_cell(second.cells[there], out.cells[cell])
            here, there = here + (one <= other), there + (other <= one)


@helper
def add_cell(cell: np.ndarray, total: np.ndarray) -> None:
    for at in range(len(cell)):
        total[at] += cell[at]
