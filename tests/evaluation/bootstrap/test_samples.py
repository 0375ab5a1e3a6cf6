"""Input in SciPy's style, and moments of awkward values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import stats as peer
from sklearn.metrics import r2_score

import dmlx
from dmlx import stats

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 60))


@pytest.mark.parametrize("data", [(X,), [X], (X.tolist(),), (pd.Series(X),), X.tolist(), tuple(X), pa.array(X)])
def test_one_sample_in_any_form_is_its_array(data):
    expected = dmlx.bootstrap(X, stats.mean("x0"), n_resamples=20).distribution
    for statistic in (np.mean, stats.mean("x0")):
        assert_allclose(dmlx.bootstrap(data, statistic, n_resamples=20).distribution, expected, atol=1e-12)


@pytest.mark.parametrize(("second", "paired"), [(X + NOISE / 5, True), (X + NOISE / 5, False), (np.arange(9), False)])
def test_several_samples_vary_as_in_scipy(second, paired):
    def difference(a, b, axis):
        assert b.dtype == second.dtype and b.shape[-1] == len(second)
        return a.mean(axis) - b.mean(axis)

    ours = dmlx.bootstrap((X, second), difference, paired=paired, n_resamples=500)
    theirs = peer.bootstrap((X, second), difference, paired=paired, method="percentile", rng=0)
    assert ours.estimate == pytest.approx(X.mean() - second.mean())
    assert ours.standard_error == pytest.approx(theirs.standard_error, rel=0.1)


@pytest.mark.parametrize(
    ("data", "words"), [((X, X[:5]), "equally long"), ((X, []), "no values"), ((np.eye(2),), "1d")]
)
def test_bad_samples_are_refused(data, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.bootstrap(data, np.mean, paired=True)


@pytest.mark.parametrize(("offset", "outlier", "at"), [(0, 1e9, 0), (0, -3.4e38, 59), (1e12, 0, 30), (1e12, 1e12, 0)])
def test_each_resample_has_the_moments_of_its_own_rows(offset, outlier, at):
    rows = pd.DataFrame({"x": X + offset, "y": X + NOISE + offset, "cluster": np.arange(60) // 12})
    rows.loc[at, "x"] = outlier

    def naive(drawn):
        x, y = drawn.x - drawn.x.median(), drawn.y - drawn.y.median()
        return [x.std(), x.corr(y), r2_score(x, drawn.y - drawn.x.median())]

    for options in ({"n_resamples": 30}, {"n_resamples": 30, "groups": "cluster"}):
        statistics = stats.std("x"), stats.correlation("x", "y"), stats.metric("r2", "x", "y")
        ours = [dmlx.bootstrap(rows, statistic, **options).distribution for statistic in statistics]
        assert_allclose(np.transpose(ours), dmlx.bootstrap(rows, naive, **options).distribution, rtol=1e-9, atol=1e-12)


def test_moments_merge_over_blocks_with_other_anchors():
    rng = np.random.default_rng(1)
    x = rng.normal(size=140_000) + np.arange(140_000) / 50_000
    rows = pd.DataFrame({"x": x, "y": x + rng.normal(size=140_000), "half": np.arange(140_000) >= 70_000})
    rows.loc[[0, 65_536], "x"] = 1e12, np.nan
    options = {"n_resamples": 6, "by": "half"}
    for statistic, naive in [
        (stats.variance("x"), lambda drawn: drawn.x.var()),
        (stats.correlation("x", "y"), lambda drawn: drawn.x.corr(drawn.y)),
    ]:
        ours, theirs = (dmlx.bootstrap(rows, own, **options).distribution for own in (statistic, naive))
        assert_allclose(ours, theirs, rtol=1e-7)


@pytest.mark.parametrize("statistic", [stats.median("x"), len, stats.coefficients(dmlx.LinearRegression(), "x")])
def test_too_many_resamples_of_too_many_groups_are_refused(statistic):
    rows = pd.DataFrame({"x": np.arange(1000.0), "group": np.arange(1000) // 2})
    with pytest.raises(dmlx.DmlxError, match=r"in 500 group.* make 500,000,000 values"):
        dmlx.bootstrap(rows, statistic, by="group", n_resamples=1_000_000)


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([2**63, 2**63 + 1, None], pa.uint64()),
        pa.array([2**53, 2**53 + 1, None]),
        pa.array([10**30, 10**30 + 1, None], pa.decimal128(38)),
        pa.array([b"\xfe", b"\xff", None]),
    ],
    ids=lambda keys: str(keys.type),
)
def test_groups_keep_their_identity(keys):
    rows = pa.table({"key": keys.take([0, 0, 1, 1, 2, 2]), "one": [1] * 6, "x": [1.0, 1, 2, 2, 4, 4]})
    for by in (["key"], ["key", "one"]):
        estimates = dmlx.bootstrap(rows, stats.mean("x"), by=by, n_resamples=5).estimate
        assert estimates.tolist() == [1, 2, 4]
        assert estimates.index.get_level_values("key")[:2].tolist() == keys[:2].to_pylist()
    difference = stats.difference_of_means("x", "key", *keys[:2].to_pylist())
    assert dmlx.bootstrap(rows, difference, stratify="key", n_resamples=5).estimate == -1
