"""Picking the rows with the smallest keys, in one pass.

With keys of Exp(1) / chance, that is a draw without replacement in proportion to `chance`, and needs no total first.
"""

from typing import NamedTuple

import numpy as np

from dmlx.models.cluster.assignment import Rows, nearest, squared_distances
from dmlx.sampling.streams import uniforms


class Picked(NamedTuple):
    """At most `n` rows, by rising key. Of rows with equal keys, only one is kept."""

    n: int
    keys: np.ndarray
    rows: Rows


def pick(rows: Rows, keys: np.ndarray, n: int) -> Picked:
    """A row whose key is infinite is never picked."""
    lowest, places = np.unique(keys, return_index=True)
    places = places[:n][np.isfinite(lowest[:n])]
    return Picked(n, keys[places], rows.take(places))


def draw(rows: Rows, chances: np.ndarray | float, n: int, key: int) -> Picked:
    if not len(rows.numbers):
        return Picked(n, np.empty(0), rows)
    first = int(rows.numbers[0])
    with np.errstate(divide="ignore", over="ignore"):
        keys = -np.log(uniforms(key, first, int(rows.numbers[-1]) + 1)[rows.numbers - first]) / chances
    places = np.argpartition(keys, min(n, len(keys)) - 1)[:n]
    return pick(rows.take(places), keys[places], n)


def merge_picked(earlier: Picked, later: Picked) -> Picked:
    rows = Rows(*map(np.concatenate, zip(earlier.rows, later.rows, strict=True)))
    return pick(rows, np.concatenate([earlier.keys, later.keys]), earlier.n)


def merge_each(earlier: list[Picked], later: list[Picked]) -> list[Picked]:
    return list(map(merge_picked, earlier, later))


_ROWS_AT_ONCE = 256


def silhouettes(sample: Rows, centres: np.ndarray) -> np.ndarray:
    """A value for each row: 0 if it is alone in its cluster, and NaN if the whole sample is in one."""
    labels = np.unique(nearest(sample, centres)[0], return_inverse=True)[1]
    places = np.arange(len(labels))
    if not labels.any():
        return np.full(len(labels), np.nan)
    members = np.zeros((len(labels), labels.max() + 1))
    members[places, labels] = sample.weights
    bands = [sample.take(band) for band in np.split(places, places[_ROWS_AT_ONCE::_ROWS_AT_ONCE])]
    sums = np.vstack([np.sqrt(squared_distances(sample, b.as_centres(centres.shape[1]))).T @ members for b in bands])
    # The weight of the other rows in each cluster. Subtracting a huge weight from the total would leave nothing of it.
    weights = np.zeros(members.shape)
    weights[1:] += np.cumsum(members[:-1], axis=0)
    weights[:-1] += np.cumsum(members[:0:-1], axis=0)[::-1]
    with np.errstate(invalid="ignore", divide="ignore"):
        means = sums / weights
        within = means[places, labels]
        means[places, labels] = np.inf
        between = means.min(axis=1)
        values = (between - within) / np.maximum(between, within)
    return np.where(np.isfinite(values) & (weights[places, labels] > 0), values, 0.0)


def mean_silhouette(sample: Rows, centres: np.ndarray) -> float:
    return float(np.average(silhouettes(sample, centres), weights=sample.weights))
