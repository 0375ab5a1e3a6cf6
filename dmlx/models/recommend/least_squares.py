"""Half a round of alternating least squares: every row of a shard, with the other side fixed.

A row's unknowns x are its factors and then its bias. With y = (the other side's factors, 1), its score for a column is
s = y·x + the column's bias, and it minimises

    Σ penalty x²  +  explicit: Σ_rated (rating − s)²      implicit: Σ_seen (1 + alpha amount)(1 − s)² + Σ_unseen s²

The sum over unseen columns comes from the Gram matrix of all y, less the seen ones. A few steps of conjugate gradients
start from the row's last solution. Each costs 4 × factors operations a rating, in scratch space of a fixed size.
"""

from typing import NamedTuple

import numpy as np

from dmlx.intrinsics import prefetch
from dmlx.jit import kernel, reordering_helper, subroutine, unsigned
from dmlx.models.recommend.sparse import Sparse, row_of

_CHUNK, _LINE, _AHEAD = 64, 16, 12


class Problem(NamedTuple):
    penalties: np.ndarray  # float32 (width,)
    n_factors: int  # also the place of the bias; zeros pad the rest of the width
    is_implicit: bool
    alpha: float
    mean: float  # ratings are solved for as (rating − mean) / spread
    spread: float
    steps: int


class Solved(NamedTuple):
    unknowns: np.ndarray  # float32 (rows, width)
    losses: np.ndarray  # float64 (rows,): each row's objective


class Fixed(NamedTuple):
    """One side, as the other sees it."""

    design: np.ndarray  # float32 (rows, width): y
    biases: np.ndarray  # float32 (rows,)
    gram: np.ndarray  # float32 (width, width): Σ y yᵀ, for implicit feedback, and otherwise zero
    pull: np.ndarray  # float32 (width,): likewise Σ bias × y
    bias_squares: float  # likewise Σ bias²
    mean_squares: np.ndarray  # float32 (width,), of y
    penalty: float  # this side's share of the objective


def fix(parts: list[Solved], problem: Problem) -> Fixed:
    design = np.concatenate([part.unknowns for part in parts])
    width, biases = design.shape[1], design[:, problem.n_factors].copy()
    squares = np.einsum("ij,ij->j", design, design).astype(np.float64)
    penalty = float(squares @ problem.penalties)
    design[:, problem.n_factors], squares[problem.n_factors] = 1, len(design)
    gram, pull, bias_squares = np.zeros((width, width)), np.zeros(width), 0.0
    if problem.is_implicit:
        for start in range(0, len(design), 4096):  # short float32 sums, added up in float64
            rows, own = design[start : start + 4096], biases[start : start + 4096]
            gram, pull, bias_squares = gram + rows.T @ rows, pull + own @ rows, bias_squares + float(own @ own)
    gram32, pull32, mean_squares = (array.astype(np.float32) for array in (gram, pull, squares / len(design)))
    return Fixed(design, biases, gram32, pull32, bias_squares, mean_squares, penalty)


def solve(shard: Sparse, last: Solved, fixed: Fixed, problem: Problem) -> Solved:
    solved, width = Solved(last.unknowns.copy(), np.empty(shard.n_rows)), len(problem.penalties)
    scratch = np.empty((5, max(width, _CHUNK)), np.float32)
    _solve_rows(shard, fixed, problem, np.arange(width, dtype=np.int32), scratch, solved)
    return solved


@kernel(writes=("scratch", "solved"), reorder_sums=True)
def _solve_rows(
    shard: Sparse, fixed: Fixed, problem: Problem, terms: np.ndarray, scratch: np.ndarray, solved: Solved
) -> None:
    width = len(terms)
    gradient, direction, image, scaling = scratch[0, :width], scratch[1, :width], scratch[2, :width], scratch[3, :width]
    for row in range(len(solved.losses)):
        x, (columns, values) = solved.unknowns[row], row_of(shard, row)
        loss = _multiply(columns, values, fixed, problem, terms, x, True, scratch[4], gradient)
        _fill_scaling(values, fixed, problem, scaling)
        direction[:], size = 0, np.float32(1)
        for _ in range(problem.steps):
            last_size, size = size, np.float32(0)
            for term in range(width):
                size += gradient[term] * gradient[term] * scaling[term]
            if not size > 1e-20:
                break
            for term in range(width):
                direction[term] = direction[term] * (size / last_size) - gradient[term] * scaling[term]
            _multiply(columns, values, fixed, problem, terms, direction, False, scratch[4], image)
            curvature = _dot(direction, image)
            if not curvature > 0:
                break
            length = size / curvature
            for term in range(width):
                x[term] += length * direction[term]
                gradient[term] += length * image[term]
            loss -= length * size
        solved.losses[row] = loss


