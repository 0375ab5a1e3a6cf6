"""The ranking metrics as functions. docs/ranking.md states their conventions.

Each takes flat arrays with `groups`, the query of each row; or 2-d arrays with a row for each query; or column names
together with ``data=``, a table of any size: ``ndcg_score("label", "prediction", groups="qid", k=10, data=scored)``.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx import engine
from dmlx.data.groups import Groups, grouped_blocks
from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.plan import Block
from dmlx.data.roles import finite_numbers, labels_of, weights_of
from dmlx.data.table import Table
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError
from dmlx.metrics.measure import seconds_to_measure
from dmlx.metrics.ranking_queries import RankMetric, query_sums
from dmlx.rules import NONE, one_of, whole

# The descriptions of the parameters that these functions share.
_with_parameters = fill_docstring(
    y_true="""
        y_true : array-like or str
            Each row's relevance, 0 or more: an array, or the name of a column of `data`. A row is relevant if it is
            positive.
        """,
    y_score="""
        y_score : array-like or str
            The scores that rank each query's rows, highest first. Tied rows count as the mean over all their orders.
        """,
    groups="""
        groups : array-like or str, optional
            Each row's query. Without it, `y_true` and `y_score` are 2-d arrays with a row for each query.
        """,
    k="""
        k : int, optional
            Only the top `k` rows of each query count. By default all do.
        """,
    required_k="""
        k : int
            The number of top rows to look at in each query. It must be given.
        """,
    sample_weight="""
        sample_weight : array-like or str, optional
            Each row's weight, which must be the same throughout a query. With 2-d arrays, each query's weight.
        """,
    data="""
        data : table, optional
            The table that has the named columns. It can be of any size.
        """,
)


@_with_parameters
def ndcg_score(
    y_true: Any,
    y_score: Any,
    *,
    groups: Any = None,
    k: int | None = None,
    gain: str = "exponential",
    sample_weight: Any = None,
    data: Any = None,
) -> float:
    """Return the normalised discounted cumulative gain (NDCG) of the top `k` rows.

    Parameters
    ----------
    $y_true
    $y_score
    $groups
    $k
    gain : {"exponential", "linear"}, default "exponential"
        Whether a row's gain is 2^label − 1, or the label itself.
    $sample_weight
    $data

    Returns
    -------
    float
        The mean over the queries that have a relevant row, from 0 to 1.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.ndcg_score([[0, 1, 0]], [[0.9, 0.5, 0.1]]), 3)
    0.631
    """
    one_of("exponential", "linear").check("gain", gain)
    return _measure(RankMetric("ndcg", k, gain == "linear"), y_true, y_score, groups, sample_weight, data)


def _top_function(kind: str, name: str, summary: str, example: float) -> Any:
    """Return the public function `name` for a metric of the top rows. `example` is what its docstring's call gives."""
    requires_k = kind in ("precision", "recall")

    def function(
        y_true: Any,
        y_score: Any,
        *,
        groups: Any = None,
        k: int | None = None,
        sample_weight: Any = None,
        data: Any = None,
    ) -> float:
        if requires_k:
            whole(1).check("k", k)
        return _measure(RankMetric(kind, k), y_true, y_score, groups, sample_weight, data)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{summary}

    Parameters
    ----------
    $y_true
    $y_score
    $groups
    {"$required_k" if requires_k else "$k"}
    $sample_weight
    $data

    Returns
    -------
    float
        The mean over the queries that have a relevant row, from 0 to 1.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.{name}([[0, 1, 0, 1]], [[0.9, 0.7, 0.5, 0.1]], k=4)
    {example}
    """
    return _with_parameters(function)


mean_average_precision = _top_function(
    "map", "mean_average_precision", "Return the mean precision at the ranks of the relevant rows.", 0.5
)
mean_reciprocal_rank = _top_function(
    "mrr", "mean_reciprocal_rank", "Return one over the rank of the first relevant row.", 0.5
)
precision_at_k = _top_function(
    "precision", "precision_at_k", "Return the number of relevant rows in the top `k`, divided by `k`.", 0.5
)
recall_at_k = _top_function(
    "recall", "recall_at_k", "Return the share of the relevant rows that are in the top `k`.", 1.0
)


@_with_parameters
def inverted_pairs(
    y_true: Any,
    y_score: Any,
    *,
    groups: Any = None,
    normalize: bool = False,
    sample_weight: Any = None,
    data: Any = None,
) -> float:
    """Count the pairs of rows of one query in which the lower label has the higher score.

    Parameters
    ----------
    $y_true
    $y_score
    $groups
    normalize : bool, default False
        Whether to divide by the number of pairs that have different labels.
    $sample_weight
    $data

    Returns
    -------
    float
        The count or the share. A tie in the scores counts half.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.inverted_pairs([[0, 1, 0]], [[0.9, 0.5, 0.1]])
    1.0
    """
    metric = RankMetric("inverted_share" if normalize else "inverted_pairs")
    return _measure(metric, y_true, y_score, groups, sample_weight, data)


class QueryRoles(NamedTuple):
    """How a task reads the labels and weights of whole queries."""

    label: str
    query: str
    weight: str | None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for name in self if name is not None))

    def check(self, table: Table, *score_columns: str) -> None:
        """Raise for a bad value, naming its row in `table`. It reads only the columns that have a role."""
        blocks = table.blocks(list(dict.fromkeys([*self.columns, *score_columns])))
        engine.compute_one(blocks.map(_check_block, self, score_columns).reduce("rank-check", engine.add))

    def labels(self, queries: Groups) -> np.ndarray:
        return finite_numbers(Block(0, queries.rows), self.label, "label")

    def weights(self, queries: Groups) -> np.ndarray:
        """Return each query's weight, which all its rows must share."""
        by_row = weights_of(Block(0, queries.rows), self.weight)
        if by_row is None:
            return np.ones(len(queries.starts) - 1)
        weights = by_row[queries.starts[:-1]]
        differs = by_row != np.repeat(weights, np.diff(queries.starts))
        if differs.any():
            raise DmlxError(
                f"The weight column {self.weight!r} varies within query "
                f"{queries.rows[self.query][int(differs.argmax())].as_py()!r}. In ranking, whole queries have weights."
            )
        return weights


