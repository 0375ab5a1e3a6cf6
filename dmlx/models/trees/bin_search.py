"""The search for a value's bin, with one vector comparison for every 16 edges that it narrows down to one.

A feature's edges are stored as a tree of nodes of 16 entries, level after level from the root. The last level is the
edges themselves, and each level above has the last entry of every node below it. Nodes are padded with the greatest
value. So 255 bins take two comparisons and no branch, however the values are distributed.
"""

from typing import NamedTuple

import numpy as np

from dmlx.data.edges import Edges
from dmlx.data.sketch import MISSING_KEY
from dmlx.intrinsics import count_less, prefetch
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.trees.layout import MISSING_BIN, BinLayout

_NODE_BITS = 4
_NODE = 2**_NODE_BITS
_MAX_LEVELS = 4
_PREFETCHED = 16  # how many entries of a sparse matrix ahead
ROWS_AT_ONCE = 128  # that stay in cache while their features are binned one after another


class SearchTables(NamedTuple):
    """The search trees of all the features, for values of one type."""

    entries: np.ndarray  # float32, float64 or int64
    starts: np.ndarray  # int64 (features,): where each tree's root is in `entries`
    n_edges: np.ndarray  # int64 (features,)


def search_tables(edges: Edges, dtype: np.dtype) -> SearchTables:
    """Return the trees in which values of `dtype` find the same bins as they would among `edges`."""
    n_edges = np.diff(edges.starts)
    shifts = _NODE_BITS * np.arange(_MAX_LEVELS - 1, -1, -1)
    # The shape is (features, levels). A level is left out if none of its entries would be an edge.
    is_used = (n_edges[:, None] >> shifts > 0) | (shifts == 0)
    sizes = (is_used * _NODE * ((n_edges[:, None] >> shifts + _NODE_BITS) + 1)).ravel()
    firsts = np.cumsum(sizes) - sizes
    level = np.repeat(np.arange(len(sizes)), sizes)
    feature = level // _MAX_LEVELS
    edge = (np.arange(len(level)) - firsts[level] + 1 << shifts[level % _MAX_LEVELS]) - 1
    source = np.where(edge < n_edges[feature], edges.starts[feature] + edge, -1)
    greatest = np.inf if dtype.kind == "f" else np.iinfo(np.int64).max
    values = np.append(_rounded_down(edges.values, dtype), np.array(greatest, dtype))
    return SearchTables(values[source], firsts[::_MAX_LEVELS].copy(), n_edges)


def _rounded_down(edges: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A float32 exceeds an edge if and only if it exceeds the greatest float32 that does not."""
    if dtype != np.float32:
        return edges.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        narrow = edges.astype(np.float32)
        return np.where(narrow > edges, np.nextafter(narrow, np.float32(-np.inf)), narrow)


@helper
def _bin_of(tree: np.ndarray, n_edges: int, value: float) -> int:
    """Return one plus the number of edges below `value`, or MISSING_BIN."""
    level = 0
    position = 0
    for shift in range(_NODE_BITS * (_MAX_LEVELS - 1), 0, -_NODE_BITS):
        if n_edges >> shift:
            position = _child(tree, level, position, value)
            level += _NODE * ((n_edges >> shift + _NODE_BITS) + 1)
    return _bin_at(_child(tree, level, position, value), value)


@helper
def _child(tree: np.ndarray, level: int, node: int, value: float) -> int:
    return _NODE * node + count_less(tree, level + _NODE * node, value)


@helper
def _bin_at(position: int, value: float) -> int:
    """No entry is less than a missing value, so that has position 0."""
    is_present = value != MISSING_KEY if isinstance(value, np.int64) else value == value
    return position + is_present + MISSING_BIN


@helper
def bin_column(
    tree: np.ndarray, n_edges: int, values: np.ndarray, step: int, n_rows: int, bins: np.ndarray, stride: int
) -> None:
    """Write one feature's bins, reading every `step`-th of `values` and writing every `stride`-th of `bins`."""
    if n_edges < _NODE:
        for row in range(n_rows):
            value = values[unsigned(row * step)]
            bins[unsigned(row * stride)] = _bin_at(_child(tree, 0, 0, value), value)
    elif n_edges + 2 <= 256:
        for row in range(n_rows):
            value = values[unsigned(row * step)]
            bins[unsigned(row * stride)] = _bin_at(_child(tree, _NODE, _child(tree, 0, 0, value), value), value)
    else:
        for row in range(n_rows):
            wide_bin = _bin_of(tree, n_edges, values[row * step])
            bins[row * stride] = wide_bin & 255
            bins[row * stride + 1] = wide_bin >> 8


@kernel(writes=("bins",))
def search_matrix(
    values: np.ndarray, is_by_row: bool, features: np.ndarray, tables: SearchTables, layout: BinLayout, bins: np.ndarray
) -> None:
    """Write the bins of a flattened matrix of `features` into `bins`, which is flattened uint8 (rows, stride)."""
    stride = layout.stride
    n_rows = len(bins) // stride
    row_step = len(features) if is_by_row else 1
    column_step = 1 if is_by_row else n_rows
    for first in range(0, n_rows, ROWS_AT_ONCE):
        for column in range(len(features)):
            feature = features[column]
            source = values[first * row_step + column * column_step :]
            out = bins[first * stride + layout.offset[feature] :]
            tree = tables.entries[tables.starts[feature] :]
            bin_column(tree, tables.n_edges[feature], source, row_step, min(ROWS_AT_ONCE, n_rows - first), out, stride)


class SparseBins(NamedTuple):
    """The bins that differ from their feature's bin of zero, as compressed sparse rows."""

    starts: np.ndarray  # int64 (rows + 1,)
    features: np.ndarray  # int32 (entries,), ascending within a row
    bins: np.ndarray  # uint16 (entries,)


@kernel(writes=("out",))
def search_entries(
    matrix: tuple[np.ndarray, np.ndarray, np.ndarray],
    features: np.ndarray,
    tables: SearchTables,
    zero_bins: np.ndarray,
    out: SparseBins,
) -> None:
    """Bin compressed sparse rows, given as their starts, columns and values. Column c is ``features[c]``."""
    starts, columns, values = matrix
    n_kept = 0
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            # Among many features, nearly every tree is out of the cache. Most have only their root.
            later_root = tables.starts[features[columns[min(entry + _PREFETCHED, len(columns) - 1)]]]
            for offset in (0, _NODE // 2, _NODE - 1):
                prefetch(tables.entries, later_root + offset)
            feature = features[columns[entry]]
            out.features[n_kept] = feature
            out.bins[n_kept] = _bin_of(tables.entries[tables.starts[feature] :], tables.n_edges[feature], values[entry])
            n_kept += out.bins[n_kept] != zero_bins[feature]
        out.starts[row + 1] = n_kept
