"""Every metric by name: which mergeable summary of the predictions it needs, and how its value follows from that."""

import math
import re
from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dmlx import engine
from dmlx.metrics import confusion, deviances, regression, threshold_curves
from dmlx.metrics.custom import MetricFunction
from dmlx.metrics.threshold_curves import CurveSummary

DEVIANCE = "deviance"  # the name of a summary, before "@" and a Tweedie power


class Scored(NamedTuple):
    """One block's predictions beside the truth."""

    truth: np.ndarray  # class codes, or floats
    predicted: np.ndarray  # the same
    scores: np.ndarray | None  # (rows, classes): probabilities, or anything that is higher for a likelier class
    weights: np.ndarray | None
    units: np.ndarray | None = None  # the number of each row's sampling unit, which the bootstrap draws
    unsaturated: np.ndarray | None = None  # from `saturation.ranking_scores`
    intervals: np.ndarray | None = None  # (rows, 2): the low and the high end of a prediction interval
    decisions: np.ndarray | None = None  # `decision_function` of a model with probabilities, if a user's scorer asks

    @classmethod
    def joined(cls, blocks: list["Scored"]) -> "Scored":
        """Return the rows of consecutive blocks as one."""
        blocks = [
            block if block.scores is None else block._replace(unsaturated=block.ranking_scores) for block in blocks
        ]
        fields: list[Any] = [None if parts[0] is None else np.concatenate(parts) for parts in zip(*blocks, strict=True)]
        return cls(*fields)

    @property
    def ranking_scores(self) -> np.ndarray:
        """The (rows, classes) scores that areas and curves order the rows by."""
        assert self.scores is not None
        return self.scores if self.unsaturated is None else self.unsaturated

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self.truth)) if self.weights is None else self.weights


class Classes(NamedTuple):
    """The number of classes, and the position of the positive one."""

    size: int
    positive: int | None
    ranks_both: bool = False  # whether each of two classes gets its own curves

    @property
    def shown(self) -> int:
        """Of two classes, the one that a single curve is about: the positive one, or else the second."""
        return 1 if self.positive is None else self.positive

    @property
    def ranked(self) -> range:
        """The classes that get an ROC curve."""
        return range(self.shown, self.shown + 1) if self.size == 2 and not self.ranks_both else range(self.size)


class SummarySpec(NamedTuple):
    """How to compute a summary of predictions, such as a confusion matrix, that several metrics can share."""

    of_block: Callable[[Scored, Classes], Any]
    merge: Callable[[Any, Any], Any]
    finish: Callable[[Any], Any]  # gives what `Metric.value` takes


class Metric(NamedTuple):
    """A metric. `summary` is a name for `summary_named`, and `value` turns the finished summary into the score."""

    summary: str
    value: Callable[[Any], Any]  # one number or, if `by_class`, one for each class; leading axes are kept
    greater_is_better: bool = True
    by_class: bool = False
    trials: Callable[[confusion.Outcomes], Any] | None = None  # for a proportion, the weight of the rows behind it
    bounds: tuple[float, float] = (0.0, 1.0)  # the lowest and the highest possible value

    @property
    def is_for_classes(self) -> bool:
        of_numbers = ("errors", "squares", "signed_errors", "relative_error", DEVIANCE, *INTERVAL_METRICS)
        return self.summary.partition("@")[0] not in of_numbers

    @property
    def needs_probabilities(self) -> bool:
        return self.summary in ROW_LOSSES and self.is_for_classes


def _compared(block: Scored, classes: Classes, compare: Callable[..., Any]) -> Any:
    """Return ``compare(truth, predicted, weights)``, which for classes also takes their number."""
    return compare(block.truth, block.predicted, block.weights, *([classes.size] if classes.size else []))


def _score_counts(block: Scored, classes: Classes) -> list[threshold_curves.ScoreCounts]:
    return [counts_of_class(block, code) for code in classes.ranked]


