"""The sums behind the scores of numeric predictions, and charts of the residuals (actual minus predicted).

The charts come from sketches of a fixed size, and cost two sorts for each block. A sketch's cells depend on its values
alone. So three sketches of the predictions, weighted by w, w·r and w·r², share their cells, and give the mean and the
spread of the residuals r in any range of predictions.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from dmlx.data.moments import Moments, merge_moments, moments_of
from dmlx.data.sketch import Sketch, from_keys, merge_sketches, sketch_of, to_keys
from dmlx.jit import kernel, unsigned
from dmlx.plots.specs import ChartSpec, HistogramChart, Lines

_LANES = 256


def error_sums(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Return the weighted sums of the squared and of the absolute errors, and the sum of the weights."""
    if not truth.dtype == predicted.dtype == np.float32:
        truth = truth.astype(np.float64, copy=False)
        predicted = predicted.astype(np.float64, copy=False)
    lanes = np.zeros((2, _LANES))
    _add_errors(truth, predicted, np.empty(0) if weights is None else weights, lanes)
    return np.array([*lanes.sum(axis=1).tolist(), len(truth) if weights is None else weights.sum()])


@kernel(writes=("lanes",))
def _add_errors(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray, lanes: np.ndarray) -> None:
    """Add row r to partial sum ``r % _LANES``, which vectorises in one order of sums on any processor."""
    squared = lanes[0]
    absolute = lanes[1]
    for start in range(0, len(truth), _LANES):
        for lane in range(min(_LANES, len(truth) - start)):
            row = unsigned(start + lane)
            weight = weights[row] if len(weights) else 1.0
            error = abs(np.float64(truth[row]) - np.float64(predicted[row])) if weight > 0 else 0.0
            squared[lane] += weight * (error * error)
            absolute[lane] += weight * error


class Squares(NamedTuple):
    """The weighted sum of the squared errors, and the moments of the target, from which R² follows."""

    errors: float
    truth: Moments

    def sums(self) -> np.ndarray:
        """Return the squared errors, and the targets' squared distances from their mean."""
        return np.array([self.errors, self.truth.variance * self.truth.weight])


def shortfalls_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return truth − predicted, or 0 in a row of weight 0, whose square could overflow and spoil every sum."""
    return np.subtract(np.where(weights > 0, truth, predicted), predicted, dtype=np.float64)


def squares_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> Squares:
    errors = float(error_sums(truth, predicted, weights)[0])
    if weights is None or weights.all():
        return Squares(errors, moments_of(truth, weights))
    return Squares(errors, moments_of(truth[weights > 0], weights[weights > 0]))


def merge_squares(first: Squares, second: Squares) -> Squares:
    return Squares(first.errors + second.errors, merge_moments(first.truth, second.truth))


def r_squared(squared_error: float, truth: Moments) -> float:
    return float(explained_share(Squares(squared_error, truth).sums()))


def explained_share(sums: np.ndarray) -> np.ndarray:
    """Return R² from `Squares.sums`. As in scikit-learn, a constant target gives 1 if predicted exactly, or else 0."""
    errors = sums[..., 0]
    spread = sums[..., 1]
    return np.where(spread != 0, 1 - errors / np.where(spread != 0, spread, 1), errors == 0)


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


def running_totals(sketches: Residuals) -> tuple[np.ndarray, np.ndarray]:
    """Return the running totals of the weight and of the weighted target, from 0 and from the highest prediction."""
    weights = sketches.weights.weight
    targets = weights * _middles(sketches.weights) + sketches.sums.weight
    return np.append(0, weights[::-1].cumsum()), np.append(0, targets[::-1].cumsum())


def error_quantiles(parts: Sequence[Residuals], levels: Sequence[float]) -> list[float]:
    """Return quantiles of the absolute residuals of all `parts`, to within a cell, or nothing if there are none."""
    sketches = [part.residuals for part in parts if len(part.residuals.low)]
    if not sketches:
        return []
    sizes = np.abs(np.concatenate([_middles(sketch) for sketch in sketches]))
    weights = np.concatenate([sketch.weight for sketch in sketches])
    return np.quantile(sizes, levels, weights=weights, method="inverted_cdf").tolist()


def _middles(sketch: Sketch) -> np.ndarray:
    return from_keys(sketch.low, False) / 2 + from_keys(sketch.high, False) / 2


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
    middles = _middles(cells)
    groups = ((np.cumsum(cells.weight) - cells.weight / 2) / cells.weight.sum() * _GROUPS).astype(np.intp)
    parts = cells.weight, cells.weight * middles, sketches.sums.weight, sketches.squares.weight
    totals = np.array([np.bincount(groups, part) for part in parts])[:, np.unique(groups)]
    prediction, mean, square = totals[1:] / totals[0]
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    return prediction, mean, mean - deviation, mean + deviation
