"""Cutting ordered rows into ranges of about equal size, by a sample that is the same on any cluster."""

import math

import numpy as np

_SAMPLES_PER_RANGE = 64
_STRIDE, _BLOCK_SHIFT = (5**0.5 - 1) / 2, 2**0.5  # irrational, so that no period in the rows can match them


def sampled_rows(block: int, n_rows: int, range_rows: int) -> np.ndarray:
    """The places of the rows that block number `block` adds to the sample."""
    size = math.ceil(n_rows * _SAMPLES_PER_RANGE / range_rows)
    return ((np.arange(size) * _STRIDE + block * _BLOCK_SHIFT) % 1 * n_rows).astype(np.intp)


def range_starts(n_sampled: int) -> np.ndarray:
    """The places, in the sorted sample, of the first row of each range after the first."""
    return np.arange(_SAMPLES_PER_RANGE, n_sampled, _SAMPLES_PER_RANGE)
