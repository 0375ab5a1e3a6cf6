"""The matrix of what every user has seen, for models in which it is too large for one process.

It is cut into parts by user, which stay on the workers and stream into the model file. A job that needs some users'
rows gets them from the parts in one shuffle, of 12 bytes an entry. A job that may need any row sends all the parts to
each worker, which keeps those that exceed its memory budget on local disk.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.records import stored
from dmlx.data.sources import offsets_of, overlaps
from dmlx.errors import DmlxError
from dmlx.models.parts import Part, Parts
from dmlx.models.recommend.ratings import (
    COLLECTED_BYTES_PER_RATING,
    SHUFFLED_BYTES_PER_RATING,
    USE_LARGER_WORKERS,
    ShardedMatrix,
    even_edges,
)
from dmlx.models.recommend.sparse import Sparse, row_starts, stack_rows


@stored
@dataclass(frozen=True)
class SpreadMatrix:
    """A `Sparse` whose rows from ``edges[p]`` up to ``edges[p + 1]`` have their columns and values in part p."""

    starts: np.ndarray
    edges: np.ndarray
    parts: Parts
    n_columns: int
    has_values: bool

    @classmethod
    def of(cls, shards: ShardedMatrix, counts: np.ndarray, n_columns: int, has_values: bool) -> "SpreadMatrix":
        """Cut `shards` into parts. Unlike the shards, these follow from the rows' `counts` of entries alone."""
        starts = offsets_of(counts)
        n_entries = int(starts[-1])
        edges = even_edges(counts, math.ceil(n_entries / engine.tuning.ratings_per_model_part))
        partitions = []
        for number, (start, stop) in enumerate(pairwise(edges)):
            slices = [(shards.tasks[shard], *rows) for shard, *rows in overlaps(np.array(shards.edges), start, stop)]
            partitions.append(engine.Partition(number, iter, ([slices],)))
        blocks = engine.Blocks(partitions).map(_join_slices, has_values)
        # The parts spill, because making one again would take a whole shuffle.
        parts = Parts.computed("recommend-seen", blocks, n_entries * SHUFFLED_BYTES_PER_RATING, overflow="spill")
        return cls(starts, np.array(edges), parts, n_columns, has_values)

    def is_sound(self, n_rows: int, n_columns: int, has_values: bool = True) -> bool:
        """Return whether the fields, perhaps from a file, fit a matrix of this shape. A part is checked when read."""
        forms = [(array.dtype, array.shape) for array in (self.starts, self.edges)]
        return (
            forms == [(np.int64, (n_rows + 1,)), (np.int64, (self.parts.count + 1,))]
            and (self.edges[0], self.edges[-1], self.parts.width) == (0, n_rows, 2)
            and bool((np.diff(self.edges) > 0).all())
            and (self.n_columns, self.has_values) == (n_columns, has_values)
        )

    @cached_property
    def collected(self) -> Sparse:
        """The whole matrix, in this process."""
        n_bytes = COLLECTED_BYTES_PER_RATING * int(self.starts[-1])
        engine.require_on_worker(n_bytes, "This needs what every user has seen", USE_LARGER_WORKERS)
        return stack_rows([self._layout.matrix_of(part, number) for number, part in enumerate(self.parts)])

    def zip_rows(self, blocks: engine.Blocks, rows_of: Callable[..., np.ndarray], *args: Any) -> engine.Blocks:
        """Pair each block with a `Sparse` that is empty but for the rows ``rows_of(block, *args)``.

        This reads `blocks` twice.
        """
        by_partition = engine.compute(blocks.map(rows_of, *args).map(_distinct_known).per_partition("recommend-users"))
        by_block = list(chain.from_iterable(by_partition))
        rows = np.concatenate(by_block)
        destinations = np.repeat(np.arange(len(by_block)), list(map(len, by_block)))
        order = np.argsort(rows, kind="stable")
        requests = engine.broadcast("recommend-requests", (rows[order], destinations[order], self._layout))
        needed_parts = np.unique(np.searchsorted(self.edges, rows, "right") - 1).tolist() or [0]
        parts = engine.Blocks([self.parts.blocks.partitions[number] for number in needed_parts])
        targets = [
            range(partition.first, partition.first + len(requested))
            for partition, requested in zip(blocks.partitions, by_partition, strict=True)
        ]
        received = parts.numbered().map(_address_rows, requests).shuffle_rows("recommend-seen", targets)
        return blocks.zip(received.map(_as_matrix, len(self.starts) - 1))

    def zip_all_rows(self, blocks: engine.Blocks) -> engine.Blocks:
        """Pair each block with the whole matrix, as `StoredRows`."""
        layout = engine.broadcast("recommend-layout", self._layout)
        parts = self.parts.blocks.numbered().map(_matrix_of_part, layout).persist("recommend-ratings").results
        for part in parts:
            part.is_broadcast = True
        return blocks.map(_pair_with_rows, parts, layout)

    @property
    def _layout(self) -> "_PartLayout":
        return _PartLayout(self.starts, self.edges, self.n_columns, self.has_values)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the cached `collected` out of a pickle."""
        return SpreadMatrix, (self.starts, self.edges, self.parts, self.n_columns, self.has_values)


class _PartLayout(NamedTuple):
    """A `SpreadMatrix` without its parts, for the tasks that read one part."""

    starts: np.ndarray
    edges: np.ndarray
    n_columns: int
    has_values: bool

    def matrix_of(self, part: Part, number: int) -> Sparse:
        starts = self.starts[self.edges[number] : self.edges[number + 1] + 1]
        matrix = Sparse(starts - starts[0], *part)
        if not matrix.is_sound(len(starts) - 1, self.n_columns, self.has_values):
            raise DmlxError("The model's file is damaged: its ratings do not match its ids.")
        return matrix


class StoredRows(NamedTuple):
    """A whole `SpreadMatrix` inside a task. Its parts may be on disk, so only one of them is read at a time."""

    parts: list[Sequence[Sparse]]  # each holds one matrix
    layout: _PartLayout

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return how many entries each of the given rows has."""
        return self.layout.starts[rows + 1] - self.layout.starts[rows]

    def take(self, rows: np.ndarray) -> Sparse:
        """Return the matrix of the given rows, which must ascend."""
        edges = self.layout.edges
        bounds = np.searchsorted(rows, edges)
        used = np.flatnonzero(np.diff(bounds)).tolist() or [0]
        return stack_rows([self.parts[p][0].take(rows[bounds[p] : bounds[p + 1]] - edges[p]) for p in used])


