"""Computing tasks, and choosing where: on the current Dask client, on Dask's local scheduler, or inline in one task.

`compute`, `persist` and `pass_directly` hand their tasks to `current_backend`. That choice also prevents deadlocks. A
task must not wait for the pool or cluster that runs it, since no thread would be left to do the work. A forked child
must not wait for its parent's client or pool, whose threads it does not have.
"""

import contextvars
import math
import multiprocessing
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from functools import cache
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import dask
import dask.multiprocessing
import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.task_spec import DataNode

from dmlx.engine import _dask_compat, context, dry_run
from dmlx.engine.graph import (
    AlignedResult,
    ForeignTask,
    Task,
    dask_graph,
    run_task,
    split_arguments,
    stage_name,
    unwrap,
)
from dmlx.engine.passes import HeldPartition, Pass, PassConnections, run_share, split_evenly
from dmlx.engine.process import after_fork, available_memory
from dmlx.engine.reduction import Subtree
from dmlx.engine.thresholds import tuning

T = TypeVar("T")

_HERE = "this process"  # the key in `Task.held` of a result that this process keeps
_THREAD_PASS_SECONDS = 1e-4
_THREAD_CALL_SECONDS = 1e-4
_MAX_UNSCHEDULED_TASKS = 3

_forked = threading.Event()
after_fork(_forked.set)


class Backend(Protocol):
    """A place where tasks run. `report` is called with the number of tasks that have finished."""

    is_elastic: bool  # whether its number of cores can change

    def cores(self) -> int:
        """Return how many tasks can run at once."""

    def request_cores(self, loop: str, n_cores: int) -> None:
        """Tell an adaptive cluster how many cores a loop could use. With 0, the loop has ended."""

    def memory_limits(self) -> list[int]:
        """Return the bytes of memory of each worker."""

    def compute(self, tasks: Sequence[Task], report: Callable[[int], None]) -> list[Any]:
        """Return the tasks' results, still wrapped as `AlignedResult`."""

    def persist(self, tasks: Sequence[Task], report: Callable[[int], None], in_order: bool) -> None:
        """Compute the tasks, and keep each result, or a future of it, in `Task.held`."""

    def pass_directly(self, step: Pass, partitions: Sequence[Any], kept: PassConnections) -> list[Subtree] | None:
        """Return the merged results of a pass without using a scheduler, or None if that is not possible."""

    def pass_overhead(self, n_partitions: int) -> float:
        """Return the seconds that spreading a pass over `n_partitions` adds to it."""


