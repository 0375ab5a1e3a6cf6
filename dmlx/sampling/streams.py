"""Counter-based random numbers. A key names a stream, and any position in it can be read without the ones before.

Keys and words are int64, so that they mix with Numba's other integers without turning into floats.
"""

import hashlib

import numpy as np

from dmlx.intrinsics import bit_length
from dmlx.jit import helper, kernel, unsigned

_STEP = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 6
_AT_ONCE = 1024


def stream_key(seed: int | None, purpose: str, member: int = 0) -> int:
    """The key of one member's stream for one purpose, such as ``(0, "bootstrap", 17)``. A seed of None is 0."""
    digest = hashlib.blake2b(f"{int(seed or 0)}/{purpose}/{int(member)}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@helper
def word_at(key: int, position: int) -> np.int64:
    """64 random bits (SplitMix64). They also serve as the key of a stream of their own."""
    state = np.uint64(key) + (np.uint64(position) + np.uint64(1)) * _STEP
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(state ^ (state >> np.uint64(31)))


@helper
def below(word: int, n: int) -> np.int64:
    """A word as an integer in [0, n), for n up to 2**32."""
    return np.int64(((np.uint64(word) >> np.uint64(32)) * np.uint64(n)) >> np.uint64(32))


@helper
def unit(word: int) -> np.float64:
    """A word as a float strictly between 0 and 1."""
    return (np.float64(np.uint64(word) >> np.uint64(12)) + 0.5) * 2.0**-52


@helper
def permuted(key: int, position: int, n: int) -> int:
    """Where a keyed permutation of range(n) sends `position`: a Feistel network, repeated until it lands in range."""
    while True:
        position = _scrambled(key, position, _half_width(n))
        if position < n:
            return position


@helper
def _half_width(n: int) -> int:
    return max(3, (bit_length(n - 1) + 1) // 2)


@helper
def _scrambled(key: int, position: int, half: int) -> int:
    mask = (1 << half) - 1
    left, right = position >> half, position & mask
    for turn in range(_FEISTEL_ROUNDS):
        left, right = right, left ^ (word_at(word_at(key, turn), right) & mask)
    return (left << half) | right


def uniforms(key: int, start: int, stop: int) -> np.ndarray:
    """Floats in (0, 1) at positions [start, stop) of a stream."""
    out = np.empty(stop - start)
    _fill_uniforms(key, int(start), out)
    return out


@kernel(writes=("out",))
def _fill_uniforms(key: int, start: int, out: np.ndarray) -> None:
    for at in range(len(out)):
        out[at] = unit(word_at(key, start + at))


def permutation(key: int, positions: np.ndarray, n: int) -> np.ndarray:
    """Where a keyed permutation of range(n) sends each of `positions`. Nothing of size n is built."""
    out = np.array(positions, np.int64)
    if len(out) and not 0 <= out.min() <= out.max() < n:
        raise ValueError(f"Positions must lie in range({n}).")
    _permute(key, int(n), out, np.empty((2, _AT_ONCE), np.int64))
    return out


@kernel(writes=("positions", "scratch"))
def _permute(key: int, n: int, positions: np.ndarray, scratch: np.ndarray) -> None:
    """As `permuted`, but for many at once, without branches, so that the network runs in vector instructions."""
    half, values, places = _half_width(n), scratch[0], scratch[1]
    for start in range(0, len(positions), len(values)):
        own = positions[start : start + len(values)]
        n_left = len(own)
        for at in range(n_left):
            values[at], places[at] = own[at], at
        while n_left:
            for at in range(n_left):
                values[at] = _scrambled(key, values[at], half)
            n_tried, n_left = n_left, 0
            for at in range(n_tried):
                value, place = values[at], places[at]
                own[unsigned(place)] = values[unsigned(n_left)] = value
                places[unsigned(n_left)] = place
                n_left += value >= n
