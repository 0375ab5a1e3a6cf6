"""The tree of workers that serves direct passes, and the code that runs on those workers.

The driver and each worker keep a Dask connection open to at most two children. A request goes down the tree, every
worker passes over its partitions on all its threads, and the results are merged on their way up. So no process sends
more than three messages a pass, however large the cluster. A failure or a cancellation closes all the connections.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import distributed
from distributed.comm import Comm

from dmlx.engine import _dask_compat
from dmlx.engine.channels import Channel, Check, take_over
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
    partitions: Any  # a pickled list of `HeldPartition`, which only that worker unpickles
    children: Sequence[Any]


def build_tree(partitions: Mapping[str, list[HeldPartition]]) -> list[WorkerNode]:
    """Return the driver's children, given each worker's partitions. Each subtree has consecutive workers."""

    def packed(address: str) -> Any:
        return _dask_compat.as_raw_payload(dump_frames(partitions[address]))

    def subtrees(addresses: Sequence[str]) -> list[WorkerNode]:
        parts = split_evenly(addresses, _MAX_CHILDREN)
        return [WorkerNode(part[0], packed(part[0]), subtrees(part[1:])) for part in parts]

    return subtrees(list(partitions))


class Children:
    """The channels of a process to the next ones down the tree."""

    def __init__(self, owner: distributed.Client | distributed.Scheduler | distributed.Worker) -> None:
        self._owner = owner
        self._channels: list[Channel] = []
        self._n_answers = 1  # on each channel, to one request

    async def connect(self, nodes: Sequence[Any], versions: str) -> None:
        """Connect to `nodes`, and wait until they have connected to their own children. Run this on the event loop."""
        await asyncio.gather(*(self._connect_to(WorkerNode(*node), versions) for node in nodes))

    async def _connect_to(self, node: WorkerNode, versions: str) -> None:
        comm = await _dask_compat.connect(self._owner, node.address)
        try:
            await _dask_compat.open_stream(comm, _HANDLER)
            await comm.write((node.partitions, node.children, versions))
            self._n_answers = await comm.read()
            self._channels.append(take_over(comm))
        except BaseException:
            comm.abort()
            raise

    def send(self, request: Sequence[Any], check: Check) -> None:
        for channel in self._channels:
            channel.send(request, check)

    def receive(self, check: Check) -> Iterator[list[Any]]:
        """Yield the pickled results of the request."""
        return (channel.receive(check) for channel in self._channels for _ in range(self._n_answers))

    def close(self) -> None:
        while self._channels:
            self._channels.pop().close()


def add_worker_handler(dask_worker: distributed.Worker) -> None:
    """Let a worker take part in trees."""
    if not _dask_compat.has_handler(dask_worker, _HANDLER):
        _dask_compat.add_stream_handler(dask_worker, _HANDLER, _WorkerService(dask_worker).serve)


def add_relay_handler(dask_scheduler: distributed.Scheduler) -> None:
    """Let the scheduler stand between a driver and the workers that it cannot reach."""
    _dask_compat.add_stream_handler(dask_scheduler, _HANDLER, partial(_relay, dask_scheduler))


class _WorkerService:
    """A worker's part in all trees. Its threads are not those of tasks, since someone's task may run for hours."""

    def __init__(self, worker: distributed.Worker) -> None:
        self._worker = worker
        self._n_threads = _dask_compat.n_threads(worker)
        self._cores = threading.Semaphore(self._n_threads)  # which the passes of all fits share

    async def serve(self, comm: Comm) -> None:
        # The driver repeats a failed pass as a task graph, which reports the cause in the usual way.
        with suppress(Exception), closing(Children(self._worker)) as children:
            packed_partitions, nodes, versions = await comm.read()
            if versions == installation():
                shares = split_evenly(load_frames(_dask_compat.frames_of(packed_partitions)), self._n_threads)
                await children.connect(nodes, versions)
                pool = ThreadPoolExecutor(self._n_threads, _HANDLER, _dask_compat.belong_to, (self._worker,))
                answer = partial(self._answer, pool, shares, children)
                try:
                    await _answer_in_thread(self._worker, comm, children, 1, answer)
                finally:
                    pool.shutdown(wait=False)

    def _answer(
        self,
        pool: ThreadPoolExecutor,
        shares: Sequence[Sequence[HeldPartition]],
        children: Children,
        request: list[Any],
        parent: Channel,
        check: Check,
    ) -> list[list[Any]]:
        """Return the pickled result of this worker's partitions and of those below it."""
        if self._worker.status != distributed.Status.running:
            raise ConnectionError("The worker is paused for lack of memory, or is retiring.")
        _dask_compat.belong_to(self._worker)
        step = load_frames(request)
        others = [pool.submit(self._run, step, share, parent) for share in shares[1:]]
        partials = [self._run(step, shares[0], parent), *(future.result() for future in others)]
        partials += map(load_frames, children.receive(check))
        if len(partials) == 1:
            return [dump_frames(partials[0])]
        with single_threaded_blas():
            return [dump_frames(step.merge(partials))]

    def _run(self, step: Pass, share: Sequence[HeldPartition], parent: Channel) -> list[Subtree]:
        """The inputs are looked up for each pass, so that an open connection keeps no result alive."""
        look_up = partial(_dask_compat.held_result, self._worker)
        held = [partition._replace(inputs=list(map(look_up, partition.inputs))) for partition in share]
        with self._cores:
            return run_share(step, held, parent.is_abandoned)


async def _relay(scheduler: distributed.Scheduler, comm: Comm) -> None:
    with suppress(OSError), closing(Children(scheduler)) as children:
        _, nodes, versions = await comm.read()
        await children.connect(nodes, versions)
        await _answer_in_thread(scheduler, comm, children, len(nodes), lambda _, __, check: children.receive(check))


async def _answer_in_thread(
    server: distributed.Scheduler | distributed.Worker,
    comm: Comm,
    children: Children,
    n_answers: int,
    answer: Callable[[list[Any], Channel, Check], Iterable[list[Any]]],
) -> None:
    """Tell the parent that each request will get `n_answers`. Then pass on and answer requests until anything fails."""
    await comm.write(n_answers)
    parent = take_over(comm)
    loop = asyncio.get_running_loop()
    has_ended = asyncio.Event()

    def check_server() -> None:
        if server.status in (distributed.Status.closing, distributed.Status.closed):
            raise ConnectionError("The server is closing.")

    def check_parent() -> None:
        check_server()
        if parent.is_abandoned():
            raise ConnectionError("The pass was cancelled.")

    def respond() -> None:
        request = parent.receive(check_server)
        children.send(request, check_parent)
        for frames in answer(request, parent, check_parent):
            parent.send(frames, check_server)

    def respond_until_failure() -> None:
        with suppress(Exception), closing(parent), closing(children):
            while True:
                respond()
        with suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(has_ended.set)

    threading.Thread(target=respond_until_failure, name=_HANDLER, daemon=True).start()
    await has_ended.wait()
