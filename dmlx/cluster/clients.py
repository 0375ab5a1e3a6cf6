"""Starting a local cluster, or joining a running one."""

import logging
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import dask
import distributed
from dask.utils import parse_bytes

from dmlx import jit
from dmlx.cluster.shielding import shielded
from dmlx.cluster.sizing import LocalSize, local_size
from dmlx.engine.caching import spill_folder
from dmlx.engine.checks import check_scheduler, check_workers
from dmlx.engine.connection import ask, connected, page_link
from dmlx.errors import RunError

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
