"""Gradients and hessians as integers.

A row is a pair of int64: its hessian above a count of 1, and its gradient. The scales are powers of two that follow the
table's own sums. They are kept from tree to tree, and a root is counted again if its sums show that they did not suit.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.errors import DmlxError
from dmlx.jit import kernel, reordering_helper, signed

COUNT_BITS = 16
PACKED_ROWS = 2**15  # rows that can be added up before hessians and counts have to be taken apart

_GRADIENT_BITS, _HESSIAN_BITS = 61, 62 - COUNT_BITS  # the most that a sum may take
_SLACK_BITS = 8  # that a sum may leave unused
_MOST_REPEATS = 256


class GradientSums(NamedTuple):
    """Of the weighted slopes of some rows."""

    gradients: float  # the sum of their magnitudes
    hessians: float
    squares: float  # the variance that chance gives the sum of the gradients, in fixed point
    rows: float  # the observations that they stand for
    largest_hessian: float


class GradientScales(NamedTuple):
    gradient: float = 1.0
    hessian: float = 1.0

    def suited_to(self, sizes: GradientSums) -> "GradientScales":
        """These scales, or new ones if sums of these sizes could overflow or would waste bits."""
        require_finite(sizes.gradients + sizes.hessians)
        packed = min(sizes.hessians, PACKED_ROWS * sizes.largest_hessian)
        hessians = max(packed, math.ldexp(sizes.hessians, _HESSIAN_BITS - _GRADIENT_BITS))
        return GradientScales(
            _suited(self.gradient, sizes.gradients, _GRADIENT_BITS), _suited(self.hessian, hessians, _HESSIAN_BITS)
        )


def require_finite(total: float) -> None:
    if not math.isfinite(total):
        raise DmlxError("The loss overflowed. Lower learning_rate, or scale the target or the weights down.")


def _suited(scale: float, total: float, bits: int) -> float:
    if not total or 2.0 ** (bits - _SLACK_BITS) <= total * scale < 2.0**bits:
        return scale
    return scale_for(total, bits - 2)


def scale_for(total: float, bits: int) -> float:
    """The power of two that brings `total` just below 2**bits."""
    return math.ldexp(1.0, min(1000, bits - math.frexp(total)[1]))


def quantise(
    gradients: np.ndarray,
    hessians: np.ndarray,
    weights: np.ndarray | None,
    scales: GradientScales,
    pairs: np.ndarray,
    are_counts: bool,
) -> GradientSums:
    """Fill `pairs`, int64 (rows, 2). A row of weight 0 gets zeros, and any other a hessian of at least 1.

    A small whole weight is so many observations. A large one is too if `are_counts`, and is otherwise one.
    """
    weights = np.empty(0) if weights is None else weights
    return GradientSums(*_quantise(gradients, hessians, weights, are_counts, scales, pairs.reshape(-1)))


@kernel(writes=("pairs",), reorder_sums=True)
def _quantise(
    gradients: np.ndarray,
    hessians: np.ndarray,
    weights: np.ndarray,
    are_counts: bool,
    scales: GradientScales,
    pairs: np.ndarray,
) -> tuple[float, ...]:
    if len(weights):
        return _quantise_rows(gradients, hessians, weights, True, are_counts, scales, pairs)
    return _quantise_rows(gradients, hessians, weights, False, False, scales, pairs)


@reordering_helper
def _quantise_rows(
    gradients: np.ndarray,
    hessians: np.ndarray,
    weights: np.ndarray,
    weighted: bool,
    are_counts: bool,
    scales: GradientScales,
    pairs: np.ndarray,
) -> tuple[float, ...]:
    gradient_sum, hessian_sum, squares, n_rows, largest = 0.0, 0.0, 0.0, 0.0, 0
    for row in range(len(gradients)):
        weight = weights[row] if weighted else 1.0
        # Rounding before a whole-number weight is applied keeps it equal to repeated rows.
        is_whole = weight == np.floor(weight)
        repeats = weight if is_whole & (weight <= _MOST_REPEATS) else 1.0
        share = weight if repeats != weight else 1.0
        gradient, hessian = share * gradients[row], share * hessians[row]
        gradient, hessian = gradient if weight > 0 else 0.0, hessian if weight > 0 else 0.0
        fixed = np.rint(gradient * scales.gradient)
        fixed_hessian = signed(repeats) * max(signed(np.rint(hessian * scales.hessian)), 1)
        pairs[2 * row] = fixed_hessian << COUNT_BITS | signed(weight > 0)
        pairs[2 * row + 1] = signed(repeats) * signed(fixed)
        gradient_sum += repeats * abs(gradient)
        hessian_sum += repeats * hessian
        n_observed = share if is_whole & are_counts else 1.0  # in each repeat
        squares += repeats * fixed * fixed / n_observed
        n_rows += repeats * n_observed
        largest = max(largest, signed(np.float64(repeats * hessian).view(np.int64)))  # as bits, which vectorises
    return gradient_sum, hessian_sum, squares, n_rows, np.int64(largest).view(np.float64)
