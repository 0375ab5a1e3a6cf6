"""The Tweedie deviances under a log link: Poisson's for counts, the Gamma's for amounts, and those between.

The variance of a target with mean μ = exp(score) is taken to be proportional to μ ** power.
"""

import math
from dataclasses import dataclass

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset, Roles
from dmlx.data.plan import Block
from dmlx.data.profile import ColumnProfile
from dmlx.errors import DmlxError
from dmlx.metrics.deviances import check_tweedie_targets, family_name, tweedie_deviances
from dmlx.optimize.losses.base import BlockDerivatives, BlockScores, BlockTargets, CompiledLoss, Loss
from dmlx.optimize.losses.formulas import (
    MAX_EXPONENT,
    TWEEDIE,
)
from dmlx.optimize.losses.regression import checked_mean

_MAX_OFFSET = 100  # a larger one is no logarithm, and its powers would overflow


@dataclass(frozen=True)
class Tweedie(Loss):
    """The Tweedie deviance. The derivatives are those of half of it. Boosting needs a power from 1 to 2."""

    has_log_link = True
    is_logarithmic = True
    kind = TWEEDIE
    power: float = 1.0

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{family_name(self.power)} deviance"

    def compiled(self, n_scores: int = 1) -> CompiledLoss:
        return super().compiled(n_scores)._replace(power=self.power)

    def check_target(self, target: ColumnProfile) -> None:
        subject = f"The {family_name(self.power)} loss"
        check_tweedie_targets(target.moments.low, self.power, subject, f"the target column {target.column.name!r}")

    def baseline(self, data: Dataset) -> np.ndarray:
        mean = checked_mean(data)
        rate = mean if data.roles.offset is None else self.rate_and_mean_exposure(data)[0]
        return np.array([math.log(rate) if rate else -MAX_EXPONENT], np.float64)

    def rate_and_mean_exposure(self, data: Dataset) -> tuple[float, float]:
        """Return the best constant factor on the exposures e = exp(offset), and the mean of e ** (2 − power).

        With an offset, that takes a pass.
        """
        assert data.target is not None
        if data.roles.offset is None:
            return data.target.moments.mean, 1.0
        summing = engine.Reduction("offset-sums", _sum_exposures)
        targets, exposures = data.role_blocks().aggregate(summing, data.roles, self.power).tolist()
        return targets / exposures, exposures / data.weights.total

    def typical_hessian(self, data: Dataset) -> float:
        mean = checked_mean(data)
        return math.exp((2 - self.power) * (math.log(mean) if mean else -MAX_EXPONENT))

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> None:
        if self.power == 1:
            rate = np.exp(np.minimum(scores.first, MAX_EXPONENT), out=out.hessians)
            np.subtract(rate, block.target, out=out.gradients)
            return
        score = np.clip(scores.first, -MAX_EXPONENT, MAX_EXPONENT)
        expected = np.exp((2 - self.power) * score)
        observed = block.target * np.exp((1 - self.power) * score)
        np.subtract(expected, observed, out=out.gradients)
        np.subtract((2 - self.power) * expected, (1 - self.power) * observed, out=out.hessians)

    def loss_per_row(self, target: np.ndarray, scores: BlockScores) -> np.ndarray:
        return tweedie_deviances(target, scores.first, self.power)


def _sum_exposures(block: Block, roles: Roles, power: float) -> np.ndarray:
    """Return the weighted sums of y e ** (1 − power) and of e ** (2 − power)."""
    offsets = roles.offsets(block)
    if (is_huge := np.abs(offsets) > _MAX_OFFSET / max(1.0, power - 1)).any():
        row = int(is_huge.argmax())
        raise DmlxError(
            f"The offset column {roles.offset!r} is {offsets[row]:g} in row {block.start + row:,}. An offset is added "
            "to the logarithm of the prediction, so derive it as ln(exposure)."
        )
    terms = np.array([roles.targets(block) * np.exp((1 - power) * offsets), np.exp((2 - power) * offsets)])
    weights = roles.weights(block)
    return (terms if weights is None else terms * weights).sum(axis=1)
