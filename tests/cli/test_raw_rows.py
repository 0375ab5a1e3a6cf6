"""A run's model takes raw rows, and every way of scoring them agrees."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import Pipeline

import dmlx
from dmlx.pipeline import checks, preparation
from tests.cli.calling import as_json, invoke

DERIVE = {"side": "sqrt(area)", "area": "ln(area)", "rooms": "rooms + area", "dear": "price > 250000"}
PIPELINE = f"""\
data: {{path: homes.parquet, derive: {DERIVE}, target: price, features: [side, area, age]}}
models:
  plain: {{type: LinearRegression}}
  scaled: {{type: DecisionTreeRegressor, max_depth: 4, steps: [{{type: Derive, expressions: {{area: area * 2}}}}]}}
evaluate: {{cv: 2, n_resamples: 0}}
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory, shared_scheduler):
    home, rng = tmp_path_factory.mktemp("raw"), np.random.default_rng(0)
    area = np.exp(rng.normal(7, 0.5, 300))
    homes = pd.DataFrame({"area": area, "rooms": 3, "age": rng.integers(0, 90, 300), "price": 200 * area})
    homes.to_parquet(home / "homes.parquet")
    homes[["age", "area"]].to_parquet(home / "new.parquet")
    (home / "p.yaml").write_text(PIPELINE)
    as_json("run", str(home / "p.yaml"), "--out", str(home / "run"), "--scheduler", shared_scheduler)
    derived = dmlx.as_table(homes).assign(**DERIVE).select(["side", "area", "age", "price"]).to_arrow()
    dmlx.save(plain := dmlx.LinearRegression().fit(derived, "price"), home / "without-derives.dmlx")
    tree = dmlx.DecisionTreeRegressor(max_depth=4).fit(derived, "price")
    return home, homes, {"plain": plain.predict(derived), "scaled": tree.predict(derived)}


@pytest.fixture
def folder(finished, monkeypatch):
    monkeypatch.chdir(finished[0])


@pytest.mark.parametrize("name", ["plain", "scaled"])
def test_the_command_python_and_onnx_agree(finished, dmlx_command, tmp_path, name):
    (_, homes, expected), path = finished, f"run/models/{name}.dmlx"
    assert dmlx_command("predict", path, "new.parquet", "--out", str(tmp_path / "scored"))[0] == 0
    assert_allclose(pd.read_parquet(tmp_path / "scored")["prediction"], expected[name])
    assert_allclose(dmlx.load(path).predict(pd.read_parquet("new.parquet")), expected[name])
    printed = invoke("export", path, "--onnx", "--out", str(tmp_path / "model.onnx")).stdout.splitlines()
    assert printed[1:4] == ["Inputs:", "  area: float64; null is NaN", "  age: float64; null is NaN"]
    inputs = {column: homes[column].to_numpy(float) for column in ("area", "age")}
    assert_allclose(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0], expected[name])


@pytest.mark.parametrize("path", ["run/models/plain.dmlx", "without-derives.dmlx"])
def test_a_pipeline_file_derives_once_and_keeps_the_inputs_values(finished, dmlx_command, tmp_path, path):
    _, homes, expected = finished
    options = "--pipeline", "p.yaml", "--keep", "area", "--keep", "dear", "--out", str(tmp_path)
    assert dmlx_command("predict", path, "homes.parquet", *options)[0] == 0
    scored = pd.read_parquet(tmp_path)
    assert_allclose(scored.pop("prediction"), expected["plain"])
    assert scored.equals(pd.DataFrame({"area": homes["area"], "dear": homes["price"] > 250_000}))


def test_a_pipeline_file_that_contradicts_the_model_is_refused(dmlx_command, tmp_path):
    Path(other := tmp_path / "other.yaml").write_text(PIPELINE.replace("ln(area)", "log(area)"))
    options = "--pipeline", str(other), "--out", str(tmp_path / "scored")
    status, output = dmlx_command("predict", "run/models/plain.dmlx", "new.parquet", *options)
    assert status == 1
    assert "derives 'area' by itself" in " ".join(output.split())


