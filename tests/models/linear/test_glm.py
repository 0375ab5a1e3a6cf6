"""Generalized linear models, offsets and standard errors, against statsmodels and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import dmlx

COLUMNS = ["estimate", "std_error", "low", "high", "p_value"]


@pytest.fixture(scope="module")
def sm():
    return pytest.importorskip("statsmodels.api")


def policies(n_rows=1500, seed=0):
    """Return features with the offset "log_years", some targets, and whole weights."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.normal(45, 12, n_rows),
            "area": rng.choice(["city", "town", "village"], n_rows),
            "log_years": np.log(rng.uniform(0.1, 3, n_rows)),
            "value": rng.normal(2e4, 5e3, n_rows),
            "use": rng.choice(["private", "work"], n_rows),
        }
    )
    mean = np.exp(1 - 0.02 * X["age"] + 0.5 * (X["area"] == "town") + X["log_years"]).to_numpy()
    counts = rng.poisson(mean)
    targets = {"count": counts, "size": 500 * mean * rng.gamma(4, 0.25, n_rows), "total": rng.gamma(2 * counts, 300)}
    return X, targets, rng.integers(0, 4, n_rows)


def design(X):
    """Return statsmodels' matrix, under dmlx's names for the terms."""
    terms = pd.get_dummies(X.drop(columns="log_years", errors="ignore"), prefix_sep="=", drop_first=True, dtype=float)
    return terms.assign(**{"(intercept)": 1.0})


