"""Brute-force search for the exact nearest neighbours of some queries, within one part of the training rows.

Tile by tile, a float32 matrix product gives a lower bound on every distance, with an allowance for rounding. A row that
its bound does not rule out is measured in float64, from differences, and only that measure decides. So BLAS sets the
speed, at 2 × columns operations a pair, and cannot change the answer.

Ordered columns are kept unscaled, and are scaled only after two values have been subtracted. So an offset costs no
precision, and rows that are equally far apart tie exactly. A categorical column acts as one-hot, but stays a code.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.encoding import NO_TERM, Encoding, Terms
from dmlx.jit import kernel, reordering_helper
from dmlx.models.neighbors.top_k import empty_top_k, insert_sorted
from dmlx.models.parts import Part
from dmlx.sampling.streams import permutation

METRICS = ("euclidean", "manhattan", "cosine")
EUCLIDEAN, MANHATTAN, COSINE = range(3)

# Beyond these sizes, float32 products may overflow or vanish.
LARGEST_ROUGH = 1e30
SMALLEST_ROUGH = 1e-30

_TILE_QUERIES = 512
_TILE_ROWS = 1024
_CHUNK_ROWS = 128  # one vectorised test can rule out this many rows of a tile


class Points(NamedTuple):
    """Rows, prepared for comparison.

    For any two points, ``bound_terms[a] + bound_terms[b] - 2 × (their rough product)`` is at most their exact key.
    """

    exact: np.ndarray  # float64 (rows, ordered columns); for the cosine, part of a vector of length 1
    active: np.ndarray  # int32 (categorical columns, rows)
    one_hot_values: np.ndarray  # float64 (rows,): 1, or less after scaling a row for the cosine
    rough: np.ndarray  # float32 (rows, ordered columns), centred and scaled
    bound_terms: np.ndarray  # float32 (rows,)


@dataclass(frozen=True)
class MetricSpace:
    """Points are ranked by a key: the Manhattan distance, the squared Euclidean one, or twice the cosine distance."""

    encoding: Encoding
    metric: int
    is_standardized: bool

    @property
    def factors(self) -> np.ndarray:
        """The factors that the differences between `Points.exact` are multiplied by."""
        return np.ones_like(self.encoding.scales) if self.metric == COSINE else 1 / self.encoding.scales

    def terms(self, rows: pa.Table) -> Terms:
        """Return the raw values in the narrowest type that holds them all, with the mean for missing ones."""
        values = self.encoding.values(rows)
        if not np.isfinite(values).all():
            if np.isinf(values).any():
                self.encoding(rows)  # raises the error that names the column
            values = np.where(np.isnan(values), self.encoding.centres[:, None], values)
        return Terms(np.ascontiguousarray(_in_narrowest_type(values).T), self.encoding.active(rows))

    def points(self, terms: Terms) -> Points:
        """Prepare the result of `terms` for comparison."""
        exact = terms.dense.astype(np.float64)
        one_hot_values = np.ones(len(terms.dense))
        n_active = (terms.active != NO_TERM).sum(axis=1)
        # Twice the worst rounding error of a float32 product, as a share of the two points' sizes.
        slack = (exact.shape[1] + terms.active.shape[1] + 16) * 2.0**-23
        if self.metric == COSINE:
            exact, one_hot_values = _unit_vectors(self._scaled(exact) if self.is_standardized else exact, n_active)
            rough = exact.astype(np.float32)
            bound_terms = np.full(len(exact), 1 - slack)
        else:
            rough = self._scaled(exact).astype(np.float32)
            is_squared = self.metric == EUCLIDEAN
            sizes = n_active + (np.einsum("ij,ij->i", rough, rough) if is_squared else np.abs(rough).sum(axis=1))
            bound_terms = (sizes if is_squared else n_active) - slack * sizes - SMALLEST_ROUGH
            bound_terms[~(sizes < LARGEST_ROUGH)] = -np.inf
        return Points(
            exact, np.ascontiguousarray(terms.active.T), one_hot_values, rough, bound_terms.astype(np.float32)
        )

    def distances(self, keys: np.ndarray) -> np.ndarray:
        """Convert keys to distances."""
        if self.metric == EUCLIDEAN:
            return np.sqrt(keys)
        return keys / 2 if self.metric == COSINE else keys

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        scaled = values - self.encoding.centres
        scaled *= 1 / self.encoding.scales
        return scaled


def _in_narrowest_type(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        for kind in (np.uint8, np.int16, np.float32):
            if all(np.array_equal(part.astype(kind), part) for part in (values[:, :16], values)):
                return values.astype(kind)
    return values


def _unit_vectors(values: np.ndarray, n_active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale the rows to length 1, and return their dense terms and the value of their one-hot terms."""
    # Dividing by the largest term first avoids overflow, and makes the multiples of a vector exactly equal.
    largest = np.maximum(np.abs(values).max(axis=1, initial=0), n_active > 0)
    is_zero = largest == 0
    largest[is_zero] = 1
    values = values / largest[:, None]
    lengths = np.sqrt(np.square(values).sum(axis=1) + n_active / largest / largest) + is_zero
    return values / lengths[:, None], np.where(is_zero, 0, 1 / np.maximum(largest, 1) / lengths)


