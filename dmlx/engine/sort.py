"""A distributed sample sort, whose result is the same on any cluster.

1. Each block gives the keys of its rows at `sample_positions`. A caller can collect them in a pass of its own.
2. The driver sorts that sample, and `range_bounds` cuts it into ranges of keys that hold about equally many rows.
3. `sort_by_range` shuffles every row to its range, once, and sorts each range in a task.

The sample depends only on the blocks, so the ranges do too. This module has a kernel, so it is imported by its own name
and not through `dmlx.engine`, which loads without Numba.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dmlx.engine.blocks import Blocks, split_into_partitions
from dmlx.engine.caching import cache
from dmlx.engine.graph import broadcast
from dmlx.engine.shuffle import Addressed
from dmlx.jit import helper, kernel

_SAMPLES_PER_RANGE = 64
# Both are irrational, so that no period in the rows can match them.
_STRIDE = (5**0.5 - 1) / 2
_BLOCK_SHIFT = 2**0.5


class KeyedRows(NamedTuple):
    """A block's rows, and the keys to sort them by."""

    keys: np.ndarray  # (rows, fields), without NaN: compared field by field
    columns: tuple[np.ndarray, ...]  # what is sent to the ranges, which do not receive `keys`
    is_sorted: bool = False  # whether the keys have a single field, and ascend within the block


def sample_positions(block_number: int, n_rows: int, range_rows: int) -> np.ndarray:
    """Return the positions of the rows that a block adds to the sample, for ranges of about `range_rows` rows."""
    size = math.ceil(n_rows * _SAMPLES_PER_RANGE / range_rows)
    return ((np.arange(size) * _STRIDE + block_number * _BLOCK_SHIFT) % 1 * n_rows).astype(np.intp)


def range_bounds(sample: np.ndarray) -> np.ndarray:
    """Return the lowest key of each range but the first, given the (rows, fields) keys that all the blocks sampled."""
    order = np.lexsort(sample.T[::-1])
    return np.unique(sample[order[_SAMPLES_PER_RANGE::_SAMPLES_PER_RANGE]], axis=0)


def sort_by_range(
    blocks: Blocks,
    name: str,
    bounds: np.ndarray,
    sort_range: Callable[..., Any],
    *args: Any,
    n_bytes: float,
    ranges_per_task: int,
) -> Blocks:
    """Sort rows across blocks, and keep the result on the workers.

    Parameters
    ----------
    blocks : Blocks
        Blocks of `KeyedRows`.
    name : str
        The name of the tasks on the dashboard.
    bounds : ndarray of shape (ranges - 1, fields)
        From `range_bounds`. Rows with equal keys go to the same range.
    sort_range : callable
        ``sort_range(columns, *args)`` sorts one range, which may be empty. Its rows arrive in their present order.
    *args
        More arguments of `sort_range`.
    n_bytes : float
        Roughly the size of all the rows. If that exceeds the memory budget, they spill to disk.
    ranges_per_task : int
        The most ranges in a partition of the result.

    Returns
    -------
    Blocks
        What `sort_range` gave for each range, from the lowest keys to the highest.
    """
    partitions = split_into_partitions(len(bounds) + 1, ranges_per_task)
    addressed = blocks.map(_address, broadcast(f"{name}-bounds", bounds))
    ranges = addressed.shuffle_rows(name, partitions)
    return cache(ranges.map(sort_range, *args), f"{name}-sort", n_bytes, overflow="spill")


def _address(rows: KeyedRows, bounds: np.ndarray) -> Addressed:
    if rows.is_sorted:  # a search for each bound is far cheaper than one for each row
        sizes = np.diff(np.searchsorted(rows.keys[:, 0], bounds[:, 0]), prepend=0, append=len(rows.keys))
        ranges = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
    else:
        ranges = np.empty(len(rows.keys), np.int32)
        _find_ranges(bounds, np.ascontiguousarray(rows.keys), ranges)
    return Addressed(ranges, rows.columns)


@kernel(writes=("ranges",))
def _find_ranges(bounds: np.ndarray, keys: np.ndarray, ranges: np.ndarray) -> None:
    """Count the bounds at or below each row's key, by binary search."""
    for row in range(len(ranges)):
        low = 0
        high = len(bounds)
        while low < high:
            middle = (low + high) // 2
            if _is_below(keys, row, bounds, middle):
                high = middle
            else:
                low = middle + 1
        ranges[row] = low


@helper
def _is_below(keys: np.ndarray, row: int, bounds: np.ndarray, bound: int) -> bool:
    for field in range(keys.shape[1]):
        if keys[row, field] != bounds[bound, field]:
            return keys[row, field] < bounds[bound, field]
    return False
