"""Lists of the rows in which mostly constant features, such as mostly-zero ones, have another bin than their usual one.

A large node counts such a feature from its list, and gives the usual bin what remains of its totals. The histogram is
the same as from all the node's rows, so the lists change no result.
"""

from typing import NamedTuple

import numpy as np

from dmlx.models.trees.layout import BinLayout

_MIN_FEATURES = 16
_SAMPLED_ROWS = 256
_MAX_LISTED_SHARE = 0.06  # of the rows, for one feature
_BYTES_AT_ONCE = 2**19


class SparseColumns(NamedTuple):
    starts: np.ndarray  # int64 (features + 1,): where each feature's entries are
    usual_bins: np.ndarray  # int16 (features,), with -1 for a feature that has no list
    rows: np.ndarray  # uint32 (entries,)
    bins: np.ndarray  # uint8 (entries,)


def no_sparse_columns(n_features: int) -> SparseColumns:
    usual_bins = np.full(n_features, -1, np.int16)
    return SparseColumns(np.zeros(n_features + 1, np.int64), usual_bins, np.empty(0, np.uint32), np.empty(0, np.uint8))


def find_sparse_columns(bins: np.ndarray, layout: BinLayout) -> SparseColumns:
    """Return the lists of a binned table, or none unless most of its features would have one."""
    n_features = len(layout.n_bins)
    if n_features < _MIN_FEATURES or len(bins) < 2 * _SAMPLED_ROWS:
        return no_sparse_columns(n_features)
    sample = bins[:: len(bins) // _SAMPLED_ROWS]
    usual_row = np.sort(sample, axis=0, kind="stable")[len(sample) // 2]
    is_sparse = ((sample != usual_row).mean(axis=0)[layout.offset] <= _MAX_LISTED_SHARE) & (layout.mask == 255)
    if is_sparse.mean() < 0.5:
        return no_sparse_columns(n_features)

    is_listed = np.zeros(layout.stride, bool)
    is_listed[layout.offset[is_sparse]] = True
    feature_at = np.zeros(layout.stride, np.uint16)
    feature_at[layout.offset] = np.arange(n_features)
    step = max(1, _BYTES_AT_ONCE // layout.stride)
    parts = []
    for start in range(0, len(bins), step):
        part = bins[start : start + step]
        rows, offsets = np.divmod(np.flatnonzero((part != usual_row) & is_listed), layout.stride)
        parts.append((feature_at[offsets], (start + rows).astype(np.uint32), part[rows, offsets]))
    features, rows, listed_bins = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(features, kind="stable")
    starts = np.append(0, np.cumsum(np.bincount(features, minlength=n_features)))
    usual_bins = np.where(is_sparse, usual_row[layout.offset].astype(np.int16), np.int16(-1))
    return SparseColumns(starts, usual_bins, rows[order], listed_bins[order])
