"""What a Parquet file's footer says."""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dmlx.data.files import DataFile, Version, concurrently
from dmlx.data.hive import keys_in
from dmlx.data.opening import OpenFile, changed, opened, version_of
from dmlx.data.schemas import without_pandas_index
from dmlx.errors import DmlxError

_MAGIC = b"PAR1"
_TAIL_BYTES = 2**16  # most footers are in here, and Arrow reads as much
_DELIMITED = re.compile(r"\.([ct])sv(\.\w+)?$", re.I)


class Snapshot(NamedTuple):
    """A file as it was when its table was opened."""

    file: DataFile
    version: Version
    digest: bytes  # of the footer, which tells apart two files of one size and time


class Footer(NamedTuple):
    snapshot: Snapshot
    group_sizes: tuple[int, ...]
    schema: pa.Schema
    row_cells: int  # values in a row, those inside lists included
    true_keys: frozenset[str]  # the hive keys that the file also stores, with its folder's value in every row


def read_footers(files: Sequence[DataFile]) -> list[Footer]:
    """Files of no bytes are left out: Hive writes one for a task that had no rows."""
    latest: list[tuple[pa.Schema, pa.Schema, bool]] = [(pa.schema([]), pa.schema([]), False)]

    def read(file: DataFile) -> Footer | None:
        if not (version := file.listed or version_of(file)).size:
            return None
        with opened(file, version) as handle:
            raw = raw_footer(handle)
            if file.is_local:  # elsewhere this costs a request, and so waits until rows are read
                handle.verify()
            parquet = parquet_file(pa.BufferReader(_MAGIC + raw), raw)
            # Most files are like the one before. Sharing its schema saves time and memory.
            if not (stored := parquet.schema_arrow).equals((known := latest[0])[0]):
                known = latest[0] = stored, without_pandas_index(stored), any(map(pa.types.is_nested, stored.types))
        _, schema, is_nested = known
        row_cells = _row_cells(parquet) if is_nested else len(schema)
        snapshot = Snapshot(file, version, _digest(raw))
        return Footer(snapshot, group_sizes(parquet), schema, row_cells, _true_keys(file, parquet, schema))

    if not (footers := list(filter(None, concurrently(read, files, files[0].is_local)))):
        raise DmlxError(f"{files[0]} is empty: it has no bytes, and no other file gives the table's columns.")
    return footers


@contextmanager
def reopened(snapshot: Snapshot) -> Iterator[tuple[OpenFile, bytes]]:
    """The file and its footer, if that is still the same."""
    with opened(snapshot.file, snapshot.version) as handle:
        if _digest(raw := raw_footer(handle)) != snapshot.digest:
            raise changed(snapshot.file)
        yield handle, raw


def raw_footer(handle: OpenFile) -> bytes:
    """With the eight bytes that end a file: the footer's length, and the format's mark."""
    size = handle.version.size
    handle.fetch([(max(0, size - _TAIL_BYTES), size)])
    end = handle.read(max(0, size - 8), size)
    start = size - 8 - int.from_bytes(end[:4], "little")
    if end[4:] != _MAGIC or start < len(_MAGIC):
        raise _not_parquet(handle.file, handle.read(0, min(size, len(_MAGIC))))
    handle.fetch([(max(0, min(start, size - _TAIL_BYTES)), size)])
    return handle.read(start, size)


def _digest(raw: bytes) -> bytes:
    return hashlib.sha256(raw).digest()[:16]


def _not_parquet(file: DataFile, start: bytes) -> DmlxError:
    if start == _MAGIC:
        return DmlxError(f"{file} is truncated, or is still being written: it starts as Parquet, but has no footer.")
    if start == b"PARE":
        return DmlxError(f"{file} is encrypted Parquet, which dmlx does not read.")
    if delimited := _DELIMITED.search(file.relative):
        tabs = ', sep="\\t"' if delimited[1].lower() == "t" else ""
        whole = ", blocksize=None" if delimited[2] else ""
        convert = f'dd.read_csv({str(file)!r}{tabs}{whole}).to_parquet("converted/", write_index=False)'
        return DmlxError(
            f"{file} is CSV, and dmlx reads Parquet. To convert it: import dask.dataframe as dd; {convert}"
        )
    return DmlxError(f"{file} is not a Parquet file. Move it, or choose the others with a glob such as *.parquet.")


def parquet_file(source: Any, raw: bytes, buffer_bytes: int = 0) -> pq.ParquetFile:
    # Spark's INT96 holds microseconds. As nanoseconds, a date such as 9999-12-31 would wrap around without a word.
    unit = "us" if b"org.apache.spark." in raw else None
    return pq.ParquetFile(source, buffer_size=buffer_bytes, pre_buffer=False, coerce_int96_timestamp_unit=unit)


def group_sizes(parquet: pq.ParquetFile) -> tuple[int, ...]:
    metadata = parquet.metadata
    return tuple(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))


def leaves_of(parquet: pq.ParquetFile) -> dict[str, list[int]]:
    """The numbers of the stored columns that make up each of the table's. Only a nested column has several."""
    leaves: dict[str, list[int]] = {}
    for leaf, path in enumerate(parquet.reader.column_paths):
        leaves.setdefault(path[0], []).append(leaf)
    return leaves


def byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def blank_columns(snapshot: Snapshot, names: Collection[str]) -> set[str]:
    """Those of `names` that the file stores without a single value. Their types are guesses."""
    with reopened(snapshot) as (_, raw):
        parquet = parquet_file(pa.BufferReader(_MAGIC + raw), raw)
    return {
        name
        for name, own in leaves_of(parquet).items()
        if name in names
        and not pa.types.is_nested(parquet.schema_arrow.field(name).type)
        and all(found and found.has_null_count and not found.num_values for found in _statistics(parquet, own[0]))
    }


def _groups_with_rows(parquet: pq.ParquetFile) -> Iterator[pq.RowGroupMetaData]:
    return (group for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)) if group.num_rows)


def _statistics(parquet: pq.ParquetFile, leaf: int) -> Iterator[pq.Statistics | None]:
    return (group.column(leaf).statistics for group in _groups_with_rows(parquet))


def _row_cells(parquet: pq.ParquetFile) -> int:
    if (group := next(_groups_with_rows(parquet), None)) is None:
        return 0
    return sum(group.column(leaf).num_values for leaf in range(group.num_columns)) // group.num_rows


def _true_keys(file: DataFile, parquet: pq.ParquetFile, schema: pa.Schema) -> frozenset[str]:
    def is_only(text: str | None, found: pq.Statistics | None) -> bool:
        if not (found and found.has_min_max and found.has_null_count) or found.null_count:
            return False
        low = found.min
        spelt = str(low).lower() if isinstance(low, bool) else str(low)
        return type(low) in (bool, int, str, date) and low == found.max and spelt == text

    stored = {name: text for name, text in keys_in(file.relative).items() if schema.get_field_index(name) >= 0}
    leaves = leaves_of(parquet) if stored else {}
    return frozenset(
        name for name, text in stored.items() if all(is_only(text, s) for s in _statistics(parquet, leaves[name][0]))
    )
