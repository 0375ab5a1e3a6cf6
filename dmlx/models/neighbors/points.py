"""Metrics, the exact float64 key by which two rows are compared, and a query's list of the lowest keys.

Ordered columns are kept unscaled, and are scaled only after two values have been subtracted. So an offset costs no
precision, and rows that are equally far apart tie exactly. A categorical column acts as one-hot, but stays a code.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dmlx.data.encoding import NO_TERM, Encoding, Rows, Terms
from dmlx.jit import helper, subroutine, unsigned
from dmlx.models.neighbors.lanes import LANES, load, splat
from dmlx.models.neighbors.tiles import RawTerms, load_values, value_at
from dmlx.models.neighbors.top_k import NO_LABEL
from dmlx.simd import (
    absolute,
    add,
    if_equal,
    if_less,
    multiply,
    multiply_add,
    reduce_sum,
    shifted,
    store_first,
    subtract,
)

METRICS = ("euclidean", "manhattan", "cosine")
EUCLIDEAN, MANHATTAN, COSINE = range(3)


class Points(NamedTuple):
    """Rows, prepared for comparison."""

    matrix: RawTerms  # for the cosine, its values are part of a vector of length 1
    active: np.ndarray  # int32 (rows, categorical columns)
    one_hot_values: np.ndarray  # float64 (rows,) for the cosine, with 0 for a zero vector; otherwise empty, and all 1


@dataclass(frozen=True)
class MetricSpace:
    """Points are ranked by a key: the Manhattan distance, the squared Euclidean one, or twice the cosine distance."""

    encoding: Encoding
    metric: int
    is_standardized: bool

    def terms(self, rows: Rows) -> Terms:
        """Return the raw values, with the mean for missing ones. They may share memory with `rows`."""
        values = self.encoding.matrix(rows, "C")
        if not np.isfinite(values).all():
            self.encoding(rows)  # raises the error that names a column with infinity
            values = np.where(np.isnan(values), self.encoding.centres, values)
        return Terms(values, self.encoding.active(rows))

    def points(self, terms: Terms, origin: np.ndarray) -> Points:
        """Prepare the result of `terms` for comparison. Rough values are taken from `origin`, which changes no key."""
        factors = 1 / self.encoding.scales
        if self.metric != COSINE:
            return Points(RawTerms.of(terms.dense, origin, factors), terms.active, np.empty(0))
        values = terms.dense.astype(np.float64)
        if self.is_standardized:
            values = (values - self.encoding.centres) * factors
        with np.errstate(over="ignore", invalid="ignore"):
            values, one_hot_values = _unit_vectors(values, (terms.active != NO_TERM).sum(axis=1))
        return Points(RawTerms.of(values, np.zeros_like(factors), np.ones_like(factors)), terms.active, one_hot_values)

    def distances(self, keys: np.ndarray) -> np.ndarray:
        """Convert keys to distances."""
        if self.metric == EUCLIDEAN:
            return np.sqrt(keys)
        return keys / 2 if self.metric == COSINE else keys


def in_narrowest_type(values: np.ndarray) -> np.ndarray:
    """Return a copy of `values` in the narrowest type that holds them all."""
    with np.errstate(invalid="ignore", over="ignore"):
        for kind in (np.uint8, np.int16, np.float32):
            if kind == values.dtype or all(np.array_equal(part.astype(kind), part) for part in (values[:16], values)):
                return values.astype(kind)
    return values.copy()


def _unit_vectors(values: np.ndarray, n_active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale the rows to length 1, and return their dense terms and the value of their one-hot terms."""
    # Dividing by the largest term first avoids overflow, and makes the multiples of a vector exactly equal.
    largest = np.maximum(np.abs(values).max(axis=1, initial=0), n_active > 0)
    is_zero = largest == 0
    largest[is_zero] = 1
    values = values / largest[:, None]
    lengths = np.sqrt(np.square(values).sum(axis=1) + n_active / largest / largest) + is_zero
    return values / lengths[:, None], np.where(is_zero, 0, 1 / np.maximum(largest, 1) / lengths)


