"""Newton's method, and its proximal form for an L1 penalty.

A step is one pass for the gradient and the Hessian, and a Cholesky factorisation in the caller. It needs a handful of
steps however the columns are correlated. A Hessian that has hardly changed is used again, so least squares needs one.
One that would cost several passes is estimated from a sample of the rows, which grows if the steps converge slowly. The
gradient is always exact, so the optimum is the same.

Under an L1 penalty, coordinate descent minimises each step's quadratic model, without a pass. Of many terms, the
Hessian then covers only a working set: the terms that are not 0, and those whose gradient most exceeds their penalty.
So a sparse lasso costs by the terms that it selects.
"""

from functools import partial

import numpy as np

from dmlx.optimize import costs
from dmlx.optimize.coordinate_descent import solve_lasso
from dmlx.optimize.line_search import ROUNDING_TOL, Solution, backtrack, is_negligible
from dmlx.optimize.linear_algebra import Cholesky
from dmlx.optimize.losses import HINGE, HUBER, LOGISTIC, SOFTMAX, SQUARED, TWEEDIE
from dmlx.optimize.objective import HESSIAN, NO_CURVATURE, Curvature, Objective, ObjectiveValue, symmetric
from dmlx.optimize.problem import Problem

_MIN_CURVATURE = 1e-14
# A rare level whose rows all lie in Huber's linear tails has a gradient and no curvature. Its huge step would make the
# line search shorten every other term's, so a shortened step brings in damping, as in Levenberg and Marquardt's method.
_MIN_DAMPING = 0.03
_SMALL_GAIN = 1e-4  # a step that gains less than this share of a smooth objective hardly changes its Hessian
_MIN_SAMPLE_ROWS_PER_TERM = 64  # a step then leaves about a fiftieth of what there was to gain
_SLOW_GAIN_RATIO = 0.2  # of a step's gain to that of the one before
_SAMPLE_GROWTH = 4
# Under a log link, a level whose targets are all 0 has no optimum. Each step lowers it by 1 and gains 1 / e of the step
# before. Where the gains shrink so slowly, every other step is made this many times longer.
_STRETCH = 8.0
_MIN_WORKING_SET = 64
_WORKING_SET_GROWTH = 3


def has_working_set(problem: Problem) -> bool:
    """Return whether the Hessian covers only some of the terms."""
    return problem.has_l1 and problem.n_terms > 2 * _MIN_WORKING_SET


def sample_share(problem: Problem, terms: np.ndarray | None = None) -> float:
    """Return the share of the rows from which the first Hessians are estimated."""
    # A sparse term is in too few rows for a sample, and the hinge has all its curvature in a few.
    if problem.n_sparse or problem.loss.kind == HINGE or problem.loss.n_coupled > 1 or problem.weight_ratio < 1:
        return 1.0
    if problem.is_nearly_collinear:  # the allowance for sampling would hide the flat directions
        return 1.0
    budget = max(costs.NEGLIGIBLE, costs.pass_cost(problem)) / problem.loss.n_scores
    n_terms = problem.n_terms if terms is None else len(terms)
    n_rows = max(budget / costs.gram_row_cost(problem, terms), _MIN_SAMPLE_ROWS_PER_TERM * n_terms)
    return n_rows / problem.n_rows if 2 * n_rows < problem.n_rows else 1.0


