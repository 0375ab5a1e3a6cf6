"""Reading that starts in the middle of a row group.

Arrow decodes a row group from its first row, so the tasks that share a huge one would together do quadratic work. But a
column chunk is a dictionary followed by pages, each of which can be decoded by itself. So one task finds where the
pages start (`find_pages`). Every other task shows Arrow a virtual file in which each column's pages are rotated, so
that the page with the task's first row comes first (`rotated`). Sizes and counts do not change, so the footer stays
valid.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dmlx.data.files import concurrently
from dmlx.data.parquet.footers import (
    ParsedFooter,
    Snapshot,
    byte_range,
    raw_footer,
    reopened,
)
from dmlx.data.parquet.handles import OpenFile, View
from dmlx.data.parquet.thrift import Cursor
from dmlx.engine import tuning

# Field numbers of the structs in the format's parquet.thrift.
_GROUPS = 4  # FileMetaData.row_groups
_CHUNKS = 1  # RowGroup.columns
_INDEX_START = 4  # ColumnChunk.offset_index_offset
_INDEX_SIZE = 5  # ColumnChunk.offset_index_length
_LOCATIONS = 1  # OffsetIndex.page_locations
_OFFSET = 1  # PageLocation.offset
_FIRST_ROW = 3  # PageLocation.first_row_index
_PLAIN_SIZE = 2  # PageHeader.uncompressed_page_size
_STORED_SIZE = 3  # PageHeader.compressed_page_size
_CHECKSUM = 4  # PageHeader.crc
_PAGE_V1 = 5  # PageHeader.data_page_header
_PAGE_V2 = 8  # PageHeader.data_page_header_v2
_N_VALUES = 1  # num_values, in both kinds of data page header
_V1_LEVEL_ENCODING = 4  # DataPageHeader.repetition_level_encoding
_V2_LEVEL_SIZE = 6  # DataPageHeaderV2.repetition_levels_byte_length

_RUN_LENGTH_ENCODING = 3
_HEADER_BYTES = 256  # the first guess at a page header's size
_MAX_HEADER_BYTES = 2**24  # as in Arrow
_UNCOUNTED_BYTES = 100  # old versions of parquet-mr left a dictionary's header out of a column's size
_PAGE_SEARCH_COLUMNS = 128  # beyond this many, the search for pages grows with the columns as decoding does
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD")


class Pages(NamedTuple):
    """The data pages of one column of one row group that begin with a new row."""

    first_rows: np.ndarray  # int64 (pages,), ascending from 0
    offsets: np.ndarray  # int64 (pages,), in the file
    end: int  # the offset after the last page


def is_worth_seeking(skip: int, take: int, row_bytes: float, n_columns: int) -> bool:
    """Return whether to find a row group's pages, instead of decoding and dropping its first `skip` rows."""
    skipped_bytes = skip * row_bytes * min(1, _PAGE_SEARCH_COLUMNS / n_columns)
    return skip > 2 * take and skipped_bytes > tuning.max_skipped_bytes


def find_pages(snapshot: Snapshot, group: int, columns: Sequence[str]) -> dict[str, Pages]:
    """Open a file, and return its `pages_in`."""
    with reopened(snapshot) as (handle, footer):
        pages = pages_in(handle, footer, group, columns)
        handle.verify()
    return pages


def pages_in(handle: OpenFile, footer: ParsedFooter, group: int, columns: Sequence[str]) -> dict[str, Pages]:
    """Return the pages of `columns` in one row group.

    Structs, maps and lists of lists may be left out. They are then read from the group's first row.
    """
    metadata = footer.metadata
    chunks = metadata.row_group(group)
    leaves = footer.leaves
    leaf_by_name = {name: leaves[name][0] for name in columns if len(leaves.get(name, ())) == 1}
    is_indexed = any(chunks.column(leaf).has_offset_index for leaf in leaf_by_name.values())
    entries = Cursor(raw_footer(handle)).struct()[_GROUPS][group][_CHUNKS] if is_indexed else []

    def pages_of(leaf: int) -> Pages | None:
        chunk = chunks.column(leaf)
        if chunk.has_offset_index:
            starts = list(_starts_from_index(handle, entries[leaf]))
        else:
            starts = list(_starts_from_headers(handle, chunk, metadata.schema.column(leaf).max_repetition_level))
        first_rows, offsets = np.array(starts, np.int64).reshape(-1, 2).T
        return Pages(first_rows, offsets, byte_range(chunk)[1]) if starts else None

    results = concurrently(pages_of, list(leaf_by_name.values()), handle.file.is_local)
    return {name: pages for name, pages in zip(leaf_by_name, results, strict=True) if pages}


def check_first_page(handle: OpenFile, chunk: pq.ColumnChunkMetaData) -> None:
    """Raise an `OSError` unless a page begins where the footer says that `chunk` does."""
    if chunk.num_values:
        _header_at(handle, *byte_range(chunk))


def _starts_from_index(handle: OpenFile, chunk: dict[int, Any]) -> Iterator[tuple[int, int]]:
    """Return the first row and the offset of each page, from the file's page index."""
    index = Cursor(handle.read(chunk[_INDEX_START], chunk[_INDEX_START] + chunk[_INDEX_SIZE])).struct()
    return ((page[_FIRST_ROW], page[_OFFSET]) for page in index[_LOCATIONS])


