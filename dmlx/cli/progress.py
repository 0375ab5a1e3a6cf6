"""Showing a command's progress on standard error: a live line for each running fit, and a line when one ends."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from dmlx import engine
from dmlx.cli import terminal
from dmlx.cluster.status import MODEL_DEPTH, CurveStatus, Tracker
from dmlx.cluster.steps import StepStatus, score_text, shares_text, speed_text, stage_text, time_left_text
from dmlx.text import printable

_CURVE_MARKS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 16
_BAR_WIDTH = 10


@contextmanager
def showing_progress(tracker: Tracker | None = None) -> Iterator["ProgressDisplay"]:
    """Show what the engine does while the block runs. A `tracker` must already listen to the engine."""
    display = ProgressDisplay(tracker or Tracker())
    with (
        nullcontext() if tracker else engine.listening(display.tracker.update),
        engine.listening(display.update),
        display.live(),
    ):
        yield display


class ProgressDisplay:
    """Shows a tracker's running fits, and a line when a model or a fold ends."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._console = terminal.progress_console()
        self._compiled: set[str] = set()
        self._notes_shown: set[tuple[tuple[str, ...], str]] = set()
        self._lock = threading.Lock()

    @contextmanager
    def live(self) -> Iterator[None]:
        """On a terminal, keep `running_fits` at its foot while the block runs."""
        # Meanwhile rich sends warnings through this console too, and a quiet one would drop them.
        is_live = self._console.is_terminal and not self._console.quiet
        live = Live(console=self._console, get_renderable=self.running_fits, transient=True) if is_live else None
        with live or nullcontext():
            yield

    def running_fits(self) -> RenderableType:
        """Return a line for each running fit, another for its curve and its workers, and the run's workers."""
        summary = self.tracker.summary()
        grid = Table.grid(Column(no_wrap=True), Column(width=_BAR_WIDTH), Column(), padding=(0, 1))
        for step in summary["steps"]:
            if step["state"] == "running" and step["stage"]:
                self._add_rows(grid, step, [curve for curve in summary["curves"] if curve["path"] == step["path"]])
        shares = self.tracker.task_shares
        if len(shares) < 2 or not grid.row_count:
            return grid
        return Group(grid, Text(f"Workers' shares of task time: {shares_text(shares)}", "dim"))

    def _add_rows(self, grid: Table, step: StepStatus, curves: list[CurveStatus]) -> None:
        bar = ProgressBar(step["total"] or 1, step["done"] if step["total"] else 0, _BAR_WIDTH)
        label = Text(printable(", ".join(step["path"])))
        label.truncate(max(16, self._console.width // 4), overflow="ellipsis")
        grid.add_row(label, bar, Text(_listed(stage_text(step), speed_text(step), time_left_text(step))))
        if curves:
            grid.add_row("", "", Text(self._curve_text(curves[-1]), "dim"))
        if len(step["shares"]) > 1:
            grid.add_row("", "", Text(f"workers' shares of rows: {shares_text(step['shares'])}", "dim"))

    def _curve_text(self, curve: CurveStatus) -> str:
        values = [value for _, value in curve["points"]]
        text = f"{printable(curve['name'])} {values[-1]:.4g}"
        return text if self._console.options.ascii_only else f"{text} {sparkline(values)}"

    def compiling(self, kernel: str) -> None:
        """Explain the wait when the first kernel is compiled. With ``--verbose``, name every kernel."""
        with self._lock:
            if not self._compiled:
                self._print("Compiling the algorithms for this machine. This slows only the first run.")
            if terminal.is_verbose() and kernel not in self._compiled:
                self._console.print(f"  compiling {kernel.lstrip('_')}", style="dim")
            self._compiled.add(kernel)

    def update(self, event: engine.Event) -> None:
        """Show one of the engine's events, which the tracker has already seen. Any thread may call this."""
        with self._lock:
            if isinstance(event, engine.Note) and (terminal.is_verbose() or not event.is_plan):
                self._show_note(event.scope[:MODEL_DEPTH], event.text)
            elif isinstance(event, engine.Progress) and event.is_span and event.done:
                self._show_end(event.scope)

    def _show_note(self, scope: tuple[str, ...], text: str) -> None:
        """Show a note once for each model, since its folds and members repeat it with other numbers."""
        key = (scope, re.sub(r"\d[\d.,]*", "", text))
        if key not in self._notes_shown:
            self._notes_shown.add(key)
            self._print(f"{_label(scope)}: {printable(text)}" if scope else printable(text))

    def _show_end(self, scope: tuple[str, ...]) -> None:
        """Show that a model or a scored fold has ended. A log, which has no live lines, also gets the other fits."""
        step = self.tracker.step(scope)
        if step is None or len(scope) < MODEL_DEPTH:
            return
        if len(scope) == MODEL_DEPTH or step["scores"] or not self._console.is_terminal:
            self._print(_listed(f"{_label(scope)}: done in {step['seconds']:.1f} s", printable(score_text(step))))

    def _print(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)


def sparkline(values: list[float]) -> str:
    """Return a small chart of evenly spaced `values`, with the first and the last."""
    width = min(_CURVE_WIDTH, len(values))
    shown = [values[place * (len(values) - 1) // max(1, width - 1)] for place in range(width)]
    low = min(shown) / 2  # halved, so that no difference overflows
    spread = max(shown) / 2 - low or 1
    return "".join(_CURVE_MARKS[round((value / 2 - low) / spread * (len(_CURVE_MARKS) - 1))] for value in shown)


def _listed(*texts: str) -> str:
    return ", ".join(filter(None, texts))


def _label(scope: tuple[str, ...]) -> str:
    """Return a text such as "forest, fold 2". The pipeline's name appears only if there is nothing else."""
    return printable(", ".join(scope[1:] or scope))
