"""Boosting's histograms: for each bin of each feature, the sums of hessians, gradients and rows.

A chunk of a node's rows is gathered, word by word. Each word's eight bytes then go into eight histograms of 256 pairs,
which together fit the first-level cache, at one vector addition each. Two-byte features are counted one at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import add_pair, prefetch
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.fixed_point import COUNT_BITS, PACKED_ROWS
from dmlx.models.trees.histogram import VALUE, WEIGHT
from dmlx.models.trees.layout import CACHE_LINE, BinLayout
from dmlx.models.trees.splitting import NEWTON_SLOTS, ROWS

WORD = 8  # bytes

_CHUNK = 2048  # rows that are gathered at once
_LOOKAHEAD = 32  # rows between asking memory for one and using it
_BYTE_BINS = 256
_TRANSPOSED_ROWS = 512


class _CountScratch(NamedTuple):
    words: np.ndarray  # uint64 (words per row, _CHUNK and a spare line, so that they fall into different cache sets)
    bytes: np.ndarray  # uint8: the same memory
    pairs: np.ndarray  # int64 (2 * _CHUNK,)
    packed: np.ndarray  # int64: a pair for each value of each byte, then for each bin of each two-byte feature
    first_packed: np.ndarray  # int64 (features,): where its pairs start


def build_histograms(
    bins: np.ndarray, pairs: np.ndarray, order: np.ndarray, ranges: np.ndarray, layout: BinLayout
) -> np.ndarray:
    """Return int64 (nodes, NEWTON_SLOTS × all bins), for the nodes whose rows are these `ranges` of `order`.

    `bins` has rows of whole words, and `pairs` is from `quantise_gradients`.
    """
    n_bytes = _bytes_in_use(layout)
    wide_bins = np.where(layout.mask > 255, layout.n_bins, 0).astype(np.int64)
    wide_ends = n_bytes * _BYTE_BINS + np.cumsum(wide_bins)
    first_packed = np.where(wide_bins, wide_ends - wide_bins, layout.offset.astype(np.int64) * _BYTE_BINS)
    words = np.empty((math.ceil(n_bytes / WORD), _CHUNK + CACHE_LINE // WORD), np.uint64)
    packed = np.zeros(2 * wide_ends[-1], np.int64)
    scratch = _CountScratch(words, words.view(np.uint8), np.empty(2 * _CHUNK, np.int64), packed, first_packed)
    sums = np.zeros((len(ranges), NEWTON_SLOTS * int(layout.n_bins.sum())), np.int64)
    _count(bins.view(np.uint64), pairs, order, ranges, layout, n_bytes, scratch, sums)
    return sums


@kernel(writes=("scratch", "sums"))
def _count(
    words: np.ndarray,
    pairs: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    layout: BinLayout,
    n_bytes: int,
    scratch: _CountScratch,
    sums: np.ndarray,
) -> None:
    for node in range(len(ranges)):
        rows = order[ranges[node, 0] : ranges[node, 1]]
        for first in range(0, len(rows), PACKED_ROWS):
            for start in range(first, min(len(rows), first + PACKED_ROWS), _CHUNK):
                n_rows = _gather(words, pairs, rows[start:], scratch)
                _add_bytes(n_bytes, n_rows, scratch)
                _add_wide_features(layout, n_rows, scratch)
            _unpack(layout, scratch, sums[node])


@helper
def _gather(words: np.ndarray, pairs: np.ndarray, rows: np.ndarray, scratch: _CountScratch) -> int:
    """Copy those of the first _CHUNK `rows` that have weight, and return their number."""
    n_kept = unsigned(0)
    for i in range(min(_CHUNK, len(rows))):
        ahead = signed(rows[unsigned(min(i + _LOOKAHEAD, len(rows) - 1))])
        prefetch(words, ahead * words.shape[1])
        prefetch(pairs, 2 * ahead)
        row = rows[i]
        for word in range(len(scratch.words)):
            scratch.words[word, n_kept] = words[row, word]
        counted = pairs[row, 0]
        gradient = pairs[row, 1]
        scratch.pairs[n_kept + n_kept] = counted
        scratch.pairs[n_kept + n_kept + unsigned(1)] = gradient
        n_kept += unsigned(counted & 1)
    return signed(n_kept)


@helper
def _add_bytes(n_bytes: int, n_rows: int, scratch: _CountScratch) -> None:
    first = 0
    while first < n_bytes:
        # Each call is compiled for its own number of lanes.
        if n_bytes - first >= 8:
            first += _add_lanes(first, 8, n_rows, scratch)
        elif n_bytes - first >= 4:
            first += _add_lanes(first, 4, n_rows, scratch)
        elif n_bytes - first >= 2:
            first += _add_lanes(first, 2, n_rows, scratch)
        else:
            first += _add_lanes(first, 1, n_rows, scratch)


@helper
def _add_lanes(first: int, n_lanes: int, n_rows: int, scratch: _CountScratch) -> int:
    """Count `n_lanes` bytes of one word."""
    values = scratch.bytes[first // WORD, first % WORD :]
    packed = scratch.packed[2 * _BYTE_BINS * first :]
    for row in range(n_rows):
        counted = scratch.pairs[unsigned(2 * row)]
        gradient = scratch.pairs[unsigned(2 * row + 1)]
        for lane in range(n_lanes):
            add_pair(packed, 2 * (_BYTE_BINS * lane + values[unsigned(WORD * row + lane)]), counted, gradient)
    return n_lanes


@helper
def _add_wide_features(layout: BinLayout, n_rows: int, scratch: _CountScratch) -> None:
    """Count the two-byte features. Their single bytes were counted too, into pairs that nothing reads."""
    for feature in range(len(layout.mask)):
        if layout.mask[feature] > 255:
            byte = signed(layout.offset[feature])
            first = scratch.first_packed[feature]
            low = scratch.bytes[byte // WORD, byte % WORD :]
            high = scratch.bytes[(byte + 1) // WORD, (byte + 1) % WORD :]
            for row in range(n_rows):
                bin_ = signed(low[WORD * row]) | signed(high[WORD * row]) << 8
                add_pair(scratch.packed, 2 * (first + bin_), scratch.pairs[2 * row], scratch.pairs[2 * row + 1])


@helper
def _unpack(layout: BinLayout, scratch: _CountScratch, sums: np.ndarray) -> None:
    """Move the packed pairs into `sums`."""
    for feature in range(len(layout.n_bins)):
        packed = scratch.packed[2 * scratch.first_packed[feature] :]
        n_bins = signed(layout.n_bins[feature])
        for bin_ in range(n_bins):
            counted = packed[unsigned(2 * bin_)]
            gradient = packed[unsigned(2 * bin_ + 1)]
            cell = NEWTON_SLOTS * bin_
            sums[unsigned(cell + WEIGHT)] += counted >> COUNT_BITS
            sums[unsigned(cell + VALUE)] += gradient
            sums[unsigned(cell + ROWS)] += counted & (2**COUNT_BITS - 1)
            packed[unsigned(2 * bin_)] = packed[unsigned(2 * bin_ + 1)] = 0
        sums = sums[NEWTON_SLOTS * n_bins :]


def transpose_bins(bins: np.ndarray, layout: BinLayout) -> np.ndarray:
    """Return the bins as uint8 (bytes per row, rows), without the padding."""
    columns = np.empty((_bytes_in_use(layout), len(bins)), np.uint8)
    _transpose(bins, columns)
    return columns


def _bytes_in_use(layout: BinLayout) -> int:
    return int(layout.offset[-1]) + 1 + int(layout.mask[-1] > 255)


@kernel(writes=("columns",))
def _transpose(bins: np.ndarray, columns: np.ndarray) -> None:
    for start in range(0, len(bins), _TRANSPOSED_ROWS):
        rows = bins[start : start + _TRANSPOSED_ROWS]
        for byte in range(len(columns)):
            column = columns[byte, start:]
            for row in range(len(rows)):
                column[row] = rows[row, byte]
