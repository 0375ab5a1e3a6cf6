"""Newton's method, and its proximal form for an L1 penalty.

A step is one pass for the gradient and the Hessian, and a Cholesky factorisation in the caller. It needs a handful of
steps however the columns are correlated, which makes it the cheapest exact solver while the Hessian is small.
"""

from functools import partial

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from dmlx.jit import kernel
from dmlx.optimize.line_search import ROUNDING_TOL, Solution, backtrack, is_negligible
from dmlx.optimize.losses import HUBER
from dmlx.optimize.objective import Objective, ObjectiveValue

_JITTERS = (1e-12, 1e-9, 1e-6, 1e-3)  # shares of the diagonal that make a singular Hessian solvable
_MIN_CURVATURE = 1e-14
# A rare level whose rows all lie in Huber's linear tails has a gradient and no curvature. Its huge step would make the
# line search shorten every other term's, so a shortened step brings in damping, as in Levenberg and Marquardt's method.
_MIN_DAMPING = 0.03
_N_SWEEPS = 10
_MAX_ACTIVE_SETS = 200


def minimize(objective: Objective, start: np.ndarray, *, max_iter: int, tol: float) -> Solution:
    """Minimise until the quadratic model expects to gain less than `tol` of the objective.

    That last step is taken without a further pass.
    """
    problem = objective.problem
    point = start
    current = objective(point, "full")
    history = [current.value + problem.lasso(point)]
    damping = 0.0
    mean_squares = np.tile(problem.mean_squares, problem.loss.n_coupled)
    while len(history) <= max_iter:
        extra_diagonal = (damping * mean_squares + _MIN_CURVATURE) * problem.weight_ratio
        direction = _direction(current, point, problem.l1, extra_diagonal)
        slope = float(np.vdot(current.gradient, direction)) + problem.lasso(point + direction) - problem.lasso(point)
        if is_negligible(abs(slope), history, tol, problem.weight_ratio):
            if damping:  # it may be all that keeps the step short
                damping = 0.0
                continue
            return Solution(point + direction, [*history, history[-1] + slope / 2], True)
        accepted = backtrack(partial(_attempt, objective, point, direction), history[-1], slope)
        if accepted is None:
            return Solution(point, history, is_negligible(abs(slope), history, ROUNDING_TOL, problem.weight_ratio))
        value, (step, point, current) = accepted
        if problem.loss.kind == HUBER:
            damping = damping / 4 if step == 1 else min(1.0, max(_MIN_DAMPING, 10 * damping))
        history.append(value)
    return Solution(point, history, False)


def _attempt(objective: Objective, point: np.ndarray, direction: np.ndarray, step: float) -> tuple[float, tuple]:
    new_point = point + step * direction
    smooth = objective(new_point, "full")
    return smooth.value + objective.problem.lasso(new_point), (step, new_point, smooth)


def _direction(current: ObjectiveValue, point: np.ndarray, l1: np.ndarray, extra_diagonal: np.ndarray) -> np.ndarray:
    """Return the step to the minimum of the quadratic model plus the L1 penalty, for each block of the Hessian."""
    hessians = current.curvature + np.diag(extra_diagonal)
    gradients, starts, penalties = (
        np.broadcast_to(part, point.shape).reshape(len(hessians), -1) for part in (current.gradient, point, l1)
    )
    steps = [
        _solve_lasso(hessian, gradient, start, penalty) - start if l1.any() else -_solve(hessian, gradient)
        for hessian, gradient, start, penalty in zip(hessians, gradients, starts, penalties, strict=True)
    ]
    return np.reshape(steps, point.shape)


def _solve(hessian: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Solve a linear system, reading only the lower triangle of `hessian`."""
    diagonal = hessian.diagonal()
    for jitter in _JITTERS:
        jittered = hessian.copy()
        np.fill_diagonal(jittered, diagonal * (1 + jitter))
        try:
            return cho_solve(cho_factor(jittered, lower=True, overwrite_a=True), right_side)
        except LinAlgError:
            continue
    return right_side / diagonal


def _solve_lasso(lower: np.ndarray, gradient: np.ndarray, start: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """Return the minimum of the quadratic model at `start` plus the L1 penalty. `lower` is the Hessian's lower half.

    Coordinate descent finds which terms are not 0, and a linear solve finds their values however they correlate.
    """
    hessian = np.tril(lower) + np.tril(lower, -1).T
    np.fill_diagonal(hessian, hessian.diagonal() * (1 + _JITTERS[0]))
    point = start.copy()
    previous_signs = np.empty(0)
    for _ in range(_MAX_ACTIVE_SETS):
        _descend_coordinates(hessian, l1, gradient + hessian @ (point - start), point)
        signs = np.sign(point) * (l1 > 0)
        if np.array_equal(signs, previous_signs):
            break
        while len(free := np.flatnonzero((signs != 0) | (l1 == 0))):
            subgradient = gradient + hessian @ (point - start) + l1 * signs
            step = -_solve(hessian[np.ix_(free, free)], subgradient[free])
            # Go as far as the first term that would change its sign, and solve again without it.
            to_zero = np.divide(-point[free], step, out=np.full(len(free), np.inf), where=step * signs[free] < 0)
            point[free] += min(1.0, to_zero.min()) * step
            if to_zero.min() > 1:
                break
            zeroed = free[to_zero.argmin()]
            point[zeroed] = signs[zeroed] = 0
        previous_signs = signs
    return point


@kernel(writes=("gradient", "point"))
def _descend_coordinates(hessian: np.ndarray, l1: np.ndarray, gradient: np.ndarray, point: np.ndarray) -> None:
    for _ in range(_N_SWEEPS):
        for term in range(len(point)):
            hessian_row = hessian[term]
            unpenalised = hessian_row[term] * point[term] - gradient[term]
            best = (unpenalised - min(max(unpenalised, -l1[term]), l1[term])) / hessian_row[term]
            change = best - point[term]
            point[term] = best
            if change != 0:
                for other in range(len(point)):
                    gradient[other] += change * hessian_row[other]
