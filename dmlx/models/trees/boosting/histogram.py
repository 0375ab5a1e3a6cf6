"""Boosting's histograms: for each bin of each feature, the packed sums of rows, hessians and gradients.

A row adds its word to one cell of each feature of a panel, at about one processor cycle a feature. Those cells are in a
scratch area that stays in the cache, and are moved to the result when a node ends or before they could overflow. The
cell of a sparse feature's zeros is left empty: the search finds it by subtraction.

Between processes, each run of 256 cells travels in the fewest bytes that hold it, which is usually four to seven a
cell.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.intrinsics import bit_length, prefetch
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.boosting.bins import BYTE_BINS, PANEL_BYTES, QUAD, Panels, RowBins, SparseRows
from dmlx.models.trees.boosting.buffers import Buffer
from dmlx.models.trees.boosting.costs import SECONDS_PER_BIN, SECONDS_PER_SPARSE_BIN
from dmlx.models.trees.boosting.packing import (
    GUARD_BITS,
    Packing,
    Rounding,
    count_of,
    gradient_of,
    hessian_of,
    magnitudes,
    pack_word,
    widened,
)

_LOOKAHEAD = 48  # rows between asking memory for one and using it
_RUN = 256  # cells that travel at one width


class Histograms:
    """The histograms of some nodes, as a partial result. `sums` is int64 (nodes, planes, cells)."""

    def __init__(self, n_nodes: int, n_cells: int, packing: Packing) -> None:
        self._buffer = Buffer((n_nodes, packing.n_planes, n_cells), np.int64)
        self.sums = self._buffer.array
        self.packing = packing

    def __add__(self, other: "Histograms") -> "Histograms":
        total = Histograms(len(self.sums), self.sums.shape[2], self.packing)
        np.add(self.sums, other.sums, out=total.sums)
        return total

    def __sizeof__(self) -> int:
        return self.sums.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        n_nodes, _, n_cells = self.sums.shape
        widths = np.empty((n_nodes, -(-n_cells // _RUN), 3), np.uint8)
        scratch = Buffer((self.sums.nbytes,), np.uint8)
        n_bytes = _compress(self.sums, self.packing, np.empty(_RUN, np.int64), widths, scratch.array)
        return _decompressed, (scratch.array[:n_bytes].copy(), widths, n_cells, tuple(self.packing))


class NodeRows(NamedTuple):
    """The rows to count. Node i has those in ``order[ranges[nodes[i], 0] : ranges[nodes[i], 1]]``."""

    words: np.ndarray  # int64 (planes, rows)
    order: np.ndarray
    ranges: np.ndarray
    nodes: np.ndarray


def build_histograms(bins: RowBins, rows: NodeRows, rounding: Rounding, team: engine.ThreadTeam) -> Histograms:
    """Count the rows of each node. Idle threads take some of the panels or, of sparse features, some of the nodes."""
    result = Histograms(len(rows.nodes), bins.n_cells, rounding.cells)
    n_parts = max(len(bins.one_byte.bins), len(bins.two_bytes.bins), len(rows.nodes) if len(bins.sparse.cells) else 1)
    n_jobs = min(n_parts, team.n_jobs_for(_seconds_to_count(bins, rows)))
    team.run([partial(_count_share, bins, job, n_jobs, rows, result) for job in range(n_jobs)])
    return result


def _seconds_to_count(bins: RowBins, rows: NodeRows) -> float:
    """Return a rough estimate. Below the root, a pass counts about a third of the rows."""
    n_dense = bins.one_byte.bins.size + bins.two_bytes.bins.size
    seconds = (n_dense * SECONDS_PER_BIN + len(bins.sparse.cells) * SECONDS_PER_SPARSE_BIN) / 3
    return seconds + len(rows.nodes) * bins.n_cells * SECONDS_PER_BIN


def _count_share(bins: RowBins, job: int, n_jobs: int, rows: NodeRows, result: Histograms) -> None:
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


# Travelling between processes. For each run, `widths` has the bits of its counts, hessians and gradients. If they fit
# one word they are packed so, and otherwise the planes go as they are. Words travel a byte position at a time.


@kernel(writes=("words", "widths", "out"))
def _compress(sums: np.ndarray, packing: Packing, words: np.ndarray, widths: np.ndarray, out: np.ndarray) -> int:
    """Return how many bytes of `out` were written."""
    end = 0
    for node in range(len(sums)):
        for run in range(widths.shape[1]):
            counts, hessians, gradients = _planes_of_run(sums[node], run, packing)
            count_bits = hessian_bits = gradient_bits = 0
            for cell in range(len(counts)):
                count_bits |= count_of(counts[cell], packing)
                hessian_bits |= hessian_of(hessians[cell], packing)
                gradient_bits |= abs(gradient_of(gradients[cell], packing))
            widths[node, run, 0] = bit_length(count_bits)
            widths[node, run, 1] = bit_length(hessian_bits)
            widths[node, run, 2] = bit_length(gradient_bits) + (gradient_bits != 0)
            narrow, n_bytes = _packing_of_run(widths[node, run], packing)
            if n_bytes > 8:
                for plane in range(packing.n_planes):
                    end += _write_bytes(sums[node, plane, _RUN * run :][:_RUN], 8, out[end:])
                continue
            for cell in range(len(counts)):
                count = count_of(counts[cell], packing)
                hessian = hessian_of(hessians[cell], packing)
                words[cell] = pack_word(count, hessian, gradient_of(gradients[cell], packing), 0, narrow)
            end += _write_bytes(words[: len(counts)], n_bytes, out[end:])
    return end


def _decompressed(content: np.ndarray, widths: np.ndarray, n_cells: int, packing: tuple[int, ...]) -> Histograms:
    result = Histograms(len(widths), n_cells, Packing(*packing))
    _decompress(content, widths, result.packing, np.empty(_RUN, np.int64), result.sums)
    return result


@kernel(writes=("words", "sums"))
def _decompress(content: np.ndarray, widths: np.ndarray, packing: Packing, words: np.ndarray, sums: np.ndarray) -> None:
    start = 0
    for node in range(len(sums)):
        for run in range(widths.shape[1]):
            narrow, n_bytes = _packing_of_run(widths[node, run], packing)
            if n_bytes <= 8:
                start += _read_bytes(content[start:], n_bytes, words[: sums.shape[2] - _RUN * run])
            for plane in range(packing.n_planes):
                out = sums[node, plane, _RUN * run :][:_RUN]
                if n_bytes > 8:
                    start += _read_bytes(content[start:], 8, out)
                    continue
                for cell in range(len(out)):
                    count = count_of(words[cell], narrow)
                    hessian = hessian_of(words[cell], narrow)
                    out[cell] = pack_word(count, hessian, gradient_of(words[cell], narrow), plane, packing)


@helper
def _planes_of_run(sums: np.ndarray, run: int, packing: Packing) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    start = _RUN * run
    return sums[0, start:][:_RUN], sums[packing.hessian_plane, start:], sums[packing.gradient_plane, start:]


@helper
def _packing_of_run(widths: np.ndarray, packing: Packing) -> tuple[Packing, int]:
    """Return the run's own packing, and its bytes for each cell. More than 8 mean that it has none."""
    count_bits = signed(widths[0])
    gradient_shift = count_bits + signed(widths[1])
    n_bits = gradient_shift + max(signed(widths[2]), signed(gradient_shift > 0))
    has_further_gradients = packing.n_planes > packing.gradient_plane + 1
    narrow = Packing(count_bits, 0, count_bits, signed(widths[1]), 0, gradient_shift, 1)
    return narrow, 9 if has_further_gradients else (n_bits + 7) // 8


@helper
def _write_bytes(words: np.ndarray, n_bytes: int, out: np.ndarray) -> int:
    for byte in range(n_bytes):
        part = out[byte * len(words) :]
        for cell in range(len(words)):
            part[cell] = words[cell] >> 8 * byte
    return n_bytes * len(words)


@helper
def _read_bytes(content: np.ndarray, n_bytes: int, words: np.ndarray) -> int:
    """Read signed words, from their highest byte down."""
    for cell in range(len(words)):
        words[cell] = 0
    for byte in range(n_bytes - 1, -1, -1):
        part = content[byte * len(words) :]
        sign_bit = 128 * (byte == n_bytes - 1)
        for cell in range(len(words)):
            words[cell] = (words[cell] << 8) + (signed(part[cell]) ^ sign_bit) - sign_bit
    return n_bytes * len(words)
