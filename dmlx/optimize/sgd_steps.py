"""The inner loop of the stochastic solvers: one replica's steps through one bucket of rows.

A step touches the dense terms and the row's own levels. What concerns all terms, the penalty and the running average,
happens once every few steps, so 4,000 levels cost a step no more than four do.
"""

from typing import NamedTuple

import numpy as np

from dmlx.data.encoding import Terms
from dmlx.intrinsics import prefetch
from dmlx.jit import kernel, reordering_helper, unsigned
from dmlx.optimize.losses import CompiledLoss, row_loss, score_loss
from dmlx.optimize.problem import row_score
from dmlx.sampling.streams import below, word_at

_ROWS_AHEAD = 8
_FLOATS_PER_LINE = 16
_MAX_PREFETCHED = 64


class SGDRows(NamedTuple):
    """Encoded rows, stored row by row since SGD visits them in a random order."""

    dense: np.ndarray  # float32 (rows, ordered columns)
    active: np.ndarray  # as in `Terms`
    targets: np.ndarray
    weights: np.ndarray  # empty if all are 1

    @property
    def terms(self) -> Terms:
        return Terms(self.dense, self.active)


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


def shuffled(key: int, n: int) -> np.ndarray:
    """Return range(n) in a keyed random order."""
    order = np.empty(n, np.uint32)
    _shuffle(key, order)
    return order


@kernel(writes=("order",))
def _shuffle(key: int, order: np.ndarray) -> None:
    for index in range(len(order)):
        other = unsigned(below(word_at(key, index), index + 1))
        order[index] = order[other]
        order[other] = index


def take_steps(rows: SGDRows, key: int, params: StepParams, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Visit each row once in a random order. Return the last point, and the sum over the rows of the points passed."""
    point = np.array(start)
    point_sum = np.zeros(start.shape)
    scratch = np.empty((min(params.batch_size, len(rows.targets)) + 2, len(point)))
    _take_steps(rows, shuffled(key, len(rows.targets)), params, point, point_sum, scratch)
    return point, point_sum


@kernel(writes=("point", "point_sum", "scratch"), reorder_sums=True)
def _take_steps(
    rows: SGDRows, order: np.ndarray, params: StepParams, point: np.ndarray, point_sum: np.ndarray, scratch: np.ndarray
) -> None:
    scores, hessians, moves = scratch[0], scratch[1], scratch[2:]  # a move is a row's step size times its gradient
    for first in range(0, len(order), params.penalty_interval):
        last = min(len(order), first + params.penalty_interval)
        if params.batch_size == 1 and len(point) == 1:  # plain SGD on one score needs no scratch space
            for index in range(first, last):
                row = _visit(rows, order, index)
                move = _row_step(rows, row, params) * _gradient(rows, row, params, point, 0)
                _move(rows, row, move, params, point[0])
        else:
            for start in range(first, last, params.batch_size):
                size = min(params.batch_size, last - start)
                for index in range(size):
                    _plan_moves(rows, _visit(rows, order, start + index), params, point, scores, hessians, moves[index])
                for index in range(size):
                    for score in range(len(point)):
                        _move(rows, order[start + index], moves[index, score], params, point[score])
        _penalise_and_sum(params, last - first, point, point_sum)


@reordering_helper
def _visit(rows: SGDRows, order: np.ndarray, index: int) -> int:
    """Return the row at `index` in the order, and prefetch one that comes a little later."""
    ahead, width = np.int64(order[min(index + _ROWS_AHEAD, len(order) - 1)]), rows.dense.shape[1]
    for offset in range(0, min(width, _MAX_PREFETCHED) + _FLOATS_PER_LINE - 1, _FLOATS_PER_LINE):
        prefetch(rows.dense, ahead * width + offset)
    prefetch(rows.active, ahead * rows.active.shape[1])
    prefetch(rows.targets, ahead)
    prefetch(rows.weights, ahead * (len(rows.weights) > 0))
    return order[index]


@reordering_helper
def _row_step(rows: SGDRows, row: int, params: StepParams) -> float:
    """Return the step size for one row, which grows with its weight."""
    dense, squared_norm = rows.dense[row], np.float32(1.0)
    for term in range(len(dense)):
        squared_norm += dense[term] * dense[term]
    levels = 0.0
    for level in rows.active[row]:
        if level >= 0:
            levels += params.speeds[level + 1]
    weight = rows.weights[row] * params.weight_scale if len(rows.weights) else 1.0
    return min(params.row_step * weight, params.max_change / (float(squared_norm) + levels))


@reordering_helper
def _gradient(rows: SGDRows, row: int, params: StepParams, point: np.ndarray, score: int) -> float:
    value = row_score(rows.dense[row], rows.active[row], point[score])
    return score_loss(params.loss, value, rows.targets[row], score + (len(point) == 1))[1]


@reordering_helper
def _plan_moves(
    rows: SGDRows,
    row: int,
    params: StepParams,
    point: np.ndarray,
    scores: np.ndarray,
    hessians: np.ndarray,
    moves: np.ndarray,
) -> None:
    for score in range(len(point)):
        scores[score] = row_score(rows.dense[row], rows.active[row], point[score])
    row_loss(params.loss, scores, rows.targets[row], _row_step(rows, row, params), moves, hessians)


@reordering_helper
def _move(rows: SGDRows, row: int, by: float, params: StepParams, weights: np.ndarray) -> None:
    dense, coefficients = rows.dense[row], weights[1:]
    weights[0] -= by * params.speeds[0]
    for term in range(len(dense)):
        coefficients[term] -= by * dense[term]
    for level in rows.active[row]:
        if level >= 0:
            coefficients[level] -= by * params.speeds[level + 1]


@reordering_helper
def _penalise_and_sum(params: StepParams, n_rows: int, point: np.ndarray, point_sum: np.ndarray) -> None:
    """Take the penalty's proximal step for `n_rows` rows at once, and add the point as often to `point_sum`."""
    for score in range(len(point)):
        weights, sums = point[score], point_sum[score]
        for term in range(len(weights)):
            step = n_rows * params.row_step * params.speeds[term]
            cut = step * params.l1[term]
            weights[term] = (weights[term] - min(max(weights[term], -cut), cut)) / (1.0 + step * params.l2[term])
            sums[term] += n_rows * weights[term]
