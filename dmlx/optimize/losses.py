"""The losses of gradient boosting and of the linear models.

A model gives each row raw scores: one for a number or for two classes, and otherwise one for each class. Softmax
couples a row's scores. Under the other losses, each score is a problem of its own: its class against the rest.

Each loss is a subclass of `Loss`. Boosting calls its methods on whole blocks of rows. The linear solvers work row by
row inside kernels, which cannot call methods, so they take its `compiled` form and the formulas further down.

To add a loss, subclass `Loss` here, list it under the estimator's ``loss`` parameter, and regenerate the JSON
Schema with ``dmlx schema``.

- For boosting, define `name`, `baseline`, `fill_derivatives` and `loss_per_row`. `Poisson` is a short example.
  Set `has_log_link` and `is_logarithmic` if a prediction is the exponential of its score, and `leaf_quantile` if the
  loss has no curvature. Name it in the `_rules` and `_loss` of ``models/trees/boosting/estimators.py``.
- For the linear models, give it a new `kind` and its `curvature`, and add a branch for that kind to `score_loss`
  and to `derivatives.fill_derivatives`. `SquaredHinge` is a short example.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import expit

from dmlx.data.dataset import Dataset
from dmlx.data.sketch import from_keys
from dmlx.data.target_spread import target_spread
from dmlx.errors import DmlxError
from dmlx.jit import helper, kernel
from dmlx.optimize.elementary import exp_of_negative, log_one_plus_share

SQUARED, HUBER, LOGISTIC, SOFTMAX, HINGE, SQUARED_HINGE = range(6)

_MIN_CLASS_SHARE = 1e-15  # stands for the share of a class without weight, so that its score is finite
_MAX_EXPONENT = 700
_MAX_RESIDUAL_RATIO = 2.0**50  # if all residuals add up to more typical ones than this, a typical one has no bits left
_MIN_CHECKED_RANGE = 1e9  # in a smaller target, so wide a ratio is taken for rounding noise around zero
_CLIP_SPANS = 100  # early stopping clips targets at this many times the span of the usual ones
# Huber's linear tails get this share of the curvature of reweighted least squares, so that a Hessian is never zero.
_TAIL_CURVATURE = 1e-3
# Huber's loss leaves out the part of a target's size beyond this many widths, or units of the solver's target if those
# are larger. That part is a constant, and one huge target would otherwise round away every other row's loss.
_FAR_TARGET = 16.0


class BlockTargets(NamedTuple):
    """All that a loss needs to know of one block's rows, beside their scores."""

    first_row: int  # in the table
    target: np.ndarray  # int16 class codes, or float64
    weights: np.ndarray | None
    is_held_out: bool  # whether the rows only serve for early stopping
    query_starts: np.ndarray | None = None  # for ranking
    ideal_dcg: np.ndarray | None = None  # of each query
    folds: np.ndarray | None = None  # int16: each row's fold, for boosting's trial fits


class BlockScores(NamedTuple):
    """The raw scores of one block's rows."""

    by_output: np.ndarray  # float64 (outputs, rows)
    normalisers: np.ndarray  # if the outputs are coupled, what `fill_normalisers` gave at the start of the round

    @property
    def first(self) -> np.ndarray:
        return self.by_output[0]


class BlockDerivatives(NamedTuple):
    """Room for each row's unweighted first and second derivative by one output's score."""

    gradients: np.ndarray
    hessians: np.ndarray


Total = tuple[float, float]  # the weighted sum of some rows' losses, and the sum of their weights


class CompiledLoss(NamedTuple):
    """A `Loss` in the form that kernels take."""

    kind: int
    n_scores: int
    curvature: float
    width: float = 0.0  # where Huber's loss turns linear, or how far the hinge's corner is rounded

    @property
    def n_coupled(self) -> int:
        """The number of scores that share a block of the Hessian."""
        return self.n_scores if self.kind == SOFTMAX else 1


