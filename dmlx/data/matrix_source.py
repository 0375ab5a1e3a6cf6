"""Tables whose features are an array or a sparse matrix in memory.

Such a table has a column for each of the matrix's, like any other, and a task that asks for some gets a dense copy of
its own rows. Code that reads features through `MatrixReader` or `Column` can take `feature_blocks` instead, whose rows
hold the matrix as it is. `dmlx.data.packed` describes that form.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.identity import array_of
from dmlx.data.matrices import PLAIN_TYPES, in_order
from dmlx.data.memo import Memo
from dmlx.data.packed import (
    MATRIX,
    array_schema,
    is_sparse,
    is_sparse_field,
    matrix_rows,
    names_key,
    packed_column,
    packed_columns,
    positions_in,
    value_type,
)
from dmlx.data.plan import Block, Plan, block_rows
from dmlx.data.schemas import check_unique, check_width
from dmlx.data.sources import MemorySource, Stream, columns_of, from_pandas, offsets_of
from dmlx.data.table import Table

# The dense blocks of more columns than this are too short for sparse rows, so those are cut as for fewer columns.
_MAX_EQUAL_WIDTH = 8192
_WIDE_SPARSE_WIDTH = 1024
# Packing a DataFrame's floats copies them, which pays for so many columns and is harmless for so many cells.
_MIN_PACKED_FLOATS = 32
_MAX_PACKED_CELLS = 2**24


class MatrixSource:
    """Rows in this process, with the column `MATRIX`. The source has both that and the columns that are packed in it.

    `schema` has the table's columns in their order, without `MATRIX`. Further columns of `rows` follow those.
    """

    def __init__(self, rows: pa.Table, schema: pa.Schema) -> None:
        self._arguments = (rows, schema)
        self._stored = MemorySource(rows)
        self.n_rows = rows.num_rows
        self.field = rows.schema.field(MATRIX)
        unpacked = set(rows.column_names)
        self.packed_in_order = [name for name in schema.names if name not in unpacked]
        self.packed_names = frozenset(self.packed_in_order)
        for marked, kind in zip(rows.schema, self._stored.schema.types, strict=True):
            if marked.name != MATRIX:
                position = schema.get_field_index(marked.name)
                field = marked.with_type(kind)
                schema = schema.append(field) if position < 0 else schema.set(position, field)
        self.table_schema = schema
        self.schema = schema.append(self._stored.schema.field(MATRIX))

    def __reduce__(self) -> tuple[Any, ...]:
        return MatrixSource, self._arguments

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        unpacked = [name for name in schema.names if name in self.packed_names]
        if not unpacked:
            return self._stored.stream(start, stop, schema)
        stored = dict.fromkeys([MATRIX, *(name for name in schema.names if name not in self.packed_names)])
        stream = self._stored.stream(start, stop, pa.schema(map(self._stored.schema.field, stored)))
        is_unpacked = np.array([name in self.packed_names for name in schema.names])
        return _unpacked, (*stream, schema, is_unpacked, positions_in(self.field, unpacked))


def _unpacked(
    stream: Callable[..., Iterator[pa.Table]],
    args: tuple,
    schema: pa.Schema,
    is_unpacked: np.ndarray,
    positions: np.ndarray,
) -> Iterator[pa.Table]:
    size = block_rows(len(positions))
    for part in stream(*args):
        for start in range(0, part.num_rows, size):
            rows = part.slice(start, size)
            values = packed_columns(rows, positions)
            dense = map(array_of, columns_of(values if isinstance(values, np.ndarray) else values.toarray("F")))
            pairs = zip(schema.names, is_unpacked.tolist(), strict=True)
            yield pa.Table.from_arrays([next(dense) if is_new else rows[name] for name, is_new in pairs], schema=schema)


def has_sparse_columns(data: Any) -> bool:
    """Return whether `data` is a sparse matrix, or a DataFrame with sparse columns that `packed_rows` can pack."""
    return any(map(_is_packable, set(data.dtypes.tolist()))) if isinstance(data, pd.DataFrame) else is_sparse(data)


def has_many_floats(data: Any) -> bool:
    """Return whether `data` is a short DataFrame whose floats a fit reads faster as one matrix than as columns."""
    if type(data) is not pd.DataFrame or data.shape[1] < _MIN_PACKED_FLOATS or not 0 < data.size <= _MAX_PACKED_CELLS:
        return False
    has_plain_names = all(type(name) is str and not name.startswith("__") for name in data.columns.tolist())
    return has_plain_names and _commonest_floats(data.dtypes.tolist()).sum() >= _MIN_PACKED_FLOATS


def _commonest_floats(kinds: list[Any]) -> np.ndarray:
    """Return which of `kinds` are NumPy's float32, or its float64 if those are more."""
    letters = np.array([kind.char if isinstance(kind, np.dtype) and kind.isnative else "" for kind in kinds])
    return max(letters == "f", letters == "d", key=np.count_nonzero)


