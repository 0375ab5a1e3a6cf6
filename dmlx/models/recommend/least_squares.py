"""Half a round of alternating least squares: every row of a shard, with the other side fixed.

A row's unknowns x are its factors and then its bias. With y = (the other side's factors, 1), its score for a column is
s = y·x + the column's bias, and it minimises

    Σ penalty x²  +  explicit: Σ_rated (rating − s)²      implicit: Σ_seen (1 + alpha amount)(1 − s)² + Σ_unseen s²

A factor's penalty is a constant, plus `penalty_per_weight` times the row's Σ alpha amount.
The sum over unseen columns comes from the Gram matrix of all y, less the seen ones. A few steps of conjugate gradients
start from the row's last solution. Each costs 4 × factors operations a rating, in scratch space of a fixed size.
"""

from typing import NamedTuple

import numpy as np

from dmlx import simd
from dmlx.intrinsics import prefetch
from dmlx.jit import helper, kernel, reordering_helper, subroutine, unsigned
from dmlx.models.recommend.sparse import Sparse, row_of

_CHUNK_ENTRIES = 64  # a row's entries are taken in chunks, whose factors stay in the processor's cache
_FLOATS_PER_CACHE_LINE = 16
_PREFETCH_ROWS = 12
_MAX_CACHED_FLOATS = 2**15  # if a row's entries have no more factors than this, only its first pass prefetches them
_GRAM_CHUNK_ROWS = 4096


class ALSParams(NamedTuple):
    """The settings of a fit. A row's unknowns are padded to `width`, which suits SIMD instructions."""

    penalties: np.ndarray  # float32 (width,)
    n_factors: int  # also the position of the bias; zeros pad the rest of the width
    is_implicit: bool
    alpha: float
    mean: float  # ratings are solved for as (rating − mean) / scale
    scale: float
    cg_steps: int
    penalty_per_weight: float


class SolvedRows(NamedTuple):
    """The solution for the users or the items of one shard."""

    unknowns: np.ndarray  # float32 (rows, width)
    losses: np.ndarray  # float64 (rows,): each row's objective
    penalties: np.ndarray  # float64 (rows,): the penalty's part of that


class FixedSide(NamedTuple):
    """All the users or all the items, prepared for solving the other side."""

    design: np.ndarray  # float32 (rows, width): y
    biases: np.ndarray  # float32 (rows,)
    gram: np.ndarray  # float32 (width, width): Σ y yᵀ, for implicit feedback, and otherwise zero
    bias_products: np.ndarray  # float32 (width,): likewise Σ bias × y
    bias_squares: float  # likewise Σ bias²
    mean_squares: np.ndarray  # float32 (width,), of y
    penalty: float  # this side's regularisation term in the objective


def fixed_side(shards: list[SolvedRows], params: ALSParams) -> FixedSide:
    """Join one side's solved shards, and compute the sums that every row of the other side needs."""
    design = np.concatenate([shard.unknowns for shard in shards])
    n_rows, width = design.shape
    biases = design[:, params.n_factors].copy()
    squares = np.einsum("ij,ij->j", design, design).astype(np.float64)
    penalty = float(np.concatenate([shard.penalties for shard in shards]).sum())
    design[:, params.n_factors] = 1
    squares[params.n_factors] = n_rows
    gram = np.zeros((width, width))
    bias_products = np.zeros(width)
    bias_squares = 0.0
    if params.is_implicit:
        for start in range(0, n_rows, _GRAM_CHUNK_ROWS):  # short float32 sums, added up in float64
            rows = design[start : start + _GRAM_CHUNK_ROWS]
            row_biases = biases[start : start + _GRAM_CHUNK_ROWS]
            gram += rows.T @ rows
            bias_products += row_biases @ rows
            bias_squares += float(row_biases @ row_biases)
    mean_squares = (squares / n_rows).astype(np.float32)
    return FixedSide(
        design, biases, gram.astype(np.float32), bias_products.astype(np.float32), bias_squares, mean_squares, penalty
    )


def solve_rows(shard: Sparse, previous: SolvedRows, fixed: FixedSide, params: ALSParams) -> SolvedRows:
    """Return the new solution for the rows of `shard`, starting from the `previous` one."""
    solved = SolvedRows(previous.unknowns.copy(), np.empty(shard.n_rows), np.empty(shard.n_rows))
    width = len(params.penalties)
    scratch = np.empty((6, max(width, _CHUNK_ENTRIES)), np.float32)
    _solve_rows(shard, fixed, params, np.arange(width, dtype=np.int32), scratch, solved)
    return solved