def counts_of_class(block: Scored, code: int) -> threshold_curves.ScoreCounts:
    """Return the score counts of one class against the rest."""
    return threshold_curves.count_scores(block.ranking_scores[:, code], block.truth == code, block.weights)


def _log_losses(block: Scored) -> np.ndarray:
    """Return each row's loss. Probabilities are clipped as in scikit-learn, so a sure mistake costs 36."""
    assert block.scores is not None
    tiny = np.finfo(np.float64).eps
    return -np.log(np.clip(block.scores[np.arange(len(block.truth)), block.truth], tiny, 1 - tiny))


def _brier_losses(block: Scored) -> np.ndarray:
    """Return each row's squared errors, summed over the classes, and halved for two, as in scikit-learn."""
    assert block.scores is not None
    n_classes = block.scores.shape[1]
    misses = block.scores - (block.truth[:, None] == np.arange(n_classes))
    return (misses**2).sum(axis=1) / (2 if n_classes == 2 else 1)


def _relative_errors(block: Scored) -> np.ndarray:
    """Return each row's absolute error as a share of its target. As in scikit-learn, a target of 0 counts as 2⁻⁵²."""
    misses = np.abs(regression.shortfalls_of(block.truth, block.predicted, block.row_weights))
    return misses / np.maximum(np.abs(block.truth, dtype=np.float64), np.finfo(np.float64).eps)


def _is_covered(block: Scored) -> np.ndarray:
    assert block.intervals is not None
    return (block.intervals[:, 0] <= block.truth) & (block.truth <= block.intervals[:, 1])


def _interval_widths(block: Scored) -> np.ndarray:
    assert block.intervals is not None
    return block.intervals[:, 1] - block.intervals[:, 0]


INTERVAL_METRICS = {"coverage": _is_covered, "interval_width": _interval_widths}
ROW_LOSSES = {"log_loss": _log_losses, "brier": _brier_losses, "relative_error": _relative_errors, **INTERVAL_METRICS}


def _loss_sums(block: Scored, classes: Classes, name: str) -> np.ndarray:
    """Return the weighted sum of the losses, and the sum of the weights."""
    return np.array([(block.row_weights * ROW_LOSSES[name](block)).sum(), block.row_weights.sum()])


def signed_errors(block: Scored) -> list[np.ndarray]:
    """Return each row's weight, and that weight times how far the prediction is too low, and too high."""
    weights = block.row_weights
    shortfalls = weights * regression.shortfalls_of(block.truth, block.predicted, weights)
    return [weights, np.maximum(shortfalls, 0), np.maximum(-shortfalls, 0)]


def _signed_error_sums(block: Scored, classes: Classes) -> np.ndarray:
    return np.array([part.sum() for part in signed_errors(block)])


def deviance_summands(block: Scored, name: str) -> list[np.ndarray]:
    """Return each row's parts of the summary `name`, such as "deviance@1.5"."""
    return deviances.deviance_summands(block.truth, block.predicted, block.row_weights, float(name.partition("@")[2]))


def _deviance_sums(block: Scored, classes: Classes, name: str) -> np.ndarray:
    return np.array([part.sum() for part in deviance_summands(block, name)])


def _merge_score_counts(
    first: list[threshold_curves.ScoreCounts], second: list[threshold_curves.ScoreCounts]
) -> list[threshold_curves.ScoreCounts]:
    return list(map(threshold_curves.merge_counts, first, second))


def _areas(summaries: list[CurveSummary]) -> threshold_curves.Areas:
    """Return the areas, given a summary for each ranked class."""
    return threshold_curves.Areas(
        *threshold_curves.areas_of(np.stack([summary.sums for summary in summaries], axis=-1))
    )


