"""Bootstrap counts for any range of rows, computed without looking at the other rows.

Unweighted rows are cut into stripes of 4,096. The draws are divided among the stripes down a binary tree of keyed
binomials, which is exactly multinomial. Within a stripe each draw picks a row uniformly, five draws to a random word.
The bootstrap of statistics, in which counting is most of the work, fills its stripes with `poisson_stripes` instead.

Weighted rows get Poisson counts, which depend only on the key, the row's number and its weight.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import bit_length
from dmlx.jit import helper, kernel, subroutine
from dmlx.sampling.streams import below, unit, word_at

STRIPE = 4096
_STRIPE_BITS = 12
_DRAWS_PER_WORD = 5
_WORDS_AT_ONCE = 896
_DEALING = 0
PICKING = 1  # the stream of a resample that has a key for each stripe


class Resample(NamedTuple):
    """`n_draws` draws with replacement from `n_rows` rows. With no more draws than rows, a count fits a byte."""

    key: int
    n_rows: int
    n_draws: int


def bootstrap_counts(resample: Resample, start: int, stop: int) -> np.ndarray:
    """Return how often each of the rows [start, stop) is drawn, as uint8."""
    first = start // STRIPE
    last = -(-stop // STRIPE)
    counts = np.empty(min(resample.n_rows, last * STRIPE) - first * STRIPE, np.uint8)
    if stop > start:
        _fill_counts(Resample(*map(int, resample)), int(first), np.empty(last - first, np.int64), pick_space(), counts)
    return counts[start - first * STRIPE : stop - first * STRIPE]


@kernel(writes=("draws", "picks", "counts"))
def _fill_counts(resample: Resample, first: int, draws: np.ndarray, picks: np.ndarray, counts: np.ndarray) -> None:
    deal_draws(resample, first, draws)
    for i in range(len(draws)):
        count_stripe(resample.key, first + i, draws[i], picks, counts[i * STRIPE : (i + 1) * STRIPE])


@helper
def deal_draws(resample: Resample, first: int, draws: np.ndarray) -> None:
    """Fill `draws` with the number of draws that land in each stripe from `first` on."""
    key = word_at(resample.key, _DEALING)
    n_rows = resample.n_rows
    last = first + len(draws)
    # While a subtree of `size` stripes waits to be split, its total sits at its first requested stripe.
    draws[0] = resample.n_draws
    size = 1 << bit_length((n_rows - 1) // STRIPE)
    while size > 1:
        for start in range(first - first % size, last, size):
            middle = start + size // 2
            slot = max(start, first) - first
            total = draws[slot]
            rows = min(n_rows, (start + size) * STRIPE) - start * STRIPE
            right = binomial(word_at(key, middle), total, max(0, rows - size // 2 * STRIPE) / rows)
            draws[slot] = right if middle <= first else total - right
            if first < middle < last:
                draws[middle - first] = right
        size //= 2


def pick_space() -> np.ndarray:
    """Return the scratch space that `count_stripe` needs."""
    return np.empty(_DRAWS_PER_WORD * _WORDS_AT_ONCE, np.uint16)


@helper
def count_stripe(key: int, stripe: int, n_draws: int, picks: np.ndarray, counts: np.ndarray) -> None:
    """Fill `counts`, one entry for each row of the stripe, from the draws that were dealt to it."""
    for row in range(len(counts)):
        counts[row] = 0
    add_draws(word_at(word_at(key, PICKING), stripe), n_draws, picks, counts)


@helper
def add_draws(key: int, n_draws: int, picks: np.ndarray, counts: np.ndarray) -> None:
    """Add uniform draws to a stripe's counts. Rows are picked in batches, which runs in vector instructions."""
    n_words = n_draws // _DRAWS_PER_WORD if len(counts) == STRIPE else 0
    for start in range(0, n_words, _WORDS_AT_ONCE):
        n_picked = min(_WORDS_AT_ONCE, n_words - start)
        for i in range(n_picked):
            word = word_at(key, start + i)
            for draw in range(_DRAWS_PER_WORD):
                picks[draw * _WORDS_AT_ONCE + i] = (word >> (_STRIPE_BITS * draw)) & (STRIPE - 1)
        for i in range(n_picked):
            for draw in range(_DRAWS_PER_WORD):
                counts[picks[draw * _WORDS_AT_ONCE + i]] += 1
    for start in range(n_words * _DRAWS_PER_WORD, n_draws, len(picks)):
        n_picked = min(len(picks), n_draws - start)
        for i in range(n_picked):
            picks[i] = below(word_at(key, start + i), len(counts))
        for i in range(n_picked):
            counts[picks[i]] += 1


