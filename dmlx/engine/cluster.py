"""Computing on a distributed client, and starting or joining a cluster."""

import asyncio
import logging
import re
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakSet

import dask
import distributed
from dask.utils import parse_bytes, parse_timedelta

from dmlx import jit
from dmlx.engine import context, spans
from dmlx.engine.checks import check_scheduler, check_workers
from dmlx.engine.connection import ask, connected, page_link, raise_if_lost, while_connected
from dmlx.engine.forks import fork_safe
from dmlx.engine.graph import Node, stage, to_tasks
from dmlx.engine.holding import spill_folder
from dmlx.engine.memory import available_memory
from dmlx.engine.shielding import shielded
from dmlx.engine.sizing import LocalSize, local_size
from dmlx.errors import RunError

_POLL_SECONDS = 0.2
_CENSUS_SECONDS = 2
_NO_WORKERS = "5 minutes"  # long enough for an adaptive cluster to start some
_GRAPHS_A_TRIM = 500
_COMPILE_TOPIC = "dmlx-compile"
_DASHBOARD_PORT = 8787
_LOCAL_SETTINGS = {
    # The nanny's default returns freed memory to the system at once, which makes allocating NumPy code far slower.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    # With one allocator, what Arrow has freed serves NumPy.
    "distributed.nanny.pre-spawn-environ.ARROW_DEFAULT_MEMORY_POOL": "system",
    "distributed.worker.profile.interval": "100ms",  # sampling stacks every 10 ms takes CPU from the tasks
    # This long after a death, Dask gives the worker up if it is absent, even if that is just another restart.
    "distributed.deploy.lost-worker-timeout": "365 days",
}

# Two threads that share a constant must not both send it.
_submitting = fork_safe(threading.Lock())
_graph_numbers = count(1)
_checked_clients: WeakSet[distributed.Client] = WeakSet()

# Models and in-memory tables go into graphs on purpose: scattered data would not survive a worker.
warnings.filterwarnings("ignore", message="Sending large graph", module="distributed.client")


class ClusterBackend:
    """A distributed client. Persisted results stay on the workers, and the scheduler recomputes the lost ones."""

    def __init__(self, client: distributed.Client) -> None:
        self.client = client

    def cores(self) -> int:
        while not (threads := ask(self.client, "ncores")):
            self._wait_for_workers()
        return sum(threads.values())

    def memory_limits(self) -> list[int]:
        while not (workers := self._workers()):
            self._wait_for_workers()
        return [worker["memory_limit"] for worker in workers if worker["memory_limit"]] or [available_memory()]

    def _workers(self) -> list[dict[str, Any]]:
        return list(ask(self.client, "identity", n_workers=-1)["workers"].values())

    def _wait_for_workers(self) -> None:
        """It takes a waiting task to make an adaptive cluster start one."""
        self.compute([stage("wait-for-workers")(int)], lambda done: None)

    def compute(self, nodes: Sequence[Node], report: Callable[[int], None]) -> list[Any]:
        with while_connected(self.client), ExitStack() as releases:
            futures = self._submit(nodes)
            # Releasing cancels what has not finished, and frees the rest without waiting for a garbage collection.
            for node, future in zip(nodes, futures, strict=True):
                if future is not self._future(node):
                    releases.callback(future.release)
            # Other clusters' workers may be out of the client's reach.
            is_local = isinstance(self.client.cluster, distributed.LocalCluster)
            # The gathering itself is watched, since a finished result can still be lost with the last worker.
            gathering = asyncio.run_coroutine_threadsafe(
                self.client.gather(futures, direct=is_local, asynchronous=True), self.client.loop.asyncio_loop
            )
            self._wait(gathering, lambda: report(sum(future.done() for future in futures)))
            results = gathering.result()
            report(len(futures))
            return results

    def _wait(self, work: Future, on_poll: Callable[[], None]) -> None:
        signals, counted = context.stop_signals.get(), time.monotonic()
        had_workers = counted
        while not wait([work], _POLL_SECONDS).done:
            context.raise_if_stopped(signals)
            raise_if_lost(self.client)
            on_poll()
            if time.monotonic() - counted > _CENSUS_SECONDS:
                counted = time.monotonic()
                problem = self._why_idle(counted - had_workers)
                if problem is None:
                    had_workers = counted
                elif counted - had_workers > parse_timedelta(dask.config.get("dmlx.no-workers-timeout", _NO_WORKERS)):
                    raise RunError(problem)

    def _why_idle(self, seconds: float) -> str | None:
        """None if some worker can make progress. Otherwise the error for a wait of `seconds`."""
        if ask(self.client, "ncores_running"):
            return None
        if not (workers := self._workers()):
            return f"The cluster has had no workers for {seconds:.0f} s. Start some, and run again."
        if any(worker["metrics"].get("task_counts", {}).get("executing") for worker in workers):
            return None
        return (
            f"Every worker has been paused for {seconds:.0f} s, for lack of memory. Give each more, see that the disk "
            f"of its spill folder is not full (such as {workers[0]['local_directory']}), and run again."
        )

    def persist(self, nodes: Sequence[Node]) -> None:
        with while_connected(self.client):
            for node, future in zip(nodes, self._submit(nodes), strict=True):
                node.held[self.client.id] = future

    def _submit(self, nodes: Sequence[Node]) -> list[distributed.Future]:
        constants: list[Node] = []

        def known(node: Node) -> Any:
            if self._future(node) is not None:
                return ...
            if node.function is None:
                constants.append(node)
            return None

        raise_if_lost(self.client)
        if self.client not in _checked_clients:  # workers that join later are checked by each task that they get
            if ask(self.client, "ncores"):
                check_workers(self.client)
            _checked_clients.add(self.client)
        if next(_graph_numbers) % _GRAPHS_A_TRIM == 0:
            self.client.run_on_scheduler(spans.trim_history, spans.MOST_GROUPS)
        with _submitting, spans.within(context.scope.get(), self.client):
            futures = {node: self._future(node) for node in nodes}
            if new := [node for node, future in futures.items() if future is None]:
                tasks = to_tasks(new, known, lambda key: key, for_cluster=True)
                wanted = [*new, *constants]
                futures.update(zip(wanted, self.client.get(tasks, [n.key for n in wanted], sync=False), strict=True))
                for node in constants:
                    node.held[self.client.id] = futures[node]
        return [futures[node] for node in nodes]

    def _future(self, node: Node) -> distributed.Future | None:
        future = node.held.get(self.client.id)
        return None if future is None or future.status == "cancelled" else future


