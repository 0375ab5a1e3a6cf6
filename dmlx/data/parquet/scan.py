"""Decoding the row groups of one open file in bounded memory.

Arrow keeps a dictionary and a page of every column that it is reading, which takes up to a few megabytes a column. So a
narrow table is streamed with all its columns open, and a wide one is read a window of rows at a time, with one group of
columns open at a time.

A footer gives the stored size of a text, which is far below its decoded size if values repeat. A text that is stored as
a dictionary is therefore read as one, for the caller to decode. Other long texts and lists are streamed by themselves,
in batches that start small and then follow the size of the batch before.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dmlx.data.parquet.footers import ParsedFooter, byte_range, decoded_bytes, group_sizes, parquet_reader
from dmlx.data.parquet.handles import OpenFile
from dmlx.data.parquet.pages import Pages, check_first_page, is_worth_seeking, pages_in, rotated
from dmlx.data.pieces import side_by_side
from dmlx.data.sources import offsets_of, overlaps
from dmlx.engine import tuning

_GROUP_COLUMNS = 64  # that are decoded by one call, at most
_OPEN_COLUMN_COPIES = 3  # An open column holds its stored bytes, its dictionary and a decompressed page ...
_MAX_PAGE_BYTES = 2**20  # ... each of which writers keep to about this size.
_MAX_INDEX_BYTES = 3  # for a row of a text that is stored as a dictionary alone
_HEADER_BYTES = 256
_WORST_CASE_PIECES = 8
_FIRST_BATCH_ROWS = 64
_BATCH_GROWTH = 8
_MAX_BATCH_ROWS = 65_536
_MAX_MEASURED_BATCH_ROWS = 16_384  # this bounds the harm if values suddenly become long
_EXPANDING_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}


class _Span(NamedTuple):
    """Consecutive row groups that are read together, and what their footer says about the columns."""

    groups: list[int]
    n_rows: int
    column_bytes: dict[str, float]  # decoded, but for dictionaries
    dictionaries: list[int]  # the leaves to read as dictionaries
    unbounded: set[str]  # the columns whose batches must be measured


class Scan:
    """A reader of some columns of one open file.

    `widths` has the bytes of a value of each column to read, or None for a text or a list. Columns that the file lacks
    are left out. Rows of up to `whole_bytes` are decoded in one table, and more may be streamed.
    """

    def __init__(
        self,
        handle: OpenFile,
        footer: ParsedFooter,
        widths: dict[str, float | None],
        whole_bytes: float,
        int96_unit: str = "us",
    ) -> None:
        self.handle = handle
        self.footer = footer
        self.metadata = footer.metadata
        self.whole_bytes = whole_bytes
        self.int96_unit = int96_unit
        self.reader = parquet_reader(handle.handle, self.metadata, int96_unit=int96_unit)
        self.leaves = footer.leaves
        self.widths = {name: width for name, width in widths.items() if name in self.leaves}
        self.variable = [name for name, width in self.widths.items() if width is None]
        self.sizes = group_sizes(self.metadata)

    def rows(self, skip: int, take: int, pages: dict[str, Pages] | None = None) -> Iterator[pa.Table]:
        """Yield `take` rows after the first `skip`. `pages` are those of the first row group, if they are known."""
        parts = list(overlaps(offsets_of(self.sizes), skip, skip + take))
        skip = parts[0][1] if parts else 0
        for groups in self._consecutive([group for group, _, _ in parts], is_first_alone=bool(pages)):
            span = self._span_of(groups)
            n_rows = min(take, span.n_rows - skip)
            self._download(groups)
            yield from self._span_rows(span, skip, n_rows, pages)
            take -= n_rows
            skip = 0
            pages = None

    def _consecutive(self, groups: list[int], is_first_alone: bool) -> Iterator[list[int]]:
        """Yield lists of row groups: a large one by itself, and small ones together up to the size of a piece."""
        max_bytes = self.whole_bytes if self.handle.file.is_local else tuning.max_download_bytes // 2
        fixed_width = sum(filter(None, self.widths.values()))
        pending: list[int] = []
        n_bytes = np.inf if is_first_alone else 0
        for group in groups:
            size = fixed_width * self.sizes[group] + sum(map(decoded_bytes, self._chunks([group], self.variable)))
            if pending and n_bytes + size > max_bytes:
                yield pending
                pending = []
                n_bytes = 0
            pending.append(group)
            n_bytes += size
        if pending:
            yield pending

    def _chunks(self, groups: Sequence[int], columns: Sequence[str]) -> list[pq.ColumnChunkMetaData]:
        leaves = [leaf for name in columns for leaf in self.leaves[name]]
        return [group.column(leaf) for group in map(self.metadata.row_group, groups) for leaf in leaves]

    def _download(self, groups: list[int]) -> None:
        """Fetch the bytes of remote row groups at once. Groups too large for that are downloaded as they are read."""
        if not self.handle.file.is_local:
            ranges = list(map(byte_range, self._chunks(groups, list(self.widths))))
            if sum(stop - start for start, stop in ranges) <= tuning.max_download_bytes:
                self.handle.fetch(ranges)

    def _span_of(self, groups: list[int]) -> _Span:
        span = _Span(groups, sum(self.sizes[group] for group in groups), {}, [], set())
        # A text needs no care if even the worst case, a dictionary of one long value, stays within this share.
        harmless_bytes = _WORST_CASE_PIECES * tuning.max_piece_bytes / max(1, len(self.variable))
        for name, width in self.widths.items():
            if width is not None:
                span.column_bytes[name] = width * span.n_rows
                continue
            chunks = self._chunks(groups, [name])
            span.column_bytes[name] = sum(map(decoded_bytes, chunks))
            if span.column_bytes[name] > self.whole_bytes:
                span.unbounded.add(name)
            elif any(map(_can_expand, chunks)):
                if not all(map(_is_all_dictionary, chunks)):
                    span.unbounded.add(name)
                elif sum(map(_largest_expansion, chunks)) <= harmless_bytes:
                    continue
                elif self._is_flat_text(name):
                    span.dictionaries.extend(self.leaves[name])
                else:
                    span.unbounded.add(name)
        return span

    def _is_flat_text(self, name: str) -> bool:
        leaf = self.metadata.schema.column(self.leaves[name][0])
        return leaf.path == name and not leaf.max_repetition_level and leaf.logical_type.type in ("STRING", "NONE")

    def _span_rows(self, span: _Span, skip: int, take: int, pages: dict[str, Pages] | None) -> Iterator[pa.Table]:
        bounded = [name for name in self.widths if name not in span.unbounded]
        unbounded = [name for name in self.widths if name in span.unbounded]
        streams = [self._bounded_rows(span, bounded, skip, take, pages)] if bounded else []
        if unbounded:
            streams.append(side_by_side(self._streams(span, [unbounded], skip, take, pages, is_whole=False)))
        return side_by_side(streams)

    def _bounded_rows(
        self, span: _Span, columns: list[str], skip: int, take: int, pages: dict[str, Pages] | None
    ) -> Iterator[pa.Table]:
        """Yield columns whose size the footer tells, in whichever way takes less memory: streamed, or in windows."""
        column_bytes = np.array([span.column_bytes[name] for name in columns])
        row_bytes = max(1, column_bytes.sum() / span.n_rows)
        open_bytes = _OPEN_COLUMN_COPIES * np.minimum(column_bytes, _MAX_PAGE_BYTES).sum()
        if take * row_bytes > self.whole_bytes and open_bytes < min(take * row_bytes, tuning.max_window_bytes):
            yield from side_by_side(self._streams(span, [columns], skip, take, pages, is_whole=False))
            return
        group_size = int(np.clip(tuning.max_piece_bytes // 4 // max(1, column_bytes.mean()), 1, _GROUP_COLUMNS))
        column_groups = [columns[start : start + group_size] for start in range(0, len(columns), group_size)]
        window_rows = max(1, int(max(self.whole_bytes, tuning.max_window_bytes) / row_bytes))
        for start in range(skip, skip + take, window_rows):
            n_rows = min(window_rows, skip + take - start)
            if not pages and len(span.groups) == 1 and is_worth_seeking(start, n_rows, row_bytes, len(columns)):
                pages = pages_in(self.handle, self.footer, span.groups[0], columns)
            # Each group of columns is read to the window's end, and closed, before the next is opened.
            streams = self._streams(span, column_groups, start, n_rows, pages, is_whole=True)
            yield from side_by_side([list(stream) for stream in streams])

    def _streams(
        self,
        span: _Span,
        column_groups: list[list[str]],
        skip: int,
        take: int,
        pages: dict[str, Pages] | None,
        is_whole: bool,
    ) -> list[Iterator[pa.Table]]:
        """Return a stream of the rows for each group of columns. With `is_whole`, each tries to give one table."""
        columns = list(chain.from_iterable(column_groups))
        source = self.handle.handle
        first_rows: dict[str, int] = {}
        if pages:
            source, first_rows = rotated(self.handle, pages, skip)
            column_groups = [[name] for name in columns]  # since each column's pages begin at other rows
        buffer_bytes = 0 if is_whole and not pages and 2 * take >= span.n_rows else self._buffer_bytes(span, columns)
        reader = self.reader
        if pages or buffer_bytes or span.dictionaries or not is_whole:
            reader = parquet_reader(source, self.metadata, buffer_bytes, self.int96_unit, span.dictionaries)
        row_bytes = sum(span.column_bytes[name] for name in columns) / span.n_rows
        batch_rows = take if is_whole else min(_MAX_BATCH_ROWS, _rows_in_a_piece(row_bytes))
        is_measured = columns[0] in span.unbounded
        streams = []
        for names in column_groups:
            leaves = [leaf for name in names for leaf in self.leaves[name]]
            n_skipped = skip - first_rows.get(names[0], 0)
            streams.append(_batches(reader, span.groups, leaves, n_skipped, take, batch_rows, is_measured))
        return streams

    def _buffer_bytes(self, span: _Span, columns: list[str]) -> int:
        """Return how much of each column to read at a time, or 0 if all the columns are small enough to read whole.

        A reader that buffers allocates whatever size a page's header gives, so a wrong offset in the footer could cost
        gigabytes. The offsets are therefore checked first.
        """
        remote_bytes = tuning.max_download_bytes // max(8, len(columns))
        buffer_bytes = max(tuning.parquet_buffer_bytes, 0 if self.handle.file.is_local else remote_bytes)
        chunks = self._chunks(span.groups, columns)
        if all(chunk.total_compressed_size <= buffer_bytes for chunk in chunks):
            return 0
        for chunk in chunks:
            check_first_page(self.handle, chunk)
        return buffer_bytes


def _can_expand(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether a chunk's decoded size may be far above what its footer suggests."""
    return chunk.physical_type == "BYTE_ARRAY" and not _EXPANDING_ENCODINGS.isdisjoint(chunk.encodings)


