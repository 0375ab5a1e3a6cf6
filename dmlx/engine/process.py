"""What the engine must manage for the whole process: its locks across a fork, its BLAS threads and its free memory.

A forked child inherits its parent's locks and pools but none of its threads, so they are reset in the child.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any, TypeVar

import psutil
from threadpoolctl import ThreadpoolController

from dmlx.engine import _dask_compat

Lock = TypeVar("Lock", bound=Any)
_MEMORY_REFRESH_SECONDS = 0.01
_memory_limit = cache(_dask_compat.process_memory_limit)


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


_blas_lock = fork_safe(threading.Lock())
_this_thread = threading.local()
_blas_limits: list[Any] = []  # the same limit, once for each thread that is inside `single_threaded_blas`


@cache
def _blas_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy brings a BLAS of its own, and only loaded libraries can be limited.

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread while the block runs, since a threaded BLAS sums in an order that depends on the count.

    OpenBLAS has one limit for the whole process, so the first thread to enter sets it and the last to leave lifts it.
    """
    if getattr(_this_thread, "has_limited_blas", False):  # asking the libraries takes as long as a small task
        yield
        return
    with _blas_lock:
        if _blas_limits:
            _blas_limits.append(_blas_limits[0])
        else:
            _blas_limits.append(_blas_pools().limit(limits=1))
            _let_other_threads_set_limits()
    try:
        # MKL has a limit for each thread, so this one may still need its own.
        is_threaded = any(pool.num_threads != 1 for pool in _blas_pools().lib_controllers)
        with _blas_pools().limit(limits=1) if is_threaded else nullcontext():
            _this_thread.has_limited_blas = True
            yield
    finally:
        _this_thread.has_limited_blas = False
        with _blas_lock:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()
                _let_other_threads_set_limits()


def _let_other_threads_set_limits() -> None:
    """Once a thread has set a limit, threadpoolctl ignores all others until that one leaves a ``with`` block."""
    with _blas_pools().limit(limits=None):
        pass


def available_memory() -> int:
    """Return the bytes that are free on the machine, or within the container's limit if that is less."""
    return _available_memory(time.monotonic() // _MEMORY_REFRESH_SECONDS)


@lru_cache(maxsize=1)
def _available_memory(period: float) -> int:
    """Ask the system once in each `period`, since that takes as long as a pass over a small table."""
    return min(psutil.virtual_memory().available, _memory_limit() - psutil.Process().memory_info().rss)
