"""Conversions of a table's blocks to pandas and to Dask collections."""

import uuid
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.columns import holds
from dmlx.data.pieces import joined, without_dictionaries
from dmlx.data.plan import Block, block_rows
from dmlx.data.schemas import CATEGORICAL, has_mark, is_utf8
from dmlx.engine.graph import export

_ZONED_YEARS = range(2, 9999)  # Python cannot put a time in a zone beyond these
_NULLABLE = {pa.bool_(): pd.BooleanDtype()} | {
    pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name)
    for name in ("Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64")
}
_TENSOR_TYPES = {pa.int8(), pa.int32(), pa.int64(), pa.float32(), pa.float64()}


def concatenate(blocks: Iterable[Block]) -> pa.Table:
    """Return the rows of consecutive blocks as one Arrow table."""
    return pa.concat_tables(without_dictionaries(block.rows) for block in blocks)


def all_rows(batches: Iterable[Iterable[pa.Table]], schema: pa.Schema) -> pa.Table:
    """Return the pieces of consecutive source batches as one Arrow table."""
    return joined([rows for pieces in batches for rows in pieces if rows.num_rows] or [schema.empty_table()])


def to_pandas(rows: pa.Table) -> pd.DataFrame:
    """Convert `rows` with nullable types where needed. Arrow's default of floats would round large ids."""
    kinds = set(rows.schema.types)
    if (
        len(kinds) == 1
        and kinds <= _TENSOR_TYPES
        and len(rows)
        and not any(column.null_count for column in rows.columns)
    ):
        return pd.DataFrame(np.array(rows.to_tensor(row_major=False), order="F"), columns=rows.column_names, copy=False)
    columns = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if column.type in _TENSOR_TYPES and not column.null_count:
            columns[name] = column.to_numpy()  # which is several times as quick as making a Series
            continue
        types_mapper = _NULLABLE.get if column.null_count else None
        columns[name] = column.to_pandas(date_as_object=False, types_mapper=types_mapper)
    return pd.DataFrame(columns)


def with_categories(frame: pd.DataFrame, schema: pa.Schema) -> pd.DataFrame:
    """Give pandas' ``category`` type back to the columns that would not be categorical without it."""
    names = [field.name for field in schema if has_mark(field, CATEGORICAL) and holds(field.type) != "text"]
    return frame.astype(dict.fromkeys(names, "category")) if names else frame


def printable(rows: pa.Table) -> pa.Table:
    """Convert what pandas cannot show: text that is not UTF-8 to bytes, and far times in a zone to plain UTC."""
    for position, column in enumerate(rows.columns):
        if pa.types.is_string(column.type) and not is_utf8(column):
            rows = rows.set_column(position, rows.field(position).name, column.cast(pa.binary()))
        elif getattr(column.type, "tz", None):
            plain = column.cast(pa.timestamp(column.type.unit))
            years = plain.drop_null().to_numpy().astype("datetime64[Y]").astype(np.int64) + 1970
            if not all(year in _ZONED_YEARS for year in np.unique(years).tolist()):
                rows = rows.set_column(position, rows.field(position).name, plain)
    return rows


def to_dask(pieces: engine.Blocks, offsets: np.ndarray, schema: pa.Schema) -> Any:
    """Return a Dask DataFrame with the partitions of `pieces`. `offsets` has each source batch's first row number."""
    import dask.dataframe as dd
    from dask.delayed import Delayed

    make = engine.stage("table-read")
    tasks = [make(_partition, produce, args, int(offsets[first]), schema) for first, produce, args in pieces.partitions]
    keys = [(f"table-partition-0{uuid.uuid4().hex}", 0) for _ in tasks]
    graph = export(tasks, keys)
    meta = _partition(list, (), 0, schema)
    meta = dd.utils.clear_known_categories(meta)
    return dd.from_delayed([Delayed(key, graph) for key in keys], meta=meta, verify_meta=False)


def _partition(produce: Callable[..., Any], args: tuple, start: int, schema: pa.Schema) -> pd.DataFrame:
    frame = all_rows(produce(*args), schema).to_pandas(date_as_object=False, types_mapper=_NULLABLE.get)
    return with_categories(frame, schema).set_axis(frame.index + start)


def to_dask_array(arrays: engine.Blocks, n_rows: int, n_columns: int, like: np.ndarray, name: str) -> Any:
    """Return `arrays` as a Dask array whose rows have the shape and type of those of `like`.

    There must be one array for each block of a table of `n_rows` rows and `n_columns` columns.
    """
    import dask.array as da

    from dmlx.data.short_arrays import ShortArray

    tasks = arrays.per_partition(name, _stack)
    ends = [*(partition.first * block_rows(n_columns) for partition in arrays.partitions), n_rows]
    name = f"{name}-0{uuid.uuid4().hex}"
    keys = [(name, number, *(0,) * (like.ndim - 1)) for number in range(len(tasks))]
    chunks = (tuple(np.diff(ends).tolist()), *((size,) for size in like.shape[1:]))
    kind = ShortArray if engine.is_kept_in_driver() else da.Array
    return kind(export(tasks, keys), name, chunks, meta=like[:0])


def _stack(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(arrays))
