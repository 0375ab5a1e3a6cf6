"""The confusion matrix, and the scores that follow from it. As in scikit-learn, a ratio of 0 to 0 is 0."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Confusion(NamedTuple):
    matrix: np.ndarray  # float64 (classes, classes): rows are actual, columns predicted
    occurrences: np.ndarray  # int64 (classes,): as actual or as predicted, whatever the weight

    @property
    def accuracy(self) -> float:
        return float(_ratio(np.trace(self.matrix), self.matrix.sum()))


def confusion_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None, n_classes: int) -> Confusion:
    matrix = np.bincount(truth.astype(np.intp) * n_classes + predicted, weights, n_classes**2).astype(np.float64)
    occurrences = np.bincount(truth, minlength=n_classes) + np.bincount(predicted, minlength=n_classes)
    return Confusion(matrix.reshape(n_classes, n_classes), occurrences)


# Each rate as (numerator, denominator), from true and false positives and false and true negatives.
RATES: dict[str, Callable[..., tuple[np.ndarray, np.ndarray]]] = {
    "precision": lambda tp, fp, fn, tn: (tp, tp + fp),
    "recall": lambda tp, fp, fn, tn: (tp, tp + fn),
    "specificity": lambda tp, fp, fn, tn: (tn, tn + fp),
    "false_positive_rate": lambda tp, fp, fn, tn: (fp, tn + fp),
    "f1": lambda tp, fp, fn, tn: (2 * tp, 2 * tp + fp + fn),
}
AVERAGES = ("macro", "micro", "weighted")


def rate(confusion: Confusion, name: str, average: str | None) -> np.ndarray:
    """One value for each class against the rest, or their `average` over the classes that occur."""
    hits, misses = np.diag(confusion.matrix), confusion.matrix - np.diag(np.diag(confusion.matrix))
    actual, false_positives = confusion.matrix.sum(axis=1), misses.sum(axis=0)
    true_negatives = np.maximum(0, actual.sum() - actual - false_positives)
    above, below = RATES[name](hits, false_positives, misses.sum(axis=1), true_negatives)
    occurs = confusion.occurrences > 0
    if average is None:
        return _ratio(above, below)
    if average == "micro":
        return _ratio(above[occurs].sum(), below[occurs].sum())
    weights = actual if average == "weighted" else occurs
    return _ratio((_ratio(above, below) * weights).sum(), weights.sum())


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.where(below > 0, above / np.where(below > 0, below, 1), 0.0)
