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
from functools import partial
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from dmlx import engine, rules, simd
from dmlx.data.records import has_form, stored
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError, ParameterError
from dmlx.jit import kernel
from dmlx.models.recommend.estimator import Recommender
from dmlx.models.recommend.least_squares import ALSParams, FixedSide, SolvedRows, fixed_side, solve_rows
from dmlx.models.recommend.lists import Lists, TopScores, by_popularity
from dmlx.models.recommend.ratings import Ratings, RatingSummary, ShardedMatrix
from dmlx.models.recommend.seen import SpreadMatrix
from dmlx.models.recommend.sparse import Sparse
from dmlx.models.recommend.texts import RECOMMENDER_TEXTS
from dmlx.models.recommend.validation import HeldOutRatings
from dmlx.plots.specs import ChartSpec, Lines
from dmlx.sampling.streams import stream_key, uniforms

_INITIAL_SCALE = 0.1
_COLUMNS_PER_CHUNK = 1024
_SECONDS_PER_TERM = 6e-10  # for one unknown and one rating, in a pass over both sides
_FACTOR_COPIES = 6  # in a worker: solved, joined and in transit
_RATINGS_PENALTY = 12.0  # for a table that is too small to test any
_EVENTS_PENALTY = 20.0
_PENALTY_PER_WEIGHT = 0.1
# The penalties to try, as shares of the largest singular value of pure noise. At 1, noise yields no factors.
_NOISE_SHARES = (1.0, 0.6, 0.35, 0.2, 0.12, 0.07, 0.04)
_TRIAL_ROUNDS = 8
_NEGLIGIBLE = 2.0**-30  # Factors times this change no score, but still have their cosines.


