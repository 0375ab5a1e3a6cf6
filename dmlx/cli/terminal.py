"""Terminal output.

The ``print_`` functions write results to standard output. The ``show_`` functions write to standard error.
Users' text is never read as markup, and its control characters are escaped.
"""

import io
import json
import sys
import textwrap
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rich.console import Console

from dmlx.text import printable

if TYPE_CHECKING:
    import pandas as pd

# These are shared by all threads, since Dask's threads report progress too.
_quiet = threading.Event()
_verbose = threading.Event()
_json_due = threading.Event()  # the command was given --json, and has not printed its one value yet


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


def progress_console() -> Console:
    """Return a console for standard error, which is silent under ``--quiet``."""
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
    progress_console().print(printable(text), soft_wrap=True)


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
    _json_due.clear()


def expect_json(is_expected: bool) -> None:
    """Say whether the command that is about to start was given ``--json``."""
    if is_expected:
        _json_due.set()
    else:
        _json_due.clear()


def print_json_error(message: str, kind: str, status: object) -> None:
    """Under ``--json``, print why the command failed, unless it has printed a result that says so."""
    if _json_due.is_set():
        _json_due.clear()
        with suppress(OSError):  # standard output may be the very thing that failed
            print(json.dumps({"error": message, "kind": kind, "exit_status": status}, indent=2), flush=True)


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
