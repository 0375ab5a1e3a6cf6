"""Tall-skinny QR and its two uses: least squares, and finding columns that are collinear up to rounding.

It is one pass, and never squares the condition number. Each block reduces its rows of √w [x y] to a triangle, and two
triangles merge by one more QR. That costs 2 p² operations per row for p terms. The caller decomposes the last triangle
by SVD.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, lapack, qr, svd

from dmlx import engine
from dmlx.optimize.line_search import Solution
from dmlx.optimize.problem import Design, Problem, ProblemRows, chunks

_PANEL_COLUMNS = 8
_SINGULAR_CUTOFF = 1e-11  # terms have at most unit size, so a smaller singular value is rounding
_MIN_SINGULAR_CUTOFF = 1e-14  # beside a huge weight, the other rows' singular values are smaller

# As shares of a term's size: what the factorisation itself may lose, and the rounding that no solver resolves.
_FACTORISATION_ERROR = 1e-13
_HARMLESS_ROUNDING = 1e-12
# Of two copies of a column, one that is rounded by more than this share of its spread gets less of the effect.
_COARSE_ROUNDING = 1e-3
_MAX_CHECKED_LEVELS = 200
_SAMPLE_ROWS_PER_TERM = 2
_EXTRA_SAMPLE_ROWS = 500


def least_squares(problem: Problem, rows: engine.Blocks) -> Solution:
    """Solve least squares or ridge in one pass. Redundant terms share their effect."""
    reduction = engine.Reduction("linear-factor", _block_triangle, _stack_triangles)
    # The layout decides the last bits of the products below, and a checkpoint need not keep it.
    triangle = np.asfortranarray(rows.aggregate(reduction, problem.design, problem.n_terms))
    triangle = triangle / np.sqrt(problem.total_weight)
    terms = triangle[:, :-1]
    target = triangle[:, -1]
    # The constant comes first, so the rows below it are the centred problem.
    centred = slice(int(problem.design.constant), None)
    coefficients = _solve_ridge(terms[centred, 1:], target[centred], problem)
    intercept = (target[0] - terms[0, 1:] @ coefficients) / terms[0, 0] if problem.design.constant else 0.0
    point = np.concatenate([[intercept], coefficients])
    residuals = target - terms @ point
    history = [target @ target / 2, residuals @ residuals / 2 + problem.ridge(point)]
    return Solution(point[None], history, True)


def _solve_ridge(terms: np.ndarray, target: np.ndarray, problem: Problem) -> np.ndarray:
    """Return the shortest least-squares solution of `terms`, with the penalties as further rows."""
    l2 = problem.l2[1:]
    penalties = [np.diag(np.sqrt(l2))]
    if problem.rounding_directions is not None:
        penalties.append(problem.rounding_directions[:, 1:])
    sizes = np.sqrt(1 + l2)
    left, singular, right = svd(np.vstack([terms, *penalties]) / sizes, full_matrices=False, lapack_driver="gesvd")
    kept = singular > max(_SINGULAR_CUTOFF * problem.weight_ratio**0.5, _MIN_SINGULAR_CUTOFF)
    return (target @ left[: len(target), kept] / singular[kept]) @ right[kept] / sizes


def _block_triangle(rows: ProblemRows, design: Design, n_terms: int) -> np.ndarray:
    """Return the R of √w [x y], in the shape (terms + 1, terms + 1)."""
    triangle = np.zeros((n_terms + 1, n_terms + 1), order="F")
    size = max(256, 2**18 // n_terms)
    for chunk in chunks(rows, design):
        for start in range(0, len(chunk.targets), size):
            triangle = _stack_triangles(triangle, _dense_matrix(chunk, slice(start, start + size), n_terms))
    return triangle


def _dense_matrix(chunk: ProblemRows, part: slice, n_terms: int) -> np.ndarray:
    """Return √w [x y] of a few rows, with a column for every level."""
    active = chunk.active[part]
    columns = np.zeros((n_terms + 1, len(active)))
    columns[active + 1, np.arange(len(active))[:, None]] = 1  # a row without a level marks the constant, set next
    columns[: len(chunk.values)] = chunk.values[:, part]
    columns[-1] = chunk.targets[part]
    if len(chunk.weights):
        columns *= np.sqrt(chunk.weights[part])
    return columns.T


def _stack_triangles(triangle: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Return the R of `triangle` on top of `below`."""
    return lapack.dtpqrt(0, min(_PANEL_COLUMNS, len(triangle)), triangle, below)[0]


class _ScaledTriangle(NamedTuple):
    """Sums over some rows, each of which was divided by its own size."""

    triangle: np.ndarray  # as from `_block_triangle`
    value_squares: np.ndarray  # (dense terms,): of the values before they were centred, in the terms' units
    weight: float


