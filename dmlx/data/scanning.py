"""How a task reads its rows from Parquet files, in batches whose size does not follow the files' row groups."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dmlx.data.footers import Snapshot, byte_range, group_sizes, leaves_of, parquet_file, reopened
from dmlx.data.opening import OpenFile
from dmlx.data.pages import Pages, rotated
from dmlx.data.plan import recut, window
from dmlx.data.schemas import conform
from dmlx.data.sources import offsets_of, overlaps
from dmlx.errors import RunError

_BATCH_CELLS = 2**22
_WHOLE_CELLS = 2**23
_BUFFER_BYTES = 2**18  # of each column, so that a huge row group is never read whole
_DOWNLOAD_BYTES = 2**26  # of all columns together


class Segment(NamedTuple):
    """Consecutive rows of one file."""

    snapshot: Snapshot
    skip: int
    take: int
    keys: dict[str, pa.Scalar]  # the hive keys that the file does not store


def read_segments(
    segments: list[Segment], schema: pa.Schema, row_cells: int, pages: dict[str, Pages] | None
) -> Iterator[pa.Table]:
    """`pages` are those of the row group in which the first segment begins, if it begins far into it."""
    for segment in segments:
        columns = [name for name in schema.names if name not in segment.keys]
        for rows in _read_stored(segment, columns, row_cells, pages) if columns else _placeholder(segment.take):
            for name, value in segment.keys.items():
                rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
            yield conform(rows, schema, segment.snapshot.file)
        pages = None


def _placeholder(n_rows: int, size: int = 65_536) -> Iterator[pa.Table]:
    return (pa.table({"": pa.nulls(min(size, n_rows - start))}) for start in range(0, n_rows, size))


def _read_stored(
    segment: Segment, columns: list[str], row_cells: int, pages: dict[str, Pages] | None
) -> Iterator[pa.Table]:
    left = segment.take
    with reopened(segment.snapshot) as (handle, raw):
        for rows in _Scan(handle, raw, columns, row_cells).rows(segment.skip, segment.take, pages):
            handle.verify()
            left -= rows.num_rows
            yield rows
        if left:
            raise RunError(f"{handle.file} is damaged: it has fewer rows than its footer says.")


class _Scan:
    """Those of `columns` that one open file has."""

    def __init__(self, handle: OpenFile, raw: bytes, columns: list[str], row_cells: int) -> None:
        self.handle, self.raw = handle, raw
        remote_bytes = min(_DOWNLOAD_BYTES // 8, _DOWNLOAD_BYTES // len(columns))
        self.buffer_bytes = _BUFFER_BYTES if handle.file.is_local else max(_BUFFER_BYTES, remote_bytes)
        self.parquet = parquet_file(handle.handle, raw, self.buffer_bytes)
        leaves, self.sizes = leaves_of(self.parquet), group_sizes(self.parquet)
        self.columns = [name for name in columns if name in leaves]
        self.leaves = [leaf for name in self.columns for leaf in leaves[name]]
        self.batch_rows = min(65_536, max(1024, _BATCH_CELLS // row_cells))
        self.medium = range(self.batch_rows, _WHOLE_CELLS // row_cells + 1)

    def rows(self, skip: int, take: int, pages: dict[str, Pages] | None) -> Iterator[pa.Table]:
        if not self.columns:
            return _placeholder(take)
        (first, skip, first_take), *others = overlaps(offsets_of(self.sizes), skip, skip + take)
        later = [group for group, _, _ in others]
        if not pages:
            return window(self._groups([first, *later]), skip, take)
        return chain(
            self._from_pages(first, skip, first_take, pages), window(self._groups(later), 0, take - first_take)
        )

    def _groups(self, groups: list[int]) -> Iterator[pa.Table]:
        for fetched in [groups] if self.handle.file.is_local else self._downloads(groups):
            for is_medium, alike in groupby(fetched, lambda group: self.sizes[group] in self.medium):
                if is_medium:
                    yield from map(self._column_by_column, alike)
                else:
                    yield from self._batches(self.parquet, alike, self.columns)

    def _downloads(self, groups: list[int]) -> Iterator[list[int]]:
        """Runs of groups whose bytes have been fetched. A group too large for that is downloaded as it is read."""
        ranges = {
            group: [byte_range(chunks.column(leaf)) for leaf in self.leaves]
            for group, chunks in zip(groups, map(self.parquet.metadata.row_group, groups), strict=True)
        }
        sizes = {group: sum(stop - start for start, stop in own) for group, own in ranges.items()}
        while groups:
            count = max(1, int(offsets_of([sizes[group] for group in groups]).searchsorted(_DOWNLOAD_BYTES // 2)) - 1)
            run, groups = groups[:count], groups[count:]
            if sizes[run[0]] <= _DOWNLOAD_BYTES:
                self.handle.fetch(chain.from_iterable(ranges[group] for group in run))
            yield run

    def _batches(self, parquet: pq.ParquetFile, groups: Iterable[int], columns: list[str]) -> Iterator[pa.Table]:
        batches = parquet.iter_batches(self.batch_rows, list(groups), columns, use_threads=False)
        return (pa.Table.from_batches([batch]) for batch in batches)

    def _column_by_column(self, group: int) -> pa.Table:
        """Batches keep every column's pages and dictionary open at once, which can outweigh the rows themselves."""
        parts = [self.parquet.read_row_group(group, [name], use_threads=False).column(name) for name in self.columns]
        return pa.table(parts, self.columns)

    def _from_pages(self, group: int, skip: int, take: int, pages: dict[str, Pages]) -> Iterator[pa.Table]:
        """Each column's pages begin at other rows, so each is read by itself."""
        view, first_rows = rotated(self.handle, pages, skip)
        parquet = parquet_file(view, self.raw, self.buffer_bytes)
        streams = [
            recut(
                window(self._batches(parquet, [group], [name]), skip - first_rows.get(name, 0), take), self.batch_rows
            )
            for name in self.columns
        ]
        for parts in zip(*streams, strict=False):
            yield pa.table([part[name] for part, name in zip(parts, self.columns, strict=True)], self.columns)
