"""Curves over a threshold and their areas, exactly: from the weight of positives and negatives at each score."""

from typing import NamedTuple

import numpy as np

from dmlx.metrics.confusion import ratio


class ScoreCounts(NamedTuple):
    scores: np.ndarray  # float64, distinct and ascending
    positive: np.ndarray  # float64
    negative: np.ndarray  # float64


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


def _grouped(counts: ScoreCounts, order: np.ndarray) -> ScoreCounts:
    scores = counts.scores[order]
    starts = np.flatnonzero(np.concatenate([[True], scores[1:] != scores[:-1]]))[: len(scores)]
    return ScoreCounts(scores[starts], *(np.add.reduceat(side[order], starts) for side in counts[1:]))


class Areas(NamedTuple):
    """Each (..., ranked classes). An area is NaN without positives, and that of the ROC also without negatives."""

    roc: np.ndarray  # the chance that a positive outscores a negative, with ties counting half
    precision: np.ndarray  # the precision at each positive's score, averaged
    positives: np.ndarray


def areas(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """The fields of `Areas` on a first axis, from weights whose last axis runs up the scores."""
    found, mistaken = (np.cumsum(side[..., ::-1], axis=-1)[..., ::-1] for side in (positive, negative))
    positives, negatives = found[..., 0], mistaken[..., 0]
    with np.errstate(invalid="ignore", divide="ignore"):
        lost = (positive * (mistaken - negative / 2)).sum(axis=-1) / positives / negatives
        precision = (positive * ratio(found, found + mistaken)).sum(axis=-1) / positives
    return np.stack([np.clip(1 - lost, 0, 1), precision, positives])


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


def sweep(counts: ScoreCounts, most_points: int | None = None) -> Sweep:
    """A point for each distinct score, or about `most_points` of them, spread evenly along the ROC curve."""
    sums = (np.concatenate([[0], np.cumsum(side[::-1])]) for side in (counts.positive, counts.negative))
    whole = Sweep(np.concatenate([[np.inf], counts.scores[::-1]]), *sums)
    if most_points is None or len(counts.scores) < most_points:
        return whole
    travelled = np.nan_to_num(whole.roc()[:2]).sum(axis=0)
    kept = np.union1d(np.searchsorted(travelled, np.linspace(0, travelled[-1], most_points)), [len(counts.scores)])
    return Sweep(*(values[kept] for values in whole))
