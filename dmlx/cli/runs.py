"""The commands that run a pipeline and follow runs: ``run``, ``submit``, ``status`` and ``cancel``."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dmlx.cli import terminal
from dmlx.cli.options import (
    File,
    Json,
    MemoryLimit,
    Overwrite,
    Quiet,
    RequiredScheduler,
    Scheduler,
    Settings,
    Threads,
    Verbose,
    Workers,
    in_this_process,
    on_cluster,
    plain_errors,
    probe_of,
)
from dmlx.errors import DmlxError, RunCancelledError, RunError
from dmlx.garbage import lasting_imports

if TYPE_CHECKING:
    from dmlx.cluster.clients import Client
    from dmlx.cluster.runs import RegistryClient
    from dmlx.cluster.status import RunStatus, Tracker
    from dmlx.cluster.steps import StepStatus
    from dmlx.pipeline.file import PipelineFile
    from dmlx.pipeline.findings import RunFindings
    from dmlx.pipeline.folder import RunFolder
    from dmlx.pipeline.preparation import Run
    from dmlx.pipeline.runner import ModelStep

Out = Annotated[
    str | None,
    typer.Option(
        help="The folder for the results: a path or URL.", metavar="FOLDER", show_default="runs/NAME-DATE-TIME"
    ),
]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run to its end, and fail unless it succeeds.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue an interrupted run from its checkpoints.")]
Profile = Annotated[bool, typer.Option("--profile", help="Save Dask's performance report as profile.html.")]
Mlflow = Annotated[
    str | None, typer.Option(help="Also log the parameters, scores, report and models to MLflow.", metavar="URI")
]


def run(
    file: File,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    settings: Settings = None,
    profile: Profile = False,
    mlflow: Mlflow = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Cross-validate a pipeline's models, fit them on all rows, and write scores, models and a report."""
    with plain_errors(), terminal.verbosity(quiet, verbose), preparing_workers(scheduler):
        with lasting_imports():
            from dmlx.pipeline import preparation

        prepared = preparation.prepare(file, settings)
        cluster = (scheduler, workers, threads, memory_limit)
        carry_out(prepared, cluster, out, overwrite, resume, as_json, profile, mlflow=mlflow)


def carry_out(
    prepared: "Run",
    options: tuple[str | None, int | None, int | None, str | None],
    out: str | None,
    overwrite: bool,
    resume: bool,
    as_json: bool,
    profile: bool = False,
    run_model: "ModelStep | None" = None,
    mlflow: str | None = None,
) -> None:
    """Do a run, and print its results. `options` are the scheduler, workers, threads and memory limit, if given."""
    with lasting_imports():
        from dmlx.pipeline import compiling, costs, folder, record, tracking

    mlflow_log = None if mlflow is None else tracking.MlflowLog(mlflow, prepared)
    scheduler = options[0]
    needs_cluster = profile or any(option is not None for option in options) or costs.needs_cluster(prepared)
    findings = None
    with folder.opened(prepared, out, overwrite, resume) as destination:
        cluster = partial(on_cluster, *options, name=prepared.file.name, reading=prepared.table, out=destination.name)
        if not destination.is_finished:
            with (
                compiling.compiling_ahead(prepared, is_local=scheduler is None) as compile_ahead,
                (cluster if needs_cluster else in_this_process)(on_compile=compile_ahead) as tracker,
            ):
                findings = _execute(prepared, destination, tracker, profile, run_model)
    if as_json:
        metrics = destination.metrics() if findings is None else record.metrics_of(findings)
        logged = {} if mlflow_log is None else {"mlflow": mlflow_log.log(destination)}
        terminal.print_json({"folder": destination.name, "files": destination.files} | metrics | logged)
        return
    _print_findings(findings, destination)
    if mlflow_log is not None:
        _print_logged(**mlflow_log.log(destination))


def _print_logged(uri: str, run_id: str, models: dict[str, str | None]) -> None:
    terminal.print_facts(f"Logged to MLflow at {uri}", {"(run)": run_id} | models)


def _print_findings(findings: "RunFindings | None", destination: "RunFolder") -> None:
    """Print a run's results. There are no `findings` if it had finished before."""
    if findings is None:
        terminal.print_line(f"The run in {destination.name} has already finished: {', '.join(destination.files)}")
        return
    for line in findings.preamble():
        terminal.print_line(line)
    for listing in findings.tables():
        terminal.print_table(listing.title, listing.frame)
    for answer in findings.verdict.answers:
        terminal.print_line(answer.text)
    terminal.print_line(f"Wrote {destination.name}: {', '.join(destination.files)}")


