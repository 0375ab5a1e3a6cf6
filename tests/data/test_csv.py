import gzip
import os
import time
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline

import dmlx

CLEAN = "zip,price,day,note\n01067,2.5,2024-01-02,café €\n80331,1200,2024-03-04,#1\n"
COLUMNS = {
    "zip": ["01067", "80331"],
    "price": [2.5, 1200],
    "day": [date(2024, 1, 2), date(2024, 3, 4)],
    "note": ["café €", "#1"],
}
GERMAN = "zip;price;day;note\n01067;2,5;02.01.2024;café €\n80331;1.200;04.03.2024;#1\n"


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DMLX_CSV_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


def saved(content, name="rows.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(content, **options):
    return dmlx.read_csv(saved(content), **options).to_arrow().to_pydict()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n", 1).replace(",", ";"),
        CLEAN.replace(",", "\t").replace("€\n", "€\n\n"),
        CLEAN.replace("\n", ",,\n"),
    ],
)
def test_spreadsheets_forms_give_the_clean_table(content):
    assert read(content) == COLUMNS


def test_empty_rows_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="2 rows"):
        assert read(CLEAN + ",,,\n,,,\n") == COLUMNS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "words", "options"),
    [
        ("Sales\n" + CLEAN, "skip=1", {"skip": 1}),
        ("Sales, 2024\n\n" + CLEAN, "skip=2", {"skip": 2}),
        ("Sales,,,\n,,,\n" + CLEAN, "skip=2", {"skip": 2}),
        ("\n\n" + CLEAN, "skip=2", {"skip": 2}),
        ("sep=,\n" + CLEAN, "skip=1", {"skip": 1}),
        (CLEAN.partition("\n")[2], "header=false", {"header": False, "names": list(COLUMNS)}),
        (CLEAN.encode("cp1252"), "encoding=cp1252", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "encoding=utf-16", {"encoding": "utf-16"}),
        (CLEAN.replace("2024", "24"), "'day'.*dateformat", {"dateformat": "%y-%m-%d"}),
    ],
)
def test_a_refusal_names_the_option_that_reads_the_file(content, words, options):
    with pytest.raises(dmlx.DmlxError, match=words):
        read(content)
    assert read(content, **options) == COLUMNS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("a,b,c\n1,2,3\n4,5\n7,8,9\n", {}, "line 3:.*3 Found: 2"),
        ("a,b\n1,2\n" + "3,4,5\n" * 9, {}, "line 3:.*2 Found: 3"),
        ("a,b\n" + "1,2\n" * 30_000 + "3,4,5\n", {}, "line 30,002:.*Found: 3"),
        ('a,b\n1,2\n"x,3\ny,4\n', {}, "quote"),
        ("price, eur;b\n1,5;2\n3,25;4\n", {}, "delim"),
        ("a,b\n1,2\na,b\n3,4\n", {}, "header appears again"),
        ("Sales\na;b\n1;2\n3;4\nTotal\n", {}, "skip"),
        ("a;b\n1.200;x\n15;y\n", {}, r"'a', 1\.200 may be.*thousands"),
        ('a,b\n1.200,"2,5"\n', {}, r"'a', 1\.200 may be.*thousands"),
        ("a,b\n1,2\n".encode("utf-16-be"), {}, "encoding=utf-16"),
        ("k,n\n" + "a,1.5\n" * 12 + "Total,18\n", {}, "totals.*'n'"),
        ("", {}, "is empty"),
        (b"\x1f\x8b", {"compression": "gzip"}, "decompress|Cannot read"),
        (CLEAN, {"thousands": "."}, "'price' has '2.5'.*thousands"),
        ("day;n\n12.01.2024;1.200\n", {"thousands": "."}, "'day' has '12.01.2024'"),
        (CLEAN, {"skipp": 1}, "Did you mean 'skip'"),
        (CLEAN, {"delim = ',') --": 1}, "Unknown CSV option"),
        (CLEAN, {"encoding": "rot13"}, "Unknown encoding"),
        (CLEAN, {"header": 0}, "true or false"),
        (CLEAN, {"types": {"note": "DOUBLE"}}, "Line: 2.*note"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_and_options(content, options, words, store):
    with pytest.raises(dmlx.DmlxError, match=words) as refusal:
        read(content, **options)
    assert str(store) not in str(refusal.value)
    assert not list(store.glob("*"))


@pytest.mark.slow
def test_what_is_ambiguous_or_too_long_stays_text():
    columns = {
        "day": ["01/02/2024", "03/04/2024"],
        "time": ["01/02/2024 10:00:00", "03/04/2024 11:00:00"],
        "comma": ["1,5", "2"],
        "space": ["1\xa0200,5", "3\u202f400"],
        "id": [str(10**20 + 1), "1"],
        "longer": [str(10**45 + 1), "1"],
        "country": ["NA", 'it\'s "DE"\nor so'],
    }
    with pytest.warns(UserWarning, match="read as text") as doubts:
        assert read(pd.DataFrame(columns).to_csv(index=False)) == columns
    assert [str(doubt.message).split("'")[1] for doubt in doubts] == ["day", "time", "comma", "space"]


def test_decimal_commas_stay_text_until_an_option_reads_them():
    with pytest.warns(UserWarning, match="'price'.*decimal_separator"):
        assert read(GERMAN, dateformat="%d.%m.%Y")["price"] == ["2,5", "1.200"]
    assert read(GERMAN, decimal=",", thousands=".", dateformat="%d.%m.%Y") == COLUMNS


def test_a_single_column_of_sentences():
    assert read('text\n"Yes, gladly"\nNo; never\n\nMaybe\n') == {"text": ["Yes, gladly", "No; never", None, "Maybe"]}


def test_only_true_and_false_are_booleans():
    assert read("a,b,c,d\nTRUE,yes,F,\nfalse,no,F,\n") == {
        "a": [True, False],
        "b": ["yes", "no"],
        "c": ["F", "F"],
        "d": [None, None],
    }


def test_times_have_a_zone_only_if_the_file_gives_one():
    header = "plain,iso,zoned,day {}\n"
    assert read(header + "2024-01-02 10:00:00,2024-01-02T00:00:00,2024-01-02T10:00:00+02:00,2024/01/02\n") == {
        "plain": [datetime(2024, 1, 2, 10)],
        "iso": [datetime(2024, 1, 2)],
        "zoned": [datetime.fromisoformat("2024-01-02T08:00Z")],
        "day {}": [date(2024, 1, 2)],
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Column")
def test_the_last_row_decides_the_types_too():
    columns = read("a,b\n" + "1,1\n" * 100_000 + "1.5,007\n")
    assert (columns["a"][-2:], columns["b"][-2:]) == ([1, 1.5], ["1", "007"])


def test_options_are_values_and_not_sql():
    mark = "'); SELECT 1; --"
    assert read(f'a,b\n"{mark}",1\n,2\n3,4\n', nullstr=mark)["a"] == [None, None, 3]


def test_paths_folders_and_compression():
    saved(gzip.compress(b"a\tb\n1\t1.50\n"), "parts [1]/k=x y/part-2.tsv.gz")
    saved("b,a\n007,2\n", "parts [1]/k=z/part-10.csv")
    assert dmlx.as_table("parts [1]").to_arrow().to_pydict() == {"a": [1, 2], "b": ["1.50", "007"], "k": ["x y", "z"]}


def test_a_file_is_converted_once_and_never_served_stale(store):
    os.chmod(saved("a,b\n1,2\n"), 0o600)
    first = dmlx.as_table("rows.csv")
    assert dmlx.read_csv("rows.csv").stored.fingerprint() == first.stored.fingerprint()
    assert [path.stat().st_mode & 0o777 for path in store.glob("*.parquet")] == [0o600]
    before = os.stat("rows.csv")
    os.utime(saved("a,b\n3,4\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    second = dmlx.as_table("rows.csv")
    assert (first.head()["a"][0], second.head()["a"][0]) == (1, 3)
    assert first.stored.fingerprint() != second.stored.fingerprint()


def test_unused_conversions_are_removed_and_nothing_else(store):
    read("a,b\n1,2\n")
    (store / "mine.parquet").touch()
    for path in store.iterdir():
        os.utime(path, (time.time() - 8 * 86_400,) * 2)
    old = set(store.iterdir())
    read(CLEAN)
    assert old & set(store.iterdir()) == {store / "mine.parquet"}


def test_what_a_killed_conversion_left_is_removed_while_the_file_is_in_use(store):
    read(CLEAN)
    (note,) = store.glob("*.json")
    left = store / f"{note.stem}-scratch"
    saved(CLEAN, left / "0" / "rows.csv")
    os.utime(left, (time.time() - 2 * 86_400,) * 2)
    assert read(CLEAN) == COLUMNS
    assert sorted(path.suffix for path in store.iterdir()) == [".json", ".parquet"]


@pytest.mark.slow
@pytest.mark.parametrize("has_steps", [False, True])
def test_a_model_reads_a_small_file_with_the_types_of_training(has_steps):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"code": random.choice(["7", "1.50", "A"], 200), "x": random.normal(size=200)})
    frame["answer"] = random.choice(["yes", "no", "maybe"], 200)
    frame["y"] = 3.0 * (frame["code"] == "1.50") + (frame["answer"] == "no") + frame["x"]
    model = dmlx.LinearRegression()
    if has_steps:
        model = make_pipeline(
            dmlx.Derive({"length": "length(code)"}), dmlx.OneHotEncoder(), dmlx.LinearRegression(alpha=0.1)
        )
    model.fit(dmlx.read_csv(saved(frame.to_csv(index=False))), "y")
    expected = model.predict(pa.table({"code": ["1.50"], "x": pa.nulls(1, pa.float64()), "answer": ["no"]}))
    one = saved("code,x,answer\n1.50,,no\n", "one.csv")
    np.testing.assert_allclose(dmlx.predict(model, one, keep="code").to_pandas()["prediction"], expected)
    np.testing.assert_allclose(np.asarray(model.predict(one)), expected)
    with pytest.raises(dmlx.DmlxError, match=r"decimal_separator.*'x' held numbers"):
        dmlx.predict(model, saved("code;x;answer\nA;1,5;no\n", "comma.csv"))


@pytest.mark.slow
def test_a_recommender_reads_ids_as_it_knows_them():
    ratings = {"user": ["7", "7", "u", "u"], "item": ["a", "b", "b", "c"], "rating": [1, 2, 3, 4]}
    model = dmlx.ItemBasedRecommender().fit(ratings, "rating")
    assert model.recommend(dmlx.read_csv(saved("user\n7\n")), 1).to_arrow() == model.recommend(["7"], 1).to_arrow()


@pytest.mark.slow
def test_workers_need_no_shared_folder_for_a_small_file(cluster, store):
    table = dmlx.read_csv(saved(CLEAN))
    table.head()
    for path in store.iterdir():
        path.unlink()
    assert table.to_arrow().to_pydict() == COLUMNS


@pytest.mark.slow
def test_a_large_file_through_object_storage(s3, cluster, tune, monkeypatch):
    tune(max_sent_csv_bytes=0)
    bucket = s3.bucket()
    monkeypatch.setenv("DMLX_CSV_DIR", f"{bucket}/converted")
    s3.filesystem.pipe(f"{bucket}/rows.csv", CLEAN.encode())
    for _ in range(2):
        assert dmlx.as_table(f"{bucket}/rows.csv").to_arrow().to_pydict() == COLUMNS
    (parquet,) = s3.filesystem.glob(f"{bucket}/converted/*.parquet")
    probe = dmlx.as_table(f"{bucket}/rows.csv").stored.probe()
    s3.filesystem.rm(parquet)
    with pytest.raises(dmlx.DmlxError, match="DMLX_CSV_DIR"):
        probe()
