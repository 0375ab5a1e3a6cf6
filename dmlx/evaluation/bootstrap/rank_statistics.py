"""Quantiles and areas, by walking up sorted rows with each replicate's counts.

The sorted rows come in segments, which may lie in different tasks. A walk asks for a step over all of them, combines
what they give, and asks again if a segment has to know what came before it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.sketch import MISSING_KEY, to_keys
from dmlx.data.sources import offsets_of
from dmlx.engine.caching import reserve
from dmlx.evaluation.bootstrap.draws import Draws, Window, counts_in, window_of
from dmlx.jit import helper, kernel, signed, unsigned
from dmlx.metrics.confusion import ratio
from dmlx.sampling.holdout import shuffled_within
from dmlx.sampling.ranges import range_starts, sampled_rows
from dmlx.sampling.sampling_units import MAX_GROUPS, numbered_within

_AS_FLOAT = np.arange(256.0)  # a look-up is quicker than converting one count at a time


class Order(NamedTuple):
    """Rows sorted by cell and then by key, with NaN last."""

    starts: np.ndarray  # int64 (segments + 1,)
    positions: np.ndarray  # uint32 (rows,): in the window
    values: np.ndarray  # float64 (rows,)
    ends_tie: np.ndarray  # bool (rows,)


class Segments(NamedTuple):
    """Each (segments,). A segment lies in one cell, and is either whole ties or a piece of a single tie."""

    cells: np.ndarray
    is_tie: np.ndarray
    continues: np.ndarray  # whether it is a further piece of the tie before

    @classmethod
    def whole_cells(cls, n_cells: int) -> "Segments":
        return cls(np.arange(n_cells), np.zeros(n_cells, bool), np.zeros(n_cells, bool))

    @property
    def are_cells(self) -> bool:
        return len(self.cells) == self.cells[-1] + 1


# Arrays are (replicates, segments, any). A step takes counts, an order, and what was given with the request.
Step = Callable[[np.ndarray, Order, Any], np.ndarray]
Ask = Callable[[Step, np.ndarray | None], np.ndarray]
Walk = Callable[[Ask, Segments], np.ndarray]  # gives (replicates, cells, results)


def _by_cell(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.flatnonzero(np.diff(cells, prepend=-1)), axis=1)


def _before(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """For each segment, the sum of the earlier ones in its cell."""
    sums = np.zeros_like(values)
    for at in np.flatnonzero(cells[1:] == cells[:-1]):
        sums[:, at + 1] = sums[:, at] + values[:, at]
    return sums


def walk_areas(ask: Ask, segments: Segments, with_precision: bool) -> np.ndarray:
    """The fields of `Areas`. Keys are negated scores, and values are weights, negated for the negatives."""
    if segments.are_cells:
        sums = ask(partial(_area_sums, with_precision=with_precision), None)
    else:
        sums = _joined_area_sums(ask, segments, with_precision)
    area, precision, found, mistaken = np.moveaxis(sums, -1, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.stack([area / (2 * found * mistaken), precision / found, found], axis=-1)


def _joined_area_sums(ask: Ask, segments: Segments, with_precision: bool) -> np.ndarray:
    """The pieces of a tie are first added up. What lies above only adds to an area, but precision is walked again."""
    alone = ask(partial(_area_sums, with_precision=False), None)
    heads = np.flatnonzero(~segments.continues)
    weights = np.add.reduceat(alone[..., 2:], heads, 1)
    is_tie = segments.is_tie[heads]
    cells = segments.cells[heads]
    above = _before(weights, cells)
    positive, negative = np.moveaxis(weights, -1, 0)
    area = 2 * above[..., 0] * negative + np.where(is_tie, positive * negative, alone[:, heads, 0])
    precision = positive * ratio(above[..., 0] + positive, (above + weights).sum(axis=-1))
    if with_precision:
        walked = ask(partial(_area_sums, with_precision=True), above[:, np.cumsum(~segments.continues) - 1])
        precision = np.where(is_tie, precision, walked[:, heads, 1])
    return _by_cell(np.stack([area, precision, positive, negative], axis=-1), cells)


def _area_sums(counts: np.ndarray, order: Order, above: np.ndarray | None, with_precision: bool) -> np.ndarray:
    """Twice the area, the summed precision, and the weights of positives and negatives, which start from `above`."""
    out = np.zeros((len(counts), len(order.starts) - 1, 4))
    out[..., 2:] = 0 if above is None else above
    _fill_areas(counts, order, with_precision, out)
    return out


@kernel(writes=("out",))
def _fill_areas(counts: np.ndarray, order: Order, with_precision: bool, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            rows = slice(order.starts[segment], order.starts[segment + 1])
            own = Order(order.starts, order.positions[rows], order.values[rows], order.ends_tie[rows])
            # With a constant flag, the walk that needs no precision is compiled without its division.
            if with_precision:
                _walk_segment(counts[at], own, True, out[at, segment])
            else:
                _walk_segment(counts[at], own, False, out[at, segment])


@helper
def _walk_segment(counts: np.ndarray, rows: Order, with_precision: bool, out: np.ndarray) -> None:
    area = 0.0
    precision = 0.0
    found = out[2]
    mistaken = out[3]
    found_before = found
    mistaken_before = mistaken
    for row in range(len(rows.positions)):
        weight = _AS_FLOAT[counts[rows.positions[row]]] * rows.values[row]
        found = found + 0.5 * (abs(weight) + weight)
        mistaken = mistaken + 0.5 * (abs(weight) - weight)
        if rows.ends_tie[row]:
            area += (mistaken - mistaken_before) * (found + found_before)
            if with_precision and found > 0:
                precision += (found - found_before) * found / (found + mistaken)
            found_before = found
            mistaken_before = mistaken
    out[0] = area
    out[1] = precision
    out[2] = found
    out[3] = mistaken


def walk_quantiles(ask: Ask, segments: Segments, shares: Sequence[float]) -> np.ndarray:
    """Quantiles of the values that are not NaN, interpolated as in NumPy. `shares` must ascend."""
    drawn = ask(_count_drawn, None)
    cells = segments.cells
    last = _by_cell(drawn, cells) - 1
    places = np.array(shares) * last
    lower = places.astype(np.int64)
    ranks = np.stack([lower, np.minimum(lower + 1, last)], axis=-1).reshape(*lower.shape[:2], -1)
    own = ranks[:, cells] - _before(drawn, cells)
    values = _by_cell(ask(_values_at, np.where(own < drawn, own, -1)), cells)
    low = values[..., ::2]
    high = values[..., 1::2]
    return np.where(last < 0, np.nan, low + (places - lower) * (high - low))


def _count_drawn(counts: np.ndarray, order: Order, given: None) -> np.ndarray:
    out = np.empty((len(counts), len(order.starts) - 1, 1), np.int64)
    _fill_drawn(counts, order, out)
    return out


@kernel(writes=("out",))
def _fill_drawn(counts: np.ndarray, order: Order, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            rows = slice(order.starts[segment], order.starts[segment + 1])
            own = counts[at]
            positions = order.positions[rows]
            values = order.values[rows]
            total = 0
            for row in range(len(positions)):
                total += own[positions[row]] * (values[row] == values[row])
            out[at, segment, 0] = total


def _values_at(counts: np.ndarray, order: Order, ranks: np.ndarray) -> np.ndarray:
    """The value at each rank among a segment's draws, or 0 for a negative rank."""
    out = np.zeros(ranks.shape)
    _fill_values(counts, order, ranks, out)
    return out