@contextmanager
def local_cluster(
    workers: int | None = None, threads: int | None = None, memory_limit: str = "auto"
) -> Iterator[distributed.Client]:
    """The current client, of `local_workers`."""
    with (
        local_workers(workers, threads, memory_limit) as cluster,
        shielded(lambda: distributed.Client(cluster)) as client,
        client,
    ):
        yield client


@contextmanager
def local_workers(
    workers: int | None = None, threads: int | None = None, memory_limit: str = "auto"
) -> Iterator[distributed.LocalCluster]:
    """Worker processes on this machine, as `local_size` has them. Everything listens on loopback only."""
    size = local_size(workers, threads, None if memory_limit == "auto" else parse_bytes(memory_limit))
    with dask.config.set(_LOCAL_SETTINGS), shielded(lambda: _start_workers(size)) as cluster:
        yield cluster


def _start_workers(size: LocalSize) -> distributed.LocalCluster:
    _check_spill_folder()
    return distributed.LocalCluster(
        n_workers=size.workers,
        threads_per_worker=size.threads,
        memory_limit=size.memory_limit,
        host="127.0.0.1",
        dashboard_address=f"127.0.0.1:{_DASHBOARD_PORT if _is_free(_DASHBOARD_PORT) else 0}",
        worker_dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
        preload=["dmlx.engine.worker_setup"],
    )


def _check_spill_folder() -> None:
    """Dask's own error for a full or unwritable folder does not name it."""
    folder = Path(spill_folder())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"\0")
    except OSError as error:
        raise RunError(
            f"The workers cannot write to their spill folder {folder}: {error}. "
            "Name another in the Dask setting temporary-directory, or the variable DASK_TEMPORARY_DIRECTORY."
        ) from error


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


@contextmanager
def remote_cluster(scheduler: str, libraries: bool = True) -> Iterator[distributed.Client]:
    """The current client, of the scheduler at an address or in a scheduler file, if its cluster has this very dmlx.

    The workers must also have this process's `libraries`, unless it only hands a run over and computes nothing.
    """
    with connected(scheduler) as client:
        check_scheduler(client)
        check_workers(client, libraries=libraries)
        yield client


def describe(client: distributed.Client) -> str:
    threads = ask(client, "ncores").values()
    size = f"{len(threads)} workers, {sum(threads)} threads" if threads else "waiting for a worker"
    return f"Dask cluster: {size}. Dashboard: {page_link(client)}"


@contextmanager
def profiling(save: Callable[[str], None]) -> Iterator[None]:
    """If the block succeeds, `save` Dask's performance report of it: a page that needs no network."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.html")
        # Entered by hand, since a failed run should not wait for a report, perhaps of a lost scheduler.
        profiler = distributed.performance_report(str(path), mode="inline")
        profiler.__enter__()
        yield
        distributed.get_client().sync(profiler.__aexit__, None, None, None, code="dmlx run --profile")
        save(re.sub(r'<link rel="shortcut icon" href="https:[^>]*>', "", path.read_text(), count=1))


@contextmanager
def reporting_compiles(client: distributed.Client, listener: Callable[[str], None]) -> Iterator[None]:
    """Call `listener` with a kernel's name whenever this process or one of the present workers compiles it."""
    client.subscribe_topic(_COMPILE_TOPIC, lambda event: listener(event[1]))
    client.run(_forward_compiling, on_error="ignore")
    jit.compile_listeners.append(listener)
    try:
        yield
    finally:
        jit.compile_listeners.remove(listener)


def _forward_compiling() -> None:
    if _log_compiling not in jit.compile_listeners:
        jit.compile_listeners.append(_log_compiling)


def _log_compiling(kernel_name: str) -> None:
    distributed.get_worker().log_event(_COMPILE_TOPIC, kernel_name)
