"""Cutting ordered rows into ranges of about equal size, by a sample that is the same on any cluster."""

import math

import numpy as np

from dmlx.sampling.streams import stream_key, uniforms

_SAMPLES_A_RANGE = 64


def sampled_rows(block: int, n_rows: int, range_rows: int) -> np.ndarray:
    """The places of the rows that block number `block` adds to the sample."""
    size = math.ceil(n_rows * _SAMPLES_A_RANGE / range_rows)
    return (uniforms(stream_key(0, "ranges", block), 0, size) * n_rows).astype(np.intp)


def range_starts(n_sampled: int) -> np.ndarray:
    """The places, in the sorted sample, of the first row of each range after the first."""
    return np.arange(_SAMPLES_A_RANGE, n_sampled, _SAMPLES_A_RANGE)
