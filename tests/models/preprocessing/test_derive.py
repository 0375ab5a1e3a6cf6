"""`Derive` in front of a model is held to the same model on a table that `assign` prepared."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

import dmlx
from tests.helpers import model_bytes

EXPRESSIONS = {"amount": "ln(amount)", "per_item": "amount / items", "town": "lower(town)", "n_tags": "len(tags)"}


def sales(n_rows, seed):
    rng = np.random.default_rng(seed)
    amount, towns = rng.lognormal(3, 1, n_rows), rng.choice(["Ely", "ely", "Rye", "RYE"], n_rows)
    return pa.table(
        {
            "amount": amount,
            "items": rng.integers(1, 9, n_rows),
            "town": towns,
            "tags": [["new"] * count for count in rng.integers(0, 3, n_rows)],
            "y": np.log(amount) + (np.char.lower(towns) == "ely") + rng.normal(size=n_rows),
        }
    )


def prepared(rows):
    return dmlx.as_table(rows).assign(**EXPRESSIONS).drop("tags").to_arrow()


def pipeline():
    return make_pipeline(dmlx.Derive(EXPRESSIONS, drop=["tags"]), dmlx.LinearRegression())


@pytest.mark.filterwarnings("error")
def test_a_saved_pipeline_takes_raw_rows_of_any_kind(tmp_path):
    training, new = sales(300, 0), sales(50, 1).drop_columns("y")
    expected = dmlx.LinearRegression().fit(prepared(training), "y").predict(prepared(new))
    dmlx.save(pipeline().fit(training, "y"), tmp_path / "model.dmlx")
    model = dmlx.load(tmp_path / "model.dmlx")
    for rows in (new, new.to_pandas(), new.to_pylist(), dmlx.as_table(new)):
        assert_array_equal(model.predict(rows), expected)
    scored = dmlx.predict(model, new, keep=["amount", "tags"]).to_arrow()
    assert scored.select(["amount", "tags"]) == new.select(["amount", "tags"])
    assert_array_equal(scored["prediction"], expected)


def test_folds_give_the_prepared_tables_scores():
    rows = sales(300, 0)
    result = dmlx.cross_validate(pipeline(), rows, "y", n_resamples=0).scores
    pd.testing.assert_frame_equal(
        result, dmlx.cross_validate(dmlx.LinearRegression(), prepared(rows), "y", n_resamples=0).scores
    )


def test_unseen_categories_are_those_of_the_derived_values():
    model, new = pipeline().fit(sales(300, 0), "y"), sales(3, 1).set_column(2, "town", [["ELY", "York", None]])
    assert dmlx.unseen_categories(model, new).loc["town", ["rows", "examples"]].tolist() == [1, ["york"]]


@pytest.mark.parametrize(
    ("expression", "fitted", "given", "expected"),
    [
        ("CAST(x AS VARCHAR)", [7], [7.0, np.nan], ["7", None]),
        ("x // 2", [7], [7.0], [3]),
        ("x // 2", [7.0], [7], [3.5]),
        ("x / 2 + 1", [7], [7.5], [4.75]),
        ("x * 0.1 > 0.3", [7], [3.5, 3.0, np.nan], [True, False, None]),
        ("floor(x * 100)", [Decimal("19.99")], [19.99, 1e6, 0.125, np.nan], [1999, 1e8, 12, None]),
        ("x // 2", [Decimal("19.99")], [7], [3.5]),
        ("x % 10", [Decimal(10**19)], [2**60 + 1], [7]),
        ("5", [7], [7.0, 7.5], [5, 5]),
        ("upper(x)", ["a"], [np.nan], [None]),
        ("x > 0.1", pa.array([0.1], pa.float32()), [0.1], [False]),
        ("x - DATE '2020-01-01'", [date(2020, 1, 1)], pd.to_datetime(["2020-01-03"]), [2]),
    ],
)
def test_the_type_that_stores_a_value_does_not_change_its_result(expression, fitted, given, expected):
    step = dmlx.Derive({"result": expression}).fit(pa.table({"x": fitted}))
    result = step.transform(rows := pa.table({"x": given}))
    assert result["result"].to_pylist() == expected
    assert result["x"].type == rows["x"].type


@pytest.mark.parametrize(("fitted", "given", "words"), [([7], [7.5], "its SQL needs that"), (["07"], [7], "held text")])
def test_values_that_the_expression_was_not_written_for_are_refused(fitted, given, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.Derive({"code": "x || '-'"}).fit(pa.table({"x": fitted})).transform(pa.table({"x": given}))


@pytest.mark.parametrize("expressions", [{"top": "list_max(e)"}, {"e": "[e[2] * 2]"}, {"pair": "[x, x * x]"}])
def test_embeddings_are_read_and_made(expressions):
    rng = np.random.default_rng(0)
    rows = pa.table({"e": rng.random((60, 2)).tolist(), "x": rng.random(60), "y": rng.random(60)})
    assigned = dmlx.as_table(rows).assign(**expressions)
    steps, alone = make_pipeline(dmlx.Derive(expressions), dmlx.DecisionTreeRegressor()), dmlx.DecisionTreeRegressor()
    expected = np.asarray(alone.fit(assigned, "y").predict(assigned))
    assert_array_equal(dmlx.predict(steps.fit(rows, "y"), rows).to_arrow()["prediction"], expected)
    in_folds, plain = (
        dmlx.cross_validate(m, t, "y", cv=2, n_resamples=0) for m, t in [(steps, rows), (alone, assigned)]
    )
    pd.testing.assert_frame_equal(in_folds.scores, plain.scores)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (dmlx.Derive({"hint": "y > 0"}), "reads the target"),
        (dmlx.Derive({"y": "amount"}), "replaces 'y'"),
        (dmlx.Derive({"noise": "random()"}), "one row alone"),
        (dmlx.Derive({"a": "amuont"}), "Did you mean 'amount'"),
        (dmlx.Derive({}, drop=["tgas"]), "Did you mean 'tags'"),
    ],
)
def test_mistakes_are_named(step, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        step.fit(sales(10, 0), "y")


@pytest.mark.parametrize("expression", ["(SELECT 1 FROM 'secret.csv')", "1; COPY (SELECT 1) TO 'made.csv'"])
def test_a_model_file_cannot_reach_files(tmp_path, monkeypatch, expression):
    monkeypatch.chdir(tmp_path)
    step = dmlx.Derive({"a": "1"}).fit(pa.table({"x": [1]}))
    step.expressions = {"a": expression}
    (tmp_path / "model.dmlx").write_bytes(model_bytes(step))
    with pytest.raises(dmlx.DmlxError, match="is damaged"):
        dmlx.load("model.dmlx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.dmlx"]
