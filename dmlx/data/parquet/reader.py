"""Task code that reads rows from Parquet files, in batches whose size does not depend on the files' row groups."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dmlx.data.parquet.footers import (
    Snapshot,
    byte_range,
    group_sizes,
    int96_columns_of,
    leaves_of,
    parquet_file,
    reopened,
)
from dmlx.data.parquet.handles import OpenFile
from dmlx.data.parquet.pages import Pages, check_first_page, rotated
from dmlx.data.schemas import conform
from dmlx.data.sources import offsets_of, overlaps, recut, window
from dmlx.engine import tuning
from dmlx.errors import DmlxError, RunError


class FileSlice(NamedTuple):
    """Consecutive rows of one file."""

    snapshot: Snapshot
    skip: int
    take: int
    keys: dict[str, pa.Scalar]  # the hive keys that the file does not store


def read_file_slices(
    file_slices: list[FileSlice], schema: pa.Schema, row_cells: int, pages: dict[str, Pages] | None
) -> Iterator[pa.Table]:
    """Yield the rows of `file_slices`. `pages` are those of the first row group, if reading starts far into it."""
    in_nanoseconds = [field.name for field in schema if pa.types.is_timestamp(field.type) and field.type.unit == "ns"]
    for file_slice in file_slices:
        columns = [name for name in schema.names if name not in file_slice.keys]
        stored = _read_stored(file_slice, columns, row_cells, pages, in_nanoseconds)
        for rows in stored if columns else _placeholder(file_slice.take):
            for name, value in file_slice.keys.items():
                rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
            yield conform(rows, schema, file_slice.snapshot.file)
        pages = None


def _placeholder(n_rows: int, size: int = 65_536) -> Iterator[pa.Table]:
    return (pa.table({"": pa.nulls(min(size, n_rows - start))}) for start in range(0, n_rows, size))


def read_stored_columns(
    snapshot: Snapshot, columns: list[str], n_rows: int, int96_unit: str = "us"
) -> Iterator[pa.Table]:
    """Yield the first `n_rows` of one file's `columns`, in the file's own types."""
    with reopened(snapshot) as (handle, _):
        yield from _Scan(handle, columns, len(columns), int96_unit).rows(0, n_rows, None)
        handle.verify()


def _read_stored(
    file_slice: FileSlice, columns: list[str], row_cells: int, pages: dict[str, Pages] | None, in_nanoseconds: list[str]
) -> Iterator[pa.Table]:
    n_unread = file_slice.take
    with reopened(file_slice.snapshot) as (handle, _):
        scan = _Scan(handle, columns, row_cells)
        batches = scan.rows(file_slice.skip, file_slice.take, pages)
        int96 = [name for name in int96_columns_of(scan.parquet) if name in in_nanoseconds] if in_nanoseconds else []
        if int96:
            fine_batches = _Scan(handle, int96, row_cells, "ns").rows(file_slice.skip, file_slice.take, pages)
            pairs = zip(recut(batches, scan.batch_rows), recut(fine_batches, scan.batch_rows), strict=False)
            batches = (_with_nanoseconds(coarse, fine, handle.file) for coarse, fine in pairs)
        for rows in batches:
            handle.verify()
            n_unread -= rows.num_rows
            yield rows
        if n_unread:
            raise RunError(f"{handle.file} is damaged: it has fewer rows than its footer says.")


def _with_nanoseconds(coarse: pa.Table, fine: pa.Table, file: object) -> pa.Table:
    """Replace INT96 columns read as microseconds by the same read as nanoseconds, unless those have wrapped around."""
    for name in fine.column_names:
        microseconds = coarse[name].drop_null().cast(pa.int64()).to_numpy()
        if (fine[name].drop_null().cast(pa.int64()).to_numpy() // 1000 != microseconds).any():
            raise DmlxError(
                f"Column {name!r} holds nanoseconds, but in {file} also a time outside the years 1678 to 2261, and no "
                "type holds both. Write the column again as microseconds, or drop it."
            )
        coarse = coarse.set_column(coarse.schema.get_field_index(name), name, fine[name])
    return coarse


class _Scan:
    """A reader of those of `columns` that one open file has."""

    def __init__(self, handle: OpenFile, columns: list[str], row_cells: int, int96_unit: str = "us") -> None:
        self.handle = handle
        self.int96_unit = int96_unit
        remote_bytes = min(tuning.max_download_bytes // 8, tuning.max_download_bytes // len(columns))
        self.buffer_bytes = max(tuning.parquet_buffer_bytes, 0 if handle.file.is_local else remote_bytes)
        self.parquet = parquet_file(handle.handle, 0, int96_unit)
        leaves = leaves_of(self.parquet)
        self.sizes = group_sizes(self.parquet)
        self.columns = [name for name in columns if name in leaves]
        self.leaves = [leaf for name in self.columns for leaf in leaves[name]]
        self.batch_rows = min(65_536, max(1024, tuning.parquet_batch_cells // row_cells))
        # Row groups of these sizes are read whole, column by column. Smaller and larger ones are read in batches.
        self.medium = range(self.batch_rows, tuning.max_whole_row_group_cells // row_cells + 1)

    def rows(self, skip: int, take: int, pages: dict[str, Pages] | None) -> Iterator[pa.Table]:
        """Yield `take` rows after the first `skip`."""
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
                    consecutive = list(alike)
                    yield from self._batches(self._reader_of(consecutive), consecutive, self.columns)

    def _reader_of(self, groups: list[int]) -> pq.ParquetFile:
        """Return a reader that buffers, if some column of `groups` is too large to be read whole.

        That reader allocates whatever size a page's header gives, so a wrong offset in the footer could cost gigabytes.
        """
        chunks = self._chunks(groups)
        if all(chunk.total_compressed_size <= self.buffer_bytes for chunk in chunks):
            return self.parquet
        for chunk in chunks:
            check_first_page(self.handle, chunk)
        return parquet_file(self.handle.handle, self.buffer_bytes, self.int96_unit, self.parquet.metadata)

    def _chunks(self, groups: list[int]) -> list[pq.ColumnChunkMetaData]:
        return [group.column(leaf) for group in map(self.parquet.metadata.row_group, groups) for leaf in self.leaves]

    def _downloads(self, groups: list[int]) -> Iterator[list[int]]:
        """Yield lists of row groups whose bytes have been fetched. A group too large for that is downloaded as it is
        read.
        """
        ranges = {group: list(map(byte_range, self._chunks([group]))) for group in groups}
        sizes = {group: sum(stop - start for start, stop in group_ranges) for group, group_ranges in ranges.items()}
        while groups:
            offsets = offsets_of([sizes[group] for group in groups])
            count = max(1, int(offsets.searchsorted(tuning.max_download_bytes // 2)) - 1)
            fetched, groups = groups[:count], groups[count:]
            if sizes[fetched[0]] <= tuning.max_download_bytes:
                self.handle.fetch(chain.from_iterable(ranges[group] for group in fetched))
            yield fetched

    def _batches(self, parquet: pq.ParquetFile, groups: Iterable[int], columns: list[str]) -> Iterator[pa.Table]:
        batches = parquet.iter_batches(self.batch_rows, list(groups), columns, use_threads=False)
        return (pa.Table.from_batches([batch]) for batch in batches)

    def _column_by_column(self, group: int) -> pa.Table:
        """Batches keep every column's pages and dictionary open at once, which can outweigh the rows themselves."""
        reader = self._reader_of([group])
        parts = [reader.read_row_group(group, [name], use_threads=False).column(name) for name in self.columns]
        return pa.table(parts, self.columns)

    def _from_pages(self, group: int, skip: int, take: int, pages: dict[str, Pages]) -> Iterator[pa.Table]:
        """Yield rows from the middle of a row group. Each column's pages begin at other rows, so each is read by
        itself.
        """
        for chunk in self._chunks([group]):
            check_first_page(self.handle, chunk)
        view, first_rows = rotated(self.handle, pages, skip)
        parquet = parquet_file(view, self.buffer_bytes, self.int96_unit, self.parquet.metadata)
        streams = []
        for name in self.columns:
            batches = self._batches(parquet, [group], [name])
            streams.append(recut(window(batches, skip - first_rows.get(name, 0), take), self.batch_rows))
        for parts in zip(*streams, strict=False):
            yield pa.table([part[name] for part, name in zip(parts, self.columns, strict=True)], self.columns)
