"""User-based and item-based collaborative filtering.

    rating(u, i) = baseline(u, i) + Σ similarity × residual / (Σ similarity + damping)

The sums run over those of i's k nearest items that u has rated, or of u's k nearest users who have rated i. For
implicit feedback the score is Σ similarity × amount. A fit sends the residuals to every worker once, 8 bytes a rating,
and each task then finds the neighbours of one shard. Residuals that no worker can hold come in bands of possible
neighbours, one after another, which changes no similarity.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dmlx import engine, rules
from dmlx.engine.backends import release
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.neighbors.top_k import NO_LABEL, empty_top_k, insert_sorted
from dmlx.models.recommend.estimator import MOST_LISTED, Recommender
from dmlx.models.recommend.lists import Lists
from dmlx.models.recommend.ratings import Biases, Ratings, Shards, even_edges, residuals
from dmlx.models.recommend.seen import SpreadMatrix
from dmlx.models.recommend.sparse import Sparse, by_row, place_of, row_of, stacked
from dmlx.plots.specs import ChartSpec, Facts

# An accumulator's cell has the sums over the columns that two rows share. Only `over_shared` needs the last two.
_PRODUCT, _COUNT, _OWN_SQUARES, _OTHER_SQUARES = range(4)
_NOISE = 1e-9


class Compared(NamedTuple):
    """similarity(a, b) = (a·b − offsets[a] offsets[b]) / √(squares[a] squares[b]) × n / (n + shrinkage)

    n is the number of columns that a and b share. With `over_shared`, the squares are summed over only those.
    """

    transposed: Sparse
    squares: np.ndarray
    offsets: np.ndarray
    shrinkage: float
    over_shared: bool


def row_moments(rows: np.ndarray, values: np.ndarray, n_rows: int) -> np.ndarray:
    """(2, rows): the sums of each row's entries and of their squares."""
    moments = np.zeros((2, n_rows))
    _add_moments(rows, values, *moments)
    return moments


def compared(transposed: Sparse, moments: np.ndarray, similarity: str, shrinkage: float, is_implicit: bool) -> Compared:
    """A missing rating is unknown, so Pearson's correlation skips it. A missing event is a zero, and counts.

    `transposed` may hold only some of the rows, and `moments` are of all.
    """
    sums, squares = moments
    is_pearson = similarity == "pearson"
    offsets = sums / np.sqrt(transposed.n_rows) if is_pearson and is_implicit else np.zeros(len(sums))
    centred = np.where(squares - offsets**2 > _NOISE * squares, squares - offsets**2, 0)
    return Compared(transposed, centred, offsets, float(shrinkage), is_pearson and not is_implicit)


def most_similar(
    matrix: Sparse, first: int, everyone: Compared, codes: np.ndarray, k: int, so_far: Lists | None = None
) -> Lists:
    """For the rows `codes`, which `matrix` holds from number `first` on. Only positive similarities are listed.

    `so_far` are the lists from among other rows than those of `everyone`.
    """
    keys, labels = empty_top_k(len(codes), k, limit=0.0) if so_far is None else (-so_far[1], so_far[0].copy())
    cells = np.zeros((len(everyone.squares), 4 if everyone.over_shared else 2))
    _most_similar(matrix, first, everyone, codes, cells, keys, labels)
    return labels, -keys


def as_neighbors(lists: Lists, n_columns: int) -> Sparse:
    labels, scores = lists
    rows, places = np.nonzero(labels != NO_LABEL)
    entries = labels[rows, places].astype(np.int32), rows.astype(np.int32), scores[rows, places].astype(np.float32)
    return by_row(*entries, n_columns).transposed(len(labels))


