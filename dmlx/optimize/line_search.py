"""What the iterative solvers share: their result, their test of convergence, and the line search."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_ARMIJO_SHARE = 1e-4  # a step must gain this share of what its slope promises
_ROUNDING = 4 * np.finfo(np.float64).eps
# Where no step lowers the objective, an expected gain below this share of it is put down to rounding.
ROUNDING_TOL = 1e-7


class Solution(NamedTuple):
    """What a solver returns."""

    point: np.ndarray
    history: list[float]  # the objective at the start, and after each step
    converged: bool
    information: Any = None  # an `Information`, if the problem asks for it


def is_negligible(gain: float, history: Sequence[float], tol: float, weight_ratio: float = 1.0) -> bool:
    """Return whether `gain` is at most `tol` of the objective, which counts as at least a hundredth of its start.

    Rows of huge weight can make up nearly all of the start, so only the `typical_weight_ratio` of it counts.
    """
    return gain <= max(tol, _ROUNDING**2) * max(abs(history[-1]), 0.01 * weight_ratio * abs(history[0]))


def backtrack(attempt: Callable[[float], tuple[float, Any]], value: float, slope: float) -> tuple[float, Any] | None:
    """Return the first ``attempt(step)``, from a step of 1 down, that is far enough below `value` by Armijo's rule.

    An attempt gives the objective, and anything else that the caller needs. `slope` is the objective's derivative by
    the step. None means that no step gained more than rounding.
    """
    step = 1.0
    while -slope * step > _ROUNDING * abs(value) and step > 1e-30:
        new_value, details = attempt(step)
        if new_value <= value + _ARMIJO_SHARE * step * slope and new_value < value:
            return new_value, details
        # Try the minimum of the parabola through the two values and the slope next.
        factor = -slope * step / (2 * (new_value - value - slope * step)) if np.isfinite(new_value) else 0.0
        step *= min(0.5, max(0.1, factor))
    return None


def soft_threshold(values: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Return each value moved towards 0, and no further than 0."""
    return values - np.clip(values, -by, by)
