"""What a Parquet file's footer says."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dmlx.data.files import CSV_NAME, DataFile, Version, concurrently
from dmlx.data.parquet.handles import OpenFile, changed, opened, version_of
from dmlx.data.parquet.hive import keys_in
from dmlx.data.pieces import variable_columns
from dmlx.data.schemas import categorical_names, with_categorical, without_pandas_index
from dmlx.errors import DmlxError

_MAGIC = b"PAR1"
_TAIL_BYTES = 2**16  # most footers are in here, and Arrow reads as much
_SMALL_FOOTER_BYTES = 2**21
_MAX_REMEMBERED_BYTES = 2**25  # of a footer that stays parsed, which makes it about ten times larger
_VALUE_BYTES = {"BOOLEAN": 0, "INT64": 8, "DOUBLE": 8, "INT96": 8}  # other types take at least 4 bytes


class Snapshot(NamedTuple):
    """A file as it was when its table was opened."""

    file: DataFile
    version: Version
    digest: bytes  # of the footer, which tells apart two files of one size and time


class Footer(NamedTuple):
    """What planning needs to know of one file."""

    snapshot: Snapshot
    group_sizes: tuple[int, ...]
    schema: pa.Schema
    variable_bytes: dict[str, int]  # roughly the decoded size of each text or list column
    codec: str  # of the first column
    true_keys: frozenset[str]  # the hive keys that the file also stores, with its folder's value in every row
    int96_columns: tuple[str, ...]  # the columns stored as INT96 that may hold nanoseconds


class ColumnSummary(NamedTuple):
    """What a file's statistics say of one column."""

    is_blank: bool  # whether it has not a single value, which makes its type a guess
    bounds: tuple[int | Decimal, int | Decimal] | None  # of integers and decimals, if the writer recorded them


def read_footers(files: Sequence[DataFile]) -> list[Footer]:
    """Read all the footers concurrently. Files of no bytes are left out: Hive writes one for a task without rows."""
    latest = [_FileSchema(None, pa.schema([]), set(), pa.schema([]), {}, ())]

    def read(file: DataFile) -> Footer | None:
        version = file.listed or version_of(file)
        if not version.size:
            return None
        with opened(file, version) as handle:
            raw = raw_footer(handle)
            if file.is_local:  # elsewhere this costs a request, and so waits until rows are read
                handle.verify()
            reader = parse_footer(raw).reader()
            metadata = reader.metadata
            # Most files are like the one before. Sharing its schema saves time and memory.
            file_schema = latest[0] = _file_schema_of(reader, latest[0])
            _check_row_counts(file, metadata)
        groups = list(_groups_with_rows(metadata))
        variable_bytes = {
            name: sum(decoded_bytes(group.column(leaf)) for group in groups for leaf in leaves)
            for name, leaves in file_schema.variable_leaves.items()
        }
        codec = groups[0].column(0).compression if groups and metadata.num_columns else "UNCOMPRESSED"
        snapshot = Snapshot(file, version, _digest(raw))
        true_keys = _true_keys(file, reader, file_schema.schema)
        # Spark's times are whole microseconds.
        int96_columns = () if file_schema.int96_columns and b"org.apache.spark." in raw else file_schema.int96_columns
        sizes = group_sizes(metadata)
        return Footer(snapshot, sizes, file_schema.schema, variable_bytes, codec, true_keys, int96_columns)

    footers = list(filter(None, concurrently(read, files, files[0].is_local)))
    if not footers:
        raise DmlxError(f"{files[0]} is empty: it has no bytes, and no other file gives the table's columns.")
    return footers


class _FileSchema(NamedTuple):
    """All that follows from a file's schema."""

    physical: pq.ParquetSchema | None
    stored: pa.Schema
    categorical: set[str]
    schema: pa.Schema
    variable_leaves: dict[str, list[int]]  # of the texts and lists
    int96_columns: tuple[str, ...]


