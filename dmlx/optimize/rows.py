"""A problem's rows as the solvers that make whole passes store them, and how a task reads them from a block.

Dense columns keep their raw values, in float32 where that loses nothing, and a pass standardises them as it goes. They
lie in tiles of 32 rows, so that a pass reads memory from front to back and still has eight rows of a column in each
vector. Levels and mostly-zero columns are stored by their non-zeros alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import simd
from dmlx.data.dataset import Roles
from dmlx.data.encoding import Encoding
from dmlx.data.plan import Block
from dmlx.data.tfidf import TextVocabulary
from dmlx.jit import helper, kernel, unsigned
from dmlx.optimize import lanes
from dmlx.optimize.lanes import N_LANES
from dmlx.optimize.problem import Design

TILE_ROWS = 4 * N_LANES
_TILES_AT_ONCE = 16  # that are filled column by column


class SparseTerms(NamedTuple):
    """The levels and the mostly-zero columns of some rows. Row r has the entries from starts[r] to starts[r + 1]."""

    starts: np.ndarray  # uint32 (rows + 1,), or empty if the problem has no such terms
    terms: np.ndarray  # uint32 (entries,): positions in a point
    values: np.ndarray  # float64 (entries,), or empty if all are 1

    @classmethod
    def none(cls) -> "SparseTerms":
        return cls(np.empty(0, np.uint32), np.empty(0, np.uint32), np.empty(0))

    @classmethod
    def joined(cls, parts: Sequence["SparseTerms"]) -> "SparseTerms":
        """Return the rows of all the parts, in order."""
        if not len(parts[0].starts):
            return parts[0]
        starts, terms, values = zip(*parts, strict=True)
        sizes = np.concatenate([np.zeros(1, np.uint32), *map(np.diff, starts)])
        return cls(np.cumsum(sizes, dtype=np.uint32), np.concatenate(terms), np.concatenate(values))

    def beside(self, later: "SparseTerms") -> "SparseTerms":
        """Return the same rows with the entries of `later` too, whose terms follow all of these."""
        if not len(self.starts):
            return later
        positions = np.repeat(later.starts[:-1].astype(np.intp), np.diff(self.starts))
        later_values = later.values if len(later.values) else np.ones(len(later.terms))
        values = np.insert(later_values, positions, self.values if len(self.values) else 1.0)
        return SparseTerms(self.starts + later.starts, np.insert(later.terms, positions, self.terms), values)

    def take(self, chosen: np.ndarray) -> "SparseTerms":
        """Return the entries of the `chosen` rows."""
        if not len(self.starts):
            return self
        sizes = (self.starts[chosen + 1] - self.starts[chosen]).astype(np.intp)
        starts = np.append(0, np.cumsum(sizes))
        entries = np.arange(starts[-1]) + np.repeat(self.starts[chosen] - starts[:-1], sizes)
        return SparseTerms(starts.astype(np.uint32), self.terms[entries], taken(self.values, entries))


def taken(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the `chosen` items of an array that may be empty because all its items are 1."""
    return values[chosen] if len(values) else values


@helper
def entry_value(sparse: SparseTerms, entry: int) -> float:
    return sparse.values[entry] if len(sparse.values) else 1.0


@helper
def sparse_score(sparse: SparseTerms, row: int, weights: np.ndarray) -> float:
    """Return what the row's entries add to the score whose coefficients are `weights`."""
    total = 0.0
    for entry in range(sparse.starts[row], sparse.starts[row + 1]):
        total += entry_value(sparse, unsigned(entry)) * weights[sparse.terms[unsigned(entry)]]
    return total


