"""A node's rows, their totals, and their histograms over a feature's bins. Every sum is an integer.

A sample is one word: row (32 bits), class (16) and bootstrap count (16). A histogram cell has a slot for each class
that occurs in the node, which deep in a tree is two or three; for regression, the weight and the weighted target.
"""

from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import count_bits, load_uint16, lowest_bit, prefetch, take_marks
from dmlx.jit import helper, signed, unsigned
from dmlx.models.trees.layout import CACHE_LINE, BinLayout

LOOKAHEAD = 24  # rows between asking memory for one and using it
MAX_ROWS = 2**32 - 1
WEIGHT, VALUE, SQUARE, TARGET = range(4)  # fixed-point w, wy, wy² and y

_CHUNK = 256  # rows that stay in cache while all of a batch's features are counted
_LANES = 8  # features that are counted in one visit to a row
_LANE = np.dtype([("offset", np.int64), ("mask", np.int64), ("base", np.int64)])
_UNROLLED = 4


class BinnedRows(NamedTuple):
    bins: np.ndarray  # uint8 (rows, stride)
    classes: np.ndarray  # uint16 (rows,); zeros for regression
    stats: np.ndarray  # int64 (rows, k): nothing for unweighted classes, WEIGHT for weighted ones, all four otherwise


class NodeStats(NamedTuple):
    """A node's totals. Those of each slot are in `Histograms.totals`."""

    n_rows: int
    weight: int
    n_slots: int  # 1 in a node that is pure
    squares: int  # for regression, the sum of SQUARE


class Histograms(NamedTuple):
    """Scratch space. The first three hold the bins of several features one after another, and are zero when idle."""

    sums: np.ndarray  # int64 (bins * slots,)
    counts: np.ndarray  # uint32 (bins,): distinct rows, kept only if min_samples_leaf needs them
    marks: np.ndarray  # uint8 (bins,): which bins are occupied
    occupied: np.ndarray  # uint16: one feature's occupied bins, in the order of the sweep
    totals: np.ndarray  # int64 (slots,)
    class_totals: np.ndarray  # int64 (classes,), zero when idle
    slot_of_class: np.ndarray  # uint16 (classes,)
    class_of_slot: np.ndarray  # uint16 (slots,)
    lanes: np.ndarray  # _LANE: where each feature of the batch is in a row, and in the first three arrays


class _Form(NamedTuple):
    """Which of the work of counting a row is needed."""

    n_slots: int
    regression: bool
    counted: bool
    plain: bool  # no weights, features of one byte, and rows of one cache line


class _Row(NamedTuple):
    """What one sample adds to each histogram."""

    address: int
    slot: int
    weight: int
    value: int
    form: _Form


def allocate_histograms(layout: BinLayout, n_classes: int, n_features: int) -> Histograms:
    """Room for any `n_features` features at once."""
    n_slots, most_bins = max(2, n_classes), int(layout.n_bins.max())
    n_bins = int(np.sort(layout.n_bins)[-n_features:].sum()) + 64 * n_features
    return Histograms(
        sums=np.zeros(n_bins * n_slots, np.int64),
        counts=np.zeros(n_bins, np.uint32),
        marks=np.zeros(n_bins, np.uint8),
        occupied=np.zeros(most_bins + _UNROLLED, np.uint16),
        totals=np.zeros(n_slots, np.int64),
        class_totals=np.zeros(n_slots, np.int64),
        slot_of_class=np.zeros(n_slots, np.uint16),
        class_of_slot=np.zeros(n_slots, np.uint16),
        lanes=np.zeros(n_features, _LANE),
    )


@helper
def make_sample(row: int, class_: int, count: int) -> int:
    return signed(row) | signed(class_) << 32 | signed(count) << 48


@helper
def row_of(sample: int) -> int:
    return sample & 0xFFFFFFFF


@helper
def _class_of(sample: int) -> int:
    return (sample >> 32) & 0xFFFF


