"""The paths that a table's shape selects: sparse, wide, tall, ill-conditioned or sorted, and a search's path."""

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, softmax
from sklearn import linear_model

import dmlx
from dmlx import engine
from dmlx.jit import kernel
from dmlx.optimize import costs, losses
from dmlx.optimize.derivatives import ScoreDerivatives, fill_derivatives
from tests.helpers import interrupted, model_bytes

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def correlated(n_rows, n_columns, correlation=0.0):
    """Return columns whose neighbours correlate, and a noisy target that depends on a fifth of them."""
    rng = np.random.default_rng(0)
    mixing = correlation ** np.abs(np.subtract.outer(np.arange(n_columns), np.arange(n_columns)))
    X = rng.standard_normal((n_rows, n_columns)) @ mixing
    signal = X[:, ::5] @ rng.standard_normal(len(mixing[::5]))
    return X, 2 * signal / signal.std() + rng.standard_normal(n_rows)


def heard(kind, action):
    events = []
    with engine.listening(events.append):
        action()
    return [event for event in events if isinstance(event, kind)]


def test_the_logistic_loss_is_exact_far_into_both_tails():
    margins = np.concatenate([np.linspace(-690, 690, 999), np.linspace(-3, 3, 999), [0, 1e-300, 800, -800]])
    out = ScoreDerivatives.empty(1, len(margins))
    fill = kernel(writes=("out",))(fill_derivatives.py_func)
    fill(losses.Logistic().compiled(), margins[None], np.ones(len(margins)), np.empty(0), out)
    assert_allclose(out.scratch[0], np.logaddexp(0, -margins), rtol=2e-15)
    assert_allclose(out.gradients[0], -expit(-margins), rtol=2e-15)
    assert_allclose(out.hessians[0], expit(margins) * expit(-margins), rtol=2e-15)


@pytest.fixture(scope="module")
def mostly_zeros():
    """Return mostly-zero columns among others, with missing values; the same as a complete array; and a target."""
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 3, (900, 22)) * (rng.random((900, 22)) < 0.06)
    X[:, [3, 11]] = rng.standard_normal((900, 2)) + 4
    level = rng.integers(0, 3, 900)
    y = X @ np.linspace(-1, 1, 22) + level + rng.standard_normal(900)
    X[::100, 5] = np.nan
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=np.array(list("abc"))[level])
    return frame, np.column_stack([np.where(np.isnan(X), np.nanmean(X, axis=0), X), np.eye(3)[level]]), y


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("solver", ["direct", "newton", "lbfgs", "gd", "minibatch", "parallel_sgd"])
def test_mostly_zero_columns_give_scikit_learns_ridge(mostly_zeros, solver, fit_intercept):
    frame, array, y = mostly_zeros
    ours = dmlx.LinearRegression(alpha=0.05, solver=solver, standardize=False, fit_intercept=fit_intercept)
    theirs = linear_model.Ridge(0.05 * len(y), fit_intercept=fit_intercept).fit(array, y)
    tolerance = 1e-5 if solver in ("direct", "newton", "lbfgs") else 0.15
    assert_allclose(ours.fit(frame, y).coef_, theirs.coef_, atol=tolerance)
    assert_allclose(ours.predict(frame), array @ ours.coef_ + ours.intercept_, atol=1e-9)
    assert ours.intercept_ == pytest.approx(theirs.intercept_, abs=3 * tolerance)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_mostly_zero_columns_give_scikit_learns_softmax(mostly_zeros, solver):
    frame, array, y = mostly_zeros
    classes = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(array, classes)
    ours = dmlx.LogisticRegression(solver=solver, standardize=False).fit(frame, classes)
    assert_allclose(ours.predict_proba(frame), theirs.predict_proba(array), atol=1e-5)


def test_mostly_zero_columns_that_are_collinear_up_to_rounding_share_their_effect(mostly_zeros):
    _, array, y = mostly_zeros
    X = array[:, :22].astype(np.float32)
    wider = dmlx.LinearRegression().fit(np.column_stack([X, X[:, 0] * np.float32(3.3)]), y)
    assert_allclose(wider.coef_[[0, -1]] * [1, 3.3], dmlx.LinearRegression().fit(X, y).coef_[0] / 2, rtol=1e-3)


def test_a_scipy_matrix_is_fitted_and_scored_like_its_array(mostly_zeros):
    frame, _, y = mostly_zeros
    X = frame.drop(columns="kind").to_numpy(copy=True)
    model = dmlx.LinearRegression(alpha=0.1).fit(sparse.csr_array(X), y)
    assert_allclose(model.coef_, dmlx.LinearRegression(alpha=0.1).fit(X, y).coef_, rtol=1e-9)
    assert_allclose(model.predict(sparse.csr_array(X)), model.predict(X), atol=1e-12)
    X[7, 9] = np.inf
    with pytest.raises(dmlx.DmlxError, match="'x9' holds infinity"):
        model.predict(sparse.csr_array(X))


