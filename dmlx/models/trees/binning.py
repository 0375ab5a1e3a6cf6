"""Rows as bins, dense or sparse. `dmlx.data.edges` chooses the edges, and `bin_search` finds a value's bin."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx.data.columns import Column
from dmlx.data.dataset import BINS
from dmlx.data.edges import Edges
from dmlx.data.matrices import MatrixReader
from dmlx.data.profile import ColumnProfile, edges_of
from dmlx.errors import DmlxError
from dmlx.models.trees.bin_search import SearchTables, SparseBins, search_entries, search_matrix, search_tables
from dmlx.models.trees.layout import MAX_BINS, MAX_FEATURES, MISSING_BIN, BinLayout, make_layout

# Values are read in rectangles that stay in the processor's cache. The least width fills a cache line of bins.
_CELLS_AT_ONCE = 2**19
_MIN_FEATURES_AT_ONCE = 64


class Binner:
    """Turns rows into bins.

    `edges[f]` holds raw values: bin b ≥ 1 of an ordered feature is (edges[b - 2], edges[b - 1]]. A category's bin is
    its code plus one. Missing and unseen values get bin 0.
    """

    def __init__(self, columns: Sequence[Column], edges: Sequence[np.ndarray]) -> None:
        self.columns = list(columns)
        self.edges = list(edges)
        self._search_tables: dict[np.dtype, SearchTables] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Binner, (self.columns, self.edges)

    @cached_property
    def layout(self) -> BinLayout:
        pairs = zip(self.columns, self.edges, strict=True)
        n_bins = [len(edges) + 2 if column.levels is None else len(column.levels) + 1 for column, edges in pairs]
        return make_layout(n_bins, [column.levels is not None for column in self.columns])

    @cached_property
    def zero_bins(self) -> np.ndarray:
        """The bin of 0 for each feature, as uint16. For categories and times it is the missing bin."""
        edges = self._joined_edges(is_integer=False)
        n_negative = np.diff(np.append(0, np.cumsum(edges.values < 0))[edges.starts])
        return np.where(self._is_float, 1 + n_negative, MISSING_BIN).astype(np.uint16)

    def select(self, features: Sequence[int] | np.ndarray) -> "Binner":
        """Return the binner of some of the features."""
        return Binner([self.columns[feature] for feature in features], [self.edges[feature] for feature in features])

    def sparse(self, rows: pa.Table, features: np.ndarray) -> SparseBins:
        """Return the bins of the ascending `features`, which must be read as floats, without those of zero."""
        features = np.asarray(features, np.int64)
        matrix = self._reader.select(features).sparse(rows)
        entries = (matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data)
        out = SparseBins(np.zeros_like(entries[0]), np.empty(matrix.nnz, np.int32), np.empty(matrix.nnz, np.uint16))
        search_entries(entries, features, self.search_tables(matrix.dtype), self.zero_bins, out)
        return SparseBins(out.starts, out.features[: out.starts[-1]], out.bins[: out.starts[-1]])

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
        bins = np.zeros((rows.num_rows, stride), np.uint8)
        if not rows.num_rows:
            return bins
        floats = np.flatnonzero(self._is_float)
        if self._reader.select(floats).is_stored_sparse(rows.schema):
            self._fill_from_sparse(rows, floats, bins)
            floats = floats[:0]
        width = max(_MIN_FEATURES_AT_ONCE, _CELLS_AT_ONCE >> rows.num_rows.bit_length())
        for first in range(0, len(floats), width):
            features = floats[first : first + width]
            reader = self._reader.select(features)
            for start, values in reader.dense_parts(rows, max(1, _CELLS_AT_ONCE // len(features))):
                self.bin_matrix(values, features, bins[start : start + len(values)])
        for feature in np.flatnonzero(~self._is_float).tolist():
            column = self.columns[feature]
            if column.levels is None:
                self.bin_matrix(column.ordered(rows)[:, None], np.array([feature]), bins)
            else:
                dtype = np.uint16 if self.layout.n_bins[feature] > 256 else np.uint8
                place = np.ndarray(len(bins), dtype, bins, int(self.layout.offset[feature]), (stride,))
                place[:] = column.codes(rows) + 1
        return bins

    def _fill_from_sparse(self, rows: pa.Table, features: np.ndarray, bins: np.ndarray) -> None:
        """Copy the bins of a row of zeros into every row, and search only for those of the stored values."""
        layout = self.layout
        bins[0, layout.offset + 1] = self.zero_bins >> 8  # The next feature overwrites a high byte that is none.
        bins[0, layout.offset] = self.zero_bins
        bins[1:] = bins[0]
        entries = self.sparse(rows, features)
        places = np.repeat(np.arange(len(bins)) * layout.stride, np.diff(entries.starts))
        places += layout.offset[entries.features]
        bins.reshape(-1)[places] = entries.bins
        is_wide = layout.n_bins[entries.features] > 256
        bins.reshape(-1)[places[is_wide] + 1] = entries.bins[is_wide] >> 8

    def bin_matrix(self, values: np.ndarray, features: np.ndarray, bins: np.ndarray) -> None:
        """Write into `bins` those of the ordered `features`, given as `Column.ordered` reads them: (rows, features)."""
        is_by_row = not values.flags.f_contiguous
        flat = values.ravel("C" if is_by_row else "F")
        search_matrix(flat, is_by_row, features, self.search_tables(values.dtype), self.layout, bins.reshape(-1))

    def search_tables(self, dtype: np.dtype) -> SearchTables:
        """Return the tables in which `bin_search` looks up float32, float64 or int64 values."""
        if dtype not in self._search_tables:
            self._search_tables[dtype] = search_tables(self._joined_edges(is_integer=dtype.kind == "i"), dtype)
        return self._search_tables[dtype]

    @cached_property
    def _reader(self) -> MatrixReader:
        return MatrixReader(self.columns)

    @cached_property
    def _is_float(self) -> np.ndarray:
        return np.array([column.levels is None and not column.is_integer for column in self.columns], bool)

    def _joined_edges(self, is_integer: bool) -> Edges:
        """Return the edges of the features that are read as integers, or as floats. The others get none."""
        none = np.empty(0, np.int64 if is_integer else np.float64)
        pairs = zip(self.edges, self._is_float.tolist(), strict=True)
        edges = [none, *(none if is_float == is_integer else edges for edges, is_float in pairs)]
        return Edges(np.concatenate(edges, dtype=none.dtype, casting="unsafe"), np.cumsum(list(map(len, edges))))


def fit_binner(features: Sequence[ColumnProfile], max_bins: int, max_features: int = MAX_FEATURES) -> Binner:
    """Return the binner of profiled features. A profile that has edges must have been made for `max_bins`."""
    if len(features) > max_features:
        hint = " Gradient boosting takes more." if max_features == MAX_FEATURES else ""
        raise DmlxError(f"Trees take at most {max_features:,} features, not {len(features):,}.{hint}")
    for column in (feature.column for feature in features):
        if column.levels is not None and len(column.levels) > MAX_BINS:
            raise DmlxError(
                f"Column {column.name!r} has {len(column.levels):,} categories, and trees take at most {MAX_BINS:,}. "
                "Use trees that generate features, put a TargetEncoder first, or leave the column out."
            )
    return Binner([feature.column for feature in features], [edges_of(feature, max_bins) for feature in features])
