"""Exact statistics of ranks over every replicate: quantiles, and the areas under the ROC and precision curves.

One task sorts the rows. Each worker then holds them once, and a task takes a batch of replicates: it regenerates their
counts and walks up the sorted rows. Memory grows with the rows, and not with the replicates.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.sources import offsets_of
from dmlx.errors import DmlxError
from dmlx.evaluation.resampling.draws import Draws, Window, counts_in, window_of
from dmlx.jit import helper, kernel

_BYTES_A_ROW, _BYTES_A_VALUE = 48, 48  # at the peak of sorting
_STEPS_A_TASK = 2**29
_USABLE_MEMORY = 0.6
_AS_FLOAT = np.arange(256.0)  # a look-up is quicker than converting one count at a time


class Ranked(NamedTuple):
    """A block's rows, for one or more orders."""

    units: np.ndarray  # int64 (rows,)
    keys: np.ndarray  # float64 (orders, rows): what to sort by
    values: np.ndarray  # float64 (orders, rows): what the walk reads


class Order(NamedTuple):
    """Rows sorted by cell and then by key, with NaN last."""

    starts: np.ndarray  # int64 (cells + 1,)
    positions: np.ndarray  # uint32 (rows,): in the window
    values: np.ndarray  # float64 (rows,)
    ends_tie: np.ndarray  # bool (rows,)


Walk = Callable[[np.ndarray, Order], np.ndarray]  # from counts, (replicates, cells, results)


def resampled_ranks(blocks: engine.Blocks, draws: Draws, walk: Walk, n_rows: int, n_orders: int = 1) -> np.ndarray:
    """From blocks of `Ranked`, (replicates, cells, orders, results)."""
    needed, memory = n_rows * (_BYTES_A_ROW + _BYTES_A_VALUE * n_orders) / _USABLE_MEMORY, engine.worker_memory()
    if needed > memory or n_rows >= 2**32:
        raise DmlxError(
            f"An exact bootstrap of ranks over {n_rows:,} rows needs workers with {needed / 1e9:.1f} GB of memory "
            f"each, and these have {memory / 1e9:.1f} GB. Use larger workers or fewer rows; for a model's AUC, "
            "dmlx.evaluate has no such limit."
        )
    whole = engine.stage("bootstrap-sort", broadcast=True)(_sort, blocks.per_run("bootstrap-read"), draws)
    batches = engine.cut_into_runs(draws.n_replicates, max(1, _STEPS_A_TASK // (n_rows * n_orders)))
    make = engine.stage("bootstrap-ranks")
    return np.concatenate(engine.compute([make(_walk_batch, whole, draws, batch, walk) for batch in batches]))


def _sort(runs: list[list[Ranked]], draws: Draws) -> tuple[Window, list[Order]]:
    units, keys, values = (np.concatenate(parts, axis=-1) for parts in zip(*chain(*runs), strict=True))
    (window, positions), cells = window_of(units, draws), draws.cells_of(units).astype(np.uint16)
    starts, orders = offsets_of(np.bincount(cells, minlength=draws.n_cells)), []
    for own_keys, own_values in zip(keys, values, strict=True):
        order = np.lexsort((own_keys, cells))
        ends_tie = np.append(np.diff(own_keys[order]) != 0, True)
        ends_tie[starts[1:] - 1] = True
        orders.append(Order(starts, positions[order].astype(np.uint32), own_values[order], ends_tie))
    return window, orders


def _walk_batch(whole: tuple[Window, list[Order]], draws: Draws, batch: range, walk: Walk) -> np.ndarray:
    window, orders = whole
    found = [np.stack([walk(counts, order) for order in orders], 2) for counts in counts_in(window, draws, batch)]
    return np.concatenate(found)


def walk_areas(counts: np.ndarray, order: Order, with_precision: bool) -> np.ndarray:
    """The fields of `Areas`. Keys are negated scores, and values are weights, negated for the negatives."""
    out = np.empty((len(counts), len(order.starts) - 1, 3))
    _fill_areas(counts, order, with_precision, out)
    return out


@kernel(writes=("out",))
def _fill_areas(counts: np.ndarray, order: Order, with_precision: bool, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for cell in range(len(order.starts) - 1):
            rows = slice(order.starts[cell], order.starts[cell + 1])
            own = Order(order.starts, order.positions[rows], order.values[rows], order.ends_tie[rows])
            # With a constant flag, the walk that needs no precision is compiled without its division.
            if with_precision:
                _walk_cell(counts[at], own, True, out[at, cell])
            else:
                _walk_cell(counts[at], own, False, out[at, cell])


@helper
def _walk_cell(counts: np.ndarray, rows: Order, with_precision: bool, out: np.ndarray) -> None:
    found = mistaken = found_before = mistaken_before = area = precision = 0.0
    for row in range(len(rows.positions)):
        weight = _AS_FLOAT[counts[rows.positions[row]]] * rows.values[row]
        found, mistaken = found + 0.5 * (abs(weight) + weight), mistaken + 0.5 * (abs(weight) - weight)
        if rows.ends_tie[row]:
            area += (mistaken - mistaken_before) * (found + found_before)
            if with_precision and found > 0:
                precision += (found - found_before) * found / (found + mistaken)
            found_before, mistaken_before = found, mistaken
    out[0], out[1], out[2] = area / (2 * found * mistaken), precision / found, found


def walk_quantiles(counts: np.ndarray, order: Order, shares: Any) -> np.ndarray:
    """Quantiles of the values that are not NaN, interpolated as in NumPy. `shares` must ascend."""
    out = np.full((len(counts), len(order.starts) - 1, len(shares)), np.nan)
    _fill_quantiles(counts, order, np.asarray(shares, np.float64), out)
    return out


@kernel(writes=("out",))
def _fill_quantiles(counts: np.ndarray, order: Order, shares: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(counts)):
        for cell in range(len(order.starts) - 1):
            rows, own = slice(order.starts[cell], order.starts[cell + 1]), counts[at]
            positions, values, total = order.positions[rows], order.values[rows], 0
            for row in range(len(positions)):
                total += own[positions[row]] * (values[row] == values[row])
            row, passed = -1, 0  # `passed` counts the draws up to and including `row`
            for which in range(len(shares) if total else 0):
                place = shares[which] * (total - 1)
                while passed <= int(place):
                    row += 1
                    passed += own[positions[row]]
                above = row
                if place > passed - 1:
                    above += 1
                    while not own[positions[above]]:
                        above += 1
                out[at, cell, which] = values[row] + (place - int(place)) * (values[above] - values[row])
