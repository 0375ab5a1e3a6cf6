"""Whatever happens to the cluster, a computation ends: with its result, or with an error that says why."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client, Status, get_task_stream

import dmlx
from dmlx import engine
from dmlx.cluster.clients import local_cluster, local_workers, remote_cluster
from dmlx.engine import versions
from dmlx.engine.connection import check_reading
from dmlx.errors import RunError
from tests.helpers import FEATURES, mixed_table, model_bytes
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def impatient(tune):
    tune(cluster_check_seconds=0)


def one_task():
    return engine.compute_one(engine.stage("test")(abs, -1))


def add_worker(client):
    client.workers.scale(1)
    client.wait_for_workers(1)
    return client.workers.workers[0]


@pytest.mark.slow
def test_a_task_that_ends_every_worker():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        local_cluster(workers=1, threads=1),
        pytest.raises(RunError, match="'fatal-work' ended every worker"),
    ):
        engine.compute_one(engine.stage("fatal-work")(os._exit, 1))


class KillSwitch(NamedTuple):
    """Ends the first worker process that makes the pass of `step`, in the middle of that pass."""

    marker: Path
    step: int

    def pull(self, step):
        with suppress(FileExistsError):
            if step == self.step:
                self.marker.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)


def join(blocks):
    return np.concatenate(list(blocks))


def add_one(rows, state):
    return state + 1


def block_sum(block, step, switch):
    switch.pull(step)
    return int((block + step).sum())


def state_sum(rows, state, step, switch):
    switch.pull(step)
    return int(state.sum()), state


def sums_of_blocks(rows, finished, switch):
    for step in range(len(finished), 5):
        yield rows.aggregate(engine.Reduction("doomed-pass", block_sum), step, switch)


def sums_of_shards(shards, finished, switch):
    for _ in finished:
        shards.update(add_one)
    for step in range(len(finished), 5):
        yield shards.aggregate(engine.Reduction("doomed-pass", state_sum), step, switch)
        shards.update(add_one)


@pytest.fixture(scope="module")
def restarting_workers():
    """Two worker processes, each of which is started again when it dies."""
    with local_workers(workers=2, threads=1) as workers:
        yield workers


@pytest.mark.parametrize(
    ("kind", "path", "n_partitions"),
    [
        ("shards", "direct calls", 20),
        ("shards", "graph", 20),
        pytest.param("shards", "relayed calls", 2, marks=pytest.mark.slow),
        pytest.param("shards", "graph", 2, marks=pytest.mark.slow),
        pytest.param("blocks", "direct calls", 2, marks=pytest.mark.slow),
        pytest.param("blocks", "relayed calls", 2, marks=pytest.mark.slow),
        pytest.param("blocks", "graph", 2, marks=pytest.mark.slow),
        pytest.param("blocks", "graph", 20, marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_dies_in_a_pass_changes_no_result(restarting_workers, tune, tmp_path, kind, path, n_partitions):
    """The graph of twenty partitions has two levels of merging tasks."""
    tune(direct_calls=path != "graph", direct_retry_seconds=0, max_shard_rows=120 // n_partitions)
    numbers = np.arange(120).reshape(n_partitions, -1)
    blocks = engine.Blocks([engine.Partition(first, iter, ([block],)) for first, block in enumerate(numbers)])
    switch = KillSwitch(tmp_path / "killed", step=2)
    with Client(restarting_workers.scheduler_address, direct_to_workers=path != "relayed calls") as client:
        client.wait_for_workers(2)
        with dask.config.set({"dmlx.plan": "spread"}), get_task_stream() as stream:
            if kind == "blocks":
                totals = engine.iterate("doomed", sums_of_blocks, engine.cache(blocks, "rows", 1000), switch)
            else:
                shards = engine.cache_shards([blocks], "rows", engine.ShardSpec(join, np.copy, 120, 2000, 0.0))
                assert len(shards.shards) == n_partitions
                totals = engine.iterate("doomed", sums_of_shards, shards, switch)
    assert switch.marker.exists()
    assert totals == [numbers.sum() + 120 * step for step in range(5)]
    passes_as_graphs = {task["key"][0] for task in stream.data if key_split(task["key"]) == "doomed-pass"}
    assert len(passes_as_graphs) >= 5 if path == "graph" else 1 <= len(passes_as_graphs) < 5


@pytest.mark.slow
@pytest.mark.parametrize("n_shards", [2, 12])
def test_boosting_gives_the_same_model_when_a_worker_dies_among_few_shards_or_many(restarting_workers, tune, n_shards):
    tune(max_block_rows=200, max_blocks_per_read=1, max_shard_rows=2400 // n_shards)
    rows = mixed_table(2400).select([*FEATURES, "flag"])
    model = dmlx.GradientBoostingClassifier(n_estimators=4, max_depth=2)
    expected = model_bytes(model.fit(rows, "flag"))
    with Client(restarting_workers) as client:
        client.wait_for_workers(2)
        victims = [min(client.run(os.getpid).values())]
        notes = []

        def kill_after_two_rounds(event):
            if isinstance(event, engine.Note):
                notes.append(event.text)
            elif isinstance(event, engine.Progress) and (event.stage, event.done) == ("boost-rounds", 2) and victims:
                os.kill(victims.pop(), signal.SIGKILL)

        with engine.listening(kill_after_two_rounds), dask.config.set({"dmlx.plan": "spread"}):
            assert model_bytes(model.fit(rows, "flag")) == expected
    assert not victims
    assert f"over {n_shards} shards" in " ".join(notes)


@pytest.mark.parametrize("work", [one_task, engine.cores, engine.worker_memory])
def test_no_workers(empty, work):
    with dask.config.set({"dmlx.no-workers-timeout": "0s"}), pytest.raises(RunError, match="no workers"):
        work()


def test_a_result_that_is_lost_with_the_last_worker(empty):
    add_worker(empty)
    (task,) = engine.persist([engine.stage("test")(abs, -1)])
    assert engine.compute_one(task) == 1
    empty.workers.scale(0)
    eventually(lambda: not empty.nthreads())
    with dask.config.set({"dmlx.no-workers-timeout": "0s"}), pytest.raises(RunError, match="no workers"):
        engine.compute_one(task)


def test_workers_that_are_all_paused(empty):
    worker = add_worker(empty)
    worker.loop.add_callback(setattr, worker, "status", Status.paused)
    eventually(lambda: not empty.workers.scheduler.running)
    with dask.config.set({"dmlx.no-workers-timeout": "0s"}), pytest.raises(RunError, match=r"paused.*spill folder"):
        one_task()


def test_a_plan_waits_for_the_first_worker_and_asks_for_one(empty):
    with ThreadPoolExecutor() as pool:
        cores = pool.submit(engine.cores)
        eventually(lambda: empty.workers.scheduler.adaptive_target() == 1)
        worker = add_worker(empty)
        assert cores.result() == worker.state.nthreads


def test_a_lost_scheduler(empty):
    threading.Timer(0.3, empty.workers.close).start()
    with pytest.raises(RunError, match="scheduler was lost"):
        one_task()


def test_a_scheduler_that_stops_answering(empty):
    thawed = threading.Event()
    empty.workers.scheduler.loop.add_callback(thawed.wait)
    try:
        with dask.config.set({"dmlx.scheduler-timeout": "0.2s"}), pytest.raises(RunError, match="has not answered"):
            one_task()
    finally:
        thawed.set()


def test_a_scheduler_that_cannot_be_reached(tmp_path):
    (tmp_path / "other.json").write_text("[]")
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        for scheduler, words in {
            place: "that the scheduler is running",
            f"tls://{place}": "distributed.comm.tls.ca-file",
            f"pigeon://{place}": "Cannot reach",
            str(tmp_path / "missing.json"): "does not exist",
            str(tmp_path / "other.json"): "holds no scheduler's address",
        }.items():
            with pytest.raises(dmlx.DmlxError, match=words), remote_cluster(scheduler):
                pytest.fail("connected")


def test_ctrl_c_cancels_the_tasks(empty):
    def interrupt(event):
        if empty.workers.scheduler.tasks:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), engine.listening(interrupt):
        engine.compute([engine.stage("test")(time.sleep, 60)])
    assert eventually(lambda: not empty.workers.scheduler.tasks)


def test_workers_with_another_dmlx_are_refused(shared_scheduler, monkeypatch):
    monkeypatch.setattr(dmlx, "__version__", "99")
    with pytest.raises(RunError, match=r"on the worker tcp.*Install dmlx"), remote_cluster(shared_scheduler):
        pytest.fail("connected")


@pytest.mark.slow
def test_the_build_tells_apart_two_installations_of_one_version(tmp_path):
    def build():
        command = [sys.executable, "-c", "from versions import dmlx_build; print(dmlx_build())"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip()

    shutil.copytree(Path(dmlx.__file__).parent, tmp_path / "dmlx", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(versions.__file__, tmp_path)  # outside the package, it loads without the whole engine
    assert build() == versions.dmlx_build()
    (tmp_path / "dmlx" / "patch.py").write_text("FIXED = True")
    assert build() != versions.dmlx_build()


@pytest.mark.parametrize("module", ["duckdb", "pyarrow", "numba", "numpy", "scipy", "pandas", "sklearn"])
def test_workers_with_another_library_are_refused_by_a_users_own_client(cluster, monkeypatch, module):
    actual = import_module(module).__version__
    monkeypatch.setattr(f"{module}.__version__", "99.0")
    with pytest.raises(RunError, match=rf"There is \S+ {re.escape(actual)} on the worker tcp.* has \S+ 99.0\."):
        one_task()


def test_a_worker_that_was_not_there_to_be_checked_gives_no_result(cluster, monkeypatch):
    assert one_task() == 1
    monkeypatch.setattr("duckdb.__version__", "99.0")
    with pytest.raises(RunError, match=r"There is DuckDB .* on a worker of the host .* has DuckDB 99.0"):
        one_task()


def test_a_client_that_only_submits_may_have_other_libraries(shared_scheduler, monkeypatch):
    monkeypatch.setattr("duckdb.__version__", "99.0")
    with remote_cluster(shared_scheduler, libraries=False) as client:
        assert len(client.nthreads()) == 2


def test_workers_that_do_not_find_the_same_data_are_refused(shared_scheduler, tmp_path):
    rows, private = dmlx.as_table(mixed_table(100)), f"memory://{tmp_path.name}"
    rows.to_parquet(private)
    rows.to_parquet(tmp_path / "shared")
    with Client(shared_scheduler) as client:
        check_reading(client, dmlx.read_parquet(tmp_path / "shared").stored.probe())
        with pytest.raises(RunError, match=r"2 of 2 workers cannot read.*part-00000.*Put the data where"):
            check_reading(client, dmlx.read_parquet(private).stored.probe())


def test_the_schedulers_history_stays_bounded(empty, tune):
    tune(graphs_per_history_trim=1, max_remembered_stages=3)
    add_worker(empty)
    scheduler = empty.workers.scheduler
    with engine.span("pipeline"), engine.span("model"):
        for _ in range(12):
            one_task()
            eventually(lambda: not scheduler.tasks)
    outer, inner = scheduler.extensions["spans"].spans.values()
    assert (outer.name, outer.children, inner.name) == (("pipeline",), [inner], ("pipeline", "model"))
    assert len(inner.groups) == sum(len(computation.groups) for computation in scheduler.computations) == 4


def fail_once_for_a_lost_input(marker):
    if not marker.exists():
        marker.touch()
        raise KeyError(("table-cache", 1))
    return -1


@pytest.mark.parametrize("keep", [engine.persist, list])
def test_a_task_whose_input_was_dropped_runs_again(cluster, tmp_path, keep):
    (kept,) = keep([engine.stage("first")(fail_once_for_a_lost_input, tmp_path / "marker")])
    assert engine.compute([engine.stage("second")(abs, kept), engine.stage("third")(str, kept)]) == [1, "-1"]
