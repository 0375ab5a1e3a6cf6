"""Lloyd's algorithm: assign each row to its nearest centre, move each centre to its rows' mean, and repeat.

A round is one pass over the encoded rows, which all unfinished starts share. The workers assign their rows and sum them
by cluster, and the driver divides the sums. Each partition receives and returns 8 × k × terms bytes a start. Unchanged
assignments give the very same sums, so convergence shows without any labels being kept.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.cluster.assignment import ClusterTotals, KMeansRows, cluster_totals, nearest_centres
from dmlx.models.cluster.samples import RowSample, lowest_keys, merge_samples


class Clustering(NamedTuple):
    """The state of one start."""

    centres: np.ndarray  # float64 (k, terms)
    inertias: tuple[float, ...] = ()  # of the starting centres, and after each move
    n_iter: int = 0
    has_converged: bool = False  # whether the last move was within the tolerance
    final_totals: ClusterTotals | None = None  # of `centres`, once they are final

    @property
    def is_final(self) -> bool:
        return self.final_totals is not None

    @property
    def inertia(self) -> float:
        return self.inertias[-1]


class StoppingRule(NamedTuple):
    """A start ends after `max_iter` moves, or when its centres' squared moves sum to at most `tolerance`."""

    max_iter: int
    tolerance: float


def kmeans_steps(
    blocks: engine.Blocks,
    finished: list[list[Clustering]],
    initialize: Callable[[engine.Blocks], list[np.ndarray]],
    stopping: StoppingRule,
    reported: int,
) -> Iterator[list[Clustering]]:
    """Yield the states of all the starts, after `initialize` and after each round. This is for `engine.iterate`.

    The inertia of start number `reported` is the fit's live curve.
    """
    if finished:
        clusterings = finished[-1]
    else:
        clusterings = [Clustering(centres) for centres in initialize(blocks)]
        yield clusterings
    while not all(clustering.is_final for clustering in clusterings):
        before = clusterings[reported]
        clusterings = lloyd_round(blocks, clusterings, stopping)
        if not before.is_final:
            engine.report_point("inertia", len(before.inertias), clusterings[reported].inertia)
        yield clusterings


def count_rounds(finished: list[list[Clustering]]) -> int:
    """Return how many rounds the longest start has taken."""
    return max(clustering.n_iter for clustering in finished[-1])


def lloyd_round(blocks: engine.Blocks, clusterings: list[Clustering], stopping: StoppingRule) -> list[Clustering]:
    """Return the states after one more round of every start that is not final."""
    centres = [clustering.centres for clustering in clusterings if not clustering.is_final]
    totals = iter(blocks.aggregate(engine.Reduction("kmeans-round", _totals_for_each_start), centres))
    return [
        clustering if clustering.is_final else _update(clustering, next(totals), blocks, stopping)
        for clustering in clusterings
    ]


def _totals_for_each_start(rows: KMeansRows, all_centres: list[np.ndarray]) -> tuple[ClusterTotals, ...]:
    return tuple(cluster_totals(rows, centres) for centres in all_centres)


def _update(old: Clustering, totals: ClusterTotals, blocks: engine.Blocks, stopping: StoppingRule) -> Clustering:
    """Move the centres to their rows' means, or make them final. `totals` are those of the old centres."""
    inertias = (*old.inertias, float(totals.squares.sum()))
    has_empty_cluster = not totals.counts.all()
    if old.n_iter == stopping.max_iter or (old.has_converged and not has_empty_cluster):
        return Clustering(old.centres, inertias, old.n_iter, final_totals=totals)
    centres = _means(_fill_empty_clusters(totals, old.centres, blocks) if has_empty_cluster else totals, old.centres)
    if np.array_equal(centres, old.centres):
        return Clustering(old.centres, inertias, old.n_iter + 1, final_totals=totals)
    has_converged = bool(np.square(centres - old.centres).sum() <= stopping.tolerance)
    return Clustering(centres, inertias, old.n_iter + 1, has_converged)


def _means(totals: ClusterTotals, centres: np.ndarray) -> np.ndarray:
    """Return each cluster's weighted mean. A cluster without rows keeps its centre."""
    has_rows = (totals.counts > 0) & (totals.weights > 0)
    return np.divide(totals.sums, totals.weights[:, None], out=centres.copy(), where=has_rows[:, None])


def _fill_empty_clusters(totals: ClusterTotals, centres: np.ndarray, blocks: engine.Blocks) -> ClusterTotals:
    """Give each empty cluster one of the rows that are furthest from their centres. This takes a pass."""
    empty = np.flatnonzero(totals.counts == 0)
    rows = blocks.aggregate(engine.Reduction("kmeans-reseed", _furthest_rows, merge_samples), centres, len(empty)).rows
    donors, _ = nearest_centres(rows, centres)
    filled = ClusterTotals(*map(np.copy, totals))
    row_sums = rows.as_centres(centres.shape[1]) * rows.weights[:, None]
    for total, amount in ((filled.sums, row_sums), (filled.weights, rows.weights), (filled.counts, 1)):
        np.subtract.at(total, donors, amount)
        total[empty[: len(donors)]] = amount
    return filled


def _furthest_rows(rows: KMeansRows, centres: np.ndarray, n_rows: int) -> RowSample:
    _, squares = nearest_centres(rows, centres)
    return lowest_keys(rows, np.where(squares > 0, -squares, np.inf), n_rows)
