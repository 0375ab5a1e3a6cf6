"""The bootstrap of ranks over sorted ranges, against the same in one task."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import dmlx
from dmlx import stats
from tests.evaluation.bootstrap.test_bootstrap import frame_of

AUC = stats.metric("roc_auc", "flag", "score", sample_weight="w")
STATISTICS = [
    stats.quantile("x", [0, 0.5, 0.50001, 1]),
    AUC,
    stats.metric("average_precision", "flag", "score"),
    stats.metric("average_precision", "flag", "y"),
]


def sort_in_ranges(tune, range_rows, max_units=2**18):
    tune(max_local_rank_values=0)
    tune(rank_range_rows=range_rows)
    tune(max_listed_groups=max_units)


@pytest.mark.parametrize("statistic", STATISTICS, ids=str)
@pytest.mark.parametrize("design", [{"by": "kind", "method": "BCa"}, {"groups": "cluster"}], ids=str)
def test_the_same_units_give_the_same_resamples(statistic, design, tune):
    expected = dmlx.bootstrap(rows := frame_of(600), statistic, n_resamples=30, **design)
    sort_in_ranges(tune, 64)
    tune(max_rank_results=2000)
    found = dmlx.bootstrap(rows, statistic, n_resamples=30, **design)
    assert_allclose(found.distribution, expected.distribution, rtol=1e-12)
    assert_allclose(found.estimate, expected.estimate, rtol=1e-12)


@pytest.mark.parametrize(
    "statistic", [stats.median("y"), AUC, stats.metric("roc_auc", "kind", ["score", "y", "near"])], ids=str
)
def test_rows_that_are_numbered_again_or_pooled_keep_the_estimate_and_its_error(statistic, tune):
    rows, options = frame_of(6000).fillna(0), {"stratify": "site", "n_resamples": 600}
    expected = dmlx.bootstrap(rows, statistic, **options)
    sort_in_ranges(tune, 1024, max_units=2048)
    found = dmlx.bootstrap(rows, statistic, **options)
    assert found.estimate == pytest.approx(expected.estimate, rel=1e-12)
    assert found.standard_error == pytest.approx(expected.standard_error, rel=0.15)
    assert not np.array_equal(found.distribution, expected.distribution)


@pytest.mark.slow
def test_a_tie_that_fills_several_ranges_is_one_tie_on_any_cluster(tune, cluster):
    rows = frame_of(200_000).assign(score=lambda f: f["score"].clip(upper=0.2))
    statistic = stats.metric("average_precision", "flag", "score", sample_weight="w")
    expected = dmlx.bootstrap(rows, statistic, n_resamples=5)
    sort_in_ranges(tune, 2**15)
    found = dmlx.bootstrap(rows, statistic, n_resamples=5)
    assert_allclose(found.distribution, expected.distribution, rtol=1e-10)
    with dask.config.set({"scheduler": "synchronous", "dmlx.memory-for-rows": 0}):
        assert_frame_equal(dmlx.bootstrap(rows, statistic, n_resamples=5).summary, found.summary, check_exact=True)


def test_pooled_queries_are_still_scored_one_by_one(tune):
    rows = frame_of(6000).assign(query=lambda f: f.index // 4, label=lambda f: f["flag"] * 1)
    expected = dmlx.bootstrap(rows, statistic := stats.metric("mrr", "label", "y"), groups="query")
    tune(max_listed_groups=512)
    found = dmlx.bootstrap(rows, statistic, groups="query")
    assert found.estimate == pytest.approx(expected.estimate)
    assert found.standard_error == pytest.approx(expected.standard_error, rel=0.15)
