"""Values that are kept for later passes: in memory while the process's budget lasts, and otherwise on local disk.

The choice is made where a value is made, or where it arrives from another process. One ledger counts what the process
holds, so all the fits on a worker share one budget, whichever clients they belong to. No choice changes a result.
"""

import dataclasses
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import finalize

import dask
import numpy as np
import pyarrow as pa
from dask.sizeof import sizeof
from dask.utils import parse_bytes

from dmlx.engine.backends import current_backend
from dmlx.engine.disk import DiskCopy
from dmlx.engine.process import available_memory, fork_safe
from dmlx.engine.worker_setup import set_up_workers
from dmlx.errors import DmlxError

T = TypeVar("T")

_RESERVE = 600e6  # bytes of a worker that Python, the libraries and a running task take
_SHARE = 0.5  # of the rest
_LEAST_SHARE = 0.05  # of the whole


def default_budget(memory_limit: int) -> int:
    """Return the bytes of rows that a process with so much memory may hold."""
    return int(max(_SHARE * (memory_limit - _RESERVE), _LEAST_SHARE * memory_limit))


def budget_setting() -> int | None:
    """Return the Dask setting ``dmlx.memory-for-rows``: the bytes that all the workers together may hold."""
    setting = dask.config.get("dmlx.memory-for-rows", None)
    return None if setting is None else parse_bytes(setting)


class Claim:
    """Counts `n_bytes` against the process's budget until it is freed."""

    lock = fork_safe(threading.RLock())
    total_bytes = 0

    def __init__(self, n_bytes: int) -> None:
        Claim._add(n_bytes)
        finalize(self, Claim._add, -n_bytes).atexit = False

    @staticmethod
    def _add(n_bytes: int) -> None:
        with Claim.lock:
            Claim.total_bytes += n_bytes


class Budget(NamedTuple):
    """What one process may hold. Tasks get it from the driver, which reads the settings. None is the default."""

    max_bytes: int | None

    @classmethod
    def current(cls) -> "Budget":
        """Return the budget of each of the present workers."""
        total = budget_setting()
        return cls(None if total is None else total // len(current_backend().memory_limits()))

    def claim(self, n_bytes: int) -> Claim | None:
        """Return a claim on `n_bytes` of this process's memory, or None if they would exceed the budget."""
        limits = [limit for worker in set_up_workers() if (limit := worker.limit)]
        max_bytes = self.max_bytes
        if max_bytes is None:
            max_bytes = sum(map(default_budget, limits or [_memory_of_process(int(time.monotonic()))]))
        with Claim.lock:
            return Claim(n_bytes) if Claim.total_bytes + n_bytes <= max_bytes else None


@lru_cache(maxsize=1)
def _memory_of_process(second: int) -> int:
    """Return the memory of a process that has no limit. It is measured at most once in each `second`."""
    return available_memory() + Claim.total_bytes


class DiskFullError(DmlxError):
    """Rows fit neither in memory nor on the local disk."""


def spill_folder() -> str:
    """Return the folder for what does not fit in memory, in this process and in the workers that it starts."""
    return dask.config.get("temporary-directory", None) or tempfile.gettempdir()


def local_folder() -> str:
    """Return the folder that this process writes to: its worker's own, if it has one."""
    return next((worker.folder for worker in set_up_workers()), None) or spill_folder()


def write_to_disk(value: Any) -> DiskCopy:
    """Return a copy of `value` in the `local_folder`, or raise a `DiskFullError`."""
    folder = local_folder()
    try:
        return DiskCopy(value, folder)
    except OSError as error:
        raise DiskFullError(
            f"The rows do not fit in memory, and cannot be written to disk, in {folder}: {error}. Name a folder with "
            "more space in the Dask setting temporary-directory, or in a worker's --local-directory."
        ) from error


def size_of(value: Any) -> int:
    """Return the bytes of a value. Dask's `sizeof` would sample a long list, and not look inside a dataclass."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(size_of, value.flat)) if value.dtype == object else 0)
    if isinstance(value, pa.Table):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    if dataclasses.is_dataclass(value) and type(value).__sizeof__ is object.__sizeof__:
        return sum(size_of(getattr(value, field.name)) for field in dataclasses.fields(value))
    return sizeof(value)


class _InMemory(NamedTuple):
    value: Any
    claim: Claim


class Stored(Generic[T]):
    """One value, in memory or on disk. It is pickled as its content, and stored anew where that arrives.

    A task's result that has `resident_bytes` and `move_to_disk`, as this does, is never spilled by Dask itself.
    """

    def __init__(self, value: T, budget: Budget, may_exceed: bool = False) -> None:
        """With `may_exceed`, a value for which the disk has no room stays in memory, instead of raising."""
        self.n_bytes = size_of(value)
        self._budget = budget
        claim = budget.claim(self.n_bytes)
        self._content: _InMemory | DiskCopy
        if claim is None and not may_exceed:
            self._content = write_to_disk(value)
        else:
            self._content = _InMemory(value, claim or Claim(self.n_bytes))
            if claim is None:
                self.move_to_disk()

    def load(self) -> T:
        """Return the value, which must not be changed. Drop it after use, so that its pages can be unmapped."""
        content = self._content
        return content.value if isinstance(content, _InMemory) else content.load()

    def read_ahead(self) -> None:
        """Start to read the value from disk, if it is there."""
        if isinstance(content := self._content, DiskCopy):
            content.read_ahead()

    @property
    def resident_bytes(self) -> int:
        """The memory that `move_to_disk` would free."""
        return self.n_bytes if isinstance(self._content, _InMemory) else 0

    def move_to_disk(self) -> None:
        """Free the value's memory for good, if the disk has room for it."""
        if isinstance(content := self._content, _InMemory):
            with suppress(DiskFullError):
                self._content = write_to_disk(content.value)

    def __sizeof__(self) -> int:
        """The scheduler should know what a transfer would cost, so this also counts what is on disk."""
        return self.n_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.load(), self._budget, True)


class StoredList(Sequence[T]):
    """Values that are each `Stored` as they are made. Iterating reads the next one ahead while the caller works."""

    def __init__(self, values: Iterable[T], budget: Budget) -> None:
        self.items = [Stored(value, budget) for value in values]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> T:  # type: ignore[override]
        return self.items[index].load()

    def __iter__(self) -> Iterator[T]:
        self.read_ahead()
        for following, item in enumerate(self.items, 1):
            if following < len(self.items):
                self.items[following].read_ahead()
            yield item.load()

    def read_ahead(self) -> None:
        """Start to read the first value from disk, if it is there."""
        if self.items:
            self.items[0].read_ahead()

    @property
    def resident_bytes(self) -> int:
        """The memory that `move_to_disk` would free."""
        return sum(item.resident_bytes for item in self.items)

    def move_to_disk(self) -> None:
        """Free the values' memory for good, as far as the disk has room for them."""
        for item in self.items:
            item.move_to_disk()

    def __sizeof__(self) -> int:
        return sum(item.n_bytes for item in self.items)
