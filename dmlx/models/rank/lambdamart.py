"""LambdaMART: gradient boosting on LambdaRank's slopes, over blocks of whole queries."""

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
from dmlx.optimize.losses import BlockTargets, Loss

_RECORDED = RankMetric("ndcg", 10)


@dataclass(frozen=True)
class _Lambdas(Loss):
    name, is_logarithmic = "1 − NDCG@10", True
    truncation: int

    def baseline(self, data: Dataset) -> np.ndarray:
        return np.zeros(1)

    def gradients_and_hessians(
        self, part: BlockTargets, score: np.ndarray, output: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return lambdarank_derivatives(_queries_of(part), score, score, self.truncation)[1:]

    def total(self, part: BlockTargets, scores: Sequence[np.ndarray]) -> tuple[float, float]:
        labels, starts, weights = _queries_of(part)
        ndcg, is_scored = query_sums(_RECORDED, labels, scores[0], starts)
        return float(((is_scored - ndcg) * weights).sum()), float((is_scored * weights).sum())


def _queries_of(part: BlockTargets) -> Queries:
    assert part.query_starts is not None and part.weights is not None
    return Queries(part.target, part.query_starts, part.weights[part.query_starts[:-1]])


def _bin_queries(block: QueryBlock, binner: Binner, is_held_out: bool) -> tuple[np.ndarray, BlockTargets]:
    labels, starts, weights = block.queries
    return binner(block.rows), BlockTargets(block.first_row, labels, block.queries.by_row(weights), is_held_out, starts)


class LambdaMART(Ranker, BoostedModel):
    """Boosted trees that raise the NDCG. docs/ranking.md and docs/boosting.md describe the parameters."""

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
        """`X_val` is a validation table, whose columns have the same roles unless others are given."""
        inputs = Inputs.of(X, y, sample_weight, groups)
        return self._fit_with_validation(inputs, X_val, y_val, sample_weight_val, groups_val)

    @property
    def _loss(self) -> Loss:
        return _Lambdas(int(self.truncation))

    def _binned(self, data: Dataset, binner: engine.Task, is_held_out: bool) -> engine.Blocks:
        return query_blocks(data, self.random_state).map(_bin_queries, binner, is_held_out)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The scores after each round."""
        return self._staged("_predict", self._loss.outputs, X)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        return self._raw_scores(rows)[:, 0]
