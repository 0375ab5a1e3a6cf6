"""Where a binned row keeps each feature. Rows are contiguous, so that a subtree's rows stay in cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import load_uint16
from dmlx.jit import helper

MISSING_BIN = 0
MAX_BINS = 65_535  # not counting the missing one
MAX_FEATURES = 65_535

CACHE_LINE = 64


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
