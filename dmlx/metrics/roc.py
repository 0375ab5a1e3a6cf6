"""Curves over a threshold and their areas, exactly: from the weight of positives and negatives at each score."""

from typing import Any, NamedTuple

import numpy as np

from dmlx.metrics.confusion import ratio

BYTES_A_SCORE = 24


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
        scores, is_positive, weights = scores[weights > 0], is_positive[weights > 0], weights[weights > 0]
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
    lost, precision = positive * (mistaken - negative / 2), positive * ratio(found, found + mistaken)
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

    def thinned(self, most_points: int) -> "Sweep":
        last = len(self.thresholds) - 1
        kept = np.unique(np.linspace(0, last, min(most_points, last + 1)).round().astype(np.intp))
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


def sweep(counts: ScoreCounts, place: Place, most_points: int | None) -> Sweep:
    """A range's part of a curve that has a point for each distinct score, or about `most_points` spread evenly."""
    sides = zip((counts.positive, counts.negative), place.above, strict=False)
    true, false = (np.concatenate([[0], np.cumsum(side[::-1])]) + higher for side, higher in sides)
    points = Sweep(np.concatenate([[np.inf], counts.scores[::-1]]), true, false)
    # Point 0 is where the higher ranges ended, unless this one holds the highest score.
    first, last = int(place.above[2] > 0 or not len(counts.scores)), len(counts.scores)
    if most_points is None or place.whole[2] < most_points:
        return Sweep(*(values[first:] for values in points))
    positives, negatives, _ = place.whole
    travelled = true / (positives or 1) + false / (negatives or 1)
    kept = np.searchsorted(travelled, np.linspace(0, int(positives > 0) + int(negatives > 0), most_points))
    kept = np.unique(kept if place.below[2] else np.append(kept, last))
    return Sweep(*(values[kept[(kept >= first) & (kept <= last)]] for values in points))
