"""Calendar parts, against pandas, and the machinery that all generated features share."""

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest

import dmlx

PARTS = {"hour": "hour", "weekday": "day_of_week", "day": "day", "month": "month"}


def events(n_rows=3000, zone="America/New_York", seed=0):
    rng = np.random.default_rng(seed)
    when = pd.Series(pd.to_datetime(rng.integers(-(10**9), 2 * 10**9, n_rows), unit="s", utc=True))
    when = when.dt.tz_convert(zone)
    effect = (when.dt.hour == 17) * 3.0 + (when.dt.day_of_week == 5) * 2 + (when.dt.day == 1) * 4
    effect += when.dt.month == 7
    rows = pd.DataFrame({"when": when, "x": rng.normal(size=n_rows), "shop": rng.choice(list("abc"), n_rows)})
    rows["y"] = effect + rows["x"] + 0.01 * rng.normal(size=n_rows)
    return rows


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kathmandu", "Australia/Lord_Howe", "UTC", None])
def test_parts_equal_those_of_pandas(zone):
    rows = events(zone=zone)
    (generator,) = dmlx.LinearRegression().fit(rows, "y").generated_.generators
    around_changes = pd.to_datetime(np.r_[generator.changes[:250] - 1, generator.changes[:250]], unit="s", utc=True)
    when = pd.concat([rows["when"].where(rows.index > 0), pd.Series(around_changes).dt.tz_convert(zone)])
    made = generator.add_to_rows(pa.table({"when": when}))
    for part, attribute in PARTS.items():
        np.testing.assert_array_equal(made[f"when ({part})"], getattr(when.dt, attribute).astype(float))


def test_a_linear_model_recovers_the_effects():
    model = dmlx.LinearRegression().fit(events(), "y")
    effects = model.summary["coefficient"]
    assert effects["when (hour)=17"] - effects["when (hour)=3"] == pytest.approx(3, abs=0.01)
    assert model.score(events(seed=1), "y") > 0.999
    assert model.input_columns == ["when", "x", "shop"]
    assert dmlx.LinearRegression(generate_features=False).fit(events(), "y").score(events(seed=1), "y") < 0.5


def test_a_date_gives_no_hour_and_noise_gives_nothing():
    rows = events()
    dates = dmlx.LinearRegression().fit(rows.assign(when=rows["when"].dt.date), "y")
    assert dates.generated_.generators[0].parts == ["weekday", "day", "month"]
    noise = dmlx.LinearRegression().fit(rows.assign(when=events(seed=5)["when"]), "y")
    assert not hasattr(noise, "generated_")


@pytest.mark.parametrize(
    "model",
    [
        dmlx.LinearRegression(),
        dmlx.GradientBoostingRegressor(n_estimators=40, learning_rate=0.3, n_iter_no_change=5),
        dmlx.RandomForestRegressor(5, max_features=None, oob_importance=True),
    ],
    ids=lambda model: type(model).__name__,
)
def test_every_way_to_predict_agrees(model, tmp_path):
    model.fit(events(), "y")
    test = events(200, seed=1)
    test.loc[3, "when"] = pd.NaT
    expected = model.predict(test)
    assert model.score(test, "y") > 0.8
    np.testing.assert_array_equal(model.predict(test.assign(when=test["when"].dt.tz_convert("Asia/Tokyo"))), expected)
    np.testing.assert_allclose([model.predict(row)[0] for row in test[:20].to_dict("records")], expected[:20])
    dmlx.save(model, tmp_path / "model.dmlx")
    lazy = dmlx.predict(dmlx.load(tmp_path / "model.dmlx"), dmlx.as_table(test))
    np.testing.assert_array_equal(lazy.to_pandas()["prediction"], expected)
    session = onnxruntime.InferenceSession(dmlx.to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(None, dmlx.onnx_inputs(model, test))[0], expected, atol=1e-6)
    for importances in ("feature_importances_", "oob_importances_"):
        if hasattr(model, importances):
            assert getattr(model, importances).argsort().tolist() == [2, 1, 0]


def test_trees_leave_out_a_random_time_and_a_hidden_effect_is_found():
    rows = events()
    noise = dmlx.DecisionTreeRegressor().fit(rows.assign(when=events(seed=5)["when"]), "y")
    np.testing.assert_array_equal(
        noise.predict(rows), dmlx.DecisionTreeRegressor().fit(rows.iloc[:, 1:], "y").predict(rows)
    )
    hidden = rows.assign(y=100 * rows["x"] + (rows["when"].dt.hour == 17))
    assert "when (hour)=17" in dmlx.LinearRegression().fit(hidden, "y").term_names_


def test_linear_members_of_an_ensemble_generate_features():
    assert dmlx.BaggingRegressor(dmlx.LinearRegression(), 2).fit(events(), "y").score(events(seed=1), "y") > 0.99


def test_contradictory_parameters_are_refused():
    with pytest.raises(dmlx.DmlxError, match="needs generate_features"):
        dmlx.LinearRegression(text_features=["shop"], generate_features=False).fit(events(50), "y")
    with pytest.raises(dmlx.DmlxError, match="both text_features and categorical_features"):
        dmlx.LinearRegression(text_features=["shop"], categorical_features=[2]).fit(events(50), "y")
