"""The Fisher information at a solution, from which its standard errors follow.

Least squares has it already, as its Gram matrix. Any other loss takes one more pass, at the cost of a Hessian.
"""

from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.optimize.gradients import add_gradient
from dmlx.optimize.gram import gram
from dmlx.optimize.line_search import Solution
from dmlx.optimize.losses import SQUARED, TWEEDIE, Tweedie
from dmlx.optimize.objective import HESSIAN, Objective
from dmlx.optimize.problem import Design
from dmlx.optimize.rows import ProblemRows

_MIN_UNEXPLAINED = 1e-6  # a smaller share of the objective has lost too many digits to cancellation


class Information(NamedTuple):
    """Weighted sums over the rows, in the solver's units."""

    matrix: np.ndarray  # the expected Hessian of the loss, with only its lower triangle filled
    pearson: float  # the squared residuals, each over its row's variance function. It means nothing for classes


def with_information(solution: Solution, objective: Objective) -> Solution:
    """Return `solution` with its information, if the problem asks for that and the solver converged."""
    problem = objective.problem
    if not (problem.wants_information and solution.converged):
        return solution
    if problem.loss.kind == TWEEDIE:
        summing = engine.Reduction("linear-information", _tweedie_sums)
        sums = objective.rows.aggregate(summing, solution.point, problem.design, problem.loss.power)
        return solution._replace(information=Information(*sums))
    first, last = solution.history[0], solution.history[-1]
    if problem.loss.kind == SQUARED and objective.gram is not None and last > _MIN_UNEXPLAINED * first:
        return solution._replace(information=Information(objective.gram, 2 * last * problem.total_weight))
    sums = objective.sums(solution.point, HESSIAN)
    return solution._replace(information=Information(sums.blocks[0], 2 * sums.value))


def _tweedie_sums(rows: ProblemRows, point: np.ndarray, design: Design, power: float) -> tuple[np.ndarray, float]:
    means = np.empty(rows.n_rows)  # which are the second derivatives of the unweighted Poisson loss
    unweighted = rows._replace(targets=np.zeros(rows.n_rows), weights=np.empty(0))
    add_gradient(unweighted, point, design, Tweedie(1.0).compiled(), np.zeros(point.shape), means)
    curvatures = means ** (2 - power) * (rows.weights if len(rows.weights) else 1.0)
    pearson = float((curvatures * np.square(rows.targets / np.maximum(means, 1e-150) - 1)).sum())
    return gram(rows, design, curvatures, np.arange(point.size), point.size), pearson
