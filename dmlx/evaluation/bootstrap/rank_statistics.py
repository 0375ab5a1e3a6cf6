"""Exact quantiles, and areas under the ROC and precision-recall curves, for every bootstrap replicate.

The rows are sorted once. A replicate is then one *scan* up the sorted rows, in which each row counts as often as it was
drawn. Up to two million rows, one task sorts them, each worker holds them once, and a task scans a batch of replicates.
More rows take a distributed sort, at 26 bytes a row, and a task scans a few ranges for all the replicates.

The sorted rows come in *segments*, which may lie in different tasks. A scan runs a step on all of them and combines the
results. It runs a second step if a segment has to know what came before it.

A range must regenerate its rows' counts without those of all the others, so the rows are numbered again, by rank. That
is still N draws from N. Where several sort orders must share their resamples, random pools of rows are drawn instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.matrices import in_order
from dmlx.data.sketch import MISSING_KEY, to_keys
from dmlx.data.sources import offsets_of
from dmlx.engine.sort import KeyedRows, range_bounds, sample_positions, sort_by_range
from dmlx.evaluation.bootstrap.area_lanes import Lanes, scan_lanes
from dmlx.evaluation.bootstrap.draws import Draws, Window, counts_in, window_of
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.metrics.confusion import ratio
from dmlx.sampling.holdout import shuffled_within
from dmlx.sampling.sampling_units import numbered_within

BYTES_PER_ROW = 32
_ROW_VISITS_PER_TASK = 2**29  # rows × sort orders × replicates
_RANGES_PER_TASK = 2
_MIN_SHARING_ORDERS = 4  # from this many on, it pays to put each row's counts side by side
_MIN_LANES = 128  # replicates that are then scanned together
_MIN_POOLS = 1024  # in a stratum, so that a small one keeps its variance
_AS_FLOAT = np.arange(256.0)  # a look-up is quicker than converting one count at a time


class SortedRows(NamedTuple):
    """Rows sorted by cell and then by key, with NaN last."""

    starts: np.ndarray  # int64 (segments + 1,)
    positions: np.ndarray  # uint32 (rows,): in the window
    values: np.ndarray  # float64 (rows,)
    ends_tie: np.ndarray  # bool (rows,)


class Segments(NamedTuple):
    """Arrays of shape (segments,). A segment lies in one cell, and holds either whole ties or part of one tie."""

    cells: np.ndarray
    is_tie: np.ndarray
    continues: np.ndarray  # whether it is a further part of the tie in the segment before

    @classmethod
    def whole_cells(cls, n_cells: int) -> "Segments":
        return cls(np.arange(n_cells), np.zeros(n_cells, bool), np.zeros(n_cells, bool))

    @property
    def are_cells(self) -> bool:
        return len(self.cells) == self.cells[-1] + 1


# A step takes the counts, some sorted rows and its input. Its input and its result are (replicates, segments, any).
ScanStep = Callable[[np.ndarray, SortedRows, Any], np.ndarray]
RunStep = Callable[[ScanStep, np.ndarray | None], np.ndarray]  # runs a step with this input on all the segments
Scan = Callable[[RunStep, Segments], np.ndarray]  # gives (replicates, cells, results)


def _sum_by_cell(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.flatnonzero(np.diff(cells, prepend=-1)), axis=1)


def _sum_before(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return, for each segment, the sum of the earlier ones in its cell."""
    sums = np.zeros_like(values)
    for segment in np.flatnonzero(cells[1:] == cells[:-1]):
        sums[:, segment + 1] = sums[:, segment] + values[:, segment]
    return sums