def _starts_from_headers(handle: OpenFile, chunk: pq.ColumnChunkMetaData, depth: int) -> Iterator[tuple[int, int]]:
    """Yield the first row and the offset of each page, by going from one page header to the next.

    `depth` is 1 for a list. Its headers count elements and not rows, so its pages must be read too.
    """
    if depth > 1 or (depth and chunk.compression not in _CODECS):
        return
    offset, end = byte_range(chunk)
    row = 0
    while offset < end:
        header, body = _header_at(handle, offset, end)
        if page := header.get(_PAGE_V1) or header.get(_PAGE_V2):
            if not depth:
                begins_row, n_rows = True, page[_N_VALUES]
            elif _PAGE_V1 in header and page[_V1_LEVEL_ENCODING] != _RUN_LENGTH_ENCODING:
                return
            else:
                levels = _repetition_levels(handle, header, body, chunk.compression)
                begins_row, n_rows = _count_rows(levels, page[_N_VALUES])
            if begins_row:
                yield row, offset
            row += n_rows
        offset = body + header[_STORED_SIZE]


def _header_at(handle: OpenFile, offset: int, end: int, size: int = _HEADER_BYTES) -> tuple[dict[int, Any], int]:
    """Return the header of the page at `offset`, and the offset of the page's body."""
    if not 0 <= offset < end <= handle.version.size:
        raise OSError("its footer is damaged: a column lies outside the file")
    cursor = Cursor(handle.read(offset, min(end, offset + size)))
    try:
        header = cursor.struct()
    except (IndexError, RecursionError):
        if offset + size < end and size < _MAX_HEADER_BYTES:
            return _header_at(handle, offset, end, 16 * size)
        header = {}
    stored = header.get(_STORED_SIZE)
    if not isinstance(stored, int) or not 0 <= stored <= end - offset + _UNCOUNTED_BYTES:
        raise OSError(f"the page at byte {offset:,} is damaged")
    return header, offset + cursor.position


def _repetition_levels(handle: OpenFile, header: dict[int, Any], body: int, codec: str) -> bytes:
    """Return the encoded repetition levels of a page, which say where each of its lists begins."""
    if _PAGE_V2 in header and _CHECKSUM not in header:
        return handle.read(body, body + header[_PAGE_V2][_V2_LEVEL_SIZE])
    page = handle.read(body, body + header[_STORED_SIZE])
    # Rows that were miscounted here would shift the rows of the tasks that start at later, sound pages.
    if _CHECKSUM in header and zlib.crc32(page) != header[_CHECKSUM] % 2**32:
        raise OSError(f"the page at byte {body:,} fails its checksum")
    if _PAGE_V2 in header:
        return page[: header[_PAGE_V2][_V2_LEVEL_SIZE]]
    if codec != "UNCOMPRESSED":
        page = pa.decompress(page, header[_PLAIN_SIZE], codec, asbytes=True)
    return page[4 : 4 + int.from_bytes(page[:4], "little")]


def _count_rows(levels: bytes, n_values: int) -> tuple[bool, int]:
    """Return whether a page's first value begins a row, and how many of its values do.

    A value begins a row if its repetition level is 0. The levels are in Parquet's hybrid of run lengths and packed
    bits.
    """
    cursor = Cursor(levels)
    begins_row = False
    n_rows = 0
    while n_values:
        is_first = not cursor.position
        length, is_packed = divmod(cursor.varint(), 2)
        if is_packed:  # `length` bytes, with one bit for each value
            bits = int.from_bytes(cursor.take(length), "little")
            length = min(n_values, 8 * length)
            n_ones = (bits & ((1 << length) - 1)).bit_count()
        else:  # one level, repeated `length` times
            bits = int.from_bytes(cursor.take(1), "little")
            length = min(n_values, length)
            n_ones = bits * length
        if is_first:
            begins_row = not bits & 1
        n_rows += length - n_ones
        n_values -= length
    return begins_row, n_rows


def rotated(handle: OpenFile, pages: dict[str, Pages], row: int) -> tuple[View, dict[str, int]]:
    """Return a view of the file in which each column starts at the page that contains `row`, and those pages' first
    rows.
    """
    first_rows = {}
    shifts = [(0, 0)]  # (offset, shift): from this offset on, virtual byte i is the file's byte i + shift
    for name, column in sorted(pages.items(), key=lambda entry: entry[1].end):
        page = int(np.searchsorted(column.first_rows, row, "right")) - 1
        first_rows[name] = int(column.first_rows[page])
        start = int(column.offsets[0])
        cut = int(column.offsets[page])
        # The bytes [cut, end) come first, and then [start, cut). What follows the column stays in place.
        shifts += [(start, cut - start), (start + column.end - cut, cut - column.end), (column.end, 0)]
    edges = [*(edge for edge, _ in shifts), handle.version.size]

    def read(start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            section = bisect_right(edges, start) - 1
            end = min(stop, edges[section + 1])
            _, shift = shifts[section]
            parts.append(handle.read(start + shift, end + shift))
            start = end
        return b"".join(parts)

    return View(read, handle.version.size), first_rows
