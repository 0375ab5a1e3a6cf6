"""The losses of regressors whose score is the prediction itself."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dmlx.data.dataset import Dataset
from dmlx.data.sketch import from_keys
from dmlx.data.target_spread import target_spread
from dmlx.errors import DmlxError
from dmlx.optimize.losses.base import BlockDerivatives, BlockScores, BlockTargets, CompiledLoss, Loss
from dmlx.optimize.losses.formulas import (
    HUBER,
    SQUARED,
)

_MAX_RESIDUAL_RATIO = 2.0**50  # if all residuals add up to more typical ones than this, a typical one has no bits left
_MIN_CHECKED_RANGE = 1e9  # in a smaller target, so wide a ratio is taken for rounding noise around zero
_CLIP_SPANS = 100  # early stopping clips targets at this many times the span of the usual ones


class Squared(Loss):
    """The squared error. The derivatives are those of half of it."""

    name = "mean squared error"
    kind = SQUARED

    def baseline(self, data: Dataset) -> np.ndarray:
        return np.array([checked_mean(data)])

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        np.subtract(scores.first, block.target, out=out.gradients)
        out.hessians.fill(1)

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        return (scores.first - target) ** 2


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


def checked_mean(data: Dataset) -> float:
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
