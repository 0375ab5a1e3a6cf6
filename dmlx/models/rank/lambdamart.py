"""LambdaMART: gradient boosting on LambdaRank's gradients, over blocks of whole queries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dmlx import engine, rules
from dmlx.data.dataset import Dataset, Inputs
from dmlx.metrics.ranking_queries import RankMetric, query_sums
from dmlx.models.rank.base import Ranker
from dmlx.models.rank.queries import Queries, QueryBlock, lambdarank_derivatives, query_blocks
from dmlx.models.trees.binning import Binner
from dmlx.models.trees.boosting.model import BoostedModel
from dmlx.models.trees.docs import fill_boosting_docstring
from dmlx.optimize.losses import BlockTargets, Loss

_RECORDED = RankMetric("ndcg", 10)


@dataclass(frozen=True)
class _LambdaRankLoss(Loss):
    name = "1 − NDCG@10"
    is_logarithmic = True
    truncation: int

    def baseline(self, data: Dataset) -> np.ndarray:
        return np.zeros(1)

    def gradients_and_hessians(
        self, block: BlockTargets, score: np.ndarray, output: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return lambdarank_derivatives(_queries_of(block), score, score, self.truncation)[1:]

    def total(self, block: BlockTargets, scores: Sequence[np.ndarray]) -> tuple[float, float]:
        labels, starts, weights = _queries_of(block)
        ndcg, is_scored = query_sums(_RECORDED, labels, scores[0], starts)
        return float(((is_scored - ndcg) * weights).sum()), float((is_scored * weights).sum())


def _queries_of(block: BlockTargets) -> Queries:
    assert block.query_starts is not None and block.weights is not None
    return Queries(block.target, block.query_starts, block.weights[block.query_starts[:-1]])


def _bin_queries(block: QueryBlock, binner: Binner, is_held_out: bool) -> tuple[np.ndarray, BlockTargets]:
    labels, starts, weights = block.queries
    return binner(block.rows), BlockTargets(block.first_row, labels, block.queries.by_row(weights), is_held_out, starts)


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
    $max_depth
    $max_leaf_nodes
    $min_samples_leaf
    $l2_regularization
    $subsample
    $max_features
    $early_stopping
    $max_bins
    $categorical_features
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

    _rules: ClassVar[dict[str, rules.Rule]] = BoostedModel._rules | {"truncation": rules.whole(1, 2**31)}
    truncation: int

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        truncation: int = 30,
        learning_rate: float = 0.1,
        max_depth: int | None = 6,
        max_leaf_nodes: int | None = None,
        min_samples_leaf: int | float = 20,
        l2_regularization: float = 0.0,
        subsample: float = 1.0,
        max_features: int | float | str | None = None,
        n_iter_no_change: int | None = None,
        validation_fraction: float = 0.1,
        tol: float = 1e-4,
        max_bins: int = 255,
        categorical_features: Any = None,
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

    def _binned(self, data: Dataset, binner: engine.Task, is_held_out: bool) -> engine.Blocks:
        return query_blocks(data, self.random_state).map(_bin_queries, binner, is_held_out)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the result of `predict` after each round."""
        return self._staged("_predict", self._loss.outputs, X)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._raw_scores(rows)[:, 0]
