"""Choosing a solver for a problem, and running the ones that take whole passes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.data.dataset import Dataset
from dmlx.data.plan import block_rows
from dmlx.engine.caching import cache
from dmlx.errors import DmlxError, ParameterError
from dmlx.optimize import descent, direct, lbfgs, newton
from dmlx.optimize.collinearity import rounding_directions
from dmlx.optimize.line_search import Solution
from dmlx.optimize.losses import HINGE, SQUARED
from dmlx.optimize.objective import Objective
from dmlx.optimize.problem import ROLE_BYTES, Problem, Rows
from dmlx.optimize.recording import RecordedObjective
from dmlx.optimize.schedule import Schedule

STOCHASTIC = ("sgd", "minibatch", "parallel_sgd")

# (max_iter, tol) where the user gives none.
_LIMITS = {"direct": (1, 0.0), "newton": (500, 1e-10), "lbfgs": (5000, 1e-13), "gd": (2000, 1e-6)}
_STOCHASTIC_LIMITS = (1000, 1e-4)
# The narrowest rounding of the hinge that each solver can cope with, as a share of the objective.
_SHARPEST = {"newton": 1e-8, "lbfgs": 1e-6, "gd": 1e-3}
# How closely it solves the problem of each width, as a multiple of the width.
_STAGE_TOL = {"newton": 1e-3, "lbfgs": 1e-5, "gd": 1e-4}
_FIRST_WIDTH, _NARROWING = 0.1, 0.2

_MOST_DIRECT_LEVELS, _MOST_CELLS = 1000, 5000**2
MOST_COEFFICIENTS = 10**8
_MOST_SCREENED_TERMS = 2000  # L-BFGS is chosen for wide tables in order to avoid a dense factorisation
_TASK_SHARE = 0.2  # of a worker's memory, for the rows of a fit that runs in one task
_AUTO_DIRECT_LEVELS, _AUTO_CELLS, _AUTO_ROW_COST = 50, 1500**2, 300_000
_AUTO_WEIGHT_RATIO = 1e-8  # below this, the rows of huge weight round the others out of a Hessian


class Settings(NamedTuple):
    solver: str
    max_iter: int
    tol: float
    schedule: Schedule


def settings_for(
    problem: Problem, solver: str, max_iter: int | None, tol: float | None, schedule: Schedule
) -> Settings:
    if (n_coefficients := problem.loss.n_scores * problem.n_terms) > MOST_COEFFICIENTS:
        raise DmlxError(
            f"{problem.loss.n_scores:,} classes and {problem.n_terms - 1:,} terms need {n_coefficients:,} "
            f"coefficients, and the limit is {MOST_COEFFICIENTS:,}. Drop the columns that have the most levels."
        )
    solver = _automatic(problem) if solver == "auto" else solver
    n_levels = problem.n_terms - problem.n_dense
    is_too_large = solver in ("direct", "newton") and _hessian_cells(problem) > _MOST_CELLS
    if is_too_large or (solver == "direct" and n_levels > _MOST_DIRECT_LEVELS):
        size = f"{problem.loss.n_scores * (problem.n_terms - 1):,} coefficients, {n_levels:,} of them for levels"
        raise ParameterError(f"solver={solver!r} needs too large a matrix for {size}. Use 'lbfgs'.", "solver")
    most, least = _LIMITS.get(solver, _STOCHASTIC_LIMITS)
    return Settings(solver, int(max_iter or most), least if tol is None else float(tol), schedule)


def _hessian_cells(problem: Problem) -> int:
    return problem.loss.n_scores * problem.loss.n_coupled * problem.n_terms**2


def _automatic(problem: Problem) -> str:
    loss = problem.loss
    if _hessian_cells(problem) > _AUTO_CELLS:
        return "lbfgs"
    if loss.kind == SQUARED and not problem.l1.any() and problem.n_terms - problem.n_dense <= _AUTO_DIRECT_LEVELS:
        return "direct"
    if problem.weight_ratio < _AUTO_WEIGHT_RATIO:
        return "lbfgs"
    row_cost = loss.n_scores * (loss.n_coupled + 1) / 2 * problem.terms_a_row**2
    return "newton" if row_cost <= _AUTO_ROW_COST or loss.kind == SQUARED else "lbfgs"


def solve(problem: Problem, blocks: engine.Blocks, settings: Settings, data: Dataset, term_bytes: int) -> Solution:
    """`blocks` give `Rows`, whose terms take `term_bytes` a row. Each pass makes those that the workers cannot hold."""
    n_rows, n_bytes = len(data.table), len(data.table) * (term_bytes + ROLE_BYTES)
    if n_rows <= block_rows(len(data.column_names)) and n_bytes <= _TASK_SHARE * engine.worker_memory():
        # Nothing could run side by side, so round trips would be pure cost.
        return engine.compute(blocks.per_partition("linear-solve", _solve_in_task, problem, settings))[0]
    if settings.solver != "direct":
        blocks = cache(blocks, "linear-rows", n_bytes)
    return _solve(RecordedObjective(problem, blocks), settings)


def _solve_in_task(blocks: list[Rows], problem: Problem, settings: Settings) -> Solution:
    return _solve(Objective(problem, engine.Blocks([engine.Partition(0, iter, (list(blocks),))])), settings)


def _solve(objective: Objective, settings: Settings) -> Solution:
    problem = objective.problem
    # Gradient descent stops long before it could fit a column's rounding.
    if settings.solver != "gd" and (settings.solver != "lbfgs" or problem.n_dense <= _MOST_SCREENED_TERMS):
        objective.problem = replace(problem, rounding_directions=rounding_directions(problem, objective.blocks))
    if settings.solver == "direct":
        return direct.minimize(objective)
    minimize = _minimize_hinge if problem.loss.kind == HINGE else _minimize
    solution = minimize(objective, problem.origin(), settings)
    return solution._replace(point=problem.balanced(solution.point))


def _minimize(objective: Objective, start: np.ndarray, settings: Settings) -> Solution:
    solver, max_iter, tol, schedule = settings
    if solver == "newton":
        return newton.minimize(objective, start, max_iter=max_iter, tol=tol)
    if solver == "gd":
        return descent.minimize(objective, start, max_iter=max_iter, tol=tol, schedule=schedule)
    l1 = objective.problem.l1 if objective.problem.l1.any() else None
    return lbfgs.minimize(
        lambda point: objective(point)[:2],
        start,
        max_iter=max_iter,
        tol=tol,
        l1=l1,
        scaling_at=_Diagonal(objective),
        weight_ratio=objective.problem.weight_ratio,
    )


class _Diagonal:
    """Scales L-BFGS by the Hessian's diagonal, measured at steps 1, 4, 16 and so on."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.n_steps, self.due = objective, 0, 1

    def __call__(self, point: np.ndarray) -> lbfgs.Scaling:
        self.n_steps += 1
        if self.n_steps == self.due:
            problem = self.objective.problem
            # A term whose rows are all far from the boundary shows no curvature, until a step brings them back.
            floor = 1e-4 * problem.loss.curvature * problem.mean_squares * problem.weight_ratio
            self.diagonal, self.due = self.objective(point, "diagonal").curvature + floor, 4 * self.due
        return lambda gradient: self.objective.problem.balanced(gradient / self.diagonal)


def _minimize_hinge(objective: Objective, start: np.ndarray, settings: Settings) -> Solution:
    """The hinge has no derivative at its corner. So round it, solve, and narrow the rounding until it is negligible."""
    problem, width, sharpest = objective.problem, _FIRST_WIDTH, max(settings.tol, _SHARPEST[settings.solver])
    history: list[float] = []
    previous = None
    while True:
        objective.problem = replace(problem, loss=problem.loss._replace(width=width))
        left = settings.max_iter - max(0, len(history) - 1)
        stage = settings._replace(max_iter=left, tol=max(settings.tol, width * _STAGE_TOL[settings.solver]))
        point, values, converged = _minimize(objective, start, stage)
        history += values[bool(history) :]
        if not converged or width <= sharpest * max(history[-1], 0.01 * problem.weight_ratio):
            return Solution(point, history, converged)
        # Near its end the path is straight in the width, which says where the next solution will be.
        start = point if previous is None else point + _NARROWING * (point - previous) * (point * previous > 0)
        previous, width = point, width * _NARROWING
