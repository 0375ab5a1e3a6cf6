"""Sampling rows whose weights are counts.

A row's result depends only on the key, its number and its weight, so any range of rows can be sampled alone.
"""

import math

import numpy as np

from dmlx.jit import kernel
from dmlx.sampling.bootstrap import binomial
from dmlx.sampling.streams import unit, word_at

# A row that is expected more often than this is in every resample. It is taken once, with its expectation as a weight.
MOST_RANDOM_DRAWS = 64
_MOST_TRIALS = 2.0**40  # beyond this, a binomial variate is its mean to six digits


def expected_draws(weights: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean for `poisson_counts` (float32), and the weight of one draw of it (float64)."""
    expected = weights * rate
    means = np.minimum(expected, 2 * MOST_RANDOM_DRAWS).astype(np.float32)
    return means, np.where(means > MOST_RANDOM_DRAWS, np.rint(expected), weights > 0)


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
        if mean > MOST_RANDOM_DRAWS:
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
        if n_others > _MOST_TRIALS:
            total = np.rint(weights[row] * share)
        elif n_others:
            n_rarer = binomial(word, int(n_others), min(share, 1 - share))
            total += n_rarer if share <= 0.5 else n_others - n_rarer
        kept[row] = total
