"""The exact nearest neighbours of some queries within one part of the training rows.

Tile by tile, a float32 matrix product gives a lower bound on every distance, rounding included. Only a row whose bound
does not rule it out is measured, in float64 and from differences, and only that measure decides. So BLAS sets the
speed, at 2 × columns operations a pair, and has no say in the answer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.encoding import NO_TERM, Encoding, Terms
from dmlx.jit import kernel, reordering_helper
from dmlx.models.neighbors.top_k import empty_shortlists, offer
from dmlx.models.parts import Part
from dmlx.sampling.streams import permutation

METRICS = ("euclidean", "manhattan", "cosine")
EUCLIDEAN, MANHATTAN, COSINE = range(3)

# Beyond these sizes, float32 products may overflow or vanish.
LARGEST_ROUGH, SMALLEST_ROUGH = 1e30, 1e-30


class Points(NamedTuple):
    """For any two points, ``floors[a] + floors[b] - 2 × (their rough product)`` is at most their exact key."""

    exact: np.ndarray  # float64 (rows, ordered columns); for the cosine, part of a vector of length 1
    active: np.ndarray  # int32 (categorical columns, rows)
    heights: np.ndarray  # float64 (rows,): the value of a row's active terms; 0 if it has no direction
    rough: np.ndarray  # float32 (rows, ordered columns), centred and scaled
    floors: np.ndarray  # float32 (rows,)


@dataclass(frozen=True)
class Space:
    """Points are ranked by a key: the Manhattan distance, the squared Euclidean one, or twice the cosine distance."""

    encoding: Encoding
    metric: int
    is_standardized: bool

    @property
    def factors(self) -> np.ndarray:
        """What the differences between `Points.exact` are multiplied by."""
        return np.ones_like(self.encoding.scales) if self.metric == COSINE else 1 / self.encoding.scales

    def terms(self, rows: pa.Table) -> Terms:
        """Raw values in the narrowest type that holds them all, with the mean for missing ones."""
        values = self.encoding.values(rows)
        if not np.isfinite(values).all():
            if np.isinf(values).any():
                self.encoding(rows)  # raises the error that names the column
            values = np.where(np.isnan(values), self.encoding.centres[:, None], values)
        return Terms(np.ascontiguousarray(_narrowed(values).T), self.encoding.active(rows))

    def points(self, terms: Terms) -> Points:
        exact, heights = terms.dense.astype(np.float64), np.ones(len(terms.dense))
        n_active = (terms.active != NO_TERM).sum(axis=1)
        # Twice the worst rounding error of a float32 product, as a share of the two points' sizes.
        slack = (exact.shape[1] + terms.active.shape[1] + 16) * 2.0**-23
        if self.metric == COSINE:
            exact, heights = _unit_vectors(self._scaled(exact) if self.is_standardized else exact, n_active)
            rough, floors = exact.astype(np.float32), np.full(len(exact), 1 - slack)
        else:
            rough = self._scaled(exact).astype(np.float32)
            is_squared = self.metric == EUCLIDEAN
            sizes = n_active + (np.einsum("ij,ij->i", rough, rough) if is_squared else np.abs(rough).sum(axis=1))
            floors = (sizes if is_squared else n_active) - slack * sizes - SMALLEST_ROUGH
            floors[~(sizes < LARGEST_ROUGH)] = -np.inf
        return Points(exact, np.ascontiguousarray(terms.active.T), heights, rough, floors.astype(np.float32))

    def distances(self, keys: np.ndarray) -> np.ndarray:
        return np.sqrt(keys) if self.metric == EUCLIDEAN else keys / 2 if self.metric == COSINE else keys

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        scaled = values - self.encoding.centres
        scaled *= 1 / self.encoding.scales
        return scaled


def _narrowed(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        for kind in (np.uint8, np.int16, np.float32):
            if all(np.array_equal(part.astype(kind), part) for part in (values[:, :16], values)):
                return values.astype(kind)
    return values


def _unit_vectors(values: np.ndarray, n_active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(dense terms, heights). Dividing by the largest term first avoids overflow, and makes multiples equal."""
    largest = np.maximum(np.abs(values).max(axis=1, initial=0), n_active > 0)
    is_zero = largest == 0
    largest[is_zero] = 1
    values = values / largest[:, None]
    lengths = np.sqrt(np.square(values).sum(axis=1) + n_active / largest / largest) + is_zero
    return values / lengths[:, None], np.where(is_zero, 0, 1 / np.maximum(largest, 1) / lengths)


_TILE_QUERIES, _TILE_ROWS, _STRETCH = 512, 1024, 128


class Reference(NamedTuple):
    """One part of the training rows."""

    dense: np.ndarray  # see `Space.terms`
    active: np.ndarray
    numbers: np.ndarray  # int64 (rows,), rising: where each row is in the training table
    targets: np.ndarray  # (rows,) class codes or values, or empty if there are none
    weights: np.ndarray  # float64 (rows,), or empty if there are none


