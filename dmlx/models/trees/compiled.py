"""A fitted model's bins and trees, in the form that predicts with one kernel call for all the trees.

The trees are not copied, since a forest can take gigabytes. Each row gets the trees' values in the order of the trees,
so its prediction has the same bits whichever kernel computes it, and whichever rows are beside it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.plain_rows import PlainRows
from dmlx.intrinsics import choose
from dmlx.jit import helper, kernel, read_only, unsigned
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.layout import MISSING_BIN
from dmlx.models.trees.predictor import add_row_by_row, addresses_of
from dmlx.models.trees.simd import GROUP, count_less
from dmlx.models.trees.tiles import Tops, add_by_tiles, make_tops
from dmlx.models.trees.tree import Tree

_MIN_TILED_ROWS = 24  # fewer rows walk down the trees in less time than a whole tile takes
_ROWS_AT_ONCE = 64  # that stay in cache while their features are binned one after another


class CompiledTrees:
    """Bins rows, and sums the trees' outputs for them. What only some inputs need is made when they first come."""

    def __init__(self, columns: Sequence[Column], edges: Sequence[np.ndarray], trees: Sequence[Tree]) -> None:
        self._binner = Binner(columns, edges)
        self._layout = read_only(self._binner.layout)
        self._trees = read_only(tuple(trees))  # which keeps the arrays at `_addresses` alive
        self._addresses = read_only(addresses_of(self._trees))
        self._n_nodes = np.array([len(tree.nodes) for tree in trees])
        self._edge_tables: dict[np.dtype, np.ndarray] = {}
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
        if dtype not in self._edge_tables:
            self._edge_tables[dtype] = read_only(_edge_table([self._binner.edges[f] for f in self._places[0]], dtype))
        bins = np.zeros((len(rows), self._layout.stride), np.uint8)
        _bin_plain_rows(rows.numbers, rows.codes, self._edge_tables[dtype], *self._places[1:], bins)
        return bins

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

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ordered features that are used, and the arguments `ordered` and `categorical` of `_bin_plain_rows`."""
        layout = self._layout
        is_used = np.ones(len(layout.n_bins), bool)
        if self._n_nodes.sum() < 64 * len(is_used):
            is_used[:] = False
            is_used[np.concatenate([tree.nodes for tree in self._trees]).astype(np.uint16)] = True
        features = np.flatnonzero(is_used & ~layout.is_category)
        positions = np.cumsum(~layout.is_category) - 1
        ordered = np.column_stack([positions[features], layout.offset[features]])
        return features, read_only(ordered), read_only(layout.offset[layout.is_category])


def _edge_table(edges: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Return a row for each feature: its edges in whole groups, and before them the last edge of each group.

    Edges are rounded down to `dtype`, which changes no comparison with a value of that type. Infinity pads both parts.
    """
    lengths = np.array([len(feature_edges) for feature_edges in edges], np.int64)
    n_groups = GROUP * (int(lengths.max(initial=0)) // GROUP**2 + 1)
    exact = np.full((len(edges), n_groups * GROUP), np.inf)
    exact[np.arange(exact.shape[1]) < lengths[:, None]] = np.concatenate([np.empty(0), *edges])
    with np.errstate(over="ignore", under="ignore"):
        rounded = exact.astype(dtype)
        rounded = np.where(rounded > exact, np.nextafter(rounded, dtype.type(-np.inf)), rounded)
    return np.hstack([rounded[:, GROUP - 1 :: GROUP], rounded])


@kernel(writes=("bins",))
def _bin_plain_rows(
    numbers: np.ndarray,
    codes: np.ndarray,
    edges: np.ndarray,
    ordered: np.ndarray,
    categorical: np.ndarray,
    bins: np.ndarray,
) -> None:
    """`ordered` has a column of `numbers` and an offset in `bins` for each row of `edges`.

    `categorical` has an offset for each column of `codes`.
    """
    n_groups = edges.shape[1] // (GROUP + 1)
    for start in range(0, len(bins), _ROWS_AT_ONCE):
        some_numbers = numbers[start : start + _ROWS_AT_ONCE]
        some_bins = bins[start : start + _ROWS_AT_ONCE]
        for index in range(len(ordered)):
            column = unsigned(ordered[index, 0])
            offset = unsigned(ordered[index, 1])
            feature_edges = edges[index]
            if n_groups == GROUP:  # the usual case, compiled without a loop over the groups
                for row in range(len(some_bins)):
                    _put_bin(some_bins[row], offset, _bin_of(some_numbers[row, column], feature_edges, GROUP))
            else:
                for row in range(len(some_bins)):
                    _put_bin(some_bins[row], offset, _bin_of(some_numbers[row, column], feature_edges, n_groups))
        for index in range(len(categorical)):
            for row in range(len(some_bins)):
                _put_bin(some_bins[row], unsigned(categorical[index]), codes[start + row, index] + 1)


@helper
def _bin_of(value: float, edges: np.ndarray, n_groups: int) -> int:
    group = 0
    for first in range(0, n_groups, GROUP):
        group += count_less(edges, first, value)
    n_below = GROUP * group + count_less(edges, n_groups + GROUP * group, value)
    return choose(value == value, n_below + 1, MISSING_BIN)


@helper
def _put_bin(row: np.ndarray, offset: int, bin_: int) -> None:
    row[offset] = bin_ & 255
    if bin_ > 255:
        row[offset + unsigned(1)] = bin_ >> 8
