"""A run that is killed, and continued."""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import dask
import fsspec
import pandas as pd
import pyarrow.parquet as pq
import pytest

import dmlx
from benchmarks.suites.faults import disturbed_runs
from dmlx import engine
from dmlx.cluster.clients import local_cluster
from dmlx.errors import DmlxError
from dmlx.pipeline import folder, preparation, runner
from dmlx.pipeline.checkpoints import Checkpoints, digest_of
from tests.helpers import interrupted, mixed_table

PIPELINE = """\
name: example
data:
  path: rows.parquet
  target: flag
  features: [size, age, colour]
bootstrap:
  size: {statistic: mean, column: size, by: member, n_resamples: 50}
models:
  forest: {type: RandomForestClassifier, n_estimators: 12, max_depth: 6}
  boosting: {type: GradientBoostingClassifier, n_estimators: 12}
  tuned:
    type: GridSearchCV
    estimator: {type: DecisionTreeClassifier}
    param_grid: {max_depth: [2, 4]}
    cv: 2
evaluate: {cv: 3, metrics: [roc_auc], n_resamples: 20}
diagnostics:
  boosting:
    permutation_importance: {n_repeats: 1}
"""
RESULTS = ["metrics.json", "models/boosting.dmlx", "models/forest.dmlx", "models/tuned.dmlx"]


class Killed(BaseException):
    pass


def run(out, file="pipeline.yaml", dies_at=None, **options):
    """Gives the spans that it went through. `dies_at` is the last span to close."""
    spans = set()

    def listen(event):
        if isinstance(event, engine.Progress) and event.is_span:
            spans.add(event.scope[1:])
            if event.done and event.scope[1:] == dies_at:
                raise Killed

    prepared = preparation.prepare(Path(file))
    with folder.opened(prepared, out, **options) as destination, engine.listening(listen):
        if not destination.is_finished:
            runner.execute(prepared, destination)
    return spans