def _file_schema_of(reader: pq.ParquetReader, previous: _FileSchema) -> _FileSchema:
    stored = reader.schema_arrow
    physical = reader.metadata.schema
    # pandas' metadata is slow to parse. A column is categorical if any file says so, so the others need not be asked.
    may_have_categories = b'"categorical"' in (stored.metadata or {}).get(b"pandas", b"")
    is_alike = previous.physical is not None and stored.equals(previous.stored) and physical == previous.physical
    categorical = categorical_names(stored) if may_have_categories or not is_alike else previous.categorical
    if is_alike and categorical == previous.categorical:
        return previous
    schema = without_pandas_index(with_categorical(stored, categorical))
    variable = [stored.field(position).name for position in variable_columns(stored)]
    leaves = leaves_of(reader) if variable else {}
    variable_leaves = {name: leaves.get(name, []) for name in variable}
    has_times = any(isinstance(field.type, pa.TimestampType) for field in stored)
    int96_columns = int96_columns_of(reader) if has_times else []
    visible_int96 = tuple(name for name in int96_columns if schema.get_field_index(name) >= 0)
    return _FileSchema(physical, stored, categorical, schema, variable_leaves, visible_int96)


def int96_columns_of(reader: pq.ParquetReader) -> list[str]:
    """Return the columns that are stored in the INT96 timestamp format, but not those inside lists and structs."""
    physical = reader.metadata.schema
    leaves = (physical.column(leaf) for leaf, path in enumerate(reader.column_paths) if len(path) == 1)
    return [leaf.name for leaf in leaves if leaf.physical_type == "INT96" and not leaf.max_repetition_level]


def _check_row_counts(file: DataFile, metadata: pq.FileMetaData) -> None:
    """Compare each row group's length with its first column's. A wrong one would drop rows, or plan for billions."""
    if not metadata.num_columns:
        return
    is_repeated = metadata.schema.column(0).max_repetition_level > 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        n_values = group.column(0).num_values
        if not (0 <= group.num_rows <= n_values if is_repeated else 0 <= group.num_rows == n_values):
            raise DmlxError(f"{file} is damaged: its footer gives {group.num_rows:,} rows for {n_values:,} values.")


@contextmanager
def reopened(snapshot: Snapshot) -> Iterator[tuple[OpenFile, "ParsedFooter"]]:
    """Open the file again, and give it with its footer. A footer that has changed is an error."""
    with opened(snapshot.file, snapshot.version) as handle:
        raw = raw_footer(handle)
        if _digest(raw) != snapshot.digest:
            raise changed(snapshot.file)
        yield handle, parse_footer(raw)


def raw_footer(handle: OpenFile) -> bytes:
    """Return the footer's bytes, and the eight that end the file: the footer's length and the magic number."""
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
    if CSV_NAME.search(file.relative):
        return DmlxError(f"{file} is CSV, not Parquet. Read it with dmlx.read_csv, or name only files of one kind.")
    return DmlxError(f"{file} is not a Parquet file. Move it, or choose the others with a glob such as *.parquet.")


class ParsedFooter:
    """A footer's metadata, and where each column is in it."""

    def __init__(self, raw: bytes) -> None:
        self.metadata = parquet_reader(pa.BufferReader(_MAGIC + raw), None).metadata

    def reader(self) -> pq.ParquetReader:
        """Return a reader that tells the schema, but has no rows to read."""
        return parquet_reader(pa.BufferReader(b""), self.metadata)

    @cached_property
    def leaves(self) -> dict[str, list[int]]:
        """The result of `leaves_of`."""
        return leaves_of(self.reader())


_remembered_small = lru_cache(maxsize=4)(ParsedFooter)
_remembered_large = lru_cache(maxsize=1)(ParsedFooter)


