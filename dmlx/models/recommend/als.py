"""Matrix factorisation with biases, by alternating least squares.

    score(u, i) = mean + user's bias + item's bias + user's factors · item's factors

Ratings stay where they are, in shards by user and by item. In each half of a round, one side's factors go to every
worker, and `least_squares` solves the other side shard by shard. A round moves 4 × factors bytes a user and item to
each worker. A graph holds as many rounds as take some seconds, so the workers seldom wait for the client. Between
graphs the factors go to the client, which ends their lineage and can write them to the journal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from dmlx import engine, rules
from dmlx.data.records import has_form
from dmlx.errors import DmlxError
from dmlx.jit import kernel
from dmlx.models.recommend.estimator import Recommender
from dmlx.models.recommend.least_squares import Fixed, Problem, Solved, fix, solve
from dmlx.models.recommend.lists import Lists, TopScores, by_popularity
from dmlx.models.recommend.ratings import Ratings, Shards
from dmlx.models.recommend.seen import SpreadMatrix
from dmlx.models.recommend.sparse import Sparse
from dmlx.plots.specs import ChartSpec, Lines
from dmlx.sampling.streams import stream_key, uniforms

_START_SIZE, _VECTOR_TERMS, _COLUMNS_AT_ONCE = 0.1, 8, 1024
_RATINGS_A_CORE, _MOST_ROUNDS = 2**26, 50  # in one graph
_COPIES = 6  # of the factors, in a worker: solved, joined and in transit


@dataclass(frozen=True)
class _Factors:
    """score = offset + row's bias + column's bias + row · column, with the product summed in float32, term by term."""

    offset: float
    rows: np.ndarray  # float32 (rows, factors)
    row_biases: np.ndarray  # float64 (rows,)
    columns: np.ndarray  # float32 (factors, columns)
    column_biases: np.ndarray

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        scores = (self.offset + self.row_biases[codes])[:, None] + self.column_biases
        _add_products(self.rows[codes], self.columns, np.empty(_COLUMNS_AT_ONCE, np.float32), scores)
        return scores


class _Progress(NamedTuple):
    losses: list[float]  # after each round
    users: np.ndarray  # the unknowns
    items: np.ndarray


class ALSRecommender(Recommender):
    """Matrix factorisation for explicit or implicit feedback. docs/recommenders.md describes the parameters."""

    _rules: ClassVar[dict[str, rules.Rule]] = Recommender._rules | {
        "n_factors": rules.whole(1, 4096),
        "regularization": rules.number(0, strict=True) | rules.NONE,
        "alpha": rules.number(0),
        "max_iter": rules.whole(1, 100_000),
        "cg_steps": rules.whole(1, 10_000),
        "random_state": rules.SEED,
    }
    _keeps_values = False
    n_factors: int
    regularization: float | None
    alpha: float
    max_iter: int
    cg_steps: int
    random_state: int

    def __init__(
        self,
        n_factors: int = 32,
        *,
        user: str = "user",
        item: str = "item",
        regularization: float | None = None,
        bias_regularization: float = 3.0,
        implicit: bool = False,
        alpha: float = 3.0,
        max_iter: int = 15,
        cg_steps: int = 3,
        min_relevant: float | None = None,
        random_state: int = 0,
    ) -> None:
        self._set_arguments(locals())

    def _bytes_held(self, n_users: int, n_items: int) -> int:
        return _COPIES * 4 * (self.n_factors + 1) * max(n_users, n_items)

    def _learn(self, ratings: Ratings) -> None:
        problem, key, journal = (
            self._problem(ratings),
            stream_key(self.random_state, "als"),
            engine.journal("als-rounds"),
        )
        at_once = min(_MOST_ROUNDS, max(1, _RATINGS_A_CORE * engine.cores() // int(ratings.user_counts.sum())))
        done = journal.entries[-1] if journal.entries else None
        while (n_done := len(done.losses) if done else 0) < self.max_iter:
            done = _advance(ratings, problem, key, done, 1 if journal.is_due else min(at_once, self.max_iter - n_done))
            if not np.isfinite(done.losses).all():
                raise DmlxError("The factors overflowed. Lower alpha, or compress the amounts, as with ln(1 + amount).")
            for step, loss in enumerate(done.losses[n_done:], n_done + 1):
                engine.report_point("training loss", step, loss)
            if journal.is_due:
                journal.replace(done)
        assert done
        self.loss_curve_ = np.array(done.losses)
        self.user_factors_, self.user_biases_ = _unscaled(done.users, problem)
        self.item_factors_, self.item_biases_ = _unscaled(done.items, problem)
        if ratings.matrix is None:
            self.seen_ = SpreadMatrix.of(ratings.by_user, ratings.user_counts, len(ratings.items), has_values=False)
        else:
            self.seen_ = ratings.matrix._replace(values=np.empty(0, np.float32))

    def _problem(self, ratings: Ratings) -> Problem:
        n_factors, penalty = int(self.n_factors), self.regularization or (60.0 if self.is_implicit_ else 12.0)
        penalties = np.full(-(-(n_factors + 1) // _VECTOR_TERMS) * _VECTOR_TERMS, penalty, np.float32)
        penalties[n_factors] = self.bias_regularization
        spread = 1.0 if self.is_implicit_ else ratings.spread or 1.0
        options = self.is_implicit_, float(self.alpha), self.baseline_.mean, spread, int(self.cg_steps)
        return Problem(penalties, n_factors, *options)

    def _check_state(self) -> None:
        super()._check_state()
        sides = (
            (self.users_, self.user_factors_, self.user_biases_),
            (self.items_, self.item_factors_, self.item_biases_),
        )
        for ids, factors, biases in sides:
            n_ids = len(ids)
            if not has_form(factors, np.float32, n_ids, self.n_factors) or not has_form(biases, np.float64, n_ids):
                raise ValueError("its factors do not match its ids")

    def report_items(self) -> list[ChartSpec]:
        curve = {"": (np.arange(1, len(self.loss_curve_) + 1), self.loss_curve_)}
        return [*super().report_items(), Lines("Training objective", "round", "penalised squared error", curve)]

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self.baseline_.mean + self.user_biases_[users] + self.item_biases_[items]
        _add_pair_products(self.user_factors_, self.item_factors_, users, items, scores)
        return scores

    def _row_scores(self) -> Callable[[np.ndarray], np.ndarray]:
        columns = np.ascontiguousarray(self.item_factors_.T)
        return _Factors(self.baseline_.mean, self.user_factors_, self.user_biases_, columns, self.item_biases_)

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        """By the cosine of the factors."""
        is_user = role == "user"
        factors = self.user_factors_ if is_user else self.item_factors_
        lengths = np.linalg.norm(factors.astype(np.float64), axis=1, keepdims=True)
        directions, zeros = (factors / np.where(lengths > 0, lengths, 1)).astype(np.float32), np.zeros(len(factors))
        itself = Sparse(np.arange(len(zeros) + 1), np.arange(len(zeros), dtype=np.int32), np.empty(0, np.float32))
        preference = by_popularity(np.diff(self.seen_.starts) if is_user else self.item_counts_)
        return TopScores(
            _Factors(0.0, directions, zeros, np.ascontiguousarray(directions.T), zeros), preference, itself
        )


@dataclass(frozen=True)
class _Shared:
    """Every worker needs this. Dask cannot see its size, and so does not draw the shards to the worker that made it."""

    fixed: Fixed


def _advance(ratings: Ratings, problem: Problem, key: int, done: _Progress | None, n_rounds: int) -> _Progress:
    """`n_rounds` more, in one graph."""
    if done is None:
        users = ratings.by_user.map("als-start", _start, problem, None)
        items = ratings.by_item.map("als-start", _start, problem, key)
    else:
        users, items = _dealt(done.users, ratings.by_user), _dealt(done.items, ratings.by_item)
    join, measure, losses = engine.stage("als-join", broadcast=True), engine.stage("als-round"), []
    for _ in range(n_rounds):
        users = _solve_side("als-users", ratings.by_user, users, join(_share, items, problem), problem)
        fixed = join(_share, users, problem)
        items = _solve_side("als-items", ratings.by_item, items, fixed, problem)
        losses.append(measure(_objective, items, fixed))
    results = engine.compute([*users, *items, *losses])
    sides = results[: len(users)], results[len(users) : -n_rounds]
    unknowns = (np.concatenate([part.unknowns for part in side]) for side in sides)
    return _Progress([*(done.losses if done else ()), *results[-n_rounds:]], *unknowns)


def _dealt(unknowns: np.ndarray, shards: Shards) -> list[engine.Task]:
    return [engine.broadcast("als-factors", Solved(unknowns[a:b], np.empty(0))) for a, b in pairwise(shards.edges)]


def _share(parts: list[Solved], problem: Problem) -> _Shared:
    return _Shared(fix(parts, problem))


def _start(shard: Sparse, first: int, problem: Problem, key: int | None) -> Solved:
    """Small random factors or, without a key, zeros."""
    unknowns, n = np.zeros((shard.n_rows, len(problem.penalties)), np.float32), problem.n_factors
    if key is not None:
        unknowns[:, :n] = _START_SIZE * (2 * uniforms(key, first * n, (first + shard.n_rows) * n).reshape(-1, n) - 1)
    return Solved(unknowns, np.zeros(shard.n_rows))


def _solve_side(
    name: str, shards: Shards, last: list[engine.Task], fixed: engine.Task, problem: Problem
) -> list[engine.Task]:
    make = engine.stage(name)
    return [make(_solve, shard, own, fixed, problem) for shard, own in zip(shards.nodes, last, strict=True)]


def _solve(shard: Sparse, last: Solved, other: _Shared, problem: Problem) -> Solved:
    return solve(shard, last, other.fixed, problem)


def _objective(solved: list[Solved], other: _Shared) -> float:
    return float(np.concatenate([part.losses for part in solved]).sum()) + other.fixed.penalty


def _unscaled(unknowns: np.ndarray, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """(factors, biases) in the ratings' own units."""
    n = problem.n_factors
    return unknowns[:, :n] * np.float32(problem.spread**0.5), unknowns[:, n].astype(np.float64) * problem.spread


@kernel(writes=("scores",))
def _add_pair_products(
    rows: np.ndarray, columns: np.ndarray, users: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> None:
    for pair in range(len(scores)):
        first, second, total = rows[users[pair]], columns[items[pair]], np.float32(0)
        for term in range(len(first)):
            total += first[term] * second[term]
        scores[pair] += total


@kernel(writes=("totals", "scores"))
def _add_products(rows: np.ndarray, columns: np.ndarray, totals: np.ndarray, scores: np.ndarray) -> None:
    """Unlike BLAS, this gives a row the same sums whichever rows are beside it."""
    for start in range(0, scores.shape[1], len(totals)):
        for row in range(len(rows)):
            own, totals[:] = scores[row, start : start + len(totals)], 0
            for term in range(len(columns)):
                factor, others = rows[row, term], columns[term, start:]
                for column in range(len(own)):
                    totals[column] += factor * others[column]
            for column in range(len(own)):
                own[column] += totals[column]
