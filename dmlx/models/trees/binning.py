"""Bin edges from a column's sketch, and rows as bins.

A column with few distinct values gets a bin for each. Otherwise three quarters of the edges follow the weight, as
quantiles do. An eighth crowd towards both tails, and an eighth follow the distance between values, which isolates
sentinels and outliers however rare they are. No value gets more edges than the two that isolate it. Values that
differ only by rounding, such as sums of shares that should all be 1, get no edge between them.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.dataset import BINS
from dmlx.data.matrices import MatrixReader
from dmlx.data.profile import ColumnProfile
from dmlx.data.sketch import Sketch, from_keys, to_keys
from dmlx.data.target_spread import capped_shares
from dmlx.errors import DmlxError
from dmlx.models.trees.layout import MAX_BINS, MAX_FEATURES, BinLayout, interleave, make_layout, search_bins

_FEATURES_AT_ONCE = 32
# Values that lie within this share of each other differ only by rounding.
_ROUNDING_64 = 16 * 2.0**-52
_ROUNDING_32 = 8 * 2.0**-23


class SparseBins(NamedTuple):
    """The bins that differ from their feature's bin of zero, as compressed sparse rows."""

    starts: np.ndarray  # int64 (rows + 1,)
    features: np.ndarray  # int32 (entries,), ascending within a row
    bins: np.ndarray  # uint16 (entries,)


class Binner:
    """Turns rows into bins.

    `edges[f]` holds raw values: bin b ≥ 1 of an ordered feature is (edges[b - 2], edges[b - 1]]. A category's bin is
    its code plus one. Missing and unseen values get bin 0.
    """

    def __init__(self, columns: Sequence[Column], edges: Sequence[np.ndarray]) -> None:
        self.columns = list(columns)
        self.edges = list(edges)

    @cached_property
    def layout(self) -> BinLayout:
        pairs = zip(self.columns, self.edges, strict=True)
        n_bins = [len(edges) + 2 if column.levels is None else len(column.levels) + 1 for column, edges in pairs]
        return make_layout(n_bins, [column.levels is not None for column in self.columns])

    @cached_property
    def zero_bins(self) -> np.ndarray:
        """The bin of 0 for each feature, as uint16. For categories and times it is the missing bin."""
        pairs = zip(self.columns, self.edges, strict=True)
        bins = [0 if c.levels is not None or c.is_integer else 1 + np.searchsorted(edges, 0) for c, edges in pairs]
        return np.array(bins, np.uint16)

    def select(self, features: Sequence[int] | np.ndarray) -> "Binner":
        """Return the binner of some of the features."""
        return Binner([self.columns[feature] for feature in features], [self.edges[feature] for feature in features])

    def sparse(self, rows: pa.Table, features: np.ndarray) -> SparseBins:
        """Return the bins of the ascending `features`, which must be read as floats, without those of zero."""
        matrix = MatrixReader(self.select(features).columns).sparse(rows, "csc")
        for index, feature in enumerate(features):
            values = matrix.data[matrix.indptr[index] : matrix.indptr[index + 1]]
            bins = search_bins(to_keys(values), to_keys(self.edges[feature]))
            values[:] = np.where(bins == self.zero_bins[feature], 0, bins + 1.0)
        matrix.eliminate_zeros()
        matrix = matrix.tocsr()
        numbers = np.asarray(features, np.int32)[matrix.indices]
        return SparseBins(matrix.indptr.astype(np.int64), numbers, (matrix.data - 1).astype(np.uint16))

    def is_sound(self) -> bool:
        """Return whether the columns and edges, perhaps from a file, are within what the kernels can take."""
        if any(column.holds == "text" and column.levels is None for column in self.columns):
            return False
        is_flat = all(edges.ndim == 1 and edges.dtype in (np.int64, np.float64) for edges in self.edges)
        return is_flat and len(self.columns) <= MAX_FEATURES and int(self.layout.n_bins.max()) <= MAX_BINS + 1

    def __call__(self, rows: pa.Table) -> np.ndarray:
        """Return the bins, as uint8 (rows, stride). Rows that an ensemble has binned already are not copied."""
        stride = self.layout.stride
        if BINS in rows.column_names and rows[BINS].type == pa.binary(stride):
            binned = rows[BINS].chunk(0) if rows[BINS].num_chunks == 1 else rows[BINS].combine_chunks()
            flat = np.frombuffer(binned.buffers()[1] or b"", np.uint8, len(binned) * stride, binned.offset * stride)
            return flat.reshape(-1, stride)
        bins = np.zeros((rows.num_rows, self.layout.stride), np.uint8)
        for first in range(0, len(self.columns), _FEATURES_AT_ONCE):
            features = range(len(self.columns))[first : first + _FEATURES_AT_ONCE]
            interleave(np.stack([self._bin(rows, feature) for feature in features]), first, self.layout, bins)
        return bins

    def _bin(self, rows: pa.Table, feature: int) -> np.ndarray:
        column = self.columns[feature]
        if column.levels is not None:
            return (column.codes(rows) + 1).astype(np.uint16)
        return search_bins(to_keys(column.ordered(rows)), to_keys(self.edges[feature]))


