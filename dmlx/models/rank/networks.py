"""RankNet, LambdaRank and ListNet: a linear or one-hidden-layer scorer of standardised terms.

They minimise (Σ weight × a query's loss + alpha × |θ|² / 2) / Σ weight by L-BFGS on the client. A shuffle brings each
query's rows together once. A step is then one pass and one round trip, in which each block sends a gradient.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from dmlx import engine, rules
from dmlx.data.dataset import Dataset
from dmlx.data.encoding import Encoding, Terms, fit_encoding
from dmlx.data.groups import row_bytes
from dmlx.data.weighting import typical_weight_ratio, with_level_shares
from dmlx.engine.caching import reserve
from dmlx.engine.replay import Replay
from dmlx.errors import ParameterError
from dmlx.jit import kernel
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
from dmlx.optimize.lbfgs import minimize
from dmlx.optimize.line_search import Solution
from dmlx.optimize.objective import shipped
from dmlx.optimize.scores import linear_scores, predicted_scores
from dmlx.plots.specs import ChartSpec, Facts, Lines
from dmlx.sampling.streams import stream_key, uniforms

_STEPS_A_RANKING = 10  # that LambdaRank takes before it ranks the rows again
_MOST_HIDDEN_WEIGHTS = 10**7  # L-BFGS keeps about 50 copies of them


class _Rows(NamedTuple):
    terms: Terms
    queries: Queries


class _Passes:
    """An objective that can be resumed and watched."""

    def __init__(self, objective: Callable[..., tuple[float, np.ndarray]]) -> None:
        self._objective, self._replay, self._steps = objective, Replay("rank-passes"), count()

    def __call__(self, *args: Any) -> tuple[float, np.ndarray]:
        value, gradient = self._replay(self._objective, *args)
        engine.report_point("training loss", next(self._steps), value)
        return value, gradient


class _Network(Ranker):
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

    def _fit(self, data: Dataset) -> None:
        self.encoding_ = fit_encoding(data.features, standardize=True)
        if (n_weights := int(self.hidden_units) * self.encoding_.n_terms) > _MOST_HIDDEN_WEIGHTS:
            raise ParameterError(
                f"hidden_units={self.hidden_units:,} needs {n_weights:,} weights for {self.encoding_.n_terms:,} terms, "
                f"and the limit is {_MOST_HIDDEN_WEIGHTS:,}.",
                "hidden_units",
            )
        weight_ratio = typical_weight_ratio(data)
        self.encoding_ = with_level_shares(self.encoding_, data, recount=weight_ratio < 1)
        blocks = query_blocks(data, self.random_state).map(_encode, engine.broadcast("rank-terms", self.encoding_))
        blocks = blocks.map(reserve(len(data.table) * row_bytes(len(data.column_names)))).persist("rank-rows")
        solution = self._solve(_Passes(partial(self._objective, blocks)), self._initial_weights(), weight_ratio)
        self.weights_, self.converged_ = solution.point, bool(solution.converged)
        self.history_, self.n_iter_ = np.array(solution.history[1:]), len(solution.history) - 1
        warn_unless_converged(self, solution, self.max_iter, "steps")

    def _initial_weights(self) -> np.ndarray:
        """A hidden unit starts with inputs of about unit variance, and a small output."""
        n_terms, n_units = self.encoding_.n_terms, self.hidden_units
        if not n_units:
            return np.zeros((1, 1 + n_terms))
        weights = ndtri(uniforms(stream_key(self.random_state, "network"), 0, n_units * (n_terms + 2)))
        spreads = np.append(np.full(1 + n_terms, len(self.columns_) + 1.0), n_units) ** -0.5
        return weights.reshape(n_units, -1) * spreads

    def _solve(self, passes: _Passes, start: np.ndarray, weight_ratio: float) -> Solution:
        return minimize(partial(passes, None), start, max_iter=self.max_iter, tol=self.tol, weight_ratio=weight_ratio)

    def _objective(self, blocks: engine.Blocks, ranked_by: Any, weights: np.ndarray) -> tuple[float, np.ndarray]:
        sums = blocks.map(_block_sums, shipped(weights), ranked_by, self._slopes, bool(self.hidden_units))
        loss, gradient, total = engine.compute_one(sums.reduce("rank-pass", engine.add))
        return (loss + self.alpha * (weights**2).sum() / 2) / total, (gradient + self.alpha * weights) / total

    @property
    def _slopes(self) -> Any:
        """An importable function from queries and their scores to `QueryDerivatives`."""
        raise NotImplementedError

    def _predict(self, rows: pa.Table) -> np.ndarray:
        inputs = predicted_scores(self.encoding_, rows, self.weights_[:, : 1 + self.encoding_.n_terms])
        return _activate(inputs, self.weights_, bool(self.hidden_units))[0]

    def _check_state(self) -> None:
        shape = (max(1, self.hidden_units), 1 + self.encoding_.n_terms + bool(self.hidden_units))
        if not self.encoding_.is_sound() or self.weights_.shape != shape or self.weights_.dtype != np.float64:
            raise ValueError("its weights do not match its columns")

    def report_items(self) -> list[ChartSpec]:
        curve = {"": (np.arange(self.n_iter_) + 1, self.history_)}
        chart = [Lines("Training loss", "steps", "mean loss of a query, plus penalty", curve)] if self.n_iter_ else []
        return [*chart, Facts("Training", {"steps": self.n_iter_, "converged": "yes" if self.converged_ else "no"})]


def _encode(block: QueryBlock, encoding: Encoding) -> _Rows:
    return _Rows(encoding(block.rows, np.float32), block.queries)


def _forward(terms: Terms, weights: np.ndarray, has_hidden: bool) -> tuple[np.ndarray, np.ndarray]:
    """The scores, and the units' activations."""
    return _activate(linear_scores(terms, weights), weights, has_hidden)


