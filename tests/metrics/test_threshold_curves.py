"""Scores that are ranked range by range give what one task gives."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn import metrics as peer
from sklearn.calibration import calibration_curve

import dmlx
from dmlx import metrics
from tests.helpers import FEATURES, mixed_table


@pytest.fixture
def in_ranges(tune):
    tune(max_local_score_rows=0)
    tune(score_range_rows=128)


def scored(n_rows, shape="distinct"):
    rng = np.random.default_rng(0)
    score = {"distinct": rng.random(n_rows), "tied": rng.random(n_rows).round(2).clip(0.4), "same": np.ones(n_rows)}
    weights = rng.choice([0, 0.3, 2], n_rows) * (np.abs(score[shape] - 0.7) > 0.1)  # some ranges are left empty
    return pd.DataFrame({"y": rng.random(n_rows) < score[shape] / 2, "p": score[shape], "w": weights})


@pytest.mark.parametrize("shape", ["distinct", "tied", "same"])
def test_areas_and_curves_equal_scikit_learns(shape, in_ranges):
    y, p, w = (values.to_numpy() for _, values in scored(2000, shape).items())
    for name in ("roc_auc_score", "average_precision_score"):
        assert_allclose(*(getattr(side, name)(y, p, sample_weight=w) for side in (metrics, peer)), rtol=1e-12)
    assert_allclose(metrics.roc_curve(y, p), peer.roc_curve(y, p, drop_intermediate=False))
    for strategy in ("uniform", "quantile"):
        ours = metrics.calibration_curve(y, p, strategy=strategy, n_bins=7)
        assert_allclose(ours, calibration_curve(y, p, strategy=strategy, n_bins=7))
    assert_allclose(metrics.threshold_table(y, p, thresholds=0.5)["recall"], peer.recall_score(y, p > 0.5))


def test_a_long_curve_of_a_lazy_table_is_exact_points_spread_evenly(in_ranges, tune, tmp_path):
    tune(max_curve_points=50)
    (rows := scored(2000)).to_parquet(path := tmp_path / "scored.parquet")
    found, whole = np.array(metrics.roc_curve("y", "p", data=path)), np.array(metrics.roc_curve(rows.y, rows.p))
    assert_allclose(found, whole[:, np.isin(whole[2], found[2])])
    assert_allclose(found[:2].sum(axis=0), np.linspace(0, 2, 50), atol=0.003)


def test_evaluation_of_several_classes_agrees(request):
    model = dmlx.LogisticRegression().fit(rows := mixed_table(1000).select([*FEATURES, "label"]), "label")
    options = {"scoring": ["roc_auc", "average_precision", "accuracy"], "n_resamples": 20}
    expected = dmlx.evaluate(model, rows, "label", **options).summary
    request.getfixturevalue("in_ranges")
    assert_frame_equal(dmlx.evaluate(model, rows, "label", **options).summary, expected)


def test_the_last_bits_are_the_same_anywhere(in_ranges, tune, cluster, tmp_path):
    tune(score_range_rows=2**14)
    scored(150_000).to_parquet(path := tmp_path / "scored.parquet")
    expected = metrics.average_precision_score("y", "p", sample_weight="w", data=path)
    with dask.config.set({"scheduler": "synchronous", "dmlx.memory-for-rows": 0}):
        assert metrics.average_precision_score("y", "p", sample_weight="w", data=path) == expected
