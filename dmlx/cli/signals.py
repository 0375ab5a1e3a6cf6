"""Ending a command on Ctrl-C, SIGTERM or SIGHUP: with its clean-up, one line of output and the shell's usual status.

This module is imported before all others, so it uses only the standard library.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_STATUS_BASE = 128  # shells report a process that a signal ended as this plus the signal's number
_MESSAGE = "Interrupted.\n"
_RETRY_SECONDS = 0.05
_IMPORT_SECONDS = 10.0  # the longest that an interruption waits for an import to end
_REPEAT_SECONDS = 1.0  # `timeout` and a closing terminal send their signal twice, which must not cut the clean-up short


def exit_on_signals() -> None:
    """End the process at once on a signal. This suits the time before and after a command: it has nothing to undo."""

    def exit_now(number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, _MESSAGE.encode())
        os._exit(_STATUS_BASE + number)

    _install(exit_now)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block on a signal, so that its ``finally`` clauses run, and then exit."""
    interrupter = _Interrupter()
    try:
        with interrupter.installed():
            yield
    except BaseException as error:
        # After a signal, any error is its consequence. DuckDB, for one, turns the KeyboardInterrupt into its own.
        if interrupter.received is None and not isinstance(error, KeyboardInterrupt):
            raise
    else:
        if interrupter.received is None:
            return
    with suppress(OSError):  # after SIGHUP there may be no terminal
        sys.stderr.write(_MESSAGE)
    raise SystemExit(_STATUS_BASE + (interrupter.received or signal.SIGINT))


def _install(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Install `handler`, and return the handlers that it replaced. An ignored signal, as under ``nohup``, stays so."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handled = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    return {number: signal.signal(number, handler) for number in handled}


class _Interrupter:
    """Raises KeyboardInterrupt for a signal, at a moment when it can unwind the command."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._quiet_until = 0.0
        self._retry: threading.Timer | None = None
        self._report_unraisable = sys.unraisablehook

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as restorers:
            for number, handler in _install(self._handle).items():
                restorers.callback(signal.signal, number, handler)
            restorers.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            restorers.callback(self._cancel_retry)
            sys.unraisablehook = self._handle_unraisable
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self.received is None:
            self.received = number
            self._received_at = now
        if now < self._quiet_until:
            return
        # A library may swallow an error in its imports, or print it.
        if _is_importing(frame) and now < self._received_at + _IMPORT_SECONDS:
            self._retry_soon(number)
            return
        self._cancel_retry()
        self._quiet_until = now + _REPEAT_SECONDS
        raise KeyboardInterrupt

    def _handle_unraisable(self, unraisable: Any) -> None:
        """Retry an interruption that hit a finalizer or a callback from C, where Python would only print it."""
        if self.received is None:
            self._report_unraisable(unraisable)
        elif isinstance(unraisable.exc_value, KeyboardInterrupt):
            self._quiet_until = 0.0
            self._retry_soon(self.received)

    def _retry_soon(self, number: int) -> None:
        self._cancel_retry()
        self._retry = threading.Timer(_RETRY_SECONDS, _signal_main_thread, [number])
        self._retry.start()

    def _cancel_retry(self) -> None:
        if self._retry is not None:
            self._retry.cancel()


def _signal_main_thread(number: int) -> None:
    """Send a signal to the main thread itself, since no other signal wakes it from a wait."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None