@dataclass(frozen=True)
class RowReader:
    """How a task turns a block into the rows of a problem. The solvers' target is (y − centre) / scale."""

    encoding: Encoding
    roles: Roles
    centre: float = 0.0
    scale: float = 1.0
    # The positions, among the ordered columns, of those that are stored by their non-zeros.
    sparse_columns: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    texts: Sequence[TextVocabulary] = ()  # whose terms follow those of the encoding

    @cached_property
    def dense_encoding(self) -> Encoding:
        """The encoding of the ordered columns that are stored whole."""
        if not len(self.sparse_columns):
            return self.encoding
        return self.encoding.select(np.delete(np.arange(len(self.encoding.ordered)), self.sparse_columns))

    @cached_property
    def _sparse_encoding(self) -> Encoding:
        return self.encoding.select(self.sparse_columns)

    def targets_and_weights(self, block: Block) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the solvers' targets, and the weights unless all are 1."""
        targets = self.roles.targets(block)
        if self.roles.classes is None:
            with np.errstate(over="ignore"):  # Huber's loss can take an infinite target
                targets = targets - self.centre
                targets /= self.scale
        else:
            targets = targets.astype(np.float64)
        return targets, self.roles.weights(block)

    def weighted_rows(self, block: Block) -> tuple[pa.Table, np.ndarray, np.ndarray]:
        """Return the rows whose weight is above 0, with their targets and weights as in `ProblemRows`."""
        targets, weights = self.targets_and_weights(block)
        if weights is None:
            return block.rows, targets, np.empty(0)
        if weights.all():
            return block.rows, targets, weights
        has_weight = weights > 0
        return block.rows.filter(has_weight), targets[has_weight], weights[has_weight]

    def sparse_terms(self, rows: pa.Table) -> SparseTerms:
        """Return the rows' mostly-zero columns, levels and text terms."""
        sparse = self._encoded_terms(rows)
        first_term = 1 + self.encoding.n_terms
        for vocabulary in self.texts:
            matrix = vocabulary.matrix(rows)
            terms = matrix.indices.astype(np.uint32) + np.uint32(first_term)
            sparse = sparse.beside(SparseTerms(matrix.indptr.astype(np.uint32), terms, matrix.data))
            first_term += len(vocabulary)
        return sparse

    def _encoded_terms(self, rows: pa.Table) -> SparseTerms:
        """Return the rows' levels and mostly-zero columns. The latter are scaled but not centred, so 0 stays 0."""
        if not self.encoding.categorical:
            return self._nonzeros(rows) if len(self.sparse_columns) else SparseTerms.none()
        active = self.encoding.active(rows)
        is_present = active >= 0
        if is_present.all():
            starts = np.arange(len(active) + 1) * active.shape[1]
            levels = active.ravel() + 1
        else:
            starts = np.append(0, np.cumsum(is_present.sum(axis=1)))
            levels = active[is_present] + 1
        level_terms = SparseTerms(starts.astype(np.uint32), levels.view(np.uint32), np.empty(0))
        return self._nonzeros(rows).beside(level_terms) if len(self.sparse_columns) else level_terms

    def _nonzeros(self, rows: pa.Table) -> SparseTerms:
        encoding = self._sparse_encoding
        matrix = encoding.reader.sparse(rows)
        values = matrix.data.astype(np.float64)
        is_missing = np.isnan(values)
        values[is_missing] = encoding.centres[matrix.indices[is_missing]]
        values /= encoding.scales.take(matrix.indices)
        terms = matrix.indices.astype(np.uint32) + np.uint32(1 + len(self.dense_encoding.ordered))
        return SparseTerms(matrix.indptr.astype(np.uint32), terms, values)


