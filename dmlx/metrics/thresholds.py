"""Calibration, and scores by threshold, for two classes. Both come from sums that add up over folds and ranges."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dmlx.metrics.confusion import RATES, ratio
from dmlx.metrics.roc import Place, ScoreCounts

THRESHOLDS = tuple(step / 10 for step in range(1, 10))


class Calibration(NamedTuple):
    prob_true: np.ndarray
    prob_pred: np.ndarray


def calibration_sums(counts: ScoreCounts, place: Place, n_bins: int, by_quantile: bool = False) -> np.ndarray:
    """(3, bins): the weight of the rows, of the positives, and of the rows times their probability."""
    weights, edges = counts.positive + counts.negative, np.linspace(0, 1, n_bins + 1)[1:-1]
    if by_quantile:
        # An edge between two scores parts the rows like the lower of them. Light weights count as one row a score.
        total, n_scores = place.whole[:2].sum(), place.whole[2]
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
    missed, cleared = positives[places], negatives[places]
    return np.array([positives[-1] - missed, negatives[-1] - cleared, missed, cleared])


def threshold_frame(cells: np.ndarray, thresholds: Any) -> pd.DataFrame:
    total = cells.sum(axis=0)
    rates = {name: ratio(*RATES[name](*cells)) for name in ("precision", "recall", "specificity", "f1")}
    columns = {"flagged": (cells[0] + cells[1]) / total, **rates, "accuracy": (cells[0] + cells[3]) / total}
    return pd.DataFrame(columns, pd.Index(thresholds, name="threshold"))
