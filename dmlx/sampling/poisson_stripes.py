"""The counts of a whole stripe that gets about one draw a row, at half the cost of picking every draw.

Each row first gets an independent Poisson count with a mean a little below 1. Given their total, such counts are
exactly those of that many uniform draws, so the draws that are still missing are then picked one by one. If the total
is already too large, which is rare, all the draws are picked instead. Either way the counts are exactly multinomial.

A Poisson count takes 16 random bits. Each small count owns as many of their values as its probability covers in full.
The few values that remain stand for the rest of the distribution, which is then sampled from a whole word.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import lowest_bit, take_marks
from dmlx.jit import helper, signed
from dmlx.sampling.bootstrap import STRIPE, add_draws, pick_space
from dmlx.sampling.streams import unit, word_at

_MEAN = 0.955
_N_COMMON = 6  # the counts from 0 to 5
_N_VALUES = 2**16
_MARKS_AT_ONCE = 64
_COMMON = -2  # this and the next are positions in the stripe's stream that no pick reads
_RARE = -3

_PROBABILITIES = np.array([math.exp(-_MEAN) * _MEAN**count / math.factorial(count) for count in range(20)])
_OWNED = np.where(np.arange(len(_PROBABILITIES)) < _N_COMMON, np.floor(_PROBABILITIES * _N_VALUES), 0)
_EDGES = np.cumsum(_OWNED[:_N_COMMON]).astype(np.uint16)
_REST = np.cumsum(_PROBABILITIES - _OWNED / _N_VALUES)  # cumulative, and not scaled to 1


class StripeSpace(NamedTuple):
    """Scratch space for one stripe."""

    words: np.ndarray  # int64
    values: np.ndarray  # uint16 (STRIPE,): a view of `words`
    marks: np.ndarray  # uint8 (STRIPE,): the rows whose count comes from the rest of the distribution
    picks: np.ndarray

    @classmethod
    def allocate(cls) -> "StripeSpace":
        values = np.empty(STRIPE, np.uint16)
        return cls(values.view(np.int64), values, np.empty(STRIPE, np.uint8), pick_space())


@helper
def count_draws(key: int, n_draws: int, space: StripeSpace, counts: np.ndarray) -> None:
    """Fill `counts` from `n_draws` uniform draws. A stripe that is not whole has all its draws picked."""
    n_made = _fill_poisson(key, space, counts) if len(counts) == STRIPE else n_draws + 1
    if n_made > n_draws:
        n_made = 0
        for row in range(len(counts)):
            counts[row] = 0
    add_draws(key, n_draws - n_made, space.picks, counts)


@helper
def _fill_poisson(key: int, space: StripeSpace, counts: np.ndarray) -> int:
    """Fill `counts` with Poisson variates, and return their total."""
    words, values, marks, _ = space
    common_key = word_at(key, _COMMON)
    for position in range(len(words)):
        words[position] = word_at(common_key, position)
    for row in range(STRIPE):
        value = values[row]
        count = np.uint8(0)
        for edge in range(_N_COMMON - 1):
            count = np.uint8(count + (value >= _EDGES[edge]))
        counts[row] = count
        marks[row] = value >= _EDGES[_N_COMMON - 1]
    for start in range(0, STRIPE, _MARKS_AT_ONCE):
        marked = signed(take_marks(marks, start))
        while marked:
            row = start + lowest_bit(marked)
            marked &= marked - 1
            counts[row] = _rare_count(word_at(word_at(key, _RARE), row))
    total = np.uint32(0)
    for row in range(STRIPE):
        total = np.uint32(total + counts[row])
    return signed(total)


@helper
def _rare_count(word: int) -> int:
    point = unit(word) * _REST[-1]
    count = 0
    while _REST[count] < point:
        count += 1
    return count
