"""The inner loop of the stochastic solvers: one replica's steps through one bucket of rows.

A step touches the dense terms and the row's own sparse entries. What concerns all terms, the penalty and the running
average, happens once every few steps, so 4,000 levels cost a step no more than four do.
"""

from typing import NamedTuple

import numpy as np

from dmlx import simd
from dmlx.intrinsics import prefetch
from dmlx.jit import helper, kernel, unsigned
from dmlx.optimize import lanes
from dmlx.optimize.buckets import SGDRows, shuffled
from dmlx.optimize.derivatives import ScoreDerivatives, fill_derivatives
from dmlx.optimize.lanes import N_LANES
from dmlx.optimize.losses import CompiledLoss, score_loss
from dmlx.optimize.rows import entry_value, sparse_score

_ROWS_AHEAD = 8
_FLOATS_PER_LINE = 16
_MAX_PREFETCHED = 256
_MEASURED_AT_ONCE = 256
_MAX_LOOKAHEAD_TERMS = 64


class StepParams(NamedTuple):
    """How a replica steps. Arrays have an entry for each term."""

    loss: CompiledLoss
    batch_size: int
    penalty_interval: int  # rows between two applications of the penalty: a multiple of the batch size
    row_step: float  # what a row of weight 1 adds to a step, as a multiple of its gradient
    weight_scale: float  # one over the mean weight
    max_change: float  # a row's step is shortened so that step × ‖x‖² stays below this
    speeds: np.ndarray  # the step of each term, relative to a dense one
    l1: np.ndarray
    l2: np.ndarray


def total_loss(rows: SGDRows, loss: CompiledLoss, point: np.ndarray) -> float:
    """Return the weighted sum of the rows' losses at `point`. It reads them from front to back."""
    scores = np.empty((len(point), _MEASURED_AT_ONCE))
    return _total_loss(rows, loss, lanes.padded(point, first=1), scores, ScoreDerivatives.empty(*scores.shape))


@kernel(writes=("scores", "derivatives"))
def _total_loss(
    rows: SGDRows, loss: CompiledLoss, point: np.ndarray, scores: np.ndarray, derivatives: ScoreDerivatives
) -> float:
    total = 0.0
    for start in range(0, len(rows.targets), _MEASURED_AT_ONCE):
        stop = min(len(rows.targets), start + _MEASURED_AT_ONCE)
        for score in range(len(point)):
            for index in range(stop - start):
                scores[score, index] = _score(rows, unsigned(start + index), point[score])
        total += fill_derivatives(loss, scores, rows.targets[start:stop], rows.weights[start:stop], derivatives)
    return total


