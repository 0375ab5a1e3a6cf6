"""Every use that dmlx makes of a private or undocumented name of Dask.

``tests/engine/test_dask_compat.py`` has a test for each, so an upgrade of Dask that changes one fails there by name.
`distributed` is slow to import, so it is imported only inside the functions that need it.
"""

import asyncio
import socket
import sys
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any

import dask.config
import dask.threaded
from dask._expr import LLGExpr
from dask.task_spec import Task
from dask.tokenize import tokenize_lock
from dask.utils import key_split

if TYPE_CHECKING:
    import distributed
    from distributed import Client, Scheduler, Worker
    from distributed.comm import Comm

# Graphs and threads


def global_locks() -> list[Any]:
    """Return the locks that Dask takes while it computes, and does not reset in a forked child."""
    return [dask.config.config_lock, dask.threaded.pools_lock, tokenize_lock]


def make_task(key: Any, function: Callable[..., Any], *args: Any, runs_anywhere: bool) -> Task:
    """Return a Dask task. It runs on a worker that has one of its inputs, or with `runs_anywhere` on the idlest."""
    return Task(key, function, *args, _data_producer=runs_anywhere)


def named_at_random(graph: dict[Any, Any]) -> Any:
    """Return `graph` as `Client.get` takes it. Dask would name it by a hash, for which it pickles it several times."""
    return LLGExpr(graph, _determ_token=uuid.uuid4().hex)


def has_shuffle(graph: Iterable[Any]) -> bool:
    """Return whether the graph of a DataFrame has a shuffle, which only the names of its keys show."""
    return any("shuffle" in key_split(key) for key in graph)


def after_each_task(callback: Callable[[Any], None]) -> list[tuple]:
    """Return the ``callbacks`` argument with which a local scheduler calls ``callback(key)`` as each task finishes.

    Dask's `Callback` class would register it for every thread of the process.
    """
    return [(None, None, None, lambda key, *_: callback(key), None)]


def is_task_thread() -> bool:
    """Return whether the calling thread belongs to a worker's thread pool, or did until it seceded."""
    from distributed.threadpoolexecutor import thread_state

    return hasattr(thread_state, "proceed")


def has_seceded() -> bool:
    """Return whether the calling task has left its worker's thread pool, as ``distributed.worker_client`` does."""
    from distributed.threadpoolexecutor import thread_state

    return not getattr(thread_state, "proceed", True)


def process_memory_limit() -> int:
    """Return the bytes that this process may use: the machine's memory, or its container's limit."""
    # This one module is run by itself, since importing its package would add a tenth of a second to every script.
    package: Any = find_spec("distributed")
    spec: Any = spec_from_file_location("dask_system", Path(package.origin).with_name("system.py"))
    system = module_from_spec(spec)
    spec.loader.exec_module(system)
    return system.memory_limit()


# Collections

_NOTES = "_dmlx_notes"


def is_collection(value: Any) -> bool:
    """Return whether `value` is a Dask collection. Unlike Dask's own test, this never builds a graph."""
    return hasattr(type(value), "__dask_graph__")


def attach_notes(frame: Any, notes: Sequence[Any]) -> None:
    """Attach values to a DataFrame, so that `notes_of` finds them in it and in every frame that is made from it."""
    vars(frame.expr)[_NOTES] = notes


def notes_of(frame: Any) -> list[Any]:
    """Return all that `attach_notes` attached to a DataFrame, or to the frames that it was made from."""
    return [note for step in frame.expr.walk() for note in vars(step).get(_NOTES, ())]


def parquet_reads(frame: Any) -> Iterator[tuple[Any, Sequence[str], Any]]:
    """Yield the file system, the files and the path argument of each ``read_parquet`` behind a DataFrame.

    The file system is Arrow's or fsspec's. A read whose files Dask does not reveal is left out.
    """
    for step in frame.expr.walk():
        if not type(step).__name__.startswith("ReadParquet"):
            continue
        info = getattr(step, "_dataset_info", {})
        if "all_files" in info:
            yield getattr(step, "fs", None), [file.path for file in info["all_files"]], step.path
        elif info.get("fs") is not None:
            yield info["fs"], getattr(info.get("ds"), "files", ()), step.path


# Clients


