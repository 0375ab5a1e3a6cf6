"""Successive halving, against scikit-learn's schedule, and the default search spaces."""

import numpy as np
import pytest
from sklearn import dummy, model_selection
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.pipeline import make_pipeline

import dmlx
from dmlx import names
from dmlx.evaluation.candidates import with_params
from dmlx.evaluation.scorer import is_scorable
from dmlx.evaluation.search_spaces import default_grid, default_space

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 2))
Y = X[:, 0] + RNG.normal(size=600) / 10
ALPHAS = [3.0, 2.0, 1.0, 0.7, 0.5, 0.0, 0.3, 4.0, 5.0, 6.0]
QUICK = {"cv": 2, "n_resamples": 0}
SCHEDULE = ["n_resources_", "n_candidates_", "n_remaining_candidates_", "n_iterations_", "n_required_iterations_"]


@pytest.mark.parametrize(
    "options",
    [{}, {"factor": 4, "min_resources": "smallest"}, {"min_resources": 150, "aggressive_elimination": True}],
)
def test_the_rounds_are_scikit_learns(options):
    ours = dmlx.HalvingGridSearchCV(dmlx.LinearRegression(), {"alpha": ALPHAS}, **QUICK, **options).fit(X, Y)
    theirs = model_selection.HalvingGridSearchCV(dummy.DummyRegressor(), {"constant": ALPHAS}, cv=2, **options)
    theirs.fit(X, Y)
    assert [getattr(ours, name) for name in SCHEDULE] == [getattr(theirs, name) for name in SCHEDULE]
    assert ours.cv_results_["iter"].tolist() == theirs.cv_results_["iter"].tolist()
    assert ours.best_params_ == {"alpha": 0.0}
    assert ours.summary["iter"].is_monotonic_decreasing


def test_the_last_round_scores_as_a_plain_search_does():
    halving = dmlx.HalvingGridSearchCV(dmlx.LinearRegression(), {"alpha": ALPHAS[:3]}, scoring="rmse", **QUICK)
    plain = dmlx.GridSearchCV(dmlx.LinearRegression(), {"alpha": ALPHAS[:3]}, scoring="rmse", **QUICK)
    assert halving.fit(X, Y).best_score_ == pytest.approx(plain.fit(X, Y).best_score_)
    assert halving.cv_results_["mean_test_score"][0] != pytest.approx(plain.cv_results_["mean_test_score"][0])


def test_only_the_last_round_has_intervals():
    summary = dmlx.HalvingGridSearchCV(dmlx.LinearRegression(), {"alpha": ALPHAS[:3]}, cv=2).fit(X, Y).summary
    assert (summary["low"] < summary["r2"]).tolist() == [True, False, False, False]


def test_a_parameter_can_be_the_resource():
    depths = {"min_samples_leaf": [1, 100, 200]}
    search = dmlx.HalvingRandomSearchCV(dmlx.DecisionTreeRegressor(), depths, resource="max_depth", **QUICK)
    search.set_params(max_resources=6, min_resources=2).fit(X, Y)
    assert (search.n_resources_, search.best_params_) == ([2, 6], {"min_samples_leaf": 1, "max_depth": 6})
    assert search.best_estimator_.max_depth == 6


def test_a_round_of_too_few_rows_drops_no_candidate():
    search = dmlx.HalvingGridSearchCV(dmlx.KNeighborsRegressor(), {"n_neighbors": [250, 150, 200]}, **QUICK)
    with pytest.warns(match="3 of 6 candidates failed"):
        assert search.fit(X, Y).best_params_ == {"n_neighbors": 150}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resource": "max_iter"}, "needs a number"),
        ({"resource": "alpha", "max_resources": 9}, "cannot be searched"),
        ({"resource": "trees", "max_resources": 9}, "does not have"),
        ({"max_resources": 601}, "has 600 rows"),
        ({"min_resources": 601}, "cannot be above"),
        ({"min_resources": "exhaust"}, "both"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.HalvingRandomSearchCV(dmlx.LinearRegression(), **options).fit(X, Y)


def test_every_model_has_a_valid_default_space():
    holds_models = {"estimator", "estimators", "regressor", "effort", "expressions"}
    kinds = [
        kind
        for kind in map(names.resolve, set(names.ESTIMATORS) - {"NearestNeighbors"})
        if holds_models.isdisjoint(kind._rules)
    ]
    for model in [*filter(is_scorable, (kind() for kind in kinds)), dmlx.BaggingRegressor(), dmlx.AdaBoostRegressor()]:
        assert 2 <= np.prod([len(values) for values in default_grid(model).values()]) <= 30
        for name, values in default_space(model).items():
            for value in values:
                with_params(model, {name: value}).check_params()


def test_a_default_space_reaches_inner_models_and_spares_given_parameters():
    tree = make_pipeline(dmlx.SimpleImputer(), dmlx.DecisionTreeRegressor(min_samples_leaf=5))
    vote = dmlx.VotingRegressor([("tree", tree), ("linear", dmlx.LinearRegression())])
    assert set(default_space(vote)) == {"tree__decisiontreeregressor__max_depth", "linear__alpha"}
    assert list(dmlx.GridSearchCV(tree, **QUICK).fit(X, Y).best_params_) == ["decisiontreeregressor__max_depth"]
    assert len(dmlx.RandomizedSearchCV(vote, n_iter=2, **QUICK).fit(X, Y).summary) == 2


@pytest.mark.parametrize("search", [dmlx.HalvingGridSearchCV, dmlx.HalvingRandomSearchCV])
def test_a_default_space_leaves_out_the_resource(search):
    X = np.arange(40.0)[:, None]
    fitted = search(dmlx.AdaBoostRegressor(), resource="n_estimators", max_resources=3, cv=2).fit(X, X[:, 0])
    assert fitted.n_candidates_ == [4, 2]
    assert fitted.best_params_["n_estimators"] == 3
