"""The tree of workers that serves direct passes, and the code that runs on those workers.

The driver and each worker keep a Dask connection open to at most two children. A request goes down the tree, every
worker passes over its partitions on all its threads, and the results are merged on their way up. So no process sends
more than three messages a pass, however large the cluster. A failure or a cancellation closes all the connections.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import distributed
from distributed.comm import Comm, CommClosedError

from dmlx.engine import _dask_compat
from dmlx.engine.graph import dump_frames, load_frames
from dmlx.engine.passes import HeldPartition, Pass, run_share, split_evenly
from dmlx.engine.process import single_threaded_blas
from dmlx.engine.reduction import Subtree
from dmlx.engine.versions import installation

_HANDLER = "dmlx_passes"
_MAX_CHILDREN = 2


class WorkerNode(NamedTuple):
    """A worker, its partitions and the workers below it. It travels as plain tuples."""

    address: str
    partitions: Any  # a list of `HeldPartition`, from `pack`
    children: Sequence[Any]


def build_tree(partitions: Mapping[str, list[HeldPartition]]) -> list[WorkerNode]:
    """Return the driver's children, given each worker's partitions. Each subtree has consecutive workers."""

    def subtrees(addresses: Sequence[str]) -> list[WorkerNode]:
        parts = split_evenly(addresses, _MAX_CHILDREN)
        return [WorkerNode(part[0], pack(partitions[part[0]]), subtrees(part[1:])) for part in parts]

    return subtrees(list(partitions))


def pack(value: Any) -> Any:
    """Return `value` as a part of a message that can be forwarded without being unpickled."""
    return _dask_compat.as_raw_payload(dump_frames(value))


def unpack(payload: Any) -> Any:
    """Return the value that `pack` was given."""
    return load_frames(_dask_compat.frames_of(payload))


class Children:
    """The connections of a process to the next ones down the tree. Use it on that process's event loop."""

    def __init__(self, owner: distributed.Client | distributed.Scheduler | distributed.Worker) -> None:
        self._owner = owner
        self._comms: list[Comm] = []

    async def connect(self, nodes: Sequence[Any], versions: str) -> None:
        """Have each of `nodes` connect to its own children, and wait for requests."""
        for address, partitions, children in nodes:
            self._comms.append(await _dask_compat.connect(self._owner, address))
            await _dask_compat.open_stream(self._comms[-1], _HANDLER)
            await self._comms[-1].write((partitions, children, versions))

    async def send(self, request: Any) -> None:
        for comm in self._comms:
            await comm.write(request)

    async def receive(self) -> list[Any]:
        """Return the packed results of the request."""
        return [result for comm in self._comms for result in await comm.read()]

    def close(self) -> None:
        for comm in self._comms:
            comm.abort()


def add_worker_handler(dask_worker: distributed.Worker) -> None:
    """Let a worker take part in trees."""
    _dask_compat.add_stream_handler(dask_worker, _HANDLER, partial(_serve, dask_worker))


def add_relay_handler(dask_scheduler: distributed.Scheduler) -> None:
    """Let the scheduler stand between a driver and the workers that it cannot reach."""
    _dask_compat.add_stream_handler(dask_scheduler, _HANDLER, partial(_relay, dask_scheduler))


async def _serve(worker: distributed.Worker, parent: Comm) -> None:
    children = Children(worker)
    closed = threading.Event()
    # The driver repeats a failed pass as a task graph, which reports the cause in the usual way.
    with suppress(Exception):
        try:
            packed_partitions, nodes, versions = await parent.read()
            if versions != installation():
                return
            await children.connect(nodes, versions)
            shares = split_evenly(unpack(packed_partitions), _dask_compat.n_threads(worker))

            async def respond(request: Any) -> None:
                if worker.status != distributed.Status.running:
                    raise CommClosedError("The worker is paused for lack of memory, or is retiring.")
                await children.send(request)
                await parent.write([await _answer(worker, unpack(request), shares, children, closed)])

            await _respond_until_closed(parent, respond)
        finally:
            closed.set()
            children.close()


async def _respond_until_closed(parent: Comm, respond: Callable[[Any], Coroutine[Any, Any, None]]) -> None:
    """Call `respond` with each request. Reading goes on meanwhile, so a pass is dropped as soon as `parent` closes."""
    async with asyncio.TaskGroup() as responses:
        while True:
            responses.create_task(respond(await parent.read()))


async def _answer(
    worker: distributed.Worker,
    step: Pass,
    shares: Sequence[Sequence[HeldPartition]],
    children: Children,
    closed: threading.Event,
) -> Any:
    """Return the packed result of this worker's partitions and of those below it."""
    held = [[_with_inputs(partition, worker) for partition in share] for share in shares]
    running = [_dask_compat.run_in_thread_pool(worker, run_share, step, share, closed) for share in held]
    received, *partials = await asyncio.gather(children.receive(), *running)
    partials += map(unpack, received)
    if len(partials) == 1:
        return pack(partials[0])
    return pack(await _dask_compat.run_in_thread_pool(worker, _merge, step, partials))


def _with_inputs(partition: HeldPartition, worker: distributed.Worker) -> HeldPartition:
    """Look the inputs up for each pass, so that an open connection keeps no result alive."""
    return partition._replace(inputs=_dask_compat.held_results(worker, partition.inputs))


def _merge(step: Pass, partials: list[list[Subtree]]) -> list[Subtree]:
    with single_threaded_blas():
        return step.merge(partials)


async def _relay(scheduler: distributed.Scheduler, parent: Comm) -> None:
    children = Children(scheduler)

    async def respond(request: Any) -> None:
        await children.send(request)
        await parent.write(await children.receive())

    with suppress(OSError, ExceptionGroup):
        try:
            _, nodes, versions = await parent.read()
            await children.connect(nodes, versions)
            await _respond_until_closed(parent, respond)
        finally:
            children.close()
