"""Pieces: Arrow tables of consecutive rows whose size is bounded by bytes, however long the values are.

Rows stream from a source in pieces. Unlike the bounds of blocks, those of pieces may follow the files, so no result may
depend on them.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine
from dmlx.engine import tuning

T = TypeVar("T")

_PRIMITIVES = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 date32 date64 time32[s] time64[us] timestamp[s] duration[s]"
_FIXED_BYTES = {kind.id: kind.bit_width / 8 for kind in map(pa.type_for_alias, _PRIMITIVES.split())} | {pa.null().id: 0}
_LONG_TEXT_BYTES = 256
_GUESSED_VALUE_BYTES = 16  # of a text or a list
_MAX_UNDERESTIMATE = 16  # rows are not cached if they turn out to be more than this many times their estimated size

_recent_sizes = deque[tuple[pa.Schema, list[float | None]]](maxlen=4)


def fixed_bytes(kind: pa.DataType) -> float | None:
    """Return the size of each value of this type, or None if values can be of any length."""
    type_id = kind.id
    if type_id not in _FIXED_BYTES and isinstance(kind, pa.FixedSizeBinaryType):  # which decimals are too
        return kind.byte_width
    return _FIXED_BYTES.get(type_id)


def value_sizes(schema: pa.Schema, measured: dict[str, float]) -> list[float]:
    """Return the bytes of a value in each column. `measured` has those that are known of the texts and lists."""
    sizes = zip(schema.names, _fixed_sizes(schema), strict=True)
    return [max(_GUESSED_VALUE_BYTES, measured.get(name, 0)) if size is None else size for name, size in sizes]


def variable_columns(schema: pa.Schema) -> list[int]:
    """Return the positions of the columns whose values can be of any length."""
    return [position for position, size in enumerate(_fixed_sizes(schema)) if size is None]


def _fixed_sizes(schema: pa.Schema) -> list[float | None]:
    """Return `fixed_bytes` of each column. A job asks often, and Arrow compares schemas faster than it lists one."""
    for known, sizes in tuple(_recent_sizes):
        if known.equals(schema):
            return sizes
    sizes = list(map(fixed_bytes, schema.types))
    _recent_sizes.appendleft((schema, sizes))
    return sizes


def joined(tables: Iterable[pa.Table]) -> pa.Table:
    """Return one table of all the rows. Nothing is copied."""
    parts = list(tables)
    return parts[0] if len(parts) == 1 else pa.concat_tables(parts)


def sliced(rows: pa.Table, start: int, n_rows: int) -> pa.Table:
    """Return `n_rows` from `start` on. Unlike Arrow's slice, this costs nothing for each column if that is all rows."""
    return rows if start == 0 and n_rows >= rows.num_rows else rows.slice(start, n_rows)


def _cut(tables: Iterable[pa.Table], size: int) -> Iterator[tuple[int, pa.Table]]:
    """Yield the rows, cut after every `size` of them. Each part comes with the number of cuts before it."""
    n_before = 0
    for rows in tables:
        start = 0
        while start < rows.num_rows:
            number, n_filled = divmod(n_before + start, size)
            yield number, sliced(rows, start, size - n_filled)
            start += size - n_filled
        n_before += rows.num_rows


def gathered(tables: Iterable[pa.Table], size: int, max_bytes: float = math.inf) -> Iterator[tuple[int, pa.Table]]:
    """Yield the rows in tables of `size` rows, each with its number. Nothing is copied.

    A table whose texts and lists exceed `max_bytes` comes in several parts, which all have its number.
    """
    pending: list[pa.Table] = []
    n_rows = 0
    n_bytes = 0
    variable: list[int] | None = [] if max_bytes == math.inf else None
    for number, rows in _cut(tables, size):
        pending.append(rows)
        n_rows += rows.num_rows
        if n_rows % size:
            variable = variable_columns(rows.schema) if variable is None else variable
            n_bytes += rows.select(variable).nbytes if variable else 0
        if n_rows % size == 0 or n_bytes >= max_bytes:
            yield number, joined(pending)
            pending = []
            n_bytes = 0
    if pending:
        yield n_rows // size, joined(pending)


def fold_pieces(pieces: Iterable[pa.Table], chunk: Callable[..., T], combine: Callable[[T, T], T], *args: Any) -> T:
    """Return ``chunk(piece, *args)`` combined over all the pieces, in order."""
    return reduce(combine, (chunk(rows, *args) for rows in pieces))


def side_by_side(streams: Sequence[Iterable[pa.Table]]) -> Iterator[pa.Table]:
    """Yield the columns of several streams of the same rows together. The streams' tables may differ in length."""
    if len(streams) == 1:
        yield from streams[0]
        return
    iterators = [filter(len, stream) for stream in streams]
    heads: list[Any] = [next(iterator, None) for iterator in iterators]
    while all(head is not None for head in heads):
        # The order and the encoding of a stream's columns can change from one row group to the next.
        schema = pa.schema(field for head in heads for field in head.schema)
        n_rows = min(map(len, heads))
        columns = [column for head in heads for column in sliced(head, 0, n_rows).columns]
        yield pa.Table.from_arrays(columns, schema=schema)
        pairs = zip(heads, iterators, strict=True)
        heads = [head.slice(n_rows) if len(head) > n_rows else next(iterator, None) for head, iterator in pairs]


