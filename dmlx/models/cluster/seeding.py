"""The starting centres of k-means. All starts share each pass.

The default start clusters a weighted sample that stands for the whole table (a coreset). The first pass draws rows by
weight, and greedy k-means++ gives rough centres for them. As in k-means|| (Bahmani and others, 2012), the next pass
draws rows in proportion to weight times squared distance from those centres, which finds small and distant groups.
Each drawn row is weighted by one over its probability of being drawn, and the sample is clustered again. If that does
far better than the rough centres, the draw may have missed further groups, and is repeated.

A table that is no longer than the sample would be is clustered whole.
"""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dmlx import engine
from dmlx.models.cluster.assignment import Centres, label_squares, nearest_centres
from dmlx.models.cluster.greedy import kmeans_plusplus
from dmlx.models.cluster.lloyd import Clustering, StoppingRule, lloyd_round
from dmlx.models.cluster.rows import KMeansRows, Piece
from dmlx.models.cluster.samples import RowSample, draw_rows, draw_uniformly, merge_samples
from dmlx.models.cluster.shard import State, empty_state, squares_by_piece
from dmlx.sampling.streams import stream_key

_DRAWN_PER_CLUSTER = 16
_MIN_DRAWN = 192
_MAX_DRAWN_CELLS = 2**25  # unless one row for each cluster is more
_MAX_DISTANCE_DRAWS = 5
_MIN_GAIN_TO_DRAW_AGAIN = 2.0  # the sample's inertia with the earlier centres, over that with the new ones
_N_ATTEMPTS = 3  # at clustering the sample
_MAX_CLUSTERS_ATTEMPTED = 128  # with more, luck averages out, and one attempt is as good
_MAX_WHOLE_WORK = 2**20  # up to this, a whole table is quicker to cluster than to draw from twice
_LOCAL_STOPPING = StoppingRule(max_iter=3, tolerance=0.0)


class Start(NamedTuple):
    """One run of k-means, and the key of its random numbers."""

    n_clusters: int
    key: int


class _Draw(NamedTuple):
    """Asks for `size` rows by weight or, given `centres`, by weight times squared distance from them."""

    start: int
    size: int
    key: int
    centres: np.ndarray | None = None


class _StartSearch(NamedTuple):
    """One start's draws so far, and the best centres for them."""

    draws: tuple[tuple[_Draw, RowSample], ...]
    centres: np.ndarray
    is_done: bool


def given_centres(shards: engine.Shards, centres: np.ndarray) -> list[np.ndarray]:
    """Return the user's centres as the only start."""
    return [centres]


def random_centres(shards: engine.Shards, starts: list[Start], n_terms: int, n_rows: int) -> list[np.ndarray]:
    """Return each start's centres: rows that are drawn by weight."""
    samples = _draw(shards, [_Draw(number, *start) for number, start in enumerate(starts)], n_rows)
    # A row of next to no weight is never drawn. Repeated centres then leave empty clusters, which are filled.
    return [
        np.resize(sample.rows.as_centres(n_terms), (start.n_clusters, n_terms))
        for start, sample in zip(starts, samples, strict=True)
    ]


def sampled_centres(
    shards: engine.Shards, starts: list[Start], n_terms: int, shape: tuple[int, int]
) -> list[np.ndarray]:
    """Return each start's centres from the default start. `shape` is that of the table's features."""
    draws = [_Draw(number, _sample_size(start.n_clusters, *shape), start.key) for number, start in enumerate(starts)]
    searches: dict[int, _StartSearch] = {}
    while draws:
        for draw, sample in zip(draws, _draw(shards, draws, shape[0]), strict=True):
            earlier = searches[draw.start].draws if draw.start in searches else ()
            searches[draw.start] = _cluster_draws(
                (*earlier, (draw, sample)), starts[draw.start].n_clusters, n_terms, shape[0]
            )
        draws = [
            draw._replace(key=stream_key(draw.key, "candidates"), centres=searches[draw.start].centres)
            for draw in draws
            if not searches[draw.start].is_done
        ]
    return [search.centres for search in searches.values()]


