"""Blocks leaving dmlx: as pandas, as Dask collections, and as Parquet."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dmlx import engine
from dmlx.data.files import (
    DataFile,
    PathLike,
    concurrently,
    details_of,
    is_data,
    locate,
    make_folder,
    refuse_table_formats,
    storage_errors,
)
from dmlx.data.plan import Block, block_rows, recut
from dmlx.data.schemas import is_utf8
from dmlx.data.sources import Source
from dmlx.engine.graph import export
from dmlx.errors import OutputExistsError, RunError

if TYPE_CHECKING:
    from dmlx.data.table import Table

_SUMMARIES = ("_metadata", "_common_metadata")  # other readers would look in vain for the files that these list
_ZONED_YEARS = range(2, 9999)  # Python cannot put a time in a zone beyond these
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


def printable(rows: pa.Table) -> pa.Table:
    """What pandas would fail to show: text that is not UTF-8 becomes bytes, and a far time in a zone plain UTC."""
    for at, column in enumerate(rows.columns):
        if pa.types.is_string(column.type) and not is_utf8(column):
            rows = rows.set_column(at, rows.field(at).name, column.cast(pa.binary()))
        elif getattr(column.type, "tz", None):
            plain = column.cast(pa.timestamp(column.type.unit))
            years = plain.drop_null().to_numpy().astype("datetime64[Y]").astype(np.int64) + 1970
            if not all(year in _ZONED_YEARS for year in np.unique(years).tolist()):
                rows = rows.set_column(at, rows.field(at).name, plain)
    return rows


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


def to_parquet(table: "Table", path: PathLike, overwrite: bool, options: dict[str, Any] | None) -> None:
    """Workers write into a hidden folder inside `path`. Old files go, and new ones appear, only once all is written."""
    filesystem, folder = locate(path, options)
    with storage_errors("write to", path, filesystem):
        old_files = _files_to_replace(filesystem, folder, path, overwrite)
        is_new, staging = not filesystem.exists(folder), f"{folder}/.writing-{uuid.uuid4().hex}"
        try:
            make_folder(filesystem, staging)
            target = DataFile(filesystem, staging, "")
            nodes = table.pieces(table.columns).per_run(
                "table-write", _write, table.plan.piece_rows, table.schema, target
            )
            _publish(filesystem, engine.compute(nodes), old_files, folder, path)
            is_new = False
        finally:
            with suppress(RunError), storage_errors("tidy", path, filesystem):
                _remove_staging(filesystem, staging)
                if is_new:
                    filesystem.rmdir(folder)


def _publish(filesystem: Any, written: list[tuple[str, int]], old_files: list[str], folder: str, url: PathLike) -> None:
    """`written` has each new file and its number of rows. A table of no rows keeps one file, for its columns."""
    new_files = [file for file, n_rows in written if n_rows] or [written[0][0]]
    filesystem.invalidate_cache()
    if not set(filesystem.find(new_files[0].rpartition("/")[0])).issuperset(new_files):
        raise RunError(f"The workers and this process do not see the same {url}. Write to shared storage.")
    digits = max(5, len(str(len(new_files))))
    concurrently(filesystem.rm_file, old_files)
    concurrently(lambda n: filesystem.mv(new_files[n], f"{folder}/part-{n:0{digits}}.parquet"), range(len(new_files)))


def check_target(path: PathLike, overwrite: bool, reading: Source) -> None:
    """Refuse early what `to_parquet` would refuse, and also to replace the files of `reading` by other columns."""
    filesystem, folder = locate(path)
    with storage_errors("write to", path, filesystem):
        old_files = _files_to_replace(filesystem, folder, path, overwrite)
    inputs = {os.path.realpath(file.path) for file in getattr(reading, "files", ())}
    if inputs & set(map(os.path.realpath, old_files)):
        raise OutputExistsError(f"Refusing to overwrite {path}: the input data is there.")


def _remove_staging(filesystem: Any, staging: str) -> None:
    filesystem.invalidate_cache()
    for file in filesystem.find(staging):
        filesystem.rm_file(file)
    filesystem.rmdir(staging)


def _files_to_replace(filesystem: Any, folder: str, url: PathLike, overwrite: bool) -> list[str]:
    if (details := details_of(filesystem, folder)) is None:
        return []
    if details["type"] == "file":
        raise OutputExistsError(f"{url} is a file, but a table is written as a folder of files.")
    found = {file: file.removeprefix(f"{folder}/") for file in filesystem.find(folder) if not file.endswith("/")}
    files = {file: name for file, name in found.items() if "/.writing-" not in f"/{name}"}
    if files and not overwrite:
        raise OutputExistsError(f"{url} is not empty. Choose another folder, or ask to overwrite it.")
    refuse_table_formats(url, list(files.values()))
    if other := [name for name in files.values() if is_data(name) and not name.endswith(".parquet")]:
        raise OutputExistsError(f"Refusing to overwrite {url}: {other[0]} is not a Parquet file.")
    return [file for file, name in files.items() if is_data(name) or name in _SUMMARIES]


def _write(pieces: Iterable[pa.Table], group_rows: int, schema: pa.Schema, folder: DataFile) -> tuple[str, int]:
    # A task that is run again never shares a file with its first attempt.
    path, filesystem, n_rows = f"{folder.path}/{uuid.uuid4().hex}.parquet", folder.filesystem, 0
    with (
        storage_errors("write to", folder, filesystem),
        filesystem.open(path, "wb") as handle,
        pq.ParquetWriter(handle, schema) as writer,
    ):
        for rows in recut(pieces, group_rows):
            writer.write_table(rows)
            n_rows += rows.num_rows
    return path, n_rows