def parse_footer(raw: bytes) -> ParsedFooter:
    """Return a raw footer's content. The latest are remembered, since each task of each pass needs them again."""
    if len(raw) > _MAX_REMEMBERED_BYTES:
        return ParsedFooter(raw)
    return _remembered_small(raw) if len(raw) <= _SMALL_FOOTER_BYTES else _remembered_large(raw)


def parquet_reader(
    source: Any,
    metadata: pq.FileMetaData | None,
    buffer_bytes: int = 0,
    int96_unit: str = "us",
    dictionaries: Sequence[int] = (),
) -> pq.ParquetReader:
    """Open a file so that page checksums are verified. The leaves in `dictionaries` stay dictionary-encoded.

    As nanoseconds, INT96 times outside 1678-2261 wrap around.
    """
    reader = pq.ParquetReader()
    reader.open(
        source,
        metadata=metadata,
        read_dictionary=dictionaries or None,
        buffer_size=buffer_bytes,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
    )
    return reader


def group_sizes(metadata: pq.FileMetaData) -> tuple[int, ...]:
    """Return the number of rows in each row group."""
    return tuple(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))


def leaves_of(reader: pq.ParquetReader) -> dict[str, list[int]]:
    """Return the numbers of the stored columns behind each of the table's. Only a nested column has several."""
    leaves: dict[str, list[int]] = {}
    for leaf, path in enumerate(reader.column_paths):
        leaves.setdefault(path[0], []).append(leaf)
    return leaves


def decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Return roughly a column chunk's size in memory. A text is larger if the file stores a repeated value once."""
    return max(chunk.total_uncompressed_size, chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 4))


def byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Return where a column chunk starts and stops in its file."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def summarize_columns(snapshot: Snapshot, names: Collection[str]) -> dict[str, ColumnSummary]:
    """Return a summary of each of `names` that the file stores, unless it is nested."""
    with reopened(snapshot) as (_, footer):
        schema = footer.reader().schema_arrow
    return {
        name: _summary(list(_statistics(footer.metadata, leaves[0])), schema.field(name).type)
        for name, leaves in footer.leaves.items()
        if name in names and schema.get_field_index(name) >= 0 and not pa.types.is_nested(schema.field(name).type)
    }


def _summary(groups: list[pq.Statistics | None], kind: pa.DataType) -> ColumnSummary:
    filled = [group for group in groups if not (group and group.has_null_count and not group.num_values)]
    recorded = [group for group in filled if group and group.has_min_max]
    if filled and len(recorded) == len(filled) and (pa.types.is_integer(kind) or pa.types.is_decimal(kind)):
        return ColumnSummary(False, (min(group.min for group in recorded), max(group.max for group in recorded)))
    return ColumnSummary(not filled, None)


def _groups_with_rows(metadata: pq.FileMetaData) -> Iterator[pq.RowGroupMetaData]:
    return (group for group in map(metadata.row_group, range(metadata.num_row_groups)) if group.num_rows)


def _statistics(metadata: pq.FileMetaData, leaf: int) -> Iterator[pq.Statistics | None]:
    return (group.column(leaf).statistics for group in _groups_with_rows(metadata))


def _true_keys(file: DataFile, reader: pq.ParquetReader, schema: pa.Schema) -> frozenset[str]:
    """Return the hive keys that the file also stores, where its statistics show the folder's value in every row."""

    def is_only(text: str | None, statistics: pq.Statistics | None) -> bool:
        if not (statistics and statistics.has_min_max and statistics.has_null_count) or statistics.null_count:
            return False
        low = statistics.min
        spelt = str(low).lower() if isinstance(low, bool) else str(low)
        return type(low) in (bool, int, str, date) and low == statistics.max and spelt == text

    stored = {name: text for name, text in keys_in(file.relative).items() if schema.get_field_index(name) >= 0}
    leaves = leaves_of(reader) if stored else {}
    return frozenset(
        name
        for name, text in stored.items()
        if all(is_only(text, group) for group in _statistics(reader.metadata, leaves[name][0]))
    )