def assert_same_table(table, result, rtol=1e-5):
    expected = pd.concat([result.params, result.bse, result.conf_int(), result.pvalues], axis=1)
    assert_allclose(table.loc[expected.index, COLUMNS[:2]], expected.iloc[:, :2], rtol=rtol)
    assert_allclose(table.loc[expected.index, COLUMNS[2:]], expected.iloc[:, 2:], rtol=100 * rtol, atol=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning:statsmodels")
@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
@pytest.mark.parametrize(
    ("model", "target", "family"),
    [
        (dmlx.PoissonRegressor(), "count", "Poisson"),
        (dmlx.GammaRegressor(), "size", "Gamma"),
        (dmlx.TweedieRegressor(), "total", "Tweedie"),
        (dmlx.TweedieRegressor(power=1), "count", "Tweedie"),
        (dmlx.TweedieRegressor(power=3), "size", "Tweedie"),
        (dmlx.TweedieRegressor(power=0, link="log"), "size", "Gaussian"),
    ],
)
def test_glms_equal_statsmodels(sm, model, target, family, solver):
    X, targets, weights = policies()
    model = clone(model).set_params(offset="log_years", solver=solver).fit(X, targets[target], weights)
    options = {"var_power": model.power} if family == "Tweedie" else {}
    family = getattr(sm.families, family)(link=sm.families.links.Log(), **options)
    peer = sm.GLM(targets[target], design(X), family, offset=X["log_years"], freq_weights=weights)
    result = peer.fit(tol=1e-13, tol_criterion="params")
    assert_same_table(model.summary, result, rtol=2e-4)
    assert_allclose(model.summary["coefficient"], model.summary["estimate"], rtol=1e-9)
    assert_allclose(model.dispersion_, result.scale, rtol=1e-5)
    assert_allclose(model.predict(X), result.fittedvalues, rtol=1e-4)
    assert_allclose(model.history_[-1], result.deviance / 2 / weights.sum(), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["auto", "newton", "lbfgs"])
def test_least_squares_errors_equal_statsmodels_on_repeated_rows(sm, solver):
    X, targets, weights = policies(200)
    model = dmlx.LinearRegression(offset="log_years", solver=solver).fit(X, targets["count"], weights)
    repeated = X.assign(y=targets["count"] - X["log_years"]).loc[X.index.repeat(weights)]
    result = sm.OLS(repeated["y"], design(repeated.drop(columns="y"))).fit()
    assert_same_table(model.summary, result)
    assert_allclose(model.coefficient_table(0.8).loc[result.params.index, ["low", "high"]], result.conf_int(0.2), 1e-4)
    assert_array_equal(model.std_errors_, model.summary["std_error"][1:])
    assert_array_equal(model.confidence_intervals_, model.summary[["low", "high"]][1:])
    assert model.intercept_std_error_ == model.summary["std_error"].iloc[0]
    assert abs(model.summary["coefficient"].filter(like="area=").sum()) < 1e-9


@pytest.mark.slow
def test_logistic_errors_equal_statsmodels(sm):
    X, targets, _ = policies()
    X = X.drop(columns="log_years")
    two = dmlx.LogisticRegression(None).fit(X, targets["count"] > 0)
    assert_same_table(two.summary, sm.Logit(targets["count"] > 0, design(X)).fit(disp=False))
    classes = np.minimum(targets["count"], 2)
    three = dmlx.LogisticRegression(None).fit(X, classes)
    result = sm.MNLogit(classes, design(X)).fit(disp=False)
    for column, expected in {"estimate": result.params, "std_error": result.bse}.items():
        assert_allclose(three.coefficient_table()[column].unstack("class").loc[expected.index], expected, rtol=1e-4)
    assert list(three.summary) == ["0", "1", "2"]
    assert three.std_errors_.shape == three.coef_.shape and two.std_errors_.shape == two.coef_.shape


@pytest.mark.slow
def test_aliased_terms_get_nan_and_the_rest_are_those_of_the_model_without_them(sm):
    X, targets, _ = policies()
    repeating = X.assign(months=12 * X["age"] + 3, is_rural=X["area"] == "village", one=1.0)
    table = dmlx.PoissonRegressor(offset="log_years").fit(repeating, targets["count"]).summary
    assert_same_table(table, sm.GLM(targets["count"], design(X), sm.families.Poisson(), offset=X["log_years"]).fit())
    assert table.loc[["months", "is_rural", "one"], COLUMNS].isna().all(axis=None)
    assert table.loc["area=city", "estimate"] == 0 and np.isnan(table.loc["area=city", "std_error"])


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_errors_with_sparse_columns_and_missing_levels(sm, fit_intercept):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(600, 20)) * (rng.random((600, 20)) < 0.05)).add_prefix("x")
    X = X.assign(far=rng.normal(50, 1, 600), kind=rng.choice(["a", "b", None], 600), side=rng.choice(["l", "r"], 600))
    y = X["x3"] + rng.normal(size=600)
    terms = pd.get_dummies(X, prefix_sep="=", dtype=float)
    terms = terms.drop(columns="side=l").assign(**{"(intercept)": 1.0}) if fit_intercept else terms
    model = dmlx.LinearRegression(fit_intercept=fit_intercept).fit(X, y.to_numpy())
    assert_same_table(model.summary, sm.OLS(y, terms).fit())


@pytest.mark.parametrize("power", [1, 1.5])
def test_a_level_without_claims_neither_slows_nor_spoils_the_fit(power):
    X, targets, _ = policies()
    is_empty = np.arange(len(X)) < 10
    model = dmlx.TweedieRegressor(power=power, offset="log_years")
    expected = model.fit(X[~is_empty], targets["count"][~is_empty]).predict(X[~is_empty])
    X.loc[is_empty, "area"] = "wilderness"
    predictions = model.fit(X, targets["count"] * ~is_empty).predict(X)
    assert model.n_iter_ < 14 and predictions[is_empty].max() < 1e-6
    assert_allclose(predictions[~is_empty], expected, rtol=1e-5)


@pytest.mark.slow
def test_motor_claims_equal_statsmodels(sm, reference_data):
    rows = pd.read_parquet(reference_data / "suite" / "motor_claims.parquet").drop(columns="postcode")
    y = rows.pop("nclaims")
    X = rows.assign(log_years=np.log(rows["expo"])).drop(columns="expo")
    model = dmlx.PoissonRegressor(offset="log_years").fit(X, y)
    assert_same_table(model.summary, sm.GLM(y, design(X), sm.families.Poisson(), offset=X["log_years"]).fit())


