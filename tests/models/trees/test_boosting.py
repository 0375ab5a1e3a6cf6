"""Boosting against scikit-learn, against a naive version in floats, and against published figures."""

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as peer
from sklearn import metrics
from sklearn.tree import DecisionTreeRegressor

import dmlx
from dmlx.models.trees.tree import CATEGORY_SET, depth_of
from tests.helpers import FEATURES, every_fifth, mixed_table

Classifier, Regressor = dmlx.GradientBoostingClassifier, dmlx.GradientBoostingRegressor


def problem(n_rows=2000, seed=0, gaps=False):
    """Few enough distinct values for binning to lose nothing."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 60, (n_rows, 7)).astype(float)
    y = np.sin(X[:, 0] / 8) + X[:, 1] / 30 + (X[:, 6] > 40) + 0.5 * rng.standard_normal(n_rows)
    if gaps:
        X[rng.random(X.shape) < 0.15] = np.nan
    return X, y, rng.uniform(0.5, 2, n_rows)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"max_depth": 4, "max_leaf_nodes": None},
        {"max_depth": None, "max_leaf_nodes": 11, "l2_regularization": 3.0},
        {"max_depth": 3, "max_leaf_nodes": 6, "min_samples_leaf": 150, "learning_rate": 0.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("gaps", [False, True])
def test_it_equals_scikit_learns_histogram_boosting(loss, options, gaps):
    X, y, weights = problem(gaps=gaps)
    if isinstance(loss, str):
        y, method = np.abs(y), "predict"
        ours, theirs = Regressor(6, loss=loss), peer.HistGradientBoostingRegressor(max_iter=6, loss=loss)
    else:
        y, method = np.digitize(y, [1, 2][: loss - 1]), "predict_proba"
        ours, theirs = Classifier(6), peer.HistGradientBoostingClassifier(max_iter=6)
    outputs = [getattr(model.set_params(**options).fit(X, y, weights), method)(X) for model in (ours, theirs)]
    assert_allclose(*outputs, atol=1e-6)


def test_huber_and_importances_equal_scikit_learns():
    X, y, _ = problem(1001)
    options = {"n_estimators": 5, "max_depth": 2, "min_samples_leaf": 20, "alpha": 0.8}
    ours, theirs = (m(loss="huber", **options).fit(X, y) for m in (Regressor, peer.GradientBoostingRegressor))
    assert_allclose(ours.predict(X), theirs.predict(X), atol=2e-3)
    ours, theirs = (m(**options).fit(X, y) for m in (Regressor, peer.GradientBoostingRegressor))
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-9)


def naive_boosting(X, y, weights, n_rounds, level=None):
    """Squared error or, with a `level`, the pinball loss, at a rate of one half."""

    def best(values, weights):
        if level is None:
            return np.average(values, weights=weights)
        return np.quantile(values, level, weights=weights, method="inverted_cdf")

    scores = np.full(len(y), best(y, weights))
    for _ in range(n_rounds):
        residuals = y - scores
        pulls = residuals if level is None else level * (residuals > 0) - (1 - level) * (residuals < 0)
        leaves = DecisionTreeRegressor(max_depth=2, min_samples_leaf=20).fit(X, pulls, weights).apply(X)
        for rows in (leaves == leaf for leaf in np.unique(leaves)):
            scores[rows] += 0.5 * best(residuals[rows], weights[rows])
    return scores


@pytest.mark.parametrize(("loss", "level"), [("absolute_error", 0.5), ("quantile", 0.2)])
def test_leaves_take_exact_weighted_quantiles(loss, level):
    X, y, weights = problem()
    model = Regressor(5, loss=loss, alpha=0.2, learning_rate=0.5, max_depth=2).fit(X, y, weights)
    assert_allclose(model.predict(X), naive_boosting(X, y, weights, 5, level), atol=1e-12)
    pinball = metrics.mean_pinball_loss(y, model.predict(X), sample_weight=weights, alpha=level)
    assert model.history_[-1] == pytest.approx(pinball * (2 if loss == "absolute_error" else 1))


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "quantile"])
def test_robust_losses_learn_a_target_that_is_mostly_zero(loss):
    X, _, _ = problem()
    y = 100.0 * (X[:, 0] > 56)
    assert np.abs(Regressor(20, loss=loss, learning_rate=0.5).fit(X, y).predict(X) - y).max() < 1


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "poisson"])
@pytest.mark.parametrize(("unit", "weight"), [(2.0**-30, 1e12), (2.0**40, 1e-9)])
def test_the_scale_of_targets_and_weights_does_not_matter(loss, unit, weight):
    X, y, weights = problem()
    model, y = Regressor(10, loss=loss, max_depth=2), np.abs(y)
    assert_allclose(
        model.fit(X, y * unit, weights * weight).predict(X) / unit, model.fit(X, y, weights).predict(X), 1e-6
    )


def test_a_small_signal_on_a_huge_offset_is_learned():
    X, y, _ = problem()
    assert_allclose(Regressor(10).fit(X, y + 1e12).predict(X) - 1e12, Regressor(10).fit(X, y).predict(X), atol=0.3)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_one_huge_outlier_leaves_the_other_rows_their_precision(loss):
    X, y, _ = problem()
    X[0, 3], y[0] = 99, 1e12
    model = Regressor(80, loss=loss, learning_rate=0.5, max_depth=3, min_samples_leaf=1).fit(X, y)
    unseen, truth, _ = problem(seed=1)
    assert np.median(np.abs(model.predict(unseen) - truth)) < 0.45


def test_one_positive_in_100_000():
    X, y = np.random.default_rng(0).integers(0, 40, (200_000, 2)), np.zeros(200_000, bool)
    X[:2], y[:2] = 7, True
    model = Classifier(20, learning_rate=0.3, max_depth=4).fit(X, y)
    assert model.predict_proba([[7, 7]])[0, 1] == pytest.approx(2 / (X == 7).all(axis=1).sum(), rel=0.05)
    assert model.predict_proba([[30, 30]])[0, 1] < 1e-7
    assert model.history_[-1] == pytest.approx(model.history_.min())


def test_sure_and_constant_targets_stay_finite():
    X, y, _ = problem(200)
    sure = Classifier(500, learning_rate=1, max_depth=1).fit(X, X[:, 0] > 30)
    assert np.isfinite(sure.decision_function(X)).all() and sure.score(X, X[:, 0] > 30) == 1
    for loss in ("squared_error", "huber", "poisson"):
        assert_allclose(Regressor(3, loss=loss).fit(X, 0 * y).predict(X), 0, atol=1e-200)


def test_wide_features_equal_a_naive_version():
    X, y, weights = problem()
    X[:, 0] = np.argsort(np.argsort(y + X[:, 2] / 20)) // 4
    X = X[:, [1, 2, 3, 4, 5, 6, 6, 0]] * [1, 1, 1, 1, 1, 0, 1, 1]  # the wide feature straddles two words
    model = Regressor(4, learning_rate=0.5, max_depth=2, max_bins=1000).fit(X, y, weights)
    assert_allclose(model.predict(X), naive_boosting(X, y, weights, 4), atol=1e-7)


def test_categories_are_grouped_by_effect_but_not_by_noise():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 300, 9000)
    frame = pd.DataFrame({"shop": [f"s{code}" for code in codes], "y": codes % 2 + 0.1 * rng.standard_normal(9000)})
    stump = Regressor(1, max_depth=1, learning_rate=1)
    assert_allclose(stump.fit(frame, "y").predict(frame), codes % 2, atol=0.01)
    assert stump.fit(frame.assign(y=rng.standard_normal(9000)), "y").trees_[0].nodes[0] >> 62 != CATEGORY_SET
    stump.set_params(categorical_features=[0])
    assert stump.fit(codes[:, None], frame["y"].to_numpy()).score(codes[:, None], codes % 2) > 0.99


def test_subsampling_follows_the_share_and_the_seed():
    X, y, _ = problem(4000)
    fits = [Regressor(3, subsample=0.25, min_samples_leaf=200, random_state=seed).fit(X, y) for seed in (0, 1)]
    assert all(3 <= tree.n_leaves <= 5 for model in fits for tree in model.trees_)
    assert not np.allclose(fits[0].predict(X), fits[1].predict(X))
    assert fits[0].history_[-1] == pytest.approx(metrics.mean_squared_error(y, fits[0].predict(X)))
    for loss in ("squared_error", "huber"):
        assert np.isfinite(Regressor(3, loss=loss, subsample=1e-9).fit(X, y).predict(X)).all()


def test_nodes_draw_their_features_among_those_that_vary():
    X, y, _ = problem()
    X[:, 2:5] = 0
    model = Regressor(40, max_depth=1, max_features=1).fit(X, y)
    assert {depth_of(tree) for tree in model.trees_} == {1}
    assert_array_equal(model.feature_importances_ > 0, X.any(axis=0))


def test_class_weights_are_sample_weights():
    X, y, _ = problem()
    by_class = Classifier(3, class_weight={False: 1, True: 3}).fit(X, y > 2, X_val=X, y_val=y > 2)
    assert_array_equal(by_class.predict_proba(X), Classifier(3).fit(X, y > 2, 1 + 2 * (y > 2)).predict_proba(X))
    assert_allclose(by_class.validation_history_, by_class.history_)


@pytest.mark.parametrize("target", ["flag", "label"])
def test_history_and_staged_scores_agree(target):
    rows, held = (mixed_table(1500, seed).select([*FEATURES, target]) for seed in (0, 1))
    model = Classifier(4, subsample=0.7).fit(rows, target, X_val=held)
    for data, history in [(rows, model.history_), (held, model.validation_history_)]:
        assert_allclose(history, [metrics.log_loss(data[target], p) for p in model.staged_predict_proba(data)])
    shorter = Classifier(2, subsample=0.7).fit(rows, target)
    for method in ("predict", "predict_proba", "decision_function"):
        for data in (held, dmlx.as_table(held)):
            stages = list(getattr(model, f"staged_{method}")(data))
            assert len(stages) == 4
            assert_array_equal(np.asarray(stages[1]), getattr(shorter, method)(held))


def test_early_stopping_keeps_the_best_round():
    (X, y, _), (X_val, y_val, weights) = problem(400), problem(seed=1)
    model = Regressor(500, learning_rate=0.3, n_iter_no_change=4, tol=0)
    losses = model.fit(X, y, X_val=X_val, y_val=y_val, sample_weight_val=weights).validation_history_
    assert model.n_estimators_ == losses.argmin() + 1 == len(losses) - 4 == len(list(model.staged_predict(X)))
    assert losses.min() == pytest.approx(metrics.mean_squared_error(y_val, model.predict(X_val), sample_weight=weights))
    assert model.set_params(tol=0.2).fit(X, y, X_val=X_val, y_val=y_val).n_estimators_ < losses.argmin()


@pytest.mark.parametrize("share", [0.1, 0.4])
def test_a_validation_fraction_teaches_nothing(share):
    frame = pd.DataFrame({"id": [f"row {row}" for row in range(500)], "y": np.arange(500) % 50 == 0})
    model = Classifier(50, n_iter_no_change=2, validation_fraction=share).fit(frame, "y")
    assert len(model.columns_[0].levels) == 500 * (1 - share)
    assert len(model.validation_history_) < 50


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (Regressor(loss="poisson"), {"y": [1, -2, 3]}, "Poisson .* negative value -2"),
        (Regressor(loss="poisson"), {"X_val": [[1]], "y_val": [-1]}, "validation rows: The Poisson"),
        (Regressor(), {"X_val": [[1]]}, "y_val"),
        (Regressor(), {"y_val": [1]}, "need X_val"),
        (Regressor(), {"X_val": [[1, 2]], "y_val": [1]}, "validation rows: X has 2 features"),
        (Regressor(100, learning_rate=1e9, min_samples_leaf=1), {}, "overflowed. Lower learning_rate"),
        (Classifier(), {"X_val": [[1]], "y_val": [9]}, "class 9 is not among the training rows"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_input_is_named(model, options, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        model.fit(**{"X": [[1], [2], [3]], "y": [1, 2, 3]} | options)


def test_levels_that_outgrow_a_worker_are_refused():
    X = np.random.default_rng(0).random((60_000, 4))
    with pytest.raises(dmlx.DmlxError, match="Lower max_depth"):
        Regressor(max_depth=None, min_samples_leaf=1, max_bins=65_535).fit(X, X[:, 0])
    with dask.config.set({"dmlx.plan": "fast"}), pytest.raises(dmlx.DmlxError, match=r"dmlx\.plan"):
        Regressor().fit(*problem())


def test_an_ensembles_member_may_get_one_class():
    X, y = np.arange(12)[:, None], np.arange(12) == 0
    bagged = dmlx.BaggingClassifier(Classifier(2, min_samples_leaf=1), n_estimators=12).fit(X, y)
    assert min(len(member.classes_) for member in bagged.estimators_) == 1
    assert bagged.predict_proba(X)[:, 1].argmax() == 0


def test_a_malformed_baseline_does_not_load(tmp_path):
    model = Classifier(1).fit(pa.table({"x": [1, 2, 3], "y": [1, 2, 3]}), "y")
    model.baseline_ = model.baseline_[:2]
    dmlx.save(model, tmp_path / "model.dmlx")
    with pytest.raises(dmlx.DmlxError, match="baseline"):
        dmlx.load(tmp_path / "model.dmlx")


@pytest.mark.slow
def test_flights(reference_data):
    table = dmlx.read_parquet(reference_data / "flights").filter("arr_delay IS NOT NULL").assign(late="arr_delay > 15")
    columns = ["late", "month", "day", "sched_dep_time", "sched_arr_time", "carrier", "origin", "dest", "distance"]
    train, test = every_fifth(table.select(columns).to_pandas())
    assert metrics.roc_auc_score(test["late"], Classifier(100).fit(train, "late").decision_function(test)) >= 0.762


def test_adult(reference_data):
    train, test = (pd.read_parquet(reference_data / "adult" / f"{part}.parquet") for part in ("train", "test"))
    assert metrics.roc_auc_score(test["income"], Classifier(100).fit(train, "income").decision_function(test)) >= 0.926


def test_ames(reference_data):
    train, test = every_fifth(pd.read_parquet(reference_data / "ames"))
    assert (
        metrics.root_mean_squared_error(test["Sale_Price"], Regressor(100).fit(train, "Sale_Price").predict(test))
        <= 26_500
    )
