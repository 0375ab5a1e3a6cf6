"""The metrics as functions.

Each takes arrays, as scikit-learn's does, or column names together with ``data=``, a table of any size:
``roc_auc_score("late", "proba_True", data=scored)``. A column called ``proba_<label>`` names its class.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlx import engine
from dmlx.docstrings import fill_docstring
from dmlx.errors import DmlxError
from dmlx.metrics import threshold_curves
from dmlx.metrics.arguments import LabelArguments, NumericArguments, ProbabilityArguments, ScoreArguments
from dmlx.metrics.catalogue import pinball_name
from dmlx.metrics.confusion import AVERAGES
from dmlx.metrics.measure import ScoringTask
from dmlx.metrics.threshold_curves import CurvePoints, PrecisionRecall, Roc
from dmlx.rules import NONE, number, one_of, whole

_MAX_THRESHOLDS = 2**20


# The descriptions of the parameters that these functions share.
with_parameters = fill_docstring(
    y_true="""
        y_true : array-like or str
            The actual values: an array, or the name of a column of `data`.
        """,
    y_pred="""
        y_pred : array-like or str
            The predictions: an array, or the name of a column of `data`.
        """,
    y_score="""
        y_score : array-like, str or list of str
            A column of scores for each class in sorted order or, with two classes, for the positive one alone. A column
            called ``proba_<label>`` is about that class, wherever it stands. Text labels and a lone column without such
            a name need `pos_label`.
        """,
    y_proba="""
        y_proba : array-like, str or list of str
            A column of probabilities for each class in sorted order or, with two classes, for the positive one alone. A
            column called ``proba_<label>`` is about that class, wherever it stands. Text labels and a lone column
            without such a name need `pos_label`.
        """,
    pos_label="""
        pos_label : label, optional
            The positive class. By default it is the one that a lone column of scores names, or else true or 1.
        """,
    labels="""
        labels : array-like, optional
            The classes, if `y_true` may lack some.
        """,
    average="""
        average : {"macro", "weighted"}, default "macro"
            With more than two classes, how the areas of each class against the rest are averaged: equally, or by the
            classes' weights.
        """,
    sample_weight="""
        sample_weight : array-like or str, optional
            Each row's weight: an array, or the name of a column of `data`.
        """,
    data="""
        data : table, optional
            The table that has the named columns. It can be of any size.
        """,
)


@with_parameters
def confusion_matrix(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> pd.DataFrame:
    """Count the rows of each actual and predicted class.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    DataFrame
        A row for each actual class, and a column for each predicted one.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.confusion_matrix([0, 0, 1, 1], [0, 1, 1, 1]).to_numpy().tolist()
    [[1, 1], [0, 2]]
    """
    labels = LabelArguments(y_true, y_pred, sample_weight, data)
    task = replace(labels.task("accuracy"), extras=("confusion", "matrix"))
    measurement = labels.run(task)
    assert measurement.confusion is not None and task.classes is not None
    return confusion_frame(measurement.confusion, task.classes.to_pylist(), is_weighted=sample_weight is not None)


def confusion_frame(matrix: np.ndarray, labels: list[Any], is_weighted: bool) -> pd.DataFrame:
    counts = matrix if is_weighted else matrix.astype(np.int64)
    return pd.DataFrame(counts, pd.Index(labels, name="actual"), pd.Index(labels, name="predicted"))


@with_parameters
def accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the share of the rows whose class is predicted correctly.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        From 0 to 1, and higher is better.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.accuracy_score([0, 0, 1, 1], [0, 1, 1, 1])
    0.75
    """
    return LabelArguments(y_true, y_pred, sample_weight, data).value("accuracy")


@with_parameters
def balanced_accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the mean of the classes' recalls.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        From 0 to 1, and higher is better.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.balanced_accuracy_score([0, 0, 1, 1], [0, 1, 1, 1])
    0.75
    """
    return LabelArguments(y_true, y_pred, sample_weight, data).value("balanced_accuracy")


@with_parameters
def matthews_corrcoef(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the correlation between the actual and the predicted class, for any number of classes.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        From -1 to 1. Guessing gives about 0.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.matthews_corrcoef([0, 0, 1, 1], [0, 1, 1, 1]), 3)
    0.577
    """
    return LabelArguments(y_true, y_pred, sample_weight, data).value("mcc")