class TrainingPart(NamedTuple):
    """One part of the training rows."""

    dense: np.ndarray  # see `MetricSpace.terms`
    active: np.ndarray
    numbers: np.ndarray  # int64 (rows,), rising: where each row is in the training table
    targets: np.ndarray  # (rows,) class codes or values, or empty if there are none
    weights: np.ndarray  # float64 (rows,), or empty if there are none


class NeighborLists(NamedTuple):
    """Arrays of shape (queries, k), nearest first. Where there were fewer than k rows, the key is infinite."""

    keys: np.ndarray
    numbers: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def search_part(part: Part, queries: Terms, space: MetricSpace, k: int) -> NeighborLists:
    """Return each query's `k` nearest rows within one `TrainingPart`."""
    training = TrainingPart(*part)
    n_queries = len(queries.dense)
    n_rows = len(training.numbers)
    expected_shapes = (n_rows, queries.dense.shape[1]), (n_rows, queries.active.shape[1])
    if (training.dense.shape, training.active.shape) != expected_shapes:
        raise ValueError("The model's rows do not have the model's columns.")
    keys, positions = empty_top_k(n_queries, k)
    # The rows are shuffled. In sorted data, nearly every row would be nearer than the last, and have to be measured.
    order = permutation(0, np.arange(n_rows), n_rows)
    factors = space.factors
    scratch = np.empty(_TILE_QUERIES * _TILE_ROWS, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        batches = [slice(start, start + _TILE_QUERIES) for start in range(0, n_queries, _TILE_QUERIES)]
        batch_points = [space.points(Terms(queries.dense[batch], queries.active[batch])) for batch in batches]
        for start in range(0, n_rows, _TILE_ROWS):
            chosen = order[start : start + _TILE_ROWS]
            tile = space.points(Terms(training.dense[chosen], training.active[chosen]))
            for batch, points in zip(batches, batch_points, strict=True):
                products = _rough_products(points, tile, space.metric, scratch)
                _update_top_k(points, tile, chosen, factors, space.metric, products, keys[batch], positions[batch])
    by_row = training.numbers, training.targets, training.weights
    return NeighborLists(keys, *(values[positions] if len(values) else np.ones_like(positions) for values in by_row))


def merge_neighbors(earlier: NeighborLists, later: NeighborLists) -> NeighborLists:
    """Return the nearest among the lists of two parts. The sort is stable, so ties go to the earlier rows."""
    both = [np.hstack(pair) for pair in zip(earlier, later, strict=True)]
    order = np.argsort(both[0], axis=1, kind="stable")[:, : earlier.keys.shape[1]]
    return NeighborLists(*(np.take_along_axis(values, order, axis=1) for values in both))


def _rough_products(queries: Points, tile: Points, metric: int, scratch: np.ndarray) -> np.ndarray:
    products = scratch[: len(queries.rough) * len(tile.rough)].reshape(len(queries.rough), -1)
    if metric == MANHATTAN:
        _manhattan_products(queries.rough, tile.rough.T, products)
        return products
    return np.matmul(queries.rough, tile.rough.T, out=products)


@kernel(writes=("products",))
def _manhattan_products(queries: np.ndarray, columns: np.ndarray, products: np.ndarray) -> None:
    """Fill `products` with minus half the distances, which stand in for the products in the bound."""
    for query in range(len(queries)):
        query_products = products[query]
        query_products[:] = 0
        for column in range(len(columns)):
            value = queries[query, column]
            others = columns[column]
            for row in range(len(query_products)):
                query_products[row] -= np.float32(0.5) * abs(value - others[row])


@kernel(writes=("products", "keys", "positions"), reorder_sums=True)
def _update_top_k(
    queries: Points,
    tile: Points,
    tile_positions: np.ndarray,
    factors: np.ndarray,
    metric: int,
    products: np.ndarray,
    keys: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Measure the rows of a tile that their bounds do not rule out, and insert them into the queries' lists."""
    for query in range(len(products)):
        _add_shared_categories(queries, query, tile, products[query])
        limit = np.float32(keys[query, -1] - queries.bound_terms[query])
        for start in range(0, len(tile_positions), _CHUNK_ROWS):
            bound_terms = tile.bound_terms[start : start + _CHUNK_ROWS]
            chunk_products = products[query, start : start + _CHUNK_ROWS]
            if _all_beyond(bound_terms, chunk_products, limit):
                continue
            for i in range(len(chunk_products)):
                # The test is negated so that a bound that is NaN rules nothing out.
                if not bound_terms[i] - np.float32(2) * chunk_products[i] > limit:
                    key = _exact_key(queries, query, tile, start + i, factors, metric)
                    insert_sorted(keys[query], positions[query], key, tile_positions[start + i])
                    limit = np.float32(keys[query, -1] - queries.bound_terms[query])


@reordering_helper
def _all_beyond(bound_terms: np.ndarray, products: np.ndarray, limit: float) -> bool:
    beyond = True
    for i in range(len(products)):
        beyond &= bound_terms[i] - np.float32(2) * products[i] > limit
    return beyond


@reordering_helper
def _add_shared_categories(queries: Points, query: int, tile: Points, products: np.ndarray) -> None:
    """Add the one-hot terms' part to one query's products."""
    for column in range(len(tile.active)):
        term = queries.active[column, query]
        others = tile.active[column]
        query_value = queries.one_hot_values[query]
        if term != NO_TERM:
            for row in range(len(products)):
                products[row] += np.float32(query_value * tile.one_hot_values[row] * (others[row] == term))


@reordering_helper
def _exact_key(queries: Points, query: int, tile: Points, row: int, factors: np.ndarray, metric: int) -> float:
    first = queries.exact[query]
    second = tile.exact[row]
    query_value = queries.one_hot_values[query]
    row_value = tile.one_hot_values[row]
    key = 0.0
    product = 0.0
    for column in range(len(factors)):
        difference = (first[column] - second[column]) * factors[column]
        key += abs(difference) if metric == MANHATTAN else difference * difference
        product += first[column] * second[column]
    n_shared = n_query_only = n_row_only = 0
    for column in range(len(tile.active)):
        term = queries.active[column, query]
        other = tile.active[column, row]
        n_shared += term == other and term != NO_TERM
        n_query_only += term != other and term != NO_TERM
        n_row_only += term != other and other != NO_TERM
    key += n_shared * (query_value - row_value) ** 2 + n_query_only * query_value**2 + n_row_only * row_value**2
    # Differences are more precise for small angles. The product makes all right angles tie, and handles zero vectors.
    if metric == COSINE and (key > 1 or query_value == 0 or row_value == 0):
        return 2 - 2 * (product + n_shared * query_value * row_value)
    return key
