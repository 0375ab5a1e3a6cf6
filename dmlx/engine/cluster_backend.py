"""The backend that computes on a distributed client.

Beyond submitting graphs, it makes sure that every wait ends: with the result, or with an error that says what is wrong
with the cluster. This module imports `distributed`, which is slow, so the engine loads it only when there is a client.
"""

import math
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import count
from typing import Any
from weakref import WeakSet

import dask
import distributed
from dask.utils import parse_timedelta

from dmlx.engine import _dask_compat, context, direct_calls, placement, scheduler_plugin
from dmlx.engine.connection import ask, check_workers, raise_if_lost, while_connected
from dmlx.engine.graph import Task, dask_graph, split_arguments, stage
from dmlx.engine.passes import HeldPartition, Pass, PassConnections
from dmlx.engine.process import available_memory, fork_safe
from dmlx.engine.reduction import Subtree
from dmlx.engine.thresholds import tuning
from dmlx.errors import RunError

_LOST_INPUT_RETRIES = 3
_POLL_SECONDS = 0.2
_NO_WORKERS_TIMEOUT = "5 minutes"  # long enough for an adaptive cluster to start some
_SPAN_PREFIX = "dmlx-"
_SECONDS_PER_LEVEL = 4e-4  # of the tree of workers, in a direct pass

# Two threads that share a constant must not both send it.
_submitting = fork_safe(threading.Lock())
_graph_numbers = count(1)
_checked_clients: WeakSet[distributed.Client] = WeakSet()

# Models and in-memory tables go into graphs on purpose: scattered data would not survive a worker.
warnings.filterwarnings("ignore", message="Sending large graph", module="distributed.client")


