"""Histograms as partial results: how they are added, and how they travel between processes.

Each run of 256 cells travels in the fewest bytes that hold it, which is usually four to seven a cell. If its counts,
hessians and gradients fit one word they are packed so, and otherwise the planes go as they are. Words travel a byte
position at a time. What arrives stays compressed until it is needed, so that the threads which search the nodes can
each expand and add their own.
"""

from typing import Any, NamedTuple

import numpy as np

from dmlx.intrinsics import bit_length
from dmlx.jit import helper, kernel, signed
from dmlx.models.trees.boosting.buffers import Buffer
from dmlx.models.trees.boosting.packing import Packing, count_of, gradient_of, hessian_of, pack_word

_RUN = 256  # cells that travel at one width
_MAX_PARTS = 4  # more would take more memory than their sum


class _Part(NamedTuple):
    """The compressed histograms from one process."""

    content: np.ndarray  # uint8
    starts: np.ndarray  # int64 (nodes,): where each node starts in `content`
    widths: np.ndarray  # uint8 (nodes, runs, 3): the bits of each run's counts, hessians and gradients


class NodeHistograms:
    """The histograms of some nodes. `sums` is int64 (nodes, planes, cells). They unpickle as `ReceivedHistograms`."""

    def __init__(self, n_nodes: int, n_cells: int, packing: Packing) -> None:
        self._buffer = Buffer((n_nodes, packing.n_planes, n_cells), np.int64)
        self.sums = self._buffer.array
        self.packing = packing

    def __add__(self, other: "NodeHistograms | ReceivedHistograms") -> "NodeHistograms":
        if isinstance(other, ReceivedHistograms):
            other = other.expanded()
        total = NodeHistograms(len(self.sums), self.sums.shape[2], self.packing)
        np.add(self.sums, other.sums, out=total.sums)
        return total

    def __sizeof__(self) -> int:
        return self.sums.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        n_nodes, _, n_cells = self.sums.shape
        scratch = Buffer((self.sums.nbytes,), np.uint8)
        starts = np.empty(n_nodes, np.int64)
        widths = np.empty((n_nodes, -(-n_cells // _RUN), 3), np.uint8)
        n_bytes = _compress(self.sums, self.packing, np.empty(_RUN, np.int64), _Part(scratch.array, starts, widths))
        return ReceivedHistograms, ([_Part(scratch.array[:n_bytes].copy(), starts, widths)], n_cells, self.packing)


class ReceivedHistograms:
    """The sum of compressed histograms, which has yet to be worked out."""

    def __init__(self, parts: list[_Part], n_cells: int, packing: Packing) -> None:
        self._parts = parts
        self._n_cells = n_cells
        self._packing = packing

    def __add__(self, other: "NodeHistograms | ReceivedHistograms") -> "NodeHistograms | ReceivedHistograms":
        if isinstance(other, ReceivedHistograms) and len(self._parts) + len(other._parts) <= _MAX_PARTS:
            return ReceivedHistograms(self._parts + other._parts, self._n_cells, self._packing)
        return self.expanded() + other

    def __sizeof__(self) -> int:
        return sum(part.content.nbytes for part in self._parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.expanded().__reduce__()

    def allocate(self) -> NodeHistograms:
        """Return room for the sum."""
        return NodeHistograms(len(self._parts[0].starts), self._n_cells, self._packing)

    def expand_share(self, job: int, n_jobs: int, out: NodeHistograms) -> None:
        """Write the sums of this job's share of the nodes to `out`."""
        words = np.empty(_RUN, np.int64)
        for number, part in enumerate(self._parts):
            _decompress(part, job, n_jobs, number == 0, self._packing, words, out.sums)

    def expanded(self) -> NodeHistograms:
        total = self.allocate()
        self.expand_share(0, 1, total)
        return total


@kernel(writes=("words", "part"))
def _compress(sums: np.ndarray, packing: Packing, words: np.ndarray, part: _Part) -> int:
    """Write `part`, and return how many bytes of its content are used."""
    out, starts, widths = part
    end = 0
    for node in range(len(sums)):
        starts[node] = end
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


@kernel(writes=("words", "sums"))
def _decompress(
    part: _Part, job: int, n_jobs: int, is_first: bool, packing: Packing, words: np.ndarray, sums: np.ndarray
) -> None:
    """Add this job's share of the nodes to `sums` or, if the part is the first, put them there."""
    kept_bits = signed(is_first) - 1
    for node in range(job, len(sums), n_jobs):
        start = part.starts[node]
        for run in range(part.widths.shape[1]):
            narrow, n_bytes = _packing_of_run(part.widths[node, run], packing)
            for plane in range(packing.n_planes):
                out = sums[node, plane, _RUN * run :][:_RUN]
                if n_bytes > 8 or plane == 0:
                    start += _read_bytes(part.content[start:], min(n_bytes, 8), words[: len(out)])
                if n_bytes <= 8:
                    _add_repacked(words, narrow, plane, packing, kept_bits, out)
                    continue
                for cell in range(len(out)):
                    out[cell] = (out[cell] & kept_bits) + words[cell]


@helper
def _add_repacked(
    words: np.ndarray, narrow: Packing, plane: int, packing: Packing, kept_bits: int, out: np.ndarray
) -> None:
    for cell in range(len(out)):
        count = count_of(words[cell], narrow)
        hessian = hessian_of(words[cell], narrow)
        word = pack_word(count, hessian, gradient_of(words[cell], narrow), plane, packing)
        out[cell] = (out[cell] & kept_bits) + word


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
