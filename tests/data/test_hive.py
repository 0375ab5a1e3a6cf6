"""The types of hive keys, in a table and for a fitted model."""

import datetime as dt
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.pipeline import make_pipeline

import dmlx
from tests.data.test_parquet import read, write

NULL = "__HIVE_DEFAULT_PARTITION__"
WRITERS = {
    "duckdb": lambda rows, path: duckdb.from_arrow(rows).write_parquet(str(path), partition_by=["k"]),
    "pyarrow": lambda rows, path: pq.write_to_dataset(rows, path, ["k"]),
    "polars": lambda rows, path: pl.from_arrow(rows).write_parquet(path, partition_by="k"),
}
KEYS = {
    "timestamp": [dt.datetime(2024, 1, 2, 3), dt.datetime(2024, 1, 2, 3, 0, 0, 5000), None],
    "zoned": [dt.datetime(2024, 1, 2, hour, tzinfo=dt.UTC) for hour in (3, 4)],
    "time": [dt.time(3), dt.time(3, 0, 1)],
    "float": [0.5, 1e-7, 1e20, 2.0, -float("inf")],
    "decimal": [Decimal("1.50000000"), Decimal("0E-8"), Decimal("12345678901234567.00000001")],
    "unsigned": pa.array([1, 2**64 - 1, 2**64 - 2], pa.uint64()),
    "text": ["007", "7", "a/b=c%20", None],
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", KEYS)
def test_a_key_comes_back_with_its_values(tmp_path, writer, kind):
    rows = pa.table({"n": range(len(KEYS[kind])), "k": KEYS[kind]})
    WRITERS[writer](rows, tmp_path / "t")
    assert dmlx.read_parquet(tmp_path / "t").to_arrow().sort_by("n")["k"].to_pylist() == rows["k"].to_pylist()


def keys_of(folder, spellings):
    write(folder, {f"{n}/k={text}/p": {"n": [n]} for n, text in enumerate(spellings)})
    return read(folder)["k"]


@pytest.mark.parametrize(
    "spellings",
    [
        ["01", "10"],
        ["1", "1.0"],
        ["0.0", "-0.0"],
        ["3.9", "3.10"],
        ["1e5", "2e3"],
        ["+44", "1"],
        ["true", "True"],
        ["9007199254740993", "0.5"],
        ["2024-01-02", "2024-01-02 00:00:00"],
        ["2024-02-30"],
        ["NULL", "a"],
    ],
)
def test_keys_stay_text_if_a_type_would_lose_something(tmp_path, spellings):
    assert keys_of(tmp_path, spellings) == spellings


@pytest.mark.parametrize(
    ("spellings", "values"),
    [(["1.0E-5", "1.0E10"], [1e-5, 1e10]), (["NULL", "2"], [None, 2]), (["%E9", "%E8"], ["\\xe9", "\\xe8"])],
)
def test_the_spellings_of_other_writers(tmp_path, spellings, values):
    assert keys_of(tmp_path, spellings) == values


def test_a_key_may_outgrow_the_type_in_which_some_files_store_it(tmp_path):
    write(tmp_path, {"k=1/p": {"k": pa.array([1], pa.int8())}, "k=300/p": {"n": [0]}})
    assert read(tmp_path)["k"] == [1, 300]


def lake_of(folder, spellings):
    """The target is the number of the partition, which only the key gives away."""
    return write(folder, {f"k={text}/in/p": {"x": [0.0, 1.0], "y": [n, n]} for n, text in enumerate(spellings)})


def predictions(model, data, keep=()):
    return dmlx.predict(model, data, keep).to_arrow().to_pydict()


class TestScoring:
    @pytest.mark.parametrize(
        "spellings",
        [["1", "2", "3"], ["007", "7", "1.50", "True", "2024-01-02 03:00:00"], ["0.5", "2", NULL], ["01", "10"]],
    )
    def test_a_partition_alone_scores_as_it_does_in_the_whole_table(self, tmp_path, spellings):
        model = dmlx.DecisionTreeRegressor().fit(lake_of(tmp_path, spellings), "y")
        for number, text in enumerate(spellings):
            folder = f"{tmp_path}/k={text}"
            for data in (folder, [folder], f"{folder}/*", f"{folder}/in/p", dmlx.read_parquet([folder]).cached()):
                assert predictions(model, data) == {"prediction": [number] * 2}

    def test_padded_keys_are_numbers_for_a_model_that_learned_numbers_but_are_kept_as_spelt(self, tmp_path):
        model = make_pipeline(dmlx.StandardScaler(), dmlx.LinearRegression())
        model.fit(dmlx.read_parquet(lake_of(tmp_path / "old", ["10", "11", "12"])), "y")
        new = lake_of(tmp_path / "new", ["01", "1", "other"])
        scored = predictions(model, dmlx.read_parquet(new).filter("k <> 'other'"), keep="k")
        assert scored["k"] == ["01", "01", "1", "1"]
        assert np.allclose(scored["prediction"], -9)
        assert predictions(model, new / "k=01", keep="k") == {name: values[:2] for name, values in scored.items()}
        with pytest.raises(dmlx.DmlxError, match=r"held numbers.*k=other"):
            predictions(model, new)

    def test_the_path_never_overrides_a_column_and_adds_none_to_the_table(self, tmp_path):
        model = dmlx.DecisionTreeRegressor().fit(lake_of(tmp_path / "lake", ["1", "2", "3"]), "y")
        alone = dmlx.read_parquet(tmp_path / "lake/k=1")
        assert alone.columns == ["x", "y"]
        assert predictions(model, alone.assign(k="3")) == {"prediction": [2, 2]}
        assert predictions(model, alone.assign(k="3").cached()) == {"prediction": [2, 2]}
        stored = dmlx.read_parquet(write(tmp_path / "k=1/table", {"p": {"x": [0.0], "k": [2]}}))
        assert predictions(model, stored) == {"prediction": [1]}
        with pytest.raises(dmlx.DmlxError, match="needs the column 'k'"):
            predictions(model, stored.drop("k"))
