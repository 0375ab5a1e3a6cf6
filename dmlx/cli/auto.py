"""The command ``auto``, which goes from a table to a model in one step."""

from functools import partial
from typing import Annotated, Literal

import typer

from dmlx.cli import terminal
from dmlx.cli.drafts import Target, Task, reading_keys, reading_with
from dmlx.cli.options import (
    CsvOptions,
    Data,
    Format,
    Json,
    MemoryLimit,
    Overwrite,
    Quiet,
    Scheduler,
    Settings,
    Threads,
    Verbose,
    Version,
    Workers,
    open_data,
    plain_errors,
)
from dmlx.cli.runs import Mlflow, Out, Resume, carry_out, preparing_workers
from dmlx.garbage import lasting_imports


def _column(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar="COLUMN")


def auto(
    data: Data,
    target: Target,
    task: Task = None,
    effort: Annotated[
        Literal["fast", "default", "best"], typer.Option(help="fast, default or best.", metavar="EFFORT")
    ] = "default",
    time_limit: Annotated[
        float | None, typer.Option(help="Try fewer candidates, so as to fit in about this time.", metavar="SECONDS")
    ] = None,
    max_candidates: Annotated[
        int | None, typer.Option(min=1, help="Try only the first N, as to repeat a run with a time limit.", metavar="N")
    ] = None,
    drop: Annotated[list[str] | None, _column("A further column to leave out. Repeatable.")] = None,
    groups: Annotated[str | None, _column("Keep the rows of each value together, to score on new ones.")] = None,
    time: Annotated[str | None, _column("Choose and score on later rows than are trained on.")] = None,
    weight: Annotated[str | None, _column("The rows' weights.")] = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    settings: Settings = None,
    mlflow: Mlflow = None,
    format: Format = None,
    csv_options: CsvOptions = None,
    version: Version = None,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Find the best blend of models for a table, and write it with its scores, a report and its pipeline file."""
    with plain_errors(), terminal.verbosity(quiet, verbose), preparing_workers(scheduler):
        with lasting_imports():
            from dmlx.cli import summaries
            from dmlx.pipeline.advice.draft import draft
            from dmlx.pipeline.auto import auto_pipeline, run_auto_model
            from dmlx.pipeline.preparation import prepare_file

        table = open_data(data, format, csv_options, version)
        table.schema_of(list({name for name in (*(drop or ()), groups, time, weight) if name is not None}))
        with reading_with(table, scheduler, "init"):
            drafted = draft(table, target, task)
        keys = reading_keys(format, csv_options, version) | {"drop": drop, "groups": groups, "weight": weight}
        options = {"effort": effort, "time_limit": time_limit, "max_candidates": max_candidates}
        prepared = prepare_file(auto_pipeline(drafted, data, keys, time, options, settings or ()))
        if not as_json and not quiet:
            summaries.print_auto_plan(drafted, prepared)
        cluster = (scheduler, workers, threads, memory_limit)
        run_model = partial(run_auto_model, drafted)
        carry_out(prepared, cluster, out, overwrite, resume, as_json, run_model=run_model, mlflow=mlflow)
