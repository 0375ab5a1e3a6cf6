"""Newton's method, and its proximal form for an L1 penalty.

A step is one pass for the gradient and the Hessian, and a Cholesky factorisation in the caller. It needs a handful of
steps however the columns are correlated, which makes it the cheapest exact solver while the Hessian is small.
"""

from functools import partial

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from dmlx.jit import kernel
from dmlx.optimize.line_search import AT_THE_OPTIMUM, Solution, backtrack, is_negligible
from dmlx.optimize.losses import HUBER
from dmlx.optimize.objective import Objective, Sums

_JITTERS = (1e-12, 1e-9, 1e-6, 1e-3)  # shares of the diagonal that make a singular Hessian solvable
_LEAST_CURVATURE = 1e-14
# A rare level whose rows all lie on Huber's straight arms has a slope and no curvature. Its huge step would make the
# line search cut every other term's, so a cut step brings in damping, as in Levenberg and Marquardt's method.
_LEAST_DAMPING = 0.03
_SWEEPS, _MOST_SUPPORTS = 10, 200


def minimize(objective: Objective, start: np.ndarray, *, max_iter: int, tol: float) -> Solution:
    """It stops when the quadratic model promises less than `tol` of the objective, and takes that last step unseen."""
    problem, point = objective.problem, start
    sums = objective(point, "full")
    history, damping = [sums.value + problem.lasso(point)], 0.0
    sizes = np.tile(problem.mean_squares, problem.loss.n_coupled)
    while len(history) <= max_iter:
        direction = _direction(sums, point, problem.l1, (damping * sizes + _LEAST_CURVATURE) * problem.weight_ratio)
        slope = float(np.vdot(sums.gradient, direction)) + problem.lasso(point + direction) - problem.lasso(point)
        if is_negligible(abs(slope), history, tol, problem.weight_ratio):
            if damping:  # which may be all that keeps the step short
                damping = 0.0
                continue
            return Solution(point + direction, [*history, history[-1] + slope / 2], True)
        if (found := backtrack(partial(_attempt, objective, point, direction), history[-1], slope)) is None:
            is_at_optimum = is_negligible(abs(slope), history, AT_THE_OPTIMUM, problem.weight_ratio)
            return Solution(point, history, is_at_optimum)
        value, (step, point, sums) = found
        if problem.loss.kind == HUBER:
            damping = damping / 4 if step == 1 else min(1.0, max(_LEAST_DAMPING, 10 * damping))
        history.append(value)
    return Solution(point, history, False)


def _attempt(objective: Objective, point: np.ndarray, direction: np.ndarray, step: float) -> tuple[float, tuple]:
    reached = point + step * direction
    sums = objective(reached, "full")
    return sums.value + objective.problem.lasso(reached), (step, reached, sums)


def _direction(sums: Sums, point: np.ndarray, l1: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """The step to the minimum of the quadratic model plus the L1 penalty, block by block."""
    gradients, points, l1s = (
        np.broadcast_to(part, point.shape).reshape(len(sums.curvature), -1) for part in (sums.gradient, point, l1)
    )
    hessians = sums.curvature + np.diag(damping)
    steps = [
        _lasso(hessian, gradient, own, weights) - own if l1.any() else -_solve(hessian, gradient)
        for hessian, gradient, own, weights in zip(hessians, gradients, points, l1s, strict=True)
    ]
    return np.reshape(steps, point.shape)


def _solve(hessian: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Only the lower triangle is read."""
    diagonal = hessian.diagonal()
    for jitter in _JITTERS:
        steadied = hessian.copy()
        np.fill_diagonal(steadied, diagonal * (1 + jitter))
        try:
            return cho_solve(cho_factor(steadied, lower=True, overwrite_a=True), right)
        except LinAlgError:
            continue
    return right / diagonal


def _lasso(lower: np.ndarray, gradient: np.ndarray, start: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """Coordinate descent finds which terms are not 0, and a linear solve finds their values however they correlate."""
    hessian = np.tril(lower) + np.tril(lower, -1).T
    np.fill_diagonal(hessian, hessian.diagonal() * (1 + _JITTERS[0]))
    point, settled = start.copy(), np.empty(0)
    for _ in range(_MOST_SUPPORTS):
        _descend_coordinates(hessian, l1, gradient + hessian @ (point - start), point)
        if np.array_equal(signs := np.sign(point) * (l1 > 0), settled):
            break
        while len(free := np.flatnonzero((signs != 0) | (l1 == 0))):
            slopes = gradient + hessian @ (point - start) + l1 * signs
            step = -_solve(hessian[np.ix_(free, free)], slopes[free])
            # Go as far as the first term that would change its sign, and solve again without it.
            room = np.divide(-point[free], step, out=np.full(len(free), np.inf), where=step * signs[free] < 0)
            point[free] += min(1.0, room.min()) * step
            if room.min() > 1:
                break
            point[free[room.argmin()]] = signs[free[room.argmin()]] = 0
        settled = signs
    return point


@kernel(writes=("slopes", "point"))
def _descend_coordinates(hessian: np.ndarray, l1: np.ndarray, slopes: np.ndarray, point: np.ndarray) -> None:
    for _ in range(_SWEEPS):
        for term in range(len(point)):
            own = hessian[term]
            pull = own[term] * point[term] - slopes[term]
            best = (pull - min(max(pull, -l1[term]), l1[term])) / own[term]
            change, point[term] = best - point[term], best
            if change != 0:
                for other in range(len(point)):
                    slopes[other] += change * own[other]
