"""The command `dmlx evaluate`."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import dmlx
from tests.cli import test_joins
from tests.cli.calling import as_json, invoke

pytestmark = pytest.mark.slow

STUMP = "run/models/stump.dmlx"
LINEAR = "run/models/linear.dmlx"


def test_a_runs_model_needs_no_option(home):
    printed = as_json("evaluate", STUMP, LINEAR, "new.parquet")
    rows = pd.read_parquet("new.parquet").query("status != 'open'")
    rows["bad"] = np.where(rows["status"] == "default", "yes", "no")
    assert (printed["rows"], printed["unlabelled_rows"]) == (len(rows), 1000 - len(rows))
    scores = printed["models"]["linear"]["scores"]
    predicted = dmlx.predict(dmlx.load(LINEAR), rows).to_pandas()
    weights = {"sample_weight": rows["amount"]}
    assert scores["log_loss"]["score"] == pytest.approx(
        metrics.log_loss(rows["bad"], predicted["proba_yes"], **weights)
    )
    recall = metrics.recall_score(rows["bad"], predicted["prediction"], pos_label="yes", **weights)
    assert scores["recall"]["score"] == pytest.approx(recall)
    models = {"linear": dmlx.load(LINEAR), "stump": dmlx.load(STUMP)}
    paired = dmlx.compare(models, rows, "bad", cv="prefit", scoring="log_loss", sample_weight="amount", groups="branch")
    assert printed["differences"][0]["low"] == pytest.approx(paired.summary["low"].item())


def test_the_exit_status_says_whether_the_last_is_clearly_better(home):
    for models, status in [((STUMP, LINEAR), 0), ((LINEAR, STUMP), 5), ((LINEAR, STUMP, LINEAR), 5), ((LINEAR,), 1)]:
        result = invoke("evaluate", *models, "new.parquet", "--require-better", "--json")
        assert result.exit_code == status, result.output
        assert json.loads(result.stdout).get("last_is_better", False) == (status == 0)
    result = invoke("evaluate", LINEAR, STUMP, "new.parquet", "--require-better")
    assert result.stdout.endswith("stump is not clearly better than linear in log_loss.\n")


def test_a_single_group_promotes_no_model(home, tmp_path):
    pd.read_parquet("new.parquet").assign(branch=1).to_parquet(tmp_path / "rows.parquet")
    result = invoke("evaluate", STUMP, LINEAR, str(tmp_path / "rows.parquet"), "--require-better")
    assert result.exit_code == 5
    assert "at least 6 rows, or groups" in result.stdout


def test_changed_columns_get_a_warning(home, tmp_path):
    assert "has changed" not in invoke("evaluate", LINEAR, "new.parquet").stderr
    pd.read_parquet("new.parquet").eval("income = 100 * income").to_parquet(tmp_path / "rows.parquet")
    assert "'income' has changed" in invoke("evaluate", LINEAR, str(tmp_path / "rows.parquet")).stderr


def test_other_models_take_options_or_the_roles_of_a_runs_model(home, tmp_path):
    rows = pd.read_parquet("new.parquet").assign(bad=lambda rows: np.where(rows["status"] == "default", "yes", "no"))
    own = str(tmp_path / "own.dmlx")
    dmlx.save(dmlx.LogisticRegression().fit(rows[["income", "bad"]], "bad"), own)
    labelled = str(tmp_path / "labelled.csv")
    rows.drop(columns="status").to_csv(labelled, index=False)
    assert "--target" in invoke("evaluate", own, labelled).stderr
    options = ["--target", "bad", "--pos-label", "no", "--metric", "f1", "--filter", "age > 30"]
    older = rows.query("age > 30")
    expected = metrics.f1_score(older["bad"], dmlx.load(own).predict(older), pos_label="no")
    assert as_json("evaluate", own, labelled, *options)["models"]["own"]["scores"]["f1"]["score"] == pytest.approx(
        expected
    )
    assert as_json("evaluate", own, LINEAR, "new.parquet")["last_is_better"]
    assert as_json("evaluate", LINEAR, labelled)["rows"] == len(rows)
    rows.drop(columns=["status", "bad"]).to_csv(tmp_path / "bare.csv", index=False)
    assert "derived from 'status'" in invoke("evaluate", LINEAR, str(tmp_path / "bare.csv")).stderr


@pytest.mark.parametrize("features", ["[ratio, spend_30_days]", "[size]"])
def test_labels_come_from_a_joined_table(tmp_path, monkeypatch, features):
    monkeypatch.chdir(tmp_path)
    test_joins.write_tables(tmp_path)
    (tmp_path / "p.yaml").write_text(test_joins.PIPELINE.replace("[ratio, spend_30_days]", features))
    run = dmlx.run("p.yaml", "run")
    tables = {"people": "people.csv", "orders": "orders.parquet"}
    predicted = dmlx.predict(run.load_model("linear"), "offers.parquet", tables=tables).to_pandas()["prediction"]
    expected = metrics.mean_absolute_error(pd.read_parquet("labels.parquet")["y"], predicted[:60])
    printed = as_json("evaluate", LINEAR, "offers.parquet", *test_joins.TABLES, "--table", "labels=labels.parquet")
    assert printed["models"]["linear"]["scores"]["mae"]["score"] == pytest.approx(expected)
    assert not dmlx.drift(run.load_model("linear"), "offers.parquet", tables=tables)["changed"].any()
