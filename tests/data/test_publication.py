"""Writes that are interrupted at every file operation in turn, and writers that overlap."""

import errno
import itertools
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import dask.dataframe as dd
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import dmlx
from dmlx import engine
from dmlx.data import files
from dmlx.pipeline import folder as run_folder
from dmlx.pipeline import preparation

OLD, NEW, OTHER = list(range(30)), list(range(100, 66_100)), [-1, -2]
FAILURES = {"Ctrl-C": KeyboardInterrupt(), "full disk": OSError(errno.ENOSPC, "No space left on device")}


class Killed(BaseException):
    """Stands for kill -9: no later operation takes effect, so nothing is cleaned up."""


@contextmanager
def intercepted(url, hook):
    """Call ``hook()`` before and after each operation that changes a file."""
    filesystem = fsspec.url_to_fs(url)[0]

    def wrap(function, changes=lambda *args, **kwargs: True):
        def call(*args, **kwargs):
            if not changes(*args, **kwargs):
                return function(*args, **kwargs)
            hook()
            result = function(*args, **kwargs)
            hook()
            return result

        return call

    with (
        pytest.MonkeyPatch.context() as patch,
        engine.tuning.override(storage_retry_seconds=(), max_storage_requests=1),
    ):
        if "://" in url:
            from s3fs import S3File

            patch.setattr(S3File, "commit", wrap(S3File.commit))
            for name in ("cp_file", "rm_file"):
                patch.setattr(filesystem, name, wrap(getattr(filesystem, name)))
        else:
            patch.setattr(filesystem, "_open", wrap(filesystem._open, lambda path, mode, **_: mode != "rb"))
            for name in ("replace", "remove", "rmdir"):
                patch.setattr(os, name, wrap(getattr(os, name)))
        yield


def fails_at(step, write, url, failure, is_lasting):
    """Run `write` with `failure` at its `step`. Return whether it got that far, and whether it claimed success."""
    steps, has_succeeded = itertools.count(), False

    def hook():
        at = next(steps)
        if at == step or (is_lasting and at > step):
            raise failure

    with intercepted(url, hook), suppress(Killed, KeyboardInterrupt, dmlx.DmlxError):
        write()
        has_succeeded = True
    return next(steps) > step, has_succeeded


def names_in(url):
    filesystem, root = fsspec.url_to_fs(url)
    filesystem.invalidate_cache()
    return sorted(path.removeprefix(f"{root}/") for path in filesystem.find(root))


def put_old_table(url):
    """Two of its files have the names of new ones, and one does not."""
    filesystem, root = fsspec.url_to_fs(url)
    files.make_folder(filesystem, root)
    for number in range(3):
        with filesystem.open(f"{root}/part-0000{number}.parquet", "wb") as handle:
            pq.write_table(pa.table({"n": OLD[10 * number : 10 * number + 10]}), handle)


def numbers_in(url):
    return dmlx.read_parquet(url).to_arrow()["n"].to_pylist()


def write(url, numbers, overwrite=True):
    dmlx.as_table(pa.table({"n": numbers})).to_parquet(url, overwrite=overwrite)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    return f"{tmp_path}/t[1]" if request.param == "local" else request.getfixturevalue("s3").bucket() + "/t[1]"


@pytest.mark.parametrize(
    ("failure", "is_lasting"),
    [(Killed(), True), (FAILURES["Ctrl-C"], False), (FAILURES["full disk"], False), (FAILURES["full disk"], True)],
    ids=["kill", "Ctrl-C", "one error", "full disk"],
)
def test_an_interrupted_table_is_whole_or_refused_until_it_is_recovered(place, failure, is_lasting):
    outcomes = set()
    for step in itertools.count(0, 1 if isinstance(failure, Killed) or "://" not in place else 5):
        put_old_table(url := f"{place}{step}")
        was_reached, has_succeeded = fails_at(step, lambda url=url: write(url, NEW), url, failure, is_lasting)
        try:
            numbers = numbers_in(url)
        except dmlx.DmlxError as error:
            assert is_lasting and not has_succeeded and f"dmlx recover {url}" in str(error)
            assert dmlx.recover(url)
            outcomes.add("recovered")
            numbers = numbers_in(url)
        assert numbers == NEW or (numbers == OLD and not has_succeeded), step
        outcomes.add(len(numbers))
        write(url, OTHER)
        assert names_in(url) == ["part-00000.parquet"], step
        if not was_reached:
            break
    assert outcomes == {len(OLD), len(NEW), *(["recovered"] if is_lasting else [])}


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_overlapping_writers_one_is_refused(place, overwrite):
    for step in itertools.count():
        url, steps, succeeded = f"{place}{step}", itertools.count(), []
        if overwrite:
            put_old_table(url)

        def attempt(numbers, url=url, succeeded=succeeded):
            with suppress(FileExistsError):
                write(url, numbers, overwrite)
                succeeded.append(numbers)

        def hook(step=step, steps=steps, attempt=attempt):
            if next(steps) == step:
                with engine.inline():
                    attempt(OTHER)

        with intercepted(url, hook), engine.inline():
            attempt(NEW[:5])
        if overwrite and succeeded == [OTHER, NEW[:5]]:  # the second began after the first had published
            assert numbers_in(url) == OTHER
            break
        assert [numbers_in(url)] == succeeded, step
        assert names_in(url) == ["part-00000.parquet"], step
        if next(steps) <= step:
            break
    assert step > 4


