"""Which of Dask's schedulers the calling thread can wait for without hanging.

A task must not wait for the pool or cluster that runs it: once every thread waits, nothing is left to do the work.
A forked child must not wait for its parent's client or pool, whose threads it does not have.
"""

import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import dask
import dask.multiprocessing
import dask.threaded
from dask.base import get_scheduler

from dmlx.engine import context
from dmlx.engine.forks import after_fork

_forked = threading.Event()
after_fork(_forked.set)


def occupied_worker() -> Any:
    """Return the distributed worker whose task is calling, or None.

    A task that has given up its place on the worker, as ``distributed.worker_client`` does, occupies no worker.
    """
    from distributed import get_worker
    from distributed.threadpoolexecutor import thread_state

    has_seceded = not getattr(thread_state, "proceed", True)
    if has_seceded or context.is_concurrent.get():
        return None
    try:
        return get_worker()
    except ValueError:
        return None


def usable_scheduler() -> Callable[..., Any]:
    """Return the ``get`` function of Dask's current scheduler, or that of threads if waiting for it could hang."""
    get = get_scheduler() or dask.threaded.get
    if (client := client_of(get)) is not None:
        return dask.threaded.get if _is_inherited(client) or _is_workers_own(client) else get
    is_pool = get is dask.multiprocessing.get or isinstance(dask.config.get("scheduler", None), Executor)
    return dask.threaded.get if is_pool and _may_be_in_pool() else get


def client_of(get: Callable[..., Any]) -> Any:
    """Return the distributed client that `get` is a method of, or None."""
    from distributed import Client

    owner = getattr(get, "__self__", None)
    return owner if isinstance(owner, Client) else None


def _is_inherited(client: Any) -> bool:
    """Whether the thread that runs the client's event loop stayed behind in a parent process."""
    _, runner = client._loop_runner._all_loops.get(client.loop, (0, None))
    loop_thread = runner and runner._loop_thread
    return loop_thread is not None and not loop_thread._thread.is_alive()


def _is_workers_own(client: Any) -> bool:
    """Whether a thread that some task started has come upon the client that the worker keeps for its tasks."""
    from distributed.threadpoolexecutor import thread_state

    is_task_thread = hasattr(thread_state, "proceed") or context.is_concurrent.get()
    return client.id.startswith("Client-worker-") and not is_task_thread


def _may_be_in_pool() -> bool:
    if _forked.is_set() or multiprocessing.parent_process() is not None:
        return True
    return threading.current_thread() is not threading.main_thread() and not context.is_concurrent.get()
