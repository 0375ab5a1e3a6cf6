"""The cumulative gains curve: how much of the target lies in the rows with the highest predictions.

It is read from the curves and sketches that scoring has kept, so it costs no pass. Rows are ranked within their fold,
since the folds' models have different scales. Rows with tied predictions count as if they came in a random order.
"""

from typing import Any

import numpy as np
import pandas as pd

from dmlx.evaluation.scoring import Scores
from dmlx.metrics.confusion import ratio
from dmlx.metrics.measure import Measurement
from dmlx.metrics.regression import running_totals

TOP_SHARES = (0.01, 0.02, 0.05, *(tenths / 10 for tenths in range(1, 11)))


def positive_position(scores: Scores) -> int | None:
    """Return the position of the class that counts as positive: the chosen one, or else the second of two."""
    shape = scores.scorer.task.shape
    return shape.shown if shape.size == 2 else shape.positive


def gains_of(scores: Scores) -> pd.DataFrame | None:
    """Return a row for each of `TOP_SHARES`, or None if the model predicts neither a number nor a positive class.

    `mean` is the target's mean in those rows, which for a classifier is the share that is positive. `captured` is their
    share of the target's total, and `lowest_fold` and `highest_fold` give its range. Those three are NaN unless the
    target is an amount, which here means that no tenth of the rows has a negative total.
    """
    classes = scores.scorer.task.classes
    position = positive_position(scores)
    if not scores.measurements or (classes is not None and position is None):
        return None
    label = None if classes is None else classes[position].as_py()
    tops = np.array(TOP_SHARES)
    curves = [_running_totals(measurement, label) for measurement in scores.measurements]
    by_fold = np.array([np.interp(tops * weights[-1], weights, totals) for weights, totals in curves])
    totals = by_fold.sum(axis=0)
    gains = pd.DataFrame(
        {"mean": ratio(totals, tops * sum(weights[-1] for weights, _ in curves))},
        pd.Index(tops, name="top"),
    )
    by_tenth = np.diff(totals[-10:], prepend=0)
    if not totals[-1] > 0 or by_tenth.min() < -1e-3 * totals[-1]:  # a sketch's totals are not exact
        return gains.assign(captured=np.nan, lowest_fold=np.nan, highest_fold=np.nan)
    with_total = by_fold[by_fold[:, -1] > 0]
    shares = with_total / with_total[:, -1:]
    return gains.assign(captured=totals / totals[-1], lowest_fold=shares.min(axis=0), highest_fold=shares.max(axis=0))


def _running_totals(measurement: Measurement, label: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the running totals of the weight and of the weighted target, from the highest prediction down."""
    if measurement.residuals is not None:
        return running_totals(measurement.residuals)
    curve = measurement.curves[label]
    return curve.true_positives + curve.false_positives, curve.true_positives
