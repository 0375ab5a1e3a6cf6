"""Huge targets and weights, columns that add nothing, and absurd sizes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import tree as peer
from sklearn.base import clone

import dmlx

RNG = np.random.default_rng(0)
X, UNSEEN = RNG.normal(size=(2, 1500, 3))
Y, TRUTH = (rows[:, 0] + np.sin(3 * rows[:, 1]) for rows in (X, UNSEEN))
AVERAGING = [
    dmlx.DecisionTreeRegressor(),
    dmlx.DecisionTreeRegressor(max_leaf_nodes=100),
    dmlx.RandomForestRegressor(5),
    dmlx.ExtraTreesRegressor(5),
    dmlx.BaggingRegressor(n_estimators=3),
]
ROBUST = [
    dmlx.GradientBoostingRegressor(30, learning_rate=0.3, loss=loss, alpha=0.6)
    for loss in ("huber", "absolute_error", "quantile")
]
SQUARED = dmlx.GradientBoostingRegressor(30, learning_rate=0.3)


def median_error(model, y=Y, weights=None):
    return np.median(np.abs(clone(model).fit(X, y, weights).predict(UNSEEN) - TRUTH))


def replaced(values, first):
    return np.concatenate([first, values[len(first) :]])


@pytest.mark.parametrize("model", AVERAGING + ROBUST, ids=str)
@pytest.mark.parametrize("huge", [[1e9], [2.0**63], [1e300, -1e18]], ids=str)
def test_a_huge_target_leaves_the_other_rows_their_precision(model, huge):
    assert median_error(model, replaced(Y, huge)) < 2 * median_error(model)


@pytest.mark.parametrize(
    "huge",
    [[1.7e308, -1.7e308], np.full(1000, 2.0**63), 10.0 ** np.linspace(-200, 200, 300)],
    ids=["ends", "most", "all"],
)
def test_a_full_tree_gives_back_every_target(huge):
    y = replaced(Y, huge)
    assert_allclose(dmlx.DecisionTreeRegressor(max_bins=2000).fit(X, y).predict(X), y, rtol=1e-12)


@pytest.mark.parametrize("limits", [{"max_depth": 3}, {"max_leaf_nodes": 12}], ids=str)
def test_beside_a_sentinel_the_tree_is_that_of_the_other_rows(limits):
    is_sentinel = np.arange(len(Y)) < 10
    one_more = {name: limit + 1 for name, limit in limits.items()}
    ours = dmlx.DecisionTreeRegressor(max_bins=2000, **one_more)
    ours.fit(np.c_[X, is_sentinel], np.where(is_sentinel, 1e300, Y))
    theirs = peer.DecisionTreeRegressor(**limits).fit(X[10:], Y[10:])
    assert_allclose(ours.predict(np.c_[X, is_sentinel])[10:], theirs.predict(X[10:]), atol=1e-9)


@pytest.mark.parametrize("model", ROBUST, ids=str)
@pytest.mark.parametrize("sentinel", [1e9, 2.0**63])
def test_a_sentinel_among_the_validation_rows_does_not_stop_boosting(model, sentinel):
    model = clone(model).set_params(n_iter_no_change=3).fit(X, Y, X_val=UNSEEN, y_val=replaced(TRUTH, [sentinel]))
    assert model.n_estimators_ > 20
    assert model.validation_history_[-1] > sentinel / len(Y) / 2


def test_a_huge_weight_does_not_take_all_of_adaboosts_draws():
    model = dmlx.AdaBoostRegressor(dmlx.DecisionTreeRegressor(max_depth=8), n_estimators=5)
    assert median_error(model, Y, replaced(np.ones(len(Y)), [1e18])) < 0.25


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_boosting_of_means_refuses_a_sentinel_and_takes_heavy_tails(loss):
    model, amounts = clone(SQUARED).set_params(loss=loss), np.exp(10 + 3 * Y)
    with pytest.raises(dmlx.DmlxError, match=r"to 9.22337e\+18, but most of its values"):
        model.fit(X, replaced(np.exp(Y), [2.0**63]))
    assert model.fit(X, amounts).score(X, amounts) > 0.3
    assert np.isfinite(model.fit(X, replaced(np.exp(Y), [1e9])).predict(X)).all()


@pytest.mark.parametrize("model", [*AVERAGING, *ROBUST, SQUARED], ids=str)
@pytest.mark.parametrize("huge", [[1e18], [1e100, 1e18]], ids=str)
def test_a_huge_weight_wins_its_leaf_and_spares_the_other_rows(model, huge):
    weights = replaced(np.ones(len(Y)), huge)
    assert median_error(model, Y, weights) < 2 * median_error(model)
    assert clone(model).fit(X, Y, weights).predict(X[:1])[0] == pytest.approx(Y[0], abs=0.01)


@pytest.mark.parametrize(
    "model", [dmlx.DecisionTreeClassifier(), dmlx.RandomForestClassifier(9), dmlx.GradientBoostingClassifier()], ids=str
)
@pytest.mark.parametrize("is_heavy", [np.arange(len(Y)) == 0, X[:, 2] > 0.5], ids=["one row", "a region"])
def test_huge_weights_spare_the_other_rows_of_a_classifier(model, is_heavy):
    is_light = UNSEEN[:, 2] < 0.5
    model = clone(model).fit(X, Y > 0, np.where(is_heavy, 1e18, 1))
    if is_heavy.mean() > 0.05 and isinstance(model, dmlx.RandomForestClassifier):
        is_light = ~is_light  # so many heavy rows take all the draws, as in scikit-learn
    assert model.score(UNSEEN[is_light], TRUTH[is_light] > 0) > 0.85


def sum_of_shares(dtype):
    parts = RNG.random((len(Y), 7)).astype(dtype)
    return (parts / parts.sum(axis=1, keepdims=True)).sum(axis=1)


@pytest.mark.parametrize("model", [dmlx.DecisionTreeRegressor(), dmlx.ExtraTreesRegressor(3), SQUARED], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_is_constant_but_for_rounding_is_constant(model, dtype):
    noisy = sum_of_shares(dtype)
    assert len(np.unique(noisy)) > 2
    exact = clone(model).fit(np.c_[X, np.ones(len(Y))], Y)
    assert_array_equal(
        clone(model).fit(np.c_[X, noisy], Y).predict(np.c_[UNSEEN, noisy]), exact.predict(np.c_[UNSEEN, noisy])
    )


def test_rounding_beside_real_differences_gets_no_edge():
    column = sum_of_shares(np.float64) * (Y > 0)
    assert_allclose(dmlx.DecisionTreeRegressor().fit(column[:, None], Y).edges_[0], [0.5])


@pytest.mark.parametrize("values", [1.7e9 + np.arange(4) / 1000, 1.7e15 + np.arange(4), 1e-300 * np.arange(4)], ids=str)
def test_close_but_real_values_still_split(values):
    rows, y = values[:, None], [0, 1, 0, 1]
    assert_array_equal(dmlx.DecisionTreeClassifier().fit(rows, y).predict(rows), y)


@pytest.mark.parametrize("model", [dmlx.DecisionTreeRegressor(max_depth=5), SQUARED], ids=str)
@pytest.mark.parametrize("factor", [0, 1, 1e-9, 1000])
def test_a_constant_duplicated_or_rescaled_column_changes_no_prediction(model, factor):
    rows = X.round(1)
    wider = np.c_[rows, factor * rows[:, 0]]
    assert_allclose(clone(model).fit(wider, Y).predict(wider), clone(model).fit(rows, Y).predict(rows), atol=1e-9)


@pytest.mark.parametrize("model", [*AVERAGING, SQUARED, dmlx.AdaBoostRegressor(n_estimators=3)], ids=str)
def test_the_units_of_the_columns_change_no_prediction_for_new_rows(model):
    rows, units = X.round(1), [1e-30, 1e12, 3.3]
    rescaled = clone(model).fit(rows * units, Y)
    assert_allclose(rescaled.predict(UNSEEN * units), clone(model).fit(rows, Y).predict(UNSEEN), atol=1e-9)


@pytest.mark.parametrize("kind", [dmlx.RandomForestRegressor, dmlx.ExtraTreesRegressor])
@pytest.mark.parametrize("factor", [0, 1, 1e-9])
def test_a_constant_duplicated_or_rescaled_column_does_not_harm_a_forest(kind, factor):
    """Another column changes the random draws, so only the scores can be compared."""
    wider, unseen = (np.c_[rows, factor * rows[:, 0]] for rows in (X, UNSEEN))
    expected = kind(10).fit(X, Y).score(UNSEEN, TRUTH)
    assert kind(10).fit(wider, Y).score(unseen, TRUTH) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("pair", [(1_700_000_000.001, 1_700_000_000.002), (51.5000001, 51.5000003), (0.1, 0.2)])
def test_a_printed_threshold_is_the_trees_own(pair):
    tree = dmlx.DecisionTreeClassifier().fit(np.c_[list(pair)], [0, 1])
    printed = float(dmlx.export_text(tree).split()[3])
    assert tree.predict([[printed], [np.nextafter(printed, np.inf)]]).tolist() == [0, 1]


@pytest.mark.parametrize("kind", [dmlx.RandomForestRegressor, dmlx.BaggingRegressor, dmlx.AdaBoostRegressor])
def test_absurd_sizes_are_refused(kind):
    for name in {"n_estimators", "max_samples", "max_bins", "max_features"} & set(kind().get_params()):
        with pytest.raises(dmlx.DmlxError, match=name):
            kind(**{name: 10**9}).fit(X, Y)
