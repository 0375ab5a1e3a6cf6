"""The metrics as functions.

Each takes arrays, as scikit-learn's does, or column names together with ``data=``, a table of any size:
``roc_auc_score("late", "proba_True", data=scored)``.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dmlx import engine
from dmlx.data.inputs import is_lazy, with_roles
from dmlx.data.plan import Block
from dmlx.data.roles import class_codes, finite_numbers, weights_of
from dmlx.data.table import Table
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import Scored
from dmlx.metrics.confusion import AVERAGES
from dmlx.metrics.measure import Measurement, Task, classes_of, measure, positive_class, union
from dmlx.metrics.roc import Roc
from dmlx.rules import NONE, one_of


def confusion_matrix(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> pd.DataFrame:
    """Rows are the actual classes, and columns the predicted ones."""
    found, task = _Labels(y_true, y_pred, sample_weight, data).measure("accuracy")
    assert found.confusion is not None and task.classes is not None
    return confusion_frame(found.confusion, task.classes.to_pylist(), is_weighted=sample_weight is not None)


def confusion_frame(matrix: np.ndarray, labels: list[Any], is_weighted: bool) -> pd.DataFrame:
    counts = matrix if is_weighted else matrix.astype(np.int64)
    return pd.DataFrame(counts, pd.Index(labels, name="actual"), pd.Index(labels, name="predicted"))


def accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return _Labels(y_true, y_pred, sample_weight, data).value("accuracy")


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
        labels = _Labels(y_true, y_pred, sample_weight, data)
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

    `labels` lists the classes, where `y_true` may lack some.
    """
    return _Probabilities(y_true, y_proba, sample_weight, data, labels).value("log_loss", pos_label)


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
    return _Scores(y_true, y_score, sample_weight, data, labels).value(metric, pos_label)


def roc_curve(y_true: Any, y_score: Any, *, pos_label: Any = None, sample_weight: Any = None, data: Any = None) -> Roc:
    """(false positive rates, true positive rates, thresholds) for two classes, with a point for each distinct score."""
    found, task = _Scores(y_true, y_score, sample_weight, data).measure("roc_auc", pos_label, curve_points=None)
    if task.shape.size != 2 or task.positive is None:
        raise DmlxError("roc_curve needs two classes, and pos_label unless the positive one is true or 1.")
    return next(iter(found.curves.values()))


def mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return _Numbers(y_true, y_pred, sample_weight, data).value("mse")


def root_mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return _Numbers(y_true, y_pred, sample_weight, data).value("rmse")


def mean_absolute_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return _Numbers(y_true, y_pred, sample_weight, data).value("mae")


def r2_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None, data: Any = None) -> float:
    return _Numbers(y_true, y_pred, sample_weight, data).value("r2")


class _Numbers:
    """A metric function's arguments as columns of one table."""

    def __init__(self, truth: Any, outputs: Any, weight: Any, data: Any, labels: Any = None) -> None:
        columns = {f"prediction{at or ''}": column for at, column in enumerate(_split_columns(outputs, data))}
        if data is None and any(
            isinstance(v, str) or (is_lazy(v) and not isinstance(v, list | tuple)) for v in (truth, outputs)
        ):
            raise DmlxError("Pass in-memory arrays, or column names together with data=.")
        base = pa.table({"none": pa.nulls(len(truth))}) if data is None else data
        self.table, names = with_roles(base, y_true=truth, sample_weight=weight, **columns)
        self.is_lazy, self.labels = is_lazy(base), labels
        self.truth, self.weight = str(names["y_true"]), names["sample_weight"]
        self.outputs = [str(names[role]) for role in columns]

    def value(self, metric: str, pos_label: Any = None) -> float:
        return self.measure(metric, pos_label)[0].scores[0].value

    def measure(
        self, metric: str, pos_label: Any = None, has_positive: bool = True, **options: Any
    ) -> tuple[Measurement, Task]:
        with nullcontext() if self.is_lazy else engine.in_this_process():
            if not len(self.table):
                raise DmlxError("There is nothing to score: no rows.")
            task = Task((metric,), self._classes(self.table), **options)
            if task.classes is not None and has_positive:
                task = replace(task, positive=positive_class(task.classes, pos_label))
            names = dict.fromkeys([self.truth, *self.outputs, *([] if self.weight is None else [self.weight])])
            blocks = self.table.blocks(list(names)).map(self._scored, self.truth, self.outputs, self.weight, task)
            return engine.compute_one(measure(blocks, task)), task

    def _classes(self, table: Table) -> pa.Array | None:
        self._expect_columns(1)
        return None

    def _expect_columns(self, *allowed: int) -> None:
        if len(self.outputs) not in allowed:
            raise DmlxError(f"Expected {allowed[0]} column(s) of predictions, but got {len(self.outputs)}.")

    @staticmethod
    def _scored(block: Block, truth: str, outputs: list[str], weight: str | None, task: Task) -> Scored:
        actual, predicted = finite_numbers(block, truth, "target"), finite_numbers(block, outputs[0], "prediction")
        return Scored(actual, predicted, None, weights_of(block, weight))


class _Labels(_Numbers):
    def _classes(self, table: Table) -> pa.Array:
        self._expect_columns(1)
        return _with_both_of_two(union(classes_of(table, self.truth), classes_of(table, self.outputs[0])))

    @staticmethod
    def _scored(block: Block, truth: str, outputs: list[str], weight: str | None, task: Task) -> Scored:
        actual, predicted = (class_codes(block, name, task.classes) for name in (truth, outputs[0]))
        return Scored(actual, predicted, None, weights_of(block, weight))


class _Scores(_Numbers):
    def _classes(self, table: Table) -> pa.Array:
        classes = classes_of(table, self.truth)
        classes = _with_both_of_two(classes if self.labels is None else union(classes, pa.array(self.labels)))
        self._expect_columns(len(classes), *([1] if len(classes) == 2 else []))
        return classes

    @classmethod
    def _scored(cls, block: Block, truth: str, outputs: list[str], weight: str | None, task: Task) -> Scored:
        scores = np.column_stack([cls._column(block, name) for name in outputs])
        if scores.shape[1] < task.shape.size:
            scores = np.hstack([1 - scores, scores] if task.shape.ranked[0] else [scores, 1 - scores])
        actual = class_codes(block, truth, task.classes)
        return Scored(actual, scores.argmax(axis=1), scores, weights_of(block, weight))

    @staticmethod
    def _column(block: Block, name: str) -> np.ndarray:
        return finite_numbers(block, name, "score")


class _Probabilities(_Scores):
    @staticmethod
    def _column(block: Block, name: str) -> np.ndarray:
        values = finite_numbers(block, name, "probability")
        if ((values < 0) | (values > 1 + 1e-9)).any():
            raise DmlxError(f"The probability column {name!r} has values outside [0, 1].")
        return values


def _with_both_of_two(classes: pa.Array) -> pa.Array:
    """Labels that are all false or all true, or all 0 or all 1, are still a two-class problem."""
    return pa.array([0, 1]).cast(classes.type) if classes.to_pylist() in ([0], [1]) else classes


def _split_columns(outputs: Any, data: Any) -> Sequence[Any]:
    if data is not None and isinstance(outputs, list | tuple) and all(isinstance(name, str) for name in outputs):
        return outputs
    return list(np.asarray(outputs).T) if not hasattr(outputs, "dask") and np.ndim(outputs) == 2 else [outputs]
