"""Lloyd's rounds: assign each row to its nearest centre, and move each centre to its rows' mean.

A round is one pass over the encoded rows, which all unfinished starts share. Centres go out and their sums come back,
8 × k × terms bytes each way for a task. Unchanged assignments give the very same sums, so no labels need be kept.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.cluster.assignment import Rows, Totals, nearest, totals_of
from dmlx.models.cluster.samples import Picked, merge_picked, pick

_MOST_BYTES_INLINE, _ROUNDS_A_GRAPH = 2**16, 11


class Clustering(NamedTuple):
    centres: np.ndarray  # float64 (k, terms)
    inertias: tuple[float, ...] = ()  # of the start, and after each move
    n_iter: int = 0
    is_settled: bool = False  # whether the last move was within the tolerance
    is_final: bool = False
    totals: Totals | None = None  # of `centres`, if they are final or wait for an empty cluster to be reseeded

    @property
    def inertia(self) -> float:
        return self.inertias[-1]


def rounds(
    blocks: engine.Blocks, results: list[Clustering], max_iter: int, tolerance: float
) -> Iterator[list[Clustering]]:
    """The results after each graph of rounds. Each runs until its centres' squared moves sum to at most `tolerance`."""
    # Where a pass is as short as a round trip, rounds are queued ahead. Those after the last do nothing.
    ahead = _ROUNDS_A_GRAPH if len(blocks.partitions) <= engine.cores() else 1
    one_round = engine.Iteration(_totals_of_each, engine.add, partial(_advance_each, limits=(max_iter, tolerance)))
    yield results
    while running := [result for result in results if not result.is_final]:
        n_rounds = min(ahead, max_iter + 1 - min(result.n_iter for result in running))
        state = blocks.iterate("kmeans-round", engine.broadcast("kmeans-centres", results), one_round, n_rounds)
        results = [
            _moved(result, _reseeded(result.totals, result.centres, blocks), tolerance)
            if result.totals and not result.is_final
            else result
            for result in engine.compute_one(state)
        ]
        yield results


def shipped(centres: list[np.ndarray]) -> Any:
    is_small = sum(own.nbytes for own in centres) <= _MOST_BYTES_INLINE
    return centres if is_small else engine.broadcast("kmeans-centres", centres)


def _totals_of_each(rows: Rows, results: list[Clustering]) -> tuple[Totals, ...]:
    return tuple(totals_of(rows, result.centres) for result in results if result.totals is None)


def _advance_each(
    all_totals: tuple[Totals, ...], results: list[Clustering], limits: tuple[int, float]
) -> list[Clustering]:
    totals = iter(all_totals)
    return [result if result.totals else _advance(result, next(totals), *limits) for result in results]


def _advance(result: Clustering, totals: Totals, max_iter: int, tolerance: float) -> Clustering:
    result = result._replace(inertias=(*result.inertias, float(totals.squares.sum())), totals=totals)
    has_empty = not totals.counts.all()
    if result.n_iter == max_iter or (result.is_settled and not has_empty):
        return result._replace(is_final=True)
    return result if has_empty else _moved(result, totals, tolerance)


def _moved(result: Clustering, totals: Totals, tolerance: float) -> Clustering:
    is_filled = (totals.counts > 0) & (totals.weights > 0)
    centres = np.divide(totals.sums, totals.weights[:, None], out=result.centres.copy(), where=is_filled[:, None])
    if np.array_equal(centres, result.centres):
        return result._replace(n_iter=result.n_iter + 1, is_final=True)
    is_settled = bool(np.square(centres - result.centres).sum() <= tolerance)
    return Clustering(centres, result.inertias, result.n_iter + 1, is_settled)


def _reseeded(totals: Totals, centres: np.ndarray, blocks: engine.Blocks) -> Totals:
    """Hand the rows that are furthest from their centres to the empty clusters, one each. This takes a pass."""
    empty = np.flatnonzero(totals.counts == 0)
    furthest = blocks.map(_furthest, shipped([centres]), len(empty)).reduce("kmeans-reseed", merge_picked)
    rows = engine.compute_one(furthest).rows
    donors, changed = nearest(rows, centres)[0], Totals(*map(np.copy, totals))
    amounts = rows.as_centres(centres.shape[1]) * rows.weights[:, None], rows.weights, 1
    for total, amount in zip(changed, amounts, strict=False):
        np.subtract.at(total, donors, amount)
        total[empty[: len(donors)]] = amount
    return changed


def _furthest(rows: Rows, centres: list[np.ndarray], n: int) -> Picked:
    squares = nearest(rows, centres[0])[1]
    return pick(rows, np.where(squares > 0, -squares, np.inf), n)
