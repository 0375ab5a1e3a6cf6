"""Worker code: one shard's rows, and the state that it keeps from one pass to the next."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dmlx.engine.caching import Reservation

Update = tuple[Callable[..., Any], tuple]


class MissedUpdates:
    """The partial result of a shard that needs the whole log."""


class Shard:
    """One shard's rows and latest state, on a worker. Calls take turns, so they may change the state in place."""

    def __init__(self, rows: Any, init: Callable[[Any], Any], n_bytes: int, reservation: Reservation) -> None:
        self._rows = reservation(rows)
        self._init = init
        self._n_bytes = n_bytes
        self._latest: tuple[int, Any] | None = None  # the number of updates applied, and the state
        self._lock = threading.Lock()

    def __sizeof__(self) -> int:
        return self._n_bytes

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return vars(self) | {"_latest": copy.deepcopy(self._latest), "_lock": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _lock=threading.Lock())

    def call(self, chunk: Callable[..., Any], first: int, updates: Sequence[Update], *args: Any) -> Any:
        """Apply those of `updates`, which are the log from position `first` on, that are new. Then run `chunk`."""
        with self._lock:
            n_updates = first + len(updates)
            if self._latest is not None and first <= self._latest[0] <= n_updates:
                n_applied, state = self._latest
            elif first == 0:
                n_applied = 0
                state = self._init(self._rows)
            else:
                return MissedUpdates
            self._latest = None  # a failure below leaves the state half changed
            for function, update_args in updates[n_applied - first :]:
                state = function(self._rows, state, *update_args)
            result, state = chunk(self._rows, state, *args)
            self._latest = (n_updates, state)
            return result
