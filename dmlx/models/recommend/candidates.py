"""Candidates for a list of the k lowest keys, which are gathered and then enter the list together.

Inserting one candidate into a sorted list moves about k / 2 entries. A batch is first put roughly in order by a bucket
sort, so that each insertion moves hardly any. The list ends up the same either way.
"""

from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, subroutine, unsigned
from dmlx.models.neighbors.top_k import NO_LABEL, insert_sorted

_MIN_BATCH = 32


class Candidates(NamedTuple):
    """Scratch space. The first k positions are kept for the list's own entries, and the candidates follow them."""

    keys: np.ndarray  # float64
    labels: np.ndarray  # int64
    order: np.ndarray  # int64: positions, by bucket
    bucket_starts: np.ndarray  # int64


def empty_candidates(k: int) -> Candidates:
    """Return the scratch space for lists of length `k`."""
    size = k + max(2 * k, _MIN_BATCH)
    return Candidates(np.empty(size), np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size + 1, np.int64))


@helper
def add_candidate(
    candidates: Candidates, count: int, key: float, label: int, keys: np.ndarray, labels: np.ndarray
) -> int:
    """Add a finite, negative `key` to the `count` candidates that wait for a list, and return how many wait now."""
    position = len(keys) + count
    candidates.keys[unsigned(position)] = key
    candidates.labels[unsigned(position)] = label
    if position + 1 < len(candidates.keys):
        return count + 1
    merge_candidates(candidates, count + 1, keys, labels)
    return 0


@subroutine
def merge_candidates(candidates: Candidates, count: int, keys: np.ndarray, labels: np.ndarray) -> None:
    """Enter `count` candidates into a list, which is sorted by key and then by label, and padded with keys of 0."""
    if not count:
        return
    k = len(keys)
    n_listed = 0
    while n_listed < k and labels[n_listed] != NO_LABEL:
        n_listed += 1
    all_keys = candidates.keys[k - n_listed : k + count]
    all_labels = candidates.labels[k - n_listed : k + count]
    for position in range(n_listed):
        all_keys[position] = keys[position]
        all_labels[position] = labels[position]
    _order_roughly(all_keys, candidates.bucket_starts, candidates.order)
    for rank in range(len(all_keys)):
        if rank < k:
            keys[rank] = 0
        length = min(rank + 1, k)
        position = candidates.order[rank]
        insert_sorted(keys[:length], labels[:length], all_keys[unsigned(position)], all_labels[unsigned(position)])


@helper
def _order_roughly(keys: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    """Fill `order` with the positions of `keys`, sorted into as many buckets of equal width as there are keys."""
    low = high = keys[0]
    for key in keys:
        low = min(low, key)
        high = max(high, key)
    scale = (len(keys) - 1) / (high - low) if high > low else 0.0
    starts[: len(keys) + 1] = 0
    for key in keys:
        starts[unsigned(int((key - low) * scale) + 1)] += 1
    for number in range(len(keys)):
        starts[number + 1] += starts[number]
    for position in range(len(keys)):
        bucket = unsigned(int((keys[position] - low) * scale))
        order[unsigned(starts[bucket])] = position
        starts[bucket] += 1
