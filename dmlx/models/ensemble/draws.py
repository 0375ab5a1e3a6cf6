"""Exactly N draws with replacement, in proportion to weights that are spread over blocks.

The client deals the draws to the blocks by their total weights, down a binary tree of keyed binomials, which is exactly
multinomial. Each block then places its own. The client sees one number a block, and a draw costs a binary search.
"""

import numpy as np
from scipy.stats import binom

from dmlx.jit import kernel, unsigned
from dmlx.sampling.streams import uniforms, unit, word_at


def deal(key: int, n_draws: int, totals: np.ndarray) -> np.ndarray:
    """How many of the draws land in each block."""
    size = 1 << (len(totals) - 1).bit_length()
    padded, draws = np.pad(totals, (0, size - len(totals))), np.array([n_draws])
    while len(draws) < size:
        left, right = padded.reshape(len(draws), 2, -1).sum(axis=2).T
        chance = left / np.where(left > 0, left + right, 1)
        to_left = binom.ppf(uniforms(key, len(draws), 2 * len(draws)), draws, chance).astype(np.int64)
        draws = np.column_stack([to_left, draws - to_left]).ravel()
    return draws[: len(totals)]


def weighted_counts(key: int, n_draws: int, weights: np.ndarray) -> np.ndarray:
    """How often each row is drawn, as float64. A row of weight 0 never is."""
    counts = np.zeros(len(weights))
    if n_draws:
        _count_draws(key, int(n_draws), np.cumsum(weights / weights.max()), counts)
    return counts


@kernel(writes=("counts",))
def _count_draws(key: int, n_draws: int, running: np.ndarray, counts: np.ndarray) -> None:
    for draw in range(n_draws):
        # The first row whose running weight reaches the point, which is above 0 and at most the total.
        point, first, n = unit(word_at(key, draw)) * running[-1], 0, len(running)
        while n > 1:
            first += (n >> 1) * (running[unsigned(first + (n >> 1) - 1)] < point)
            n -= n >> 1
        counts[first] += 1
