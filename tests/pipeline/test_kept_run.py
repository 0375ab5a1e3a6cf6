"""A run folder of format 1, as a release wrote it. Never write it again to make a test pass."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dmlx
from tests.cli.calling import as_json

RELEASED_PREDICTIONS = {
    "linear": [231.2243675394512, 216.87609649826777, 209.76544651631986],
    "tree": [231.33333333333331, 231.33333333333331, 149.23661971830987],
}


@pytest.fixture(autouse=True)
def kept_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("run_format_1"), tmp_path / "kept"))


def test_it_counts_as_finished():
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert as_json("run", "pipeline.yaml", "--out", "run", "--resume").items() >= metrics.items()


@pytest.mark.parametrize("name", RELEASED_PREDICTIONS)
def test_its_models_predict_the_same_with_its_pipeline(name, shared_scheduler):
    dmlx.datasets.flights().head(3).to_parquet("new.parquet")
    options = "--pipeline", "pipeline.yaml", "--out", "scored", "--scheduler", shared_scheduler
    as_json("predict", f"run/models/{name}.dmlx", "new.parquet", *options)
    assert_allclose(pd.read_parquet("scored")["prediction"], RELEASED_PREDICTIONS[name])


def test_its_recorded_pipeline_replaces_it_with_the_same_scores(shared_scheduler):
    before = json.loads(Path("run/metrics.json").read_text())["models"]
    Path("again.yaml").write_text(json.dumps(json.loads(Path("run/run.json").read_text())["pipeline"]))
    after = as_json("run", "again.yaml", "--out", "run", "--overwrite", "--scheduler", shared_scheduler)["models"]
    for name in before:
        assert_allclose(after[name]["scores"]["rmse"]["folds"], before[name]["scores"]["rmse"]["folds"])
