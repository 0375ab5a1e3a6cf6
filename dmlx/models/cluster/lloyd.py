"""Lloyd's algorithm: assign each row to its nearest centre, move each centre to its rows' mean, and repeat.

A round is one pass over the shards, which all unfinished starts share. The driver keeps each cluster's totals. After
the first round the workers sum only the rows that have changed cluster, so most rows need not be read. Each shard
receives 16 × k × terms bytes a start, and returns a few times half that.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.cluster.assignment import COUNT, WEIGHT, Centres, nearest_centres
from dmlx.models.cluster.rows import Piece
from dmlx.models.cluster.samples import RowSample, lowest_keys, merge_samples
from dmlx.models.cluster.shard import Request, State, squares_by_piece, totals_by_piece
from dmlx.models.cluster.totals import Move, Totals


class Clustering(NamedTuple):
    """The state of one start."""

    centres: np.ndarray  # float64 (k, terms)
    inertias: tuple[float, ...] = ()  # of the starting centres, and after each move
    n_iter: int = 0
    has_converged: bool = False  # whether the last move was within the tolerance
    totals: Totals | None = None  # of the centres before the last move or, once they are final, of `centres`
    is_final: bool = False

    @property
    def inertia(self) -> float:
        return self.inertias[-1]


class StoppingRule(NamedTuple):
    """A start ends after `max_iter` moves, or when its centres' squared moves sum to at most `tolerance`."""

    max_iter: int
    tolerance: float


def kmeans_steps(
    shards: engine.Shards,
    finished: list[list[Clustering]],
    initialize: Callable[[engine.Shards], list[np.ndarray]],
    stopping: StoppingRule,
    reported: int,
) -> Iterator[list[Clustering]]:
    """Yield the states of all the starts, after `initialize` and after each round. This is for `engine.iterate`.

    The inertia of start number `reported` is the fit's live curve.
    """
    if finished:
        clusterings = finished[-1]
    else:
        clusterings = [Clustering(centres) for centres in initialize(shards)]
        yield clusterings
    while not all(clustering.is_final for clustering in clusterings):
        before = clusterings[reported]
        clusterings = lloyd_round(shards, clusterings, stopping)
        if not before.is_final:
            engine.report_point("inertia", len(before.inertias), clusterings[reported].inertia)
        yield clusterings


def count_rounds(finished: list[list[Clustering]]) -> int:
    """Return how many rounds the longest start has taken."""
    return max(clustering.n_iter for clustering in finished[-1])


def lloyd_round(shards: engine.Shards, clusterings: list[Clustering], stopping: StoppingRule) -> list[Clustering]:
    """Return the states after one more round of every start that is not final."""
    running = {start: clustering for start, clustering in enumerate(clusterings) if not clustering.is_final}
    totals = _new_totals(shards, running)
    if imprecise := {start: Clustering(old.centres) for start, old in running.items() if start not in totals}:
        totals |= _new_totals(shards, imprecise)
    return [
        _update(start, clustering, totals[start], shards, stopping) if start in running else clustering
        for start, clustering in enumerate(clusterings)
    ]


def _new_totals(shards: engine.Shards, clusterings: dict[int, Clustering]) -> dict[int, Totals]:
    """Return the totals of each start's centres, from one pass. Those that have lost digits are left out."""
    requests = [
        Request(start, old.centres, old.totals.centres if old.totals else None) for start, old in clusterings.items()
    ]
    answers = shards.sum_by_block("kmeans-round", totals_by_piece, requests)
    totals = {}
    for (start, old), answer in zip(clusterings.items(), answers, strict=True):
        new = old.totals.with_changes(old.centres, answer) if old.totals else Totals.of_all_rows(old.centres, answer)
        if new is not None:
            totals[start] = new
    return totals


def _update(start: int, old: Clustering, totals: Totals, shards: engine.Shards, stopping: StoppingRule) -> Clustering:
    """Move the centres to their rows' means, or make them final. `totals` are those of the old centres."""
    move = Move.of(old.centres, totals.values)
    inertias = (*old.inertias, move.inertia)
    if old.n_iter == stopping.max_iter or (old.has_converged and not move.has_empty_cluster):
        return Clustering(old.centres, inertias, old.n_iter, totals=totals, is_final=True)
    if move.has_empty_cluster:
        move = Move.of(old.centres, _fill_empty_clusters(start, totals, shards))
    if not move.has_moved:
        return Clustering(old.centres, inertias, old.n_iter + 1, totals=totals, is_final=True)
    return Clustering(move.means, inertias, old.n_iter + 1, bool(move.square <= stopping.tolerance), totals)


def _fill_empty_clusters(start: int, totals: Totals, shards: engine.Shards) -> np.ndarray:
    """Give each empty cluster one of the rows that are furthest from their centres. This takes a pass."""
    empty = np.flatnonzero(totals.values[:, COUNT] == 0)
    reduction = engine.Reduction("kmeans-reseed", _furthest_rows, merge_samples)
    rows = shards.aggregate(reduction, start, totals.centres, len(empty)).rows
    donors, _ = nearest_centres(rows, Centres.of(totals.centres, rows.values.shape[1], rows.active.shape[1]))
    amounts = np.zeros((rows.n_rows, totals.values.shape[1]))
    amounts[:, :WEIGHT] = rows.as_centres(totals.centres.shape[1]) * rows.all_weights[:, None]
    amounts[:, WEIGHT] = rows.all_weights
    amounts[:, COUNT] = 1
    filled = totals.values.copy()
    np.subtract.at(filled, donors, amounts)
    filled[empty[: len(donors)]] = amounts
    return filled


def _furthest_rows(
    pieces: list[Piece], state: State, start: int, centres: np.ndarray, n_rows: int
) -> tuple[RowSample, State]:
    keys = (np.where(squares > 0, -squares, np.inf) for squares in squares_by_piece(pieces, state, start, centres))
    return lowest_keys(pieces, keys, n_rows), state
