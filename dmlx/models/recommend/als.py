"""Matrix factorisation with biases, by alternating least squares.

    score(u, i) = mean + user's bias + item's bias + user's factors · item's factors

The ratings stay where they are, in shards by user and by item. In each half of a round, one side's factors go to every
worker, and `least_squares` solves the other side shard by shard. So a round moves 4 × factors bytes for each user and
item to each worker. A step of the loop is one task graph of as many rounds as take some seconds, so that the workers
seldom wait for the driver. Between steps the factors return to the driver, where the engine can checkpoint them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from dmlx import engine, rules, simd
from dmlx.data.records import has_form
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError
from dmlx.jit import kernel
from dmlx.models.recommend.estimator import RECOMMENDER_TEXTS, Recommender
from dmlx.models.recommend.least_squares import ALSParams, FixedSide, SolvedRows, fixed_side, solve_rows
from dmlx.models.recommend.lists import Lists, TopScores, by_popularity
from dmlx.models.recommend.ratings import Ratings, ShardedMatrix
from dmlx.models.recommend.seen import SpreadMatrix
from dmlx.models.recommend.sparse import Sparse
from dmlx.plots.specs import ChartSpec, Lines
from dmlx.sampling.streams import stream_key, uniforms

_INITIAL_SCALE = 0.1
_COLUMNS_PER_CHUNK = 1024
_SECONDS_PER_TERM = 6e-10  # for one unknown and one rating, in a pass over both sides
_FACTOR_COPIES = 6  # in a worker: solved, joined and in transit


@fill_docstring(**RECOMMENDER_TEXTS)
class ALSRecommender(Recommender):
    """Matrix factorisation by alternating least squares, for ratings or for implicit feedback.

    A score is the mean, plus the user's and the item's biases, plus the product of their factors. For ratings, the loss
    is the squared error of the known ones. For implicit feedback it covers all pairs: a seen pair should score 1, with
    weight 1 + `alpha` × amount, and any other pair 0, with weight 1.

    Parameters
    ----------
    n_factors : int, default 32
        The number of factors of each user and item, up to 4,096.
    $id_columns
    regularization : float, optional
        The penalty on the squared factors. The default is 12 for ratings, which are first scaled to variance 1, and 60
        for implicit feedback. Tune it first: too high a value leaves only the biases.
    $bias_regularization
    $implicit
    alpha : float, default 3.0
        For implicit feedback, how much each unit of amount adds to a seen pair's weight.
    max_iter : int, default 15
        The number of rounds. Each solves all the users and then all the items.
    cg_steps : int, default 3
        The conjugate-gradient steps for each user or item in a round. ``n_factors + 1`` steps solve it exactly.
    $min_relevant
    $random_state

    Attributes
    ----------
    user_factors_, item_factors_ : ndarray of shape (n_users, n_factors) and (n_items, n_factors)
        The factors.
    user_biases_, item_biases_ : ndarray of shape (n_users,) and (n_items,)
        The biases.
    loss_curve_ : ndarray of shape (max_iter,)
        The penalised squared error after each round.
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> ratings = {"user": [1, 1, 2, 2, 3], "item": ["a", "b", "a", "c", "b"], "stars": [5, 3, 4, 1, 2]}
    >>> model = dmlx.ALSRecommender(2, max_iter=3).fit(ratings, "stars")
    >>> model.recommend(3, n=2).to_pandas()["item"].tolist()
    ['a', 'c']
    """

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

    def _bytes_per_worker(self, n_users: int, n_items: int) -> int:
        return _FACTOR_COPIES * 4 * (self.n_factors + 1) * max(n_users, n_items)

    def _seconds_to_learn(self, rows_per_user: np.ndarray, rows_per_item: np.ndarray) -> float:
        n_unknowns = int(self.n_factors) + 1
        n_gram_rows = (len(rows_per_user) + len(rows_per_item)) * n_unknowns
        n_passes = int(self.max_iter) * (int(self.cg_steps) + 1)
        return _SECONDS_PER_TERM * n_passes * n_unknowns * (float(rows_per_user.sum()) + n_gram_rows / 4)

    def _learn(self, ratings: Ratings) -> None:
        params = self._params(ratings)
        key = stream_key(self.random_state, "als")
        (state,) = engine.iterate(
            "als-round",
            _als_steps,
            ratings,
            params,
            key,
            self.max_iter,
            total=self.max_iter,
            count=_count_rounds,
            keep_all=False,
        )
        self.loss_curve_ = np.array(state.losses)
        self.user_factors_, self.user_biases_ = _in_rating_units(state.users, params)
        self.item_factors_, self.item_biases_ = _in_rating_units(state.items, params)
        if ratings.matrix is None:
            counts = ratings.summary.user_counts
            self.seen_ = SpreadMatrix.of(ratings.by_user, counts, len(ratings.items), has_values=False)
        else:
            self.seen_ = ratings.matrix._replace(values=np.empty(0, np.float32))

    def _params(self, ratings: Ratings) -> ALSParams:
        n_factors = int(self.n_factors)
        width = math.ceil((n_factors + 1) / simd.WIDTH) * simd.WIDTH
        penalties = np.full(width, self.regularization or (60.0 if self.is_implicit_ else 12.0), np.float32)
        penalties[n_factors] = self.bias_regularization
        return ALSParams(
            penalties,
            n_factors,
            is_implicit=self.is_implicit_,
            alpha=float(self.alpha),
            mean=self.baseline_.mean,
            scale=1.0 if self.is_implicit_ else ratings.summary.std or 1.0,
            cg_steps=int(self.cg_steps),
        )

    def _check_state(self) -> None:
        super()._check_state()
        sides = (
            (len(self.users_), self.user_factors_, self.user_biases_),
            (len(self.items_), self.item_factors_, self.item_biases_),
        )
        for n_ids, factors, biases in sides:
            if not has_form(factors, np.float32, n_ids, self.n_factors) or not has_form(biases, np.float64, n_ids):
                raise ValueError("its factors do not match its ids")

    def report_items(self) -> list[ChartSpec]:
        """Return what a report shows: the size of the training data, and the loss by round."""
        curve = {"": (np.arange(1, len(self.loss_curve_) + 1), self.loss_curve_)}
        return [*super().report_items(), Lines("Training objective", "round", "penalised squared error", curve)]

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = self.baseline_.mean + self.user_biases_[users] + self.item_biases_[items]
        _add_pair_products(self.user_factors_, self.item_factors_, users, items, scores)
        return scores

    def _row_scorer(self) -> Callable[[np.ndarray], np.ndarray]:
        columns = np.ascontiguousarray(self.item_factors_.T)
        return _FactorScorer(self.baseline_.mean, self.user_factors_, self.user_biases_, columns, self.item_biases_)

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        """Similarity is the cosine of the factors."""
        is_user = role == "user"
        factors = self.user_factors_ if is_user else self.item_factors_
        n_ids = len(factors)
        lengths = np.linalg.norm(factors.astype(np.float64), axis=1, keepdims=True)
        directions = (factors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
        no_biases = np.zeros(n_ids)
        cosines = _FactorScorer(0.0, directions, no_biases, np.ascontiguousarray(directions.T), no_biases)
        diagonal = Sparse(np.arange(n_ids + 1), np.arange(n_ids, dtype=np.int32), np.empty(0, np.float32))
        tie_order = by_popularity(np.diff(self.seen_.starts) if is_user else self.item_counts_)
        return TopScores(cosines, tie_order, excluded=diagonal)


class _ALSState(NamedTuple):
    losses: list[float]  # after each round so far
    users: np.ndarray  # `SolvedRows.unknowns` of all the users
    items: np.ndarray


@dataclass(frozen=True)
class _HiddenSize:
    """Every worker needs this value. Dask cannot see its size, and so does not move the shards to where it is."""

    side: FixedSide


def _als_steps(
    ratings: Ratings, finished: list[_ALSState], params: ALSParams, key: int, max_iter: int
) -> Iterator[_ALSState]:
    """Yield the state after each graph of rounds. This is for `engine.iterate`."""
    work_per_round = int(ratings.summary.user_counts.sum()) * len(params.penalties) * (params.cg_steps + 1)
    rounds_per_step = max(1, engine.tuning.als_work_per_step * engine.cores() // work_per_round)
    rounds_per_step = min(rounds_per_step, engine.tuning.max_als_rounds_per_step)
    state = finished[-1] if finished else None
    for n_done in range(_count_rounds(finished), max_iter, rounds_per_step):
        state = _run_rounds(ratings, params, key, state, min(rounds_per_step, max_iter - n_done))
        if not np.isfinite(state.losses).all():
            raise DmlxError("The factors overflowed. Lower alpha, or compress the amounts, as with ln(1 + amount).")
        for number, loss in enumerate(state.losses[n_done:], n_done + 1):
            engine.report_point("training loss", number, loss)
        yield state


def _count_rounds(finished: list[_ALSState]) -> int:
    return len(finished[-1].losses) if finished else 0


def _run_rounds(ratings: Ratings, params: ALSParams, key: int, state: _ALSState | None, n_rounds: int) -> _ALSState:
    """Return the state after `n_rounds` more rounds, which are one task graph."""
    if state is None:
        users = ratings.by_user.map("als-start", _initial_rows, params, None)
        items = ratings.by_item.map("als-start", _initial_rows, params, key)
    else:
        users = _send_to_shards(state.users, ratings.by_user)
        items = _send_to_shards(state.items, ratings.by_item)
    join = engine.stage("als-join", broadcast=True)
    measure = engine.stage("als-loss")
    losses = []
    for _ in range(n_rounds):
        fixed_items = join(_fix, items, params)
        users = _solve_side("als-users", ratings.by_user, users, fixed_items, params)
        fixed_users = join(_fix, users, params)
        items = _solve_side("als-items", ratings.by_item, items, fixed_users, params)
        losses.append(measure(_objective, items, fixed_users))
    results = engine.compute([*users, *items, *losses])
    return _ALSState(
        losses=[*(state.losses if state else ()), *results[-n_rounds:]],
        users=np.concatenate([shard.unknowns for shard in results[: len(users)]]),
        items=np.concatenate([shard.unknowns for shard in results[len(users) : -n_rounds]]),
    )


def _initial_rows(shard: Sparse, first: int, params: ALSParams, key: int | None) -> SolvedRows:
    """Return small random factors or, without a key, zeros."""
    unknowns = np.zeros((shard.n_rows, len(params.penalties)), np.float32)
    if key is not None:
        n_factors = params.n_factors
        draws = uniforms(key, first * n_factors, (first + shard.n_rows) * n_factors).reshape(-1, n_factors)
        unknowns[:, :n_factors] = _INITIAL_SCALE * (2 * draws - 1)
    return SolvedRows(unknowns, np.zeros(shard.n_rows))


def _send_to_shards(unknowns: np.ndarray, shards: ShardedMatrix) -> list[engine.Task]:
    by_shard = (unknowns[start:stop] for start, stop in pairwise(shards.edges))
    return [engine.broadcast("als-factors", SolvedRows(rows, np.empty(0))) for rows in by_shard]


def _fix(shards: list[SolvedRows], params: ALSParams) -> _HiddenSize:
    return _HiddenSize(fixed_side(shards, params))


def _solve_side(
    name: str, shards: ShardedMatrix, previous: list[engine.Task], fixed: engine.Task, params: ALSParams
) -> list[engine.Task]:
    make = engine.stage(name)
    return [make(_solve_shard, shard, rows, fixed, params) for shard, rows in zip(shards.tasks, previous, strict=True)]


def _solve_shard(stored: Sequence[Sparse], previous: SolvedRows, fixed: _HiddenSize, params: ALSParams) -> SolvedRows:
    return solve_rows(stored[0], previous, fixed.side, params)


def _objective(shards: list[SolvedRows], fixed: _HiddenSize) -> float:
    return float(np.concatenate([shard.losses for shard in shards]).sum()) + fixed.side.penalty


def _in_rating_units(unknowns: np.ndarray, params: ALSParams) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors and the biases, with the ratings' scaling undone."""
    factors = unknowns[:, : params.n_factors] * np.float32(params.scale**0.5)
    biases = unknowns[:, params.n_factors].astype(np.float64) * params.scale
    return factors, biases


