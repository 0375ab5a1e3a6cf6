"""Voting and stacking, against scikit-learn's ensembles of the same dmlx members."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble, model_selection
from sklearn.base import clone
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx.pipeline.estimators import spec_of
from dmlx.pipeline.preparation import prepare

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 3))
AMOUNTS = X[:, 0] + np.abs(X[:, 1]) + RNG.normal(size=240) / 2
LABELS = {2: np.digitize(AMOUNTS, [0.8]), 3: np.digitize(AMOUNTS, [0.3, 1.3])}
CLASSIFIERS = [("linear", dmlx.LogisticRegression()), ("tree", dmlx.DecisionTreeClassifier(max_depth=3))]
REGRESSORS = [("linear", dmlx.LinearRegression()), ("tree", dmlx.DecisionTreeRegressor(max_depth=3))]
FOLDS = model_selection.KFold(3)


@pytest.mark.parametrize("options", [{"voting": "hard"}, {"voting": "soft", "flatten_transform": False}])
def test_a_vote_is_scikit_learns(options):
    members = [*CLASSIFIERS, ("unused", "drop"), ("bayes", GaussianNB())]
    ours, theirs = (
        module.VotingClassifier(members, weights=[2, 1, 9, 1.5], **options).fit(X, LABELS[3])
        for module in (dmlx, ensemble)
    )
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_allclose(ours.transform(X), theirs.transform(X))
    assert hasattr(ours, "predict_proba") == hasattr(theirs, "predict_proba")
    assert list(ours.named_estimators_) == ["linear", "tree", "bayes"]


def test_an_average_is_scikit_learns():
    ours, theirs = (module.VotingRegressor(REGRESSORS, weights=[3, 1]).fit(X, AMOUNTS) for module in (dmlx, ensemble))
    assert_allclose(ours.predict(X), theirs.predict(X))
    assert_allclose(ours.feature_importances_, ours.named_estimators_.tree.feature_importances_)


@pytest.mark.parametrize(("n_classes", "method"), [(2, "auto"), (3, "auto"), (3, "predict"), (2, "decision_function")])
def test_a_stack_of_classifiers_is_scikit_learns(n_classes, method):
    members = [("svm", dmlx.LinearSVC()), *CLASSIFIERS[: 1 if method == "decision_function" else 2]]
    ours, theirs = (
        module.StackingClassifier(members, dmlx.LogisticRegression(), cv=FOLDS, stack_method=method)
        for module in (dmlx, ensemble)
    )
    assert ours.fit(X, LABELS[n_classes]).stack_method_ == theirs.fit(X, LABELS[n_classes]).stack_method_
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-5)


@pytest.mark.parametrize("cv", [FOLDS, "prefit"])
def test_a_stack_of_regressors_is_scikit_learns(cv):
    members = [(name, clone(member).fit(X[:80], AMOUNTS[:80])) for name, member in REGRESSORS]
    ours, theirs = (
        module.StackingRegressor(members, dmlx.LinearRegression(alpha=0.1), cv=cv, passthrough=True).fit(X, AMOUNTS)
        for module in (dmlx, ensemble)
    )
    assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-8)


def test_a_stack_does_not_trust_a_member_that_only_remembers_groups():
    groups = np.repeat(np.arange(60), 4)
    rows = pd.DataFrame({"mark": RNG.normal(size=60)[groups], "y": RNG.normal(size=60)[groups], "group": groups})
    stack = dmlx.StackingRegressor([("tree", dmlx.DecisionTreeRegressor())], cv=3)
    assert stack.fit(rows.drop(columns="group"), "y").final_estimator_.coef_[0] > 0.8
    assert abs(stack.fit(rows, "y", groups="group").final_estimator_.coef_[0]) < 0.4


def test_a_stack_in_time_learns_only_from_later_rows_and_hides_the_time():
    rows = pd.DataFrame({"x": X[:, 0], "tree": X[:, 1], "when": RNG.permutation(240), "y": AMOUNTS})
    folds = dmlx.TimeSeriesSplit(2, column="when", as_feature=False)
    stack = dmlx.StackingRegressor(REGRESSORS[1:], dmlx.LinearRegression(), cv=folds).fit(rows, "y")
    held_out = dmlx.cross_validate(REGRESSORS[1][1], rows, "y", cv=folds, n_resamples=0).predictions
    assert stack.input_columns == ["x", "tree"]
    assert_allclose(stack.final_estimator_.coef_[0], np.polyfit(held_out["prediction"], held_out["y"], 1)[0])


def test_a_class_that_some_folds_lack_is_still_predicted():
    labels = np.where(np.arange(240) == 7, 5, LABELS[2])
    stack = dmlx.StackingClassifier([("svm", dmlx.LinearSVC()), *CLASSIFIERS], cv=3).fit(X, labels)
    assert_allclose(stack.predict_proba(X).sum(axis=1), 1)
    assert stack.classes_.tolist() == [0, 1, 5]


def test_nested_parameters_can_be_set_and_searched():
    scaled = make_pipeline(dmlx.StandardScaler(), dmlx.LinearRegression())
    vote = clone(dmlx.VotingRegressor([*REGRESSORS, ("scaled", scaled)]))
    vote.set_params(linear="drop", tree=dmlx.DecisionTreeRegressor(), tree__max_depth=1)
    assert (vote.get_params()["linear"], vote.get_params()["tree__max_depth"]) == ("drop", 1)
    search = dmlx.GridSearchCV(vote, {"scaled__linearregression__alpha": [1e3, 0.0]}, cv=2, n_resamples=0)
    assert search.fit(X, AMOUNTS).best_params_ == {"scaled__linearregression__alpha": 0.0}


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (dmlx.VotingClassifier(REGRESSORS), "'linear' must be a classifier"),
        (dmlx.VotingClassifier(CLASSIFIERS * 2), "unique"),
        (dmlx.VotingClassifier([("a", "drop")]), "Every member"),
        (dmlx.VotingClassifier(CLASSIFIERS, weights=[1]), "weights has 1 entries"),
        (dmlx.VotingClassifier(CLASSIFIERS, weights=[0, 0]), "above 0"),
        (dmlx.VotingClassifier([("svm", dmlx.LinearSVC())], voting="soft"), "'svm' does not give"),
        (dmlx.StackingClassifier(CLASSIFIERS, stack_method="decision_function"), "'tree' has no decision_function"),
        (dmlx.StackingClassifier(CLASSIFIERS, cv=dmlx.RepeatedKFold(2, 2)), "more than once"),
        (dmlx.StackingClassifier(CLASSIFIERS, cv="prefit"), "needs fitted"),
    ],
)
def test_mistakes_are_named(model, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        model.fit(X, LABELS[2])


def test_onnx_refuses_them_by_name():
    with pytest.raises(dmlx.DmlxError, match="VotingRegressor cannot be exported"):
        dmlx.onnx_inputs(dmlx.VotingRegressor(REGRESSORS).fit(X, AMOUNTS), X)


def test_a_pipeline_file_names_the_members(tmp_path):
    pd.DataFrame({"x": X[:, 0], "y": AMOUNTS}).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "pipeline.yaml").write_text(
        "seed: 3\ndata: {path: rows.parquet, target: y}\nmodels:\n  stack:\n    type: StackingRegressor\n"
        "    estimators: {linear: {type: LinearRegression}, tree: {type: DecisionTreeRegressor, max_depth: 2}}\n"
    )
    stack = prepare(tmp_path / "pipeline.yaml").models["stack"].given
    assert (stack.get_params()["tree__max_depth"], stack.get_params()["tree__random_state"]) == (2, 3)
    assert spec_of(stack)["estimators"]["tree"]["max_depth"] == 2