class LocalBackend:
    """One of Dask's single-machine schedulers. Persisted results stay in this process."""

    is_elastic = False

    def __init__(self, get: Callable[..., Any]) -> None:
        self.get = get

    def cores(self) -> int:
        available = 1 if self.get is dask.get else dask.config.get("num_workers", None) or CPU_COUNT
        n_jobs = context.n_jobs.get() or available
        return min(available, n_jobs) if n_jobs > 0 else max(1, available + 1 + n_jobs)

    def request_cores(self, loop: str, n_cores: int) -> None:
        """Do nothing, since a machine cannot grow."""

    def memory_limits(self) -> list[int]:
        return [available_memory()]

    def compute(self, tasks: Sequence[Task], report: Callable[[int], None]) -> list[Any]:
        keys = [task.key for task in tasks]
        waiting = set(keys)
        signals = context.stop_signals.get()

        def after_task(key: Any) -> None:
            context.raise_if_stopped(signals)
            if key in waiting:
                waiting.remove(key)
                report(len(keys) - len(waiting))

        is_serial = self.get is dask.get
        calls = _few_calls_in_order(tasks) if is_serial or (context.is_short.get() and self._shares_memory) else None
        if calls is not None and (is_serial or _is_chain(calls)):
            return _call_in_order(calls, tasks, after_task)
        graph = dask_graph(tasks, _held_here, lambda key: key)
        # Concurrent fits share one pool, so that together they use each core once.
        pool = {"pool": thread_pool(self.cores())} if self.get is dask.threaded.get else {}
        return list(self.get(graph, keys, callbacks=_dask_compat.after_each_task(after_task), **pool))

    def persist(self, tasks: Sequence[Task], report: Callable[[int], None], in_order: bool) -> None:
        for task, value in zip(tasks, self.compute(tasks, report), strict=True):
            task.held[_HERE] = value

    def pass_directly(self, step: Pass, partitions: Sequence[Any], kept: PassConnections) -> list[Subtree] | None:
        if not self._shares_memory:
            return None
        n_cores = self.cores()
        held = []
        for first, produce, args in partitions:
            template, tasks = split_arguments(args)
            if not all(task.is_constant or _HERE in task.held for task in tasks):
                return None
            if len(partitions) > n_cores and all(task.is_constant for task in tasks):
                return None  # a long pass over the source, whose graph reports its progress
            inputs = [task.args[0] if task.is_constant else task.held[_HERE] for task in tasks]
            held.append(HeldPartition(first, produce, template, inputs))
        shares = split_evenly(held, n_cores)
        # The calling thread takes the first share, unless it is one of several that together would exceed the cores.
        n_own = int(self.get is dask.get or not context.is_concurrent.get())
        stop = threading.Event()
        try:
            others = [thread_pool(n_cores).submit(run_share, step, share, stop.is_set) for share in shares[n_own:]]
            partials = [run_share(step, share, stop.is_set) for share in shares[:n_own]]
            return step.merge([*partials, *(future.result() for future in others)])
        finally:
            stop.set()

    def pass_overhead(self, n_partitions: int) -> float:
        # A pool of processes would copy the rows for every pass.
        return _THREAD_PASS_SECONDS + n_partitions * _THREAD_CALL_SECONDS if self._shares_memory else math.inf

    @property
    def _shares_memory(self) -> bool:
        return self.get in (dask.get, dask.threaded.get)


class TaskBackend(LocalBackend):
    """The thread of a user's own task on a distributed worker. The work stays in it, within the worker's memory."""

    def __init__(self, worker: Any) -> None:
        super().__init__(dask.get)
        self._memory_limit = _dask_compat.WorkerMemory(worker).limit

    def memory_limits(self) -> list[int]:
        return [self._memory_limit or available_memory()]

    def compute(self, tasks: Sequence[Task], report: Callable[[int], None]) -> list[Any]:
        if not _reads_dask_collection(tasks):
            return super().compute(tasks, report)
        from distributed import worker_client

        from dmlx.engine.cluster_backend import ClusterBackend

        # A Dask DataFrame's partitions may exist only on the cluster. The task frees its thread while it waits.
        with worker_client() as client:
            return ClusterBackend(client).compute(tasks, report)


def _reads_dask_collection(tasks: Sequence[Task]) -> bool:
    partitions = []

    def known(task: Task) -> Any:
        if isinstance(task, ForeignTask):
            partitions.append(task)
        return _held_here(task)

    dask_graph(tasks, known, lambda key: key)
    return bool(partitions)


_Calls = dict[Task, tuple[tuple[Any, ...], list[Task]]]  # for each task, the result of `split_arguments`


def _few_calls_in_order(tasks: Sequence[Task]) -> _Calls | None:
    """Return the calls that compute `tasks`, each after its dependencies, or None if they need a scheduler.

    A scheduler frees results early. For a few calls that hardly matters, and it may take longer than they do.
    """
    calls: _Calls = {}
    started: _Calls = {}
    pending = list(reversed(tasks))
    while pending:
        task = pending.pop()
        if task in started:
            calls[task] = started[task]
        elif not (task.is_constant or _HERE in task.held):
            if isinstance(task, ForeignTask) or len(started) == _MAX_UNSCHEDULED_TASKS:
                return None
            started[task] = split_arguments(task.args)
            pending += [task, *started[task][1]]
    return calls


