"""Independent fits side by side.

A fit is ordinary blocking code that calls `compute`. Several of them overlap their waits by each driving its graphs
from a thread of its own. The threads do no heavy work: that is in the tasks.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from dmlx.engine import context, dry_run
from dmlx.engine.execution import is_inline

T = TypeVar("T")
_AT_ONCE = 8


def run_concurrently(jobs: Sequence[Callable[[], T]], at_once: int = _AT_ONCE) -> list[T]:
    """The jobs' results, in order. The first failure, or Ctrl-C, stops the others at their next task."""
    if dry_run.is_on():
        return dry_run.try_each(jobs)
    if len(jobs) <= 1 or is_inline():
        return [job() for job in jobs]
    stop = threading.Event()
    with (
        context.stop_signals.set_to((*context.stop_signals.get(), stop)),
        context.is_concurrent.set_to(True),
        ThreadPoolExecutor(at_once, thread_name_prefix="dmlx-driver") as pool,
    ):
        futures = [pool.submit(contextvars.copy_context().run, job) for job in jobs]
        try:
            for future in as_completed(futures):
                future.result()
        except BaseException:
            stop.set()
            pool.shutdown(cancel_futures=True)
            raise
    return [future.result() for future in futures]
