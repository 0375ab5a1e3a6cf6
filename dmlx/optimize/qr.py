"""Tall-skinny QR and its two uses: least squares, and finding columns that are collinear up to rounding.

It is one pass, and never squares the condition number. Each block reduces its rows of √w [x y] to a triangle, and two
triangles merge by one more QR. That costs 2 p² operations per row for p terms. The caller decomposes the last triangle
by SVD.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, lapack, qr

from dmlx import engine
from dmlx.optimize.gram import gram
from dmlx.optimize.line_search import Solution
from dmlx.optimize.linear_algebra import svd, upper_factor
from dmlx.optimize.problem import HARMLESS_ROUNDING, Design, Problem
from dmlx.optimize.rows import ProblemRows, SparseTerms, dense_terms

_PANEL_COLUMNS = 8
_SINGULAR_CUTOFF = 1e-11  # terms have at most unit size, so a smaller singular value is rounding
_MIN_SINGULAR_CUTOFF = 1e-14  # beside a huge weight, the other rows' singular values are smaller

_FACTORISATION_ERROR = 1e-13  # as a share of a term's size
# Of two copies of a column, one that is rounded by more than this share of its spread gets less of the effect.
_COARSE_ROUNDING = 1e-3
_MAX_CHECKED_SPARSE_TERMS = 200
_CLEAR_EIGENVALUE = 1e-6  # as a share of a Gram matrix's diagonal: every solver resolves this
_CHUNK_CELLS = 2**17
_MIN_CHUNK_ROWS = 256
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
    left, singular, right = svd(np.vstack([terms, *penalties]) / sizes)
    kept = singular > max(_SINGULAR_CUTOFF * problem.weight_ratio**0.5, _MIN_SINGULAR_CUTOFF)
    return (target @ left[: len(target), kept] / singular[kept]) @ right[kept] / sizes


def _block_triangle(rows: ProblemRows, design: Design, n_terms: int) -> np.ndarray:
    """Return the R of √w [x y], in the shape (terms + 1, terms + 1)."""
    triangle = np.zeros((n_terms + 1, n_terms + 1), order="F")
    for _, chunk in rows.split(max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // n_terms)):
        triangle = _stack_triangles(triangle, _dense_matrix(chunk, design, n_terms))
    return triangle


def _dense_matrix(rows: ProblemRows, design: Design, n_terms: int) -> np.ndarray:
    """Return √w [x y] of a few rows, with a column for every sparse term."""
    columns = np.zeros((n_terms + 1, rows.n_rows))
    columns[: 1 + rows.tiles.shape[1]] = dense_terms(rows, design)[:, : rows.n_rows]
    starts, terms, values = rows.sparse
    if len(starts):
        entries = slice(starts[0], starts[-1])
        columns[terms[entries], np.repeat(np.arange(rows.n_rows), np.diff(starts))] = (
            values[entries] if len(values) else 1
        )
    columns[-1] = rows.targets
    if len(rows.weights):
        columns *= np.sqrt(rows.weights)
    return columns.T


def _stack_triangles(triangle: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Return the R of `triangle` on top of `below`."""
    panel = max(min(_PANEL_COLUMNS, len(triangle)), min(4 * _PANEL_COLUMNS, len(triangle) // 16))
    return lapack.dtpqrt(0, panel, triangle, below)[0]


class _ScaledTriangle(NamedTuple):
    """Sums over some rows, each of which was divided by its own size."""

    triangle: np.ndarray  # as from `_block_triangle`
    value_squares: np.ndarray  # (dense terms,): of the values before they were centred, in the terms' units
    weight: float


def screened(problem: Problem, rows: engine.Blocks) -> Problem:
    """Return the problem with `is_nearly_collinear` and `rounding_directions`, which matter under a weak penalty.

    The latter are orthonormal directions in which the rows vary by rounding alone. An exact solver would fit that
    rounding, with huge coefficients of opposite signs. So the objective gets a penalty on each such direction, which
    leaves the fit as it is and makes the columns share their effect. Only columns of float32 values, or far from 0, can
    be affected.

    One task factors a sample of the first block. If that shows such a direction, one pass over all the rows decides.
    Row weights play no part, since they cannot make a relation hold or fail.
    """
    design = problem.design
    n_terms = problem.n_terms if problem.n_sparse <= _MAX_CHECKED_SPARSE_TERMS else problem.n_dense
    if n_terms == 1:
        return problem
    first_partition = engine.Blocks(rows.partitions[:1])
    (screening,) = first_partition.per_partition("linear-rounding-sample", _screen_sample, problem, n_terms)
    is_well_conditioned, typical_sizes = engine.compute_one(screening)
    problem = replace(problem, is_nearly_collinear=not is_well_conditioned)
    if typical_sizes is None:
        return problem

    reduction = engine.Reduction("linear-rounding", _scaled_triangle, _merge_scaled_triangles)
    directions = _flat_directions(rows.aggregate(reduction, design, n_terms, typical_sizes), problem)
    if not len(directions):
        return problem
    return replace(problem, rounding_directions=np.pad(directions, ((0, 0), (0, problem.n_terms - n_terms))))


def _screen_sample(blocks: Iterable[ProblemRows], problem: Problem, n_terms: int) -> tuple[bool, np.ndarray | None]:
    """Return whether a sample is well conditioned, and the median size of each column's nonzero values.

    The sizes are None if the sample rules out any direction of rounding alone.
    """
    rows = next(iter(blocks))
    stride = max(1, rows.n_rows // (_SAMPLE_ROWS_PER_TERM * n_terms + _EXTRA_SAMPLE_ROWS))
    sample = rows.take(np.arange(0, rows.n_rows, stride))._replace(weights=np.empty(0))
    if sample.n_rows and _is_well_conditioned(sample, problem, n_terms):
        return True, None
    if not problem.may_fit_rounding:
        return False, None
    values = sample.tiles.transpose(1, 0, 2).reshape(problem.n_dense - 1, sample.tiles[:, :1].size)
    sizes = np.abs(values) * problem.design.factors[:, None]
    typical_sizes = np.array([np.median(column[column > 0]) if (column > 0).any() else np.inf for column in sizes])
    if not sample.n_rows:
        return False, typical_sizes
    directions = _flat_directions(_scaled_triangle(sample, problem.design, n_terms, typical_sizes), problem)
    return False, typical_sizes if len(directions) else None


def _is_well_conditioned(sample: ProblemRows, problem: Problem, n_terms: int) -> bool:
    """Return whether the sample's ordered columns vary by far more than their rounding in every direction.

    This takes one Cholesky factorisation, and spares most tables the slower decompositions.
    """
    weights = np.full(sample.n_rows, 1 / sample.n_rows)
    products = gram(sample, problem.design, weights, np.arange(n_terms), problem.n_terms)
    sizes = np.maximum(products.diagonal(), 1.0)
    roundings = problem.roundings[: n_terms - 1]
    # The constant and the levels may well be collinear, so they get a small bonus where the columns get a margin.
    shifts = _CLEAR_EIGENVALUE * sizes / 100
    ordered = slice(1, 1 + len(roundings))
    shifts[ordered] = -sizes[ordered] * (_CLEAR_EIGENVALUE + 16 * roundings**2)
    return upper_factor(products, products.diagonal() + shifts) is not None


def _scaled_triangle(rows: ProblemRows, design: Design, n_terms: int, typical_sizes: np.ndarray) -> _ScaledTriangle:
    """Factor the rows. One with outlying values is scaled down, so that its rounding hides no variation in others."""
    offsets = (design.centres * design.factors - design.shifts)[:, None]
    weights = np.empty(rows.n_rows)
    value_squares = np.zeros(len(offsets))
    for place, chunk in rows.split(max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // n_terms)):
        sizes = np.abs(dense_terms(chunk, design)[1:, : chunk.n_rows] + offsets)
        shrinkage = 1 / (sizes / typical_sizes[:, None]).max(axis=0, initial=1.0)
        weights[place] = np.square(shrinkage)
        value_squares += np.square(sizes * shrinkage).sum(axis=1)
    scaled = rows._replace(sparse=rows.sparse if n_terms > 1 + len(offsets) else SparseTerms.none(), weights=weights)
    return _ScaledTriangle(_block_triangle(scaled, design, n_terms), value_squares, float(weights.sum()))


def _merge_scaled_triangles(earlier: _ScaledTriangle, later: _ScaledTriangle) -> _ScaledTriangle:
    triangle = _stack_triangles(earlier.triangle, later.triangle)
    return _ScaledTriangle(triangle, earlier.value_squares + later.value_squares, earlier.weight + later.weight)


def _flat_directions(factor: _ScaledTriangle, problem: Problem) -> np.ndarray:
    """Return the directions in which the factored rows vary by rounding alone, and which no penalty holds in check."""
    terms = np.asfortranarray(factor.triangle)[:-1, :-1] / np.sqrt(factor.weight)
    sizes = np.linalg.norm(terms, axis=0)
    rounding = _FACTORISATION_ERROR * np.where(sizes > 0, sizes, 1.0)
    value_sizes = np.concatenate([np.sqrt(factor.value_squares / factor.weight), sizes[problem.n_dense :]])
    assert problem.precisions is not None
    precisions = problem.precisions[: len(value_sizes)]
    rounding[1 : 1 + len(precisions)] += precisions * value_sizes[: len(precisions)]
    # In units of each term's rounding, a singular value below 1 is a direction in which nothing else varies.
    first = 0 if problem.design.constant else 1
    _, singular, right = svd((terms / rounding)[:, first:])
    flat = (right[singular < 1] / rounding[first:])[:, 1 - first :]  # the intercept takes up whatever is constant
    if not len(flat):
        return np.empty((0, len(terms)))
    flat = _orthonormal(flat)
    # A penalty of at least the rounding does the job itself, and it decides how the columns share their effect.
    rounding = np.minimum(rounding[1:], 1.0)
    surplus = np.minimum((problem.l1 + problem.l2)[1 : len(terms)], 2.0) - rounding
    eigenvalues, vectors = eigh((flat * surplus) @ flat.T)
    unchecked = vectors[:, eigenvalues < -HARMLESS_ROUNDING].T @ flat
    directions = _orthonormal(unchecked * (1 + np.square(rounding / _COARSE_ROUNDING)))
    return np.pad(directions, ((0, 0), (1, 0)))


def _orthonormal(directions: np.ndarray) -> np.ndarray:
    return qr(directions.T, mode="economic")[0].T
