"""Histograms of whole rows: for each bin of each feature, the sums of hessians, gradients and rows.

A chunk of a node's rows is gathered, word by word. Each word's eight bytes then go into eight histograms of 256 pairs,
which together fit the first-level cache, at one vector addition each. Two-byte features are counted one at a time.
"""

from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import add_pair, prefetch
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.models.trees.boosting.fixed_point import COUNT_BITS, PACKED_ROWS
from dmlx.models.trees.boosting.shards import WORD, Shard
from dmlx.models.trees.histogram import VALUE, WEIGHT
from dmlx.models.trees.layout import CACHE_LINE, BinLayout
from dmlx.models.trees.splitting import NEWTON_SLOTS, ROWS

_CHUNK = 2048
_LOOKAHEAD = 32
_BYTE_BINS = 256


class _Scratch(NamedTuple):
    words: np.ndarray  # uint64 (words a row, _CHUNK and a spare line, so that they fall into different cache sets)
    bytes: np.ndarray  # uint8: the same memory
    pairs: np.ndarray  # int64 (2 * _CHUNK,)
    packed: np.ndarray  # int64: a pair for each value of each byte, then for each bin of each two-byte feature
    first_packed: np.ndarray  # int64 (features,): where its pairs start


def count_nodes(
    shard: Shard, pairs: np.ndarray, order: np.ndarray, ranges: np.ndarray, layout: BinLayout
) -> np.ndarray:
    """int64 (nodes, NEWTON_SLOTS × all bins), of the nodes whose rows are these `ranges` of `order`."""
    n_bytes, wide_bins = len(shard.columns), np.where(layout.mask > 255, layout.n_bins, 0).astype(np.int64)
    after_bytes = n_bytes * _BYTE_BINS + np.cumsum(wide_bins)
    first_packed = np.where(wide_bins, after_bytes - wide_bins, layout.offset.astype(np.int64) * _BYTE_BINS)
    words = np.empty((-(-n_bytes // WORD), _CHUNK + CACHE_LINE // WORD), np.uint64)
    packed = np.zeros(2 * after_bytes[-1], np.int64)
    scratch = _Scratch(words, words.view(np.uint8), np.empty(2 * _CHUNK, np.int64), packed, first_packed)
    sums = np.zeros((len(ranges), NEWTON_SLOTS * int(layout.n_bins.sum())), np.int64)
    _count(shard.bins.view(np.uint64), pairs, order, ranges, layout, n_bytes, scratch, sums)
    return sums


@kernel(writes=("scratch", "sums"))
def _count(
    words: np.ndarray,
    pairs: np.ndarray,
    order: np.ndarray,
    ranges: np.ndarray,
    layout: BinLayout,
    n_bytes: int,
    scratch: _Scratch,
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
def _gather(words: np.ndarray, pairs: np.ndarray, rows: np.ndarray, scratch: _Scratch) -> int:
    """Copy those of the first _CHUNK `rows` that have weight, and return their number."""
    n_kept = unsigned(0)
    for at in range(min(_CHUNK, len(rows))):
        ahead = signed(rows[unsigned(min(at + _LOOKAHEAD, len(rows) - 1))])
        prefetch(words, ahead * words.shape[1])
        prefetch(pairs, 2 * ahead)
        row = rows[at]
        for word in range(len(scratch.words)):
            scratch.words[word, n_kept] = words[row, word]
        counted, gradient = pairs[row, 0], pairs[row, 1]
        scratch.pairs[n_kept + n_kept], scratch.pairs[n_kept + n_kept + unsigned(1)] = counted, gradient
        n_kept += unsigned(counted & 1)
    return signed(n_kept)


@helper
def _add_bytes(n_bytes: int, n_rows: int, scratch: _Scratch) -> None:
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
def _add_lanes(first: int, n_lanes: int, n_rows: int, scratch: _Scratch) -> int:
    """Count `n_lanes` bytes of one word."""
    values, packed = scratch.bytes[first // WORD, first % WORD :], scratch.packed[2 * _BYTE_BINS * first :]
    for row in range(n_rows):
        counted, gradient = scratch.pairs[unsigned(2 * row)], scratch.pairs[unsigned(2 * row + 1)]
        for lane in range(n_lanes):
            add_pair(packed, 2 * (_BYTE_BINS * lane + values[unsigned(WORD * row + lane)]), counted, gradient)
    return n_lanes


@helper
def _add_wide_features(layout: BinLayout, n_rows: int, scratch: _Scratch) -> None:
    """Their bytes were counted as well, into pairs that nothing reads."""
    for feature in range(len(layout.mask)):
        if layout.mask[feature] > 255:
            byte, first = signed(layout.offset[feature]), scratch.first_packed[feature]
            low, high = (
                scratch.bytes[byte // WORD, byte % WORD :],
                scratch.bytes[(byte + 1) // WORD, (byte + 1) % WORD :],
            )
            for row in range(n_rows):
                bin_ = signed(low[WORD * row]) | signed(high[WORD * row]) << 8
                add_pair(scratch.packed, 2 * (first + bin_), scratch.pairs[2 * row], scratch.pairs[2 * row + 1])


@helper
def _unpack(layout: BinLayout, scratch: _Scratch, sums: np.ndarray) -> None:
    """Move the packed pairs into `sums`."""
    for feature in range(len(layout.n_bins)):
        packed, n_bins = scratch.packed[2 * scratch.first_packed[feature] :], signed(layout.n_bins[feature])
        for bin_ in range(n_bins):
            counted, gradient, cell = packed[unsigned(2 * bin_)], packed[unsigned(2 * bin_ + 1)], NEWTON_SLOTS * bin_
            sums[unsigned(cell + WEIGHT)] += counted >> COUNT_BITS
            sums[unsigned(cell + VALUE)] += gradient
            sums[unsigned(cell + ROWS)] += counted & (2**COUNT_BITS - 1)
            packed[unsigned(2 * bin_)] = packed[unsigned(2 * bin_ + 1)] = 0
        sums = sums[NEWTON_SLOTS * n_bins :]
