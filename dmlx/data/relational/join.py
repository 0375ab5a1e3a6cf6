"""`Table.join`. Each left row looks its key up among the right rows, as `dmlx.data.relational.buckets` describes.
`dmlx.data.relational.hashing` says why that is not a SQL join.

A join with repeated right keys is reduced to one without. Each left row is repeated once for each of its matches, and
copy i of it is joined with the right row that is number i among those with its key. So no task holds a whole key.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx import engine, rules
from dmlx.data.memo import Deferred
from dmlx.data.pieces import fixed_bytes, joined
from dmlx.data.plan import CachedSource, read_rows
from dmlx.data.relational.aggregate import aggregate
from dmlx.data.relational.buckets import (
    Side,
    match_count,
    with_found_columns,
    with_lineage,
    without_missing,
)
from dmlx.data.relational.calls import unused_prefix
from dmlx.data.relational.hashing import KeyIndex
from dmlx.data.relational.history import join_history
from dmlx.data.relational.keys import KeyNames, Keys, joined_names, matching_keys
from dmlx.data.sources import DeferredSource, Names, Source, Stream, offsets_of, overlaps
from dmlx.data.table import Table
from dmlx.engine import tuning
from dmlx.errors import DmlxError, ParameterError

_HOW = rules.one_of("left", "inner", "semi", "anti")
_EARLY_CHECK_ROWS = 256  # of each part, so that a hot right key is refused before its rows fill the memory


def join(
    left: Table, right: Table, keys: KeyNames, how: str, allow_repeats: bool, suffix: str, indicator: str | None
) -> Table:
    """Return what `Table.join` does."""
    _HOW.check("how", how)
    rules.BOOLEAN.check("allow_repeats", allow_repeats)
    if not keys.left:
        raise ParameterError("Name the join's keys, with on, or with left_on and right_on.", "on")
    matching_keys(left, right, keys)
    if how in ("semi", "anti"):
        right = aggregate(right, keys.right, {})
    names = joined_names(left.columns, [name for name in right.columns if name not in keys.right], suffix)
    columns = [*left.columns, *names.values()]
    if indicator is not None and (not isinstance(indicator, str) or indicator in columns):
        raise ParameterError(f"indicator must be the name of a new column, not {indicator!r}.", "indicator")
    prefix = unused_prefix([*columns, *right.columns, indicator or ""])
    is_matched = f"{prefix}matched" if indicator is None else indicator
    if allow_repeats and how in ("left", "inner"):
        result, matches = _with_all_matches(left, right, keys, names, is_matched, prefix)
    else:
        result = matches = _with_match(left, right, keys, names, is_matched)
    result = with_lineage(result, joins=[match_count("join", keys.left, matches, is_matched)])
    if how != "left":
        result = result.keep_rows(_equals, [is_matched], how != "anti")
    return result.select(columns if indicator is None else [*columns, indicator])


def _equals(rows: pa.Table, value: bool) -> pa.ChunkedArray:
    return rows.column(0) if value else pc.invert(rows.column(0))


def _with_match(left: Table, right: Table, keys: KeyNames, names: dict[str, str], is_matched: str) -> Table:
    """Return `left` with the right columns `names` of each row's only match, and a column that says if it has one."""
    left_keys, right_keys = matching_keys(left, right, keys)
    fields = [right.schema.field(name).with_name(new_name).with_nullable(True) for name, new_name in names.items()]
    return with_found_columns(
        Side(left, keys.left, partial(_convert, left_keys, [])),
        Side(right, [*keys.right, *names], partial(_convert_right, right_keys, list(names))),
        left_keys.encoded_names,
        partial(_UniqueRows, right_keys),
        pa.schema([*fields, (is_matched, pa.bool_())]),
    )


def _convert(keys: Keys, columns: list[str], rows: pa.Table) -> pa.Table:
    return pa.table(keys.encode(rows) | {f"value{position}": rows[name] for position, name in enumerate(columns)})


def _convert_right(keys: Keys, columns: list[str], rows: pa.Table) -> pa.Table:
    return without_missing(_convert(keys, columns, rows), keys.encoded_names)


