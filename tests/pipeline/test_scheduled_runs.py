"""What a scheduler or a Python program needs of a run: its results, its log, and errors that it can tell apart."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dmlx
from dmlx.errors import RunCancelledError, RunError
from dmlx.pipeline import preparation
from tests.cli.calling import invoke

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"id": [f"n°{n}" for n in range(300)], "x": RANDOM.normal(size=300), "shop": np.arange(300) % 7})
ROWS["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(0, 60, 300), "D")
ROWS["sales"] = np.exp(ROWS.x + RANDOM.normal(0, 0.5, 300))
IN_TIME = {"type": "TimeSeriesSplit", "n_splits": 2, "column": "day", "gap": "2 days", "test_size": "1 week"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_parquet("rows.parquet")


def pipeline(**evaluate):
    return {
        "data": {"path": Path("rows.parquet"), "target": "sales", "features": ("x",)},
        "models": {"line": {"type": "TransformedTargetRegressor", "func": "log"}},
        "evaluate": {"metrics": "mape", "n_resamples": np.int64(10)} | evaluate,
    }


@pytest.mark.slow
@pytest.mark.parametrize("cv", [IN_TIME, 3], ids=["in time", "shuffled"])
def test_python_gives_the_commands_files_and_predictions_keep_their_ids(cv, cluster):
    result = dmlx.run(pipeline(cv=cv, predictions={"keep": "id"}), "python")
    Path("pipeline.yaml").write_text(json.dumps(json.loads(Path("python/run.json").read_text())["pipeline"]))
    assert invoke("run", "pipeline.yaml", "--out", "command", "--scheduler", cluster.scheduler.address).exit_code == 0
    for name in ("metrics.json", "models/line.dmlx"):
        assert Path("python", name).read_bytes() == Path("command", name).read_bytes()
    assert dmlx.run("pipeline.yaml", "command", resume=True).summary.equals(result.summary)
    assert result.load_model("line").score(ROWS, "sales") > 0.5

    scored = result.predictions("line").to_pandas()
    assert list(scored) == ["id", *["day"] * (cv == IN_TIME), "sales", "fold", "prediction"]
    assert_allclose(scored.sales, ROWS.set_index("id").sales[scored.id])
    metrics = result.metrics["models"]["line"]
    by_fold = (scored.prediction / scored.sales - 1).abs().groupby(scored.fold).mean()
    assert_allclose(by_fold, metrics["scores"]["mape"]["folds"])
    if cv == IN_TIME:
        last = metrics["folds"]["periods"][-1]
        assert [last[key] for key in ("train_end", "test_start")] == ["2024-02-20", "2024-02-23"]
        assert "mape of each fold" in Path("python/report.html").read_text()


@pytest.mark.slow
def test_a_failed_run_leaves_its_log_and_the_next_adds_to_it(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    failing = pipeline(cv=2)
    failing["name"] = "s3://me:password@bucket\ndummy-secret"
    failing["data"]["derive"] = {"sales": "sales - 1"}
    with pytest.raises(dmlx.DmlxError, match=r"pipeline, at data\.target: func='log' needs"):
        dmlx.run(failing, "run")
    assert [path.name for path in Path("run").iterdir()] == ["run.log"]
    dmlx.run(pipeline(cv=2), "run")
    log = Path("run/run.log").read_text()
    assert all(re.match(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z (INFO|ERROR) ", line) for line in log.splitlines())
    assert re.search(r"ERROR The run ended as 'bad input'.*needs targets.*line: mape.*succeeded", log, re.S)
    assert "password" not in log and "dummy-secret" not in log


def test_a_dict_holds_no_objects():
    with pytest.raises(dmlx.DmlxError, match=r"a LinearRegression at models\.line"):
        dmlx.run(pipeline() | {"models": {"line": dmlx.LinearRegression()}})
    with pytest.raises(dmlx.DmlxError, match=r"at evaluate\.predictions\.keep: Unknown column 'ID'"):
        dmlx.run(pipeline(predictions={"keep": "ID"}))


@pytest.mark.parametrize(
    ("arguments", "kind", "status"),
    [
        (["describe", "nowhere"], "bad input", 1),
        (["init", "rows.parquet", "--target", "none"], "bad input", 1),
        (["inspect", "rows.parquet"], "bad input", 1),
        (["export", "none.dmlx", "--onnx"], "bad input", 1),
        (["predict", "none.dmlx", "rows.parquet", "--out", "out"], "bad input", 1),
        (["check", "none.yaml"], "bad input", 1),
        (["run"], "usage", 2),
        (["run", "none.yaml", "--workers", "0"], "usage", 2),
    ],
)
def test_errors_are_json(arguments, kind, status):
    result = invoke(*arguments, "--json")
    error = json.loads(result.stdout)
    assert (result.exit_code, error["exit_status"], error["kind"], bool(error["error"])) == (status, status, kind, True)
    assert not invoke(*arguments).stdout


@pytest.mark.parametrize(
    ("error", "kind", "status"),
    [
        (RunError("The disk is full."), "failed", 3),
        (KeyError("a bug"), "failed", 3),
        (RunCancelledError("The run was cancelled."), "cancelled", 4),
        (KeyboardInterrupt(), "interrupted", 130),
    ],
)
def test_each_kind_of_failure_has_its_status(error, kind, status, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(preparation, "prepare", fail)
    result = invoke("check", "pipeline.yaml", "--json")
    assert (result.exit_code, json.loads(result.stdout)["kind"]) == (status, kind)
    assert ("Traceback" in result.stderr) == isinstance(error, KeyError)
