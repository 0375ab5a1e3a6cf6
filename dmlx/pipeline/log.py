"""``run.log``: what happened in a run folder, with times in UTC and without credentials.

It is written while the run goes on, and is only ever added to. So it also covers runs that failed or were killed, and
each attempt in one folder follows the one before.
"""

import threading
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem

from dmlx import engine
from dmlx.cluster.status import MODEL_DEPTH, safe_text
from dmlx.data.publication import is_object_store
from dmlx.engine.context import Score
from dmlx.errors import DmlxError, failure_of
from dmlx.text import printable

LOG = "run.log"
_STEP_DEPTH = MODEL_DEPTH + 1  # a model's folds are logged, and not the fits inside them
_SECONDS_BETWEEN_WRITES = 2.0


class RunLog:
    """The log in the folder `root`. Any thread may add to it."""

    def __init__(self, filesystem: AbstractFileSystem, root: str) -> None:
        self._filesystem = filesystem
        self._path = f"{root}/{LOG}"
        self._waiting: list[str] = []
        self._notes: set[tuple[tuple[str, ...], str]] = set()
        self._lock = threading.Lock()

    def add(self, text: str, level: str = "INFO") -> None:
        """Add a message. Each of its lines gets the time, so that none can pass for another message."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        with self._lock:
            self._waiting += [f"{now} {level} {printable(line)}\n" for line in safe_text(text, 20_000).split("\n")]

    def update(self, event: engine.Event) -> None:
        """Add a line for one of the engine's events, if it is a note, a score, or the start or end of a step."""
        label = ", ".join(event.scope[1:_STEP_DEPTH]) or "run"
        if isinstance(event, engine.Note):
            if (note := (event.scope[:MODEL_DEPTH], event.text)) not in self._notes:  # folds mostly say the same
                self._notes.add(note)
                self.add(f"{label}: {event.text}")
        elif MODEL_DEPTH <= len(event.scope) <= _STEP_DEPTH:
            if isinstance(event, Score):
                self.add(f"{label}: {event.metric} {event.value:.6g}")
            elif isinstance(event, engine.Progress) and event.is_span:
                self.add(f"{label}: {'done' if event.done else 'started'}")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Write the log at intervals while the block runs, with the block's warnings and how it ends."""
        finished = threading.Event()
        show = warnings.showwarning

        def write_until_finished() -> None:
            while not finished.wait(_SECONDS_BETWEEN_WRITES):
                self._write()

        def show_and_add(message: Warning | str, *details: Any) -> None:
            self.add(str(message), "WARNING")
            show(message, *details)

        self._write()
        writer = threading.Thread(target=write_until_finished, name="dmlx-log", daemon=True)
        writer.start()
        warnings.showwarning = show_and_add  # type: ignore[assignment]
        try:
            yield
            self.add("The run succeeded.")
        except BaseException as error:
            # In a submitted run, a cancellation becomes a `RunCancelledError` only outside this block.
            kind = "cancelled" if isinstance(error, CancelledError) else failure_of(error)
            is_explained = isinstance(error, DmlxError | OSError | KeyboardInterrupt | CancelledError)
            cause = str(error) if is_explained else "".join(traceback.format_exception(error, chain=False))
            self.add(f"The run ended as {kind!r}. {cause}".strip(), "ERROR")
            raise
        finally:
            warnings.showwarning = show
            finished.set()
            writer.join()
            self._write()

    def _write(self) -> None:
        """Write the waiting lines. If that fails they go on waiting, since a log is not worth a run."""
        with self._lock:
            lines = self._waiting.copy()
        if not lines:
            return
        content = "".join(lines).encode()
        with suppress(Exception):  # each file system has errors of its own
            if is_object_store(self._filesystem):  # which cannot append
                earlier = self._filesystem.cat_file(self._path) if self._filesystem.exists(self._path) else b""
                self._filesystem.pipe_file(self._path, earlier + content)
            else:
                with self._filesystem.open(self._path, "ab") as handle:
                    handle.write(content)
            with self._lock:
                del self._waiting[: len(lines)]
