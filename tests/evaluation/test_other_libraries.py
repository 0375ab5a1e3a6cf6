"""Other libraries' estimators and users' metrics, against scikit-learn's own cross-validation."""

import importlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import compose, ensemble, impute, linear_model, metrics, model_selection, preprocessing, svm
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_info

import dmlx
from dmlx import engine

RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"a": RANDOM.normal(size=400), "b c": RANDOM.integers(0, 9, 400), "flag": RANDOM.random(400) < 0.5})
RAW = X.assign(a=X.a.mask(RANDOM.random(400) < 0.1), city=RANDOM.choice(np.array(["Köln", "東京", None]), 400))
AMOUNT = (10 + X.a + X["b c"] / 4 + (RAW.city == "Köln") + RANDOM.normal(size=400)).to_numpy()
LABEL = np.where(AMOUNT > 11.5, "yes", "no")
WEIGHTS = RANDOM.random(400) + 0.1
CV = model_selection.KFold(2, shuffle=True, random_state=1)
LOGISTIC = linear_model.LogisticRegression()
BY_TYPE = compose.make_column_transformer(
    (preprocessing.OneHotEncoder(), ["city"]), remainder=impute.SimpleImputer(strategy="median")
)
BOOSTERS = {
    "lightgbm": ("LGBMClassifier", {"n_estimators": 5, "n_jobs": 1, "verbose": -1}),
    "xgboost": ("XGBClassifier", {"n_estimators": 5, "n_jobs": 1}),
    "catboost": ("CatBoostClassifier", {"iterations": 5, "thread_count": 1}),
}


def assert_same_scores(model, X, y, scoring, *, theirs=None, rows=None, params=None, **options):
    ours = dmlx.cross_validate(model, X, y, cv=CV, scoring=scoring, n_resamples=0, **options)
    reference = model if theirs is None else theirs
    expected = model_selection.cross_validate(reference, *rows or (X, y), cv=CV, scoring=scoring, params=params)
    assert_allclose(ours.scores, np.column_stack([expected[f"test_{name}"] for name in scoring]), rtol=1e-6)
    return ours


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (LOGISTIC, X),
        (svm.SVC(), X.to_numpy(float)),
        (model_selection.FixedThresholdClassifier(LOGISTIC, threshold=0.8), X),
        (ensemble.RandomForestClassifier(3, random_state=0), RAW.drop(columns="city")),
        (make_pipeline(impute.SimpleImputer(strategy="constant"), LOGISTIC), RAW.drop(columns="city")),
        (make_pipeline(BY_TYPE, LOGISTIC), RAW),
        (ensemble.HistGradientBoostingClassifier(max_iter=3), RAW.astype({"city": "category"})),
        (make_pipeline(TfidfVectorizer(), LOGISTIC), (RAW.city.fillna("") + " n" + X["b c"].astype(str)).rename("t")),
    ],
    ids=["linear", "array", "threshold", "forest", "imputer", "columns", "categories", "texts"],
)
def test_scikit_learns_estimators_get_its_scores(model, rows):
    table = rows.to_frame() if isinstance(rows, pd.Series) else rows
    result = assert_same_scores(model, table, LABEL, ["accuracy", "roc_auc", "f1_macro"], rows=(rows, LABEL))
    assert_array_equal(result.predictions.prediction, model_selection.cross_val_predict(model, rows, LABEL, cv=CV))
    assert type(result.estimators[0]) is type(model)
    fitted = clone(model).fit(rows, LABEL)
    assert dmlx.evaluate(fitted, table, LABEL, n_resamples=0).estimates["accuracy"] == fitted.score(rows, LABEL)


