"""Finding the threshold with the best score, exactly.

A threshold's score follows from the weights of its four outcomes, which are running sums over the sorted responses.
Each range of responses finds its own best threshold, and the driver compares one candidate from each range.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dmlx.decisions.held_out_scores import HeldOutScores
from dmlx.errors import DmlxError
from dmlx.metrics.catalogue import metric_named
from dmlx.metrics.confusion import Outcomes
from dmlx.metrics.custom import MetricFunction, named_metrics
from dmlx.metrics.threshold_curves import RangeContext, ScoreCounts, threshold_cells

OUTCOMES = ("true_positive", "false_positive", "false_negative", "true_negative")  # the order of all `cells`
_THRESHOLDS_AT_ONCE = 2**16
_MAX_UNWEIGHTED_ROWS = 100_000


class ThresholdObjective(NamedTuple):
    """What a threshold is judged by: a metric's name or function, or the gain of each of `OUTCOMES`."""

    metric: str
    gains: np.ndarray | None
    classes: np.ndarray
    positive: int

    @classmethod
    def of(cls, scoring: Any, classes: pa.Array, positive: int) -> "ThresholdObjective":
        labels = classes.to_numpy(zero_copy_only=False)
        if isinstance(scoring, Mapping):
            gains = np.array([scoring.get(outcome, 0) for outcome in OUTCOMES], np.float64)
            return cls("gain per row", gains, labels, positive)
        return cls(named_metrics(scoring, False, bool)[0], None, labels, positive)

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and otherwise -1."""
        if isinstance(self.metric, MetricFunction):
            return 1 if self.metric.is_greater_better(np.arange(2), self.classes) else -1
        return 1 if self.gains is not None or metric_named(self.metric).greater_is_better else -1

    def scores(self, cells: np.ndarray) -> np.ndarray:
        """Return the score of each threshold, given the weights of its outcomes as (4, thresholds)."""
        if self.gains is not None:
            return (self.gains[:, None] * cells).sum(axis=0) / cells.sum(axis=0)
        if isinstance(self.metric, MetricFunction):
            return self._function_scores(self.metric, cells)
        metric = metric_named(self.metric)
        hits = cells[[3, 0]].T  # of the negative class, then of the positive one
        false_positives = cells[[2, 1]].T
        scores = metric.value(Outcomes(hits, false_positives, false_positives[:, ::-1], np.ones(hits.shape, bool)))
        return scores[:, 1] if metric.by_class else scores

    def _function_scores(self, function: MetricFunction, cells: np.ndarray) -> np.ndarray:
        """Give the function one weighted row for each outcome or, if it takes no weights, that many equal rows."""
        codes = np.array([1 - self.positive, self.positive])
        truth = codes[[1, 0, 1, 0]]
        predicted = codes[[1, 1, 0, 0]]
        value = partial(function.value, scores=None, decisions=None, classes=self.classes)
        with suppress(DmlxError):
            return np.array([value(truth, predicted, weights=weights) for weights in cells.T])
        try:
            value(truth, predicted, weights=None)
        except DmlxError as error:
            raise DmlxError(f"A threshold needs a metric of the predicted classes alone. {error}") from None
        counts = cells.astype(np.int64)
        if (counts != cells).any() or counts[:, 0].sum() > _MAX_UNWEIGHTED_ROWS:
            raise DmlxError(
                f"With weights, or over {_MAX_UNWEIGHTED_ROWS:,} rows, the metric {function!r} needs a parameter "
                "sample_weight. Add one, or give scoring the gain of each outcome."
            )
        rows = ((truth.repeat(repeats), predicted.repeat(repeats)) for repeats in counts.T)
        return np.array([value(*pair, weights=None) for pair in rows])


class ThresholdChoice(NamedTuple):
    """The best threshold, the outcomes there and by the inner model's own choices, and the scores of some others."""

    threshold: float
    cells: np.ndarray  # (4, 2): at the threshold, and by the inner model
    thresholds: np.ndarray  # ascending
    scores: np.ndarray


class _RangeBest(NamedTuple):
    """The best threshold within a range of responses, and the ends of that range."""

    merit: float  # the score, with the sign that makes higher better
    cells: np.ndarray
    lowest_flagged: float
    highest_unflagged: float  # NaN if that is in a lower range
    lowest: float
    highest: float


