"""Sums behind the scores of numeric predictions."""

from typing import Any, NamedTuple

import numpy as np

from dmlx.data.moments import Moments, merge_moments, moments_of


class ErrorSums(NamedTuple):
    """Weighted sums: numbers, or arrays with an entry for each resample."""

    weight: Any
    squared: Any
    absolute: Any
    spread: Any  # the targets' squared distances from their mean


class Errors(NamedTuple):
    squared: float
    absolute: float
    truth: Moments

    @property
    def mean_absolute(self) -> float:
        return self.absolute / self.truth.weight

    def sums(self) -> ErrorSums:
        return ErrorSums(self.truth.weight, self.squared, self.absolute, self.truth.variance * self.truth.weight)


def shortfalls_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return truth − predicted, or 0 in a row of weight 0, whose square could overflow and spoil every sum."""
    return np.where(weights > 0, truth, predicted) - predicted


def errors_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> Errors:
    weights = np.ones(len(truth)) if weights is None else weights
    counted, misses = weights > 0, np.abs(shortfalls_of(truth, predicted, weights))
    spread = moments_of(truth[counted], weights[counted])
    return Errors(float((weights * misses**2).sum()), float((weights * misses).sum()), spread)


def merge_errors(first: Errors, second: Errors) -> Errors:
    truth = merge_moments(first.truth, second.truth)
    return Errors(first.squared + second.squared, first.absolute + second.absolute, truth)


def r_squared(squared_error: float, truth: Moments) -> float:
    return float(explained_share(Errors(squared_error, 0.0, truth).sums()))


def explained_share(sums: ErrorSums) -> np.ndarray:
    """R². For a constant target this is 1 if it is predicted exactly and otherwise 0, as in scikit-learn."""
    return np.where(sums.spread != 0, 1 - sums.squared / np.where(sums.spread != 0, sums.spread, 1), sums.squared == 0)
