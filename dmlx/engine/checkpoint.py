"""Continuing after a killed client. Drivers write what they have finished to journals, if a `Store` is set.

A journal's place follows from what is being computed, never from when or where: each enclosing `resumable` block adds a
digest of its identity. So an entry can only be read by the very work that wrote it, on any cluster.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Protocol, TypeVar

import dask
from dask.utils import parse_timedelta

from dmlx.engine import context
from dmlx.engine.process import fork_safe

T = TypeVar("T")
_INTERVAL = "10 s"
_claiming = fork_safe(threading.Lock())


class Store(Protocol):
    """Numbered entries at places, which are paths."""

    def digest(self, identity: object) -> str: ...
    def read(self, place: str) -> list[Any]: ...
    def write(self, place: str, entry: Any, replaces: bool) -> bool:
        """False if the entry is of a kind that the store cannot hold."""

    def clear(self, place: str) -> None:
        """Drop all that is at or below `place`."""


class _Scope:
    def __init__(self, store: Store, place: str, taken: set[str]) -> None:
        self.store, self.place = store, place
        self.taken = taken  # the places of all the run's open scopes
        self.names: set[str] = set()


_scope = context.Setting[_Scope | None]("resumable", None)


def _current() -> _Scope | None:
    return None if context.backend.get() == "inline" else _scope.get()


def is_checkpointing() -> bool:
    return _current() is not None


def checkpointing(store: Store) -> AbstractContextManager[None]:
    """Keep the journals of the block's work in `store`, and continue from those that are there."""
    return _scope.set_to(_Scope(store, "", set()))


def without_checkpoints() -> AbstractContextManager[None]:
    """For work that is too small to be worth a journal, or whose identity would be costly to digest."""
    return _scope.set_to(None)


@contextmanager
def resumable(*identity: object) -> Iterator[None]:
    """A block of work with journals of its own. `identity` must be everything that its results depend on."""
    if (outer := _current()) is None:
        yield
        return
    place = f"{outer.place}{outer.store.digest(identity)}/"
    with _claiming:
        is_first = place not in outer.taken
        outer.taken.add(place)
    try:
        # Of twins that run at once, only the first writes: their entries would interleave.
        with _scope.set_to(_Scope(outer.store, place, outer.taken) if is_first else None):
            yield
    finally:
        if is_first:
            outer.taken.remove(place)


class Checkpoint:
    """What one loop has finished. Without a store it is empty, and never due."""

    def __init__(self, store: Store | None, place: str) -> None:
        self._store, self._place, self._written = store, place, time.monotonic()

    @cached_property
    def entries(self) -> list[Any]:
        """What an interrupted run of this very work wrote."""
        return [] if self._store is None else self._store.read(self._place)

    @property
    def is_on(self) -> bool:
        return self._store is not None

    @property
    def is_due(self) -> bool:
        """Whether there has been enough work since the last entry to be worth another."""
        if not self.is_on:
            return False
        interval = parse_timedelta(dask.config.get("dmlx.checkpoint-interval", _INTERVAL))
        return time.monotonic() - self._written >= interval

    def append(self, entry: Any) -> None:
        self._write(entry, replaces=False)

    def replace(self, entry: Any) -> None:
        """Write an entry that supersedes all before it."""
        self._write(entry, replaces=True)

    def _write(self, entry: Any, replaces: bool) -> None:
        # An entry that cannot be kept, such as another library's model, ends the journal: later ones would leave a gap.
        if self._store is not None and not self._store.write(self._place, entry, replaces):
            self._store = None
        self._written = time.monotonic()


def journal(name: str) -> Checkpoint:
    """The journal `name`, of words joined by hyphens, in the innermost `resumable` block. Every fit is one."""
    if (scope := _current()) is None:
        return Checkpoint(None, name)
    if name in scope.names:
        raise ValueError(f"Two loops of one fit would share the journal {name!r}.")
    scope.names.add(name)
    return Checkpoint(scope.store, f"{scope.place}{name}/")


def checkpointed(compute: Callable[[], T], *identity: object) -> T:
    """``compute()``, unless an interrupted run has its result. Once that is kept, the journals within it can go."""
    with resumable(*identity):
        result = journal("result")
        if result.entries:
            return result.entries[0]
        with resumable("work"):
            value, work = compute(), _current()
        result.append(value)
        if work is not None and result.is_on:
            work.store.clear(work.place)
        return value