def _data_page_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return byte_range(chunk)[1] - chunk.data_page_offset


def _is_all_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether the data pages are small enough to hold only indices. Writers give up a dictionary that grows."""
    max_bytes = _MAX_INDEX_BYTES * chunk.num_values + _HEADER_BYTES
    return "DELTA_BYTE_ARRAY" not in chunk.encodings and _data_page_bytes(chunk) <= max_bytes


def _largest_expansion(chunk: pq.ColumnChunkMetaData) -> int:
    """Return the decoded size of a chunk if each value were as long as its whole dictionary."""
    has_offset = chunk.has_dictionary_page and chunk.dictionary_page_offset  # some writers count it as a data page
    return chunk.num_values * (chunk.total_uncompressed_size - (_data_page_bytes(chunk) if has_offset else 0))


def _rows_in_a_piece(row_bytes: float) -> int:
    """Return a power of two, so that batches line up with blocks and a block's column is seldom copied together."""
    return 1 << (max(1, int(tuning.max_piece_bytes // 2 / max(1, row_bytes))).bit_length() - 1)


def _batches(
    reader: pq.ParquetReader,
    groups: list[int],
    leaves: list[int],
    skip: int,
    take: int,
    batch_rows: int,
    is_measured: bool,
) -> Iterator[pa.Table]:
    """Yield `take` rows after the first `skip`, at most `batch_rows` at a time. No later row is decoded."""
    size = min(batch_rows, _FIRST_BATCH_ROWS) if is_measured else batch_rows
    batches = reader.iter_batches(min(size, skip or take), groups, leaves, use_threads=False)
    for batch in batches:
        n_skipped = min(skip, batch.num_rows)
        skip -= n_skipped
        if n_skipped < batch.num_rows:
            kept = batch.slice(n_skipped, take) if n_skipped or batch.num_rows > take else batch
            take -= kept.num_rows
            yield pa.Table.from_batches([kept])
        if not take:
            return
        if is_measured and batch.num_rows:
            fitting = _rows_in_a_piece(batch.nbytes / batch.num_rows)
            size = min(fitting, batch_rows, _BATCH_GROWTH * size, _MAX_MEASURED_BATCH_ROWS)
        reader.set_batch_size(min(size, skip or take))