def _activate(units: np.ndarray, weights: np.ndarray, has_hidden: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return what `_forward` does, given the units' inputs, which are overwritten."""
    if not has_hidden:
        return units[:, 0], units
    np.tanh(units, out=units)
    return (units * weights[:, -1]).sum(axis=1), units


def _block_sums(
    rows: _Rows, weights: np.ndarray, ranked_by: np.ndarray | None, slopes: Any, has_hidden: bool
) -> tuple[float, np.ndarray, float]:
    """The weighted loss, its gradient, and the queries' weight."""
    (scores, units), queries = _forward(rows.terms, weights, has_hidden), rows.queries
    ranking = () if ranked_by is None else (_forward(rows.terms, ranked_by, has_hidden)[0],)
    found: QueryDerivatives = slopes(queries, scores, *ranking)
    pulls, gradient = (found.gradients * queries.by_row(queries.weights))[:, None], np.zeros(weights.shape)
    if has_hidden:
        gradient[:, -1], pulls = (pulls * units).sum(axis=0), pulls * weights[:, -1] * (1 - units**2)
    _add_gradients(rows.terms, pulls, gradient)
    return float((found.losses * queries.weights).sum()), gradient, float(queries.weights.sum())


@kernel(writes=("gradient",))
def _add_gradients(terms: Terms, pulls: np.ndarray, gradient: np.ndarray) -> None:
    """The transpose of `linear_scores`."""
    for row in range(len(pulls)):
        for unit in range(len(gradient)):
            pull, slopes = pulls[row, unit], gradient[unit, 1:]
            gradient[unit, 0] += pull
            for term in range(terms.dense.shape[1]):
                slopes[term] += pull * terms.dense[row, term]
            for level in terms.active[row]:
                if level >= 0:
                    slopes[level] += pull


class _Pairwise(_Network):
    _rules: ClassVar[dict[str, rules.Rule]] = _Network._rules | {"truncation": rules.whole(1, 2**31)}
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


class RankNet(_Pairwise):
    """The logistic loss of pairs of rows with different labels. docs/ranking.md describes the parameters."""

    @property
    def _slopes(self) -> Any:
        return partial(ranknet_derivatives, truncation=int(self.truncation))


class LambdaRank(_Pairwise):
    """RankNet with each pair weighted by the change in NDCG that swapping it would make."""

    @property
    def _slopes(self) -> Any:
        return partial(lambdarank_derivatives, truncation=int(self.truncation))

    def _solve(self, passes: _Passes, start: np.ndarray, weight_ratio: float) -> Solution:
        """The weights of the pairs follow the ranking, which has no gradient. So it is held still for a few steps."""
        point, history = start, list[float]()
        while True:
            n_steps = min(_STEPS_A_RANKING, self.max_iter - len(history[1:]))
            objective = partial(passes, shipped(point))
            found = minimize(objective, point, max_iter=n_steps, tol=self.tol, weight_ratio=weight_ratio)
            point, history = found.point, history + found.history[bool(history) :]
            is_settled = found.history[0] - found.history[-1] <= self.tol * found.history[0]
            has_failed = not found.converged and len(found.history) <= n_steps  # its line search found no step
            if is_settled or len(history) > self.max_iter:
                return Solution(point, history, is_settled and not has_failed)


class ListNet(_Network):
    """The cross-entropy between each row's chance of coming first by its label, and by its score."""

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
    def _slopes(self) -> Any:
        return listnet_derivatives
