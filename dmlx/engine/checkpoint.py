"""Checkpoints, which let a run continue after its driver was killed. They are written only while a `Store` is set.

A checkpoint's place follows from what is being computed, never from when or where: each enclosing `resumable` block
adds a digest of its identity. So an entry can be read only by the same work that wrote it, on any cluster.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import dask
from dask.utils import parse_timedelta

from dmlx.engine import context
from dmlx.engine.process import fork_safe

T = TypeVar("T")
_DEFAULT_INTERVAL = "10 s"
_open_places_lock = fork_safe(threading.Lock())


class Store(Protocol):
    """Lists of entries, each at a place. A place is a path that ends with a slash."""

    def digest(self, identity: object) -> str:
        """Return a name for `identity` that is the same in every process."""

    def read(self, place: str) -> list[Any]:
        """Return the entries at `place`, in the order in which they were written."""

    def write(self, place: str, entry: Any, replaces: bool) -> bool:
        """Add an entry, which may replace the earlier ones. Return False if the store cannot hold such a value."""

    def clear(self, place: str) -> None:
        """Drop all the entries at or below `place`."""


@dataclass
class _CheckpointScope:
    """One `resumable` block."""

    store: Store
    place: str
    open_places: set[str]  # of all the run's open scopes
    n_opened: Counter[str] = field(default_factory=Counter)  # checkpoints, by name
    thread: int = field(default_factory=threading.get_ident)


_scope = context.Setting[_CheckpointScope | None]("resumable", None)


def _current_scope() -> _CheckpointScope | None:
    return None if context.backend.get() == "inline" else _scope.get()


def is_checkpointing() -> bool:
    """Return whether work that starts here writes checkpoints."""
    return _current_scope() is not None


def checkpointing(store: Store) -> AbstractContextManager[None]:
    """Keep the checkpoints of the block's work in `store`, and continue from those that are there."""
    return _scope.set_to(_CheckpointScope(store, "", set()))


def without_checkpoints() -> AbstractContextManager[None]:
    """Write no checkpoints in the block. This is for small work, or work whose identity would be costly to digest."""
    return _scope.set_to(None)


@contextmanager
def resumable(*identity: object) -> Iterator[None]:
    """Give the block's work checkpoints of its own. `identity` must be everything that its results depend on."""
    outer = _current_scope()
    if outer is None:
        yield
        return
    place = f"{outer.place}{outer.store.digest(identity)}/"
    with _open_places_lock:
        is_first = place not in outer.open_places
        outer.open_places.add(place)
    try:
        # If two identical fits run at the same time, only the first writes checkpoints, or their entries would mix.
        with _scope.set_to(_CheckpointScope(outer.store, place, outer.open_places) if is_first else None):
            yield
    finally:
        if is_first:
            outer.open_places.remove(place)


class Checkpoint:
    """What one loop has finished. Without a store it is empty, and never due."""

    def __init__(self, store: Store | None, place: str) -> None:
        self._store = store
        self._place = place
        self._last_write = time.monotonic()

    @classmethod
    def open(cls, name: str) -> "Checkpoint":
        """Return the next checkpoint called `name` in the innermost `resumable` block. Every fit is such a block.

        Loops of one name are numbered in the order of their start, so they must not run concurrently.
        """
        scope = _current_scope()
        if scope is None:
            return cls(None, name)
        if scope.thread != threading.get_ident():
            raise ValueError(f"The loop {name!r} runs in a thread of its own, and so needs its own resumable block.")
        scope.n_opened[name] += 1
        return cls(scope.store, f"{scope.place}{name}-{scope.n_opened[name]}/")

    @cached_property
    def entries(self) -> list[Any]:
        """What an interrupted run of the same work wrote."""
        return [] if self._store is None else self._store.read(self._place)

    @property
    def is_on(self) -> bool:
        return self._store is not None

    @property
    def is_due(self) -> bool:
        """Whether there has been enough work since the last entry to be worth another."""
        if not self.is_on:
            return False
        interval = parse_timedelta(dask.config.get("dmlx.checkpoint-interval", _DEFAULT_INTERVAL))
        return time.monotonic() - self._last_write >= interval

    def append(self, entry: Any) -> None:
        """Write an entry that adds to those before it."""
        self._write(entry, replaces=False)

    def replace(self, entry: Any) -> None:
        """Write an entry that supersedes all before it."""
        self._write(entry, replaces=True)

    def _write(self, entry: Any, replaces: bool) -> None:
        # After an entry that cannot be kept, such as another library's model, later ones would leave a gap.
        if self._store is not None and not self._store.write(self._place, entry, replaces):
            self._store = None
        self._last_write = time.monotonic()


def checkpointed(compute: Callable[[], T], *identity: object) -> T:
    """Return ``compute()``, or an interrupted run's result for it. Writing the result drops the checkpoints within."""
    with resumable(*identity):
        result = Checkpoint.open("result")
        if result.entries:
            return result.entries[0]
        with resumable("work"):
            value = compute()
            work = _current_scope()
        result.append(value)
        if work is not None and result.is_on:
            work.store.clear(work.place)
        return value