def _is_packable(kind: Any) -> bool:
    is_sparse_number = isinstance(kind, pd.SparseDtype) and kind.subtype.char in "?bhilqBHILQfd"
    return is_sparse_number and bool(pd.notna(kind.fill_value) and not kind.fill_value)


def packed_rows(data: Any, reserved: Collection[str] = ()) -> tuple[pa.Table, pa.Schema]:
    """Return the arguments of `matrix_table` for an array, a sparse matrix, or a DataFrame.

    Of a DataFrame, this packs the sparse columns or, if it has none, the floats of one type. A column is not packed if
    its name, without leading underscores, is `reserved`.
    """
    if not isinstance(data, pd.DataFrame):
        if isinstance(data, np.ndarray):
            check_width(data.shape[1], "the array")
        rows = matrix_rows(data)
        field = rows.schema.field(0)
        for name in sorted(reserved):
            if 0 <= (position := positions_in(field, [name])[0]) < data.shape[1] and name == f"x{position}":
                rows = rows.append_column(name, array_of(packed_column(rows, name)))
        return rows, array_schema(data.shape[1], value_type(field))
    names = list(map(str, data.columns.tolist()))
    check_unique(names, "the DataFrame")
    kinds = data.dtypes.tolist()
    is_dense = not has_sparse_columns(data)
    is_packed = _commonest_floats(kinds) if is_dense else np.array(list(map(_is_packable, kinds)))
    is_packed &= [name.lstrip("_") not in reserved for name in names]
    if not is_dense:
        is_packed[is_packed] = [_fits_float64(values.array.sp_values) for _, values in data.loc[:, is_packed].items()]
    rows = from_pandas(data.loc[:, ~is_packed])
    if not is_packed.any():
        return rows, rows.schema
    packed = data if is_packed.all() else data.loc[:, is_packed]
    if is_dense:
        numbers = in_order(packed.to_numpy(), "C")
    else:
        numbers = _joined_columns([values.array for _, values in packed.items()])
    matrix = matrix_rows(numbers, list(compress(names, is_packed)))
    types = {kind: pa.from_numpy_dtype(getattr(kind, "subtype", kind)) for kind in set(compress(kinds, is_packed))}
    joined = pa.Table.from_arrays(matrix.columns + rows.columns, schema=pa.schema([*matrix.schema, *rows.schema]))
    return joined, pa.schema([(name, types.get(kind, pa.null())) for name, kind in zip(names, kinds, strict=True)])


def packable_floats(schema: pa.Schema, reserved: Collection[str]) -> list[str]:
    """Return the unmarked columns of the commoner type of float, but for those that are `reserved`."""
    fields = [field for field in schema if not (field.metadata or field.name in reserved or field.name[:2] == "__")]
    by_type = ([field.name for field in fields if field.type == kind] for kind in (pa.float32(), pa.float64()))
    return max(by_type, key=len)


def with_floats_packed(rows: pa.Table, names: list[str]) -> pa.Table:
    """Return `rows` with the columns `names` as one matrix. Those with a NaN that is no null stay as they are."""
    floats = rows.select(names)
    numbers = floats.to_tensor(null_to_nan=True, row_major=False).to_numpy()
    is_packed = np.isnan(numbers).sum(axis=0) == [column.null_count for column in floats.columns]
    if not is_packed.any():
        return rows
    packed = list(compress(names, is_packed))
    matrix = matrix_rows(in_order(numbers if is_packed.all() else numbers[:, is_packed], "C"), packed)
    others = rows.select(sorted(set(rows.column_names).difference(packed)))
    return pa.Table.from_arrays(matrix.columns + others.columns, schema=pa.schema([*matrix.schema, *others.schema]))