def rounding_directions(problem: Problem, rows: engine.Blocks) -> np.ndarray | None:
    """Return orthonormal directions, (directions, terms), in which the rows vary by rounding alone, or None.

    An exact solver would fit that rounding, with huge coefficients of opposite signs. So the objective gets a penalty
    on each such direction, which leaves the fit as it is and makes the columns share their effect.

    Only columns of float32 values, or far from 0, can be affected, and only under a weak penalty. For them one task
    factors a sample of the first block. If that shows such a direction, one pass over all the rows decides. Row weights
    play no part, since they cannot make a relation hold or fail.
    """
    if problem.precisions is None:
        return None
    design = problem.design
    rounding = problem.precisions * (1 + np.abs(design.centres * design.factors))
    penalties = (problem.l1 + problem.l2)[1 : problem.n_dense]
    if not (rounding > np.maximum(penalties, _HARMLESS_ROUNDING)).any():
        return None

    n_terms = problem.n_terms if problem.n_levels <= _MAX_CHECKED_LEVELS else problem.n_dense
    first_partition = engine.Blocks(rows.partitions[:1])
    (screening,) = first_partition.per_partition("linear-rounding-sample", _screen_sample, problem, n_terms)
    is_clear, typical_sizes = engine.compute_one(screening)
    if is_clear:
        return None

    reduction = engine.Reduction("linear-rounding", _scaled_triangle, _merge_scaled_triangles)
    directions = _flat_directions(rows.aggregate(reduction, design, n_terms, typical_sizes), problem)
    return np.pad(directions, ((0, 0), (0, problem.n_terms - n_terms))) if len(directions) else None


def _screen_sample(blocks: Iterable[ProblemRows], problem: Problem, n_terms: int) -> tuple[bool, np.ndarray]:
    """Return whether a sample rules out any such direction, and the median size of each column's nonzero values."""
    rows = next(iter(blocks))
    stride = max(1, len(rows.targets) // (_SAMPLE_ROWS_PER_TERM * n_terms + _EXTRA_SAMPLE_ROWS))
    values = rows.values[:, ::stride].copy()
    sample = ProblemRows(values, rows.active[::stride].copy(), rows.targets[::stride], np.empty(0))
    sizes = np.abs(values) * problem.design.factors[:, None]
    typical_sizes = np.array([np.median(column[column > 0]) if (column > 0).any() else np.inf for column in sizes])
    if not len(sample.targets):
        return False, typical_sizes
    directions = _flat_directions(_scaled_triangle(sample, problem.design, n_terms, typical_sizes), problem)
    return not len(directions), typical_sizes


def _scaled_triangle(rows: ProblemRows, design: Design, n_terms: int, typical_sizes: np.ndarray) -> _ScaledTriangle:
    """Factor the rows. One with outlying values is scaled down, so that its rounding hides no variation in others."""
    offsets = (design.centres * design.factors - design.shifts)[:, None]
    weights = [np.empty(0)]
    value_squares = np.zeros(len(offsets))
    for chunk in chunks(rows, design):
        sizes = np.abs(chunk.values[1:] + offsets)
        shrinkage = 1 / (sizes / typical_sizes[:, None]).max(axis=0, initial=1.0)
        weights.append(np.square(shrinkage))
        value_squares += np.square(sizes * shrinkage).sum(axis=1)
    active = rows.active if n_terms > 1 + len(offsets) else rows.active[:, :0]
    scaled = rows._replace(active=active, weights=np.concatenate(weights))
    return _ScaledTriangle(_block_triangle(scaled, design, n_terms), value_squares, float(scaled.weights.sum()))


def _merge_scaled_triangles(earlier: _ScaledTriangle, later: _ScaledTriangle) -> _ScaledTriangle:
    triangle = _stack_triangles(earlier.triangle, later.triangle)
    return _ScaledTriangle(triangle, earlier.value_squares + later.value_squares, earlier.weight + later.weight)


def _flat_directions(factor: _ScaledTriangle, problem: Problem) -> np.ndarray:
    """Return the directions in which the factored rows vary by rounding alone, and which no penalty holds in check."""
    terms = np.asfortranarray(factor.triangle)[:-1, :-1] / np.sqrt(factor.weight)
    sizes = np.linalg.norm(terms, axis=0)
    rounding = _FACTORISATION_ERROR * np.where(sizes > 0, sizes, 1.0)
    rounding[1 : problem.n_dense] += problem.precisions * np.sqrt(factor.value_squares / factor.weight)
    # In units of each term's rounding, a singular value below 1 is a direction in which nothing else varies.
    first = 0 if problem.design.constant else 1
    _, singular, right = svd((terms / rounding)[:, first:], full_matrices=False, lapack_driver="gesvd")
    flat = (right[singular < 1] / rounding[first:])[:, 1 - first :]  # the intercept takes up whatever is constant
    if not len(flat):
        return np.empty((0, len(terms)))
    flat = _orthonormal(flat)
    # A penalty of at least the rounding does the job itself, and it decides how the columns share their effect.
    rounding = np.minimum(rounding[1:], 1.0)
    surplus = np.minimum((problem.l1 + problem.l2)[1 : len(terms)], 2.0) - rounding
    eigenvalues, vectors = eigh((flat * surplus) @ flat.T)
    unchecked = vectors[:, eigenvalues < -_HARMLESS_ROUNDING].T @ flat
    directions = _orthonormal(unchecked * (1 + np.square(rounding / _COARSE_ROUNDING)))
    return np.pad(directions, ((0, 0), (1, 0)))


def _orthonormal(directions: np.ndarray) -> np.ndarray:
    return qr(directions.T, mode="economic")[0].T
