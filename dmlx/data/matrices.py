"""A block's numeric columns as one matrix, dense or sparse, with no Python work for each column.

Columns that are packed (see `dmlx.data.packed`) are used as they lie. Arrow copies other plain numbers in one call.
Only booleans, decimals and times are converted a column at a time.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dmlx.data.columns import Column
from dmlx.data.packed import is_sparse_field, matrix_field, names_key, packed_columns, positions_in, value_type
from dmlx.jit import kernel, unsigned

Order = Literal["C", "F"]

_NARROW_TYPES = {kind.id for kind in (pa.float32(), pa.int8(), pa.int16(), pa.uint8(), pa.uint16())}
PLAIN_TYPES = _NARROW_TYPES | {kind.id for kind in (pa.float64(), pa.int32(), pa.int64(), pa.uint32(), pa.uint64())}
# A tile is transposed together. More rows could compete for one set of the cache, if their length is a power of two.
_TILE_ROWS = 8
_TILE_COLUMNS = 512
_CELLS_AT_ONCE = 2**19  # of dense columns that are made sparse, so that they stay in the processor's cache


class MatrixReader:
    """Reads ordered columns of a block as `Column.numbers` does, but all at once. Make one for all the blocks."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)
        self.names = [column.name for column in self.columns]
        self._positions: dict[tuple, np.ndarray] = {}
        self._selections: dict[bytes, MatrixReader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MatrixReader, (self.columns,)

    def dtype(self, schema: pa.Schema) -> np.dtype:
        """Return float32 if that holds every value of these columns' types, and otherwise float64."""
        is_packed = self._packed_positions(schema) >= 0
        kinds = [schema.field(self.names[index]).type for index in np.flatnonzero(~is_packed).tolist()]
        if is_packed.any():
            kinds.append(value_type(matrix_field(schema)))
        is_narrow = self._are_numbers and all(map(_is_narrow, set(kinds)))
        return np.dtype(np.float32 if is_narrow else np.float64)

    def is_stored_sparse(self, schema: pa.Schema) -> bool:
        """Return whether some of the columns are packed in a sparse matrix, so that `dense` would be wasteful."""
        field = matrix_field(schema)
        return field is not None and is_sparse_field(field) and bool((self._packed_positions(schema) >= 0).any())

    def dense(self, rows: pa.Table, dtype: DTypeLike | None = None, order: Order | None = None) -> np.ndarray:
        """Return floats of shape (rows, columns), with NaN for missing. They may be a view that must not be changed.

        They are contiguous in `order` or, without one, in the order that is cheaper.
        """
        if not self.columns:
            return np.empty((rows.num_rows, 0), dtype or np.float32)
        positions = self._packed_positions(rows.schema)
        if positions.max() < 0:
            values = self._from_arrow(rows.select(self.names))
        elif positions.min() >= 0:
            values = packed_columns(rows, positions)
            values = values.astype(dtype or self.dtype(rows.schema), copy=False)
            values = values if isinstance(values, np.ndarray) else values.toarray(order=order)
        else:
            values = np.empty((rows.num_rows, len(positions)), dtype or self.dtype(rows.schema), order or "F")
            for part in (np.flatnonzero(positions >= 0), np.flatnonzero(positions < 0)):
                values[:, part] = self.select(part).dense(rows)
        return in_order(values if dtype is None else values.astype(dtype, copy=False), order)

    def dense_parts(self, rows: pa.Table, n_rows: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `dense` for `n_rows` rows at a time, each after the number of its first row."""
        if matrix_field(rows.schema) is None:
            rows = rows.select(self.names)  # since a slice costs by the number of columns
        for start in range(0, rows.num_rows, n_rows):
            yield start, self.dense(rows if n_rows >= rows.num_rows else rows.slice(start, n_rows))

    def sparse(self, rows: pa.Table, format: Literal["csr", "csc"] = "csr") -> Any:
        """Return a SciPy array with sorted indices and no stored zeros. A missing value is a stored NaN.

        It may share memory with `rows`, and so must not be changed.
        """
        from scipy import sparse

        positions = self._packed_positions(rows.schema)
        if not self.is_stored_sparse(rows.schema):
            return self._compressed(rows, is_by_row=bool((positions >= 0).all())).asformat(format)
        if positions.min() >= 0:
            return packed_columns(rows, positions).astype(self.dtype(rows.schema), copy=False).asformat(format)
        parts = (np.flatnonzero(positions >= 0), np.flatnonzero(positions < 0))
        joined = sparse.hstack([self.select(part).sparse(rows, "csc") for part in parts], format="csc")
        return joined[:, np.argsort(np.concatenate(parts))].asformat(format)

    def select(self, positions: np.ndarray) -> "MatrixReader":
        """Return the reader of some of the columns. It is remembered for the next block."""
        key = positions.astype(np.int64, copy=False).tobytes()
        if key not in self._selections:
            self._selections[key] = MatrixReader([self.columns[position] for position in positions.tolist()])
        return self._selections[key]

    @cached_property
    def _are_numbers(self) -> bool:
        return all(column.holds == "numbers" for column in self.columns)

    def _packed_positions(self, schema: pa.Schema) -> np.ndarray:
        """Return each column's position among the packed ones, or -1."""
        field = matrix_field(schema)
        if field is None:
            return np.full(len(self.names), -1)
        key = (names_key(field), *schema.names)
        if key not in self._positions:
            positions = positions_in(field, self.names)
            if not (named := set(schema.names)).isdisjoint(self.names):
                positions[[name in named for name in self.names]] = -1
            self._positions[key] = positions
        return self._positions[key]

    def _from_arrow(self, rows: pa.Table) -> np.ndarray:
        kinds = {kind.id for kind in rows.schema.types}
        if self._are_numbers and kinds <= PLAIN_TYPES and rows.num_rows:
            values = rows.to_tensor(null_to_nan=True, row_major=False).to_numpy()
            return values.astype(np.float32 if kinds <= _NARROW_TYPES else np.float64, copy=False)
        values = np.empty((len(self.columns), rows.num_rows), self.dtype(rows.schema))
        for index, column in enumerate(self.columns):
            values[index] = column.numbers(rows)
        return values.T

    def _compressed(self, rows: pa.Table, is_by_row: bool) -> Any:
        """Return dense columns as compressed rows or columns, whichever needs no transposing."""
        from scipy import sparse

        shape = (rows.num_rows, len(self.columns))
        dtype = self.dtype(rows.schema)
        if not rows.num_rows or not self.columns:
            return sparse.csr_array(shape, dtype=dtype)
        if is_by_row:
            step = max(1, _CELLS_AT_ONCE // shape[1])
            parts = (values for _, values in self.dense_parts(rows, step))
        else:
            step = max(1, _CELLS_AT_ONCE // shape[0])
            groups = np.split(np.arange(shape[1]), range(step, shape[1], step))
            parts = (self.select(group).dense(rows, dtype, "F").T for group in groups)
        values, indices, counts = map(np.concatenate, zip(*map(_nonzeros, parts), strict=True))
        starts = np.zeros(len(counts) + 1, np.int32 if len(values) < 2**31 else np.int64)
        np.cumsum(counts, out=starts[1:])
        return (sparse.csr_array if is_by_row else sparse.csc_array)((values, indices, starts), shape=shape)


def _is_narrow(kind: pa.DataType) -> bool:
    """A column of another family than numbers can be read only if all its values are missing."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return kind.id in _NARROW_TYPES
    return not pa.types.is_decimal(kind)


def _nonzeros(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the values that are not 0, their positions within their rows, and how many each row has."""
    places = np.flatnonzero(lines != 0)
    counts = np.diff(np.searchsorted(places, np.arange(len(lines) + 1) * lines.shape[1]))
    positions = places - np.repeat(np.arange(len(lines)) * lines.shape[1], counts)
    return lines.ravel()[places], positions.astype(np.int32), counts


def in_order(values: np.ndarray, order: Order | None) -> np.ndarray:
    """Return a matrix of floats that is contiguous in `order`, or in either order. It is copied only if it is not."""
    if (order != "F" and values.flags.c_contiguous) or (order != "C" and values.flags.f_contiguous):
        return values
    is_by_row = values.strides[1] == values.itemsize
    if order is None or is_by_row == (order == "C"):
        return np.array(values, order=order or "K")
    lines = values if is_by_row else values.T
    transposed = np.empty(lines.shape[::-1], values.dtype)
    _transpose(*flat_rows(lines), transposed)
    return transposed.T if is_by_row else transposed


def flat_rows(matrix: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a flat array and a step, such that row r of `matrix` starts at r × step. It is a view where possible.

    So a kernel can read some of a wider matrix's columns where they lie.
    """
    size = matrix.itemsize
    step, remainder = divmod(matrix.strides[0], size)
    if matrix.flags.c_contiguous or matrix.strides[1] != size or step <= 0 or remainder:
        return matrix.ravel(), matrix.shape[1]
    return np.lib.stride_tricks.as_strided(matrix, [(len(matrix) - 1) * step + matrix.shape[1]], [size]), step


@kernel(writes=("out",))
def _transpose(values: np.ndarray, step: int, out: np.ndarray) -> None:
    n_columns, n_rows = out.shape
    n_tiled_rows = n_rows - n_rows % _TILE_ROWS
    for first_column in range(0, n_columns, _TILE_COLUMNS):
        stop = min(n_columns, first_column + _TILE_COLUMNS)
        for first_row in range(0, n_tiled_rows, _TILE_ROWS):
            for column in range(first_column, stop):
                for offset in range(_TILE_ROWS):
                    row = first_row + offset
                    out[unsigned(column), unsigned(row)] = values[unsigned(row * step + column)]
        for column in range(first_column, stop):
            for row in range(n_tiled_rows, n_rows):
                out[unsigned(column), unsigned(row)] = values[unsigned(row * step + column)]
