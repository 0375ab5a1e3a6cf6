"""Codes for long columns of text or bytes, from a hash table that compares eight bytes at a time.

Most categories are short. A slot holds a value's length and its first and last eight bytes, so values of up to sixteen
bytes are told apart without another look at the text. This is about three times as fast as Arrow's hash table.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.sketch import hashed
from dmlx.intrinsics import load_word
from dmlx.jit import helper, kernel, signed, unsigned

_MIN_ROWS = 8192  # Fewer are not worth loading a kernel.
_WORD = 8
_FIRST_SLOTS = 2**10
_GROWTH = 32
_SLOTS_PER_VALUE = 4
_MULTIPLIER = 0x2545F4914F6CDD1D
_BYTE_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying loses nothing
_HEAD, _TAIL, _LENGTH, _CODE = range(4)  # the fields of a slot, whose length is -1 while it is free


class _Texts(NamedTuple):
    """The buffers of an Arrow array."""

    starts: np.ndarray  # int32 (values + 1,)
    data: np.ndarray  # uint8
    is_valid: np.ndarray  # bool (values,), or empty if none is missing


def is_long_text(values: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether `values` suit the functions of this module."""
    return len(values) >= _MIN_ROWS and (pa.types.is_string(values.type) or pa.types.is_binary(values.type))


def encode_texts(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values in the order in which they come, and each row's position among them, or -1."""
    _, first_rows, codes = _hash_table(_texts(values), _FIRST_SLOTS)
    return values.take(first_rows), codes


def text_positions(values: pa.Array | pa.ChunkedArray, levels: pa.Array) -> np.ndarray:
    """Return the position of each value among `levels` as int32, or -1."""
    known = _texts(levels)
    slots, first_rows, _ = _hash_table(known, _slots_for(len(levels)))
    codes = np.empty(len(values), np.int32)
    start = 0
    for chunk in values.chunks if isinstance(values, pa.ChunkedArray) else [values]:
        _find_codes(_texts(chunk), known, False, slots, first_rows, codes[start : start + len(chunk)])
        start += len(chunk)
    # Codes are positions unless a level is missing or repeated.
    return codes if len(first_rows) == len(levels) else np.append(first_rows, np.int32(-1))[codes]


def hash_texts(values: pa.Array) -> np.ndarray:
    """Return a uint64 hash of each string or binary value."""
    offsets, content, _ = _texts(values)
    hashes = np.empty(len(values), np.uint64)
    _hash_texts(offsets, content, hashes)
    return hashes


@kernel(writes=("hashes",))
def _hash_texts(offsets: np.ndarray, content: np.ndarray, hashes: np.ndarray) -> None:
    """Hash each text. Every byte is mixed into all 64 bits, since weaker hashes collide on similar ids."""
    for row in range(len(hashes)):
        state = np.uint64(offsets[row + 1] - offsets[row])
        for byte in range(offsets[row], offsets[row + 1]):
            state = (state * _BYTE_MULTIPLIER) ^ np.uint64(content[byte])
            state ^= state >> np.uint64(29)
        state *= _BYTE_MULTIPLIER
        hashes[row] = (state ^ (state >> np.uint64(29))) * _BYTE_MULTIPLIER


def _texts(values: pa.Array) -> _Texts:
    _, starts, data = values.buffers()
    return _Texts(
        np.frombuffer(starts, np.int32, len(values) + 1, 4 * values.offset) if len(values) else np.zeros(1, np.int32),
        np.frombuffer(data or b"", np.uint8),
        np.asarray(values.is_valid()) if values.null_count else np.empty(0, bool),
    )


def _slots_for(n_values: int) -> int:
    return max(_FIRST_SLOTS, 1 << (_SLOTS_PER_VALUE * n_values).bit_length())


def _hash_table(texts: _Texts, n_slots: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the slots, the first row of each distinct value, and each row's code. A full table is begun again."""
    codes = np.empty(len(texts.starts) - 1, np.int32)
    while True:
        slots = np.full((n_slots, 4), -1, np.int64)
        first_rows = np.empty(n_slots // _SLOTS_PER_VALUE, np.int32)
        if (n_distinct := _find_codes(texts, texts, True, slots, first_rows, codes)) >= 0:
            return slots, first_rows[:n_distinct], codes
        n_slots = min(_GROWTH * n_slots, _slots_for(len(codes)))


@kernel(writes=("slots", "first_rows", "codes"))
def _find_codes(
    texts: _Texts, known: _Texts, adds: bool, slots: np.ndarray, first_rows: np.ndarray, codes: np.ndarray
) -> int:
    """Look up `texts` among those rows of `known` that the table has. Return how many it `adds`, or -1 if it fills."""
    n_added = 0
    for row in range(len(codes)):
        if len(texts.is_valid) and not texts.is_valid[row]:
            codes[row] = -1
            continue
        start = signed(texts.starts[row])
        length = texts.starts[row + 1] - start
        head = _head(texts.data, start, length)
        tail = load_word(texts.data, start + length - _WORD) if length > _WORD else 0
        mixed = _mix(head + length, tail)
        for offset in range(_WORD, length - _WORD, _WORD):
            mixed = _mix(mixed, load_word(texts.data, start + offset))
        place = hashed(mixed, len(slots))
        while slots[place, _LENGTH] >= 0:
            ends_differ = (slots[place, _HEAD] ^ head) | (slots[place, _TAIL] ^ tail) | (slots[place, _LENGTH] ^ length)
            if not ends_differ and (
                length <= 2 * _WORD or _middles_agree(texts, start, length, known, first_rows[slots[place, _CODE]])
            ):
                break
            place = (place + unsigned(1)) & unsigned(len(slots) - 1)
        if adds and slots[place, _LENGTH] < 0:
            if n_added == len(first_rows):
                return -1
            slots[place, _HEAD] = head
            slots[place, _TAIL] = tail
            slots[place, _LENGTH] = length
            slots[place, _CODE] = n_added
            first_rows[n_added] = row
            n_added += 1
        codes[row] = slots[place, _CODE]
    return n_added


@helper
def _head(data: np.ndarray, start: int, length: int) -> int:
    """Return a value's first eight bytes, padded with zeros."""
    word = 0
    if start + _WORD <= len(data):
        word = load_word(data, start)
    else:
        for offset in range(length):
            word |= signed(data[start + offset]) << 8 * offset
    half = 4 * min(length, _WORD)  # One shift by all 64 bits would be undefined.
    return word & ~(-1 << half << half)


@helper
def _mix(state: int, word: int) -> int:
    product = state * _MULTIPLIER
    return product ^ (product >> 29) ^ word


@helper
def _middles_agree(texts: _Texts, start: int, length: int, known: _Texts, row: int) -> bool:
    difference = 0
    for offset in range(_WORD, length - _WORD, _WORD):
        difference |= load_word(texts.data, start + offset) ^ load_word(known.data, known.starts[row] + offset)
    return difference == 0
