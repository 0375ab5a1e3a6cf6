import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pandas as pd
import pytest
from rich.cells import cell_len
from rich.console import Console

from dmlx import engine
from dmlx.cli import terminal
from dmlx.cli.progress import showing_progress
from dmlx.cluster import steps
from dmlx.engine import context

HOSTILE = "[bold]:smile:{0}\x1b[2J\r\n\x9b\u202e"
SHOWN = r"[bold]:smile:{0}\x1b[2J\r\n\x9b\u202e"

HELP = """
import sys
from typer.main import get_command
from dmlx.cli.main import app
for words in [[], *([name] for name in get_command(app).commands)]:
    app([*words, "--help"], standalone_mode=False)
heavy = {"numpy", "pandas", "pyarrow", "dask", "sklearn", "numba", "fsspec", "matplotlib", "ruamel"}
sys.exit(sorted(heavy & set(sys.modules)) or 0)
"""


@pytest.fixture
def screen(monkeypatch, capsys):
    """What a terminal of 80 columns shows, less its colours."""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    return lambda: re.sub(r"\x1b\[[\d;]*m", "", "".join(capsys.readouterr()))


def test_no_commands_help_loads_anything_heavy():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--target" in done.stdout


def test_markup_and_control_characters_stay_text(screen):
    terminal.print_line(HOSTILE)
    terminal.show_note(HOSTILE)
    terminal.print_facts(HOSTILE, {HOSTILE: 1})
    terminal.print_table("", pd.DataFrame({HOSTILE: [HOSTILE]}))
    assert screen().count(SHOWN) == 6
    terminal.show_error(HOSTILE)
    assert screen() == "Error: " + SHOWN.replace(r"\n", "\n  ") + "\n"
    terminal.print_json([HOSTILE])
    assert screen().replace("\n", "").isprintable()


def test_a_wide_table_keeps_its_figures_whole_within_the_terminal(screen):
    figures = {f"figure number {number}": [1_234_567 + number, 7_654_321 + number] for number in range(12)}
    terminal.print_table("", pd.DataFrame({"model": ["森林", "森林"], "metric": ["x" * 90, "y"]} | figures))
    lines = screen().split("\n")
    assert max(map(cell_len, lines)) <= 80
    for first, second in figures.values():
        assert any(line.startswith("森林   xxx") and f"{first:,}" in line for line in lines)
        assert any(line.startswith("森林   y") and f"{second:,}" in line for line in lines)


@pytest.mark.parametrize("quiet", [False, True])
def test_a_models_note_is_shown_once_and_its_points_never(capsys, quiet):
    with terminal.verbosity(quiet), showing_progress(), engine.span("run"), engine.span(HOSTILE):
        for fold in ("fold 1", "fold 2"):
            with engine.span(fold):
                engine.report_note(f"{fold} stays spread")
                engine.report_point("training loss", 1, 0.5)
    out, err = capsys.readouterr()
    ends = f"{SHOWN}, fold 1: done in {SHOWN}, fold 2: done in {SHOWN}: done in "
    assert (out, re.sub(r"[\d.]+ s\n", "", err)) == ("", "" if quiet else f"{SHOWN}: fold 1 stays spread\n{ends}")


def test_quiet_keeps_warnings(screen):
    with terminal.verbosity(quiet=True), showing_progress():
        warnings.warn("no convergence", stacklevel=1)
    assert screen() == "Warning: no convergence\n"


def test_a_sentence_wraps_between_its_words(screen):
    terminal.print_line("1,000 " * 20 + "a-" * 50)
    assert [line.split() for line in screen().splitlines()] == [["1,000"] * 13, ["1,000"] * 7, ["a-" * 50]]


@pytest.mark.parametrize("verbose", [False, True])
def test_plans_and_the_names_of_kernels_need_verbose(capsys, verbose):
    with terminal.verbosity(verbose=verbose), showing_progress() as display, engine.span("run"):
        for kernel in ("_first", "second", "_first"):
            display.compiling(kernel)
        engine.report_note("Plan: spread.")
        engine.report_note("Suspected leak: 'x'.")
    first, *details, last = capsys.readouterr().err.splitlines()
    assert first.startswith("Compiling the algorithms")
    assert details == (["  compiling first", "  compiling second", "run: Plan: spread."] if verbose else [])
    assert last == "run: Suspected leak: 'x'."


def live_lines(display):
    """Return the lines at the foot of the terminal, with a bar in place of each gap or progress bar."""
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(display.running_fits())
    return [re.sub(r" [ ━╸╺]+ ", " | ", line.strip()) for line in captured.get().splitlines()]


def one_pass():
    return engine.compute_one(engine.stage("one-pass")(abs, -1))


def test_the_display_shows_only_what_is_running():
    with showing_progress() as display, engine.span("run"), engine.span("forest"):
        one_pass()
        with engine.span("fold 1"):
            one_pass()
            assert live_lines(display) == ["forest, fold 1 | one pass"]
        assert live_lines(display) == []


def test_a_loop_keeps_its_bar_during_its_passes_but_a_fold_inside_it_gets_another():
    def rounds(rows, finished, inner_span):
        for _ in range(2):
            with engine.span(inner_span):
                one_pass()
                shown = live_lines(display)
            yield shown

    with showing_progress() as display, engine.span("run"), engine.span("model"):
        assert engine.iterate("search", rounds, None, "fold 1", total=2) == [["model, fold 1 | one pass"]] * 2
        with engine.span("all rows"):
            shown = engine.iterate("rounds", rounds, None, "member", total=2)
            assert shown == [["model, all rows | rounds 0/2"], ["model, all rows | rounds 1/2"]]
            one_pass()
            assert live_lines(display) == ["model, all rows | one pass"]


def test_a_fit_shows_its_rounds_speed_time_left_curve_and_shares_and_then_its_score(screen, monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(steps, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def rounds(rows, finished):
        context.report_shares({"b": 0.75, "a": 0.25})
        for number in range(1, 5):
            clock.now += 2
            engine.report_point("loss", number, 8 - 2 * number)
            yield live_lines(display)

    with showing_progress() as display, engine.span("run"), engine.span("model"), engine.span("fold 1"):
        engine.report_rows(3_000_000)
        *_, last = engine.iterate("rounds", rounds, None, total=10)
        engine.report_score("f1", 0.123456)
    assert last == [
        "model, fold 1 | rounds 4/10, 1.5M rows/s, 12 s left",
        "loss 0 █▆▃▁",
        "workers' shares of rows: 25% 75%",
    ]
    assert "model, fold 1: done in 8.0 s, f1 0.1235\n" in screen()
