"""The starting centres of k-means. All starts share each pass.

k-means|| (Bahmani and others, 2012) draws 2k candidates in each of five passes, in proportion to weight times squared
distance from the candidates so far. A last pass weights each candidate by the rows nearest to it. One task for each
start then clusters its candidates. A small k gets more than 2k, since a few dozen candidates are too coarse to tell a
good clustering from a poor one.
"""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.cluster.assignment import KMeansRows, nearest_centres, squared_distances
from dmlx.models.cluster.lloyd import Clustering, StoppingRule, lloyd_round
from dmlx.models.cluster.samples import RowSample, draw_rows, merge_samples
from dmlx.sampling.streams import stream_key, uniforms

_N_PASSES = 5
_MIN_DRAWN_PER_PASS = 64
_N_LOCAL_ATTEMPTS = 5  # at clustering the candidates
_LOCAL_STOPPING = StoppingRule(max_iter=30, tolerance=0.0)
_NEAREST_BYTES = 12  # for each row and start: a label and a squared distance


class Start(NamedTuple):
    """One run of k-means, and the key of its random numbers."""

    n_clusters: int
    key: int


class _NearestCandidates(NamedTuple):
    """Each row's nearest candidate so far, and its squared distance, for one block and one start."""

    labels: np.ndarray
    squares: np.ndarray


_Measured = tuple[KMeansRows, list[_NearestCandidates]]  # a block, with an entry for each start


def given_centres(blocks: engine.Blocks, centres: np.ndarray) -> list[np.ndarray]:
    """Return the user's centres as the only start."""
    return [centres]


def random_centres(blocks: engine.Blocks, starts: list[Start], n_terms: int) -> list[np.ndarray]:
    """Return each start's centres: rows that are drawn by weight."""
    return [rows.as_centres(n_terms) for rows in _draw_by_weight(blocks, starts)]


def kmeans_parallel_centres(blocks: engine.Blocks, starts: list[Start], n_terms: int, n_rows: int) -> list[np.ndarray]:
    """Return each start's centres from k-means||.

    Each row's nearest candidate is cached, so that a pass measures it against the new candidates alone.
    """
    distance_bytes = _NEAREST_BYTES * n_rows * len(starts)
    candidates = _draw_by_weight(blocks, [Start(1, start.key) for start in starts])
    measured = _add_candidates(blocks.map(_unmeasured, len(starts)), candidates, candidates, n_terms)
    cached: list[engine.Blocks] = []
    for pass_number in range(_N_PASSES):
        cached.append(engine.cache(measured.map(_without_rows), "kmeans-start-measure", distance_bytes))
        measured = blocks.zip(cached[-1])
        draw = engine.Reduction("kmeans-start-draw", _draw_by_distance, _merge_for_each_start)
        drawn = [sample.rows for sample in measured.aggregate(draw, starts, pass_number)]
        if len(cached) > 1:
            cached.pop(0).release()
        candidates = [earlier.append(later) for earlier, later in zip(candidates, drawn, strict=True)]
        measured = _add_candidates(measured, drawn, candidates, n_terms)
    counts = [len(rows.weights) for rows in candidates]
    weights = measured.aggregate(engine.Reduction("kmeans-start-weigh", _candidate_weights), counts)
    make = engine.stage("kmeans-start")
    jobs = zip(candidates, weights, starts, strict=True)
    return engine.compute([make(_cluster_candidates, *job, n_terms) for job in jobs])


def _draw_by_weight(blocks: engine.Blocks, starts: list[Start]) -> list[KMeansRows]:
    samples = blocks.aggregate(
        engine.Reduction("kmeans-start-draw", _draw_for_each_start, _merge_for_each_start), starts
    )
    return [sample.rows for sample in samples]


def _draw_for_each_start(rows: KMeansRows, starts: list[Start]) -> list[RowSample]:
    return [draw_rows(rows, rows.weights, start.n_clusters, start.key) for start in starts]


