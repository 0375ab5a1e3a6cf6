"""Least squares by tall-skinny QR, which never squares the condition number.

One pass: each block reduces its rows of √w [x y] to a triangle, and two triangles merge by one more QR. That costs
2 p² operations a row for p terms. The caller solves the last triangle by SVD, so redundant terms share their effect.
"""

import numpy as np
from scipy.linalg import lapack, svd

from dmlx import engine
from dmlx.optimize.line_search import Solution
from dmlx.optimize.objective import Objective
from dmlx.optimize.problem import Design, Problem, Rows, chunks

_NEGLIGIBLE = 1e-11  # terms have at most unit size, so a smaller singular value is rounding
_LEAST_NEGLIGIBLE = 1e-14  # beside a huge weight, the other rows' singular values are smaller
_PANEL = 8


def minimize(objective: Objective) -> Solution:
    problem = objective.problem
    triangles = objective.blocks.map(block_triangle, problem.design, problem.n_terms)
    whole = engine.compute_one(triangles.reduce("linear-factor", stack_triangles)) / np.sqrt(problem.total_weight)
    terms, target = whole[:, :-1], whole[:, -1]
    # The constant comes first, so the rows below it are the centred problem.
    centred = slice(int(problem.design.constant), None)
    slopes = _ridge(terms[centred, 1:], target[centred], problem)
    intercept = (target[0] - terms[0, 1:] @ slopes) / terms[0, 0] if problem.design.constant else 0.0
    point = np.concatenate([[intercept], slopes])
    residuals = target - terms @ point
    return Solution(point[None], [target @ target / 2, residuals @ residuals / 2 + problem.ridge(point)], True)


def _ridge(terms: np.ndarray, target: np.ndarray, problem: Problem) -> np.ndarray:
    l2 = problem.l2[1:]
    penalties = [np.diag(np.sqrt(l2))]
    if problem.rounding_directions is not None:
        penalties.append(problem.rounding_directions[:, 1:])
    sizes = np.sqrt(1 + l2)
    left, singular, right = svd(np.vstack([terms, *penalties]) / sizes, False, lapack_driver="gesvd")
    kept = singular > max(_NEGLIGIBLE * problem.weight_ratio**0.5, _LEAST_NEGLIGIBLE)
    return (target @ left[: len(target), kept] / singular[kept]) @ right[kept] / sizes


def block_triangle(rows: Rows, design: Design, n_terms: int) -> np.ndarray:
    """Return the R of √w [x y], (terms + 1, terms + 1)."""
    triangle = np.zeros((n_terms + 1, n_terms + 1), order="F")
    for chunk in chunks(rows, design):
        for start in range(0, len(chunk.targets), size := max(256, 2**18 // n_terms)):
            triangle = stack_triangles(triangle, _spelled_out(chunk, slice(start, start + size), n_terms))
    return triangle


def _spelled_out(chunk: Rows, part: slice, n_terms: int) -> np.ndarray:
    """√w [x y] of a few rows, with a column for every level."""
    active = chunk.active[part]
    columns = np.zeros((n_terms + 1, len(active)))
    columns[active + 1, np.arange(len(active))[:, None]] = 1  # a row without a level marks the constant, set next
    columns[: len(chunk.values)], columns[-1] = chunk.values[:, part], chunk.targets[part]
    if len(chunk.weights):
        columns *= np.sqrt(chunk.weights[part])
    return columns.T


def stack_triangles(triangle: np.ndarray, below: np.ndarray) -> np.ndarray:
    """The R of `triangle` on top of `below`."""
    return lapack.dtpqrt(0, min(_PANEL, len(triangle)), triangle, below)[0]
