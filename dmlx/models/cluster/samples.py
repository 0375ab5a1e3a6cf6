"""Samples of the rows for k-means, each drawn in one pass, and the silhouettes within a sample.

A sample is the rows with the smallest keys. A key is a uniform random number over the row's chance, so no pass has to
total the chances first. A row is then drawn with the probability min(1, chance × the sample's threshold), where the
threshold is the lowest key that was left out (priority sampling: Duffield, Lund and Thorup, 2007).
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dmlx.models.cluster.assignment import Centres, nearest_centres
from dmlx.models.cluster.rows import CentrePanels, KMeansRows, Piece, distances
from dmlx.sampling.streams import uniforms

_SILHOUETTE_BATCH_ROWS = 256


class RowSample(NamedTuple):
    """At most `size` rows, in the table's order. Of rows with equal keys, only the first is kept."""

    size: int
    keys: np.ndarray
    numbers: np.ndarray  # where each row is in the table
    rows: KMeansRows


def lowest_keys(
    pieces: Sequence[Piece], keys_by_piece: Iterable[np.ndarray], size: int, limit: float = np.inf
) -> RowSample:
    """Return the `size` rows with the lowest keys below `limit`. No other row is copied."""
    keys = np.empty(0)
    owners = positions = np.empty(0, np.int64)
    for index, piece_keys in enumerate(keys_by_piece):
        new = _candidates(piece_keys, keys.max() if len(keys) == size else limit, size)
        keys = np.concatenate([keys, piece_keys[new]])
        kept = _lowest(keys, size)
        keys = keys[kept]
        owners = np.concatenate([owners, np.full(len(new), index)])[kept]
        positions = np.concatenate([positions, new])[kept]
    chosen = list(zip(pieces, np.split(positions, np.searchsorted(owners, range(1, len(pieces)))), strict=True))
    numbers = np.concatenate([piece.start + piece.offsets(own) for piece, own in chosen])
    return RowSample(size, keys, numbers, KMeansRows.join([piece.rows.take(own) for piece, own in chosen]))


def _candidates(keys: np.ndarray, limit: float, size: int) -> np.ndarray:
    """Return the positions of keys below `limit`, among which are the `size` lowest distinct ones."""
    if limit == np.inf and len(keys) > 8 * size:
        lowest = np.unique(keys[: len(keys) // 4])  # a quarter is quicker to sort, and bounds the whole
        limit = lowest[size] if len(lowest) > size else limit
    return np.flatnonzero(keys < limit)


def _lowest(keys: np.ndarray, size: int) -> np.ndarray:
    """Return the rising positions of the `size` lowest distinct keys."""
    ordered = np.sort(keys)
    if (ordered[1 : size + 1] == ordered[:-1][:size]).any():
        return np.sort(np.unique(keys, return_index=True)[1][:size])
    return np.flatnonzero(keys < (ordered[size] if len(keys) > size else np.inf))


def draw_rows(pieces: Sequence[Piece], chances: Iterable[np.ndarray], size: int, key: int) -> RowSample:
    """Return some pieces' part of a draw of `size` rows without replacement."""
    return lowest_keys(pieces, (_random_keys(*pair, key) for pair in zip(pieces, chances, strict=True)), size)


def _random_keys(piece: Piece, chances: np.ndarray | None, key: int) -> np.ndarray:
    length = piece.rows.n_rows if piece.kept is None else int(piece.kept.max(initial=-1)) + 1
    keys = uniforms(key, piece.start, piece.start + length)
    if piece.kept is not None:
        keys = keys[piece.kept]
    if chances is not None:
        with np.errstate(divide="ignore", over="ignore"):
            keys /= chances
    return keys


def draw_uniformly(pieces: Sequence[Piece], size: int, key: int, n_rows: int) -> RowSample:
    """Return `draw_rows` with equal chances, from a table of at least `n_rows` rows of positive weight.

    Keys that are too high to be among the whole table's lowest are left out, so a shard sends only its share of the
    sample. The chance that this leaves the sample short is below 1e-12.
    """
    share = (size + 8 * math.sqrt(size) + 32) / max(1, n_rows)
    keys = (_random_keys(piece, None, key) for piece in pieces)
    return lowest_keys(pieces, keys, size, share if share < 1 else np.inf)


def merge_samples(first: RowSample, second: RowSample) -> RowSample:
    """Return the sample of two sets of rows together. Their order does not matter."""
    numbers = np.concatenate([first.numbers, second.numbers])
    keys = np.concatenate([first.keys, second.keys])
    order = np.argsort(numbers, kind="stable")
    kept = order[_lowest(keys[order], first.size)]
    return RowSample(first.size, keys[kept], numbers[kept], KMeansRows.join([first.rows, second.rows]).take(kept))


class SampleAndDistinctRows(NamedTuple):
    """What the first pass of a fit collects: a uniform sample, and distinct rows until there are `k` of them."""

    sample: RowSample
    distinct: set[bytes]
    k: int

    @classmethod
    def of(cls, pieces: Sequence[Piece], k: int, sample_size: int, key: int, n_rows: int) -> "SampleAndDistinctRows":
        distinct: set[bytes] = set()
        for piece in pieces:
            start = 0
            while start < piece.rows.n_rows and len(distinct) < k:  # the first few rows nearly always suffice
                rows = piece.rows.take(slice(start, 2 * start + k))
                values = np.hstack([rows.dense_terms() + 0.0, rows.active])  # adding zero turns -0.0 into 0.0
                distinct.update(np.unique(np.ascontiguousarray(values).view(f"V{8 * values.shape[1]}"))[:k].tolist())
                start += rows.n_rows
        return cls(draw_uniformly(pieces, sample_size, key, n_rows), distinct, k)

    def merge(self, other: "SampleAndDistinctRows") -> "SampleAndDistinctRows":
        distinct = self.distinct if len(self.distinct) >= self.k else self.distinct | other.distinct
        return SampleAndDistinctRows(merge_samples(self.sample, other.sample), distinct, self.k)


def silhouettes(sample: KMeansRows, centres: np.ndarray) -> np.ndarray:
    """Return (b − a) / max(a, b) for each row. The cost is the square of the sample's size.

    a is the row's mean distance to the rest of its cluster, and b is the least such mean for another cluster. A row
    that is alone in its cluster gets 0. If the whole sample is in one cluster, every row gets NaN.
    """
    n_dense = sample.values.shape[1]
    labels, _ = nearest_centres(sample, Centres.of(centres, n_dense, sample.active.shape[1]))
    labels = np.unique(labels, return_inverse=True)[1]
    if not labels.any():
        return np.full(len(labels), np.nan)
    positions = np.arange(len(labels))
    members = np.zeros((len(labels), labels.max() + 1))
    members[positions, labels] = sample.all_weights
    distance_sums = []
    for batch in np.split(positions, positions[_SILHOUETTE_BATCH_ROWS::_SILHOUETTE_BATCH_ROWS]):
        panels = CentrePanels.of(sample.take(batch).as_centres(centres.shape[1]), n_dense)
        distance_sums.append(distances(sample, panels).T @ members)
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
    return float(np.average(silhouettes(sample, centres), weights=sample.all_weights))