class _UniqueRows:
    """Right rows with an index of their keys. A repeated key is refused."""

    def __init__(self, keys: Keys, parts: Iterator[pa.Table], budget: engine.Budget) -> None:
        self._keys = keys
        received = []
        for rows in parts:
            self._index_of(rows.slice(0, _EARLY_CHECK_ROWS))
            received.append(rows)
        rows = joined(received)
        self._index = self._index_of(rows)
        self._values = rows.drop_columns(keys.encoded_names).combine_chunks()

    def _index_of(self, rows: pa.Table) -> KeyIndex:
        index = KeyIndex(rows.select(self._keys.encoded_names))
        if index.first_repeat >= 0:
            raise DmlxError(
                f"The right table has several rows with {self._keys.describe(rows.slice(index.first_repeat, 1))}, so "
                "the join would repeat left rows. Aggregate that table first, or set allow_repeats to true."
            )
        return index

    def lookup(self, rows: pa.Table, positions: Sequence[int]) -> list[Any]:
        """The new columns are the right table's, and then one that says whether there was a match."""
        matches = self._index.find(rows.select(self._keys.encoded_names))
        bits = pa.py_buffer(np.packbits(matches >= 0, bitorder="little"))
        is_matched = pa.Array.from_buffers(pa.bool_(), len(rows), [None, bits])
        columns = self._values.columns
        return [
            _matched_values(columns[position], matches, is_matched) if position < len(columns) else is_matched
            for position in positions
        ]

    def __sizeof__(self) -> int:
        return self._values.nbytes + self._index.__sizeof__()


def _matched_values(column: pa.ChunkedArray, matches: np.ndarray, is_matched: pa.Array) -> pa.ChunkedArray:
    """Return the values at the rows `matches`, and null where that is -1."""
    if len(column) and fixed_bytes(column.type):  # Arrow takes four times as long if some indices are null
        return pc.if_else(is_matched, pc.take(column, np.maximum(matches, 0), boundscheck=False), None)
    return column.take(
        pa.Array.from_buffers(pa.int32(), len(matches), [is_matched.buffers()[1], pa.py_buffer(matches)])
    )


def _with_all_matches(
    left: Table, right: Table, keys: KeyNames, names: dict[str, str], is_matched: str, prefix: str
) -> tuple[Table, Table]:
    """Return the left join with a row for each match, and `left` with the column `is_matched`."""
    count = f"{prefix}count"
    counted = _with_match(left, aggregate(right, keys.right, {count: "count(*)"}), keys, {count: count}, is_matched)
    schema = _with_match(left, right, keys, names, is_matched).schema
    make = Deferred(_repeated_and_joined, counted.drop(is_matched), right, keys, names, is_matched, prefix)
    return with_lineage(Table.from_source(DeferredSource(schema, make)), counted), counted


def _repeated_and_joined(
    counted: Table, right: Table, keys: KeyNames, names: dict[str, str], is_matched: str, prefix: str
) -> Source:
    position = f"{prefix}position"
    copy = f"{prefix}copy"
    right = right.derive([(position, pa.int64())], _positions, [], per_source_batch=right.source_batch_offsets())
    right = join_history(right, right, KeyNames(keys.right, keys.right), position, position, None, {copy: "count(*)"})
    repeated = Table.from_source(_RepeatedRows(counted, copy))
    result = _with_match(repeated, right, KeyNames([*keys.left, copy], [*keys.right, copy]), names, is_matched)
    return CachedSource(result.plan, result.schema, result.source_batch_offsets())


def _positions(rows: pa.Table, start: int) -> list[np.ndarray]:
    return [np.arange(start, start + len(rows))]


class _RepeatedRows:
    """A source with each row of `table` as often as its last column says, or once if that is missing.

    In place of that column it has `copy`, which numbers the copies of each row from 0.
    """

    def __init__(self, table: Table, copy: str) -> None:
        *fields, count = table.schema
        self.schema = pa.schema([*fields, (copy, pa.int64())])
        self._plan = table.plan
        self._count = count.name
        self._offsets = offsets_of(table.per_source_batch("join-count", _count_copies, [count.name]))
        self.n_rows = int(self._offsets[-1])

    def stream(self, start: int, stop: int, schema: pa.Schema) -> Stream:
        parts = list(overlaps(self._offsets, start, stop)) or [(0, 0, 0)]
        copy = self.schema.names[-1]
        columns = [*(name for name in schema.names if name != copy), self._count]
        read = self._plan.read(range(parts[0][0], parts[-1][0] + 1), columns)
        skip = parts[0][1]
        return _read_copies, (read, range(skip, skip + stop - start), copy, Names(schema.names))


def _count_copies(rows: pa.Table) -> int:
    return int(rows.column(0).fill_null(1).to_numpy().sum())


def _read_copies(read: tuple, positions: range, copy: str, names: Names) -> Iterator[pa.Table]:
    """Worker code: yield the copies at `positions` among those of the rows that are read, in pieces of bounded size."""
    n_before = 0
    for rows in filter(len, read_rows(*read)):
        starts = n_before + offsets_of(rows.columns[-1].fill_null(1).to_numpy())
        stop = min(int(starts[-1]), positions.stop)
        piece_rows = max(1, min(tuning.max_block_rows, tuning.max_piece_bytes * len(rows) // rows.nbytes))
        for start in range(max(n_before, positions.start), stop, piece_rows):
            piece = np.arange(start, min(stop, start + piece_rows))
            originals = np.searchsorted(starts, piece, "right") - 1
            yield rows.take(originals).append_column(copy, [piece - starts[originals]]).select(names)
        n_before = int(starts[-1])
