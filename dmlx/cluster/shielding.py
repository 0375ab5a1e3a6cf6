"""Starting and closing a local cluster so that Ctrl-C neither leaves it half done nor reaches its workers."""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any, TypeVar

T = TypeVar("T", bound=Any)


@contextmanager
def shielded(start: Callable[[], T]) -> Iterator[T]:
    """Give ``start()`` to the block, and then call its ``close``. An interruption waits for either call to end."""
    with ExitStack() as closers:

        def start_and_register() -> T:
            resource = start()
            closers.callback(_uninterrupted, resource.close)
            return resource

        yield _uninterrupted(start_and_register)


def _uninterrupted(function: Callable[[], T]) -> T:
    """Python raises KeyboardInterrupt in the main thread only, and leaving the pool waits for its thread."""
    with ThreadPoolExecutor(1, initializer=_block_terminal_signals) as pool:
        return pool.submit(function).result()


def _block_terminal_signals() -> None:
    """A terminal signals all its processes, but only the command should act on that, by closing the workers.

    Threads and processes inherit the mask of the thread that starts them, so workers have it from their first moment.
    """
    if hasattr(signal, "pthread_sigmask"):
        terminal_signals = {signal.SIGINT, signal.SIGHUP}
        signal.pthread_sigmask(signal.SIG_BLOCK, terminal_signals)
        resource_tracker.ensure_running()  # starting this process unblocks SIGINT, so it must not happen later
        signal.pthread_sigmask(signal.SIG_BLOCK, terminal_signals)