def fit_binner(features: Sequence[ColumnProfile], max_bins: int) -> Binner:
    """Choose the bin edges of each feature from its profile."""
    if len(features) > MAX_FEATURES:
        raise DmlxError(f"Trees take at most {MAX_FEATURES:,} features, not {len(features):,}.")
    for column in (feature.column for feature in features):
        if column.levels is not None and len(column.levels) > MAX_BINS:
            raise DmlxError(
                f"Column {column.name!r} has {len(column.levels):,} categories, and trees take at most {MAX_BINS:,}. "
                "If it is an id, leave it out of the features."
            )
    edges = [_edges(f.sketch, f.column.is_integer, max_bins) if f.sketch else np.empty(0) for f in features]
    return Binner([feature.column for feature in features], edges)


def _edges(sketch: Sketch, is_integer: bool, max_bins: int) -> np.ndarray:
    if not is_integer:
        sketch = _without_rounding_gaps(sketch)
    below = from_keys(sketch.high[:-1], is_integer)
    above = from_keys(sketch.low[1:], is_integer)
    if len(below) >= max_bins:
        chosen = _choose_gaps(sketch.weight, from_keys(sketch.low, is_integer), max_bins - 1)
        below = below[chosen]
        above = above[chosen]
    if is_integer:
        return (below >> 1) + (above >> 1) + (below & above & 1)
    with np.errstate(invalid="ignore"):
        middle = below / 2 + above / 2
    return np.where((below <= middle) & (middle < above), middle, below)


def _without_rounding_gaps(sketch: Sketch) -> Sketch:
    """Merge each sequence of cells that is no wider than rounding. Whole numbers, such as microseconds, are exact."""
    if len(sketch.low) < 2:
        return sketch
    low = from_keys(sketch.low, False)
    high = from_keys(sketch.high, False)
    with np.errstate(over="ignore"):
        is_float32 = (low.astype(np.float32) == low).all()
    # Real float32 values are often neighbours, so their wider margin applies only to the column as a whole.
    if is_float32 and _are_equal_but_for_rounding(low[0], high[-1], _ROUNDING_32):
        is_joined = np.ones(len(low) - 1, bool)
    else:
        is_joined = _are_equal_but_for_rounding(high[:-1], low[1:], _ROUNDING_64)
        firsts, lasts = _joined_ranges(is_joined)
        is_narrow = _are_equal_but_for_rounding(low[firsts], high[lasts], _ROUNDING_64)
        is_joined &= np.repeat(is_narrow, lasts - firsts + 1)[1:]
    firsts, lasts = _joined_ranges(is_joined)
    return Sketch(sketch.low[firsts], sketch.high[lasts], np.add.reduceat(sketch.weight, firsts), sketch.shift)


def _are_equal_but_for_rounding(low: np.ndarray, high: np.ndarray, tolerance: float) -> np.ndarray:
    are_exact = (low == np.floor(low)) & (high == np.floor(high))
    with np.errstate(over="ignore", invalid="ignore"):
        return (high - low <= tolerance * np.minimum(np.abs(low), np.abs(high))) & ~are_exact


def _joined_ranges(is_joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last cell of each sequence, given whether each gap joins its two cells."""
    breaks = np.flatnonzero(~is_joined)
    return np.append(0, breaks + 1), np.append(breaks, len(is_joined))


def _choose_gaps(weight: np.ndarray, values: np.ndarray, n_edges: int) -> np.ndarray:
    """Return which gaps between cells get an edge.

    Each gap gets a share of at most one edge, and an edge goes wherever the running total completes a whole one.
    """
    mass = (weight[:-1] + weight[1:]) / weight.sum()
    tail = np.minimum(np.cumsum(weight)[:-1], np.cumsum(weight[::-1])[-2::-1]) / weight.sum()
    finite = values[np.isfinite(values)]
    places = np.nan_to_num(values.astype(np.float64), posinf=finite.max(), neginf=finite.min())
    distance = np.diff(places / np.abs(places).max())
    distance[np.isinf(values[:-1]) | np.isinf(values[1:])] = 2
    parts = [(mass, 0.75), (mass / tail, 0.125), (distance, 0.125)]
    shares = capped_shares(np.sum([capped_shares(part, portion * n_edges) for part, portion in parts], axis=0), n_edges)
    reached = np.floor(np.cumsum(shares) + 0.5)
    return np.flatnonzero(np.diff(reached, prepend=0))[:n_edges]
