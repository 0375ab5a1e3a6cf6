"""The sums behind the scores of numeric predictions, and charts of the residuals (actual minus predicted).

The charts come from sketches of a fixed size, and cost two sorts for each block. A sketch's cells depend on its values
alone. So three sketches of the predictions, weighted by w, w·r and w·r², share their cells, and give the mean and the
spread of the residuals r in any range of predictions.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dmlx.data.moments import Moments, merge_moments, moments_of
from dmlx.data.sketch import Sketch, from_keys, merge_sketches, sketch_of, to_keys
from dmlx.plots.specs import ChartSpec, HistogramChart, Lines


class ErrorSums(NamedTuple):
    """Weighted sums: numbers, or arrays with an entry for each resample."""

    weight: Any
    squared: Any
    absolute: Any
    spread: Any  # the targets' squared distances from their mean


class Errors(NamedTuple):
    """The weighted sums of the squared and the absolute errors, and the moments of the target."""

    squared: float
    absolute: float
    truth: Moments

    def sums(self) -> ErrorSums:
        return ErrorSums(self.truth.weight, self.squared, self.absolute, self.truth.variance * self.truth.weight)


def shortfalls_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return truth − predicted, or 0 in a row of weight 0, whose square could overflow and spoil every sum."""
    return np.where(weights > 0, truth, predicted) - predicted


def errors_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> Errors:
    weights = np.ones(len(truth)) if weights is None else weights
    counted = weights > 0
    errors = np.abs(shortfalls_of(truth, predicted, weights))
    spread = moments_of(truth[counted], weights[counted])
    return Errors(float((weights * errors**2).sum()), float((weights * errors).sum()), spread)


def merge_errors(first: Errors, second: Errors) -> Errors:
    truth = merge_moments(first.truth, second.truth)
    return Errors(first.squared + second.squared, first.absolute + second.absolute, truth)


def r_squared(squared_error: float, truth: Moments) -> float:
    return float(explained_share(Errors(squared_error, 0.0, truth).sums()))


def explained_share(sums: ErrorSums) -> np.ndarray:
    """Return R². For a constant target it is 1 if predicted exactly and otherwise 0, as in scikit-learn."""
    return np.where(sums.spread != 0, 1 - sums.squared / np.where(sums.spread != 0, sums.spread, 1), sums.squared == 0)


_CELLS = 1024
_GROUPS = 20
_BINS = 40
_TAIL = 0.005  # the histogram leaves this share out at each end, so that one outlier cannot flatten it


class Residuals(NamedTuple):
    """The sketches that the charts of the residuals need."""

    residuals: Sketch
    weights: Sketch  # this and the next two are of the predictions
    sums: Sketch
    squares: Sketch


def residuals_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> Residuals:
    errors = truth - predicted
    kept = np.isfinite(errors) if weights is None else np.isfinite(errors) & (weights > 0)
    errors = errors[kept]
    predicted = predicted[kept]
    weights = None if weights is None else weights[kept]
    cells = sketch_of(predicted, weights, _CELLS)
    places = np.searchsorted(cells.high, to_keys(predicted))
    weighted = errors if weights is None else weights * errors
    totals = (np.bincount(places, part, len(cells.low)).astype(np.float64) for part in (weighted, weighted * errors))
    return Residuals(sketch_of(errors, weights, _CELLS), cells, *(cells._replace(weight=total) for total in totals))


def merge_residuals(first: Residuals, second: Residuals) -> Residuals:
    return Residuals(*(merge_sketches(*pair, _CELLS) for pair in zip(first, second, strict=True)))


def residual_charts(parts: Sequence[Residuals], about: str = "") -> list[ChartSpec]:
    """Return the charts of all `parts` together. `about` ends their titles."""
    if not parts:
        return []
    sketches = reduce(merge_residuals, parts)
    if not len(sketches.weights.low):
        return []
    label = "actual less predicted"
    shares, edges = _histogram(sketches.residuals)
    by_prediction = {"": _by_prediction(sketches)}
    return [
        HistogramChart(f"Residuals{about}, the middle 99 %", label, "share of rows", shares, mark=0, edges=edges),
        Lines(f"Residuals by prediction{about}", "prediction", f"{label}: mean ± std", by_prediction, reference=0),
    ]


def _histogram(sketch: Sketch) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's share of the weight, and the edges. A cell's weight is spread evenly over its range."""
    low = from_keys(sketch.low, False)
    high = from_keys(sketch.high, False)
    shares = sketch.weight / sketch.weight.sum()
    first, last = np.searchsorted(np.cumsum(shares), [_TAIL, 1 - _TAIL])
    margin = 0.5 * max(abs(low[first]), 1) if low[first] == high[last] else 0
    edges = np.linspace(low[first] - margin, high[last] + margin, _BINS + 1)[:, None]
    below = np.where(high > low, np.clip((edges - low) / np.where(high > low, high - low, 1), 0, 1), edges > low)
    below[-1] = np.where(high <= edges[-1], 1, below[-1])
    return np.diff((below * shares).sum(axis=1)), edges[:, 0]


def _by_prediction(sketches: Residuals) -> tuple[np.ndarray, ...]:
    """Return the mean prediction, the mean residual and that ± one deviation, in groups of about equal weight."""
    cells = sketches.weights
    middles = from_keys(cells.low, False) / 2 + from_keys(cells.high, False) / 2
    groups = ((np.cumsum(cells.weight) - cells.weight / 2) / cells.weight.sum() * _GROUPS).astype(np.intp)
    parts = cells.weight, cells.weight * middles, sketches.sums.weight, sketches.squares.weight
    totals = np.array([np.bincount(groups, part) for part in parts])[:, np.unique(groups)]
    prediction, mean, square = totals[1:] / totals[0]
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    return prediction, mean, mean - deviation, mean + deviation
