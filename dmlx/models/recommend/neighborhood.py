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
from dmlx.engine.execution import release
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.neighbors.shortlist import NOBODY
from dmlx.models.recommend.biases import Biases, residuals
from dmlx.models.recommend.estimator import MOST_LISTED, Recommender
from dmlx.models.recommend.lists import Lists
from dmlx.models.recommend.ratings import Ratings, Shards, even_edges
from dmlx.models.recommend.seen import SpreadMatrix
from dmlx.models.recommend.similarity import Compared, as_neighbors, compared, most_similar, row_moments
from dmlx.models.recommend.sparse import Sparse, place_of, row_of, stacked
from dmlx.plots.specs import ChartSpec, Facts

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
    labels, scores = np.full((len(codes), n), NOBODY), np.zeros((len(codes), n))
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
