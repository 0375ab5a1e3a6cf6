import pickle

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.data.schemas import nan_to_null


def write(folder, files):
    for name, columns in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name)
    return folder


def read(path):
    return dmlx.read_parquet(path).to_arrow().to_pydict()


def test_files_come_in_natural_order_without_markers_and_notes(tmp_path):
    write(tmp_path, {f"part.{n}": {"n": [n]} for n in (10, 2, 1)} | {"_temporary/part.0": {"n": [0]}})
    for name in ("_SUCCESS", "README.md", ".part.1.crc"):
        (tmp_path / name).write_text("not Parquet")
    assert read(tmp_path) == read(tmp_path / "part.*") == {"n": [1, 2, 10]}
    assert read([tmp_path / "part.10", tmp_path / "part.1"]) == {"n": [10, 1]}


def test_every_footer_counts(tmp_path):
    first = {
        "a": pa.array([0.5], pa.float32()),
        "b": pa.array([1], pa.int32()),
        "c": pa.array(["x"]).dictionary_encode(),
    }
    second = {"later": ["new"], "c": pa.array(["y"]).dictionary_encode(), "b": [2.5], "a": [0.1]}
    write(tmp_path, {"1.parquet": first, "2.parquet": second})
    assert read(tmp_path) == {"a": [0.5, 0.1], "b": [1, 2.5], "c": ["x", "y"], "later": [None, "new"]}


def test_a_column_of_two_kinds_is_named_only_when_it_is_used(tmp_path):
    table = dmlx.read_parquet(write(tmp_path, {"1.parquet": {"a": [1], "b": [1]}, "2.parquet": {"a": ["x"], "b": [2]}}))
    assert table.select("b").to_pandas().b.tolist() == [1, 2]
    with pytest.raises(dmlx.DmlxError, match=r"'a' is int64 in .*1\.parquet but string in .*2\.parquet"):
        table.to_pandas()


def test_hive_keys_keep_their_meaning(tmp_path):
    files = ["_year=2020/zip=007/city=S%C3%A3o/p", "_year=2021/zip=7/city=__HIVE_DEFAULT_PARTITION__/p"]
    write(tmp_path, {name: {"n": [n]} for n, name in enumerate(files)})
    expected = {"n": [0, 1], "_year": [2020, 2021], "zip": ["007", "7"], "city": ["São", None]}
    assert read(tmp_path) == read(f"{tmp_path}/*/*/*/p") == read([tmp_path / name for name in files]) == expected
    assert dmlx.read_parquet(tmp_path).select("zip").to_pandas().zip.tolist() == ["007", "7"]


def test_a_stored_pandas_index_is_no_column(tmp_path):
    pd.DataFrame({"a": [1, 2, 3]}, index=[5, 9, 7]).to_parquet(tmp_path / "frame.parquet")
    assert read(tmp_path) == {"a": [1, 2, 3]}


def test_planning_reads_footers_only_and_passes_read_their_own_columns(tmp_path):
    path = write(tmp_path, {"p": {"bad": np.arange(5000), "good": np.arange(5000)}}) / "p"
    content = bytearray(path.read_bytes())
    content[4:200] = bytes(196)
    path.write_bytes(content)
    table = dmlx.read_parquet(path)
    assert len(table) == 5000
    assert len(table.filter("good < 10")) == 10
    with pytest.raises(dmlx.DmlxError, match=f"Cannot read {path}"):
        table.to_arrow()


def test_fsspec_urls_work():
    dmlx.as_table(pa.table({"n": [1, 2]})).to_parquet("memory://bucket/table")
    assert read("memory://bucket/table") == {"n": [1, 2]}
    fsspec.filesystem("memory").rm("/bucket", recursive=True)


def test_a_linked_folder_is_read(tmp_path):
    write(tmp_path, {"table/a/p": {"n": [1]}, "elsewhere/p": {"n": [2]}})
    (tmp_path / "table/b").symlink_to(tmp_path / "elsewhere")
    assert read(tmp_path / "table") == {"n": [1, 2]}


def test_paths_that_hold_no_table_are_named(tmp_path):
    write(tmp_path, {"delta/p.parquet": {"n": [1]}, "delta/_delta_log/0.checkpoint.parquet": {"n": [1]}})
    (tmp_path / "empty").mkdir()
    for name, words in [("nowhere", "No such file"), ("empty", "No Parquet files"), ("delta", "Delta table")]:
        with pytest.raises(dmlx.DmlxError, match=words):
            dmlx.read_parquet(tmp_path / name)


def test_an_unknown_protocol_is_named():
    with pytest.raises(dmlx.DmlxError, match="Cannot open nonesuch:// paths"):
        dmlx.read_parquet("nonesuch://rows")


def options_for(path):
    """Without this option, pyarrow wraps the year 9999 in Spark's file around to 1816."""
    return {"coerce_int96_timestamp_unit": "us"} if path.stem == "int96_from_spark" else {}


def test_the_formats_own_test_files_give_pyarrows_values(reference_data):
    paths = [p for p in (reference_data / "parquet-testing").glob("*.parquet") if p.stem != "incorrect_map_schema"]
    assert len(paths) > 50
    for path in paths:
        ours, theirs = dmlx.read_parquet(path).to_arrow(), pq.read_table(path, **options_for(path))
        for name in (field.name for field in theirs.schema if not pa.types.is_nested(field.type)):
            assert nan_to_null(ours[name]) == nan_to_null(theirs[name].cast(ours[name].type)), (path.name, name)


def test_the_flights_sample_is_whole():
    flights = dmlx.datasets.flights()
    assert (len(flights), len(flights.columns), len(flights.filter("arr_delay IS NOT NULL"))) == (336_776, 19, 327_346)


def test_workers_find_the_sample_in_their_own_installation():
    file = dmlx.datasets.flights().plan.source.files[0]
    assert file.path.encode() not in pickle.dumps(file)
    assert pickle.loads(pickle.dumps(file)).path == file.path


def test_the_flights_sample_equals_the_reference(reference_data):
    assert dmlx.datasets.flights().to_arrow().equals(dmlx.read_parquet(reference_data / "flights").to_arrow())
