"""Scores of encoded rows. Unlike BLAS, this gives a row the same bits whichever rows share the call."""

import numpy as np
import pyarrow as pa

from dmlx.data.encoding import Encoding, Terms
from dmlx.jit import kernel, reordering_helper


def predicted_scores(encoding: Encoding, rows: pa.Table, weights: np.ndarray) -> np.ndarray:
    """Return `linear_scores` of raw rows, in which a level that training did not see counts as the typical row's."""
    return linear_scores(encoding.typical_terms(rows), encoding.with_typical_effects(weights))


def linear_scores(terms: Terms, point: np.ndarray) -> np.ndarray:
    """(rows, scores). `point` is (scores, 1 + terms), with the intercepts first."""
    scores = np.empty((len(terms.dense), len(point)))
    _fill_scores(terms, point, scores)
    return scores


@kernel(writes=("scores",), reorder_sums=True)
def _fill_scores(terms: Terms, point: np.ndarray, scores: np.ndarray) -> None:
    for row in range(len(scores)):
        for score in range(len(point)):
            scores[row, score] = row_score(terms.dense[row], terms.active[row], point[score])


@reordering_helper
def row_score(dense: np.ndarray, active: np.ndarray, weights: np.ndarray) -> float:
    total, slopes = 0.0, weights[1:]
    for term in range(len(dense)):
        total += slopes[term] * dense[term]
    for level in active:
        if level >= 0:
            total += slopes[level]
    return total + weights[0]
