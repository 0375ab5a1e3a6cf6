"""Weighted mean, variance and range, merged without the cancellation of raw sums of squares."""

import math
from typing import NamedTuple

import numpy as np

from dmlx.jit import kernel

_FRACTION_BITS = 2**52 - 1  # of a float64
_BEYOND_FLOAT32 = 2**29 - 1  # those of them that a float32 lacks
_LAST_OF_FLOAT32 = 3 << 29  # the last two that it has
_VALUES_AT_ONCE = 256


class Moments(NamedTuple):
    """Statistics of the values that are not missing. An infinity shows in `low` or `high`, and spoils the rest."""

    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0  # the weighted sum of squared distances from the mean
    low: float = math.inf
    high: float = -math.inf
    used_bits: int = 0  # the union of the values' fraction bits, as far as `precision` depends on them
    has_fractions: bool = False  # whether any value is not a whole number

    @property
    def precision(self) -> float:
        """The share of its size by which rounding may have moved a value: 0 if the values are exact.

        It follows from the values and not from their type, since float32 values are often stored as float64.
        """
        is_float32 = not self.used_bits & _BEYOND_FLOAT32 and self.used_bits & _LAST_OF_FLOAT32
        if not self.has_fractions and max(-self.low, self.high) <= (2**24 if is_float32 else 2**53):
            return 0.0
        # Real variation never comes near the last bits of a float64, so it can be allowed several roundings.
        return 2.0**-23 if is_float32 else 8 * 2.0**-52

    @property
    def variance(self) -> float:
        return self.squares / self.weight if self.weight and self.low < self.high else 0.0

    @property
    def has_infinity(self) -> bool:
        return self.low == -math.inf or self.high == math.inf


def moments_of(values: np.ndarray, weights: np.ndarray | None = None) -> Moments:
    """Return the moments of float `values`, in which NaN means missing. `weights` must be positive."""
    if not len(values):
        return Moments()
    weight, mean, squares = _centred_sums(values, np.empty(0) if weights is None else weights)
    if not weight:
        return Moments()
    low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    last_bits = _LAST_OF_FLOAT32 if values.itemsize == 4 else _BEYOND_FLOAT32
    return Moments(weight, mean, squares, low, high, *_used_bits(values, last_bits))


@kernel()
def _used_bits(values: np.ndarray, last_bits: int) -> tuple[int, bool]:
    """Return the union of the fraction bits, and whether some value is not whole.

    The scan stops once it has seen a fraction and one of `last_bits`, which for most floats happens at once.
    """
    used_bits, has_fractions = np.int64(0), False
    for start in range(0, len(values), _VALUES_AT_ONCE):
        part = values[start : start + _VALUES_AT_ONCE]
        for row in range(len(part)):
            value = np.float64(part[row])
            used_bits |= np.float64(value).view(np.int64) if value == value else 0
            has_fractions |= value > np.floor(value)
        if has_fractions and used_bits & last_bits:
            break
    return int(used_bits & _FRACTION_BITS), has_fractions


@kernel(reorder_sums=True)
def _centred_sums(values: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    total, weighted, squares = 0.0, 0.0, 0.0
    for row in range(len(values)):
        value, weight = np.float64(values[row]), weights[row] if len(weights) else 1.0
        total += weight if value == value else 0.0
        weighted += weight * value if value == value else 0.0
    mean = weighted / total
    # Under a huge weight or a large offset, the mean's own rounding error can outweigh the spread. It is then
    # measured, and the squares are summed once more around the corrected mean.
    for attempt in range(2):
        squares, error = 0.0, 0.0
        for row in range(len(values)):
            distance, weight = values[row] - mean, weights[row] if len(weights) else 1.0
            squares += weight * distance * distance if distance == distance else 0.0
            error += weight * distance if distance == distance else 0.0
        if attempt or not error * (error / total) > 1e-12 * squares:
            break
        mean += error / total
    return total, mean, squares


def merge_moments(first: Moments, second: Moments) -> Moments:
    """Return the moments of the values of both, by the pairwise update of Chan, Golub and LeVeque."""
    if not first.weight or not second.weight:
        return first if first.weight else second
    weight = first.weight + second.weight
    step = second.mean - first.mean
    # Starting from the heavier side keeps its mean exact, however far off the lighter one is.
    if first.weight >= second.weight:
        mean = first.mean + step * (second.weight / weight)
    else:
        mean = second.mean - step * (first.weight / weight)
    return Moments(
        weight,
        mean,
        first.squares + second.squares + step * step * first.weight * (second.weight / weight),
        min(first.low, second.low),
        max(first.high, second.high),
        first.used_bits | second.used_bits,
        first.has_fractions or second.has_fractions,
    )
