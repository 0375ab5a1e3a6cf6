"""ROC and precision-recall curves, their areas, calibration and scores by threshold, exactly, for one class.

All of them follow from the weight of the positives and of the negatives at each distinct score. A range of scores needs
only the totals of the ranges around it, and the ranges' results add up. A small table is a single range. A large one
takes a distributed sort, which moves 10 to 24 bytes for each distinct score of each block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlx import engine
from dmlx.engine.sort import KeyedRows, sort_by_range
from dmlx.metrics.confusion import RATES, ratio

_BYTES_PER_SCORE = 24


class ScoreCounts(NamedTuple):
    """The weight of the positive rows and of the negative rows at each distinct score."""

    scores: np.ndarray  # float64, distinct and ascending
    positive: np.ndarray  # float64
    negative: np.ndarray  # float64

    @property
    def totals(self) -> np.ndarray:
        """The weights of the positives and of the negatives, and the number of scores."""
        return np.array([self.positive.sum(), self.negative.sum(), len(self.scores)], np.float64)


class RangeContext(NamedTuple):
    """What a range of scores must know of the others: the `totals` of the lower scores, the higher ones and all."""

    below: np.ndarray
    above: np.ndarray
    whole: np.ndarray


class Roc(NamedTuple):
    """The result of `roc_curve`."""

    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray
    thresholds: np.ndarray  # descending from infinity; a score at or above one counts as positive


class PrecisionRecall(NamedTuple):
    """The result of `precision_recall_curve`."""

    precision: np.ndarray  # ends in 1
    recall: np.ndarray  # ends in 0
    thresholds: np.ndarray  # ascending, and one fewer


def count_scores(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None) -> ScoreCounts:
    """Return the weights at each distinct score. Rows of weight 0 are left out."""
    if weights is None:
        weights = np.ones(len(scores))
    elif not weights.all():
        scores = scores[weights > 0]
        is_positive = is_positive[weights > 0]
        weights = weights[weights > 0]
    return _grouped(ScoreCounts(scores, weights * is_positive, weights * ~is_positive), np.argsort(scores))


def merge_counts(first: ScoreCounts, second: ScoreCounts) -> ScoreCounts:
    """Return the counts of both sets of rows together."""
    both = ScoreCounts(*map(np.concatenate, zip(first, second, strict=True)))
    return _grouped(both, np.argsort(both.scores, kind="stable"))


def _grouped(counts: ScoreCounts, order: np.ndarray) -> ScoreCounts:
    """Sort `counts` by `order`, and add up the weights of equal scores."""
    scores = counts.scores.take(order)
    differs = scores[1:] != scores[:-1]
    if differs.all():
        return ScoreCounts(scores, counts.positive.take(order), counts.negative.take(order))
    starts = np.flatnonzero(np.concatenate([[True], differs]))
    return ScoreCounts(scores[starts], *(np.add.reduceat(side.take(order), starts) for side in counts[1:]))


class Areas(NamedTuple):
    """Arrays of shape (..., ranked classes). An area is NaN without positives, and the ROC's also without negatives."""

    roc: np.ndarray  # the chance that a positive outscores a negative, with ties counting half
    precision: np.ndarray  # the precision at each positive's score, averaged
    positives: np.ndarray


def area_sums(positive: np.ndarray, negative: np.ndarray, above: Any = (0.0, 0.0)) -> np.ndarray:
    """Return, on a first axis, the weight of misordered pairs, the summed precision, the positives and the negatives.

    The last axis of `positive` and `negative` runs up the scores. `above` has the weights of all higher scores.
    """
    true_positives = np.cumsum(positive[..., ::-1], axis=-1)[..., ::-1] + above[0]
    false_positives = np.cumsum(negative[..., ::-1], axis=-1)[..., ::-1] + above[1]
    misordered = positive * (false_positives - negative / 2)
    precision = positive * ratio(true_positives, true_positives + false_positives)
    return np.stack([part.sum(axis=-1) for part in (misordered, precision, positive, negative)])


def areas_of(sums: np.ndarray) -> np.ndarray:
    """Return the fields of `Areas` on a first axis, given `area_sums`."""
    misordered, precision, positives, negatives = sums
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.stack([np.clip(1 - misordered / positives / negatives, 0, 1), precision / positives, positives])


