"""Silhouettes within a sample of rows: (b − a) / max(a, b), where a is a row's mean distance to the rest of its cluster
and b the least such mean for another cluster. The cost is the square of the sample's size.
"""

import numpy as np

from dmlx.models.cluster.assignment import Rows, nearest, squared_distances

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
