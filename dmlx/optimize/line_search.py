"""What the iterative solvers share: their result, their measure of "close enough", and the line search."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_SUFFICIENT = 1e-4
_ROUNDING = 4 * np.finfo(np.float64).eps
# Where no step lowers the objective, a promised gain below this share of it is put down to rounding.
AT_THE_OPTIMUM = 1e-7


class Solution(NamedTuple):
    point: np.ndarray
    history: list[float]  # the objective at the start, and after each step
    converged: bool


def is_negligible(gain: float, history: Sequence[float], tol: float, weight_ratio: float = 1.0) -> bool:
    """Whether `gain` is at most `tol` of the objective. One that falls to 0 counts as a hundredth of its start.

    Rows of huge weight can make up nearly all of the start, so only the `typical_weight_ratio` of it counts.
    """
    return gain <= max(tol, _ROUNDING**2) * max(abs(history[-1]), 0.01 * weight_ratio * abs(history[0]))


def backtrack(attempt: Callable[[float], tuple[float, Any]], value: float, slope: float) -> tuple[float, Any] | None:
    """The first ``attempt(step)``, from a step of 1 down, whose objective is far enough below `value` (Armijo's rule).

    `slope` is the objective's derivative by the step. None means that no step gained more than rounding.
    """
    step = 1.0
    while -slope * step > _ROUNDING * abs(value) and step > 1e-30:
        reached, found = attempt(step)
        if reached <= value + _SUFFICIENT * step * slope and reached < value:
            return reached, found
        parabola = -slope * step / (2 * (reached - value - slope * step)) if np.isfinite(reached) else 0.0
        step *= min(0.5, max(0.1, parabola))
    return None


def soft_threshold(values: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Each value moved towards 0, and no further."""
    return values - np.clip(values, -by, by)