@pytest.mark.slow
@pytest.mark.parametrize("library", BOOSTERS)
def test_boosting_libraries_take_raw_tables(library, cluster, tune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, params = BOOSTERS[library]
    kind = getattr(importlib.import_module(library), name)
    declared = {"xgboost": {"enable_categorical": True}, "catboost": {"cat_features": ("city",), "verbose": 0}}
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(X["b c"], "D")
    raw = RAW.assign(**{"day[0]": day})
    city = RAW.city.fillna("<missing>") if library == "catboost" else RAW.city.astype("category")
    prepared = (RAW.assign(city=city, day=day.astype("int64") / 1e6), LABEL == "yes")
    theirs = kind(**params, **declared.get(library, {}))
    odd = raw.assign(code=[b"\xff", b"a"] * 200, size=pd.Categorical(RAW.a.round()), void=pd.array([None] * 400, "str"))
    dmlx.cross_validate(kind(**params), odd, LABEL, cv=2, n_resamples=0)
    assert not list(tmp_path.iterdir())
    tune(max_small_job_cells=0)
    result = assert_same_scores(kind(**params), raw, LABEL, ["accuracy", "neg_log_loss"], theirs=theirs, rows=prepared)
    assert set(result.estimators[0].predict(raw.assign(city="unseen"))) <= {"no", "yes"}
    fitted = theirs.fit(*prepared)
    assert dmlx.evaluate(fitted, *prepared, n_resamples=0).estimates["accuracy"] == fitted.score(*prepared)
    search = dmlx.GridSearchCV(kind(**params), {"max_depth": [1, 3]}, cv=2, n_resamples=0).fit(X, LABEL == "yes")
    assert_allclose(search.predict_proba(X), search.best_estimator_.predict_proba(X))


def test_a_sparse_matrix_stays_sparse():
    matrix = sparse.random(400, 2000, 0.01, "csr", random_state=0)
    model = make_pipeline(
        preprocessing.FunctionTransformer(sparse.csr_matrix.sqrt, accept_sparse=True), svm.LinearSVC()
    )
    labels = np.digitize(AMOUNT, [11, 12])
    result = assert_same_scores(model, matrix, labels, ["accuracy", "top_k_accuracy"])
    fitted = result.estimators[0]
    assert dmlx.evaluate(fitted, matrix, labels, n_resamples=0).estimates["accuracy"] == fitted.score(matrix, labels)


def test_weights_reach_the_last_step_and_the_metric():
    model = make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge(50))
    function = metrics.median_absolute_error
    result = dmlx.cross_validate(model, X, AMOUNT, cv=CV, sample_weight=WEIGHTS, scoring=function, n_resamples=0)
    for (train, test), score in zip(CV.split(X), result.scores["median_absolute_error"], strict=True):
        fitted = clone(model).fit(X.iloc[train], AMOUNT[train], ridge__sample_weight=WEIGHTS[train])
        assert score == pytest.approx(function(AMOUNT[test], fitted.predict(X.iloc[test]), sample_weight=WEIGHTS[test]))


def test_scorers_get_scikit_learns_values():
    scoring = {
        "f2": metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label="no"),
        "accuracy": "accuracy",
        "area": "roc_auc",
        "brier": metrics.make_scorer(metrics.brier_score_loss, response_method="predict_proba", pos_label="no"),
    }
    assert assert_same_scores(LOGISTIC, X, LABEL, scoring).names == list(scoring)


def mean_margin(model, rows, labels):
    signs = np.where(labels == model.classes_[1], 1, -1)
    return np.mean(signs * model.decision_function(rows) * model.predict_proba(rows)[:, 1])


@pytest.mark.parametrize("model", [LOGISTIC, dmlx.LogisticRegression(), make_pipeline(dmlx.StandardScaler(), LOGISTIC)])
def test_scorers_get_decision_values_beside_probabilities(model):
    hinge = metrics.make_scorer(metrics.hinge_loss, greater_is_better=False, response_method="decision_function")
    result = assert_same_scores(model, X, LABEL, {"hinge": hinge, "margin": mean_margin})
    assert result.greater_is_better.all()


