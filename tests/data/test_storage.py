"""S3, files that change under a table, and credentials."""

import os
import pickle
import sys
import threading
import traceback

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx.data.files import locate
from dmlx.errors import RunError
from tests.helpers import FEATURES, mixed_table, model_bytes

ROWS = mixed_table(3000).select([*FEATURES, "label"])


def put(url, rows, **options):
    with fsspec.open(url, "wb") as handle:
        pq.write_table(pa.table(rows), handle, **options)


def put_numbers(url, numbers):
    """The same numbers in another order give a file of the same size, with the same footer."""
    put(url, {"n": numbers}, compression="none", use_dictionary=False)


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3").bucket() + "/table"


def age(folder):
    """File times are coarse, and a test is quick."""
    for entry in os.scandir(folder) if "://" not in folder else ():
        os.utime(entry, (1e9, 1e9))


@pytest.mark.parametrize(
    "numbers", [[2, 1, 3], [1, 2], [1, 2, 3, 4] * 1000, None], ids=["same size", "less", "more", "gone"]
)
def test_a_file_that_changes_is_an_error_that_names_it(folder, numbers):
    for name in "ab":
        put_numbers(f"{folder}/{name}", [1, 2, 3])
    age(folder)
    table = dmlx.read_parquet(folder)
    before = table.stored.fingerprint()
    assert dmlx.read_parquet(folder).stored.fingerprint() == before
    table.stored.probe()()
    if numbers is None:
        fsspec.url_to_fs(folder)[0].rm_file(f"{folder}/b")
    else:
        put_numbers(f"{folder}/b", numbers)
    for read in (table.to_arrow, pickle.loads(pickle.dumps(table.stored.probe()))):
        with pytest.raises(RunError, match=f"{folder}/b (has changed|is gone)"):
            read()
    again = dmlx.read_parquet(folder)
    assert again.to_arrow()["n"].to_pylist() == [1, 2, 3, *(numbers or ())]
    assert again.stored.fingerprint() != before


def test_a_change_in_the_middle_of_a_read_lets_no_row_through(folder, tune):
    tune(max_download_bytes=1)
    tune(max_piece_bytes=2**16, max_window_bytes=2**16)
    put_numbers(f"{folder}/a", np.arange(200_000))
    age(folder)
    table = dmlx.read_parquet(folder)
    read, arguments = table.stored.stream(0, len(table), table.schema)
    batches = read(*arguments)
    assert next(batches)["n"][0].as_py() == 0
    put_numbers(f"{folder}/a", np.arange(200_000)[::-1])
    with pytest.raises(RunError, match="has changed"):
        next(batches)


def test_a_replacement_of_the_same_size_and_time_is_told_by_its_footer(tmp_path):
    put_numbers(tmp_path / "a", [1, 2])
    age(str(tmp_path))
    table = dmlx.read_parquet(tmp_path)
    put_numbers(tmp_path / "a", [1, 3])
    age(str(tmp_path))
    with pytest.raises(RunError, match="has changed"):
        table.to_arrow()


def test_a_task_holds_only_its_own_files(tmp_path):
    for number in range(30):
        put(tmp_path / f"k={number}/file-{number:02}", {"n": [number]})
    table = dmlx.read_parquet(tmp_path)
    sent = pickle.dumps(table.stored.stream(3, 5, table.schema))
    assert [number for number in range(30) if f"file-{number:02}".encode() in sent] == [3, 4]


@pytest.mark.slow
def test_a_cluster_reads_fits_and_writes_on_s3(s3, cluster):
    bucket = s3.bucket()
    dmlx.as_table(ROWS).to_parquet(f"{bucket}/rows")
    model = dmlx.DecisionTreeClassifier(max_depth=4).fit(f"{bucket}/rows", "label")
    assert model_bytes(model) == model_bytes(dmlx.DecisionTreeClassifier(max_depth=4).fit(ROWS, "label"))
    dmlx.save(model, f"{bucket}/model.dmlx")
    scored = dmlx.predict(dmlx.load(f"{bucket}/model.dmlx"), f"{bucket}/rows")
    scored.to_parquet(f"{bucket}/scored")
    assert dmlx.read_parquet(f"{bucket}/scored").to_arrow()["prediction"].to_pylist() == model.predict(ROWS).tolist()
    names = [name.partition("/")[2] for name in s3.filesystem.find(bucket)]
    assert names == ["model.dmlx", "rows/part-00000.parquet", "scored/part-00000.parquet"]
    assert set(cluster.run(dmlx.read_parquet(f"{bucket}/rows").stored.probe()).values()) == {None}


