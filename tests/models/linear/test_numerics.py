"""Redundant columns, extreme targets and weights, unseen levels and convergence, in all the models of terms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import RFE, SelectFromModel

import dmlx
from dmlx.data.dataset import Inputs, load_dataset
from dmlx.data.moments import moments_of
from dmlx.optimize import lbfgs
from dmlx.optimize.objective import Objective
from tests.helpers import needs_new_scikit_learn

pytestmark = pytest.mark.filterwarnings("error", "ignore::dmlx.errors.UnseenCategoryWarning")

N_ROWS = 600
QUERIES = np.arange(N_ROWS) // 10
ITERATIVE = ["newton", "lbfgs", "gd", "sgd", "minibatch", "parallel_sgd"]
RANKERS = [dmlx.RankNet(), dmlx.ListNet()]
UNPENALISED = [
    *(dmlx.LinearRegression(solver=solver) for solver in ("direct", "newton", "lbfgs")),
    dmlx.LinearRegression(alpha=1e-9, standardize=False),
    dmlx.LinearRegression(alpha=1e-12, l1_ratio=1),
    dmlx.LinearRegression(fit_intercept=False),
    dmlx.LinearRegression(loss="huber"),
    dmlx.LogisticRegression(C=np.inf),
    dmlx.LinearSVC(C=1e9, solver="lbfgs"),
]
STANDARDISING = [
    dmlx.LinearRegression(),
    dmlx.LinearRegression(alpha=0.1, l1_ratio=0.5),
    dmlx.LinearRegression(loss="huber", solver="lbfgs"),
    dmlx.LogisticRegression(),
    dmlx.LinearSVC(),
    dmlx.KernelSVC(n_components=30),
    dmlx.KMeans(3, standardize=True, tol=0),
    dmlx.KNeighborsRegressor(standardize=True),
    *RANKERS,
]


def make_rows(seed=0, dtype=np.float64):
    """Return three numbers and a category whose levels are far from equally frequent, and a target."""
    rng = np.random.default_rng(seed)
    numbers = rng.standard_normal((N_ROWS, 3))
    kind = rng.choice(["common", "rare", "rarer"], N_ROWS, p=[0.8, 0.15, 0.05])
    y = numbers @ [2, 1, -1] + 3 * (kind != "common") + rng.standard_normal(N_ROWS)
    return pd.DataFrame(numbers.astype(dtype), columns=list("abc")).assign(kind=kind), y


def fitted(model, X, y, weights=None):
    if isinstance(model, dmlx.RankNet | dmlx.ListNet):
        return clone(model).fit(X, np.digitize(y, [0, 2]), weights, groups=QUERIES)
    if isinstance(model, dmlx.KMeans):
        return clone(model).fit(X, sample_weight=weights)
    return clone(model).fit(X, np.digitize(y, [-1, 1]) if is_classifier(model) else y, weights)


def outputs(model, X):
    method = next(name for name in ("decision_function", "transform", "predict") if hasattr(model, name))
    return np.asarray(getattr(model, method)(X))


def rounded_constant(value, dtype):
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], N_ROWS).astype(dtype) * dtype(value)
    total = shares[:, 0] + shares[:, 1] + shares[:, 2]
    assert np.ptp(total) > 0
    return total


@pytest.mark.parametrize(("value", "dtype"), [(1, np.float64), (-3e9, np.float32), (0.7, np.float32)])
@pytest.mark.parametrize("model", [*STANDARDISING, dmlx.KMeans(3), dmlx.LinearRegression(standardize=False)], ids=repr)
def test_a_column_that_is_constant_up_to_rounding_changes_nothing(model, value, dtype):
    X, y = make_rows()
    wider = X.assign(total=rounded_constant(value, dtype))
    assert_allclose(outputs(fitted(model, wider, y), wider), outputs(fitted(model, X, y), X), atol=1e-5)


@pytest.mark.parametrize("residue", ["gross - net - tax", "(net + 0.3) - net"])
@pytest.mark.parametrize("model", STANDARDISING, ids=repr)
def test_what_rounding_leaves_of_a_subtraction_changes_nothing(model, residue):
    X, y = make_rows()
    net = np.random.default_rng(1).lognormal(6, 2, N_ROWS).round(2)
    tax = (0.19 * net).round(2)
    wider = X.assign(extra=pd.DataFrame({"net": net, "tax": tax, "gross": net + tax}).eval(residue))
    assert wider.extra.nunique() > 2
    assert_allclose(outputs(fitted(model, wider, y), wider), outputs(fitted(model, X, y), X), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-9, 1e-12, 2.0**-40])
def test_real_values_in_small_units_are_no_residue(unit, dtype):
    X = (unit * np.random.default_rng(0).uniform(100, 101, (20, 300))).astype(dtype)
    assert (dmlx.StandardScaler().fit(X).var_ > 0).all()


@pytest.mark.parametrize("solver", ITERATIVE)
def test_every_solver_gives_a_rounded_constant_no_effect(solver):
    X, y = make_rows()
    widened = rounded_constant(1, np.float32).astype(np.float64)
    assert dmlx.LinearRegression(solver=solver).fit(X.assign(total=widened), y).coef_[-1] == 0


@pytest.mark.parametrize("model", STANDARDISING, ids=repr)
def test_a_rescaled_or_shifted_column_changes_nothing(model):
    X, y = make_rows(1)
    moved = X.assign(a=X.a * 1e-30, b=X.b * 1e12, c=X.c + 1.7e9)
    assert_allclose(outputs(fitted(model, moved, y), moved), outputs(fitted(model, X, y), X), atol=1e-4)


@pytest.mark.parametrize(
    "redundant",
    ["a", "a + 2", "a + 1e5", "a + 3.3 * b", "a + 1.3 * is_rare"],
)
@pytest.mark.parametrize("model", UNPENALISED, ids=repr)
def test_a_column_that_is_collinear_up_to_rounding_changes_nothing(model, redundant):
    X, y = make_rows(2, np.float32)
    wider = X.assign(extra=X.assign(is_rare=(X.kind == "rare").astype(np.float32)).eval(redundant).astype(np.float32))
    ours, plain = fitted(model, wider, y), fitted(model, X, y)
    assert_allclose(outputs(ours, wider), outputs(plain, X), atol=1e-3)
    assert np.abs(ours.coef_).max() < 2 * np.abs(plain.coef_).max()


def test_collinearity_is_judged_on_all_the_rows():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(70_000).astype(np.float32)
    gap = np.where(np.arange(70_000) < 69_000, 0, rng.standard_normal(70_000)).astype(np.float32)
    X = np.column_stack([x, x + np.float32(2), x * np.float32(3) + gap])
    model = dmlx.LinearRegression().fit(X, 5 * gap + 0.1 * rng.standard_normal(70_000))
    assert_allclose(model.coef_, [-7.5, -7.5, 5], atol=0.03)


def test_an_outlying_row_does_not_make_columns_collinear():
    X, y = make_rows(dtype=np.float32)
    X.loc[0, ["a", "b"]] = np.float32(1e9)
    matrix = pd.get_dummies(X).to_numpy(float)
    assert_allclose(dmlx.LinearRegression().fit(X, y).coef_[:3], np.linalg.lstsq(matrix, y)[0][:3], rtol=1e-5)


@pytest.mark.parametrize("solver", ["direct", "newton", "lbfgs"])
@pytest.mark.parametrize(
    ("offset", "step", "dtype"),
    [(1.7e9, 1e-3, np.float64), (40.7, 1e-4, np.float32), (16e6, 1, np.float32), (1e15, 1, np.int64)],
)
def test_real_variation_on_a_large_offset_is_used(offset, step, dtype, solver):
    rng = np.random.default_rng(0)
    steps = rng.integers(0, 8, (N_ROWS, 2))
    X = (offset + step * steps).astype(dtype)
    y = steps[:, 0] - steps[:, 1]
    assert dmlx.LinearRegression(solver=solver).fit(X, y).score(X, y) > 0.999


@pytest.mark.parametrize("solver", ITERATIVE)
@pytest.mark.parametrize(("sentinel", "epsilon"), [(2.0**63, None), (-1e300, 1.0)])
def test_huber_treats_a_huge_target_like_any_other_outlier(solver, sentinel, epsilon):
    X, y = make_rows()
    is_sentinel = np.arange(N_ROWS) % 50 == 0
    model = dmlx.LinearRegression(loss="huber", epsilon=epsilon, solver=solver)
    target = np.where(is_sentinel, sentinel, y)
    model.fit(X, target)
    mild = dmlx.LinearRegression(loss="huber", epsilon=model.epsilon_)
    mild.fit(X, np.where(is_sentinel, 20 * np.sign(sentinel), y))
    assert model.epsilon_ < 2
    assert_allclose(model.predict(X), mild.predict(X), atol=1e-4 if solver in ("newton", "lbfgs") else 0.15)
    assert model.history_[-1] == pytest.approx(model.epsilon_ * np.abs(target).mean())


def test_huber_fits_exactly_where_it_can():
    rng = np.random.default_rng(0)
    X, y = rng.random((15, 30)), rng.integers(0, 3, 15)
    assert_allclose(dmlx.LinearRegression(loss="huber").fit(X, y).predict(X), y, atol=1e-9)
    X, _ = make_rows()
    line = 2 * X.a.to_numpy() + 1
    model = dmlx.LinearRegression(loss="huber").fit(X, np.where(np.arange(N_ROWS) % 100, line, 2.0**63))
    assert_allclose(model.predict(X), line, atol=1e-6)


def test_hubers_history_is_its_loss_where_far_targets_are_fitted():
    X, y = make_rows()
    y = y + 1000 * (X.kind == "rarer").to_numpy()
    model = dmlx.LinearRegression(loss="huber", epsilon=1.0).fit(X, y)
    errors = np.abs(model.predict(X) - y)
    assert errors.max() < 5
    assert model.history_[-1] == pytest.approx(np.where(errors < 1, errors**2 / 2, errors - 0.5).mean())


@pytest.mark.parametrize("solver", ["direct", *ITERATIVE])
@pytest.mark.parametrize("weight", [1e9, 1e22])
def test_a_row_of_huge_weight_is_fitted_exactly_and_the_others_decide_the_rest(solver, weight):
    X, y = make_rows(dtype=np.float32)
    matrix = pd.get_dummies(X).to_numpy(float)
    expected = y[7] + (matrix - matrix[7]) @ np.linalg.lstsq(matrix - matrix[7], y - y[7])[0]
    model = dmlx.LinearRegression(solver=solver).fit(X, y, np.where(np.arange(N_ROWS) == 7, weight, 1))
    assert_allclose(model.predict(X), expected, atol=2e-3)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_logistic_regression_reaches_the_optimum_beside_a_huge_weight(solver):
    X, y = make_rows()
    matrix, signs = X[["a", "b", "c"]].to_numpy(), np.where(y > 0, 1, -1)
    weights = np.where(np.arange(N_ROWS) == np.argmax(y), 1e18, 1)
    model = dmlx.LogisticRegression(solver=solver, standardize=False).fit(matrix, signs, weights)
    pulls = weights * signs / (1 + np.exp(signs * model.decision_function(matrix)))
    assert_allclose(pulls @ matrix, model.coef_[0], atol=1e-3)


@pytest.mark.parametrize(("model", "heaviest"), [(dmlx.LinearSVC(standardize=False), 1e14), (dmlx.KMeans(3), 1e30)])
def test_a_huge_weight_acts_like_a_large_one(model, heaviest):
    X, y = make_rows()
    large, huge = (fitted(model, X, y, np.where(np.arange(N_ROWS) == 7, weight, 1)) for weight in (1e8, heaviest))
    assert_allclose(outputs(huge, X), outputs(large, X), atol=1e-3)
    if isinstance(model, dmlx.KMeans):
        assert huge.silhouette_ == pytest.approx(large.silhouette_, abs=1e-3)


def test_the_variance_survives_a_huge_weight():
    values = np.random.default_rng(0).standard_normal(50)
    for heavy in range(len(values)):
        moments = moments_of(values, np.where(np.arange(50) == heavy, 3e40, 1))
        assert moments.squares == pytest.approx(np.square(values - values[heavy]).sum())


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        *((model, 1e-4) for model in UNPENALISED),
        (dmlx.LogisticRegression(l1_ratio=1, C=0.1), 1e-4),
        (dmlx.KernelSVC(n_components=10_000, tol=1e-10), 1e-3),
        (dmlx.KMeans(3, init=np.eye(3, 6), standardize=True), 1e-9),
        *((dmlx.LinearRegression(solver=solver), 0.15) for solver in ITERATIVE[2:]),
    ],
    ids=repr,
)
def test_whole_weights_equal_repeated_rows(model, tolerance):
    X, y = (part[:150] for part in make_rows(3))
    counts = np.random.default_rng(0).integers(0, 3, len(y)) * np.where(y > 3, 10, 1)
    repeated = np.repeat(np.arange(len(y)), counts)
    unseen = pd.concat([X, X.assign(kind="new")])
    expected = outputs(fitted(model, X.iloc[repeated], y[repeated]), unseen)
    assert_allclose(outputs(fitted(model, X, y, counts), unseen), expected, atol=tolerance)


def test_landmarks_and_starting_centres_are_drawn_by_weight():
    x = np.random.default_rng(0).uniform(-1, 1, (4000, 1))
    weights = np.where(x[:, 0] > 0, 9, 1)
    svm = dmlx.KernelSVC(n_components=200).fit(x, np.abs(x[:, 0]) > 0.5, weights)
    landmarks = svm.landmarks_.dense[0] * svm.encoding_.scales + svm.encoding_.centres
    assert np.mean(landmarks > 0) == pytest.approx(0.9, abs=0.06)
    centres = dmlx.KMeans(200, init="random", max_iter=1).fit(x, sample_weight=weights).cluster_centers_
    assert np.mean(centres > 0) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        *(dmlx.LinearRegression(solver=solver) for solver in ("direct", "lbfgs", "parallel_sgd")),
        dmlx.LinearRegression(alpha=0.05, l1_ratio=1, fit_intercept=False),
        dmlx.LogisticRegression(),
        dmlx.LinearSVC(),
        dmlx.KernelSVC(n_components=60),
        dmlx.KernelSVC(n_components=60, kernel="poly", degree=1),
        *RANKERS,
    ],
    ids=repr,
)
def test_an_unseen_level_scores_the_mean_over_the_training_rows_levels(model, has_missing, tmp_path):
    X, y = make_rows()
    X.loc[: 40 * has_missing - 1, "kind"] = None
    weights = 0.1 + QUERIES % 3
    dmlx.save(fitted(model, X, y, weights), tmp_path / "model.dmlx")
    model = dmlx.load(tmp_path / "model.dmlx")
    each_level = X.assign(a=0.5, b=-1.0, c=0.2)
    scores = outputs(model, each_level)
    typical = np.average(scores, axis=0, weights=weights)
    new, missing = outputs(model, each_level[:2].assign(kind=["new", None]))
    assert_allclose(new, typical, atol=1e-9)
    assert_allclose(missing, scores[0] if has_missing else typical, atol=1e-9)


def test_a_level_that_only_other_members_saw_is_unseen():
    frame = pd.DataFrame({"kind": list("aaabc"), "y": [1.0, 1, 1, 9, 50], "weight": [1, 1, 1, 1, 0]})
    features = load_dataset(Inputs.of(frame[["kind", "y"]], "y"), "response").features
    model = dmlx.LinearRegression().fit_inputs(Inputs(dmlx.as_table(frame), "y", "weight", shared_features=features))
    assert_allclose(model.predict(frame), [1, 1, 1, 9, 3])


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "gd"])
def test_a_failed_line_search_is_not_convergence(solver, monkeypatch):
    true_sums = Objective.__call__

    def with_the_wrong_gradient(self, *args):
        sums = true_sums(self, *args)
        return sums._replace(gradient=-sums.gradient)

    monkeypatch.setattr(Objective, "__call__", with_the_wrong_gradient)
    with pytest.warns(ConvergenceWarning, match="found no step that lowers the loss"):
        assert not fitted(dmlx.LogisticRegression(solver=solver), *make_rows()).converged_


def test_lbfgs_does_not_converge_on_nan():
    assert not lbfgs.minimize(lambda x: (1.0, x * np.nan), np.ones(2), max_iter=50, tol=1e-9).converged


@pytest.mark.parametrize(
    "model", [*RANKERS, *(dmlx.LogisticRegression(solver=solver) for solver in ITERATIVE[:3])], ids=repr
)
def test_the_optimum_to_rounding_is_convergence(model):
    assert fitted(clone(model).set_params(tol=0), *make_rows()).converged_


@pytest.mark.parametrize("kind", [dmlx.RankNet, dmlx.LambdaRank, dmlx.ListNet])
def test_a_ranker_warns_when_it_stops_short(kind):
    X, y = make_rows()
    with pytest.warns(ConvergenceWarning, match=f"{kind.__name__} did not converge in max_iter=2 steps"):
        assert not kind(max_iter=2).fit(X, np.digitize(y, [0, 2]), groups=QUERIES).converged_


@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": 0, "solver": "newton-cholesky"},
        {"l1_ratio": 1, "solver": "saga", "C": 0.02},
        {"l1_ratio": 0.3, "solver": "saga", "C": 0.02},
        {"C": np.inf, "solver": "newton-cg", "random_state": None},
    ],
)
@needs_new_scikit_learn
def test_scikit_learns_arguments_give_its_coefficients(options):
    X, y = make_rows()
    matrix = X[["a", "b", "c"]].to_numpy()
    theirs = linear_model.LogisticRegression(tol=1e-10, max_iter=1000, **options).fit(matrix, y > 0)
    ours = dmlx.LogisticRegression(standardize=False, n_jobs=-1, **options).fit(matrix, y > 0)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)


@pytest.mark.parametrize(("given", "meant"), [({}, 0.5), ({"l1_ratio": 0.0}, 0.0)])
def test_an_elastic_net_is_half_lasso_unless_a_ratio_is_given(given, meant):
    X, y = make_rows()
    model = fitted(dmlx.LogisticRegression("elasticnet", C=0.02, **given), X, y)
    assert_array_equal(model.coef_, fitted(dmlx.LogisticRegression(C=0.02, l1_ratio=meant), X, y).coef_)


@pytest.mark.parametrize("model", [dmlx.LogisticRegression(), dmlx.LinearSVC("l1", C=0.01), dmlx.LinearRegression()])
def test_scikit_learns_selectors_find_the_useful_columns(model):
    X = np.random.default_rng(0).standard_normal((N_ROWS, 4))
    y = 1 * (X[:, 1] - X[:, 3] > 0)
    for selector in (SelectFromModel(model), RFE(model)):
        assert selector.fit(X, y).get_support().tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    "model",
    [
        dmlx.KMeans(n_init=10**9),
        dmlx.KMeans(10**9),
        dmlx.KMeans(10**4, n_init=1000),
        dmlx.KMeans(elbow=[10**9]),
        dmlx.KMeans(elbow=list(range(1, 50)), n_init=100),
        dmlx.NearestNeighbors(10**9),
        dmlx.KernelSVC(n_components=10**9),
        dmlx.LogisticRegression(n_replicas=10**9),
        dmlx.LambdaRank(max_iter=10**9),
        dmlx.RankNet(hidden_units=10**9),
    ],
)
def test_absurd_sizes_are_refused_without_data(model):
    with pytest.raises(dmlx.DmlxError, match=r"1000000000|The limits are"):
        model.check_params()


def test_sizes_that_are_absurd_for_a_table_are_refused_after_its_profile():
    ids = pd.DataFrame({"id": np.arange(60_000).astype(str)})
    labels = np.arange(60_000) % 2000
    with pytest.raises(dmlx.DmlxError, match="5,000 centres of 60,000 terms"):
        dmlx.KMeans(5000).fit(ids)
    with pytest.raises(dmlx.DmlxError, match="hidden_units=4,000 needs"):
        dmlx.RankNet(hidden_units=4000).fit(ids, labels % 3, groups=labels // 100)
    with pytest.raises(dmlx.DmlxError, match="2,000 classes and 60,000 terms"):
        dmlx.LogisticRegression().fit(ids, labels)


@pytest.mark.parametrize(
    ("model", "lazy_result"),
    [
        (dmlx.KMeans(3), lambda model, table: model.labels_),
        (dmlx.KMeans(3), lambda model, table: model.transform(table)),
        (dmlx.KNeighborsRegressor(), lambda model, table: model.kneighbors(table)[0]),
        (dmlx.KNeighborsRegressor(), lambda model, table: model.kneighbors()[0]),
        (dmlx.KNeighborsClassifier(), lambda model, table: model.predict(table)),
        (dmlx.LinearSVC(), lambda model, table: model.margin_rows(table, "y")),
        (dmlx.KernelSVC(n_components=9), lambda model, table: model.decision_function(table)),
        (dmlx.RankNet(), lambda model, table: model.predict(table)),
        (dmlx.PointwiseRanker(dmlx.LinearRegression()), lambda model, table: model.predict(table)),
    ],
)
def test_a_lazy_result_outlives_a_refit(model, lazy_result):
    def fit_on(seed):
        X, y = make_rows(seed)
        table = dmlx.as_table(X.assign(y=seed + (y > 0), query=QUERIES))
        model.fit(table, "y", **({"groups": "query"} if getattr(model, "needs_groups", False) else {}))
        return table

    def computed(lazy):
        return lazy.to_pandas().to_numpy() if isinstance(lazy, dmlx.Table) else lazy.compute()

    table = fit_on(0)
    lazy = lazy_result(model, table)
    expected = computed(lazy_result(model, table))
    fit_on(1)
    assert_array_equal(computed(lazy), expected)


@pytest.mark.parametrize("solver", ITERATIVE[2:])
@pytest.mark.parametrize("kind", [dmlx.LinearRegression, dmlx.LogisticRegression, dmlx.LinearSVC])
def test_steps_too_short_to_gain_anything_are_not_convergence(kind, solver):
    with pytest.warns(ConvergenceWarning, match="step sizes"):
        assert not fitted(kind(solver=solver, eta0=1e-9), *make_rows()).converged_
