"""The choice of a solver for a problem, and the solvers that make whole passes.

Each of those is a plain function of an `Objective`. `engine.solve` caches the rows, checkpoints the passes, and runs
the whole solver in one task if the table is small.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.engine.caching import Overflow
from dmlx.errors import DmlxError, ParameterError
from dmlx.optimize import costs, descent, lbfgs, newton, normal_equations, qr
from dmlx.optimize.descent import StepSchedule
from dmlx.optimize.information import with_information
from dmlx.optimize.line_search import Solution
from dmlx.optimize.losses import HINGE, HUBER, SQUARED, TWEEDIE
from dmlx.optimize.objective import HESSIAN, Objective, ObjectiveValue
from dmlx.optimize.path import SolutionPath
from dmlx.optimize.preconditioning import PreconditionedObjective
from dmlx.optimize.problem import Problem

STOCHASTIC = ("sgd", "minibatch", "parallel_sgd")
MAX_COEFFICIENTS = 10**8

_DEFAULT_MAX_ITER = {"direct": 1, "newton": 500, "lbfgs": 5000, "gd": 2000} | dict.fromkeys(STOCHASTIC, 1000)
_DEFAULT_TOL = {"direct": 0.0, "newton": 1e-10, "lbfgs": 1e-13, "gd": 1e-6} | dict.fromkeys(STOCHASTIC, 1e-4)
_TEXT_TOL = 1e-6  # The penalty on text terms is itself only an estimate.

_MAX_DIRECT_LEVELS = 1000
_MAX_HESSIAN_CELLS = 5000**2
_MAX_SCREENED_TERMS = 2000  # L-BFGS is chosen for wide tables in order to avoid a dense factorisation

# How many passes one Hessian may cost, for "auto" to prefer "direct" or "newton" to "lbfgs". Least squares needs a
# single Hessian, where L-BFGS needs a cache and some twenty passes. A loss with corners takes L-BFGS hundreds.
# A Tweedie loss has no bound on its curvature, and a pass costs more than `costs` assumes.
_AUTO_PASSES_PER_HESSIAN = {SQUARED: 28.0, HUBER: 8.0, HINGE: 16.0, TWEEDIE: 28.0}
_AUTO_USUAL_PASSES_PER_HESSIAN = 2.0
_AUTO_L1_PASSES_PER_HESSIAN = 100.0  # L-BFGS then has only a diagonal preconditioner, and Newton a working set
_AUTO_ONE_VS_REST_FACTOR = 5.0  # Newton's method solves each class by itself, and L-BFGS all with one memory
_AUTO_DIRECT_SPARSE_TERMS = 50  # QR, if it is needed, treats them as dense
_AUTO_COLLINEAR_HESSIAN_CELLS = 2000**2  # up to this size, nearly collinear columns get a Hessian whatever it costs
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
    if_collinear: "SolverSettings | None" = None  # what "auto" takes instead if the columns are nearly collinear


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
    if_collinear = None
    if solver == "auto":
        solver = _automatic_solver(problem)
        can_take_hessian = _hessian_cells(problem) <= _AUTO_COLLINEAR_HESSIAN_CELLS
        if solver == "lbfgs" and can_take_hessian and problem.weight_ratio >= _AUTO_WEIGHT_RATIO:
            if_collinear = settings_for(problem, _hessian_solver(problem), max_iter, tol, schedule)
            # A sample has too few of a mostly-zero column's values to show whether it is nearly collinear.
            if problem.n_sparse > problem.n_levels and not (problem.has_l1 or problem.l2.any()):
                return if_collinear
        if tol is None and solver == "lbfgs" and problem.weight_ratio == 1:
            # The table's shape must not decide the precision.
            tol = _TEXT_TOL if problem.n_text_terms else _DEFAULT_TOL["newton"]
    is_too_large = solver in ("direct", "newton") and _hessian_cells(problem) > _MAX_HESSIAN_CELLS
    if is_too_large or (solver == "direct" and problem.n_levels > _MAX_DIRECT_LEVELS):
        size = f"{n_coefficients - problem.loss.n_scores:,} coefficients, {problem.n_levels:,} of them for levels"
        raise ParameterError(f"solver={solver!r} needs too large a matrix for {size}. Use 'lbfgs'.", "solver")
    max_iter = int(max_iter or _DEFAULT_MAX_ITER[solver])
    return SolverSettings(solver, max_iter, _DEFAULT_TOL[solver] if tol is None else float(tol), schedule, if_collinear)


def _hessian_cells(problem: Problem) -> int:
    return problem.loss.n_scores * problem.loss.n_coupled * problem.n_terms**2


def _hessian_solver(problem: Problem) -> str:
    """Return the better of the two solvers that factor a matrix."""
    is_least_squares = problem.loss.kind == SQUARED and not problem.has_l1
    return "direct" if is_least_squares and problem.n_sparse <= _AUTO_DIRECT_SPARSE_TERMS else "newton"


def _automatic_solver(problem: Problem) -> str:
    """Return the exact solver that is likely to be the fastest."""
    kind = problem.loss.kind
    if _hessian_cells(problem) > _MAX_HESSIAN_CELLS:
        return "lbfgs"
    if problem.weight_ratio < _AUTO_WEIGHT_RATIO:
        return "direct" if _hessian_solver(problem) == "direct" else "lbfgs"
    n_passes = _AUTO_PASSES_PER_HESSIAN.get(kind, _AUTO_USUAL_PASSES_PER_HESSIAN)
    if problem.loss.n_scores > problem.loss.n_coupled:
        n_passes *= _AUTO_ONE_VS_REST_FACTOR
    if problem.has_l1:
        if kind == SQUARED and problem.n_sparse <= problem.n_dense:
            return "newton"
        n_passes = _AUTO_L1_PASSES_PER_HESSIAN
    share = newton.sample_share(problem) if kind == HUBER or problem.has_l1 else 1.0
    if costs.hessian_cost(problem, share) > max(costs.NEGLIGIBLE, n_passes * costs.pass_cost(problem)):
        return "lbfgs"
    return _hessian_solver(problem)


def _is_quick(problem: Problem, settings: SolverSettings) -> bool:
    """Return whether the solver takes only a few steps, each of a negligible cost."""
    takes_few_steps = settings.solver in ("direct", "newton") and problem.loss.kind != HINGE
    return takes_few_steps and costs.pass_cost(problem) + costs.hessian_cost(problem) <= costs.NEGLIGIBLE


def solve(
    problem: Problem,
    blocks: engine.Blocks,
    settings: SolverSettings,
    dense_itemsize: int,
    path: SolutionPath | None = None,
    is_in_memory: bool = False,
) -> tuple[Solution, SolverSettings]:
    """Minimise `problem` over `blocks` of `ProblemRows`, whose dense values take so many bytes each.

    Return the solution and the settings that found it. With a `path`, the fit uses what earlier ones left there, and
    leaves its own. `is_in_memory` says that the blocks come from a table in this process.
    """
    n_bytes = problem.n_rows * problem.row_bytes(dense_itemsize)
    needs_cache = settings.solver != "direct"
    if path is not None and needs_cache:
        blocks = path.rows = path.rows or engine.cache(blocks, "linear-rows", n_bytes)
        needs_cache = False
    path = path or SolutionPath()
    start = path.point if path.point is not None and settings.solver != "gd" else problem.origin()
    arguments = (problem, settings, start, path.normal_equations)
    overflow: Overflow | None = "recompute" if needs_cache else None
    is_one_task = len(blocks.partitions) == 1 and n_bytes <= engine.tuning.max_solver_task_bytes
    # A tiny problem is not worth handing to another thread.
    stays_here = is_in_memory and is_one_task and _is_quick(problem, settings) and engine.shares_memory()
    with engine.inline() if stays_here else nullcontext():
        solution, settings, path.normal_equations = engine.solve(
            "linear", _solve_rows, blocks, *arguments, n_bytes=n_bytes, overflow=overflow
        )
    path.point = solution.point if solution.converged else None
    return solution, settings


def _solve_rows(
    rows: engine.Blocks, problem: Problem, settings: SolverSettings, start: np.ndarray, sums: ObjectiveValue | None
) -> tuple[Solution, SolverSettings, ObjectiveValue | None]:
    """Return the solution, its settings, and the `sums` of the normal equations if they were given or needed."""
    if settings.solver == "direct" and problem.weight_ratio == 1:  # huge weights round other rows out of a Gram matrix
        objective = Objective(problem, rows)
        origin = problem.origin()
        sums = sums or objective.sums(origin, HESSIAN)
        if solution := normal_equations.least_squares(objective, objective.with_penalty(sums, origin, HESSIAN)):
            objective.gram = sums.blocks[0]
            return with_information(solution, objective), settings, sums
    if _needs_screening(problem, settings):
        problem = qr.screened(problem, rows)
    if problem.is_nearly_collinear and problem.has_weak_penalty and settings.if_collinear:
        return _solve_rows(rows, problem, settings.if_collinear, start, sums)
    if settings.solver == "direct":
        objective = Objective(problem, rows, gram=None if sums is None else sums.blocks[0])
        return with_information(qr.least_squares(problem, rows), objective), settings, sums
    minimize = _minimize_hinge if problem.loss.kind == HINGE else _minimize
    objective = Objective(problem, rows, reports_loss=True)
    solution = minimize(objective, start, settings)
    return with_information(solution._replace(point=problem.balanced(solution.point)), objective), settings, sums


def _needs_screening(problem: Problem, settings: SolverSettings) -> bool:
    """Return whether the solver might fit the columns' rounding, or stop early where they are nearly collinear."""
    is_too_wide = settings.solver == "lbfgs" and problem.n_dense > _MAX_SCREENED_TERMS
    # Gradient descent stops long before it could fit a column's rounding.
    if settings.solver == "gd" or is_too_wide or problem.is_nearly_collinear:
        return False
    samples_hessian = settings.solver == "newton" and newton.sample_share(problem) < 1
    return problem.may_fit_rounding or (problem.has_weak_penalty and (samples_hessian or bool(settings.if_collinear)))


def _minimize(objective: Objective, start: np.ndarray, settings: SolverSettings) -> Solution:
    solver, max_iter, tol, schedule, _ = settings
    if solver == "newton":
        return newton.minimize(objective, start, max_iter=max_iter, tol=tol)
    if solver == "gd":
        return descent.minimize(objective, start, max_iter=max_iter, tol=tol, schedule=schedule)
    preconditioned = PreconditionedObjective(objective, tol)
    return lbfgs.minimize(
        preconditioned,
        start,
        max_iter=max_iter,
        tol=tol,
        l1=objective.problem.l1 if objective.problem.has_l1 else None,
        precondition=preconditioned.precondition,
        weight_ratio=objective.problem.weight_ratio,
    )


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
        point, values, converged, _ = _minimize(objective, start, settings._replace(max_iter=steps_left, tol=stage_tol))
        history += values[1:] if history else values
        if not converged or width <= min_width * max(history[-1], 0.01 * problem.weight_ratio):
            return Solution(point, history, converged)
        # Near its end the path of solutions is linear in the width, which says where the next one will be.
        start = point if previous is None else point + _HINGE_NARROWING * (point - previous) * (point * previous > 0)
        previous = point
        width *= _HINGE_NARROWING
