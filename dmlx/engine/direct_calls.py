"""Calling workers directly, for the short passes of an iterative fit.

A task graph costs about 10 ms of scheduling, which is more than a level of a tree takes on a million rows. A direct
call runs the same function on the worker that holds its input, in that worker's thread pool, and the scheduler keeps no
record of it. There is no recovery here: on any failure, the caller computes the pass as a graph instead.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import distributed

from dmlx.engine import _dask_compat, context
from dmlx.engine.connection import ask, raise_if_lost
from dmlx.engine.graph import AlignedResult, Key, Task, run_task_if_same
from dmlx.engine.thresholds import tuning
from dmlx.engine.versions import installation

_HANDLER = "dmlx_call"
_BUSY_HANDLER = "dmlx_busy"
_POLL_SECONDS = 0.2
_CENSUS_SECONDS = 1.0


class _Stored(NamedTuple):
    """Stands for a result in the worker's memory."""

    key: Key


class _Call(NamedTuple):
    stored: Task  # the one persisted input
    arguments: tuple[Any, ...]  # of `run_task_if_same`


def call_workers(client: distributed.Client, tasks: Sequence[Task]) -> list[Any] | None:
    """Return the results of tasks that each have one finished, persisted input, or None if that does not succeed."""
    calls = []
    for task in tasks:
        template, dependencies = task.split_arguments()
        stored = [dependency for dependency in dependencies if not dependency.is_constant]
        if len(stored) != 1 or not _is_finished(stored[0], client):
            return None
        inputs = [source.args[0] if source.is_constant else _Stored(source.key) for source in dependencies]
        calls.append(_Call(stored[0], (installation(), task.function, template, *inputs)))
    raise_if_lost(client)
    work = _dask_compat.run_on_event_loop(client, _call_all(client, calls))
    try:
        results = _results_unless_lost(work, client, calls)
    finally:
        work.cancel()
    if results is None:
        for call in calls:
            call.stored.held.pop(_address_key(client), None)
    else:
        _report_busy_workers(client, calls)
    return results


def _is_finished(task: Task, client: distributed.Client) -> bool:
    return client.id in task.held and task.held[client.id].status == "finished"


def _address_key(client: distributed.Client) -> tuple[str, str]:
    """Return the key in `Task.held` of the address of the worker that holds a task's result."""
    return client.id, "address"


def _report_busy_workers(client: distributed.Client, calls: list[_Call]) -> None:
    """Tell the scheduler now and then which workers are being called. They have no tasks, so they look idle to it.

    The report keeps an adaptive cluster from closing them, and an empty task keeps an idle scheduler from closing.
    """
    now = time.monotonic()
    report_key = (client.id, "last report")
    addresses = []
    for call in calls:
        held = call.stored.held
        address = held.get(_address_key(client))
        if address is not None and now - held.get(report_key, -math.inf) > tuning.keep_alive_seconds:
            held[report_key] = now
            addresses.append(address)
    if addresses:
        ask(client, _BUSY_HANDLER, addresses=addresses, seconds=tuning.busy_worker_seconds)
        distributed.fire_and_forget(client.submit(_keep_alive, pure=False))


def _keep_alive() -> None:
    """Do nothing, as a task."""


def _results_unless_lost(work: Future, client: distributed.Client, calls: list[_Call]) -> list[Any] | None:
    """A call to a dead host may never return, so the scheduler is asked now and then whether it has the workers."""
    signals = context.stop_signals.get()
    last_census = time.monotonic()
    while not wait([work], _POLL_SECONDS).done:
        context.raise_if_stopped(signals)
        raise_if_lost(client)
        if time.monotonic() - last_census > _CENSUS_SECONDS:
            addresses = {call.stored.held.get(_address_key(client)) for call in calls}
            if not addresses <= ask(client, "ncores").keys():
                return None
            _report_busy_workers(client, calls)
            last_census = time.monotonic()
    return None if work.cancelled() or work.exception() or None in work.result() else work.result()


async def _call_all(client: distributed.Client, calls: list[_Call]) -> list[Any]:
    address_key = _address_key(client)
    if unplaced := [call.stored for call in calls if address_key not in call.stored.held]:
        await client.run_on_scheduler(_add_scheduler_handlers)  # first, so that a known address implies them
        holders = await _dask_compat.call_scheduler(client, "who_has", keys=[task.key for task in unplaced])
        for task in unplaced:
            task.held[address_key] = min(holders[task.key])
        await client.run(_add_worker_handler, workers=list({task.held[address_key] for task in unplaced}))
    messages = [
        (call.stored.held[address_key], _dask_compat.as_payload(AlignedResult(call.arguments))) for call in calls
    ]
    # Only the workers of a local cluster are sure to be within the client's reach.
    if isinstance(client.cluster, distributed.LocalCluster) or client.direct_to_workers:
        return await _send(client, messages)
    return await _dask_compat.call_scheduler(client, _HANDLER, messages=messages)


async def _send(caller: distributed.Client | distributed.Scheduler, messages: Sequence[tuple[str, Any]]) -> list[Any]:
    calls = (_dask_compat.call_worker(caller, address, _HANDLER, call=call) for address, call in messages)
    return await asyncio.gather(*calls)


class _BusyWorkers(distributed.SchedulerPlugin):
    """Keeps an adaptive cluster from closing the workers that are being called."""

    def __init__(self) -> None:
        self._busy_until: dict[str, float] = {}

    def add(self, addresses: Sequence[str], seconds: float) -> None:
        self._busy_until.update(dict.fromkeys(addresses, time.monotonic() + seconds))

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **details: Any) -> None:
        self._busy_until.pop(worker, None)

    def valid_workers_downscaling(self, scheduler: distributed.Scheduler, workers: list[Any]) -> list[Any]:
        now = time.monotonic()
        return [worker for worker in workers if self._busy_until.get(worker.address, now) <= now]


def _add_scheduler_handlers(dask_scheduler: distributed.Scheduler) -> None:
    async def relay(messages: Sequence[tuple[str, Any]]) -> list[Any]:
        try:
            return await _send(dask_scheduler, messages)
        except OSError:
            return [None]

    _dask_compat.add_handler(dask_scheduler, _HANDLER, relay)
    if _BUSY_HANDLER not in dask_scheduler.plugins:
        busy_workers = _BusyWorkers()
        dask_scheduler.add_plugin(busy_workers, name=_BUSY_HANDLER)
        _dask_compat.add_handler(dask_scheduler, _BUSY_HANDLER, busy_workers.add)


def _add_worker_handler(dask_worker: distributed.Worker) -> None:
    async def handle(call: AlignedResult) -> Any:
        """Return the result, or None. A worker that is paused for lack of memory, or is retiring, takes no calls."""
        if dask_worker.status != distributed.Status.running:
            return None
        try:
            arguments = [dask_worker.data[part.key] if isinstance(part, _Stored) else part for part in call.value]
            result = await _dask_compat.run_in_thread_pool(dask_worker, run_task_if_same, *arguments)
        except Exception:  # the same pass as a task will raise it in the usual way
            return None
        return _dask_compat.as_payload(result)

    _dask_compat.add_handler(dask_worker, _HANDLER, handle)
