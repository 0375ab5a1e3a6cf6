"""The confusion matrix, and the scores that follow from it. As in scikit-learn, a ratio of 0 to 0 is 0."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmlx.jit import kernel, unsigned


class Outcomes(NamedTuple):
    """Weights of rows, each (..., classes). The leading axes are for resamples, and every score keeps them."""

    hits: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray
    occurs: np.ndarray  # bool: as actual or as predicted

    @property
    def actual(self) -> np.ndarray:
        return self.hits + self.false_negatives

    @property
    def total(self) -> np.ndarray:
        return self.actual.sum(axis=-1)

    @property
    def rarest(self) -> np.ndarray:
        """The weight of the smallest class that has any."""
        return np.where(self.actual > 0, self.actual, np.inf).min(axis=-1)

    @property
    def cells(self) -> tuple[np.ndarray, ...]:
        """True and false positives, and false and true negatives, of each class against the rest."""
        true_negatives = np.maximum(0, _sum_of_others(self.actual) - self.false_positives)
        return self.hits, self.false_positives, self.false_negatives, true_negatives


def _sum_of_others(weights: np.ndarray) -> np.ndarray:
    """Return the weight of all other classes. Subtracting a huge weight from the total would leave nothing of it."""
    others = np.zeros(weights.shape)
    others[..., 1:] += np.cumsum(weights[..., :-1], axis=-1)
    others[..., :-1] += np.cumsum(weights[..., :0:-1], axis=-1)[..., ::-1]
    return others


def outcomes_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None, n_classes: int) -> Outcomes:
    """Return the outcomes of rows with these class codes. Unlike the matrix, they cost by the classes, not squared."""
    by_actual = np.zeros((n_classes, 2))
    by_predicted = np.zeros((n_classes, 2))
    codes = [side.astype(np.int64, copy=False) for side in (truth, predicted)]
    if max(side.view(np.uint64).max(initial=0) for side in codes) >= n_classes:  # a negative code is huge as unsigned
        raise ValueError("A row has no class.")
    _add_outcomes(*codes, np.empty(0) if weights is None else weights, by_actual, by_predicted)
    occurs = (by_actual + by_predicted).sum(axis=1) > 0
    if weights is not None and not occurs.all():  # a row of weight 0 counts for this
        occurs[truth] = True
        occurs[predicted] = True
    return Outcomes(by_actual[:, 1], by_predicted[:, 0], by_actual[:, 0], occurs)


@kernel(writes=("by_actual", "by_predicted"))
def _add_outcomes(
    truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray, by_actual: np.ndarray, by_predicted: np.ndarray
) -> None:
    """Add each row's weight to its class's misses, in column 0, or to its hits. Empty `weights` are all 1."""
    for row in range(len(truth)):
        weight = weights[row] if len(weights) else 1.0
        is_hit = unsigned(truth[row] == predicted[row])
        by_actual[unsigned(truth[row]), is_hit] += weight
        by_predicted[unsigned(predicted[row]), is_hit] += weight


def matrix_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None, n_classes: int) -> np.ndarray:
    """Return the confusion matrix as float64, with a row for each actual class."""
    cells = np.bincount(truth.astype(np.intp) * n_classes + predicted, weights, n_classes**2)
    return cells.astype(np.float64, copy=False).reshape(n_classes, n_classes)


# Each rate as (numerator, denominator), from true and false positives and false and true negatives.
RATES: dict[str, Callable[..., tuple[np.ndarray, np.ndarray]]] = {
    "precision": lambda tp, fp, fn, tn: (tp, tp + fp),
    "recall": lambda tp, fp, fn, tn: (tp, tp + fn),
    "specificity": lambda tp, fp, fn, tn: (tn, tn + fp),
    "false_positive_rate": lambda tp, fp, fn, tn: (fp, tn + fp),
    "f1": lambda tp, fp, fn, tn: (2 * tp, 2 * tp + fp + fn),
}
AVERAGES = ("macro", "micro", "weighted")


def rate(outcomes: Outcomes, name: str, average: str | None) -> np.ndarray:
    """Return the rate of each class against the rest, or their `average` over the classes that occur."""
    numerator, denominator = RATES[name](*outcomes.cells)
    if average is None:
        return ratio(numerator, denominator)
    if average == "micro":
        return ratio((numerator * outcomes.occurs).sum(axis=-1), (denominator * outcomes.occurs).sum(axis=-1))
    return _average(ratio(numerator, denominator), outcomes.actual if average == "weighted" else outcomes.occurs)


def rate_trials(outcomes: Outcomes, name: str, average: str | None) -> np.ndarray:
    """Return the weight of the rows that `rate` is a proportion of."""
    if average is not None:
        return outcomes.rarest if average == "macro" else outcomes.total
    return outcomes.actual + outcomes.false_positives if name == "f1" else RATES[name](*outcomes.cells)[1]


def accuracy(outcomes: Outcomes) -> np.ndarray:
    return ratio(outcomes.hits.sum(axis=-1), outcomes.total)


def balanced_accuracy(outcomes: Outcomes) -> np.ndarray:
    """Return the mean recall of the classes that have weight."""
    return _average(ratio(outcomes.hits, outcomes.actual), outcomes.actual > 0)


def matthews(outcomes: Outcomes) -> np.ndarray:
    """Return the correlation between the actual and the predicted class."""
    tp, fp, fn, tn = (ratio(cell, outcomes.total[..., None]) for cell in outcomes.cells)
    actual, predicted = ((side * _sum_of_others(side)).sum(axis=-1) for side in (tp + fn, tp + fp))
    return np.clip(ratio((tp * tn - fp * fn).sum(axis=-1), np.sqrt(actual * predicted)), -1, 1)


def _average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return ratio((values * weights).sum(axis=-1), weights.sum(axis=-1))


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, or 0 where the denominator is 0."""
    return np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), 0.0)
