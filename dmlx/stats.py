"""Statistics for `dmlx.bootstrap`. Each names its columns, and is computed without building any resample.

As in SQL, a row in which one of a statistic's numeric columns is missing takes no part in it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dmlx import rules
from dmlx.docstrings import fill_docstring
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
from dmlx.metrics.catalogue import INTERVAL_METRICS, METRICS, is_metric, metric_named
from dmlx.metrics.ranking_queries import RankMetric
from dmlx.models.pipeline import as_own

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


# The descriptions that these functions share.
_with_parameters = fill_docstring(
    column="""
        column : str
            The name of a numeric column.
        """,
    ddof="""
        ddof : int, default 1
            The sum of squares is divided by the number of rows minus `ddof`.
        """,
    sample_weight="""
        sample_weight : str, optional
            The name of a column of weights.
        """,
    statistic="""
        Statistic
            The statistic, to pass to `dmlx.bootstrap`.
        """,
)


def _checked_names(*names: Any, weight: Any = None) -> list[str]:
    for name in names:
        _NAME.check("column", name)
    (_NAME | rules.NONE).check("sample_weight", weight)
    return list(names)


@_with_parameters
def mean(column: str, *, sample_weight: str | None = None) -> Statistic:
    """The mean of a column. For a boolean column, this is the share that is true.

    Parameters
    ----------
    $column
    $sample_weight

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 10.0]})
    >>> dmlx.bootstrap(rows, dmlx.stats.mean("x")).estimate
    4.0
    """
    return OfSums(
        f"mean({column})", _checked_names(column, weight=sample_weight), first_moments, statistic.mean_of, sample_weight
    )


@_with_parameters
def sum(column: str) -> Statistic:
    """The sum of a column.

    Parameters
    ----------
    $column

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 10.0]})
    >>> dmlx.bootstrap(rows, dmlx.stats.sum("x")).estimate
    20.0
    """
    return OfSums(f"sum({column})", _checked_names(column), first_moments, statistic.sum_of, needs_single_groups=True)


@_with_parameters
def variance(column: str, *, ddof: int = 1) -> Statistic:
    """The variance of a column.

    Parameters
    ----------
    $column
    $ddof

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 10.0]})
    >>> dmlx.bootstrap(rows, dmlx.stats.variance("x")).estimate
    12.5
    """
    return _spread("variance", column, ddof, power=1.0)


@_with_parameters
def std(column: str, *, ddof: int = 1) -> Statistic:
    """The standard deviation of a column.

    Parameters
    ----------
    $column
    $ddof

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 10.0]})
    >>> dmlx.bootstrap(rows, dmlx.stats.std("x")).estimate
    3.53...
    """
    return _spread("std", column, ddof, power=0.5)


def _spread(name: str, column: str, ddof: int, power: float) -> Statistic:
    rules.whole(0).check("ddof", ddof)
    finish = partial(statistic.spread_of, ddof=ddof, power=power)
    return OfSums(f"{name}({column})", _checked_names(column), second_moments, finish, is_anchored=True)


@_with_parameters
def median(column: str) -> Statistic:
    """The exact median of a column.

    Parameters
    ----------
    $column

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 10.0]})
    >>> dmlx.bootstrap(rows, dmlx.stats.median("x")).estimate
    3.0
    """
    _checked_names(column)
    return Quantiles(f"median({column})", column, {f"median({column})": 0.5})


@_with_parameters
def quantile(column: str, q: float | Sequence[float]) -> Statistic:
    """One or more exact quantiles of a column, interpolated between neighbours as in NumPy.

    Parameters
    ----------
    $column
    q : float or list of float
        Up to 10,000 levels from 0 to 1.

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 10.0]})
    >>> dmlx.bootstrap(rows, dmlx.stats.quantile("x", [0.25, 0.75])).estimate.tolist()
    [2.0, 4.0]
    """
    if isinstance(q, list | tuple | np.ndarray) and np.ndim(q) and len(q) > _MAX_QUANTILES:
        raise ParameterError(f"q has {len(q):,} values, and the limit is {_MAX_QUANTILES:,}.", "q")
    shares = list(q) if isinstance(q, list | tuple | np.ndarray) and len(q) else [q]
    for share in shares:
        rules.number(0, 1).check("q", share)
    named = {f"quantile({column}, {share:.12g})": share for share in np.unique(shares).tolist()}
    _checked_names(column)
    return Quantiles(f"quantiles({column})", column, named)


@_with_parameters
def ratio(numerator: str, denominator: str) -> Statistic:
    """The sum of one column divided by the sum of another.

    Parameters
    ----------
    numerator, denominator : str
        The names of numeric columns.

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": range(1, 21), "y": range(2, 42, 2)})
    >>> dmlx.bootstrap(rows, dmlx.stats.ratio("y", "x")).estimate
    2.0
    """
    return OfSums(
        f"ratio({numerator}, {denominator})", _checked_names(numerator, denominator), first_moments, statistic.ratio_of
    )


@_with_parameters
def correlation(x: str, y: str) -> Statistic:
    """Pearson's correlation of two columns. It is undefined where either is constant.

    Parameters
    ----------
    x, y : str
        The names of numeric columns.

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": range(1, 21), "y": range(2, 42, 2)})
    >>> dmlx.bootstrap(rows, dmlx.stats.correlation("x", "y")).estimate > 0.99
    True
    """
    return OfSums(
        f"correlation({x}, {y})", _checked_names(x, y), second_moments, statistic.correlation_of, is_anchored=True
    )


@_with_parameters
def difference_of_means(column: str, between: str, first: Any = None, second: Any = None) -> Statistic:
    """The mean of `column` where `between` is `first`, minus its mean where `between` is `second`.

    Parameters
    ----------
    $column
    between : str
        The name of the column that tells the two sets of rows apart.
    first, second : label, optional
        Two values of `between`. If it has only two, they default to the later and the earlier, such as true and false.

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": range(40), "treated": [False, True] * 20})
    >>> dmlx.bootstrap(rows, dmlx.stats.difference_of_means("x", "treated")).estimate
    1.0
    """
    _checked_names(column, between)
    if (first is None) != (second is None) or (first is not None and first == second):
        raise DmlxError("first and second must name two different values, or both be left out.")
    return DifferenceOfMeans(column, between, None if first is None else (first, second))


@_with_parameters
def metric(
    name: str, y_true: str, y_pred: str | Sequence[str], *, sample_weight: str | None = None, pos_label: Any = None
) -> Statistic:
    """A metric of classifiers, regressors or rankers, from columns that hold predictions.

    Parameters
    ----------
    name : str
        A name that `scoring` takes, such as "roc_auc". For a ranking metric such as "ndcg@10", the bootstrap's `groups`
        are the queries.
    y_true : str
        The name of the column of actual values.
    y_pred : str or list of str
        The columns that the metric's function in `dmlx.metrics` takes: labels, numbers, or scores for each class.
    $sample_weight
    pos_label : label, optional
        The positive class, by default true or 1.

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"y": [0, 0, 1, 1], "guess": [0, 1, 1, 1]})
    >>> dmlx.bootstrap(rows, dmlx.stats.metric("accuracy", "y", "guess")).estimate
    0.75
    """
    if isinstance(name, str) and name in INTERVAL_METRICS:
        raise DmlxError(f"{name!r} is a mean over rows. Derive it from the columns low and high, and use stats.mean.")
    is_ranking = not is_metric(name)
    if is_ranking:
        try:
            RankMetric.named(name)
        except DmlxError:
            raise unknown("metric", name, [*METRICS, "ndcg@10", "map", "mrr", "inverted_pairs"]) from None
    if pos_label is not None and (is_ranking or not metric_named(name).is_for_classes):
        raise DmlxError(f"pos_label names a class, but {name!r} is not for classifiers.")
    predictions = (
        _checked_names(*y_pred) if isinstance(y_pred, list | tuple) and not is_ranking else _checked_names(y_pred)
    )
    _checked_names(y_true, weight=sample_weight)
    return (OfQueries if is_ranking else OfPredictions)(name, y_true, predictions, sample_weight, pos_label)


@_with_parameters
def coefficients(
    model: Any, y: str, *, features: Sequence[str] | None = None, sample_weight: str | None = None
) -> Statistic:
    """A linear model's intercept and coefficients, by term. The model is fitted again for every resample.

    Parameters
    ----------
    model : estimator
        One of dmlx's linear models. It generates no features here, so that every resample has the same terms.
    y : str
        The name of the target column.
    features : list of str, optional
        By default, all the other columns but those in the bootstrap's `by`, `groups` and `stratify`.
    $sample_weight

    Returns
    -------
    $statistic

    Examples
    --------
    >>> import dmlx
    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": range(1, 21), "y": range(2, 42, 2)})
    >>> slopes = dmlx.stats.coefficients(dmlx.LinearRegression(), "y")
    >>> print(dmlx.bootstrap(rows, slopes, n_resamples=5).estimate["x"].round(2))
    2.0
    """
    model = as_own(model, "bootstrap the coefficients of")
    model.check_params()
    if not hasattr(type(model.delegate()), "coef_"):
        raise DmlxError(f"A {type(model).__name__} has no coefficients. Use one of dmlx's linear models.")
    features = [features] if isinstance(features, str) else features
    _checked_names(y, *(features or ()), weight=sample_weight)
    return Coefficients(model, y, sample_weight, features)
