"""Seeded searches for a broken constraint in boosting, and its losses for amounts, against scikit-learn."""

from itertools import combinations

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor

import dmlx
from dmlx import GradientBoostingClassifier as Classifier
from dmlx import GradientBoostingRegressor as Regressor
from tests.helpers import model_bytes

LOSSES = ["squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie", "log_loss"]
DIRECTIONS = {"up": 1, "down": -1, "day": 1}


def table(rng, n_rows):
    """Return columns with gaps, and a signal that goes against every constraint in places."""
    up, down, free = rng.normal(size=(3, n_rows))
    days = rng.integers(0, 60, n_rows)
    kind, shop = rng.integers(0, 20, (2, n_rows))
    signal = up + np.sin(4 * up) * (1 + free) - down * (kind % 3 - 0.5) + (days % 7 < 2) + days / 60
    signal += rng.normal(size=(20, 20))[kind, shop]
    is_missing = rng.random((2, n_rows)) < 0.15
    columns = {
        "up": np.where(is_missing[0], np.nan, up),
        "down": np.where(is_missing[1], np.nan, down.round(1)),
        "free": free,
        "day": np.datetime64("2024-01-01") + days,
        "kind": kind.astype(str),
        "shop": shop.astype(str),
    }
    return pd.DataFrame(columns), signal + 2 * is_missing[0] + rng.normal(size=n_rows)


def random_fit(seed, **constraints):
    """Return a model with random settings and its training rows."""
    rng = np.random.default_rng(seed)
    loss = LOSSES[seed % len(LOSSES)]
    X, signal = table(rng, int(rng.choice([300, 3000])))
    choices = {
        "max_leaf_nodes": [None, 9, 40],
        "max_depth": [4, 9],
        "min_samples_leaf": [1, 10],
        "l2_regularization": [0.0, 5.0],
        "subsample": [1.0, 0.6],
        "max_features": [None, 0.5],
        "max_features_per_tree": [None, 0.7],
        "vary_trees": [False, True],
        "n_estimators": [12, 12, None],
    }
    params = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    model = (Classifier if loss == "log_loss" else Regressor)(loss=loss, learning_rate=0.5, **params, **constraints)
    y = signal > 1 if loss == "log_loss" else np.exp(signal / 2)
    return model.fit(X, y, rng.exponential(size=len(X)) if rng.random() < 0.5 else None), X


