"""Searches, splitters, diagnostics, bootstraps and the other families, from a pipeline file."""

import io
import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.cli import terminal
from dmlx.pipeline.preparation import prepare
from tests.helpers import mixed_table

PIPELINE = """\
data:
  path: rows.parquet
  target: flag
  features: [size, age, colour]
models:
  tuned:
    type: GridSearchCV
    estimator:
      type: DecisionTreeClassifier
      steps: [{type: SimpleImputer}]
    param_grid: {model__max_depth: [1, 4, 0]}
  small: {type: RandomForestClassifier, n_estimators: 3}
  large: {type: RandomForestClassifier, n_estimators: 6}
evaluate:
  cv: {type: TimeSeriesSplit, n_splits: 2, column: day}
  metrics: [roc_auc, f1]
  n_resamples: 50
diagnostics:
  small:
    learning_curve: {train_sizes: [0.5, 1.0]}
    validation_curve: {param_name: max_depth, param_range: [1, null]}
    bias_variance: {n_rounds: 2}
    permutation_importance:
bootstrap:
  typical size: {statistic: median, column: size, by: colour, n_resamples: 50}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    pq.write_table(mixed_table(600), tmp_path / "rows.parquet")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(dmlx_command):
    """RegistryClient a pipeline that must succeed, and gives (output, metrics, report)."""

    def call(text, out="run"):
        Path("pipeline.yaml").write_text(text)
        status, output = dmlx_command("run", "pipeline.yaml", "--out", out)
        assert status == 0, output
        return output, json.loads(Path(out, "metrics.json").read_text()), Path(out, "report.html").read_text()

    return call


@pytest.mark.slow
def test_every_analysis_is_shown_equals_the_python_api_and_runs_again(run):
    output, metrics, report = run(PIPELINE)
    titles = [
        "from the best model",
        "optimistic",
        "Learning curve",
        "Validation curve",
        "Bias and variance",
        "Permutation",
    ]
    assert all(title in output and title in report for title in [*titles, "median(size)"])
    assert report.count("<figcaption>Out-of-bag error") == 3  # each forest's, and the two overlaid
    assert output.count("Warning: 1 of 3 candidates failed") == 1

    rows, cv = dmlx.read_parquet("rows.parquet"), dmlx.TimeSeriesSplit(2, column="day", as_feature=False)
    tuned = prepare(Path("pipeline.yaml")).models["tuned"].given
    assert (tuned.scoring, repr(tuned.cv)) == ("roc_auc", repr(cv))
    forests = {name: dmlx.RandomForestClassifier(size) for name, size in (("small", 3), ("large", 6))}
    table = rows.select(["size", "age", "colour", "flag", "day"])
    expected = dmlx.compare(forests, table, "flag", cv=cv, scoring="f1", n_resamples=50)
    assert metrics["differences"][-1]["low"] == expected.summary["low"].item()
    assert metrics["models"]["small"]["scores"]["f1"]["high"] == expected.scores.loc[("small", "f1"), "high"]
    medians = dmlx.bootstrap(rows, dmlx.stats.median("size"), by="colour", n_resamples=50).confidence_interval
    assert [row["low"] for row in metrics["bootstrap"]["typical size"]] == medians.low.tolist()
    assert metrics["bootstrap"]["typical size"][-1]["colour"] is None
    assert dmlx.load("run/models/tuned.dmlx")[-1].input_columns == ["size", "age", "colour"]

    assert run(json.dumps(json.loads(Path("run/run.json").read_text())["pipeline"]), "again")[1] == metrics


def test_coefficients_come_from_a_model_of_the_file(run):
    _, metrics, _ = run(
        "data: {path: rows.parquet, target: amount, features: [size, age, member], groups: group}\n"
        "models: {line: {type: LinearRegression}}\n"
        "bootstrap: {slopes: {statistic: coefficients, model: line, by: member, n_resamples: 20}}"
    )
    ages = [row for row in metrics["bootstrap"]["slopes"] if row["statistic"] == "age"]
    assert [(row["member"], row["n"]) for row in ages] == [(False, 30), (True, 30)]
    assert all(0.1 < row["low"] < row["estimate"] < row["high"] < 0.5 for row in ages)


def test_models_without_a_target_or_without_a_score(run):
    _, metrics, _ = run(
        "data: {path: rows.parquet, features: [age, amount]}\n"
        "models: {two: {type: KMeans, n_clusters: 2}, six: {type: KMeans, n_clusters: 6}, z: {type: StandardScaler}}\n"
        "evaluate: {cv: 2, metrics: inertia}"
    )
    assert metrics["differences"][0]["better"] == "six"
    assert metrics["models"]["z"] == {"scores": {}}
    assert dmlx.load("run/models/z.dmlx").input_columns == ["age", "amount"]


@pytest.mark.slow
def test_a_recommender_keeps_its_id_columns_and_shows_baselines_and_counts(run):
    output, metrics, report = run(
        "data: {path: rows.parquet, target: amount, features: [size]}\n"
        "models: {items: {type: ItemBasedRecommender, user: age, item: group}}\n"
        "evaluate: {cv: 2, metrics: rmse}"
    )
    items = metrics["models"]["items"]
    assert list(items["scores"]) == ["rmse", "rmse (biases)"]
    assert items["counts"] and all(name in output and name in report for name in items["counts"])


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "pipelines").glob("*.yaml")), ids=lambda p: p.name)
def test_every_example_passes_the_checks(path):
    prepared = prepare(path)
    assert prepared.models or prepared.statistics


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("SimpleImputer", "Imputer", "line 10: Unknown model type 'Imputer'. Did you mean 'SimpleImputer'?"),
        ("[{type: SimpleImputer}]", "SimpleImputer", "line 10: steps must be a list"),
        ("SimpleImputer", "LinearRegression", "line 10: The Pipeline's step 'linearregression'"),
        ("model__max_depth", "max_depth", "line 11: param_grid names 'max_depth'"),
        ("    param_grid", "    refit: false\n    param_grid", "line 11: A run scores and saves"),
        ("TimeSeriesSplit", "TimeSplit", "line 15: Unknown splitter 'TimeSplit'"),
        ("column: day", "column: date", "line 15: Unknown column 'date'"),
        ("n_splits: 2", "n_splits: 1", "line 15: n_splits must be"),
        ("  small:\n", "  smal:\n", "line 19: Unknown model 'smal'"),
        ("[0.5, 1.0]", "[1.5]", "line 20: train_sizes must be"),
        ("name: max_depth", "name: depth", "line 21: param_name names 'depth'"),
        ("n_rounds", "rounds", "line 22: Unknown key 'rounds' in 'bias_variance'. Did you mean 'n_rounds'?"),
        ("median,", "medain,", "line 25: Unknown statistic 'medain'. Did you mean 'median'?"),
        ("column: size, ", "", "line 25: The key 'column' is missing"),
        ("column: size", "column: label", "line 25: The column 'label' must hold numbers"),
        ("by: colour", "by: color", "line 25: Unknown column 'color'"),
        (PIPELINE, "data: {path: rows.parquet}", "nothing to run"),
    ],
)
def test_mistakes_name_their_line_before_any_row_is_read(folder, old, new, words):
    Path("pipeline.yaml").write_text(PIPELINE.replace(old, new))
    with pytest.raises(dmlx.DmlxError) as caught:
        prepare(Path("pipeline.yaml"))
    assert words in str(caught.value)


def test_a_name_beyond_the_locale_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    terminal.print_table("café", mixed_table(20).select(["colour"]).to_pandas())
    assert b"caf\\xe9" in written.getvalue()
