"""Finding the combinations of terms that are constant but for the rounding of their columns.

An exact solver would fit that rounding, with huge coefficients of opposite signs. So the objective gets a penalty on
each such direction, which leaves the fit as it is and makes the columns share their effect.

Only columns of float32 values, or far from 0, can be affected, and only under a weak penalty. For them one task factors
a sample of the first block. If that shows such a direction, one pass of QR over all the rows decides. Row weights play
no part, since they cannot make a relation hold or fail.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, qr, svd

from dmlx import engine
from dmlx.optimize.direct import block_triangle, stack_triangles
from dmlx.optimize.problem import Design, Problem, Rows, chunks

# As shares of a term's size: what the factorisation itself may lose, and the rounding that no solver resolves.
_FACTORISATION_ERROR = 1e-13
_HARMLESS_ROUNDING = 1e-12
# Of two copies of a column, one that is rounded by more than this share of its spread gets less of the effect.
_COARSE_ROUNDING = 1e-3
_MOST_LEVELS = 200
_SAMPLE_ROWS_A_TERM, _SPARE_SAMPLE_ROWS = 2, 500


class _Factor(NamedTuple):
    """Sums over some rows, each of which was divided by its own size."""

    triangle: np.ndarray  # as from `block_triangle`
    value_squares: np.ndarray  # (dense terms,): of the values before they were centred, in the terms' units
    weight: float


def rounding_directions(problem: Problem, blocks: engine.Blocks) -> np.ndarray | None:
    """Return orthonormal directions, (directions, terms), in which the rows vary by rounding alone, or None."""
    design = problem.design
    if problem.precisions is None:
        return None
    rounding = problem.precisions * (1 + np.abs(design.centres * design.factors))
    if not (rounding > np.maximum((problem.l1 + problem.l2)[1 : problem.n_dense], _HARMLESS_ROUNDING)).any():
        return None
    n_terms = problem.n_terms if problem.n_terms - problem.n_dense <= _MOST_LEVELS else problem.n_dense
    first_run = engine.Blocks(blocks.partitions[:1])
    is_clear, typical_sizes = engine.compute(
        first_run.per_partition("linear-rounding-sample", _screen, problem, n_terms)
    )[0]
    if is_clear:
        return None
    factors = blocks.map(_factor, design, n_terms, typical_sizes)
    directions = _directions(engine.compute_one(factors.reduce("linear-rounding", _merge)), problem)
    return np.pad(directions, ((0, 0), (0, problem.n_terms - n_terms))) if len(directions) else None


def _screen(blocks: Iterable[Rows], problem: Problem, n_terms: int) -> tuple[bool, np.ndarray]:
    """Return whether a sample rules out any such direction, and the median size of each column's nonzero values."""
    rows = next(iter(blocks))
    chosen = slice(None, None, max(1, len(rows.targets) // (_SAMPLE_ROWS_A_TERM * n_terms + _SPARE_SAMPLE_ROWS)))
    sample = Rows(rows.values[:, chosen].copy(), rows.active[chosen].copy(), rows.targets[chosen], np.empty(0))
    sizes = np.abs(sample.values) * problem.design.factors[:, None]
    typical_sizes = np.array([np.median(column[column > 0]) if (column > 0).any() else np.inf for column in sizes])
    if not len(sample.targets):
        return False, typical_sizes
    return not len(_directions(_factor(sample, problem.design, n_terms, typical_sizes), problem)), typical_sizes


def _factor(rows: Rows, design: Design, n_terms: int, typical_sizes: np.ndarray) -> _Factor:
    """A row with outlying values is scaled down, so that its rounding does not hide the variation of the others."""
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
    return _Factor(block_triangle(scaled, design, n_terms), value_squares, float(scaled.weights.sum()))


def _merge(earlier: _Factor, later: _Factor) -> _Factor:
    triangle = stack_triangles(earlier.triangle, later.triangle)
    return _Factor(triangle, earlier.value_squares + later.value_squares, earlier.weight + later.weight)


def _directions(factor: _Factor, problem: Problem) -> np.ndarray:
    terms = factor.triangle[:-1, :-1] / np.sqrt(factor.weight)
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
    return np.pad(_orthonormal(unchecked * (1 + np.square(rounding / _COARSE_ROUNDING))), ((0, 0), (1, 0)))


def _orthonormal(directions: np.ndarray) -> np.ndarray:
    return qr(directions.T, mode="economic")[0].T
