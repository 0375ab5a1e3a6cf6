"""The Tweedie deviances, which judge predictions of a target whose variance grows as its mean to some power."""

import math

import numpy as np

from dmlx.errors import DmlxError
from dmlx.rules import Rule, number

POWER = Rule("0", lambda value: number(0, 0).accepts(value), ({"const": 0},)) | number(1)
_MAX_EXPONENT = 700


def family_name(power: float) -> str:
    """Return the name of the distribution that has this power."""
    return {1.0: "Poisson", 2.0: "Gamma"}.get(power, "Tweedie")


def check_tweedie_targets(lowest: float, power: float, subject: str, holder: str) -> None:
    """Raise unless the `lowest` target is in the domain. The message says what `subject` needs of `holder`."""
    if power and (lowest < 0 or (lowest == 0 and power >= 2)):
        value = f"the negative value {lowest:g}." if lowest else "0. A Tweedie power below 2 allows zeros."
        domain = "above 0" if power >= 2 else "of at least 0"
        raise DmlxError(f"{subject} needs targets {domain}, but {holder} holds {value}")


def tweedie_deviances(targets: np.ndarray, log_means: np.ndarray, power: float) -> np.ndarray:
    """Return each row's deviance, given the logarithm of its prediction."""
    if power == 1:
        return 2 * (targets * (_log(targets) - log_means - 1) + _exp(log_means))
    if power == 2:
        return 2 * (log_means - _log(targets) + targets * _exp(-log_means) - 1)
    of_means = _exp((2 - power) * log_means) / (2 - power) - targets * _exp((1 - power) * log_means) / (1 - power)
    return _convex_part(targets, power) + 2 * of_means


def deviance_summands(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray, power: float) -> list[np.ndarray]:
    """Return each row's weight, and that times its deviance, its target and the target's `_convex_part`."""
    truth, predicted = (np.where(weights > 0, values.astype(np.float64), 1.0) for values in (truth, predicted))
    subject = f"The {family_name(power)} deviance"
    check_tweedie_targets(truth.min(initial=math.inf), power, subject, "the target")
    if (lowest := predicted.min(initial=math.inf)) <= 0:
        raise DmlxError(
            f"{subject} needs predictions above 0, but one is {lowest:g}. Use another metric, or a model with a log "
            "link, such as PoissonRegressor or boosting with loss='poisson'."
        )
    deviances = np.maximum(tweedie_deviances(truth, np.log(predicted), power), 0)
    return [weights, weights * deviances, weights * truth, weights * _convex_part(truth, power)]


def mean_deviance(sums: np.ndarray) -> np.ndarray:
    """Return the mean deviance, given the sums of the `deviance_summands` on a last axis."""
    return sums[..., 1] / sums[..., 0]


def explained_deviance(sums: np.ndarray, power: float) -> np.ndarray:
    """Return D², the share of the deviance of always predicting the mean that is gone. A constant target gives 0."""
    deviance, mean, convex = np.moveaxis(sums[..., 1:] / sums[..., :1], -1, 0)
    null_deviance = convex - _convex_part(mean, power)
    varies = null_deviance > 1e-13 * (np.abs(convex) + 1e-300)
    return np.where(varies, 1 - deviance / np.where(varies, null_deviance, 1.0), 0 * deviance)


def _convex_part(targets: np.ndarray, power: float) -> np.ndarray:
    """Return f(y), where a deviance is how far f(y) lies above the tangent to f at the prediction."""
    if power in (1, 2):
        return 2 * (targets if power == 1 else -1) * _log(targets)
    return 2 * targets ** (2 - power) / ((1 - power) * (2 - power))


def _log(targets: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(targets, np.finfo(np.float64).tiny))  # for a target of 0, any finite one will do


def _exp(values: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(values, _MAX_EXPONENT))