def test_resuming_a_finished_run_succeeds_and_gives_its_metrics(folder):
    again = as_json("run", "p.yaml", "--out", "run", "--resume")
    assert again["files"] == ["metrics.json", "models/plain.dmlx", "models/scaled.dmlx", "report.html", "run.json"]
    assert list(again["models"]) == ["plain", "scaled"]


def test_a_recommender_derives_its_users_ids(dmlx_command, tmp_path):
    rng = np.random.default_rng(0)
    ratings = pd.DataFrame({"name": rng.choice(list("abcABC"), 90), "code": rng.integers(0, 20, 90), "rating": 3.0})
    ratings.to_parquet(tmp_path / "ratings.parquet")
    pd.DataFrame({"name": ["B"]}).to_parquet(tmp_path / "users.parquet")
    (tmp_path / "p.yaml").write_text(
        "data: {path: ratings.parquet, target: rating, derive: {user: lower(name), item: code + 100}}\n"
        "models: {als: {type: ALSRecommender, max_iter: 1}}\nevaluate: {cv: 2, n_resamples: 0}"
    )
    assert dmlx_command("run", str(tmp_path / "p.yaml"), "--out", str(tmp_path / "run"))[0] == 0
    path = str(tmp_path / "run/models/als.dmlx")
    options = "--users", str(tmp_path / "users.parquet"), "--out", str(tmp_path / "lists"), "-n", "2"
    assert dmlx_command("recommend", path, *options)[0] == 0
    lists = pd.read_parquet(tmp_path / "lists")
    assert lists.to_dict("records") == as_json("recommend", path, "--user", "B", "-n", "2")
    assert dmlx.load(path).predict(ratings[["name", "code"]]) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(("expression", "is_refused"), [("user + 1", False), ("user + shop", True)])
def test_one_user_is_given_by_the_raw_id(dmlx_command, tmp_path, expression, is_refused):
    ratings = pd.DataFrame({"user": np.arange(30) % 5, "shop": 1, "item": np.arange(30) % 7, "rating": 3.0})
    steps = [("derive", dmlx.Derive({"user": expression})), ("model", dmlx.ALSRecommender(max_iter=1))]
    dmlx.save(Pipeline(steps).fit(ratings, "rating"), path := str(tmp_path / "model.dmlx"))
    if is_refused:
        status, output = dmlx_command("recommend", path, "--user", "2")
        assert (status, "Give --users" in " ".join(output.split())) == (1, True)
    else:
        assert [row["user"] for row in as_json("recommend", path, "--user", "2", "-n", "1")] == [3]


@pytest.mark.parametrize(
    ("derive", "target", "leaks"),
    [
        ("{twice: 2 * y, mix: twice + 9 * x}", "y", ["mix"]),
        ("{mix: y + 9 * x, y: y + 1}", "y", ["mix"]),
        ("{goal: y, mix: y + 9 * x}", "goal", ["mix"]),
        ("{goal: y - x, mix: goal + 9 * x}", "goal", ["mix"]),
        ("{goal: y - x, mix: 2 * x}", "goal", []),
    ],
)
def test_a_feature_that_is_derived_from_the_target_is_a_suspected_leak(tmp_path, derive, target, leaks):
    pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["x", "y"]).to_parquet(tmp_path / "t.parquet")
    (file := tmp_path / "p.yaml").write_text(
        f"data: {{path: t.parquet, derive: {derive}, target: {target}, features: [mix]}}\n"
        "models: {line: {type: LinearRegression}}"
    )
    assert invoke("check", str(file)).stdout.startswith("Suspected leak: 'mix'.") == bool(leaks)
    assert [leak.column for leak in checks.suspected_leaks(preparation.prepare(file))] == leaks
