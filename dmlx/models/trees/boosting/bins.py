"""How a shard keeps its bins, and which features a tree uses.

A split reads one feature of many rows, so the bins are kept by column. A histogram reads many features of scattered
rows, so those that a tree may use are also copied into *panels*, whose rows are up to 32 bytes. Features that are
mostly zero are kept as sparse matrices instead, without the bin of zero, and cost only what their other values do.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from dmlx.data.dataset import Dataset
from dmlx.jit import kernel, read_only, unsigned
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.layout import BinLayout, bin_at, empty_aligned
from dmlx.sampling.streams import permutation

ONE_BYTE, TWO_BYTES, SPARSE = range(3)  # how a feature is stored
BYTE_BINS = 256
PANEL_BYTES = 32
QUAD = 4  # a panel's features are handled four at a time

_MIN_SPARSE_FEATURES = 16  # fewer are counted faster in a panel
_MIN_SPARSE_EDGES = 8
_TRANSPOSED_ROWS = 256


class FeatureTable(NamedTuple):
    """The features of the table. The first five arrays have an item for each."""

    n_bins: np.ndarray  # int64
    is_category: np.ndarray  # bool
    storage: np.ndarray  # uint8: ONE_BYTE, TWO_BYTES or SPARSE
    column: np.ndarray  # int64: its position among those that are stored alike
    zero_bin: np.ndarray  # int64: the bin that a sparse feature leaves out, and −1 for the others
    usable: np.ndarray  # int64: the features that could split a node, in the order of their storage
    max_bins: int

    def stored_as(self, storage: int) -> np.ndarray:
        return np.flatnonzero(self.storage == storage)


class TreeFeatures(NamedTuple):
    """The features that one tree may use, in the order of their cells in its histograms."""

    numbers: np.ndarray  # int64 (features,)
    first_cells: np.ndarray  # int64 (features + 1,)
    is_category: np.ndarray
    zero_bin: np.ndarray

    @property
    def n_cells(self) -> int:
        return int(self.first_cells[-1])


def describe_features(data: Dataset, binner: Binner, min_leaf: int) -> tuple[Binner, FeatureTable]:
    """Choose how to store the features. Return a binner in which the sparse ones have no more bins than they need."""
    is_sparse = np.array([feature.is_sparse for feature in data.features])
    is_sparse &= is_sparse.sum() >= _MIN_SPARSE_FEATURES
    n_nonzero = np.rint(np.array([feature.nonzero_share for feature in data.features]) * data.weights.n_positive)
    if is_sparse.any():
        edges = list(binner.edges)
        for feature in np.flatnonzero(is_sparse).tolist():
            edges[feature] = _thinned(edges[feature], max(_MIN_SPARSE_EDGES, n_nonzero[feature] // min_leaf))
        binner = Binner(binner.columns, edges)

    n_bins = binner.layout.n_bins.astype(np.int64)
    storage = np.where(is_sparse, SPARSE, np.where(n_bins > BYTE_BINS, TWO_BYTES, ONE_BYTE)).astype(np.uint8)
    by_storage = np.argsort(storage, kind="stable")
    column = np.empty(len(storage), np.int64)
    column[by_storage] = np.arange(len(storage)) - np.searchsorted(storage[by_storage], storage[by_storage])
    zero_bin = np.where(is_sparse, binner.zero_bins.astype(np.int64) if is_sparse.any() else 0, -1)
    usable = by_storage[~(is_sparse & (n_nonzero < min_leaf))[by_storage]]
    return binner, read_only(
        FeatureTable(n_bins, binner.layout.is_category, storage, column, zero_bin, usable, int(n_bins.max()))
    )


def _thinned(edges: np.ndarray, n_edges: int) -> np.ndarray:
    """Return about `n_edges` evenly spaced ones of `edges`, always with those on both sides of zero."""
    if len(edges) <= 2 * n_edges:
        return edges
    step = int(len(edges) // n_edges)
    zero = np.searchsorted(edges, 0)
    return np.concatenate([edges[(zero - 1) % step : zero : step], edges[zero::step]])


def select_features(table: FeatureTable, n_features: int, key: int) -> TreeFeatures:
    """Draw `n_features` of the table's features, and return the usable ones among them."""
    numbers = table.usable
    if n_features < len(table.n_bins):
        is_drawn = np.zeros(len(table.n_bins), bool)
        is_drawn[permutation(key, np.arange(n_features), len(is_drawn))] = True
        numbers = numbers[is_drawn[numbers]]
    first_cells = np.append(0, np.cumsum(table.n_bins[numbers]))
    return read_only(TreeFeatures(numbers, first_cells, table.is_category[numbers], table.zero_bin[numbers]))


