"""Starting centres. All starts share each pass.

k-means|| (Bahmani and others, 2012) draws 2k candidates in each of five passes, in proportion to weight times squared
distance from the candidates so far. Each candidate then stands for the rows nearest to it, and one task clusters them.
A small k gets more candidates than that, since a few dozen are too coarse to tell a good clustering from a poor one.
"""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.cluster.assignment import Rows, nearest, squared_distances
from dmlx.models.cluster.lloyd import Clustering, rounds, shipped
from dmlx.models.cluster.samples import Picked, draw, merge_each
from dmlx.sampling.streams import stream_key, uniforms

NEAREST_BYTES = 24  # for each row and start: two passes' worth

_PASSES, _FEWEST_DRAWN, _LOCAL_TRIES, _LOCAL_ROUNDS = 5, 64, 5, 30

Nearest = tuple[np.ndarray, np.ndarray]  # each row's candidate, and its squared distance
Measured = tuple[Rows, list[Nearest]]  # a block, and that for each start


class Start(NamedTuple):
    n_clusters: int
    key: int


def random_rows(blocks: engine.Blocks, starts: list[Start], n_terms: int) -> list[np.ndarray]:
    return [rows.as_centres(n_terms) for rows in _draw_by_weight(blocks, starts)]


def kmeans_parallel(blocks: engine.Blocks, starts: list[Start], n_terms: int, remembers: bool) -> list[np.ndarray]:
    """Unless it `remembers` each row's nearest candidate, a pass measures the row against all of them again."""
    candidates = fresh = _draw_by_weight(blocks, [Start(1, start.key) for start in starts])
    measured, kept = blocks.map(_nothing_known, len(starts)), list[engine.Blocks]()
    for turn in range(_PASSES + 1):
        centres = shipped([rows.as_centres(n_terms) for rows in fresh])
        totals = [len(rows.weights) for rows in candidates]
        measured = measured.map(_with_candidates, centres, totals)
        if turn < _PASSES:
            if remembers:
                kept.append(measured.map(itemgetter(1)).persist("kmeans-start-measure"))
                measured = blocks.zip(kept[-1])
            draws = measured.map(_draw_by_distance, starts, turn).reduce("kmeans-start-draw", merge_each)
            fresh = [picked.rows for picked in engine.compute_one(draws)]
            if len(kept) > 1:
                kept.pop(0).release()
            candidates = [
                Rows(*map(np.concatenate, zip(*pair, strict=True))) for pair in zip(candidates, fresh, strict=True)
            ]
    weights = measured.map(_candidate_weights, totals).reduce("kmeans-start-weigh", engine.add)
    make = engine.stage("kmeans-start")
    return engine.compute(
        [make(_cluster_candidates, candidates[at], weights, at, start, n_terms) for at, start in enumerate(starts)]
    )


def _draw_by_weight(blocks: engine.Blocks, starts: list[Start]) -> list[Rows]:
    draws = blocks.map(_draw_each, starts).reduce("kmeans-start-draw", merge_each)
    return [picked.rows for picked in engine.compute_one(draws)]


def _draw_each(rows: Rows, starts: list[Start]) -> list[Picked]:
    return [draw(rows, rows.weights, *start) for start in starts]


def _nothing_known(rows: Rows, n_starts: int) -> Measured:
    return rows, [(np.zeros(len(rows.weights), np.int32), np.full(len(rows.weights), np.inf))] * n_starts


def _with_candidates(block: Measured, fresh: list[np.ndarray], totals: list[int]) -> Measured:
    """The `fresh` candidates are the last of each start's total."""
    rows, updated = block[0], []
    for (labels, squares), centres, total in zip(block[1], fresh, totals, strict=True):
        if len(centres):
            new_labels, new_squares = nearest(rows, centres)
            labels = np.where(new_squares < squares, new_labels + (total - len(centres)), labels)
            squares = np.minimum(squares, new_squares)
        updated.append((labels, squares))
    return rows, updated


def _draw_by_distance(block: Measured, starts: list[Start], turn: int) -> list[Picked]:
    rows, known = block
    return [
        draw(rows, rows.weights * squares, max(2 * k, _FEWEST_DRAWN), stream_key(key, "candidates", turn))
        for (_, squares), (k, key) in zip(known, starts, strict=True)
    ]


def _candidate_weights(block: Measured, totals: list[int]) -> tuple[np.ndarray, ...]:
    rows, known = block
    return tuple(np.bincount(labels, rows.weights, total) for (labels, _), total in zip(known, totals, strict=True))


def _cluster_candidates(rows: Rows, weights: tuple[np.ndarray, ...], at: int, start: Start, n_terms: int) -> np.ndarray:
    rows = rows._replace(weights=weights[at].astype(np.float64)).take(np.flatnonzero(weights[at]))
    keys = [stream_key(start.key, "greedy", attempt) for attempt in range(_LOCAL_TRIES)]
    tries = [Clustering(_greedy_centres(rows, start.n_clusters, key, n_terms)) for key in keys]
    *_, results = rounds(engine.Blocks([engine.Partition(0, iter, ([rows],))]), tries, _LOCAL_ROUNDS, 0.0)
    return min(results, key=lambda result: result.inertia).centres


def _greedy_centres(rows: Rows, k: int, key: int, n_terms: int) -> np.ndarray:
    """k-means++, keeping the best of a few draws for each centre. With under k distinct rows, some centres repeat."""
    n_trials = 2 + int(np.log(k))
    chosen: list[int] = []
    squares = np.full(len(rows.weights), np.inf)
    for draws in uniforms(key, 0, k * n_trials).reshape(k, -1):
        chances = np.cumsum(rows.weights * squares if chosen else rows.weights)
        trials = np.asarray(np.searchsorted(chances, (draws if chosen else draws[:1]) * chances[-1]))
        after = np.minimum(squares[:, None], squared_distances(rows, rows.take(trials).as_centres(n_terms)))
        best = np.argmin(rows.weights @ after)
        chosen.append(trials[best])
        squares = after[:, best]
    return rows.take(np.array(chosen)).as_centres(n_terms)
