import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, metrics, model_selection
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

import dmlx

GAINS = {"true_positive": 9, "false_positive": -2, "false_negative": -1}
FOLDS = model_selection.KFold(3)


def gain(y_true, y_pred, sample_weight=None):
    return np.average(np.where(y_pred, np.where(y_true, 9, -2), np.where(y_true, -1, 0)), weights=sample_weight)


def sample(n_rows=300, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(n_rows, 3))
    return X, X[:, 0] + X[:, 1] + generator.logistic(size=n_rows) > 2


@pytest.mark.parametrize("pos_label", [None, "a"])
@pytest.mark.parametrize(("method", "threshold"), [("auto", 0.2), ("decision_function", -1.0), ("auto", "auto")])
def test_a_fixed_threshold_decides_as_in_scikit_learn(method, threshold, pos_label):
    X, y = sample()
    y = np.where(y, "b", "a")
    options = {"threshold": threshold, "pos_label": pos_label, "response_method": method}
    model = dmlx.FixedThresholdClassifier(dmlx.LogisticRegression(), **options).fit(X, y)
    expected = (
        model_selection.FixedThresholdClassifier(FrozenEstimator(model.estimator_), **options).fit(X, y).predict(X)
    )
    assert_array_equal(model.predict(X), expected)
    assert_array_equal(dmlx.predict(model, X).to_pandas()["prediction"], expected)
    assert_array_equal(
        dmlx.evaluate(model, X, y, n_resamples=0).confusion_matrix, metrics.confusion_matrix(y, expected)
    )


def test_a_fitted_model_needs_no_second_fit(tmp_path):
    X, y = sample()
    inner = dmlx.LinearSVC().fit(X, y)
    frozen = dmlx.FixedThresholdClassifier(FrozenEstimator(inner), threshold=-0.5).fit(X[:5], y[:5])
    for model in (dmlx.FixedThresholdClassifier(inner, threshold=-0.5), frozen):
        dmlx.save(model, tmp_path / "model.dmlx", overwrite=True)
        for copy in (model, dmlx.load(tmp_path / "model.dmlx")):
            assert_array_equal(copy.predict(X), inner.decision_function(X) >= -0.5)


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted_in_ranges", [False, True])
@pytest.mark.parametrize(
    ("scoring", "function"),
    [(GAINS, gain), ("f1", metrics.f1_score), ("mcc", metrics.matthews_corrcoef), ("accuracy", metrics.accuracy_score)],
)
def test_the_tuned_threshold_is_the_best_of_all(scoring, function, is_sorted_in_ranges, tune):
    X, y = sample(100)
    weights = np.random.default_rng(1).integers(0, 4, len(y)) / 2
    inner = dmlx.LogisticRegression().fit(*sample(seed=2))
    if is_sorted_in_ranges:
        tune(max_local_score_rows=10, score_range_rows=8)
    model = dmlx.TunedThresholdClassifierCV(inner, scoring=scoring, cv="prefit").fit(X, y, weights)
    scores = inner.predict_proba(X)[:, 1]
    best = max(function(y, scores >= threshold, sample_weight=weights) for threshold in [*scores, 2])
    assert_allclose([model.best_score_, function(y, model.predict(X), sample_weight=weights)], best)
    assert_allclose(model.default_score_, function(y, inner.predict(X), sample_weight=weights))
    assert_allclose(model.flagged_share_, np.average(model.predict(X), weights=weights))


def test_the_score_is_that_of_out_of_fold_predictions():
    X, y = sample()
    inner = dmlx.DecisionTreeClassifier(max_depth=4)
    model = dmlx.TunedThresholdClassifierCV(inner, scoring=GAINS, cv=FOLDS).fit(X, y)
    scores = model_selection.cross_val_predict(inner, X, y, cv=FOLDS, method="predict_proba")[:, 1]
    assert_allclose(model.best_score_, max(gain(y, scores >= threshold) for threshold in scores))
    assert_allclose(model.best_score_, gain(y, scores >= model.best_threshold_))


