"""SciPy sparse matrices and pandas sparse columns give the models and scores that the same dense rows do."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline

import dmlx

RNG = np.random.default_rng(0)
DENSE = RNG.standard_normal((400, 40)) * (RNG.random((400, 40)) < 0.07)
DENSE[:, 0] = RNG.standard_normal(400)
DENSE[:, 1] = RNG.integers(0, 3, 400)
DENSE[::9, 2] = np.nan
SPARSE = sparse.csr_array(DENSE)
TARGET = np.nansum(DENSE, axis=1)
WEIGHTS = RNG.random(400).round(1)


def slow(model):
    return pytest.param(model, marks=pytest.mark.slow)


MODELS = [
    dmlx.LinearRegression(),
    dmlx.GradientBoostingRegressor(3, min_samples_leaf=3, categorical_features=[1]),
    dmlx.DecisionTreeClassifier(max_depth=4),
    slow(dmlx.LogisticRegression()),
    slow(dmlx.LogisticRegression(solver="sgd")),
    slow(dmlx.GradientBoostingClassifier(5, min_samples_leaf=3, n_iter_no_change=2)),
    slow(dmlx.RandomForestRegressor(3)),
    slow(dmlx.BaggingClassifier(n_estimators=3, max_features=0.5)),
    slow(dmlx.BaggingRegressor(dmlx.LinearRegression(), n_estimators=2)),
    slow(dmlx.AdaBoostClassifier(n_estimators=3)),
    slow(dmlx.KNeighborsRegressor()),
    slow(dmlx.KMeans(3)),
]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_the_model_is_that_of_the_dense_rows(model):
    y = TARGET > 0 if is_classifier(model) else TARGET
    expected = clone(model).fit(DENSE, y, sample_weight=WEIGHTS)
    actual = clone(model).fit(SPARSE, y, sample_weight=WEIGHTS)
    assert np.array_equal(actual.predict(DENSE), expected.predict(DENSE))
    assert np.allclose(actual.predict(SPARSE.tocsc()), expected.predict(DENSE), rtol=1e-12, atol=1e-12)
    written = dmlx.predict(actual, SPARSE, keep="x0").to_pandas()
    assert np.allclose(written[["x0", "prediction"]].astype(float).T, [DENSE[:, 0], expected.predict(DENSE)])
    assert actual.score(SPARSE, y) == pytest.approx(expected.score(DENSE, y), rel=1e-12)
    with pytest.raises(dmlx.DmlxError, match="X has 39 features"):
        actual.predict(SPARSE[:, 1:])


@pytest.mark.parametrize("model", MODELS[:2], ids=["linear", "boosting"])
def test_a_frame_may_mix_sparse_columns_with_others(model):
    dense = pd.DataFrame(DENSE).add_prefix("word ").assign(city=np.where(TARGET > 1, "Oslo", "Rome"), price=TARGET)
    mixed = dense.astype({name: pd.SparseDtype(float, 0) for name in dense.columns[3:40]})
    expected = clone(model).fit(dense, "price").predict(dense)
    fitted = clone(model).fit(mixed, "price")
    assert np.array_equal(fitted.predict(dense), expected)
    assert np.allclose(fitted.predict(mixed.iloc[:, ::-1]), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("is_small", [True, False])
def test_cross_validation_searches_and_pipelines(is_small, tune):
    tune(max_small_job_cells=10**6 if is_small else 0)
    trees = dmlx.GradientBoostingRegressor(3, min_samples_leaf=3)
    for model in (trees, make_pipeline(dmlx.StandardScaler(), dmlx.LinearRegression())):
        actual, expected = (dmlx.cross_validate(model, X, TARGET, cv=3).summary for X in (SPARSE, DENSE))
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)
    actual, expected = (dmlx.GridSearchCV(trees, {"max_bins": [4, 99]}, cv=2).fit(X, TARGET) for X in (SPARSE, DENSE))
    assert np.array_equal(actual.predict(SPARSE), expected.predict(DENSE))


@pytest.mark.slow
def test_boosting_takes_more_features_than_a_node_can_number(tmp_path):
    narrow = np.nan_to_num(DENSE[:, 2:])
    places = np.linspace(5, 69_999, narrow.shape[1]).astype(int)
    rows = sparse.csr_array(narrow)
    wide = sparse.csr_array((rows.data, places[rows.indices], rows.indptr), shape=(400, 70_000))
    model = dmlx.GradientBoostingRegressor(4, min_samples_leaf=3).fit(wide, TARGET, X_val=wide, y_val=TARGET)
    reference = clone(model).fit(narrow, TARGET)
    assert model.tree_features_.max() > 2**16
    assert model.feature_importances_[places] == pytest.approx(reference.feature_importances_, abs=0.05)
    errors = [np.mean((stage - TARGET) ** 2) for stage in model.staged_predict(wide)]
    assert np.allclose(errors / model.history_, errors[0] / model.history_[0])
    assert np.allclose(model.validation_history_, model.history_)
    dmlx.save(model, tmp_path / "model")
    assert np.array_equal(dmlx.load(tmp_path / "model").predict(wide[:3].toarray()), model.predict(wide)[:3])
    with pytest.raises(dmlx.DmlxError, match="at most 65,535 features"):
        dmlx.DecisionTreeRegressor().fit(wide, TARGET)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS[:2], ids=["linear", "boosting"])
def test_a_cluster_fits_several_blocks_as_one_process_fits_the_dense_rows(model, request):
    dense = np.tile(DENSE, (350, 1))
    y = np.tile(TARGET, 350) + np.random.default_rng(1).standard_normal(len(dense))
    expected = clone(model).fit(dense, y)
    request.getfixturevalue("cluster")
    actual = clone(model).fit(sparse.csr_array(dense), y)
    assert np.array_equal(actual.predict(DENSE), expected.predict(DENSE))
    assert actual.score(sparse.csr_array(dense), y) == pytest.approx(expected.score(dense, y))


def test_a_transformer_gives_what_it_does_for_dense_rows():
    assert np.array_equal(*(dmlx.StandardScaler().fit_transform(X) for X in (SPARSE, DENSE)), equal_nan=True)
