"""Weights, targets and gradients as integers.

No order of addition can change a sum of integers, so a tree is the same however its rows are divided between workers.
Every scale is a power of two that brings a total close to the limit of its bits. A whole-number weight is therefore
exactly equal to repeating the row.

- A forest rounds weights and centred targets once, with `RowScales` that hold for the whole table. If a few huge
  targets would leave the others too few bits, each node rounds its targets anew: see `histogram`.
- Boosting rounds each tree's gradients and hessians with `GradientScales`. A row becomes a pair of int64: its hessian
  above a count of 1, and its gradient. The scales are kept from tree to tree, for as long as they suit the sums.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.data.dataset import Dataset
from dmlx.data.target_spread import TargetSpread, target_spread
from dmlx.errors import DmlxError
from dmlx.jit import kernel, reordering_helper, signed
from dmlx.models.trees.freezing import LeafScale

TOTAL_BITS = 52  # of a table's total, which leaves bits for bootstrap counts and keeps float64 products exact
COUNT_BITS = 16  # of the row count below a hessian
PACKED_ROWS = 2**15  # rows that can be added up before hessians and counts have to be taken apart

_MAX_SQUARED_STEPS = 2.0**48  # up to this, the square of the target's finest step keeps four bits
_GRADIENT_BITS = 61  # the most that a sum may take
_HESSIAN_BITS = 62 - COUNT_BITS
_SLACK_BITS = 8  # how many of those a sum may leave unused
_MAX_REPEATS = 256  # the largest whole weight that is applied after rounding


def scale_for(total: float, bits: int) -> float:
    """Return the power of two that brings `total` just below 2**bits, or 1 if `total` is 0."""
    return math.ldexp(1.0, min(1000, bits - math.frexp(total)[1])) if total else 1.0


class RowScales(NamedTuple):
    """With z = round((y − centre)·target), a row adds w·weight, w·mean_weight·z and w·mean_weight·square·z²."""

    weight: float
    centre: float = 0.0
    target: float = 1.0
    mean_weight: float = 1.0
    square: float = 1.0
    target_unit: float = 0.0  # if positive, the target's finest step, and each node has its own scale instead
    rate: float | None = None  # if rows are drawn by weight, the bootstrap's rate, and w is the weight of one draw
    is_by_sample_weight: bool = False  # as in `RowSampler`. One draw then has its class's weight

    @property
    def of_leaves(self) -> LeafScale:
        return LeafScale(self.centre, self.weight / self.mean_weight / self.target, self.target_unit > 0)

    @property
    def gain_to_squares(self) -> float:
        """The factor that turns (sum of VALUE)² / (sum of WEIGHT) into the units of SQUARE."""
        return 1.0 if self.target_unit else self.weight / self.mean_weight * self.square


def choose_scales(data: Dataset, rate: float | None = None) -> RowScales:
    """Return the scales of a forest. `rate` is that of the bootstrap, if it draws rows by weight."""
    total = data.weights.total if rate is None else max(rate * data.weights.total, data.weights.n_positive)
    weight = scale_for(total, TOTAL_BITS)
    if data.target is None or data.target.sketch is None:
        return RowScales(weight if data.roles.weight is not None else 1.0, rate=rate)
    spread = target_spread(data.target.sketch)
    # Weights of an ordinary size are used as they are. Others are brought near 1, to leave the target its bits.
    mean = total / data.weights.n_positive
    mean_weight = 1.0 if 1 <= mean <= 256 else math.ldexp(1.0, 1 - math.frexp(mean)[1])
    cell_weights = data.target.sketch.weight * (total / data.weights.total * mean_weight)
    if _is_too_wide(spread, cell_weights):
        return RowScales(weight, target_unit=float(spread.steps[0]), rate=rate)
    reach = spread.reach
    target = scale_for(max(float((cell_weights * reach).sum()), float(reach.max())), TOTAL_BITS)
    squares = float((cell_weights * (reach * target) ** 2).sum())
    if rate is not None:  # even the lightest row can be drawn, and then has a weight of 1
        squares = max(squares, float(reach.max() * target) ** 2)
    return RowScales(weight, spread.centre, target, mean_weight, scale_for(squares, TOTAL_BITS), rate=rate)


def _is_too_wide(spread: TargetSpread, cell_weights: np.ndarray) -> bool:
    """Say whether one scale for the whole table would blur the target's finest step."""
    if not len(spread.steps):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        squares = (spread.reach / spread.steps[0]) ** 2
        return not max(squares.max(), (cell_weights * squares).sum()) <= _MAX_SQUARED_STEPS


class GradientSums(NamedTuple):
    """Sums over the weighted gradients and hessians of some rows."""

    gradients: float  # the sum of their magnitudes
    hessians: float
    squares: float  # the variance that chance gives the sum of the gradients, in fixed point
    rows: float  # the observations that they stand for
    largest_hessian: float


class GradientScales(NamedTuple):
    """The factors that turn gradients and hessians into fixed point."""

    gradient: float = 1.0
    hessian: float = 1.0

    def suited_to(self, sums: GradientSums) -> "GradientScales":
        """Return these scales, or new ones if such sums could overflow or would waste bits."""
        require_finite(sums.gradients + sums.hessians)
        packed = min(sums.hessians, PACKED_ROWS * sums.largest_hessian)
        hessians = max(packed, math.ldexp(sums.hessians, _HESSIAN_BITS - _GRADIENT_BITS))
        return GradientScales(
            _suited(self.gradient, sums.gradients, _GRADIENT_BITS), _suited(self.hessian, hessians, _HESSIAN_BITS)
        )


def require_finite(total: float) -> None:
    if not math.isfinite(total):
        raise DmlxError("The loss overflowed. Lower learning_rate, or scale the target or the weights down.")


def _suited(scale: float, total: float, bits: int) -> float:
    if not total or 2.0 ** (bits - _SLACK_BITS) <= total * scale < 2.0**bits:
        return scale
    return scale_for(total, bits - 2)


def quantise_gradients(
    gradients: np.ndarray,
    hessians: np.ndarray,
    weights: np.ndarray | None,
    scales: GradientScales,
    pairs: np.ndarray,
    are_counts: bool,
) -> GradientSums:
    """Fill `pairs`, int64 (rows, 2). A row of weight 0 gets zeros, and any other a hessian of at least 1.

    A small whole weight counts as that many observations. A large one does too if `are_counts`, and is otherwise one.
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
        repeats = weight if is_whole & (weight <= _MAX_REPEATS) else 1.0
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
