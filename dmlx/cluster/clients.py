"""Starting a local cluster or connecting to a running one, and watching it compile kernels and run tasks."""

import logging
import math
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import dask
import distributed
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed import Client

from dmlx import jit
from dmlx.cluster.processes import shielded, worker_settings
from dmlx.engine import _dask_compat
from dmlx.engine.connection import check_scheduler, check_workers, connected
from dmlx.engine.storage import spill_folder
from dmlx.errors import DmlxError, RunError

_COMPILE_TOPIC = "dmlx-compile"
_DASHBOARD_PORT = 8787
_LOCAL_SETTINGS = {
    "distributed.worker.profile.interval": "100ms",  # sampling stacks every 10 ms takes CPU from the tasks
    # Dask gives up on a worker that is absent this long after it died, even if it is only restarting once more.
    "distributed.deploy.lost-worker-timeout": "365 days",
}


# The libraries and the compiler take about 500 MB of a worker, and Dask pauses it at 80% of its limit.
MIN_WORKER_MEMORY = "800MB"
# Threads share their worker's libraries, cached rows and models, and merge their results without sending them. But they
# take turns in the Python code between kernels, which holds the GIL.
_THREADS_PER_WORKER = 4
_MACHINE_MEMORY = _dask_compat.process_memory_limit()


class LocalSize(NamedTuple):
    """The size of a local cluster."""

    workers: int
    threads: int  # in each worker
    memory_limit: int  # bytes for each worker


def local_size(
    workers: int | None,
    threads: int | None,
    memory_limit: int | None,
    cores: int = CPU_COUNT,
    machine_memory: int = _MACHINE_MEMORY,
) -> LocalSize:
    """Return the size of a local cluster, with defaults for what the user left open.

    By default each worker has up to four threads, and an equal share of the machine's memory. Under a `memory_limit`,
    it has no more threads than get 800 MB each, unless the machine's memory would not suffice for so many workers.
    """
    min_memory = parse_bytes(MIN_WORKER_MEMORY)
    max_workers = max(1, machine_memory // min_memory)
    if workers is None:
        usual_threads = min(_THREADS_PER_WORKER, max(1, (memory_limit or machine_memory) // min_memory))
        n_busy = cores // threads if threads else math.ceil(cores / usual_threads)
        workers = max(1, min(n_busy, machine_memory // (memory_limit or min_memory)))
        threads = threads or math.ceil(cores / workers)
    elif workers > max_workers:
        raise DmlxError(
            f"--workers must be at most {max_workers:,} here, not {workers:,}: each needs {MIN_WORKER_MEMORY} of "
            f"memory, and the machine has {format_bytes(machine_memory)}. Use fewer workers, with more --threads."
        )
    return LocalSize(workers, threads or max(1, cores // workers), memory_limit or machine_memory // workers)


@contextmanager
def local_cluster(
    workers: int | None = None, threads: int | None = None, memory_limit: str = "auto"
) -> Iterator[Client]:
    """Start `local_workers`, and make a client of them the current one."""
    with (
        local_workers(workers, threads, memory_limit) as cluster,
        shielded(lambda: Client(cluster)) as client,
        client,
    ):
        yield client


@contextmanager
def local_workers(
    workers: int | None = None, threads: int | None = None, memory_limit: str = "auto"
) -> Iterator[distributed.LocalCluster]:
    """Start worker processes on this machine, sized by `local_size`. Everything listens on loopback only."""
    size = local_size(workers, threads, None if memory_limit == "auto" else parse_bytes(memory_limit))
    with dask.config.set(_LOCAL_SETTINGS | worker_settings()), shielded(lambda: _start_workers(size)) as cluster:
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
    """Raise if the spill folder is full or cannot be written. Dask's own error would not name it."""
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
def remote_cluster(scheduler: str, libraries: bool = True) -> Iterator[Client]:
    """Connect to a scheduler's address or file, and check that its cluster has the same dmlx as this process.

    With `libraries`, the workers must also have the same libraries. A process that only submits a run needs no match.
    """
    with connected(scheduler) as client:
        check_scheduler(client)
        check_workers(client, libraries=libraries)
        yield client


@contextmanager
def profiling(save: Callable[[str], None]) -> Iterator[None]:
    """If the block succeeds, `save` Dask's performance report of it: a page that needs no network."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.html")
        with _dask_compat.performance_report(str(path), "dmlx run --profile"):
            yield
        save(re.sub(r'<link rel="shortcut icon" href="https:[^>]*>', "", path.read_text(), count=1))


@contextmanager
def reporting_compiles(client: Client, *listeners: Callable[[str], None]) -> Iterator[None]:
    """Call `listeners` with a kernel's name whenever this process or one of the present workers compiles it."""

    def notify(kernel_name: str) -> None:
        for listener in listeners:
            listener(kernel_name)

    client.subscribe_topic(_COMPILE_TOPIC, lambda event: notify(event[1]))
    client.run(_forward_compiling, on_error="ignore")
    with jit.notifying(notify):
        yield


def _forward_compiling() -> None:
    if _log_compiling not in jit.compile_listeners:
        jit.compile_listeners.append(_log_compiling)


def _log_compiling(kernel_name: str) -> None:
    distributed.get_worker().log_event(_COMPILE_TOPIC, kernel_name)
