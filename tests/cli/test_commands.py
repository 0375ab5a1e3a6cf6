import base64
import json
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.pipeline.compiling import compiling_ahead
from dmlx.pipeline.preparation import prepare
from tests.cli.calling import invoke
from tests.helpers import mixed_table
from tests.waiting import eventually, fetch

PIPELINE = """\
name: example
data:
  path: rows.parquet
  filter: age > 20
  derive: {good: amount > 100}
  target: good
  features: [size, age, colour]
models:
  forest:
    type: RandomForestClassifier
    n_estimators: 5
evaluate:
  cv: 3
  metrics: [roc_auc, f1]
"""
HOSTILE = "<script>[bold red]$x^{$"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    rows = mixed_table(600).append_column("id", pa.array(2**60 + np.arange(600)))
    pq.write_table(rows.append_column(HOSTILE, rows["age"]), tmp_path / "rows.parquet")
    (tmp_path / "pipeline.yaml").write_text(PIPELINE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_the_main_job(tmp_path):
    pipeline = Path(__file__).parents[2] / "pipelines" / "flights.yaml"
    done = subprocess.run([sys.executable, "-m", "dmlx", "run", pipeline], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Dashboard: http://127.0.0.1:" in done.stderr
    assert re.search(r"forest +roc_auc +True +0\.7", done.stdout)
    (run,) = (tmp_path / "runs").iterdir()
    assert json.loads((run / "metrics.json").read_text())["models"]["forest"]["scores"]["roc_auc"]["mean"] > 0.745
    assert json.loads((run / "run.json").read_text())["input"]["rows"] == 327_346
    assert len(dmlx.load(run / "models" / "forest.dmlx").trees_) == 100
    page = (run / "report.html").read_text()
    assert all(title in page for title in ("Confusion matrix", "ROC curve", "Feature importance"))


@pytest.mark.slow
def test_a_run_equals_the_python_api_and_its_record_runs_again(dmlx_command, folder):
    assert dmlx_command("run", "pipeline.yaml", "--out", "first")[0] == 0
    table = dmlx.read_parquet("rows.parquet").filter("age > 20").assign(good="amount > 100")
    table = table.select(["size", "age", "colour", "good"])
    expected = dmlx.cross_validate(dmlx.RandomForestClassifier(5), table, "good", cv=3, scoring="f1").scores["f1"]
    assert json.loads(Path("first/metrics.json").read_text())["models"]["forest"]["scores"]["f1"]["folds"] == list(
        expected
    )

    Path("again.yaml").write_text(json.dumps(json.loads(Path("first/run.json").read_text())["pipeline"]))
    assert dmlx_command("run", "again.yaml", "--out", "second")[0] == 0
    for name in ("metrics.json", "models/forest.dmlx"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()


@pytest.mark.slow
def test_each_kind_of_model_gets_an_answer_on_its_own_line(dmlx_command):
    models = "models={tree: {type: DecisionTreeClassifier}, groups: {type: KMeans, n_clusters: 2}}"
    output = dmlx_command("run", "pipeline.yaml", "--set", models, "--set", "evaluate.metrics=null")[1]
    assert re.findall(r"^(\w+) scores ", output, re.MULTILINE) == ["tree", "groups"]


def test_an_earlier_run_is_replaced_only_if_asked(dmlx_command):
    dmlx_command("run", "pipeline.yaml", "--out", "run")
    Path("run/notes.txt").write_text("mine")
    Path("pipeline.yaml").write_text(PIPELINE.replace("  forest:", "  woods:"))
    assert dmlx_command("run", "pipeline.yaml", "--out", "run")[0] == 1
    assert dmlx_command("run", "pipeline.yaml", "--out", ".", "--overwrite")[0] == 1
    assert [path.name for path in Path("run/models").iterdir()] == ["forest.dmlx"]
    assert dmlx_command("run", "pipeline.yaml", "--out", "run", "--overwrite")[0] == 0
    assert [path.name for path in Path("run/models").iterdir()] == ["woods.dmlx"]
    assert Path("run/notes.txt").read_text() == "mine"


def test_predictions_keep_ids_and_order(dmlx_command):
    rows = pq.read_table("rows.parquet")
    model = dmlx.DecisionTreeClassifier(max_depth=3).fit(rows.select(["size", "colour", "label"]), "label")
    dmlx.save(model, "model.dmlx")
    command = ("predict", "model.dmlx", "rows.parquet", "--out", "scored", "--keep", "id")
    assert dmlx_command(*command)[0] == 0
    scored = pq.read_table("scored")
    assert scored.column_names == ["id", "prediction", "proba_high", "proba_low", "proba_mid"]
    assert (scored["id"], scored["prediction"].to_pylist()) == (rows["id"], model.predict(rows).tolist())
    assert [dmlx_command(*command, *more)[0] for more in ([], ["--overwrite"])] == [1, 0]

    dmlx.as_table(rows).to_parquet("input")
    status, output = dmlx_command("predict", "model.dmlx", "input", "--out", "input", "--overwrite")
    assert (status, "input data is there" in output) == (1, True)


def test_a_prediction_starts_a_cluster_only_for_a_large_table_or_if_asked(folder, monkeypatch, tune):
    dmlx.save(
        dmlx.DecisionTreeClassifier(max_depth=1).fit(mixed_table(50).select(["size", "label"]), "label"), "m.dmlx"
    )
    command = ("predict", "m.dmlx", "rows.parquet", "--out", "scored", "--overwrite")
    # No cluster can start with this spill folder.
    with dask.config.set(temporary_directory=str(folder / "rows.parquet" / "spill")):
        assert invoke(*command).output.startswith(("Wrote 600 rows", "Compiling"))
        assert "spill folder" in invoke(*command, "--threads", "1").output
        tune(max_cells_without_cluster=600)
        assert "spill folder" in invoke(*command).output
    assert pq.read_table("scored").num_rows == 600


@pytest.mark.slow
def test_a_run_starts_a_cluster_only_if_it_is_long_or_asked_to(folder, tune):
    command = ("run", "pipeline.yaml", "--out", "short", "--overwrite")
    # No cluster can start with this spill folder.
    with dask.config.set(temporary_directory=str(folder / "rows.parquet" / "spill")):
        assert invoke(*command).exit_code == 0
        assert "spill folder" in invoke(*command, "--threads", "1").output
        assert "spill folder" in invoke(*command, "--profile").output
        tune(max_seconds_without_cluster=0)
        assert "spill folder" in invoke(*command).output


@pytest.mark.slow
@pytest.mark.skipif(os.cpu_count() < 2, reason="one core compiles in one process")
def test_other_processes_compile_what_a_run_will_need(folder, monkeypatch):
    monkeypatch.setenv("DMLX_CACHE_DIR", str(folder / "kernels"))
    Path("pipeline.yaml").write_text(
        PIPELINE.replace("RandomForestClassifier\n    n_estimators: 5", "LogisticRegression")
    )
    earlier = set(multiprocessing.active_children())
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}),
        compiling_ahead(prepare(Path("pipeline.yaml")), is_local=True) as start,
    ):
        start()
        (process,) = eventually(lambda: set(multiprocessing.active_children()) - earlier)
        process.join()
    compiled = list((folder / "kernels").iterdir())
    command = [sys.executable, "-m", "dmlx", "run", "pipeline.yaml", "--verbose"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(compiled) > 2 * len(re.findall("  compiling ", done.stderr))


@pytest.mark.slow
def test_a_run_outlives_its_only_worker_and_leaves_no_process(folder):
    command = [sys.executable, "-m", "dmlx", "run", "pipeline.yaml", "--workers", "1"]
    subprocess.run([*command, "--out", "calm"], check=True, capture_output=True)
    with psutil.Popen([*command, "--out", "disturbed"], stderr=subprocess.PIPE, text=True) as process:
        port = int(re.search(r"127.0.0.1:(\d+)/dmlx", process.stderr.readline())[1])
        workers = json.loads(fetch(f"http://127.0.0.1:{port}/json/identity.json"))["workers"]
        ports = {int(address.rpartition(":")[2]) for address in workers}
        children = process.children(recursive=True)
        (worker,) = [child for child in children if ports & {link.laddr.port for link in child.net_connections()}]
        worker.kill()
        said = process.communicate()[1]
    assert process.returncode == 0, said
    assert Path("disturbed/models/forest.dmlx").read_bytes() == Path("calm/models/forest.dmlx").read_bytes()
    assert eventually(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def test_users_text_stays_text(dmlx_command):
    Path("pipeline.yaml").write_text(PIPELINE.replace("example", f"'{HOSTILE}'").replace("age, c", f"'{HOSTILE}', c"))
    status, output = dmlx_command("run", "pipeline.yaml", "--out", "run")
    assert (status, HOSTILE in output) == (0, True)
    page = Path("run/report.html").read_text()
    charts = "".join(base64.b64decode(chart).decode() for chart in re.findall(r'base64,([^"]+)', page))
    assert "<script>" not in page + charts
    assert "&lt;script&gt;[bold red]$x^{$" in page
    assert "&lt;script&gt;[bold red]$x^{$" in charts


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(dmlx_command, encoding):
    Path("pipeline.yaml").write_text(PIPELINE.replace("example", "café"), encoding=encoding, newline="\r\n")
    status, output = dmlx_command("run", "pipeline.yaml")
    assert (status, "café" in output) == (0, True)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("rows.parquet", "nowhere", "line 3: No such file or folder: nowhere"),
        ("rows.parquet", "sample:flight", "line 3: Unknown sample 'flight'. Did you mean 'flights'?"),
        ("age > 20", "aeg > 20", "line 4: In the expression 'aeg > 20': Unknown column 'aeg'. Did you mean 'age'?"),
        ("age > 20", "age > 200", "line 4: No rows are left"),
        ("amount > 100", "amount > 0", "line 6: The target column 'good' has only one class"),
        ("amount > 100", "size > 0", "line 6: The target column 'good' is missing"),
        ("amount > 100", "amount", "line 6: Unknown label type: continuous"),
        ("target: good", "target: god", "line 6: Unknown column 'god'. Did you mean 'good'?"),
        ("target: good", "taget: good", "line 6: Unknown key 'taget' in 'data'. Did you mean 'target'?"),
        ("  target: good\n", "", "'target'"),
        ("age, colour", "age, color", "line 7: Unknown column 'color'. Did you mean 'colour'?"),
        ("age, colour", "age, good", "line 7: The column 'good' is the target"),
        ("100}", "100, w: age - 30}\n  weight: w", "line 6: The weight column 'w' is negative"),
        ("100}", "100, w: abs(size)}\n  weight: w", "line 6: The weight column 'w' is missing"),
        ("100}", "100}\n  pos_label: late", "line 6: pos_label is 'late'"),
        ("  forest:", "  ../forest:", "line 9: A model's name"),
        ("RandomForestC", "RandomForrestC", "line 10: Unknown model type 'RandomForrestClassifier'. Did you mean 'Ran"),
        (
            "n_estimators: 5",
            "n_estimator: 5",
            "line 11: RandomForestClassifier has no parameter 'n_estimator'. Did you",
        ),
        (
            "n_estimators: 5",
            "n_estimators: 0",
            "line 11: n_estimators must be a whole number from 1 to 100,000, not 0.",
        ),
        ("n_estimators: 5", "max_features: 9", "line 11: max_features is 9, but there are only 3 features."),
        ("cv: 3", "cv: three", "line 13: evaluate.cv"),
        ("cv: 3", "cv: 500", "line 13: Class"),
        ("roc_auc,", "auc_roc,", "line 14: Unknown metric 'auc_roc'"),
        ("evaluate:", "evalute:", "line 12: Unknown key 'evalute'. Did you mean 'evaluate'?"),
        ("  cv: 3", "\tcv: 3", "line 13: this is not valid YAML"),
        ("  cv: 3", "  cv: 3\n  cv: 4", "line 14: this is not valid YAML"),
        ("name: example", "name: !!python/name:os.getcwd", "line 1: this is not valid YAML"),
        ("name: example", "name: &loop [*loop]", "nested too deeply"),
        (PIPELINE, "", "must be a YAML mapping"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_at_most_a_log(dmlx_command, old, new, words):
    Path("pipeline.yaml").write_text(PIPELINE.replace(old, new))
    status, output = dmlx_command("run", "pipeline.yaml", "--out", "run")
    assert (status, output.count("Error: ")) == (1, 1)
    assert words in output
    assert {path.name for path in Path("run").glob("*")} <= {"run.log"}
