"""The choice of a solver for a problem, and the solvers that make whole passes.

Each of those is a plain function of an `Objective`. `engine.solve` caches the rows, checkpoints the passes, and runs
the whole solver in one task if the table is small.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.errors import DmlxError, ParameterError
from dmlx.optimize import descent, lbfgs, newton, qr
from dmlx.optimize.descent import StepSchedule
from dmlx.optimize.line_search import Solution
from dmlx.optimize.losses import HINGE, SQUARED
from dmlx.optimize.objective import Objective
from dmlx.optimize.problem import TARGET_AND_WEIGHT_BYTES, Problem

STOCHASTIC = ("sgd", "minibatch", "parallel_sgd")
MAX_COEFFICIENTS = 10**8

_DEFAULT_MAX_ITER = {"direct": 1, "newton": 500, "lbfgs": 5000, "gd": 2000} | dict.fromkeys(STOCHASTIC, 1000)
_DEFAULT_TOL = {"direct": 0.0, "newton": 1e-10, "lbfgs": 1e-13, "gd": 1e-6} | dict.fromkeys(STOCHASTIC, 1e-4)

_MAX_DIRECT_LEVELS = 1000
_MAX_HESSIAN_CELLS = 5000**2
_MAX_SCREENED_TERMS = 2000  # L-BFGS is chosen for wide tables in order to avoid a dense factorisation

# The limits within which "auto" prefers "direct" or "newton" to "lbfgs".
_AUTO_DIRECT_LEVELS = 50
_AUTO_HESSIAN_CELLS = 1500**2
_AUTO_COST_PER_ROW = 300_000
_AUTO_WEIGHT_RATIO = 1e-8  # below this, the rows of huge weight round the others out of a Hessian

_FIRST_HINGE_WIDTH = 0.1
_HINGE_NARROWING = 0.2
# The narrowest rounding of the hinge that each solver can cope with, as a share of the objective.
_MIN_HINGE_WIDTH = {"newton": 1e-8, "lbfgs": 1e-6, "gd": 1e-3}
# How closely it solves the problem of each width, as a multiple of the width.
_HINGE_STAGE_TOL = {"newton": 1e-3, "lbfgs": 1e-5, "gd": 1e-4}


class SolverSettings(NamedTuple):
    """The solver's parameters, with "auto" and the defaults resolved."""

    solver: str
    max_iter: int
    tol: float
    schedule: StepSchedule


def settings_for(
    problem: Problem, solver: str, max_iter: int | None, tol: float | None, schedule: StepSchedule
) -> SolverSettings:
    """Resolve the user's parameters, and refuse a problem that is too large for the solver."""
    n_coefficients = problem.loss.n_scores * problem.n_terms
    if n_coefficients > MAX_COEFFICIENTS:
        raise DmlxError(
            f"{problem.loss.n_scores:,} classes and {problem.n_terms - 1:,} terms need {n_coefficients:,} "
            f"coefficients, and the limit is {MAX_COEFFICIENTS:,}. Drop the columns that have the most levels."
        )
    if solver == "auto":
        solver = _automatic_solver(problem)
    is_too_large = solver in ("direct", "newton") and _hessian_cells(problem) > _MAX_HESSIAN_CELLS
    if is_too_large or (solver == "direct" and problem.n_levels > _MAX_DIRECT_LEVELS):
        size = f"{n_coefficients - problem.loss.n_scores:,} coefficients, {problem.n_levels:,} of them for levels"
        raise ParameterError(f"solver={solver!r} needs too large a matrix for {size}. Use 'lbfgs'.", "solver")
    max_iter = int(max_iter or _DEFAULT_MAX_ITER[solver])
    return SolverSettings(solver, max_iter, _DEFAULT_TOL[solver] if tol is None else float(tol), schedule)


def _hessian_cells(problem: Problem) -> int:
    return problem.loss.n_scores * problem.loss.n_coupled * problem.n_terms**2


