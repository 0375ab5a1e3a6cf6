"""Gradient descent with the L1 penalty's proximal step, and the step sizes that it shares with SGD.

A step is one pass. Each term's gradient is divided by the term's mean square, so rare levels move as readily as dense
terms. By default the step size is Barzilai and Borwein's, halved until the objective falls.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlx.errors import ParameterError
from dmlx.optimize.line_search import ROUNDING_TOL, Solution, is_negligible, soft_threshold
from dmlx.optimize.objective import Objective
from dmlx.optimize.problem import Problem

_DIVERGED = 1e3  # times the objective at the start
_WINDOW = 10  # single steps gain erratically, so progress is judged over this many
_MAX_HALVINGS = 50
_FINAL_GAIN_SLACK = 100  # at the end, one more step may still gain this multiple of `tol`


class StepSchedule(NamedTuple):
    """The user's `learning_rate` and `eta0`."""

    learning_rate: str = "adaptive"
    eta0: float | None = None

    def step(self, automatic: float, epoch: int, n_halvings: int) -> float:
        """Return the step size in `epoch`, counted from 0. `automatic` stands in for a missing `eta0`."""
        shares = {"constant": 1.0, "invscaling": 1 / math.sqrt(epoch + 1), "adaptive": 0.5**n_halvings}
        return (self.eta0 or automatic) * shares[self.learning_rate]

    def check(self, history: Sequence[float], *, is_final: bool = False) -> None:
        """Raise if the user's step size has made the objective diverge, or has left it worse than it began."""
        if self.eta0 is not None and not history[-1] <= history[0] * (1 + 1e-9 if is_final else _DIVERGED):
            raise ParameterError(
                f"Training diverged with the step size eta0={self.eta0:g}: by epoch {len(history) - 1} the loss was "
                f"{history[-1] / history[0]:.3g} times what it began as. Lower eta0, or leave it to be chosen.",
                "eta0",
            )


def minimize(objective: Objective, start: np.ndarray, *, max_iter: int, tol: float, schedule: StepSchedule) -> Solution:
    """Minimise until the recent steps gain less than `tol` of the objective on average."""
    problem = objective.problem
    scales, safe_step = _scales_and_safe_step(problem)
    is_automatic = schedule == StepSchedule()
    automatic_step = safe_step
    point = start
    value, gradient = objective(point)[:2]
    history = [value + problem.lasso(point)]
    n_halvings = 0
    is_flat = False
    while len(history) <= max_iter and not is_flat and n_halvings < _MAX_HALVINGS:
        step = schedule.step(automatic_step, len(history) - 1, n_halvings)
        new_point = soft_threshold(point - step * gradient / scales, step * problem.l1 / scales)
        value, new_gradient = objective(new_point)[:2]
        value += problem.lasso(new_point)
        if not value <= history[-1]:
            n_halvings += schedule.learning_rate == "adaptive"
            if is_automatic:
                continue
        elif is_automatic:
            automatic_step = _barzilai_borwein(new_point - point, new_gradient - gradient, scales) or step
            n_halvings = 0
        point = new_point
        gradient = new_gradient
        history.append(value)
        schedule.check(history)
        recent = history[-_WINDOW - 1 :]
        mean_gain = (max(recent) - min(recent)) / _WINDOW
        is_flat = len(recent) > _WINDOW and is_negligible(mean_gain, history, tol, problem.weight_ratio)
    schedule.check(history, is_final=True)
    # Steps that have become too short also gain nothing, so the gradient must agree that little is left.
    gain = expected_gain(problem, point, gradient)
    is_at_optimum = is_negligible(gain, history, max(_FINAL_GAIN_SLACK * tol, ROUNDING_TOL), problem.weight_ratio)
    return Solution(point, history, is_at_optimum and (is_flat or n_halvings == _MAX_HALVINGS))


def expected_gain(problem: Problem, point: np.ndarray, gradient: np.ndarray) -> float:
    """Return by how much a step of the safe size from `point` would lower the objective."""
    scales, safe_step = _scales_and_safe_step(problem)
    move = soft_threshold(point - safe_step * gradient / scales, safe_step * problem.l1 / scales) - point
    return float((scales * move * move).sum()) / (2 * safe_step)


def _scales_and_safe_step(problem: Problem) -> tuple[np.ndarray, float]:
    """Return what each term's gradient is divided by, and a step size that is safe however the terms correlate."""
    curvature = problem.loss.curvature
    return problem.mean_squares + problem.l2 / curvature, 1 / (curvature * problem.terms_per_row)


def _barzilai_borwein(move: np.ndarray, gradient_change: np.ndarray, scales: np.ndarray) -> float:
    """Return one over the curvature along the last step, or 0 if that step showed none."""
    curvature = float(np.vdot(move, gradient_change))
    return curvature / float(np.vdot(gradient_change * (move != 0), gradient_change / scales)) if curvature > 0 else 0.0