@helper
def _count_of(sample: int) -> int:
    return sample >> 48


@helper
def _weight_of(rows: BinnedRows, sample: int) -> int:
    return _count_of(sample) * rows.stats[row_of(sample), WEIGHT] if rows.stats.shape[1] else _count_of(sample)


@helper
def is_regression(rows: BinnedRows) -> bool:
    return rows.stats.shape[1] > 1


@helper
def tally(rows: BinnedRows, samples: np.ndarray, space: Histograms) -> NodeStats:
    if is_regression(rows):
        return _tally_targets(rows, samples, space)
    if len(space.class_totals) == 2:
        # The same sums as below, in a form that vectorises.
        weight, second = 0, 0
        for at in range(len(samples)):
            own = _weight_of(rows, samples[at])
            weight, second = weight + own, second + (own & -_class_of(samples[at]))
        space.class_totals[0], space.class_totals[1] = weight - second, second
    else:
        for at in range(len(samples)):
            space.class_totals[_class_of(samples[at])] += _weight_of(rows, samples[at])
    n_slots, weight = unsigned(0), 0
    for class_ in range(len(space.class_totals)):
        total = space.class_totals[class_]
        space.slot_of_class[class_], space.class_of_slot[n_slots], space.totals[n_slots] = n_slots, class_, total
        space.class_totals[class_] = 0
        n_slots, weight = n_slots + unsigned(total > 0), weight + total
    return NodeStats(len(samples), weight, signed(n_slots), 0)


@helper
def _tally_targets(rows: BinnedRows, samples: np.ndarray, space: Histograms) -> NodeStats:
    weight, value, square, differences = 0, 0, 0, 0
    first = rows.stats[row_of(samples[0]), TARGET]
    for at in range(len(samples)):
        stats, count = rows.stats[row_of(samples[at])], _count_of(samples[at])
        weight += count * stats[WEIGHT]
        value += count * stats[VALUE]
        square += count * stats[SQUARE]
        differences |= stats[TARGET] ^ first
    space.totals[WEIGHT], space.totals[VALUE] = weight, value
    return NodeStats(len(samples), weight, 2 if differences else 1, square)


@helper
def add_samples(
    rows: BinnedRows,
    layout: BinLayout,
    samples: np.ndarray,
    batch: np.ndarray,
    n_slots: int,
    counted: bool,
    space: Histograms,
) -> None:
    """Add `samples` to the histograms of the features in `batch`, which lie one after another from bin 0."""
    base, is_plain = 0, rows.stats.shape[1] == 0 and layout.stride <= CACHE_LINE
    for at in range(len(batch)):
        lane, feature = space.lanes[at], batch[at]
        lane["offset"], lane["mask"], lane["base"] = layout.offset[feature], layout.mask[feature], base
        is_plain &= layout.mask[feature] == 255
        base += span_of(layout.n_bins[feature])
    for start in range(0, len(samples), _CHUNK):
        ahead, n_rows = samples[start:], min(_CHUNK, len(samples) - start)
        for first in range(0, len(batch), _LANES):
            lanes = space.lanes[first : min(first + _LANES, len(batch))]
            # Each call is compiled for its own constant form.
            if is_regression(rows):
                _add_rows(rows, ahead, n_rows, lanes, _Form(2, True, counted, False), space)
            elif counted:
                _add_rows(rows, ahead, n_rows, lanes, _Form(n_slots, False, True, False), space)
            elif not is_plain:
                _add_rows(rows, ahead, n_rows, lanes, _Form(n_slots, False, False, False), space)
            elif n_slots == 2:
                _add_rows(rows, ahead, n_rows, lanes, _Form(2, False, False, True), space)
            else:
                _add_rows(rows, ahead, n_rows, lanes, _Form(n_slots, False, False, True), space)


