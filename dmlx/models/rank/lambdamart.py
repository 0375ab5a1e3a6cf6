"""LambdaMART: gradient boosting on LambdaRank's gradients, over blocks of whole queries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs, Roles
from dmlx.jit import kernel, reordering_helper
from dmlx.metrics.ranking_queries import dcg, gains, ideal_dcg, rank_rows
from dmlx.models.rank.base import Ranker
from dmlx.models.rank.queries import QueryBlock, query_blocks
from dmlx.models.trees.boosting.bins import BlockBins, ColumnBinner
from dmlx.models.trees.boosting.defaults import TableDefaults
from dmlx.models.trees.boosting.model import AUTO, BoostedModel
from dmlx.models.trees.docs import fill_boosting_docstring
from dmlx.optimize.elementary import exp_of_negative
from dmlx.optimize.losses import BlockDerivatives, BlockScores, BlockTargets, Loss, Total

_MAX_LEAVES = 31
_L2_SHARE = 0.1  # of the usual default, since the hessians of ranking are that much smaller
_MIN_TOTAL_RATE = 4.0  # the NDCG of a few queries is so noisy that a trial may stop far too early
_RECORDED_ROWS = 10  # the k of the recorded NDCG
_MIN_DISTANCE = 0.01  # is added to the distance between a pair's scores
_MAX_SCORE_GAP = 300.0  # scores further than this below their query's best count as equal, so that no odds vanish


@dataclass(frozen=True)
class _LambdaRankLoss(Loss):
    """A block's targets are the rows' gains over their query's ideal DCG at the truncation."""

    name = "1 − NDCG@10"
    is_logarithmic = True
    has_bounded_gradients = True
    is_costly = True
    truncation: int

    def baseline(self, data: Dataset) -> np.ndarray:
        return np.zeros(1)

    def fill_derivatives(self, block: BlockTargets, scores: BlockScores, output: int, out: BlockDerivatives) -> Total:
        assert block.query_starts is not None
        order, _ = rank_rows(scores.first, block.query_starts)
        longest = np.diff(block.query_starts).max(initial=1)
        discounts = 1 / np.log2(np.arange(longest) + 2)
        ranked = (block.target, scores.first, order, block.query_starts)
        _fill_lambdas(*ranked, discounts, self.truncation, np.empty((5, longest)), out)
        return _ndcg_shortfall(block, scores, order)

    def total(self, block: BlockTargets, scores: BlockScores) -> Total:
        assert block.query_starts is not None
        return _ndcg_shortfall(block, scores, rank_rows(scores.first, block.query_starts)[0])


def _ndcg_shortfall(block: BlockTargets, scores: BlockScores, order: np.ndarray) -> Total:
    assert block.query_starts is not None and block.weights is not None and block.ideal_dcg is not None
    is_scored = block.ideal_dcg > 0
    achieved = dcg(block.target, scores.first, block.query_starts, _RECORDED_ROWS, order)[is_scored]
    weights = block.weights[block.query_starts[:-1][is_scored]]
    return float(((1 - achieved / block.ideal_dcg[is_scored]) * weights).sum()), float(weights.sum())


@kernel(writes=("scratch", "out"), reorder_sums=True)
def _fill_lambdas(
    row_gains: np.ndarray,
    scores: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    discounts: np.ndarray,
    truncation: int,
    scratch: np.ndarray,
    out: BlockDerivatives,
) -> None:
    """Pair each of a query's top `truncation` rows with all below it.

    A pair weighs what a swap would do to the NDCG, over the distance between its scores. A query whose pairs pull
    with a total of λ is then scaled to log₂(1 + λ). LightGBM does both too, and they lift the NDCG.
    """
    ranked_gains, ranked_scores, odds, gradients, hessians = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for query in range(len(starts) - 1):
        rows = order[starts[query] : starts[query + 1]]
        for rank in range(len(rows)):
            ranked_gains[rank] = row_gains[rows[rank]]
            ranked_scores[rank] = scores[rows[rank]] - scores[rows[0]]
        for rank in range(len(rows)):
            odds[rank] = exp_of_negative(max(ranked_scores[rank], -_MAX_SCORE_GAP))
            gradients[rank] = hessians[rank] = 0.0
        min_distance = _MIN_DISTANCE if ranked_scores[len(rows) - 1] < 0 else 1.0
        pull = 0.0
        for rank in range(min(len(rows), truncation)):
            below = (ranked_gains[rank : len(rows)], ranked_scores[rank:], odds[rank:], discounts[rank:])
            pull += 2 * _add_pairs(*below, min_distance, gradients[rank:], hessians[rank:])
        factor = math.log1p(pull) / (math.log(2) * pull) if pull > 0 else 0.0
        for rank in range(len(rows)):
            out.gradients[rows[rank]] = factor * gradients[rank]
            out.hessians[rows[rank]] = factor * hessians[rank]


@reordering_helper
def _add_pairs(
    row_gains: np.ndarray,
    scores: np.ndarray,
    odds: np.ndarray,
    discounts: np.ndarray,
    min_distance: float,
    gradients: np.ndarray,
    hessians: np.ndarray,
) -> float:
    """Pair the first row with each row, and return the sum of the pulls. `odds` are the scores' exponentials."""
    first_gain = row_gains[0]
    first_score = scores[0]
    first_odds = odds[0]
    first_discount = discounts[0]
    first_gradient = first_hessian = pull = 0.0
    for row in range(len(row_gains)):
        change = (first_gain - row_gains[row]) * (first_discount - discounts[row])
        distance = min_distance + (first_score - scores[row])
        inverse = 1.0 / ((first_odds + odds[row]) * distance)
        gradient = change * (odds[row] if change > 0 else first_odds) * inverse
        hessian = abs(gradient) * (first_odds if change > 0 else odds[row]) * (inverse * distance)
        gradients[row] += gradient
        hessians[row] += hessian
        first_gradient -= gradient
        first_hessian += hessian
        pull += abs(gradient)
    gradients[0] += first_gradient
    hessians[0] += first_hessian
    return pull


