"""The driver's side of direct passes on a cluster: where the partitions are, and the connections to their workers.

A task graph costs about 10 ms of scheduling, which is more than a level of a tree takes on a million rows. A direct
pass goes down a tree of workers (`worker_tree`), and the scheduler keeps no record of it. The partitions stay ordinary
task results. So there is no recovery here: on any failure the caller computes the pass as a graph, and Dask computes
again just the partitions that were lost.
"""

import asyncio
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, finalize

import dask
import distributed

from dmlx.engine import _dask_compat, context, placement, worker_tree
from dmlx.engine.channels import POLL_SECONDS
from dmlx.engine.connection import ask, raise_if_lost
from dmlx.engine.graph import Key, dump_frames, load_frames
from dmlx.engine.passes import HeldPartition, Pass
from dmlx.engine.reduction import Subtree
from dmlx.engine.thresholds import tuning
from dmlx.engine.versions import installation

_PROBE_SECONDS = 1.0

_reaches_workers: WeakKeyDictionary[distributed.Client, bool] = WeakKeyDictionary()
_prepared_workers: WeakKeyDictionary[distributed.Client, set[str]] = WeakKeyDictionary()


class DirectPassError(Exception):
    """A direct pass cannot be completed."""


class DirectCalls:
    """Makes passes over some persisted partitions, one at a time. The partitions' inputs are given as keys."""

    def __init__(self, client: distributed.Client, partitions: Sequence[HeldPartition]) -> None:
        self.client = client
        self._partitions = partitions
        self._is_restricted = is_restricted()
        self._children = worker_tree.Children(client)
        self._holders: list[str] = []  # of each partition; empty until the connections are open
        self._threads: dict[str, int] = {}  # of the running workers, when the partitions were placed
        self._latest_threads: dict[str, int] = {}
        self._census_time = time.monotonic()
        self._sign_of_life: distributed.Future | None = None
        finalize(self, self._children.close).atexit = False

    def run(self, step: Pass) -> list[Subtree]:
        """Return the merged results of a pass. After any exception, this object must be dropped."""
        raise_if_lost(self.client)
        if self._holders:
            self._take_census_if_due()
        if not self._holders or self._latest_threads != self._threads:
            self._open()
        with self._closing_on_failure():
            self._children.send(dump_frames(step), self._check)
            partials = list(map(load_frames, self._children.receive(self._check)))
        return step.merge(partials)

    def _open(self) -> None:
        """Spread the partitions evenly over the running workers, and connect to those."""
        work = _dask_compat.run_on_event_loop(self.client, self._place_and_connect())
        with self._closing_on_failure():
            try:
                while not wait([work], POLL_SECONDS).done:
                    self._check()
                if work.cancelled() or work.exception():
                    raise DirectPassError
            finally:
                work.cancel()
        shares = {worker: self._holders.count(worker) / len(self._holders) for worker in set(self._holders)}
        context.report_shares(dict(sorted(shares.items())))

    async def _place_and_connect(self) -> None:
        client = self.client
        keys = [key for partition in self._partitions for key in partition.inputs]
        replicas, threads = await asyncio.gather(
            _dask_compat.call_scheduler(client, "who_has", keys=keys),
            _dask_compat.call_scheduler(client, "ncores_running"),
        )
        self._threads = self._latest_threads = threads
        holders = [_holder(partition, replicas, threads) for partition in self._partitions]
        targets = holders if self._is_restricted else placement.rebalance(holders, _rotated(threads, keys[0]))
        by_worker = defaultdict(list)
        moves = defaultdict[str, list[tuple[Key, str]]](list)
        for partition, holder, target in zip(self._partitions, holders, targets, strict=True):
            by_worker[target].append(partition)
            if target != holder:
                moves[target] += [(key, holder) for key in partition.inputs]
        if moves:
            await client.run_on_scheduler(_dask_compat.move_results, dict(moves))
        if targets != self._holders:
            self._children.close()
            self._holders = targets
            await self._children.connect(await _first_nodes(client, by_worker), installation())

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Closing stops the workers, although a traceback may keep this object alive."""
        try:
            yield
        except BaseException as error:
            self._children.close()
            _prepared_workers.pop(self.client, None)  # a new worker may have the address of an old one
            if isinstance(error, OSError):
                raise DirectPassError from error
            raise

    def _check(self) -> None:
        """Raise if there is no point in waiting any longer."""
        context.raise_if_stopped(context.stop_signals.get())
        raise_if_lost(self.client)
        self._take_census_if_due()

    def _take_census_if_due(self) -> None:
        """Ask the scheduler now and then for its workers, since a call to a dead host may never return."""
        if time.monotonic() - self._census_time < tuning.census_seconds:
            return
        self._census_time = time.monotonic()
        self._latest_threads = ask(self.client, "ncores_running")
        not_running = set(self._holders or self._threads) - self._latest_threads.keys()
        if not_running and not not_running <= ask(self.client, "ncores").keys():
            raise DirectPassError
        # A scheduler with an idle timeout would close if it saw no tasks. With `fire_and_forget`, it would keep the
        # result of so quick a task for ever, and an adaptive cluster its worker.
        self._sign_of_life = self.client.submit(_keep_alive, pure=False)


def is_restricted() -> bool:
    """Return whether the user's ``dask.annotate`` says where tasks must run. Then dmlx places and moves nothing."""
    return not {"workers", "resources"}.isdisjoint(dask.get_annotations())


def _keep_alive() -> None:
    """Do nothing, as a task."""


def _holder(partition: HeldPartition, replicas: dict[Key, Sequence[str]], running: dict[str, int]) -> str:
    """Return a worker that has all the inputs of a partition, and if possible one that is running."""
    candidates = set.intersection(*(set(replicas[key]) for key in partition.inputs))
    if not candidates:
        raise DirectPassError
    return min(candidates & running.keys() or candidates)


def _rotated(threads: dict[str, int], key: Key) -> dict[str, int]:
    """Start the workers' order at a place that depends on `key`, so that concurrent fits choose different idle ones."""
    workers = list(threads.items())
    start = zlib.crc32(repr(key).encode()) % len(workers)
    return dict(workers[start:] + workers[:start])


async def _first_nodes(client: distributed.Client, partitions: dict[str, list[HeldPartition]]) -> list[Any]:
    """Prepare the workers, and return the nodes that the driver connects to: the tree's top, or the scheduler."""
    prepared = _prepared_workers.setdefault(client, set())
    if unprepared := partitions.keys() - prepared:
        await client.run(worker_tree.add_worker_handler, workers=list(unprepared))
        prepared |= unprepared
    nodes = worker_tree.build_tree(partitions)
    if client not in _reaches_workers:
        is_reachable = await _can_reach(client, nodes[0].address)
        if not is_reachable:
            await client.run_on_scheduler(worker_tree.add_relay_handler)
        _reaches_workers[client] = is_reachable
    return nodes if _reaches_workers[client] else [worker_tree.WorkerNode(client.scheduler.address, None, nodes)]


async def _can_reach(client: distributed.Client, address: str) -> bool:
    """Return whether the client can connect to workers. Through a tunnel or a firewall, it has only the scheduler."""
    if client.direct_to_workers is not None:
        return client.direct_to_workers
    if isinstance(client.cluster, distributed.LocalCluster):
        return True
    try:
        comm = await asyncio.wait_for(_dask_compat.connect(client, address), _PROBE_SECONDS)
    except OSError:
        return False
    comm.abort()
    return True
