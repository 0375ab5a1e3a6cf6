"""Computing on a distributed client, and starting or joining a cluster."""

import logging
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import dask
import distributed
from dask.system import CPU_COUNT
from dask.utils import key_split

from dmlx import jit
from dmlx.engine import context
from dmlx.engine.graph import Node, to_tasks
from dmlx.engine.memory import available_memory
from dmlx.errors import DmlxError

_POLL_SECONDS = 0.2
_COMPILE_TOPIC = "dmlx-compile"
_DASHBOARD_PORT = 8787
_LOCAL_SETTINGS = {
    # The nanny's default returns freed memory to the system at once, which makes allocating NumPy code far slower.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.scheduler.no-workers-timeout": "120s",
    "distributed.deploy.lost-worker-timeout": "120s",
}

# Two threads that share a constant must not both send it.
_submitting = threading.Lock()

# Models and in-memory tables go into graphs on purpose: scattered data would not survive a worker.
warnings.filterwarnings("ignore", message="Sending large graph", module="distributed.client")


class ClusterBackend:
    """A distributed client. Persisted results stay on the workers, and the scheduler recomputes the lost ones."""

    def __init__(self, client: distributed.Client) -> None:
        self.client = client

    def cores(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def worker_memory(self) -> int:
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        return min((worker["memory_limit"] for worker in workers if worker["memory_limit"]), default=available_memory())

    def compute(self, nodes: Sequence[Node], report: Callable[[int], None]) -> list[Any]:
        futures = self._submit(nodes)
        signals = context.stop_signals.get()
        pending = futures
        while pending and not any(future.status in ("error", "cancelled") for future in futures):
            context.raise_if_stopped(signals)
            with suppress(TimeoutError):
                distributed.wait(pending, timeout=_POLL_SECONDS)
            pending = [future for future in futures if not future.done()]
            report(len(futures) - len(pending))
        for future in futures:
            if future.status == "error":
                _raise_error_of(future)
        # Other clusters' workers may be out of the client's reach.
        return self.client.gather(futures, direct=isinstance(self.client.cluster, distributed.LocalCluster))

    def persist(self, nodes: Sequence[Node]) -> None:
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

        scope = context.scope.get()
        with _submitting, distributed.span(*scope) if scope else nullcontext():
            futures = {node: self._future(node) for node in nodes}
            if new := [node for node, future in futures.items() if future is None]:
                tasks = to_tasks(new, known, lambda key: key)
                wanted = [*new, *constants]
                futures.update(zip(wanted, self.client.get(tasks, [n.key for n in wanted], sync=False), strict=True))
                for node in constants:
                    node.held[self.client.id] = futures[node]
        return [futures[node] for node in nodes]

    def _future(self, node: Node) -> distributed.Future | None:
        future = node.held.get(self.client.id)
        return None if future is None or future.status == "cancelled" else future


def _raise_error_of(future: distributed.Future) -> None:
    try:
        future.result()
    except distributed.KilledWorker as error:
        raise DmlxError(
            f"The task {key_split(error.task)!r} ended every worker that tried it, most likely for lack of memory. "
            "Use fewer, larger workers."
        ) from error


@contextmanager
def local_cluster(workers: int | None = None, threads: int | None = None) -> Iterator[distributed.Client]:
    """The current client, of `local_workers`."""
    with local_workers(workers, threads) as cluster, distributed.Client(cluster) as client:
        yield client


@contextmanager
def local_workers(workers: int | None = None, threads: int | None = None) -> Iterator[distributed.LocalCluster]:
    """Worker processes on this machine, by default one a core. Everything listens on loopback only."""
    threads = threads or max(1, CPU_COUNT // (workers or CPU_COUNT))
    with (
        dask.config.set(_LOCAL_SETTINGS),
        distributed.LocalCluster(
            n_workers=workers or max(1, CPU_COUNT // threads),
            threads_per_worker=threads,
            host="127.0.0.1",
            dashboard_address=f"127.0.0.1:{_DASHBOARD_PORT if _is_free(_DASHBOARD_PORT) else 0}",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


@contextmanager
def remote_cluster(address: str) -> Iterator[distributed.Client]:
    """A client of the scheduler at `address`."""
    with ExitStack() as stack:
        try:
            client = stack.enter_context(distributed.Client(address))
        except (OSError, ValueError) as error:
            raise DmlxError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
        yield client


def report_compiling(client: distributed.Client, listener: Callable[[str], None]) -> None:
    """Call `listener` with a kernel's name whenever this process or one of the present workers compiles it."""
    jit.compile_listeners.append(listener)
    client.subscribe_topic(_COMPILE_TOPIC, lambda event: listener(event[1]))
    client.run(_forward_compiling)


def _forward_compiling() -> None:
    if _log_compiling not in jit.compile_listeners:
        jit.compile_listeners.append(_log_compiling)


def _log_compiling(kernel_name: str) -> None:
    distributed.get_worker().log_event(_COMPILE_TOPIC, kernel_name)