def test_a_level_without_claims_is_not_the_reference():
    table = dmlx.PoissonRegressor().fit({"kind": list("aabbcc")}, [0, 0, 1, 2, 3, 4]).coefficient_table()
    assert_allclose(table.loc[["(intercept)", "kind=b", "kind=c"], "estimate"], np.log([1.5, 1, 3.5 / 1.5]), rtol=1e-6)
    assert_allclose(table.loc["kind=c", "std_error"], (1 / 3 + 1 / 7) ** 0.5, rtol=1e-6)


def test_errors_of_a_nearly_exact_fit():
    x = np.arange(50.0)
    noise = np.random.default_rng(0).normal(size=50)
    small, large = (dmlx.LinearRegression().fit(x[:, None], x + size * noise).std_errors_ for size in (1e-8, 1.0))
    assert_allclose(small, 1e-8 * large, rtol=1e-5)


@pytest.mark.parametrize(("power", "target"), [(0, "size"), (1, "count"), (1.3, "total"), (2, "size")])
def test_alpha_and_score_mean_what_they_do_in_scikit_learn(power, target):
    X, targets, weights = policies(300)
    X, y = X[["age", "log_years"]], targets[target]
    model = dmlx.TweedieRegressor(power=power, alpha=0.7).fit(X, y, weights)
    peer = linear_model.TweedieRegressor(power=power, alpha=0.7, solver="newton-cholesky", tol=1e-10).fit(X, y, weights)
    assert_allclose([model.intercept_, *model.coef_], [peer.intercept_, *peer.coef_], rtol=1e-5)
    assert_allclose(model.score(X, y, weights), peer.score(X, y, weights), rtol=1e-6)
    assert list(model.summary) == ["coefficient"] and not hasattr(model, "std_errors_")


OFFSET_MODELS = [
    dmlx.PoissonRegressor(offset="log_years"),
    dmlx.LinearRegression(offset="log_years", loss="huber"),
    dmlx.GradientBoostingRegressor(5, loss="tweedie", offset="log_years", n_iter_no_change=2),
    dmlx.GradientBoostingRegressor(5, loss="quantile", offset="log_years", n_iter_no_change=2),
]


@pytest.mark.slow
@pytest.mark.parametrize("model", OFFSET_MODELS, ids=lambda model: getattr(model, "loss", "glm"))
def test_an_offset_is_added_to_the_score_wherever_a_model_is_used(model, tmp_path):
    X, targets, _ = policies(400)
    y = targets["count"]
    model = clone(model).fit(X, y)
    predictions = model.predict(X)
    shifted = model.predict(X.assign(log_years=X["log_years"] + 1))
    has_log_link = getattr(model, "loss", "tweedie") == "tweedie"
    assert_allclose(shifted, predictions * np.e if has_log_link else predictions + 1)
    assert model.feature_kinds_["log_years"] == "offset"
    dmlx.save(model, tmp_path / "model.dmlx")
    assert_array_equal(dmlx.predict(dmlx.load(tmp_path / "model.dmlx"), X).to_pandas()["prediction"], predictions)
    assert_allclose(model.predict(X.iloc[3].to_dict()), predictions[3:4], rtol=1e-12)
    session = pytest.importorskip("onnxruntime").InferenceSession(dmlx.to_onnx(model).SerializeToString())
    assert_allclose(session.run(None, dmlx.onnx_inputs(model, X))[0], predictions, rtol=1e-6)
    with pytest.raises(dmlx.DmlxError, match="needs the column 'log_years'"):
        model.predict(X.drop(columns="log_years"))
    with pytest.raises(dmlx.DmlxError, match="offset column 'log_years' is missing"):
        model.predict(X.assign(log_years=np.nan))


