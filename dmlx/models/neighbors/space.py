"""Rows as points, for exact neighbours.

Ordered columns are kept as they came, and are scaled only after two values have been subtracted. So an offset costs no
precision, and rows that are equally far apart tie exactly. A categorical column is one-hot, and stays a code.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.data.encoding import NO_TERM, Encoding, Terms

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
