import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import impute, preprocessing

import dmlx
from tests.helpers import FEATURES, mixed_table

ROWS = mixed_table(800).select([*FEATURES, "label"])
TRANSFORMERS = [dmlx.OneHotEncoder, dmlx.SimpleImputer, dmlx.StandardScaler]


def with_gaps():
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.standard_normal(301), rng.integers(0, 5, 301), np.full(301, 0.1), rng.random(301)])
    values[:, :3][rng.random((301, 3)) < 0.2] = np.nan
    return values


@pytest.mark.parametrize("options", [{}, {"with_mean": False}, {"with_std": False}])
def test_scaler_matches_scikit_learn(options):
    X, weights = with_gaps(), np.random.default_rng(1).integers(0, 3, 301)
    ours, theirs = (
        kind(**options).fit(X, None, weights) for kind in (dmlx.StandardScaler, preprocessing.StandardScaler)
    )
    assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-12)
    assert_allclose(ours.mean_, theirs.mean_)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "median"},
        {"strategy": "most_frequent"},
        {"strategy": "constant"},
        {"strategy": "constant", "fill_value": -1},
    ],
)
def test_imputer_matches_scikit_learn(options):
    X = with_gaps()
    ours, theirs = dmlx.SimpleImputer(**options).fit(X), impute.SimpleImputer(**options).fit(X)
    assert_allclose(ours.transform(X), theirs.transform(X))
    assert_allclose(ours.statistics_, theirs.statistics_.astype(float))


@pytest.mark.parametrize("drop", [None, "first", "if_binary"])
def test_encoder_matches_scikit_learn(drop):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.choice(list("zxy"), 50), "b": rng.integers(7, 9, 50)})
    ours = dmlx.OneHotEncoder(drop=drop, categorical_features=["b"]).fit(frame)
    theirs = preprocessing.OneHotEncoder(drop=drop, sparse_output=False).fit(frame)
    assert_array_equal(ours.transform(frame), theirs.transform(frame))
    assert [name.replace("=", "_") for name in ours.transform(frame)] == list(theirs.get_feature_names_out())
    assert list(ours.get_feature_names_out()) == list(ours.transform(frame))
    assert list(map(list, ours.categories_)) == list(map(list, theirs.categories_))


def test_unseen_and_missing_levels():
    train, test = pd.DataFrame({"a": ["x", "y", None]}), pd.DataFrame({"a": [None, "y", "new"]})
    assert dmlx.OneHotEncoder().fit(train).transform(test).to_numpy().tolist() == [[0, 0], [0, 1], [0, 0]]
    strict = dmlx.OneHotEncoder(handle_unknown="error").fit(train)
    assert len(strict.transform(train)) == 3
    with pytest.raises(dmlx.DmlxError, match="'a' holds 'new'"):
        strict.transform(test)


@given(st.lists(st.tuples(st.floats(-1e300, 1e300), st.integers(0, 3)), min_size=1).filter(lambda rows: rows[0][1]))
def test_the_weighted_median_is_that_of_repeated_rows(rows):
    values, weights = map(np.array, zip(*rows, strict=True))
    result = dmlx.SimpleImputer(strategy="median").fit(values[:, None], sample_weight=weights).statistics_[0]
    assert result == pytest.approx(np.median(np.repeat(values, weights)), rel=1e-15, abs=1e-300)


@pytest.mark.parametrize("n_rows", [140_000, 140_001])
def test_the_median_of_many_values_is_exact(n_rows, cluster):
    rng = np.random.default_rng(0)
    columns = {"wide": rng.standard_cauchy(n_rows), "tight": 1e9 + 1e-2 * rng.random(n_rows)}
    columns["tight"][:20_000] = rng.standard_normal(20_000) * 10.0 ** rng.integers(-200, 200, 20_000)
    result = dmlx.SimpleImputer(strategy="median").fit(pa.table(columns)).statistics_
    assert_array_equal(result, [np.median(values) for values in columns.values()])


def test_imputer_fills_every_kind_of_column():
    noon, big = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC), 2**60 + 1
    rows = pa.table(
        {
            "text": ["b", "a", "b", None],
            "when": [noon - datetime.timedelta(1), noon, noon + datetime.timedelta(1), None],
            "id": [big - 1, big, big + 1, None],
            "code": [1, 5, 5, None],
            "void": pa.nulls(4),
            "whole": [1, 2, 3, 4],
        }
    )
    imputer = dmlx.SimpleImputer(strategy="median", add_indicator=True, categorical_features=["code"])
    last = imputer.fit_transform(rows).to_pylist()[-1]
    flags = {f"{name} is missing": True for name in rows.column_names[:-1]}
    assert last == {"text": "b", "when": noon, "id": big, "code": 5, "void": 0, "whole": 4} | flags
    assert dmlx.SimpleImputer().fit_transform(rows)["when"][3].as_py() == noon
    named = dmlx.SimpleImputer(strategy="constant", fill_value="?").fit_transform(rows).to_pylist()[-1]
    assert (named["text"], named["code"]) == ("?", 0)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_roles_pass_through_and_are_not_needed_later(kind):
    fitted = kind(passthrough=["size", "colour"]).fit(ROWS, "label")
    passed = ["size", "colour", "label"]
    assert fitted.transform(ROWS).select(passed).equals(ROWS.select(passed))
    assert fitted.transform(ROWS.drop_columns(passed)).equals(fitted.transform(ROWS).drop_columns(passed))
    with pytest.raises(dmlx.DmlxError, match="'age'"):
        fitted.transform(ROWS.drop_columns("age"))


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_the_output_is_of_the_inputs_kind(kind):
    fitted, frame = kind().fit(ROWS, "label"), ROWS.to_pandas().set_axis(range(800, 0, -1))
    lazy = fitted.transform(dmlx.as_table(ROWS))
    assert isinstance(lazy, dmlx.Table)
    assert lazy.to_arrow().equals(fitted.transform(ROWS))
    assert fitted.transform(frame).index.equals(frame.index)
    assert list(fitted.transform(frame)) == lazy.columns
    assert isinstance(kind().fit_transform(with_gaps()), np.ndarray)


def test_columns_that_are_left_alone_are_not_read():
    table = dmlx.as_table(ROWS).assign(broken="CAST(label AS INTEGER)::VARCHAR")
    assert dmlx.StandardScaler().fit(table).transform(table).select("age").to_pandas()["age"].std(
        ddof=0
    ) == pytest.approx(1)


@pytest.mark.parametrize(
    ("transformer", "columns", "words"),
    [
        (dmlx.StandardScaler(), {"x": [1.0, np.inf]}, "'x' holds infinity"),
        (dmlx.SimpleImputer(), {"x": [1.0, np.inf]}, "'x' holds infinity"),
        (dmlx.StandardScaler(passthrough=["wieght"]), {"x": [1], "weight": [1]}, "Did you mean 'weight'"),
        (dmlx.OneHotEncoder(), {"id": list(map(str, range(5001)))}, "'id' alone has 5,001"),
        (dmlx.OneHotEncoder(), {"a": ["b"], "a=b": [1]}, "second column called 'a=b'"),
        (dmlx.SimpleImputer(fill_value=1), {"x": [1]}, "needs strategy='constant'"),
        (dmlx.SimpleImputer(strategy="constant", fill_value="?"), {"x": [1]}, "no feature holds text"),
    ],
)
def test_bad_input_is_named(transformer, columns, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        transformer.fit_transform(pa.table(columns))