def take_steps(rows: SGDRows, key: int, params: StepParams, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Visit each row once in a random order. Return the last point, and the sum over the rows of the points passed."""
    point = lanes.padded(start, first=1)
    point_sum = np.zeros(start.shape)
    order = shuffled(key, len(rows.targets))
    if params.batch_size == 1 and len(point) == 1:
        _step_by_rows(rows, order, params, point, point_sum)
    else:
        scratch = np.empty((len(point) + 2, min(params.batch_size, len(order))))
        derivatives = ScoreDerivatives.empty(len(point), scratch.shape[1])
        _step_by_batches(rows, order, params, point, point_sum, scratch, derivatives)
    return point[:, : start.shape[1]], point_sum


@kernel(writes=("point", "point_sum"))
def _step_by_rows(
    rows: SGDRows, order: np.ndarray, params: StepParams, point: np.ndarray, point_sum: np.ndarray
) -> None:
    """Plain SGD on one score.

    On short rows, each step would mostly wait for the one before. So the next row is scored before a step is taken, and
    that score is then corrected by the step times the two rows' inner product, which gives the same number.
    """
    loss = params.loss
    weights = point[0]
    looks_ahead = rows.dense.shape[1] <= _MAX_LOOKAHEAD_TERMS
    for first in range(0, len(order), params.penalty_interval):
        last = min(len(order), first + params.penalty_interval)
        score = _score(rows, order[first], weights)
        for index in range(first, last):
            row = _visit(rows, order, index)
            following = order[unsigned(min(index + 1, last - 1))]
            _, gradient, _ = score_loss(loss.kind, loss.width, score, rows.targets[row], 1)
            move = -_row_step(rows, row, params) * gradient
            if looks_ahead:
                early_score = _dense_score(rows, following, weights)
                overlap = params.speeds[0] + _inner_product(rows.dense[row], rows.dense[following])
                _move(rows, row, move, params, weights)
                score = _with_sparse_score(rows, following, weights, early_score + move * overlap)
            else:
                _move(rows, row, move, params, weights)
                score = _score(rows, following, weights)
        _penalise_and_sum(params, last - first, point, point_sum)


@kernel(writes=("point", "point_sum", "scratch", "derivatives"))
def _step_by_batches(
    rows: SGDRows,
    order: np.ndarray,
    params: StepParams,
    point: np.ndarray,
    point_sum: np.ndarray,
    scratch: np.ndarray,
    derivatives: ScoreDerivatives,
) -> None:
    targets = scratch[0]
    steps = scratch[1]
    scores = scratch[2:]
    for first in range(0, len(order), params.penalty_interval):
        last = min(len(order), first + params.penalty_interval)
        for start in range(first, last, params.batch_size):
            size = min(params.batch_size, last - start)
            for index in range(size):
                row = _visit(rows, order, start + index)
                targets[index] = rows.targets[row]
                steps[index] = _row_step(rows, row, params)
                for score in range(len(point)):
                    scores[score, index] = _score(rows, row, point[score])
            fill_derivatives(params.loss, scores, targets[:size], steps[:size], derivatives)
            for index in range(size):
                for score in range(len(point)):
                    _move(rows, order[start + index], -derivatives.gradients[score, index], params, point[score])
        _penalise_and_sum(params, last - first, point, point_sum)


@helper
def _visit(rows: SGDRows, order: np.ndarray, index: int) -> int:
    """Return the row at `index` in the order, and prefetch some that come a little later."""
    ahead = np.int64(order[unsigned(min(index + _ROWS_AHEAD, len(order) - 1))])
    width = rows.dense.shape[1]
    for offset in range(0, min(width, _MAX_PREFETCHED) + _FLOATS_PER_LINE - 1, _FLOATS_PER_LINE):
        prefetch(rows.dense, ahead * width + offset)
    prefetch(rows.targets, ahead)
    prefetch(rows.weights, ahead * (len(rows.weights) > 0))
    sparse = rows.sparse
    if len(sparse.starts):
        prefetch(sparse.starts, ahead)
        nearer = order[unsigned(min(index + _ROWS_AHEAD // 2, len(order) - 1))]
        for entry in range(sparse.starts[nearer], sparse.starts[nearer + 1], _FLOATS_PER_LINE // 2):
            prefetch(sparse.terms, entry)
            prefetch(sparse.values, entry * (len(sparse.values) > 0))
    return order[unsigned(index)]


@helper
def _score(rows: SGDRows, row: int, weights: np.ndarray) -> float:
    return _with_sparse_score(rows, row, weights, _dense_score(rows, row, weights))


@helper
def _dense_score(rows: SGDRows, row: int, weights: np.ndarray) -> float:
    return lanes.dot(rows.dense[row], weights[1:]) + weights[0]


@helper
def _with_sparse_score(rows: SGDRows, row: int, weights: np.ndarray, dense_score: float) -> float:
    return dense_score + sparse_score(rows.sparse, row, weights) if len(rows.sparse.starts) else dense_score


@helper
def _inner_product(first: np.ndarray, second: np.ndarray) -> float:
    n_whole = len(first) & -N_LANES
    n_left = len(first) - n_whole
    sums = simd.multiply(lanes.load_part(first, n_whole, n_left), lanes.load_part(second, n_whole, n_left))
    for start in range(0, n_whole, N_LANES):
        sums = simd.multiply_add(lanes.load(first, start), lanes.load(second, start), sums)
    return simd.reduce_sum(sums)


@helper
def _row_step(rows: SGDRows, row: int, params: StepParams) -> float:
    """Return the step size for one row, which grows with its weight."""
    squared_norm = 1.0 + _inner_product(rows.dense[row], rows.dense[row])
    sparse = rows.sparse
    if len(sparse.starts):
        for entry in range(sparse.starts[row], sparse.starts[row + 1]):
            squared_norm += params.speeds[sparse.terms[unsigned(entry)]] * entry_value(sparse, unsigned(entry)) ** 2
    weight = rows.weights[row] * params.weight_scale if len(rows.weights) else 1.0
    return min(params.row_step * weight, params.max_change / squared_norm)


@helper
def _move(rows: SGDRows, row: int, by: float, params: StepParams, weights: np.ndarray) -> None:
    weights[0] += by * params.speeds[0]
    lanes.add_multiple(rows.dense[row], by, weights[1:])
    sparse = rows.sparse
    if len(sparse.starts):
        for entry in range(sparse.starts[row], sparse.starts[row + 1]):
            term = sparse.terms[unsigned(entry)]
            weights[term] += by * params.speeds[term] * entry_value(sparse, unsigned(entry))


@helper
def _penalise_and_sum(params: StepParams, n_rows: int, point: np.ndarray, point_sum: np.ndarray) -> None:
    """Take the penalty's proximal step for `n_rows` rows at once, and add the point as often to `point_sum`."""
    for score in range(len(point)):
        weights = point[score]
        sums = point_sum[score]
        for term in range(len(sums)):
            step = n_rows * params.row_step * params.speeds[term]
            cut = step * params.l1[term]
            weights[term] = (weights[term] - min(max(weights[term], -cut), cut)) / (1.0 + step * params.l2[term])
            sums[term] += n_rows * weights[term]
