"""Parquet files as a source. Planning reads every footer and nothing else."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from dmlx.data.files import DataFile
from dmlx.data.hive import hive_columns
from dmlx.data.schemas import conform, unify, without_pandas_index
from dmlx.data.sources import Stream, offsets_of, overlaps
from dmlx.errors import DmlxError

_FOOTER_THREADS = 16
_BATCH_CELLS = 2**22
_WHOLE_CELLS = 2**23
_BUFFER_BYTES = 2**18  # of each column, so that a huge row group is never read whole


class _Segment(NamedTuple):
    """Consecutive rows of one file."""

    file: DataFile
    skip: int
    take: int
    hive: dict[str, pa.Scalar]


class ParquetSource:
    def __init__(self, files: Sequence[DataFile]) -> None:
        self.files = list(files)
        with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
            sizes, schemas = zip(*pool.map(_read_footer, files), strict=True)
        # An empty file's types are often guesses, so they count only where no file has rows.
        typed = [(file.path, schema) for file, size, schema in zip(files, sizes, schemas, strict=True) if size]
        stored, self._conflicts = unify(typed or [(files[0].path, schemas[0])])
        keys = hive_columns([file.relative for file in files])
        self._hive = {name: values for name, values in keys.items() if name not in stored.names}
        self.schema = pa.schema([*stored, *((name, values.type) for name, values in self._hive.items())])
        self._offsets = offsets_of(sizes)
        self.n_rows = int(self._offsets[-1])

    def fingerprint(self) -> str:
        """A digest of the files' names within the table, sizes and footers. It changes if any is rewritten."""
        with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
            return hashlib.sha256(b"".join(pool.map(_footer_digest, self.files))).hexdigest()

    def place_of(self, column: str | None) -> str:
        return self.files[0].path

    def probe(self) -> Callable[[], object]:
        """A call to send to a worker. It raises a `RunError` unless the worker sees these very files."""
        return partial(_read_footer, self.files[0])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        names = set(schema.names)
        if conflicting := sorted(names & self._conflicts.keys()):
            raise DmlxError(self._conflicts[conflicting[0]])
        segments = [
            _Segment(self.files[at], skip, take, {key: self._hive[key][at] for key in self._hive if key in names})
            for at, skip, take in overlaps(self._offsets, start, stop)
        ]
        return _read_segments, (segments, schema)


@contextmanager
def _opened(file: DataFile) -> Iterator[pq.ParquetFile]:
    try:
        # Arrow's own files are read without the GIL.
        is_local = isinstance(file.filesystem, LocalFileSystem)
        with pa.OSFile(file.path) if is_local else file.filesystem.open(file.path, "rb") as handle:
            yield pq.ParquetFile(handle, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        if ".csv" in file.relative.lower():
            convert = f'dask.dataframe.read_csv({file.path!r}).to_parquet("converted/", write_index=False)'
            raise DmlxError(f"{file.path} is CSV, and dmlx reads Parquet. Convert it with: {convert}") from error
        raise DmlxError(f"Cannot read {file.path} as Parquet: {error}") from error


def _read_footer(file: DataFile) -> tuple[int, pa.Schema]:
    with _opened(file) as parquet:
        return sum(_row_group_sizes(parquet)), without_pandas_index(parquet.schema_arrow)


def _footer_digest(file: DataFile) -> bytes:
    with file.filesystem.open(file.path, "rb") as handle:
        size = handle.seek(-8, 2)  # a file ends with its footer's length and four magic bytes
        handle.seek(size - int.from_bytes(handle.read(4), "little"))
        return hashlib.sha256(f"{file.relative} {size} ".encode() + handle.read()).digest()


def _row_group_sizes(parquet: pq.ParquetFile) -> list[int]:
    return [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]


def _read_segments(segments: list[_Segment], schema: pa.Schema) -> Iterator[pa.Table]:
    for segment in segments:
        for rows in _read_stored(segment, [name for name in schema.names if name not in segment.hive]):
            for name, value in segment.hive.items():
                rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
            yield conform(rows, schema, segment.file.path)


def _batches(parquet: pq.ParquetFile, groups: list[int], columns: list[str]) -> Iterator[pa.RecordBatch]:
    batch_rows = min(65_536, max(1024, _BATCH_CELLS // len(columns)))
    medium = range(batch_rows, _WHOLE_CELLS // len(columns) + 1)
    for is_medium, alike in groupby(groups, lambda group: parquet.metadata.row_group(group).num_rows in medium):
        if not is_medium:
            yield from parquet.iter_batches(batch_rows, list(alike), columns, use_threads=False)
            continue
        # Batches keep every column's pages and dictionary open at once, which can outweigh the rows themselves.
        for group in alike:
            parts = [parquet.read_row_group(group, [name], use_threads=False).column(name) for name in columns]
            yield from pa.table(parts, columns).to_batches()


def _read_stored(segment: _Segment, columns: list[str]) -> Iterator[pa.RecordBatch]:
    if not columns:
        yield pa.record_batch([pa.nulls(segment.take)], [""])
        return
    with _opened(segment.file) as parquet:
        groups = list(overlaps(offsets_of(_row_group_sizes(parquet)), segment.skip, segment.skip + segment.take))
        skip, left = groups[0][1] if groups else 0, segment.take
        for batch in _batches(parquet, [group for group, _, _ in groups], columns):
            wanted = batch.slice(min(skip, batch.num_rows), left)
            skip, left = max(0, skip - batch.num_rows), left - wanted.num_rows
            if wanted.num_rows:
                yield wanted
            if not left:
                return
    raise DmlxError(f"{segment.file.path} has fewer rows than its footer had when the table was opened.")