@pytest.mark.slow
def test_a_process_that_was_killed_is_finished_for_and_a_distant_one_is_not(tmp_path):
    put_old_table(url := str(tmp_path))
    script = """if True:
        import os, sys, pyarrow, dmlx
        os.remove = lambda path: os.kill(os.getpid(), 9)
        dmlx.read_parquet(sys.argv[1]).filter("n < 5").to_parquet(sys.argv[1], overwrite=True)"""
    assert subprocess.run([sys.executable, "-c", script, url]).returncode == -9
    with pytest.raises(pa.ArrowInvalid, match=files.PUBLISHING_RECORD):
        pd.read_parquet(url)
    record = tmp_path / files.PUBLISHING_RECORD
    content = record.read_text()
    record.write_text(content.replace(json.dumps(socket.gethostname()), '"elsewhere"'))
    with pytest.raises(FileExistsError, match="dmlx recover"):
        write(url, OTHER)
    record.write_text(content)
    with pytest.raises(FileExistsError, match="not empty"):
        write(url, OTHER, overwrite=False)
    assert numbers_in(url) == OLD[:5]


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    put_old_table(str(tmp_path / "table"))
    (tmp_path / "precious").touch()
    record = {"changes": {"moves": [], "removals": ["../precious"]}}
    (tmp_path / "table" / files.PUBLISHING_RECORD).write_text(json.dumps(record))
    with pytest.raises(dmlx.DmlxError, match="damaged"):
        dmlx.recover(tmp_path / "table")
    assert (tmp_path / "precious").exists()


def line(slope):
    return dmlx.LinearRegression().fit(pd.DataFrame({"n": [0.0, 1.0, 2.0]}), [0, slope, 2 * slope])


def test_an_interrupted_model_file_is_old_or_new_and_two_savers_do_not_both_succeed(place):
    old, new, other = line(1), line(2), line(3)
    for step in itertools.count():
        dmlx.save(old, url := f"{place}/{step}.dmlx")
        was_reached, _ = fails_at(step, lambda url=url: dmlx.save(new, url, overwrite=True), url, Killed(), True)
        assert round(dmlx.load(url).coef_[0]) in ((1, 2) if was_reached else (2,))

        url, steps, succeeded = f"{place}/{step}-raced.dmlx", itertools.count(), []

        def attempt(model, url=url, succeeded=succeeded):
            with suppress(FileExistsError):
                dmlx.save(model, url)
                succeeded.append(model.coef_[0])

        with intercepted(url, lambda step=step, steps=steps: next(steps) == step and attempt(other)):
            attempt(new)
        assert succeeded == [dmlx.load(url).coef_[0]], step
        if not was_reached:
            break


def test_an_interrupted_run_is_never_a_mix_and_resumes(place, tmp_path):
    Path(file := tmp_path / "p.yaml").write_text("data: {path: 'sample:ratings'}\nmodels: {m: {type: KMeans}}")
    run = preparation.prepare(file)

    def save_run(url, version, names, **options):
        with run_folder.opened(run, url, **options) as destination:
            if not destination.is_finished:
                destination.record = {"version": version, "pipeline": run_folder.record.resolved_pipeline(run)}
                destination.record["input"] = {"fingerprint": run_folder.record.fingerprints(run)["data"]}
                for name in names:
                    destination.write(name, version)

    def version_in(url):
        filesystem, root = fsspec.url_to_fs(url)
        record = json.loads(filesystem.cat_file(f"{root}/run.json"))
        assert {filesystem.cat_file(f"{root}/{name}").decode() for name in record["files"]} == {record["version"]}
        return record["version"]

    for step in itertools.count(0, 1 if "://" not in place else 3):
        save_run(url := f"{place}{step}", "old", ["a", "models/b"])
        overwriting = lambda url=url: save_run(url, "new", ["a", "models/c"], overwrite=True)  # noqa: E731
        was_reached, _ = fails_at(step, overwriting, url, Killed(), True)
        if "run.json" in names_in(url):
            version_in(url)
        save_run(url, "new", ["a", "models/c"], resume=True)
        expected = ["a", "models/c" if version_in(url) == "new" else "models/b", "run.json", "run.log"]
        assert [name for name in names_in(url) if not name.startswith(".unfinished-")] == expected, step
        if not was_reached:
            break
    assert version_in(url) == "new"


