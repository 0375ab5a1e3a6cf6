import json
import re
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from tests.cli.calling import as_json, invoke
from tests.helpers import mixed_table

INIT = ("init", "data/rows.parquet", "--target", "flag")
SMALL = ("--set=models.forest.n_estimators=20", "--set=models.boosting.n_estimators=20", "--set=evaluate.cv=2")
HOSTILE = "[red]a\x1b]0;title\x07\nError: b\u202e"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    rows = mixed_table(400).drop_columns(["label", "group"])
    rows = rows.append_column("id", pa.array(np.random.default_rng(0).permutation(400)))
    rows = rows.set_column(0, "size", rows["size"].cast(pa.string())).append_column(HOSTILE, pa.nulls(400))
    (tmp_path / "data").mkdir()
    pq.write_table(rows, tmp_path / "data" / "rows.parquet")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def kinds(answer):
    return {concern["column"]: concern["kind"] for concern in answer["concerns"]}


def test_describe_agrees_with_pandas(folder, shared_scheduler):
    answer, frame = as_json("describe", "data"), pd.read_parquet("data")
    columns = {column["column"]: column for column in answer["columns"]}
    assert (answer["rows"], [column["missing"] for column in columns.values()]) == (400, frame.isna().sum().tolist())
    assert columns["age"]["mean"] == pytest.approx(frame["age"].mean())
    assert (columns["colour"]["levels"], columns["day"]["min"][:10]) == (5, str(frame["day"].min()))
    assert kinds(answer) == {"size": "numbers as text", "id": "id", HOSTILE: "constant"}
    assert as_json("describe", "data", "--scheduler", shared_scheduler) == answer
    printed = invoke("describe", "data").stdout
    assert re.search(r"\nage +int64 +0 +[\d.]+ +[\d.]+ +18 +89\n", printed)
    assert re.search(rf"\nday +{frame['day'].min()} ", printed)


def test_progress_is_plain_lines_on_stderr_unless_it_is_quiet(folder):
    loud, quiet = invoke("describe", "data"), invoke("describe", "data", "--quiet")
    assert re.fullmatch(r"([a-z ]+: done in [\d.]+ s\n)+", loud.stderr)
    assert (quiet.stdout, quiet.stderr) == (loud.stdout, "")


def test_names_stay_text_in_every_command(folder):
    for command in (("describe", "data"), INIT, ("check", "pipeline.yaml", "--set", "data.drop=id")):
        printed = invoke(*command).stdout
        assert r"[red]a\x1b]0;title\x07\nError: b\u202e" in printed
        assert printed.replace("\n", "").isprintable()


def test_from_init_to_predictions(folder, dmlx_command):
    answer = as_json(*INIT, "--out", "work/first.yaml")
    assert kinds(answer) == {"size": "numbers as text", "amount": "leak", "id": "id", HOSTILE: "constant"}
    assert answer["features"] == ["size", "age", "colour", "member", "day"]
    assert re.search(r"# It gives the target away.*\n(.*#.*\n)? +- amount\n", Path("work/first.yaml").read_text())
    assert as_json("check", "work/first.yaml", "--strict")["concerns"] == []

    assert dmlx_command("run", "work/first.yaml", "--out", "run", *SMALL)[0] == 0
    scores = [
        model["scores"]["roc_auc"] for model in json.loads(Path("run/metrics.json").read_text())["models"].values()
    ]
    assert [(score["class"], 0.8 < score["mean"] < 0.99) for score in scores] == [(answer["pos_label"], True)] * 3

    predict = ("predict", "run/models/linear.dmlx", "data", "--out", "scored")
    assert dmlx_command(*predict)[0] == 0
    cast = pd.read_parquet("data").astype({"size": float})
    assert pd.read_parquet("scored")["prediction"].tolist() == dmlx.load(predict[1])[-1].predict(cast).tolist()


