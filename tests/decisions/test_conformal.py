import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

import dmlx


def sample(n_rows, seed=0):
    """The noise is five times as large in one of two regions."""
    generator = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": generator.normal(size=n_rows), "region": generator.choice(["calm", "wild"], n_rows)})
    return rows.assign(y=3 * rows["x"] + generator.normal(size=n_rows) * np.where(rows["region"] == "wild", 5, 1))


def is_covered(model, rows):
    low, high = model.predict_interval(rows).T
    return (low <= rows["y"]) & (rows["y"] <= high)


@pytest.fixture(scope="module")
def model():
    return dmlx.ConformalRegressor(dmlx.LinearRegression(), cv=3).fit(sample(4000), "y")


def test_widths_adapt_so_that_each_kind_of_row_is_covered(model):
    rows = sample(10_000, seed=1)
    assert_allclose(is_covered(model, rows).groupby(rows["region"]).mean(), 0.9, atol=0.025)


def test_predictions_and_scores_have_the_intervals(model):
    rows = sample(500, seed=1).assign(w=np.arange(500) % 3)
    intervals = model.predict_interval(rows)
    lazy = model.predict_interval(dmlx.as_table(rows))
    assert isinstance(lazy, da.Array)
    assert_array_equal(lazy.compute(), intervals)
    assert_array_equal(dmlx.predict(model, rows).to_pandas()[["low", "high"]], intervals)
    summary = dmlx.evaluate(model, rows, "y", sample_weight="w", n_resamples=50).summary
    expected = np.average([is_covered(model, rows), np.diff(intervals)[:, 0]], axis=1, weights=rows["w"])
    assert_allclose(summary.loc[["coverage", "interval_width"], "score"], expected)
    assert (summary["low"] < summary["score"]).all()
    with pytest.raises(dmlx.DmlxError, match="needs prediction intervals"):
        dmlx.evaluate(model.estimator_, rows, "y", scoring="coverage")


@pytest.mark.parametrize(("n_rows", "rank"), [(9, 9), (19, 18), (50, 46)])
def test_few_rows_give_the_textbook_quantile(n_rows, rank):
    inner = dmlx.LinearRegression().fit(sample(100, seed=1), "y")
    rows = sample(n_rows)
    model = dmlx.ConformalRegressor(inner, cv="prefit").fit(rows, "y")
    residuals = np.sort(np.abs(rows["y"] - inner.predict(rows)))
    assert_allclose(np.diff(model.predict_interval(rows)), 2 * residuals[rank - 1])


def test_too_few_rows_are_refused():
    model = dmlx.ConformalRegressor(dmlx.LinearRegression())
    with pytest.raises(dmlx.DmlxError, match="at least 9 held-out rows, but there are 8"):
        model.fit(sample(8), "y")
    with pytest.raises(dmlx.DmlxError, match="at least 9 held-out rows, but there are 1"):
        model.fit(sample(20), "y", sample_weight=[1000] + [1] * 19)


def test_a_perfect_model_covers_every_row():
    rows = sample(200).assign(y=7.0)
    assert is_covered(dmlx.ConformalRegressor(dmlx.DecisionTreeRegressor(), cv=2).fit(rows, "y"), rows).all()


@pytest.mark.slow
def test_groups_stay_whole():
    """A deep tree would make no error on held-out copies of its training rows."""
    tables = [pd.concat([sample(400, seed).assign(id=range(400))] * 5) for seed in range(5)]
    model = dmlx.ConformalRegressor(dmlx.DecisionTreeRegressor())
    coverages = [is_covered(model.fit(rows, "y", groups="id"), sample(3000, seed=9)).mean() for rows in tables]
    assert 0.87 < np.mean(coverages) < 0.93


@pytest.mark.slow
def test_folds_in_time_calibrate_on_later_rows():
    """A tree interpolates a trend almost exactly, and cannot continue it."""
    rows = pd.DataFrame({"day": np.arange(1200.0), "y": np.arange(1200.0)})
    pipeline = make_pipeline(
        dmlx.StandardScaler(), dmlx.ConformalRegressor(dmlx.DecisionTreeRegressor(), adaptive=False)
    )
    folds = dmlx.TimeSeriesSplit(2, column="day", as_feature=True, test_size=50)
    assert dmlx.cross_validate(pipeline, rows, "y", cv=folds, n_resamples=0).estimates["coverage"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cv", "n_units", "adapts"),
    [
        (0.25, 4, False),
        (0.25, 8, True),
        (dmlx.TimeSeriesSplit(3, column="unit"), 4, True),
    ],
)
def test_few_held_out_groups_or_times_still_give_intervals(cv, n_units, adapts):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.normal(size=2000), "unit": np.arange(2000) % n_units})
    y = rows["x"] + random.normal(size=2000)
    groups = rows["unit"].to_numpy() if isinstance(cv, float) else None
    model = dmlx.ConformalRegressor(dmlx.LinearRegression(), cv=cv).fit(rows, y, groups=groups)
    low, high = model.predict_interval(rows).T
    assert (model.scale_model_ is not None) == adapts
    assert 0.86 < ((low <= y) & (y <= high)).mean() < 0.94
