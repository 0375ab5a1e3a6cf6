"""Confidence intervals from replicates. Those that are not finite take no part, and callers report their number."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from dmlx import rules

MAX_RESAMPLES = 1_000_000
CONFIDENCE_LEVEL = rules.number(0, 1, strict=True)


class Interval(NamedTuple):
    """The ends of a confidence interval."""

    low: Any
    high: Any


def percentile(resampled: np.ndarray, level: float) -> Interval:
    """Return the interval between two quantiles of the resamples."""
    return _quantiles(resampled, np.array([1 - level, 1 + level]) / 2)


def basic(estimate: float, resampled: np.ndarray, level: float) -> Interval:
    """Return the percentile interval, mirrored about the estimate."""
    low, high = percentile(resampled, level)
    return Interval(2 * estimate - high, 2 * estimate - low)


def bca(estimate: float, resampled: np.ndarray, level: float, acceleration: float) -> Interval:
    """Return Efron's interval: percentiles that are corrected for the resamples' median bias and for skewness."""
    defined = resampled[np.isfinite(resampled)]
    if not len(defined) or not np.isfinite(estimate):
        return Interval(np.nan, np.nan)
    below = ((defined < estimate).sum() + (defined <= estimate).sum()) / 2
    bias = ndtri(np.clip(below, 0.5, len(defined) - 0.5) / len(defined))
    ends = bias + ndtri(np.array([1 - level, 1 + level]) / 2)
    return _quantiles(defined, ndtr(bias + ends / np.maximum(1 - acceleration * ends, 1e-9)))


def acceleration_of(jackknife: np.ndarray, strata: np.ndarray) -> float:
    """Return a sixth of the skewness of the jackknife's influences, each measured from its stratum's mean."""
    defined = np.isfinite(jackknife)
    values = jackknife[defined]
    _, strata, sizes = np.unique(strata[defined], return_inverse=True, return_counts=True)
    influences = (np.bincount(strata, values) / sizes)[strata] - values
    spread = float((influences**2).sum())
    return float((influences**3).sum()) / (6 * spread**1.5) if spread**1.5 else 0.0


def wilson_if_extreme(interval: Interval, estimate: float, trials: float, level: float) -> Interval:
    """Return Wilson's interval for a proportion of 0 or 1, which no resample changes, and else `interval`.

    `trials` is NaN for anything but a proportion.
    """
    if np.isnan(trials) or not min(abs(estimate), abs(1 - estimate)) < 1e-12:
        return interval
    squared = float(ndtri((1 + level) / 2)) ** 2
    margin = squared / (trials + squared)
    return Interval(0.0, margin) if estimate < 0.5 else Interval(1 - margin, 1.0)


def across_periods(within: Interval, by_period: np.ndarray, level: float) -> Interval:
    """Return Student's t interval for the mean of the periods' scores, widened to hold the interval `within` them."""
    if len(by_period) < 2 or not np.isfinite([*by_period, *within]).all():
        return within
    standard_error = by_period.std(ddof=1) / np.sqrt(len(by_period))
    margin = float(stdtrit(len(by_period) - 1, (1 + level) / 2) * standard_error)
    mean = float(by_period.mean())
    return Interval(min(within.low, mean - margin), max(within.high, mean + margin))


def _quantiles(resampled: np.ndarray, shares: np.ndarray) -> Interval:
    defined = resampled[np.isfinite(resampled)]
    return Interval(*np.quantile(defined, shares).tolist()) if len(defined) else Interval(np.nan, np.nan)
