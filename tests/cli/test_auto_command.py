"""``dmlx auto``, from a table to a model and to the pipeline file that repeats it."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dmlx

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    size, noise = rng.normal(size=(2, 400))
    rows = pd.DataFrame({"row_id": np.arange(400), "größe: m": size, "price": [f"{value:.2f}" for value in noise]})
    rows = rows.assign(day=pd.date_range("2024", periods=400), answer=np.where(size + noise > 0, "yes", "no"))
    rows.assign(copy=rows["answer"].str.upper(), later=rng.normal(size=400)).to_parquet(tmp_path / "rows.parquet")
    return tmp_path


def test_the_chosen_pipeline_fits_the_same_blend(folder, dmlx_command):
    command = ["auto", "rows.parquet", "--target", "answer", "--max-candidates", "2", "--out", "auto"]
    status, output = dmlx_command(
        *command, "--drop", "later", "--time", "day", "--set", "seed=4", "--set", "models.auto.cv=2"
    )
    assert status == 0, output
    assert "gives the target away" in output and "the latest 60 rows" in output
    assert "Leaderboard" in (folder / "auto/report.html").read_text()
    metrics = json.loads((folder / "auto/metrics.json").read_text())["models"]["auto"]
    assert 0.8 < metrics["scores"]["roc_auc"]["low"] <= metrics["scores"]["roc_auc"]["mean"]
    assert {row["candidate"] for row in metrics["candidates"] if row["first_fold"]} == {"boosting", "linear"}

    status, output = dmlx_command("run", "auto/pipeline.yaml", "--out", "again", "--set", "evaluate.cv=2")
    assert status == 0, output
    rows = pd.read_parquet(folder / "rows.parquet").drop(columns=["copy", "later", "row_id", "answer"])
    first, second = (dmlx.load(folder / name) for name in ("auto/models/auto.dmlx", "again/models/chosen.dmlx"))
    assert_array_equal(first.predict_proba(rows), second.predict_proba(rows))


def test_a_time_limit_says_how_to_repeat_the_result(folder, dmlx_command):
    command = ["auto", "rows.parquet", "--target", "größe: m", "--out", "auto"]
    status, output = dmlx_command(*command, "--time-limit", "0.001", "--set", "models.auto.cv=2")
    assert status == 0 and "--max-candidates 1 repeats" in " ".join(output.split())
    status, output = dmlx_command(*command, "--groups", "nope")
    assert status != 0 and "'nope'" in output


def test_three_groups_are_enough(folder, dmlx_command):
    rows = pd.read_parquet(folder / "rows.parquet")
    rows.assign(site=np.arange(len(rows)) % 3).to_parquet(folder / "sites.parquet")
    command = ["auto", "sites.parquet", "--target", "answer", "--max-candidates", "1", "--out", "auto"]
    status, output = dmlx_command(*command, "--groups", "site")
    assert status == 0, output
    status, output = dmlx_command("check", "auto/pipeline.yaml")
    assert status == 0, output