def results(url):
    filesystem, root = fsspec.url_to_fs(str(url))
    assert sorted(path.removeprefix(f"{root}/") for path in filesystem.find(root)) == [
        *RESULTS,
        "report.html",
        "run.json",
        "run.log",
    ]
    return [filesystem.cat_file(f"{root}/{name}") for name in RESULTS]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The folder of the pipeline, and what it gives. The table is large enough for each fold to make graphs."""
    home = tmp_path_factory.mktemp("resume")
    pq.write_table(mixed_table(30_000), home / "rows.parquet")
    (home / "pipeline.yaml").write_text(PIPELINE)
    run(home / "undisturbed", home / "pipeline.yaml")
    return home, results(home / "undisturbed")


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    """A small run in the folder `run`, which died after its bootstrap."""
    monkeypatch.chdir(tmp_path)
    pq.write_table(mixed_table(300), "rows.parquet")
    Path("pipeline.yaml").write_text(PIPELINE.partition("models:")[0])
    with pytest.raises(Killed):
        run("run", dies_at=("size",))


@pytest.mark.slow
def test_a_killed_client_is_continued_to_the_same_bytes(undisturbed, shared_scheduler, tmp_path):
    home, expected = undisturbed
    command = [sys.executable, "-m", "dmlx", "run", home / "pipeline.yaml", "--scheduler", shared_scheduler]
    environment = os.environ | {"DASK_DMLX__CHECKPOINT_INTERVAL": "0"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL) as client:
        while client.poll() is None and sum(n.endswith(".entry") for *_, found in os.walk(tmp_path) for n in found) < 8:
            time.sleep(0.01)
        client.kill()
    (out,) = (tmp_path / "runs").iterdir()
    assert not (out / "run.json").exists()
    assert list(out.rglob("*.entry"))
    with dask.config.set(num_workers=3):  # another cluster
        run(out, home / "pipeline.yaml", resume=True)
    assert results(out) == expected


@pytest.mark.slow
def test_finished_steps_and_folds_are_not_done_again(undisturbed, s3):
    (home, expected), out = undisturbed, f"{s3.bucket()}/run"
    with pytest.raises(Killed):
        run(out, home / "pipeline.yaml", dies_at=())
    with dask.config.set(num_workers=3):
        spans = run(out, home / "pipeline.yaml", resume=True)
    assert ("forest",) in spans
    assert [span for span in spans if len(span) > 1] == []  # no fold and no fit
    assert results(out) == expected


def test_folds_that_run_inside_tasks_are_kept_too():
    def scores():
        return dmlx.cross_validate(dmlx.LinearRegression(), rows, "amount", cv=4, return_estimator=False).summary

    rows = mixed_table(200).select(["size", "age", "amount"])
    pd.testing.assert_frame_equal(interrupted(scores, after=2), scores())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: pq.write_table(mixed_table(300, seed=1), "rows.parquet"), "the data changed"),
        (lambda: Path("pipeline.yaml").write_text("seed: 1\n" + Path("pipeline.yaml").read_text()), "the pipeline ch"),
    ],
)
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_changed_run_is_refused_and_nothing_is_lost(unfinished, change, words, is_finished):
    if is_finished:
        run("run", resume=True)
    before = sorted(Path("run").rglob("*"))
    change()
    with pytest.raises(DmlxError, match=words):
        run("run", resume=True)
    with pytest.raises(DmlxError, match="not empty" if is_finished else "--resume to continue it, or --overwrite"):
        run("run")
    assert sorted(Path("run").rglob("*")) == before
    run("run", overwrite=True)
    assert sorted(os.listdir("run")) == ["metrics.json", "report.html", "run.json", "run.log"]


def test_a_comment_is_no_change_and_a_finished_run_is_left_alone(unfinished):
    Path("pipeline.yaml").write_text("# a remark\n" + Path("pipeline.yaml").read_text())
    run("run", resume=True)
    assert json.loads(Path("run/run.json").read_text())["files"] == ["metrics.json", "report.html"]
    before = Path("run/run.json").read_bytes(), Path("run/metrics.json").stat().st_mtime_ns
    assert run("run", resume=True) == set()
    assert (Path("run/run.json").read_bytes(), Path("run/metrics.json").stat().st_mtime_ns) == before


def test_without_a_folder_the_newest_unfinished_run_is_continued(unfinished):
    Path("runs").mkdir()
    Path("run").rename("runs/example-20200101-000000")
    run(None, resume=True)
    assert [path.parent.name for path in Path("runs").glob("*/run.json")] == ["example-20200101-000000"]


def test_a_run_that_was_taken_over_stops(unfinished):
    prepared = preparation.prepare(Path("pipeline.yaml"))
    with pytest.raises(DmlxError, match="taken over"), folder.opened(prepared, "run", resume=True):
        run("run", resume=True)
    assert Path("run/metrics.json").exists()


class Intruder:
    def __reduce__(self):
        return os.mkdir, ("intruder",)


def test_a_checkpoint_cannot_run_code(unfinished):
    for path in Path("run").rglob("*.entry"):
        path.write_bytes(pickle.dumps(Intruder()))
    with pytest.raises(DmlxError, match="is damaged"):
        run("run", resume=True)
    assert not Path("intruder").exists()


def test_other_parameters_or_rows_never_read_a_checkpoint(tmp_path):
    store, table = Checkpoints(fsspec.filesystem("file"), str(tmp_path), lambda: None), dmlx.as_table(mixed_table(50))
    tables = [table, table.drop("age"), table.filter("age > 30"), table.filter("age > 31"), table.assign(age="age + 1")]
    others = [dmlx.as_table(mixed_table(50, seed=1)), dmlx.KMeans(2), dmlx.KMeans(3)]
    assert len({store.digest(value) for value in [*tables, *others]}) == 8
    with dask.config.set(num_workers=1):
        alone = store.digest(table.filter("age > 30").cached())
    assert alone == store.digest(dmlx.as_table(mixed_table(50)).filter("age > 30").cached())


def test_a_checkpoint_does_not_depend_on_the_number_of_threads():
    def digest(n_jobs, max_depth=3):
        forest = dmlx.RandomForestClassifier(max_depth=max_depth, n_jobs=n_jobs)
        return digest_of(dmlx.OneVsRestClassifier(forest, n_jobs=n_jobs))

    assert digest(None) == digest(1) == digest(-1) != digest(None, max_depth=4)


@pytest.mark.slow
def test_workers_that_are_killed_at_random_moments_change_nothing():
    with local_cluster(workers=2, threads=1) as client:
        assert disturbed_runs(client, ["spread forest", "parallel SGD"], seed=0) == [True, True]


def test_a_result_that_could_not_be_read_again_ends_its_loops_checkpoints(tmp_path):
    def steps(rows, finished):
        yield from [dmlx.KMeans(2), Intruder(), dmlx.KMeans(3)][len(finished) :]

    store = Checkpoints(fsspec.filesystem("file"), str(tmp_path), lambda: None)
    with engine.checkpointing(store), dask.config.set({"dmlx.checkpoint-interval": 0}):
        assert len(engine.iterate("members", steps, None)) == 3
    assert [model.n_clusters for results, *_ in store.read("members-1/") for model in results] == [2]