@kernel(writes=("sums", "squares"))
def _add_moments(rows: np.ndarray, values: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    for entry in range(len(rows)):
        sums[unsigned(rows[entry])] += values[entry]
        squares[unsigned(rows[entry])] += np.float64(values[entry]) ** 2


@kernel(writes=("cells", "keys", "labels"))
def _most_similar(
    matrix: Sparse,
    first: int,
    everyone: Compared,
    codes: np.ndarray,
    cells: np.ndarray,
    keys: np.ndarray,
    labels: np.ndarray,
) -> None:
    for at in range(len(codes)):
        code, own_keys, own_labels = codes[at], keys[at], labels[at]
        columns, values = row_of(matrix, code - first)
        n_touched = _accumulate(columns, values, everyone, cells)
        cells[code] = 0
        if 2 * n_touched > len(cells):
            for other in range(len(cells)):
                _consider(code, other, everyone, cells[other], own_keys, own_labels)
            cells[:] = 0
        else:
            for column in columns:
                for other in row_of(everyone.transposed, column)[0]:
                    _consider(code, unsigned(other), everyone, cells[unsigned(other)], own_keys, own_labels)
                    cells[unsigned(other), _COUNT] = cells[unsigned(other), _PRODUCT] = 0
                    if everyone.over_shared:
                        cells[unsigned(other), _OWN_SQUARES] = cells[unsigned(other), _OTHER_SQUARES] = 0


@helper
def _accumulate(columns: np.ndarray, values: np.ndarray, everyone: Compared, cells: np.ndarray) -> int:
    n_touched = 0
    for at in range(len(columns)):
        value, (others, other_values) = np.float64(values[at]), row_of(everyone.transposed, columns[at])
        for entry in range(len(others)):
            cell, other_value = cells[unsigned(others[entry])], np.float64(other_values[entry])
            cell[_PRODUCT] += value * other_value
            cell[_COUNT] += 1
            if everyone.over_shared:
                cell[_OWN_SQUARES] += value * value
                cell[_OTHER_SQUARES] += other_value * other_value
        n_touched += len(others)
    return n_touched


@helper
def _consider(
    code: int, other: int, everyone: Compared, cell: np.ndarray, keys: np.ndarray, labels: np.ndarray
) -> None:
    if everyone.over_shared:
        squares = cell[_OWN_SQUARES] * cell[_OTHER_SQUARES]
    else:
        squares = everyone.squares[code] * everyone.squares[other]
    above = (cell[_PRODUCT] - everyone.offsets[code] * everyone.offsets[other]) * cell[_COUNT]
    below = cell[_COUNT] + everyone.shrinkage
    # Most rows fail this one test, which needs no root or division.
    if above * abs(above) > (keys[len(keys) - 1] * below) ** 2 * squares * (1 - _NOISE) and squares > 0:
        similarity = above / (below * np.sqrt(squares))
        if similarity > _NOISE:
            insert_sorted(keys, labels, -min(similarity, 1.0), np.int64(other))


_ROOM_A_BANDED_ENTRY = 96  # bytes of a worker
_BYTES_A_NEIGHBOR = 32


class _Blend(NamedTuple):
    is_user_based: bool
    is_implicit: bool
    damping: float


class _Neighborhood(Recommender):
    _rules: ClassVar[dict[str, rules.Rule]] = Recommender._rules | {
        "n_neighbors": rules.whole(1, MOST_LISTED),
        "similarity": rules.one_of("cosine", "pearson"),
        "shrinkage": rules.number(0),
        "damping": rules.number(0),
    }
    _keeps_values = True
    _is_user_based: ClassVar[bool]
    n_neighbors: int
    similarity: str
    shrinkage: float
    damping: float
    neighbors_: Sparse

    def __init__(
        self,
        n_neighbors: int = 100,
        *,
        user: str = "user",
        item: str = "item",
        similarity: str = "cosine",
        shrinkage: float = 20.0,
        damping: float = 0.1,
        bias_regularization: float = 3.0,
        implicit: bool = False,
        min_relevant: float | None = None,
    ) -> None:
        self._set_arguments(locals())

    def _bytes_held(self, n_users: int, n_items: int) -> int:
        n_rows = n_users if self._is_user_based else n_items
        return _BYTES_A_NEIGHBOR * n_rows * min(self.n_neighbors, n_rows)

    def _learn(self, ratings: Ratings) -> None:
        shipped = engine.broadcast("biases", self.baseline_)
        if self._is_user_based:
            own, other, counts, biases = ratings.by_user, ratings.by_item, ratings.user_counts, shipped
        else:
            own, other, counts = ratings.by_item, ratings.by_user, ratings.item_counts
            biases = engine.broadcast("biases", self.baseline_.turned)
        self.neighbors_ = self._find_neighbors(own, other, counts, biases)
        if ratings.matrix is None:
            shards = ratings.by_user.mapped("neighborhood-residuals", residuals, shipped)
            self.seen_ = SpreadMatrix.of(shards, ratings.user_counts, len(ratings.items), has_values=True)
        else:
            self.seen_ = residuals(ratings.matrix, 0, self.baseline_)

    def _find_neighbors(self, own: Shards, other: Shards, counts: np.ndarray, biases: engine.Task) -> Sparse:
        """`own` has the rows to compare, with `counts` entries each, and `other` is its transpose."""
        join, make = engine.stage("neighborhood-join", broadcast=True), engine.stage("neighborhood-similar")
        moments = join(np.hstack, own.map("neighborhood-moments", _moments, biases))
        n_bands = 1 + int(counts.sum()) * _ROOM_A_BANDED_ENTRY // engine.worker_memory()
        k, wait = min(int(self.n_neighbors), len(counts)), engine.stage("neighborhood-band")
        lists: list[Any] = [None] * len(own.nodes)
        for start, stop in pairwise(even_edges(counts, n_bands)):
            band = other.map("neighborhood-residuals", _band, biases, range(start, stop))
            everyone, earlier = join(_compared, band, moments, self._measure), lists
            lists = [make(_extend, *shard, biases, everyone, k) for shard in zip(*own, earlier, strict=False)]
            if stop < len(counts):  # one band at a time
                engine.compute([wait(len, node) for node in engine.persist(lists)])
                release(earlier if start else [])
        finish = engine.stage("neighborhood-finish")
        return stacked(engine.compute([finish(as_neighbors, node, len(counts)) for node in lists]))

    def _check_state(self) -> None:
        super()._check_state()
        n_rows = len(self.users_ if self._is_user_based else self.items_)
        if not self.neighbors_.is_sound(n_rows, n_rows):
            raise ValueError("its neighbours do not match its ids")

    def report_items(self) -> list[ChartSpec]:
        counts = np.diff(self.neighbors_.starts)
        facts = {"mean number": float(counts.mean()), "share with none": float(np.mean(counts == 0))}
        return [*super().report_items(), Facts("Neighbours", facts)]

    @property
    def _measure(self) -> tuple[str, float, bool]:
        return self.similarity, self.shrinkage, self.is_implicit_

    @property
    def _blend(self) -> _Blend:
        return _Blend(self._is_user_based, bool(self.is_implicit_), float(self.damping))

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self.baseline_.predict(users, items)
        _add_pair_scores(self.neighbors_, self._seen, self._blend, users, items, scores)
        return scores

    def _row_scores(self) -> Callable[[np.ndarray], np.ndarray]:
        if self._is_user_based:
            return partial(_row_scores, self.neighbors_, self._seen, self._blend, self.baseline_)
        return partial(
            _row_scores, self._seen, self.neighbors_.transposed(len(self.items_)), self._blend, self.baseline_
        )

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        if role == "item" and isinstance(self.seen_, SpreadMatrix):
            return partial(_kept_neighbors, self.neighbors_)
        by_item = self._seen.transposed(len(self.items_))
        own, other = (self._seen, by_item) if role == "user" else (by_item, self._seen)
        moments = row_moments(other.columns, other.values, own.n_rows)
        return partial(most_similar, own, 0, compared(other, moments, *self._measure))


def _moments(shard: Sparse, first: int, biases: Biases) -> np.ndarray:
    return row_moments(shard.row_of_entries(), residuals(shard, first, biases).values, shard.n_rows)


def _band(shard: Sparse, first: int, biases: Biases, columns: range) -> Sparse:
    """The residuals in `columns` of a shard of the transpose."""
    whole = residuals(shard, first, biases.turned)
    if len(columns) == len(biases.users):
        return whole
    kept = np.flatnonzero((whole.columns >= columns.start) & (whole.columns < columns.stop))
    return Sparse(np.searchsorted(kept, whole.starts), whole.columns[kept], whole.values[kept])


def _compared(transposed: list[Sparse], moments: np.ndarray, measure: tuple[str, float, bool]) -> Compared:
    return compared(stacked(transposed), moments, *measure)


def _extend(shard: Sparse, first: int, so_far: Lists | None, biases: Biases, everyone: Compared, k: int) -> Lists:
    codes = np.arange(first, first + shard.n_rows, dtype=np.int32)
    return most_similar(residuals(shard, first, biases), first, everyone, codes, k, so_far)


def _kept_neighbors(neighbors: Sparse, codes: np.ndarray, n: int) -> Lists:
    labels, scores = np.full((len(codes), n), NO_LABEL), np.zeros((len(codes), n))
    for at, code in enumerate(codes.tolist()):
        _, others, similarities = neighbors.rows(code, code + 1)
        best = np.argsort(-similarities, kind="stable")[:n]
        labels[at, : len(best)], scores[at, : len(best)] = others[best], similarities[best]
    return labels, scores


def _row_scores(left: Sparse, right: Sparse, blend: _Blend, biases: Biases, users: np.ndarray) -> np.ndarray:
    scores = (biases.mean + biases.users[users])[:, None] + biases.items
    _add_row_scores(left, right, blend, users, np.zeros((len(biases.items), 2)), scores)
    return scores


@helper
def _blended(total: float, weight: float, blend: _Blend) -> float:
    return total if blend.is_implicit or weight == 0 else total / (weight + blend.damping)


@kernel(writes=("scores",))
def _add_pair_scores(
    neighbors: Sparse, seen: Sparse, blend: _Blend, users: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> None:
    for pair in range(len(users)):
        user, item, total, weight = users[pair], items[pair], 0.0, 0.0
        others, similarities = row_of(neighbors, user if blend.is_user_based else item)
        for at in range(len(others)):
            rated, values = row_of(seen, others[at] if blend.is_user_based else user)
            place = place_of(rated, item if blend.is_user_based else others[at])
            if place >= 0:
                total, weight = total + np.float64(similarities[at]) * values[place], weight + similarities[at]
        scores[pair] += _blended(total, weight, blend)


@kernel(writes=("sums", "scores"))
def _add_row_scores(
    left: Sparse, right: Sparse, blend: _Blend, users: np.ndarray, sums: np.ndarray, scores: np.ndarray
) -> None:
    """The users' rows of left × right: similarities × residuals, or residuals × transposed similarities."""
    for row in range(len(users)):
        between, factors = row_of(left, users[row])
        for at in range(len(between)):
            items, values = row_of(right, between[at])
            for entry in range(len(items)):
                cell = sums[unsigned(items[entry])]
                cell[0] += np.float64(factors[at]) * values[entry]
                cell[1] += factors[at] if blend.is_user_based else values[entry]
        for at in range(len(between)):
            for item in row_of(right, between[at])[0]:
                cell = sums[unsigned(item)]
                scores[row, unsigned(item)] += _blended(cell[0], cell[1], blend)
                cell[0] = cell[1] = 0


class ItemBasedRecommender(_Neighborhood):
    """Users who liked this also liked. docs/recommenders.md describes the parameters."""

    _is_user_based = False


class UserBasedRecommender(_Neighborhood):
    """Users like you also liked. docs/recommenders.md describes the parameters."""

    _is_user_based = True
    _can_spread = False  # a score reads the ratings of any other users
