"""What the rankers share: the checks of labels and queries, prediction, and scores by query."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from dmlx import engine
from dmlx.data.dataset import Dataset, Inputs, load_roles
from dmlx.data.groups import Groups, grouped_blocks, row_bytes
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError
from dmlx.metrics.ranking import QueryRoles, ndcg_score
from dmlx.metrics.ranking_queries import RankMetric, query_sums, sum_by_query
from dmlx.models.base import Supervised
from dmlx.models.group_scores import ScoredByUnit, UnitMetric, UnitScores
from dmlx.models.inference import feature_table, per_row

_fill_docstring = fill_docstring(
    roles="""
        y : str or array-like
            Each row's relevance, a number of at least 0: the name of a column of `X`, or an array for in-memory `X`.
        sample_weight : str or array-like, optional
            The weight of each row's query. It must be the same in all rows of one query.
        groups : str or array-like
            Each row's query. A query's rows can be anywhere in the table.
        """,
    X_to_predict="""
        X : table
            Anything that `dmlx.as_table` takes, with the model's columns.
        """,
)


class Ranker(ScoredByUnit):
    """A model that orders the rows of a query. A row's score does not depend on the rest of its query.

    A subclass implements `_predict`, which gives float64 scores of shape (rows,).
    """

    default_metrics: ClassVar[Sequence[str]] = ("ndcg@10", "map", "mrr")
    unit = "query"
    needs_groups = True
    _target_use = "response"
    _output_fields = Supervised._output_fields
    _outputs = Supervised._outputs

    @_fill_docstring
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Learn to order the rows of each query by their relevance.

        Parameters
        ----------
        $X
        $roles

        Returns
        -------
        self
        """
        return self.fit_inputs(Inputs.of(X, y, sample_weight, groups))

    @_fill_docstring
    def predict(self, X: Any) -> Any:
        """Return a score for each row of `X`. The highest score of a query ranks first.

        Parameters
        ----------
        $X_to_predict

        Returns
        -------
        array of shape (n_rows,)
            The scores in the order of the rows: a NumPy array for in-memory `X`, and otherwise a lazy Dask array.
        """
        return per_row(self, "_predict", X)

    @_fill_docstring
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> float:
        """Return the mean NDCG@10 of the queries.

        Parameters
        ----------
        $X_to_predict
        $roles

        Returns
        -------
        float
        """
        table, (label, query, weight), score = self._with_scores(Inputs.to_score(X, y, sample_weight, groups))
        return ndcg_score(label, score, groups=query, k=10, sample_weight=weight, data=table)

    def _predict(self, rows: pa.Table) -> np.ndarray:
        raise NotImplementedError

    def check_metrics(self, metrics: Sequence[Any]) -> None:
        for name in metrics:
            RankMetric.named(name)

    def check_roles(self, inputs: Inputs) -> None:
        roles = self._roles(inputs)
        load_roles(inputs, None)
        # Grouping the rows is costly, and a run checks one table for each of its models and again in each fit.
        if not inputs.table.memo.keep(("useful queries", roles), lambda: _n_useful_queries(inputs.table, roles)):
            raise DmlxError(
                f"No query in {roles.query!r} has both weight and two different values of {roles.label!r}, "
                "so there is no order to learn."
            )

    def _roles(self, inputs: Inputs) -> QueryRoles:
        self._require_target(inputs)
        if inputs.groups is None:
            raise DmlxError(f"{type(self).__name__} needs groups, the column that names each row's query.")
        return QueryRoles(str(inputs.target), inputs.groups, inputs.weight)

    def _load(self, inputs: Inputs) -> Dataset:
        self.check_roles(inputs)
        return super()._load(inputs)

    def _with_scores(self, inputs: Inputs) -> tuple[Table, QueryRoles, str]:
        """Return the table with a column of this model's scores, the roles, and that column's name."""
        check_is_fitted(self)
        roles = self._roles(inputs)
        table = feature_table(self, inputs.table, inputs.has_names, ignore=roles.columns)
        name = table.unused_name("score")
        model = engine.broadcast("model", self)
        return table.derive([(name, pa.float64())], _score_rows, self.input_columns, model), roles, name

    def unit_scores(self, inputs: Inputs, metrics: Sequence[str]) -> UnitScores:
        table, roles, score = self._with_scores(inputs)
        roles.check(table)
        queries = grouped_blocks(table, roles.query, [*roles.columns, score])
        queries = engine.cache(queries, "rank-score", len(table) * row_bytes(len(roles.columns) + 1), overflow="spill")
        n_all, n_relevant = engine.compute_one(queries.map(_count_queries, roles).reduce("rank-count", engine.add))
        by_name = {name: RankMetric.named(name) for name in metrics}
        schema = pa.schema([(f"{name} {part}", pa.float64()) for name in by_name for part in ("sum", "count")])
        sums = queries.map(_sums_by_query, list(by_name.values()), roles, score, schema)
        described = [
            UnitMetric(name, f"{name} sum", None if metric.is_count else f"{name} count", metric.greater_is_better)
            for name, metric in by_name.items()
        ]
        counts = {"queries": n_all, "queries with no relevant row": n_all - n_relevant}
        return UnitScores(Table.from_blocks("rank-units", sums, schema), described, counts)


def _n_useful_queries(table: Table, roles: QueryRoles) -> int:
    roles.check(table)
    useful = grouped_blocks(table, roles.query, roles.columns).map(_count_useful, roles)
    return engine.compute_one(useful.reduce("rank-check", engine.add))


def _count_useful(queries: Groups, roles: QueryRoles) -> int:
    """Return how many queries have both weight and two different labels."""
    labels = roles.labels(queries)
    starts = queries.starts
    n_unlike_the_first = sum_by_query(labels != np.repeat(labels[starts[:-1]], np.diff(starts)), starts)
    return int(np.count_nonzero(n_unlike_the_first * roles.weights(queries)))


def _count_queries(queries: Groups, roles: QueryRoles) -> tuple[int, int]:
    """Return the number of queries, and of those with a relevant row."""
    return len(queries.starts) - 1, int(np.count_nonzero(sum_by_query(roles.labels(queries), queries.starts)))


def _score_rows(rows: pa.Table, model: Ranker) -> list[np.ndarray]:
    return [model._predict(rows)]


def _sums_by_query(
    queries: Groups, metrics: list[RankMetric], roles: QueryRoles, score: str, schema: pa.Schema
) -> pa.Table:
    """Return a row for each query, with the weighted numerator and denominator of each metric."""
    labels = roles.labels(queries)
    weights = roles.weights(queries)
    scores = queries.rows[score].to_numpy()
    sums = [part * weights for metric in metrics for part in query_sums(metric, labels, scores, queries.starts)]
    return pa.table(sums, schema=schema)
