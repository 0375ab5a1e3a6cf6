"""What a solver's steps cost, estimated from the problem's shape alone, so that no choice depends on the machine.

The figures are nanoseconds on one core of a recent server. Only their ratios matter.
"""

import numpy as np

from dmlx.optimize.problem import Problem

NEGLIGIBLE = 1e6  # beside the fixed costs of a fit

_PASS_OVERHEAD = 100_000
_PER_COEFFICIENT = 40  # what L-BFGS does with its memory in a step
_PER_FUSED_CELL = 0.15
_PER_CONVERTED_CELL = 0.3  # to float64
_PER_PRODUCT = 0.028  # one multiplication and addition within a product of matrices
_PER_ENTRY = 1.0  # one use of a sparse term
_PER_LOSS = 2.5
_PER_GRAM_ROW = 4.0
_PER_HESSIAN_CELL = 15.0  # to fill, add, send and copy it
_GRAM_OVERHEAD = 40_000


def pass_cost(problem: Problem) -> float:
    """Return the cost of the objective and its gradient, with a step of L-BFGS."""
    n_scores = problem.loss.n_scores
    per_cell = _PER_FUSED_CELL if n_scores == 1 else _PER_CONVERTED_CELL + 1.6 * _PER_PRODUCT * n_scores
    per_row = per_cell * problem.n_dense + n_scores * (_PER_LOSS + 2 * _PER_ENTRY * problem.entries_per_row)
    return _PASS_OVERHEAD + problem.n_rows * per_row + _PER_COEFFICIENT * n_scores * problem.n_terms


def gram_row_cost(problem: Problem, terms: np.ndarray | None = None) -> float:
    """Return what one row adds to the cost of the Gram matrix of all the terms, or of some."""
    n_dense = problem.n_dense
    n_entries = problem.entries_per_row
    if terms is not None:
        n_dense = int((terms < problem.n_dense).sum())
        n_entries = float(problem.nonzero_shares[terms[n_dense:]].sum())
    dense_cost = _PER_CONVERTED_CELL * problem.n_dense + _PER_PRODUCT * n_dense**2 / 2
    return _PER_GRAM_ROW + dense_cost + _PER_ENTRY * n_entries * (n_dense / 4 + n_entries / 2)


def factor_cost(size: int) -> float:
    """Return the cost of collecting a matrix of this size, and of its Cholesky factorisation."""
    return _GRAM_OVERHEAD + _PER_HESSIAN_CELL * size**2 + 2 * _PER_PRODUCT * size**3 / 6


def hessian_cost(problem: Problem, share: float = 1.0) -> float:
    """Return what the Hessian of this share of the rows, and its factorisation, add to a pass."""
    n_coupled = problem.loss.n_coupled
    n_blocks = problem.loss.n_scores // n_coupled
    n_grams = n_coupled * (n_coupled + 1) / 2
    gram_cost = _GRAM_OVERHEAD + share * problem.n_rows * gram_row_cost(problem)
    return n_blocks * (n_grams * gram_cost + factor_cost(n_coupled * problem.n_terms))
