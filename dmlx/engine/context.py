"""The context of the running code: where it computes, which spans it is in, who listens, and whether to stop.

The engine reports events (`Progress`, `Point`, `Note` and others) to listeners, such as the terminal.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, Literal, NamedTuple, TypeVar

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
    loop_scope: tuple[str, ...] | None = None  # that of the innermost enclosing loop that reports its own progress
    is_loop: bool = False  # it counts trees, rounds or passes over all the rows, and a `total` of 0 means unknown

    @property
    def is_span(self) -> bool:
        """A span is reported as 0 of 1 when it opens, and as 1 of 1 when it closes."""
        return not self.stage

    def is_covered(self, depth: int) -> bool:
        """Return whether an enclosing loop has the same row, in a display with a row for each `depth` outer spans.

        The display should then ignore this event, or the loop's progress would alternate with that of its passes.
        """
        return self.loop_scope is not None and self.loop_scope[:depth] == self.scope[:depth]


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

    @property
    def is_plan(self) -> bool:
        """Whether the note only says how the work is laid out. The terminal shows those with ``--verbose``."""
        return self.text.startswith("Plan: ")


class Shares(NamedTuple):
    """The share of a fit's cached rows that each worker holds, by its address. It is sent again when it changes."""

    scope: tuple[str, ...]
    by_worker: dict[str, float]


class Rows(NamedTuple):
    """The number of rows that a fit trains on."""

    scope: tuple[str, ...]
    n_rows: int


class Score(NamedTuple):
    """The score of a fold or, with the ends of its interval, of a whole cross-validation."""

    scope: tuple[str, ...]
    metric: str
    value: float
    low: float | None = None
    high: float | None = None


Event = Progress | Point | Note | Shares | Rows | Score

backend = Setting[Literal["current", "local", "inline"]]("backend", "current")
n_jobs = Setting[int | None]("n_jobs", None)
is_concurrent = Setting[bool]("is_concurrent", False)  # true in the threads that `run_concurrently` starts
is_short = Setting[bool]("is_short", False)  # true within a job that `in_driver_if_short` found short
settled_backend = Setting[Any]("settled_backend", None)  # of such a job, which need not ask Dask for it again
scope = Setting[tuple[str, ...]]("scope", ())
loop_scope = Setting[tuple[str, ...] | None]("loop_scope", None)
listeners = Setting[tuple[Callable[[Event], None], ...]]("listeners", ())
# While an event from a task is relayed: the thread that waits for the task, and the seconds since the event happened
reporting_thread = Setting[int | None]("reporting_thread", None)
event_age = Setting[float]("event_age", 0.0)
jobs_ahead = Setting[Callable[[], int]]("jobs_ahead", lambda: 0)  # counts the running jobs whose tasks should go first
stop_signals = Setting[tuple[threading.Event, ...]]("stop_signals", ())


def is_part_of_task() -> bool:
    """Return whether the caller runs inside one of dmlx's tasks, and so sees only a part of the user's rows."""
    return backend.get() == "inline"


def listening(listener: Callable[[Event], None]) -> AbstractContextManager[None]:
    """Send progress events to `listener`, possibly from several threads, while the block runs."""
    return listeners.set_to((*listeners.get(), listener))


def reporter(stage: str, total: int, is_loop: bool = False) -> Callable[[int], None]:
    """Return a function that tells the listeners how many of `total` tasks are done. Any thread may call it."""
    start = Progress(scope.get(), stage, 0, total, loop_scope.get(), is_loop)
    current_listeners = listeners.get()

    def report(done: int) -> None:
        for listener in current_listeners:
            listener(start._replace(done=done))

    return report


def report_point(curve: str, step: int, value: float) -> None:
    """Tell the listeners the `value` of a `curve`, such as a loss, after `step` trees, rounds or epochs."""
    send(Point(scope.get(), curve, int(step), float(value)))


def report_note(text: str) -> None:
    """Tell the listeners something for the user. A note on how the work is laid out must start with "Plan: "."""
    send(Note(scope.get(), text))


def report_shares(by_worker: dict[str, float]) -> None:
    """Tell the listeners which share of the cached rows each worker holds."""
    send(Shares(scope.get(), by_worker))


def report_rows(n_rows: int) -> None:
    """Tell the listeners how many rows the fit trains on."""
    send(Rows(scope.get(), int(n_rows)))


def report_score(metric: str, value: float, low: float | None = None, high: float | None = None) -> None:
    """Tell the listeners a score as soon as it is known."""
    send(Score(scope.get(), metric, float(value), low, high))


def send(event: Event) -> None:
    """Give an event to every listener."""
    for listener in listeners.get():
        listener(event)


def nested(event: Event, outer_scope: tuple[str, ...], outer_loop_scope: tuple[str, ...] | None = None) -> Event:
    """Return `event` as it would be if it had happened within the spans of `outer_scope`."""
    if isinstance(event, Progress):
        within = outer_loop_scope if event.loop_scope is None else outer_scope + event.loop_scope
        event = event._replace(loop_scope=within)
    return event._replace(scope=outer_scope + event.scope)


def raise_if_stopped(signals: tuple[threading.Event, ...]) -> None:
    """Raise `CancelledError` if any of `signals`, which come from `stop_signals`, is set."""
    if any(signal.is_set() for signal in signals):
        raise CancelledError
