"""Where a binned row keeps each feature. Rows are contiguous, so that a subtree's rows stay in cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import load_uint16
from dmlx.jit import helper, kernel

MISSING_BIN = 0
MAX_BINS = 65_535  # not counting the missing one
MAX_FEATURES = 65_535

CACHE_LINE = 64
_CHUNK = 512


class BinLayout(NamedTuple):
    """A feature takes one byte, or two if it has more than 256 bins. Both are read as two bytes and a mask."""

    offset: np.ndarray  # uint32 (features,)
    mask: np.ndarray  # uint16 (features,)
    n_bins: np.ndarray  # uint32 (features,), the missing bin included
    is_category: np.ndarray  # bool (features,)
    stride: int  # bytes per row


def make_layout(n_bins: Sequence[int], is_category: Sequence[bool]) -> BinLayout:
    widths = np.where(np.array(n_bins) > 256, 2, 1)
    stride = int(widths.sum()) + 1  # the spare byte makes the last two-byte read safe
    aligned = 1 << (stride - 1).bit_length()
    return BinLayout(
        (np.cumsum(widths) - widths).astype(np.uint32),
        (256**widths - 1).astype(np.uint16),
        np.array(n_bins, np.uint32),
        np.array(is_category, bool),
        aligned if aligned <= min(CACHE_LINE, 1.34 * stride) else stride,  # rows that never straddle cache lines
    )


def join_aligned(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return the concatenation of binned rows, starting on a cache line."""
    return np.concatenate(parts, out=empty_aligned(sum(map(len, parts)), parts[0].shape[1]))


def empty_aligned(n_rows: int, stride: int) -> np.ndarray:
    """Return an uninitialised uint8 (rows, stride) that starts on a cache line."""
    memory = np.empty(n_rows * stride + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + n_rows * stride].reshape(n_rows, stride)


@helper
def bin_at(bins: np.ndarray, layout: BinLayout, address: int, feature: int) -> int:
    """Return a feature's bin in the row that starts at byte `address`."""
    return load_uint16(bins, address + layout.offset[feature]) & layout.mask[feature]


def search_bins(keys: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return one plus the number of `edges` below each int64 key, or MISSING_BIN for the least int64."""
    padded = np.full(1 << (len(edges) + 1).bit_length(), np.iinfo(np.int64).max)
    padded[0] = np.iinfo(np.int64).min
    padded[1 : len(edges) + 1] = edges
    bins = np.zeros(len(keys), np.uint16)
    _search(keys, padded, bins)
    return bins


@kernel(writes=("bins_out",))
def _search(keys: np.ndarray, edges: np.ndarray, bins_out: np.ndarray) -> None:
    """Do binary searches without branches, a step at a time for many keys, so that no step waits for the last."""
    for start in range(0, len(keys), _CHUNK):
        chunk = keys[start : start + _CHUNK]
        positions = bins_out[start : start + _CHUNK]
        step = len(edges) // 2
        while step:
            middles = edges[step - 1 :: 2 * step]
            for row in range(len(chunk)):
                positions[row] = 2 * positions[row] + (middles[positions[row]] < chunk[row])
            step //= 2


@kernel(writes=("bins",))
def interleave(columns: np.ndarray, first: int, layout: BinLayout, bins: np.ndarray) -> None:
    """Copy `columns`, uint16 (features, rows) from feature `first` on, into `bins`, uint8 (rows, stride)."""
    for start in range(0, len(bins), _CHUNK // 4):
        rows = bins[start : start + _CHUNK // 4]
        for feature in range(len(columns)):
            offset = layout.offset[first + feature]
            values = columns[feature, start : start + _CHUNK // 4]
            for row in range(len(rows)):
                # A one-byte feature's high byte is zero, and the next feature overwrites it.
                rows[row, offset], rows[row, offset + 1] = values[row] & 255, values[row] >> 8
