"""User-based and item-based collaborative filtering.

    rating(u, i) = baseline(u, i) + Σ similarity × residual / (Σ similarity + damping)

The sums run over those of i's k nearest items that u has rated, or of u's k nearest users who have rated i. For
implicit feedback the score is Σ similarity × amount. A fit sends the residuals to every worker once, 8 bytes a rating,
and each task then finds the neighbours of one shard.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from dmlx import engine, rules
from dmlx.jit import helper, kernel, unsigned
from dmlx.models.recommend.biases import Biases, residuals
from dmlx.models.recommend.estimator import Recommender
from dmlx.models.recommend.lists import Lists
from dmlx.models.recommend.ratings import Ratings
from dmlx.models.recommend.similarity import Compared, compared, most_similar, neighbors_of
from dmlx.models.recommend.sparse import Sparse, place_of, row_of, stacked
from dmlx.plots.exhibits import Exhibit, Facts


class _Blend(NamedTuple):
    is_user_based: bool
    is_implicit: bool
    damping: float


class _Neighborhood(Recommender):
    _rules: ClassVar[dict[str, rules.Rule]] = Recommender._rules | {
        "n_neighbors": rules.whole(1),
        "similarity": rules.one_of("cosine", "pearson"),
        "shrinkage": rules.number(0),
        "damping": rules.number(0),
    }
    _is_user_based: ClassVar[bool]
    n_neighbors: int
    similarity: str
    shrinkage: float
    damping: float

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

    def _learn(self, ratings: Ratings) -> None:
        own, other, biases = ratings.by_user, ratings.by_item, self.baseline_
        if not self._is_user_based:
            own, other, biases = other, own, biases.turned
        n_rows, shipped = own.edges[-1], engine.constant("biases", biases)
        transposed = other.map("neighborhood-residuals", _turned_residuals, shipped)
        everyone = engine.stage("neighborhood-join", broadcast=True)(_compared, transposed, n_rows, self._measure)
        k = min(int(self.n_neighbors), n_rows)
        parts = engine.persist(own.map("neighborhood-similar", _neighbors, shipped, everyone, k))
        self.seen_ = residuals(ratings.matrix, 0, self.baseline_)
        self.neighbors_ = stacked(engine.compute(parts))

    def _check_state(self) -> None:
        super()._check_state()
        n_rows = len(self.users_ if self._is_user_based else self.items_)
        if len(self.seen_.values) != len(self.seen_.columns) or not self.neighbors_.is_sound(n_rows, n_rows):
            raise ValueError("its neighbours do not match its ids")

    def exhibits(self) -> list[Exhibit]:
        counts = np.diff(self.neighbors_.starts)
        facts = {"mean number": float(counts.mean()), "share with none": float(np.mean(counts == 0))}
        return [*super().exhibits(), Facts("Neighbours", facts)]

    @property
    def _measure(self) -> tuple[str, float, bool]:
        return self.similarity, self.shrinkage, self.is_implicit_

    @property
    def _blend(self) -> _Blend:
        return _Blend(self._is_user_based, bool(self.is_implicit_), float(self.damping))

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self.baseline_.predict(users, items)
        _add_pair_scores(self.neighbors_, self.seen_, self._blend, users, items, scores)
        return scores

    def _row_scores(self) -> Callable[[np.ndarray], np.ndarray]:
        if self._is_user_based:
            return partial(_row_scores, self.neighbors_, self.seen_, self._blend, self.baseline_)
        return partial(
            _row_scores, self.seen_, self.neighbors_.transposed(len(self.items_)), self._blend, self.baseline_
        )

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        by_item = self.seen_.transposed(len(self.items_))
        own, other = (self.seen_, by_item) if role == "user" else (by_item, self.seen_)
        return partial(most_similar, own, 0, compared(other, own.n_rows, *self._measure))


def _turned_residuals(shard: Sparse, first: int, biases: Biases) -> Sparse:
    return residuals(shard, first, biases.turned)


def _compared(transposed: list[Sparse], n_rows: int, measure: tuple[str, float, bool]) -> Compared:
    return compared(stacked(transposed), n_rows, *measure)


def _neighbors(shard: Sparse, first: int, biases: Biases, everyone: Compared, k: int) -> Sparse:
    return neighbors_of(residuals(shard, first, biases), first, everyone, k)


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
