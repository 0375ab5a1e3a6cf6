"""Gradient descent: every row in each step, followed by the L1 penalty's proximal step.

A step is one pass. Each term's gradient is divided by the term's mean square, so rare levels move as readily as dense
terms. Left to itself, the step size is Barzilai and Borwein's, halved until the objective falls.
"""

import numpy as np

from dmlx.optimize.line_search import AT_THE_OPTIMUM, Solution, is_negligible, soft_threshold
from dmlx.optimize.objective import Objective
from dmlx.optimize.problem import Problem
from dmlx.optimize.schedule import Schedule

_WINDOW = 10  # single steps gain erratically, so progress is judged over this many
_MOST_HALVINGS = 50
_PROMISE_SLACK = 100  # at the end, one more step may promise this multiple of `tol`


def minimize(objective: Objective, start: np.ndarray, *, max_iter: int, tol: float, schedule: Schedule) -> Solution:
    problem, point = objective.problem, start
    sizes, safe = _sizes_and_safe_step(problem)
    spectral = safe
    is_spectral = schedule == Schedule("adaptive", None)
    value, gradient, _ = objective(point)
    history, n_halvings, is_level = [value + problem.lasso(point)], 0, False
    while len(history) <= max_iter and not is_level and n_halvings < _MOST_HALVINGS:
        step = spectral * 0.5**n_halvings if is_spectral else schedule.step(safe, len(history) - 1, n_halvings)
        reached = soft_threshold(point - step * gradient / sizes, step * problem.l1 / sizes)
        value, new_gradient, _ = objective(reached)
        value += problem.lasso(reached)
        if not value <= history[-1]:
            n_halvings += schedule.learning_rate == "adaptive"
            if is_spectral:
                continue
        elif is_spectral:
            spectral, n_halvings = _spectral_step(reached - point, new_gradient - gradient, sizes) or step, 0
        point, gradient = reached, new_gradient
        history.append(value)
        schedule.check(history)
        recent = history[-_WINDOW - 1 :]
        gain = (max(recent) - min(recent)) / _WINDOW
        is_level = len(recent) > _WINDOW and is_negligible(gain, history, tol, problem.weight_ratio)
    schedule.check(history, is_final=True)
    # Steps that have become too short also gain nothing, so the gradient must agree that little is left.
    promise = promised_gain(problem, point, gradient)
    is_at_optimum = is_negligible(promise, history, max(_PROMISE_SLACK * tol, AT_THE_OPTIMUM), problem.weight_ratio)
    return Solution(point, history, is_at_optimum and (is_level or n_halvings == _MOST_HALVINGS))


def promised_gain(problem: Problem, point: np.ndarray, gradient: np.ndarray) -> float:
    """Return by how much a step of the safe size from `point` would lower the objective."""
    sizes, safe = _sizes_and_safe_step(problem)
    move = soft_threshold(point - safe * gradient / sizes, safe * problem.l1 / sizes) - point
    return float((sizes * move * move).sum()) / (2 * safe)


def _sizes_and_safe_step(problem: Problem) -> tuple[np.ndarray, float]:
    curvature = problem.loss.curvature
    return problem.mean_squares + problem.l2 / curvature, 1 / (curvature * problem.terms_a_row)


def _spectral_step(moved: np.ndarray, turned: np.ndarray, sizes: np.ndarray) -> float:
    """One over the curvature along the last step, or 0 if it showed none."""
    bend = float(np.vdot(moved, turned))
    return bend / float(np.vdot(turned * (moved != 0), turned / sizes)) if bend > 0 else 0.0
