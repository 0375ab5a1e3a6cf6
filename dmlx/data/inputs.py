"""Conversions of everything that dmlx accepts as a table, and of the target, weights and groups beside it."""

import os
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.data.dask_source import DaskSource
from dmlx.data.formats import library_format, open_table
from dmlx.data.identity import comparable, family_of
from dmlx.data.matrix_source import has_many_floats, has_sparse_columns, matrix_table, packed_rows
from dmlx.data.memo import Memo
from dmlx.data.origins import origins_of
from dmlx.data.packed import MATRIX, array_names, is_plain_matrix, is_sparse
from dmlx.data.schemas import (
    CATEGORICAL,
    LARGEST_EXACT_FLOAT,
    ROLE_SOURCE,
    categorical_names,
    check_width,
    plain_type,
    with_categorical,
    with_mark,
    without_pandas_index,
)
from dmlx.data.sources import MemorySource, columns_of, from_pandas, to_arrow
from dmlx.data.table import Table
from dmlx.engine._dask_compat import is_collection
from dmlx.errors import DmlxError

_ROWS_COMPARED = 100_000
# A reader gives its rows only once, but a call such as `fit_transform` asks twice.
_ROWS_OF_READERS: WeakKeyDictionary[pa.RecordBatchReader, pa.Table] = WeakKeyDictionary()


def as_table(data: Any) -> Table:
    """Make a table from any data that dmlx accepts.

    Parameters
    ----------
    data : object
        A `Table`, a path or list of paths, or a Dask DataFrame or array, which all stay lazy. Or data in memory: a
        pandas or Polars DataFrame or Series, an Arrow table, a dict of columns, a dict of single values (one row), a
        list of such dicts, or a two-dimensional array or SciPy sparse matrix, whose columns are named x0, x1, ... A
        Polars LazyFrame, a DuckDB relation and an Arrow Dataset or RecordBatchReader are read into memory at once.
        A path may lead to Parquet, CSV, or a Delta or Iceberg table, which may also be given as its library's object.

    Returns
    -------
    Table

    Examples
    --------
    >>> import dmlx
    >>> len(dmlx.as_table([{"carrier": "UA", "distance": 1400}, {"carrier": "AA"}]))
    2
    """
    if isinstance(data, Table):
        return data
    if _is_stored(data):
        return open_table(data)
    if is_collection(data):
        frame = _dask_frame(data)
        return Table.from_source(DaskSource(frame), origins_of(frame))
    if has_sparse_columns(data):
        return _packed_table(data, {})[0]
    owner = data.copy(deep=False) if isinstance(data, pd.DataFrame) else None
    return Table.from_source(MemorySource(in_memory_rows(data), owner), origins_of(data))


def is_lazy(data: Any) -> bool:
    """Return whether results with a row for each row of `data` should be lazy."""
    return isinstance(data, Table) or _is_stored(data) or is_collection(data)


def has_column_names(data: Any) -> bool:
    """Return whether `data` names its columns. An array does not, so its columns match by position."""
    if is_collection(data) or isinstance(data, pd.DataFrame):
        return not all(isinstance(name, Integral) for name in getattr(data, "columns", ()))
    if isinstance(data, pd.Series):
        return isinstance(data.name, str)
    return is_lazy(data) or _is_dict(data) or _is_records(data) or _is_arrow_like(data)


def in_memory_rows(data: Any) -> pa.Table:
    """Return any in-memory data as an Arrow table."""
    if isinstance(data, pd.Series) and has_column_names(data):
        data = data.to_frame()
    if isinstance(data, pd.DataFrame):
        return from_pandas(data if has_column_names(data) else data.set_axis(array_names(data.shape[1]), axis=1))
    if _is_dict(data):
        return _from_mapping(data)
    if _is_records(data):
        return _from_records(data)
    if _is_arrow_like(data):
        rows = _from_arrow_like(data)
        visible = set(without_pandas_index(rows.schema).names)
        schema = with_categorical(rows.schema, categorical_names(rows.schema))
        hidden = sorted(set(rows.column_names) - visible)
        return (pa.Table.from_arrays(rows.columns, schema=schema) if rows.num_columns else rows).drop_columns(hidden)
    return _from_array(data)