def _joined_columns(columns: list[pd.arrays.SparseArray]) -> Any:
    """Return a SciPy array of the columns. pandas' own conversion fails if booleans stand beside numbers."""
    from scipy import sparse

    values = np.concatenate([column.sp_values for column in columns])
    rows = np.concatenate([column.sp_index.indices for column in columns])
    starts = offsets_of([len(column.sp_values) for column in columns])
    return sparse.csc_array((values, rows, starts), shape=(len(columns[0]), len(columns)))


def _fits_float64(values: np.ndarray) -> bool:
    """Columns of several types may be packed together, as floats."""
    return values.dtype.kind in "bf" or bool((np.abs(values.astype(np.float64)) < 2**53).all())


def matrix_table(rows: pa.Table, schema: pa.Schema) -> Table:
    """Return the table of `MatrixSource`."""
    source = MatrixSource(rows, schema)
    return Table(Plan(source), source.table_schema, Memo())


def special_fields(table: Table) -> list[pa.Field]:
    """Return the fields that have a mark, or a type other than an integer's or a float's. A wide table has few."""

    def find() -> list[pa.Field]:
        names = table.columns
        packed = packed_among(table, names)
        fields = (table.schema.field(name) for name in names if name not in packed) if packed else table.schema
        return [field for field in fields if field.type.id not in PLAIN_TYPES or field.metadata]

    return table.memo.keep("special fields", find)


def packed_among(table: Table, names: Sequence[str]) -> frozenset[str]:
    """Return those of `names` that `with_packed` would pack. There are none if a step replaces a packed column."""
    source = table.plan.source
    if not isinstance(source, MatrixSource):
        return frozenset()
    made = (step.makes.names for step in table.plan.steps if step.makes is not None)
    if not all(map(source.packed_names.isdisjoint, made)):
        return frozenset()
    has_all = names[: len(source.packed_in_order)] == source.packed_in_order  # far quicker than making a set
    return source.packed_names if has_all else source.packed_names.intersection(names)


def is_stored_sparse(table: Table) -> bool:
    """Return whether the source of `table` is a sparse matrix."""
    source = table.plan.source
    return isinstance(source, MatrixSource) and is_sparse_field(source.field)


def is_unnamed_matrix(table: Table) -> bool:
    """Return whether the source of `table` is a matrix whose columns are named x0, x1 and so on."""
    source = table.plan.source
    return isinstance(source, MatrixSource) and names_key(source.field) is None


def with_packed(table: Table, features: Sequence[str], others: Sequence[str]) -> Table:
    """Return the table of `features` and `others`, with `MATRIX` in place of the features that it holds."""
    packed = packed_among(table, features)
    named = list(dict.fromkeys([*(name for name in features if name not in packed), *others]))
    if not packed:
        return table.select(named)
    source = table.plan.source
    assert isinstance(source, MatrixSource)
    return Table(table.plan, pa.schema([source.field, *map(table.schema.field, named)]), table._row_memo)


def block_width(table: Table, n_columns: int, stays_sparse: bool) -> int:
    """Return the number of dense columns whose blocks suit `n_columns` of `table`, for a reader that `stays_sparse`."""
    return sparse_width(n_columns) if stays_sparse and is_stored_sparse(table) else n_columns


def sparse_width(n_columns: int) -> int:
    """Return the number of dense columns whose blocks suit `n_columns` that stay sparse."""
    return n_columns if n_columns <= _MAX_EQUAL_WIDTH else _WIDE_SPARSE_WIDTH


def feature_blocks(
    table: Table,
    features: Sequence[str],
    others: Sequence[str],
    *,
    stays_sparse: bool = False,
    width: int | None = None,
    **options: Any,
) -> engine.Blocks:
    """Return `Table.blocks` of `features`, packed where they can be, and of `others`, which keep their own columns.

    The blocks are cut as for `width` dense columns or else by `block_width`, whether or not anything is packed.
    """
    selected = with_packed(table, features, others)
    width = width or block_width(table, len({*features, *others}), stays_sparse)
    if selected.columns[:1] != [MATRIX]:
        return selected.blocks(width=width, **options)
    if stays_sparse and is_stored_sparse(table):
        options["max_blocks"] = options.get("max_blocks") or engine.tuning.max_blocks_per_read
    return selected.blocks(width=width, **options).map(_with_field, selected.schema.field(0))


def _with_field(block: Block, field: pa.Field) -> Block:
    """Sources and steps drop the metadata of fields, which here names the packed columns."""
    if names_key(field) is None:
        return block
    return Block(
        block.start, block.rows.set_column(block.rows.schema.get_field_index(MATRIX), field, block.rows[MATRIX])
    )
