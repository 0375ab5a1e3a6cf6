"""A linear model's loss and its derivatives for many rows at once, in loops that the compiler vectorises."""

import math
from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, reordering_helper, subroutine
from dmlx.optimize.elementary import exp_of_negative
from dmlx.optimize.lanes import aligned_empty
from dmlx.optimize.losses import (
    HINGE,
    HUBER,
    LOGISTIC,
    SOFTMAX,
    SQUARED,
    SQUARED_HINGE,
    TWEEDIE,
    CompiledLoss,
    score_loss,
    tweedie_loss,
)


class ScoreDerivatives(NamedTuple):
    """Room for the weighted derivatives of some rows' losses by each score. It may have more rows than are in use."""

    gradients: np.ndarray  # (scores, rows)
    hessians: np.ndarray  # (scores, rows); under softmax: weight × probability, which gives all second derivatives
    scratch: np.ndarray  # (3, rows)

    @classmethod
    def empty(cls, n_scores: int, n_rows: int) -> "ScoreDerivatives":
        room = aligned_empty((2 * n_scores + 3, n_rows))
        room[:n_scores] = 0  # the gradients of rows that are not in use may be read, and so must be finite
        return cls(room[:n_scores], room[n_scores:-3], room[-3:])


@subroutine
def fill_derivatives(
    loss: CompiledLoss, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, out: ScoreDerivatives
) -> float:
    """Fill `out` for as many rows as there are `targets`, and return the weighted sum of their losses.

    `scores` has the shape (scores, rows). `targets` are float64, and empty `weights` stand for ones.
    """
    losses = out.scratch[0][: len(targets)]
    for row in range(len(losses)):
        losses[row] = 0.0
    if loss.kind == SOFTMAX:
        _softmax(scores, targets, out)
    elif loss.kind == TWEEDIE:
        arrays = (scores[0], targets, losses, out.gradients[0], out.hessians[0])
        if loss.power == 1:
            _fill_tweedie_losses(1.0, arrays)
        else:
            _fill_tweedie_losses(loss.power, arrays)
    else:
        for score in range(len(scores)):
            positive = score + (len(scores) == 1)
            arrays = (scores[score], targets, losses, out.gradients[score], out.hessians[score])
            # Each call has a constant kind, so that its loop has no branch.
            if loss.kind == LOGISTIC:
                _add_score_losses(LOGISTIC, loss.width, positive, arrays)
            elif loss.kind == SQUARED:
                _add_score_losses(SQUARED, loss.width, positive, arrays)
            elif loss.kind == SQUARED_HINGE:
                _add_score_losses(SQUARED_HINGE, loss.width, positive, arrays)
            else:
                _add_score_losses(HINGE if loss.kind == HINGE else HUBER, loss.width, positive, arrays)
    if len(weights):
        _scale(losses, weights)
        for score in range(len(scores)):
            _scale(out.gradients[score], weights)
            _scale(out.hessians[score], weights)
    return sum_of(losses)


@helper
def _add_score_losses(kind: int, width: float, positive: int, arrays: tuple[np.ndarray, ...]) -> None:
    scores, targets, losses, gradients, hessians = arrays
    for row in range(len(losses)):
        value, gradients[row], hessians[row] = score_loss(kind, width, scores[row], targets[row], positive)
        losses[row] += value


@helper
def _fill_tweedie_losses(power: float, arrays: tuple[np.ndarray, ...]) -> None:
    scores, targets, losses, gradients, hessians = arrays
    for row in range(len(losses)):
        losses[row], gradients[row], hessians[row] = tweedie_loss(power, scores[row], targets[row])


@helper
def _softmax(scores: np.ndarray, targets: np.ndarray, out: ScoreDerivatives) -> None:
    """The other classes are summed apart, since a row of huge weight is fitted until they vanish beside its own."""
    n_rows = len(targets)
    losses = out.scratch[0]
    largest = out.scratch[1]
    others = out.scratch[2]
    for row in range(n_rows):
        largest[row] = -np.inf
        others[row] = 0.0
    for score in range(len(scores)):
        values = scores[score]
        for row in range(n_rows):
            largest[row] = values[row] if values[row] > largest[row] else largest[row]
    for score in range(len(scores)):
        values = scores[score]
        shares = out.hessians[score]
        for row in range(n_rows):
            shares[row] = exp_of_negative(values[row] - largest[row])
            others[row] += shares[row] * (targets[row] != score)
    factors = largest
    for row in range(n_rows):
        target = int(targets[row])
        own = out.hessians[target, row]
        losses[row] = _log_one_plus(others[row] + (own - 1.0)) + (largest[row] - scores[target, row])
        factors[row] = 1.0 / (others[row] + own)
    for score in range(len(scores)):
        shares = out.hessians[score]
        gradients = out.gradients[score]
        for row in range(n_rows):
            shares[row] *= factors[row]
            gradients[row] = shares[row]
    for row in range(n_rows):
        out.gradients[int(targets[row]), row] = -others[row] * factors[row]


@helper
def _log_one_plus(value: float) -> float:
    """Return log(1 + value). It is faster than `log1p`, and as exact for a tiny value in a row of huge weight."""
    rounded = 1.0 + value
    return math.log(rounded) + (value - (rounded - 1.0))


@helper
def _scale(values: np.ndarray, factors: np.ndarray) -> None:
    for row in range(len(factors)):
        values[row] *= factors[row]


@reordering_helper
def sum_of(values: np.ndarray) -> float:
    """Return the sum of `values`, in an order that follows from their number."""
    total = 0.0
    for row in range(len(values)):
        total += values[row]
    return total
