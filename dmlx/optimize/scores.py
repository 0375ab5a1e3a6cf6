"""A fitted linear model's scores. Unlike BLAS, these give a row the same bits whichever rows share the call."""

import numpy as np
import pyarrow as pa

from dmlx import simd
from dmlx.data.encoding import Encoding, Rows, Terms
from dmlx.data.matrices import flat_rows
from dmlx.jit import helper, kernel, unsigned
from dmlx.optimize import lanes
from dmlx.optimize.lanes import N_LANES, load
from dmlx.optimize.products import fill_combinations
from dmlx.simd import centred, multiply_add

_GROUP_ROWS = 4 * N_LANES
_MIN_GROUPED_SCORES = 4
_RUN_ROWS = 2048  # that are read of one column at a time
_MIN_RUN_ROWS = 64


class LinearScorer:
    """Gives `linear_scores` of raw rows, in which a level that training did not see counts as the typical row's."""

    def __init__(self, encoding: Encoding, weights: np.ndarray) -> None:
        """Take the first 1 + terms columns of `weights`, which has a row for each score."""
        self._encoding = encoding
        self._centres = np.concatenate([encoding.centres, np.zeros(N_LANES)])
        # The kernel only centres the raw values, so their scales go into the weights.
        self._weights = lanes.padded(encoding.with_typical_effects(weights[:, : 1 + encoding.n_terms]), first=1)
        self._weights[:, 1 : 1 + len(encoding.scales)] /= encoding.scales

    def __call__(self, rows: Rows) -> np.ndarray:
        encoding = self._encoding
        is_sparse = isinstance(rows, pa.Table) and encoding.reader.is_stored_sparse(rows.schema)
        values = np.empty((len(rows), 0), np.float32) if is_sparse else encoding.matrix(rows)
        scores, are_finite = _scores(values, self._centres, encoding.typical_active(rows), self._weights)
        if not are_finite:
            encoding.refuse_infinity(np.isinf(values).any(axis=0))
        return scores + self._sparse_scores(rows) if is_sparse else scores

    def _sparse_scores(self, rows: pa.Table) -> np.ndarray:
        """Return what the ordered columns add to the scores, at the cost of their non-zeros."""
        encoding = self._encoding
        matrix = encoding.reader.sparse(rows).astype(np.float64, copy=False)
        if not np.isfinite(matrix.data).all():
            encoding.refuse_infinity(np.bincount(matrix.indices, np.isinf(matrix.data)) > 0)
            matrix.data = np.where(np.isnan(matrix.data), encoding.centres[matrix.indices], matrix.data)
        weights = self._weights[:, 1 : 1 + len(encoding.centres)]
        return matrix @ weights.T - (weights * encoding.centres).sum(axis=1)


def linear_scores(terms: Terms, point: np.ndarray) -> np.ndarray:
    """Return the scores of encoded rows, in the shape (rows, scores). `point` has the intercepts first."""
    centres = np.zeros(terms.dense.shape[1] + N_LANES)
    return _scores(terms.dense, centres, terms.active, lanes.padded(point, first=1))[0]


