"""Weights as counts in every tree model that draws rows, against repeated rows and against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import ensemble as peer
from sklearn.base import clone

import dmlx
from dmlx.sampling.bootstrap import poisson_counts, thinned
from dmlx.sampling.streams import uniforms
from tests.helpers import needs_new_scikit_learn


def clicks(seed):
    """One row for each shop, hour and outcome, and how often each occurred."""
    rng = np.random.default_rng(seed)
    shop, hour = rng.integers(0, 12, 12_000), rng.integers(0, 3, 12_000)
    clicked = rng.random(12_000) < rng.uniform(0.02, 0.3, 12)[shop] + 0.05 * hour
    repeated = pd.DataFrame({"shop": shop.astype(str), "hour": hour, "y": clicked})
    return repeated, repeated.value_counts().rename("n").reset_index()


def imbalanced(n_rows=3000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2 * n_rows, 4))
    y = X[:, 0] + rng.logistic(size=2 * n_rows) > 2.5
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (dmlx.DecisionTreeClassifier(max_depth=3), 1e-9),
        (dmlx.GradientBoostingClassifier(8, max_depth=2, min_samples_leaf=1), 1e-7),
        (dmlx.AdaBoostClassifier(n_estimators=1), 1e-9),
        (dmlx.GradientBoostingClassifier(30, min_samples_leaf=1, subsample=0.5), 0.02),
        (dmlx.RandomForestClassifier(60, max_samples=1.0), 0.02),
        (dmlx.ExtraTreesClassifier(60, max_samples=0.2), 0.04),
        (dmlx.RandomForestClassifier(2000), 0.1),
        (dmlx.BaggingClassifier(max_samples=1.0), 0.03),
        (dmlx.BaggingClassifier(max_samples=0.7, bootstrap=False), 0.03),
    ],
    ids=str,
)
def test_counts_give_the_model_of_the_repeated_rows(model, tolerance, seed):
    repeated, counts = clicks(seed)
    weighted = clone(model).fit(counts, "y", "n").predict_proba(counts)
    few = {"n_estimators": min(model.n_estimators, 60)} if hasattr(model, "n_estimators") else {}
    assert_allclose(weighted, clone(model).set_params(**few).fit(repeated, "y").predict_proba(counts), atol=tolerance)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("RandomForestClassifier", {"class_weight": "balanced"}),
        ("RandomForestClassifier", {"class_weight": "balanced_subsample"}),
        ("RandomForestClassifier", {"class_weight": {True: 20}, "max_samples": 0.1}),
        ("ExtraTreesClassifier", {"class_weight": {True: 20}, "bootstrap": True}),
        ("BaggingClassifier", {}),
    ],
    ids=str,
)
@needs_new_scikit_learn
def test_weights_move_predictions_as_in_scikit_learn(name, params):
    X, y, unseen, _ = imbalanced()
    weights = None if params else np.where(y, 10, 1)
    ours, theirs = (
        getattr(module, name)(n_estimators=25, random_state=0, **params).fit(X, y, sample_weight=weights)
        for module in (dmlx, peer)
    )
    assert ours.predict_proba(unseen)[:, 1].mean() == pytest.approx(theirs.predict_proba(unseen)[:, 1].mean(), abs=0.02)


@pytest.mark.parametrize("heaviest", [1, 8])
def test_balanced_subsample_draws_by_sample_weight_alone(heaviest):
    X, y, unseen, _ = imbalanced()
    weights = np.random.default_rng(0).integers(1, heaviest + 1, len(y)).astype(float)
    params = {"n_estimators": 25, "class_weight": "balanced_subsample", "random_state": 0}
    theirs = peer.RandomForestClassifier(**params).fit(X, y, weights)
    ours = dmlx.RandomForestClassifier(**params).fit(X, y, weights)
    expected = theirs.predict_proba(unseen)[:, 1].mean()
    assert ours.predict_proba(unseen)[:, 1].mean() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("max_samples", [None, 0.5])
@pytest.mark.parametrize("scale", [1e-200, 1 / 3000])
def test_tiny_weights_do_not_starve_the_trees(scale, max_samples):
    X, y, _, _ = imbalanced()
    weights = np.random.default_rng(0).uniform(0.5, 1, len(y))
    forest = dmlx.RandomForestClassifier(3, max_samples=max_samples)
    assert_array_equal(
        clone(forest).fit(X, y, scale * weights).predict_proba(X), forest.fit(X, y, weights).predict_proba(X)
    )
    equally_weighted = clone(forest).fit(X, y, np.full(len(y), scale))
    assert np.mean(equally_weighted.predict(X) == forest.fit(X, y).predict(X)) > 0.99


@pytest.mark.parametrize(
    "model",
    [
        dmlx.DecisionTreeClassifier(min_samples_leaf=50, max_depth=2),
        dmlx.RandomForestClassifier(5, max_depth=2),
        dmlx.GradientBoostingClassifier(3, max_depth=2),
    ],
    ids=str,
)
def test_survey_weights_are_no_evidence_for_a_random_category(model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"noise": rng.integers(0, 300, 9000).astype(str), "y": rng.random(9000) < 0.3})
    assert not any(len(tree.sets) for tree in model.fit(frame, "y", rng.integers(1000, 9000, 9000)).trees_)


def test_a_table_of_two_rows_is_drawn_by_weight():
    forest = dmlx.RandomForestRegressor(3000).fit([[0], [0]], [0.0, 1.0], [9, 1])
    assert forest.predict([[0]])[0] == pytest.approx(0.1, abs=0.015)


def test_out_of_bag_accuracy_with_weights_is_that_of_unseen_rows():
    X, y, unseen, truth = imbalanced()
    weights = np.random.default_rng(0).integers(0, 5, len(y))
    forest = dmlx.RandomForestClassifier(40).fit(X, y, weights)
    assert forest.oob_score_ == pytest.approx(forest.score(unseen, truth), abs=0.02)


@pytest.mark.parametrize("mean", [0.05, 1.0, 30.0])
def test_counts_are_poisson_and_any_range_can_be_drawn_alone(mean):
    means = np.full(50_000, mean, np.float32)
    counts = poisson_counts(5, 0, means)
    shares = np.bincount(counts) / len(counts)
    assert_allclose(shares, stats.poisson.pmf(np.arange(len(shares)), mean), atol=0.006)
    assert_array_equal(poisson_counts(5, 777, means[777:]), counts[777:])


@pytest.mark.parametrize("share", [0.2, 0.9])
@pytest.mark.parametrize("weight", [3, 500])
def test_thinning_keeps_a_binomial_part_of_a_count(weight, share):
    kept = thinned(5, 0, np.full(50_000, float(weight)), share).astype(int)
    shares = np.bincount(kept) / len(kept)
    assert_allclose(shares, stats.binom.pmf(np.arange(len(shares)), weight, share), atol=0.006)
    assert_array_equal(thinned(5, 0, np.ones(99), share), uniforms(5, 0, 99) < share)