def is_inherited_client(client: "Client") -> bool:
    """Return whether the thread of the client's event loop is gone, as it is in a forked child."""
    _, runner = client._loop_runner._all_loops.get(client.loop, (0, None))
    loop_thread = runner and runner._loop_thread
    return loop_thread is not None and not loop_thread._thread.is_alive()


def is_worker_client(client: "Client") -> bool:
    """Return whether this is the client that a worker keeps for its tasks."""
    return client.id.startswith("Client-worker-")


def run_on_event_loop(client: "Client", coroutine: Coroutine[Any, Any, Any]) -> Future:
    """Start `coroutine` on the client's event loop, and return a future that any thread can wait for."""
    return asyncio.run_coroutine_threadsafe(coroutine, client.loop.asyncio_loop)


def call_scheduler(client: "Client", handler: str, **arguments: Any) -> Coroutine[Any, Any, Any]:
    """Return a coroutine for the answer of one of the scheduler's handlers, such as ``ncores`` or ``who_has``."""
    return getattr(client.scheduler, handler)(**arguments)


async def retry(client: Any, futures: Sequence[Any]) -> None:
    """Run the failed `futures` again. `Client.retry` fails if the client does not hold the task at fault."""
    failed = list({future.key for future in futures if future.status == "error"})
    for key in await client.scheduler.retry(keys=failed, client=client.id) if failed else ():
        if (state := client.futures.get(key)) is not None and state.status == "error":
            state.retry()


async def wait_until_done(futures: Iterable["distributed.Future"]) -> None:
    """Wait until each future has finished, failed or been cancelled. Run this on their client's event loop."""
    for future in futures:
        await future._state.wait()


async def connect(caller: "Client | Scheduler | Worker", address: str) -> "Comm":
    """Open a connection with the caller's TLS settings. Payloads that arrive on it are left as they are."""
    from distributed import comm

    return await comm.connect(address, deserialize=False, **caller.connection_args)


async def open_stream(comm: "Comm", name: str) -> None:
    """Hand the other end of a connection to the function that `add_stream_handler` was given."""
    await comm.write({"op": name, "reply": False})


def detach_socket(comm: "Comm") -> socket.socket | None:
    """Take the socket out of an idle TCP or TLS connection, and close the rest. Any other kind gives None."""
    from distributed.comm.tcp import TCP

    if not isinstance(comm, TCP):
        return None
    stream: Any = comm.stream
    if comm.closed() or stream.writing() or stream._read_buffer_size:
        raise ConnectionError("The connection is closed or in use.")
    connection = stream.socket
    stream.io_loop.remove_handler(connection)
    stream.socket = socket.socket()  # for the stream to close instead
    comm.abort()
    return connection


def as_raw_payload(frames: Sequence[Any]) -> Any:
    """Return buffers as a part of a message. Dask neither copies nor unpickles them."""
    from distributed.protocol import Serialized

    return Serialized({}, [frame.raw() if isinstance(frame, PickleBuffer) else frame for frame in frames])


def frames_of(payload: Any) -> list[Any]:
    """Return the buffers that `as_raw_payload` was given."""
    return payload.frames


def silenced_logs(level: int) -> AbstractContextManager[None]:
    """Drop the log records of `distributed` below `level`, for the length of a ``with`` block."""
    from distributed.utils import silence_logging_cmgr

    return silence_logging_cmgr(level)


@contextmanager
def performance_report(path: str, title: str) -> Iterator[None]:
    """Write Dask's performance report of the block to `path`, but only if the block succeeds.

    Dask's own context manager also writes it after a failure, when the scheduler may be lost and never answer.
    """
    import distributed

    report = distributed.performance_report(path, mode="inline")
    report.__enter__()
    yield
    distributed.get_client().sync(report.__aexit__, None, None, None, code=title)


def annotate_spans(names: Sequence[str], make_ids: Callable[[tuple], Sequence[str]]) -> AbstractContextManager[object]:
    """Put new tasks in the nested spans `names`, whose ids are ``make_ids(the ids of the enclosing spans)``."""
    outer = dask.get_annotations().get("span") or {"name": (), "ids": ()}
    return dask.annotate(span={"name": (*outer["name"], *names), "ids": (*outer["ids"], *make_ids(outer["ids"]))})


# Schedulers and workers


def add_handler(server: "Scheduler | Worker", name: str, handler: Callable[..., Any]) -> None:
    """Make a scheduler or a worker answer the message `name` with ``handler(**arguments)``."""
    server.handlers[name] = handler


