"""From a stored table to scores, for each format but Parquet."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dmlx
from tests.cli.calling import as_json, invoke
from tests.data.test_lakes import create_iceberg, write_delta

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"zip": random.choice(["01067", "80331"], 200), "price": random.uniform(1, 90, 200).round(1)})
    is_high = 30 * (frame["zip"] == "80331") + frame["price"] + random.normal(0, 10, 200) > 55
    return frame.assign(bought=np.where(is_high, "yes", "no"))


def train(dmlx_command, data, *options):
    """Return the input entry of the run's record."""
    assert invoke("init", data, "--target", "bought", *options).exit_code == 0
    settings = ["--set", "models={linear: {type: LogisticRegression}}", "--set", "evaluate={cv: 2, n_resamples: 0}"]
    status, output = dmlx_command("run", "pipeline.yaml", "--out", "run", *settings)
    assert status == 0, output
    assert "read as text" not in output
    return json.loads(Path("run/run.json").read_text())["input"]


def assert_scores(data, options, training, scored):
    as_json("predict", "run/models/linear.dmlx", data, "--out", "scores", "--overwrite", *options)
    expected = dmlx.predict(dmlx.LogisticRegression().fit(training, "bought"), scored).to_pandas()
    pd.testing.assert_frame_equal(dmlx.read_parquet("scores").to_pandas(), expected)


def test_a_spreadsheets_csv(dmlx_command, frame):
    text = "Orders;;\r\n" + frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    Path("export.csv").write_bytes(text.encode("utf-8-sig"))
    assert "skip=1" in invoke("init", "export.csv", "--target", "bought").output
    recorded = train(dmlx_command, "export.csv", "--csv-option", "skip=1")
    assert (recorded["format"], recorded["rows"]) == ("csv", 200)
    assert_scores("export.csv", ["--csv-option", "skip=1"], frame, frame)
    Path("one.csv").write_text("zip;price\n80331;20\n")
    assert_scores("one.csv", [], frame, {"zip": "80331", "price": 20})


def test_convert(folder):
    Path("export.csv").write_text("zip;price;n\n01067;2,5;#\n80331;3,75;4\n")
    converted = as_json("convert", "export.csv", "--csv-option", "nullstr=#")
    assert converted["columns"] == {"zip": "string", "price": "string", "n": "int64"}
    assert "'price'" in invoke("convert", "export.csv", "--out", "again").stderr
    assert invoke("convert", "export.csv").exit_code == 1
    options = ["--csv-option", "decimal_separator=,", "--csv-option", "types={n: VARCHAR}"]
    assert "double" in invoke("convert", "export.csv", "--overwrite", *options).output
    assert dmlx.read_parquet("export.parquet").to_arrow()["price"].to_pylist() == [2.5, 3.75]


def test_delta(dmlx_command, frame):
    write_delta("orders", pa.table(frame.drop(columns="zip")[:20])).delete("price > 80")
    write_delta("orders", pa.table(frame[20:]), mode="append", schema_mode="merge")
    rows = dmlx.read_delta("orders").to_pandas()
    write_delta("orders", pa.table(frame[:5]), mode="append")
    recorded = train(dmlx_command, "orders", "--version", "2")
    assert (recorded["format"], recorded["version"], recorded["rows"]) == ("delta", 2, len(rows))
    assert_scores("orders", ["--version", "2"], rows, rows)


def test_iceberg(dmlx_command, frame, folder):
    rows = pa.table(frame.rename(columns={"price": "cost"}))
    iceberg = create_iceberg(folder, rows.schema)
    iceberg.append(rows)
    iceberg.delete("cost > 80")
    iceberg.update_schema().rename_column("cost", "price").commit()
    assert train(dmlx_command, "shop/orders")["version"] == iceberg.current_snapshot().snapshot_id
    kept = frame[frame["price"] <= 80]
    assert_scores(iceberg.metadata_location, [], kept, kept)
