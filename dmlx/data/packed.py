"""A NumPy array or a SciPy sparse matrix as one Arrow column, so that its rows are neither copied nor densified.

The column is named `MATRIX`. An array becomes a list of fixed size, and a sparse matrix a list of (index, value) pairs.
Arrow can slice, filter and send both like any other column. The *packed* columns inside it are named x0, x1 and so on,
unless the field's metadata lists other names.
"""

import json
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx.errors import DmlxError

MATRIX = "__matrix__"
MAX_SPARSE_COLUMNS = 2**20

_NAMES = b"dmlx.names"
_MAX_SHORT_ROW_ENTRIES = 32  # on average


def array_names(n_columns: int) -> list[str]:
    """Return the names that the columns of an array get."""
    return list(_array_names(n_columns))


@lru_cache(maxsize=4)
def _array_names(n_columns: int) -> tuple[str, ...]:
    return tuple(f"x{position}" for position in range(n_columns))


@lru_cache(maxsize=2)
def array_schema(n_columns: int, kind: pa.DataType) -> pa.Schema:
    """Return the schema of an array's columns. It is remembered, since a model's fit and predictions all need it."""
    return pa.schema([pa.field(name, kind) for name in _array_names(n_columns)])


def is_sparse(data: Any) -> bool:
    """Return whether `data` is a SciPy sparse matrix or array."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(data)


def is_plain_matrix(data: Any) -> bool:
    """Return whether `data` is a NumPy matrix of numbers that `matrix_rows` takes without a copy."""
    if type(data) not in (np.ndarray, np.memmap) or data.ndim != 2 or not data.size:
        return False
    return data.flags.c_contiguous and data.flags.aligned and data.dtype.isnative and data.dtype.char in "fdbhilqBHILQ"


def matrix_rows(matrix: Any, names: Sequence[str] | None = None) -> pa.Table:
    """Return a two-dimensional array of numbers, dense or sparse, as a table of the one column `MATRIX`."""
    if is_sparse(matrix):
        matrix = _canonical(matrix)
        indices = pa.array(matrix.indices.astype(np.int32, copy=False))
        entries = pa.StructArray.from_arrays([indices, pa.array(matrix.data)], ["index", "value"])
        column = pa.LargeListArray.from_arrays(pa.array(matrix.indptr.astype(np.int64, copy=False)), entries)
    else:
        column = pa.FixedSizeListArray.from_arrays(pa.array(np.asarray(matrix).ravel()), matrix.shape[1])
    metadata = None if names is None else {_NAMES: json.dumps(list(names))}
    return pa.Table.from_arrays([column], schema=pa.schema([pa.field(MATRIX, column.type, metadata=metadata)]))


def _canonical(matrix: Any) -> Any:
    """Return compressed sparse rows with sorted, distinct indices and no stored zeros. `matrix` is not changed."""
    from scipy import sparse

    if matrix.ndim != 2:
        raise DmlxError(f"A table has rows and columns, but this sparse array has the shape {matrix.shape}.")
    if matrix.dtype.kind == "c":
        raise DmlxError("Complex data not supported in X.")
    if not 0 < matrix.shape[1] <= MAX_SPARSE_COLUMNS:
        raise DmlxError(
            f"The sparse matrix has {matrix.shape[1]:,} feature(s) (shape={matrix.shape}) while a minimum of 1 is "
            f"required, and the limit is {MAX_SPARSE_COLUMNS:,}."
        )
    try:
        if matrix.format in ("csr", "csc"):  # SciPy's conversions, like the kernels, trust the indices.
            matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
            matrix.check_format()
        rows = sparse.csr_array(matrix)
    except ValueError as error:
        raise DmlxError(f"This {type(matrix).__name__} is damaged: {error}") from error
    if not _indices_ascend(rows) or (rows.data == 0).any():
        rows = rows.copy()
        rows.sum_duplicates()
        rows.eliminate_zeros()
    return rows.astype({"?": np.uint8, "g": np.float64}.get(rows.dtype.char, rows.dtype), copy=False)


def _indices_ascend(rows: Any) -> bool:
    """Return whether each row's indices ascend strictly. SciPy's own check is several times slower on short rows."""
    if not 0 < rows.nnz <= _MAX_SHORT_ROW_ENTRIES * rows.shape[0]:
        return bool(rows.has_canonical_format)
    is_in_order = np.ones(len(rows.indices) + 1, bool)
    np.greater(rows.indices[1:], rows.indices[:-1], out=is_in_order[1:-1])
    is_in_order[rows.indptr.astype(np.intp, copy=False)] = True  # a row's first index may be any
    return bool(is_in_order.all())


def matrix_field(schema: pa.Schema) -> pa.Field | None:
    """Return the field `MATRIX`, if there is one."""
    position = schema.get_field_index(MATRIX)
    return None if position < 0 else schema.field(position)


def is_sparse_field(field: pa.Field) -> bool:
    """Return whether the field `MATRIX` holds a sparse matrix."""
    return pa.types.is_large_list(field.type)


def value_type(field: pa.Field) -> pa.DataType:
    """Return the type of the numbers in the field `MATRIX`."""
    return field.type.value_type.field(1).type if is_sparse_field(field) else field.type.value_type


def names_key(field: pa.Field) -> bytes | None:
    """Return a value that is equal for two fields `MATRIX` if their packed columns have the same names."""
    return (field.metadata or {}).get(_NAMES)


def positions_in(field: pa.Field, names: Sequence[str]) -> np.ndarray:
    """Return the position of each name among the packed columns, or -1."""
    if (key := names_key(field)) is None:
        if len(names) > 1 and names[-1] == f"x{len(names) - 1}" and tuple(names) == _array_names(len(names)):
            return np.arange(len(names))
        return np.array([int(name[1:]) if name[:1] == "x" and name[1:].isdecimal() else -1 for name in names], np.int64)
    positions = _positions_by_name(key)
    return np.array([positions.get(name, -1) for name in names], np.int64)


@lru_cache(maxsize=2)
def _positions_by_name(key: bytes) -> dict[str, int]:
    return {name: position for position, name in enumerate(json.loads(key))}


def packed_columns(rows: pa.Table, positions: np.ndarray) -> Any:
    """Return some packed columns in their stored type: as a NumPy array, perhaps a view, or a SciPy `csr_array`."""
    column = rows[MATRIX]
    lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    first = int(positions[0])
    is_range = len(positions) == 1 or bool((positions[1:] - positions[:-1] == 1).all())
    selection = slice(first, first + len(positions)) if is_range else positions
    if pa.types.is_fixed_size_list(lists.type):
        return lists.flatten().to_numpy().reshape(len(lists), lists.type.list_size)[:, selection]
    from scipy import sparse

    indices, values = (part.to_numpy() for part in lists.flatten().flatten())
    offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int64)
    starts = (offsets - offsets[0]).astype(np.int32 if len(values) < 2**31 else np.int64)
    width = 1 + max(int(indices.max(initial=0)), int(positions.max()))
    matrix = sparse.csr_array((values, indices, starts), shape=(len(lists), width))
    if not is_range:
        return matrix[:, selection].sorted_indices()
    return matrix if width == len(positions) else matrix[:, selection]


def packed_column(rows: pa.Table, name: str) -> np.ndarray | None:
    """Return the values of one packed column, or None if `rows` have no such column or have it unpacked."""
    field = matrix_field(rows.schema)
    if field is None or rows.schema.get_field_index(name) >= 0 or (position := positions_in(field, [name]))[0] < 0:
        return None
    values = packed_columns(rows, position)
    return np.ascontiguousarray(values.toarray() if is_sparse_field(field) else values)[:, 0]
