"""Worker code: one shard's rows, and the state that it keeps from one pass to the next.

A shard that exceeds the memory budget lives on local disk. Its rows are written once. The arrays of its state are
writable views of a file, so a pass writes only the pages that it changes and the arrays that it makes anew.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dmlx.engine.disk import DiskCopy
from dmlx.engine.storage import Budget, Claim, DiskFullError, Stored, size_of, write_to_disk

Update = tuple[Callable[..., Any], tuple]


class MissedUpdates:
    """The partial result of a shard that needs the whole log."""


class _Latest(NamedTuple):
    n_applied: int  # updates
    content: Any  # the state, or its `DiskCopy`

    def load(self) -> Any:
        return self.content.load(writable=True) if isinstance(self.content, DiskCopy) else self.content


class Shard:
    """One shard's rows and latest state, on a worker. Calls take turns, so they may change the state in place.

    `n_bytes` is roughly the size of both. Like a `Stored` value, a shard is pickled as its content.
    """

    def __init__(self, rows: Any, init: Callable[[Any], Any], n_bytes: int, budget: Budget) -> None:
        self._state_bytes = max(0, n_bytes - size_of(rows))
        self._init = init
        self._budget = budget
        self._latest: _Latest | None = None
        self._rows = Stored(rows, budget)
        self._claim_memory()

    def _claim_memory(self) -> None:
        self._lock = threading.Lock()
        self._state_claim: Claim | None = self._budget.claim(self._state_bytes)

    def __sizeof__(self) -> int:
        return self._rows.n_bytes + self._state_bytes

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            latest = self._latest and _Latest(self._latest.n_applied, copy.deepcopy(self._latest.load()))
            return vars(self) | {"_latest": latest, "_lock": None, "_state_claim": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._claim_memory()
        self._store_state()

    def call(self, chunk: Callable[..., Any], first: int, updates: Sequence[Update], *args: Any) -> Any:
        """Apply those of `updates`, which are the log from position `first` on, that are new. Then run `chunk`."""
        with self._lock:
            n_updates = first + len(updates)
            is_usable = self._latest is not None and first <= self._latest.n_applied <= n_updates
            if not is_usable and first > 0:
                return MissedUpdates
            self.read_ahead()
            rows = self._rows.load()
            if self._latest is not None and is_usable:
                n_applied = self._latest.n_applied
                state = self._latest.load()
            else:
                n_applied = 0
                state = self._init(rows)
            self._latest = None  # a failure below leaves the state half changed
            for function, update_args in updates[n_applied - first :]:
                state = function(rows, state, *update_args)
            result, state = chunk(rows, state, *args)
            self._latest = _Latest(n_updates, state)
            self._store_state()
            return result

    def read_ahead(self) -> None:
        """Start to read the rows and the state from disk, if they are there."""
        self._rows.read_ahead()
        if (latest := self._latest) is not None and isinstance(latest.content, DiskCopy):
            latest.content.read_ahead()

    @property
    def resident_bytes(self) -> int:
        """The memory that `move_to_disk` would free."""
        return self._rows.resident_bytes + (self._state_bytes if self._state_claim else 0)

    def move_to_disk(self) -> None:
        """Free the shard's memory for good. This does not wait for a running call, which moves the state as it ends."""
        self._rows.move_to_disk()
        self._state_claim = None
        if self._lock.acquire(blocking=False):
            try:
                self._store_state()
            finally:
                self._lock.release()

    def _store_state(self) -> None:
        """Write to disk what is new in a state that has no claim on memory. On a full disk, it stays in memory."""
        if self._state_claim is None and self._latest is not None and not isinstance(self._latest.content, DiskCopy):
            with suppress(DiskFullError):
                self._latest = _Latest(self._latest.n_applied, write_to_disk(self._latest.content))
