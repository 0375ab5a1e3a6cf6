"""A fitted linear model's scores. Unlike BLAS, these give a row the same bits whichever rows share the call."""

import numpy as np
import pyarrow as pa

from dmlx.data.encoding import Encoding, Rows, Terms
from dmlx.jit import helper, kernel, unsigned
from dmlx.optimize import lanes
from dmlx.optimize.lanes import N_LANES, centred, load, multiply_add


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
        values = np.empty((len(rows), 0), np.float32) if is_sparse else encoding.matrix(rows, "C")
        scores = np.empty((len(values), len(self._weights)))
        centres = self._centres[-N_LANES:] if is_sparse else self._centres  # which end with zeros
        if not _fill_scores(values, centres, encoding.typical_active(rows), self._weights, scores):
            encoding.refuse_infinity(np.isinf(values).any(axis=0))
        return scores + self._sparse_scores(rows) if is_sparse else scores

    def _sparse_scores(self, rows: pa.Table) -> np.ndarray:
        """Return what the ordered columns add to the scores, at the cost of their non-zeros."""
        encoding = self._encoding
        matrix = encoding.reader.sparse(rows).astype(np.float64)
        if not np.isfinite(matrix.data).all():
            encoding.refuse_infinity(np.bincount(matrix.indices, np.isinf(matrix.data)) > 0)
            matrix.data = np.where(np.isnan(matrix.data), encoding.centres[matrix.indices], matrix.data)
        weights = self._weights[:, 1 : 1 + len(encoding.centres)]
        return matrix @ weights.T - (weights * encoding.centres).sum(axis=1)


def linear_scores(terms: Terms, point: np.ndarray) -> np.ndarray:
    """Return the scores of encoded rows, in the shape (rows, scores). `point` has the intercepts first."""
    centres = np.zeros(terms.dense.shape[1] + N_LANES)
    scores = np.empty((len(terms.dense), len(point)))
    _fill_scores(terms.dense, centres, terms.active, lanes.padded(point, first=1), scores)
    return scores


@kernel(writes=("scores",))
def _fill_scores(
    values: np.ndarray, centres: np.ndarray, active: np.ndarray, point: np.ndarray, scores: np.ndarray
) -> bool:
    """Fill `scores`, and return whether all are finite."""
    are_finite = True
    for row in range(len(scores)):
        for score in range(len(point)):
            weights = point[score]
            total = _centred_dot(values[row], centres, weights[1:])
            for level in active[row]:
                if level >= 0:
                    total += weights[unsigned(level + 1)]
            scores[row, score] = total + weights[0]
            are_finite &= abs(total) < np.inf
    return are_finite


@helper
def _centred_dot(values: np.ndarray, centres: np.ndarray, weights: np.ndarray) -> float:
    n_whole = len(values) & -N_LANES
    rest = centred(lanes.load_part(values, n_whole, len(values) - n_whole), load(centres, n_whole))
    sums = lanes.multiply(rest, load(weights, n_whole))
    for start in range(0, n_whole, N_LANES):
        sums = multiply_add(centred(load(values, start), load(centres, start)), load(weights, start), sums)
    return lanes.total(sums)