@pytest.mark.slow
def test_an_offset_passes_through_pipelines_searches_ensembles_and_matrices():
    X, targets, _ = policies(400)
    y = targets["count"]
    model = dmlx.PoissonRegressor(offset="log_years")
    options = {"cv": 2, "scoring": "mean_poisson_deviance"}
    expected = dmlx.cross_validate(model, X, y, **options).summary
    steps = make_pipeline(dmlx.Derive({"log_years": "ln(years)"}, drop=["years"]), dmlx.StandardScaler(), model)
    raw = X.drop(columns="log_years").assign(years=np.exp(X["log_years"]))
    pd.testing.assert_frame_equal(dmlx.cross_validate(steps, raw, y, **options).summary, expected, rtol=1e-6)
    for wrapper in (dmlx.GridSearchCV(model, cv=2), dmlx.BaggingRegressor(model, 2)):
        assert_allclose(
            wrapper.fit(X, y).predict(X.assign(log_years=1.0)), np.e * wrapper.predict(X.assign(log_years=0.0))
        )
    numbers = X[["age", "log_years", "value"]]
    predictions = model.fit(numbers, y).predict(numbers)
    for matrix in (numbers.to_numpy(), sparse.csr_array(numbers.to_numpy())):
        assert_allclose(dmlx.PoissonRegressor(offset=1).fit(matrix, y).predict(matrix), predictions)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", [dmlx.PoissonRegressor, dmlx.LinearRegression])
def test_a_pipelines_own_fit_cannot_scale_the_offset(kind, is_weighted):
    X, targets, weights = policies(200)
    y = targets["count"]
    weights = weights if is_weighted else None
    arguments = {f"{step}__sample_weight": weights for step in ("standardscaler", kind.__name__.lower())}
    steps = make_pipeline(dmlx.StandardScaler(), kind(offset="log_years"))
    with pytest.raises(dmlx.DmlxError, match=r"standardised.*passthrough=\['log_years'\]"):
        steps.fit(X, y, **arguments)
    steps.set_params(standardscaler__passthrough=["log_years"]).fit(X, y, **arguments)
    assert_allclose(steps.predict(X), kind(offset="log_years").fit(X, y, weights).predict(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (dmlx.PoissonRegressor(), [1, -2, 3], "Poisson loss needs targets of at least 0.* -2"),
        (dmlx.GammaRegressor(), [1, 0, 3], "Gamma loss needs targets above 0"),
        (dmlx.TweedieRegressor(), [0, 0, 0], "mean is above 0"),
        (dmlx.TweedieRegressor(power=0.5), [1, 2, 3], "power must be 0 or a number of at least 1"),
        (dmlx.TweedieRegressor(link="identity"), [1, 2, 3], "needs power=0"),
        (dmlx.PoissonRegressor(offset="dais"), [1, 2, 3], "offset names 'dais'.*days"),
        (dmlx.PoissonRegressor(offset="days"), [1, 2, 3], r"is 365 in row 1.*ln\(exposure\)"),
        (dmlx.PoissonRegressor(offset="gaps"), [1, 2, 3], "offset column 'gaps' is missing .* row 2"),
        (dmlx.LinearRegression(offset="gaps"), [1, 2, 3], "offset column 'gaps' is missing .* row 2"),
        (dmlx.PoissonRegressor(alpha=1, standard_errors=True), [1, 2, 3], "cannot be computed with a penalty"),
        (dmlx.GradientBoostingClassifier(2, offset="days"), [1, 2, 3], "offset needs two classes"),
    ],
)
def test_refusals(model, y, message):
    with pytest.raises(dmlx.DmlxError, match=message):
        model.fit({"days": [30, 365, 90], "gaps": [0.0, 1.0, None]}, y)


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_a_constant_target_converges(power):
    model = dmlx.TweedieRegressor(power=power).fit(np.arange(7.0)[:, None], np.full(7, 0.1))
    assert model.converged_
    assert_allclose(model.predict([[9.0]]), 0.1)