class BlockBins(NamedTuple):
    one_byte: np.ndarray  # uint8 (features, rows)
    two_bytes: np.ndarray  # uint16 (features, rows)
    sparse: sparse.csr_array | None  # uint16 (rows, features)


class ColumnBinner:
    """Turns a block's rows into `BlockBins`."""

    def __init__(self, binner: Binner, table: FeatureTable) -> None:
        dense = np.flatnonzero(table.storage != SPARSE)
        self._binner = binner
        self._dense_binner = binner if len(dense) == len(table.storage) else binner.select(dense)
        self._dense_storage = table.storage[dense]
        self._sparse_features = table.stored_as(SPARSE)
        self._column = table.column

    def __call__(self, rows: pa.Table) -> BlockBins:
        by_row = self._dense_binner(rows) if len(self._dense_storage) else None
        dense = []
        for storage, dtype in [(ONE_BYTE, np.uint8), (TWO_BYTES, np.uint16)]:
            features = np.flatnonzero(self._dense_storage == storage)
            dense.append(np.empty((len(features), rows.num_rows), dtype))
            if len(features):
                _transpose(by_row, self._dense_binner.layout, features, dense[-1])
        if not len(self._sparse_features):
            return BlockBins(dense[0], dense[1], None)
        starts, features, bins = self._binner.sparse(rows, self._sparse_features)
        shape = (rows.num_rows, len(self._sparse_features))
        return BlockBins(dense[0], dense[1], sparse.csr_array((bins, self._column[features], starts), shape))


@kernel(writes=("columns",))
def _transpose(bins: np.ndarray, layout: BinLayout, features: np.ndarray, columns: np.ndarray) -> None:
    for start in range(0, len(bins), _TRANSPOSED_ROWS):
        for position in range(len(features)):
            column = columns[position, start : start + _TRANSPOSED_ROWS]
            feature = features[position]
            for row in range(len(column)):
                column[row] = bin_at(bins, layout, (start + row) * layout.stride, feature)


class Columns(NamedTuple):
    """A shard's bins by feature. The last three arrays are compressed sparse columns."""

    one_byte: np.ndarray  # uint8 (features, rows)
    two_bytes: np.ndarray  # uint16 (features, rows)
    sparse_starts: np.ndarray  # int64 (features + 1,)
    sparse_rows: np.ndarray  # uint32 (entries,)
    sparse_bins: np.ndarray  # uint16 (entries,)

    @classmethod
    def joined(cls, blocks: Sequence[BlockBins]) -> "Columns":
        one_byte = np.concatenate([block.one_byte for block in blocks], axis=1)
        two_bytes = np.concatenate([block.two_bytes for block in blocks], axis=1)
        if blocks[0].sparse is None:
            return cls(one_byte, two_bytes, np.zeros(1, np.int64), np.empty(0, np.uint32), np.empty(0, np.uint16))
        matrix = sparse.vstack([block.sparse for block in blocks], format="csr").tocsc()
        return cls(one_byte, two_bytes, matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data)

    @property
    def n_rows(self) -> int:
        return self.one_byte.shape[1]


class Panels(NamedTuple):
    """The features of one width. The last panel may have fewer than the others, and then padding."""

    bins: np.ndarray  # uint8 or uint16 (panels, rows, lanes)
    first_cells: np.ndarray  # int64 (features + 1,)
    max_bins: int  # of any of the features, and at least BYTE_BINS


class SparseRows(NamedTuple):
    """The histogram cells of each row's sparse features, as compressed sparse rows."""

    starts: np.ndarray  # int64 (rows + 1,), or empty without such features
    cells: np.ndarray  # uint32 (entries,)
    first_cell: int  # all the cells from this one on belong to sparse features