@dataclass(frozen=True)
class _FactorScorer:
    """Scores some rows against all columns: offset + row's bias + column's bias + row · column."""

    offset: float
    rows: np.ndarray  # float32 (rows, factors)
    row_biases: np.ndarray  # float64 (rows,)
    columns: np.ndarray  # float32 (factors, columns)
    column_biases: np.ndarray  # float64 (columns,)

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        scores = (self.offset + self.row_biases[codes])[:, None] + self.column_biases
        _add_products(self.rows[codes], self.columns, np.empty(_COLUMNS_PER_CHUNK, np.float32), scores)
        return scores


@kernel(writes=("scores",))
def _add_pair_products(
    user_factors: np.ndarray, item_factors: np.ndarray, users: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> None:
    for pair in range(len(scores)):
        user = user_factors[users[pair]]
        item = item_factors[items[pair]]
        total = np.float32(0)
        for term in range(len(user)):
            total += user[term] * item[term]
        scores[pair] += total


@kernel(writes=("totals", "scores"))
def _add_products(rows: np.ndarray, columns: np.ndarray, totals: np.ndarray, scores: np.ndarray) -> None:
    """Add rows × columns to `scores`. Unlike BLAS, this gives a row the same sums whichever rows are beside it."""
    for start in range(0, scores.shape[1], len(totals)):
        for row in range(len(rows)):
            chunk = scores[row, start : start + len(totals)]
            totals[:] = 0
            for term in range(len(columns)):
                factor = rows[row, term]
                others = columns[term, start:]
                for column in range(len(chunk)):
                    totals[column] += factor * others[column]
            for column in range(len(chunk)):
                chunk[column] += totals[column]