def minimize(objective: Objective, start: np.ndarray, *, max_iter: int, tol: float) -> Solution:
    """Minimise until the quadratic model expects to gain less than `tol` of the objective.

    That last step is taken without a further pass.
    """
    problem = objective.problem
    is_selective = has_working_set(problem)
    terms = np.arange(0 if is_selective else problem.n_terms)
    growth = 1.0  # of the sample
    request = NO_CURVATURE if is_selective else _hessian_request(problem, terms, growth)
    point = start
    current = objective(point, request)
    hessians = current.blocks  # empty when a new one is due
    history = [current.value + problem.lasso(point)]
    damping = 0.0
    step = 1.0
    last_gain = np.inf
    keeps_hessian = False
    is_stretched = False
    while len(history) <= max_iter:
        if is_selective:
            wanted = _working_set(problem, point, current.gradient)
            if not hessians.size or not np.isin(wanted, terms).all():
                terms = _widened(wanted, problem, current.gradient)
                hessians = np.empty(0)
                last_gain = np.inf
        if not hessians.size:
            request = _hessian_request(problem, terms, growth)
            hessians = objective(point, request).blocks
        direction = _direction(problem, hessians, terms, damping, point, current.gradient)
        slope = float(np.vdot(current.gradient, direction)) + problem.lasso(point + direction) - problem.lasso(point)
        gain = abs(slope)
        if is_negligible(gain, history, tol, problem.weight_ratio):
            if damping:  # it may be all that keeps the step short
                damping = 0.0
                continue
            return Solution(point + direction, [*history, history[-1] + slope / 2], True)

        is_settling = problem.loss.kind != HINGE and gain < _SMALL_GAIN * history[-1]
        is_slow = gain > _SLOW_GAIN_RATIO * last_gain
        last_gain = gain
        if request.share < 1:
            growth *= _SAMPLE_GROWTH if (is_slow and is_settling) or step < 1 else 1
            keeps_hessian = not is_slow and (is_settling or problem.loss.kind == SQUARED)
        else:
            is_drifting = problem.loss.kind == TWEEDIE and is_slow
            is_stretched = (
                is_drifting and is_settling and 1 <= problem.loss.power < 2 and not problem.has_l1 and not is_stretched
            )
            if is_stretched:
                direction *= _STRETCH
                slope *= _STRETCH
                last_gain = 0.0  # so that the next step, which repairs the other terms, has a new Hessian too
            is_smooth = problem.loss.kind in (LOGISTIC, SOFTMAX, TWEEDIE) and not is_drifting
            keeps_hessian = problem.loss.kind == SQUARED or (is_smooth and is_settling and not keeps_hessian)
        # A whole step is likely to be accepted if the last one was, so its pass can measure the next Hessian too.
        is_eager = step == 1 and not keeps_hessian and not is_selective
        next_request = _hessian_request(problem, terms, growth) if is_eager else NO_CURVATURE
        accepted = backtrack(partial(_attempt, objective, next_request, point, direction), history[-1], slope)
        if accepted is None:
            return Solution(point, history, is_negligible(gain, history, ROUNDING_TOL, problem.weight_ratio))
        value, (step, point, current) = accepted
        if not keeps_hessian:
            hessians = current.blocks
            request = next_request
        if problem.loss.kind == HUBER:
            damping = damping / 4 if step == 1 else min(1.0, max(_MIN_DAMPING, 10 * damping))
        history.append(value)
    return Solution(point, history, False)


def _hessian_request(problem: Problem, terms: np.ndarray, growth: float) -> Curvature:
    return HESSIAN._replace(terms=terms, share=min(1.0, growth * sample_share(problem, terms)))


def _attempt(
    objective: Objective, curvature: Curvature, point: np.ndarray, direction: np.ndarray, step: float
) -> tuple[float, tuple[float, np.ndarray, ObjectiveValue]]:
    new_point = point + step * direction
    smooth = objective(new_point, curvature if step == 1 else NO_CURVATURE)
    return smooth.value + objective.problem.lasso(new_point), (step, new_point, smooth)


def _excesses(problem: Problem, gradient: np.ndarray) -> np.ndarray:
    """Return by how much each term's gradient exceeds its penalty, in units of the term's size."""
    sizes = np.sqrt(np.maximum(problem.mean_squares, _MIN_CURVATURE))
    return (np.abs(gradient).max(axis=0) - problem.l1) / sizes


def _working_set(problem: Problem, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return the terms that are in use or have no penalty, and a limited number of those that should leave 0."""
    is_in_use = point.any(axis=0) | (problem.l1 == 0)
    excesses = np.where(is_in_use, np.inf, _excesses(problem, gradient))
    size = max(_MIN_WORKING_SET, _WORKING_SET_GROWTH * int(is_in_use.sum()))
    return np.argsort(-excesses, stable=True)[: min(size, int((excesses > 0).sum()))]


def _widened(wanted: np.ndarray, problem: Problem, gradient: np.ndarray) -> np.ndarray:
    """Add the terms that are nearest to leaving 0, so that the next step is likely to need no other."""
    excesses = _excesses(problem, gradient)
    excesses[wanted] = np.inf
    return np.sort(np.argsort(-excesses, stable=True)[: len(wanted) + len(wanted) // 4 + 8])


def _direction(
    problem: Problem, hessians: np.ndarray, terms: np.ndarray, damping: float, point: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Return the step of `terms` to the minimum of the quadratic model plus the L1 penalty, block by block."""
    n_coupled = problem.loss.n_coupled
    extra_diagonal = (damping * problem.mean_squares[terms] + _MIN_CURVATURE) * problem.weight_ratio
    l1 = problem.l1[terms]
    if n_coupled > 1:
        extra_diagonal = np.tile(extra_diagonal, n_coupled)
        l1 = np.tile(l1, n_coupled)
    gradients = gradient[:, terms].reshape(len(hessians), -1)
    starts = point[:, terms].reshape(len(hessians), -1)
    steps = []
    for lower, block_gradient, start in zip(hessians, gradients, starts, strict=True):
        hessian = symmetric(lower) if problem.has_l1 else lower.copy()
        np.fill_diagonal(hessian, lower.diagonal() + extra_diagonal)
        if problem.has_l1:
            steps.append(solve_lasso(hessian, block_gradient, start, l1) - start)
        else:
            steps.append(-Cholesky(hessian).solve(block_gradient))
    direction = np.zeros(point.shape)
    direction[:, terms] = np.reshape(steps, (len(point), -1))
    return direction
