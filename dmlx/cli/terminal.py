"""Terminal output.

The ``print_`` functions write results to standard output. The ``show_`` functions and `ProgressDisplay` write to
standard error. Users' text is never read as markup, and its control characters are escaped.
"""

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
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from dmlx.text import printable

if TYPE_CHECKING:
    import pandas as pd

    from dmlx import engine

_MODEL_DEPTH = 2  # the nested spans that name a model: pipeline and model
_ROW_DEPTH = 3  # those that name a progress bar: pipeline, model and fold

# These are shared by all threads, since Dask's threads report progress too.
_quiet = threading.Event()
_verbose = threading.Event()


@contextmanager
def verbosity(quiet: bool = False, verbose: bool = False) -> Iterator[None]:
    """Apply ``--quiet`` and ``--verbose`` while the block runs, and show warnings as plain lines."""
    if quiet:
        _quiet.set()
    if verbose:
        _verbose.set()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    finally:
        _quiet.clear()
        _verbose.clear()


def is_verbose() -> bool:
    """Return whether the command was given ``--verbose``."""
    return _verbose.is_set()


def counted(count: int, noun: str) -> str:
    """Return a text such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _progress_console() -> Console:
    console = _console(stderr=True)
    console.quiet = _quiet.is_set()
    return console


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # a name may be beyond the locale's encoding
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def _lines(text: str) -> str:
    """Indent all the lines of a message but the first, so that none can pass for another message."""
    return "\n  ".join(map(printable, text.split("\n")))


def print_line(text: str) -> None:
    """Print one line. In a terminal it wraps between words, so that no number or path is cut."""
    console = _console()
    line = printable(text)
    if console.is_terminal:
        line = textwrap.fill(line, console.width, break_long_words=False, break_on_hyphens=False)
    console.print(line, soft_wrap=True)


def print_message(text: str) -> None:
    """Print an error or a warning that is part of a result. It may have several lines."""
    _console().print(_lines(text), soft_wrap=True)


def show_note(text: str) -> None:
    """Show a line about the command's progress, unless it is quiet."""
    _progress_console().print(printable(text), soft_wrap=True)


def show_error(text: str) -> None:
    """Show why the command failed."""
    _console(stderr=True).print(f"Error: {_lines(text)}", style="red", soft_wrap=True)


def show_warning(message: Warning | str, *_: object) -> None:
    """Show a warning. This replaces `warnings.showwarning`, which would add a line of dmlx's source."""
    _console(stderr=True).print(f"Warning: {_lines(str(message))}", style="yellow", soft_wrap=True)


def print_json(content: Any) -> None:
    """Print `content` as one JSON value."""
    from dmlx.report.text import json_text

    print(json_text(content, ensure_ascii=True), end="", flush=True)


def print_table(title: str, frame: "pd.DataFrame", figures: Collection[str] = (), has_header: bool = True) -> None:
    """Print a table. Columns of numbers are aligned to the right, and so are the text columns that `figures` names."""
    from dmlx.cli.tables import lay_out

    console = _console()
    console.print(printable(title), style="bold", soft_wrap=not console.is_terminal)
    width = console.width if console.is_terminal else None
    console.width = width or sys.maxsize  # so that a log keeps each row on one line
    for table in lay_out(frame, width, figures):
        table.show_header = has_header
        with console.capture() as captured:
            console.print(table)
        print(*(line.rstrip(" ") for line in captured.get().split("\n")), sep="\n", flush=True)


def print_facts(title: str, facts: Mapping[str, Any]) -> None:
    """Print names and their values as two columns."""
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


class _Bar(NamedTuple):
    task: TaskID
    started: float


class ProgressDisplay:
    """Shows a bar for each running fit, and a line when a model ends. Without a terminal, a line when a fit ends."""

    def __init__(self) -> None:
        self._console = _progress_console()
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TimeElapsedColumn(),
            TextColumn("{task.fields[stage]}", markup=False),
        )
        # While bars are live, rich sends warnings through their console too, and a quiet one would drop them.
        is_live = self._console.is_terminal and not self._console.quiet
        self._progress = Progress(*columns, console=self._console, disable=not is_live, refresh_per_second=5)
        self._bars: dict[tuple[str, ...], _Bar] = {}  # by scope
        self._compiled: set[str] = set()
        self._notes_shown: set[tuple[tuple[str, ...], str]] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def compiling(self, kernel: str) -> None:
        """Explain the wait when the first kernel is compiled. With ``--verbose``, name every kernel."""
        with self._lock:
            if not self._compiled:
                self._print("Compiling the algorithms for this machine. This slows only the first run.")
            if is_verbose() and kernel not in self._compiled:
                self._console.print(f"  compiling {kernel.lstrip('_')}", style="dim")
            self._compiled.add(kernel)

    def update(self, event: "engine.Event") -> None:
        """Show one of the engine's events. Any thread may call this."""
        from dmlx import engine

        with self._lock:
            if isinstance(event, engine.Note) and (is_verbose() or not event.is_plan):
                self._show_note(event.scope[:_MODEL_DEPTH], event.text)
            elif isinstance(event, engine.Progress):
                self._advance(event)

    def _show_note(self, scope: tuple[str, ...], text: str) -> None:
        """Show a note once for each model, since its folds and members repeat it with other numbers."""
        key = (scope, re.sub(r"\d[\d.,]*", "", text))
        if key not in self._notes_shown:
            self._notes_shown.add(key)
            self._print(f"{_label(scope)}: {printable(text)}" if scope else printable(text))

    def _advance(self, event: "engine.Progress") -> None:
        if not event.is_span:
            if not event.is_covered(_ROW_DEPTH):
                self._move_bar(event.scope[:_ROW_DEPTH], event.stage, event.done, event.total)
        elif event.done:
            if event.scope in self._bars:
                self._finish(event.scope)
        elif len(event.scope) == _MODEL_DEPTH:
            self._bar(event.scope)  # this starts the model's clock

    def _bar(self, scope: tuple[str, ...]) -> _Bar:
        if scope not in self._bars:
            task = self._progress.add_task(_label(scope), stage="", visible=False)
            self._bars[scope] = _Bar(task, time.perf_counter())
        return self._bars[scope]

    def _move_bar(self, scope: tuple[str, ...], stage: str, done: int, total: int) -> None:
        for depth in range(len(scope)):
            if outer := self._bars.get(scope[:depth]):
                self._progress.update(outer.task, visible=False)  # its last stage is over
        # A whole reduction is reported as its last task, so "score-merge 0/1" is shown as "score".
        name = stage.removesuffix("-merge").replace("-", " ")
        text = name if total == 1 else f"{name} {done}/{total}"
        # A bar that is never quite complete keeps its clock running until its span ends.
        self._progress.update(self._bar(scope).task, completed=done, total=total + 0.01, stage=text, visible=True)

    def _finish(self, scope: tuple[str, ...]) -> None:
        bar = self._bars.pop(scope)
        self._progress.remove_task(bar.task)
        is_fold = len(scope) > _MODEL_DEPTH
        if len(scope) == _MODEL_DEPTH or (is_fold and not self._console.is_terminal):
            self._print(f"{_label(scope)}: done in {time.perf_counter() - bar.started:.1f} s")

    def _print(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)


def _label(scope: tuple[str, ...]) -> str:
    """Return a text such as "forest, fold 2". The pipeline's name appears only if there is nothing else."""
    return printable(", ".join(scope[1:] or scope))