@kernel(writes=("scratch", "solved"), reorder_sums=True)
def _solve_rows(
    shard: Sparse, fixed: FixedSide, params: ALSParams, terms: np.ndarray, scratch: np.ndarray, solved: SolvedRows
) -> None:
    """Improve each row's unknowns in place, by preconditioned conjugate gradients."""
    width = len(terms)
    gradient = scratch[0, :width]
    direction = scratch[1, :width]
    product = scratch[2, :width]
    preconditioner = scratch[3, :width]
    penalties = scratch[5, :width]
    for row in range(len(solved.losses)):
        x = solved.unknowns[row]
        columns, values = row_of(shard, row)
        _fill_diagonals(values, fixed, params, penalties, preconditioner)
        loss = _multiply(columns, values, fixed, params, penalties, terms, x, True, scratch[4], gradient)
        direction[:] = 0
        norm = np.float32(1)  # the gradient's squared norm, under the preconditioner
        for _ in range(params.cg_steps):
            last_norm = norm
            norm = np.float32(0)
            for term in range(width):
                norm += gradient[term] * gradient[term] * preconditioner[term]
            if not norm > 1e-20:
                break
            for term in range(width):
                direction[term] = direction[term] * (norm / last_norm) - gradient[term] * preconditioner[term]
            _multiply(columns, values, fixed, params, penalties, terms, direction, False, scratch[4], product)
            curvature = _dot(direction, product)
            if not curvature > 0:
                break
            step_size = norm / curvature
            for term in range(width):
                x[term] += step_size * direction[term]
                gradient[term] += step_size * product[term]
            loss -= step_size * norm
        solved.losses[row] = loss
        for term in range(width):
            product[term] = penalties[term] * x[term]
        solved.penalties[row] = _dot(x, product)


@reordering_helper
def _fill_diagonals(
    values: np.ndarray, fixed: FixedSide, params: ALSParams, penalties: np.ndarray, preconditioner: np.ndarray
) -> None:
    """Fill in a row's penalties, and invert the diagonal of a typical row's equations at this weight.

    With that inverse as the preconditioner, the bias and the factors converge alike.
    """
    weight = np.float32(len(values))
    seen_weight = np.float32(0)
    if params.is_implicit:
        for value in values:
            seen_weight += np.float32(params.alpha) * value
        weight = np.float32(len(fixed.design)) + seen_weight
    for term in range(len(preconditioner)):
        growth = params.penalty_per_weight * seen_weight if term < params.n_factors else 0.0
        penalties[term] = params.penalties[term] + growth
        preconditioner[term] = np.float32(1) / (penalties[term] + weight * fixed.mean_squares[term])


