"""Starting this machine's worker processes quickly.

A new Python process spends over a second on imports. On Linux, a *fork server* makes them once, while the command is
still making its own, and each worker is then a fork of it. This module must be quick to import, so it leaves out
`distributed`.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from typing import Any, TypeVar

import dask.config

T = TypeVar("T", bound=Any)

_METHOD = "distributed.worker.multiprocessing-method"
_ENVIRONMENT = "distributed.nanny.pre-spawn-environ"

# The variables of a worker's process, which libraries read as they are imported. None leaves one unset.
WORKER_VARIABLES = {
    # The nanny's default returns freed memory to the system at once, which makes allocating NumPy code far slower.
    "MALLOC_TRIM_THRESHOLD_": None,
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # with one allocator, what Arrow has freed serves NumPy
}
_NANNY_VARIABLES = {"OMP_NUM_THREADS": 1, "MKL_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1, "PYTHONHASHSEED": 6640}


def worker_settings() -> dict[str, Any]:
    """Return the Dask settings that give `WORKER_VARIABLES` to workers that are not forked."""
    return {f"{_ENVIRONMENT}.{name}": value for name, value in WORKER_VARIABLES.items()}


@contextmanager
def forking_workers(preload: str) -> Iterator[None]:
    """Start a process that imports the module `preload`, and fork from it the workers that the block starts.

    Where that is not safe or not possible, workers start as new processes, as they do outside the block.
    """
    server: Any = forkserver._forkserver
    if sys.platform != "linux" or server._forkserver_pid is not None:
        yield
        return
    usual_preload = server._preload_modules
    try:
        with suppress(OSError):  # such as a temporary folder whose path is too long for a socket
            uninterrupted(lambda: _start_fork_server(preload))
        # Without a default, the end of the block would delete all the settings that `distributed` has added since.
        dask.config.update_defaults({"distributed": {"worker": {"multiprocessing-method": "spawn"}}})
        with dask.config.set({} if server._forkserver_pid is None else {_METHOD: "forkserver"}):
            yield
    finally:
        forkserver.set_forkserver_preload(usual_preload)
        if server._forkserver_pid is not None:
            os.kill(server._forkserver_pid, signal.SIGKILL)  # or an early error would wait for its imports
            with suppress(OSError):
                server._stop()


def _start_fork_server(preload: str) -> None:
    configured = _NANNY_VARIABLES | dask.config.get(_ENVIRONMENT, {}) | WORKER_VARIABLES
    variables = {name: os.environ.get(name, str(value)) for name, value in configured.items() if value is not None}
    # The server would otherwise import from the working folder first, and might find other code than this process.
    variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    forkserver.set_forkserver_preload([preload])
    with _variables_set(variables):
        forkserver.ensure_running()


@contextmanager
def _variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class BackgroundProcesses:
    """Processes whose work only saves time, so that they may be ended at any moment. They start as workers do."""

    def __init__(self) -> None:
        self._context: Any = multiprocessing.get_context(dask.config.get(_METHOD, "spawn"))
        self._starter = ThreadPoolExecutor(1, initializer=_block_terminal_signals)
        self._processes: list[multiprocessing.Process] = []

    def start(self, function: Callable[..., None], *args: Any) -> None:
        """Call ``function(*args)`` in a new process, if one can be started. This does not wait."""
        with suppress(RuntimeError):  # they have already been closed
            self._starter.submit(self._start, function, args)

    def _start(self, function: Callable[..., None], args: Sequence[Any]) -> None:
        process = self._context.Process(target=_call_while_parent_lives, args=(function, args), daemon=True)
        process.start()
        self._processes.append(process)

    def close(self) -> None:
        """End the processes."""
        self._starter.shutdown(cancel_futures=True)
        for process in self._processes:
            process.kill()
            process.join()


def _call_while_parent_lives(function: Callable[..., None], args: Sequence[Any]) -> None:
    """Call `function`, but end this process with its parent, which may be killed before it can close anything."""
    parent: Any = multiprocessing.parent_process()

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    function(*args)


@contextmanager
def shielded(start: Callable[[], T]) -> Iterator[T]:
    """Yield ``start()``, and then call its ``close``. Ctrl-C waits for either call, so no process is left behind."""
    with ExitStack() as closers:

        def start_and_register() -> T:
            resource = start()
            closers.callback(uninterrupted, resource.close)
            return resource

        yield uninterrupted(start_and_register)


def uninterrupted(function: Callable[[], T]) -> T:
    """Call `function` in another thread and wait for it. Python raises KeyboardInterrupt in the main one only."""
    with ThreadPoolExecutor(1, initializer=_block_terminal_signals) as pool:
        return pool.submit(function).result()


def _block_terminal_signals() -> None:
    """Keep Ctrl-C and SIGHUP from the workers that this thread starts, which inherit its signal mask.

    A terminal signals all its processes, but only the command should act on that, by closing the workers.
    """
    if hasattr(signal, "pthread_sigmask"):
        terminal_signals = {signal.SIGINT, signal.SIGHUP}
        signal.pthread_sigmask(signal.SIG_BLOCK, terminal_signals)
        resource_tracker.ensure_running()  # starting this process unblocks SIGINT, so it must not happen later
        signal.pthread_sigmask(signal.SIG_BLOCK, terminal_signals)
