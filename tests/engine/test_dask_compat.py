"""What dmlx relies on in Dask beyond its documented interface. A failure here means that Dask has changed it."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pickle import PickleBuffer

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pytest
from dask.task_spec import DataNode, TaskRef
from tornado import web

from dmlx import engine
from dmlx.engine import _dask_compat
from tests.waiting import eventually, fetch


@pytest.fixture(scope="module")
def local():
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    size = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": 2**40}
    with distributed.LocalCluster(processes=False, protocol="tcp://", **addresses, **size) as cluster:
        yield cluster


@pytest.fixture
def client(local):
    with distributed.Client(local) as client:
        yield client


@pytest.fixture
def worker(local):
    return local.workers[0]


def test_a_shuffle_shows_in_the_keys_of_a_graph():
    frame = dd.from_dict({"x": range(10)}, npartitions=2)
    assert _dask_compat.is_collection(frame)
    assert not _dask_compat.has_shuffle(frame.to_delayed()[0].__dask_graph__())
    assert _dask_compat.has_shuffle(frame.shuffle("x").to_delayed()[0].__dask_graph__())


def test_notes_follow_a_dataframe():
    frame = dd.from_dict({"noted": range(10)}, npartitions=2)
    _dask_compat.attach_notes(frame, ["note"])
    assert _dask_compat.notes_of(frame[frame["noted"] > 3]) == ["note"]


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_read_parquet_reveals_its_files(tmp_path, filesystem):
    dd.from_dict({"x": range(10)}, npartitions=1).to_parquet(tmp_path)
    [(_, paths, _)] = _dask_compat.parquet_reads(dd.read_parquet(tmp_path, filesystem=filesystem) + 1)
    assert list(paths) == [f"{tmp_path}/part.0.parquet"]


def test_the_global_locks_can_be_reset_after_a_fork():
    assert all(hasattr(lock, "_at_fork_reinit") for lock in _dask_compat.global_locks())


@pytest.mark.parametrize("runs_anywhere", [False, True])
def test_a_task_can_be_a_data_producer(runs_anywhere):
    task = _dask_compat.make_task("task", abs, TaskRef("input"), runs_anywhere=runs_anywhere)
    assert task.data_producer == runs_anywhere
    assert dask.get({"input": DataNode("input", -1), "task": task}, "task") == 1


def test_a_local_scheduler_calls_back_after_each_task():
    finished = []
    dask.get(
        {"first": (abs, -1), "second": (abs, "first")},
        "second",
        callbacks=_dask_compat.after_each_task(finished.append),
    )
    assert finished == ["first", "second"]


def test_the_process_has_a_memory_limit():
    assert _dask_compat.process_memory_limit() > 2**20


def thread_and_client_states():
    before = _dask_compat.is_task_thread(), _dask_compat.has_seceded()
    with distributed.worker_client() as client:
        return before, (_dask_compat.is_task_thread(), _dask_compat.has_seceded()), client.id


def test_a_tasks_thread_and_client_can_be_recognised(cluster):
    before, after, client_id = cluster.submit(thread_and_client_states, pure=False).result()
    assert (before, after) == ((True, False), (True, True))
    assert _dask_compat.is_worker_client(type("Client", (), {"id": client_id}))
    assert not _dask_compat.is_worker_client(cluster)
    assert not _dask_compat.is_task_thread()
    assert not _dask_compat.has_seceded()


def test_the_thread_of_a_clients_event_loop_can_be_found(cluster, monkeypatch):
    assert not _dask_compat.is_inherited_client(cluster)
    with monkeypatch.context() as after_fork:
        after_fork.setattr(threading.Thread, "is_alive", lambda thread: False)
        assert _dask_compat.is_inherited_client(cluster)


def ask(client, handler, **arguments):
    async def call():
        return await _dask_compat.call_scheduler(client, handler, **arguments)

    return _dask_compat.run_on_event_loop(client, call()).result(30)


def test_the_scheduler_has_the_handlers_that_dmlx_calls(client, worker):
    future = client.submit(abs, -1)
    future.result()
    assert ask(client, "ncores") == ask(client, "ncores_running") == {worker.address: 1}
    assert list(ask(client, "who_has", keys=[future.key])[future.key]) == [worker.address]
    assert {"memory_limit", "local_directory"} <= ask(client, "identity", n_workers=-1)["workers"][
        worker.address
    ].keys()


def test_the_scheduler_knows_whether_a_worker_is_executing(client, worker):
    def is_executing():
        return _dask_compat.is_executing(ask(client, "identity", n_workers=-1)["workers"][worker.address])

    finish = distributed.Event()
    future = client.submit(finish.wait, 30)
    eventually(lambda: worker.state.executing)
    client.sync(worker.heartbeat)
    assert eventually(is_executing)
    finish.set()
    future.result()


def test_a_worker_can_serve_a_stream_of_raw_payloads_and_hand_over_its_socket(client, worker):
    async def serve(comm):
        await comm.write(bytes(_dask_compat.frames_of(await comm.read())[1]))
        with _dask_compat.detach_socket(comm) as connection:
            connection.setblocking(True)
            await asyncio.to_thread(lambda: connection.sendall(connection.recv(1) * 2))

    async def call():
        comm = await _dask_compat.connect(client, worker.address)
        await _dask_compat.open_stream(comm, "test")
        await comm.write(_dask_compat.as_raw_payload([b"first", PickleBuffer(b"second")]))
        assert await comm.read() == b"second"
        return _dask_compat.detach_socket(comm)

    assert not _dask_compat.has_handler(worker, "test")
    _dask_compat.add_stream_handler(worker, "test", serve)
    assert _dask_compat.has_handler(worker, "test")
    with client.sync(call) as connection:
        connection.settimeout(30)
        connection.send(b"x")
        assert connection.recv(2) == b"xx"


def test_a_thread_can_belong_to_a_worker(worker):
    with ThreadPoolExecutor(1, initializer=_dask_compat.belong_to, initargs=(worker,)) as pool:
        assert pool.submit(distributed.get_worker).result() is worker


def test_a_result_can_be_awaited_and_found_on_its_worker(client, worker):
    future = client.submit(abs, -3, pure=False)
    client.sync(_dask_compat.wait_until_done, [future])
    assert _dask_compat.held_result(worker, future.key) == 3
    assert _dask_compat.n_threads(worker) == 1


def test_a_result_can_be_moved(empty):
    empty.workers.scale(2)
    empty.wait_for_workers(2)
    source, target = empty.nthreads()
    future = empty.submit(abs, -3, workers=[source], allow_other_workers=True)
    distributed.wait(future)
    empty.run_on_scheduler(_dask_compat.move_results, {target: [(future.key, source)]})
    assert list(empty.who_has([future])[future.key]) == [target]


def test_the_target_of_an_adaptive_cluster_can_be_raised(empty):
    _dask_compat.raise_adaptive_target(empty.workers.scheduler, lambda: 7)
    assert ask(empty, "adaptive_target", target_duration=1) == 7


def test_logs_can_be_silenced():
    handlers = logging.getLogger("distributed").handlers
    with _dask_compat.silenced_logs(logging.CRITICAL):
        assert {handler.level for handler in handlers if type(handler) is logging.StreamHandler} <= {logging.CRITICAL}


@pytest.mark.slow
def test_a_performance_report_is_written_only_after_a_success(client, tmp_path):
    with pytest.raises(KeyError), _dask_compat.performance_report(str(tmp_path / "failed.html"), "a title"):
        raise KeyError
    with _dask_compat.performance_report(str(tmp_path / "done.html"), "a title"):
        client.submit(abs, -2).result()
    assert [path.name for path in tmp_path.iterdir()] == ["done.html"]
    assert "a title" in (tmp_path / "done.html").read_text()


def test_graphs_can_share_a_span_whose_history_can_be_trimmed(client, local):
    for number in range(4):
        with _dask_compat.annotate_spans(["name"], lambda outer_ids: ["test-id"]):
            client.get({f"group{'x' * number}": (abs, -1)}, f"group{'x' * number}")
    eventually(lambda: not any(name.startswith("group") for name in local.scheduler.task_groups))
    span = local.scheduler.extensions["spans"].spans["test-id"]
    assert (span.name, len(span.groups)) == (("name",), 4)
    client.run_on_scheduler(_dask_compat.trim_span_history, "test-", 2)
    assert {group.name for group in span.groups} == {"groupxx", "groupxxx"}


def test_a_page_can_be_added_to_the_dashboard(local):
    class Page(web.RequestHandler):
        def get(self):
            self.write("a new page")

    _dask_compat.add_dashboard_page(local.scheduler, "test-page", Page, {})
    root = local.dashboard_link.removesuffix("/status")
    assert fetch(f"{root}/test-page") == "a new page"
    assert "test-page" in fetch(f"{root}/workers")


def test_a_workers_memory_thresholds_can_be_read_and_changed(worker):
    memory = _dask_compat.WorkerMemory(worker)
    assert 0 < memory.used_bytes < memory.limit
    assert memory.target_fraction == dask.config.get("distributed.worker.memory.target")
    assert memory.pause_fraction == dask.config.get("distributed.worker.memory.pause")
    assert eventually(lambda: memory.has_nothing_to_free)
    worker.data["result"] = np.zeros(1000)
    assert not memory.has_nothing_to_free
    memory.spill_above(100)
    worker.data["next"] = np.zeros(1000)
    assert set(worker.data.disk) == {"result", "next"}
    worker.data.clear()
    memory.spill_above(memory.limit)


def test_the_running_workers_of_this_process_can_be_listed(worker):
    assert worker in _dask_compat.workers_in_process()
    assert _dask_compat.WorkerMemory(worker).folder == worker.local_directory


def test_a_result_can_move_itself_to_disk_in_place_of_being_spilled(worker):
    class Rows:
        resident_bytes = 2000

        def move_to_disk(self):
            self.resident_bytes = 0

    memory = _dask_compat.WorkerMemory(worker)
    memory.delegate_spilling(lambda result: result if isinstance(result, Rows) else None)
    memory.spill_above(3000)
    first, second = Rows(), Rows()
    worker.data.update(first=first, second=second)
    assert (first.resident_bytes, second.resident_bytes) == (0, 2000)
    assert set(worker.data) >= {"first", "second"} and worker.data.spilled_total.disk == 0
    assert worker.data["first"] is first and second.resident_bytes == 2000
    del worker.data["first"], worker.data["second"]
    memory.spill_above(memory.limit)


def test_a_preload_module_can_add_a_periodic_callback(local):
    called = threading.Event()

    async def start_and_close():
        worker = distributed.Worker(local.scheduler_address, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        _dask_compat.add_periodic_callback(worker, "test", called.set, 1)
        async with worker:
            return await asyncio.to_thread(called.wait, 30)

    assert local.sync(start_and_close)


class _CountsPickles:
    n_pickles = 0

    def __reduce__(self):
        type(self).n_pickles += 1
        return int, (7,)


def test_a_graph_is_pickled_only_to_be_sent(cluster):
    assert engine.compute_one(engine.stage("test")(abs, _CountsPickles())) == 7
    assert _CountsPickles.n_pickles == 1