def _rate_function(metric: str, name: str, summary: str, example: str) -> Any:
    """Return the public function `name` for one of `confusion.RATES`. `example` is what its docstring's call gives."""

    def function(
        y_true: Any,
        y_pred: Any,
        *,
        pos_label: Any = None,
        average: str | None = "binary",
        sample_weight: Any = None,
        data: Any = None,
    ) -> float | pd.Series:
        (one_of("binary", *AVERAGES) | NONE).check("average", average)
        if pos_label is not None and average != "binary":
            raise DmlxError(f"pos_label names one class, so it cannot go with average={average!r}.")
        labels = LabelArguments(y_true, y_pred, sample_weight, data)
        if average in AVERAGES:
            return labels.value(f"{metric}_{average}")
        measurement, task = labels.measure(metric, pos_label, has_positive=average is not None)
        if task.positive is not None:
            return measurement.scores[0].value
        return pd.Series({score.label: score.value for score in measurement.scores}, name=metric).rename_axis("class")

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{summary}

    Parameters
    ----------
    $y_true
    $y_pred
    pos_label : label, optional
        The class to score, by default true or 1. It goes only with ``average="binary"``.
    average : {{"binary", "macro", "micro", "weighted"}} or None, default "binary"
        "binary" scores the positive class, and None each class against the rest. "macro" is the mean over the classes,
        "weighted" weighs them by their rows, and "micro" pools their counts.
    $sample_weight
    $data

    Returns
    -------
    float or Series
        A Series has a value for each class. It is given if `average` is None, or if no class is the positive one.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.{name}([0, 0, 0, 0, 1], [0, 0, 0, 1, 1])
    {example}
    """
    return with_parameters(function)


precision_score = _rate_function(
    "precision", "precision_score", "Return the share of the predicted positives that are positive.", "0.5"
)
recall_score = _rate_function("recall", "recall_score", "Return the share of the positives that are found.", "1.0")
specificity_score = _rate_function(
    "specificity", "specificity_score", "Return the share of the negatives that are predicted negative.", "0.75"
)
false_positive_rate = _rate_function(
    "false_positive_rate",
    "false_positive_rate",
    "Return the share of the negatives that are predicted positive.",
    "0.25",
)
f1_score = _rate_function("f1", "f1_score", "Return the harmonic mean of precision and recall.", "0.666...")


@with_parameters
def log_loss(
    y_true: Any, y_proba: Any, *, pos_label: Any = None, labels: Any = None, sample_weight: Any = None, data: Any = None
) -> float:
    """Return the mean negative logarithm of the probability that was given to the actual class.

    Parameters
    ----------
    $y_true
    $y_proba
    $pos_label
    $labels
    $sample_weight
    $data

    Returns
    -------
    float
        0 or more, and lower is better. Probabilities are clipped, so a sure mistake costs 36.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.log_loss([0, 1], [0.5, 0.5]), 3)
    0.693
    """
    return ProbabilityArguments(y_true, y_proba, sample_weight, data, labels).value("log_loss", pos_label)


@with_parameters
def roc_auc_score(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    labels: Any = None,
    average: str = "macro",
    sample_weight: Any = None,
    data: Any = None,
) -> float:
    """Return the area under the ROC curve: the chance that a positive row outscores a negative one.

    Parameters
    ----------
    $y_true
    $y_score
    $pos_label
    $labels
    $average
    $sample_weight
    $data

    Returns
    -------
    float
        From 0 to 1, with ties counting half. It is NaN if only one class occurs.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.roc_auc_score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    one_of("macro", "weighted").check("average", average)
    metric = "roc_auc" if average == "macro" else "roc_auc_ovr_weighted"
    return ScoreArguments(y_true, y_score, sample_weight, data, labels).value(metric, pos_label)


@with_parameters
def roc_curve(y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None, data: Any = None) -> Roc:
    """Return the ROC curve of two classes, with a point for each distinct score.

    A lazy table with over a million scores gives about a million of those points, spread evenly along the curve.

    Parameters
    ----------
    $y_true
    $y_score
    $pos_label
    $sample_weight
    $data

    Returns
    -------
    false_positive_rate, true_positive_rate : ndarray
        The rates if rows with a score at or above each threshold count as positive.
    thresholds : ndarray
        Descending from infinity.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.roc_curve([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).true_positive_rate.tolist()
    [0.0, 0.5, 0.5, 1.0, 1.0]
    """
    return _curve(ScoreArguments(y_true, y_score, sample_weight, data), "roc_curve", pos_label).roc()