class RowBins(NamedTuple):
    """A shard's bins by row, for the features of one tree."""

    one_byte: Panels
    two_bytes: Panels
    sparse: SparseRows
    n_cells: int  # of a histogram
    n_scratch_cells: int  # that counting a panel needs


def arrange_by_row(columns: Columns, table: FeatureTable, features: TreeFeatures) -> RowBins:
    """Copy the bins of `features` into the form that histograms are counted from."""
    first_wide, first_sparse = np.searchsorted(table.storage[features.numbers], [TWO_BYTES, SPARSE]).tolist()
    positions = table.column[features.numbers]
    cells = features.first_cells
    one_byte = _make_panels(columns.one_byte, positions[:first_wide], cells[: first_wide + 1])
    two_bytes = _make_panels(
        columns.two_bytes, positions[first_wide:first_sparse], cells[first_wide : first_sparse + 1]
    )
    by_row = _make_sparse_rows(columns, positions[first_sparse:], cells[first_sparse:])
    n_scratch_cells = max(panels.bins.shape[2] * panels.max_bins for panels in (one_byte, two_bytes))
    return read_only(RowBins(one_byte, two_bytes, by_row, features.n_cells, n_scratch_cells))


def _make_panels(source: np.ndarray, positions: np.ndarray, first_cells: np.ndarray) -> Panels:
    n_rows = source.shape[1]
    if not len(positions):
        return Panels(np.empty((0, n_rows, 0), source.dtype), first_cells.copy(), BYTE_BINS)
    # With a power of two, no row straddles two cache lines.
    n_lanes = min(PANEL_BYTES // source.itemsize, max(QUAD, 1 << (len(positions) - 1).bit_length()))
    n_panels = -(-len(positions) // n_lanes)
    memory = empty_aligned(n_panels * n_rows, n_lanes * source.itemsize)
    bins = memory.view(source.dtype).reshape(n_panels, n_rows, n_lanes)
    _interleave(source, positions, 8 * source.itemsize, bins.view(f"u{QUAD * source.itemsize}"))
    return Panels(bins, first_cells.copy(), max(BYTE_BINS, int(np.diff(first_cells).max())))


@kernel(writes=("quads",))
def _interleave(columns: np.ndarray, positions: np.ndarray, n_bits: int, quads: np.ndarray) -> None:
    """Write four bins at a time. The last feature is repeated as padding."""
    n_lanes = QUAD * quads.shape[2]
    for panel in range(len(quads)):
        lanes = positions[panel * n_lanes :][:n_lanes]
        last = len(lanes) - 1
        for start in range(0, columns.shape[1], 4 * _TRANSPOSED_ROWS):
            rows = quads[panel, start : start + 4 * _TRANSPOSED_ROWS]
            for lane in range(0, len(lanes), QUAD):
                first = columns[lanes[lane], start:]
                second = columns[lanes[min(lane + 1, last)], start:]
                third = columns[lanes[min(lane + 2, last)], start:]
                fourth = columns[lanes[min(lane + 3, last)], start:]
                for row in range(len(rows)):
                    low = first[row] | second[row] << n_bits
                    high = third[row] | fourth[row] << n_bits
                    rows[row, unsigned(lane // QUAD)] = low | high << 2 * n_bits


def _make_sparse_rows(columns: Columns, positions: np.ndarray, first_cells: np.ndarray) -> SparseRows:
    if not len(positions):
        return SparseRows(np.empty(0, np.int64), np.empty(0, np.uint32), int(first_cells[0]))
    shape = (columns.n_rows, len(columns.sparse_starts) - 1)
    matrix = sparse.csc_array((columns.sparse_bins, columns.sparse_rows, columns.sparse_starts), shape)
    matrix = (matrix if len(positions) == shape[1] else matrix[:, positions]).tocsr()
    cells = first_cells.astype(np.uint32)[matrix.indices] + matrix.data
    return SparseRows(matrix.indptr.astype(np.int64), cells, int(first_cells[0]))
