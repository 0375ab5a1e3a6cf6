"""Logging a run to a local MLflow store, and serving its model on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.calling import as_json, invoke

pytestmark = pytest.mark.slow

RUN = ["run", "loans.yaml", "--out", "run", "--resume"]


@contextmanager
def serving(model_uri, store, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"-m mlflow models serve -m {model_uri} --env-manager local --host 127.0.0.1 --port {port}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"MLFLOW_TRACKING_URI": store, "PATH": path}
    server = subprocess.Popen([sys.executable, *command.split()], cwd=folder, env=environment, start_new_session=True)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(rows):
        body = json.dumps({"dataframe_records": rows}).encode()
        url = f"http://127.0.0.1:{port}/invocations"
        with opener.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as response:
            return pd.DataFrame(json.load(response)["predictions"])

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        while not is_listening():
            assert server.poll() is None
            time.sleep(0.2)
        yield post
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_served_model_gives_the_answers_of_predict(home, tmp_path):
    store = (tmp_path / "store").as_uri()
    printed = as_json(*RUN, "--mlflow", store)
    logged = printed["mlflow"]
    assert as_json(*RUN, "--mlflow", store)["mlflow"] == logged

    import mlflow

    runs = mlflow.search_runs(experiment_names=["loans"]).set_index("tags.mlflow.runName")
    assert sorted(runs.index) == ["linear", "loans", "stump"]
    assert runs.loc["linear", "metrics.log_loss"] == printed["models"]["linear"]["scores"]["log_loss"]["mean"]
    assert (runs.loc["stump", "params.max_depth"], runs.loc["loans", "params.data.target"]) == ("1", "bad")
    assert len(list(tmp_path.rglob("report.html"))) == 1
    assert not list(tmp_path.rglob("*.pkl"))
    assert "dmlx" not in next(tmp_path.rglob("requirements.txt")).read_text()

    rows = pd.read_parquet("new.parquet")[:6].assign(income=lambda rows: rows["income"].round())
    rows = rows.astype({"age": float, "is_owner": object})
    rows.loc[0, ["age", "celsius", "city", "opened", "purpose", "is_owner"]] = None
    rows.loc[1, ["city", "age"]] = ["Lima", 30.5]
    rows.to_parquet(tmp_path / "rows.parquet")
    as_json("predict", "run/models/linear.dmlx", str(tmp_path / "rows.parquet"), "--out", str(tmp_path / "out"))
    expected = pd.read_parquet(tmp_path / "out")
    records = json.loads(rows.astype({"income": int}).to_json(orient="records", date_format="iso", double_precision=15))
    records[2]["opened"] = records[2]["opened"][:10]
    with serving(logged["models"]["linear"], store, tmp_path) as post:
        pd.testing.assert_frame_equal(post(records), expected, rtol=1e-12)
        pd.testing.assert_frame_equal(post(records[:1]), expected[:1], rtol=1e-12)


def test_a_bad_uri_fails_before_training_and_shows_no_password(home, tmp_path):
    result = invoke(
        "run", "loans.yaml", "--out", str(tmp_path / "run"), "--mlflow", "nowhere://me:hunter2222@127.0.0.1"
    )
    assert result.exit_code == 1
    assert "Cannot use MLflow" in result.stderr and "hunter2222" not in result.output
    assert not (tmp_path / "run").exists()


def test_a_failure_to_log_keeps_the_run(home, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    store = (tmp_path / "store").as_uri()
    (tmp_path / "file").touch()
    mlflow.MlflowClient(store).create_experiment("loans", artifact_location=str(tmp_path / "file" / "artifacts"))
    result = invoke("run", "loans.yaml", "--out", str(tmp_path / "run"), "--mlflow", store)
    assert result.exit_code == 3
    assert "--resume will log it" in result.stderr
    assert (tmp_path / "run" / "run.json").exists()