def scan_areas(run_step: RunStep, segments: Segments, with_precision: bool) -> np.ndarray:
    """Return the fields of `Areas`. Keys are negated scores, and values are weights, negated for the negatives."""
    if segments.are_cells:
        sums = run_step(partial(_area_sums, with_precision=with_precision), None)
    else:
        sums = _joined_area_sums(run_step, segments, with_precision)
    area, precision, true_positives, false_positives = np.moveaxis(sums, -1, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.stack(
            [area / (2 * true_positives * false_positives), precision / true_positives, true_positives], axis=-1
        )


def _joined_area_sums(run_step: RunStep, segments: Segments, with_precision: bool) -> np.ndarray:
    """Return what `_area_sums` would for whole cells, when a cell has several segments.

    The parts of a tie are added up first. The weight above a segment adds a simple term to its area, but its precision
    needs a second step.
    """
    alone = run_step(partial(_area_sums, with_precision=False), None)
    heads = np.flatnonzero(~segments.continues)
    weights = np.add.reduceat(alone[..., 2:], heads, 1)
    is_tie = segments.is_tie[heads]
    cells = segments.cells[heads]
    above = _sum_before(weights, cells)
    positive, negative = np.moveaxis(weights, -1, 0)
    area = 2 * above[..., 0] * negative + np.where(is_tie, positive * negative, alone[:, heads, 0])
    precision = positive * ratio(above[..., 0] + positive, (above + weights).sum(axis=-1))
    if with_precision:
        in_context = run_step(partial(_area_sums, with_precision=True), above[:, np.cumsum(~segments.continues) - 1])
        precision = np.where(is_tie, precision, in_context[:, heads, 1])
    return _sum_by_cell(np.stack([area, precision, positive, negative], axis=-1), cells)


def _area_sums(counts: np.ndarray, order: SortedRows, above: np.ndarray | None, with_precision: bool) -> np.ndarray:
    """Return twice the area, the summed precision, and the weights of positives and negatives, from `above` on."""
    out = np.zeros((len(counts), len(order.starts) - 1, 4))
    out[..., 2:] = 0 if above is None else above
    if counts.flags.c_contiguous:
        _fill_areas(counts, order, with_precision, out)
        return out
    lanes = np.zeros((out.shape[1], len(Lanes._fields), len(counts)))
    lanes[:, 2:4] = lanes[:, 4:] = out[..., 2:].transpose(1, 2, 0)
    for segment, sums in enumerate(lanes):
        rows = slice(order.starts[segment], order.starts[segment + 1])
        scan_lanes(
            counts.T, order.positions[rows], order.values[rows], order.ends_tie[rows], with_precision, Lanes(*sums)
        )
    return lanes[:, :4].transpose(2, 0, 1)


@kernel(writes=("out",))
def _fill_areas(counts: np.ndarray, order: SortedRows, with_precision: bool, out: np.ndarray) -> None:
    for replicate in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            rows = slice(order.starts[segment], order.starts[segment + 1])
            segment_rows = SortedRows(order.starts, order.positions[rows], order.values[rows], order.ends_tie[rows])
            # With a constant flag, the scan that needs no precision is compiled without its division.
            if with_precision:
                _scan_segment(counts[replicate], segment_rows, True, out[replicate, segment])
            else:
                _scan_segment(counts[replicate], segment_rows, False, out[replicate, segment])


@helper
def _scan_segment(counts: np.ndarray, rows: SortedRows, with_precision: bool, out: np.ndarray) -> None:
    area = 0.0
    precision = 0.0
    true_positives = out[2]
    false_positives = out[3]
    true_before = true_positives
    false_before = false_positives
    for row in range(len(rows.positions)):
        weight = _AS_FLOAT[counts[rows.positions[row]]] * rows.values[row]
        true_positives = true_positives + 0.5 * (abs(weight) + weight)
        false_positives = false_positives + 0.5 * (abs(weight) - weight)
        if rows.ends_tie[row]:
            area += (false_positives - false_before) * (true_positives + true_before)
            if with_precision and true_positives > 0:
                precision += (true_positives - true_before) * true_positives / (true_positives + false_positives)
            true_before = true_positives
            false_before = false_positives
    out[0] = area
    out[1] = precision
    out[2] = true_positives
    out[3] = false_positives


def scan_quantiles(run_step: RunStep, segments: Segments, shares: Sequence[float]) -> np.ndarray:
    """Return quantiles of the values that are not NaN, interpolated as in NumPy. `shares` must ascend."""
    drawn = run_step(_count_drawn, None)
    cells = segments.cells
    last = _sum_by_cell(drawn, cells) - 1
    places = np.array(shares) * last
    lower = places.astype(np.int64)
    ranks = np.stack([lower, np.minimum(lower + 1, last)], axis=-1).reshape(*lower.shape[:2], -1)
    local_ranks = ranks[:, cells] - _sum_before(drawn, cells)
    values = _sum_by_cell(run_step(_values_at, np.where(local_ranks < drawn, local_ranks, -1)), cells)
    low = values[..., ::2]
    high = values[..., 1::2]
    return np.where(last < 0, np.nan, low + (places - lower) * (high - low))


def _count_drawn(counts: np.ndarray, order: SortedRows, inputs: None) -> np.ndarray:
    """Return the number of draws in each segment, not counting values that are NaN."""
    out = np.empty((len(counts), len(order.starts) - 1, 1), np.int64)
    _fill_drawn(counts, order, out)
    return out


@kernel(writes=("out",))
def _fill_drawn(counts: np.ndarray, order: SortedRows, out: np.ndarray) -> None:
    for replicate in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            rows = slice(order.starts[segment], order.starts[segment + 1])
            row_counts = counts[replicate]
            positions = order.positions[rows]
            values = order.values[rows]
            total = 0
            for row in range(len(positions)):
                total += row_counts[positions[row]] * (values[row] == values[row])
            out[replicate, segment, 0] = total


def _values_at(counts: np.ndarray, order: SortedRows, ranks: np.ndarray) -> np.ndarray:
    """Return the value at each rank among a segment's draws, or 0 for a negative rank."""
    out = np.zeros(ranks.shape)
    _fill_values(counts, order, ranks, out)
    return out


@kernel(writes=("out",))
def _fill_values(counts: np.ndarray, order: SortedRows, ranks: np.ndarray, out: np.ndarray) -> None:
    for replicate in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            row_counts = counts[replicate]
            row = order.starts[segment]
            passed = 0  # the draws before `row`
            for column in range(ranks.shape[2]):
                rank = ranks[replicate, segment, column]
                if rank >= 0:
                    row, passed = _row_at(row_counts, order.positions, rank, row, passed)
                    out[replicate, segment, column] = order.values[row]


@helper
def _row_at(counts: np.ndarray, positions: np.ndarray, rank: int, row: int, passed: int) -> tuple[int, int]:
    """Move from `row` to the row of the draw with this rank. Return it, and the number of draws before it."""
    while passed <= rank:
        passed += signed(counts[positions[unsigned(row)]])
        row += 1
    while passed > rank:
        row -= 1
        passed -= signed(counts[positions[unsigned(row)]])
    return row, passed


class Ranked(NamedTuple):
    """A block's rows, for one or more sort orders, such as one for each class."""

    units: np.ndarray  # int64 (rows,)
    keys: np.ndarray  # float64 (orders, rows): what to sort by
    values: np.ndarray  # float64 (orders, rows): what the scan reads


def resampled_ranks(
    blocks: engine.Blocks, draws: Draws, scan: Scan, n_rows: int, n_orders: int = 1, is_paired: bool = False
) -> np.ndarray:
    """Return the results of `scan` on blocks of `Ranked`, as (replicates, cells, sort orders, results).

    With `is_paired`, another call with other keys for the same rows gets the same resamples.
    """
    n_together = engine.tuning.max_local_rank_values // max(1, n_rows) - 1  # the sort orders that one task can hold
    if n_together >= min(n_orders, _MIN_SHARING_ORDERS):
        groups = (slice(start, min(n_orders, start + n_together)) for start in range(0, n_orders, n_together))
        return np.concatenate([_scan_whole_orders(blocks, draws, scan, n_rows, group) for group in groups], axis=2)

    max_units = engine.tuning.max_listed_groups
    renumbers = draws.sizes.sum() > max_units
    if renumbers and (n_orders > 1 or is_paired):
        n_pools = np.minimum(draws.sizes, np.maximum(_MIN_POOLS, draws.sizes * max_units // draws.sizes.sum()))
        blocks = blocks.map(_pool, draws, n_pools)
        draws = draws._replace(sizes=n_pools)
        renumbers = False
    scans = [partial(_scan_ranges, blocks, draws, scan, n_rows, renumbers, order) for order in range(n_orders)]
    return np.stack(engine.run_concurrently(scans, 2), axis=2)


def _scan_whole_orders(blocks: engine.Blocks, draws: Draws, scan: Scan, n_rows: int, orders: slice) -> np.ndarray:
    """Sort all the rows in one task for some of the sort orders, and scan a batch of replicates in each other task."""
    parts = blocks.map(_with_orders, orders).per_partition("bootstrap-read")
    all_rows = engine.stage("bootstrap-sort", broadcast=True)(_sort, parts, draws)
    batch_size = max(1, _ROW_VISITS_PER_TASK // (n_rows * (orders.stop - orders.start)))
    batches = engine.split_into_partitions(draws.n_replicates, batch_size)
    make = engine.stage("bootstrap-ranks")
    return np.concatenate(engine.compute([make(_scan_batch, all_rows, draws, batch, scan) for batch in batches]))


def _with_orders(block: Ranked, orders: slice) -> Ranked:
    return Ranked(block.units, np.ascontiguousarray(block.keys[orders]), np.ascontiguousarray(block.values[orders]))


def _sort(partitions: list[list[Ranked]], draws: Draws) -> tuple[Window, list[SortedRows]]:
    """Sort all the rows in one task, once for each sort order."""
    units, keys, values = (np.concatenate(parts, axis=-1) for parts in zip(*chain(*partitions), strict=True))
    window, positions = window_of(units, draws)
    cells = draws.cells_of(units).astype(np.uint16)
    starts = offsets_of(np.bincount(cells, minlength=draws.n_cells))
    orders = []
    for order_keys, order_values in zip(keys, values, strict=True):
        order, ends_tie = _in_order(cells, order_keys)
        sorted_values = order_values[order]
        ends_tie = _join_negative_ties(ends_tie, sorted_values, starts)
        orders.append(SortedRows(starts, positions[order].astype(np.uint32), sorted_values, ends_tie))
    return window, orders


def _join_negative_ties(ends_tie: np.ndarray, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return `ends_tie` without the ends between two ties that have no positive row, since those change no area."""
    ends = np.flatnonzero(ends_tie)
    has_positive = np.diff(np.cumsum(values > 0)[ends], prepend=0) > 0
    joined = ends_tie.copy()
    joined[ends[:-1]] = has_positive[:-1] | has_positive[1:]
    joined[starts[starts > 0] - 1] = True
    return joined


def _in_order(cells: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the rows and, in that order, whether each row ends a tie."""
    order = np.lexsort((keys, cells)) if cells.any() else np.argsort(keys, kind="stable")
    cells = cells[order]
    keys = keys[order]
    return order, np.append((keys[1:] != keys[:-1]) | (cells[1:] != cells[:-1]), True)[: len(order)]


def _scan_batch(all_rows: tuple[Window, list[SortedRows]], draws: Draws, batch: range, scan: Scan) -> np.ndarray:
    window, orders = all_rows
    segments = Segments.whole_cells(draws.n_cells)
    is_shared = len(orders) >= _MIN_SHARING_ORDERS
    results = []
    for counts in counts_in(window, draws, batch, _MIN_LANES if is_shared else 1):
        arranged = in_order(counts, "F") if is_shared else counts  # which lets areas scan many replicates at once
        results.append(np.stack([scan(partial(_run_step_here, arranged, rows), segments) for rows in orders], 2))
    return np.concatenate(results)


def _run_step_here(counts: np.ndarray, order: SortedRows, step: ScanStep, inputs: np.ndarray | None) -> np.ndarray:
    return step(counts, order, inputs)


def _pool(block: Ranked, draws: Draws, pools: np.ndarray) -> Ranked:
    """Replace each row's unit by a random pool of its stratum, which has `pools[stratum]` of them."""
    strata = draws.strata_of(block.units)
    places = shuffled_within(block.units, offsets_of(draws.sizes), draws.key)
    return block._replace(units=offsets_of(pools)[strata] + places % pools[strata])


class _Range(NamedTuple):
    """One range of the distributed sort. Its fields are as in `SortedRows`."""

    starts: np.ndarray
    units: np.ndarray
    values: np.ndarray
    ends_tie: np.ndarray
    bounds: np.ndarray  # int64 (segments, 3): the cell, the first key and the last


def _scan_ranges(
    blocks: engine.Blocks, draws: Draws, scan: Scan, n_rows: int, renumbers: bool, order: int
) -> np.ndarray:
    """Sort the rows by the keys of one sort order, and scan the ranges for a batch of replicates at a time."""
    shared_draws = engine.broadcast("bootstrap-draws", draws)
    ranges = _sorted_ranges(blocks.numbered(), shared_draws, order, n_rows)
    outlines = engine.compute(ranges.map(_outline, shared_draws).per_partition("bootstrap-outline"))
    bounds, stratum_sizes = zip(*chain(*outlines), strict=True)
    first_units: Any = [None] * len(bounds)
    if renumbers:
        first_units = np.cumsum([offsets_of(draws.sizes)[:-1], *stratum_sizes], axis=0)[:-1]
    cells, lowest, highest = np.concatenate(bounds).T
    continues = np.append(False, (cells[1:] == cells[:-1]) & (lowest[1:] == highest[:-1]))
    segments = Segments(cells, lowest == highest, continues)
    first_segments = offsets_of(list(map(len, bounds)))

    def run_step(batch: range, step: ScanStep, inputs: np.ndarray | None) -> np.ndarray:
        by_range = [None] * len(bounds) if inputs is None else np.split(inputs, first_segments[1:-1], axis=1)
        requests = list(zip(first_units, by_range, strict=True))
        # Each task is sent only the requests of its own ranges.
        partitions = [
            engine.Partition(partition.first, iter, (requests[partition.first :][: len(outline)],))
            for partition, outline in zip(ranges.partitions, outlines, strict=True)
        ]
        stepped = ranges.zip(engine.Blocks(partitions)).map(_run_step_on_range, shared_draws, batch, step)
        results = chain(*engine.compute(stepped.per_partition("bootstrap-ranks")))
        return np.concatenate([result for result in results if result is not None], axis=1)

    replicates = range(draws.n_replicates)
    size = max(1, engine.tuning.max_rank_results // len(cells))
    batches = (replicates[start : start + size] for start in replicates[::size])
    return np.concatenate([scan(partial(run_step, batch), segments) for batch in batches])


def _run_step_on_range(pair: tuple[_Range, tuple], draws: Draws, batch: range, step: ScanStep) -> np.ndarray | None:
    """Run a step on one range. `first_units` has its first unit in each stratum, if the rows are numbered again."""
    rows, (first_units, inputs) = pair
    if not len(rows.units):
        return None
    units = rows.units if first_units is None else numbered_within(draws.strata_of(rows.units), first_units)
    window, positions = window_of(units, draws)
    sorted_rows = SortedRows(rows.starts, positions.astype(np.uint32), rows.values, rows.ends_tie)
    results = []
    n_done = 0
    for counts in counts_in(window, draws, batch):
        results.append(step(counts, sorted_rows, None if inputs is None else inputs[n_done : n_done + len(counts)]))
        n_done += len(counts)
    return np.concatenate(results)


def _sorted_ranges(numbered: engine.Blocks, draws: engine.Task, order: int, n_rows: int) -> engine.Blocks:
    """Return blocks of `_Range`. The block's number is the last field of the key, so even one long tie is spread."""
    samples = numbered.map(_sample_keys, draws, order, engine.tuning.rank_range_rows)
    sample = np.concatenate(list(chain(*engine.compute(samples.per_partition("bootstrap-sample")))))
    return sort_by_range(
        numbered.map(_keyed_rows, draws, order),
        "bootstrap",
        range_bounds(sample),
        _sort_range,
        draws,
        n_bytes=n_rows * BYTES_PER_ROW,
        ranges_per_task=_RANGES_PER_TASK,
    )


def _sample_keys(numbered: tuple[int, Ranked], draws: Draws, order: int, range_rows: int) -> np.ndarray:
    number, block = numbered
    rows = sample_positions(number, len(block.units), range_rows)
    sample = Ranked(block.units[rows], block.keys[:, rows], block.values[:, rows])
    return _keyed_rows((number, sample), draws, order).keys


def _keyed_rows(numbered: tuple[int, Ranked], draws: Draws, order: int) -> KeyedRows:
    number, block = numbered
    keys = _sort_keys(block.keys[order])
    fields = np.column_stack([draws.cells_of(block.units), keys, np.full(len(keys), number)])
    return KeyedRows(fields, (block.units, keys, block.values[order]))


def _sort_keys(values: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort as `values` do, with NaN last."""
    keys = to_keys(values)
    return np.where(keys == MISSING_KEY, np.iinfo(np.int64).max, keys)


def _sort_range(columns: tuple[np.ndarray, ...], draws: Draws) -> _Range:
    units, keys, values = columns
    cells = draws.cells_of(units).astype(np.uint16)
    order, ends_tie = _in_order(cells, keys)
    cells = cells[order]
    keys = keys[order]
    ties = np.flatnonzero(ends_tie) + 1
    # The first tie and the last may go on in other ranges.
    starts = np.unique(np.concatenate([[0], ties[:1], ties[-2:], np.flatnonzero(np.diff(cells)) + 1]))
    bounds = np.column_stack([cells[starts[:-1]], keys[starts[:-1]], keys[starts[1:] - 1]])
    return _Range(starts, units[order], values[order], ends_tie, bounds)


def _outline(rows: _Range, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of a range's segments, and its number of rows in each stratum."""
    return rows.bounds, np.bincount(draws.strata_of(rows.units), minlength=len(draws.sizes)).astype(np.int32)
