"""Counter-based random numbers. A key names a stream, and any position in it can be read without the ones before.

Keys and words are int64, so that they mix with Numba's other integers without turning into floats.
"""

import hashlib

import numpy as np

from dmlx.intrinsics import bit_length
from dmlx.jit import helper, kernel, unsigned

_STEP = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 6
_PERMUTATION_BATCH = 1024


def stream_key(seed: int | None, purpose: str, member: int = 0) -> int:
    """Return the key of one member's stream for one purpose, such as ``(0, "bootstrap", 17)``. None is seed 0."""
    digest = hashlib.blake2b(f"{int(seed or 0)}/{purpose}/{int(member)}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@helper
def word_at(key: int, position: int) -> np.int64:
    """Return 64 random bits (SplitMix64). A word can also serve as the key of another stream."""
    state = np.uint64(key) + (np.uint64(position) + np.uint64(1)) * _STEP
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(state ^ (state >> np.uint64(31)))


@helper
def below(word: int, n: int) -> np.int64:
    """Turn a random word into an integer in [0, n), for n up to 2**32."""
    return np.int64(((np.uint64(word) >> np.uint64(32)) * np.uint64(n)) >> np.uint64(32))


@helper
def unit(word: int) -> np.float64:
    """Turn a random word into a float strictly between 0 and 1."""
    return (np.float64(np.uint64(word) >> np.uint64(12)) + 0.5) * 2.0**-52


@helper
def permuted(key: int, position: int, n: int) -> int:
    """Return where a keyed permutation of range(n) sends `position`.

    A Feistel network permutes a power of two, so it is applied until the result is in range (cycle walking).
    """
    while True:
        position = _scrambled(key, position, _half_width(n))
        if position < n:
            return position


@helper
def _half_width(n: int) -> int:
    """Return the number of bits in each half of a Feistel network that covers range(n)."""
    return max(3, (bit_length(n - 1) + 1) // 2)


@helper
def _scrambled(key: int, position: int, half: int) -> int:
    mask = (1 << half) - 1
    left = position >> half
    right = position & mask
    for turn in range(_FEISTEL_ROUNDS):
        left, right = right, left ^ (word_at(word_at(key, turn), right) & mask)
    return (left << half) | right


def uniforms(key: int, start: int, stop: int) -> np.ndarray:
    """Return the floats in (0, 1) at positions [start, stop) of a stream."""
    out = np.empty(stop - start)
    _fill_uniforms(key, int(start), out)
    return out


@kernel(writes=("out",))
def _fill_uniforms(key: int, start: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = unit(word_at(key, start + i))


def permutation(key: int, positions: np.ndarray, n: int) -> np.ndarray:
    """Return where a keyed permutation of range(n) sends each of `positions`. Nothing of size n is built."""
    out = np.array(positions, np.int64)
    if len(out) and not 0 <= out.min() <= out.max() < n:
        raise ValueError(f"Positions must lie in range({n}).")
    _permute(key, int(n), out, np.empty((2, _PERMUTATION_BATCH), np.int64))
    return out


@kernel(writes=("positions", "scratch"))
def _permute(key: int, n: int, positions: np.ndarray, scratch: np.ndarray) -> None:
    """Apply `permuted` in place, in batches and without branches, so that it runs in vector instructions."""
    half = _half_width(n)
    values = scratch[0]  # the first `n_left` are still out of range
    places = scratch[1]  # where in the batch each of those belongs
    for start in range(0, len(positions), len(values)):
        batch = positions[start : start + len(values)]
        n_left = len(batch)
        for i in range(n_left):
            values[i] = batch[i]
            places[i] = i
        while n_left:
            for i in range(n_left):
                values[i] = _scrambled(key, values[i], half)
            n_tried = n_left
            n_left = 0
            for i in range(n_tried):
                value = values[i]
                place = places[i]
                batch[unsigned(place)] = values[unsigned(n_left)] = value
                places[unsigned(n_left)] = place
                n_left += value >= n
