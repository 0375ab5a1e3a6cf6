"""What the workers of dmlx's own local cluster run as they start. Others may: ``dask worker --preload`` this module."""

import ctypes
import signal
import sys
from typing import Any

from tornado.ioloop import PeriodicCallback

_IDLE_BYTES = 350e6  # of Python and the libraries
_LEAST_TARGET = 0.1
_TRIM_ABOVE = 0.65  # of the limit: just below where Dask spills for the process's size
_TRIM_MILLISECONDS = 100
_PAUSE_MILLISECONDS = 1000
_PAUSE_MARGIN = 0.05  # of the limit


def dask_setup(worker: Any) -> None:
    if worker.nanny:
        # Ctrl-C reaches every process in the terminal. Whatever started the worker should act on it, and close it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if limit := worker.memory_manager.memory_limit:
        _spill_in_time(worker, limit)
        _return_freed_memory(worker, limit)
        _end_futile_pauses(worker, limit)


def _spill_in_time(worker: Any, limit: int) -> None:
    """Dask's target counts results alone, so a small worker would reach it only as its nanny ends it."""
    if target := worker.memory_manager.memory_target_fraction:
        worker.data.n = int(max(target * limit - _IDLE_BYTES, min(target, _LEAST_TARGET) * limit))


def _return_freed_memory(worker: Any, limit: int) -> None:
    """glibc keeps what is freed, which is quick. But near the limit, that could pause the worker for good."""
    if sys.platform != "linux" or not (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        return

    def trim_if_tight() -> None:
        if worker.monitor.get_process_memory() > _TRIM_ABOVE * limit:
            trim(ctypes.c_size_t(0))

    worker.periodic_callbacks["dmlx-trim"] = PeriodicCallback(trim_if_tight, _TRIM_MILLISECONDS)


def _end_futile_pauses(worker: Any, limit: int) -> None:
    """Resume a paused worker that runs nothing and has spilled everything, since waiting would free no memory.

    What fills it is then code, mostly from compiling kernels. If it outgrows its limit, its nanny starts a fresh one,
    which loads those kernels from the cache.
    """
    manager = worker.memory_manager
    if not (usual_fraction := manager.memory_pause_fraction):
        return

    def adjust_threshold() -> None:
        used_fraction = worker.monitor.get_process_memory() / limit
        is_idle = not worker.state.executing and not getattr(worker.data, "fast", worker.data)
        if used_fraction < usual_fraction:
            manager.memory_pause_fraction = usual_fraction
        elif is_idle and used_fraction > manager.memory_pause_fraction:
            manager.memory_pause_fraction = used_fraction + _PAUSE_MARGIN

    worker.periodic_callbacks["dmlx-resume"] = PeriodicCallback(adjust_threshold, _PAUSE_MILLISECONDS)
