"""`TargetEncoder`, against scikit-learn's."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection, preprocessing
from sklearn.pipeline import make_pipeline

import dmlx

pytestmark = pytest.mark.filterwarnings("ignore::dmlx.UnseenCategoryWarning")


def shops(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    shop = rng.integers(0, 150 + seed * 20, n_rows)
    X = pd.DataFrame({"shop": np.where(shop < 9, None, shop.astype(str)), "zone": rng.integers(0, 4, n_rows)})
    return X, 1000 + np.sin(shop) + X["zone"].to_numpy() + rng.normal(size=n_rows)


@pytest.mark.parametrize("smooth", ["auto", 0, 3.5])
@pytest.mark.parametrize("kind", ["continuous", "binary", "multiclass"])
def test_it_equals_scikit_learns(kind, smooth):
    X, amount = shops()
    y = {"continuous": amount, "binary": amount > 1001, "multiclass": np.digitize(amount, [1001, 1002])}[kind]
    cv = model_selection.KFold(4, shuffle=True, random_state=0)
    ours = dmlx.TargetEncoder(smooth=smooth, cv=cv, categorical_features=["zone"])
    theirs = preprocessing.TargetEncoder(smooth=smooth, cv=cv)
    assert_allclose(ours.fit_transform(X, y), theirs.fit_transform(X, y), atol=1e-9)
    assert_allclose(ours.transform(shops(seed=1)[0]), theirs.transform(shops(seed=1)[0]), atol=1e-9)
    assert_allclose(np.concatenate(ours.encodings_), np.concatenate(theirs.encodings_), atol=1e-9)
    assert_allclose(ours.target_mean_, theirs.target_mean_)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    assert ours.target_type_ == kind
    assert list(map(len, ours.categories_)) == list(map(len, theirs.categories_))


def test_no_row_sees_its_own_target_or_its_group():
    X, y = shops()
    groups = np.arange(len(y)) % 30
    for options, changed in (({}, np.arange(len(y)) == 7), ({"groups": groups}, groups == 7)):
        before, after = (dmlx.TargetEncoder().fit_transform(X, t, **options)["shop"] for t in (y, y + 50 * changed))
        assert_allclose(before[changed], after[changed])
        assert not np.allclose(before, after)


def test_whole_weights_equal_repeated_rows():
    X, y = shops()
    weights = np.arange(len(y)) % 3
    repeated = dmlx.TargetEncoder().fit(X.loc[X.index.repeat(weights)], y.repeat(weights))
    assert_allclose(dmlx.TargetEncoder().fit(X, y, weights).transform(X), repeated.transform(X))


def test_both_kinds_of_pipeline_are_cross_fitted():
    rows = pd.DataFrame({"id": np.arange(300).astype(str), "y": np.random.default_rng(0).normal(size=300)})
    steps = make_pipeline(dmlx.TargetEncoder(smooth=1), dmlx.LinearRegression())
    fitted = dmlx.GridSearchCV(steps, {"targetencoder__smooth": [1]}, cv=2).fit(rows, "y").best_estimator_
    assert_allclose(fitted[-1].coef_, steps.fit(rows, "y")[-1].coef_)
    assert steps[-1].coef_[0] < 0  # It would be 2 if each row saw its own target.


@pytest.mark.parametrize("cv", [3, dmlx.KFold(3)], ids=str)
def test_a_pipeline_is_saved_and_exported(cv, tmp_path):
    X, amount = shops()
    encoder = dmlx.TargetEncoder(cv=cv, categorical_features=["zone"])
    steps = make_pipeline(encoder, dmlx.LogisticRegression()).fit(X, np.digitize(amount, [1001, 1002]))
    test, _ = shops(seed=1)
    dmlx.save(steps, tmp_path / "steps.dmlx")
    assert_array_equal(dmlx.load(tmp_path / "steps.dmlx").predict_proba(test), steps.predict_proba(test))
    session = onnxruntime.InferenceSession(dmlx.to_onnx(steps).SerializeToString())
    assert_allclose(session.run(None, dmlx.onnx_inputs(steps, test))[1], steps.predict_proba(test), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "y", "words"),
    [
        ({}, None, "requires y"),
        ({"target_type": "binary"}, np.arange(400) % 3, "has more classes"),
        ({"cv": dmlx.TimeSeriesSplit(3)}, np.arange(400), "test each row once"),
        ({}, np.full(400, np.nan), "is missing"),
    ],
)
def test_bad_input_is_named(options, y, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.TargetEncoder(**options).fit_transform(shops()[0], y)