def _bin_queries(
    block: QueryBlock, binner: ColumnBinner, roles: Roles, truncation: int, is_held_out: bool
) -> tuple[BlockBins, BlockTargets]:
    labels, starts, weights = block.queries
    row_gains = gains(labels, starts)
    ideal = block.queries.by_row(ideal_dcg(row_gains, starts, truncation))
    target = np.divide(row_gains, ideal, out=np.zeros(len(ideal)), where=ideal > 0)
    recorded_ideal = ideal_dcg(target, starts, _RECORDED_ROWS)
    targets = BlockTargets(block.first_row, target, block.queries.by_row(weights), is_held_out, starts, recorded_ideal)
    return binner(block.rows), targets._replace(folds=roles.folds(block.rows))


@fill_boosting_docstring
class LambdaMART(Ranker, BoostedModel):
    """Gradient-boosted trees that rank the rows of each query, trained to raise the NDCG.

    The recorded loss is 1 − NDCG@10. Early stopping holds out whole queries.

    Parameters
    ----------
    $n_estimators
    truncation : int, default 30
        Only pairs that have one of a query's top `truncation` rows, by the present scores, give gradients.
    $learning_rate
    max_depth : int, None or "auto", default "auto"
        The greatest depth of a tree. None sets no limit. With `n_estimators`, "auto" sets none either, but is 6 if
        `max_leaf_nodes` is None.
    max_leaf_nodes : int, None or "auto", default "auto"
        The most leaves of a tree. The leaf with the largest gain splits first, which spends the splits on the rows
        that rank highest. "auto" is 31 if `max_depth` is "auto" too, and otherwise None.
    $min_samples_leaf
    $l2_regularization
    $subsample
    $max_features
    $vary_trees
    $early_stopping
    $max_bins
    $categorical_features
    $generated_features
    random_state : int, default 0
        The seed of every random choice. A seed gives the same result on any cluster.

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> import dmlx
    >>> X = [[row % 4] for row in range(40)]
    >>> relevance = [row % 4 for row in range(40)]
    >>> query = [row // 4 for row in range(40)]
    >>> model = dmlx.LambdaMART(5, min_samples_leaf=1).fit(X, relevance, groups=query)
    >>> model.predict([[3], [0]]).argmax().item()
    0
    """

    _rules: ClassVar[dict[str, rules.Rule]] = BoostedModel._rules | {
        "truncation": rules.whole(1, 2**31),
        "max_leaf_nodes": BoostedModel._rules["max_leaf_nodes"] | AUTO,
    }
    truncation: int

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        truncation: int = 30,
        learning_rate: float | str = "auto",
        max_depth: int | str | None = "auto",
        max_leaf_nodes: int | str | None = "auto",
        min_samples_leaf: int | float | str = "auto",
        l2_regularization: float | str = "auto",
        subsample: float | str = "auto",
        max_features: int | float | str | None = "auto",
        max_features_per_tree: int | float | str | None = None,
        vary_trees: bool | str = "auto",
        n_iter_no_change: int | None = None,
        validation_fraction: float | str = "auto",
        tol: float = 1e-4,
        max_bins: int = 255,
        categorical_features: Any = None,
        text_features: Any = None,
        generate_features: bool = True,
        random_state: int = 0,
    ) -> None:
        self._set_arguments(locals())

    @fill_boosting_docstring
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups_val: Any = None,
    ) -> Self:
        """Fit the ranker on `X`.

        Parameters
        ----------
        $X
        y : str or array-like
            Each row's relevance: the name of a column of `X`, or an array beside in-memory `X`.
        sample_weight : str or array-like, optional
            The weight of each row's query.
        groups : str or array-like
            Each row's query. A query's rows can be anywhere in the table.
        $X_val
        y_val, sample_weight_val, groups_val : str or array-like, optional
            The relevance, weights and queries of `X_val`, if they are not in the same columns as in `X`.

        Returns
        -------
        self
        """
        inputs = Inputs.of(X, y, sample_weight, groups)
        return self._fit_with_validation(inputs, X_val, y_val, sample_weight_val, groups_val)

    @property
    def _loss(self) -> Loss:
        return _LambdaRankLoss(int(self.truncation))

    @property
    def _for_given_rounds(self) -> dict[str, Any]:
        depth = {} if self.max_leaf_nodes is None else {"max_depth": None}
        return super()._for_given_rounds | depth | self._leaf_limit

    @property
    def _leaf_limit(self) -> dict[str, Any]:
        return {"max_leaf_nodes": _MAX_LEAVES if self._is_auto("max_depth") else None}

    def _table_defaults(self, data: Dataset) -> TableDefaults:
        defaults = super()._table_defaults(data)
        params = defaults.params | self._leaf_limit
        params["l2_regularization"] *= _L2_SHARE
        return defaults._replace(params=params, min_total_rate=_MIN_TOTAL_RATE)

    def _binned(self, data: Dataset, binner: engine.Task, is_held_out: bool) -> engine.Blocks:
        queries = query_blocks(data, self.random_state)
        return queries.map(_bin_queries, binner, data.roles, int(self.truncation), is_held_out)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict` after each round."""
        return self._staged("_predict", self._loss.outputs, X)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._raw_scores(rows)[:, 0]