@kernel(writes=("out",))
def _fill_values(counts: np.ndarray, order: Order, ranks: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for segment in range(len(order.starts) - 1):
            own, row, passed = counts[at], order.starts[segment], 0  # `passed` counts the draws before `row`
            for which in range(ranks.shape[2]):
                rank = ranks[at, segment, which]
                if rank >= 0:
                    row, passed = _row_at(own, order.positions, rank, row, passed)
                    out[at, segment, which] = order.values[row]


@helper
def _row_at(counts: np.ndarray, positions: np.ndarray, rank: int, row: int, passed: int) -> tuple[int, int]:
    while passed <= rank:
        passed += signed(counts[positions[unsigned(row)]])
        row += 1
    while passed > rank:
        row -= 1
        passed -= signed(counts[positions[unsigned(row)]])
    return row, passed


BYTES_PER_ROW = 32
_MAX_IN_ONE_TASK = 2**22  # rows × (1 + orders), which take 48 bytes each at the peak of sorting
_STEPS_PER_TASK = 2**29
_RANGE_ROWS = 2**19
_RANGES_PER_TASK = 2
_RESULTS_AT_ONCE = 2**21  # replicates × segments
_MIN_POOLS = 1024  # in a stratum, so that a small one keeps its variance


class Ranked(NamedTuple):
    """A block's rows, for one or more orders."""

    units: np.ndarray  # int64 (rows,)
    keys: np.ndarray  # float64 (orders, rows): what to sort by
    values: np.ndarray  # float64 (orders, rows): what the walk reads


def resampled_ranks(
    blocks: engine.Blocks, draws: Draws, walk: Walk, n_rows: int, n_orders: int = 1, is_paired: bool = False
) -> np.ndarray:
    """From blocks of `Ranked`, (replicates, cells, orders, results).

    With `is_paired`, other keys for the same rows get the same resamples.
    """
    if n_rows * (1 + n_orders) <= _MAX_IN_ONE_TASK:
        whole = engine.stage("bootstrap-sort", broadcast=True)(_sort, blocks.per_partition("bootstrap-read"), draws)
        batches = engine.split_into_partitions(draws.n_replicates, max(1, _STEPS_PER_TASK // (n_rows * n_orders)))
        make = engine.stage("bootstrap-ranks")
        return np.concatenate(engine.compute([make(_walk_batch, whole, draws, batch, walk) for batch in batches]))
    renumbers = draws.sizes.sum() > MAX_GROUPS
    if renumbers and (n_orders > 1 or is_paired):
        pools = np.minimum(draws.sizes, np.maximum(_MIN_POOLS, draws.sizes * MAX_GROUPS // draws.sizes.sum()))
        blocks = blocks.map(_pool, draws, pools)
        draws = draws._replace(sizes=pools)
        renumbers = False
    in_ranges = partial(_walk_in_ranges, blocks.numbered(), draws, walk, n_rows, renumbers)
    return np.stack(engine.run_concurrently([partial(in_ranges, order) for order in range(n_orders)], 2), axis=2)


def _sort(runs: list[list[Ranked]], draws: Draws) -> tuple[Window, list[Order]]:
    units, keys, values = (np.concatenate(parts, axis=-1) for parts in zip(*chain(*runs), strict=True))
    window, positions = window_of(units, draws)
    cells = draws.cells_of(units).astype(np.uint16)
    starts = offsets_of(np.bincount(cells, minlength=draws.n_cells))
    orders = []
    for own_keys, own_values in zip(keys, values, strict=True):
        order, ends_tie = _in_order(cells, own_keys)
        orders.append(Order(starts, positions[order].astype(np.uint32), own_values[order], ends_tie))
    return window, orders


def _in_order(cells: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of the rows and, in it, whether each ends a tie."""
    order = np.lexsort((keys, cells))
    cells = cells[order]
    keys = keys[order]
    return order, np.append((keys[1:] != keys[:-1]) | (cells[1:] != cells[:-1]), True)[: len(order)]


def _walk_batch(whole: tuple[Window, list[Order]], draws: Draws, batch: range, walk: Walk) -> np.ndarray:
    window, orders = whole
    segments = Segments.whole_cells(draws.n_cells)
    found = [
        np.stack([walk(partial(_ask_here, counts, order), segments) for order in orders], 2)
        for counts in counts_in(window, draws, batch)
    ]
    return np.concatenate(found)


def _ask_here(counts: np.ndarray, order: Order, step: Step, given: np.ndarray | None) -> np.ndarray:
    return step(counts, order, given)


def _pool(block: Ranked, draws: Draws, pools: np.ndarray) -> Ranked:
    strata = draws.strata_of(block.units)
    places = shuffled_within(block.units, offsets_of(draws.sizes), draws.key)
    return block._replace(units=offsets_of(pools)[strata] + places % pools[strata])


class _Range(NamedTuple):
    """Sorted rows, as in `Order`."""

    starts: np.ndarray
    units: np.ndarray
    values: np.ndarray
    ends_tie: np.ndarray
    bounds: np.ndarray  # int64 (segments, 3): the cell, the first key and the last


def _walk_in_ranges(
    numbered: engine.Blocks, draws: Draws, walk: Walk, n_rows: int, renumbers: bool, order: int
) -> np.ndarray:
    shared = engine.broadcast("bootstrap-draws", draws)
    ranges = _sorted_ranges(numbered, shared, order, n_rows)
    outlines = engine.compute(ranges.map(_outline, shared).per_partition("bootstrap-outline"))
    bounds, counts = zip(*chain(*outlines), strict=True)
    firsts = np.cumsum([offsets_of(draws.sizes)[:-1], *counts], axis=0) if renumbers else [None] * len(counts)
    cells, lowest, highest = np.concatenate(bounds).T
    continues = np.append(False, (cells[1:] == cells[:-1]) & (lowest[1:] == highest[:-1]))
    ends = offsets_of(list(map(len, bounds)))
    size = max(1, _RESULTS_AT_ONCE // len(cells))

    def ask(batch: range, step: Step, given: np.ndarray | None) -> np.ndarray:
        parts = [None] * len(bounds) if given is None else np.split(given, ends[1:-1], axis=1)
        make = engine.stage("bootstrap-ranks")
        requests = list(zip(firsts, parts, strict=False))
        nodes = [
            make(_step_ranges, run.args[0], requests[run.first : run.first + len(own)], shared, batch, step)
            for run, own in zip(ranges.partitions, outlines, strict=True)
        ]
        return np.concatenate(list(chain(*engine.compute(nodes))), axis=1)

    batches = (range(draws.n_replicates)[start : start + size] for start in range(0, draws.n_replicates, size))
    segments = Segments(cells, lowest == highest, continues)
    return np.concatenate([walk(partial(ask, batch), segments) for batch in batches])


def _sorted_ranges(numbered: engine.Blocks, draws: engine.Task, order: int, n_rows: int) -> engine.Blocks:
    """Ranges are cut by cell, key and block, so that even one long tie is spread."""
    sample = np.concatenate(
        engine.compute(numbered.map(_sample, draws, order, _RANGE_ROWS).per_partition("bootstrap-sample", _stacked))
    )
    edges = sample[np.lexsort(sample.T[::-1])[range_starts(len(sample))]]
    dealt = numbered.map(_deal, draws, order, engine.broadcast("edges", edges))
    spill = reserve(n_rows * BYTES_PER_ROW)
    shuffled = dealt.shuffle_rows("bootstrap", engine.split_into_partitions(len(edges) + 1, _RANGES_PER_TASK), spill)
    return shuffled.map(_sort_range, draws).map(spill).persist("bootstrap-sort")


def _stacked(samples: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(samples))


def _sort_keys(values: np.ndarray) -> np.ndarray:
    keys = to_keys(values)
    return np.where(keys == MISSING_KEY, np.iinfo(np.int64).max, keys)


def _sample(numbered: tuple[int, Ranked], draws: Draws, order: int, range_rows: int) -> np.ndarray:
    number, block = numbered
    rows = sampled_rows(number, len(block.units), range_rows)
    cells = draws.cells_of(block.units[rows])
    keys = _sort_keys(block.keys[order, rows])
    return np.column_stack([cells, keys, np.full(len(rows), number)])


def _deal(numbered: tuple[int, Ranked], draws: Draws, order: int, edges: np.ndarray) -> engine.Addressed:
    number, block = numbered
    keys = _sort_keys(block.keys[order])
    ranges = np.empty(len(block.units), np.int64)
    _find_ranges(edges, draws.cells_of(block.units), keys, number, ranges)
    return engine.Addressed(ranges, (block.units, keys, block.values[order]))


@kernel(writes=("ranges",))
def _find_ranges(edges: np.ndarray, cells: np.ndarray, keys: np.ndarray, block: int, ranges: np.ndarray) -> None:
    for row in range(len(ranges)):
        low = 0
        high = len(edges)
        while low < high:
            middle = (low + high) // 2
            if (edges[middle, 0], edges[middle, 1], edges[middle, 2]) <= (cells[row], keys[row], block):
                low = middle + 1
            else:
                high = middle
        ranges[row] = low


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
    """The bounds of its segments, and its rows in each stratum."""
    return rows.bounds, np.bincount(draws.strata_of(rows.units), minlength=len(draws.sizes)).astype(np.int32)


def _step_ranges(ranges: list[_Range], requests: list[tuple], draws: Draws, batch: range, step: Step) -> list:
    """A request has the range's first unit in each stratum if rows are numbered again, and what `step` is given."""
    found = []
    for rows, (firsts, given) in zip(ranges, requests, strict=True):
        if not len(rows.units):
            continue
        units = rows.units if firsts is None else numbered_within(draws.strata_of(rows.units), firsts)
        window, positions = window_of(units, draws)
        parts = []
        done = 0
        order = Order(rows.starts, positions.astype(np.uint32), rows.values, rows.ends_tie)
        for counts in counts_in(window, draws, batch):
            parts.append(step(counts, order, None if given is None else given[done : done + len(counts)]))
            done += len(counts)
        found.append(np.concatenate(parts))
    return found
