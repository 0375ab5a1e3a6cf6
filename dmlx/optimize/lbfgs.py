"""Limited-memory BFGS for any smooth function, and its orthant-wise form (OWL-QN) for an added L1 penalty.

It runs in the caller, and calls the function about once per step. Its own work is a few dozen vector operations.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy, ddot

from dmlx.optimize.line_search import ROUNDING_TOL, Solution, backtrack, is_negligible, soft_threshold

ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]
Preconditioner = Callable[[np.ndarray], np.ndarray]

_MEMORY = 20
_PATIENCE = 3  # one small step may only mean that the memory has not yet found a flat direction
_EARLIER_TOL = 1e-9  # under a smaller `tol`, this is enough for the steps before the last


class _Correction(NamedTuple):
    """One remembered step, which textbooks write as s, y and sᵀy."""

    move: np.ndarray
    gradient_change: np.ndarray
    curvature: float


def minimize(
    value_and_gradient: ValueAndGradient,
    start: np.ndarray,
    *,
    max_iter: int,
    tol: float,
    l1: np.ndarray | None = None,
    precondition: Preconditioner | None = None,
    weight_ratio: float = 1.0,
) -> Solution:
    """Minimise ``value(x) + sum(l1 * abs(x))`` over arrays shaped like `start`.

    It stops when the gain that it expects from a step stays below `tol` of the objective. `precondition` is a linear
    map that is roughly the inverse Hessian, and may change between steps. `weight_ratio` is for `is_negligible`.
    """
    point = np.array(start, np.float64)
    value, gradient = value_and_gradient(point)
    history = [float(value) + _penalty(point, l1)]
    memory: deque[_Correction] = deque(maxlen=_MEMORY)
    recent_gains: deque[float] = deque(maxlen=_PATIENCE)  # as expected before each step
    is_at_optimum = False
    while True:
        steepest = gradient if l1 is None else _least_subgradient(point, gradient, l1)
        direction = -_apply_inverse_hessian(memory, steepest, precondition)
        if l1 is not None:
            direction[(point == 0) & (l1 > 0) & (direction * steepest >= 0)] = 0
        slope = float(np.vdot(steepest, direction))
        recent_gains.append(abs(slope))
        is_small = is_negligible(abs(slope), history, tol, weight_ratio)
        was_small = is_negligible(max(recent_gains), history, max(tol, _EARLIER_TOL), weight_ratio)
        if (is_small and was_small and len(recent_gains) == _PATIENCE) or len(history) > max_iter:
            return Solution(point, history, is_small)

        accepted = backtrack(partial(_attempt, value_and_gradient, point, direction, l1), history[-1], slope)
        if accepted is None:
            is_at_optimum |= is_negligible(abs(slope), history, max(tol, ROUNDING_TOL), weight_ratio)
            if not memory:
                return Solution(point, history, is_at_optimum)
            memory.clear()
            continue

        value, (new_point, new_gradient) = accepted
        move = new_point - point
        gradient_change = new_gradient - gradient
        if l1 is not None:
            gradient_change[(move == 0) & (new_point == 0)] = 0  # only curvature among the free coordinates matters
        curvature = float(np.vdot(move, gradient_change))
        if curvature > 0:
            memory.append(_Correction(move.ravel(), gradient_change.ravel(), curvature))
        point = new_point
        gradient = new_gradient
        history.append(value)
        is_at_optimum = False


def _penalty(point: np.ndarray, l1: np.ndarray | None) -> float:
    return 0.0 if l1 is None else float((l1 * np.abs(point)).sum())


def _least_subgradient(point: np.ndarray, gradient: np.ndarray, l1: np.ndarray) -> np.ndarray:
    return np.where(point == 0, soft_threshold(gradient, l1), gradient + l1 * np.sign(point))


def _attempt(
    function: ValueAndGradient, point: np.ndarray, direction: np.ndarray, l1: np.ndarray | None, step: float
) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
    new_point = point + step * direction
    if l1 is not None:
        new_point[(new_point * point < 0) & (l1 > 0)] = 0  # a penalised coordinate stops at 0
    value, gradient = function(new_point)
    return float(value) + _penalty(new_point, l1), (new_point, gradient)


def _apply_inverse_hessian(
    memory: deque[_Correction], gradient: np.ndarray, precondition: Preconditioner | None
) -> np.ndarray:
    """Return the remembered steps' estimate of the inverse Hessian times `gradient`, by the two-loop recursion."""
    if not memory:
        return precondition(gradient) if precondition else gradient / (np.linalg.norm(gradient) or 1.0)
    precondition = precondition or np.asarray
    result = gradient.flatten()
    alphas = []
    for move, gradient_change, curvature in reversed(memory):
        alphas.append(ddot(move, result) / curvature)
        result = daxpy(gradient_change, result, a=-alphas[-1])
    _, gradient_change, curvature = memory[-1]
    scale = curvature / np.vdot(gradient_change, precondition(gradient_change.reshape(gradient.shape)))
    result = precondition(result.reshape(gradient.shape)).ravel() * scale
    for (move, gradient_change, curvature), alpha in zip(memory, reversed(alphas), strict=True):
        result = daxpy(move, result, a=alpha - ddot(gradient_change, result) / curvature)
    return result.reshape(gradient.shape)