class ClusterBackend:
    """A distributed client. Persisted results stay on the workers, and the scheduler recomputes the lost ones."""

    is_elastic = True

    def __init__(self, client: distributed.Client) -> None:
        self.client = client

    def cores(self) -> int:
        while not (threads := ask(self.client, "ncores")):
            self._wait_for_workers()
        return sum(threads.values())

    def request_cores(self, loop: str, n_cores: int) -> None:
        with while_connected(self.client):
            scheduler_plugin.request_cores(self.client, loop, n_cores)

    def memory_limits(self) -> list[int]:
        while not (workers := self._workers()):
            self._wait_for_workers()
        return [worker["memory_limit"] for worker in workers if worker["memory_limit"]] or [available_memory()]

    def _workers(self) -> list[dict[str, Any]]:
        return list(ask(self.client, "identity", n_workers=-1)["workers"].values())

    def _wait_for_workers(self) -> None:
        """Compute a trivial task, since an adaptive cluster starts a worker only when a task is waiting."""
        self.compute([stage("wait-for-workers")(int)], lambda done: None)

    def compute(self, tasks: Sequence[Task], report: Callable[[int], None]) -> list[Any]:
        with while_connected(self.client), ExitStack() as releases:
            futures = self._submit(tasks)
            # Releasing cancels what has not finished, and frees the rest without waiting for a garbage collection.
            for task, future in zip(tasks, futures, strict=True):
                if future is not self._future(task):
                    releases.callback(future.release)
            for _ in range(_LOST_INPUT_RETRIES):
                try:
                    return self._gather(futures, report)
                except KeyError as error:
                    # While Dask recovers from a lost worker, another can start a task whose input it has just dropped.
                    if [list(map(type, key)) for key in error.args if type(key) is tuple] != [[str, int]]:
                        raise
                    _dask_compat.run_on_event_loop(self.client, _dask_compat.retry(self.client, futures)).result()
            return self._gather(futures, report)

    def _gather(self, futures: list[distributed.Future], report: Callable[[int], None]) -> list[Any]:
        # Other clusters' workers may be out of the client's reach.
        is_local = isinstance(self.client.cluster, distributed.LocalCluster)
        # The gathering itself is watched, since a finished result can still be lost with the last worker.
        gather = self.client.gather(futures, direct=is_local, asynchronous=True)
        gathering = _dask_compat.run_on_event_loop(self.client, gather)
        self._wait(gathering, lambda: report(sum(future.done() for future in futures)))
        results = gathering.result()
        report(len(futures))
        return results

    def _wait(self, work: Future, on_poll: Callable[[], None]) -> None:
        """Wait for `work`. Raise if the run is stopped, the scheduler is lost, or no worker runs for too long."""
        signals = context.stop_signals.get()
        last_check = time.monotonic()
        last_active = last_check
        while not wait([work], _POLL_SECONDS).done:
            context.raise_if_stopped(signals)
            raise_if_lost(self.client)
            on_poll()
            if time.monotonic() - last_check <= tuning.cluster_check_seconds:
                continue
            last_check = time.monotonic()
            idle_seconds = last_check - last_active
            problem = self._why_idle(idle_seconds)
            if problem is None:
                last_active = last_check
            elif idle_seconds > parse_timedelta(dask.config.get("dmlx.no-workers-timeout", _NO_WORKERS_TIMEOUT)):
                raise RunError(problem)

    def _why_idle(self, seconds: float) -> str | None:
        """Return None if some worker can make progress, and otherwise the error message for a wait of `seconds`."""
        if ask(self.client, "ncores_running"):
            return None
        if not (workers := self._workers()):
            return f"The cluster has had no workers for {seconds:.0f} s. Start some, and run again."
        if any(map(_dask_compat.is_executing, workers)):
            return None
        return (
            f"Every worker has been paused for {seconds:.0f} s, for lack of memory. Give each more, see that the disk "
            f"of its spill folder is not full (such as {workers[0]['local_directory']}), and run again."
        )

    def pass_directly(self, step: Pass, partitions: Sequence[Any], kept: PassConnections) -> list[Subtree] | None:
        if time.monotonic() < kept.retry_time:
            return None
        try:
            calls = kept.idle.pop()
        except IndexError:
            calls = None
        if calls is None or calls.client is not self.client:
            calls = self._new_calls(partitions)
        if calls is None:
            return None
        try:
            with while_connected(self.client):
                subtrees = calls.run(step)
        except direct_calls.DirectPassError:
            kept.retry_time = time.monotonic() + tuning.direct_retry_seconds
            return None
        kept.idle.append(calls)
        return subtrees

    def _new_calls(self, partitions: Sequence[Any]) -> direct_calls.DirectCalls | None:
        """Wait for the partitions' inputs. Return None unless they are all persisted, and succeed."""
        held = []
        futures: list[Any] = []
        for first, produce, args in partitions:
            template, tasks = split_arguments(args)
            futures += (None if task.is_constant else self._future(task) for task in tasks)
            if not tasks or not all(future is not None for future in futures[-len(tasks) :]):
                return None
            held.append(HeldPartition(first, produce, template, [task.key for task in tasks]))
        with while_connected(self.client):
            self._wait(_dask_compat.run_on_event_loop(self.client, _dask_compat.wait_until_done(futures)), lambda: None)
        is_ready = all(future.status == "finished" for future in futures)
        return direct_calls.DirectCalls(self.client, held) if is_ready else None

    def pass_overhead(self, n_partitions: int) -> float:
        return _SECONDS_PER_LEVEL * (1 + math.log2(n_partitions))

    def persist(self, tasks: Sequence[Task], report: Callable[[int], None], in_order: bool) -> None:
        """Submit the tasks and keep their futures. This does not wait, so there is no progress to `report`."""
        with while_connected(self.client), self._placed_in_order(tasks) if in_order else nullcontext():
            for task, future in zip(tasks, self._submit(tasks), strict=True):
                task.held[self.client.id] = future

    def _placed_in_order(self, tasks: Sequence[Task]) -> AbstractContextManager[object]:
        """Prefer a worker for each task, unless it should follow its inputs, or Dask should pick the idlest worker."""
        inputs = (source for task in tasks for source in split_arguments(task.args)[1] if not source.is_constant)
        if direct_calls.is_restricted() or any(self._future(source) is not None for source in inputs):
            return nullcontext()
        threads = ask(self.client, "ncores_running")
        if not 1 < len(threads) <= sum(threads.values()) <= len(tasks):
            return nullcontext()
        preferred = {}
        for task, worker in zip(tasks, placement.deal(len(tasks), threads), strict=True):
            own_inputs = [source for source in split_arguments(task.args)[1] if not source.is_broadcast]
            preferred.update({placed.key: worker for placed in (task, *own_inputs)})
        return scheduler_plugin.preferring(self.client, preferred)

    def _submit(self, tasks: Sequence[Task]) -> list[distributed.Future]:
        """Return a future for each task. Persisted tasks, and constants that were sent before, are not sent again."""
        constants: list[Task] = []

        def known(task: Task) -> Any:
            if self._future(task) is not None:
                return ...
            if task.function is None:
                constants.append(task)
            return None

        raise_if_lost(self.client)
        if self.client not in _checked_clients:  # workers that join later are checked by each task that they get
            if ask(self.client, "ncores"):
                check_workers(self.client)
            _checked_clients.add(self.client)
        if next(_graph_numbers) % tuning.graphs_per_history_trim == 0:
            self.client.run_on_scheduler(_dask_compat.trim_span_history, _SPAN_PREFIX, tuning.max_remembered_stages)
        with _submitting, _within_spans(context.scope.get(), self.client):
            futures = {task: self._future(task) for task in tasks}
            new_tasks = [task for task, future in futures.items() if future is None]
            if new_tasks:
                graph = dask_graph(new_tasks, known, lambda key: key, for_cluster=True)
                requested = [*new_tasks, *constants]
                keys = [task.key for task in requested]
                priority = -context.jobs_ahead.get()()
                submitted = self.client.get(_dask_compat.named_at_random(graph), keys, sync=False, priority=priority)
                futures.update(zip(requested, submitted, strict=True))
                for task in constants:
                    task.held[self.client.id] = futures[task]
        return [futures[task] for task in tasks]

    def _future(self, task: Task) -> distributed.Future | None:
        future = task.held.get(self.client.id)
        return None if future is None or future.status == "cancelled" else future


def _within_spans(scope: tuple[str, ...], client: distributed.Client) -> AbstractContextManager[object]:
    """Put new tasks in the nested spans of `scope`, for the dashboard.

    `distributed.span` would open new spans for every graph, and the scheduler keeps them all. Here a client's graphs
    of one scope share their spans.
    """

    def make_ids(outer_ids: tuple) -> list[str]:
        paths = (repr((client.id, outer_ids, scope[:depth])) for depth in range(1, len(scope) + 1))
        return [f"{_SPAN_PREFIX}{uuid.uuid5(uuid.NAMESPACE_OID, path)}" for path in paths]

    return _dask_compat.annotate_spans(scope, make_ids) if scope else nullcontext()