@helper
def _add_rows(
    rows: BinnedRows,
    samples: np.ndarray,
    n_rows: int,
    lanes: np.ndarray,
    form: _Form,
    space: Histograms,
) -> None:
    """Add the first `n_rows` samples to at most _LANES histograms, and start fetching the rows after them."""
    stride, n_lanes = rows.bins.shape[1], len(lanes)
    for at in range(n_rows):
        if at + LOOKAHEAD < len(samples):
            _prefetch_row(rows, row_of(samples[at + LOOKAHEAD]), lanes, form)
        sample = samples[at]
        slot = 0 if form.regression else signed(space.slot_of_class[_class_of(sample)])
        value = _count_of(sample) * rows.stats[row_of(sample), VALUE] if form.regression else 0
        weight = _count_of(sample) if form.plain else _weight_of(rows, sample)
        row = _Row(row_of(sample) * stride, slot, weight, value, form)
        # Written out, because a loop over so few lanes costs more than their work.
        _add_to_lane(rows, row, lanes[0], space)
        if n_lanes > 1:
            _add_to_lane(rows, row, lanes[1], space)
        if n_lanes > 2:
            _add_to_lane(rows, row, lanes[2], space)
        if n_lanes > 3:
            _add_to_lane(rows, row, lanes[3], space)
        if n_lanes > 4:
            _add_to_lane(rows, row, lanes[4], space)
        if n_lanes > 5:
            _add_to_lane(rows, row, lanes[5], space)
        if n_lanes > 6:
            _add_to_lane(rows, row, lanes[6], space)
        if n_lanes > 7:
            _add_to_lane(rows, row, lanes[7], space)


@helper
def _add_to_lane(rows: BinnedRows, row: _Row, lane: np.void, space: Histograms) -> None:
    mask = 255 if row.form.plain else lane["mask"]
    bin_ = unsigned(lane["base"] + (load_uint16(rows.bins, row.address + lane["offset"]) & mask))
    cell = unsigned(signed(bin_) * row.form.n_slots + row.slot)
    space.marks[bin_] = 1
    space.sums[cell] += row.weight
    if row.form.regression:
        space.sums[cell + unsigned(VALUE)] += row.value
    if row.form.counted:
        space.counts[bin_] += 1


@helper
def _prefetch_row(rows: BinnedRows, row: int, lanes: np.ndarray, form: _Form) -> None:
    stride = rows.bins.shape[1]
    if form.plain:
        prefetch(rows.bins, row * stride)
        return
    prefetch(rows.bins, row * stride + lanes[0]["offset"])
    if stride > CACHE_LINE:
        for lane in range(1, len(lanes)):
            prefetch(rows.bins, row * stride + lanes[lane]["offset"])
    if rows.stats.shape[1]:
        prefetch(rows.stats, row * rows.stats.shape[1])


@helper
def span_of(n_bins: int) -> int:
    """The bins that a feature's histogram takes up."""
    return (n_bins + 63) & ~63


@helper
def list_occupied(base: int, n_bins: int, space: Histograms) -> int:
    """List a histogram's occupied bins in `space.occupied`, unmark them, and return their number."""
    n_occupied = 0
    for first in range(0, n_bins, 64):
        marked = take_marks(space.marks, base + first)
        at, n_occupied = n_occupied, n_occupied + count_bits(marked)
        # Writing a few entries too many spares small nodes a loop whose length cannot be guessed.
        while True:
            for ahead in range(_UNROLLED):
                space.occupied[unsigned(at + ahead)] = first + lowest_bit(marked)
                marked &= marked - unsigned(1)
            at += _UNROLLED
            if not marked:
                break
    return n_occupied


@helper
def clear(occupied: np.ndarray, sums: np.ndarray, counts: np.ndarray, n_slots: int) -> None:
    if n_slots == 2:
        for at in range(len(occupied)):
            sums[2 * occupied[at]] = sums[2 * occupied[at] + 1] = counts[occupied[at]] = 0
    else:
        for slot in range(n_slots):
            for at in range(len(occupied)):
                sums[unsigned(occupied[at] * n_slots + slot)] = counts[occupied[at]] = 0
