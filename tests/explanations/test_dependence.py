"""Partial dependence, against scikit-learn's and against predicting changed tables."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import inspection
from sklearn.linear_model import LogisticRegression

import dmlx
from tests.helpers import FEATURES, mixed_table, write_parts

TABLE = mixed_table(400)
ROWS = TABLE.to_pandas(date_as_object=False)
X = ROWS[FEATURES]
NUMBERS = X[["size", "age"]].fillna(0).astype(float)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (dmlx.GradientBoostingRegressor(5), "amount"),
        (dmlx.DecisionTreeClassifier(max_depth=4), "flag"),
        (LogisticRegression(max_iter=1000), "label"),
    ],
)
@pytest.mark.slow
def test_curves_are_scikit_learns(model, target):
    model.fit(NUMBERS, ROWS[target])
    weights = ROWS["group"].to_numpy() * 1.0
    result = dmlx.partial_dependence(model, NUMBERS, grid_resolution=5, sample_weight=weights, n_resamples=0)
    for name, curve in result.curves.items():
        grid = curve.index.unique("value").to_numpy()
        np.testing.assert_array_equal(grid, np.quantile(NUMBERS[name], np.linspace(0.05, 0.95, 5), method="lower"))
        expected = inspection.partial_dependence(
            model, NUMBERS, [name], custom_values={name: grid}, sample_weight=weights, method="brute"
        )
        np.testing.assert_allclose(curve["average"], expected["average"].T.ravel())


@pytest.mark.slow
def test_times_and_categories_with_intervals_and_charts():
    model = dmlx.RandomForestClassifier(5).fit(X, ROWS["label"])
    rows = X.astype({"colour": "category"})
    result = dmlx.partial_dependence(model, rows, ["day", "colour", 3], pos_label="low", grid_resolution=4)
    assert list(result.curves) == ["day", "colour", "member"] and "probability of low over 400 rows" in result.title
    counts = X["colour"].value_counts()
    assert sorted(counts[result.curves["colour"].index]) == sorted(counts[:4])
    for (name, value), (average, low, high) in result.summary.iterrows():
        chances = model.predict_proba(X.assign(**{name: value}))[:, 1]
        assert average == pytest.approx(chances.mean())
        assert high - low == pytest.approx(2 * 1.96 * chances.std() / 20, rel=0.15)
    assert len(result.plot().axes) >= 3
    assert len(dmlx.partial_dependence(model, X, grid_resolution=2, n_resamples=0).plot().axes) >= 5


@pytest.mark.slow
def test_odd_types_have_curves():
    numbers = np.arange(60)
    columns = {
        "price": [Decimal(int(number)) / 4 for number in numbers],
        "wait": pa.array(numbers, pa.duration("s")),
        "at": pa.array(numbers * 10**5, pa.timestamp("s", "Europe/Oslo")),
        "clock": [datetime.time(number // 3) for number in numbers],
        "half": numbers.astype(np.float32),
        "nothing": pa.nulls(60),
        "vector": [[1.0 * number, 0.0] for number in numbers],
    }
    model = dmlx.DecisionTreeRegressor().fit(pa.table(columns), numbers)
    result = dmlx.partial_dependence(model, pa.table(columns), grid_resolution=3, n_resamples=20)
    assert list(result.curves) == ["price", "wait", "at", "clock", "half", "vector[0]", "vector[1]"]
    assert "Europe" in str(result.curves["at"].index.tz) and "vector[1]" in repr(result) and result.plot()


def test_custom_values_may_be_missing_or_spell_times():
    model = dmlx.LinearRegression().fit(X, ROWS["amount"])
    custom = {"age": [20.5, None], "day": ["2021-03-01"]}
    averages = dmlx.partial_dependence(model, X, ["age", "day"], custom_values=custom).summary["average"]
    changes = [{"age": 20.5}, {"age": np.nan}, {"day": pd.Timestamp("2021-03-01")}]
    np.testing.assert_allclose(averages, [model.predict(X.assign(**change)).mean() for change in changes])


@pytest.mark.slow
def test_a_sample_is_the_same_on_any_files_and_cluster(tmp_path, request):
    model = dmlx.GradientBoostingRegressor(3).fit(X, ROWS["amount"])
    options = {"features": ["size", "colour"], "max_rows": 200, "groups": "group", "n_resamples": 50}
    local = dmlx.partial_dependence(model, TABLE, **options)
    request.getfixturevalue("cluster")
    spread = dmlx.partial_dependence(model, write_parts(TABLE, tmp_path / "rows", 4), **options)
    pd.testing.assert_frame_equal(spread.summary, local.summary, check_exact=True)
    assert 170 < local.n_rows < 230


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "agee"}, "Did you mean 'age'"),
        ({"features": [("age", "size")]}, "a curve of its own"),
        ({"percentiles": (0.9, 0.1)}, "two ascending numbers"),
        ({"custom_values": {"day": ["soon"]}}, "that the column 'day' could hold"),
        ({"sample_weight": -np.ones(400)}, "negative"),
        ({"X": X.assign(age=np.nan), "features": "age"}, "has no values"),
        ({"X": X[:0]}, "no rows"),
        ({"model": dmlx.StandardScaler().fit(X)}, "not a StandardScaler"),
    ],
)
def test_bad_arguments(options, message):
    model = dmlx.DecisionTreeRegressor(max_depth=1).fit(X, ROWS["amount"])
    with pytest.raises(dmlx.DmlxError, match=message):
        dmlx.partial_dependence(**{"model": model, "X": X, "n_resamples": 0} | options)
