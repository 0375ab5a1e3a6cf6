"""Target statistics, counts and combinations of categories, and the leaving out of useless ids."""

import warnings
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import dmlx
from dmlx.data.dataset import Inputs
from dmlx.models.features import categories
from dmlx.models.features.inner_folds import with_inner_folds
from dmlx.models.features.planning import plan_features
from dmlx.models.features.request import FeatureRequest
from tests.helpers import model_bytes

pytestmark = pytest.mark.filterwarnings("ignore::dmlx.UnseenCategoryWarning")

MODELS = [
    dmlx.GradientBoostingRegressor(20, learning_rate=0.3),
    dmlx.RandomForestRegressor(10),
    dmlx.DecisionTreeRegressor(),
    dmlx.LinearRegression(),
]


def sales(n_rows=3000, n_users=1000, seed=0):
    rng = np.random.default_rng(seed)
    user = rng.integers(0, n_users, n_rows)
    rows = pd.DataFrame({"user": user.astype(str), "x": rng.normal(size=n_rows)})
    rows["y"] = np.sin(user**2) + rows["x"] + 0.1 * rng.normal(size=n_rows)
    return rows


def crossed(n_rows=4000, seed=0):
    """The target depends on the combination of a shop and an item, and on neither alone."""
    rng = np.random.default_rng(seed)
    shop, item, other = rng.integers(0, 25, (3, n_rows))
    rows = pd.DataFrame({"shop": shop.astype(str), "item": item, "other": other.astype(str)})
    rows["y"] = np.sin((shop + 25 * item) ** 2) + 0.1 * rng.normal(size=n_rows)
    return rows.assign(shop=rows["shop"].where(shop > 0), item=rows["item"].astype("category"))


def training_features(inputs):
    return plan_features(inputs, FeatureRequest("boosting", "response", (), None, 0)).table.to_pandas()


def names_of(model):
    return [column.name for column in model.generated_.features]


@pytest.mark.slow
@pytest.mark.parametrize("roles", [{}, {"groups": "day"}, {"in_time": True, "time": "day"}], ids=str)
def test_training_rows_get_the_sums_of_the_folds_that_they_may_see(roles):
    rows = sales(n_users=300).assign(day=np.arange(3000) % 40)
    inputs = replace(Inputs.of(rows, "y"), **roles)
    made = training_features(inputs)
    table, folds = with_inner_folds(inputs, 8 if inputs.in_time else 5, 0)
    fold = folds.of(table.to_arrow())
    sees = (rows["user"].to_numpy()[:, None] == rows["user"].to_numpy()) & folds.learns_from[fold][:, fold]
    days = rows["day"].to_numpy()
    assert not sees.diagonal().any()
    assert not roles or not (sees & (days[:, None] == days)).any()
    assert not inputs.in_time or not (sees & (days[:, None] < days)).any()
    assert_allclose(made["user (count)"], np.log2(1 + sees.sum(axis=1)), atol=0.25)
    sums = sees @ ((rows["y"] - rows["y"].mean()) / rows["y"].std(ddof=0))
    # The variance within a level is twice that between levels.
    assert_allclose(made["user (target)"], sums / (sees.sum(axis=1) + 2), atol=0.15)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(
    "n_ids", [pytest.param(60, marks=pytest.mark.slow), 1000, pytest.param(10**9, marks=pytest.mark.slow)]
)
def test_a_random_id_changes_nothing(model, n_ids):
    rows = sales(2000, n_users=20)
    with_id = rows.assign(id=np.random.default_rng(1).integers(0, n_ids, len(rows)).astype(str))
    fitted = clone(model).fit(with_id, "y")
    with warnings.catch_warnings(action="error"):
        predicted = fitted.predict(with_id.assign(id="new"))
    assert_array_equal(predicted, clone(model).fit(rows, "y").predict(rows))
    assert fitted.feature_kinds_["id"] == "categorical"


@pytest.mark.parametrize("effect", ["hidden", "slope", "missing", "rare"])
def test_an_id_that_matters_in_another_way_is_kept(effect):
    rng = np.random.default_rng(0)
    level = rng.integers(0, 100, 2000)
    x = rng.normal(size=2000)
    is_odd = level < 5
    ids, y = {
        "hidden": (level.astype(str), 100 * x + np.sin(level**2)),
        "slope": (level.astype(str), x * np.sin(level**2)),
        "missing": (np.where(is_odd, None, np.arange(2000).astype(str)), x + 2 * is_odd),
        "rare": (np.where(is_odd, np.arange(2000).astype(str), "usual"), x + 2 * is_odd),
    }[effect]
    rows = pd.DataFrame({"id": ids, "x": x, "y": y})
    assert dmlx.DecisionTreeRegressor().fit(rows, "y").feature_importances_[0] > 0


def test_an_id_that_is_the_group_is_left_out():
    rows = sales(n_users=200)
    assert names_of(dmlx.DecisionTreeRegressor().fit(rows, "y", groups=rows["user"].to_numpy())) == ["x"]


