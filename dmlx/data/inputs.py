"""Everything that dmlx accepts as a table."""

import os
import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx.data.files import PathLike, find_files
from dmlx.data.parquet import ParquetSource
from dmlx.data.samples import SAMPLE_PREFIX, sample_source
from dmlx.data.schemas import check_width, without_pandas_index
from dmlx.data.sources import DaskSource, MemorySource, columns_of, from_pandas, to_arrow
from dmlx.data.table import Table
from dmlx.errors import DmlxError


def read_parquet(path: PathLike | Sequence[PathLike], *, storage_options: dict[str, Any] | None = None) -> Table:
    """A table from a Parquet file, folder, glob, list of these, fsspec URL or ``sample:NAME``. Reads footers only.

    Folders named ``key=value`` become columns. `storage_options` go to fsspec.
    """
    if isinstance(path, str) and path.startswith(SAMPLE_PREFIX):
        return Table.from_source(sample_source(path.removeprefix(SAMPLE_PREFIX)))
    return Table.from_source(ParquetSource(find_files(path, storage_options)))


def as_table(data: Any) -> Table:
    """A table from a table, a path, a Dask or pandas DataFrame, an Arrow table, or an array (columns x0, x1, ...)."""
    if isinstance(data, Table):
        return data
    if _is_paths(data):
        return read_parquet(data)
    if _is_dask(data):
        return Table.from_source(DaskSource(_dask_frame(data)))
    return Table.from_source(MemorySource(in_memory_rows(data)))


def is_lazy(data: Any) -> bool:
    """Whether results with a row for each of `data`'s should be lazy too."""
    return isinstance(data, Table) or _is_paths(data) or _is_dask(data)


def has_column_names(data: Any) -> bool:
    if _is_dask(data) or isinstance(data, pd.DataFrame):
        return not all(isinstance(name, Integral) for name in getattr(data, "columns", ()))
    return is_lazy(data) or hasattr(data, "__arrow_c_stream__")


def in_memory_rows(data: Any) -> pa.Table:
    if isinstance(data, pd.DataFrame):
        rows = from_pandas(data)
        return rows if has_column_names(data) else rows.rename_columns(array_names(rows.num_columns))
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pd.Series):
        rows = pa.table(data)
        hidden = set(rows.column_names) - set(without_pandas_index(rows.schema).names)
        return rows.drop_columns(sorted(hidden))
    from sklearn.utils import check_array

    # NumPy would turn a list that mixes numbers and text into text alone.
    is_mixed_list = isinstance(data, list) and np.asarray(data).dtype.kind == "U"
    values = np.array(data, dtype=object) if is_mixed_list else data
    array = check_array(values, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X")
    check_width(array.shape[1], "the array")
    names = array_names(array.shape[1])
    return pa.table({name: to_arrow(column, name) for name, column in zip(names, columns_of(array), strict=True)})


def array_names(n_columns: int) -> list[str]:
    return [f"x{position}" for position in range(n_columns)]


def with_roles(data: Any, **roles: Any) -> tuple[Table, dict[str, str | None]]:
    """`data` as a table, and the column of each role. A role is a column name, or an array beside in-memory data."""
    arrays = {role: value for role, value in roles.items() if value is not None and not isinstance(value, str)}
    names = {role: value if isinstance(value, str) else None for role, value in roles.items()}
    if arrays and (is_lazy(data) or any(map(_is_dask, arrays.values()))):
        raise DmlxError(
            f"With lazy data, {next(iter(arrays))} must be the name of one of its columns: "
            "nothing would keep two separate collections in the same row order."
        )
    if arrays:
        rows = in_memory_rows(data)
        for role, values in arrays.items():
            rows, names[role] = _attach(rows, role, values)
        data = rows
    table = as_table(data)
    table.schema_of(list(dict.fromkeys(name for name in names.values() if name is not None)))
    return table, names


def _attach(rows: pa.Table, role: str, values: Any) -> tuple[pa.Table, str]:
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    column = one_column(values, role)
    if len(column) != rows.num_rows:
        raise DmlxError(f"{role} has {len(column):,} values, but the table has {rows.num_rows:,} rows.")
    # ``fit(frame, frame["late"])`` gives that column a role, so it must not stay among the features.
    own_name = getattr(values, "name", None)
    if own_name in rows.column_names and rows[own_name].equals(column):
        return rows, str(own_name)
    while role in rows.column_names:
        role = f"_{role}"
    return rows.append_column(role, column), role


def one_column(values: Any, role: str) -> pa.ChunkedArray:
    """A one-dimensional array-like as an Arrow column."""
    if not isinstance(values, pa.Array | pa.ChunkedArray | pd.Series):
        from sklearn.utils.validation import column_or_1d

        # Through objects, so that a list's None or NaN beside text stays missing.
        array = np.array(values, dtype=object) if isinstance(values, list | tuple) else np.asarray(values)
        if array.dtype.kind == "c":
            raise DmlxError(f"Complex data not supported in {role}.")
        if array.ndim != 1 and (role != "y" or array.shape[1:] != (1,)):
            raise DmlxError(f"{role} should be a 1d array, but its shape is {array.shape}.")
        values = array if array.ndim == 1 else column_or_1d(array, warn=True)
    column = values if isinstance(values, pa.Array | pa.ChunkedArray) else to_arrow(values, role)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _is_paths(data: Any) -> bool:
    entries = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(entry, str | os.PathLike) for entry in entries)


def _is_dask(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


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
