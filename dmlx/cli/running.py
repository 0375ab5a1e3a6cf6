"""The commands that run a pipeline: driven from this process, or handed to a cluster."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dmlx.cli import following, terminal
from dmlx.cli.options import (
    MemoryLimit,
    Overwrite,
    RequiredScheduler,
    Scheduler,
    Threads,
    Workers,
    cluster,
    plain_errors,
    probe_of,
)
from dmlx.cli.scripting import Json, Quiet, Settings

if TYPE_CHECKING:
    from distributed import Client

    from dmlx.cluster.status import Tracker
    from dmlx.pipeline.file import PipelineFile
    from dmlx.pipeline.findings import RunFindings
    from dmlx.pipeline.folder import RunFolder
    from dmlx.pipeline.preparation import Run

File = Annotated[Path, typer.Argument(help="A pipeline file.", metavar="FILE")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the folder's run, unless it has finished.")]
Profile = Annotated[bool, typer.Option("--profile", help="Save Dask's performance report as profile.html.")]


def run(
    file: File,
    out: Annotated[
        str | None, typer.Option(help="The run folder: a path or URL.", show_default="runs/NAME-DATE-TIME")
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    settings: Settings = None,
    profile: Profile = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Cross-validate a pipeline's models, fit them on all rows, and write scores, models and a report."""
    with plain_errors(), terminal.speaking(quiet):
        from dmlx.pipeline import folder, preparation, record

        prepared = preparation.prepare(file, settings)
        computing = partial(cluster, scheduler, workers, threads, memory_limit)
        with folder.opened(prepared, out, overwrite, resume) as destination:
            if destination.is_finished:
                _print_finished(destination, as_json)
                return
            with computing(name=prepared.file.name, reading=prepared.table, out=destination.name) as tracker:
                findings = _execute(prepared, destination, tracker, profile)
        if as_json:
            terminal.print_json({"folder": destination.name, "files": destination.files} | record.metrics_of(findings))
            return
        for line in findings.preamble():
            terminal.say(line)
        for listing in findings.tables():
            terminal.print_table(listing.title, listing.frame)
        for answer in findings.verdict.answers:
            terminal.say(answer.text)
        terminal.say(f"Wrote {destination.name}: {', '.join(destination.files)}")


def _print_finished(destination: "RunFolder", as_json: bool) -> None:
    if as_json:
        terminal.print_json({"folder": destination.name, "files": destination.files} | destination.metrics())
    else:
        terminal.say(f"The run in {destination.name} has already finished: {', '.join(destination.files)}")


def _execute(prepared: "Run", destination: "RunFolder", tracker: "Tracker", profile: bool) -> "RunFindings":
    from dmlx.cluster.clients import profiling
    from dmlx.pipeline import runner

    with profiling(partial(destination.write, "profile.html")) if profile else nullcontext():
        findings = runner.execute(prepared, destination)
    for model, outcome in findings.outcomes.items():
        for metric, row in outcome.validation.summary.iterrows() if outcome.validation else ():
            tracker.add_score(model, str(metric), row.get("mean"), row.get("low"), row.get("high"))
    return findings


def submit(
    file: File,
    scheduler: RequiredScheduler,
    out: Annotated[str, typer.Option(help="The run folder: a URL, or a path on the scheduler's machine.")],
    resume: Resume = False,
    overwrite: Overwrite = False,
    settings: Settings = None,
    profile: Profile = False,
    wait: following.Wait = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Hand a pipeline to a cluster, which runs it with no client. Prints the run's id."""
    with plain_errors(), terminal.speaking(quiet):
        from dmlx.cluster.clients import remote_cluster
        from dmlx.cluster.runs import RegistryClient
        from dmlx.pipeline.file import read_pipeline

        pipeline, out = _portable(read_pipeline(file, settings)), _absolute(out)
        with remote_cluster(scheduler, libraries=False) as client:
            runs = RegistryClient(client)
            run_id = runs.submit(pipeline.name, out, partial(_drive, pipeline, out, overwrite, resume, profile))
            if not as_json:
                terminal.say(run_id)
            following.after_submitting(runs, run_id, wait, as_json)


def _portable(file: "PipelineFile") -> "PipelineFile":
    """With data paths that do not depend on this process's working folder."""
    from dmlx.pipeline.data_section import data_paths

    data = file.spec.data.model_copy(update={"path": [_absolute(path) for path in data_paths(file)]})
    return replace(file, spec=file.spec.model_copy(update={"data": data}))


def _absolute(path: str) -> str:
    from dmlx.pipeline.data_section import is_local

    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def _drive(
    file: "PipelineFile", out: str, overwrite: bool, resume: bool, profile: bool, client: "Client", tracker: "Tracker"
) -> None:
    """A submitted run, on the scheduler's machine."""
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
