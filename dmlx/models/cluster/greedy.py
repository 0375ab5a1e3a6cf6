"""Greedy k-means++ (Arthur and Vassilvitskii, 2007) over a weighted sample that is in memory.

Each centre is the best of a few trial rows, which are drawn in proportion to weight times squared distance from the
centres so far. That costs k × trials × rows × columns operations. Distances are summed from float32 differences, which
is enough to choose a start.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.data.encoding import NO_TERM
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.cluster.rows import KMeansRows
from dmlx.models.neighbors.lanes import LANES, TILE, load, load_line
from dmlx.models.neighbors.tiles import (
    ROWS_AT_ONCE,
    SQUARES,
    RawTerms,
    Tile,
    as_level_lines,
    as_lines,
    empty_lines,
    fill_tile,
    minimum,
    padded,
    score_rows,
    shared_levels,
    typical_row,
)
from dmlx.sampling.streams import unit, word_at
from dmlx.simd import add, multiply, multiply_add, reduce_sum, store_first, store_line

_LARGEST_TERM_EXPONENT = 40  # terms are scaled by a power of two, so that float32 holds the widest range of squares


class _Sample(NamedTuple):
    lines: np.ndarray  # float32 (tiles, columns rounded up to LANES, TILE)
    level_lines: np.ndarray  # float32 (tiles, categorical columns, TILE)
    level_norms: np.ndarray  # a line for each tile: the squared norms of the categorical terms
    weights: np.ndarray  # a line for each tile, with 0 in the spare lanes
    active: np.ndarray
    level_square: np.float32  # the square of a one-hot term


class _Trials(NamedTuple):
    positions: np.ndarray  # int64 (trials,)
    rough: np.ndarray  # float32 (trials, ordered columns)
    level_norms: np.ndarray  # float32 (trials,)
    biases: np.ndarray  # float32 (trials,), all 0
    squares: np.ndarray  # float32 (tiles, trials, TILE): each row's squared distance, if that trial became a centre
    sums: np.ndarray  # float32 (trials, LANES): their weighted sums


def kmeans_plusplus(rows: KMeansRows, k: int, keys: list[int]) -> list[np.ndarray]:
    """Return the positions of k rows for each random key. With fewer than k distinct rows, some are repeated."""
    sample = _as_sample(rows)
    n_tiles = len(sample.lines)
    n_trials = padded(6 + int(math.log(k)), ROWS_AT_ONCE)
    trials = _Trials(
        np.empty(n_trials, np.int64),
        np.empty((n_trials, len(rows.centres)), np.float32),
        np.empty(n_trials, np.float32),
        np.zeros(n_trials, np.float32),
        empty_lines(n_tiles * n_trials).reshape(n_tiles, n_trials, TILE),
        np.empty((n_trials, LANES), np.float32),
    )
    chosen = np.empty((len(keys), k), np.int64)
    for key, positions in zip(keys, chosen, strict=True):
        _choose_centres(sample, key, trials, empty_lines(n_tiles), np.empty(n_tiles * TILE // LANES), positions)
    return list(chosen)


def _as_sample(rows: KMeansRows) -> _Sample:
    """Centre the rows on a median, which an outlier cannot move as it does the mean, and scale them."""
    values = rows.values
    if np.isnan(values.sum()):
        values = np.where(np.isnan(values), rows.centres, values)
    medians = typical_row(values)
    spans = np.maximum(values.max(axis=0) - medians, medians - values.min(axis=0)) * rows.factors
    largest = max(spans.max(initial=2.0**-500), bool(rows.active.shape[1]))
    scale = math.ldexp(1, _LARGEST_TERM_EXPONENT - math.frexp(largest)[1])
    n_tiles = math.ceil(len(values) / TILE)
    n_lines = padded(len(medians))
    lines = empty_lines(n_tiles * n_lines).reshape(n_tiles, n_lines, TILE)
    matrix = RawTerms.of(values, medians, rows.factors * scale)
    _fill_tiles(matrix, np.arange(len(values), dtype=np.int32), lines, Tile.empty(0).square)
    level_square = np.float32(scale**2 if rows.active.shape[1] else 0)
    level_norms = as_lines(level_square * (rows.active != NO_TERM).sum(axis=1, keepdims=True), 0)[:, 0]
    weights = as_lines(rows.all_weights[:, None] / rows.all_weights.max(), 0)[:, 0]
    return _Sample(lines, as_level_lines(rows.active), level_norms, weights, rows.active, level_square)


@kernel(writes=("positions", "lines", "square"))
def _fill_tiles(matrix: RawTerms, positions: np.ndarray, lines: np.ndarray, square: np.ndarray) -> None:
    for tile in range(len(lines)):
        fill_tile(matrix, positions[tile * TILE :], lines[tile], square)


@kernel(writes=("trials", "squares", "cumulative", "chosen"))
def _choose_centres(
    sample: _Sample, key: int, trials: _Trials, squares: np.ndarray, cumulative: np.ndarray, chosen: np.ndarray
) -> None:
    """`squares` has each row's squared distance to its nearest centre, and `cumulative` sums `LANES` chances a step."""
    squares[:] = 1  # the first centre is drawn by weight alone
    for step in range(len(chosen)):
        total = 0.0
        for group in range(len(cumulative)):
            total += reduce_sum(
                multiply(load(sample.weights, group * LANES, LANES), load(squares, group * LANES, LANES))
            )
            cumulative[group] = total
        n_trials = len(trials.positions) if step else 1
        for trial in range(n_trials):
            target = total * unit(word_at(word_at(key, step), trial))
            _set_trial(
                sample, min(_row_at(sample.weights, squares, cumulative, target), len(sample.active) - 1), trials, trial
            )
        if not step:
            squares[:] = np.inf
        best = _best_trial(sample, squares, trials, n_trials)
        chosen[step] = trials.positions[best]
        for tile in range(len(squares)):
            store_line(squares, tile, load_line(trials.squares[tile], best))