@stored
class Factors(NamedTuple):
    """The factors and biases of both sides."""

    users: np.ndarray  # float32 (users, factors)
    user_biases: np.ndarray
    items: np.ndarray
    item_biases: np.ndarray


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
        The penalty on the squared factors. For ratings, which are first scaled to variance 1, trial fits choose the
        default on held-out ones. For implicit feedback it is 20 plus a tenth of the user's or item's Σ alpha × amount.
    rank_by : {"auto", "rating", "interest"}, default "auto"
        What orders the lists of a model of ratings: the predicted rating, or how likely the user is to pick the item
        and rate it well. "auto" takes the second if popularity clearly beats the first on held-out ratings.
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
    regularization_ : float
        The penalty that was used.
    rank_by_ : {"rating", "interest"}
        What orders the lists.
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
        "rank_by": rules.one_of("auto", "rating", "interest"),
        "alpha": rules.number(0),
        "max_iter": rules.whole(1, 100_000),
        "cg_steps": rules.whole(1, 10_000),
        "random_state": rules.SEED,
    }
    _keeps_values = False
    n_factors: int
    regularization: float | None
    rank_by: str
    alpha: float
    max_iter: int
    cg_steps: int
    random_state: int

    event_factors_: Factors  # of who rated what; only if a model of ratings ranks by interest

    def __init__(
        self,
        n_factors: int = 32,
        *,
        user: str = "user",
        item: str = "item",
        regularization: float | None = None,
        rank_by: str = "auto",
        bias_regularization: float = 3.0,
        implicit: bool = False,
        compress_amounts: bool = True,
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

    def _choose_settings(self, held_out: Callable[[], HeldOutRatings | None], summary: RatingSummary) -> None:
        if self.is_implicit_ and self.rank_by == "rating":
            raise ParameterError("rank_by='rating' needs explicit ratings.", "rank_by")
        self.regularization_ = self.regularization or (_EVENTS_PENALTY if self.is_implicit_ else _RATINGS_PENALTY)
        self._needs_events = self.rank_by == "interest" and not self.is_implicit_
        self._trusts_factors = True
        is_open = self.regularization is None or self.rank_by == "auto"
        if not is_open or (ratings := held_out()) is None:
            return
        counts = (summary.user_counts, summary.item_counts)
        noise = sum(math.sqrt(np.square(rows, dtype=np.float64).sum() / rows.sum()) for rows in counts)
        penalties = [self.regularization] if self.regularization else [share * noise for share in _NOISE_SHARES]
        fit = partial(
            ratings.fit, self, rank_by="rating", min_relevant=None, max_iter=min(self.max_iter, _TRIAL_ROUNDS)
        )
        self.regularization_, trial, beats_biases = ratings.best(
            (value, fit(regularization=value)) for value in penalties
        )
        self._trusts_factors = beats_biases or self.regularization is not None
        self._needs_events |= self.rank_by == "auto" and ratings.prefers_popularity(trial)

    def _learn(self, ratings: Ratings) -> None:
        is_default = self.regularization is None
        params = self._params(ratings, self.regularization_, self.is_implicit_, grows=self.is_implicit_ and is_default)
        losses, factors = self._factorise(ratings, params)
        self.loss_curve_ = np.array(losses)
        if not self.__dict__.pop("_trusts_factors"):
            users, items = (side * np.float32(_NEGLIGIBLE) for side in (factors.users, factors.items))
            factors = Factors(users, self.baseline_.users, items, self.baseline_.items)
        self.user_factors_, self.user_biases_, self.item_factors_, self.item_biases_ = factors
        if self.__dict__.pop("_needs_events"):
            events = ratings.with_values(partial(_as_amounts, ratings.summary.range[0], ratings.summary.mean))
            with engine.span("lists"):
                _, self.event_factors_ = self._factorise(
                    events, self._params(events, _EVENTS_PENALTY, True, grows=True)
                )
        if ratings.matrix is None:
            counts = ratings.summary.user_counts
            self.seen_ = SpreadMatrix.of(ratings.by_user, counts, len(ratings.items), has_values=False)
        else:
            self.seen_ = ratings.matrix._replace(values=np.empty(0, np.float32))

    def _factorise(self, ratings: Ratings, params: ALSParams) -> tuple[list[float], Factors]:
        arguments = (ratings, params, stream_key(self.random_state, "als"), self.max_iter)
        (state,) = engine.iterate(
            "als-round", _als_steps, *arguments, total=self.max_iter, count=_count_rounds, keep_all=False
        )
        return state.losses, Factors(*_in_rating_units(state.users, params), *_in_rating_units(state.items, params))

    def _params(self, ratings: Ratings, penalty: float, is_implicit: bool, *, grows: bool) -> ALSParams:
        """With `grows`, the penalty rises with a row's weight, so that the factors do not memorise popular items."""
        n_factors = int(self.n_factors)
        width = math.ceil((n_factors + 1) / simd.WIDTH) * simd.WIDTH
        penalties = np.full(width, penalty, np.float32)
        penalties[n_factors] = self.bias_regularization
        return ALSParams(
            penalties,
            n_factors,
            is_implicit=is_implicit,
            alpha=float(self.alpha),
            mean=self.baseline_.mean,
            scale=1.0 if is_implicit else ratings.summary.std or 1.0,
            cg_steps=int(self.cg_steps),
            penalty_per_weight=_PENALTY_PER_WEIGHT if grows else 0.0,
        )

    def _check_state(self) -> None:
        super()._check_state()
        sides = (
            (len(self.users_), self.user_factors_, self.user_biases_),
            (len(self.items_), self.item_factors_, self.item_biases_),
            (len(self.users_), *self._list_factors[:2]),
            (len(self.items_), *self._list_factors[2:]),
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
        users, user_biases, items, item_biases = self._list_factors
        offset = self.baseline_.mean if self._lists_by_rating else 0.0
        return _FactorScorer(offset, users, user_biases, np.ascontiguousarray(items.T), item_biases)

    @property
    def _list_factors(self) -> Factors:
        own = Factors(self.user_factors_, self.user_biases_, self.item_factors_, self.item_biases_)
        return vars(self).get("event_factors_", own)

    @property
    def _lists_by_rating(self) -> bool:
        return not self.is_implicit_ and "event_factors_" not in vars(self)

    @property
    def rank_by_(self) -> str:
        """What orders the lists: "rating" or "interest"."""
        return "rating" if self._lists_by_rating else "interest"

    def _similar(self, role: str) -> Callable[[np.ndarray, int], Lists]:
        """Similarity is the cosine of the factors that make the lists."""
        is_user = role == "user"
        factors = self._list_factors.users if is_user else self._list_factors.items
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
            raise DmlxError("The factors overflowed. Lower alpha, or set compress_amounts=True.")
        for number, loss in enumerate(state.losses[n_done:], n_done + 1):
            engine.report_point("training loss", number, loss)
        yield state


def _as_amounts(low: float, mean: float, ratings: np.ndarray) -> np.ndarray:
    """Return amounts that are 0 for the lowest rating, and 1 for the mean one."""
    return np.minimum((ratings - low) / (mean - low), 2.0) if mean > low else np.ones(len(ratings))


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
    return SolvedRows(unknowns, np.empty(0), np.empty(0))


def _send_to_shards(unknowns: np.ndarray, shards: ShardedMatrix) -> list[engine.Task]:
    by_shard = (unknowns[start:stop] for start, stop in pairwise(shards.edges))
    return [engine.broadcast("als-factors", SolvedRows(rows, np.empty(0), np.empty(0))) for rows in by_shard]


def _fix(shards: list[SolvedRows], params: ALSParams) -> _HiddenSize:
    return _HiddenSize(fixed_side(shards, params))


def _solve_side(
    name: str, shards: ShardedMatrix, previous: list[engine.Task], fixed: engine.Task, params: ALSParams
) -> list[engine.Task]:
    make = engine.stage(name)
    return [make(_solve_shard, shard, rows, fixed, params) for shard, rows in zip(shards.tasks, previous, strict=True)]


def _solve_shard(shards: Sequence[Sparse], previous: SolvedRows, fixed: _HiddenSize, params: ALSParams) -> SolvedRows:
    return solve_rows(shards[0], previous, fixed.side, params)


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