def test_keys_markers_globs_and_row_groups_on_s3(s3, tune):
    tune(max_download_bytes=40_000)
    bucket, rows = s3.bucket(), mixed_table(8000)
    put(f"{bucket}/t/year=2020/é 1.parquet", rows, row_group_size=500)
    put(f"{bucket}/t/year=2021/é 1.parquet", rows)
    for marker in ("t/", "t/year=2020_$folder$", "t/_SUCCESS"):
        s3.filesystem.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=marker, Body=b"")
    expected = pa.concat_tables(rows.append_column("year", [[year] * 8000]) for year in (2020, 2021))
    for path in ("t", "t/*/*.parquet"):
        assert dmlx.read_parquet(f"{bucket}/{path}").to_arrow().equals(expected)


def test_footers_are_read_concurrently_with_one_request_each(s3, monkeypatch):
    bucket = s3.bucket()
    for number in range(4):
        put(f"{bucket}/{number}", {"n": [number]})
    filesystem, _ = locate(bucket)
    cat_ranges = filesystem.cat_ranges
    all_four = threading.Barrier(4, timeout=60)
    waits = []
    monkeypatch.setattr(filesystem, "cat_ranges", lambda *args: waits.append(all_four.wait()) or cat_ranges(*args))
    assert (len(dmlx.read_parquet(bucket)), len(waits)) == (4, 4)


def test_writing_to_s3_replaces_only_when_asked_and_makes_no_bucket(s3):
    target, table = f"{s3.bucket()}/out", dmlx.as_table(ROWS)
    table.to_parquet(target)
    with pytest.raises(FileExistsError, match=f"{target} is not empty"):
        table.to_parquet(target)
    with pytest.raises(dmlx.DmlxError, match="CAST"):
        table.assign(bad="CAST(label AS INT)").to_parquet(target, overwrite=True)
    assert len(s3.filesystem.find(target)) == 1
    table.filter("age = 30").to_parquet(target, overwrite=True)
    assert dmlx.read_parquet(target).to_arrow() == table.filter("age = 30").to_arrow()
    with pytest.raises(dmlx.DmlxError, match=r"Cannot write to s3://mistyped/out.*bucket does not exist"):
        table.to_parquet("s3://mistyped/out")
    assert not s3.filesystem.exists("mistyped")


def test_a_signed_url_is_read_and_its_signature_is_not_shown(s3):
    put(path := f"{s3.bucket()}/rows", ROWS)
    table = dmlx.read_parquet([signed := s3.filesystem.url(path)])
    assert table.to_arrow().equals(ROWS)
    s3.filesystem.rm_file(path)
    with pytest.raises(RunError, match=f"^{signed.partition('?')[0]} is gone"):
        table.to_arrow()


def test_without_s3fs_the_extra_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    with pytest.raises(dmlx.DmlxError, match="s3 extra"):
        dmlx.read_parquet("s3://bucket/table")


def test_credentials_show_nowhere(s3, monkeypatch, caplog):
    in_url, in_options, bucket = "secret/of+the-url", "token-of-the-options", s3.bucket()
    url = bucket.replace("://", f"://someone:{in_url}@")
    dmlx.as_table(ROWS).to_parquet(f"{url}/rows")
    table = dmlx.read_parquet(f"{url}/rows", storage_options={"token": in_options})
    assert table.stored.files[0].filesystem.secret == in_url
    shown = [
        repr(table),
        repr(table.stored.files),
        repr(table.blocks().per_partition("test")),
        repr(table.to_dask().dask),
    ]

    def refuse(*_, **__):
        raise PermissionError(f"{s3.key} may not use {in_url} or {in_options} at {s3.endpoint}/?Signature={in_url}")

    failures = [
        lambda: dmlx.read_parquet(f"{url}/nothing?X-Amz-Signature={in_options}"),
        lambda: table.to_parquet(f"{url}/rows"),
        lambda: dmlx.load(f"{url}/nothing"),
        table.to_arrow,
    ]
    monkeypatch.setattr(table.stored.files[0].filesystem, "cat_ranges", refuse)
    for fail in failures:
        with pytest.raises(dmlx.DmlxError, match=bucket) as caught:
            fail()
        shown += traceback.format_exception(caught.value)
    assert not [secret for secret in (in_url, in_options, s3.key, s3.secret) if secret in "".join(shown) + caplog.text]
