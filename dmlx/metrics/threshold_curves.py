"""Areas, curves and other views of the scores of one class, exactly, one range of scores at a time.

A range needs only the totals of the ranges around it, and what it gives adds up. Few scores are a single range. Of
many, a sample sets the edges of ranges with about 260,000 rows each, and one shuffle moves 10 to 24 bytes for each
distinct score of each block. The edges follow from the rows alone, so the sums are the same on any cluster.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlx import engine
from dmlx.engine.caching import reserve
from dmlx.metrics.confusion import RATES, ratio

BYTES_PER_SCORE = 24


class ScoreCounts(NamedTuple):
    scores: np.ndarray  # float64, distinct and ascending
    positive: np.ndarray  # float64
    negative: np.ndarray  # float64

    @property
    def totals(self) -> np.ndarray:
        """The weights of the positives and of the negatives, and the number of scores."""
        return np.array([self.positive.sum(), self.negative.sum(), len(self.scores)], np.float64)


class Place(NamedTuple):
    """Where a range of scores stands: the `totals` of the lower scores, of the higher ones, and of all."""

    below: np.ndarray
    above: np.ndarray
    whole: np.ndarray


class Roc(NamedTuple):
    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray
    thresholds: np.ndarray  # descending from infinity; a score at or above one counts as positive


class PrecisionRecall(NamedTuple):
    precision: np.ndarray  # ends in 1
    recall: np.ndarray  # ends in 0
    thresholds: np.ndarray  # ascending, and one fewer


def count_scores(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None) -> ScoreCounts:
    if weights is None:
        weights = np.ones(len(scores))
    elif not weights.all():
        scores = scores[weights > 0]
        is_positive = is_positive[weights > 0]
        weights = weights[weights > 0]
    return _grouped(ScoreCounts(scores, weights * is_positive, weights * ~is_positive), np.argsort(scores))


def merge_counts(first: ScoreCounts, second: ScoreCounts) -> ScoreCounts:
    both = ScoreCounts(*map(np.concatenate, zip(first, second, strict=True)))
    return _grouped(both, np.argsort(both.scores, kind="stable"))


def pooled_counts(columns: tuple[np.ndarray, ...]) -> ScoreCounts:
    """From the fields of many `ScoreCounts`, laid end to end."""
    return _grouped(ScoreCounts(*columns), np.argsort(columns[0]))


def _grouped(counts: ScoreCounts, order: np.ndarray) -> ScoreCounts:
    scores = counts.scores.take(order)
    if (differs := scores[1:] != scores[:-1]).all():
        return ScoreCounts(scores, counts.positive.take(order), counts.negative.take(order))
    starts = np.flatnonzero(np.concatenate([[True], differs]))
    return ScoreCounts(scores[starts], *(np.add.reduceat(side.take(order), starts) for side in counts[1:]))


class Areas(NamedTuple):
    """Each (..., ranked classes). An area is NaN without positives, and that of the ROC also without negatives."""

    roc: np.ndarray  # the chance that a positive outscores a negative, with ties counting half
    precision: np.ndarray  # the precision at each positive's score, averaged
    positives: np.ndarray


def area_sums(positive: np.ndarray, negative: np.ndarray, above: Any = (0.0, 0.0)) -> np.ndarray:
    """Four sums on a first axis, from weights whose last axis runs up the scores, and the weights `above` them all."""
    found, mistaken = (
        np.cumsum(side[..., ::-1], axis=-1)[..., ::-1] + higher
        for side, higher in zip((positive, negative), above, strict=False)
    )
    lost = positive * (mistaken - negative / 2)
    precision = positive * ratio(found, found + mistaken)
    return np.stack([part.sum(axis=-1) for part in (lost, precision, positive, negative)])


def areas_of(sums: np.ndarray) -> np.ndarray:
    """The fields of `Areas` on a first axis, from `area_sums`."""
    lost, precision, positives, negatives = sums
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.stack([np.clip(1 - lost / positives / negatives, 0, 1), precision / positives, positives])


def areas(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    return areas_of(area_sums(positive, negative))


class Sweep(NamedTuple):
    """The weight of the rows that count as positive as a threshold falls from infinity."""

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray

    def thinned(self, max_points: int) -> "Sweep":
        last = len(self.thresholds) - 1
        kept = np.unique(np.linspace(0, last, min(max_points, last + 1)).round().astype(np.intp))
        return Sweep(*(values[kept] for values in self))

    def areas(self) -> np.ndarray:
        """As if the rows between two thresholds were tied."""
        return areas(np.diff(self.true_positives)[::-1], np.diff(self.false_positives)[::-1])

    def roc(self) -> Roc:
        false, true = (side / (side[-1] or np.nan) for side in (self.false_positives, self.true_positives))
        return Roc(false, true, self.thresholds)

    def precision_recall(self) -> PrecisionRecall:
        found = self.true_positives
        precision = np.append(ratio(found, found + self.false_positives)[:0:-1], 1.0)
        return PrecisionRecall(precision, found[::-1] / (found[-1] or np.nan), self.thresholds[:0:-1])


def sweep(counts: ScoreCounts, place: Place, max_points: int | None) -> Sweep:
    """A range's part of a curve that has a point for each distinct score, or about `max_points` spread evenly."""
    sides = zip((counts.positive, counts.negative), place.above, strict=False)
    true, false = (np.concatenate([[0], np.cumsum(side[::-1])]) + higher for side, higher in sides)
    points = Sweep(np.concatenate([[np.inf], counts.scores[::-1]]), true, false)
    # Point 0 is where the higher ranges ended, unless this one holds the highest score.
    first = int(place.above[2] > 0 or not len(counts.scores))
    last = len(counts.scores)
    if max_points is None or place.whole[2] < max_points:
        return Sweep(*(values[first:] for values in points))
    positives, negatives, _ = place.whole
    travelled = true / (positives or 1) + false / (negatives or 1)
    kept = np.searchsorted(travelled, np.linspace(0, int(positives > 0) + int(negatives > 0), max_points))
    kept = np.unique(kept if place.below[2] else np.append(kept, last))
    return Sweep(*(values[kept[(kept >= first) & (kept <= last)]] for values in points))


