"""Whatever happens to the cluster, a computation ends: with its result, or with an error that says why."""

import os
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import dask
import pytest
from distributed import Client, Status

import dmlx
from dmlx import engine
from dmlx.cluster.clients import local_cluster, remote_cluster
from dmlx.engine import cluster_backend, versions
from dmlx.engine import connection as checks
from dmlx.errors import RunError
from tests.helpers import mixed_table
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(cluster_backend, "_CENSUS_SECONDS", 0)


def one_task():
    return engine.compute_one(engine.stage("test")(abs, -1))


def add_worker(client):
    client.workers.scale(1)
    client.wait_for_workers(1)
    return client.workers.workers[0]


def test_a_task_that_ends_every_worker():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        local_cluster(workers=1, threads=1),
        pytest.raises(RunError, match="'fatal-work' ended every worker"),
    ):
        engine.compute_one(engine.stage("fatal-work")(os._exit, 1))


@pytest.mark.parametrize("work", [one_task, engine.cores, engine.worker_memory])
def test_no_workers(empty, work):
    with dask.config.set({"dmlx.no-workers-timeout": "0s"}), pytest.raises(RunError, match="no workers"):
        work()


def test_a_result_that_is_lost_with_the_last_worker(empty):
    add_worker(empty)
    (node,) = engine.persist([engine.stage("test")(abs, -1)])
    assert engine.compute_one(node) == 1
    empty.workers.scale(0)
    eventually(lambda: not empty.nthreads())
    with dask.config.set({"dmlx.no-workers-timeout": "0s"}), pytest.raises(RunError, match="no workers"):
        engine.compute_one(node)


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


@pytest.mark.parametrize(("owner", "name", "value"), [(dmlx, "__version__", "99"), (versions, "_source_digest", str)])
def test_workers_with_another_dmlx_are_refused(shared_scheduler, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(RunError, match=r"on the worker tcp.*Install dmlx"), remote_cluster(shared_scheduler):
        pytest.fail("connected")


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
        checks.check_reading(client, dmlx.read_parquet(tmp_path / "shared").stored.probe())
        with pytest.raises(RunError, match=r"2 of 2 workers cannot read.*part-00000.*Put the data where"):
            checks.check_reading(client, dmlx.read_parquet(private).stored.probe())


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