def rows_to_pair(data: Any) -> pa.Table:
    """Return `in_memory_rows` for rows that are matched with other data by position. A query must keep its order."""
    rows = in_memory_rows(data)
    if _is_query(data):
        again = in_memory_rows(data)
        if not rows.equals(again) and not rows.to_pandas().equals(again.to_pandas()):  # in Arrow, NaN is not NaN
            raise DmlxError(
                f"This {type(data).__name__} gives other rows, or another order of rows, each time that it is "
                "computed, so it cannot be paired with other data. Keep all the columns in one query and name the "
                "target, or compute the query first."
            )
    return rows


def _is_query(data: Any) -> bool:
    """Return whether `data` is a Polars LazyFrame or a DuckDB relation."""
    return _is_arrow_like(data) and hasattr(type(data), "explain")


def _is_dict(data: Any) -> bool:
    """SciPy's sparse DOK matrix is a dict too, but has a shape."""
    return isinstance(data, Mapping) and not hasattr(data, "shape")


def _is_records(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and isinstance(data[0], Mapping)


def _is_arrow_like(data: Any) -> bool:
    if isinstance(data, pd.Series):
        return False
    # A Polars LazyFrame has ``collect_schema``, and an Arrow Dataset or Scanner has ``to_batches``.
    return any(hasattr(type(data), name) for name in ("__arrow_c_stream__", "collect_schema", "to_batches"))


def _from_arrow_like(data: Any) -> pa.Table:
    kind = type(data)
    if isinstance(data, pa.Table):
        return data
    try:
        if isinstance(data, pa.RecordBatchReader):
            if data not in _ROWS_OF_READERS:
                _ROWS_OF_READERS[data] = data.read_all()
            return _ROWS_OF_READERS[data]
        if hasattr(kind, "collect_schema") and hasattr(kind, "collect"):
            return _from_arrow_like(data.collect())
        if hasattr(kind, "to_frame"):
            return _from_arrow_like(data.to_frame())
        if hasattr(kind, "collect_schema") and hasattr(kind, "to_arrow"):
            return data.to_arrow()  # Polars' own stream holds string views, which Arrow cannot filter.
        return pa.table(data) if hasattr(kind, "__arrow_c_stream__") else data.to_table()
    except (MemoryError, DmlxError):
        raise
    except Exception as error:  # Each library has its own errors for a query or a file that fails.
        raise DmlxError(f"This {kind.__name__} cannot be read as a table: {error}") from error


def _from_records(records: Sequence[Any]) -> pa.Table:
    """A key that a record lacks is a missing value."""
    for number, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise DmlxError(f"Row {number:,} is a {type(record).__name__}, but the first row is a dict.")
    names = dict.fromkeys(name for record in records for name in record)
    check_width(len(names), "the records")
    return _from_mapping({name: [record.get(name) for record in records] for name in names})


def _from_mapping(data: Mapping[Any, Any]) -> pa.Table:
    """A dict with any single value in it is one row, and its lists are embeddings. Otherwise it holds columns."""
    if not data:
        raise DmlxError("The dict is empty, so the table has no columns.")
    check_width(len(data), "the dict")
    if not all(pd.api.types.is_list_like(values) for values in data.values()):
        return _from_records([data])
    columns = {name: _column_of(values, name) for name, values in data.items()}
    first, *others = columns
    for name in others:
        if len(columns[name]) != len(columns[first]):
            lengths = f"{len(columns[name]):,} values, but column {first!r} has {len(columns[first]):,}"
            raise DmlxError(f"Column {name!r} has {lengths}.")
    schema = pa.schema([_field_for(str(name), column, data[name]) for name, column in columns.items()])
    return pa.Table.from_arrays(list(columns.values()), schema=schema)


def _column_of(values: Any, name: object) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, Mapping | set):
        raise DmlxError(f"Column {name!r} is a {type(values).__name__}, which has no row order. Give a list.")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if _is_arrow_like(values):
        return pa.chunked_array(values)
    is_flat_array = getattr(values, "ndim", None) == 1
    return to_arrow(values if is_flat_array else list(values), name)


