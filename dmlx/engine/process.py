"""Keeping the engine usable in a forked child, which inherits its parent's locks and pools but none of its threads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import psutil
from threadpoolctl import ThreadpoolController

from dmlx.engine import _dask_compat

Lock = TypeVar("Lock", bound=Any)


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every child that this process forks. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def fork_safe(lock: Lock) -> Lock:
    """Return `lock`, which will start out free in a forked child, whichever thread holds it in the parent."""
    after_fork(lambda: lock._at_fork_reinit())  # as the standard library does for its own locks
    return lock


for _dask_lock in _dask_compat.global_locks():
    fork_safe(_dask_lock)


_lock = fork_safe(threading.Lock())
_limits: list[Any] = []


@cache
def _pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy brings a BLAS of its own, and only loaded libraries can be limited.

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """OpenBLAS has one limit for the process, so the first thread in sets it and the last one out lifts it."""
    with _lock:
        if _limits:
            _limits.append(_limits[0])
        else:
            _limits.append(_pools().limit(limits=1))
            _give_up_control()
    try:
        has_own_limit = any(pool.num_threads != 1 for pool in _pools().lib_controllers)  # as MKL has for each thread
        with _pools().limit(limits=1) if has_own_limit else nullcontext():
            yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()
                _give_up_control()


def _give_up_control() -> None:
    """Once a thread has set a limit, threadpoolctl ignores all others until that one leaves a ``with`` block."""
    with _pools().limit(limits=None):
        pass


def available_memory() -> int:
    """Bytes free on the machine, or within the container's limit if that is less."""
    return min(psutil.virtual_memory().available, _memory_limit() - psutil.Process().memory_info().rss)


_memory_limit = cache(_dask_compat.process_memory_limit)