def add_stream_handler(server: "Scheduler | Worker", name: str, serve: Callable[["Comm"], Awaitable[None]]) -> None:
    """Make a scheduler or a worker give a connection to `serve` on the message `name`, and close it afterwards."""

    async def handle(comm: "Comm") -> None:
        comm.deserialize = False
        try:
            await serve(comm)
        finally:
            comm.abort()

    add_handler(server, name, handle)


def raise_adaptive_target(scheduler: "Scheduler", min_workers: Callable[[], int]) -> None:
    """Make an adaptive cluster aim for at least ``min_workers()``, within its own limits."""
    usual_target = scheduler.handlers["adaptive_target"]

    def target(target_duration: float | None = None) -> int:
        return max(usual_target(target_duration=target_duration), min_workers())

    add_handler(scheduler, "adaptive_target", target)


def drop_worker_restrictions(scheduler: "Scheduler", key: Any, if_annotated: str) -> None:
    """Let a task run on any worker, if it has the annotation that `if_annotated` names."""
    task = scheduler.tasks.get(key)
    if task is not None and if_annotated in (task.annotations or ()):
        task.worker_restrictions = None


async def move_results(moves: dict[str, Sequence[tuple[Any, str]]], dask_scheduler: "Scheduler") -> None:
    """Move results to the workers in `moves`, which lists each one's new keys and where those are now."""

    async def move_to(target: str) -> None:
        for key, holder in moves[target]:
            if not await dask_scheduler.gather_on_worker(target, {key: [holder]}):  # it returns the failures
                await dask_scheduler.delete_worker_data(holder, [key], "dmlx-move")

    await asyncio.gather(*map(move_to, moves))


def has_handler(server: "Scheduler | Worker", name: str) -> bool:
    """Return whether a scheduler or a worker answers the message `name`."""
    return name in server.handlers


def add_dashboard_page(scheduler: "Scheduler", name: str, handler: type, arguments: dict[str, Any]) -> None:
    """Serve ``/name`` with a Tornado request handler, and link it from the dashboard's navigation bar."""
    # The pattern matches in any folder, since the dashboard may have a prefix.
    scheduler.http_application.add_handlers(".*", [(rf"(?:/.*)?/{name}", handler, arguments)])
    # Every page builds its navigation bar from this one list. The module is not loaded if there is no dashboard.
    variables = getattr(sys.modules.get("distributed.dashboard.scheduler"), "template_variables", None)
    if variables:
        variables(scheduler).get("pages", []).append(name)


def trim_span_history(id_prefix: str, max_groups: int, dask_scheduler: "Scheduler") -> None:
    """Make the scheduler forget all but the latest `max_groups` finished task groups of the spans with `id_prefix`."""
    all_spans = getattr(dask_scheduler.extensions.get("spans"), "spans", {})
    spans = [span for span_id, span in all_spans.items() if span_id.startswith(id_prefix)]
    active = dask_scheduler.task_groups
    finished = [(group, span) for span in spans for group in span.groups if group.name not in active]
    finished.sort(key=lambda pair: -pair[0].stop)
    dropped = set()
    for group, span in finished[max_groups:]:
        if len(span.groups) > 1:  # a span without groups has no end time
            span.groups.remove(group)
            dropped.add(group)
    for computation in dask_scheduler.computations:
        computation.groups -= dropped
    for span in spans:
        if span.metadata:
            del span.metadata["collections"][1:]


def n_threads(worker: "Worker") -> int:
    """Return how many tasks a worker runs at once."""
    return worker.state.nthreads


def held_result(worker: "Worker", key: Any) -> Any:
    """Return a worker's result, in any thread. Raise `KeyError` if it lacks it, or would have to unpickle it."""
    spilled = getattr(worker.data, "slow", None)
    if isinstance(spilled, _DelegatingSpill) and key in spilled.moved:
        return spilled.moved[key]
    return getattr(worker.data, "fast", worker.data)[key]


def belong_to(worker: "Worker") -> None:
    """Make ``distributed.get_worker`` return `worker` in the calling thread, which must be one of dmlx's own."""
    from distributed.worker import _worker_cvar

    _worker_cvar.set(worker)