THRESHOLDS = tuple(step / 10 for step in range(1, 10))


class Calibration(NamedTuple):
    prob_true: np.ndarray
    prob_pred: np.ndarray


def calibration_sums(counts: ScoreCounts, place: Place, n_bins: int, by_quantile: bool = False) -> np.ndarray:
    """(3, bins): the weight of the rows, of the positives, and of the rows times their probability."""
    weights = counts.positive + counts.negative
    edges = np.linspace(0, 1, n_bins + 1)[1:-1]
    if by_quantile:
        # An edge between two scores parts the rows like the lower of them. Light weights count as one row a score.
        total = place.whole[:2].sum()
        n_scores = place.whole[2]
        unit = min(1.0, total / n_scores)
        before = (np.concatenate([[0], np.cumsum(weights)])[:-1] + place.below[:2].sum()) / unit
        bins = np.searchsorted(np.floor(edges * (total / unit - 1) + 1e-9), before)
    else:
        bins = np.searchsorted(edges, counts.scores)
    return np.array([np.bincount(bins, part, n_bins) for part in (weights, counts.positive, weights * counts.scores)])


def calibration(sums: np.ndarray) -> Calibration:
    weight, positives, probabilities = sums[:, sums[0] > 0]
    return Calibration(positives / weight, probabilities / weight)


def threshold_cells(counts: ScoreCounts, place: Place, thresholds: Any, positive: int) -> np.ndarray:
    """(4, thresholds): the weight of true and false positives, and of false and true negatives.

    `positive` is the positive class's position. A score equal to a threshold gets the first class, as in `predict`.
    """
    places = np.searchsorted(counts.scores, thresholds, "right" if positive else "left")
    positives, negatives = (np.concatenate([[0], np.cumsum(side)]) for side in (counts.positive, counts.negative))
    missed = positives[places]
    cleared = negatives[places]
    return np.array([positives[-1] - missed, negatives[-1] - cleared, missed, cleared])