@with_parameters
def precision_recall_curve(
    y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None, data: Any = None
) -> PrecisionRecall:
    """Return the precision-recall curve of two classes, at the thresholds of `roc_curve`.

    Parameters
    ----------
    $y_true
    $y_score
    $pos_label
    $sample_weight
    $data

    Returns
    -------
    precision, recall : ndarray
        Their values at each threshold, followed by 1 and by 0.
    thresholds : ndarray
        Ascending.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.precision_recall_curve([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).recall.tolist()
    [1.0, 1.0, 0.5, 0.5, 0.0]
    """
    return _curve(
        ScoreArguments(y_true, y_score, sample_weight, data), "precision_recall_curve", pos_label
    ).precision_recall()


def _curve(scores: ScoreArguments, function: str, pos_label: Any) -> CurvePoints:
    task = _binary_task(scores, function, pos_label)
    measurement = scores.run(replace(task, curve_points=engine.tuning.max_curve_points if scores.is_lazy else None))
    return next(iter(measurement.curves.values()))


@with_parameters
def average_precision_score(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    labels: Any = None,
    average: str = "macro",
    sample_weight: Any = None,
    data: Any = None,
) -> float:
    """Return the mean, over the positive rows, of the precision at that row's score.

    Parameters
    ----------
    $y_true
    $y_score
    $pos_label
    $labels
    $average
    $sample_weight
    $data

    Returns
    -------
    float
        From 0 to 1, and higher is better. It is NaN without positive rows.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.average_precision_score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]), 3)
    0.833
    """
    one_of("macro", "weighted").check("average", average)
    metric = "average_precision" if average == "macro" else "average_precision_weighted"
    return ScoreArguments(y_true, y_score, sample_weight, data, labels).value(metric, pos_label)


@with_parameters
def brier_score_loss(
    y_true: Any, y_proba: Any, *, pos_label: Any = None, labels: Any = None, sample_weight: Any = None, data: Any = None
) -> float:
    """Return the mean squared error of the probabilities.

    Parameters
    ----------
    $y_true
    $y_proba
    $pos_label
    $labels
    $sample_weight
    $data

    Returns
    -------
    float
        Lower is better. It is summed over the classes, and halved if there are two.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.brier_score_loss([0, 1], [0.5, 0.5])
    0.25
    """
    return ProbabilityArguments(y_true, y_proba, sample_weight, data, labels).value("brier_score", pos_label)


@with_parameters
def calibration_curve(
    y_true: Any,
    y_prob: Any,
    *,
    pos_label: Any = None,
    n_bins: int = 5,
    strategy: str = "uniform",
    sample_weight: Any = None,
    data: Any = None,
) -> threshold_curves.Calibration:
    """Compare the predicted probabilities of two classes with how often the positive class occurs.

    Parameters
    ----------
    $y_true
    y_prob : array-like, str or list of str
        The probabilities, like `y_proba` in `log_loss`.
    $pos_label
    n_bins : int, default 5
        The number of bins of probabilities.
    strategy : {"uniform", "quantile"}, default "uniform"
        Whether the bins are equally wide, or hold equally many rows.
    $sample_weight
    $data

    Returns
    -------
    prob_true, prob_pred : ndarray
        The share of positive rows and the mean probability, in each bin that has rows.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.calibration_curve([0, 0, 0, 1], [0.1, 0.2, 0.7, 0.8], n_bins=2).prob_true.tolist()
    [0.0, 0.5]
    """
    whole(1, 100_000).check("n_bins", n_bins)
    one_of("uniform", "quantile").check("strategy", strategy)
    extra_sums = partial(threshold_curves.calibration_sums, n_bins=n_bins, by_quantile=strategy == "quantile")
    probabilities = ProbabilityArguments(y_true, y_prob, sample_weight, data)
    task = _binary_task(probabilities, "calibration_curve", pos_label)
    return threshold_curves.calibration(probabilities.run(replace(task, extra_sums=extra_sums)).extra_sums)


