"""Limited-memory BFGS for any smooth function, and its orthant-wise form (OWL-QN) for an added L1 penalty.

It runs in the caller, and calls the function about once a step. Its own work is a few dozen vector operations a step.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from dmlx.optimize.line_search import AT_THE_OPTIMUM, Solution, backtrack, is_negligible, soft_threshold

ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]
Scaling = Callable[[np.ndarray], np.ndarray]

_MEMORY = 20
_CALM_STEPS = 3  # one small step may only mean that the memory has not yet found a flat direction


def minimize(
    value_and_gradient: ValueAndGradient,
    start: np.ndarray,
    *,
    max_iter: int,
    tol: float,
    l1: np.ndarray | None = None,
    scaling_at: Callable[[np.ndarray], Scaling] | None = None,
    weight_ratio: float = 1.0,
) -> Solution:
    """Minimise ``value(x) + sum(l1 * abs(x))`` over arrays shaped like `start`.

    It stops when the gain that it expects from a step stays below `tol` of the objective. ``scaling_at(x)``, called
    once a step, gives a linear map that is roughly the inverse Hessian there. `weight_ratio` is for `is_negligible`.
    """
    point = np.array(start, np.float64)
    value, gradient = value_and_gradient(point)
    history, n_calm = [float(value) + _penalty(point, l1)], 0
    memory: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
    is_at_optimum = False
    while True:
        steepest = gradient if l1 is None else _least_subgradient(point, gradient, l1)
        direction = -_apply_inverse(memory, steepest, scaling_at(point) if scaling_at else None)
        if l1 is not None:
            direction[(point == 0) & (l1 > 0) & (direction * steepest >= 0)] = 0
        slope = float(np.vdot(steepest, direction))
        n_calm = n_calm + 1 if is_negligible(abs(slope), history, tol, weight_ratio) else 0
        if n_calm >= _CALM_STEPS or len(history) > max_iter:
            return Solution(point, history, n_calm > 0)
        found = backtrack(partial(_attempt, value_and_gradient, point, direction, l1), history[-1], slope)
        if found is None:
            is_at_optimum |= is_negligible(abs(slope), history, max(tol, AT_THE_OPTIMUM), weight_ratio)
            if not memory:
                return Solution(point, history, is_at_optimum)
            memory.clear()
            continue
        value, (reached, new_gradient) = found
        moved, turned = reached - point, new_gradient - gradient
        if l1 is not None:
            turned[(moved == 0) & (reached == 0)] = 0  # the curvature that matters is that among the free coordinates
        if (bend := float(np.vdot(moved, turned))) > 0:
            memory.append((moved, turned, bend))
        point, gradient = reached, new_gradient
        history.append(value)
        is_at_optimum = False


def _penalty(point: np.ndarray, l1: np.ndarray | None) -> float:
    return 0.0 if l1 is None else float((l1 * np.abs(point)).sum())


def _least_subgradient(point: np.ndarray, gradient: np.ndarray, l1: np.ndarray) -> np.ndarray:
    return np.where(point == 0, soft_threshold(gradient, l1), gradient + l1 * np.sign(point))


def _attempt(
    function: ValueAndGradient, point: np.ndarray, direction: np.ndarray, l1: np.ndarray | None, step: float
) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
    reached = point + step * direction
    if l1 is not None:
        reached[(reached * point < 0) & (l1 > 0)] = 0
    value, gradient = function(reached)
    return float(value) + _penalty(reached, l1), (reached, gradient)


def _apply_inverse(memory: deque, gradient: np.ndarray, scaling: Scaling | None) -> np.ndarray:
    """The two-loop recursion: the remembered steps' estimate of the inverse Hessian, times `gradient`."""
    if not memory:
        return scaling(gradient) if scaling else gradient / (np.linalg.norm(gradient) or 1.0)
    scaling = scaling or np.asarray
    result, shares = np.array(gradient), []
    for moved, turned, bend in reversed(memory):
        shares.append(np.vdot(moved, result) / bend)
        result -= shares[-1] * turned
    _, turned, bend = memory[-1]
    result = scaling(result) * (bend / np.vdot(turned, scaling(turned)))
    for (moved, turned, bend), share in zip(memory, reversed(shares), strict=True):
        result += (share - np.vdot(turned, result) / bend) * moved
    return result
