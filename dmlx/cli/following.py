"""The commands that follow a scheduler's runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dmlx.cli import terminal
from dmlx.cli.options import RequiredScheduler, plain_errors
from dmlx.cli.scripting import Json, Quiet
from dmlx.errors import DmlxError

if TYPE_CHECKING:
    from dmlx.cluster.runs import RegistryClient
    from dmlx.cluster.status import RunStatus, StepStatus

Wait = Annotated[bool, typer.Option("--wait", help="Follow the run to its end, and fail unless it is done.")]


def status(
    scheduler: RequiredScheduler,
    run_id: Annotated[str | None, typer.Argument(help="A run. Without it, all are listed.", metavar="[ID]")] = None,
    wait: Wait = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """List a scheduler's runs, or show one's steps, scores and error."""
    with plain_errors(), terminal.speaking(quiet):
        if wait and run_id is None:
            raise DmlxError("--wait needs the id of a run.")
        with _runs_of(scheduler) as runs:
            if run_id is None:
                (terminal.print_json if as_json else _list)(runs.statuses())
            elif wait:
                _conclude(_followed(runs, run_id), as_json)
            else:
                (terminal.print_json if as_json else _show)(runs.status(run_id))


def cancel(
    run_id: Annotated[str, typer.Argument(help="A run.", metavar="ID")],
    scheduler: RequiredScheduler,
    as_json: Json = False,
) -> None:
    """Stop a run and its tasks. What it has finished stays in its folder, for --resume."""
    with plain_errors(), terminal.speaking(), _runs_of(scheduler) as runs:
        ended = runs.cancel(run_id)
        if as_json:
            terminal.print_json(ended)
        elif ended["state"] == "cancelled":
            terminal.say(f"Cancelled the run {run_id}.")
        else:
            terminal.say(f"The run {run_id} had already ended, as {ended['state']!r}.")


def after_submitting(runs: "RegistryClient", run_id: str, wait: bool, as_json: bool) -> None:
    """Stay until the run has passed its checks or, with `wait`, has ended."""
    from dmlx.cluster.status import ACTIVE
    from dmlx.engine.connection import page_link

    with _only_watching(run_id):
        run = next(run for run in runs.follow(run_id) if run["state"] != "starting")
    if run["state"] in ACTIVE:
        waiting = " It is waiting for a worker." if run["state"] == "waiting" else ""
        terminal.note(f"Submitted {run['name']}, which writes to {_folder(run)}.{waiting}")
        terminal.note(f"Follow it with `dmlx status {run_id}`, or at {page_link(runs.client)}")
    if wait:
        _conclude(_followed(runs, run_id), as_json)
        return
    if as_json:
        terminal.print_json(run)
    if run["state"] not in ACTIVE:
        _raise_unless_done(run)


@contextmanager
def _runs_of(scheduler: str) -> Iterator["RegistryClient"]:
    from dmlx.cluster.runs import RegistryClient
    from dmlx.engine.connection import connected

    with connected(scheduler) as client:
        yield RegistryClient(client)


@contextmanager
def _only_watching(run_id: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        terminal.note(f"The run goes on. `dmlx cancel {run_id}` stops it.")
        raise


def _followed(runs: "RegistryClient", run_id: str) -> "RunStatus":
    """The run's last status. Until then, a line for each note and finished step."""
    said = set[str]()
    with _only_watching(run_id):
        for run in runs.follow(run_id):
            done = [step for step in run["steps"] if step["path"] and step["state"] == "done"]
            done.sort(key=lambda step: -len(step["path"]))
            for line in [*run["notes"], *(f"{_label(step)}: done in {step['seconds']} s" for step in done)]:
                if line not in said:
                    said.add(line)
                    terminal.note(line)
    return run


def _conclude(run: "RunStatus", as_json: bool) -> None:
    if as_json:
        terminal.print_json(run)
    elif run["state"] == "done":
        _print_rows("Scores", run["scores"])
        if run["out"]:
            terminal.say(f"Wrote {_folder(run)}")
    _raise_unless_done(run)


def _raise_unless_done(run: "RunStatus") -> None:
    if run["state"] != "done":
        raise DmlxError(f"The run {run['id']} on {run['host']} ended as {run['state']!r}. {run['error'] or ''}".strip())


def _list(runs: list["RunStatus"]) -> None:
    if not runs:
        terminal.say("This scheduler has had no runs since it started.")
    _print_rows(
        "Runs", [{key: dict(run)[key] for key in ("id", "name", "state", "started", "seconds")} for run in runs]
    )


def _show(run: "RunStatus") -> None:
    terminal.say(f"Run {run['id']} of {run['name']}: {run['state']}, after {run['seconds']:,.0f} s")
    if run["out"]:
        terminal.say(f"Folder: {_folder(run)}")
    for note in run["notes"]:
        terminal.say_message(note)
    _print_rows("Steps", [_row(step) for step in run["steps"]])
    _print_rows("Scores", run["scores"])
    if run["error"]:
        terminal.say_message(f"Error: {run['error']}")


def _row(step: "StepStatus") -> dict[str, Any]:
    stage = f"{step['stage']} {step['done']}/{step['total']}" if step["stage"] else ""
    return {"step": _label(step), "state": step["state"], "stage": stage, "seconds": step["seconds"]}


def _label(step: "StepStatus") -> str:
    return ", ".join(step["path"]) or "whole run"


def _folder(run: "RunStatus") -> str:
    out = str(run["out"])
    return out if "://" in out else f"{out} on {run['host']}"


def _print_rows(title: str, rows: list[Any]) -> None:
    if rows:
        import pandas as pd

        terminal.print_table(title, pd.DataFrame(rows))
