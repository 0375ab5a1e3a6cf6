"""Sums behind the scores of numeric predictions."""

from typing import NamedTuple

import numpy as np

from dmlx.data.moments import Moments, merge_moments, moments_of


class Errors(NamedTuple):
    squared: float
    absolute: float
    truth: Moments

    @property
    def mean_squared(self) -> float:
        return self.squared / self.truth.weight

    @property
    def mean_absolute(self) -> float:
        return self.absolute / self.truth.weight


def errors_of(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None) -> Errors:
    weights = np.ones(len(truth)) if weights is None else weights
    counted, misses = weights > 0, np.abs(predicted - truth)
    spread = moments_of(truth[counted], weights[counted])
    return Errors(float((weights * misses**2).sum()), float((weights * misses).sum()), spread)


def merge_errors(first: Errors, second: Errors) -> Errors:
    truth = merge_moments(first.truth, second.truth)
    return Errors(first.squared + second.squared, first.absolute + second.absolute, truth)


def r_squared(squared_error: float, truth: Moments) -> float:
    """For a constant target this is 1 if it is predicted exactly and otherwise 0, as in scikit-learn."""
    return 1 - squared_error / truth.squares if truth.variance else float(squared_error == 0)
