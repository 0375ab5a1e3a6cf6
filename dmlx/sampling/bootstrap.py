"""Exact bootstrap counts for any range of rows, without looking at the others.

The rows are cut into stripes of 4,096. The draws are dealt to the stripes down a binary tree of keyed binomials, which
is exactly multinomial. Within a stripe each draw picks a row uniformly, five draws to a random word.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import bit_length
from dmlx.jit import helper, kernel, subroutine
from dmlx.sampling.streams import below, unit, word_at

STRIPE = 4096
_STRIPE_BITS = 12
_DRAWS_A_WORD = 5
_DEALING, _PICKING = 0, 1


class Resample(NamedTuple):
    """`n_draws` draws with replacement from `n_rows` rows. With no more draws than rows, a count fits a byte."""

    key: int
    n_rows: int
    n_draws: int


def bootstrap_counts(resample: Resample, start: int, stop: int) -> np.ndarray:
    """How often each of the rows [start, stop) is drawn, as uint8."""
    first, last = start // STRIPE, -(-stop // STRIPE)
    counts = np.empty(min(resample.n_rows, last * STRIPE) - first * STRIPE, np.uint8)
    if stop > start:
        _fill_counts(Resample(*map(int, resample)), int(first), np.empty(last - first, np.int64), counts)
    return counts[start - first * STRIPE : stop - first * STRIPE]


@kernel(writes=("draws", "counts"))
def _fill_counts(resample: Resample, first: int, draws: np.ndarray, counts: np.ndarray) -> None:
    deal_draws(resample, first, draws)
    for at in range(len(draws)):
        count_stripe(resample.key, first + at, draws[at], counts[at * STRIPE : (at + 1) * STRIPE])


@helper
def deal_draws(resample: Resample, first: int, draws: np.ndarray) -> None:
    """Fill `draws` with the number of draws that land in each stripe from `first` on."""
    key, n_rows, last = word_at(resample.key, _DEALING), resample.n_rows, first + len(draws)
    # While a subtree of `size` stripes waits to be split, its total sits at its first wanted stripe.
    draws[0], size = resample.n_draws, 1 << bit_length((n_rows - 1) // STRIPE)
    while size > 1:
        for start in range(first - first % size, last, size):
            middle, slot = start + size // 2, max(start, first) - first
            total, rows = draws[slot], min(n_rows, (start + size) * STRIPE) - start * STRIPE
            right = binomial(word_at(key, middle), total, max(0, rows - size // 2 * STRIPE) / rows)
            draws[slot] = right if middle <= first else total - right
            if first < middle < last:
                draws[middle - first] = right
        size //= 2


@helper
def count_stripe(key: int, stripe: int, n_draws: int, counts: np.ndarray) -> None:
    """Fill `counts`, one entry for each row of the stripe, from the draws that were dealt to it."""
    key = word_at(word_at(key, _PICKING), stripe)
    for row in range(len(counts)):
        counts[row] = 0
    n_words = n_draws // _DRAWS_A_WORD if len(counts) == STRIPE else 0
    for position in range(n_words):
        word = word_at(key, position)
        for draw in range(_DRAWS_A_WORD):
            counts[(word >> (_STRIPE_BITS * draw)) & (STRIPE - 1)] += 1
    for position in range(n_words * _DRAWS_A_WORD, n_draws):
        counts[below(word_at(key, position), len(counts))] += 1


@subroutine
def binomial(key: int, n: int, p: float) -> int:
    """A binomial variate for p ≤ 1/2: by inversion for small means, else by Hörmann's transformed rejection (BTRS)."""
    odds = p / (1 - p)
    if n * p < 10:
        left, mass, k = unit(word_at(key, 0)), math.exp(n * math.log1p(-p)), 0
        while left > mass and k < n and mass > 0:
            left, mass, k = left - mass, mass * odds * (n - k) / (k + 1), k + 1
        return k
    spread, mode, position = math.sqrt(n * p * (1 - p)), math.floor((n + 1) * p), 0
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    while True:
        u, v = unit(word_at(key, position)) - 0.5, unit(word_at(key, position + 1))
        position, edge = position + 2, 0.5 - abs(u)
        k = math.floor((2 * a / edge + b) * u + n * p + 0.5)
        if not 0 <= k <= n:
            continue
        if edge >= 0.07 and v <= 0.92 - 4.2 / b:
            return k
        log_ratio = _log_ways(n, k) - _log_ways(n, mode) + (k - mode) * math.log(odds)
        if math.log(v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b)) <= log_ratio:
            return k


@helper
def _log_ways(n: int, k: int) -> float:
    """log(n choose k), less log(n!)."""
    return -math.lgamma(k + 1.0) - math.lgamma(n - k + 1.0)
