"""Exported SQL is held to DuckDB's own values."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

import dmlx
from tests.export.test_onnx import assert_same, run, with_gaps

pytestmark = pytest.mark.filterwarnings("ignore")


def table(n_rows, seed):
    rng = np.random.default_rng(seed)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**6, n_rows), "s")
    columns = {
        "x": rng.integers(-20, 20, n_rows) / 4,
        "f": (rng.integers(0, 9, n_rows) / 10).astype(np.float32),
        "n": rng.integers(-6, 9, n_rows),
        "b": rng.random(n_rows) < 0.5,
        "t": rng.choice(["1.5", "-2", "N/A"], n_rows),
        "start": start,
        "stop": start + pd.to_timedelta(rng.integers(0, 10**6, n_rows), "s"),
        "day": start.date,
        "price": [Decimal(int(cents)) / 100 for cents in rng.integers(0, 300, n_rows)],
    }
    return with_gaps(pa.table(columns), list(columns), seed).append_column("y", pa.array(rng.normal(size=n_rows)))


TRAINING, NEW = table(300, 0), table(200, 1)


@pytest.mark.parametrize(
    "expression",
    [
        *("ln(x + 6)", "coalesce(ln(x * x * sign(x) + 0.1), 9)", "log(x + 6) + log2(n + 7) * exp(f)", "sqrt(x) > 1"),
        *("-x * n + 3", "n * 0.1 = 0.3", "f * 3 > 0.9", "f > 0.1", "f / 3", "n // 4", "n % 4", "x % 1.5", "x // 2"),
        *("n / n > 0.5", "pow(x, 0) + n ** 2", "abs(x) + floor(x) + ceil(x) + round(x)", "least(x, n, 2)"),
        *("greatest(x, f)", "CAST(x AS INT)", "CAST(n * 0.5 AS INT)", "n::BOOLEAN", "b::INT + 1", "x::DECIMAL(4, 1)"),
        *("CAST(NULLIF(t, 'N/A') AS DOUBLE)", "TRY_CAST(n AS DOUBLE)", "t = '-2'", "t NOT IN ('-2', '1.5')"),
        *("n IN (1, 2, NULL)", "x BETWEEN -1 AND n", "x NOT BETWEEN 0 AND 1", "b AND x > 0", "NOT (b OR x <= 0)"),
        *("t IS NULL", "x IS NOT NULL", "b IS TRUE", "n IS DISTINCT FROM x", "isnan(x / x)", "ifnull(n, x)"),
        *("CASE WHEN x > 2 THEN n WHEN b THEN 0.5 END", "CASE t WHEN '-2' THEN 'low' ELSE coalesce(t, 'none') END"),
        *("if(b, 1, pi())", "stop - start", "stop - start > INTERVAL 5 DAY", "day - DATE '2024-01-03'", "stop", "t"),
        *("start < '2024-01-05'", "floor(price * 100) % 2", "price % 0.1", "CAST(price AS INT)", "price + 0.1 > 0.3"),
    ],
)
def test_an_expression_has_the_same_values(expression):
    steps = dmlx.Derive({"z": expression}, drop=TRAINING.column_names[:-1]), dmlx.SimpleImputer(add_indicator=True)
    # The indicator makes nulls show, the linear model shows any change of value, and the tree one of order.
    for last in (dmlx.LinearRegression(), dmlx.DecisionTreeRegressor()):
        assert_same(make_pipeline(*steps, last).fit(TRAINING, "y"), NEW)


def test_a_column_of_integers_may_later_hold_fractions():
    step = dmlx.Derive({"z": "n * 0.1 + (n > 2.5)::INT + coalesce(n, 0.5)"}, drop=["n"])
    model = make_pipeline(step, dmlx.SimpleImputer(), dmlx.LinearRegression()).fit(TRAINING.select(["n", "y"]), "y")
    assert_same(model, pa.table({"n": [2.54, 3.0, None, -0.125]}))


def test_the_graph_takes_the_raw_columns():
    step = dmlx.Derive({"x": "x * 0.1", "sum": "x + n", "one": "1"}, drop=["n"])
    rows = TRAINING.select(["x", "n", "t", "y"])
    model = make_pipeline(step, dmlx.GradientBoostingRegressor(5)).fit(rows, "y")
    raw = {"x": np.array([2.5]), "n": np.array([np.nan]), "t": np.array(["-2"], object)}
    assert_allclose(run(dmlx.to_onnx(model), raw)[0], model.predict(pd.DataFrame(raw)))


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("lower(t)", r"lower\(\)"),
        ("hour(start)", r"hour\(\)"),
        ("t || 'a'", r"the operator \|\|"),
        ("t < 'a'", "the order of texts"),
        ("TRY_CAST(t AS DOUBLE)", "TRY_CAST from VARCHAR"),
        ("n::VARCHAR", "a cast from BIGINT to VARCHAR"),
        ("id % 10", "'id', whose values float64 would round"),
        ("len(tags)", "'tags', a column of lists"),
    ],
)
def test_other_sql_is_refused_by_name(expression, words):
    rows = TRAINING.append_column("id", pa.array(2**60 + np.arange(300))).append_column("tags", [[["a"]] * 300])
    step = dmlx.Derive({"z": expression}, drop=["id", "tags"])
    with pytest.raises(dmlx.DmlxError, match=f"'z' cannot be exported to ONNX.*uses {words}"):
        dmlx.to_onnx(make_pipeline(step, dmlx.DecisionTreeRegressor(max_depth=1)).fit(rows, "y"))