def threshold_frame(cells: np.ndarray, thresholds: Any) -> pd.DataFrame:
    total = cells.sum(axis=0)
    rates = {name: ratio(*RATES[name](*cells)) for name in ("precision", "recall", "specificity", "f1")}
    columns = {"flagged": (cells[0] + cells[1]) / total, **rates, "accuracy": (cells[0] + cells[3]) / total}
    return pd.DataFrame(columns, pd.Index(thresholds, name="threshold"))


RANGE_ROWS = 2**18
_RANGES_PER_TASK = 4

View = Callable[[ScoreCounts, Place], Any]  # gives sums


class CurveRequest(NamedTuple):
    curve_points: int | None
    view: View | None


class CurveSummary(NamedTuple):
    """Of one range, or of several neighbours."""

    sums: np.ndarray  # as from `area_sums`
    points: Sweep
    view: Any


def survey_alone(counts: ScoreCounts, wanted: CurveRequest) -> CurveSummary:
    return _survey(counts, _places([counts.totals])[0], wanted)


def survey_in_ranges(counts: engine.Blocks, edges: np.ndarray, n_rows: int, wanted: CurveRequest) -> CurveSummary:
    """From blocks of `ScoreCounts`. Each range but the first starts at one of `edges`."""
    runs = engine.split_into_partitions(len(edges) + 1, _RANGES_PER_TASK)
    spill = reserve(n_rows * BYTES_PER_SCORE)
    dealt = counts.map(_deal, engine.broadcast("score-edges", edges))
    ranges = dealt.shuffle_rows("score", runs, spill).map(pooled_counts).map(spill).persist("score-sort")
    places = ranges.map(_totals).reduce("score-totals", engine.add, _places)
    return engine.compute_one(ranges.numbered().map(_survey_at, places, wanted).reduce("score-ranges", _join))


def _deal(counts: ScoreCounts, edges: np.ndarray) -> engine.Addressed:
    sizes = np.diff(np.searchsorted(counts.scores, edges), prepend=0, append=len(counts.scores))
    ranges = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
    return engine.Addressed(ranges, (counts.scores, _narrowed(counts.positive), _narrowed(counts.negative)))


def _narrowed(weights: np.ndarray) -> np.ndarray:
    """Unweighted rows mostly have counts that fit a byte, and NumPy widens those as it joins or sums them."""
    if weights.max(initial=0) > np.iinfo(np.uint8).max:
        return weights
    return narrow if ((narrow := weights.astype(np.uint8)) == weights).all() else weights


def _totals(counts: ScoreCounts) -> list[np.ndarray]:
    return [counts.totals]


def _places(totals: list[np.ndarray]) -> list[Place]:
    below, above = (np.cumsum([np.zeros(3), *own], axis=0) for own in (totals, totals[::-1]))
    return [Place(*around, above[-1]) for around in zip(below[:-1], above[-2::-1], strict=True)]


def _survey_at(numbered: tuple[int, ScoreCounts], places: list[Place], wanted: CurveRequest) -> CurveSummary:
    number, counts = numbered
    return _survey(ScoreCounts(*(np.asarray(own, np.float64) for own in counts)), places[number], wanted)


def _survey(counts: ScoreCounts, place: Place, wanted: CurveRequest) -> CurveSummary:
    sums = area_sums(counts.positive, counts.negative, place.above)
    return CurveSummary(
        sums, sweep(counts, place, wanted.curve_points), wanted.view(counts, place) if wanted.view else ()
    )


def _join(lower: CurveSummary, higher: CurveSummary) -> CurveSummary:
    points = Sweep(*map(np.concatenate, zip(higher.points, lower.points, strict=True)))
    return CurveSummary(lower.sums + higher.sums, points, engine.add(lower.view, higher.view))
