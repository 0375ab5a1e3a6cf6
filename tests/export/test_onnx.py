"""ONNX Runtime runs the exported graphs, and is held to the models' own predictions."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from typer.testing import CliRunner

import dmlx
from dmlx.cli.main import app
from tests.helpers import FEATURES, mixed_table

pytestmark = pytest.mark.filterwarnings("ignore:.*new categories")

TREE, LINEAR = dmlx.DecisionTreeRegressor(), dmlx.LinearRegression()


def run(exported, inputs):
    onnx.checker.check_model(exported, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, inputs)


def assert_same(model, rows):
    predicted, *scores = run(dmlx.to_onnx(model), dmlx.onnx_inputs(model, rows))
    if not is_classifier(model):
        assert_allclose(predicted, model.predict(rows), rtol=1e-10, atol=1e-9)
        return
    expected = model.predict_proba(rows) if hasattr(model, "predict_proba") else model.decision_function(rows)
    expected = np.column_stack([-expected, expected]) if expected.ndim == 1 else expected
    assert_allclose(scores[0], expected, atol=1e-10)
    is_clear = np.diff(np.sort(expected)[:, -2:])[:, 0] > 1e-9
    assert_array_equal(predicted[is_clear], model.predict(rows)[is_clear])


def with_gaps(rows, names, seed):
    rng = np.random.default_rng(seed)
    for name in names:
        kept = pa.array(np.arange(len(rows)), mask=rng.random(len(rows)) < 0.1)
        rows = rows.set_column(rows.column_names.index(name), name, rows[name].take(kept))
    return rows


@pytest.fixture(scope="module")
def training():
    return with_gaps(mixed_table(1500), ["member", "day"], seed=0)


@pytest.fixture(scope="module")
def scoring():
    """Every feature has gaps, also those that had none in training, and some colours and ages are new."""
    rows = mixed_table(500, seed=1).select(FEATURES).to_pandas()
    rows.loc[:40, "colour"], rows.loc[30:60, "age"] = "mauve", 200
    return with_gaps(pa.table(rows), FEATURES, seed=1)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (dmlx.DecisionTreeClassifier(), "label"),
        (dmlx.DecisionTreeRegressor(categorical_features=["age", "day"]), "amount"),
        (dmlx.RandomForestClassifier(5, min_samples_leaf=3), "label"),
        (dmlx.RandomForestClassifier(5, min_samples_leaf=3, voting="hard"), "flag"),
        (dmlx.RandomForestRegressor(5), "amount"),
        (dmlx.ExtraTreesClassifier(5), "group"),
        (dmlx.ExtraTreesRegressor(5), "amount"),
        (dmlx.GradientBoostingClassifier(10), "flag"),
        (dmlx.GradientBoostingClassifier(5), "label"),
        (dmlx.GradientBoostingClassifier(5, multi_strategy="multi_output_tree"), "label"),
        (dmlx.GradientBoostingRegressor(10), "amount"),
        (dmlx.GradientBoostingRegressor(10, loss="poisson"), "amount"),
        (dmlx.LinearRegression(categorical_features=["age"]), "amount"),
        (dmlx.LogisticRegression(threshold=0.8), "flag"),
        (dmlx.LogisticRegression(fit_intercept=False), "label"),
        (dmlx.LinearSVC(), "flag"),
        (dmlx.LinearSVC(), "label"),
        (dmlx.GridSearchCV(TREE, {"max_depth": [1, 4]}, cv=2, n_resamples=0), "amount"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_every_family(training, scoring, model, target):
    assert_same(clone(model).fit(training.select([*FEATURES, target]), target), scoring)


@pytest.mark.parametrize(
    "steps",
    [
        [dmlx.SimpleImputer(add_indicator=True), dmlx.StandardScaler(), dmlx.OneHotEncoder(drop="first"), LINEAR],
        [dmlx.OneHotEncoder(categorical_features=["age"]), dmlx.SimpleImputer(strategy="median"), TREE],
        [dmlx.StandardScaler(with_mean=False, passthrough=["day"]), "passthrough", TREE],
    ],
)
def test_pipelines(training, scoring, steps):
    assert_same(clone(make_pipeline(*steps)).fit(training.select([*FEATURES, "amount"]), "amount"), scoring)


@pytest.mark.parametrize(
    "model",
    [dmlx.RandomForestClassifier(20), dmlx.GradientBoostingClassifier(30), dmlx.LogisticRegression()],
    ids=lambda model: type(model).__name__,
)
def test_adult_with_nulls_and_unseen_categories(reference_data, model):
    """The inputs are made as the manual says, without `onnx_inputs`."""
    train, test = (pd.read_parquet(reference_data / "adult" / f"{part}.parquet") for part in ("train", "test"))
    model, test = clone(model).fit(train, "income"), test.drop(columns="income")
    test = with_gaps(pa.table(test), test.columns, seed=0).to_pandas()
    texts = test.select_dtypes(exclude="number").columns
    test[texts] = test[texts].astype(object).mask(np.random.default_rng(0).random(test[texts].shape) < 0.05, "unseen")
    inputs = {name: test[name].to_numpy(np.float64) for name in test.drop(columns=texts)}
    inputs |= {name: test[name].fillna("<dmlx:null>").to_numpy(object) for name in texts}
    assert_allclose(run(dmlx.to_onnx(model), inputs)[1], model.predict_proba(test), atol=1e-10)


STEPS = np.arange(60)
CLOSE_VALUES = {
    "floats that float32 merges": pa.array(1 + STEPS * 2.0**-52),
    "infinities": pa.array([-np.inf, *(STEPS[2:] - 30.0), np.inf]),
    "integers that float64 merges": pa.array(2**62 + STEPS),
    "decimals": pa.array(STEPS).cast(pa.decimal128(22, 2)),
    "nanoseconds": pa.array(1_700_000_000 * 10**9 + STEPS, pa.timestamp("ns", "Asia/Tokyo")),
    "far dates": pa.array(2_000_000 + STEPS.astype(np.int32), pa.date32()),
    "durations": pa.array(STEPS - 30, pa.duration("ms")),
    "times of day": pa.array(STEPS, pa.time64("us")),
}


@pytest.mark.parametrize("categorical", [None, ["x"]])
@pytest.mark.parametrize("kind", CLOSE_VALUES)
def test_a_tree_tells_neighbouring_values_apart(kind, categorical):
    values = pa.concat_arrays([CLOSE_VALUES[kind], pa.nulls(1, CLOSE_VALUES[kind].type)])
    rows = pa.table({"x": values, "y": np.random.default_rng(0).permutation(61) * 1.0})
    model = dmlx.DecisionTreeRegressor(categorical_features=categorical).fit(rows, "y")
    assert_allclose(run(dmlx.to_onnx(model), dmlx.onnx_inputs(model, rows))[0], rows["y"], atol=1e-6)


def test_times_and_large_integers_are_passed_as_the_manual_says():
    rows = pd.DataFrame(
        {"when": pd.to_datetime(["2024-01-01", "2024-01-03", None] * 3), "id": 2**60 + 1024 * STEPS[:9]}
    )
    model = dmlx.LinearRegression().fit(rows, STEPS[:9] ** 2)
    inputs = {"when": rows["when"].to_numpy("datetime64[us]").view(np.int64), "id": rows["id"].to_numpy()}
    assert_allclose(run(exported := dmlx.to_onnx(model), inputs)[0], model.predict(rows))
    assert [entry.doc_string for entry in exported.graph.input] == [
        f"int64 microseconds since 1970-01-01 UTC; null is {-(2**63)}",
        f"int64; null is {-(2**63)}",
    ]


@pytest.mark.parametrize("n_levels", [1, 64, 65, 66, 130, 20_000])
def test_wide_category_sets(n_levels):
    """Alternate levels make the most runs, and a random target gives both listed and packed sets further down."""
    codes = np.arange(n_levels).repeat(2)
    rows = pa.table({"code": np.char.mod("%05d", codes), "y": 9 * (codes % 2) + np.sin(codes**2)})
    model = dmlx.DecisionTreeRegressor(max_depth=8).fit(rows, "y")
    assert_same(model, with_gaps(rows, ["code"], seed=0))


@pytest.mark.parametrize("scale", [1e-60, 1.0, 1e60])
def test_sums_keep_more_than_float32(training, scale):
    rows, target = training.select(FEATURES), scale * (1e6 + training["amount"].to_numpy())
    model = dmlx.RandomForestRegressor(20, max_depth=4).fit(rows, target)
    assert_allclose(run(dmlx.to_onnx(model), dmlx.onnx_inputs(model, rows))[0], model.predict(rows), rtol=1e-12)


@pytest.mark.parametrize("model", [TREE, make_pipeline(dmlx.StandardScaler(), LINEAR)], ids=["tree", "pipeline"])
def test_an_array_or_an_embedding_is_one_input(model):
    matrix = np.random.default_rng(0).standard_normal((100, 3))
    table = pa.table({"e": [None, *matrix[1:].tolist()], "other": matrix[::-1, 0]})
    for X, shapes in [(matrix, {"X": (100, 3)}), (table, {"e": (100, 3), "other": (100,)})]:
        fitted = clone(model).fit(X, matrix.sum(axis=1))
        assert {name: array.shape for name, array in dmlx.onnx_inputs(fitted, X).items()} == shapes
        assert_same(fitted, X)


def test_columns_may_have_the_names_of_outputs_and_dates_may_be_classes(training):
    names = ["prediction", "probabilities", "constant_5", "a b/é", "Equal_6", "y"]
    days = pa.array(training["flag"].to_numpy().astype(np.int32), pa.date32())
    rows = training.select(FEATURES).append_column("y", days).rename_columns(names)
    exported = dmlx.to_onnx(model := dmlx.DecisionTreeClassifier().fit(rows, "y"))
    assert [entry.name for entry in exported.graph.output] == ["prediction_", "probabilities_"]
    assert json.loads(exported.metadata_props[0].value) == ["1970-01-01", "1970-01-02"]
    assert_array_equal(run(exported, dmlx.onnx_inputs(model, rows))[0], model.predict(rows).astype(str))


@pytest.mark.parametrize(
    ("model", "columns", "words"),
    [
        (dmlx.KNeighborsRegressor(1), {"x": [1, 2]}, "KNeighborsRegressor cannot be exported"),
        (dmlx.BaggingRegressor(n_estimators=1), {"x": [1, 2]}, "BaggingRegressor cannot be exported"),
        (make_pipeline(dmlx.StandardScaler()), {"x": [1, 2]}, "StandardScaler cannot be exported"),
        (make_pipeline(dmlx.OneHotEncoder(handle_unknown="error"), TREE), {"x": ["a", "b"]}, "handle_unknown"),
        (TREE, {"x": ["a", "<dmlx:null>"]}, "stands for null"),
        (TREE, {"": [1, 2]}, "empty name"),
    ],
)
def test_refusals(model, columns, words):
    fitted = clone(model).fit(pa.table(columns | {"y": [0.0, 1.0]}), "y")
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.to_onnx(fitted)


def test_an_unfitted_or_oversized_model_is_refused(training, tune):
    with pytest.raises(NotFittedError):
        dmlx.to_onnx(TREE)
    tune(max_onnx_bytes=1000)
    with pytest.raises(dmlx.DmlxError, match="at most 2 GB"):
        dmlx.to_onnx(clone(TREE).fit(training, "amount"))


def test_the_command(training, tmp_path, monkeypatch):
    def export(*options):
        result = CliRunner().invoke(app, ["export", "tree.dmlx", *options], catch_exceptions=False)
        return result.exit_code, result.output

    monkeypatch.chdir(tmp_path)
    dmlx.save(model := dmlx.DecisionTreeClassifier().fit(training.select([*FEATURES, "label"]), "label"), "tree.dmlx")
    assert export() == (1, "Error: Name the format: dmlx export tree.dmlx --onnx\n")
    status, output = export("--onnx")
    assert status == 0 and "colour: text; null is <dmlx:null>" in output
    assert onnx.load("tree.onnx") == dmlx.to_onnx(model)
    assert "--overwrite" in export("--onnx")[1]
    assert list(json.loads(export("--onnx", "--overwrite", "--json")[1])["inputs"]) == FEATURES
    assert export("--onnx", "--out", "other/name")[0] == 0
    assert (tmp_path / "other/name").read_bytes() == (tmp_path / "tree.onnx").read_bytes()
    monkeypatch.setitem(sys.modules, "onnx", None)
    status, output = export("--onnx", "--overwrite")
    assert status == 1 and "pip install onnx" in output
