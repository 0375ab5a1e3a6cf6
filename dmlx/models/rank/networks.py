"""RankNet, LambdaRank and ListNet: a linear or one-hidden-layer scorer of standardised terms.

They minimise (Σ weight × a query's loss + alpha × ‖θ‖² / 2) / Σ weight by L-BFGS. A shuffle brings each query's rows
together once, and `engine.solve` caches them. A step is then one pass, in which each partition sends back a gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from dmlx import engine, rules
from dmlx.data.dataset import Dataset
from dmlx.data.encoding import Encoding, Terms, fit_encoding
from dmlx.data.groups import row_bytes
from dmlx.data.weighting import typical_weight_ratio, with_level_shares
from dmlx.docstrings import fill_docstring
from dmlx.errors import ParameterError
from dmlx.jit import kernel
from dmlx.models.compiled import compiled
from dmlx.models.linear.estimator import warn_unless_converged
from dmlx.models.rank.base import Ranker
from dmlx.models.rank.queries import (
    Queries,
    QueryBlock,
    QueryDerivatives,
    lambdarank_derivatives,
    listnet_derivatives,
    query_blocks,
    ranknet_derivatives,
)
from dmlx.optimize import lanes, lbfgs
from dmlx.optimize.line_search import Solution
from dmlx.optimize.scores import LinearScorer, linear_scores
from dmlx.plots.specs import ChartSpec, Facts, Lines
from dmlx.sampling.streams import stream_key, uniforms

_STEPS_PER_RANKING = 10  # that LambdaRank takes before it ranks the rows again
_MAX_HIDDEN_WEIGHTS = 10**7  # L-BFGS keeps about 50 copies of them

_fill_docstring = fill_docstring(
    hidden_units="""
        hidden_units : int, default 0
            The number of tanh units in the hidden layer, at most 4,096. With 0 the scorer is linear.
        """,
    penalty_and_limits="""
        alpha : float, default 1.0
            The strength of the penalty alpha × ‖weights‖² / 2, beside the sum of the queries' losses.
        max_iter : int, default 100
            The most steps of L-BFGS.
        tol : float, default 1e-5
            The fit ends when a step gains less than this share of the loss.
        """,
    attributes="""
        history_ : ndarray of shape ``(n_iter_,)``
            The mean loss of a query, plus the penalty, after each step.
        n_iter_ : int
            The number of steps.
        converged_ : bool
            Whether the fit met `tol`. If not, `fit` gave a `ConvergenceWarning`.
        """,
)


class EncodedQueries(NamedTuple):
    """A block of whole queries, as the fit caches it."""

    terms: Terms
    queries: Queries


class NetworkParams(NamedTuple):
    """All that the solver needs to know of a ranker."""

    # An importable function of queries, their scores and, for LambdaRank, the scores that rank them.
    derivatives: Callable[..., QueryDerivatives]
    has_hidden: bool
    alpha: float
    max_iter: int
    tol: float
    weight_ratio: float = 1.0


@dataclass
class NetworkObjective:
    """The mean loss of a query plus the penalty. Each call is one pass, and gives the value and the gradient."""

    rows: engine.Blocks  # of `EncodedQueries`
    params: NetworkParams
    _n_passes: int = 0

    def __call__(self, weights: np.ndarray, ranked_by: np.ndarray | None = None) -> tuple[float, np.ndarray]:
        reduction = engine.Reduction("rank-pass", _block_sums)
        loss, gradient, total_weight = self.rows.aggregate(reduction, weights, ranked_by, self.params)
        alpha = self.params.alpha
        value = (loss + alpha * (weights**2).sum() / 2) / total_weight
        engine.report_point("training loss", self._n_passes, value)
        self._n_passes += 1
        return value, (gradient + alpha * weights) / total_weight


def _minimize(rows: engine.Blocks, start: np.ndarray, params: NetworkParams) -> Solution:
    objective = NetworkObjective(rows, params)
    return lbfgs.minimize(objective, start, max_iter=params.max_iter, tol=params.tol, weight_ratio=params.weight_ratio)


def _minimize_with_reranking(rows: engine.Blocks, start: np.ndarray, params: NetworkParams) -> Solution:
    """LambdaRank's pair weights follow the ranking, which has no gradient. So fix the ranking for a few steps each."""
    objective = NetworkObjective(rows, params)
    point = start
    history: list[float] = []
    while True:
        n_steps = min(_STEPS_PER_RANKING, params.max_iter - len(history[1:]))
        point, values, converged, _ = lbfgs.minimize(
            partial(objective, ranked_by=point),
            point,
            max_iter=n_steps,
            tol=params.tol,
            weight_ratio=params.weight_ratio,
        )
        history += values[1:] if history else values
        is_settled = values[0] - values[-1] <= params.tol * values[0]
        has_failed = not converged and len(values) <= n_steps  # its line search found no step
        if is_settled or len(history) > params.max_iter:
            return Solution(point, history, is_settled and not has_failed)


