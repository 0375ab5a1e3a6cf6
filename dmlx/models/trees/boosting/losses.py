"""The losses. Each gives a row's slopes and its loss, before weights, from its raw scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.special import expit, softmax, xlogy

from dmlx.data.dataset import Dataset
from dmlx.data.sketch import from_keys
from dmlx.errors import DmlxError
from dmlx.jit import kernel
from dmlx.models.trees.boosting.shards import Part
from dmlx.models.trees.targets import target_spread

_LEAST_SHARE = 1e-15  # of a class that has no weight, so that its score is finite
_LARGEST_EXPONENT = 700
_MOST_STEPS = 2.0**50  # in the sum of all residuals, beyond which an ordinary residual has no bits left
_JUDGED_SPANS = 100  # early stopping clips targets at so many times the span of their bulk
_LARGE_TARGET = 1e9  # below it, such a range is taken for rounding noise around zero


@dataclass(frozen=True)
class Loss:
    name: ClassVar[str]  # of what `total` adds up
    # Whether scores are logarithms. A hessian can then be all but 0, and a Newton step needs a bound.
    is_logarithmic: ClassVar[bool] = False

    @property
    def leaf_quantile(self) -> float | None:
        """Where there is no curvature for a Newton step, a leaf takes this quantile of its residuals."""
        return None

    def baseline(self, data: Dataset) -> np.ndarray:
        """The best constant score of each output."""
        raise NotImplementedError

    def suited_to(self, data: Dataset) -> "Loss":
        """Return the loss with whatever it needs to know of the training set."""
        return self

    def for_stopping(self, part: Part) -> Part:
        """Return the held-out rows as early stopping judges them."""
        return part

    def normaliser(self, scores: Sequence[np.ndarray]) -> np.ndarray | None:
        """What the slopes of one output need to know of the others."""
        return None

    def slopes(self, part: Part, score: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        """Gradients and hessians of one output, whose `score` is less any normaliser."""
        raise NotImplementedError

    def total(self, part: Part, scores: Sequence[np.ndarray]) -> tuple[float, float]:
        """The weighted sum of the losses, and of the weights."""
        losses = self.of_rows(part.target, scores)
        if part.weights is None:
            return float(losses.sum()), len(losses)
        return float((np.where(part.weights > 0, losses, 0) * part.weights).sum()), float(part.weights.sum())

    def of_rows(self, target: np.ndarray, scores: Sequence[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        """Predictions or class probabilities, from (rows, outputs) scores."""
        return scores[:, 0]


class Logistic(Loss):
    name, is_logarithmic = "log loss", True

    def baseline(self, data: Dataset) -> np.ndarray:
        return np.diff(_log_shares(data))

    def slopes(self, part: Part, score: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        gradients, hessians = np.empty(len(score)), _odds_of_the_unlikelier(score)
        _logistic_slopes(part.target, score, gradients, hessians)
        return gradients, hessians

    def of_rows(self, target: np.ndarray, scores: Sequence[np.ndarray]) -> np.ndarray:
        return np.log1p(_odds_of_the_unlikelier(scores[0])) + np.maximum(scores[0], 0) - scores[0] * target

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        return expit(np.hstack([-scores, scores]))


def _odds_of_the_unlikelier(score: np.ndarray) -> np.ndarray:
    odds = np.copysign(score, -1.0)
    return np.exp(odds, out=odds)


@kernel(writes=("gradients", "hessians"))
def _logistic_slopes(target: np.ndarray, score: np.ndarray, gradients: np.ndarray, hessians: np.ndarray) -> None:
    """`hessians` come in as the odds of the unlikelier class. Nothing cancels, however sure the model is."""
    for row in range(len(score)):
        likelier = 1 / (1 + hessians[row])
        unlikelier, is_positive = hessians[row] * likelier, target[row] == 1
        miss = unlikelier if (score[row] > 0) == is_positive else likelier
        gradients[row], hessians[row] = -miss if is_positive else miss, likelier * unlikelier


class Softmax(Loss):
    name, is_logarithmic = "log loss", True

    def baseline(self, data: Dataset) -> np.ndarray:
        return (logs := _log_shares(data)) - logs.mean()

    def normaliser(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        largest = np.max(scores, axis=0)
        return largest + np.log(sum(np.exp(score - largest) for score in scores))

    def slopes(self, part: Part, score: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        chance = np.exp(score)
        return chance - (part.target == output), chance * (1 - chance)

    def of_rows(self, target: np.ndarray, scores: Sequence[np.ndarray]) -> np.ndarray:
        return self.normaliser(scores) - np.array(scores)[target, np.arange(len(target))]

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores, axis=1)


def _log_shares(data: Dataset) -> np.ndarray:
    assert data.target and data.target.levels and data.roles.classes is not None
    levels = data.target.levels
    shares = dict(zip(levels.values.to_pylist(), levels.weight / levels.weight.sum(), strict=True))
    return np.log([shares.get(label, _LEAST_SHARE) for label in data.roles.classes.to_pylist()])


class Squared(Loss):
    name = "mean squared error"

    def baseline(self, data: Dataset) -> np.ndarray:
        _check_target_range(data)
        return np.array([_mean(data)])

    def slopes(self, part: Part, score: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        return score - part.target, np.ones(len(score))

    def of_rows(self, target: np.ndarray, scores: Sequence[np.ndarray]) -> np.ndarray:
        return (scores[0] - target) ** 2


def _check_target_range(data: Dataset) -> None:
    """Refuse targets so far from the others that these are lost, both in the scores and in the sums of gradients."""
    assert data.target and data.target.sketch
    spread = target_spread(data.target.sketch)
    if not len(spread.steps) or spread.reach.max() < _LARGE_TARGET:
        return
    mean_reach = float((data.target.sketch.weight / data.weights.total * spread.reach).sum())
    median_step = float(spread.steps[(len(spread.steps) - 1) // 2])
    if max(mean_reach * data.weights.n_positive, float(spread.reach.max())) > _MOST_STEPS * median_step:
        moments = data.target.moments
        raise DmlxError(
            f"The target column {data.target.column.name!r} runs from {moments.low:g} to {moments.high:g}, but most "
            f"of its values differ by about {median_step:.2g}. This loss fits means, in which the extreme rows would "
            "round all others away. If they stand for missing values, filter them out. Otherwise use loss='huber' or "
            "'absolute_error', a forest, or the logarithm of the target."
        )


def _mean(data: Dataset) -> float:
    assert data.target
    moments = data.target.moments
    return moments.low if moments.low == moments.high else moments.mean


class Poisson(Loss):
    name, is_logarithmic = "Poisson deviance", True

    def baseline(self, data: Dataset) -> np.ndarray:
        _check_target_range(data)
        return np.array([math.log(_mean(data)) if _mean(data) else -_LARGEST_EXPONENT], np.float64)

    def slopes(self, part: Part, score: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        rate = self.outputs(score[:, None])
        return rate - part.target, rate

    def of_rows(self, target: np.ndarray, scores: Sequence[np.ndarray]) -> np.ndarray:
        return 2 * (xlogy(target, target) - target * (scores[0] + 1) + self.outputs(scores[0][:, None]))

    def outputs(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(scores[:, 0], _LARGEST_EXPONENT))


@dataclass(frozen=True)
class Quantile(Loss):
    name = "pinball loss"
    level: float = 0.5
    judged_range: tuple[float, float] = (-math.inf, math.inf)

    def suited_to(self, data: Dataset) -> "Quantile":
        assert data.target and data.target.sketch
        spread = target_spread(data.target.sketch)
        margin = _JUDGED_SPANS * sum(spread.steps.tolist()) or math.inf
        return replace(self, judged_range=(spread.centre - margin, spread.centre + margin))

    def for_stopping(self, part: Part) -> Part:
        """A far target adds a constant to this loss, which would hide every relative improvement. So it is clipped."""
        low, high = self.judged_range
        is_inside = low <= part.target.min(initial=high) and part.target.max(initial=low) <= high
        return part if is_inside else part._replace(target=np.clip(part.target, low, high))

    @property
    def leaf_quantile(self) -> float:
        return self.level

    def baseline(self, data: Dataset) -> np.ndarray:
        assert data.target and data.target.sketch
        cells = data.target.sketch
        reached = np.cumsum(cells.weight)
        return from_keys(cells.low[[np.searchsorted(reached, self.level * reached[-1])]], False)

    def slopes(self, part: Part, score: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        # A row that is met exactly pulls neither way, or else a target that is mostly one value could never be split.
        return (score > part.target) * (1 - self.level) - (score < part.target) * self.level, np.ones(len(score))

    def of_rows(self, target: np.ndarray, scores: Sequence[np.ndarray]) -> np.ndarray:
        return (residuals := target - scores[0]) * (self.level - (residuals < 0))


class Absolute(Quantile):
    name = "mean absolute error"

    def of_rows(self, target: np.ndarray, scores: Sequence[np.ndarray]) -> np.ndarray:
        return np.abs(target - scores[0])


@dataclass(frozen=True)
class Huber(Absolute):
    """Squared within `delta`, which each round sets to the `alpha`-quantile of the absolute residuals that are not 0.

    The loss itself thus changes from round to round, so the absolute error is what gets recorded.
    """

    alpha: float = 0.9
    delta: float = 0.0

    def slopes(self, part: Part, score: np.ndarray, output: int) -> tuple[np.ndarray, np.ndarray]:
        return np.clip(score - part.target, -self.delta, self.delta), np.ones(len(score))
