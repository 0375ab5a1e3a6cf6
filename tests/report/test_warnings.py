"""What a run says before its scores, and what it makes of quantile models and odd text."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

import dmlx
from dmlx.pipeline import folder, preparation, runner

ODD_NAME = "x\u202e\x07\u2066"
LEAKY = {
    "data": {"path": "rows.parquet", "target": "y"},
    "models": {"line": {"type": "LinearRegression"}},
    "evaluate": {"cv": {"type": "TimeSeriesSplit", "n_splits": 3, "column": "day"}, "n_resamples": 50},
}


def run_in(root, pipeline):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 400))
    rows = pd.DataFrame({ODD_NAME: x, "day": rng.integers(0, 40, 400), "refund": 2 * (x + noise), "y": x + noise})
    rows.to_parquet(root / "rows.parquet")
    (root / "pipeline.yaml").write_text(json.dumps(pipeline))
    prepared = preparation.prepare(root / "pipeline.yaml")
    with folder.opened(prepared, root / "run") as destination:
        findings = runner.execute(prepared, destination)
    return findings, json.loads((root / "run/metrics.json").read_text()), (root / "run/report.html").read_text()


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("leaky"), LEAKY)


def test_a_suspected_leak_comes_first(leaky):
    findings, metrics, page = leaky
    assert [leak["column"] for leak in metrics["suspected_leaks"]] == ["refund"]
    assert findings.preamble()[0].startswith("Suspected leak: 'refund'.")
    assert html.unescape(re.findall("<h2>(.*)</h2>", page)[0]) == "Suspected leak: 'refund'."
    assert "'refund' may leak the target" in metrics["verdict"]["sentence"]


def test_the_kind_of_folds_is_named(leaky):
    findings, metrics, page = leaky
    folds = metrics["models"]["line"]["folds"]
    assert folds["in_time"] and "in time by 'day'" in folds["description"]
    assert folds["description"] in findings.preamble()[1]
    assert folds["description"] in html.unescape(page.partition("<nav>")[0])


def test_odd_characters_are_visible_and_the_listed_pipeline_still_means_them(leaky):
    page = html.unescape(leaky[2])
    assert all(line.isprintable() for line in page.split("\n"))
    listed = re.findall('<pre class="wide">(.*?)</pre>', page, re.DOTALL)[1]
    assert ODD_NAME in YAML(typ="safe").load(listed)["data"]["features"]


def test_a_failure_to_look_for_leaks_does_not_fail_the_run(tmp_path, monkeypatch):
    def fail(run):
        raise dmlx.DmlxError("The sample cannot be read.")

    monkeypatch.setattr(runner, "suspected_leaks", fail)
    _, metrics, _ = run_in(tmp_path, LEAKY)
    assert metrics["suspected_leaks"] == []
    assert metrics["models"]["line"]["scores"]["r2"]["mean"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("metrics", "standings", "is_warned"),
    [(None, {"rmse": ["line"], "pinball_loss@0.9": ["upper"]}, False), (["rmse"], {"rmse": ["line", "upper"]}, True)],
)
def test_a_quantile_model_is_not_silently_ranked_with_a_mean_model(tmp_path, metrics, standings, is_warned):
    upper = {"type": "GradientBoostingRegressor", "n_estimators": 3, "loss": "quantile", "alpha": 0.9}
    changes = {
        "models": LEAKY["models"] | {"upper": upper},
        "evaluate": {"cv": 2, "metrics": metrics, "n_resamples": 0},
    }
    verdict = run_in(tmp_path, LEAKY | changes)[1]["verdict"]
    assert {standing["metric"]: standing["models"] for standing in verdict["standings"]} == standings
    assert ("upper predicts the 0.9 quantile, which rmse does not measure" in verdict["sentence"]) == is_warned