def _encode(block: QueryBlock, encoding: Encoding) -> EncodedQueries:
    return EncodedQueries(encoding(block.rows, np.float32), block.queries)


def _forward(terms: Terms, weights: np.ndarray, has_hidden: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores, and the units' activations."""
    return _activate(linear_scores(terms, weights), weights, has_hidden)


def _activate(units: np.ndarray, weights: np.ndarray, has_hidden: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return what `_forward` does, given the units' inputs, which are overwritten."""
    if not has_hidden:
        return units[:, 0], units
    np.tanh(units, out=units)
    outputs = np.concatenate([[0.0], weights[:, -1]])[None]
    return linear_scores(Terms(units, np.empty((len(units), 0), np.int32)), outputs)[:, 0], units


def _block_sums(
    block: EncodedQueries, weights: np.ndarray, ranked_by: np.ndarray | None, params: NetworkParams
) -> tuple[float, np.ndarray, float]:
    """Worker code: return the block's weighted loss, its gradient by backpropagation, and the queries' weight."""
    terms, queries = block
    scores, units = _forward(terms, weights, params.has_hidden)
    ranking = () if ranked_by is None else (_forward(terms, ranked_by, params.has_hidden)[0],)
    derivatives = params.derivatives(queries, scores, *ranking)
    deltas = derivatives.gradients * queries.by_row(queries.weights)  # by each row's score
    padded = lanes.padded(np.zeros(weights.shape), first=1)
    gradient = padded[:, : weights.shape[1]]
    if params.has_hidden:
        gradient[:, -1] = deltas @ units
    _add_gradients(terms, deltas, units, weights[:, -1] if params.has_hidden else np.empty(0), padded)
    return float((derivatives.losses * queries.weights).sum()), gradient, float(queries.weights.sum())


@kernel(writes=("gradient",))
def _add_gradients(
    terms: Terms, deltas: np.ndarray, units: np.ndarray, output_weights: np.ndarray, gradient: np.ndarray
) -> None:
    """Add each row's terms times the derivative by each unit's input. A linear scorer has no `output_weights`."""
    for row in range(len(deltas)):
        for unit in range(len(gradient)):
            delta = deltas[row]
            if len(output_weights):
                delta *= output_weights[unit] * (1 - units[row, unit] ** 2)
            by_term = gradient[unit, 1:]
            gradient[unit, 0] += delta
            lanes.add_multiple(terms.dense[row], delta, by_term)
            for level in terms.active[row]:
                if level >= 0:
                    by_term[level] += delta


class _NetworkRanker(Ranker):
    """A subclass defines `_derivatives`."""

    _solver = staticmethod(_minimize)
    _rules: ClassVar[dict[str, rules.Rule]] = {
        "hidden_units": rules.whole(0, 4096),
        "alpha": rules.number(0),
        "max_iter": rules.whole(1, 10**6),
        "tol": rules.number(0),
        "categorical_features": rules.COLUMNS,
        "random_state": rules.SEED,
    }

    hidden_units: int
    alpha: float
    max_iter: int
    tol: float
    random_state: int

    encoding_: Encoding
    # A row for each hidden unit: its bias, its weights and last its output weight. A linear scorer has one row, and
    # no output weight.
    weights_: np.ndarray

    @property
    def _derivatives(self) -> Callable[..., QueryDerivatives]:
        raise NotImplementedError

    def _fit(self, data: Dataset) -> None:
        self.encoding_ = fit_encoding(data.features, standardize=True)
        n_weights = int(self.hidden_units) * self.encoding_.n_terms
        if n_weights > _MAX_HIDDEN_WEIGHTS:
            raise ParameterError(
                f"hidden_units={self.hidden_units:,} needs {n_weights:,} weights for {self.encoding_.n_terms:,} terms, "
                f"and the limit is {_MAX_HIDDEN_WEIGHTS:,}.",
                "hidden_units",
            )
        weight_ratio = typical_weight_ratio(data)
        self.encoding_ = with_level_shares(self.encoding_, data, recount=weight_ratio < 1)
        blocks = query_blocks(data, self.random_state).map(_encode, engine.broadcast("rank-terms", self.encoding_))
        n_bytes = len(data.table) * row_bytes(len(data.column_names))
        has_hidden = bool(self.hidden_units)
        params = NetworkParams(self._derivatives, has_hidden, self.alpha, self.max_iter, self.tol, weight_ratio)
        start = self._initial_weights()
        solution = engine.solve("rank", self._solver, blocks, start, params, n_bytes=n_bytes, overflow="spill")
        self.weights_ = solution.point
        self.converged_ = bool(solution.converged)
        self.history_ = np.array(solution.history[1:])
        self.n_iter_ = len(self.history_)
        warn_unless_converged(self, solution, self.max_iter, "steps")

    def _initial_weights(self) -> np.ndarray:
        """Return zeros, or for a hidden layer, weights that give inputs of about unit variance and a small output."""
        n_terms = self.encoding_.n_terms
        n_units = self.hidden_units
        if not n_units:
            return np.zeros((1, 1 + n_terms))
        normals = ndtri(uniforms(stream_key(self.random_state, "network"), 0, n_units * (n_terms + 2)))
        deviations = np.append(np.full(1 + n_terms, len(self.columns_) + 1.0), n_units) ** -0.5
        return normals.reshape(n_units, -1) * deviations

    def _takes_plain_rows(self) -> bool:
        return True

    def _predict(self, rows: pa.Table) -> np.ndarray:
        inputs = compiled(self, LinearScorer, self.encoding_, self.weights_)(rows)
        return _activate(inputs, self.weights_, bool(self.hidden_units))[0]

    def _check_state(self) -> None:
        shape = (max(1, self.hidden_units), 1 + self.encoding_.n_terms + bool(self.hidden_units))
        if not self.encoding_.is_sound() or self.weights_.shape != shape or self.weights_.dtype != np.float64:
            raise ValueError("its weights do not match its columns")

    def report_items(self) -> list[ChartSpec]:
        curve = {"": (np.arange(self.n_iter_) + 1, self.history_)}
        chart = [Lines("Training loss", "steps", "mean loss of a query, plus penalty", curve)] if self.n_iter_ else []
        return [*chart, Facts("Training", {"steps": self.n_iter_, "converged": "yes" if self.converged_ else "no"})]


class _PairwiseRanker(_NetworkRanker):
    _rules: ClassVar[dict[str, rules.Rule]] = _NetworkRanker._rules | {"truncation": rules.whole(1, 2**31)}
    truncation: int

    def __init__(
        self,
        *,
        hidden_units: int = 0,
        truncation: int = 30,
        alpha: float = 1.0,
        max_iter: int = 100,
        tol: float = 1e-5,
        categorical_features: Any = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())


@_fill_docstring
class RankNet(_PairwiseRanker):
    """A ranker that minimises the logistic loss of pairs of rows with different labels.

    A query's loss is the mean over its pairs. The scorer is linear in the standardised terms, or has one hidden layer.

    Parameters
    ----------
    $hidden_units
    truncation : int, default 30
        A query's rows are shuffled, and each is paired with this many of those after it.
    $penalty_and_limits
    $categorical_features
    $random_state

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[0.1], [0.5], [0.9], [0.2], [0.8]]
    >>> ranker = dmlx.RankNet().fit(X, [0, 1, 2, 0, 1], groups=["a", "a", "a", "b", "b"])
    >>> int(ranker.predict([[0.3], [0.7], [0.4]]).argmax())
    1
    """

    @property
    def _derivatives(self) -> Callable[..., QueryDerivatives]:
        return partial(ranknet_derivatives, truncation=int(self.truncation))


@_fill_docstring
class LambdaRank(_PairwiseRanker):
    """A ranker like `RankNet`, in which each pair is weighted by the change in NDCG that swapping it would make.

    It ranks the rows again every ten steps, so its loss need not fall at those.

    Parameters
    ----------
    $hidden_units
    truncation : int, default 30
        This many rows at the top of a query's current ranking are each paired with every row below them.
    $penalty_and_limits
    $categorical_features
    $random_state

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[0.1], [0.5], [0.9], [0.2], [0.8]]
    >>> ranker = dmlx.LambdaRank().fit(X, [0, 1, 2, 0, 1], groups=["a", "a", "a", "b", "b"])
    >>> int(ranker.predict([[0.3], [0.7], [0.4]]).argmax())
    1
    """

    _solver = staticmethod(_minimize_with_reranking)

    @property
    def _derivatives(self) -> Callable[..., QueryDerivatives]:
        return partial(lambdarank_derivatives, truncation=int(self.truncation))


@_fill_docstring
class ListNet(_NetworkRanker):
    """A ranker that minimises the divergence of softmax(scores) from softmax(labels) in each query.

    The scorer is linear in the standardised terms, or has one hidden layer.

    Parameters
    ----------
    $hidden_units
    $penalty_and_limits
    $categorical_features
    $random_state

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[0.1], [0.5], [0.9], [0.2], [0.8]]
    >>> ranker = dmlx.ListNet().fit(X, [0, 1, 2, 0, 1], groups=["a", "a", "a", "b", "b"])
    >>> int(ranker.predict([[0.3], [0.7], [0.4]]).argmax())
    1
    """

    def __init__(
        self,
        *,
        hidden_units: int = 0,
        alpha: float = 1.0,
        max_iter: int = 100,
        tol: float = 1e-5,
        categorical_features: Any = None,
        random_state: int | None = 0,
    ) -> None:
        self._set_arguments(locals())

    @property
    def _derivatives(self) -> Callable[..., QueryDerivatives]:
        return listnet_derivatives
