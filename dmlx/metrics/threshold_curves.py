"""ROC and precision-recall curves, their areas, calibration and scores by threshold, exactly, for one class.

All of them follow from the weight of the positives and of the negatives at each distinct score. A range of scores needs
only the totals of the ranges around it, and the ranges' results add up. A small table is a single range. A large one
takes a distributed sort, which moves 10 to 24 bytes for each distinct score of each block.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlx import engine
from dmlx.engine.sort import KeyedRows, sort_by_range
from dmlx.intrinsics import choose
from dmlx.jit import helper, kernel, unsigned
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
    scores = scores.astype(np.float64, copy=False)
    if weights is None:
        # Sorting each class's scores is several times as fast as finding the order of all the rows.
        positives = np.sort(scores.take(np.flatnonzero(is_positive)))
        negatives = np.sort(scores.take(np.flatnonzero(~is_positive)))
        return merge_counts(
            ScoreCounts(positives, np.ones(len(positives)), np.zeros(len(positives))),
            ScoreCounts(negatives, np.zeros(len(negatives)), np.ones(len(negatives))),
        )
    if not weights.all():
        scores = scores[weights > 0]
        is_positive = is_positive[weights > 0]
        weights = weights[weights > 0]
    return _sort_counts((scores, weights * is_positive, weights * ~is_positive))


def merge_counts(first: ScoreCounts, second: ScoreCounts) -> ScoreCounts:
    """Return the counts of both sets of rows together. The scores of each must ascend, but may repeat."""
    merged = ScoreCounts(*np.empty((3, len(first.scores) + len(second.scores))))
    n_distinct = _merge_scores(first, second, merged)
    # A view of a few scores would keep the whole array alive.
    return ScoreCounts(*(np.array(side[:n_distinct], copy=2 * n_distinct < len(side)) for side in merged))


@kernel(writes=("out",))
def _merge_scores(first: ScoreCounts, second: ScoreCounts, out: ScoreCounts) -> int:
    """Fill the start of `out`, and return its length. No branch depends on which side has the lower score."""
    left = 0
    right = 0
    last = -1
    previous = np.nan
    positive = 0.0
    negative = 0.0
    while left < len(first.scores) or right < len(second.scores):
        if left < len(first.scores) and right < len(second.scores):
            takes_left = first.scores[unsigned(left)] <= second.scores[unsigned(right)]
            score = min(first.scores[unsigned(left)], second.scores[unsigned(right)])
            more_positive = _either(takes_left, first.positive[unsigned(left)], second.positive[unsigned(right)])
            more_negative = _either(takes_left, first.negative[unsigned(left)], second.negative[unsigned(right)])
        else:
            takes_left = left < len(first.scores)
            score, more_positive, more_negative = _entry(first, left) if takes_left else _entry(second, right)
        left += takes_left
        right += 1 - takes_left
        if score != previous:
            last += 1
            positive = 0.0
            negative = 0.0
        positive += more_positive
        negative += more_negative
        previous = score
        out.scores[unsigned(last)] = score
        out.positive[unsigned(last)] = positive
        out.negative[unsigned(last)] = negative
    return last + 1


@helper
def _either(condition: bool, if_true: float, if_false: float) -> float:
    bits = choose(condition, np.float64(if_true).view(np.int64), np.float64(if_false).view(np.int64))
    return np.int64(bits).view(np.float64)


@helper
def _entry(counts: ScoreCounts, position: int) -> tuple[float, float, float]:
    return counts.scores[position], counts.positive[position], counts.negative[position]


def _sort_counts(columns: tuple[np.ndarray, ...]) -> ScoreCounts:
    """Sort the fields of `ScoreCounts`, which may be of narrower types, and add up the weights of equal scores."""
    order = np.argsort(columns[0])
    in_order = ScoreCounts(*(column.take(order).astype(np.float64, copy=False) for column in columns))
    return merge_counts(in_order, ScoreCounts(*np.empty((3, 0))))


class Areas(NamedTuple):
    """Arrays of shape (..., ranked classes). An area is NaN without positives, and the ROC's also without negatives."""

    roc: np.ndarray  # the chance that a positive outscores a negative, with ties counting half
    precision: np.ndarray  # the precision at each positive's score, averaged
    positives: np.ndarray


def area_sums(positive: np.ndarray, negative: np.ndarray, above: Any = (0.0, 0.0)) -> np.ndarray:
    """Return, on a first axis, the weight of misordered pairs, the summed precision, the positives and the negatives.

    The last axis of `positive` and `negative` runs up the scores. `above` has the weights of all higher scores.
    """
    shape = positive.shape[:-1]
    sums = np.empty((4, math.prod(shape)))
    lines = (side.reshape(sums.shape[1], side.shape[-1]) for side in (positive, negative))
    _fill_area_sums(*lines, float(above[0]), float(above[1]), sums)
    return sums.reshape(4, *shape)


@kernel(writes=("sums",))
def _fill_area_sums(
    positive: np.ndarray, negative: np.ndarray, positives_above: float, negatives_above: float, sums: np.ndarray
) -> None:
    for line in range(len(positive)):
        misordered = 0.0
        precision = 0.0
        positives = 0.0
        negatives = 0.0
        for score in range(positive.shape[1] - 1, -1, -1):
            weight = positive[line, unsigned(score)]
            tied = negative[line, unsigned(score)]
            positives += weight
            negatives += tied
            true_positives = positives + positives_above
            false_positives = negatives + negatives_above
            misordered += weight * (false_positives - tied / 2)
            flagged = true_positives + false_positives
            precision += weight * (true_positives / flagged) if flagged > 0 else 0.0
        sums[0, line] = misordered
        sums[1, line] = precision
        sums[2, line] = positives
        sums[3, line] = negatives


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
    if max_points == 0:
        return CurvePoints(*np.empty((3, 0)))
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

    curve_points: int | None  # None for a point at each distinct score, and 0 for no curve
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
        _sort_counts,
        n_bytes=n_rows * _BYTES_PER_SCORE,
        ranges_per_task=_RANGES_PER_TASK,
    )
    contexts = ranges.map(_totals).reduce("score-totals", engine.add, _contexts)
    summaries = ranges.numbered().map(_summarise_range, contexts, request)
    return engine.compute_one(summaries.reduce("score-ranges", _join))


def _keyed_by_score(counts: ScoreCounts) -> KeyedRows:
    columns = (counts.scores, _narrowed(counts.positive), _narrowed(counts.negative))
    return KeyedRows(counts.scores[:, None], columns, is_sorted=True)


def _narrowed(weights: np.ndarray) -> np.ndarray:
    """Return `weights` as bytes if that is exact, as it mostly is for unweighted rows."""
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
    return _summarise(counts, contexts[number], request)


def _summarise(counts: ScoreCounts, context: RangeContext, request: CurveRequest) -> CurveSummary:
    sums = area_sums(counts.positive, counts.negative, context.above)
    extra_sums = request.extra_sums(counts, context) if request.extra_sums else ()
    return CurveSummary(sums, _curve_points(counts, context, request.curve_points), extra_sums)


def _join(lower: CurveSummary, higher: CurveSummary) -> CurveSummary:
    points = CurvePoints(*map(np.concatenate, zip(higher.points, lower.points, strict=True)))
    return CurveSummary(lower.sums + higher.sums, points, engine.add(lower.extra_sums, higher.extra_sums))