def _merge_for_each_start(earlier: list[RowSample], later: list[RowSample]) -> list[RowSample]:
    return list(map(merge_samples, earlier, later))


def _unmeasured(rows: KMeansRows, n_starts: int) -> _Measured:
    n_rows = len(rows.weights)
    return rows, [_NearestCandidates(np.zeros(n_rows, np.int32), np.full(n_rows, np.inf))] * n_starts


def _without_rows(block: _Measured) -> list[_NearestCandidates]:
    return block[1]


def _add_candidates(
    measured: engine.Blocks, new: list[KMeansRows], candidates: list[KMeansRows], n_terms: int
) -> engine.Blocks:
    """Return lazy blocks that are also measured against the `new` candidates, which are the last of `candidates`."""
    centres = engine.broadcast_if_large("kmeans-centres", [rows.as_centres(n_terms) for rows in new])
    return measured.map(_measure, centres, [len(rows.weights) for rows in candidates])


def _measure(block: _Measured, new_centres: list[np.ndarray], counts: list[int]) -> _Measured:
    rows, all_nearest = block
    updated = []
    for (labels, squares), centres, count in zip(all_nearest, new_centres, counts, strict=True):
        if len(centres):
            new_labels, new_squares = nearest_centres(rows, centres)
            labels = np.where(new_squares < squares, new_labels + (count - len(centres)), labels)
            squares = np.minimum(squares, new_squares)
        updated.append(_NearestCandidates(labels, squares))
    return rows, updated


def _draw_by_distance(block: _Measured, starts: list[Start], pass_number: int) -> list[RowSample]:
    rows, all_nearest = block
    samples = []
    for nearest, start in zip(all_nearest, starts, strict=True):
        size = max(2 * start.n_clusters, _MIN_DRAWN_PER_PASS)
        key = stream_key(start.key, "candidates", pass_number)
        samples.append(draw_rows(rows, rows.weights * nearest.squares, size, key))
    return samples


def _candidate_weights(block: _Measured, counts: list[int]) -> tuple[np.ndarray, ...]:
    rows, all_nearest = block
    pairs = zip(all_nearest, counts, strict=True)
    return tuple(np.bincount(nearest.labels, rows.weights, count) for nearest, count in pairs)


def _cluster_candidates(candidates: KMeansRows, weights: np.ndarray, start: Start, n_terms: int) -> np.ndarray:
    """Return the best centres from a few runs of k-means over the weighted candidates."""
    rows = candidates._replace(weights=weights.astype(np.float64)).take(np.flatnonzero(weights))
    keys = [stream_key(start.key, "greedy", attempt) for attempt in range(_N_LOCAL_ATTEMPTS)]
    attempts = [Clustering(_greedy_kmeans_plusplus(rows, start.n_clusters, key, n_terms)) for key in keys]
    while not all(attempt.is_final for attempt in attempts):
        attempts = lloyd_round(engine.Blocks.of([rows]), attempts, _LOCAL_STOPPING)
    return min(attempts, key=attrgetter("inertia")).centres


def _greedy_kmeans_plusplus(rows: KMeansRows, k: int, key: int, n_terms: int) -> np.ndarray:
    """Return k-means++ centres, each the best of a few draws. With fewer than k distinct rows, some centres repeat."""
    n_trials = 2 + int(np.log(k))
    chosen: list[int] = []
    squares = np.full(len(rows.weights), np.inf)
    for draws in uniforms(key, 0, k * n_trials).reshape(k, -1):
        chances = np.cumsum(rows.weights * squares if chosen else rows.weights)
        trials = np.asarray(np.searchsorted(chances, (draws if chosen else draws[:1]) * chances[-1]))
        trial_squares = np.minimum(squares[:, None], squared_distances(rows, rows.take(trials).as_centres(n_terms)))
        best = np.argmin(rows.weights @ trial_squares)
        chosen.append(trials[best])
        squares = trial_squares[:, best]
    return rows.take(np.array(chosen)).as_centres(n_terms)
