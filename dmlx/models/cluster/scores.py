"""The scores of a k-means model: the silhouettes of its fit, and the inertia and silhouettes of other rows."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.encoding import Encoding
from dmlx.data.plan import Block
from dmlx.models.cluster.assignment import Centres, label_squares, nearest_centres
from dmlx.models.cluster.caching import as_piece
from dmlx.models.cluster.lloyd import Clustering
from dmlx.models.cluster.rows import KMeansRows, Piece
from dmlx.models.cluster.samples import RowSample, draw_uniformly, mean_silhouette

UNIT_COLUMNS = ("square", "weight", "silhouette", "sampled")


class FitScores:
    """A fit's sample, and its best start for each number of clusters, from which the silhouettes are computed."""

    def __init__(self, sample: KMeansRows, best: dict[int, Clustering], n_clusters: int) -> None:
        self._sample = sample
        self._best = best
        self._n_clusters = n_clusters

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The estimator's attributes that need the silhouettes, by name."""
        with engine.single_threaded_blas():
            scores = {k: mean_silhouette(self._sample, start.centres) for k, start in self._best.items()}
        elbow = np.array([(k, start.inertia, scores[k]) for k, start in self._best.items()])
        return {"silhouette_": scores[self._n_clusters], "elbow_scores_": elbow}


def scored_piece(block: Block, encoding: Encoding, weight: str | None) -> Piece:
    """Return a block's encoded rows, which no profile has checked for infinity."""
    piece = as_piece(block, encoding, weight)
    encoding.refuse_infinity(piece.rows.is_infinite)
    return piece


def sample_piece(piece: Piece, size: int, key: int) -> RowSample:
    """Return one piece's part of the sample for silhouettes."""
    return draw_uniformly([piece], size, key, n_rows=0)  # no pass has counted the rows of positive weight


def _weighted_squares(rows: KMeansRows, centres: Centres) -> np.ndarray:
    return rows.all_weights * label_squares(rows, centres, nearest_centres(rows, centres)[0])


def piece_inertia(piece: Piece, centres: Centres) -> float:
    """Return the weighted sum of the rows' squared distances to their nearest centres."""
    return float(_weighted_squares(piece.rows, centres).sum())


def row_scores(piece: Piece, centres: Centres, numbers: np.ndarray, values: np.ndarray) -> pa.Table:
    """Return a block's `UNIT_COLUMNS`. The sampled rows have these row `numbers` and silhouette `values`."""
    weights = piece.rows.all_weights
    own_numbers = piece.start + piece.offsets(np.arange(len(weights)))
    _, in_block, in_sample = np.intersect1d(own_numbers, numbers, assume_unique=True, return_indices=True)
    sampled_weights, scores = np.zeros((2, len(weights)))
    sampled_weights[in_block] = weights[in_block]
    scores[in_block] = values[in_sample]
    columns = [_weighted_squares(piece.rows, centres), weights, sampled_weights * scores, sampled_weights]
    return pa.table(columns, names=UNIT_COLUMNS)