def _sample_size(k: int, n_rows: int, n_columns: int) -> int:
    """Return the rows to draw, with one more for the threshold. A small table is taken whole."""
    size = max(k, min(max(_DRAWN_PER_CLUSTER * k, _MIN_DRAWN), _MAX_DRAWN_CELLS // n_columns))
    is_whole = n_rows <= 2 * size or n_rows * (n_columns + 8) * (k + 16) <= _MAX_WHOLE_WORK
    return 1 + (n_rows if is_whole else size)


def _draw(shards: engine.Shards, draws: list[_Draw], n_rows: int) -> list[RowSample]:
    return shards.aggregate(engine.Reduction("kmeans-start", _draw_from_shard, _merge_each), draws, n_rows)


def _draw_from_shard(
    pieces: list[Piece], state: State, draws: list[_Draw], n_rows: int
) -> tuple[list[RowSample], State]:
    weights = [piece.rows.weights for piece in pieces]
    has_weights = any(map(len, weights))
    samples = []
    for start, size, key, centres in draws:
        if centres is not None:
            squares = squares_by_piece(pieces, state, start, centres)
            samples.append(draw_rows(pieces, map(np.multiply, squares, weights) if has_weights else squares, size, key))
        elif has_weights:
            samples.append(draw_rows(pieces, weights, size, key))
        else:
            samples.append(draw_uniformly(pieces, size, key, n_rows))
    return samples, state


def _merge_each(first: list[RowSample], second: list[RowSample]) -> list[RowSample]:
    return list(map(merge_samples, first, second))


def _cluster_draws(draws: tuple[tuple[_Draw, RowSample], ...], k: int, n_terms: int, n_rows: int) -> _StartSearch:
    """Cluster the rows of a start's draws, and decide whether it needs another."""
    draw, sample = draws[-1]
    n_attempts = _N_ATTEMPTS if k <= _MAX_CLUSTERS_ATTEMPTED else 1
    if draw.centres is None:
        is_whole = sample.rows.n_rows == n_rows
        rows = sample.rows if is_whole else _weighted_union(draws)[0]
        return _StartSearch(draws, _best_centres(rows, k, n_terms, draw.key, n_attempts if is_whole else 1), is_whole)
    rows, earlier_squares = _weighted_union(draws)
    centres = _best_centres(rows, k, n_terms, draw.key, n_attempts)
    has_gained = rows.weights @ earlier_squares > _MIN_GAIN_TO_DRAW_AGAIN * (rows.weights @ _squares(rows, centres))
    return _StartSearch(draws, centres, not has_gained or len(draws) > _MAX_DISTANCE_DRAWS)


def _weighted_union(draws: tuple[tuple[_Draw, RowSample], ...]) -> tuple[KMeansRows, np.ndarray]:
    """Return the drawn rows, each weighted to stand for those like it, and their squares in the last draw."""
    _, firsts = np.unique(np.concatenate([sample.numbers for _, sample in draws]), return_index=True)
    rows = KMeansRows.join([sample.rows for _, sample in draws]).take(firsts)
    probabilities = np.zeros(rows.n_rows)
    for draw, sample in draws:
        squares = np.ones(rows.n_rows) if draw.centres is None else _squares(rows, draw.centres)
        if len(sample.keys) < draw.size:  # every row that had a chance was drawn
            drawn = squares > 0
        else:
            drawn = np.minimum(1, rows.all_weights * squares * sample.keys.max())
        probabilities += drawn * (1 - probabilities)
    return rows._replace(weights=rows.all_weights / probabilities), squares


def _squares(rows: KMeansRows, centres: np.ndarray) -> np.ndarray:
    prepared = Centres.of(centres, rows.values.shape[1], rows.active.shape[1])
    return label_squares(rows, prepared, nearest_centres(rows, prepared)[0])


def _best_centres(rows: KMeansRows, k: int, n_terms: int, key: int, n_attempts: int) -> np.ndarray:
    """Return the centres of greedy k-means++. Several attempts are compared after a few rounds over `rows`."""
    keys = [stream_key(key, "greedy", attempt) for attempt in range(n_attempts)]
    attempts = [Clustering(rows.take(chosen).as_centres(n_terms)) for chosen in kmeans_plusplus(rows, k, keys)]
    if n_attempts == 1:
        return attempts[0].centres
    shards = engine.Shards.of([Piece(0, 0, None, rows)], empty_state)
    while not all(attempt.is_final for attempt in attempts):
        attempts = lloyd_round(shards, attempts, _LOCAL_STOPPING)
    return min(attempts, key=attrgetter("inertia")).centres
