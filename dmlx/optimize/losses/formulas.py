"""The losses of one row, which the linear solvers' kernels inline.

A margin is the score, negated for a row outside the score's class. A descent is minus the derivative by the margin.
"""

import math

from dmlx.jit import helper
from dmlx.optimize.elementary import exp_of_negative, log_of, log_one_plus_share

SQUARED, HUBER, LOGISTIC, SOFTMAX, HINGE, SQUARED_HINGE, TWEEDIE = range(7)

MAX_EXPONENT = 700
# Huber's linear tails get this share of the curvature of reweighted least squares, so that a Hessian is never zero.
_TAIL_CURVATURE = 1e-3
# Huber's loss leaves out the part of a target's size beyond this many widths, or units of the solver's target if those
# are larger. That part is a constant, and one huge target would otherwise round away every other row's loss.
_FAR_TARGET = 16.0
# A Tweedie loss is convex only for powers from 1 to 2. A row's curvature is at least this share of its expected value.
_MIN_TWEEDIE_CURVATURE = 1e-3
_MIN_DEVIANCE = 1e-16  # rounding can take an exact fit's below 0, and a solver's tolerance is a share of it


@helper
def score_loss(kind: int, width: float, score: float, target: float, positive: int) -> tuple[float, float, float]:
    """Return the loss of one score and its two derivatives. A classifier's score is that of the class `positive`."""
    if kind == SQUARED:
        return 0.5 * (score - target) ** 2, score - target, 1.0
    if kind == HUBER:
        return _huber(score, target, width)
    sign = 2.0 * (target == positive) - 1.0
    if kind == LOGISTIC:
        value, descent, hessian = _logistic(sign * score)
    elif kind == HINGE:
        value, descent, hessian = _hinge(1.0 - sign * score, width)
    else:  # SQUARED_HINGE
        shortfall = max(1.0 - sign * score, 0.0)
        value, descent, hessian = shortfall * shortfall, 2.0 * shortfall, 2.0 * (shortfall > 0)
    return value, -sign * descent, hessian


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
    gradient = math.copysign(width, residual)
    # While the score falls short of a far target, the excess cancels without being computed.
    value = gradient * (score - clipped) if gradient * target < 0 else width * (abs(residual) - excess)
    return value - 0.5 * width * width, gradient, _TAIL_CURVATURE * width / abs(residual)


@helper
def _logistic(margin: float) -> tuple[float, float, float]:
    odds = exp_of_negative(-abs(margin))
    descent, hessian = logistic_derivatives(margin, odds)
    return log_one_plus_share(odds) + 0.5 * (abs(margin) - margin), descent, hessian


@helper
def logistic_derivatives(margin: float, odds: float) -> tuple[float, float]:
    """Return the descent and the hessian, given exp(−|margin|). Nothing cancels, however sure the model is."""
    likelier = 1.0 / (1.0 + odds)
    # A branch predictor cannot guess the sign of the margin, so the sign enters as a number.
    return likelier * max(odds, 1.0 * (margin < 0)), odds * likelier * likelier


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
def tweedie_loss(power: float, score: float, target: float) -> tuple[float, float, float]:
    """Return half the Tweedie deviance of the mean exp(score), and its two derivatives by the score."""
    mean = _exp(score)
    if power == 1:
        factor = 1.0
        value = mean - target + target * (log_of(target) - score)
    elif power == 2:
        factor = _exp(-score)
        value = target * factor - 1 + score - log_of(target)
    else:
        factor = _exp((1 - power) * score)
        value = factor * (mean / (2 - power) - target / (1 - power))
        value += (target != 0) * _exp((2 - power) * log_of(abs(target))) / ((1 - power) * (2 - power))
    hessian = factor * max((2 - power) * mean - (1 - power) * target, _MIN_TWEEDIE_CURVATURE * mean)
    value = _MIN_DEVIANCE if value < _MIN_DEVIANCE else value
    return math.inf if score > MAX_EXPONENT else value, factor * (mean - target), hessian


@helper
def _exp(value: float) -> float:
    return exp_of_negative(value if value < MAX_EXPONENT else 1.0 * MAX_EXPONENT)
