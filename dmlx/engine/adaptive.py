"""Telling an adaptive cluster how many cores the running loops could use. Their direct passes show it no tasks."""

import math
from typing import Any
from weakref import WeakSet

import distributed

from dmlx.engine import _dask_compat
from dmlx.engine.connection import ask

_HANDLER = "dmlx_request_cores"

_prepared_clients: WeakSet[distributed.Client] = WeakSet()


def request_cores(client: distributed.Client, loop_id: str, n_cores: int) -> None:
    """Ask for `n_cores` on behalf of a loop, until it asks for 0 or its client leaves."""
    if client not in _prepared_clients:
        client.run_on_scheduler(_add_plugin)
        _prepared_clients.add(client)
    ask(client, _HANDLER, client_id=client.id, loop_id=loop_id, n_cores=n_cores)


class _CoreRequests(distributed.SchedulerPlugin):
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

    def n_workers(self) -> int:
        """Return how many workers of the present size would meet all the requests."""
        threads = self._scheduler.get_ncores().values()
        return math.ceil(sum(self._requests.values()) / max(threads, default=1))


def _add_plugin(dask_scheduler: distributed.Scheduler) -> None:
    if _HANDLER not in dask_scheduler.plugins:
        requests = _CoreRequests(dask_scheduler)
        dask_scheduler.add_plugin(requests, name=_HANDLER)
        _dask_compat.add_handler(dask_scheduler, _HANDLER, requests.record)
        _dask_compat.raise_adaptive_target(dask_scheduler, requests.n_workers)
