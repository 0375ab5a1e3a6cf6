"""Computing on a distributed client, and starting or joining a cluster."""

import logging
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import dask
import distributed
from dask.system import CPU_COUNT
from dask.utils import key_split, parse_timedelta
from distributed.comm import CommClosedError

import dmlx
from dmlx import jit
from dmlx.engine import context
from dmlx.engine.graph import Node, to_tasks
from dmlx.engine.memory import available_memory
from dmlx.errors import DmlxError

_POLL_SECONDS = 0.2
_CENSUS_SECONDS = 2
_NO_WORKERS_TIMEOUT = "5 minutes"  # long enough for an adaptive cluster to start some
_FAILED = ("error", "cancelled")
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
_submitting = threading.Lock()

# Models and in-memory tables go into graphs on purpose: scattered data would not survive a worker.
warnings.filterwarnings("ignore", message="Sending large graph", module="distributed.client")


class ClusterBackend:
    """A distributed client. Persisted results stay on the workers, and the scheduler recomputes the lost ones."""

    def __init__(self, client: distributed.Client) -> None:
        self.client = client

    def cores(self) -> int:
        with self._while_connected():
            return max(1, sum(self.client.nthreads().values()))

    def memory_limits(self) -> list[int]:
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        return [worker["memory_limit"] for worker in workers if worker["memory_limit"]] or [available_memory()]

    def compute(self, nodes: Sequence[Node], report: Callable[[int], None]) -> list[Any]:
        with self._while_connected(), ExitStack() as releases:
            futures = self._submit(nodes)
            # A timed-out wait leaves a reference cycle, which would keep the results on the workers until a collection.
            for node, future in zip(nodes, futures, strict=True):
                if future is not self._future(node):
                    releases.callback(future.release)
            self._wait(futures, report)
            for future in futures:
                if future.status in _FAILED:
                    future.result()
            # Other clusters' workers may be out of the client's reach.
            return self.client.gather(futures, direct=isinstance(self.client.cluster, distributed.LocalCluster))

    def _wait(self, futures: list[distributed.Future], report: Callable[[int], None]) -> None:
        """Return when all have finished or one has failed."""
        signals, pending, had_workers = context.stop_signals.get(), futures, time.monotonic()
        while pending and not any(future.status in _FAILED for future in futures):
            context.raise_if_stopped(signals)
            with suppress(TimeoutError):
                distributed.wait(pending[-1], timeout=_POLL_SECONDS)  # waiting on all costs a coroutine each
            pending = [future for future in futures if not future.done()]
            report(len(futures) - len(pending))
            if pending and (waited := time.monotonic() - had_workers) > _CENSUS_SECONDS:
                if self.client.nthreads():
                    had_workers = time.monotonic()
                elif waited > parse_timedelta(dask.config.get("dmlx.no-workers-timeout", _NO_WORKERS_TIMEOUT)):
                    raise DmlxError(f"The cluster has had no workers for {waited:.0f} s. Start some, and run again.")

    @contextmanager
    def _while_connected(self) -> Iterator[None]:
        """Explain the failures that are the cluster's, and let those of a task through."""
        try:
            yield
        except distributed.KilledWorker as error:
            raise DmlxError(
                f"The task {key_split(error.task)!r} ended every worker that tried it, most likely for lack of memory. "
                "Use fewer, larger workers."
            ) from error
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, CommClosedError):
                raise
            raise DmlxError("The connection to the Dask scheduler was lost or closed.") from error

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


@contextmanager
def local_cluster(
    workers: int | None = None, threads: int | None = None, memory_limit: str = "auto"
) -> Iterator[distributed.Client]:
    """The current client, of `local_workers`."""
    with local_workers(workers, threads, memory_limit) as cluster, distributed.Client(cluster) as client:
        yield client


@contextmanager
def local_workers(
    workers: int | None = None, threads: int | None = None, memory_limit: str = "auto"
) -> Iterator[distributed.LocalCluster]:
    """Worker processes on this machine, by default one a core. Everything listens on loopback only."""
    threads = threads or max(1, CPU_COUNT // (workers or CPU_COUNT))
    with (
        dask.config.set(_LOCAL_SETTINGS),
        distributed.LocalCluster(
            n_workers=workers or max(1, CPU_COUNT // threads),
            threads_per_worker=threads,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address=f"127.0.0.1:{_DASHBOARD_PORT if _is_free(_DASHBOARD_PORT) else 0}",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            preload=["dmlx.engine.worker_setup"],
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
        _check_installations(client)
        yield client


def _check_installations(client: distributed.Client) -> None:
    def installed_version() -> str | None:
        # A nested function travels by value, so it also runs where dmlx is missing.
        from importlib import import_module, util

        return import_module("dmlx").__version__ if util.find_spec("dmlx") else None

    versions = {"the scheduler": client.run_on_scheduler(installed_version)}
    versions |= {f"the worker {address}": version for address, version in client.run(installed_version).items()}
    for where, version in versions.items():
        if version != dmlx.__version__:
            found = "no dmlx" if version is None else f"dmlx {version}"
            raise DmlxError(f"There is {found} on {where}. Install dmlx {dmlx.__version__} on the whole cluster.")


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