@subroutine
def binomial(key: int, n: int, p: float) -> int:
    """Return a binomial variate for p ≤ 1/2.

    Small means use inversion, and others Hörmann's transformed rejection (BTRS), whose constants these are.
    """
    odds = p / (1 - p)
    if n * p < 10:
        left = unit(word_at(key, 0))
        mass = math.exp(n * math.log1p(-p))
        k = 0
        while left > mass and k < n and mass > 0:
            left -= mass
            mass = mass * odds * (n - k) / (k + 1)
            k += 1
        return k
    spread = math.sqrt(n * p * (1 - p))
    mode = math.floor((n + 1) * p)
    position = 0
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    while True:
        u = unit(word_at(key, position)) - 0.5
        v = unit(word_at(key, position + 1))
        position += 2
        edge = 0.5 - abs(u)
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
    """Return log(n choose k) − log(n!)."""
    return -math.lgamma(k + 1.0) - math.lgamma(n - k + 1.0)


# A row that is expected more often than this is in every resample. It is taken once, with its expectation as a weight.
MAX_RANDOM_DRAWS = 64
_MAX_TRIALS = 2.0**40  # beyond this, a binomial variate is its mean to six digits


def expected_draws(weights: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean for `poisson_counts` (float32), and the weight of one draw of it (float64)."""
    expected = weights * rate
    means = np.minimum(expected, 2 * MAX_RANDOM_DRAWS).astype(np.float32)
    return means, np.where(means > MAX_RANDOM_DRAWS, np.rint(expected), weights > 0)


def poisson_counts(key: int, start: int, means: np.ndarray) -> np.ndarray:
    """Return how often each row from number `start` on is drawn, as uint8.

    Given their sum, these independent Poisson counts are draws with replacement in proportion to `means`.
    """
    counts = np.empty(len(means), np.uint8)
    _fill_poisson(key, int(start), means, counts)
    return counts


@kernel(writes=("counts",))
def _fill_poisson(key: int, start: int, means: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(means)):
        mean = np.float64(means[row])
        if mean > MAX_RANDOM_DRAWS:
            counts[row] = 1
            continue
        left = unit(word_at(key, start + row))
        mass = math.exp(-mean)
        count = 0
        while left > mass and count < 255:
            left -= mass
            count += 1
            mass *= mean / count
        counts[row] = count


def thinned(key: int, start: int, weights: np.ndarray, share: float) -> np.ndarray:
    """Return the weights that remain if each observation is kept with probability `share`.

    A weight of 2.5 stands for two observations and one half. The first row is number `start`.
    """
    kept = np.empty(len(weights))
    _thin(key, int(start), weights, float(share), kept)
    return kept


@kernel(writes=("kept",))
def _thin(key: int, start: int, weights: np.ndarray, share: float, kept: np.ndarray) -> None:
    for row in range(len(weights)):
        word = word_at(key, start + row)
        n_others = max(0.0, np.ceil(weights[row]) - 1)  # the whole observations beside the last one
        total = (weights[row] - n_others) * (unit(word) < share)
        if n_others > _MAX_TRIALS:
            total = np.rint(weights[row] * share)
        elif n_others:
            n_rarer = binomial(word, int(n_others), min(share, 1 - share))
            total += n_rarer if share <= 0.5 else n_others - n_rarer
        kept[row] = total
