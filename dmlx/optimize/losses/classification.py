"""The losses of classifiers."""

import numpy as np
from scipy.special import expit

from dmlx import engine
from dmlx.data.dataset import Dataset, Roles
from dmlx.data.plan import Block
from dmlx.jit import kernel
from dmlx.optimize.elementary import exp_of_negative, log_one_plus_share
from dmlx.optimize.losses.base import BlockDerivatives, BlockScores, BlockTargets, Loss, Total
from dmlx.optimize.losses.formulas import (
    HINGE,
    LOGISTIC,
    SOFTMAX,
    SQUARED_HINGE,
    logistic_derivatives,
)

_MIN_CLASS_SHARE = 1e-15  # stands for the share of a class without weight, so that its score is finite
_MAX_BASELINE_STEPS = 30
_BASELINE_TOL = 1e-3


class Logistic(Loss):
    """The log loss of two classes, whose score is the log-odds of the second."""

    name = "log loss"
    is_logarithmic = True
    has_bounded_gradients = True
    kind = LOGISTIC
    curvature = 0.25

    def baseline(self, data: Dataset) -> np.ndarray:
        baseline = np.diff(_log_class_shares(data))
        summing = engine.Reduction("offset-sums", _sum_with_offsets)
        for _ in range(0 if data.roles.offset is None else _MAX_BASELINE_STEPS):
            gradient, hessian = data.role_blocks().aggregate(summing, data.roles, baseline[0])
            step = -gradient / max(hessian, abs(gradient), np.finfo(np.float64).tiny)  # Newton's, of at most 1
            baseline = baseline + step
            if abs(step) < _BASELINE_TOL:
                break
        return baseline

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        _fill_logistic_derivatives(block.target, scores.first, out)

    def total(self, block: BlockTargets, scores: BlockScores) -> Total:
        if block.weights is None:
            return _sum_logistic_losses(block.target, scores.first, np.empty(0)), len(block.target)
        return _sum_logistic_losses(block.target, scores.first, block.weights), float(block.weights.sum())

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        return expit(np.hstack([-scores, scores]))


class Softmax(Loss):
    """The log loss of three or more classes."""

    name = "log loss"
    is_logarithmic = True
    has_bounded_gradients = True
    has_normalisers = True
    kind = SOFTMAX
    curvature = 0.5

    def baseline(self, data: Dataset) -> np.ndarray:
        log_shares = _log_class_shares(data)
        return log_shares - log_shares.mean()

    def fill_normalisers(self, scores: BlockScores) -> None:
        largest = scores.by_output.max(axis=0)
        sums = np.zeros(len(largest))
        for score in scores.by_output:
            _add_exponentials(score, largest, sums)
        np.add(largest, np.log(sums), out=scores.normalisers)

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        _fill_softmax_derivatives(block.target, output, scores.by_output[output], scores.normalisers, out)

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        return scores.normalisers - scores.by_output[target, np.arange(len(target))]

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


class Hinge(Loss):
    """max(0, 1 − margin), for the linear models only. It has no largest curvature, so 1 stands for a typical one."""

    kind = HINGE


class SquaredHinge(Loss):
    """max(0, 1 − margin)², for the linear models only."""

    kind = SQUARED_HINGE
    curvature = 2.0


def _log_class_shares(data: Dataset) -> np.ndarray:
    assert data.target and data.target.levels and data.roles.classes is not None
    levels = data.target.levels
    shares = dict(zip(levels.values.to_pylist(), levels.weight / levels.weight.sum(), strict=True))
    return np.log([shares.get(label, _MIN_CLASS_SHARE) for label in data.roles.classes.to_pylist()])


def _sum_with_offsets(block: Block, roles: Roles, baseline: float) -> np.ndarray:
    """Return the weighted sums of the logistic loss's gradients and hessians, at the offsets plus `baseline`."""
    probabilities = expit(roles.offsets(block) + baseline)
    derivatives = np.array([probabilities - (roles.targets(block) == 1), probabilities * (1 - probabilities)])
    weights = roles.weights(block)
    return (derivatives if weights is None else derivatives * weights).sum(axis=1)


@kernel(writes=("out",))
def _fill_logistic_derivatives(target: np.ndarray, score: np.ndarray, out: BlockDerivatives) -> None:
    for row in range(len(score)):
        sign = 2.0 * (target[row] == 1) - 1.0
        descent, out.hessians[row] = logistic_derivatives(sign * score[row], exp_of_negative(-abs(score[row])))
        out.gradients[row] = -sign * descent


@kernel(reorder_sums=True)
def _sum_logistic_losses(target: np.ndarray, score: np.ndarray, weights: np.ndarray) -> float:
    """Empty `weights` stand for ones."""
    total = 0.0
    for row in range(len(score)):
        margin = score[row] if target[row] == 1 else -score[row]
        loss = log_one_plus_share(exp_of_negative(-abs(margin))) + max(-margin, 0.0)
        total += loss * weights[row] if len(weights) else loss
    return total


@kernel(writes=("sums",))
def _add_exponentials(score: np.ndarray, largest: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(score)):
        sums[row] += exp_of_negative(score[row] - largest[row])


@kernel(writes=("out",))
def _fill_softmax_derivatives(
    target: np.ndarray, output: int, score: np.ndarray, normalisers: np.ndarray, out: BlockDerivatives
) -> None:
    for row in range(len(score)):
        probability = exp_of_negative(score[row] - normalisers[row])
        out.gradients[row] = probability - (target[row] == output)
        out.hessians[row] = probability * (1 - probability)
