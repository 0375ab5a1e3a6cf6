import importlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx

FRAME = pd.DataFrame({"id": np.arange(1000), "text": ["naïve café", None, "a", "b c d"] * 250})
SCHEMA = {"id": int, "words": "int32"}


def count_words(batch):
    return pd.DataFrame({"words": batch.text.str.split().str.len(), "id": batch.id})


def test_it_equals_the_function_of_the_whole_frame(cluster):
    table = dmlx.as_table(FRAME).map_batches(
        lambda batch: batch.assign(words=batch.pop("text").str.split().str.len()), SCHEMA
    )
    assert table.schema.types == [pa.int64(), pa.int32()]
    pd.testing.assert_frame_equal(table.to_pandas(), count_words(FRAME)[["id", "words"]], check_dtype=False)


def test_a_function_from_a_module_that_the_workers_lack_is_an_error(cluster, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def same(batch):\n    return batch")
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module("only_here").same
    with pytest.raises(dmlx.DmlxError, match=r"cannot load a function.*No module named"):
        dmlx.as_table(FRAME).map_batches(function, SCHEMA).to_arrow()


def test_the_schema_may_have_pandas_types():
    frame = pd.DataFrame({"time": pd.to_datetime(["2024-03-01"], utc=True), "text": ["a"], "n": pd.array([1], "Int8")})
    table = dmlx.as_table(frame)
    assert table.map_batches(lambda batch: batch, frame.dtypes).to_arrow() == table.to_arrow()


def test_rows_may_be_dropped_on_request(tune):
    tune(max_block_rows=256)
    table = dmlx.as_table(FRAME)
    kept = table.map_batches(lambda batch: batch[batch.id > 300].dropna(), table.schema, drops_rows=True)
    assert kept.to_pandas().id.tolist() == FRAME[301:].dropna().id.tolist()
    assert table.filter("id < 0").map_batches(lambda batch: 1 / 0, SCHEMA).to_pandas().shape == (0, 2)


def test_batches_depend_on_the_rows_alone(tmp_path, tune):
    tune(max_block_rows=256)
    padded = pa.Table.from_pandas(pd.concat([FRAME[:77].assign(id=-1), FRAME], ignore_index=True))
    pq.write_table(padded, tmp_path / "rows.parquet", row_group_size=90)
    for table in (dmlx.as_table(FRAME), dmlx.read_parquet(tmp_path).filter("id >= 0")):
        mapped = table.map_batches(lambda rows: {"n": [len(rows)] * len(rows)}, {"n": int}, batch_format="pyarrow")
        assert mapped.to_pandas().n.tolist() == [256] * 768 + [232] * 232


@pytest.mark.parametrize(
    ("function", "schema", "words"),
    [
        (lambda batch: batch, SCHEMA, "'text' is only in the result"),
        (lambda batch: batch[["id"]], SCHEMA, "'words' is only in its schema"),
        (lambda batch: count_words(batch)[1:], SCHEMA, "999 rows for 1,000.*drops_rows=True"),
        (lambda batch: {"id": range(1001)}, {"id": int}, "cannot add rows"),
        (lambda batch: {"id": batch.id / 2}, {"id": int}, "'id' .* cannot be read as int64"),
        (lambda batch: batch.id, SCHEMA, "not a Series"),
        (count_words, {"id": "whole"}, "schema must be"),
        (count_words, ["id"], "schema must be"),
        ("id", SCHEMA, "function must be"),
    ],
)
def test_a_broken_promise_is_named(function, schema, words):
    with pytest.raises(dmlx.DmlxError, match=words):
        dmlx.as_table(FRAME).map_batches(function, schema).to_arrow()
