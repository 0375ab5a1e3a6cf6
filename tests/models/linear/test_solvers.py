"""Losses, derivatives and solvers, against finite differences, SciPy and scikit-learn."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog, rosen, rosen_der
from sklearn import linear_model, svm
from sklearn.exceptions import ConvergenceWarning

import dmlx
from dmlx import engine
from dmlx.data.dataset import Inputs
from dmlx.optimize import lbfgs, losses
from dmlx.optimize.objective import DIAGONAL, HESSIAN, Objective
from dmlx.optimize.rows import RowReader, read_rows
from tests.helpers import FEATURES, interrupted, mixed_table, model_bytes

EXACT = ["newton", "lbfgs"]
GRADIENT = ["gd", "sgd", "minibatch", "parallel_sgd"]
ROWS = mixed_table(3000)


@pytest.fixture(scope="module")
def data():
    """Correlated columns of different sizes and a category; the same spelled out as an array; weights; targets."""
    rng = np.random.default_rng(0)
    values, level = rng.standard_normal((500, 4)) @ (np.eye(4) + 0.4), rng.integers(0, 4, 500)
    signal = values @ [1, -1, 0.3, 0] + 0.8 * (level == 2) + rng.standard_normal(500)
    frame = pd.DataFrame(values * [1, 10, 0.2, 3] + [0, 5, 1, -2], columns=list("abcd"))
    frame.insert(2, "kind", np.array(list("wxyz"))[level])
    array = np.column_stack([frame[["a", "b"]], np.eye(4)[level], frame[["c", "d"]]])
    targets = {1: 50 + 20 * signal, 2: signal > 0.3, 3: np.digitize(signal, [-0.5, 0.8])}
    return frame, array, rng.uniform(0.2, 2, 500), targets


def assert_same_line(ours, theirs):
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-4)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (losses.Squared().compiled(), "amount"),
        (losses.Huber(delta=0.7).compiled(), "amount"),
        (losses.Logistic().compiled(), "flag"),
        (losses.Softmax().compiled(3), "label"),
        (losses.Hinge().compiled(), "flag"),
        (losses.Hinge().compiled(3)._replace(width=0.05), "label"),
        (losses.SquaredHinge().compiled(3), "label"),
    ],
)
def test_derivatives_match_finite_differences(loss, target):
    rng, model = np.random.default_rng(0), dmlx.LinearRegression() if target == "amount" else dmlx.LogisticRegression()
    data = model._load(Inputs.of(ROWS.select([*FEATURES, target])[:200], target, rng.uniform(0, 2, 200)))
    problem = replace(model._problem(data, losses.Squared().compiled(), 0.1)[0], loss=loss)
    objective = Objective(problem, data.blocks().map(read_rows, RowReader(model.encoding_, data.roles, 100, 15)))
    point, move = 0.3 * rng.standard_normal((2, *problem.origin().shape))
    here, ahead, behind = objective(point, HESSIAN), objective(point + 1e-6 * move), objective(point - 1e-6 * move)
    assert np.vdot(here.gradient, move) == pytest.approx((ahead.value - behind.value) / 2e-6, rel=1e-6)
    hessian = np.tril(here.blocks) + np.tril(here.blocks, -1).mT
    bend = (hessian @ move.reshape(len(hessian), -1, 1)).reshape(move.shape)
    assert_allclose(bend, (ahead.gradient - behind.gradient) / 2e-6, atol=2e-3 if loss.kind == losses.HUBER else 1e-6)
    assert_allclose(objective(point, DIAGONAL).diagonal.ravel(), hessian.diagonal(axis1=1, axis2=2).ravel())


def test_lbfgs_minimises_a_plain_function():
    solution = lbfgs.minimize(lambda x: (rosen(x), rosen_der(x)), np.full(6, -1.2), max_iter=500, tol=1e-14)
    assert solution.converged
    assert_allclose(solution.point, 1, atol=1e-5)
    assert (np.diff(solution.history) < 0).all()
    assert not lbfgs.minimize(lambda x: (rosen(x), rosen_der(x)), np.full(6, -1.2), max_iter=3, tol=1e-14).converged


@pytest.mark.parametrize("solver", ["direct", *EXACT, "gd"])
def test_a_small_table_is_solved_in_one_task(data, solver, tune):
    frame, _, _, targets = data
    model = dmlx.LinearRegression(solver=solver, alpha=0.1)
    events = []
    with engine.listening(events.append):
        in_one_task = model_bytes(model.fit(frame, targets[1]))
    started = [event for event in events if isinstance(event, engine.Progress) and not event.done]
    assert [(event.stage, event.total) for event in started if event.total and "linear" in event.stage] == [
        ("linear", 1)
    ]
    tune(max_solver_task_bytes=0)
    assert model_bytes(model.fit(frame, targets[1])) == in_one_task


@pytest.mark.parametrize(
    "options",
    [{"solver": "direct"}, {"solver": "newton"}, {"loss": "huber"}, {"loss": "huber", "solver": "sgd"}],
    ids=str,
)
def test_collinear_columns_and_hubers_refits_resume_to_the_same_bytes(options, tune):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 12), np.float32)
    X[:, 1] = X[:, 0] + 2
    y = 10 * X[:, 0] + X[:, 2] + rng.standard_normal(300)

    def fit():
        return model_bytes(dmlx.LinearRegression(**options).fit(X, y))

    tune(max_solver_task_bytes=0)
    assert interrupted(fit, after=2) == fit()


def test_longley_matches_the_certified_coefficients(reference_data):
    certified = json.loads((reference_data / "longley" / "certified.json").read_text())
    model = dmlx.LinearRegression().fit(reference_data / "longley" / "longley.parquet", certified["target"])
    expected = [certified["coefficients"][name] for name in ["intercept", *model.term_names_]]
    assert_allclose(model.summary["coefficient"], expected, rtol=1e-11)


@pytest.mark.parametrize("solver", ["direct", *EXACT])
@pytest.mark.parametrize("alpha", [0, 0.3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_least_squares_and_ridge(data, solver, alpha, fit_intercept):
    frame, array, weights, targets = data
    ours = dmlx.LinearRegression(alpha=alpha, solver=solver, standardize=False, fit_intercept=fit_intercept)
    theirs = linear_model.Ridge(alpha * weights.sum()) if alpha else linear_model.LinearRegression()
    theirs.set_params(fit_intercept=fit_intercept).fit(array, targets[1], weights)
    assert_same_line(ours.fit(frame, targets[1], weights), theirs)
    assert_allclose(ours.predict(frame), theirs.predict(array), atol=1e-3)


@pytest.mark.parametrize("solver", EXACT)
@pytest.mark.parametrize("options", [{"penalty": "l1"}, {"penalty": "elasticnet", "l1_ratio": 0.8}])
def test_lasso_and_elastic_net(data, solver, options):
    frame, array, weights, targets = data
    ours = dmlx.LinearRegression(alpha=1.0, solver=solver, standardize=False, **options).fit(frame, targets[1], weights)
    theirs = linear_model.ElasticNet(l1_ratio=options.get("l1_ratio", 1), tol=1e-12).fit(array, targets[1], weights)
    assert_same_line(ours, theirs)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("solver", EXACT)
def test_huber_at_scikit_learns_threshold(data, solver):
    _, array, weights, targets = data
    array = array[:, [0, 1, 6, 7]]
    standard, y = (array - array.mean(axis=0)) / array.std(axis=0), targets[1] / 20
    theirs = linear_model.HuberRegressor(alpha=0, tol=1e-10).fit(standard, y, weights)
    ours = dmlx.LinearRegression(loss="huber", epsilon=theirs.epsilon * theirs.scale_, solver=solver)
    assert_same_line(ours.fit(standard, y, weights), theirs)


@pytest.mark.parametrize("solver", EXACT)
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}, {"fit_intercept": False}])
def test_logistic_regression(data, solver, n_classes, options):
    frame, array, weights, targets = data
    ours = dmlx.LogisticRegression(C=0.3, solver=solver, standardize=False, **options)
    theirs = linear_model.LogisticRegression(C=0.3, solver="newton-cg", tol=1e-10, **options)
    assert_same_line(ours.fit(frame, targets[n_classes], weights), theirs.fit(array, targets[n_classes], weights))
    assert_allclose(ours.predict_proba(frame), theirs.predict_proba(array), atol=1e-5)
    assert_allclose(ours.decision_function(frame), theirs.decision_function(array), atol=1e-4)


@pytest.mark.parametrize(("n_classes", "l1_ratio"), [(2, 1.0), (3, 0.5)])
def test_sparse_logistic_regression(data, n_classes, l1_ratio):
    _, array, _, targets = data
    array = (array - array.mean(axis=0)) / array.std(axis=0)
    theirs = linear_model.LogisticRegression(C=0.05, l1_ratio=l1_ratio, solver="saga", tol=1e-9, max_iter=5000)
    theirs.fit(array, targets[n_classes])
    assert (theirs.coef_ == 0).any()
    for solver in EXACT:
        ours = dmlx.LogisticRegression("elasticnet", C=0.05, l1_ratio=l1_ratio, solver=solver)
        assert_same_line(ours.fit(array, targets[n_classes]), theirs)


@pytest.mark.parametrize("solver", EXACT)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_squared_hinge(data, solver, n_classes):
    frame, array, weights, targets = data
    # liblinear penalises its intercept, so there is none here.
    ours = dmlx.LinearSVC(C=0.1, solver=solver, standardize=False, fit_intercept=False)
    theirs = svm.LinearSVC(C=0.1, tol=1e-12, fit_intercept=False).fit(array, targets[n_classes], weights)
    assert_same_line(ours.fit(frame, targets[n_classes], weights), theirs)


def test_hinge_finds_the_maximum_margin_and_its_support_vectors(data):
    frame, array, weights, targets = data
    ours = dmlx.LinearSVC(loss="hinge", C=0.1, standardize=False).fit(frame, targets[2], weights)
    theirs = svm.SVC(kernel="linear", C=0.1, tol=1e-8).fit(array, targets[2], weights)
    assert_same_line(ours, theirs)
    assert_array_equal(ours.margin_rows(frame, targets[2])["row"], np.sort(theirs.support_))


@pytest.mark.parametrize("solver", EXACT)
def test_the_hinge_with_an_l1_penalty_solves_its_linear_programme(data, solver):
    frame, array, _, targets = data
    model = dmlx.LinearSVC("l1", "hinge", C=0.1, solver=solver, standardize=False).fit(frame, targets[2])
    signs = np.where(targets[2], 1, -1)
    signed = signs[:, None] * np.column_stack([array, np.ones(500)])
    costs = np.concatenate([[1] * 8, [0], [1] * 8, [0], [0.1] * 500])
    least = linprog(costs, -np.hstack([signed, -signed, np.eye(500)]), -np.ones(500)).fun
    reached = np.abs(model.coef_).sum() + 0.1 * np.maximum(0, 1 - signs * model.decision_function(frame)).sum()
    assert reached == pytest.approx(least, rel=1e-5)


def test_standardizing_penalises_the_standardised_coefficients(data):
    _, array, _, targets = data
    ours = dmlx.LogisticRegression(C=0.01).fit(array, targets[2])
    theirs = linear_model.LogisticRegression(C=0.01, tol=1e-10).fit(array / array.std(axis=0), targets[2])
    assert_allclose(ours.coef_ * array.std(axis=0), theirs.coef_, atol=1e-4)


@pytest.mark.parametrize("solver", GRADIENT)
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (dmlx.LinearRegression(), "amount"),
        (dmlx.LinearRegression(loss="huber", epsilon=3.0, penalty="elasticnet", alpha=0.05), "amount"),
        (dmlx.LogisticRegression(fit_intercept=False), "flag"),
        (dmlx.LogisticRegression(standardize=False, class_weight={"mid": 5}), "label"),
        (dmlx.LinearSVC(), "label"),
        (dmlx.LinearSVC(loss="hinge"), "flag"),
    ],
)
def test_gradient_methods_come_close_untuned(model, target, solver):
    rows = ROWS.select([*FEATURES[:4], target]).sort_by(target)
    least = model.set_params(solver="auto").fit(rows, target).history_[-1]
    assert model.set_params(solver=solver).fit(rows, target).history_.min() == pytest.approx(least, rel=0.005)
    assert model.converged_


@pytest.mark.parametrize("solver", [*EXACT, *GRADIENT])
def test_the_history_is_the_objective(data, solver):
    frame, _, weights, targets = data
    model = dmlx.LinearRegression(alpha=0.1, solver=solver, standardize=False, fit_intercept=False)
    errors = model.fit(frame, targets[1], weights).predict(frame) - targets[1]
    objective = np.average(errors**2, weights=weights) / 2 + 0.05 * model.coef_ @ model.coef_
    assert model.history_.min() == pytest.approx(objective, rel=1e-5)
    assert len(model.history_) == model.n_iter_
    assert_array_equal(model.plot_history().axes[0].lines[0].get_ydata(), model.history_)


@pytest.mark.parametrize("solver", GRADIENT)
def test_gradient_methods_give_exact_zeros(data, solver):
    frame, _, _, targets = data
    exact, rough = (dmlx.LogisticRegression("l1", C=0.03, solver=s).fit(frame, targets[2]) for s in ("auto", solver))
    assert (exact.coef_ == 0).sum() >= 4
    assert_array_equal(rough.coef_ == 0, exact.coef_ == 0)


@pytest.mark.parametrize("solver", [*EXACT, *GRADIENT])
def test_stopping(data, solver):
    frame, _, _, targets = data
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        cut_short = dmlx.LogisticRegression(solver=solver, max_iter=2).fit(frame, targets[2])
    assert (cut_short.n_iter_, cut_short.converged_) == (2, False)
    loose, usual = (dmlx.LogisticRegression(solver=solver, tol=tol).fit(frame, targets[2]) for tol in (0.05, None))
    assert loose.n_iter_ < usual.n_iter_


@pytest.mark.parametrize("solver", GRADIENT)
@pytest.mark.parametrize("model", [dmlx.LinearRegression, dmlx.LogisticRegression, dmlx.LinearSVC])
@pytest.mark.filterwarnings("error")
def test_diverging_names_the_step_size(data, model, solver):
    frame, _, _, targets = data
    unfitted = model(solver=solver, eta0=1e6)
    with pytest.raises(dmlx.DmlxError, match=r"diverged with the step size eta0=1e\+06"):
        unfitted.fit(frame, targets[2])
    assert not hasattr(unfitted, "coef_")


def test_a_gradient_step_is_the_textbook_one(data):
    _, array, _, targets = data
    terms = np.column_stack([np.ones(500), (array - array.mean(axis=0)) / array.std(axis=0)])
    for learning_rate, steps in (("constant", [0.1] * 3), ("invscaling", 0.1 / np.sqrt([1, 2, 3]))):
        point = np.zeros(9)
        for step in steps:
            point -= step * terms.T @ (1 / (1 + np.exp(-terms @ point)) - targets[2]) / 500
        model = dmlx.LogisticRegression(None, solver="gd", learning_rate=learning_rate, eta0=0.1, max_iter=3)
        with pytest.warns(ConvergenceWarning):
            assert_allclose(model.fit(array, targets[2]).decision_function(array), terms @ point, atol=1e-12)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_one_batch_of_every_row_is_a_gradient_step(data):
    _, array, _, targets = data
    options = {"penalty": None, "eta0": 0.2, "learning_rate": "constant", "max_iter": 4}
    batch = dmlx.LogisticRegression(solver="minibatch", batch_size=500, **options).fit(array, targets[3])
    assert_allclose(
        batch.coef_, dmlx.LogisticRegression(solver="gd", **options).fit(array, targets[3]).coef_, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_replica_for_every_row_is_a_gradient_step(data):
    array, y = data[1][:40], data[3][2][:40]
    options = {"penalty": None, "eta0": 0.2, "learning_rate": "constant", "max_iter": 2}
    mixed = dmlx.LogisticRegression(solver="parallel_sgd", n_replicas=40, **options).fit(array, y)
    assert_allclose(mixed.coef_, dmlx.LogisticRegression(solver="gd", **options).fit(array, y).coef_, atol=1e-6)


def test_each_stochastic_setting_has_an_effect(data):
    frame, _, _, targets = data
    changes = [{}, {"n_replicas": 3}, {"random_state": 1}, {"eta0": 0.05}, {"learning_rate": "invscaling"}]
    models = [dmlx.LogisticRegression(solver="parallel_sgd", **change).fit(frame, targets[2]) for change in changes]
    assert len({model.coef_.tobytes() for model in models}) == len(changes)
    serial, one = (
        dmlx.LogisticRegression(solver=s, n_replicas=1).fit(frame, targets[2]) for s in ("sgd", "parallel_sgd")
    )
    assert_array_equal(serial.coef_, one.coef_)


@pytest.mark.parametrize("solver", [pytest.param("sgd", marks=pytest.mark.slow), "parallel_sgd"])
def test_several_rounds_an_epoch(solver):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((70_000, 60), np.float32)
    y = X @ np.linspace(-1, 1, 60) + rng.standard_normal(70_000)
    table = dmlx.as_table(pd.DataFrame(X).add_prefix("x").assign(y=y).sort_values("y"))
    rough = dmlx.LinearRegression(solver=solver, n_replicas=2).fit(table, "y")
    assert_allclose(rough.coef_, np.linalg.lstsq(X, y)[0], atol=0.01)


@pytest.mark.parametrize("solver", ["auto", "lbfgs", *GRADIENT])
@pytest.mark.parametrize(
    "model", [dmlx.LinearRegression(), dmlx.LogisticRegression(None), dmlx.LinearSVC(None, "hinge")]
)
def test_constant_duplicate_collinear_and_separable(model, solver):
    a, b = np.random.default_rng(0).standard_normal((2, 200))
    a += np.sign(a)
    frame = pd.DataFrame(
        {"a": a, "twin": a, "b": b, "sum": 1e6 + a + b, "seven": 7.1, "one": "level", "y": 1 * (a > 0)}
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.set_params(solver=solver).fit(frame, "y")
    summary = model.summary["coefficient"]
    assert np.isfinite(summary).all()
    assert summary["twin"] == pytest.approx(summary["a"], rel=1e-2)
    assert_allclose(summary[["seven", "one=level"]], 0, atol=1e-9)
    assert abs(summary["sum"]) < (1 if isinstance(model, dmlx.LinearRegression) else 1e6)
    assert model.score(frame, "y") > 0.85


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (dmlx.LogisticRegression(solver="direct"), "'direct'.*logistic loss"),
        (dmlx.LinearSVC(solver="direct"), "'direct'.*squared_hinge loss"),
        (dmlx.LinearRegression(solver="direct", loss="huber"), "'direct'.*huber loss"),
        (dmlx.LinearRegression(solver="direct", penalty="l1", alpha=1), "'direct'.*'l1'"),
        (dmlx.LogisticRegression("l1", l1_ratio=0.5), "l1_ratio=0.5 contradicts penalty='l1'"),
        (dmlx.LinearRegression(epsilon=1.0), "epsilon needs"),
        (dmlx.LinearRegression(penalty=None, alpha=1), "penalty is None"),
    ],
)
def test_impossible_combinations_are_refused_by_name(model, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        model.check_params()
