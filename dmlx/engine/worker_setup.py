"""Adapting a Dask worker to dmlx, so that even one with little memory keeps running.

A worker is set up when it first runs a task of dmlx or receives cached rows, so it needs no option or variable. The
module can also be preloaded, as it is on dmlx's local cluster: ``dask worker --preload dmlx.engine.worker_setup``.
"""

import ctypes
import signal
import sys
import threading
from typing import Any
from weakref import WeakSet

import pyarrow as pa

from dmlx.engine._dask_compat import WorkerMemory, add_periodic_callback, workers_in_process
from dmlx.engine.process import fork_safe

_IDLE_BYTES = 350e6  # what Python and the libraries take
_TRIM_MILLISECONDS = 100
_PAUSE_MILLISECONDS = 1000

# Shares of the worker's memory limit
_MIN_TARGET = 0.1
_TRIM_ABOVE = 0.65  # just below where Dask starts to spill because of the process's size
_MAX_PAUSE = 0.9  # a nanny kills its worker at 0.95
_PAUSE_MARGIN = 0.05

# The options of glibc's mallopt, and the values that its own adjustment would reach at most
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 2**26
_MMAP_THRESHOLD_BYTES = 2**25

_lock = fork_safe(threading.Lock())
_adapted: WeakSet[Any] = WeakSet()


def dask_setup(worker: Any) -> None:
    """Set up a worker as it starts. Dask calls this function of every preload module."""
    if worker.nanny:
        # Ctrl-C reaches every process in the terminal. Whatever started the worker should act on it, and close it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    _adapted.add(worker)
    _adapt(worker)


def set_up_workers() -> list[WorkerMemory]:
    """Return the memory of each worker in this process, after setting up those that are new. Any thread may call it."""
    workers = workers_in_process()
    with _lock:
        for worker in workers:
            if worker not in _adapted:
                _adapted.add(worker)
                worker.loop.add_callback(_adapt, worker)
    return list(map(WorkerMemory, workers))


def _adapt(worker: Any) -> None:
    """This runs on the worker's event loop."""
    if worker.nanny:
        _tune_allocators()
    memory = WorkerMemory(worker)
    if memory.limit:
        memory.delegate_spilling(_stored_rows)
        _spill_earlier(memory, memory.limit)
        _pause_later(memory, memory.limit)
        _return_freed_memory(worker, memory, memory.limit)
        _resume_when_idle(worker, memory, memory.limit)


def _stored_rows(result: Any) -> Any:
    """Return the value in a task's result if it can move itself to disk, and otherwise None.

    Dask would write such a value again each time that it is evicted, which is in every pass.
    """
    is_from_dmlx = type(result).__module__.startswith("dmlx.")
    value = getattr(result, "value", None) if is_from_dmlx else None
    return value if hasattr(type(value), "move_to_disk") else None


def _glibc_function(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def _tune_allocators() -> None:
    """Let freed memory be used again. A nanny has glibc return it at once, which makes NumPy code far slower."""
    pa.set_memory_pool(pa.system_memory_pool())  # so that what Arrow has freed serves NumPy
    if (set_option := _glibc_function("mallopt")) is not None:
        set_option(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        set_option(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)


def _spill_earlier(memory: WorkerMemory, limit: int) -> None:
    """Count the libraries towards Dask's target. Without them, a small worker is killed before it starts to spill."""
    if target := memory.target_fraction:
        memory.spill_above(int(max(target * limit - _IDLE_BYTES, min(target, _MIN_TARGET) * limit)))


def _pause_later(memory: WorkerMemory, limit: int) -> None:
    """Apply Dask's threshold to the memory beside the libraries. Otherwise one ordinary task pauses a small worker."""
    if usual := memory.pause_fraction:
        idle = _IDLE_BYTES / limit
        memory.pause_fraction = max(usual, min(idle + usual * (1 - idle), _MAX_PAUSE))


def _return_freed_memory(worker: Any, memory: WorkerMemory, limit: int) -> None:
    """Give freed memory back to the system near the limit. glibc keeps it, which could pause the worker for good."""
    trim = _glibc_function("malloc_trim")
    if trim is None:
        return

    def trim_near_limit() -> None:
        if memory.used_bytes > _TRIM_ABOVE * limit:
            trim(ctypes.c_size_t(0))

    add_periodic_callback(worker, "dmlx-trim", trim_near_limit, _TRIM_MILLISECONDS)


def _resume_when_idle(worker: Any, memory: WorkerMemory, limit: int) -> None:
    """Resume a paused worker that runs nothing and has spilled everything, since waiting would free no memory.

    What fills it is then code, mostly from compiling kernels. If it outgrows its limit, its nanny starts a fresh one,
    which loads those kernels from the cache.
    """
    usual_fraction = memory.pause_fraction
    if not usual_fraction:
        return

    def adjust_threshold() -> None:
        used_fraction = memory.used_bytes / limit
        if used_fraction < usual_fraction:
            memory.pause_fraction = usual_fraction
        elif memory.has_nothing_to_free and used_fraction > memory.pause_fraction:
            memory.pause_fraction = used_fraction + _PAUSE_MARGIN

    add_periodic_callback(worker, "dmlx-resume", adjust_threshold, _PAUSE_MILLISECONDS)
