import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import calibration, model_selection
from sklearn.frozen import FrozenEstimator

import dmlx


def sample(n_classes, n_rows=400, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(n_rows, 3))
    return X, (X[:, :n_classes] + generator.gumbel(size=(n_rows, n_classes))).argmax(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize(
    ("inner", "n_classes"),
    [
        (dmlx.LinearSVC(), 2),
        (dmlx.LinearSVC(), 3),
        (dmlx.LogisticRegression(C=0.01), 2),
        (dmlx.DecisionTreeClassifier(max_depth=2), 3),
    ],
)
def test_probabilities_equal_scikit_learns(inner, n_classes, method):
    X, y = sample(n_classes)
    options = {"method": method, "cv": model_selection.KFold(3), "ensemble": False}
    ours = dmlx.CalibratedClassifierCV(inner, **options).fit(X, y)
    theirs = calibration.CalibratedClassifierCV(inner, **options).fit(X, y)
    unseen, _ = sample(n_classes, seed=1)
    assert_allclose(ours.predict_proba(unseen), theirs.predict_proba(unseen), atol=1e-4)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_weights_act_as_counts_also_over_many_ranges(method, tune):
    X, y = sample(3)
    model = dmlx.CalibratedClassifierCV(FrozenEstimator(dmlx.LinearSVC().fit(*sample(3, seed=1))), method=method)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    expected = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).predict_proba(X)
    tune(max_local_score_rows=10, score_range_rows=64)
    assert_allclose(model.fit(X, y, weights).predict_proba(X), expected, atol=1e-6)


def test_tiny_weights_do_not_flatten_the_sigmoid():
    X, y = sample(2)
    model = dmlx.CalibratedClassifierCV(dmlx.LinearSVC().fit(*sample(2, seed=1)), cv="prefit")
    expected = model.fit(X, y).predict_proba(X)
    assert_allclose(model.fit(X, y, np.full(len(y), 1e-6)).predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
def test_a_class_of_one_row_gets_a_small_probability(method):
    X, y = sample(2)
    y[0] = 2
    probabilities = dmlx.CalibratedClassifierCV(method=method, cv=2).fit(X, y).predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities[:, 2].mean() < 0.15


def test_a_fitted_model_must_know_the_classes():
    model = dmlx.CalibratedClassifierCV(dmlx.LinearSVC().fit(*sample(2)), cv="prefit")
    with pytest.raises(dmlx.DmlxError, match=r"knows only \[0, 1\]"):
        model.fit(*sample(3))