@reordering_helper
def _fill_scaling(values: np.ndarray, fixed: Fixed, problem: Problem, scaling: np.ndarray) -> None:
    """The inverse of the diagonal that a typical row of this weight has. It puts the bias on the factors' footing."""
    weight = np.float32(len(values))
    if problem.is_implicit:
        weight = np.float32(len(fixed.design))
        for value in values:
            weight += np.float32(problem.alpha) * value
    for term in range(len(scaling)):
        scaling[term] = np.float32(1) / (problem.penalties[term] + weight * fixed.mean_squares[term])


@subroutine
def _multiply(
    columns: np.ndarray,
    values: np.ndarray,
    fixed: Fixed,
    problem: Problem,
    terms: np.ndarray,
    vector: np.ndarray,
    is_gradient: bool,
    scratch: np.ndarray,
    out: np.ndarray,
) -> float:
    """A × `vector`, for the row's normal equations A x = b. `is_gradient` subtracts b, and gives the objective."""
    for term in range(len(out)):
        out[term] = problem.penalties[term] * vector[term]
    if problem.is_implicit:
        _add_rows(fixed.gram, terms, vector, out)
    loss = 0.0
    if is_gradient:
        loss = _dot(vector, out) + 2 * _dot(vector, fixed.pull) + fixed.bias_squares
        for term in range(len(out)):
            out[term] += fixed.pull[term]
    for start in range(0, len(columns), _CHUNK):
        chunk, own = columns[start : start + _CHUNK], values[start : start + _CHUNK]
        _dot_rows(fixed.design, columns[start:], vector, scratch[: len(chunk)])
        if is_gradient:
            loss += _to_errors(chunk, own, fixed.biases, problem, scratch)
        elif problem.is_implicit:
            for at in range(len(own)):
                scratch[at] *= np.float32(problem.alpha) * own[at]
        _add_rows(fixed.design, chunk, scratch, out)
    return loss


@reordering_helper
def _to_errors(
    columns: np.ndarray, values: np.ndarray, biases: np.ndarray, problem: Problem, dots: np.ndarray
) -> float:
    """Turn each y·x into its weight in the gradient. Returns these columns' share of the objective."""
    loss = 0.0
    for at in range(len(columns)):
        score = dots[at] + biases[unsigned(columns[at])]
        if problem.is_implicit:
            confidence = 1 + problem.alpha * values[at]
            dots[at] = confidence * (score - 1) - score
            loss += confidence * (score - 1) ** 2 - score**2
        else:
            dots[at] = error = score - (values[at] - problem.mean) / problem.spread
            loss += error**2
    return loss


@reordering_helper
def _dot(first: np.ndarray, second: np.ndarray) -> np.float32:
    total = np.float32(0)
    for term in range(len(first)):
        total += first[term] * second[term]
    return total


@reordering_helper
def _dot_rows(matrix: np.ndarray, rows: np.ndarray, vector: np.ndarray, dots: np.ndarray) -> None:
    """For the first of `rows`. The rest are only fetched."""
    for at in range(len(dots)):
        ahead = np.int64(rows[unsigned(min(at + _AHEAD, len(rows) - 1))]) * len(vector)
        for term in range(0, len(vector), _LINE):
            prefetch(matrix, ahead + term)
        dots[at] = _dot(vector, matrix[unsigned(rows[at])])


@reordering_helper
def _add_rows(matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Four rows at a time, so that `out` is loaded and stored less often."""
    for group in range(len(rows) // 4):
        own, (p, q, r, s) = rows[4 * group :], weights[4 * group : 4 * group + 4]
        a, b, c, d = (
            matrix[unsigned(own[0])],
            matrix[unsigned(own[1])],
            matrix[unsigned(own[2])],
            matrix[unsigned(own[3])],
        )
        for term in range(len(out)):
            out[term] += p * a[term] + q * b[term] + r * c[term] + s * d[term]
    for at in range(len(rows) - len(rows) % 4, len(rows)):
        a, p = matrix[unsigned(rows[at])], weights[at]
        for term in range(len(out)):
            out[term] += p * a[term]
