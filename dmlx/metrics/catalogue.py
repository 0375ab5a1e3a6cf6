"""Every metric by name: which mergeable summary of the predictions it needs, and how its value follows from that."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.metrics import confusion, regression, roc


class Scored(NamedTuple):
    """One block's predictions beside the truth."""

    truth: np.ndarray  # class codes, or float64
    predicted: np.ndarray  # the same
    scores: np.ndarray | None  # (rows, classes): probabilities, or anything that is higher for a likelier class
    weights: np.ndarray | None


class Classes(NamedTuple):
    size: int
    positive: int | None

    @property
    def ranked(self) -> range:
        """The classes that get an ROC curve: all of them or, of two, the positive or else the second."""
        first = 1 if self.positive is None else self.positive
        return range(first, first + 1) if self.size == 2 else range(self.size)


class Summary(NamedTuple):
    of_block: Callable[[Scored, Classes], Any]
    merge: Callable[[Any, Any], Any]


class Metric(NamedTuple):
    summary: str
    value: Callable[[Any], Any]  # one number or, if `by_class`, one for each class
    greater_is_better: bool = True
    by_class: bool = False

    @property
    def is_for_classes(self) -> bool:
        return self.summary != "errors"

    @property
    def needs_probabilities(self) -> bool:
        return self.summary == "log_loss"


def _confusion(block: Scored, classes: Classes) -> confusion.Confusion:
    return confusion.confusion_of(block.truth, block.predicted, block.weights, classes.size)


def _score_counts(block: Scored, classes: Classes) -> list[roc.ScoreCounts]:
    assert block.scores is not None
    return [roc.count_scores(block.scores[:, at], block.truth == at, block.weights) for at in classes.ranked]


def _log_losses(block: Scored, classes: Classes) -> np.ndarray:
    """(summed loss, summed weight). Probabilities are clipped as in scikit-learn, so a sure mistake costs 36."""
    assert block.scores is not None
    weights, tiny = np.ones(len(block.truth)) if block.weights is None else block.weights, np.finfo(np.float64).eps
    given = block.scores[np.arange(len(weights)), block.truth]
    return np.array([-(weights * np.log(np.clip(given, tiny, 1 - tiny))).sum(), weights.sum()])


def _errors(block: Scored, classes: Classes) -> regression.Errors:
    return regression.errors_of(block.truth, block.predicted, block.weights)


SUMMARIES = {
    "confusion": Summary(_confusion, engine.add),
    "score_counts": Summary(_score_counts, lambda first, second: list(map(roc.merge_counts, first, second))),
    "log_loss": Summary(_log_losses, engine.add),
    "errors": Summary(_errors, regression.merge_errors),
}


def _mean_area(counts: list[roc.ScoreCounts], weighted: bool = False) -> float:
    """One against the rest, over the classes that occur."""
    areas = np.array([roc.area(one) for one in counts])
    weights = np.array([one.positive.sum() if weighted else 1.0 for one in counts])
    defined = ~np.isnan(areas)
    return float(np.average(areas[defined], weights=weights[defined])) if defined.any() else np.nan


def _rates() -> dict[str, Metric]:
    spellings = {name: name for name in confusion.RATES} | {"sensitivity": "recall", "true_positive_rate": "recall"}
    return {
        f"{spelling}_{average}" if average else spelling: Metric(
            "confusion", partial(confusion.rate, name=name, average=average), name != "false_positive_rate", not average
        )
        for spelling, name in spellings.items()
        for average in (None, *confusion.AVERAGES)
    }


def _negated(loss: Metric) -> Metric:
    return Metric(loss.summary, lambda summary: -loss.value(summary))


METRICS = {
    "accuracy": Metric("confusion", lambda summary: summary.accuracy),
    **_rates(),
    "roc_auc": Metric("score_counts", _mean_area),
    "roc_auc_ovr": Metric("score_counts", _mean_area),
    "roc_auc_ovr_weighted": Metric("score_counts", partial(_mean_area, weighted=True)),
    "log_loss": Metric("log_loss", lambda sums: sums[0] / sums[1], greater_is_better=False),
    "mse": Metric("errors", lambda errors: errors.mean_squared, greater_is_better=False),
    "rmse": Metric("errors", lambda errors: errors.mean_squared**0.5, greater_is_better=False),
    "mae": Metric("errors", lambda errors: errors.mean_absolute, greater_is_better=False),
    "r2": Metric("errors", lambda errors: regression.r_squared(errors.squared, errors.truth)),
}
# scikit-learn's names for losses.
METRICS |= {
    "neg_log_loss": _negated(METRICS["log_loss"]),
    "neg_mean_squared_error": _negated(METRICS["mse"]),
    "neg_root_mean_squared_error": _negated(METRICS["rmse"]),
    "neg_mean_absolute_error": _negated(METRICS["mae"]),
}
