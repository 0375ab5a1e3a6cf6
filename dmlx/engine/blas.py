"""Dask owns the threads, and a threaded BLAS sums in an order that depends on their number."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from dmlx.engine.forks import fork_safe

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
