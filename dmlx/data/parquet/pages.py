"""Starting to read in the middle of a row group.

Arrow decodes a row group from its first row, so the tasks that share a huge one would together do quadratic work. But a
column's bytes are a dictionary and then pages, each of which decodes by itself. One task finds where the pages start.
The others show Arrow a file in which each column's pages are rotated, so that the page with their first row leads.
Sizes and counts stay the same, so the footer holds for that file too.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dmlx.data.files import concurrently
from dmlx.data.parquet.footers import Snapshot, byte_range, leaves_of, parquet_file, reopened
from dmlx.data.parquet.handles import OpenFile, View
from dmlx.data.parquet.thrift import Cursor

# Field numbers in the format's FileMetaData, RowGroup, ColumnChunk, OffsetIndex and PageLocation ...
_GROUPS, _CHUNKS, _INDEX_START, _INDEX_SIZE, _LOCATIONS, _OFFSET, _FIRST_ROW = 4, 1, 4, 5, 1, 1, 3
# ... and in PageHeader and its two kinds of data page.
_PLAIN_SIZE, _STORED_SIZE, _PAGE_V1, _PAGE_V2, _N_VALUES, _V1_LEVEL_ENCODING, _V2_LEVEL_SIZE = 2, 3, 5, 8, 1, 4, 6
_CHECKSUM = 4
_RUN_LENGTH_ENCODING = 3
_HEADER_BYTES = 256
_MOST_HEADER_BYTES = 2**24  # as in Arrow
_UNCOUNTED_BYTES = 100  # old versions of parquet-mr left a dictionary's header out of a column's size
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD")


class Pages(NamedTuple):
    """The data pages of one column of one row group that begin with a new row."""

    first_rows: np.ndarray  # int64 (pages,), ascending from 0
    offsets: np.ndarray  # int64 (pages,), in the file
    end: int


def find_pages(snapshot: Snapshot, group: int, columns: Sequence[str]) -> dict[str, Pages]:
    """Structs, maps and lists of lists are left out, and are then read from the group's first row."""
    with reopened(snapshot) as (handle, raw):
        parquet = parquet_file(handle.handle)
        chunks, leaves = parquet.metadata.row_group(group), leaves_of(parquet)
        single = {name: leaves[name][0] for name in columns if len(leaves.get(name, ())) == 1}
        is_indexed = any(chunks.column(leaf).has_offset_index for leaf in single.values())
        entries = Cursor(raw).struct()[_GROUPS][group][_CHUNKS] if is_indexed else []

        def pages_of(leaf: int) -> Pages | None:
            chunk, depth = chunks.column(leaf), parquet.schema.column(leaf).max_repetition_level
            starts = list(_listed(handle, entries[leaf]) if chunk.has_offset_index else _walked(handle, chunk, depth))
            first_rows, offsets = np.array(starts, np.int64).reshape(-1, 2).T
            return Pages(first_rows, offsets, byte_range(chunk)[1]) if starts else None

        found = concurrently(pages_of, list(single.values()), snapshot.file.is_local)
        handle.verify()
    return {name: pages for name, pages in zip(single, found, strict=True) if pages}


def check_first_page(handle: OpenFile, chunk: pq.ColumnChunkMetaData) -> None:
    """Raise an `OSError` unless a page begins where the footer says that `chunk` does."""
    if chunk.num_values:
        _header_at(handle, *byte_range(chunk))


def _listed(handle: OpenFile, chunk: dict[int, Any]) -> Iterator[tuple[int, int]]:
    index = Cursor(handle.read(chunk[_INDEX_START], chunk[_INDEX_START] + chunk[_INDEX_SIZE])).struct()
    return ((page[_FIRST_ROW], page[_OFFSET]) for page in index[_LOCATIONS])


def _walked(handle: OpenFile, chunk: pq.ColumnChunkMetaData, depth: int) -> Iterator[tuple[int, int]]:
    """(first row, offset), from header to header. A list's header counts elements, so its page must be read too."""
    if depth > 1 or (depth and chunk.compression not in _CODECS):
        return
    (offset, end), row = byte_range(chunk), 0
    while offset < end:
        header, body = _header_at(handle, offset, end)
        if page := header.get(_PAGE_V1) or header.get(_PAGE_V2):
            begins_row, n_rows = True, page[_N_VALUES]
            if depth and _PAGE_V1 in header and page[_V1_LEVEL_ENCODING] != _RUN_LENGTH_ENCODING:
                return
            if depth:
                begins_row, n_rows = _count_rows(_repetition_levels(handle, header, body, chunk.compression), n_rows)
            if begins_row:
                yield row, offset
            row += n_rows
        offset = body + header[_STORED_SIZE]


def _header_at(handle: OpenFile, offset: int, end: int, size: int = _HEADER_BYTES) -> tuple[dict[int, Any], int]:
    """A page's header, and where its body starts."""
    if not 0 <= offset < end <= handle.version.size:
        raise OSError("its footer is damaged: a column lies outside the file")
    cursor = Cursor(handle.read(offset, min(end, offset + size)))
    try:
        header = cursor.struct()
    except (IndexError, RecursionError):
        if offset + size < end and size < _MOST_HEADER_BYTES:
            return _header_at(handle, offset, end, 16 * size)
        header = {}
    if not isinstance(stored := header.get(_STORED_SIZE), int) or not 0 <= stored <= end - offset + _UNCOUNTED_BYTES:
        raise OSError(f"the page at byte {offset:,} is damaged")
    return header, offset + cursor.position


def _repetition_levels(handle: OpenFile, header: dict[int, Any], body: int, codec: str) -> bytes:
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
    """Whether the first value begins a row, and how many do. Those have level 0, in runs of one value or of bits."""
    cursor, begins_row, n_rows = Cursor(levels), False, 0
    while n_values:
        is_first = not cursor.position
        length, is_packed = divmod(cursor.varint(), 2)
        bits = int.from_bytes(cursor.take(length if is_packed else 1), "little")
        length = min(n_values, 8 * length if is_packed else length)
        n_rows += length - ((bits & ((1 << length) - 1)).bit_count() if is_packed else bits * length)
        begins_row, n_values = begins_row or (is_first and not bits & 1), n_values - length
    return begins_row, n_rows


def rotated(handle: OpenFile, pages: dict[str, Pages], row: int) -> tuple[View, dict[str, int]]:
    """The file with each column's page that holds `row` in front, and the row with which each column now begins."""
    first_rows, shifts = {}, [(0, 0)]  # from this offset on, bytes come from so much further on
    for name, own in sorted(pages.items(), key=lambda entry: entry[1].end):
        page = int(np.searchsorted(own.first_rows, row, "right")) - 1
        start, cut, first_rows[name] = int(own.offsets[0]), int(own.offsets[page]), int(own.first_rows[page])
        shifts += [(start, cut - start), (start + own.end - cut, cut - own.end), (own.end, 0)]
    edges = [*(edge for edge, _ in shifts), handle.version.size]

    def read(start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            at = bisect_right(edges, start) - 1
            end, shift = min(stop, edges[at + 1]), shifts[at][1]
            parts.append(handle.read(start + shift, end + shift))
            start = end
        return b"".join(parts)

    return View(read, handle.version.size), first_rows
