"""Fitting the maps from a classifier's held-out responses to probabilities.

A sigmoid or a temperature minimises the log loss by L-BFGS, with one pass over the cached responses for each step.
Isotonic regression is exact: each range of the sorted responses pools its adjacent violators, and the driver pools the
pools, which are few.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression, minimize
from scipy.special import expit, log_softmax

from dmlx import engine
from dmlx.decisions.held_out_scores import HeldOutScores
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.threshold_curves import RangeContext, ScoreCounts

_MAX_LOG_TEMPERATURE = 10.0


def fit_sigmoid(held_out: HeldOutScores, position: int) -> np.ndarray:
    """Return the slope and the intercept of Platt's sigmoid, for the class ``codes[position]``."""
    code = held_out.codes[position]
    moments = held_out.blocks.aggregate(engine.Reduction("calibration-moments", _moments), code, position)
    weight, squared_weights, positives, total, squares = moments
    _require_weight(weight)
    centre = total / weight
    spread = np.sqrt(max(squares / weight - centre**2, 0))
    scale = spread if spread > 1e-7 * abs(centre) else np.inf  # a constant response gets the slope 0
    # Platt's targets count one more row of each class. Weights that average less than 1 must not inflate those two.
    unit = min(1.0, squared_weights / weight)
    negatives = weight - positives
    targets = np.array([unit / (negatives + 2 * unit), (positives + unit) / (positives + 2 * unit)])
    start = [0.0, np.log((positives + unit) / (negatives + unit))]
    slope, intercept = _minimize(held_out, _sigmoid_loss, start, code, position, centre, scale, targets)
    return np.array([slope / scale, intercept - slope * centre / scale])


def fit_temperature(held_out: HeldOutScores) -> np.ndarray:
    """Return the factor on all the responses whose softmax has the least log loss, as an array of one number."""
    bounds = [(-_MAX_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE)]
    return np.exp(_minimize(held_out, _softmax_loss, [0.0], bounds=bounds))


def fit_isotonic(held_out: HeldOutScores, position: int) -> np.ndarray:
    """Return (2, knots): ascending responses, and the probabilities between which the map is linear."""
    lowest, highest, weights, positives = _pooled(np.hstack(held_out.measure(position, _pools_of_range).extra_sums))
    responses, places = np.unique(np.concatenate([lowest, highest]), return_index=True)
    return np.array([responses, np.tile(positives / weights, 2)[places]])


def _require_weight(weight: float) -> None:
    if not weight:
        raise DmlxError("The held-out rows all have weight 0, so there is nothing to calibrate on.")


def _minimize(
    held_out: HeldOutScores, loss: Callable[..., Any], start: list[float], *args: Any, bounds: Any = None
) -> Any:
    """Return the parameters of least mean loss. `loss` gives a block's sums of the weight, loss and gradient."""

    def mean_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        sums = held_out.blocks.aggregate(engine.Reduction("calibration-step", loss), parameters, *args)
        _require_weight(sums[0])
        return sums[1] / sums[0], sums[2:] / sums[0]

    return minimize(
        mean_loss, start, method="L-BFGS-B", jac=True, bounds=bounds, options={"gtol": 1e-8, "ftol": 1e-13}
    ).x


def _moments(block: Scored, code: int, position: int) -> np.ndarray:
    weights = block.row_weights
    responses = block.ranking_scores[:, position]
    return np.array([(weights * part).sum() for part in (1, weights, block.truth == code, responses, responses**2)])


def _sigmoid_loss(
    block: Scored, parameters: np.ndarray, code: int, position: int, centre: float, scale: float, targets: np.ndarray
) -> np.ndarray:
    responses = (block.ranking_scores[:, position] - centre) / scale
    logits = parameters[0] * responses + parameters[1]
    row_targets = np.where(block.truth == code, targets[1], targets[0])
    losses = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))) - row_targets * logits
    errors = expit(logits) - row_targets
    weights = block.row_weights
    return np.array([(weights * part).sum() for part in (1, losses, errors * responses, errors)])


def _softmax_loss(block: Scored, parameters: np.ndarray) -> np.ndarray:
    logits = np.exp(parameters[0]) * block.ranking_scores
    log_probabilities = log_softmax(logits, axis=1)
    actual = np.arange(len(logits)), block.truth
    gradients = (np.exp(log_probabilities) * logits).sum(axis=1) - logits[actual]
    weights = block.row_weights
    return np.array([(weights * part).sum() for part in (1, -log_probabilities[actual], gradients)])


def _pools_of_range(counts: ScoreCounts, context: RangeContext) -> list[np.ndarray]:
    """Return a range's pools in a list, since adding lists joins them."""
    singles = np.array([counts.scores, counts.scores, counts.positive + counts.negative, counts.positive])
    return [_pooled(singles)] if len(counts.scores) else []


def _pooled(pools: np.ndarray) -> np.ndarray:
    """Merge neighbouring pools until their shares of positives rise.

    The rows of `pools` are the lowest and the highest response, the weight, and the weight of the positives.
    """
    lowest, highest, weights, positives = pools
    bounds = isotonic_regression(positives / weights, weights=weights).blocks
    starts = bounds[:-1]
    return np.vstack([lowest[starts], highest[bounds[1:] - 1], np.add.reduceat(pools[2:], starts, axis=1)])