def _scores(values: np.ndarray, centres: np.ndarray, active: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the scores, and whether all are finite. `centres` and `point` are padded.

    The numbers of columns and of scores decide the order of the sums. The layout of `values` does not.
    """
    n_rows, n_columns = values.shape
    scores = np.empty((n_rows, len(point)))
    is_by_row = values.flags.c_contiguous or values.strides[0] != values.itemsize
    if len(point) >= _MIN_GROUPED_SCORES or n_columns < N_LANES:
        room = lanes.aligned_empty((1 + n_columns + len(point), _GROUP_ROWS))
        flat, step = flat_rows(values if is_by_row else values.T)
        return scores, _score_groups(flat, step, is_by_row, centres, active, point, room, scores)
    if is_by_row or n_rows < _MIN_RUN_ROWS:
        return scores, _score_rows(values, centres, active, point, scores)
    room = lanes.aligned_empty((N_LANES, _RUN_ROWS + N_LANES))
    return scores, _score_columns(*flat_rows(values.T), centres, active, point, room, scores)


@kernel(writes=("room", "scores"))
def _score_groups(
    values: np.ndarray,
    step: int,
    is_by_row: bool,
    centres: np.ndarray,
    active: np.ndarray,
    point: np.ndarray,
    room: np.ndarray,
    scores: np.ndarray,
) -> bool:
    """Score many rows in each vector. `values` and `step` are the `flat_rows` of the matrix or of its transpose."""
    terms = room[: len(room) - len(point)]
    sums = room[len(terms) :]
    for term in range(len(terms)):
        for row in range(_GROUP_ROWS):
            terms[term, row] = 1.0
    for start in range(0, len(scores), _GROUP_ROWS):
        n_rows = min(_GROUP_ROWS, len(scores) - start)
        for column in range(len(terms) - 1):
            out = terms[column + 1]
            if is_by_row:
                for row in range(n_rows):
                    out[row] = values[unsigned((start + row) * step + column)]
            else:
                for row in range(n_rows):
                    out[row] = values[unsigned(column * step + start + row)]
            for row in range(0, n_rows, N_LANES):
                simd.store(out, row, centred(load(out, row), lanes.spread(centres[column])))
        fill_combinations(point, terms, n_rows, sums)
        for row in range(n_rows if len(point) >= N_LANES else 0):
            row_scores = scores[start + row]
            for score in range(len(point)):
                row_scores[score] = sums[score, row]
        for score in range(len(point) if len(point) < N_LANES else 0):
            for row in range(n_rows):
                scores[unsigned(start + row), score] = sums[score, row]
    return _add_levels(active, point, scores)


@kernel(writes=("scores",))
def _score_rows(
    values: np.ndarray, centres: np.ndarray, active: np.ndarray, point: np.ndarray, scores: np.ndarray
) -> bool:
    for row in range(len(scores)):
        for score in range(len(point)):
            scores[row, score] = _centred_dot(values[row], centres, point[score, 1:]) + point[score, 0]
    return _add_levels(active, point, scores)


@kernel(writes=("lane_sums", "scores"))
def _score_columns(
    values: np.ndarray,
    step: int,
    centres: np.ndarray,
    active: np.ndarray,
    point: np.ndarray,
    lane_sums: np.ndarray,
    scores: np.ndarray,
) -> bool:
    """Give the bits of `_score_rows` for values that lie by column. Each row of `lane_sums` stands for a lane."""
    n_columns = len(centres) - N_LANES
    n_whole = n_columns & -N_LANES
    for start in range(0, len(scores), _RUN_ROWS):
        n_rows = min(_RUN_ROWS, len(scores) - start)
        for score in range(len(point)):
            for lane in range(N_LANES):
                for row in range(0, n_rows, N_LANES):
                    simd.store(lane_sums[lane], row, lanes.spread(0.0))
            for position in range(n_columns):
                column = (n_whole + position) % n_columns  # those past the last whole vector come first
                run = values[column * step + start :][:n_rows]
                _add_centred(run, centres[column], point[score, 1 + column], lane_sums[column % N_LANES])
            half = N_LANES // 2
            while half:
                for lane in range(half):
                    for row in range(0, n_rows, N_LANES):
                        both = simd.add(load(lane_sums[lane], row), load(lane_sums[lane + half], row))
                        simd.store(lane_sums[lane], row, both)
                half //= 2
            for row in range(n_rows):
                scores[unsigned(start + row), score] = lane_sums[0, row] + point[score, 0]
    return _add_levels(active, point, scores)


@helper
def _add_centred(values: np.ndarray, centre: float, weight: float, sums: np.ndarray) -> None:
    n_whole = len(values) & -N_LANES
    centres = lanes.spread(centre)
    weights = lanes.spread(weight)
    for row in range(0, n_whole, N_LANES):
        simd.store(sums, row, multiply_add(centred(load(values, row), centres), weights, load(sums, row)))
    rest = centred(lanes.load_part(values, n_whole, len(values) - n_whole), centres)
    simd.store(sums, n_whole, multiply_add(rest, weights, load(sums, n_whole)))


@helper
def _add_levels(active: np.ndarray, point: np.ndarray, scores: np.ndarray) -> bool:
    """Add the levels' effects, and return whether every row's first score is finite."""
    for row in range(len(scores) if active.size else 0):
        for level in active[row]:
            for score in range(len(point) if level >= 0 else 0):
                scores[row, score] += point[score, unsigned(level + 1)]
    are_finite = True
    for row in range(len(scores)):
        are_finite &= abs(scores[row, 0]) < np.inf
    return are_finite


@helper
def _centred_dot(values: np.ndarray, centres: np.ndarray, weights: np.ndarray) -> float:
    n_whole = len(values) & -N_LANES
    rest = centred(lanes.load_part(values, n_whole, len(values) - n_whole), load(centres, n_whole))
    sums = simd.multiply(rest, load(weights, n_whole))
    for start in range(0, n_whole, N_LANES):
        sums = multiply_add(centred(load(values, start), load(centres, start)), load(weights, start), sums)
    return simd.reduce_sum(sums)
