from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dmlx.metrics.regression import merge_residuals, residual_charts, residuals_of


def test_merged_blocks_stay_small_and_agree_with_numpy():
    rng = np.random.default_rng(0)
    predicted, weights = rng.uniform(-50, 150, 60_000), rng.integers(0, 4, 60_000).astype(float)
    misses = 0.05 * predicted + rng.standard_normal(60_000) * (1 + np.abs(predicted) / 50)
    blocks = np.split(np.arange(60_000), [0, 7, 20_000, 45_000])
    parts = [residuals_of((predicted + misses)[rows], predicted[rows], weights[rows]) for rows in blocks]
    assert max(len(sketch.low) for sketch in reduce(merge_residuals, parts)) <= 1024

    histogram, by_prediction = residual_charts(parts)
    expected = np.histogram(misses, histogram.edges, weights=weights)[0] / weights.sum()
    assert_allclose(histogram.values, expected, atol=0.002)
    assert 0.99 <= histogram.values.sum() < 0.995
    x, mean, low, high = by_prediction.curves[""]
    assert len(x) == 20
    assert_allclose(mean, 0.05 * x, atol=0.25)
    assert_allclose((high - low) / 2, 1 + np.abs(x) / 50, rtol=0.08)


def test_an_outlier_does_not_flatten_the_histogram():
    truth = np.append(np.random.default_rng(0).standard_normal(5000), 1e12)
    histogram, _ = residual_charts([residuals_of(truth, np.zeros(5001), None)])
    assert -3.5 < histogram.edges[0] < -2 and 2 < histogram.edges[-1] < 3.5


def test_perfect_predictions_and_none():
    histogram, by_prediction = residual_charts([residuals_of(np.arange(3.0), np.arange(3.0), None)])
    assert histogram.values.max() == pytest.approx(1) == histogram.values.sum()
    assert_allclose(by_prediction.curves[""], [[0, 1, 2], *np.zeros((3, 3))])
    assert residual_charts([]) == residual_charts([residuals_of(np.ones(2), np.ones(2), np.zeros(2))]) == []