@pytest.mark.slow
@pytest.mark.parametrize(
    "scoring", ["balanced_accuracy", metrics.make_scorer(gain), metrics.make_scorer(lambda y, guess: gain(y, guess))]
)
def test_a_grid_of_thresholds_scores_as_in_scikit_learn(scoring):
    X, y = sample()
    inner = linear_model.LogisticRegression().fit(*sample(seed=2))
    options = {"scoring": scoring, "thresholds": 20, "cv": "prefit", "refit": False, "store_cv_results": True}
    ours = dmlx.TunedThresholdClassifierCV(inner, **options).fit(X, y)
    theirs = model_selection.TunedThresholdClassifierCV(inner, **options).fit(X, y)
    assert_allclose(ours.cv_results_["scores"], theirs.cv_results_["scores"])
    assert_allclose([ours.best_threshold_, ours.best_score_], [theirs.best_threshold_, theirs.best_score_])


@pytest.mark.parametrize(("gains", "threshold"), [((1, -1e6), np.inf), ((1e6, -1), -np.inf)])
def test_it_can_be_best_to_flag_no_row_or_every_row(gains, threshold):
    X, y = sample()
    inner = dmlx.DecisionTreeClassifier(max_depth=1).fit(X, y)
    scoring = dict(zip(["true_positive", "false_positive"], gains, strict=True))
    model = dmlx.TunedThresholdClassifierCV(inner, scoring=scoring, cv="prefit").fit(X, y)
    assert model.best_threshold_ == threshold
    assert (model.predict(X) == (threshold < 0)).all()


@pytest.mark.parametrize("cv", [3, 0.4])
def test_groups_stay_whole(cv):
    """Each row has copies in its group, so a deep tree would be perfect on held-out rows of groups that it saw."""
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({"x": generator.normal(size=100), "y": generator.random(100) < 0.5, "id": range(100)})
    model = dmlx.TunedThresholdClassifierCV(dmlx.DecisionTreeClassifier(), cv=cv)
    assert model.fit(pd.concat([rows] * 6), "y", groups="id").best_score_ < 0.7


@pytest.mark.slow
def test_wrappers_nest_around_searches_and_pipelines():
    X, y = sample()
    pipeline = make_pipeline(dmlx.StandardScaler(), dmlx.LinearSVC())
    search = dmlx.GridSearchCV(pipeline, {"linearsvc__C": [0.1, 1]}, cv=2, n_resamples=0)
    model = dmlx.TunedThresholdClassifierCV(dmlx.CalibratedClassifierCV(search, cv=2), scoring=GAINS, cv=2).fit(X, y)
    assert 0.03 < model.best_threshold_ < 0.4
    assert_array_equal(model.predict(X), model.predict_proba(X)[:, 1] >= model.best_threshold_)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scoring": "roc_auc"}, "a metric of the predicted classes"),
        ({"scoring": {"true_positive": 5, "false_positive": 1}}, "Write a cost as a negative gain"),
        ({"scoring": {"tp": 5}}, "true_positive"),
        ({"refit": False}, "refit=False needs"),
        ({"cv": "prefit"}, "need a fitted estimator"),
        ({"pos_label": "x"}, "pos_label is 'x'"),
        ({"response_method": "predict_proba"}, "LinearSVC lacks"),
    ],
)
def test_bad_parameters_are_named(options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.TunedThresholdClassifierCV(dmlx.LinearSVC(), **options).fit(*sample())


def test_a_threshold_needs_two_classes_and_must_suit_the_scores():
    X, y = sample()
    with pytest.raises(dmlx.DmlxError, match="two classes, not 3"):
        dmlx.FixedThresholdClassifier(dmlx.LinearSVC()).fit(X, np.arange(len(y)) % 3)
    with pytest.raises(dmlx.DmlxError, match="from 0 to 1, not 30"):
        dmlx.FixedThresholdClassifier(dmlx.LogisticRegression(), threshold=30).fit(X, y)


def test_explanations_are_those_of_the_inner_model():
    X, y = sample()
    model = dmlx.FixedThresholdClassifier(dmlx.CalibratedClassifierCV(cv=2)).fit(X, y)
    total = dmlx.explain(model, X).to_pandas().sum(axis=1)
    assert_allclose(total, model.estimator_.estimator_.decision_function(X))