def cut_before_expansion(rows: pa.Table, variable: Sequence[str]) -> Iterator[pa.Table]:
    """Yield `rows` in parts that will fit a piece when the dictionaries among the columns `variable` are decoded."""
    encoded = [column for column in map(rows.column, variable) if pa.types.is_dictionary(column.type)]
    longest = [max((_lengths(chunk).max(initial=0) for chunk in column.chunks), default=0) for column in encoded]
    if rows.num_rows * sum(map(int, longest)) <= tuning.max_piece_bytes:
        yield rows
        return
    row_bytes = np.zeros(rows.num_rows, np.int64)
    for column in encoded:
        lengths = pa.chunked_array([pc.take(_lengths(chunk), chunk.indices) for chunk in column.chunks])
        row_bytes += lengths.fill_null(0).to_numpy()
    piece_of_row = np.cumsum(row_bytes) // tuning.max_piece_bytes
    _, starts, sizes = np.unique(piece_of_row, return_index=True, return_counts=True)
    yield from map(rows.slice, starts, sizes)


def _lengths(values: pa.DictionaryArray) -> np.ndarray:
    """Return the bytes of each entry of a dictionary."""
    entries = values.dictionary
    if (size := fixed_bytes(entries.type)) is not None:
        return np.full(len(entries), int(size), np.int32)
    if entries.type not in (pa.string(), pa.binary()):
        entries = entries.cast(pa.large_binary())
    return pc.binary_length(entries).to_numpy(zero_copy_only=False)


def long_texts(rows: pa.Table) -> list[str]:
    """Return the columns of text or bytes whose values are long on average."""
    texts = [field.name for field in rows.schema if field.type in (pa.string(), pa.binary())]
    return [name for name in texts if rows[name].nbytes >= _LONG_TEXT_BYTES * rows.num_rows]


def as_dictionaries(rows: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Return `rows` with each distinct value of `columns` stored once."""
    for name in columns:
        rows = rows.set_column(rows.schema.get_field_index(name), name, rows[name].dictionary_encode())
    return rows


def without_dictionaries(rows: pa.Table) -> pa.Table:
    """Undo `as_dictionaries`. Only some of a table's blocks may have dictionaries, so do this before joining them."""
    for position, kind in enumerate(rows.schema.types):
        if isinstance(kind, pa.DictionaryType):
            field = rows.field(position).with_type(kind.value_type)
            rows = rows.set_column(position, field, rows.column(position).cast(kind.value_type))
    return rows


def compacted(pieces: Iterable[pa.Table], columns: Sequence[str], max_bytes: float) -> pa.Table | None:
    """Return one table of the rows, with `columns` as dictionaries, or None if that exceeds `max_bytes`."""
    batches = (pa.Table.from_batches([batch]) for rows in pieces for batch in rows.to_batches())
    kept = _keep_within((as_dictionaries(rows, columns) for rows in batches), max_bytes)
    return None if kept is None else joined(kept.tables).unify_dictionaries()


@dataclass(frozen=True)
class KeptPieces:
    """The pieces of one cached partition. Their size is recorded, since Arrow visits every column to tell it."""

    tables: list[pa.Table]
    n_bytes: int

    def __sizeof__(self) -> int:
        return self.n_bytes


def cache_pieces(pieces: engine.Blocks, name: str, n_bytes: float, *, is_guess: bool) -> engine.Blocks | None:
    """Cache Arrow tables of about `n_bytes`, as one `KeptPieces` for each partition. Return None if they prove larger.

    A guess at the size of texts or lists can be far too low, since a file may store a repeated value only once.
    """
    if not is_guess:
        return engine.cache(pieces.by_partition(_keep_within, math.inf), name, n_bytes)
    margin = 2
    while margin < _MAX_UNDERESTIMATE and engine.fits_in_cache(4 * margin * n_bytes):
        margin *= 2
    max_bytes = max(tuning.min_chunk_bytes, margin * n_bytes / len(pieces.partitions))
    cached = engine.cache(pieces.by_partition(_keep_within, max_bytes), name, n_bytes)
    if cached.aggregate(engine.Reduction(name, _count_missing)):
        cached.release()
        return None
    return cached


def _keep_within(pieces: Iterable[pa.Table], max_bytes: float) -> KeptPieces | None:
    """Collect the pieces, which have one schema, or give up as soon as they exceed `max_bytes`."""
    tables: list[pa.Table] = []
    n_bytes = 0.0
    for rows in pieces:
        if not tables:
            sizes = [fixed_bytes(field.type) for field in rows.schema]
            row_bytes = sum(filter(None, sizes))
            variable = [position for position, size in enumerate(sizes) if size is None]
        tables.append(rows)
        n_bytes += rows.num_rows * row_bytes + rows.select(variable).nbytes
        if n_bytes > max_bytes:
            return None
    return KeptPieces(tables, int(n_bytes))


def _count_missing(kept: KeptPieces | None) -> int:
    return int(kept is None)


def kept_tables(produce: Callable[..., Iterable[KeptPieces]], args: tuple) -> list[pa.Table]:
    """Worker code: return the tables of a partition from `cache_pieces`."""
    [kept] = produce(*args)
    return kept.tables
