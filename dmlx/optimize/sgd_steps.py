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
from dmlx.optimize.scores import row_score
from dmlx.sampling.streams import below, word_at

_ROWS_AHEAD = 8
_FLOATS_A_LINE, _MOST_PREFETCHED = 16, 64


class Sample(NamedTuple):
    dense: np.ndarray  # float32 (rows, ordered columns)
    active: np.ndarray
    targets: np.ndarray
    weights: np.ndarray  # empty if all are 1

    @property
    def terms(self) -> Terms:
        return Terms(self.dense, self.active)


class Pace(NamedTuple):
    """How a replica steps. Arrays have an entry for each term."""

    loss: CompiledLoss
    batch_size: int
    settle_every: int  # rows between two applications of the penalty: a multiple of the batch size
    row_step: float  # what a row of weight 1 adds to a step, as a multiple of its gradient
    per_weight: float  # one over the mean weight
    most_reach: float  # a row's step is cut so that step × ‖x‖² stays below this
    speeds: np.ndarray  # the step of each term, relative to a dense one
    l1: np.ndarray
    l2: np.ndarray


def shuffled(key: int, n: int) -> np.ndarray:
    """range(n) in a keyed random order."""
    order = np.empty(n, np.uint32)
    _shuffle(key, order)
    return order


@kernel(writes=("order",))
def _shuffle(key: int, order: np.ndarray) -> None:
    for at in range(len(order)):
        other = unsigned(below(word_at(key, at), at + 1))
        order[at] = order[other]
        order[other] = at


def take_steps(sample: Sample, key: int, pace: Pace, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Visit each row once in a random order. Returns the last point, and the sum over the rows of the points passed."""
    point, passed = np.array(start), np.zeros(start.shape)
    scratch = np.empty((min(pace.batch_size, len(sample.targets)) + 2, len(point)))
    _take_steps(sample, shuffled(key, len(sample.targets)), pace, point, passed, scratch)
    return point, passed


@kernel(writes=("point", "passed", "scratch"), reorder_sums=True)
def _take_steps(
    sample: Sample, order: np.ndarray, pace: Pace, point: np.ndarray, passed: np.ndarray, scratch: np.ndarray
) -> None:
    scores, spare, moves = scratch[0], scratch[1], scratch[2:]
    for first in range(0, len(order), pace.settle_every):
        last = min(len(order), first + pace.settle_every)
        if pace.batch_size == 1 and len(point) == 1:
            for at in range(first, last):
                row = _visit(sample, order, at)
                _move(sample, row, _row_step(sample, row, pace) * _slope(sample, row, pace, point, 0), pace, point[0])
        else:
            for start in range(first, last, pace.batch_size):
                size = min(pace.batch_size, last - start)
                for at in range(size):
                    _plan_moves(sample, _visit(sample, order, start + at), pace, point, scores, spare, moves[at])
                for at in range(size):
                    for score in range(len(point)):
                        _move(sample, order[start + at], moves[at, score], pace, point[score])
        _settle(pace, last - first, point, passed)


@reordering_helper
def _visit(sample: Sample, order: np.ndarray, at: int) -> int:
    """The row at place `at`. One further on starts its way into the cache."""
    ahead, width = np.int64(order[min(at + _ROWS_AHEAD, len(order) - 1)]), sample.dense.shape[1]
    for offset in range(0, min(width, _MOST_PREFETCHED) + _FLOATS_A_LINE - 1, _FLOATS_A_LINE):
        prefetch(sample.dense, ahead * width + offset)
    prefetch(sample.active, ahead * sample.active.shape[1])
    prefetch(sample.targets, ahead)
    prefetch(sample.weights, ahead * (len(sample.weights) > 0))
    return order[at]


@reordering_helper
def _row_step(sample: Sample, row: int, pace: Pace) -> float:
    dense, reach = sample.dense[row], np.float32(1.0)
    for term in range(len(dense)):
        reach += dense[term] * dense[term]
    levels = 0.0
    for level in sample.active[row]:
        if level >= 0:
            levels += pace.speeds[level + 1]
    weight = sample.weights[row] * pace.per_weight if len(sample.weights) else 1.0
    return min(pace.row_step * weight, pace.most_reach / (float(reach) + levels))


@reordering_helper
def _slope(sample: Sample, row: int, pace: Pace, point: np.ndarray, score: int) -> float:
    own = row_score(sample.dense[row], sample.active[row], point[score])
    return score_loss(pace.loss, own, sample.targets[row], score + (len(point) == 1))[1]


@reordering_helper
def _plan_moves(
    sample: Sample, row: int, pace: Pace, point: np.ndarray, scores: np.ndarray, spare: np.ndarray, moves: np.ndarray
) -> None:
    for score in range(len(point)):
        scores[score] = row_score(sample.dense[row], sample.active[row], point[score])
    row_loss(pace.loss, scores, sample.targets[row], _row_step(sample, row, pace), moves, spare)


@reordering_helper
def _move(sample: Sample, row: int, by: float, pace: Pace, weights: np.ndarray) -> None:
    dense, slopes = sample.dense[row], weights[1:]
    weights[0] -= by * pace.speeds[0]
    for term in range(len(dense)):
        slopes[term] -= by * dense[term]
    for level in sample.active[row]:
        if level >= 0:
            slopes[level] -= by * pace.speeds[level + 1]


@reordering_helper
def _settle(pace: Pace, n_rows: int, point: np.ndarray, passed: np.ndarray) -> None:
    """Take the penalty's proximal step for `n_rows` rows at once, and count the point for as many."""
    for score in range(len(point)):
        own, sums = point[score], passed[score]
        for term in range(len(own)):
            step = n_rows * pace.row_step * pace.speeds[term]
            cut = step * pace.l1[term]
            own[term] = (own[term] - min(max(own[term], -cut), cut)) / (1.0 + step * pace.l2[term])
            sums[term] += n_rows * own[term]
