"""Counts that start from Poisson variates are exactly multinomial."""

import numpy as np
from scipy import stats

from dmlx.evaluation.bootstrap.draws import Draws, counts_in, window_of
from dmlx.sampling.bootstrap import STRIPE

N = 3 * STRIPE + 100
RESAMPLES = 1500


def test_counts_are_multinomial():
    draws = Draws(7, RESAMPLES, np.array([N]), np.zeros(1, np.int64))
    window, _ = window_of(np.arange(N), draws)
    counts = np.concatenate([batch.copy() for batch in counts_in(window, draws, range(1, 1 + RESAMPLES))])
    assert (counts.sum(axis=1) == N).all()
    observed = np.bincount(np.minimum(counts, 9).ravel())
    marginal = stats.binom(N, 1 / N)
    expected = counts.size * np.append(marginal.pmf(np.arange(9)), marginal.sf(8))
    assert stats.chisquare(observed, expected).pvalue > 0.001
    assert stats.chisquare(counts.sum(axis=0)).pvalue > 0.001  # every row is drawn equally often
    for rows in (slice(0, STRIPE // 2), slice(0, STRIPE, 4), slice(STRIPE // 2, 2 * STRIPE)):
        share = len(range(N)[rows]) / N
        assert abs(counts[:, rows].sum(axis=1).var() / (N * share * (1 - share)) - 1) < 0.12