@pytest.mark.parametrize(
    ("source", "out", "is_refused"),
    [
        ("t", "t", True),
        ("t", "t/scored", True),
        ("t", "link/scored", True),
        ("t/k=1", "t", True),
        ("t/k=1/part-00000.parquet", "t/k=1", True),
        ("t/*/*.parquet", "t/scored", True),
        ("t/k=*", "t/scored", False),
        ("t", "t/_scored", False),
        ("t", "t-scored", False),
    ],
)
def test_predictions_never_go_into_or_over_their_input(tmp_path, source, out, is_refused):
    put_old_table(f"{tmp_path}/t/k=1")
    (tmp_path / "link").symlink_to(tmp_path / "t")
    predictions = dmlx.predict(line(2), tmp_path / source).filter("prediction >= 0").assign(twice="2 * prediction")
    with pytest.raises(FileExistsError, match="the input data is there") if is_refused else nullcontext():
        predictions.to_parquet(tmp_path / out, overwrite=True)
    assert numbers_in(tmp_path / "t/k=1") == OLD
    assert len(numbers_in(tmp_path / source)) <= len(OLD)


@pytest.mark.parametrize(("source", "out"), [("simplecache::file://{}", "{}"), ("{}", "simplecache::file://{}")])
def test_a_cache_does_not_hide_the_input(tmp_path, source, out):
    put_old_table(str(tmp_path))
    with pytest.raises(FileExistsError, match="the input data is there"):
        dmlx.predict(line(2), source.format(tmp_path)).to_parquet(out.format(tmp_path), overwrite=True)
    assert numbers_in(tmp_path) == OLD


READERS = {
    "Dask": lambda path: dd.read_parquet(path).query("n > 3"),
    "Dask through Arrow": lambda path: dd.read_parquet(path, filesystem="arrow").query("n > 3"),
    "to_dask": lambda path: dmlx.read_parquet(path).to_dask().query("n > 3"),
    "Arrow": ds.dataset,
}


@pytest.mark.parametrize("reader", READERS)
def test_the_files_that_another_library_reads_are_input_too(tmp_path, reader):
    put_old_table(f"{tmp_path}/t")
    predictions = dmlx.predict(line(2), READERS[reader](f"{tmp_path}/t"))
    for out in ("t", "t/scored"):
        with pytest.raises(FileExistsError, match="the input data is there"):
            predictions.to_parquet(tmp_path / out, overwrite=True)
    for _ in range(2):
        predictions.to_parquet(tmp_path / "scored", overwrite=True)
    assert numbers_in(tmp_path / "t") == OLD


@pytest.mark.parametrize("keep", [[], ["n"]])
def test_input_of_unknown_origin_is_told_from_earlier_predictions(tmp_path, keep):
    dmlx.as_table({"n": OLD, "label": OLD}).to_parquet(tmp_path / "t")
    predictions = dmlx.predict(line(2), pd.read_parquet(tmp_path / "t"), keep=keep)
    with pytest.raises(FileExistsError, match="the input data is there"):
        predictions.to_parquet(tmp_path / "t", overwrite=True)
    for daily in (predictions, predictions, predictions.select("prediction")):
        daily.to_parquet(tmp_path / "scored", overwrite=True)
    assert numbers_in(tmp_path / "t") == OLD


@pytest.mark.parametrize("source", ["t", "t/*/*.parquet"])
@pytest.mark.parametrize("out", ["elsewhere", "t/linked"])
def test_predictions_stay_out_of_a_folder_that_the_input_links_to(tmp_path, source, out):
    put_old_table(f"{tmp_path}/t/own")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "t/linked").symlink_to(tmp_path / "elsewhere")
    predictions = dmlx.predict(line(2), tmp_path / source)
    with pytest.raises(FileExistsError, match="the input data is there"):
        predictions.to_parquet(tmp_path / out)
    predictions.to_parquet(tmp_path / out / "_scored")
    assert numbers_in(tmp_path / source) == OLD


def test_an_empty_name_is_not_the_working_folder(tmp_path, monkeypatch):
    put_old_table(f"{tmp_path}/t")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileExistsError, match="name is empty"):
        dmlx.as_table({"n": [1]}).to_parquet("", overwrite=True)
    assert numbers_in(tmp_path / "t") == OLD


def test_a_table_can_be_rewritten_in_place_but_not_copied_into_itself(tmp_path):
    put_old_table(str(tmp_path))
    with pytest.raises(FileExistsError, match="would become part of it"):
        dmlx.read_parquet(tmp_path).to_parquet(tmp_path / "copy")
    dmlx.read_parquet(tmp_path).filter("n < 25").to_parquet(tmp_path, overwrite=True)
    assert numbers_in(tmp_path) == OLD[:25]