@helper
def _row_at(weights: np.ndarray, squares: np.ndarray, cumulative: np.ndarray, target: float) -> int:
    """Return the row at which the running sum of weight × square passes `target`."""
    low = 0
    high = len(cumulative) - 1
    while low < high:
        middle = (low + high) // 2
        if cumulative[middle] < target:
            low = middle + 1
        else:
            high = middle
    total = cumulative[low - 1] if low else 0.0
    chosen = low * LANES
    for row in range(low * LANES, (low + 1) * LANES):
        chance = weights[row // TILE, row % TILE] * squares[row // TILE, row % TILE]
        if total < target and chance > 0:
            chosen = row
        total += chance
    return chosen


@helper
def _set_trial(sample: _Sample, row: int, trials: _Trials, trial: int) -> None:
    tile = unsigned(row // TILE)
    lane = unsigned(row % TILE)
    trials.positions[trial] = row
    trials.level_norms[trial] = sample.level_norms[tile, lane]
    for column in range(trials.rough.shape[1]):
        trials.rough[trial, column] = sample.lines[tile, column, lane]


@helper
def _best_trial(sample: _Sample, squares: np.ndarray, trials: _Trials, n_trials: int) -> int:
    """Fill `trials.squares`, and return the trial that leaves the least inertia."""
    trials.sums[:] = 0
    for tile in range(len(squares)):
        scores = trials.squares[tile]
        score_rows(SQUARES, sample.lines[tile], trials.rough[:n_trials], trials.biases, scores)
        for trial in range(n_trials):
            line = load_line(scores, trial)
            if sample.active.shape[1]:
                shared = shared_levels(sample.level_lines[tile], sample.active[trials.positions[trial]])
                norms = add(load_line(sample.level_norms, tile), trials.level_norms[trial])
                line = add(line, multiply_add(shared, -2 * sample.level_square, norms))
            store_line(scores, trial, minimum(line, load_line(squares, tile)))
            # The sums have `LANES` lanes, so that their order does not depend on `TILE`.
            sums = load(trials.sums, trial * LANES, LANES)
            for lane in range(0, TILE, LANES):
                weights = load(sample.weights, tile * TILE + lane, LANES)
                sums = multiply_add(weights, load(scores, trial * TILE + lane, LANES), sums)
            store_first(trials.sums, trial * LANES, LANES, sums)
    best = 0
    for trial in range(1, n_trials):
        if reduce_sum(load(trials.sums, trial * LANES, LANES)) < reduce_sum(load(trials.sums, best * LANES, LANES)):
            best = trial
    return best