def _automatic_solver(problem: Problem) -> str:
    loss = problem.loss
    if _hessian_cells(problem) > _AUTO_HESSIAN_CELLS:
        return "lbfgs"
    if loss.kind == SQUARED and not problem.l1.any() and problem.n_levels <= _AUTO_DIRECT_LEVELS:
        return "direct"
    if problem.weight_ratio < _AUTO_WEIGHT_RATIO:
        return "lbfgs"
    cost_per_row = loss.n_scores * (loss.n_coupled + 1) / 2 * problem.terms_per_row**2
    return "newton" if cost_per_row <= _AUTO_COST_PER_ROW or loss.kind == SQUARED else "lbfgs"


def solve(problem: Problem, blocks: engine.Blocks, settings: SolverSettings, n_rows: int, term_bytes: int) -> Solution:
    """Minimise `problem` over `blocks` of `ProblemRows`, whose terms take `term_bytes` per row."""
    return engine.solve(
        "linear",
        _solve_rows,
        blocks,
        problem,
        settings,
        n_bytes=n_rows * (term_bytes + TARGET_AND_WEIGHT_BYTES),
        overflow=None if settings.solver == "direct" else "recompute",
    )


def _solve_rows(rows: engine.Blocks, problem: Problem, settings: SolverSettings) -> Solution:
    # Gradient descent stops long before it could fit a column's rounding.
    if settings.solver != "gd" and (settings.solver != "lbfgs" or problem.n_dense <= _MAX_SCREENED_TERMS):
        problem = replace(problem, rounding_directions=qr.rounding_directions(problem, rows))
    if settings.solver == "direct":
        return qr.least_squares(problem, rows)
    minimize = _minimize_hinge if problem.loss.kind == HINGE else _minimize
    solution = minimize(Objective(problem, rows, reports_loss=True), problem.origin(), settings)
    return solution._replace(point=problem.balanced(solution.point))


def _minimize(objective: Objective, start: np.ndarray, settings: SolverSettings) -> Solution:
    solver, max_iter, tol, schedule = settings
    if solver == "newton":
        return newton.minimize(objective, start, max_iter=max_iter, tol=tol)
    if solver == "gd":
        return descent.minimize(objective, start, max_iter=max_iter, tol=tol, schedule=schedule)
    return lbfgs.minimize(
        lambda point: objective(point)[:2],
        start,
        max_iter=max_iter,
        tol=tol,
        l1=objective.problem.l1 if objective.problem.l1.any() else None,
        preconditioner_at=_DiagonalPreconditioner(objective),
        weight_ratio=objective.problem.weight_ratio,
    )


class _DiagonalPreconditioner:
    """Scales L-BFGS by the Hessian's diagonal, which it measures at steps 1, 4, 16 and so on."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._n_steps = 0
        self._next_update = 1

    def __call__(self, point: np.ndarray) -> lbfgs.Preconditioner:
        problem = self._objective.problem
        self._n_steps += 1
        if self._n_steps == self._next_update:
            # A term whose rows are all far from the boundary shows no curvature, until a step brings them back.
            floor = 1e-4 * problem.loss.curvature * problem.mean_squares * problem.weight_ratio
            self._diagonal = self._objective(point, "diagonal").curvature + floor
            self._next_update *= 4
        return lambda gradient: problem.balanced(gradient / self._diagonal)


def _minimize_hinge(objective: Objective, start: np.ndarray, settings: SolverSettings) -> Solution:
    """Round the hinge's corner, which has no derivative. Then solve and narrow the rounding until it is negligible."""
    problem = objective.problem
    min_width = max(settings.tol, _MIN_HINGE_WIDTH[settings.solver])
    width = _FIRST_HINGE_WIDTH
    history: list[float] = []
    previous = None
    while True:
        objective.problem = replace(problem, loss=problem.loss._replace(width=width))
        steps_left = settings.max_iter - max(0, len(history) - 1)
        stage_tol = max(settings.tol, width * _HINGE_STAGE_TOL[settings.solver])
        point, values, converged = _minimize(objective, start, settings._replace(max_iter=steps_left, tol=stage_tol))
        history += values[1:] if history else values
        if not converged or width <= min_width * max(history[-1], 0.01 * problem.weight_ratio):
            return Solution(point, history, converged)
        # Near its end the path of solutions is linear in the width, which says where the next one will be.
        start = point if previous is None else point + _HINGE_NARROWING * (point - previous) * (point * previous > 0)
        previous = point
        width *= _HINGE_NARROWING