class ProblemRows(NamedTuple):
    """A block as the solvers that make whole passes cache it."""

    tiles: np.ndarray  # (tiles, dense columns, TILE_ROWS): the raw values, with NaN after the last row
    sparse: SparseTerms
    targets: np.ndarray  # float64 numbers or class codes
    weights: np.ndarray  # empty if all are 1

    @property
    def n_rows(self) -> int:
        return len(self.targets)

    def split(self, max_rows: int) -> Iterator[tuple[slice, "ProblemRows"]]:
        """Yield consecutive parts of whole tiles and about equal size, each with its place. Nothing is copied."""
        if 0 < self.n_rows <= max_rows:
            yield slice(0, self.n_rows), self
            return
        n_tiles = len(self.tiles)
        n_parts = -(-n_tiles // max(1, max_rows // TILE_ROWS))
        for number in range(n_parts):
            first = n_tiles * number // n_parts
            last = n_tiles * (number + 1) // n_parts
            place = slice(first * TILE_ROWS, min(self.n_rows, last * TILE_ROWS))
            sparse = self.sparse._replace(starts=self.sparse.starts[place.start : place.stop + 1])
            yield place, ProblemRows(self.tiles[first:last], sparse, self.targets[place], self.weights[place])

    def take(self, chosen: np.ndarray) -> "ProblemRows":
        """Return a copy of the `chosen` rows."""
        tiles = empty_tiles(len(chosen), self.tiles.shape[1], self.tiles.dtype)
        _copy_rows(self.tiles, chosen, tiles)
        return ProblemRows(tiles, self.sparse.take(chosen), self.targets[chosen], taken(self.weights, chosen))


def read_rows(block: Block, reader: RowReader, is_temporary: bool = False) -> ProblemRows:
    """Return the block's rows that have weight, in their most compact exact form. Temporary rows are not cached."""
    rows, targets, weights = reader.weighted_rows(block)
    matrix = reader.dense_encoding.matrix(rows)
    is_by_row = matrix.flags.c_contiguous
    values = matrix if is_by_row else matrix.T
    tiles = empty_tiles(len(matrix), matrix.shape[1], np.float32 if _fits_float32(values) else np.float64, is_temporary)
    fill_tiles(values, is_by_row, tiles)
    return ProblemRows(tiles, reader.sparse_terms(rows), targets, weights)


def _fits_float32(values: np.ndarray) -> bool:
    if values.itemsize == 4:
        return True
    with np.errstate(over="ignore"):  # a few values nearly always decide it
        return all(((part.astype(np.float32) == part) | np.isnan(part)).all() for part in (values[:64, :64], values))


def empty_tiles(n_rows: int, n_columns: int, dtype: np.dtype | type, is_temporary: bool = False) -> np.ndarray:
    """Return room for `ProblemRows.tiles`.

    Temporary tiles come from Arrow's pool, which keeps freed memory for the next block. NumPy's memory is often new
    from the system, and then takes longer to map than to fill.
    """
    shape = (-(-n_rows // TILE_ROWS), n_columns, TILE_ROWS)
    if is_temporary:
        tiles = np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize))
    else:
        tiles = lanes.aligned_empty(shape, dtype)
    tiles[-1:] = np.nan
    return tiles


@kernel(writes=("tiles",))
def fill_tiles(values: np.ndarray, is_by_row: bool, tiles: np.ndarray) -> None:
    """Copy `values`, whose shape is (rows, columns) if `is_by_row` and otherwise (columns, rows), into `tiles`."""
    n_rows = values.shape[0 if is_by_row else 1]
    n_together = 1 if is_by_row else _TILES_AT_ONCE
    for first in range(0, len(tiles), n_together):
        for column in range(tiles.shape[1]):
            for tile in range(first, min(first + n_together, len(tiles))):
                out = tiles[tile, column]
                start = unsigned(tile * TILE_ROWS)
                size = unsigned(min(TILE_ROWS, n_rows - tile * TILE_ROWS))
                if is_by_row:
                    for row in range(size):
                        out[row] = values[start + unsigned(row), unsigned(column)]
                else:
                    for row in range(size):
                        out[row] = values[unsigned(column), start + unsigned(row)]


@kernel(writes=("out",))
def _copy_rows(tiles: np.ndarray, chosen: np.ndarray, out: np.ndarray) -> None:
    for position, row in enumerate(chosen):
        source = tiles[row // TILE_ROWS]
        target = out[position // TILE_ROWS]
        for column in range(len(source)):
            target[column, unsigned(position % TILE_ROWS)] = source[column, unsigned(row % TILE_ROWS)]


def dense_terms(
    rows: ProblemRows, design: Design, terms: np.ndarray | None = None, scales: np.ndarray | None = None
) -> np.ndarray:
    """Return the constant and the dense terms in float64, as (terms, rows), followed by some rows of zeros.

    `terms` chooses some of them, and `scales` multiplies each row. Take few enough rows to fit the cache.
    """
    terms = np.arange(1 + rows.tiles.shape[1]) if terms is None else terms
    n_padded = len(rows.tiles) * TILE_ROWS
    row_scales = np.zeros(n_padded)
    row_scales[: rows.n_rows] = 1.0 if scales is None else scales
    # An odd number of cache lines for each term spreads the terms over the cache's sets.
    out = lanes.aligned_empty((len(terms), n_padded + N_LANES))
    _fill_dense_terms(rows.tiles, design, terms, row_scales, out)
    return out


@helper
def standardised(values: np.ndarray, start: int, design: Design, column: int) -> object:
    """Return the terms of eight raw `values` of a dense column, as lanes."""
    centred = simd.centred(lanes.load(values, start), lanes.spread(design.centres[column]))
    return simd.multiply_add(centred, lanes.spread(design.factors[column]), lanes.spread(design.shifts[column]))


@kernel(writes=("out",))
def _fill_dense_terms(
    tiles: np.ndarray, design: Design, terms: np.ndarray, scales: np.ndarray, out: np.ndarray
) -> None:
    convert_tiles(tiles, design, terms, scales, out)
    for position in range(len(terms)):
        simd.store(out[position], len(scales), lanes.spread(0.0))


@helper
def convert_tiles(tiles: np.ndarray, design: Design, terms: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    """Do the work of `dense_terms` for whole tiles."""
    for tile in range(len(tiles)):
        for position, term in enumerate(terms):
            for start in range(0, TILE_ROWS, N_LANES):
                row = tile * TILE_ROWS + start
                values = standardised(tiles[tile, term - 1], start, design, term - 1) if term else _constant(design)
                simd.store(out[position], row, simd.multiply(values, lanes.load(scales, row)))


@helper
def _constant(design: Design) -> object:
    return lanes.spread(design.constant)
