"""Exact statistics of ranks over every replicate: quantiles, and the areas under the ROC and precision curves.

Up to two million rows, one task sorts them, each worker holds them once, and a task walks them for a batch of
replicates. More rows are shuffled into sorted ranges, at 26 bytes a row, and a task walks one range. A range must
regenerate its rows' counts without those of all the others, so there the rows are numbered again, by rank: still N
draws from N. Where several orders must share their resamples, random sets of rows are drawn as one instead.
"""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.sketch import MISSING_KEY, to_keys
from dmlx.data.sources import offsets_of
from dmlx.engine.caching import reserve
from dmlx.evaluation.bootstrap.draws import Draws, Window, counts_in, window_of
from dmlx.evaluation.bootstrap.rank_statistics import Order, Segments, Step, Walk
from dmlx.jit import kernel
from dmlx.sampling.holdout import shuffled_within
from dmlx.sampling.ranges import range_starts, sampled_rows
from dmlx.sampling.sampling_units import MOST_GROUPS, numbered_within

BYTES_A_ROW = 32
_MOST_IN_ONE_TASK = 2**22  # rows × (1 + orders), which take 48 bytes each at the peak of sorting
_STEPS_A_TASK = 2**29
_RANGE_ROWS, _RANGES_A_TASK = 2**19, 2
_RESULTS_AT_ONCE = 2**21  # replicates × segments
_FEWEST_POOLS = 1024  # in a stratum, so that a small one keeps its variance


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
    if n_rows * (1 + n_orders) <= _MOST_IN_ONE_TASK:
        whole = engine.stage("bootstrap-sort", broadcast=True)(_sort, blocks.per_partition("bootstrap-read"), draws)
        batches = engine.split_into_partitions(draws.n_replicates, max(1, _STEPS_A_TASK // (n_rows * n_orders)))
        make = engine.stage("bootstrap-ranks")
        return np.concatenate(engine.compute([make(_walk_batch, whole, draws, batch, walk) for batch in batches]))
    renumbers = draws.sizes.sum() > MOST_GROUPS
    if renumbers and (n_orders > 1 or is_paired):
        pools = np.minimum(draws.sizes, np.maximum(_FEWEST_POOLS, draws.sizes * MOST_GROUPS // draws.sizes.sum()))
        blocks, draws, renumbers = blocks.map(_pool, draws, pools), draws._replace(sizes=pools), False
    in_ranges = partial(_walk_in_ranges, blocks.numbered(), draws, walk, n_rows, renumbers)
    return np.stack(engine.run_concurrently([partial(in_ranges, order) for order in range(n_orders)], 2), axis=2)


def _sort(runs: list[list[Ranked]], draws: Draws) -> tuple[Window, list[Order]]:
    units, keys, values = (np.concatenate(parts, axis=-1) for parts in zip(*chain(*runs), strict=True))
    (window, positions), cells = window_of(units, draws), draws.cells_of(units).astype(np.uint16)
    starts, orders = offsets_of(np.bincount(cells, minlength=draws.n_cells)), []
    for own_keys, own_values in zip(keys, values, strict=True):
        order, ends_tie = _in_order(cells, own_keys)
        orders.append(Order(starts, positions[order].astype(np.uint32), own_values[order], ends_tie))
    return window, orders


def _in_order(cells: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of the rows and, in it, whether each ends a tie."""
    order = np.lexsort((keys, cells))
    cells, keys = cells[order], keys[order]
    return order, np.append((keys[1:] != keys[:-1]) | (cells[1:] != cells[:-1]), True)[: len(order)]


def _walk_batch(whole: tuple[Window, list[Order]], draws: Draws, batch: range, walk: Walk) -> np.ndarray:
    (window, orders), segments = whole, Segments.whole_cells(draws.n_cells)
    found = [
        np.stack([walk(partial(_ask_here, counts, order), segments) for order in orders], 2)
        for counts in counts_in(window, draws, batch)
    ]
    return np.concatenate(found)


def _ask_here(counts: np.ndarray, order: Order, step: Step, given: np.ndarray | None) -> np.ndarray:
    return step(counts, order, given)


def _pool(block: Ranked, draws: Draws, pools: np.ndarray) -> Ranked:
    strata, places = draws.strata_of(block.units), shuffled_within(block.units, offsets_of(draws.sizes), draws.key)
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
    ends, size = offsets_of(list(map(len, bounds))), max(1, _RESULTS_AT_ONCE // len(cells))

    def ask(batch: range, step: Step, given: np.ndarray | None) -> np.ndarray:
        parts = [None] * len(bounds) if given is None else np.split(given, ends[1:-1], axis=1)
        make, requests = engine.stage("bootstrap-ranks"), list(zip(firsts, parts, strict=False))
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
    dealt, spill = numbered.map(_deal, draws, order, engine.broadcast("edges", edges)), reserve(n_rows * BYTES_A_ROW)
    shuffled = dealt.shuffle_rows("bootstrap", engine.split_into_partitions(len(edges) + 1, _RANGES_A_TASK), spill)
    return shuffled.map(_sort_range, draws).map(spill).persist("bootstrap-sort")


def _stacked(samples: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(samples))


def _sort_keys(values: np.ndarray) -> np.ndarray:
    keys = to_keys(values)
    return np.where(keys == MISSING_KEY, np.iinfo(np.int64).max, keys)


def _sample(numbered: tuple[int, Ranked], draws: Draws, order: int, range_rows: int) -> np.ndarray:
    number, block = numbered
    rows = sampled_rows(number, len(block.units), range_rows)
    cells, keys = draws.cells_of(block.units[rows]), _sort_keys(block.keys[order, rows])
    return np.column_stack([cells, keys, np.full(len(rows), number)])


def _deal(numbered: tuple[int, Ranked], draws: Draws, order: int, edges: np.ndarray) -> engine.Addressed:
    number, block = numbered
    keys, ranges = _sort_keys(block.keys[order]), np.empty(len(block.units), np.int64)
    _find_ranges(edges, draws.cells_of(block.units), keys, number, ranges)
    return engine.Addressed(ranges, (block.units, keys, block.values[order]))


@kernel(writes=("ranges",))
def _find_ranges(edges: np.ndarray, cells: np.ndarray, keys: np.ndarray, block: int, ranges: np.ndarray) -> None:
    for row in range(len(ranges)):
        low, high = 0, len(edges)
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
    cells, keys, ties = cells[order], keys[order], np.flatnonzero(ends_tie) + 1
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
        (window, positions), parts, done = window_of(units, draws), [], 0
        order = Order(rows.starts, positions.astype(np.uint32), rows.values, rows.ends_tie)
        for counts in counts_in(window, draws, batch):
            parts.append(step(counts, order, None if given is None else given[done : done + len(counts)]))
            done += len(counts)
        found.append(np.concatenate(parts))
    return found
