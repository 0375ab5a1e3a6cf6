"""What dmlx adds to a scheduler: the cores that its loops could use, and the workers that its partitions prefer.

An adaptive cluster is sized by its tasks, and direct passes show it none. So each loop asks for cores itself.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

import dask
import distributed

from dmlx.engine import _dask_compat
from dmlx.engine.connection import ask
from dmlx.engine.graph import Key

_HANDLER = "dmlx_request_cores"
_PREFERENCE = "dmlx_preference"  # an annotation

_prepared_clients: WeakSet[distributed.Client] = WeakSet()


def request_cores(client: distributed.Client, loop_id: str, n_cores: int) -> None:
    """Ask for `n_cores` on behalf of a loop, until it asks for 0 or its client leaves."""
    request = {"client_id": client.id, "loop_id": loop_id, "n_cores": n_cores}
    if n_cores:
        _prepare(client)
        ask(client, _HANDLER, **request)
    elif client.status == "running":  # a loop may end because the scheduler is silent, so this waits for no answer
        _dask_compat.run_on_event_loop(client, _dask_compat.call_scheduler(client, _HANDLER, **request))


def preferring(client: distributed.Client, workers: Mapping[Key, str]) -> AbstractContextManager[object]:
    """Have the tasks that are submitted in the block run on these `workers`, by key, unless those are gone."""
    _prepare(client)
    preferred = defaultdict(list, {key: [worker] for key, worker in workers.items()})
    return dask.annotate(workers=preferred.__getitem__, allow_other_workers=True, **{_PREFERENCE: True})


def _prepare(client: distributed.Client) -> None:
    if client not in _prepared_clients:
        client.run_on_scheduler(_add_plugin)
        _prepared_clients.add(client)


class _Plugin(distributed.SchedulerPlugin):
    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self._scheduler = scheduler
        self._requests: dict[tuple[str, str], int] = {}

    def record(self, client_id: str, loop_id: str, n_cores: int) -> None:
        if n_cores:
            self._requests[client_id, loop_id] = n_cores
        else:
            self._requests.pop((client_id, loop_id), None)

    def remove_client(self, scheduler: distributed.Scheduler, client: str, **details: Any) -> None:
        self._requests = {key: n_cores for key, n_cores in self._requests.items() if key[0] != client}

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        """Drop the preference of a task that finds no worker at all. Dask would wait for the one that it names."""
        if finish == "no-worker":
            _dask_compat.drop_worker_restrictions(self._scheduler, key, if_annotated=_PREFERENCE)

    def n_workers(self) -> int:
        """Return how many workers of the present size would meet all the requests."""
        threads = self._scheduler.get_ncores().values()
        return math.ceil(sum(self._requests.values()) / max(threads, default=1))


def _add_plugin(dask_scheduler: distributed.Scheduler) -> None:
    if _HANDLER not in dask_scheduler.plugins:
        plugin = _Plugin(dask_scheduler)
        dask_scheduler.add_plugin(plugin, name=_HANDLER)
        _dask_compat.add_handler(dask_scheduler, _HANDLER, plugin.record)
        _dask_compat.raise_adaptive_target(dask_scheduler, plugin.n_workers)
