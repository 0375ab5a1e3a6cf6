"""Weights and targets as integers.

No order of addition can change a sum of integers, so a tree is the same however its rows are divided between workers.
Every scale is a power of two that brings a total close to the limit of its bits. A whole-number weight is therefore
exactly equal to repeating the row.

A forest rounds weights and centred targets once, with `RowScales` that hold for the whole table. If a few huge targets
would leave the others too few bits, each node rounds its targets anew: see `histogram`. For boosting, see its
`packing`.
"""

import math
from typing import NamedTuple

import numpy as np

from dmlx.data.dataset import Dataset
from dmlx.data.target_spread import TargetSpread, target_spread
from dmlx.models.trees.freezing import LeafScale

TOTAL_BITS = 52  # of a table's total, which leaves bits for bootstrap counts and keeps float64 products exact

_MAX_SQUARED_STEPS = 2.0**48  # up to this, the square of the target's finest step keeps four bits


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
