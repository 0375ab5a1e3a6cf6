"""A forest node's samples, their totals, and their histograms over a feature's bins. Every sum is an integer.

A sample is one word: row (32 bits), class (16) and bootstrap count (16). A histogram cell has a slot for each class
that occurs in the node, which deep in a tree is two or three. For regression it has the weight and the weighted target.
"""

from typing import NamedTuple

import numpy as np

from dmlx import simd
from dmlx.intrinsics import add_pair, count_bits, load_uint16, lowest_bit, prefetch, take_marks
from dmlx.jit import helper, signed, unsigned
from dmlx.models.trees.layout import CACHE_LINE, BinLayout
from dmlx.models.trees.sparse_columns import SparseColumns, no_sparse_columns
from dmlx.simd import WIDTH

LOOKAHEAD = 48  # rows between asking memory for one and using it
MAX_ROWS = 2**32 - 1
WEIGHT, VALUE, SQUARE, TARGET = range(4)  # fixed-point w, wy, wy² and y

_CHUNK = 256  # rows that stay in cache while all of a batch's features are counted
_LANES = 8  # features that are counted in one visit to a row
_LANE = np.dtype([("offset", np.int64), ("mask", np.int64), ("base", np.int64), ("n_bins", np.int64)])
_UNROLLED = 4
# For each byte, the positions of its set bits, and then of the others.
_SET_BITS = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, axis=1, stable=True).astype(np.uint16)
_ROW_BIT = 40  # while a large node is counted, a cell without weights holds its rows from this bit up
_MAX_PACKED_ROWS = 2**23
# Rows take turns among copies of small histograms, since adding to the cell of the row before must wait for that row.
_COPIES = 4
_MAX_COPIED_CELLS = 1024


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
    sparse: SparseColumns
    positions: np.ndarray  # uint32 (rows,), with `sparse`: where a row is among the node's samples, if it is one
    found: np.ndarray  # int64 (_CHUNK, 2): the listed samples that are in the node, and their bins


class _RowForm(NamedTuple):
    """Which parts of the work of counting a row are needed."""

    n_slots: int
    regression: bool
    counted: bool
    plain: bool  # no weights, and rows of one cache line
    marked: bool  # A node with many rows for each cell finds its occupied bins afterwards instead.
    copy_step: int  # from one copy of the histograms to the next, or 0 if there is only one


class _RowUpdate(NamedTuple):
    """What one sample adds to each histogram."""

    address: int
    slot: int
    weight: int
    value: int
    form: _RowForm


