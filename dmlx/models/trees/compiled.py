"""A fitted model's bins and trees, in the form that predicts with one kernel call for all the trees.

The trees are not copied, since a forest can take gigabytes. Each row gets the trees' values in the order of the trees,
so its prediction has the same bits whichever kernel computes it, and whichever rows are beside it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.packed import is_sparse_field, matrix_field
from dmlx.data.plain_rows import PlainRows
from dmlx.jit import helper, kernel, read_only, unsigned
from dmlx.models.trees.bin_search import ROWS_AT_ONCE, bin_column
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.layout import MISSING_BIN
from dmlx.models.trees.predictor import add_row_by_row, add_tree_outputs, addresses_of
from dmlx.models.trees.tiles import Tops, add_by_tiles, make_tops
from dmlx.models.trees.tree import Tree, renumbered

_MAX_BIN_BYTES = 2**24  # of sparse rows at a time
_MIN_TILED_ROWS = 24  # fewer rows walk down the trees in less time than a whole tile takes


def tree_binner(columns: Sequence[Column], edges: Sequence[np.ndarray], features: np.ndarray | None) -> Binner:
    """Return the binner of the `features` that a model's trees number, or of all."""
    binner = Binner(columns, edges)
    return binner if features is None else binner.select(features)


class CompiledTrees:
    """Bins rows, and sums the trees' outputs for them. What only some inputs need is made when they first come."""

    def __init__(
        self,
        columns: Sequence[Column],
        edges: Sequence[np.ndarray],
        trees: Sequence[Tree],
        features: np.ndarray | None = None,
    ) -> None:
        self._binner = tree_binner(columns, edges, features)
        self._layout = read_only(self._binner.layout)
        self._trees = read_only(tuple(trees))  # which keeps the arrays at `_addresses` alive
        self._addresses = read_only(addresses_of(self._trees))
        self._n_nodes = np.array([len(tree.nodes) for tree in trees])
        self._searches: dict[np.dtype, tuple[np.ndarray, ...]] = {}
        self._has_tops = False

    @cached_property
    def nanoseconds_per_row(self) -> float:
        """A rough estimate of the time to predict a row."""
        return len(self._layout.n_bins) + float(np.where(self._n_nodes < 512, 1, 20).sum())

    def bins(self, rows: pa.Table | PlainRows) -> np.ndarray:
        """Return what `Binner` does. Features that no tree uses may be left as missing."""
        if not isinstance(rows, PlainRows):
            return self._binner(rows)
        dtype = rows.numbers.dtype
        if dtype not in self._searches:
            self._searches[dtype] = read_only(self._search_arguments(dtype))
        bins = np.zeros((len(rows), self._layout.stride), np.uint8)
        _bin_plain_rows(rows.numbers, rows.codes, *self._searches[dtype], bins)
        return bins

    def add_rows(self, rows: pa.Table | PlainRows, hard: bool, totals: np.ndarray) -> None:
        """Do what `add` does, for rows that are not binned yet."""
        if not _is_sparse(rows):
            return self.add(self.bins(rows), hard, totals)
        trees = self._narrowed or self
        step = max(_MIN_TILED_ROWS, _MAX_BIN_BYTES // trees._layout.stride)
        for start in range(0, len(rows), step):
            trees.add(trees.bins(rows.slice(start, step)), hard, totals[start : start + step])

    def add_one_by_one(self, rows: pa.Table, totals: np.ndarray) -> Iterator[None]:
        """Add one more tree's outputs to `totals` before each yield."""
        trees = (_is_sparse(rows) and self._narrowed) or self
        bins = trees.bins(rows)
        for tree in trees._trees:
            add_tree_outputs(tree, trees._layout, bins, totals)
            yield

    @cached_property
    def _used_features(self) -> np.ndarray:
        """The features that some node tests. For many nodes, which are sure to test most, it is all of them."""
        n_features = len(self._layout.n_bins)
        if self._n_nodes.sum() >= 64 * n_features:
            return np.arange(n_features)
        return np.flatnonzero(np.bincount(np.concatenate([tree.nodes for tree in self._trees]).astype(np.uint16)))

    @cached_property
    def _narrowed(self) -> "CompiledTrees | None":
        """The same trees over only the features that they use, so that a sparse row's bins are few."""
        used = self._used_features
        if 2 * len(used) > len(self._layout.n_bins):
            return None
        trees = [renumbered(tree, tree.nodes.astype(np.uint16), used) for tree in self._trees]
        return CompiledTrees(self._binner.columns, self._binner.edges, trees, used)

    def add(self, bins: np.ndarray, hard: bool, totals: np.ndarray) -> None:
        """Add the trees' outputs or, if `hard`, their votes to `totals`, which is float64 (rows, outputs)."""
        # Making the lookup tables takes as long as walking a row for every few bins.
        if len(bins) >= _MIN_TILED_ROWS and (self._has_tops or 8 * len(bins) >= self._layout.n_bins.max()):
            add_by_tiles(self._addresses, self._n_nodes, self._tops, self._layout, bins, hard, totals)
            self._has_tops = True
        else:
            add_row_by_row(self._addresses, self._layout, bins, hard, totals)

    @cached_property
    def _tops(self) -> Tops:
        return read_only(make_tops(self._addresses, self._n_nodes, self._layout))

    def _search_arguments(self, dtype: np.dtype) -> tuple[np.ndarray, ...]:
        """Return the arguments `entries`, `ordered` and `categorical` of `_bin_plain_rows`."""
        layout = self._layout
        is_used = np.bincount(self._used_features, minlength=len(layout.n_bins)) > 0
        tables = _with_times_in_seconds(self._binner).search_tables(dtype)
        ordered = np.column_stack([np.cumsum(~layout.is_category) - 1, layout.offset, tables.starts, tables.n_edges])
        return tables.entries, ordered[is_used & ~layout.is_category], layout.offset[layout.is_category]


def _with_times_in_seconds(binner: Binner) -> Binner:
    """Return a binner that reads timestamps as `PlainRows` hold them, and finds the same bins."""
    columns = list(binner.columns)
    edges = list(binner.edges)
    for feature, column in enumerate(binner.columns):
        if column.holds == "timestamps":
            columns[feature] = Column(column.name, "numbers")
            edges[feature] = edges[feature] / 1e6
    return Binner(columns, edges)


def _is_sparse(rows: pa.Table | PlainRows) -> bool:
    field = None if isinstance(rows, PlainRows) else matrix_field(rows.schema)
    return field is not None and is_sparse_field(field)


@kernel(writes=("bins",))
def _bin_plain_rows(
    numbers: np.ndarray,
    codes: np.ndarray,
    entries: np.ndarray,
    ordered: np.ndarray,
    categorical: np.ndarray,
    bins: np.ndarray,
) -> None:
    """`ordered` has for each feature its column of `numbers`, offset in `bins`, root in `entries` and number of edges.

    `categorical` has an offset for each column of `codes`.
    """
    n_rows, stride = bins.shape
    width = numbers.shape[1]
    flat_numbers = numbers.reshape(-1)
    flat_bins = bins.reshape(-1)
    for start in range(0, n_rows, ROWS_AT_ONCE):
        length = min(ROWS_AT_ONCE, n_rows - start)
        for index in range(len(ordered)):
            source = flat_numbers[start * width + ordered[index, 0] :]
            out = flat_bins[start * stride + ordered[index, 1] :]
            bin_column(entries[ordered[index, 2] :], ordered[index, 3], source, width, length, out, stride)
        for index in range(len(categorical)):
            for row in range(start, start + length):
                _put_bin(bins[row], unsigned(categorical[index]), max(codes[row, index] + 1, MISSING_BIN))


@helper
def _put_bin(row: np.ndarray, offset: int, bin_: int) -> None:
    row[offset] = bin_ & 255
    if bin_ > 255:
        row[offset + unsigned(1)] = bin_ >> 8
