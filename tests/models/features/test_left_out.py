"""A useless column is left out, and a useful one is not, however its effect is hidden."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from sklearn.base import clone

import dmlx
from dmlx.data.dataset import Inputs
from dmlx.models.features.inner_folds import with_inner_folds

N_ROWS = 1500
WORDS = np.array([f"word{number}" for number in range(100)])


def columns(seed=0):
    rng = np.random.default_rng(seed)
    level = rng.integers(0, 50, N_ROWS)
    flag = rng.integers(0, 2, N_ROWS)
    rows = pd.DataFrame({"x": rng.normal(size=N_ROWS), "flag": flag.astype(str), "shop": level.astype(str)})
    rows["when"] = pd.to_datetime(rng.integers(10**9, 2 * 10**9, N_ROWS), unit="s")
    rows["number"] = rng.permutation(N_ROWS)
    rows["note"] = list(map(" ".join, rng.choice(WORDS, (N_ROWS, 6))))
    effects = {
        "shop": np.sin(level**2),
        "when": np.sign(rows["when"].dt.hour - 11.5),
        "number": np.sign(rows["number"] - N_ROWS / 2),
        "note": rows["note"].str.contains(r"\bword7\b") * 3.0,
    }
    return rows, {name: np.asarray(effect - effect.mean()) for name, effect in effects.items()}, 2 * flag - 1


@pytest.mark.parametrize("name", ["shop", "when", "number", "note"])
@pytest.mark.parametrize("way", ["behind a number", "with a category", "with a square", "beside an outlier"])
def test_a_hidden_effect_is_kept(name, way):
    rows, effects, sign = columns()
    x = rows["x"].to_numpy()
    y = {
        "behind a number": 30 * x + effects[name],
        "with a category": sign * effects[name],
        "with a square": (np.abs(x) - 0.8) * effects[name],
        "beside an outlier": np.append(1e9, effects[name][1:]),
    }[way]
    y = y + np.random.default_rng(1).normal(0, 0.2, N_ROWS)
    assert dmlx.DecisionTreeRegressor(max_depth=2).fit(rows[["x", "flag", name]], y).left_out_ == []


def test_an_effect_behind_the_last_of_many_columns_is_kept():
    rows, effects, _ = columns()
    wide = pd.DataFrame(np.random.default_rng(1).normal(size=(N_ROWS, 40))).add_prefix("x").assign(shop=rows["shop"])
    assert dmlx.LinearRegression().fit(wide, 30 * wide["x39"].to_numpy() + effects["shop"]).left_out_ == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [dmlx.RandomForestRegressor(5), dmlx.BaggingRegressor(n_estimators=3), dmlx.AdaBoostRegressor(n_estimators=3)],
    ids=lambda model: type(model).__name__,
)
def test_random_columns_change_nothing(model):
    rows, _, sign = columns()
    y = rows["x"].to_numpy() + sign + np.random.default_rng(1).normal(size=N_ROWS)
    fitted = clone(model).fit(rows, y)
    assert fitted.left_out_ == ["shop", "when", "number", "note"]
    assert_array_equal(fitted.predict(rows), clone(model).fit(rows[["x", "flag"]], y).predict(rows))
    if hasattr(model, "max_features"):
        assert clone(model).set_params(max_features=6).fit(rows, y).score(rows, y) > 0.5


def test_a_linear_model_keeps_the_fixed_effects_of_its_groups():
    rows, effects, _ = columns()
    rows = rows[["x", "shop"]].assign(x=rows["x"] + effects["shop"])
    y = rows["x"].to_numpy() + 3 * effects["shop"]
    model = dmlx.LinearRegression().fit(rows, y, groups=rows["shop"].to_numpy())
    assert model.summary.loc["x", "coefficient"] == pytest.approx(1)


@pytest.mark.parametrize(
    "model", [dmlx.GradientBoostingClassifier(learning_rate=0.5), dmlx.LogisticRegression()], ids=str
)
def test_aggregated_rows_are_read_as_they_are(model):
    rng = np.random.default_rng(0)
    shop, kind = rng.integers(0, [[100], [4]], (2, 20_000))
    rows = pd.DataFrame(
        {"shop": shop.astype(str), "kind": kind.astype(str), "y": np.sin(shop**2) > rng.normal(size=20_000)}
    )
    counted = rows.groupby(["shop", "kind", "y"]).size().reset_index(name="n")
    fitted = clone(model).fit(counted, "y", sample_weight="n")
    assert not hasattr(fitted, "generated_")
    best = ndtr(np.sin(shop**2))
    assert np.abs(fitted.predict_proba(rows)[:, 1] - best).mean() < 0.07


@pytest.mark.parametrize("gap", [0, 1, 10, 11, 25])
def test_inner_folds_in_time_leave_the_gap(gap):
    days = np.arange(80)
    inputs = Inputs.of(pd.DataFrame({"day": days, "y": days}), "y").ordered_in_time("day", is_feature=False, gap=gap)
    table, folds = with_inner_folds(inputs, 8, 0)
    fold = folds.of(table.to_arrow())
    distances = (days[:, None] - days)[folds.learns_from[fold][:, fold]]
    assert gap < distances.min() <= gap + 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", [dmlx.BaggingRegressor, dmlx.AdaBoostRegressor])
def test_an_ensemble_generates_the_features_of_its_trees_from_text(kind, tmp_path):
    (rows, effects, _), (test, test_effects, _) = columns(), columns(seed=1)
    model = kind(dmlx.DecisionTreeRegressor(max_depth=4), n_estimators=3).fit(rows, effects["note"] + effects["when"])
    assert model.score(test, test_effects["note"] + test_effects["when"]) > 0.95
    assert model.feature_importances_[[3, 5]].sum() > 0.95
    dmlx.save(model, tmp_path / "model.dmlx")
    assert_array_equal(dmlx.load(tmp_path / "model.dmlx").predict(dmlx.as_table(test)).compute(), model.predict(test))
    if kind is dmlx.BaggingRegressor:
        assert model.oob_score_ > 0.95
        explained = dmlx.explain(model, test[:20])
        assert_allclose(explained.to_pandas().sum(axis=1), model.predict(test[:20]), atol=1e-5)


@pytest.mark.slow
def test_a_forest_on_text_alone_gives_moderate_probabilities():
    rows, effects, _ = columns()
    labels = effects["note"] + np.random.default_rng(1).normal(size=N_ROWS) > 0
    chances = dmlx.RandomForestClassifier(20).fit(rows[["note"]], labels).predict_proba(columns(1)[0][["note"]])[:, 1]
    assert chances[columns(1)[1]["note"] < 0].std() < 0.12
