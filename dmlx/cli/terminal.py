"""Terminal output. Results go to standard output, and progress and errors to standard error. Users' text stays text."""

import io
import re
import sys
import textwrap
import threading
import time
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from dmlx.text import printable

if TYPE_CHECKING:
    import pandas as pd

    from dmlx import engine

_ROW_DEPTH = 3  # of spans: pipeline, model, fold
_quiet = threading.Event()  # shared by all threads, since Dask's own report progress too


@contextmanager
def speaking(quiet: bool = False) -> Iterator[None]:
    """While the block runs, warnings are plain lines, and with `quiet` there are no notes and no progress."""
    if quiet:
        _quiet.set()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    finally:
        _quiet.clear()


def _progress_console() -> Console:
    console = _console(stderr=True)
    console.quiet = _quiet.is_set()
    return console


def _console(stderr: bool = False) -> Console:
    if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # a name may be beyond the locale's encoding
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def _lines(text: str) -> str:
    """A message may have several lines. All but the first are indented, so that none can pass for another message."""
    return "\n  ".join(map(printable, text.split("\n")))


def say(text: str) -> None:
    """One line. A terminal gets it wrapped between words, so that no figure or path is cut."""
    console, line = _console(), printable(text)
    if console.is_terminal:
        line = textwrap.fill(line, console.width, break_long_words=False, break_on_hyphens=False)
    console.print(line, soft_wrap=True)


def say_message(text: str) -> None:
    """An error or a warning that is part of a result, and may have several lines."""
    _console().print(_lines(text), soft_wrap=True)


def note(text: str) -> None:
    _progress_console().print(printable(text), soft_wrap=True)


def complain(text: str) -> None:
    _console(stderr=True).print(f"Error: {_lines(text)}", style="red", soft_wrap=True)


def show_warning(message: Warning | str, *_: object) -> None:
    """Stands in for `warnings.showwarning`: a user has no use for a line of dmlx's source."""
    _console(stderr=True).print(f"Warning: {_lines(str(message))}", style="yellow", soft_wrap=True)


def print_json(content: Any) -> None:
    from dmlx.report.text import json_text

    print(json_text(content, ensure_ascii=True), end="", flush=True)


def print_table(title: str, frame: "pd.DataFrame", figures: Collection[str] = (), has_header: bool = True) -> None:
    """Columns of numbers are set to the right, and so are those of text that `figures` names."""
    from dmlx.cli.tables import laid_out

    console = _console()
    console.print(printable(title), style="bold", soft_wrap=not console.is_terminal)
    room = console.width if console.is_terminal else None
    console.width = room or sys.maxsize  # so that a log keeps each row on one line
    for table in laid_out(frame, room, figures):
        table.show_header = has_header
        with console.capture() as captured:
            console.print(table)
        print(*(line.rstrip(" ") for line in captured.get().split("\n")), sep="\n", flush=True)


def print_facts(title: str, facts: Mapping[str, Any]) -> None:
    import pandas as pd

    from dmlx.report.text import as_text

    rows = [(f"  {name}", as_text(value)) for name, value in facts.items()]
    print_table(title, pd.DataFrame(rows, columns=["", " "]), has_header=False)


@contextmanager
def progress() -> Iterator["ProgressDisplay"]:
    """Show what the engine does while the block runs."""
    from dmlx import engine

    with ProgressDisplay() as display, engine.listening(display.update):
        yield display


class ProgressDisplay:
    """A bar for each running fit, and a line when a model ends. Without a terminal, a line when each fit ends."""

    def __init__(self) -> None:
        self._console = _progress_console()
        text = (TextColumn(template, markup=False) for template in ("{task.description}", "{task.fields[stage]}"))
        columns = (next(text), BarColumn(bar_width=24), TimeElapsedColumn(), next(text))
        # While bars are live, rich sends warnings through their console too, and a quiet one would drop them.
        is_live = self._console.is_terminal and not self._console.quiet
        self._bars = Progress(*columns, console=self._console, disable=not is_live, refresh_per_second=5)
        self._rows: dict[tuple[str, ...], tuple[TaskID, float]] = {}
        self._compiled: set[str] = set()
        self._said: set[tuple[tuple[str, ...], str]] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def compiling(self, kernel: str) -> None:
        with self._lock:
            if not self._compiled:
                self._console.print("Compiling kernels for this machine. Later runs reuse them.", soft_wrap=True)
            if kernel not in self._compiled:
                self._console.print(f"  compiling {kernel.strip('_').replace('_', ' ')}", style="dim")
            self._compiled.add(kernel)

    def update(self, event: "engine.Event") -> None:
        from dmlx import engine

        with self._lock:
            if isinstance(event, engine.Note):
                self._note(event.scope[:2], event.text)
            elif isinstance(event, engine.Progress):
                self._advance(event)

    def _note(self, row: tuple[str, ...], text: str) -> None:
        """Once for each model, since its folds and members tend to say the same, but for the figures."""
        if (gist := (row, re.sub(r"\d[\d.,]*", "", text))) not in self._said:
            self._said.add(gist)
            self._console.print(f"{_label(row)}: {printable(text)}" if row else printable(text), soft_wrap=True)

    def _advance(self, event: "engine.Progress") -> None:
        row = event.scope[:_ROW_DEPTH]
        if not event.is_span:
            self._show(row, event.stage.replace("-", " "), event.done, event.total)
        elif not event.done and len(event.scope) == 2:
            self._rows.setdefault(row, (self._bars.add_task(_label(row), stage="", visible=False), time.perf_counter()))
        elif event.done and event.scope in self._rows:
            self._finish(row)

    def _show(self, row: tuple[str, ...], stage: str, done: int, total: int) -> None:
        if row not in self._rows:
            self._rows[row] = self._bars.add_task(_label(row), stage=stage), time.perf_counter()
        for outer in (row[:depth] for depth in range(len(row)) if row[:depth] in self._rows):
            self._bars.update(self._rows[outer][0], visible=False)  # its last stage is over
        # The extra step keeps the row's clock running until its span ends.
        task, text = self._rows[row][0], f"{stage} {done}/{total}"
        self._bars.update(task, completed=done, total=total + 0.01, stage=text, visible=True)

    def _finish(self, row: tuple[str, ...]) -> None:
        task, started = self._rows.pop(row)
        self._bars.remove_task(task)
        if len(row) == 2 or (len(row) > 2 and not self._console.is_terminal):
            self._console.print(f"{_label(row)}: done in {time.perf_counter() - started:.1f} s", soft_wrap=True)


def _label(row: tuple[str, ...]) -> str:
    return printable(", ".join(row[1:] or row))