def test_predict_counts_new_categories_and_needs_only_the_derived_columns_of_its_model(folder, shared_scheduler):
    Path("p.yaml").write_text("data: {path: data, derive: {y: amount > 100, old: age > 50}}")
    table = dmlx.read_parquet("data").assign(old="age > 50")
    seen = table.filter("colour <> 'red'").select(["old", "colour", "flag"])
    dmlx.save(dmlx.DecisionTreeClassifier().fit(seen, "flag"), "model.dmlx")
    table.select(["age", "colour"]).to_parquet("new")
    table.select("colour").to_parquet("ageless")
    options = ("--pipeline", "p.yaml", "--out", "scored", "--scheduler", shared_scheduler)
    assert "p.yaml, line 1: In the expression 'age > 50'" in invoke("predict", "model.dmlx", "ageless", *options).stderr
    result = invoke("predict", "model.dmlx", "new", *options, "--json", "--quiet")
    answer = json.loads(result.stdout)
    assert (answer["rows"], answer["unseen_categories"]["colour"]["rows"]) == (400, len(table.filter("colour = 'red'")))
    assert result.stderr.startswith("Warning: Column 'colour' has new categories")


def test_a_setting_reaches_the_record_of_a_run(folder, shared_scheduler):
    Path("p.yaml").write_text("data: {path: data}\nbootstrap: {b: {statistic: mean, column: age, n_resamples: 10}}")
    answer = as_json("run", "p.yaml", "--set", "bootstrap.b.column=amount", "--scheduler", shared_scheduler)
    assert answer["bootstrap"]["b"][0]["estimate"] == pytest.approx(pd.read_parquet("data")["amount"].mean())
    assert (
        json.loads(Path(answer["folder"], "run.json").read_text())["pipeline"]["bootstrap"]["b"]["column"] == "amount"
    )
    assert "Bootstrap b" in invoke("check", "p.yaml").stdout