_SUMMARIES = {
    "confusion": SummarySpec(partial(_compared, compare=confusion.outcomes_of), engine.add, confusion.Outcomes._make),
    "matrix": SummarySpec(partial(_compared, compare=confusion.matrix_of), engine.add, np.asarray),
    "score_counts": SummarySpec(_score_counts, _merge_score_counts, _areas),
    "errors": SummarySpec(partial(_compared, compare=regression.error_sums), engine.add, np.asarray),
    "squares": SummarySpec(
        partial(_compared, compare=regression.squares_of), regression.merge_squares, regression.Squares.sums
    ),
    "signed_errors": SummarySpec(_signed_error_sums, engine.add, np.asarray),
    "residuals": SummarySpec(
        partial(_compared, compare=regression.residuals_of), regression.merge_residuals, regression.Residuals._make
    ),
    **{name: SummarySpec(partial(_loss_sums, name=name), engine.add, np.asarray) for name in ROW_LOSSES},
}


def summary_named(name: str) -> SummarySpec:
    """Return how to compute the summary that a `Metric` names."""
    if name.startswith(DEVIANCE):
        return SummarySpec(partial(_deviance_sums, name=name), engine.add, np.asarray)
    return _SUMMARIES[name]


def _mean_area(areas: threshold_curves.Areas, field: str, weighted: bool) -> np.ndarray:
    """Return the mean area of each class against the rest, over the classes that occur."""
    values = getattr(areas, field)
    weights = ~np.isnan(values) * (areas.positives if weighted else 1.0)
    total = weights.sum(axis=-1)
    return np.nansum(values * weights, axis=-1) / np.where(total > 0, total, np.nan)


def _area(field: str, weighted: bool = False) -> Metric:
    return Metric("score_counts", partial(_mean_area, field=field, weighted=weighted), trials=attrgetter("rarest"))


def _loss(summary: str, value: Callable[[Any], Any]) -> Metric:
    return Metric(summary, value, greater_is_better=False, bounds=(0.0, math.inf))


def _mean_loss(name: str) -> Metric:
    return _loss(name, lambda sums: sums[..., 0] / sums[..., 1])


def _pinball_loss(level: float) -> Metric:
    return _loss("signed_errors", lambda sums: (level * sums[..., 1] + (1 - level) * sums[..., 2]) / sums[..., 0])


def _mean_deviance(power: float) -> Metric:
    return _loss(f"{DEVIANCE}@{power}", deviances.mean_deviance) if power else METRICS["mse"]


def _explained_deviance(power: float) -> Metric:
    value = partial(deviances.explained_deviance, power=power)
    return Metric(f"{DEVIANCE}@{power}", value, bounds=(-math.inf, 1.0)) if power else METRICS["r2"]


def _rates() -> dict[str, Metric]:
    spellings = {name: name for name in confusion.RATES} | {"sensitivity": "recall", "true_positive_rate": "recall"}
    return {
        f"{spelling}_{average}" if average else spelling: Metric(
            "confusion",
            partial(confusion.rate, name=name, average=average),
            greater_is_better=name != "false_positive_rate",
            by_class=not average,
            trials=partial(confusion.rate_trials, name=name, average=average),
        )
        for spelling, name in spellings.items()
        for average in (None, *confusion.AVERAGES)
    }


def _negated(loss: Metric) -> Metric:
    return Metric(loss.summary, lambda summary: -loss.value(summary), bounds=(-math.inf, 0.0))


