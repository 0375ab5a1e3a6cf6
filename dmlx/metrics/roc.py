"""The ROC curve and its area, exactly: from the weight of positives and negatives at each distinct score."""

from typing import NamedTuple

import numpy as np


class ScoreCounts(NamedTuple):
    scores: np.ndarray  # float64, distinct and ascending
    positive: np.ndarray  # float64
    negative: np.ndarray  # float64


class Roc(NamedTuple):
    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray
    thresholds: np.ndarray  # descending from infinity; a score at or above one counts as positive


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


def area(counts: ScoreCounts) -> float:
    """The chance that a positive outscores a negative, with ties counting half. NaN if either kind is absent."""
    positive, negative = counts.positive.sum(), counts.negative.sum()
    if not positive or not negative:
        return np.nan
    return float((counts.positive / positive * (np.cumsum(counts.negative) - counts.negative / 2)).sum() / negative)


def curve(counts: ScoreCounts, most_points: int | None = None) -> Roc:
    """A point for each distinct score, or about `most_points` of them, spread evenly along the curve."""
    sums = [np.concatenate([[0], np.cumsum(side[::-1])]) for side in (counts.negative, counts.positive)]
    false, true = (side / (side[-1] or np.nan) for side in sums)
    roc = Roc(false, true, np.concatenate([[np.inf], counts.scores[::-1]]))
    if most_points is None or len(false) <= most_points:
        return roc
    travelled = np.nan_to_num(false) + np.nan_to_num(true)
    kept = np.unique(np.searchsorted(travelled, np.linspace(0, travelled[-1], most_points)))
    return Roc(*(values[kept] for values in roc))