def add_periodic_callback(worker: "Worker", name: str, callback: Callable[[], None], milliseconds: int) -> None:
    """Have a worker call `callback` at intervals, until it closes. Call this on its event loop."""
    from tornado.ioloop import PeriodicCallback

    worker.periodic_callbacks[name] = PeriodicCallback(callback, milliseconds)
    if _has_started(worker):  # any other starts its callbacks by itself
        worker.periodic_callbacks[name].start()


def workers_in_process() -> list["Worker"]:
    """Return the workers that run in this process. There are none unless `distributed` has been imported."""
    worker_type = getattr(sys.modules.get("distributed.worker"), "Worker", None)
    if worker_type is None:
        return []
    references = worker_type._instances.data.copy()  # another thread may be adding to the set
    workers = (reference() for reference in references)
    return [worker for worker in workers if worker and _has_started(worker)]


def _has_started(worker: "Worker") -> bool:
    return worker.status.name in ("running", "paused", "closing_gracefully")


def is_executing(worker_info: dict[str, Any]) -> bool:
    """Return whether a worker runs a task, given its entry in the scheduler's ``identity``."""
    return bool(worker_info["metrics"].get("task_counts", {}).get("executing"))


class WorkerMemory:
    """A worker's use of memory, and the thresholds at which it spills and pauses."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker

    @property
    def limit(self) -> int | None:
        """The worker's memory limit in bytes, if it has one."""
        return self._worker.memory_manager.memory_limit

    @property
    def folder(self) -> str:
        """The worker's own folder on local disk."""
        return self._worker.local_directory

    @property
    def used_bytes(self) -> int:
        """The size of the whole process, with its code and libraries."""
        return self._worker.monitor.get_process_memory()

    @property
    def target_fraction(self) -> float:
        """The share of the limit that results may take before they are spilled. It is false if they never are."""
        return self._worker.memory_manager.memory_target_fraction

    @property
    def pause_fraction(self) -> float:
        """The share of the limit above which the worker starts no tasks. It is false if the worker never pauses."""
        return self._worker.memory_manager.memory_pause_fraction

    @pause_fraction.setter
    def pause_fraction(self, fraction: float) -> None:
        self._worker.memory_manager.memory_pause_fraction = fraction

    @property
    def has_nothing_to_free(self) -> bool:
        """Whether the worker runs no task and has no result left in memory."""
        in_memory = getattr(self._worker.data, "fast", self._worker.data)
        return not self._worker.state.executing and not in_memory

    def spill_above(self, n_bytes: int) -> None:
        """Make the worker spill results once they take more than `n_bytes`."""
        self._worker.data.n = n_bytes

    def delegate_spilling(self, find: Callable[[Any], Any]) -> None:
        """Have the worker spill a result by ``find(result).move_to_disk()``, unless `find` gives None.

        Such a result is never pickled for spilling, and only its ``resident_bytes`` count towards the target.
        """
        from distributed.spill import SpillBuffer

        results: Any = self._worker.data
        if not isinstance(results, SpillBuffer):
            return
        usual_weight = results.weight

        def weight(key: Any, result: Any) -> float:
            return usual_weight(key, result) if (stored := find(result)) is None else stored.resident_bytes

        results.weight = weight
        results.fast.weight = weight
        results.slow = _DelegatingSpill(results.slow, find)


class _DelegatingSpill(MutableMapping):
    """The results that a worker has evicted. Those that move themselves to disk are kept here as they are."""

    def __init__(self, pickled: Any, find: Callable[[Any], Any]) -> None:
        self.data = pickled.data  # the worker reads the size of its spill files from this
        self._pickled = pickled
        self._find = find
        self.moved: dict[Any, Any] = {}

    def __setitem__(self, key: Any, result: Any) -> None:
        if (stored := self._find(result)) is None:
            self._pickled[key] = result
        else:
            stored.move_to_disk()
            self.moved[key] = result

    def __getitem__(self, key: Any) -> Any:
        return self.moved[key] if key in self.moved else self._pickled[key]

    def __delitem__(self, key: Any) -> None:
        del (self.moved if key in self.moved else self._pickled)[key]

    def __contains__(self, key: Any) -> bool:
        return key in self.moved or key in self._pickled

    def __iter__(self) -> Iterator[Any]:
        return iter([*self.moved, *self._pickled])

    def __len__(self) -> int:
        return len(self.moved) + len(self._pickled)