def _is_chain(calls: _Calls) -> bool:
    """Return whether each call needs the one before it, so that a second thread would have nothing to do."""
    return all(earlier in calls[later][1] for earlier, later in pairwise(calls))


def _call_in_order(calls: _Calls, tasks: Sequence[Task], after_task: Callable[[Any], None]) -> list[Any]:
    results: dict[Task, Any] = {}

    def result_of(task: Task) -> Any:
        if task in results:
            return results[task]
        return task.held[_HERE] if _HERE in task.held else AlignedResult(task.args[0])

    for task, (template, dependencies) in calls.items():
        assert task.function is not None
        results[task] = run_task(task.function, template, *map(result_of, dependencies))
        after_task(task.key)
    return list(map(result_of, tasks))


def _held_here(task: Task) -> DataNode | None:
    return DataNode(task.key, task.held[_HERE]) if _HERE in task.held else None


@cache
def thread_pool(n_threads: int) -> ThreadPoolExecutor:
    """Return this process's pool of so many threads, which all fits share."""
    return ThreadPoolExecutor(n_threads, thread_name_prefix="dmlx")


after_fork(thread_pool.cache_clear)


def current_backend() -> Backend:
    """Return the backend that the calling thread should compute on."""
    where = context.backend.get()
    if where == "inline":
        return LocalBackend(dask.get)
    if (settled := context.settled_backend.get()) is not None:
        return settled
    if (worker := _occupied_worker()) is not None:
        return TaskBackend(worker)
    get = _usable_scheduler()
    if (client := _client_of(get)) is None:
        return LocalBackend(get)
    if where == "local":
        return LocalBackend(dask.threaded.get)
    from dmlx.engine.cluster_backend import ClusterBackend

    return ClusterBackend(client)


def is_inline() -> bool:
    """Return whether the caller is inside a task, dmlx's or a user's, and so should keep to its one thread."""
    return context.backend.get() == "inline" or _occupied_worker() is not None


def compute(tasks: Sequence[Task]) -> list[Any]:
    """Return the tasks' results, in one round trip to the scheduler. A persisted task is not computed again."""
    dry_run.stop_if_training()
    context.raise_if_stopped(context.stop_signals.get())
    if not tasks:
        return []
    report = context.reporter(stage_name(tasks[-1]), len(tasks))
    report(0)
    return list(map(unwrap, current_backend().compute(tasks, report)))


def compute_one(task: Task) -> Any:
    """Return the result of one task."""
    return compute([task])[0]


def pass_directly(step: Pass, partitions: Sequence[Any], kept: PassConnections) -> list[Subtree] | None:
    """Make a pass beside the partitions' persisted inputs, without a scheduler, and return its merged results.

    None means that this is not possible, or that a worker failed. The caller should then compute the pass as a graph.
    """
    dry_run.stop_if_training()
    context.raise_if_stopped(context.stop_signals.get())
    return current_backend().pass_directly(step, partitions, kept) if tuning.direct_calls else None


def persist(tasks: Sequence[Task], reports: bool = False, in_order: bool = False) -> list[Task]:
    """Keep the tasks' results where they are made, for as long as the tasks live. On a cluster this does not wait.

    A task keeps its ancestors alive, persisted ones included. With `reports`, a process that does wait shows progress.
    With `in_order`, the tasks are the partitions of a table, and each worker gets a consecutive range of them.
    """
    dry_run.stop_if_training()
    if tasks:
        report = context.reporter(stage_name(tasks[-1]), len(tasks))
        current_backend().persist(tasks, report if reports else lambda done: None, in_order)
    return list(tasks)


def release(tasks: Sequence[Task]) -> None:
    """Undo `persist`, for tasks that later ones would keep alive. A result that is needed again is computed again."""
    for task in tasks:
        task.held.clear()