def _from_array(data: Any) -> pa.Table:
    from sklearn.utils import check_array

    try:
        values = _array_from_lists(data) if isinstance(data, list | tuple) else data
        values = data.toarray() if is_sparse(data) else values
        array = check_array(values, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X")
    except (ValueError, TypeError) as error:
        raise DmlxError(f"This {type(data).__name__} cannot be read as a table. {error}") from error
    check_width(array.shape[1], "the array")
    names = array_names(array.shape[1])
    columns = np.ma.masked_array(columns_of(array), data.mask.T) if np.ma.is_masked(data) else columns_of(array)
    return pa.table({name: to_arrow(column, name) for name, column in zip(names, columns, strict=True)})


def _array_from_lists(rows: Sequence[Any]) -> np.ndarray:
    """NumPy would turn numbers beside text into text, and would round large integers beside floats."""
    array = np.asarray(rows)
    may_round = array.dtype == np.float64 and bool((np.abs(array) >= LARGEST_EXACT_FLOAT).any())
    return np.array(rows, dtype=object) if array.dtype.kind in "SU" or may_round else array


def with_roles(data: Any, packs_floats: bool = False, /, **roles: Any) -> tuple[Table, dict[str, str | None]]:
    """Return `data` as a table, and each role's column. A role is a column name, or an array beside in-memory data.

    With `packs_floats`, a short DataFrame's floats are stored as one matrix, like those of an array.
    """
    arrays = {role: value for role, value in roles.items() if value is not None and not isinstance(value, str)}
    names = {role: value if isinstance(value, str) else None for role, value in roles.items()}
    if arrays and (is_lazy(data) or any(map(is_collection, arrays.values()))):
        raise DmlxError(
            f"With lazy data, {next(iter(arrays))} must be the name of one of its columns: "
            "nothing would keep two separate collections in the same row order."
        )
    if has_sparse_columns(data) or is_plain_matrix(data) or (packs_floats and has_many_floats(data)):
        table, attached = _packed_table(data, arrays)
        names.update(attached)
    elif arrays:
        rows = rows_to_pair(data)
        for role, values in arrays.items():
            rows, names[role] = _attach(rows, role, values)
        table = _with_marks(as_table(rows), rows.schema)
    else:
        table = as_table(data)
    table.schema_of(list(dict.fromkeys(name for name in names.values() if name is not None)))
    return table, names


def _packed_table(data: Any, arrays: dict[str, Any]) -> tuple[Table, dict[str, str]]:
    """Return the table of a matrix and of the `arrays` that have a role, and each role's column."""
    if isinstance(data, pd.DataFrame) and not has_column_names(data):
        data = data.set_axis(array_names(data.shape[1]), axis=1)
    reserved = {*arrays, *(str(getattr(values, "name", "")).lstrip("_") for values in arrays.values())}
    rows, schema = packed_rows(data, reserved)
    roles = {}
    for role, values in arrays.items():
        rows, roles[role] = _attach(rows, role, values)
    if MATRIX not in rows.column_names:
        return _with_marks(as_table(rows), rows.schema), roles
    return matrix_table(rows, schema), roles


def _with_marks(table: Table, marked: pa.Schema) -> Table:
    """Return `table` with the marks that its columns have in `marked`."""
    if table.schema.equals(marked, check_metadata=True):
        return table
    fields = [field.with_type(table.schema.field(field.name).type) for field in marked]
    return Table(table.plan, pa.schema(fields), Memo())


def _attach(rows: pa.Table, role: str, values: Any) -> tuple[pa.Table, str]:
    """Return `rows` with `values` as a column, and that column's name."""
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    elif _is_arrow_like(values) and hasattr(type(values), "to_series") and values.width == 1:
        values = values.to_series()  # A Polars DataFrame of one column.
    column = one_column(values, role)
    if len(column) != rows.num_rows:
        raise DmlxError(f"{role} has {len(column):,} values, but the table has {rows.num_rows:,} rows.")
    # ``fit(frame, frame["late"])`` gives that column a role, so it must not stay among the features.
    series_name = getattr(values, "name", None)
    if isinstance(series_name, str) and rows.column_names.count(series_name) == 1:
        position = rows.schema.get_field_index(series_name)
        if _has_same_values(rows[series_name], column):
            return rows.set_column(position, _field_for(series_name, column, values), column), series_name
        # The same goes for ``frame["delay"] > 15``. The column stays in the table, as a fitted model may need it.
        # Weights or groups such as ``1 / frame["x"]`` give nothing away, so there the column stays a feature.
        if role == "y" and _is_function_of(column, rows[series_name]):
            rows = rows.set_column(position, with_mark(rows.field(position), ROLE_SOURCE), rows[series_name])
    while role in rows.column_names:
        role = f"_{role}"
    return rows.append_column(_field_for(role, column, values), column), role


def _has_same_values(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    if first.type == second.type:
        return first.equals(second)
    if family_of(plain_type(first.type)) != family_of(plain_type(second.type)):
        return False
    try:
        return first.cast(second.type).equals(second) and second.cast(first.type).equals(first)
    except pa.ArrowException:
        return False


def _is_function_of(values: pa.ChunkedArray, source: pa.ChunkedArray) -> bool:
    """Tell whether `values` seem to be computed from `source` alone.

    pandas also gives ``frame["x"] + noise`` the name "x", and that column is a proper feature. So equal inputs must
    give equal outputs. Where few inputs repeat, the outputs may also change direction only twice as the inputs rise.
    """
    if any(family_of(plain_type(column.type)) is None for column in (values, source)):
        return False
    sample = MemorySource(pa.table({"input": source, "output": values})[:_ROWS_COMPARED])
    ranks = {name: pc.rank(comparable(sample.rows[name]), tiebreaker="dense") for name in sample.rows.column_names}
    pairs = pa.table(ranks).to_pandas().astype(np.int64).drop_duplicates().sort_values("input")
    if not pairs["input"].is_unique:
        return False
    if 2 * len(pairs) <= sample.n_rows:
        return True
    # Labels, such as those of `pandas.cut`, have no order but that in which they first come.
    is_text = family_of(plain_type(values.type)) == "text"
    steps = np.sign(np.diff(pd.factorize(pairs["output"])[0] if is_text else pairs["output"]))
    return int(np.count_nonzero(np.diff(steps[steps != 0]))) <= 2


def _field_for(name: str, column: pa.Array | pa.ChunkedArray, values: Any) -> pa.Field:
    """Return the field of `column`, which was made from `values`."""
    field = pa.field(name, column.type)
    return with_mark(field, CATEGORICAL) if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype) else field


def one_column(values: Any, role: str) -> pa.ChunkedArray:
    """Return a one-dimensional array-like as an Arrow column. `role` names it in messages."""
    if _is_arrow_like(values) and not isinstance(values, pa.ChunkedArray):
        columns = (rows_to_pair(values) if _is_query(values) else _from_arrow_like(values)).columns
        if len(columns) != 1:
            raise DmlxError(f"{role} should be one column, but it has {len(columns):,}.")
        return columns[0]
    if not isinstance(values, pa.Array | pa.ChunkedArray | pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        from sklearn.utils.validation import column_or_1d

        # Through objects, so that a list's None or NaN beside text stays missing.
        array = np.array(values, dtype=object) if isinstance(values, list | tuple) else np.asarray(values)
        if np.ma.is_masked(values):
            array = np.where(values.mask, None, array.astype(object))  # type: ignore[call-overload]
        if array.dtype.kind == "c":
            raise DmlxError(f"Complex data not supported in {role}.")
        if array.ndim != 1 and (role != "y" or array.shape[1:] != (1,)):
            raise DmlxError(f"{role} should be a 1d array, but its shape is {array.shape}.")
        values = array if array.ndim == 1 else column_or_1d(array, warn=True)
    column = values if isinstance(values, pa.Array | pa.ChunkedArray) else to_arrow(values, role)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _is_stored(data: Any) -> bool:
    entries = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(entry, str | os.PathLike) for entry in entries) or library_format(data) is not None


def _dask_frame(collection: Any) -> Any:
    arrays = sys.modules.get("dask.array")
    is_array = arrays is not None and isinstance(collection, arrays.Array)
    if getattr(collection, "ndim", None) != 2:
        raise DmlxError(f"A table has rows and columns, but this Dask {type(collection).__name__} does not.")
    if is_array:
        return collection.rechunk({1: -1}).to_dask_dataframe(columns=array_names(collection.shape[1]))
    if has_column_names(collection):
        return collection
    return collection.rename(columns=dict(zip(collection.columns, array_names(collection.shape[1]), strict=True)))