def areas(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Return the fields of `Areas` on a first axis, given weights whose last axis runs up the scores."""
    return areas_of(area_sums(positive, negative))


class CurvePoints(NamedTuple):
    """The weights of the true and false positives at each threshold, as it falls from infinity."""

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray

    def thinned(self, max_points: int) -> "CurvePoints":
        """Return at most `max_points` of the points, evenly spaced."""
        last = len(self.thresholds) - 1
        kept = np.unique(np.linspace(0, last, min(max_points, last + 1)).round().astype(np.intp))
        return CurvePoints(*(values[kept] for values in self))

    def areas(self) -> np.ndarray:
        """Return the areas under the curves, as if the rows between two thresholds were tied."""
        return areas(np.diff(self.true_positives)[::-1], np.diff(self.false_positives)[::-1])

    def roc(self) -> Roc:
        false, true = (side / (side[-1] or np.nan) for side in (self.false_positives, self.true_positives))
        return Roc(false, true, self.thresholds)

    def precision_recall(self) -> PrecisionRecall:
        hits = self.true_positives
        precision = np.append(ratio(hits, hits + self.false_positives)[:0:-1], 1.0)
        return PrecisionRecall(precision, hits[::-1] / (hits[-1] or np.nan), self.thresholds[:0:-1])


def _curve_points(counts: ScoreCounts, context: RangeContext, max_points: int | None) -> CurvePoints:
    """Return a range's part of a curve with a point for each distinct score, or about `max_points` spread evenly."""
    positives_above, negatives_above, n_scores_above = context.above
    positives, negatives, n_scores = context.whole
    true_positives = np.concatenate([[0], np.cumsum(counts.positive[::-1])]) + positives_above
    false_positives = np.concatenate([[0], np.cumsum(counts.negative[::-1])]) + negatives_above
    points = CurvePoints(np.concatenate([[np.inf], counts.scores[::-1]]), true_positives, false_positives)
    # Point 0 is where the higher ranges ended, unless this one holds the highest score.
    first = int(n_scores_above > 0 or not len(counts.scores))
    last = len(counts.scores)
    if max_points is None or n_scores < max_points:
        return CurvePoints(*(values[first:] for values in points))
    distance = true_positives / (positives or 1) + false_positives / (negatives or 1)  # along the ROC curve
    kept = np.searchsorted(distance, np.linspace(0, int(positives > 0) + int(negatives > 0), max_points))
    is_lowest_range = not context.below[2]
    kept = np.unique(np.append(kept, last) if is_lowest_range else kept)
    return CurvePoints(*(values[kept[(kept >= first) & (kept <= last)]] for values in points))


THRESHOLDS = tuple(step / 10 for step in range(1, 10))


class Calibration(NamedTuple):
    """The result of `calibration_curve`: the share of positives and the mean probability in each bin."""

    prob_true: np.ndarray
    prob_pred: np.ndarray


def calibration_sums(counts: ScoreCounts, context: RangeContext, n_bins: int, by_quantile: bool = False) -> np.ndarray:
    """Return (3, bins): the weight of the rows, of the positives, and of the rows times their probability."""
    weights = counts.positive + counts.negative
    edges = np.linspace(0, 1, n_bins + 1)[1:-1]
    if by_quantile:
        # An edge between two scores divides the rows as the lower score would. If the weights average less than 1,
        # they are scaled so that they add up to the number of distinct scores.
        total = context.whole[:2].sum()
        n_scores = context.whole[2]
        unit = min(1.0, total / n_scores)
        before = (np.concatenate([[0], np.cumsum(weights)])[:-1] + context.below[:2].sum()) / unit
        bins = np.searchsorted(np.floor(edges * (total / unit - 1) + 1e-9), before)
    else:
        bins = np.searchsorted(edges, counts.scores)
    return np.array([np.bincount(bins, part, n_bins) for part in (weights, counts.positive, weights * counts.scores)])


def calibration(sums: np.ndarray) -> Calibration:
    """Return the calibration curve, given `calibration_sums`."""
    weight, positives, probabilities = sums[:, sums[0] > 0]
    return Calibration(positives / weight, probabilities / weight)


def threshold_cells(counts: ScoreCounts, context: RangeContext, thresholds: Any, positive: int) -> np.ndarray:
    """Return (4, thresholds): the weight of true and false positives, and of false and true negatives.

    `positive` is the positive class's position. A score equal to a threshold gets the first class, as in `predict`.
    """
    places = np.searchsorted(counts.scores, thresholds, "right" if positive else "left")
    positives, negatives = (np.concatenate([[0], np.cumsum(side)]) for side in (counts.positive, counts.negative))
    false_negatives = positives[places]
    true_negatives = negatives[places]
    return np.array([positives[-1] - false_negatives, negatives[-1] - true_negatives, false_negatives, true_negatives])


def threshold_frame(cells: np.ndarray, thresholds: Any) -> pd.DataFrame:
    """Return the scores at each threshold, given `threshold_cells`."""
    total = cells.sum(axis=0)
    rates = {name: ratio(*RATES[name](*cells)) for name in ("precision", "recall", "specificity", "f1")}
    columns = {"flagged": (cells[0] + cells[1]) / total, **rates, "accuracy": (cells[0] + cells[3]) / total}
    return pd.DataFrame(columns, pd.Index(thresholds, name="threshold"))


_RANGES_PER_TASK = 4

ExtraSums = Callable[[ScoreCounts, RangeContext], Any]  # gives sums that add up over ranges, as `calibration_sums` does


class CurveRequest(NamedTuple):
    """What to compute beside the areas."""

    curve_points: int | None  # None for a point at each distinct score
    extra_sums: ExtraSums | None


class CurveSummary(NamedTuple):
    """The result for one range of scores, or for several neighbouring ones."""

    sums: np.ndarray  # as from `area_sums`
    points: CurvePoints
    extra_sums: Any


def summarise_counts(counts: ScoreCounts, request: CurveRequest) -> CurveSummary:
    """Return the summary of all the scores, which are in this process."""
    return _summarise(counts, _contexts([counts.totals])[0], request)


def summarise_blocks(counts: engine.Blocks, bounds: np.ndarray, n_rows: int, request: CurveRequest) -> CurveSummary:
    """Return the summary of blocks of `ScoreCounts`, which are first sorted into the ranges that `bounds` gives."""
    ranges = sort_by_range(
        counts.map(_keyed_by_score),
        "score",
        bounds,
        _sort_range,
        n_bytes=n_rows * _BYTES_PER_SCORE,
        ranges_per_task=_RANGES_PER_TASK,
    )
    contexts = ranges.map(_totals).reduce("score-totals", engine.add, _contexts)
    summaries = ranges.numbered().map(_summarise_range, contexts, request)
    return engine.compute_one(summaries.reduce("score-ranges", _join))


def _keyed_by_score(counts: ScoreCounts) -> KeyedRows:
    columns = (counts.scores, _narrowed(counts.positive), _narrowed(counts.negative))
    return KeyedRows(counts.scores[:, None], columns, is_sorted=True)


def _sort_range(columns: tuple[np.ndarray, ...]) -> ScoreCounts:
    return _grouped(ScoreCounts(*columns), np.argsort(columns[0]))


def _narrowed(weights: np.ndarray) -> np.ndarray:
    """Return `weights` as bytes if that is exact, as it mostly is for unweighted rows. NumPy widens them to sum."""
    if weights.max(initial=0) > np.iinfo(np.uint8).max:
        return weights
    narrow = weights.astype(np.uint8)
    return narrow if (narrow == weights).all() else weights


def _totals(counts: ScoreCounts) -> list[np.ndarray]:
    return [counts.totals]  # adding lists joins them


def _contexts(totals: list[np.ndarray]) -> list[RangeContext]:
    """Return each range's context, from the totals of all the ranges in ascending order."""
    below = np.cumsum([np.zeros(3), *totals], axis=0)
    above = np.cumsum([np.zeros(3), *totals[::-1]], axis=0)
    return [RangeContext(lower, higher, above[-1]) for lower, higher in zip(below[:-1], above[-2::-1], strict=True)]


def _summarise_range(
    numbered: tuple[int, ScoreCounts], contexts: list[RangeContext], request: CurveRequest
) -> CurveSummary:
    number, counts = numbered
    widened = ScoreCounts(*(np.asarray(column, np.float64) for column in counts))
    return _summarise(widened, contexts[number], request)


def _summarise(counts: ScoreCounts, context: RangeContext, request: CurveRequest) -> CurveSummary:
    sums = area_sums(counts.positive, counts.negative, context.above)
    extra_sums = request.extra_sums(counts, context) if request.extra_sums else ()
    return CurveSummary(sums, _curve_points(counts, context, request.curve_points), extra_sums)


def _join(lower: CurveSummary, higher: CurveSummary) -> CurveSummary:
    points = CurvePoints(*map(np.concatenate, zip(higher.points, lower.points, strict=True)))
    return CurveSummary(lower.sums + higher.sums, points, engine.add(lower.extra_sums, higher.extra_sums))