def constants_if_here(args: Sequence[Any]) -> list[Any] | None:
    """Return the broadcast values among `args`, or None if a task among them has no result in this process."""
    tasks = split_arguments(tuple(args))[1]
    if not all(task.is_constant or _HERE in task.held for task in tasks):
        return None
    return [task.args[0] for task in tasks if task.is_constant]


def cores() -> int:
    """Return how many tasks can run at once. This number may shape a graph, but never a result."""
    return current_backend().cores()


def shares_memory() -> bool:
    """Return whether all tasks run in this process, so that a task can use any result without a copy."""
    backend = current_backend()
    return isinstance(backend, LocalBackend) and backend._shares_memory


def worker_memory() -> int:
    """Return the bytes of memory of the smallest worker."""
    return min(current_backend().memory_limits())


def inline() -> AbstractContextManager[None]:
    """Compute in the calling thread, as happens inside a task."""
    return context.backend.set_to("inline")


def limited_threads(n_jobs: int | None) -> AbstractContextManager[None]:
    """Use at most `n_jobs` of this process's threads. As in scikit-learn, -1 means all and -2 all but one.

    None keeps the present limit. A cluster's workers are not affected.
    """
    return context.n_jobs.set_to(context.n_jobs.get() if n_jobs is None else int(n_jobs))


def in_this_process() -> AbstractContextManager[None]:
    """Compute here even if there is a cluster. This suits work whose inputs and outputs are all in this process."""
    return context.backend.set_to("inline" if context.backend.get() == "inline" else "local")


def _has_distributed() -> bool:
    """Return whether `distributed` has been imported. That is slow, and without it there is no client or worker."""
    return "distributed" in sys.modules


def _occupied_worker() -> Any:
    """Return the distributed worker whose task is calling, or None.

    A task that has left the worker's thread pool, as ``distributed.worker_client`` does, occupies no worker.
    """
    if not _has_distributed():
        return None
    from distributed import get_worker

    if _dask_compat.has_seceded() or context.is_concurrent.get():
        return None
    try:
        return get_worker()
    except ValueError:
        return None


def _usable_scheduler() -> Callable[..., Any]:
    """Return the ``get`` function of Dask's current scheduler, or that of threads if waiting for it could hang."""
    if not _has_distributed() and dask.config.get("scheduler", None) is None:
        return dask.threaded.get  # Dask would import `distributed` to look for a client
    get = get_scheduler() or dask.threaded.get
    if (client := _client_of(get)) is not None:
        return dask.threaded.get if _dask_compat.is_inherited_client(client) or _is_borrowed(client) else get
    is_pool = get is dask.multiprocessing.get or isinstance(dask.config.get("scheduler", None), Executor)
    return dask.threaded.get if is_pool and _may_be_in_pool() else get


def _client_of(get: Callable[..., Any]) -> Any:
    """Return the distributed client that `get` is a method of, or None."""
    if not _has_distributed():
        return None
    from distributed import Client

    owner = getattr(get, "__self__", None)
    return owner if isinstance(owner, Client) else None


def _is_borrowed(client: Any) -> bool:
    """Return whether a thread that a task started has come upon the client that the worker keeps for its tasks."""
    is_task_thread = _dask_compat.is_task_thread() or context.is_concurrent.get()
    return _dask_compat.is_worker_client(client) and not is_task_thread


def _may_be_in_pool() -> bool:
    """Return whether the caller could be a process or a thread of the pool that Dask is set to use."""
    if _forked.is_set() or multiprocessing.parent_process() is not None:
        return True
    return threading.current_thread() is not threading.main_thread() and not context.is_concurrent.get()


def run_concurrently(jobs: Sequence[Callable[[], T]], at_once: int = 8) -> list[T]:
    """Call up to `at_once` jobs at a time, such as the fits of several folds, and return their results in order.

    A fit is ordinary blocking code that calls `compute`. Each job gets a thread, so that their waits overlap. The
    threads do no heavy work, which is in the tasks. The first failure, or Ctrl-C, stops the others at their next task.
    """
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
