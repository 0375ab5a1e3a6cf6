"""The rows of a k-means fit, and their exact float64 distances to centres."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dmlx.data.encoding import NO_TERM
from dmlx.jit import helper, kernel, read_only, unsigned
from dmlx.models.neighbors.lanes import LANES, load, splat
from dmlx.models.neighbors.tiles import RawTerms, load_terms, maximum, padded
from dmlx.simd import add, multiply_add, reduce_sum, square_root, store_first, subtract

NO_WEIGHTS = read_only(np.empty(0))
_ROWS_AT_ONCE = 4


class KMeansRows(NamedTuple):
    """Encoded rows. The numbers stay as they were read, often with no copy, and kernels centre and scale them."""

    values: np.ndarray  # float32 or float64 (rows, ordered columns), with NaN for missing
    active: np.ndarray  # int32 (rows, categorical columns): the one-hot term that is 1, or NO_TERM
    weights: np.ndarray  # float64 (rows,), all positive, or empty if all are 1
    centres: np.ndarray  # this and the next are those of `RawTerms`
    factors: np.ndarray

    @property
    def n_rows(self) -> int:
        return len(self.values)

    @property
    def matrix(self) -> RawTerms:
        return RawTerms.of(self.values, self.centres, self.factors)

    @property
    def all_weights(self) -> np.ndarray:
        return self.weights if len(self.weights) else np.ones(self.n_rows)

    @property
    def is_infinite(self) -> np.ndarray:
        """Whether each ordered column holds infinity."""
        return np.isinf(self.values).any(axis=0)

    def take(self, positions: np.ndarray | slice) -> "KMeansRows":
        weights = self.weights[positions] if len(self.weights) else self.weights
        return KMeansRows(self.values[positions], self.active[positions], weights, self.centres, self.factors)

    @staticmethod
    def join(parts: Sequence["KMeansRows"]) -> "KMeansRows":
        if len(parts) == 1:
            return parts[0]
        values, active, weights, centres, factors = zip(*parts, strict=True)
        return KMeansRows(
            np.concatenate(values), np.concatenate(active), np.concatenate(weights), centres[0], factors[0]
        )

    def dense_terms(self) -> np.ndarray:
        """Return the float64 terms of the ordered columns."""
        terms = self.values - self.centres
        terms *= self.factors
        terms[np.isnan(terms)] = 0
        return terms

    def as_centres(self, n_terms: int) -> np.ndarray:
        """Return the rows as a dense (rows, terms) matrix."""
        centres = np.zeros((self.n_rows, n_terms))
        centres[:, : self.values.shape[1]] = self.dense_terms()
        rows, columns = np.nonzero(self.active != NO_TERM)
        centres[rows, self.active[rows, columns]] = 1
        return centres


class Piece(NamedTuple):
    """The rows of positive weight within a fixed range of the table. The ranges are numbered in order."""

    number: int
    start: int  # the table's row at which the range begins
    kept: np.ndarray | None  # where in the range each row is, or None if none was dropped
    rows: KMeansRows

    def offsets(self, positions: np.ndarray) -> np.ndarray:
        """Return where in the range the rows at `positions` are."""
        return positions if self.kept is None else self.kept[positions]


@helper
def squared_distance(matrix: RawTerms, active: np.ndarray, row: int, centre: np.ndarray, level_square: float) -> float:
    """Return a row's squared distance to a centre, whose categorical terms have the squared norm `level_square`."""
    n_dense = len(matrix.centres)
    sums = splat(0.0)
    for column in range(0, n_dense, LANES):
        differences = subtract(load_terms(matrix, row, column), load(centre, column, n_dense - column))
        sums = multiply_add(differences, differences, sums)
    # A one-hot term adds c² where the row has 0, and (1 − c)² = c² + 1 − 2c where it has 1.
    for column in range(active.shape[1]):
        if active[unsigned(row), column] != NO_TERM:
            level_square += 1 - 2 * centre[unsigned(active[unsigned(row), column])]
    return reduce_sum(sums) + max(level_square, 0.0)


class CentrePanels(NamedTuple):
    """Centres in panels of `LANES`, each transposed so that a term is one vector."""

    terms: np.ndarray  # float64 (panels, terms, LANES)
    level_squares: np.ndarray  # float64 (panels × LANES,): the squared norms of the categorical terms
    n_centres: int

    @classmethod
    def of(cls, centres: np.ndarray, n_dense: int) -> "CentrePanels":
        k, n_terms = centres.shape
        filled = np.zeros((padded(k), n_terms))
        filled[:k] = centres
        panels = np.ascontiguousarray(filled.reshape(len(filled) // LANES, LANES, n_terms).transpose(0, 2, 1))
        return cls(panels, np.square(filled[:, n_dense:]).sum(axis=1), k)


def distances(rows: KMeansRows, panels: CentrePanels) -> np.ndarray:
    """Return the float64 (rows, centres) matrix of distances."""
    out = np.empty((rows.n_rows, panels.n_centres))
    _fill_distances(rows.matrix, rows.active, panels, np.zeros((_ROWS_AT_ONCE, padded(len(rows.centres)))), out)
    return out


@kernel(writes=("terms", "out"))
def _fill_distances(
    matrix: RawTerms, active: np.ndarray, panels: CentrePanels, terms: np.ndarray, out: np.ndarray
) -> None:
    n_dense = len(matrix.centres)
    for start in range(0, len(out), _ROWS_AT_ONCE):
        n_rows = min(_ROWS_AT_ONCE, len(out) - start)
        for row in range(n_rows):
            for column in range(0, n_dense, LANES):
                store_first(terms[row], column, LANES, load_terms(matrix, start + row, column))
        for number in range(len(panels.terms)):
            panel = panels.terms[number]
            a = b = c = d = splat(0.0)
            for column in range(n_dense):
                centres = load(panel, column * LANES, LANES)
                a = _add_square(a, centres, terms[0, column])
                b = _add_square(b, centres, terms[1, column])
                c = _add_square(c, centres, terms[2, column])
                d = _add_square(d, centres, terms[3, column])
            first = number * LANES
            for row in range(n_rows):
                levels = _level_distances(active[start + row], panel, load(panels.level_squares, first, LANES))
                store_first(out[start + row], first, panels.n_centres - first, square_root(add(a, levels)))
                a, b, c = b, c, d


@helper
def _add_square(sums: Any, centres: Any, term: float) -> Any:
    differences = subtract(centres, term)
    return multiply_add(differences, differences, sums)


@helper
def _level_distances(active: np.ndarray, panel: np.ndarray, squares: Any) -> Any:
    """Return the categorical part of `squared_distance`, for a panel of centres."""
    for term in active:
        if term != NO_TERM:
            squares = add(squares, multiply_add(load(panel, term * LANES, LANES), -2.0, 1.0))
    return maximum(squares, 0.0)
