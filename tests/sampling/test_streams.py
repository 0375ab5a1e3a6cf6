import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dmlx.sampling.bootstrap import STRIPE, Resample, bootstrap_counts
from dmlx.sampling.streams import permutation, stream_key, uniforms


def counts(member, n_rows, n_draws):
    return bootstrap_counts(Resample(stream_key(0, "test", member), n_rows, n_draws), 0, n_rows).astype(int)


def test_uniforms_are_uniform_and_can_be_read_anywhere():
    values = uniforms(stream_key(0, "test"), 0, 50_000)
    assert stats.kstest(values, "uniform").pvalue > 0.001
    assert np.array_equal(uniforms(stream_key(0, "test"), 700, 900), values[700:900])
    assert abs(np.corrcoef(values, uniforms(stream_key(0, "test", 1), 0, 50_000))[0, 1]) < 0.02


@given(st.integers(1, 3000), st.integers(0, 100))
def test_a_permutation_is_one(n, seed):
    assert sorted(permutation(stream_key(seed, "test"), np.arange(n), n)) == list(range(n))


def test_small_permutations_are_all_equally_likely():
    drawn = [tuple(permutation(stream_key(seed, "test"), np.arange(4), 4)) for seed in range(4800)]
    frequencies = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(frequencies) == 24
    assert stats.chisquare(frequencies).pvalue > 0.001


@given(st.integers(1, 40_000), st.data())
def test_exactly_the_asked_draws_in_any_range(n_rows, data):
    n_draws, start = data.draw(st.integers(1, n_rows)), data.draw(st.integers(0, n_rows - 1))
    stop, whole = data.draw(st.integers(start, n_rows)), counts(3, n_rows, n_draws)
    assert whole.sum() == n_draws
    part = bootstrap_counts(Resample(stream_key(0, "test", 3), n_rows, n_draws), start, stop)
    assert np.array_equal(part, whole[start:stop])


def test_a_row_is_drawn_a_binomial_number_of_times():
    observed = np.bincount(np.minimum(counts(0, 500_000, 500_000), 6))
    chances = stats.binom.pmf(range(6), 500_000, 1 / 500_000)
    assert stats.chisquare(observed, 500_000 * np.append(chances, 1 - chances.sum())).pvalue > 0.001


@pytest.mark.parametrize(
    ("n_draws", "rows"), [(12_000, slice(0, STRIPE)), (12_000, slice(-5, None)), (20, slice(STRIPE))]
)
def test_stripes_get_binomial_shares(n_draws, rows):
    n_rows = 3 * STRIPE + 5
    totals = np.array([counts(member, n_rows, n_draws)[rows].sum() for member in range(4000)])
    law = stats.binom(n_draws, len(range(n_rows)[rows]) / n_rows)
    edges = np.unique(law.ppf(np.linspace(0.05, 0.95, 12)))
    expected = 4000 * np.diff([0, *law.cdf(edges), 1])
    assert stats.chisquare(np.bincount(np.searchsorted(edges, totals)), expected).pvalue > 0.001


def test_counts_reach_beyond_32_bit_row_numbers():
    part = bootstrap_counts(Resample(1, 10**10, 10**10), 9 * 10**9, 9 * 10**9 + 100_000)
    assert part.mean() == pytest.approx(1, abs=0.02)
