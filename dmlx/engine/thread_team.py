"""Sharing the work of one call with this process's idle threads.

A pass over several partitions already uses every core. This is for work that does not divide by rows, such as the
columns of a short and wide table. The caller takes jobs itself and never waits for a thread that has not started, so
it is safe inside a task, and costs little when the other threads are busy.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dask.system import CPU_COUNT

from dmlx.engine.backends import cores, in_this_process, inline, shares_memory, thread_pool
from dmlx.engine.process import single_threaded_blas
from dmlx.engine.thresholds import tuning

T = TypeVar("T")


class ThreadTeam(NamedTuple):
    """The threads that one call may use. Get it from `thread_team` in the driver, and hand it to the tasks."""

    size: int = 1

    def n_jobs_for(self, seconds: float) -> int:
        """Return into how many jobs to divide work that takes one thread about `seconds`."""
        if self.size == 1:
            return 1
        return max(1, int(min(2 * self.size, seconds / tuning.min_thread_job_seconds)))

    def run(self, jobs: Sequence[Callable[[], Any]]) -> None:
        """Call each job once, in any order. The jobs should spend their time in kernels."""
        if self.size == 1 or len(jobs) == 1:
            for job in jobs:
                job()
            return
        waiting = deque(jobs)
        helpers = [thread_pool(self.size).submit(_take_jobs, waiting) for _ in range(min(self.size, len(jobs)) - 1)]
        try:
            _take_jobs(waiting)
        finally:
            waiting.clear()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


def _take_jobs(waiting: deque[Callable[[], Any]]) -> None:
    while True:
        try:
            job = waiting.popleft()
        except IndexError:
            return
        try:
            job()
        except BaseException:
            waiting.clear()
            raise


def thread_team(in_driver: bool = False) -> ThreadTeam:
    """Return the threads of the local scheduler. On a cluster, whose workers' threads are for tasks, it is one.

    Work that is done `in_driver`, while a cluster's workers wait for it, gets the driver's own cores.
    """
    if shares_memory():
        return ThreadTeam(cores())
    return ThreadTeam(CPU_COUNT if in_driver else 1)


def map_on_threads(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Return `function` of each item, computed by this process's threads with no graph. Each call runs `inline`."""
    results: list[Any] = [None] * len(items)

    def call(position: int) -> None:
        with single_threaded_blas(), inline():
            results[position] = function(items[position])

    with in_this_process(), single_threaded_blas():
        ThreadTeam(cores()).run([partial(call, position) for position in range(len(items))])
    return results