def preparing_workers(scheduler: str | None) -> AbstractContextManager[None]:
    """Have a local cluster's imports made on another core, while this process makes its own."""
    if scheduler is not None:
        return nullcontext()
    from dmlx.cluster.processes import forking_workers

    return forking_workers("dmlx.cli.worker_imports")


def _execute(
    prepared: "Run", destination: "RunFolder", tracker: "Tracker", profile: bool, run_model: "ModelStep | None" = None
) -> "RunFindings":
    with lasting_imports():
        from dmlx.pipeline import runner

    with _profiling(destination) if profile else nullcontext():
        findings = runner.execute(prepared, destination, run_model)
    tracker.order_scores(list(findings.outcomes))
    return findings


def _profiling(destination: "RunFolder") -> AbstractContextManager[None]:
    from dmlx.cluster.clients import profiling  # which imports `distributed`, as a short run need not

    return profiling(partial(destination.write, "profile.html"))


def submit(
    file: File,
    scheduler: RequiredScheduler,
    out: Annotated[
        str,
        typer.Option(help="The folder for the results: a URL, or a path on the scheduler's machine.", metavar="FOLDER"),
    ],
    resume: Resume = False,
    overwrite: Overwrite = False,
    settings: Settings = None,
    profile: Profile = False,
    wait: Wait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Start a pipeline on a running cluster and print the run's id. The run goes on after this command ends."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        from dmlx.cluster.clients import remote_cluster
        from dmlx.cluster.runs import RegistryClient
        from dmlx.pipeline.file import read_pipeline

        pipeline = _with_absolute_paths(read_pipeline(file, settings))
        out = _absolute(out)
        with remote_cluster(scheduler, libraries=False) as client:
            runs = RegistryClient(client)
            run_id = runs.submit(pipeline.name, out, partial(_drive, pipeline, out, overwrite, resume, profile))
            if not as_json:
                terminal.print_line(run_id)
            _after_submitting(runs, run_id, wait, as_json)


def _with_absolute_paths(file: "PipelineFile") -> "PipelineFile":
    """Return the pipeline with data paths that do not depend on this process's working folder."""
    from dmlx.pipeline.sources import source_paths

    def section(spec: Any, *place: str) -> Any:
        return spec.model_copy(update={"path": [_absolute(path) for path in source_paths(file, spec, place)]})

    tables = {name: section(spec, "tables", name) for name, spec in file.spec.tables.items()}
    return replace(file, spec=file.spec.model_copy(update={"tables": tables, "data": section(file.spec.data, "data")}))


def _absolute(path: str) -> str:
    from dmlx.pipeline.sources import is_local

    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def _drive(
    file: "PipelineFile", out: str, overwrite: bool, resume: bool, profile: bool, client: "Client", tracker: "Tracker"
) -> None:
    """Carry out a submitted run. This is called in the driver, on the scheduler's machine."""
    from dmlx.cluster.runs import wait_until_ready
    from dmlx.pipeline import folder, preparation

    prepared = preparation.prepare_file(file)
    with folder.opened(prepared, out, overwrite, resume) as destination:
        wait_until_ready(client, tracker, probe_of(prepared.table))
        if not destination.is_finished:
            _execute(prepared, destination, tracker, profile)
            return
        for model, metrics in destination.metrics()["models"].items():
            for metric, score in metrics["scores"].items():
                tracker.add_score(model, metric, score["mean"], score["low"], score["high"])


def status(
    scheduler: RequiredScheduler,
    run_id: Annotated[
        str | None, typer.Argument(help="A run's id. Without it, all runs are listed.", metavar="[ID]")
    ] = None,
    wait: Wait = False,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """List the runs on a cluster, or show the progress, scores and error of one."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        if wait and run_id is None:
            raise DmlxError("--wait needs the id of a run.")
        with _registry_of(scheduler) as runs:
            if run_id is not None and wait:
                _print_outcome(_follow(runs, run_id), as_json)
            elif as_json:
                terminal.print_json(runs.statuses() if run_id is None else runs.status(run_id))
            elif run_id is None:
                _print_runs(runs.statuses())
            else:
                _print_run(runs.status(run_id))


def cancel(
    run_id: Annotated[str, typer.Argument(help="A run's id, from `dmlx submit` or `dmlx status`.", metavar="ID")],
    scheduler: RequiredScheduler,
    as_json: Json = False,
) -> None:
    """Stop a run on a cluster. Its finished work is kept, so --resume can continue it."""
    with plain_errors(), terminal.verbosity(), _registry_of(scheduler) as runs:
        ended = runs.cancel(run_id)
        if as_json:
            terminal.print_json(ended)
        elif ended["state"] == "cancelled":
            terminal.print_line(f"Cancelled the run {run_id}.")
        else:
            terminal.print_line(f"The run {run_id} had already ended, as {ended['state']!r}.")


def _after_submitting(runs: "RegistryClient", run_id: str, wait: bool, as_json: bool) -> None:
    """Wait until the run has passed its checks or, with `wait`, until it has ended."""
    from dmlx.cluster.status import ACTIVE
    from dmlx.engine.connection import page_link

    with _only_watching(run_id):
        run = next(run for run in runs.follow(run_id) if run["state"] != "starting")
    if run["state"] in ACTIVE:
        waiting = " It is waiting for a worker." if run["state"] == "waiting" else ""
        terminal.show_note(f"Submitted {run['name']}, which writes to {_folder(run)}.{waiting}")
        terminal.show_note(f"Follow it with `dmlx status {run_id}`, or at {page_link(runs.client)}")
    if wait:
        _print_outcome(_follow(runs, run_id), as_json)
        return
    if as_json:
        terminal.print_json(run)
    if run["state"] not in ACTIVE:
        _raise_unless_done(run)


@contextmanager
def _registry_of(scheduler: str) -> Iterator["RegistryClient"]:
    from dmlx.cluster.runs import RegistryClient
    from dmlx.engine.connection import connected

    with connected(scheduler) as client:
        yield RegistryClient(client)


@contextmanager
def _only_watching(run_id: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        terminal.show_note(f"The run goes on. `dmlx cancel {run_id}` stops it.")
        raise


def _follow(runs: "RegistryClient", run_id: str) -> "RunStatus":
    """Show a line for each note and finished step, until the run ends. Return its last status."""
    shown = set[str]()
    with _only_watching(run_id):
        for run in runs.follow(run_id):
            done = [step for step in run["steps"] if step["path"] and step["state"] == "done"]
            done.sort(key=lambda step: -len(step["path"]))
            for line in [*_notes(run), *map(_end_text, done)]:
                if line not in shown:
                    shown.add(line)
                    terminal.show_note(line)
    return run


def _print_outcome(run: "RunStatus", as_json: bool) -> None:
    if as_json:
        terminal.print_json(run)
    elif run["state"] == "done":
        _print_rows("Scores", run["scores"])
        if run["out"]:
            terminal.print_line(f"Wrote {_folder(run)}")
    _raise_unless_done(run)


def _raise_unless_done(run: "RunStatus") -> None:
    if run["state"] != "done":
        kind = RunCancelledError if run["state"] == "cancelled" else RunError
        raise kind(f"The run {run['id']} on {run['host']} ended as {run['state']!r}. {run['error'] or ''}".strip())


def _print_runs(runs: list["RunStatus"]) -> None:
    if not runs:
        terminal.print_line("This scheduler has had no runs since it started.")
    _print_rows(
        "Runs", [{key: dict(run)[key] for key in ("id", "name", "state", "started", "seconds")} for run in runs]
    )


def _print_run(run: "RunStatus") -> None:
    terminal.print_line(f"Run {run['id']} of {run['name']}: {run['state']}, after {run['seconds']:,.0f} s")
    if run["out"]:
        terminal.print_line(f"Folder: {_folder(run)}")
    for note in _notes(run):
        terminal.print_message(note)
    _print_rows("Steps", [_row(step) for step in run["steps"]])
    _print_rows("Scores", run["scores"])
    if run["error"]:
        terminal.print_message(f"Error: {run['error']}")


def _notes(run: "RunStatus") -> list[str]:
    hidden = [] if terminal.is_verbose() else run.get("plans", [])  # an older scheduler does not mark them
    return [note for note in run["notes"] if note not in hidden]


def _end_text(step: "StepStatus") -> str:
    from dmlx.cluster.steps import score_text

    return ", ".join(filter(None, [f"{_label(step)}: done in {step['seconds']} s", score_text(step)]))


def _row(step: "StepStatus") -> dict[str, Any]:
    from dmlx.cluster.steps import score_text, speed_text, stage_text, time_left_text

    progress = ", ".join(filter(None, [stage_text(step), speed_text(step), time_left_text(step), score_text(step)]))
    return {"step": _label(step), "state": step["state"], "progress": progress, "seconds": step["seconds"]}


def _label(step: "StepStatus") -> str:
    return ", ".join(step["path"]) or "whole run"


def _folder(run: "RunStatus") -> str:
    out = str(run["out"])
    return out if "://" in out else f"{out} on {run['host']}"


def _print_rows(title: str, rows: list[Any]) -> None:
    if rows:
        import pandas as pd

        terminal.print_table(title, pd.DataFrame(rows))