def _matrix_of_part(numbered: tuple[int, Part], layout: _PartLayout) -> Sparse:
    number, part = numbered
    return layout.matrix_of(part, number)


def _pair_with_rows(block: Any, parts: list[Sequence[Sparse]], layout: _PartLayout) -> tuple[Any, StoredRows]:
    return block, StoredRows(parts, layout)


def _join_slices(slices: list[tuple[Sequence[Sparse], int, int]], has_values: bool) -> Part:
    _, columns, values = stack_rows([shard.rows(start, start + length) for (shard,), start, length in slices])
    return columns, values if has_values else np.empty(0, np.float32)


def _distinct_known(rows: np.ndarray) -> np.ndarray:
    return np.unique(rows[rows >= 0])


def _address_rows(numbered: tuple[int, Part], requests: tuple[np.ndarray, np.ndarray, _PartLayout]) -> engine.Addressed:
    """Return the entries of one part's requested rows, each addressed to the block that asked for it."""
    number, part = numbered
    all_rows, destinations, layout = requests
    matrix = layout.matrix_of(part, number)
    in_part = slice(*np.searchsorted(all_rows, layout.edges[number : number + 2]))
    rows = all_rows[in_part]
    starts, columns, values = matrix.take(rows - layout.edges[number])
    lengths = np.diff(starts)
    entries = (np.repeat(rows, lengths), columns, *([values] if layout.has_values else []))
    return engine.Addressed(np.repeat(destinations[in_part], lengths), entries)


def _as_matrix(entries: tuple[np.ndarray, ...], n_rows: int) -> Sparse:
    """Return the matrix of entries that are already sorted by row and column."""
    rows, columns, *values = entries
    return Sparse(row_starts(rows, n_rows), columns, values[0] if values else np.empty(0, np.float32))
