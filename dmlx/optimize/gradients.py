"""Worker code: the loss of some rows and its gradient.

With one score, a single kernel scores a few tiles, differentiates their loss and adds up the gradient while they are in
the cache, so a pass runs at the speed of memory. With several scores the arithmetic dominates, so a chunk of
rows is converted once and multiplied as a matrix. A sparse term always costs only where it is not 0.
"""

from typing import NamedTuple

import numpy as np

from dmlx import simd
from dmlx.intrinsics import prefetch
from dmlx.jit import helper, kernel, unsigned
from dmlx.optimize import lanes
from dmlx.optimize.derivatives import ScoreDerivatives, fill_derivatives, sum_of
from dmlx.optimize.lanes import N_LANES, load, spread
from dmlx.optimize.losses import CompiledLoss
from dmlx.optimize.problem import Design
from dmlx.optimize.products import add_inner_products, fill_combinations
from dmlx.optimize.rows import (
    TILE_ROWS,
    ProblemRows,
    SparseTerms,
    convert_tiles,
    dense_terms,
    entry_value,
    sparse_score,
    standardised,
)
from dmlx.simd import centred, multiply_add

_FUSED_CELLS = 2**13  # that are scored before their gradient is summed: about the size of the first cache
_MAX_FUSED_TILES = 8
_CHUNK_CELLS = 2**16  # as float64, half of a core's second cache
_MIN_CHUNK_TILES = 8


