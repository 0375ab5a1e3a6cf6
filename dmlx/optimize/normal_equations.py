"""Least squares and ridge from the Gram matrix, where that is as accurate as QR.

It is one pass at a quarter of QR's arithmetic, but it squares the condition number. So the matrix decides: if it is
well conditioned the solution stands, if moderately one more pass refines it, and otherwise `qr` takes over.
"""

import numpy as np
from scipy.linalg import lapack

from dmlx.optimize.line_search import Solution
from dmlx.optimize.linear_algebra import solve_factored, upper_factor
from dmlx.optimize.objective import Objective, ObjectiveValue, symmetric
from dmlx.optimize.problem import Problem

# Lower bounds on the least eigenvalue, with a unit diagonal. The relative error is about 1e-16 over that eigenvalue,
# and refinement squares it.
_MIN_EIGENVALUE = 1e-8
_MIN_UNREFINED_EIGENVALUE = 1e-4
_ROUNDING_MARGIN = 16.0


def least_squares(objective: Objective, at_origin: ObjectiveValue) -> Solution | None:
    """Return the solution, given the objective and its Hessian at the origin, or None if that needs QR."""
    problem = objective.problem
    hessian = symmetric(at_origin.blocks[0])
    # Levels that add up to the constant get coefficients that add up to 0. Saying so makes the matrix regular.
    for terms in problem.redundant_levels:
        hessian[np.ix_(terms, terms)] += hessian.diagonal()[terms].min(initial=1.0)
    sizes = np.sqrt(hessian.diagonal())
    sizes[sizes == 0] = 1.0  # a term that is always 0 has no gradient either, and so gets no coefficient
    factor = upper_factor(hessian / sizes / sizes[:, None], np.ones(len(sizes)))
    if factor is None:
        return None
    least_eigenvalue, _ = lapack.dpocon(factor, 1.0)  # one over the norm of the inverse
    if not least_eigenvalue > max(_MIN_EIGENVALUE, _rounding_eigenvalue(problem, sizes)):
        return None

    point = problem.origin()
    current = at_origin
    step = -solve_factored(factor, current.gradient[0] / sizes) / sizes
    if least_eigenvalue < _MIN_UNREFINED_EIGENVALUE:
        point = point + step
        current = objective(point)
        step = -solve_factored(factor, current.gradient[0] / sizes) / sizes
    value = max(0.0, current.value + float(current.gradient[0] @ step) / 2)
    return Solution(point + step, [at_origin.value, value], True)


def _rounding_eigenvalue(problem: Problem, sizes: np.ndarray) -> float:
    """Return the eigenvalue up to which the rows may vary in some direction by rounding alone."""
    if not problem.may_fit_rounding:
        return 0.0
    numeric = slice(1, 1 + len(problem.roundings))
    return float(((_ROUNDING_MARGIN * problem.roundings**2 + problem.l2[numeric]) / sizes[numeric] ** 2).max())