@pytest.mark.slow
def test_a_module_that_the_workers_lack_is_an_error_and_closes_none(cluster, tmp_path, monkeypatch):
    (tmp_path / "local_models.py").write_text(
        "from sklearn.linear_model import Ridge\nclass Model(Ridge): pass\ndef error(a, b): return abs(a - b).max()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("local_models")
    workers = set(cluster.nthreads())
    model = module.Model()
    ridge = linear_model.Ridge().fit(X, AMOUNT)
    for call in (
        lambda: dmlx.cross_validate(model, X, AMOUNT, cv=2),
        lambda: dmlx.AdaBoostRegressor(model, n_estimators=2).fit(X, AMOUNT),
        lambda: dmlx.cross_validate(ridge, X, AMOUNT, cv=2, scoring=module.error),
        lambda: dmlx.evaluate(ridge, X, AMOUNT, scoring=module.error),
    ):
        with pytest.raises(dmlx.DmlxError, match=r"cannot load a function.*No module named"):
            call()
    assert set(cluster.nthreads()) == workers


def test_a_function_gets_the_intervals_of_the_same_built_in_metric():
    def error(truth, predicted):
        return np.abs(truth - predicted).mean()

    scoring = [error, "mae", lambda truth, predicted: -error(truth, predicted)]
    result = dmlx.cross_validate(dmlx.LinearRegression(), X, AMOUNT, groups="b c", scoring=scoring, n_resamples=20)
    assert_allclose(result.summary.loc["error"], result.summary.loc["mae"])
    assert result.greater_is_better.to_dict() == {"error": False, "mae": False, "lambda": True}
    areas = dmlx.cross_validate(LOGISTIC, X, LABEL, cv=2, scoring=[metrics.roc_auc_score, "roc_auc"], n_resamples=9)
    assert_allclose(*areas.distribution.to_numpy().T)


@pytest.mark.slow
def test_searches_comparisons_and_diagnostics_take_them(cluster):
    ridge = linear_model.Ridge()
    options = {"scoring": metrics.median_absolute_error, "n_resamples": 5}
    search = dmlx.GridSearchCV(ridge, {"alpha": [1e6, 1.0]}, cv=CV, **options).fit(X, AMOUNT)
    assert search.best_estimator_.alpha == 1
    assert search.score(X, AMOUNT) == metrics.median_absolute_error(AMOUNT, search.best_estimator_.predict(X))
    assert (
        dmlx.compare({"poor": linear_model.Ridge(1e6), "search": search}, RAW, AMOUNT, cv=2, **options).best == "search"
    )
    importances = dmlx.permutation_importance(search.best_estimator_, X, AMOUNT, n_repeats=2, **options)
    assert importances.summary.index[-1] == "flag"
    curve = dmlx.validation_curve(ridge, RAW, AMOUNT, param_name="alpha", param_range=[1, 1e6], cv=2, **options)
    assert curve.summary["validation"].is_monotonic_increasing
    assert dmlx.learning_curve(ridge, RAW, AMOUNT, train_sizes=[0.5, 1.0], cv=2, **options).values == [100, 200]
    parts = dmlx.bias_variance(ridge, RAW, AMOUNT, n_rounds=3)
    assert parts.variance < parts.bias


class ThreadCounter(RegressorMixin, BaseEstimator):
    def __init__(self, n_jobs=-1):
        self.n_jobs = n_jobs

    def fit(self, X, y):
        self.threads_ = {
            self.n_jobs,
            *(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"),
        }

    def predict(self, X):
        return X["a"]


def test_a_fit_has_one_thread():
    result = dmlx.cross_validate(ThreadCounter(), RAW.fillna({"a": 0}), AMOUNT, cv=2, n_resamples=0)
    assert [model.threads_ for model in result.estimators] == [{1}, {1}]


def test_what_cannot_work_is_refused(tune, tmp_path):
    ridge = linear_model.Ridge()
    for scoring, options, words in [
        (lambda estimator, X, y: X["a"].mean(), {}, "It reads X, but may only pass that to predict"),
        (lambda estimator, X, y: estimator.predict([[0, 0, 0]]).sum(), {}, "predictions of other rows"),
        (lambda truth, predicted: truth, {}, "must return one number"),
        (lambda truth, predicted: 1, {}, "Cannot tell whether a higher"),
        (lambda truth, predicted: 1, {"sample_weight": WEIGHTS}, "no parameter sample_weight"),
    ]:
        with pytest.raises(dmlx.DmlxError, match=words):
            dmlx.cross_validate(ridge, X, AMOUNT, scoring=scoring, **options)
    for other in (preprocessing.StandardScaler(), linear_model.Ridge, "ridge"):
        with pytest.raises(dmlx.DmlxError, match="Expected a"):
            dmlx.cross_validate(other, X, AMOUNT)
    search = dmlx.GridSearchCV(ridge, {"alpha": [1]}, cv=2, n_resamples=0).fit(RAW, AMOUNT)
    for model in (search, search.best_estimator_, make_pipeline(dmlx.StandardScaler(), ridge).fit(X, AMOUNT)):
        with pytest.raises(dmlx.DmlxError, match=r"Cannot save a sklearn.*Ridge"):
            dmlx.save(model, tmp_path / "model.dmlx")
    tune(scikit_learn_memory_share=7000 / engine.worker_memory())
    with pytest.raises(dmlx.DmlxError, match=r"Ridge is fitted in one task, and 320 rows.*Use fewer rows"):
        dmlx.cross_validate(ridge, X, AMOUNT)