def allocate_histograms(layout: BinLayout, n_classes: int, n_features: int) -> Histograms:
    """Return scratch space for any `n_features` features at once."""
    n_slots = max(2, n_classes)
    max_bins = int(layout.n_bins.max())
    n_bins = int(np.sort(layout.n_bins)[-n_features:].sum()) + 64 * n_features
    return Histograms(
        sums=np.zeros(max(n_bins * n_slots, _COPIES * _MAX_COPIED_CELLS) + WIDTH, np.int64),
        counts=np.zeros(n_bins, np.uint32),
        marks=np.zeros(n_bins, np.uint8),
        occupied=np.zeros(max_bins + WIDTH, np.uint16),
        totals=np.zeros(n_slots + WIDTH, np.int64),
        class_totals=np.zeros(n_slots, np.int64),
        slot_of_class=np.zeros(n_slots, np.uint16),
        class_of_slot=np.zeros(n_slots, np.uint16),
        lanes=np.zeros(n_features, _LANE),
        sparse=no_sparse_columns(len(layout.n_bins)),
        positions=np.empty(0, np.uint32),
        found=np.empty((_CHUNK, 2), np.int64),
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
def weight_and_value(rows: BinnedRows, sample: int) -> tuple[int, int]:
    """Return what a sample of a regression adds to WEIGHT and VALUE."""
    stats = rows.stats[row_of(sample)]
    return _count_of(sample) * stats[WEIGHT], _count_of(sample) * stats[VALUE]


@helper
def is_regression(rows: BinnedRows) -> bool:
    return rows.stats.shape[1] > 1


@helper
def sum_node(rows: BinnedRows, samples: np.ndarray, space: Histograms) -> NodeStats:
    """Return the totals of `samples`. Give each class that occurs a slot, and put the slots' totals in `space`."""
    if is_regression(rows):
        return _sum_targets(rows, samples, space)
    if len(space.class_totals) == 2:
        # The same sums as below, in a form that vectorises.
        weight = 0
        second = 0
        for i in range(len(samples)):
            row_weight = _weight_of(rows, samples[i])
            weight += row_weight
            second += row_weight & -_class_of(samples[i])
        space.class_totals[0] = weight - second
        space.class_totals[1] = second
    else:
        for i in range(len(samples)):
            space.class_totals[_class_of(samples[i])] += _weight_of(rows, samples[i])
    n_slots = unsigned(0)
    weight = 0
    for class_ in range(len(space.class_totals)):
        total = space.class_totals[class_]
        space.slot_of_class[class_] = n_slots
        space.class_of_slot[n_slots] = class_
        space.totals[n_slots] = total
        space.class_totals[class_] = 0
        n_slots += unsigned(total > 0)
        weight += total
    return NodeStats(len(samples), weight, signed(n_slots), 0)


@helper
def _sum_targets(rows: BinnedRows, samples: np.ndarray, space: Histograms) -> NodeStats:
    weight = 0
    value = 0
    square = 0
    differences = 0
    first = rows.stats[row_of(samples[0]), TARGET]
    for i in range(len(samples)):
        prefetch(rows.stats, row_of(samples[unsigned(min(i + LOOKAHEAD, len(samples) - 1))]) * rows.stats.shape[1])
        stats = rows.stats[row_of(samples[i])]
        count = _count_of(samples[i])
        weight += count * stats[WEIGHT]
        value += count * stats[VALUE]
        square += count * stats[SQUARE]
        differences |= stats[TARGET] ^ first
    space.totals[WEIGHT] = weight
    space.totals[VALUE] = value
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
    base = 0
    n_lanes = 0
    are_placed = False
    for i in range(len(batch)):
        feature = batch[i]
        if len(space.positions) and _has_short_list(space.sparse, feature, len(samples), layout):
            if not are_placed:
                for position in range(len(samples)):
                    space.positions[row_of(samples[position])] = position
                are_placed = True
            _add_listed(rows, samples, feature, base, n_slots, space)
        else:
            lane = space.lanes[n_lanes]
            lane["offset"], lane["mask"], lane["base"] = layout.offset[feature], layout.mask[feature], base
            lane["n_bins"] = layout.n_bins[feature]
            n_lanes += 1
        base += span_of(layout.n_bins[feature])
    is_weighted = rows.stats.shape[1] > 0
    is_plain = not is_weighted and layout.stride <= CACHE_LINE
    n_cells = base * n_slots
    rows_per_cell = len(samples) * len(batch) // max(1, n_cells)
    is_large = not is_weighted and rows_per_cell >= 2 and len(samples) < _MAX_PACKED_ROWS
    copy_step = n_cells if is_plain and n_cells <= _MAX_COPIED_CELLS and rows_per_cell >= 2 * _COPIES else 0
    for start in range(0, len(samples), _CHUNK):
        ahead = samples[start:]
        n_rows = min(_CHUNK, len(samples) - start)
        for first in range(0, n_lanes, _LANES):
            lanes = space.lanes[first : min(first + _LANES, n_lanes)]
            # Each call is compiled for its own constant form.
            if is_regression(rows):
                _add_rows(rows, ahead, n_rows, lanes, _RowForm(2, True, counted, False, True, 0), space)
            elif is_large and is_plain:
                _add_rows(rows, ahead, n_rows, lanes, _RowForm(n_slots, False, False, True, False, copy_step), space)
            elif is_large:
                _add_rows(rows, ahead, n_rows, lanes, _RowForm(n_slots, False, False, False, False, 0), space)
            elif is_plain and counted:
                _add_rows(rows, ahead, n_rows, lanes, _RowForm(n_slots, False, True, True, True, 0), space)
            elif is_plain:
                _add_rows(rows, ahead, n_rows, lanes, _RowForm(n_slots, False, False, True, True, 0), space)
            else:
                _add_rows(rows, ahead, n_rows, lanes, _RowForm(n_slots, False, counted, False, True, 0), space)
    for copy in range(1, _COPIES if is_large and copy_step else 0):
        for cell in range(0, n_cells, WIDTH):
            copied = simd.load(space.sums, copy * copy_step + cell)
            simd.store(space.sums, cell, simd.add(simd.load(space.sums, cell), copied))
            simd.store(space.sums, copy * copy_step + cell, simd.repeat(0))
    for i in range(n_lanes if is_large else 0):
        _unpack_cells(space.lanes[i], n_slots, space)


@helper
def _unpack_cells(lane: np.void, n_slots: int, space: Histograms) -> None:
    """Move the rows that a large node counted in its cells to `counts`, and mark the occupied bins."""
    for bin_ in range(unsigned(lane["base"]), unsigned(lane["base"] + lane["n_bins"])):
        first = bin_ * unsigned(n_slots)
        n_rows = 0
        for cell in range(first, first + unsigned(n_slots)):
            n_rows += space.sums[cell] >> _ROW_BIT
            space.sums[cell] &= (1 << _ROW_BIT) - 1
        space.counts[bin_] = n_rows
        space.marks[bin_] = n_rows > 0


@helper
def _has_short_list(sparse: SparseColumns, feature: int, n_samples: int, layout: BinLayout) -> bool:
    """Counting from the rows costs less if a row's features share their cache lines."""
    longest = 2 * n_samples if layout.stride > 4 * CACHE_LINE else n_samples // 2
    return sparse.usual_bins[feature] >= 0 and sparse.starts[feature + 1] - sparse.starts[feature] < longest


@helper
def _add_listed(
    rows: BinnedRows, samples: np.ndarray, feature: int, base: int, n_slots: int, space: Histograms
) -> None:
    """Put all of the node in the feature's usual bin, and then move the listed rows to theirs."""
    sparse = space.sparse
    usual = base + sparse.usual_bins[feature]
    for slot in range(n_slots):
        space.sums[usual * n_slots + slot] = space.totals[slot]
    n_usual = len(samples)
    stop = sparse.starts[feature + 1]
    for start in range(sparse.starts[feature], stop, _CHUNK):
        n_found = unsigned(0)
        for entry in range(unsigned(start), unsigned(min(stop, start + _CHUNK))):  # with no branch to guess
            sample = samples[unsigned(min(signed(space.positions[sparse.rows[entry]]), len(samples) - 1))]
            space.found[n_found, 0] = sample
            space.found[n_found, 1] = sparse.bins[entry]
            n_found += unsigned(row_of(sample) == sparse.rows[entry])
        for i in range(n_found):
            sample = space.found[i, 0]
            bin_ = base + space.found[i, 1]
            slot = WEIGHT if is_regression(rows) else signed(space.slot_of_class[_class_of(sample)])
            _move(space.sums, usual * n_slots + slot, bin_ * n_slots + slot, _weight_of(rows, sample))
            if is_regression(rows):
                _move(space.sums, usual * n_slots + VALUE, bin_ * n_slots + VALUE, weight_and_value(rows, sample)[1])
            space.marks[unsigned(bin_)] = 1
            space.counts[unsigned(bin_)] += 1
        n_usual -= signed(n_found)
    space.marks[usual] = n_usual > 0
    space.counts[usual] = n_usual


@helper
def _move(sums: np.ndarray, source: int, target: int, amount: int) -> None:
    sums[unsigned(source)] -= amount
    sums[unsigned(target)] += amount


@helper
def _add_rows(
    rows: BinnedRows,
    samples: np.ndarray,
    n_rows: int,
    lanes: np.ndarray,
    form: _RowForm,
    space: Histograms,
) -> None:
    """Add the first `n_rows` samples to at most _LANES histograms, and start fetching the rows after them."""
    stride = rows.bins.shape[1]
    n_lanes = len(lanes)
    for i in range(n_rows):
        if i + LOOKAHEAD < len(samples):
            _prefetch_row(rows, row_of(samples[i + LOOKAHEAD]), lanes, form)
        sample = samples[i]
        slot = 0 if form.regression else signed(space.slot_of_class[_class_of(sample)])
        slot += (i & _COPIES - 1) * form.copy_step
        value = _count_of(sample) * rows.stats[row_of(sample), VALUE] if form.regression else 0
        weight = _count_of(sample) if form.plain or not form.marked else _weight_of(rows, sample)
        weight += 0 if form.marked else 1 << _ROW_BIT
        row = _RowUpdate(row_of(sample) * stride, slot, weight, value, form)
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
def _add_to_lane(rows: BinnedRows, row: _RowUpdate, lane: np.void, space: Histograms) -> None:
    bin_ = unsigned(lane["base"] + (load_uint16(rows.bins, row.address + lane["offset"]) & lane["mask"]))
    cell = unsigned(signed(bin_) * row.form.n_slots + row.slot)
    if row.form.marked:
        space.marks[bin_] = 1
    if row.form.regression:
        add_pair(space.sums, cell, row.weight, row.value)
    else:
        space.sums[cell] += row.weight
    if row.form.counted:
        space.counts[bin_] += 1


@helper
def _prefetch_row(rows: BinnedRows, row: int, lanes: np.ndarray, form: _RowForm) -> None:
    stride = rows.bins.shape[1]
    if form.plain:
        prefetch(rows.bins, row * stride)
        return
    prefetch(rows.bins, row * stride + lanes[0]["offset"])
    if CACHE_LINE < stride <= 2 * CACHE_LINE:
        prefetch(rows.bins, row * stride)
        prefetch(rows.bins, row * stride + CACHE_LINE)
        prefetch(rows.bins, row * stride + stride - 1)
    elif stride > CACHE_LINE:
        for lane in range(1, len(lanes)):
            prefetch(rows.bins, row * stride + lanes[lane]["offset"])
    if rows.stats.shape[1]:
        prefetch(rows.stats, row * rows.stats.shape[1])


@helper
def span_of(n_bins: int) -> int:
    """Return the bins that a feature's histogram takes up: a multiple of 64."""
    return (n_bins + 63) & ~63


@helper
def list_occupied(base: int, n_bins: int, space: Histograms) -> int:
    """List a histogram's occupied bins in `space.occupied`, unmark them, and return their number."""
    n_occupied = 0
    for first in range(0, n_bins, 64):
        marked = take_marks(space.marks, base + first)
        position = n_occupied
        n_occupied += count_bits(marked)
        # Writing a few entries too many spares a loop whose length cannot be guessed.
        if n_occupied - position <= _UNROLLED:
            for ahead in range(_UNROLLED):
                space.occupied[unsigned(position + ahead)] = first + lowest_bit(marked)
                marked &= marked - unsigned(1)
        else:
            for shift in range(0, 64, 8):
                byte = signed(marked >> unsigned(shift)) & 255
                bins = simd.add(simd.load(_SET_BITS, WIDTH * byte), simd.repeat(np.uint16(first + shift)))
                simd.store(space.occupied, position, bins)
                position += count_bits(byte)
    return n_occupied


@helper
def clear(occupied: np.ndarray, sums: np.ndarray, counts: np.ndarray, n_slots: int) -> None:
    """Set the occupied cells of a histogram back to zero."""
    if n_slots == 2:
        for i in range(len(occupied)):
            sums[2 * occupied[i]] = sums[2 * occupied[i] + 1] = counts[occupied[i]] = 0
    else:
        for i in range(len(occupied)):
            cell = signed(occupied[i]) * n_slots
            for slot in range(0, n_slots, WIDTH):
                simd.store_first(sums, cell + slot, n_slots - slot, simd.repeat(0))
            counts[occupied[i]] = 0