class Found(NamedTuple):
    """Arrays of (queries, k), nearest first. Where there were fewer than k rows, the key is infinite."""

    keys: np.ndarray
    numbers: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def search(part: Part, terms: Terms, space: Space, k: int) -> Found:
    reference = Reference(*part)
    n_queries, n_rows = len(terms.dense), len(reference.numbers)
    if (reference.dense.shape, reference.active.shape) != tuple((n_rows, own.shape[1]) for own in terms):
        raise ValueError("The model's rows do not have the model's columns.")
    keys, places = empty_shortlists(n_queries, k)
    # In sorted data, nearly every row would be nearer than the one before it, and would have to be measured.
    order, factors = permutation(0, np.arange(n_rows), n_rows), space.factors
    scratch = np.empty(_TILE_QUERIES * _TILE_ROWS, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        bands = [slice(start, start + _TILE_QUERIES) for start in range(0, n_queries, _TILE_QUERIES)]
        all_queries = [space.points(Terms(terms.dense[band], terms.active[band])) for band in bands]
        for start in range(0, n_rows, _TILE_ROWS):
            chosen = order[start : start + _TILE_ROWS]
            tile = space.points(Terms(reference.dense[chosen], reference.active[chosen]))
            for band, queries in zip(bands, all_queries, strict=True):
                products = _rough_products(queries, tile, space.metric, scratch)
                _shortlist(queries, tile, chosen, factors, space.metric, products, keys[band], places[band])
    return Found(keys, *(own[places] if len(own) else np.ones_like(places) for own in reference[2:]))


def merge_found(earlier: Found, later: Found) -> Found:
    """The sort is stable, so ties go to the earlier rows."""
    both = [np.hstack(pair) for pair in zip(earlier, later, strict=True)]
    order = np.argsort(both[0], axis=1, kind="stable")[:, : earlier.keys.shape[1]]
    return Found(*(np.take_along_axis(values, order, axis=1) for values in both))


def _rough_products(queries: Points, tile: Points, metric: int, scratch: np.ndarray) -> np.ndarray:
    products = scratch[: len(queries.rough) * len(tile.rough)].reshape(len(queries.rough), -1)
    if metric == MANHATTAN:
        _manhattan_products(queries.rough, tile.rough.T, products)
        return products
    return np.matmul(queries.rough, tile.rough.T, out=products)


@kernel(writes=("products",))
def _manhattan_products(queries: np.ndarray, columns: np.ndarray, products: np.ndarray) -> None:
    """Minus half the distance, which is what stands in for a product in the bound."""
    for query in range(len(queries)):
        own = products[query]
        own[:] = 0
        for column in range(len(columns)):
            value, others = queries[query, column], columns[column]
            for row in range(len(own)):
                own[row] -= np.float32(0.5) * abs(value - others[row])


@kernel(writes=("products", "keys", "places"), reorder_sums=True)
def _shortlist(
    queries: Points,
    tile: Points,
    tile_places: np.ndarray,
    factors: np.ndarray,
    metric: int,
    products: np.ndarray,
    keys: np.ndarray,
    places: np.ndarray,
) -> None:
    for query in range(len(products)):
        _add_shared_categories(queries, query, tile, products[query])
        room = np.float32(keys[query, -1] - queries.floors[query])
        for start in range(0, len(tile_places), _STRETCH):
            floors, own = tile.floors[start : start + _STRETCH], products[query, start : start + _STRETCH]
            if _all_beyond(floors, own, room):
                continue
            for at in range(len(own)):
                if not floors[at] - np.float32(2) * own[at] > room:  # a bound that is NaN rules nothing out
                    key = _exact_key(queries, query, tile, start + at, factors, metric)
                    offer(keys[query], places[query], key, tile_places[start + at])
                    room = np.float32(keys[query, -1] - queries.floors[query])


@reordering_helper
def _all_beyond(floors: np.ndarray, products: np.ndarray, room: float) -> bool:
    beyond = True
    for at in range(len(products)):
        beyond &= floors[at] - np.float32(2) * products[at] > room
    return beyond


@reordering_helper
def _add_shared_categories(queries: Points, query: int, tile: Points, products: np.ndarray) -> None:
    for column in range(len(tile.active)):
        term, others, height = queries.active[column, query], tile.active[column], queries.heights[query]
        if term != NO_TERM:
            for row in range(len(products)):
                products[row] += np.float32(height * tile.heights[row] * (others[row] == term))


@reordering_helper
def _exact_key(queries: Points, query: int, tile: Points, row: int, factors: np.ndarray, metric: int) -> float:
    first, second, height, other_height = (
        queries.exact[query],
        tile.exact[row],
        queries.heights[query],
        tile.heights[row],
    )
    key, product = 0.0, 0.0
    for column in range(len(factors)):
        difference = (first[column] - second[column]) * factors[column]
        key += abs(difference) if metric == MANHATTAN else difference * difference
        product += first[column] * second[column]
    n_shared, n_own, n_other = 0, 0, 0
    for column in range(len(tile.active)):
        term, other = queries.active[column, query], tile.active[column, row]
        n_shared += term == other and term != NO_TERM
        n_own += term != other and term != NO_TERM
        n_other += term != other and other != NO_TERM
    key += n_shared * (height - other_height) ** 2 + n_own * height**2 + n_other * other_height**2
    # Differences are the more precise for small angles. Products make all right angles tie, and suit zero vectors.
    if metric == COSINE and (key > 1 or height == 0 or other_height == 0):
        return 2 - 2 * (product + n_shared * height * other_height)
    return key
