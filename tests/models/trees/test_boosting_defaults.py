"""Without `n_estimators`, boosting chooses its rounds and its settings, and then fits on all the rows."""

from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, metrics
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits

import dmlx
from dmlx.data.dataset import Inputs
from dmlx.models.nesting import holds_out_rows, work_of
from dmlx.models.trees.tree import LEAF, fields_of
from tests.helpers import interrupted, model_bytes
from tests.models.rank.tables import ranking_table

Classifier = dmlx.GradientBoostingClassifier
Regressor = dmlx.GradientBoostingRegressor


def problem(n_rows=300, noise=0.3):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, 4))
    return X, X[:, 0] + X[:, 1] * (X[:, 2] > 0) + noise * random.normal(size=n_rows)


def test_given_rounds_are_run_exactly_with_constant_settings():
    X, y = problem()
    constants = {"learning_rate": 0.1, "max_depth": 6, "min_samples_leaf": 20, "l2_regularization": 0, "subsample": 1}
    spelled_out = Regressor(7, max_features=None, vary_trees=False, **constants).fit(X, y)
    model = Regressor(7).fit(X, y)
    assert model.n_estimators_ == len(model.history_) == 7
    assert_array_equal(model.predict(X), spelled_out.predict(X))


def test_the_chosen_parameters_give_the_same_model_on_all_the_rows():
    X, y = problem()
    model = Regressor().fit(X, y)
    assert_array_equal(Regressor(**model.chosen_params_).fit(X, y).predict(X), model.predict(X))
    assert_allclose([metrics.mean_squared_error(y, stage) for stage in model.staged_predict(X)], model.history_)
    assert len(model.validation_history_) >= model.n_estimators_ == model.chosen_params_["n_estimators"]
    assert model.get_params() == Regressor().get_params()


def test_noise_stops_the_fit_at_once_and_given_parameters_are_kept():
    on_noise, on_signal = (Regressor(learning_rate=0.1).fit(*problem(noise=noise)) for noise in (100, 0.3))
    assert on_noise.n_estimators_ < 15 < on_signal.n_estimators_
    stumps = Regressor(max_depth=1, learning_rate=0.5).fit(*problem())
    assert {tree.n_leaves for tree in stumps.trees_} <= {1, 2}
    assert not {"max_depth", "learning_rate"} & set(stumps.chosen_params_)


def test_a_validation_table_replaces_the_trials():
    X, y = problem(400, noise=1)
    model = Regressor(tol=0).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert model.n_estimators_ == model.validation_history_.argmin() + 1 < len(model.history_)
    assert_allclose(model.validation_history_.min(), metrics.mean_squared_error(y[300:], model.predict(X[300:])))


@pytest.mark.parametrize("role", ["groups", "time"])
def test_trials_hold_out_whole_groups_or_the_latest_rows(role):
    """Each unit has a target of its own, which only the rows of that same unit can predict."""
    random = np.random.default_rng(0)
    unit = random.permutation(400) // 8
    rows = pd.DataFrame({"x": random.normal(size=50)[unit], "y": random.normal(size=50)[unit], "unit": unit})
    inputs = Inputs.of(rows, "y", groups="unit" if role == "groups" else None)
    model = Regressor().fit_inputs(inputs.ordered_in_time("unit", is_feature=False) if role == "time" else inputs)
    unaware = Regressor().fit(rows.drop(columns="unit"), "y")
    assert model.validation_history_.min() > 0.4 > 0.1 > unaware.validation_history_.min()


def test_models_around_it_know_that_it_holds_out_rows():
    model = Regressor(generate_features=False)
    assert all(map(holds_out_rows, [model, dmlx.BaggingRegressor(model), dmlx.PointwiseRanker()]))
    assert not holds_out_rows(Regressor(5, generate_features=False))
    assert work_of(Regressor()).n_kept >= 100


@pytest.mark.parametrize("n_rows", [1, 2, 6, 45])
def test_tiny_tables_one_group_and_single_rows_of_a_class(n_rows):
    X, y = problem(n_rows, noise=0)
    assert metrics.mean_squared_error(y, Regressor().fit(X, y, groups=np.zeros(n_rows)).predict(X)) <= 0.1 * y.var()
    if n_rows > 1:
        labels = np.minimum(np.arange(n_rows), 3)
        assert Classifier().fit(X, labels).predict_proba(X).shape == (n_rows, len(set(labels)))


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_the_defaults_follow_the_scale_of_the_weights_and_of_the_target(loss):
    X, y = problem(100)
    y = np.exp(y)
    weights = np.random.default_rng(1).uniform(0.1, 0.9, 100)
    model = Regressor(loss=loss, subsample=1)
    expected = clone(model).fit(X, y, weights).predict(X)
    assert metrics.r2_score(expected, model.fit(X, y / 2**20, weights / 2**20).predict(X) * 2**20) > 0.99


def test_sparse_columns_give_the_model_of_dense_ones():
    X = sparse.random_array((300, 20), density=0.08, rng=0, format="csr")
    y = X @ np.arange(20.0)
    assert_array_equal(Regressor().fit(X, y).predict(X), Regressor().fit(X.toarray(), y).predict(X))


@pytest.mark.slow
@pytest.mark.parametrize("is_ranker", [False, True])
def test_every_plan_and_a_resumed_fit_give_the_same_bytes(is_ranker, tune):
    tune(max_block_rows=256)
    if is_ranker:
        fit = partial(dmlx.LambdaMART(learning_rate=0.5).fit, ranking_table(600), "relevance", groups="query")
    else:
        fit = partial(Regressor(learning_rate=0.5).fit, *problem(600))
    expected = model_bytes(fit())
    with dask.config.set({"dmlx.plan": "spread", "num_workers": 3}):
        assert model_bytes(fit()) == expected
        assert model_bytes(interrupted(fit, after=15)) == expected


@pytest.mark.slow
def test_many_classes_have_a_lower_loss_than_with_scikit_learn():
    X, y = datasets.load_digits(return_X_y=True)
    models = (Classifier(), HistGradientBoostingClassifier(max_iter=50))
    with threadpool_limits(1):
        ours, theirs = (metrics.log_loss(y[::2], m.fit(X[1::2], y[1::2]).predict_proba(X[::2])) for m in models)
    assert ours < 0.9 * theirs


@pytest.mark.slow
def test_many_rare_classes_do_not_diverge():
    random = np.random.default_rng(0)
    shares = 1 / np.arange(1, 16) ** 1.3
    y = random.choice(15, 3000, p=shares / shares.sum())
    X = random.normal(size=(15, 6))[y] + random.normal(size=(3000, 6))

    def losses(model):
        stages = model.fit(X[:750], y[:750]).staged_predict_proba(X[750:])
        return [-np.log(chances[np.arange(2250), y[750:]]).mean() for chances in stages]

    chosen, given, unregularised = map(losses, [Classifier(), Classifier(100), Classifier(100, l2_regularization=0)])
    assert chosen[-1] < 1.02 * min(chosen + given)
    assert given[-1] < given[0] < unregularised[-1]


def test_varied_trees_with_missing_values_cut_only_between_bins():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((400, 2)) < 0.3, np.nan, rng.integers(0, 4, (400, 2)))
    model = dmlx.GradientBoostingRegressor(60, vary_trees=True, min_samples_leaf=2)
    model.fit(X, 3 * np.isnan(X[:, 1]) + rng.normal(size=400))
    kinds, features, cuts, _ = fields_of(np.concatenate([tree.nodes for tree in model.trees_]))
    assert (cuts[kinds != LEAF] < model._binner.layout.n_bins[features[kinds != LEAF]]).all()