def add_gradient(
    rows: ProblemRows, point: np.ndarray, design: Design, loss: CompiledLoss, gradient: np.ndarray, hessians: np.ndarray
) -> float:
    """Add the gradient of the rows' weighted loss to `gradient`, and return that loss.

    Unless `hessians` is empty, it gets the rows' `ScoreDerivatives.hessians`, in the shape (scores, rows).
    """
    if loss.n_scores == 1:
        return _add_gradient_of_one_score(rows, point[0], design, loss, gradient[0], hessians.reshape(-1))
    n_dense = 1 + rows.tiles.shape[1]
    n_tiles = min(len(rows.tiles), max(_MIN_CHUNK_TILES, _CHUNK_CELLS // (n_dense + 3 * loss.n_scores) // TILE_ROWS))
    width = max(1, n_tiles) * TILE_ROWS + N_LANES  # an odd number of cache lines
    room = _ChunkRoom(
        terms=np.arange(n_dense),
        ones=np.ones(width),
        dense=lanes.aligned_empty((n_dense, width)),
        scores=lanes.aligned_empty((loss.n_scores, width)),
        derivatives=ScoreDerivatives.empty(loss.n_scores, width),
    )
    return _chunked_pass(rows, point, design, loss, room, gradient, hessians.reshape(loss.n_scores, -1))


class _ChunkRoom(NamedTuple):
    """Scratch space for one chunk of rows, which are the last axis."""

    terms: np.ndarray  # the numbers of the dense terms
    ones: np.ndarray
    dense: np.ndarray
    scores: np.ndarray
    derivatives: ScoreDerivatives


@kernel(writes=("room", "gradient", "hessians"))
def _chunked_pass(
    rows: ProblemRows,
    point: np.ndarray,
    design: Design,
    loss: CompiledLoss,
    room: _ChunkRoom,
    gradient: np.ndarray,
    hessians: np.ndarray,
) -> float:
    value = 0.0
    n_tiles = len(room.ones) // TILE_ROWS
    factors = room.derivatives.gradients
    for first in range(0, len(rows.tiles), n_tiles):
        tiles = rows.tiles[first : first + n_tiles]
        start = first * TILE_ROWS
        n_padded = len(tiles) * TILE_ROWS
        n_rows = min(n_padded, len(rows.targets) - start)
        n_sparse_rows = n_rows if len(rows.sparse.starts) else 0
        convert_tiles(tiles, design, room.terms, room.ones, room.dense)
        fill_combinations(point, room.dense, n_padded, room.scores)
        for score in range(len(point)):
            for row in range(n_sparse_rows):
                room.scores[score, row] += sparse_score(rows.sparse, start + row, point[score])

        place = slice(start, start + n_rows)
        value += fill_derivatives(loss, room.scores, rows.targets[place], rows.weights[place], room.derivatives)
        for score in range(len(point)):
            for row in range(n_rows, n_padded):
                factors[score, row] = 0.0
            for row in range(n_rows if hessians.size else 0):
                hessians[score, unsigned(start + row)] = room.derivatives.hessians[score, row]
            for row in range(n_sparse_rows):
                _add_entries(rows.sparse, start + row, factors[score, row], gradient[score])
        add_inner_products(factors, room.dense, n_padded, False, gradient)
    return value


@kernel(writes=("gradient",))
def _add_sparse_gradients(sparse: SparseTerms, factors: np.ndarray, gradient: np.ndarray) -> None:
    """Add Σᵢ factorsᵢ xᵢ to the sparse terms of `gradient`. `factors` has the shape (scores, rows)."""
    for row in range(len(sparse.starts) - 1):
        for score in range(len(gradient)):
            _add_entries(sparse, row, factors[score, row], gradient[score])


@helper
def _add_entries(sparse: SparseTerms, row: int, factor: float, sums: np.ndarray) -> None:
    for entry in range(sparse.starts[row], sparse.starts[row + 1]):
        sums[sparse.terms[unsigned(entry)]] += factor * entry_value(sparse, unsigned(entry))


def _add_gradient_of_one_score(
    rows: ProblemRows, point: np.ndarray, design: Design, loss: CompiledLoss, gradient: np.ndarray, hessians: np.ndarray
) -> float:
    n_columns = rows.tiles.shape[1]
    dense = slice(1, 1 + n_columns)
    # The kernel only centres the columns. Their factors and shifts go into its weights, and come out of its sums.
    weights = point.copy()
    weights[0] = point[0] * design.constant + point[dense] @ design.shifts
    weights[dense] *= design.factors
    n_fused_rows = TILE_ROWS * min(_MAX_FUSED_TILES, max(1, _FUSED_CELLS // (TILE_ROWS * (1 + n_columns))))
    scores = lanes.aligned_empty((1, n_fused_rows))
    derivatives = ScoreDerivatives.empty(1, n_fused_rows)
    lane_sums = lanes.aligned_empty((n_columns, N_LANES))
    lane_sums[:] = 0
    value, total = _fused_pass(rows, weights, design.centres, loss, scores, derivatives, lane_sums, gradient, hessians)
    gradient[0] += total * design.constant
    gradient[dense] += lane_sums.sum(axis=1) * design.factors + total * design.shifts
    return value


@kernel(writes=("scores", "derivatives", "lane_sums", "gradient", "hessians"))
def _fused_pass(
    rows: ProblemRows,
    weights: np.ndarray,
    centres: np.ndarray,
    loss: CompiledLoss,
    scores: np.ndarray,
    derivatives: ScoreDerivatives,
    lane_sums: np.ndarray,
    gradient: np.ndarray,
    hessians: np.ndarray,
) -> tuple[float, float]:
    """Return the loss and the sum of its derivatives. Dense columns sum into `lane_sums`, others into `gradient`."""
    value = 0.0
    total = 0.0
    n_fused = scores.shape[1] // TILE_ROWS
    row_scores = scores[0]
    factors = derivatives.gradients[0]
    for first in range(0, len(rows.tiles), n_fused):
        tiles = rows.tiles[first : first + n_fused]
        start = first * TILE_ROWS
        stop = min(start + len(row_scores), len(rows.targets))
        n_sparse_rows = stop - start if len(rows.sparse.starts) else 0
        for tile in range(len(tiles)):
            _score_tile(tiles[tile], weights, centres, row_scores[tile * TILE_ROWS :])
        for row in range(n_sparse_rows):
            row_scores[row] += sparse_score(rows.sparse, start + row, weights)

        value += fill_derivatives(loss, scores, rows.targets[start:stop], rows.weights[start:stop], derivatives)
        total += sum_of(factors[: stop - start])
        for row in range(stop - start if len(hessians) else 0):
            hessians[unsigned(start + row)] = derivatives.hessians[0, row]

        for tile in range(len(tiles)):
            _add_tile(tiles[tile], centres, factors[tile * TILE_ROWS :], lane_sums, tiles.size)
        for row in range(n_sparse_rows):
            _add_entries(rows.sparse, start + row, factors[row], gradient)
    return value, total


@helper
def _score_tile(tile: np.ndarray, weights: np.ndarray, centres: np.ndarray, scores: np.ndarray) -> None:
    first = second = third = fourth = spread(weights[0])
    for column in range(len(tile)):
        values = tile[column]
        centre = spread(centres[column])
        weight = spread(weights[unsigned(column + 1)])
        first = multiply_add(centred(load(values, 0), centre), weight, first)
        second = multiply_add(centred(load(values, N_LANES), centre), weight, second)
        third = multiply_add(centred(load(values, 2 * N_LANES), centre), weight, third)
        fourth = multiply_add(centred(load(values, 3 * N_LANES), centre), weight, fourth)
    simd.store(scores, 0, first)
    simd.store(scores, N_LANES, second)
    simd.store(scores, 2 * N_LANES, third)
    simd.store(scores, 3 * N_LANES, fourth)


@helper
def _add_tile(tile: np.ndarray, centres: np.ndarray, factors: np.ndarray, lane_sums: np.ndarray, ahead: int) -> None:
    """Add the tile's centred values times their rows' `factors`. Meanwhile, prefetch the values so far `ahead`."""
    first = load(factors, 0)
    second = load(factors, N_LANES)
    third = load(factors, 2 * N_LANES)
    fourth = load(factors, 3 * N_LANES)
    for column in range(len(tile)):
        values = tile[column]
        prefetch(values, ahead)
        prefetch(values, ahead + 2 * N_LANES)
        centre = spread(centres[column])
        sums = multiply_add(centred(load(values, 0), centre), first, load(lane_sums[column], 0))
        sums = multiply_add(centred(load(values, N_LANES), centre), second, sums)
        sums = multiply_add(centred(load(values, 2 * N_LANES), centre), third, sums)
        sums = multiply_add(centred(load(values, 3 * N_LANES), centre), fourth, sums)
        simd.store(lane_sums[column], 0, sums)


def residuals_at(rows: ProblemRows, point: np.ndarray, design: Design) -> np.ndarray:
    """Return each row's score less its target, for a model of one score."""
    residuals = -rows.targets
    for place, chunk in rows.split(_CHUNK_CELLS // (1 + rows.tiles.shape[1])):
        dense = dense_terms(chunk, design)
        residuals[place] += (point[0, : len(dense)] @ dense)[: chunk.n_rows]
    starts, terms, values = rows.sparse
    if len(starts):
        effects = point[0, terms] * (values if len(values) else 1.0)
        residuals += np.bincount(np.repeat(np.arange(rows.n_rows), np.diff(starts)), effects, rows.n_rows)
    return residuals


def weighted_squares(rows: ProblemRows, design: Design, weights: np.ndarray, n_terms: int) -> np.ndarray:
    """Return Σᵢ weightsᵢ xᵢ², term by term. `weights` has the shape (scores, rows), and the result (scores, terms)."""
    n_columns = rows.tiles.shape[1]
    padded = np.zeros((len(weights), len(rows.tiles) * TILE_ROWS))
    padded[:, : rows.n_rows] = weights
    lane_sums = np.zeros((n_columns, len(weights), N_LANES))
    _add_dense_squares(rows.tiles, design, padded, lane_sums)
    sums = np.zeros((len(weights), n_terms))
    sums[:, 0] = weights.sum(axis=1) * design.constant
    sums[:, 1 : 1 + n_columns] = lane_sums.sum(axis=2).T
    if len(rows.sparse.starts):
        _add_sparse_gradients(rows.sparse._replace(values=np.square(rows.sparse.values)), weights, sums)
    return sums


@kernel(writes=("lane_sums",))
def _add_dense_squares(tiles: np.ndarray, design: Design, weights: np.ndarray, lane_sums: np.ndarray) -> None:
    for tile in range(len(tiles)):
        for column in range(tiles.shape[1]):
            first = _square(tiles[tile, column], 0, design, column)
            second = _square(tiles[tile, column], N_LANES, design, column)
            third = _square(tiles[tile, column], 2 * N_LANES, design, column)
            fourth = _square(tiles[tile, column], 3 * N_LANES, design, column)
            start = tile * TILE_ROWS
            for score in range(len(weights)):
                sums = multiply_add(first, load(weights[score], start), load(lane_sums[column, score], 0))
                sums = multiply_add(second, load(weights[score], start + N_LANES), sums)
                sums = multiply_add(third, load(weights[score], start + 2 * N_LANES), sums)
                sums = multiply_add(fourth, load(weights[score], start + 3 * N_LANES), sums)
                simd.store(lane_sums[column, score], 0, sums)


@helper
def _square(values: np.ndarray, start: int, design: Design, column: int) -> object:
    terms = standardised(values, start, design, column)
    return simd.multiply(terms, terms)
