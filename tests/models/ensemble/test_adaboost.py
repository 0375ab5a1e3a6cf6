from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import ensemble, metrics, tree
from sklearn.base import clone

import dmlx
from dmlx import engine, rules
from dmlx.models.base import Classifier
from dmlx.models.ensemble.adaboost_rounds import draws_per_block, weighted_counts
from tests.helpers import FEATURES, interrupted, mixed_table, model_bytes

# Few distinct values, so that each has a bin and the trees are exact.
RANDOM = np.random.default_rng(0)
X = RANDOM.integers(0, 20, (800, 4)).astype(float)
Y = X[:, 0] + 8 * np.sin(X[:, 1] / 3) + 2 * RANDOM.standard_normal(800)
WEIGHTS = RANDOM.uniform(0.2, 2, 800)


@pytest.mark.parametrize(("cuts", "rate"), [([10], 1.0), ([5, 10, 15], 0.5)])
def test_samme_equals_scikit_learns(cuts, rate):
    y, params = np.digitize(Y, cuts), {"n_estimators": 40, "learning_rate": rate}
    ours = dmlx.AdaBoostClassifier(**params).fit(X, y, WEIGHTS)
    theirs = ensemble.AdaBoostClassifier(**params, random_state=0).fit(X, y, WEIGHTS)
    for name in ("estimator_errors_", "estimator_weights_", "feature_importances_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-8)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-9)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert metrics.log_loss(y, ours.predict_proba(X)) < metrics.log_loss(y, theirs.predict_proba(X))


@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_r2_equals_a_naive_version(loss):
    model = dmlx.AdaBoostRegressor(
        dmlx.DecisionTreeRegressor(max_depth=2), n_estimators=6, learning_rate=0.7, loss=loss, resample=False
    ).fit(X, Y, WEIGHTS)
    weights, votes, predictions = WEIGHTS, [], []
    for _ in range(6):
        predictions.append(tree.DecisionTreeRegressor(max_depth=2).fit(X, Y, weights).predict(X))
        share = np.abs(predictions[-1] - Y) / np.abs(predictions[-1] - Y).max()
        losses = {"linear": share, "square": share**2, "exponential": 1 - np.exp(-share)}[loss]
        beta = (mean := np.average(losses, weights=weights)) / (1 - mean)
        weights = weights * beta ** (0.7 * (1 - losses))
        votes.append(-0.7 * np.log(beta))
    assert_allclose(model.estimator_weights_, votes, rtol=1e-6)
    assert_allclose(model.predict(X), np.quantile(predictions, 0.5, axis=0, weights=votes, method="inverted_cdf"))


def test_a_linear_member_starts_from_its_own_fit():
    for kind, member, y in [
        (dmlx.AdaBoostClassifier, dmlx.LinearSVC(C=0.01), Y > 10),
        (dmlx.AdaBoostRegressor, dmlx.LinearRegression(), Y),
    ]:
        model = kind(member, n_estimators=3, resample=False).fit(X, y, WEIGHTS)
        assert_allclose(model.estimators_[0].coef_, clone(member).fit(X, y, WEIGHTS).coef_)
        assert not np.allclose(model.estimators_[0].coef_, model.estimators_[1].coef_)


@pytest.mark.slow
def test_adult_is_within_a_point_of_scikit_learn(reference_data):
    train, test = (pd.read_parquet(reference_data / "adult" / f"{part}.parquet") for part in ("train", "test"))
    matrix = pd.get_dummies(pd.concat([train, test]).drop(columns="income")).to_numpy(np.float32)
    peer = ensemble.AdaBoostClassifier(random_state=0).fit(matrix[: len(train)], train["income"])
    for resample in (False, True):
        score = dmlx.AdaBoostClassifier(resample=resample).fit(train, "income").score(test, "income")
        assert score > peer.score(matrix[len(train) :], test["income"]) - 0.01


def test_a_perfect_member_ends_the_fit():
    for model in (dmlx.AdaBoostClassifier(), dmlx.AdaBoostRegressor()):
        assert_array_equal(model.fit(X, y := (X[:, 0] > 7) * 1).predict(X), y)
        assert (model.stop_reason_, model.estimator_errors_.tolist()) == ("perfect member", [0])


def test_a_late_perfect_member_outvotes_the_others():
    y = np.arange(30) == 0  # a class so light that the first resample misses it
    model = dmlx.AdaBoostClassifier(resample=True).fit(x := y[:, None], y, np.where(y, 1e-6, 1))
    assert model.stop_reason_ == "perfect member" and len(model.estimators_) > 1
    assert model.estimator_weights_[-1] > model.estimator_weights_[:-1].sum() and model.score(x, y) == 1


@pytest.mark.parametrize(("n_zeros", "error"), [(50, 0.5), (70, 0.3)], ids=["first", "second"])
def test_a_useless_member_ends_the_fit(n_zeros, error):
    constant, y = np.zeros((100, 1)), (np.arange(100) >= n_zeros) * 1
    model = dmlx.AdaBoostClassifier().fit(constant, y)
    assert (model.stop_reason_, model.estimator_errors_.tolist()) == ("useless member", [error])
    assert not model.predict(constant).any()


def test_a_huge_learning_rate_gives_a_finite_model():
    model = dmlx.AdaBoostRegressor(learning_rate=1e6, loss="exponential").fit(X, Y)
    assert model.stop_reason_ == "vanished weights" and np.isfinite(model.predict(X)).all()
    assert np.isfinite(dmlx.AdaBoostClassifier(learning_rate=1e6).fit(X, Y > 10).predict_proba(X)).all()


def test_draws_are_exact_and_follow_the_weights():
    totals = np.array([0, 3, 1e-300, 1, 0, 4.0])
    draws = np.array([draws_per_block(key, 80, totals) for key in range(300)])
    assert (draws.sum(axis=1) == 80).all() and not draws[:, [0, 2, 4]].any()
    assert_allclose(draws[:, [1, 3, 5]].mean(axis=0), [30, 10, 40], rtol=0.05)
    assert draws[:, 5].var() == pytest.approx(20, rel=0.25)
    assert draws_per_block(1, 10**10, totals).sum() == 10**10
    weights = np.tile([0, 1, 2.5, 0], 250)
    counts = weighted_counts(7, 50_000, weights)
    assert counts.sum() == 50_000 and not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], weights[weights > 0] * 50_000 / weights.sum()).pvalue > 0.01


