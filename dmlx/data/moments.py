"""Weighted mean, variance and range, merged without the cancellation of raw sums of squares."""

import math
from typing import NamedTuple

import numpy as np

from dmlx.jit import kernel


class Moments(NamedTuple):
    """Of the values that are not missing. An infinite value shows in `low` or `high`, and spoils the rest."""

    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # the weighted sum of squared distances from the mean
    low: float = math.inf
    high: float = -math.inf

    @property
    def variance(self) -> float:
        return self.squares / self.weight if self.weight and self.low < self.high else 0.0

    @property
    def has_infinity(self) -> bool:
        return self.low == -math.inf or self.high == math.inf


def moments_of(values: np.ndarray, weights: np.ndarray | None = None) -> Moments:
    """`values` are floats with NaN for missing, and `weights` are positive."""
    if not len(values):
        return Moments()
    weight, mean, squares = _centred_sums(values, np.empty(0) if weights is None else weights)
    if not weight:
        return Moments()
    return Moments(weight, mean, squares, float(np.fmin.reduce(values)), float(np.fmax.reduce(values)))


@kernel(reorder_sums=True)
def _centred_sums(values: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    total, weighted, squares = 0.0, 0.0, 0.0
    for row in range(len(values)):
        value, weight = np.float64(values[row]), weights[row] if len(weights) else 1.0
        total += weight if value == value else 0.0
        weighted += weight * value if value == value else 0.0
    mean = weighted / total
    for row in range(len(values)):
        distance, weight = values[row] - mean, weights[row] if len(weights) else 1.0
        squares += weight * distance * distance if distance == distance else 0.0
    return total, mean, squares


def merge_moments(first: Moments, second: Moments) -> Moments:
    if not first.weight or not second.weight:
        return first if first.weight else second
    weight, step = first.weight + second.weight, second.mean - first.mean
    return Moments(
        weight,
        first.mean + step * (second.weight / weight),
        first.squares + second.squares + step * step * first.weight * (second.weight / weight),
        min(first.low, second.low),
        max(first.high, second.high),
    )