def _check_block(block: Block, roles: QueryRoles, score_columns: tuple[str, ...]) -> int:
    labels_of(block, roles.query, "query")
    weights_of(block, roles.weight)
    for name in score_columns:
        finite_numbers(block, name, "score")
    labels = finite_numbers(block, roles.label, "label")
    if (labels < 0).any():
        row = int(np.argmax(labels < 0))
        raise DmlxError(
            f"The label column {roles.label!r} is negative in row {block.start + row:,}: {labels[row]:g}. "
            "Relevance is 0 or more."
        )
    return len(labels)


def _measure(metric: RankMetric, y_true: Any, y_score: Any, groups: Any, sample_weight: Any, data: Any) -> float:
    (whole(1, 2**63 - 1) | NONE).check("k", metric.k)
    if groups is None:
        y_true, y_score, groups, sample_weight = _flatten(y_true, y_score, sample_weight)
    given = {"y_true": y_true, "y_score": y_score, "groups": groups, "sample_weight": sample_weight}
    if data is None and any(isinstance(value, str) or hasattr(value, "dask") for value in given.values()):
        raise DmlxError("Give arrays that are in memory, or column names together with data=, the table.")
    table, names = with_roles(pa.table({"none": pa.nulls(len(y_true))}) if data is None else data, **given)
    roles = QueryRoles(str(names["y_true"]), str(names["groups"]), names["sample_weight"])
    score = str(names["y_score"])
    with table.in_driver_if_short(seconds_to_measure) if is_lazy(data) else engine.in_this_process():
        roles.check(table, score)
        sums = grouped_blocks(table, roles.query, [*roles.columns, score]).map(_block_sums, metric, roles, score)
        numerator, denominator = engine.compute_one(sums.reduce("rank-score", engine.add))
    if not denominator and not metric.is_count:
        lacking = "a relevant row" if metric.greater_is_better else "two different labels"
        raise DmlxError(f"The metric is undefined, since no query of positive weight has {lacking}.")
    return float(numerator if metric.is_count else numerator / denominator)


def _flatten(y_true: Any, y_score: Any, sample_weight: Any) -> tuple[Any, ...]:
    if np.ndim(y_true) != 2 or np.shape(y_score) != np.shape(y_true):
        raise DmlxError(
            "Give groups=, the query of each row, or two 2-d arrays of one shape with a row for each query."
        )
    n_queries, n_rows = np.shape(y_true)
    weights = None if sample_weight is None else np.repeat(sample_weight, n_rows)
    return np.ravel(y_true), np.ravel(y_score), np.repeat(np.arange(n_queries), n_rows), weights


def _block_sums(queries: Groups, metric: RankMetric, roles: QueryRoles, score: str) -> np.ndarray:
    scores = finite_numbers(Block(0, queries.rows), score, "score")
    return (np.array(query_sums(metric, roles.labels(queries), scores, queries.starts)) * roles.weights(queries)).sum(1)