def choose_threshold(held_out: HeldOutScores, objective: ThresholdObjective, thresholds: Any) -> ThresholdChoice:
    """Return the best of all thresholds or, if `thresholds` is a number or a list, of those."""
    is_exact = thresholds is None and not isinstance(objective.metric, MetricFunction)
    measurement = held_out.measure(0, partial(_best_in_range, objective=objective if is_exact else None))
    ranges: list[_RangeBest] = measurement.extra_sums
    assert measurement.confusion is not None
    default_cells = measurement.confusion[[1, 0, 1, 0], [1, 1, 0, 0]]
    negatives, positives = measurement.confusion.sum(axis=1)
    if not (positives and negatives):
        raise DmlxError("The held-out rows have only one class, so no threshold can be chosen. Use more rows.")
    if thresholds is None:
        tried, true_positives, false_positives = (values[::-1] for values in measurement.curves[True])
        cells = _cells(true_positives, false_positives, positives, negatives)
    else:
        is_count = np.ndim(thresholds) == 0
        tried = np.linspace(ranges[0].lowest, ranges[-1].highest, thresholds) if is_count else np.unique(thresholds)
        cells = held_out.measure(0, partial(threshold_cells, thresholds=tried, positive=0)).extra_sums
    scores = objective.scores(cells)
    merits = np.nan_to_num(objective.sign * scores, nan=-np.inf)
    if is_exact:  # the last point of the curve flags no row
        threshold, best_cells = _best_of_ranges(ranges, merits[-1], cells[:, -1])
    else:
        threshold = tried[merits.argmax()]
        best_cells = cells[:, merits.argmax()]
    return ThresholdChoice(float(threshold), np.column_stack([best_cells, default_cells]), tried.astype(float), scores)


def _cells(true_positives: np.ndarray, false_positives: np.ndarray, positives: float, negatives: float) -> np.ndarray:
    unflagged = np.maximum([positives - true_positives, negatives - false_positives], 0)
    return np.vstack([true_positives, false_positives, unflagged])


def _best_in_range(
    counts: ScoreCounts, context: RangeContext, objective: ThresholdObjective | None
) -> list[_RangeBest]:
    """Return a range's candidate in a list, since adding lists joins them. With no objective, only its ends count."""
    if not len(counts.scores):
        return []
    responses = np.append(counts.scores[::-1], np.nan)
    best = _RangeBest(-np.inf, np.zeros(4), np.nan, np.nan, counts.scores[0], counts.scores[-1])
    if objective is None:
        return [best]
    true_positives = np.cumsum(counts.positive[::-1]) + context.above[0]
    false_positives = np.cumsum(counts.negative[::-1]) + context.above[1]
    candidates = np.flatnonzero(counts.positive[::-1])  # flagging only more negatives improves no score
    for start in range(0, len(candidates), _THRESHOLDS_AT_ONCE):
        places = candidates[start : start + _THRESHOLDS_AT_ONCE]
        cells = _cells(true_positives[places], false_positives[places], *context.whole[:2])
        merits = objective.sign * objective.scores(cells)
        top = merits.argmax()
        if merits[top] > best.merit:
            flagged, unflagged = responses[places[top] : places[top] + 2]
            best = _RangeBest(merits[top], cells[:, top].copy(), flagged, unflagged, best.lowest, best.highest)
    return [best]


def _best_of_ranges(ranges: list[_RangeBest], merit_of_none: float, cells_of_none: np.ndarray) -> tuple[float, Any]:
    """Return a threshold midway between two responses, and its cells. Of equally good ones it is the highest."""
    number = max(range(len(ranges)), key=lambda number: (ranges[number].merit, number))
    best = ranges[number]
    if merit_of_none >= best.merit:
        return np.inf, cells_of_none
    unflagged = best.highest_unflagged
    if np.isnan(unflagged):
        if number == 0:
            return -np.inf, best.cells
        unflagged = ranges[number - 1].highest
    return max(unflagged / 2 + best.lowest_flagged / 2, np.nextafter(unflagged, np.inf)), best.cells