class FixedStump(Classifier):
    """A member whose threshold comes from its seed. It keeps the sums of its weights, and counts predictions."""

    _rules: ClassVar = {"random_state": rules.SEED}
    n_predictions = 0

    def __init__(self, random_state=0):
        self.random_state = random_state

    def _fit(self, data):
        self.weights_ = data.weights
        rows = data.table.to_arrow()
        weights = rows[data.roles.weight].to_numpy()
        is_right = self._is_high(rows) == rows[data.roles.target].to_numpy()
        self.high_class_ = weights[is_right].sum() > weights[~is_right].sum()

    def _is_high(self, rows):
        return self.columns_[0].numbers(rows) > self.random_state % 10_007 / 10_007

    def _class_scores(self, rows):
        FixedStump.n_predictions += 1
        return np.eye(2)[(self._is_high(rows) == self.high_class_) * 1]


def noisy_threshold(n_rows):
    x, noise = np.random.default_rng(0).random((2, n_rows))
    return x[:, None], x + noise > 1


@pytest.mark.parametrize("resample", [False, True])
def test_every_member_gets_the_same_total_weight(resample):
    model = dmlx.AdaBoostClassifier(FixedStump(), n_estimators=2, learning_rate=0.5, resample=resample)
    first, last = (member.weights_ for member in model.fit(*noisy_threshold(70_000)).estimators_)
    assert_allclose([first.total, last.total], 70_000, rtol=0 if resample else 1e-12)
    assert (last.n_fractional == 0) == (last.n_positive < 70_000) == resample


def test_a_round_predicts_the_rows_once_and_a_restart_replays_the_members(tune):
    tune(first_restart_steps=4)
    FixedStump.n_predictions = 0
    model = dmlx.AdaBoostClassifier(FixedStump(), n_estimators=12, learning_rate=0.5).fit(*noisy_threshold(2000))
    assert len(model.estimators_) == 12
    assert FixedStump.n_predictions == 12 + 4 + 8


@pytest.mark.parametrize("n_zeros", [50, 70], ids=["kept member", "dropped member"])
def test_a_fit_that_had_stopped_stays_stopped_when_it_is_resumed(n_zeros, tune):
    tune(max_steps_per_task=1)

    def fit():
        return model_bytes(dmlx.AdaBoostClassifier().fit(np.zeros((100, 1)), np.arange(100) >= n_zeros))

    assert interrupted(fit, after=1 if n_zeros == 50 else 2) == fit()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (dmlx.AdaBoostClassifier(n_estimators=5), "label"),
        (dmlx.AdaBoostRegressor(n_estimators=5, loss="square"), "amount"),
    ],
)
def test_the_plan_and_the_restarts_change_nothing(model, y, cluster, tune):
    rows = mixed_table(70_000).select([*FEATURES, y])
    expected, stages = model_bytes(clone(model).fit(rows, y)), set()
    tune(max_serial_loop_rows=0, first_restart_steps=3)
    with engine.listening(lambda event: stages.add(getattr(event, "stage", None))):
        assert model_bytes(clone(model).fit(rows, y)) == expected
    assert "tree-grow" in stages