def test_no_column_is_left_out_where_it_cannot_be_tested():
    rows = sales(n_users=200)
    for options in ({"groups": np.zeros(len(rows))}, {"sample_weight": np.where(rows.index == 0, 1e9, 1)}):
        assert not hasattr(dmlx.DecisionTreeRegressor().fit(rows, "y", **options), "generated_")


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["even", "near-constant"])
def test_training_and_out_of_bag_scores_show_no_leak(shape):
    """The id has a real but small effect, so that it gets statistics, from which deep trees might read targets."""
    rng = np.random.default_rng(0)
    user = rng.integers(0, 4000, 40_000) * (rng.random(40_000) < (1 if shape == "even" else 0.3))
    rows = pd.DataFrame({"user": user.astype(str), "x": rng.normal(size=40_000)})
    rows["y"] = 0.8 * np.sin(user**2) + rng.normal(size=40_000)
    train, test = rows[:20_000], rows[20_000:]
    forest = dmlx.RandomForestRegressor(40, oob_score=True).fit(train, "y")
    assert "user (target)" in names_of(forest)
    assert forest.oob_score_ < forest.score(test, "y") + 0.02
    boosting = dmlx.GradientBoostingRegressor(30, max_depth=3).fit(train, "y")
    assert boosting.history_[-1] > 0.95 * boosting.fit(train, "y", X_val=test).validation_history_[-1]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS[:2], ids=lambda model: type(model).__name__)
def test_a_combination_is_found_and_every_way_to_predict_agrees(model, tmp_path):
    model = clone(model).fit(crossed(), "y")
    (generator,) = model.generated_.generators
    assert {frozenset(origin) for origin in generator.origins} == {frozenset({"shop", "item"})}
    assert model.score(crossed(seed=1), "y") > 0.85
    assert model.feature_importances_.argmin() == 2
    test = crossed(100, seed=1).astype({"item": int}).drop(columns="y")
    test.loc[:4, "shop"] = "new"
    test.loc[3:8, "item"] = 99
    expected = model.predict(dmlx.as_table(test)).compute()
    assert_array_equal([model.predict(row)[0] for row in test.to_dict("records")], expected)
    dmlx.save(model, tmp_path / "model.dmlx")
    assert_array_equal(dmlx.load(tmp_path / "model.dmlx").predict(test), expected)
    session = onnxruntime.InferenceSession(dmlx.to_onnx(model).SerializeToString())
    assert_allclose(session.run(None, dmlx.onnx_inputs(model, test))[0], expected, atol=1e-6)


def test_few_levels_give_no_features_and_a_linear_model_keeps_its_terms():
    assert not hasattr(dmlx.DecisionTreeRegressor().fit(sales(n_users=30), "y"), "generated_")
    assert not hasattr(dmlx.LinearRegression(alpha=0.001).fit(sales(n_users=300), "y"), "generated_")


@pytest.mark.parametrize(("n_classes", "n_statistics"), [(2, 1), (3, 3), (200, 10)])
def test_the_statistics_of_many_classes_are_bounded(n_classes, n_statistics):
    train, test = (sales(n_users=400, seed=seed)[["user"]] for seed in (0, 1))
    model = dmlx.DecisionTreeClassifier().fit(train, train["user"].to_numpy(int) % n_classes)
    assert sum("(target" in name for name in names_of(model)) == n_statistics
    assert model.score(test, test["user"].to_numpy(int) % n_classes) > 0.8


@pytest.mark.slow
def test_beyond_the_limit_the_heaviest_levels_are_kept_however_the_work_is_cut(monkeypatch, tune):
    monkeypatch.setattr(categories, "MAX_KEPT_LEVELS", 500)
    monkeypatch.setattr(categories, "MAX_LEVELS", 500)
    tune(max_block_rows=1024)
    rows = pd.concat([sales(4000, 100), sales(2000, 10**6)]).sample(frac=1, random_state=0)
    for model in (MODELS[0], MODELS[3]):
        fitted = clone(model).fit(rows, "y")
        assert (len(fitted.columns_[0].levels), fitted.columns_[0].partial) == (500, True)
        assert fitted.score(sales(1000, 100, seed=1), "y") > 0.9
        with dmlx.engine.limited_threads(1):
            assert model_bytes(clone(model).fit(rows, "y")) == model_bytes(fitted)


@pytest.mark.slow
def test_a_tree_takes_more_levels_than_its_bins_can_number():
    model = dmlx.GradientBoostingRegressor(10, learning_rate=0.5).fit(sales(210_000, 70_000), "y")
    assert names_of(model) == ["x", "user (count)", "user (target)"]
    assert model.score(sales(1000, 70_000, seed=1), "y") > 0.75


def test_folds_in_time_reach_the_inner_folds(monkeypatch):
    seen = []
    original = categories.with_inner_folds
    monkeypatch.setattr(categories, "with_inner_folds", lambda *args: seen.append(original(*args)) or seen[-1])
    with dmlx.engine.in_this_process():
        dmlx.cross_validate(MODELS[2], sales(600, 50), "y", cv=dmlx.TimeSeriesSplit(2))
    assert [folds.is_forward for _, folds in seen] == [True, True]
