"""Progress from inside tasks, such as a whole fold or a solver that runs beside its rows.

The driver opens a `Receiver`, and gives its address to the tasks. A task sends its events a few times a second: by a
function call in the driver's process, and through the scheduler's log of events from a worker. So a short task sends
nothing. The events only serve displays, and one that is lost or repeated does no harm.
"""

import contextvars
import json
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, get_args
from weakref import WeakSet

from dmlx.engine import context
from dmlx.engine.backends import current_backend, is_inline
from dmlx.engine.thresholds import tuning

_TOPIC = "dmlx-progress"
_EVENT_TYPES = {kind.__name__: kind for kind in get_args(context.Event)}

_receivers: dict[str, "Receiver"] = {}  # by address
_subscribed_clients: WeakSet[Any] = WeakSet()


class Receiver:
    """Reports the events of tasks as if they had happened where it was made.

    Attributes
    ----------
    address : str or None
        What the tasks give to `sending`. It is None if nobody listens.
    n_recorded : int
        How many of the received events are of those that a task also returns: see `is_recorded`.
    """

    def __init__(self, address: str | None) -> None:
        self.address = address
        self.n_recorded = 0
        with context.reporting_thread.set_to(threading.get_ident()):
            self._context = contextvars.copy_context()
        self._open_spans: list[context.Progress] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def receive(self, events: list[tuple[float, context.Event]]) -> None:
        """Report events with their ages, unless the receiver is closed. Any thread may call this."""
        with self._lock:
            for age, event in () if self._is_closed else events:
                self.n_recorded += is_recorded(event)
                if isinstance(event, context.Progress) and event.is_span:
                    self._open_spans = [span for span in self._open_spans if span.scope != event.scope]
                    self._open_spans += [] if event.done else [event]
                self._context.run(_report_in_scope, event, age)

    def close(self, has_succeeded: bool) -> None:
        """Ignore all later events. A task's result can overtake its last ones, so this ends the spans that it left."""
        with self._lock:
            self._is_closed = True
        for span in reversed(self._open_spans) if has_succeeded else ():
            _report_in_scope(span._replace(done=1))


def is_recorded(event: context.Event) -> bool:
    """Return whether a loop that runs in a task returns this event with its results, so that it is never lost."""
    return not event.scope and not isinstance(event, context.Progress)


def _report_in_scope(event: context.Event, age: float = 0.0) -> None:
    with context.event_age.set_to(age):
        context.send(context.nested(event, context.scope.get(), context.loop_scope.get()))


@contextmanager
def receiving() -> Iterator[Receiver]:
    """Yield a receiver for the tasks that the block computes."""
    if not context.listeners.get() or is_inline():
        yield Receiver(None)
        return
    client = getattr(current_backend(), "client", None)
    if client is not None and client not in _subscribed_clients:
        _subscribed_clients.add(client)
        client.subscribe_topic(_TOPIC, _receive_logged)
    address = uuid.uuid4().hex
    receiver = Receiver(address)
    _receivers[address] = receiver
    has_succeeded = False
    try:
        yield receiver
        has_succeeded = True
    finally:
        _receivers.pop(address).close(has_succeeded)


def _receive_logged(entry: tuple[float, str]) -> None:
    address, events = json.loads(entry[1])
    if receiver := _receivers.get(address):
        receiver.receive([(age, _decoded(kind, fields)) for age, kind, fields in events])


def _decoded(kind: str, fields: list[Any]) -> context.Event:
    return _EVENT_TYPES[kind](*(tuple(field) if isinstance(field, list) else field for field in fields))


@contextmanager
def sending(address: str | None) -> Iterator[None]:
    """Worker code: send the block's events to the receiver at `address`, if there is one."""
    if address is None:
        yield
        return
    sender = _Sender(address)
    with context.scope.set_to(()), context.loop_scope.set_to(None), context.listeners.set_to((sender.add,)):
        yield
    if sender.has_sent:
        sender.send()


class _Sender:
    """Collects a task's events, and sends them at intervals. A span that lies within one interval is left out."""

    def __init__(self, address: str) -> None:
        self.has_sent = False
        self._address = address
        self._events: list[tuple[float, context.Event]] = []  # with their times
        self._span_starts: dict[tuple[str, ...], int] = {}  # positions in `_events`
        self._last_sent = time.monotonic()

    def add(self, event: context.Event) -> None:
        if not isinstance(event, context.Progress) or event.is_loop:
            self._events.append((time.monotonic(), event))
        elif event.is_span:
            self._add_span(event)
        if time.monotonic() - self._last_sent >= tuning.relay_seconds:
            self.send()

    def _add_span(self, span: context.Progress) -> None:
        if not span.done:
            self._span_starts[span.scope] = len(self._events)
        self._events.append((time.monotonic(), span))
        if span.done and span.scope in self._span_starts:
            del self._events[self._span_starts.pop(span.scope) :]

    def send(self) -> None:
        self._last_sent = time.monotonic()
        events = [(self._last_sent - happened, event) for happened, event in self._events]
        self._events = []
        self._span_starts.clear()
        self.has_sent = True
        if receiver := _receivers.get(self._address):
            receiver.receive(events)
        elif events and "distributed" in sys.modules:
            from distributed import get_worker

            message = json.dumps([self._address, [(age, type(event).__name__, event) for age, event in events]])
            with suppress(ValueError):  # a process of a pool, which is no worker
                get_worker().log_event(_TOPIC, message)