@subroutine
def _multiply(
    columns: np.ndarray,
    values: np.ndarray,
    fixed: FixedSide,
    params: ALSParams,
    penalties: np.ndarray,
    terms: np.ndarray,
    vector: np.ndarray,
    is_gradient: bool,
    scratch: np.ndarray,
    out: np.ndarray,
) -> float:
    """Set `out` to A × `vector`, for the row's normal equations A x = b.

    With `is_gradient`, also subtract b, and return the row's objective at `vector`.
    """
    for term in range(len(out)):
        out[term] = penalties[term] * vector[term]
    if params.is_implicit:
        _add_rows(fixed.gram, terms, vector, out)
    loss = 0.0
    if is_gradient:
        loss = _dot(vector, out) + 2 * _dot(vector, fixed.bias_products) + fixed.bias_squares
        for term in range(len(out)):
            out[term] += fixed.bias_products[term]
    is_cached = not is_gradient and len(columns) * len(out) <= _MAX_CACHED_FLOATS
    for start in range(0, len(columns), _CHUNK_ENTRIES):
        chunk = columns[start : start + _CHUNK_ENTRIES]
        chunk_values = values[start : start + _CHUNK_ENTRIES]
        upcoming = columns[len(columns) if is_cached else start + _PREFETCH_ROWS :]
        _dot_rows(fixed.design, chunk, vector, scratch, upcoming)
        for i in range(len(chunk), (len(chunk) + 3) // 4 * 4):
            scratch[i] = 0
        if is_gradient:
            loss += _to_errors(chunk, chunk_values, fixed.biases, params, scratch)
        elif params.is_implicit:
            for i in range(len(chunk_values)):
                scratch[i] *= np.float32(params.alpha) * chunk_values[i]
        _add_rows(fixed.design, chunk, scratch, out)
    return loss


@reordering_helper
def _to_errors(
    columns: np.ndarray, values: np.ndarray, biases: np.ndarray, params: ALSParams, dots: np.ndarray
) -> float:
    """Turn each y·x into its weight in the gradient, and return these columns' share of the objective."""
    loss = 0.0
    for i in range(len(columns)):
        score = dots[i] + biases[unsigned(columns[i])]
        if params.is_implicit:
            confidence = 1 + params.alpha * values[i]
            dots[i] = confidence * (score - 1) - score
            loss += confidence * (score - 1) ** 2 - score**2
        else:
            dots[i] = error = score - (values[i] - params.mean) / params.scale
            loss += error**2
    return loss


@reordering_helper
def _dot(first: np.ndarray, second: np.ndarray) -> np.float32:
    total = np.float32(0)
    for term in range(len(first)):
        total += first[term] * second[term]
    return total


@helper
def _prefetch_rows(matrix: np.ndarray, rows: np.ndarray) -> None:
    width = matrix.shape[1]
    for row in rows:
        for term in range(0, width, _FLOATS_PER_CACHE_LINE):
            prefetch(matrix, row * width + term)


@helper
def _starts_of_four(rows: np.ndarray, first: int, width: int) -> tuple[int, int, int, int]:
    """Return where four rows start in a flat matrix. The last of `rows` stands in for those beyond it."""
    last = len(rows) - 1
    return (
        rows[unsigned(first)] * width,
        rows[unsigned(min(first + 1, last))] * width,
        rows[unsigned(min(first + 2, last))] * width,
        rows[unsigned(min(first + 3, last))] * width,
    )


@helper
def _dot_rows(matrix: np.ndarray, rows: np.ndarray, vector: np.ndarray, dots: np.ndarray, upcoming: np.ndarray) -> None:
    """Fill `dots` with the products of `vector` and `rows`, four at a time. The `upcoming` rows are only prefetched."""
    for first in range(0, len(rows), 4):
        if first < len(upcoming):
            _prefetch_rows(matrix, upcoming[first : first + 4])
        a, b, c, d = _starts_of_four(rows, first, len(vector))
        sum_a = sum_b = sum_c = sum_d = simd.repeat(np.float32(0))
        for term in range(0, len(vector), simd.WIDTH):
            factors = simd.load(vector, term)
            sum_a = simd.multiply_add(factors, simd.load(matrix, a + term), sum_a)
            sum_b = simd.multiply_add(factors, simd.load(matrix, b + term), sum_b)
            sum_c = simd.multiply_add(factors, simd.load(matrix, c + term), sum_c)
            sum_d = simd.multiply_add(factors, simd.load(matrix, d + term), sum_d)
        dots[unsigned(first)] = simd.reduce_sum(sum_a)
        dots[unsigned(first + 1)] = simd.reduce_sum(sum_b)
        dots[unsigned(first + 2)] = simd.reduce_sum(sum_c)
        dots[unsigned(first + 3)] = simd.reduce_sum(sum_d)


@helper
def _add_rows(matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Add the weighted `rows` of `matrix` to `out`, four at a time, so that `out` is loaded and stored less often.

    `weights` must be padded with zeros to a multiple of four.
    """
    for first in range(0, len(rows), 4):
        a, b, c, d = _starts_of_four(rows, first, len(out))
        weight_a = weights[unsigned(first)]
        weight_b = weights[unsigned(first + 1)]
        weight_c = weights[unsigned(first + 2)]
        weight_d = weights[unsigned(first + 3)]
        for term in range(0, len(out), simd.WIDTH):
            total = simd.multiply(weight_a, simd.load(matrix, a + term))
            total = simd.multiply_add(weight_b, simd.load(matrix, b + term), total)
            total = simd.multiply_add(weight_c, simd.load(matrix, c + term), total)
            total = simd.multiply_add(weight_d, simd.load(matrix, d + term), total)
            simd.store(out, term, simd.add(total, simd.load(out, term)))
