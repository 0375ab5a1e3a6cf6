"""Parquet as other programs write it gives the model of the clean table, or a message that says where and why not."""

import datetime as dt
from decimal import Decimal
from urllib.parse import quote

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dmlx
from tests.helpers import FEATURES, mixed_table, model_bytes

CLEAN = mixed_table(600).select([*FEATURES, "label"]).sort_by("label")  # each class is in few files
THIRDS = [CLEAN.slice(start, 200) for start in (0, 200, 400)]
SPARK = {"org.apache.spark.version": "4.0.0"}


def models(data):
    kinds = (dmlx.DecisionTreeClassifier(), dmlx.LogisticRegression(max_iter=300))
    return [model_bytes(model.fit(data, "label")) for model in kinds]


def write(folder, files, **options):
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(rows), folder / name, **options)
    return folder


def touch(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def changed(rows, name, values):
    return rows.set_column(rows.column_names.index(name), name, values)


def by_label():
    return {label: CLEAN.filter(pc.field("label") == label) for label in CLEAN["label"].unique().to_pylist()}


def as_spark(folder):
    parts = [CLEAN.slice(0, 0), *THIRDS]
    names = [f"part-{n:05}-7c1f0e52-c000.snappy.parquet" for n in range(4)]
    files = {name: rows.replace_schema_metadata(SPARK) for name, rows in zip(names, parts, strict=True)}
    write(folder, files | {"_temporary/0/part-00009.parquet": CLEAN}, write_page_index=True)
    pq.write_metadata(CLEAN.schema, folder / "_metadata")
    touch(folder, "_SUCCESS", "._SUCCESS.crc", f".{names[1]}.crc", "_committed_81", "README", "README.md", text="no")


def as_hive(folder):
    files = {f"label={label}/000000_0": rows.drop_columns("label") for label, rows in by_label().items()}
    touch(write(folder, files), "label=high/000001_0", "label=none/000000_0", "label=high_$folder$")


def as_pandas(folder):
    for name, rows in zip(("part.1", "part.2", "part.10"), THIRDS, strict=True):
        frame = rows.to_pandas().astype({"age": "Int64", "colour": "category", "label": "category"})
        frame.set_axis(np.arange(200)[::-1] ** 2).to_parquet(folder / name)


def as_dask(folder):
    dd.from_pandas(CLEAN.to_pandas(date_as_object=False), 12).to_parquet(folder, write_metadata_file=True)


def as_polars(folder):
    pl.from_arrow(CLEAN).cast({"colour": pl.Categorical, "age": pl.UInt8}).write_parquet(folder, partition_by="label")


def as_duckdb(folder):
    with duckdb.connect() as connection:
        connection.from_arrow(CLEAN).write_parquet(str(folder), partition_by=["label"], overwrite=True)


def as_pyarrow(folder):
    pq.write_to_dataset(CLEAN, folder, ["label"], use_threads=False)


def with_columns_in_another_order(folder):
    write(folder, {"1": THIRDS[0], "2": THIRDS[1].select(CLEAN.column_names[::-1]), "3": THIRDS[2]})


def with_a_key_stored_in_some_files(folder):
    high, low, mid = by_label().values()
    write(folder, {"label=high/p": high.drop_columns("label"), "label=low/p": low, "label=mid/p": mid.select(FEATURES)})


def with_nan_for_null(folder):
    write(folder, {"1": changed(THIRDS[0], "size", THIRDS[0]["size"].fill_null(np.nan)), "2": CLEAN.slice(200)})


@pytest.fixture(scope="module")
def clean_models():
    return models(CLEAN)


@pytest.mark.parametrize(
    "writer",
    [
        *(as_spark, as_hive, as_pandas, as_dask, as_polars, as_duckdb, as_pyarrow),
        *(with_columns_in_another_order, with_a_key_stored_in_some_files, with_nan_for_null),
    ],
)
def test_a_folder_gives_the_clean_tables_model(tmp_path, writer, clean_models):
    (folder := tmp_path / "données de l'été [2020]").mkdir()
    writer(folder)
    assert models(folder) == clean_models


@pytest.mark.parametrize("group_rows", [100, 70_000])
def test_a_column_that_some_files_lack_is_missing_there(tmp_path, group_rows):
    first = mixed_table(group_rows).select(CLEAN.column_names)
    write(tmp_path, {"1": first.drop_columns("age"), "2": CLEAN})
    clean = pa.concat_tables([changed(first, "age", pa.nulls(group_rows, pa.int64())), CLEAN])
    assert dmlx.read_parquet(tmp_path).select("age").to_arrow().equals(clean.select(["age"]))
    assert dmlx.read_parquet(tmp_path).to_arrow().equals(clean)


def test_one_column_may_have_a_type_in_each_file(tmp_path):
    kinds = [pa.int32(), pa.int64(), pa.float64(), pa.decimal128(9, 2), pa.null(), pa.string()]
    ages = pa.array(CLEAN["age"].to_numpy(), mask=(np.arange(600) >= 400) | (np.arange(600) == 150))
    clean = changed(CLEAN, "age", ages)
    for number, kind in enumerate(kinds):
        part = clean.slice(100 * number, 100)
        values = pa.array(part["age"].to_pylist(), kind)
        write(tmp_path, {f"{number}": changed(part, "age", values)})
    assert models(tmp_path) == models(clean)


def test_a_column_without_values_takes_the_type_of_the_other_files(tmp_path):
    filled = {"id": [2**60 + 1], "text": ["a"], "day": [dt.date(2020, 1, 1)]}
    pd.DataFrame(dict.fromkeys(filled, np.nan), index=[0]).to_parquet(tmp_path / "1")
    duckdb.sql("SELECT NULL AS id, NULL AS text, NULL AS day").write_parquet(str(tmp_path / "2"))
    found = dmlx.read_parquet(write(tmp_path, {"3": filled})).to_arrow().to_pydict()
    assert found == {name: [None, None, *values] for name, values in filled.items()}


def test_awkward_hive_keys_give_the_clean_tables_model(tmp_path):
    keys = [("007", "a/b=c"), ("7", "São Paulo"), ("70", None)]
    parts = []
    for rows, (code, city) in zip(THIRDS, keys, strict=True):
        write(tmp_path, {f"zip={code}/city={quote(city or '__HIVE_DEFAULT_PARTITION__', safe='')}/p": rows})
        parts.append(rows.append_column("zip", [[code] * 200]).append_column("city", pa.array([city] * 200, "string")))
    assert models(tmp_path) == models(pa.concat_tables(parts))
    # Alone, this folder's key looks like a number.
    model = dmlx.DecisionTreeClassifier().fit(tmp_path, "label")
    assert np.array_equal(model.predict_proba(f"{tmp_path}/zip=[7]/*").compute(), model.predict_proba(parts[1]))


AGES = CLEAN["age"].to_numpy()
MOMENTS = np.datetime64("2020-01-01", "us") + AGES.astype("timedelta64[D]")
FAR = np.where(AGES > 80, np.datetime64("9999-12-31", "us"), MOMENTS)
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


@pytest.mark.parametrize(
    ("clean", "stored", "options"),
    [
        (AGES / 10, pa.array([Decimal(int(age)) / 10 for age in AGES]), {}),
        (AGES, AGES.astype(np.uint64), {}),
        (AGES / 4, (AGES / 4).astype(np.float16), {}),
        (MOMENTS, MOMENTS.astype("datetime64[D]"), {}),
        (MOMENTS, pa.array(MOMENTS).cast(pa.timestamp("ms", "UTC")), {}),  # another zone has other hours
        (MOMENTS, MOMENTS, INT96),
        (pa.array(AGES * 10**6, pa.time64("us")), pa.array(AGES.astype(np.int32) * 1000, pa.time32("ms")), {}),
        (pa.array(AGES * 10**9, pa.duration("ns")), pa.array(AGES, pa.duration("s")), {}),
    ],
    ids=["decimal", "unsigned", "half", "date", "zoned", "int96", "time", "duration"],
)
def test_a_type_matters_only_through_its_values(tmp_path, clean, stored, options):
    write(tmp_path, {"p": changed(CLEAN, "age", pa.array(stored))}, **options)
    assert models(tmp_path) == models(changed(CLEAN, "age", pa.array(clean)))


def test_sparks_far_dates_survive_beside_newer_files(tmp_path):
    rows = pa.table({"until": FAR})
    with pq.ParquetWriter(tmp_path / "1", rows.schema, **INT96) as writer:
        writer.write_table(rows)
        writer.add_key_value_metadata(SPARK)
    write(tmp_path, {"2": {"until": pa.array(FAR).cast(pa.timestamp("us", "UTC"))}})
    assert np.array_equal(dmlx.read_parquet(tmp_path).to_arrow()["until"].to_numpy(), np.tile(FAR, 2))


def test_awkward_names_and_large_ids_reach_the_predictions(tmp_path):
    names = ["a.b", 'the "age"', "Colour's", "colour's", "a", "label"]
    rows = CLEAN.rename_columns(names)
    ids = pa.array(2**60 + np.arange(600), mask=np.arange(600) == 5)
    pl.from_arrow(rows).write_parquet(tmp_path / "train")
    assert models(tmp_path / "train") == models(rows)
    write(
        tmp_path,
        {"new": rows.append_column("id", ids).append_column("extra", [[{"a": 1}] * 600]).select([7, 6, 4, 3, 2, 1, 0])},
    )
    model = dmlx.DecisionTreeClassifier().fit(rows, "label")
    dmlx.predict(model, tmp_path / "new", keep="id").to_parquet(tmp_path / "scored")
    scored = pq.read_table(tmp_path / "scored")
    assert scored["id"].to_pylist() == ids.to_pylist()
    assert scored["prediction"].to_pylist() == model.predict(rows).tolist()


class TestMessages:
    def test_text_here_and_numbers_there(self, tmp_path):
        write(tmp_path, {"1": THIRDS[0], "2": changed(THIRDS[1], "age", THIRDS[1]["age"].cast(pa.string()))})
        with pytest.raises(dmlx.DmlxError, match=f"'age' is int64 in {tmp_path}/1 but string in {tmp_path}/2"):
            models(tmp_path)

    def test_a_key_that_is_not_of_its_stored_type(self, tmp_path):
        write(tmp_path, {"age=1/p": CLEAN, "age=old/p": CLEAN.drop_columns("age")})
        with pytest.raises(dmlx.DmlxError, match=f"'age' is int64 in {tmp_path}/age=1/p, but not in a folder.*old"):
            models(tmp_path)

    def test_a_nested_feature(self, tmp_path):
        write(tmp_path, {"1": THIRDS[0], "2": THIRDS[1].append_column("home", [[{"zip": 1}] * 200])})
        with pytest.raises(dmlx.DmlxError, match=f"'home' in {tmp_path}/2 is struct"):
            models(dmlx.read_parquet(tmp_path).cached())

    def test_a_feature_missing_at_prediction(self, tmp_path):
        model = dmlx.DecisionTreeClassifier().fit(CLEAN, "label")
        write(tmp_path, dict.fromkeys("12", CLEAN.rename_columns({"age": "Age"})))
        with pytest.raises(dmlx.DmlxError, match=f"'age', which the data in {tmp_path}/1 and 1 more file lacks.*'Age'"):
            dmlx.predict(model, tmp_path)

    @pytest.mark.parametrize(("size", "words"), [(-1, "truncated"), (5, "truncated"), (0, "empty"), (2, "not a Parq")])
    def test_a_truncated_file(self, tmp_path, size, words):
        path = write(tmp_path, {"p": CLEAN}) / "p"
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(dmlx.DmlxError, match=f"{path} is {words}"):
            dmlx.read_parquet(tmp_path)

    @pytest.mark.parametrize("within", ["", "data", "data/*.parquet", "data/year=2020"])
    @pytest.mark.parametrize(
        ("log", "kind"), [("data/_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
    )
    def test_a_table_format(self, tmp_path, within, log, kind):
        touch(write(tmp_path, {"data/p.parquet": CLEAN, "data/year=2020/p.parquet": CLEAN}), log, text="{}")
        with pytest.raises(dmlx.DmlxError, match=f"{kind} table.*deleted rows"):
            dmlx.read_parquet(tmp_path / within)

    def test_csv_is_pointed_to_its_reader(self, tmp_path):
        (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
        with pytest.raises(dmlx.DmlxError, match=r"is CSV.*read_csv"):
            dmlx.read_parquet(tmp_path / "rows.csv")


class TestFiltersOnKeys:
    @pytest.mark.parametrize("writer", [as_hive, as_polars, with_a_key_stored_in_some_files])
    @pytest.mark.parametrize("condition", ["label = 'low'", "age > 30 AND (member AND LABEL LIKE 'l%')"])
    def test_other_files_are_never_opened(self, tmp_path, writer, condition):
        writer(tmp_path)
        table = dmlx.read_parquet(tmp_path)
        for path in tmp_path.glob("label=[hm]*/*"):
            path.unlink()
        found = table.assign(old="age > 60").filter(condition).drop("old")
        assert values_of(found) == values_of(dmlx.as_table(CLEAN).filter(condition))

    @pytest.mark.parametrize(
        "condition",
        [
            "k = 1 OR n > 2",
            "k IS NULL",
            "NOT (k = 1 AND n = 0)",
            "k * 0.1 = 0.2 AND n < 9",
            "k BETWEEN 2 AND 9 AND k <> n",
            "k = 7",
            "k AND n > 0",
        ],
    )
    def test_the_rows_are_those_of_any_filter(self, tmp_path, condition):
        files = {f"k={key}/p": {"n": [0, 2, 3]} for key in (1, 2, "__HIVE_DEFAULT_PARTITION__")}
        table = dmlx.read_parquet(write(tmp_path, files))
        for rows in (table, table.assign(k="k + 1")):
            assert rows.filter(condition).to_arrow() == dmlx.as_table(rows.to_arrow()).filter(condition).to_arrow()

    def test_stored_values_count_where_they_differ_from_the_folder(self, tmp_path):
        write(tmp_path, {"k=1/p": {"k": [1, 2]}, "k=2/p": {"k": [2]}, "k=3/p": {"k": [2, 2]}})
        assert len(dmlx.read_parquet(tmp_path).filter("k = 2")) == 4

    def test_a_split_keeps_its_rows(self, tmp_path):
        as_hive(tmp_path)
        found, clean = (dmlx.train_test_split(dmlx.as_table(data))[0] for data in (tmp_path, CLEAN))
        assert found.filter("label = 'mid'").to_arrow() == clean.filter("label = 'mid'").to_arrow()


def values_of(table):
    return table.to_arrow().to_pydict()