@dataclass(frozen=True)
class Loss:
    """The base of all losses."""

    name: ClassVar[str]  # of what `loss_per_row` returns, as charts show it
    # Whether the scores are logarithms. A hessian can then be almost 0, so a Newton step needs a bound.
    is_logarithmic: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False  # whether a prediction is the exponential of its score, in ONNX too
    has_bounded_gradients: ClassVar[bool] = False  # whether no row's gradient can dwarf those of the rest
    has_normalisers: ClassVar[bool] = False  # whether a row's outputs are coupled
    is_costly: ClassVar[bool] = False  # whether boosting should keep the derivatives rather than compute them twice
    kind: ClassVar[int]  # selects the formula in `score_loss`
    curvature: ClassVar[float] = 1.0  # the largest second derivative, which sets the scale of a gradient step

    def compiled(self, n_scores: int = 1) -> CompiledLoss:
        """Return the loss as the linear solvers take it."""
        return CompiledLoss(self.kind, n_scores, self.curvature)

    def baseline(self, data: Dataset) -> np.ndarray:
        """Return the best constant score of each output."""
        raise NotImplementedError

    def fill_derivatives(
        self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives
    ) -> Total | None:
        """Write the derivatives by one output's score to `out`. A loss may also return its `total`, to save work."""
        raise NotImplementedError

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        """Return each row's unweighted loss."""
        raise NotImplementedError

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Return predictions or class probabilities, given scores of shape (rows, outputs)."""
        return np.exp(np.minimum(scores[:, 0], _MAX_EXPONENT)) if self.has_log_link else scores[:, 0]

    def total(self, block: BlockTargets, scores: BlockScores) -> Total:
        """Return the weighted sum of the block's losses, and the sum of its weights."""
        losses = self.loss_per_row(block.target, scores)
        if block.weights is None:
            return float(losses.sum()), len(losses)
        weighted = np.where(block.weights > 0, losses, 0) * block.weights
        return float(weighted.sum()), float(block.weights.sum())

    def fill_normalisers(self, scores: BlockScores) -> None:
        """Write what the derivatives need to know of all of a row's scores, if the loss `has_normalisers`."""
        raise NotImplementedError

    @property
    def leaf_quantile(self) -> float | None:
        """The quantile of its residuals that a leaf takes, if the loss has no curvature for a Newton step."""
        return None

    def suited_to(self, data: Dataset) -> "Loss":
        """Return the loss with whatever it needs to know of the training set."""
        return self

    def for_stopping(self, block: BlockTargets) -> BlockTargets:
        """Return held-out rows as early stopping scores them."""
        return block


class Logistic(Loss):
    """The log loss of two classes, whose score is the log-odds of the second."""

    name = "log loss"
    is_logarithmic = True
    has_bounded_gradients = True
    kind = LOGISTIC
    curvature = 0.25

    def baseline(self, data: Dataset) -> np.ndarray:
        return np.diff(_log_class_shares(data))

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


class Squared(Loss):
    """The squared error. The derivatives are those of half of it."""

    name = "mean squared error"
    kind = SQUARED

    def baseline(self, data: Dataset) -> np.ndarray:
        return np.array([_checked_mean(data)])

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        np.subtract(scores.first, block.target, out=out.gradients)
        out.hessians.fill(1)

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        return (scores.first - target) ** 2


