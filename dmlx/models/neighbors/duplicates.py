"""Repeated training rows, which a brute-force search can leave out.

Ties go to the lower row number, so only the first k of some equal rows can be anyone's neighbours. No bound tells equal
rows apart, so the search would otherwise measure every one of them.
"""

import math

import numpy as np

from dmlx.models.neighbors.points import Points
from dmlx.sampling.streams import uniforms

_SAMPLED_ROWS = 256
_MAX_DISTINCT_SHARE = 0.9  # of the sample, above which sorting all the rows would not pay


def possible_neighbors(rows: Points, k: int) -> np.ndarray:
    """Return the positions of the rows, without those that repeat `k` earlier ones if there are many such."""
    n_rows = len(rows.active)
    wide, narrow, *_ = rows.matrix
    fields = [wide if len(wide) else narrow, rows.active, rows.one_hot_values.reshape(n_rows, -1)]
    sampled = _hashes([field[:: math.ceil(n_rows / _SAMPLED_ROWS)] for field in fields])
    positions = np.arange(n_rows)
    if len(np.unique(sampled)) > _MAX_DISTINCT_SHARE * len(sampled):
        return positions
    order = np.argsort(_hashes(fields), kind="stable")
    starts_run = np.zeros(n_rows, bool)
    for field in fields:  # unequal rows may share a hash, and equal ones may not, so the values themselves decide
        ordered = field[order]
        starts_run[1:] |= (ordered[1:] != ordered[:-1]).any(axis=1)
    starts_run[1:] |= order[1:] < order[:-1]
    n_earlier = positions - np.maximum.accumulate(positions * starts_run)
    return order[n_earlier < k]


def _hashes(fields: list[np.ndarray]) -> np.ndarray:
    """Return a fixed random combination of each row's values."""
    with np.errstate(all="ignore"):
        products = [np.einsum("ij,j", field, uniforms(key, 0, field.shape[1])) for key, field in enumerate(fields)]
        return np.sum(products, axis=0)
