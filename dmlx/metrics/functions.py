"""The metrics as functions.

Each takes arrays, as scikit-learn's does, or column names together with ``data=``, a table of any size:
``roc_auc_score("late", "proba_True", data=scored)``. A column called ``proba_<label>`` names its class.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dmlx.errors import DmlxError
from dmlx.metrics import threshold_curves
from dmlx.metrics.arguments import LabelArguments, NumericArguments, ProbabilityArguments, ScoreArguments
from dmlx.metrics.catalogue import pinball_name
from dmlx.metrics.confusion import AVERAGES
from dmlx.metrics.measure import ScoringTask
from dmlx.metrics.threshold_curves import PrecisionRecall, Roc, Sweep
from dmlx.rules import NONE, number, one_of, whole

MAX_CURVE_POINTS = 2**20


def confusion_matrix(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> pd.DataFrame:
    """Rows are the actual classes, and columns the predicted ones."""
    found, task = LabelArguments(y_true, y_pred, sample_weight, data).measure("accuracy")
    assert found.confusion is not None and task.classes is not None
    return confusion_frame(found.confusion, task.classes.to_pylist(), is_weighted=sample_weight is not None)


def confusion_frame(matrix: np.ndarray, labels: list[Any], is_weighted: bool) -> pd.DataFrame:
    counts = matrix if is_weighted else matrix.astype(np.int64)
    return pd.DataFrame(counts, pd.Index(labels, name="actual"), pd.Index(labels, name="predicted"))


def accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return LabelArguments(y_true, y_pred, sample_weight, data).value("accuracy")


def balanced_accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """The mean of the classes' recalls."""
    return LabelArguments(y_true, y_pred, sample_weight, data).value("balanced_accuracy")


