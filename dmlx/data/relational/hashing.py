"""Hashes of encoded keys, and a hash table of them that is built once and then searched by many tasks.

Arrow and DuckDB keep a join's hash table for a single call, and neither can send it to another worker. With them, each
piece of a left table would build the table again, which takes about ten times as long as searching it. The hash is
written out here because it chooses the buckets, so it must not change with a library's version.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.intrinsics import prefetch
from dmlx.jit import helper, kernel

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BYTE_MULTIPLIER = np.uint64(0x100000001B3)
_HALF = np.uint64(32)
_MIN_SLOTS_PER_KEY = 1.5
_LOOKAHEAD = 24  # rows for which memory is requested in advance


class _FlatKeys(NamedTuple):
    """Keys as plain arrays. A missing value counts as 0 or as no bytes."""

    words: np.ndarray  # int64 (rows, key columns): a number, or the length of a text
    starts: np.ndarray  # int32 (rows + 1,): where each row's texts start in `data`. It is empty without texts.
    data: np.ndarray  # uint8: each row's texts, one after the other


def buckets_of(keys: pa.Table, n_buckets: int) -> np.ndarray:
    """Return the bucket of each row of encoded keys. It takes the high bits of a hash, and a `KeyIndex` the low."""
    return (((_hashes(_flat(keys)) >> _HALF) * np.uint64(n_buckets)) >> _HALF).view(np.int64)


class _Slots(NamedTuple):
    """A table with linear probing, whose length is a power of two."""

    rows: np.ndarray  # int32, and -1 where the slot is free
    hashes: np.ndarray  # uint64


class KeyIndex:
    """Finds keys among the rows of `keys`, which has no missing values.

    `first_repeat` is the first row whose key has come before, or -1. An index with a repeat must not be searched.
    """

    def __init__(self, keys: pa.Table) -> None:
        flat = _flat(keys)
        hashes = _hashes(flat)
        # No two numbers have the same hash, so an index of one column of numbers needs no keys to compare.
        is_one_number = keys.schema.types == [pa.int64()]
        self._keys = flat._replace(words=np.empty((0, 0), np.int64)) if is_one_number else flat
        n_slots = 1 << int(_MIN_SLOTS_PER_KEY * len(keys)).bit_length()
        self._slots = _Slots(np.full(n_slots, -1, np.int32), np.zeros(n_slots, np.uint64))
        self.first_repeat = _insert(self._keys, hashes, self._slots)

    def find(self, keys: pa.Table) -> np.ndarray:
        """Return the row that has each of `keys`, or -1 if there is none or a part of the key is missing."""
        flat = _flat(keys)
        rows = np.empty(len(keys), np.int32)
        _find(self._keys, self._slots, flat, _hashes(flat), rows)
        for column in keys.columns:
            if column.null_count:
                rows[np.asarray(column.is_null())] = -1
        return rows

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in (*self._slots, *self._keys))


def _flat(keys: pa.Table) -> _FlatKeys:
    texts = []
    words = []
    for column in keys.columns:
        if column.type == pa.binary():
            texts.append(column.fill_null(b"").combine_chunks())
            words.append(pc.binary_length(texts[-1]).to_numpy().astype(np.int64))
        else:
            words.append((column.fill_null(0) if column.null_count else column).to_numpy())
    matrix = words[0][:, None] if len(words) == 1 else np.column_stack(words)
    if not texts or not len(keys):
        return _FlatKeys(matrix, np.empty(0, np.int32), np.empty(0, np.uint8))
    text = texts[0] if len(texts) == 1 else pc.binary_join_element_wise(*texts, b"")
    _, starts, data = text.buffers()
    starts = np.frombuffer(starts, np.int32, len(text) + 1, 4 * text.offset)
    return _FlatKeys(matrix, starts, np.frombuffer(data or b"", np.uint8))


def _hashes(keys: _FlatKeys) -> np.ndarray:
    hashes = np.empty(len(keys.words), np.uint64)
    _hash_rows(keys, hashes)
    return hashes


@kernel(writes=("hashes",))
def _hash_rows(keys: _FlatKeys, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        state = np.uint64(0)
        for column in range(keys.words.shape[1]):
            state = _mixed(state ^ np.uint64(keys.words[row, column]))
        if len(keys.starts):
            for position in range(keys.starts[row], keys.starts[row + 1]):
                state = (state ^ np.uint64(keys.data[position])) * _BYTE_MULTIPLIER
        hashes[row] = _mixed(state)


@helper
def _mixed(state: np.uint64) -> np.uint64:
    """Spread the bits of `state`. Different states stay different, which `KeyIndex` relies on."""
    product = state * _MULTIPLIER
    return product ^ (product >> _HALF)


@kernel(writes=("slots",))
def _insert(keys: _FlatKeys, hashes: np.ndarray, slots: _Slots) -> int:
    """Put each row's number in a free slot. Stop at the first row whose key is there already, and return it, or -1."""
    for row in range(len(hashes)):
        slot = _slot_for(keys, slots, keys, hashes, row, True)
        if slots.rows[slot] >= 0:
            return row
        slots.rows[slot] = row
        slots.hashes[slot] = hashes[row]
    return -1


@kernel(writes=("rows",))
def _find(known: _FlatKeys, slots: _Slots, keys: _FlatKeys, hashes: np.ndarray, rows: np.ndarray) -> None:
    """Find rows by their hashes, and then compare the keys, so that each loop knows which memory it will need."""
    for row in range(len(rows)):
        rows[row] = slots.rows[_slot_for(known, slots, keys, hashes, row, False)]
    n_words = known.words.shape[1]
    for row in range(len(rows) if n_words else 0):
        prefetch(known.words, rows[min(row + _LOOKAHEAD, len(rows) - 1)] * n_words)
        if len(known.starts):
            prefetch(known.starts, rows[min(row + _LOOKAHEAD, len(rows) - 1)])
            prefetch(known.data, known.starts[max(0, rows[min(row + _LOOKAHEAD // 2, len(rows) - 1)])])
        if rows[row] >= 0 and not _are_equal(known, rows[row], keys, row):
            rows[row] = slots.rows[_slot_for(known, slots, keys, hashes, row, True)]


@helper
def _slot_for(
    known: _FlatKeys, slots: _Slots, keys: _FlatKeys, hashes: np.ndarray, row: int, compares_keys: bool
) -> np.int64:
    """Return the first slot that has the hash of `row`, and also its key if `compares_keys`, or else a free one."""
    mask = len(slots.rows) - 1
    later_slot = np.int64(hashes[min(row + _LOOKAHEAD, len(hashes) - 1)]) & mask
    prefetch(slots.rows, later_slot)
    prefetch(slots.hashes, later_slot)
    slot = np.int64(hashes[row]) & mask
    while slots.rows[slot] >= 0:
        if slots.hashes[slot] == hashes[row] and (not compares_keys or _are_equal(known, slots.rows[slot], keys, row)):
            break
        slot = (slot + 1) & mask
    return slot


@helper
def _are_equal(first: _FlatKeys, first_row: int, second: _FlatKeys, second_row: int) -> bool:
    for column in range(first.words.shape[1]):
        if first.words[first_row, column] != second.words[second_row, column]:
            return False
    if len(first.starts):
        shift = second.starts[second_row] - first.starts[first_row]
        for position in range(first.starts[first_row], first.starts[first_row + 1]):
            if first.data[position] != second.data[position + shift]:
                return False
    return True
