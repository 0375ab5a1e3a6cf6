"""Computing nodes: on the current Dask client, on Dask's configured scheduler, or inline within one task."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import dask
import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import DataNode

from dmlx.engine import context, dry_run
from dmlx.engine.forks import after_fork
from dmlx.engine.graph import ForeignNode, Node, stage_name, to_tasks
from dmlx.engine.memory import available_memory
from dmlx.engine.parcel import unwrap
from dmlx.engine.schedulers import client_of, occupied_worker, usable_scheduler

_HERE = "this process"


class Backend(Protocol):
    def cores(self) -> int: ...
    def memory_limits(self) -> list[int]: ...
    def compute(self, nodes: Sequence[Node], report: Callable[[int], None]) -> list[Any]: ...
    def persist(self, nodes: Sequence[Node]) -> None: ...


class LocalBackend:
    """One of Dask's single-machine schedulers. Persisted results stay in this process."""

    def __init__(self, get: Callable[..., Any]) -> None:
        self.get = get

    def cores(self) -> int:
        available = 1 if self.get is dask.get else dask.config.get("num_workers", None) or CPU_COUNT
        n_jobs = context.n_jobs.get() or available
        return min(available, n_jobs) if n_jobs > 0 else max(1, available + 1 + n_jobs)

    def memory_limits(self) -> list[int]:
        return [available_memory()]

    def compute(self, nodes: Sequence[Node], report: Callable[[int], None]) -> list[Any]:
        keys = [node.key for node in nodes]
        waiting, signals = set(keys), context.stop_signals.get()

        def after_task(key: Any, *_: Any) -> None:
            context.raise_if_stopped(signals)
            if key in waiting:
                waiting.remove(key)
                report(len(keys) - len(waiting))

        tasks = to_tasks(nodes, _held_here, lambda key: key)
        # Fits that run side by side share one pool, so that together they use each core once.
        pool = {"pool": _thread_pool(self.cores())} if self.get is dask.threaded.get else {}
        return list(self.get(tasks, keys, callbacks=[(None, None, None, after_task, None)], **pool))

    def persist(self, nodes: Sequence[Node]) -> None:
        for node, value in zip(nodes, self.compute(nodes, lambda done: None), strict=True):
            node.held[_HERE] = value


class TaskBackend(LocalBackend):
    """The thread of a user's own task on a distributed worker. The work stays in it, within the worker's memory."""

    def __init__(self, worker: Any) -> None:
        super().__init__(dask.get)
        self._memory_limit = worker.memory_manager.memory_limit

    def memory_limits(self) -> list[int]:
        return [self._memory_limit or available_memory()]

    def compute(self, nodes: Sequence[Node], report: Callable[[int], None]) -> list[Any]:
        if not _reads_dask_collection(nodes):
            return super().compute(nodes, report)
        from distributed import worker_client

        from dmlx.engine.cluster import ClusterBackend

        # A Dask DataFrame's partitions may exist only on the cluster. The task gives up its place while it waits.
        with worker_client() as client:
            return ClusterBackend(client).compute(nodes, report)


def _reads_dask_collection(nodes: Sequence[Node]) -> bool:
    partitions = []

    def known(node: Node) -> Any:
        if isinstance(node, ForeignNode):
            partitions.append(node)
        return _held_here(node)

    to_tasks(nodes, known, lambda key: key)
    return bool(partitions)


def _held_here(node: Node) -> DataNode | None:
    return DataNode(node.key, node.held[_HERE]) if _HERE in node.held else None


@cache
def _thread_pool(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, thread_name_prefix="dmlx")


after_fork(_thread_pool.cache_clear)


def current_backend() -> Backend:
    where = context.backend.get()
    if where == "inline":
        return LocalBackend(dask.get)
    if (worker := occupied_worker()) is not None:
        return TaskBackend(worker)
    get = usable_scheduler()
    if (client := client_of(get)) is None:
        return LocalBackend(get)
    if where == "local":
        return LocalBackend(dask.threaded.get)
    from dmlx.engine.cluster import ClusterBackend

    return ClusterBackend(client)


def is_inline() -> bool:
    """Whether the caller is inside a task, dmlx's or a user's own, and so should keep to its one thread."""
    return context.backend.get() == "inline" or occupied_worker() is not None


def compute(nodes: Sequence[Node]) -> list[Any]:
    """The nodes' results, in one round trip. A persisted node is not computed again."""
    dry_run.stop_if_training()
    context.raise_if_stopped(context.stop_signals.get())
    if not nodes:
        return []
    report = context.reporter(stage_name(nodes[-1]), len(nodes))
    report(0)
    return list(map(unwrap, current_backend().compute(nodes, report)))


def compute_one(node: Node) -> Any:
    return compute([node])[0]


def persist(nodes: Sequence[Node]) -> list[Node]:
    """Keep the nodes' results where they are made, for as long as the nodes live. On a cluster this does not wait.

    A node keeps its ancestors alive, persisted ones included.
    """
    dry_run.stop_if_training()
    if nodes:
        current_backend().persist(nodes)
    return list(nodes)


def release(nodes: Sequence[Node]) -> None:
    """Undo `persist`, for nodes that later ones would keep alive. A result that is needed again is computed again."""
    for node in nodes:
        node.held.clear()


def cores() -> int:
    """How many tasks can run at once. It may shape graphs, but never results."""
    return current_backend().cores()


def worker_memory() -> int:
    """Bytes of memory in the smallest worker."""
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
    """Compute here even if there is a cluster: for work whose inputs and outputs are all in this process."""
    return context.backend.set_to("inline" if context.backend.get() == "inline" else "local")