@subroutine
def exact_key(queries: Points, query: int, rows: Points, row: int, metric: int) -> float:
    """Return the key of a query and a training row. Only this decides which rows are nearest."""
    key = _dense_key(queries.matrix, query, rows.matrix, row, metric)
    query_value = queries.one_hot_values[query] if metric == COSINE else 1.0
    row_value = rows.one_hot_values[row] if metric == COSINE else 1.0
    n_shared = n_query_only = n_row_only = 0
    for column in range(rows.active.shape[1]):
        term = queries.active[unsigned(query), column]
        other = rows.active[unsigned(row), column]
        n_shared += term == other and term != NO_TERM
        n_query_only += term != other and term != NO_TERM
        n_row_only += term != other and other != NO_TERM
    key += n_shared * (query_value - row_value) ** 2 + n_query_only * query_value**2 + n_row_only * row_value**2
    # Differences are more precise for small angles. The product makes all right angles tie, and handles zero vectors.
    if metric == COSINE and (key > 1 or query_value == 0 or row_value == 0):
        products = splat(0.0)
        for column in range(0, len(rows.matrix.factors), LANES):
            values = load_values(rows.matrix, row, column)
            products = multiply_add(load_values(queries.matrix, query, column), values, products)
        return 2 - 2 * (reduce_sum(products) + n_shared * query_value * row_value)
    return key


@helper
def _dense_key(queries: RawTerms, query: int, rows: RawTerms, row: int, metric: int) -> float:
    """Up to `LANES` columns are summed in their order, as the leaves of a k-d tree do it for many rows at once."""
    width = len(rows.factors)
    if width <= LANES:
        key = 0.0
        for column in range(width):
            difference = (value_at(queries, query, column) - value_at(rows, row, column)) * rows.factors[column]
            key += abs(difference) if metric == MANHATTAN else difference * difference
        return key
    keys = splat(0.0)
    for column in range(0, width, LANES):
        differences = subtract(load_values(queries, query, column), load_values(rows, row, column))
        keys = add(keys, key_terms(multiply(differences, load(rows.factors, column, width - column)), metric))
    return reduce_sum(keys)


@helper
def key_terms(differences: Any, metric: int) -> Any:
    """Return what each lane's scaled difference adds to a key."""
    return absolute(differences) if metric == MANHATTAN else multiply(differences, differences)


@helper
def clear_list(nearest: np.ndarray) -> None:
    """Empty a list of the nearest rows: float64 (2, k rounded up to LANES), with the keys and then the positions."""
    for i in range(nearest.shape[1]):
        nearest[0, i] = np.inf
        nearest[1, i] = NO_LABEL


@helper
def insert(nearest: np.ndarray, key: float, position: float) -> None:
    """Insert a row into a list, which is sorted by key and then by position. It takes no branch on the data."""
    length = nearest.shape[1]
    carried_keys = splat(key)
    carried_positions = splat(np.float64(position))
    for start in range(0, length, LANES):
        keys = load(nearest, start, LANES)
        positions = load(nearest, length + start, LANES)
        is_later = if_equal(keys, key, if_less(position, positions, 1.0, 0.0), if_less(key, keys, 1.0, 0.0))
        # An entry that comes later than the new row gives way to the entry before it, or else to the new row.
        later_keys = if_less(0.0, is_later, keys, key)
        later_positions = if_less(0.0, is_later, positions, position)
        store_first(nearest, start, LANES, if_less(0.0, is_later, shifted(carried_keys, later_keys), keys))
        new_positions = if_less(0.0, is_later, shifted(carried_positions, later_positions), positions)
        store_first(nearest, length + start, LANES, new_positions)
        carried_keys = later_keys
        carried_positions = later_positions


@helper
def copy_list(nearest: np.ndarray, keys: np.ndarray, positions: np.ndarray) -> None:
    """Copy the first entries of a list into one query's results."""
    for i in range(len(keys)):
        keys[i] = nearest[0, i]
        positions[i] = nearest[1, i]
