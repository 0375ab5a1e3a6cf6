"""Samples of the rows for k-means, each drawn in one pass, and the silhouettes within a sample.

A sample is the rows with the smallest keys. With keys of Exp(1) / chance, that is a draw without replacement in
proportion to the chances, and it needs no pass to total them first.
"""

from typing import NamedTuple

import numpy as np

from dmlx.models.cluster.assignment import KMeansRows, nearest_centres, squared_distances
from dmlx.sampling.streams import uniforms

_SILHOUETTE_BATCH_ROWS = 256


class RowSample(NamedTuple):
    """At most `size` rows, by rising key. Of rows with equal keys, only one is kept."""

    size: int
    keys: np.ndarray
    rows: KMeansRows


def lowest_keys(rows: KMeansRows, keys: np.ndarray, size: int) -> RowSample:
    """Return the `size` rows with the lowest finite keys."""
    lowest, positions = np.unique(keys, return_index=True)
    positions = positions[:size][np.isfinite(lowest[:size])]
    return RowSample(size, keys[positions], rows.take(positions))


def draw_rows(rows: KMeansRows, chances: np.ndarray | float, size: int, key: int) -> RowSample:
    """Return one block's part of a draw of `size` rows without replacement, in proportion to `chances`."""
    if not len(rows.numbers):
        return RowSample(size, np.empty(0), rows)
    first = int(rows.numbers[0])
    draws = uniforms(key, first, int(rows.numbers[-1]) + 1)[rows.numbers - first]
    with np.errstate(divide="ignore", over="ignore"):
        keys = -np.log(draws) / chances
    positions = np.argpartition(keys, min(size, len(keys)) - 1)[:size]
    return lowest_keys(rows.take(positions), keys[positions], size)


def merge_samples(earlier: RowSample, later: RowSample) -> RowSample:
    """Return the sample of two ranges of rows together."""
    return lowest_keys(earlier.rows.append(later.rows), np.concatenate([earlier.keys, later.keys]), earlier.size)


class SampleAndDistinctRows(NamedTuple):
    """What the first pass of a fit collects: a uniform sample, and distinct rows until there are `k` of them."""

    sample: RowSample
    distinct: np.ndarray
    k: int

    @classmethod
    def of(cls, rows: KMeansRows, k: int, sample_size: int, key: int) -> "SampleAndDistinctRows":
        # The first few rows nearly always hold k distinct ones.
        for stop in (2 * k, 64 * k, len(rows.dense)):
            distinct = _distinct_rows(np.hstack([rows.dense[:stop], rows.active[:stop]]), k)
            if len(distinct) == k:
                break
        return cls(draw_rows(rows, 1.0, sample_size, key), distinct, k)

    def merge(self, later: "SampleAndDistinctRows") -> "SampleAndDistinctRows":
        distinct = _distinct_rows(np.vstack([self.distinct, later.distinct]), self.k)
        return SampleAndDistinctRows(merge_samples(self.sample, later.sample), distinct, self.k)


def _distinct_rows(values: np.ndarray, limit: int) -> np.ndarray:
    as_bytes = np.ascontiguousarray(values + 0.0).view(f"V{8 * values.shape[1]}")  # adding zero turns -0.0 into 0.0
    return values[np.unique(as_bytes, return_index=True)[1][:limit]]


def silhouettes(sample: KMeansRows, centres: np.ndarray) -> np.ndarray:
    """Return (b − a) / max(a, b) for each row. The cost is the square of the sample's size.

    a is the row's mean distance to the rest of its cluster, and b is the least such mean for another cluster. A row
    that is alone in its cluster gets 0. If the whole sample is in one cluster, every row gets NaN.
    """
    labels = np.unique(nearest_centres(sample, centres)[0], return_inverse=True)[1]
    if not labels.any():
        return np.full(len(labels), np.nan)
    positions = np.arange(len(labels))
    members = np.zeros((len(labels), labels.max() + 1))
    members[positions, labels] = sample.weights
    distance_sums = []
    for batch in np.split(positions, positions[_SILHOUETTE_BATCH_ROWS::_SILHOUETTE_BATCH_ROWS]):
        distances = np.sqrt(squared_distances(sample, sample.take(batch).as_centres(centres.shape[1])))
        distance_sums.append(distances.T @ members)
    # The other rows' weight in each cluster is summed from both ends, since total − a huge weight would round to 0.
    weights = np.zeros(members.shape)
    weights[1:] += np.cumsum(members[:-1], axis=0)
    weights[:-1] += np.cumsum(members[:0:-1], axis=0)[::-1]
    with np.errstate(invalid="ignore", divide="ignore"):
        means = np.vstack(distance_sums) / weights
        within = means[positions, labels]
        means[positions, labels] = np.inf
        between = means.min(axis=1)
        values = (between - within) / np.maximum(between, within)
    return np.where(np.isfinite(values) & (weights[positions, labels] > 0), values, 0.0)


def mean_silhouette(sample: KMeansRows, centres: np.ndarray) -> float:
    """Return the weighted mean of `silhouettes`."""
    return float(np.average(silhouettes(sample, centres), weights=sample.weights))
