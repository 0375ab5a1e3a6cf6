from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics, model_selection

import dmlx
from dmlx.data.dataset import Inputs
from dmlx.models.validation_rows import split_for_early_stopping

LENGTHS = [
    {},
    {"gap": 3},
    {"test_size": 7, "max_train_size": 20},
    {"gap": 11, "test_size": 1, "max_train_size": 10**30},
]


def days(n_rows=600, n_days=100):
    random = np.random.default_rng(0)
    day = random.integers(0, n_days, n_rows)
    x = random.normal(size=n_rows)
    return pd.DataFrame({"t": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), "x": x, "y": 9 + x + day / 50})


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("kind", [None, "float64", "int64", "M8[ns]"])
def test_lengths_in_rows_give_scikit_learns_folds(lengths, kind):
    n_rows = 30_001  # more times than one sketch tells apart
    times = np.random.default_rng(0).permutation(n_rows) ** 3 + 1
    order = np.arange(n_rows) if kind is None else np.argsort(times)
    ours = dmlx.TimeSeriesSplit(4, column=kind and "t", **lengths).split(pd.DataFrame({"t": times.astype(kind)}))
    for sides, expected in zip(ours, model_selection.TimeSeriesSplit(4, **lengths).split(times), strict=True):
        for side, ranks in zip(sides, expected, strict=True):
            assert_array_equal(side, np.sort(order[ranks]))


@pytest.mark.parametrize("kind", ["dates", "zoned", "nanoseconds"])
def test_durations_give_the_periods_that_pandas_does(kind):
    frame = days(20_000)
    if kind != "dates":
        frame["t"] += pd.to_timedelta(np.random.default_rng(1).integers(0, 10**13, len(frame)), "ns")
    if kind == "zoned":
        frame["t"] = frame.t.dt.as_unit("ms").dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo")
    cv = dmlx.TimeSeriesSplit(3, column="t", gap=timedelta(2), test_size="1 week", max_train_size="30 days")
    result = dmlx.cross_validate(dmlx.LinearRegression(), frame, "y", cv=cv, n_resamples=0)
    for number, (train, test) in enumerate(cv.split(frame), 1):
        age = (frame.t.max() - frame.t) / pd.Timedelta("1D") - 7 * (3 - number)
        assert_array_equal(test, np.flatnonzero(age.between(0, 7, "left")))
        assert_array_equal(train, np.flatnonzero(age.between(9, 39, "left")))
        ends = [end for side in (train, test) for end in frame.t[side].agg(["min", "max"])]
        assert result.periods.loc[number].tolist() == [*ends, len(train), len(test)]


def test_equal_times_stay_together_and_lengths_in_rows_are_kept_to():
    frame = days()
    for train, test in dmlx.TimeSeriesSplit(4, column="t", gap=10, test_size=50, max_train_size=100).split(frame):
        between = frame.t.between(frame.t[train].max(), frame.t[test].min(), "neither")
        assert 10 <= between.sum() < 25 and 85 < len(train) <= 100 and 35 < len(test) < 65
        assert all(frame.t.isin(frame.t[side]).sum() == len(side) for side in (train, test))


@pytest.mark.parametrize(
    ("lengths", "words"),
    [
        ({"gap": "1 month"}, "gap must be .* a duration"),
        ({"gap": "1 day", "column": None}, "needs column="),
        ({"test_size": "1 day", "column": "x"}, "'x' holds numbers"),
        ({"test_size": 120}, "leave none of the 600 rows"),
        ({"gap": "15000 weeks"}, "Fold 1 .* no rows to train on"),
        ({"max_train_size": "1 hour"}, "no rows to train on"),
        ({"test_size": "1 hour"}, "no rows to test"),
    ],
)
def test_lengths_that_do_not_suit_the_table_are_refused(lengths, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.TimeSeriesSplit(**{"column": "t"} | lengths).split(days())


def test_early_stopping_leaves_the_gap():
    inputs = Inputs.of(days(), "y").ordered_in_time("t", is_feature=True, gap="5 days")
    train, held = (side.table.to_pandas().t for side in split_for_early_stopping(inputs, 0.2, 0, by_class=False))
    assert held.min() - train.max() == timedelta(6)


@pytest.mark.parametrize("inner", [2, dmlx.TimeSeriesSplit(2)], ids=["number", "splitter"])
def test_a_search_inherits_the_gap(inner):
    frame = days()
    cv = dmlx.TimeSeriesSplit(2, column="t", gap="4 days")
    search = dmlx.GridSearchCV(dmlx.DecisionTreeRegressor(), {"max_depth": [2]}, cv=inner, n_resamples=0)
    fitted = dmlx.cross_validate(search, frame, "y", cv=cv, n_resamples=0).estimators
    for (train, _), nested in zip(cv.split(frame), fitted, strict=True):
        assert nested.best_score_ == search.set_params(cv=cv).fit(frame.iloc[train], "y").best_score_


def test_mape_equals_scikit_learns_and_is_plotted_by_date():
    frame = days().assign(w=np.arange(600) % 3)
    cv = dmlx.TimeSeriesSplit(3, column="t", test_size="10 days")
    result = dmlx.cross_validate(dmlx.DecisionTreeRegressor(), frame, "y", cv=cv, scoring="mape", sample_weight="w")
    for module in (metrics, dmlx.metrics):
        folds = result.predictions.groupby("fold")
        expected = [module.mean_absolute_percentage_error(f.y, f.prediction, sample_weight=f.w) for _, f in folds]
        assert_allclose(result.scores["mape"], expected)
    assert result.summary.loc["mape", ["low", "mean", "high"]].is_monotonic_increasing
    interval = dmlx.bootstrap(result.predictions, dmlx.stats.metric("mape", "y", "prediction"), n_resamples=5)
    rows = result.predictions
    assert interval.estimate == pytest.approx(metrics.mean_absolute_percentage_error(rows.y, rows.prediction))
    dates, scores, low, high = result.report_items()[0].curves[""]
    assert_array_equal(dates, np.array(["2024-03-11", "2024-03-21", "2024-03-31"], "M8[us]"))
    assert (low < scores).all() and (scores < high).all()