def test_init_points_out_a_time_and_a_repeated_id(folder):
    rows = np.arange(300)
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(rows // 3, unit="D")
    columns = {"sold": days.strftime("%d/%m/%Y"), "user_id": [f"u{row % 70}" for row in rows], "y": rows % 11 < 4}
    pd.DataFrame(columns).to_parquet("sales.parquet")
    assert kinds(as_json("describe", "sales.parquet")) == {"sold": "dates as text"}
    answer = as_json("init", "sales.parquet", "--target", "y")
    assert answer["features"] == ["sold", "user_id"]
    assert {offer["key"]: offer["value"] for offer in answer["offers"]} == {
        "evaluate.cv": {"type": "TimeSeriesSplit", "column": "sold", "n_splits": 5},
        "data.groups": "user_id",
    }
    assert "folds in time" in " ".join(invoke("init", "sales.parquet", "--target", "y", "--overwrite").stdout.split())
    assert as_json("check", "pipeline.yaml")["concerns"] == []
    assert kinds(as_json("check", "pipeline.yaml", "--set", "data.derive={}")) == {"sold": "dates as text"}


def test_a_failed_write_leaves_the_old_file(folder):
    Path("pipeline.yaml").write_text("mine")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert as_json(*INIT, "--out", "warm.yaml")  # so that no kernel is written under the limit
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        result = invoke(*INIT, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.exit_code, "pipeline.yaml" in result.stderr, Path("pipeline.yaml").read_text()) == (3, True, "mine")
    assert sorted(path.name for path in folder.iterdir()) == ["data", "pipeline.yaml", "warm.yaml"]


def test_init_replaces_a_file_only_if_asked(folder):
    Path("pipeline.yaml").write_text("mine")
    assert "pass --overwrite" in invoke(*INIT).stderr
    assert invoke(*INIT, "--overwrite", "--out", "data/rows.parquet").exit_code == 1
    assert "Did you mean 'flag'" in invoke(*INIT, "--overwrite", "--target", "flg").stderr
    assert Path("pipeline.yaml").read_text() == "mine"
    assert as_json(*INIT, "--overwrite", "--task", "regression")["task"] == "regression"
    assert "path: data/rows.parquet" in Path("pipeline.yaml").read_text()


def test_check_shows_the_plan_and_the_doubts(folder):
    Path("p.yaml").write_text(
        "data: {path: data, target: flag, filter: age > 50, features: [size, amount, id, age]}\n"
        "models: {tree: {type: DecisionTreeClassifier, max_depth: 2}}\n"
    )
    answer = as_json("check", "p.yaml", "--set", "evaluate.cv=3")
    assert kinds(answer) == {"size": "numbers as text", "amount": "leak", "id": "id"}
    assert (answer["rows"], answer["stored_rows"]) == ((pd.read_parquet("data")["age"] > 50).sum(), 400)
    assert (answer["models"]["tree"]["cv"]["type"], answer["models"]["tree"]["cv"]["n_splits"]) == (
        "StratifiedKFold",
        3,
    )
    assert kinds(as_json("check", "p.yaml", "--set", "data.filter=null", "--set", "data.categorical=size")) == {
        "amount": "leak",
        "id": "id",
    }
    assert "DecisionTreeClassifier(max_depth=2)" in invoke("check", "p.yaml").stdout
    assert [invoke("check", "p.yaml", *more).exit_code for more in ([], ["--strict"], ["--strict", "--quick"])] == [
        0,
        1,
        1,
    ]

    empty = ("check", "p.yaml", "--set", "data.filter=age > 500")
    assert "p.yaml, --set data.filter: No rows are left" in invoke(*empty).stderr
    assert "No rows were read" in invoke(*empty, "--quick").stdout
    nested = invoke("check", "p.yaml", "--quick", "--set", "data.derive.age=struct_pack(a := age)")
    assert "line 1: Column 'age'" in nested.stderr


def test_check_takes_a_recommenders_ids_for_what_they_are(folder):
    dmlx.datasets.make_ratings(300, 60, 1800).assign(user_id="user").to_parquet("ratings")
    Path("p.yaml").write_text("data: {path: ratings, target: rating}\nmodels: {m: {type: ALSRecommender}}")
    assert as_json("check", "p.yaml")["concerns"] == []


@pytest.mark.parametrize(
    ("path", "target", "task", "pos_label"),
    [
        ("adult/train.parquet", "income", "classification", ">50K"),
        ("ames", "Sale_Price", "regression", None),
        ("penguins", "species", "classification", None),
        ("covertype", "Cover_Type", "classification", None),
    ],
)
def test_init_keeps_every_good_column_of_real_tables(folder, reference_data, path, target, task, pos_label):
    answer = as_json("init", str(reference_data / path), "--target", target)
    assert (answer["task"], answer["pos_label"]) == (task, pos_label)
    assert {concern["kind"] for concern in answer["concerns"]} <= {"constant"}
    assert list(as_json("check", "pipeline.yaml", "--quick")["models"]) == ["linear", "forest", "boosting"]


@pytest.mark.slow
def test_init_then_run_on_penguins(folder, reference_data, dmlx_command):
    invoke("init", str(reference_data / "penguins"), "--target", "species")
    assert dmlx_command("run", "pipeline.yaml", "--out", "run", *SMALL)[0] == 0
    models = json.loads(Path("run/metrics.json").read_text())["models"].values()
    assert min(model["scores"]["accuracy"]["mean"] for model in models) > 0.95


def test_the_schema_command_prints_the_published_file():
    assert invoke("schema").stdout == (Path(__file__).parents[2] / "docs" / "pipeline.schema.json").read_text()


def test_init_leaves_out_what_no_model_can_read(folder):
    Path("odd").mkdir()
    columns = {
        "x": np.arange(40) % 7,
        "y": [True, False] * 20,
        "bytes": [b"\xff", b"a", b"a", b"b", b"c"] * 8,
        "nested": [{"a": 1}] * 40,
    }
    for part, mixed in enumerate((["a"] * 40, [1] * 40)):
        pq.write_table(pa.table(columns | {"mixed": mixed}), f"odd/{part}.parquet")
    assert kinds(as_json("init", "odd", "--target", "y")) == dict.fromkeys(["nested", "mixed"], "unusable")
    assert as_json("check", "pipeline.yaml")["features"] == ["x", "bytes"]
    assert invoke("check", "pipeline.yaml", "--set", "data.features=mixed", "--set", "data.drop=[]").exit_code == 1
