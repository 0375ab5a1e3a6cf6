"""What surrounds the running code: where it computes, what it is part of, who listens, and whether to stop."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")


class Setting(Generic[T]):
    """A value that holds for a ``with`` block, and for the threads that `run_concurrently` starts in it."""

    def __init__(self, name: str, default: T) -> None:
        self._variable = ContextVar(name, default=default)

    def get(self) -> T:
        return self._variable.get()

    @contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)


class Progress(NamedTuple):
    """`done` of `total` tasks of `stage` have finished, within the nested spans of `scope`."""

    scope: tuple[str, ...]
    stage: str
    done: int
    total: int

    @property
    def is_span(self) -> bool:
        """A span is reported as 0 of 1 when it opens, and as 1 of 1 when it closes."""
        return not self.stage


class Point(NamedTuple):
    """The `value` of a `curve`, such as a loss, after `step` trees, rounds or epochs."""

    scope: tuple[str, ...]
    curve: str
    step: int
    value: float


class Note(NamedTuple):
    """Something that users may want to know, such as which plan was taken."""

    scope: tuple[str, ...]
    text: str


Event = Progress | Point | Note

backend = Setting[Literal["current", "local", "inline"]]("backend", "current")
n_jobs = Setting[int | None]("n_jobs", None)
is_concurrent = Setting[bool]("is_concurrent", False)  # true in the threads that `run_concurrently` starts
scope = Setting[tuple[str, ...]]("scope", ())
listeners = Setting[tuple[Callable[[Event], None], ...]]("listeners", ())
stop_signals = Setting[tuple[threading.Event, ...]]("stop_signals", ())


def listening(listener: Callable[[Event], None]) -> AbstractContextManager[None]:
    """Send progress events to `listener`, possibly from several threads, while the block runs."""
    return listeners.set_to((*listeners.get(), listener))


def reporter(stage: str, total: int) -> Callable[[int], None]:
    """A function that tells the present listeners how many of `total` tasks are done. Any thread may call it."""
    where, audience = scope.get(), listeners.get()

    def report(done: int) -> None:
        for listener in audience:
            listener(Progress(where, stage, done, total))

    return report


def report_point(curve: str, step: int, value: float) -> None:
    _tell(Point(scope.get(), curve, int(step), float(value)))


def report_note(text: str) -> None:
    _tell(Note(scope.get(), text))


def _tell(event: Event) -> None:
    for listener in listeners.get():
        listener(event)


@contextmanager
def span(name: str) -> Iterator[None]:
    """Label the work in the block, for progress events and the dashboard's spans."""
    with scope.set_to((*scope.get(), name)):
        report = reporter("", 1)
        report(0)
        yield
        report(1)


def raise_if_stopped(signals: tuple[threading.Event, ...]) -> None:
    if any(signal.is_set() for signal in signals):
        raise CancelledError
