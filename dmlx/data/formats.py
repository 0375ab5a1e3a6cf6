"""Opening stored tables: Parquet, CSV, Delta and Iceberg. Every path that dmlx is given goes through `open_table`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dmlx.data.columns import holds
from dmlx.data.csv.doubts import warn_of_texts
from dmlx.data.csv.options import checked_options
from dmlx.data.csv.source import CsvSource
from dmlx.data.files import CSV_NAME, PathLike
from dmlx.data.lake.delta import delta_source
from dmlx.data.lake.source import library
from dmlx.data.lake.versions import TableVersion, checked_version
from dmlx.data.listing import find_files, table_format_of
from dmlx.data.memo import Memo
from dmlx.data.parquet.source import ParquetSource
from dmlx.data.samples import SAMPLE_PREFIX, sample_source
from dmlx.data.sources import Source
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, unknown

_LAKE_FORMATS = ("delta", "iceberg")
FORMATS = ("parquet", "csv", *_LAKE_FORMATS)
_LIBRARY_FORMATS = {("deltalake", "DeltaTable"): "delta", ("pyiceberg", "Table"): "iceberg"}
_CSV_TYPES = {"text": "VARCHAR", "numbers": "DOUBLE", "timestamps": "TIMESTAMP", "times of day": "TIME"}


def open_table(
    path: Any,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    version: TableVersion | None = None,
    storage_options: dict[str, Any] | None = None,
    default_options: Mapping[str, Any] | None = None,
) -> Table:
    """Open a path, a list of paths, or a table of deltalake or pyiceberg.

    Without a `format`, a table's log or the files' names tell it. `options` are for CSV, and `version` is for Delta and
    Iceberg. `default_options` stand in for `options`, but are ignored if the data is not CSV.
    """
    if format not in (None, *FORMATS):
        raise unknown("format", format, FORMATS)
    alone = path[0] if isinstance(path, list | tuple) and len(path) == 1 else path
    format = format or _lake_format(alone, storage_options)
    is_sample = isinstance(path, str) and path.startswith(SAMPLE_PREFIX) and format in (None, "parquet")
    files = [] if is_sample or format in _LAKE_FORMATS else find_files(path, storage_options, format)
    format = format or ("csv" if files and all(CSV_NAME.search(file.relative) for file in files) else "parquet")
    version = checked_version(version)
    if options and format != "csv":
        raise DmlxError(f"CSV options were given, but the data is read as {format}. If it is CSV, give that format.")
    if version is not None and format not in _LAKE_FORMATS:
        raise DmlxError(f"Only Delta and Iceberg tables have versions, and the data is read as {format}.")
    source: Source
    if is_sample:
        source = sample_source(path.removeprefix(SAMPLE_PREFIX))
    elif format == "parquet":
        source = ParquetSource(files)
    elif format == "csv":
        source = CsvSource(files, checked_options(options or default_options or {}))
        source.warn_of_empty_rows()
    elif isinstance(alone, list | tuple):
        raise DmlxError(f"A {format} table has one path, not a list of {len(path)}.")
    elif format == "delta":
        source = delta_source(alone, version, storage_options)
    else:
        library("pyiceberg", "Iceberg")
        from dmlx.data.lake.iceberg import iceberg_source

        source = iceberg_source(alone, version, storage_options)
    return Table.from_source(source)


def library_format(data: object) -> str | None:
    """Return the format of a table object of deltalake or pyiceberg, and None for anything else."""
    classes = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__)
    return next(filter(None, map(_LIBRARY_FORMATS.get, classes)), None)


def _lake_format(path: Any, storage_options: dict[str, Any] | None) -> str | None:
    """Return "delta" or "iceberg" if `path` is such a table."""
    if isinstance(path, str | os.PathLike) and not os.fspath(path).startswith(SAMPLE_PREFIX):
        return table_format_of(os.fspath(path), storage_options)
    return library_format(path)


def with_types(table: Table, types: Mapping[str, pa.DataType]) -> Table:
    """Return `table` with CSV columns read as the kind of values that `types` hold. See `with_kinds`."""
    return with_kinds(table, {name: holds(kind) for name, kind in types.items()})


def with_kinds(table: Table, kinds: Mapping[str, str | None]) -> Table:
    """Return `table` with its CSV columns read as `kinds` of values, such as "text", where they were read as others.

    A CSV file has no types, so a few rows of a column of codes can look like numbers. A model knows better. Other
    sources, and columns that a step of the table has already used, stay as they are.
    """
    source = table.plan.source
    steps = table.plan.steps
    if not isinstance(source, CsvSource) or any(step.per_source_batch is not None for step in steps):
        return table
    used = {name for step in steps for name in (*step.needs, *(step.makes.names if step.makes else ()))}
    types = {
        field.name: _CSV_TYPES[kind]
        for field in table.schema
        if (kind := kinds.get(field.name)) in _CSV_TYPES and kind != holds(field.type) and field.name not in used
    }
    if not types:
        return table
    try:
        retyped = source.with_types(types)
    except DmlxError as error:
        held = ", ".join(f"{name!r} held {kinds[name]}" for name in types if kinds[name] != "text")
        raise type(error)(f"{error} When the model was fitted, {held}." if held else str(error)) from None
    schema = pa.schema(retyped.schema.field(field.name) if field.name in types else field for field in table.schema)
    return Table(replace(table.plan, source=retyped), schema, Memo())


@fill_docstring()
def read_parquet(path: PathLike | Sequence[PathLike], *, storage_options: dict[str, Any] | None = None) -> Table:
    """Open Parquet files as a lazy table. Only their footers are read now.

    Folders named ``key=value`` become columns.

    Parameters
    ----------
    path : str, path-like or list of these
        A file, a folder, a glob or an fsspec URL. ``"sample:NAME"`` names a table that ships with dmlx.
    $storage_options

    Returns
    -------
    Table

    Examples
    --------
    >>> import dmlx
    >>> dmlx.as_table({"carrier": ["UA", "AA"], "distance": [1400, 733]}).to_parquet("trips")
    >>> dmlx.read_parquet("trips")
    Table(2 rows; carrier: string, distance: int64)
    """
    return open_table(path, "parquet", storage_options=storage_options)


@fill_docstring()
def read_csv(
    path: PathLike | Sequence[PathLike], *, storage_options: dict[str, Any] | None = None, **options: Any
) -> Table:
    """Open CSV or TSV files as a lazy table. DuckDB converts them to Parquet now, unless it has done so before.

    All the rows decide the columns' types. Codes with leading zeros, and dates that do not start with the year, stay
    text, and a warning names any column that seems to hold numbers or dates as text.

    The conversion is kept in the user's cache folder, or in the folder or URL in ``DMLX_CSV_DIR``, which a
    cluster's workers must be able to read if the table is large.

    Parameters
    ----------
    path : str, path-like or list of these
        A file, a folder, a glob or an fsspec URL. Files may be compressed, as ``.csv.gz`` is.
    $storage_options
    **options
        Options of DuckDB's ``read_csv``, for what it cannot know: ``skip``, ``header``, ``delim``,
        ``decimal_separator``, ``thousands``, ``dateformat``, ``timestampformat``, ``nullstr``, ``types`` and others.
        ``encoding`` is any that Python knows, such as ``"cp1252"``.

    Returns
    -------
    Table

    Examples
    --------
    >>> import dmlx, pathlib
    >>> _ = pathlib.Path("sales.csv").write_text("Sales in May\\nzip;price\\n01067;2,50\\n")
    >>> dmlx.read_csv("sales.csv", skip=1, decimal_separator=",").head()
         zip  price
    0  01067    2.5
    """
    table = open_table(path, "csv", options, storage_options=storage_options)
    warn_of_texts(table, table.columns)
    return table


@fill_docstring()
def read_delta(
    path: Any, *, version: TableVersion | None = None, storage_options: dict[str, Any] | None = None
) -> Table:
    """Open one snapshot of a Delta table as a lazy table. Later commits do not change it.

    This needs the ``delta`` extra, but not on the workers.

    Parameters
    ----------
    path : str, path-like or deltalake.DeltaTable
        The table's folder or URL.
    version : int, str or datetime, optional
        The number of a version, or a time for the version that was current then. By default, the latest.
    $storage_options

    Returns
    -------
    Table

    Examples
    --------
    >>> import deltalake, dmlx, pyarrow
    >>> deltalake.write_deltalake("orders", pyarrow.table({"price": [3, 40, 5]}))
    >>> _ = deltalake.DeltaTable("orders").delete("price > 10")
    >>> len(dmlx.read_delta("orders")), len(dmlx.read_delta("orders", version=0))
    (2, 3)
    """
    return open_table(path, "delta", version=version, storage_options=storage_options)


@fill_docstring()
def read_iceberg(
    path: Any, *, version: TableVersion | None = None, storage_options: dict[str, Any] | None = None
) -> Table:
    """Open one snapshot of an Iceberg table as a lazy table. Later commits do not change it.

    This needs the ``iceberg`` extra, but not on the workers.

    Parameters
    ----------
    path : str, path-like or pyiceberg.table.Table
        A table from a catalog, a metadata file, or the table's folder, of which the latest metadata file is read.
    version : int, str or datetime, optional
        A snapshot's id, a tag, a branch, or a time for the snapshot that was current then. By default, the latest.
    $storage_options

    Returns
    -------
    Table

    Examples
    --------
    >>> import dmlx, os, pyarrow
    >>> from pyiceberg.catalog import load_catalog
    >>> catalog = load_catalog("shop", type="in-memory", warehouse=os.path.abspath("warehouse"))
    >>> catalog.create_namespace("shop")
    >>> rows = pyarrow.table({"price": [3, 40, 5]})
    >>> catalog.create_table("shop.orders", rows.schema).append(rows)
    >>> dmlx.read_iceberg(catalog.load_table("shop.orders"))
    Table(3 rows; price: int64)
    """
    return open_table(path, "iceberg", version=version, storage_options=storage_options)
