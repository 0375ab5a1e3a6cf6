"""The losses, with their first two derivatives by a row's scores. Every solver uses these definitions.

A row has one score for a number or for two classes, and otherwise one for each class. Softmax couples a row's scores.
Under the other losses each score is a problem of its own: its class against the rest.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.jit import helper, kernel

SQUARED, HUBER, LOGISTIC, SOFTMAX, HINGE, SQUARED_HINGE = range(6)

# Huber's straight arms get this share of the curvature of reweighted least squares, so a Hessian is never zero.
_ARM_CURVATURE = 1e-3
# Huber's loss leaves out the part of a target's size beyond this many widths, or units of the solver's target if those
# are larger. That part is a constant, and one huge target would otherwise round away every other row's loss.
_FAR_TARGET = 16.0


class Loss(NamedTuple):
    kind: int
    n_scores: int = 1
    width: float = 0.0  # where Huber's loss turns straight, or how far the hinge's corner is rounded

    @property
    def curvature(self) -> float:
        """The most that the loss bends, which sets the scale of a step. For the hinge it is only typical."""
        return {LOGISTIC: 0.25, SOFTMAX: 0.5, SQUARED_HINGE: 2.0}.get(self.kind, 1.0)

    @property
    def n_coupled(self) -> int:
        """How many scores share a block of the Hessian."""
        return self.n_scores if self.kind == SOFTMAX else 1


class Derivatives(NamedTuple):
    """The weighted sum of some rows' losses, and its derivatives by each score, as (rows, scores)."""

    value: float
    slopes: np.ndarray
    curvatures: np.ndarray  # under softmax: weight × probability, from which all second derivatives follow


def differentiate(loss: Loss, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Derivatives:
    """`targets` are float64 values or class codes. Empty `weights` stand for ones."""
    slopes, curvatures = np.empty(scores.shape), np.empty(scores.shape)
    return Derivatives(_differentiate(loss, scores, targets, weights, slopes, curvatures), slopes, curvatures)


@kernel(writes=("slopes", "curvatures"))
def _differentiate(
    loss: Loss, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray
) -> float:
    total = 0.0
    for row in range(len(scores)):
        weight = weights[row] if len(weights) else 1.0
        total += weight * row_loss(loss, scores[row], targets[row], weight, slopes[row], curvatures[row])
    return total


@helper
def row_loss(
    loss: Loss, scores: np.ndarray, target: float, weight: float, slopes: np.ndarray, curvatures: np.ndarray
) -> float:
    """One row's loss. Its derivatives, times `weight`, go to `slopes` and `curvatures`."""
    if loss.kind == SOFTMAX:
        return _softmax(scores, int(target), weight, slopes, curvatures)
    total = 0.0
    for at in range(len(scores)):
        value, slope, curvature = score_loss(loss, scores[at], target, at + (len(scores) == 1))
        total, slopes[at], curvatures[at] = total + value, weight * slope, weight * curvature
    return total


@helper
def score_loss(loss: Loss, score: float, target: float, positive: int) -> tuple[float, float, float]:
    """(value, slope, curvature) of one score. For classes, it speaks for the class `positive`."""
    if loss.kind == SQUARED:
        return 0.5 * (score - target) ** 2, score - target, 1.0
    if loss.kind == HUBER:
        return _huber(score, target, loss.width)
    sign = 2.0 * (target == positive) - 1.0
    if loss.kind == LOGISTIC:
        value, pull, curvature = _logistic(sign * score)
    elif loss.kind == HINGE:
        value, pull, curvature = _hinge(1.0 - sign * score, loss.width)
    else:
        shortfall = max(1.0 - sign * score, 0.0)
        value, pull, curvature = shortfall * shortfall, 2.0 * shortfall, 2.0 * (shortfall > 0)
    return value, -sign * pull, curvature


@helper
def far_target(width: float) -> float:
    """Return the size beyond which Huber's loss of this width leaves out width × the rest of a target's size."""
    return _FAR_TARGET * max(1.0, width)


@helper
def _huber(score: float, target: float, width: float) -> tuple[float, float, float]:
    residual = score - target
    clipped = min(max(target, -far_target(width)), far_target(width))
    excess = abs(target - clipped)
    if abs(residual) <= width:
        return 0.5 * residual * residual - width * excess, residual, 1.0
    slope = math.copysign(width, residual)
    # While the score falls short of a far target, the excess cancels without being computed.
    value = slope * (score - clipped) if slope * target < 0 else width * (abs(residual) - excess)
    return value - 0.5 * width * width, slope, _ARM_CURVATURE * width / abs(residual)


@helper
def _logistic(margin: float) -> tuple[float, float, float]:
    odds = math.exp(-abs(margin))
    likelier = 1.0 / (1.0 + odds)
    # The sign of the margin is a coin toss to a branch predictor, so it enters as a number.
    pull = likelier * max(odds, 1.0 * (margin < 0))
    return _log_one_plus(odds) + 0.5 * (abs(margin) - margin), pull, odds * likelier * likelier


@helper
def _log_one_plus(value: float) -> float:
    """It is faster than `log1p`, and as exact for a tiny value, which matters in a row of huge weight."""
    rounded = 1.0 + value
    return math.log(rounded) + (value - (rounded - 1.0))


@helper
def _hinge(shortfall: float, width: float) -> tuple[float, float, float]:
    """A width rounds the corner into a hyperbola, which lies above the hinge by at most that width."""
    if width == 0:
        return max(shortfall, 0.0), 1.0 * (shortfall > 0), 0.0
    half = 0.5 * abs(shortfall)
    root = math.sqrt(width * width + half * half)
    value = max(shortfall, 0.0) + width * width / (root + half)
    return value, 0.5 * value / root, 0.25 * width * width / root**3


@helper
def _softmax(scores: np.ndarray, target: int, weight: float, slopes: np.ndarray, shares: np.ndarray) -> float:
    top, others = scores[0], 0.0
    for at in range(len(scores)):
        top = max(top, scores[at])
    for at in range(len(scores)):
        shares[at] = math.exp(scores[at] - top)
        others += shares[at] * (at != target)
    # The other classes are summed apart, since a row of huge weight is fitted until they vanish beside its own.
    loss = _log_one_plus(others + (shares[target] - 1.0)) + (top - scores[target])
    factor = weight / (others + shares[target])
    for at in range(len(scores)):
        shares[at] *= factor
        slopes[at] = shares[at]
    slopes[target] = -others * factor
    return loss