def matthews_corrcoef(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    """The correlation between the actual and the predicted class, for any number of classes."""
    return LabelArguments(y_true, y_pred, sample_weight, data).value("mcc")


def _rate_function(metric: str, name: str, meaning: str) -> Any:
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
        found, task = labels.measure(metric, pos_label, has_positive=average is not None)
        if task.positive is not None:
            return found.scores[0].value
        return pd.Series({score.label: score.value for score in found.scores}, name=metric).rename_axis("class")

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{meaning}

    It is for the class `pos_label`, by default true or 1. Where there is no such class, or `average` is None, the
    result is a Series with a value for each class. `average` can also be "macro", "micro" or "weighted".
    """
    return function


precision_score = _rate_function("precision", "precision_score", "The share of predicted positives that are positive.")
recall_score = _rate_function("recall", "recall_score", "Sensitivity: the share of positives that are found.")
specificity_score = _rate_function("specificity", "specificity_score", "The share of negatives predicted negative.")
false_positive_rate = _rate_function("false_positive_rate", "false_positive_rate", "One minus the specificity.")
f1_score = _rate_function("f1", "f1_score", "The harmonic mean of precision and recall.")


def log_loss(
    y_true: Any, y_proba: Any, *, pos_label: Any = None, labels: Any = None, sample_weight: Any = None, data: Any = None
) -> float:
    """`y_proba` has a column for each class in sorted order or, of two classes, only that of the positive one.

    A column called ``proba_<label>`` is about that class, wherever it stands. Text labels and a lone column without
    such a name need `pos_label`. `labels` lists the classes, where `y_true` may lack some.
    """
    return ProbabilityArguments(y_true, y_proba, sample_weight, data, labels).value("log_loss", pos_label)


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
    """The area under the ROC curve, with `y_score` and `labels` as in `log_loss`. It is NaN if only one class occurs.

    With more than two classes, it is the "macro" or "weighted" `average` of each one against the rest.
    """
    one_of("macro", "weighted").check("average", average)
    metric = "roc_auc" if average == "macro" else "roc_auc_ovr_weighted"
    return ScoreArguments(y_true, y_score, sample_weight, data, labels).value(metric, pos_label)


def roc_curve(y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None, data: Any = None) -> Roc:
    """(false positive rates, true positive rates, thresholds) for two classes, with a point for each distinct score.

    Of a lazy table with over a million, it gives about a million of those points, spread evenly along the curve.
    """
    return _curve(ScoreArguments(y_true, y_score, sample_weight, data), "roc_curve", pos_label).roc()


def precision_recall_curve(
    y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None, data: Any = None
) -> PrecisionRecall:
    """(precisions, recalls, thresholds) for two classes, at the thresholds of `roc_curve`."""
    return _curve(
        ScoreArguments(y_true, y_score, sample_weight, data), "precision_recall_curve", pos_label
    ).precision_recall()


def _curve(scores: ScoreArguments, function: str, pos_label: Any) -> Sweep:
    task = _task_of_two(scores, function, pos_label)
    found = scores.run(replace(task, curve_points=MAX_CURVE_POINTS if scores.is_lazy else None))
    return next(iter(found.curves.values()))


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
    """The precision at each positive's score, averaged. It is NaN without positives. See `roc_auc_score`."""
    one_of("macro", "weighted").check("average", average)
    metric = "average_precision" if average == "macro" else "average_precision_weighted"
    return ScoreArguments(y_true, y_score, sample_weight, data, labels).value(metric, pos_label)


def brier_score_loss(
    y_true: Any, y_proba: Any, *, pos_label: Any = None, labels: Any = None, sample_weight: Any = None, data: Any = None
) -> float:
    """The mean squared error of the probabilities, with `y_proba` and `labels` as in `log_loss`."""
    return ProbabilityArguments(y_true, y_proba, sample_weight, data, labels).value("brier_score", pos_label)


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
    """(share of positives, mean probability) in each bin that has rows: of equal width, or by "quantile"."""
    whole(1, 100_000).check("n_bins", n_bins)
    one_of("uniform", "quantile").check("strategy", strategy)
    view = partial(threshold_curves.calibration_sums, n_bins=n_bins, by_quantile=strategy == "quantile")
    probabilities = ProbabilityArguments(y_true, y_prob, sample_weight, data)
    task = _task_of_two(probabilities, "calibration_curve", pos_label)
    return threshold_curves.calibration(probabilities.run(replace(task, view=view)).view)


def threshold_table(
    y_true: Any,
    y_score: Any,
    *,
    thresholds: Any = threshold_curves.THRESHOLDS,
    pos_label: Any = None,
    sample_weight: Any = None,
    data: Any = None,
) -> pd.DataFrame:
    """The scores that follow if rows above each threshold count as positive: by default 0.1, 0.2, ... 0.9.

    As in `predict`, a row exactly at a threshold gets the first class, so it is positive only if that class is.
    """
    if isinstance(thresholds, range) and len(thresholds[: MAX_CURVE_POINTS + 1]) > MAX_CURVE_POINTS:
        raise DmlxError(f"thresholds is a range of more than {MAX_CURVE_POINTS:,} values.")
    cuts = np.atleast_1d(thresholds)
    if cuts.ndim != 1 or cuts.dtype.kind not in "iuf" or np.isnan(cuts).any():
        raise DmlxError(f"thresholds must be a list of numbers, not {thresholds!r}.")
    scores = ScoreArguments(y_true, y_score, sample_weight, data)
    task = _task_of_two(scores, "threshold_table", pos_label)
    view = partial(threshold_curves.threshold_cells, thresholds=cuts, positive=task.shape.shown)
    return threshold_curves.threshold_frame(scores.run(replace(task, view=view)).view, cuts)


def _task_of_two(scores: ScoreArguments, function: str, pos_label: Any) -> ScoringTask:
    task = scores.task("roc_auc", pos_label)
    if task.shape.size != 2 or task.positive is None:
        raise DmlxError(f"{function} needs two classes, and pos_label unless the positive one is true or 1.")
    return task


def mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return NumericArguments(y_true, y_pred, sample_weight, data).value("mse")


def root_mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return NumericArguments(y_true, y_pred, sample_weight, data).value("rmse")


def mean_absolute_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return NumericArguments(y_true, y_pred, sample_weight, data).value("mae")


def mean_pinball_loss(
    y_true: Any, y_pred: Any, *, alpha: float = 0.5, sample_weight: Any = None, data: Any = None
) -> float:
    """Return the mean pinball loss, which is lowest for predictions of the `alpha` quantile.

    Parameters
    ----------
    y_true, y_pred : array-like or str
        The targets and the predictions: arrays, or names of columns of `data`.
    alpha : float, default=0.5
        A prediction that is too low costs `alpha` times its error, and one that is too high ``1 - alpha`` times.
    sample_weight : array-like or str, optional
        Each row's weight.
    data : table, optional
        The table that holds the named columns.

    Returns
    -------
    float

    Examples
    --------
    >>> mean_pinball_loss([1, 2], [0, 2], alpha=0.9)
    0.45
    """
    number(0, 1).check("alpha", alpha)
    return NumericArguments(y_true, y_pred, sample_weight, data).value(pinball_name(alpha))


def r2_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return NumericArguments(y_true, y_pred, sample_weight, data).value("r2")