class Poisson(Loss):
    """The Poisson deviance of counts, whose score is the logarithm of the rate."""

    name = "Poisson deviance"
    has_log_link = True
    is_logarithmic = True

    def baseline(self, data: Dataset) -> np.ndarray:
        mean = _checked_mean(data)
        return np.array([math.log(mean) if mean else -_MAX_EXPONENT], np.float64)

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        rate = np.exp(np.minimum(scores.first, _MAX_EXPONENT), out=out.hessians)
        np.subtract(rate, block.target, out=out.gradients)

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        log_target = np.log(np.maximum(target, np.finfo(np.float64).tiny))  # for a target of 0, any finite one will do
        return 2 * (target * (log_target - scores.first - 1) + self.outputs(scores.by_output.T))


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, which the `level`-quantile minimises."""

    name = "pinball loss"
    has_bounded_gradients = True
    level: float = 0.5
    stopping_range: tuple[float, float] = (-math.inf, math.inf)

    @property
    def leaf_quantile(self) -> float:
        return self.level

    def baseline(self, data: Dataset) -> np.ndarray:
        assert data.target and data.target.sketch
        cells = data.target.sketch
        cumulative = np.cumsum(cells.weight)
        return from_keys(cells.low[[np.searchsorted(cumulative, self.level * cumulative[-1])]], False)

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        # An exact prediction has no gradient, or else a target that is mostly one value could never be split.
        score = scores.first
        out.gradients[:] = (score > block.target) * (1 - self.level) - (score < block.target) * self.level
        out.hessians.fill(1)

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        residuals = target - scores.first
        return residuals * (self.level - (residuals < 0))

    def suited_to(self, data: Dataset) -> "Quantile":
        assert data.target and data.target.sketch
        spread = target_spread(data.target.sketch)
        margin = _CLIP_SPANS * sum(spread.steps.tolist()) or math.inf
        return replace(self, stopping_range=(spread.centre - margin, spread.centre + margin))

    def for_stopping(self, block: BlockTargets) -> BlockTargets:
        """Clip far targets. Each adds a constant to this loss, which would hide every relative improvement."""
        low, high = self.stopping_range
        is_inside = low <= block.target.min(initial=high) and block.target.max(initial=low) <= high
        return block if is_inside else block._replace(target=np.clip(block.target, low, high))


class Absolute(Quantile):
    """The absolute error."""

    name = "mean absolute error"

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        return np.abs(target - scores.first)


@dataclass(frozen=True)
class Huber(Absolute):
    """Huber's loss, which is squared for residuals within `delta` and linear beyond.

    Boosting sets `delta` in each round to the `alpha`-quantile of the absolute residuals that are not 0. The loss thus
    changes from round to round, so `loss_per_row` gives the absolute error instead.
    """

    has_bounded_gradients = False  # since delta may be huge
    kind = HUBER
    alpha: float = 0.9
    delta: float = 0.0

    def compiled(self, n_scores: int = 1) -> CompiledLoss:
        return super().compiled(n_scores)._replace(width=self.delta)

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        np.clip(scores.first - block.target, -self.delta, self.delta, out=out.gradients)
        out.hessians.fill(1)


def _log_class_shares(data: Dataset) -> np.ndarray:
    assert data.target and data.target.levels and data.roles.classes is not None
    levels = data.target.levels
    shares = dict(zip(levels.values.to_pylist(), levels.weight / levels.weight.sum(), strict=True))
    return np.log([shares.get(label, _MIN_CLASS_SHARE) for label in data.roles.classes.to_pylist()])


def _checked_mean(data: Dataset) -> float:
    """Return the target's mean. Refuse extremes that would round the other rows out of scores and gradient sums."""
    assert data.target and data.target.sketch
    moments = data.target.moments
    spread = target_spread(data.target.sketch)
    if len(spread.steps) and spread.reach.max() >= _MIN_CHECKED_RANGE:
        mean_reach = float((data.target.sketch.weight / data.weights.total * spread.reach).sum())
        median_step = float(spread.steps[(len(spread.steps) - 1) // 2])
        if max(mean_reach * data.weights.n_positive, float(spread.reach.max())) > _MAX_RESIDUAL_RATIO * median_step:
            raise DmlxError(
                f"The target column {data.target.column.name!r} runs from {moments.low:g} to {moments.high:g}, but "
                f"most of its values differ by about {median_step:.2g}. This loss fits means, in which the extreme "
                "rows would round all others away. If they stand for missing values, filter them out. Otherwise use "
                "loss='huber' or 'absolute_error', a forest, or the logarithm of the target."
            )
    return moments.low if moments.low == moments.high else moments.mean


@kernel(writes=("out",))
def _fill_logistic_derivatives(target: np.ndarray, score: np.ndarray, out: BlockDerivatives) -> None:
    for row in range(len(score)):
        sign = 2.0 * (target[row] == 1) - 1.0
        descent, out.hessians[row] = _logistic_derivatives(sign * score[row], exp_of_negative(-abs(score[row])))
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


# The formulas for one row, which the linear solvers' kernels inline. A margin is the score, negated for a row outside
# the score's class. A descent is minus the derivative by the margin.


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
    descent, hessian = _logistic_derivatives(margin, odds)
    return log_one_plus_share(odds) + 0.5 * (abs(margin) - margin), descent, hessian


@helper
def _logistic_derivatives(margin: float, odds: float) -> tuple[float, float]:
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