METRICS = {
    "accuracy": Metric("confusion", confusion.accuracy, trials=attrgetter("total")),
    "balanced_accuracy": Metric("confusion", confusion.balanced_accuracy, trials=attrgetter("rarest")),
    "matthews_corrcoef": Metric("confusion", confusion.matthews, bounds=(-1.0, 1.0)),
    "mcc": Metric("confusion", confusion.matthews, bounds=(-1.0, 1.0)),
    **_rates(),
    "roc_auc": _area("roc"),
    "roc_auc_ovr": _area("roc"),
    "roc_auc_ovr_weighted": _area("roc", weighted=True),
    "average_precision": _area("precision"),
    "average_precision_weighted": _area("precision", weighted=True),
    "log_loss": _mean_loss("log_loss"),
    "brier_score": _mean_loss("brier"),
    "mse": _loss("errors", lambda sums: sums[..., 0] / sums[..., 2]),
    "rmse": _loss("errors", lambda sums: (sums[..., 0] / sums[..., 2]) ** 0.5),
    "mae": _loss("errors", lambda sums: sums[..., 1] / sums[..., 2]),
    "mape": _mean_loss("relative_error"),
    "coverage": _mean_loss("coverage")._replace(greater_is_better=True, bounds=(0.0, 1.0)),
    "interval_width": _mean_loss("interval_width"),
    "r2": Metric("squares", regression.explained_share, bounds=(-math.inf, 1.0)),
    "pinball_loss": _pinball_loss(0.5),
    "mean_pinball_loss": _pinball_loss(0.5),
    "mean_poisson_deviance": _mean_deviance(1.0),
    "mean_gamma_deviance": _mean_deviance(2.0),
    "mean_tweedie_deviance": _mean_deviance(1.5),
    "d2_tweedie_score": _explained_deviance(1.5),
}
# scikit-learn's names for losses.
METRICS |= {
    "neg_log_loss": _negated(METRICS["log_loss"]),
    "neg_brier_score": _negated(METRICS["brier_score"]),
    "neg_mean_squared_error": _negated(METRICS["mse"]),
    "neg_root_mean_squared_error": _negated(METRICS["rmse"]),
    "neg_mean_absolute_error": _negated(METRICS["mae"]),
    "neg_mean_absolute_percentage_error": _negated(METRICS["mape"]),
    "neg_mean_pinball_loss": _negated(METRICS["pinball_loss"]),
    **{f"neg_{name}": _negated(metric) for name, metric in METRICS.items() if name.endswith("_deviance")},
}

# All that is known of a `MetricFunction`. It has no summary, and `evaluation.custom_scores` computes it.
_USERS_FUNCTION = Metric("", float, bounds=(-math.inf, math.inf))

PINBALL_LOSSES = ("pinball_loss", "mean_pinball_loss", "neg_mean_pinball_loss")
_LEVEL = re.compile(r"\d*\.?\d+(e-\d+)?")


@lru_cache(maxsize=256)
def pinball_level(name: str) -> float | None:
    """Return the level in a name such as "pinball_loss@0.9", or None for any other name."""
    stem, _, level = name.partition("@")
    return float(level) if stem in PINBALL_LOSSES and _LEVEL.fullmatch(level) and float(level) <= 1 else None


def pinball_name(level: float, stem: str = "pinball_loss") -> str:
    """Return the name of the pinball loss at `level`."""
    return f"{stem}@{float(level) + 0.0!r}"


@lru_cache(maxsize=256)
def _tweedie_metric(name: str) -> Metric | None:
    """Return the metric for a name with a power, such as "mean_tweedie_deviance@1.2", or None for any other name."""
    stem, _, text = name.partition("@")
    if not ("tweedie" in stem and stem in METRICS and _LEVEL.fullmatch(text) and deviances.POWER.accepts(float(text))):
        return None
    metric = (_explained_deviance if stem == "d2_tweedie_score" else _mean_deviance)(float(text))
    return _negated(metric) if stem.startswith("neg_") else metric


def is_metric(name: object) -> bool:
    """Return whether `metric_named` knows `name`."""
    return isinstance(name, str) and (
        isinstance(name, MetricFunction)
        or name in METRICS
        or pinball_level(name) is not None
        or bool(_tweedie_metric(name))
    )


def metric_named(name: str) -> Metric:
    """Return an entry of `METRICS`, or one at the level or power that `name` gives."""
    if isinstance(name, MetricFunction):
        return _USERS_FUNCTION
    if (level := pinball_level(name)) is None:
        return _tweedie_metric(name) or METRICS[name]
    return _negated(_pinball_loss(level)) if name.startswith("neg_") else _pinball_loss(level)