@pytest.mark.parametrize("gap", [1.0, 1e-3, 1e-7], ids=["the Gram matrix", "refined", "QR"])
def test_least_squares_is_as_accurate_as_qr_at_any_condition(gap):
    X, _ = correlated(500, 6)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    coefficients = np.arange(1.0, 7.0)
    assert_allclose(dmlx.LinearRegression().fit(X, X @ coefficients).coef_, coefficients, rtol=1e-13 / gap)


@pytest.mark.parametrize(("shape", "l1_ratio"), [((80, 400), 1.0), ((300, 200), 0.6), ((9000, 40), 1.0)])
def test_the_lasso_on_a_working_set_or_a_sample_of_rows(shape, l1_ratio, monkeypatch):
    monkeypatch.setattr(costs, "NEGLIGIBLE", 0)
    X, y = correlated(*shape, correlation=0.5)
    ours = dmlx.LinearRegression(alpha=0.05, l1_ratio=l1_ratio, standardize=False).fit(X, y)
    theirs = linear_model.ElasticNet(0.05, l1_ratio=l1_ratio, tol=1e-12, max_iter=10**5).fit(X, y)
    assert ours.solver_ == "newton"
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_a_sampled_hessian_may_miss_the_only_rows_that_vary(solver, monkeypatch):
    monkeypatch.setattr(costs, "NEGLIGIBLE", 0)
    X, y = correlated(12_000, 30, correlation=0.8)
    X[:, 2] = X[:, 1]
    X[[5, 7001], 2] += 50
    ours = dmlx.LinearRegression(solver=solver).fit(X, y)
    assert_allclose(ours.coef_, linear_model.LinearRegression().fit(X, y).coef_, atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_correlated_columns_cost_lbfgs_few_passes(n_classes):
    X, y = correlated(1500, 30, correlation=0.9)
    classes = np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))
    ours = dmlx.LogisticRegression(solver="lbfgs", standardize=False).fit(X, classes)
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, classes)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    assert ours.n_iter_ < 25 * n_classes


@pytest.mark.parametrize("order", ["random", "by class", "by a column", "by level", "drifting"])
def test_sgd_shuffles_the_rows_exactly_if_their_order_matters(order, tune):
    tune(sgd_task_cells=2**13)
    X, y = correlated(12_000, 3)
    rows = pd.DataFrame(X).add_prefix("x").assign(kind=np.random.default_rng(1).choice(list("abc"), len(y)), y=y > 0)
    if order == "drifting":
        rows.loc[6000:, "x0"] *= -1
    elif order != "random":
        rows = rows.sort_values({"by class": "y", "by a column": "x1", "by level": "kind"}[order], kind="stable")
    model = dmlx.LogisticRegression(solver="parallel_sgd", n_replicas=4, tol=1e-2)
    notes = heard(engine.Note, lambda: model.fit(rows, "y"))
    assert any("shuffles" in note.text for note in notes) == (order != "random")
    assert model.history_.min() == pytest.approx(dmlx.LogisticRegression().fit(rows, "y").history_[-1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("solver", ["auto", "lbfgs", "parallel_sgd"])
def test_finer_blocks_and_buckets_give_one_answer(solver, is_sorted, tune, request):
    tune(sgd_task_cells=2**12, min_solver_block_cells=1)
    X, y = correlated(12_000, 20, correlation=0.7)
    order = np.argsort(y) if is_sorted else slice(None)

    def fit():
        return model_bytes(dmlx.LogisticRegression(solver=solver, n_replicas=2).fit(X[order], y[order] > 0))

    with dask.config.set(scheduler="sync"):
        expected = fit()
    with dask.config.set({"num_workers": 3, "dmlx.memory-for-rows": 0}):
        assert fit() == expected
    request.getfixturevalue("cluster")
    assert fit() == expected


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (dmlx.LinearRegression(), {"alpha": [0.01, 1.0, 0.0], "l1_ratio": [0.0, 1.0]}),
        (dmlx.LogisticRegression(), {"C": [1.0, 0.001, 0.05], "fit_intercept": [True, False]}),
    ],
)
def test_a_search_along_a_path_scores_like_separate_fits(model, grid):
    X, y = correlated(200, 4, correlation=0.5)
    y, scoring = (y, "r2") if "alpha" in grid else (y > 0, "log_loss")
    results = dmlx.GridSearchCV(model, grid, cv=2, scoring=scoring, n_resamples=0).fit(X, y).cv_results_
    for params, score in zip(results["params"], results["mean_test_score"], strict=True):
        alone = dmlx.GridSearchCV(model, {name: [value] for name, value in params.items()}, cv=2, scoring=scoring)
        assert alone.set_params(refit=False, n_resamples=0).fit(X, y).best_score_ == pytest.approx(score, abs=1e-6)


def test_a_ridge_path_makes_one_pass_for_each_fold(tune):
    tune(max_small_job_cells=0, max_solver_task_bytes=0, direct_calls=False)
    search = dmlx.GridSearchCV(dmlx.LinearRegression(), {"alpha": [0.1, 1.0, 10.0]}, cv=2, refit=False, n_resamples=0)
    events = heard(engine.Progress, lambda: search.fit(*correlated(200, 4)))
    assert [event.stage for event in events if not event.done].count("linear-pass-merge") == 2


