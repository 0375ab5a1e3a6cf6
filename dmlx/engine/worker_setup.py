"""A preload module that helps a worker with little memory to keep running.

The workers of dmlx's local cluster load it. Others can too: ``dask worker --preload dmlx.engine.worker_setup``.
"""

import ctypes
import signal
import sys
from typing import Any

from dmlx.engine._dask_compat import WorkerMemory, add_periodic_callback

_IDLE_BYTES = 350e6  # what Python and the libraries take
_TRIM_MILLISECONDS = 100
_PAUSE_MILLISECONDS = 1000

# Shares of the worker's memory limit
_MIN_TARGET = 0.1
_TRIM_ABOVE = 0.65  # just below where Dask starts to spill because of the process's size
_PAUSE_MARGIN = 0.05


def dask_setup(worker: Any) -> None:
    """Set up a worker as it starts. Dask calls this function of every preload module."""
    if worker.nanny:
        # Ctrl-C reaches every process in the terminal. Whatever started the worker should act on it, and close it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    memory = WorkerMemory(worker)
    if memory.limit:
        _spill_earlier(memory, memory.limit)
        _return_freed_memory(worker, memory, memory.limit)
        _resume_when_idle(worker, memory, memory.limit)


def _spill_earlier(memory: WorkerMemory, limit: int) -> None:
    """Count the libraries towards Dask's target. Without them, a small worker is killed before it starts to spill."""
    if target := memory.target_fraction:
        memory.spill_above(int(max(target * limit - _IDLE_BYTES, min(target, _MIN_TARGET) * limit)))


def _return_freed_memory(worker: Any, memory: WorkerMemory, limit: int) -> None:
    """Give freed memory back to the system near the limit. glibc keeps it, which could pause the worker for good."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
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
