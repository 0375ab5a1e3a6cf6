"""Hashes of encoded keys, and a hash table of them that is built once and then searched by many tasks.

Arrow's and DuckDB's tables last for a single call, so each piece of a left table would have to build one again.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmlx.jit import helper, kernel

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_BYTE_MULTIPLIER = np.uint64(0x100000001B3)
_HALF = np.uint64(32)
_MIN_SLOTS_PER_KEY = 2


class _FlatKeys(NamedTuple):
    """Keys as plain arrays. A missing value counts as 0 or as no bytes."""

    words: np.ndarray  # int64 (rows, key columns): a number, or the length of a text
    starts: np.ndarray  # int32 (rows + 1,): where each row's texts start in `data`. It is empty without texts.
    data: np.ndarray  # uint8: each row's texts, one after the other


def buckets_of(keys: pa.Table, n_buckets: int) -> np.ndarray:
    """Return the bucket of each row of encoded keys. It takes the high bits of a hash, and a `KeyIndex` the low."""
    return (((_hashes(_flat(keys)) >> _HALF) * np.uint64(n_buckets)) >> _HALF).view(np.int64)


class KeyIndex:
    """Finds keys among the rows of `keys`, which has no missing values.

    `first_repeat` is the first row whose key has come before, or -1. An index with a repeat must not be searched.
    """

    def __init__(self, keys: pa.Table) -> None:
        self._keys = _flat(keys)
        self._slots = np.full(1 << (_MIN_SLOTS_PER_KEY * len(keys)).bit_length(), -1, np.int32)
        self.first_repeat = _insert(self._keys, _hashes(self._keys), self._slots)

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
        return self._slots.nbytes + sum(array.nbytes for array in self._keys)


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
        hashes[row] = _mixed(_mixed(state))


@helper
def _mixed(state: np.uint64) -> np.uint64:
    product = state * _MULTIPLIER
    return product ^ (product >> _HALF)


@kernel(writes=("slots",))
def _insert(keys: _FlatKeys, hashes: np.ndarray, slots: np.ndarray) -> int:
    """Put each row's number in a free slot. Stop at the first row whose key is there already, and return it, or -1."""
    for row in range(len(hashes)):
        slot = _slot_for(keys, slots, keys, row, hashes[row])
        if slots[slot] >= 0:
            return row
        slots[slot] = row
    return -1


@kernel(writes=("rows",))
def _find(known: _FlatKeys, slots: np.ndarray, keys: _FlatKeys, hashes: np.ndarray, rows: np.ndarray) -> None:
    # The first two loops have no branch that waits for memory, so many of their cache misses overlap.
    for row in range(len(rows)):
        rows[row] = slots[np.int64(hashes[row]) & (len(slots) - 1)]
    if len(known.words):
        for row in range(len(rows)):
            rows[row] |= -np.int32(known.words[max(rows[row], 0), 0] != keys.words[row, 0])
    for row in range(len(rows)):
        if rows[row] < 0 or not _are_equal(known, rows[row], keys, row):
            rows[row] = slots[_slot_for(known, slots, keys, row, hashes[row])]


@helper
def _slot_for(known: _FlatKeys, slots: np.ndarray, keys: _FlatKeys, row: int, hashed: np.uint64) -> np.int64:
    """Return the slot that has the key of `row`, or else the free one where it belongs."""
    mask = len(slots) - 1
    slot = np.int64(hashed) & mask
    while slots[slot] >= 0 and not _are_equal(known, slots[slot], keys, row):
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
