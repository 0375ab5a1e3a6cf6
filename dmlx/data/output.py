"""Blocks leaving dmlx: as pandas, as Dask collections, and as Parquet."""

import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dmlx import engine
from dmlx.data.files import PathLike, is_data, locate
from dmlx.data.plan import Block, block_rows
from dmlx.data.sources import Source
from dmlx.engine.graph import export
from dmlx.errors import DmlxError, OutputExistsError

_NULLABLE = {pa.bool_(): pd.BooleanDtype()} | {
    pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name)
    for name in ("Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64")
}


def concatenate(blocks: Iterable[Block]) -> pa.Table:
    return pa.concat_tables(block.rows for block in blocks)


def to_pandas(rows: pa.Table) -> pd.DataFrame:
    """Arrow's default would turn integers with nulls into floats, which rounds large ids."""
    columns = zip(rows.column_names, rows.columns, strict=True)
    return pd.DataFrame(
        {
            name: c.to_pandas(date_as_object=False, types_mapper=_NULLABLE.get if c.null_count else None)
            for name, c in columns
        }
    )


def to_dask(blocks: engine.Blocks, schema: pa.Schema) -> Any:
    import dask.dataframe as dd
    from dask.delayed import Delayed

    nodes = blocks.per_run("table-read", _partition)
    keys = [(f"table-partition-0{uuid.uuid4().hex}", 0) for _ in nodes]
    graph = export(nodes, keys)
    meta = _partition([Block(0, schema.empty_table())])
    return dd.from_delayed([Delayed(key, graph) for key in keys], meta=meta, verify_meta=False)


def _partition(blocks: Iterable[Block]) -> pd.DataFrame:
    held = list(blocks)
    frame = concatenate(held).to_pandas(date_as_object=False, types_mapper=_NULLABLE.get)
    return frame.set_axis(frame.index + held[0].start)


def to_dask_array(arrays: engine.Blocks, n_rows: int, n_columns: int, like: np.ndarray, name: str) -> Any:
    """`arrays`, made from the blocks of `n_columns` columns, as a Dask array whose rows are shaped `like` those."""
    import dask.array as da

    nodes = arrays.per_run(name, _stack)
    ends = [*(run.first * block_rows(n_columns) for run in arrays.runs), n_rows]
    name = f"{name}-0{uuid.uuid4().hex}"
    keys = [(name, run, *(0,) * (like.ndim - 1)) for run in range(len(nodes))]
    chunks = (tuple(np.diff(ends).tolist()), *((size,) for size in like.shape[1:]))
    return da.Array(export(nodes, keys), name, chunks, meta=like[:0])


def _stack(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(arrays))


def to_parquet(
    blocks: Callable[[], engine.Blocks], schema: pa.Schema, path: PathLike, overwrite: bool, options: dict[str, Any]
) -> None:
    """Workers write into a hidden folder inside `path`. Old files go, and new ones appear, only once all is written."""
    filesystem, folder = locate(path, options)
    old_files = _files_to_replace(filesystem, folder, overwrite)
    is_new, staging = not filesystem.exists(folder), f"{folder}/.writing-{uuid.uuid4().hex}"
    try:
        filesystem.makedirs(staging)
        written = engine.compute(blocks().per_run("table-write", _write, schema, filesystem, staging))
        filesystem.invalidate_cache()
        if not all(map(filesystem.exists, written)):
            raise DmlxError(f"The workers and this process do not see the same {path}. Write to shared storage.")
        for file in old_files:
            filesystem.rm_file(file)
        for part, file in enumerate(written):
            filesystem.mv(file, f"{folder}/part-{part:05}.parquet")
        is_new = False
    except OSError as error:
        raise DmlxError(f"Cannot write to {path}: {error}") from error
    finally:
        with suppress(OSError):
            _remove_staging(filesystem, staging)
            if is_new:
                filesystem.rmdir(folder)


def check_target(path: PathLike, overwrite: bool, reading: Source) -> None:
    """Refuse early what `to_parquet` would refuse, and also to replace the files of `reading` by other columns."""
    filesystem, folder = locate(path)
    old_files = _files_to_replace(filesystem, folder, overwrite)
    inputs = {os.path.realpath(file.path) for file in getattr(reading, "files", ())}
    if inputs & set(map(os.path.realpath, old_files)):
        raise OutputExistsError(f"Refusing to overwrite {path}: the input data is there.")


def _remove_staging(filesystem: Any, staging: str) -> None:
    for file in filesystem.find(staging):
        filesystem.rm_file(file)
    filesystem.rmdir(staging)


def _files_to_replace(filesystem: Any, folder: str, overwrite: bool) -> list[str]:
    if filesystem.isfile(folder):
        raise OutputExistsError(f"{folder} is a file, but a table is written as a folder of files.")
    files = [file for file in filesystem.find(folder) if "/.writing-" not in file.removeprefix(folder)]
    if files and not overwrite:
        raise OutputExistsError(f"{folder} is not empty. Choose another folder, or ask to overwrite it.")
    data = [file for file in files if is_data(file.removeprefix(f"{folder}/"))]
    if other := [file for file in data if not file.endswith(".parquet")]:
        raise OutputExistsError(f"Refusing to overwrite {folder}: {other[0]} is not a Parquet file.")
    return data


def _write(blocks: Iterable[Block], schema: pa.Schema, filesystem: Any, folder: str) -> str:
    # A task that is run again never shares a file with its first attempt.
    path = f"{folder}/{uuid.uuid4().hex}.parquet"
    with filesystem.open(path, "wb") as handle, pq.ParquetWriter(handle, schema) as writer:
        for block in blocks:
            writer.write_table(block.rows)
    return path