@with_parameters
def threshold_table(
    y_true: Any,
    y_score: Any,
    *,
    thresholds: Any = threshold_curves.THRESHOLDS,
    pos_label: Any = None,
    sample_weight: Any = None,
    data: Any = None,
) -> pd.DataFrame:
    """Return the scores that follow if the rows above each threshold count as positive.

    As in `predict`, a row exactly at a threshold gets the first class, so it is positive only if that class is.

    Parameters
    ----------
    $y_true
    $y_score
    thresholds : float or list of float, default 0.1, 0.2, ... 0.9
        The thresholds to try.
    $pos_label
    $sample_weight
    $data

    Returns
    -------
    DataFrame
        A row for each threshold, with the share of rows that are `flagged` as positive, `precision`, `recall`,
        `specificity`, `f1` and `accuracy`.

    Examples
    --------
    >>> import dmlx
    >>> table = dmlx.metrics.threshold_table([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], thresholds=[0.3, 0.5])
    >>> table["recall"].tolist()
    [1.0, 0.5]
    """
    if isinstance(thresholds, range) and len(thresholds[: _MAX_THRESHOLDS + 1]) > _MAX_THRESHOLDS:
        raise DmlxError(f"thresholds is a range of more than {_MAX_THRESHOLDS:,} values.")
    cuts = np.atleast_1d(thresholds)
    if cuts.ndim != 1 or cuts.dtype.kind not in "iuf" or np.isnan(cuts).any():
        raise DmlxError(f"thresholds must be a list of numbers, not {thresholds!r}.")
    scores = ScoreArguments(y_true, y_score, sample_weight, data)
    task = _binary_task(scores, "threshold_table", pos_label)
    extra_sums = partial(threshold_curves.threshold_cells, thresholds=cuts, positive=task.shape.shown)
    return threshold_curves.threshold_frame(scores.run(replace(task, extra_sums=extra_sums)).extra_sums, cuts)


def _binary_task(scores: ScoreArguments, function: str, pos_label: Any) -> ScoringTask:
    task = scores.task("roc_auc", pos_label)
    if task.shape.size != 2 or task.positive is None:
        raise DmlxError(f"{function} needs two classes, and pos_label unless the positive one is true or 1.")
    return task


@with_parameters
def mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the mean of the squared errors.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        0 or more, and lower is better.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.mean_squared_error([1, 2, 3, 4], [1, 2, 3, 6])
    1.0
    """
    return NumericArguments(y_true, y_pred, sample_weight, data).value("mse")


@with_parameters
def root_mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the square root of the mean squared error.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        The error in the target's own unit.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.root_mean_squared_error([1, 2, 3, 4], [1, 2, 3, 6])
    1.0
    """
    return NumericArguments(y_true, y_pred, sample_weight, data).value("rmse")


@with_parameters
def mean_absolute_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the mean of the absolute errors.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        The error in the target's own unit.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.mean_absolute_error([1, 2, 3, 4], [1, 2, 3, 6])
    0.5
    """
    return NumericArguments(y_true, y_pred, sample_weight, data).value("mae")


@with_parameters
def mean_absolute_percentage_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return the mean of the absolute errors, each divided by the size of its target.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        A share, so 0.1 means 10 %. As in scikit-learn, a target of 0 that is missed makes it huge.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.mean_absolute_percentage_error([1, 2, 3, 4], [1, 2, 3, 6])
    0.125
    """
    return NumericArguments(y_true, y_pred, sample_weight, data).value("mape")


@with_parameters
def mean_pinball_loss(
    y_true: Any, y_pred: Any, *, alpha: float = 0.5, sample_weight: Any = None, data: Any = None
) -> float:
    """Return the mean pinball loss, which is lowest for predictions of the `alpha` quantile.

    Parameters
    ----------
    $y_true
    $y_pred
    alpha : float, default 0.5
        A prediction that is too low costs `alpha` times its error, and one that is too high ``1 - alpha`` times.
    $sample_weight
    $data

    Returns
    -------
    float
        0 or more, and lower is better.

    Examples
    --------
    >>> import dmlx
    >>> dmlx.metrics.mean_pinball_loss([1, 2], [0, 2], alpha=0.9)
    0.45
    """
    number(0, 1).check("alpha", alpha)
    return NumericArguments(y_true, y_pred, sample_weight, data).value(pinball_name(alpha))


@with_parameters
def r2_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """Return R², the share of the target's variance that the predictions explain.

    Parameters
    ----------
    $y_true
    $y_pred
    $sample_weight
    $data

    Returns
    -------
    float
        At most 1. Predicting the mean gives 0, and a single row NaN.

    Examples
    --------
    >>> import dmlx
    >>> round(dmlx.metrics.r2_score([1, 2, 3, 4], [1, 2, 3, 6]), 3)
    0.2
    """
    return NumericArguments(y_true, y_pred, sample_weight, data).value("r2")