def raw_scores(model, X):
    if isinstance(model, Classifier):
        return model.decision_function(X)
    return np.log(model.predict(X)) if model.loss in ("poisson", "gamma", "tweedie") else model.predict(X)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_no_monotonic_constraint_is_broken(seed):
    model, X = random_fit(seed, monotonic_cst=DIRECTIONS)
    total_change = 0
    for name, direction in DIRECTIONS.items():
        values = np.unique(X[name].dropna())
        values = values[:: max(1, len(values) // 150)]
        grid = X.iloc[np.repeat(np.arange(60), len(values))].assign(**{name: np.tile(values, 60)})
        predictions = model.predict_proba(grid)[:, 1] if isinstance(model, Classifier) else model.predict(grid)
        changes = direction * np.diff(predictions.reshape(60, -1))
        assert changes.min() >= 0
        total_change += changes.sum()
    assert total_change > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_columns_of_different_groups_never_interact(seed):
    groups = [{"up", "kind"}, ["kind", "down"], ("day",)] if seed % 3 else "no_interactions"
    allowed = [*map(set, groups), {"free", "shop"}] if seed % 3 else []
    model, X = random_fit(seed, interaction_cst=groups, monotonic_cst={"up": seed % 2})
    rows, others = X[:150], X[150:300].reset_index(drop=True)
    for pair in combinations(X, 2):
        if not any(group.issuperset(pair) for group in allowed):
            swapped = pd.concat([rows.assign(**others[list(names)]) for names in ((), pair[:1], pair[1:], pair)])
            neither, first, second, both = raw_scores(model, swapped).reshape(4, -1)
            assert_allclose(both - first, second - neither, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "constraints",
    [{"monotonic_cst": [1, -1, 0]}, {"interaction_cst": "pairwise"}, {"interaction_cst": [{0, 1}]}, {"loss": "gamma"}],
)
def test_fits_are_close_to_scikit_learns(constraints):
    rng = np.random.default_rng(0)
    X = rng.integers(-10, 10, (2000, 3)) / 5
    y = np.exp((X[:, 0] + np.sin(4 * X[:, 0]) - X[:, 1] * X[:, 2] + X.prod(axis=1) + rng.normal(size=2000)) / 6)
    params = {"max_depth": 4, "max_leaf_nodes": None, **constraints}
    ours = Regressor(30, **params).fit(X, y).predict(X)
    theirs = HistGradientBoostingRegressor(max_iter=30, **params).fit(X, y).predict(X)
    assert np.std(ours - theirs) < 0.05 * np.std(theirs)


@pytest.mark.slow
def test_a_constrained_fit_is_the_same_on_spread_rows_and_after_loading(tmp_path, tune):
    X, y = table(np.random.default_rng(0), 2000)
    model = Regressor(5, monotonic_cst=DIRECTIONS, interaction_cst=[{"up", "down", "kind"}], offset="free")
    dmlx.save(model.fit(X, y), tmp_path / "model.dmlx")
    expected = model_bytes(model)
    assert_array_equal(dmlx.load(tmp_path / "model.dmlx").predict(X), model.predict(X))
    tune(max_small_level_seconds=0)
    with dask.config.set({"dmlx.plan": "spread"}):
        assert model_bytes(model.fit(X, y)) == expected


@pytest.mark.slow
def test_an_exposure_as_offset_equals_a_rate_with_weights():
    rng = np.random.default_rng(0)
    x, years = rng.integers(0, 8, 1000), rng.uniform(0.1, 2, 1000)
    totals = rng.gamma(rng.poisson(years * (1 + x) / 4), 10)
    model = Regressor(60, loss="tweedie", power=1.3, learning_rate=0.5, offset="log_years")
    rates = model.fit({"x": x, "log_years": np.log(years)}, totals).predict({"x": range(8), "log_years": [0.0] * 8})
    assert_allclose(rates, np.bincount(x, totals / years**0.3) / np.bincount(x, years**0.7), rtol=1e-6)
    *_, last = model.staged_predict({"x": range(8), "log_years": [1.0] * 8})
    assert_allclose(last, np.e * rates)


@pytest.mark.slow
def test_a_classifier_starts_from_its_offset_in_trial_fits_too():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"noise": rng.normal(size=4000), "known": rng.normal(-2, 3, 4000)})
    model = Classifier(offset="known").fit(X, rng.random(4000) < expit(X["known"] + 1))
    assert abs(model.baseline_[0] - 1) < 0.15
    assert model.validation_history_[0] < 0.4 and np.std(model.decision_function(X) - X["known"]) < 0.5


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Regressor(2, monotonic_cst={"kind": 1}), "cannot constrain 'kind', which is categorical"),
        (Regressor(2, monotonic_cst={"sise": 1}), "names 'sise'.*size"),
        (Regressor(2, monotonic_cst={"size": 1}, offset="size"), "which is the offset"),
        (Regressor(2, monotonic_cst={"size": 2}), "must be 1, 0 or -1"),
        (Regressor(2, monotonic_cst=[1]), "1 entries for 2 columns"),
        (Classifier(2, monotonic_cst={"size": 1}), "needs two classes, but there are 3"),
        (Regressor(2, interaction_cst=["size", "kind"]), "a list of lists"),
        (Regressor(2, interaction_cst=[[0, 2]]), "interaction_cst names 2"),
        (Regressor(2, loss="gamma"), "Gamma loss needs targets above 0"),
        (Regressor(2, power=1.2), "power needs loss='tweedie'"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(dmlx.DmlxError, match=message):
        model.fit({"size": [1.0, 2.0, 3.0], "kind": ["a", "b", "c"]}, [0, 1, 2])
