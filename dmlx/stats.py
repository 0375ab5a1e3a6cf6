"""Statistics for `dmlx.bootstrap`. Each names its columns, and none makes a resample to compute itself.

As in SQL, a row in which one of a statistic's numeric columns is missing takes no part in it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dmlx import rules
from dmlx.errors import DmlxError, ParameterError, unknown
from dmlx.evaluation.bootstrap import statistic
from dmlx.evaluation.bootstrap.statistic import (
    Coefficients,
    DifferenceOfMeans,
    OfPredictions,
    OfQueries,
    OfSums,
    Quantiles,
    Statistic,
    first_moments,
    second_moments,
)
from dmlx.metrics.catalogue import METRICS, is_metric, metric_named
from dmlx.metrics.ranking_queries import RankMetric
from dmlx.models.pipeline import as_estimator

__all__ = [
    "coefficients",
    "correlation",
    "difference_of_means",
    "mean",
    "median",
    "metric",
    "quantile",
    "ratio",
    "std",
    "sum",
    "variance",
]

_MAX_QUANTILES = 10_000
_NAME = rules.Rule("a column's name", lambda value: isinstance(value, str))


def _named(*names: Any, weight: Any = None) -> list[str]:
    for name in names:
        _NAME.check("column", name)
    (_NAME | rules.NONE).check("sample_weight", weight)
    return list(names)


def mean(column: str, *, sample_weight: str | None = None) -> Statistic:
    """Of a boolean column, this is the share that is true."""
    return OfSums(
        f"mean({column})", _named(column, weight=sample_weight), first_moments, statistic.mean_of, sample_weight
    )


def sum(column: str) -> Statistic:
    return OfSums(f"sum({column})", _named(column), first_moments, statistic.sum_of, needs_single_groups=True)


def variance(column: str, *, ddof: int = 1) -> Statistic:
    """The sum of squares is divided by n − `ddof`."""
    return _spread("variance", column, ddof, power=1.0)


def std(column: str, *, ddof: int = 1) -> Statistic:
    """The standard deviation: the root of `variance`."""
    return _spread("std", column, ddof, power=0.5)


def _spread(name: str, column: str, ddof: int, power: float) -> Statistic:
    rules.whole(0).check("ddof", ddof)
    finish = partial(statistic.spread_of, ddof=ddof, power=power)
    return OfSums(f"{name}({column})", _named(column), second_moments, finish, is_anchored=True)


def median(column: str) -> Statistic:
    _named(column)
    return Quantiles(f"median({column})", column, {f"median({column})": 0.5})


def quantile(column: str, q: float | Sequence[float]) -> Statistic:
    """One exact quantile or several, interpolated between neighbours as in NumPy."""
    if isinstance(q, list | tuple | np.ndarray) and np.ndim(q) and len(q) > _MAX_QUANTILES:
        raise ParameterError(f"q has {len(q):,} values, and the limit is {_MAX_QUANTILES:,}.", "q")
    shares = list(q) if isinstance(q, list | tuple | np.ndarray) and len(q) else [q]
    for share in shares:
        rules.number(0, 1).check("q", share)
    named = {f"quantile({column}, {share:.12g})": share for share in np.unique(shares).tolist()}
    _named(column)
    return Quantiles(f"quantiles({column})", column, named)


def ratio(numerator: str, denominator: str) -> Statistic:
    """The sum of one column over the sum of another."""
    return OfSums(
        f"ratio({numerator}, {denominator})", _named(numerator, denominator), first_moments, statistic.ratio_of
    )


def correlation(x: str, y: str) -> Statistic:
    """Pearson's. It is undefined where either column is constant."""
    return OfSums(f"correlation({x}, {y})", _named(x, y), second_moments, statistic.correlation_of, is_anchored=True)


def difference_of_means(column: str, between: str, first: Any = None, second: Any = None) -> Statistic:
    """The mean of `column` where `between` is `first`, less its mean where that is `second`.

    If `between` has two values, they need no naming: it is the later less the earlier, such as true less false.
    """
    _named(column, between)
    if (first is None) != (second is None) or (first is not None and first == second):
        raise DmlxError("first and second must name two different values, or both be left out.")
    return DifferenceOfMeans(column, between, None if first is None else (first, second))


def metric(
    name: str, y_true: str, y_pred: str | Sequence[str], *, sample_weight: str | None = None, pos_label: Any = None
) -> Statistic:
    """Any metric of classifiers, regressors or rankers, of columns that hold predictions.

    `y_pred` is what the metric's function in `dmlx.metrics` takes: labels, numbers, or a column of scores a class.
    For a ranking metric such as "ndcg@10", the bootstrap's `groups` are the queries.
    """
    is_ranking = not is_metric(name)
    if is_ranking:
        try:
            RankMetric.named(name)
        except DmlxError:
            raise unknown("metric", name, [*METRICS, "ndcg@10", "map", "mrr", "inverted_pairs"]) from None
    if pos_label is not None and (is_ranking or not metric_named(name).is_for_classes):
        raise DmlxError(f"pos_label names a class, but {name!r} is not for classifiers.")
    predictions = _named(*y_pred) if isinstance(y_pred, list | tuple) and not is_ranking else _named(y_pred)
    _named(y_true, weight=sample_weight)
    return (OfQueries if is_ranking else OfPredictions)(name, y_true, predictions, sample_weight, pos_label)


def coefficients(
    model: Any, y: str, *, features: Sequence[str] | None = None, sample_weight: str | None = None
) -> Statistic:
    """A linear model's intercept and coefficients, by term. The model is fitted again for every resample.

    By default the features are all other columns, less those in the bootstrap's `by`, `groups` and `stratify`.
    """
    (model := as_estimator(model)).check_params()
    if not hasattr(type(model.delegate()), "coef_"):
        raise DmlxError(f"A {type(model).__name__} has no coefficients. Use one of dmlx's linear models.")
    features = [features] if isinstance(features, str) else features
    _named(y, *(features or ()), weight=sample_weight)
    return Coefficients(model, y, sample_weight, features)
