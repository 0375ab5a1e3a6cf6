"""Boosting's histograms: for each bin of each feature, the packed sums of rows, hessians and gradients.

A row adds its word to one cell of each feature of a panel, at about one processor cycle a feature. Those cells are in a
scratch area that stays in the cache, and are moved to the result when a node ends or before they could overflow. The
cell of a sparse feature's zeros is left empty: the search finds it by subtraction.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.intrinsics import prefetch
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.boosting.bins import BYTE_BINS, PANEL_BYTES, QUAD, Panels, RowBins, SparseRows
from dmlx.models.trees.boosting.buffers import Buffer
from dmlx.models.trees.boosting.costs import SECONDS_PER_BIN, SECONDS_PER_SPARSE_BIN
from dmlx.models.trees.boosting.packing import (
    GUARD_BITS,
    Packing,
    Rounding,
    magnitudes,
    widened,
)
from dmlx.models.trees.boosting.transport import NodeHistograms

_LOOKAHEAD = 48  # rows between asking memory for one and using it


class NodeRows(NamedTuple):
    """The rows to count. Node i has those in ``order[ranges[nodes[i], 0] : ranges[nodes[i], 1]]``."""

    words: np.ndarray  # int64 (planes, rows)
    order: np.ndarray
    ranges: np.ndarray
    nodes: np.ndarray


def build_histograms(bins: RowBins, rows: NodeRows, rounding: Rounding, team: engine.ThreadTeam) -> NodeHistograms:
    """Count the rows of each node. Idle threads take some of the panels or, of sparse features, some of the nodes."""
    result = NodeHistograms(len(rows.nodes), bins.n_cells, rounding.cells)
    n_parts = max(len(bins.one_byte.bins), len(bins.two_bytes.bins), len(rows.nodes) if len(bins.sparse.cells) else 1)
    n_jobs = min(n_parts, team.n_jobs_for(_seconds_to_count(bins, rows)))
    team.run([partial(_count_share, bins, job, n_jobs, rows, result) for job in range(n_jobs)])
    return result


def _seconds_to_count(bins: RowBins, rows: NodeRows) -> float:
    """Return a rough estimate. Below the root, a pass counts about a third of the rows."""
    n_dense = bins.one_byte.bins.size + bins.two_bytes.bins.size
    seconds = (n_dense * SECONDS_PER_BIN + len(bins.sparse.cells) * SECONDS_PER_SPARSE_BIN) / 3
    return seconds + len(rows.nodes) * bins.n_cells * SECONDS_PER_BIN


def _count_share(bins: RowBins, job: int, n_jobs: int, rows: NodeRows, result: NodeHistograms) -> None:
    scratch = Buffer((bins.n_scratch_cells,), np.int64)
    count_nodes(bins, job, n_jobs, result.packing, rows, scratch.array, result.sums)


@kernel(writes=("rows", "scratch", "sums"))
def count_nodes(
    bins: RowBins, job: int, n_jobs: int, cells: Packing, rows: NodeRows, scratch: np.ndarray, sums: np.ndarray
) -> None:
    """Write this job's share of the nodes' `sums`. `rows` are only read, but one type compiles faster."""
    for panel in range(job, len(bins.one_byte.bins), n_jobs):
        _count_panel(bins.one_byte, panel, BYTE_BINS, rows, cells, scratch, sums)
    for panel in range(job, len(bins.two_bytes.bins), n_jobs):
        _count_panel(bins.two_bytes, panel, bins.two_bytes.max_bins, rows, cells, scratch, sums)
    for index in range(job, len(rows.nodes) if len(bins.sparse.starts) else 0, n_jobs):
        node = rows.nodes[index]
        _count_sparse(
            bins.sparse, rows.order[rows.ranges[node, 0] : rows.ranges[node, 1]], rows.words, cells, sums[index]
        )


@helper
def _count_panel(
    panels: Panels, panel: int, spacing: int, rows: NodeRows, cells: Packing, scratch: np.ndarray, sums: np.ndarray
) -> None:
    """Each lane has `spacing` scratch cells. Where that is a constant, so is each address."""
    is_widened = len(rows.words) < cells.n_planes
    width = panels.bins.shape[2]
    first_cells = panels.first_cells[panel * width :][: width + 1]
    n_lanes = len(first_cells) - 1
    for cell in range(width * spacing):
        scratch[cell] = 0
    for index in range(len(rows.nodes)):
        node = rows.nodes[index]
        for plane in range(len(rows.words)):
            waiting = rows.order[rows.ranges[node, 0] : rows.ranges[node, 1]]
            is_first = True
            while is_first or len(waiting):
                n_added = _add_rows(
                    spacing, panels.bins[panel], n_lanes, rows.words[plane], waiting, is_widened, scratch
                )
                for lane in range(n_lanes):
                    counted = scratch[lane * spacing :][: first_cells[lane + 1] - first_cells[lane]]
                    _move_cells(counted, plane, is_widened, is_first, cells, sums[index], first_cells[lane])
                waiting = waiting[n_added:]
                is_first = False


@helper
def _add_rows(
    spacing: int,
    bins: np.ndarray,
    n_lanes: int,
    words: np.ndarray,
    rows: np.ndarray,
    is_guarded: bool,
    scratch: np.ndarray,
) -> int:
    """Add rows to the scratch cells until one of those could overflow, and return how many were added."""
    guard_bits = GUARD_BITS if is_guarded else 0
    n_quads = (n_lanes + QUAD - 1) // QUAD
    used = 0
    for row in rows[:_LOOKAHEAD]:
        prefetch(bins, row * bins.shape[1])
        prefetch(words, row)
    for i in range(len(rows)):
        ahead = signed(rows[unsigned(min(i + _LOOKAHEAD, len(rows) - 1))])
        prefetch(bins, ahead * bins.shape[1])
        prefetch(words, ahead)
        word = words[rows[i]]
        row_bins = bins[rows[i]]
        for quad in range(PANEL_BYTES // QUAD):  # a constant, so that the loop is unrolled
            for lane in range(QUAD):
                scratch[unsigned(spacing * (QUAD * quad + lane) + row_bins[unsigned(QUAD * quad + lane)])] += word
            if quad + 1 == n_quads:
                break
        used += magnitudes(word)
        if used & guard_bits:
            return i + 1
    return len(rows)


@helper
def _move_cells(
    counted: np.ndarray, plane: int, is_widened: bool, is_first: bool, cells: Packing, sums: np.ndarray, start: int
) -> None:
    """Add one feature's scratch cells to a node's `sums` or, if they are the first, put them there. Then clear them."""
    kept_bits = signed(is_first) - 1
    if is_widened:
        for wide_plane in range(cells.n_planes):
            out = sums[wide_plane, start:]
            for bin_ in range(len(counted)):
                out[bin_] = (out[bin_] & kept_bits) + widened(counted[bin_], wide_plane, cells)
    else:
        out = sums[plane, start:]
        for bin_ in range(len(counted)):
            out[bin_] = counted[bin_]
    for bin_ in range(len(counted)):
        counted[bin_] = 0


@helper
def _count_sparse(bins: SparseRows, rows: np.ndarray, words: np.ndarray, cells: Packing, sums: np.ndarray) -> None:
    """Count the sparse features of one node."""
    is_widened = len(words) < cells.n_planes
    for plane in range(cells.n_planes):
        sparse_cells = sums[plane, bins.first_cell :]
        for cell in range(len(sparse_cells)):
            sparse_cells[cell] = 0
    last = len(rows) - 1
    for i in range(len(rows)):
        far = rows[unsigned(min(i + _LOOKAHEAD, last))]
        prefetch(bins.starts, far)
        prefetch(words, far)
        prefetch(bins.cells, bins.starts[rows[unsigned(min(i + _LOOKAHEAD // 2, last))]])
        row = rows[i]
        entries = bins.cells[bins.starts[row] : bins.starts[row + 1]]
        for plane in range(cells.n_planes):
            word = widened(words[0, row], plane, cells) if is_widened else words[plane, row]
            out = sums[plane]
            for entry in range(len(entries)):
                out[entries[entry]] += word