@pytest.mark.parametrize("n_classes", [2, 5])
def test_a_rows_prediction_has_the_same_bits_in_any_form(n_classes):
    X, y = correlated(300, 19)
    X = X.astype(np.float32)
    model = dmlx.LogisticRegression().fit(X, np.digitize(y, [0, 1, 2, 3][: n_classes - 1]))
    expected = model.predict_proba(X)
    for form in (np.asfortranarray(X), X.astype(np.float64)):
        assert_array_equal(model.predict_proba(form), expected)
    assert_array_equal(model.predict_proba(X[7:8]), expected[7:8])
    scores = X.astype(np.float64) @ model.coef_.T + model.intercept_
    assert_allclose(expected, softmax(scores if n_classes > 2 else scores * [0, 1], axis=1), rtol=1e-12)
    assert_array_equal(model.predict(X), expected.argmax(axis=1))


@pytest.mark.parametrize(
    ("model", "shape", "solver"),
    [
        (dmlx.LinearRegression(), (1500, 400), "direct"),
        (dmlx.LogisticRegression(penalty=None), (12_000, 100), "newton"),
    ],
)
def test_without_a_penalty_auto_finds_an_effect_in_the_difference_of_two_nearly_equal_columns(model, shape, solver):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    y = X[:, 1] + X[:, 2:].sum(axis=1) / 4 + rng.standard_normal(len(X))
    y = y if solver == "direct" else y > 0
    effect = model.fit(X, y).coef_.ravel()[1]
    assert model.solver_ == "lbfgs"
    X[:, 1] = X[:, 0] + 2e-6 * X[:, 1]
    assert model.fit(X, y).solver_ == solver
    assert_allclose(2e-6 * model.coef_.ravel()[1], effect, rtol=1e-3)


@pytest.mark.parametrize(("n_columns", "n_classes"), [(3, 2), (8, 2), (21, 3), (21, 11)])
def test_scores_have_the_same_bits_however_the_numbers_lie_in_memory(n_columns, n_classes):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((9003, n_columns)) + 1e6
    X[::7, 1] = np.nan
    frame = pd.DataFrame(np.asfortranarray(X)).add_prefix("x")
    model = dmlx.LogisticRegression().fit(frame[:200], rng.integers(0, n_classes, 200))
    expected = model.decision_function(X)
    complete = np.where(np.isnan(X), frame[:200].mean(), X)
    assert_allclose(expected.reshape(len(X), -1), complete @ model.coef_.T + model.intercept_, atol=1e-7)
    for rows in (frame, frame.assign(other="a"), np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2]):
        assert_array_equal(model.decision_function(rows), expected)
    for part in (slice(5, 8), slice(100, 8999), slice(None, None, -1)):
        assert_array_equal(model.decision_function(frame.iloc[part]), expected[part])
    frame.iloc[-1, -1] = np.inf
    with pytest.raises(dmlx.DmlxError, match=f"'x{n_columns - 1}' holds infinity"):
        model.predict(frame)


@pytest.mark.parametrize("target", ["x3", "other", "series", "array"])
def test_a_frame_of_many_floats_gives_the_model_of_its_arrow_table(target):
    X, y = correlated(300, 36)
    X[::9, 2] = np.nan
    frame = pd.DataFrame(X.astype(np.float32)).add_prefix("x").assign(other=y, x7=np.float32(X[:, 7] > 0))
    frame.insert(4, "kind", pd.Categorical(np.arange(300) % 3))
    frame.insert(9, "vector", list(X[:, :2] ** 2))
    frame["weight"] = np.float32(np.arange(300) % 4)
    model = dmlx.LinearRegression(alpha=0.1, categorical_features=["x7"])
    given = {"series": frame["x3"], "array": -y}.get(target, target)
    expected = model_bytes(model.fit(pa.Table.from_pandas(frame), given, "weight"))
    assert model_bytes(model.fit(frame, given, "weight")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("after", [2, 7, 15])
def test_a_search_along_a_path_resumes_to_the_same_scores(tune, after):
    tune(max_small_job_cells=0, max_solver_task_bytes=0)
    X, y = correlated(300, 4, correlation=0.5)

    def search():
        fitted = dmlx.GridSearchCV(dmlx.LogisticRegression(), {"C": [0.01, 1, 100]}, cv=2, scoring="log_loss")
        fitted.fit(X, y > 0)
        return list(fitted.cv_results_["mean_test_score"]), model_bytes(fitted.best_estimator_)

    assert interrupted(search, after) == search()


def test_least_squares_finds_an_effect_in_the_difference_of_two_nearly_equal_mostly_zero_columns():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1500, 500)) * (rng.random((1500, 500)) < 0.05)
    X[:, 1] = (X[:, 0] != 0) * rng.standard_normal(len(X))
    y = X.sum(axis=1) + 0.01 * rng.standard_normal(len(X))
    X[:, 1] = X[:, 0] + 1e-5 * X[:, 1]
    assert_allclose(dmlx.LinearRegression().fit(X, y).coef_[1], 1e5, rtol=0.02)
