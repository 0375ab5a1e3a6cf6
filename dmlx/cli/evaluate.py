"""The command ``evaluate``, which scores saved models on new labelled rows."""

from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dmlx
from dmlx.cli import terminal
from dmlx.cli.options import (
    NOT_BETTER_STATUS,
    CsvOptions,
    Data,
    Format,
    Json,
    MemoryLimit,
    Quiet,
    Scheduler,
    Tables,
    Threads,
    Verbose,
    Version,
    Workers,
    computing_for,
    named_paths,
    open_data,
    plain_errors,
)
from dmlx.errors import DmlxError, without_credentials
from dmlx.garbage import lasting_imports

if TYPE_CHECKING:
    from dmlx.pipeline.rescoring import Rescored


def _remembered(text: str, metavar: str = "COLUMN") -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar=metavar, show_default="as in the model's run")


def evaluate(
    models: Annotated[list[str], typer.Argument(help="Saved models, the one in use first.", metavar="MODEL...")],
    data: Data,
    require_better: Annotated[
        bool,
        typer.Option(
            "--require-better",
            help=f"End with status {NOT_BETTER_STATUS} unless the last model is clearly better than the first.",
        ),
    ] = False,
    target: Annotated[str | None, _remembered("The column with the labels.")] = None,
    weight: Annotated[str | None, _remembered("The rows' weights.")] = None,
    groups: Annotated[str | None, _remembered("Resample the rows of each value together.")] = None,
    pos_label: Annotated[str | None, _remembered("The positive class.", "CLASS")] = None,
    metric: Annotated[list[str] | None, _remembered("A metric. Repeatable, and the first one ranks.", "NAME")] = None,
    filter: Annotated[
        str | None, typer.Option(help="Score only the rows of DATA that pass this SQL.", metavar="CONDITION")
    ] = None,
    n_resamples: Annotated[int, typer.Option(min=1, help="Resamples behind each interval.", metavar="N")] = 1000,
    confidence_level: Annotated[float, typer.Option(help="The level of the intervals.", metavar="LEVEL")] = 0.95,
    tables: Tables = None,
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
    """Score saved models on new labelled rows, with paired intervals, and say whether one is clearly better."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        if require_better and len(models) < 2:
            raise DmlxError("--require-better needs two models: first the one in use, and last the candidate.")
        with lasting_imports():
            from dmlx.evaluation.scorer import Resampling
            from dmlx.models.pipeline import as_estimator
            from dmlx.monitoring.api import change_sentences, check_inputs
            from dmlx.pipeline import rescoring

        resampling = Resampling(n_resamples, confidence_level)
        loaded = {name: as_estimator(dmlx.load(path)) for name, path in zip(_names_of(models), models, strict=True)}
        stored = open_data(data, format, csv_options, version, rescoring.csv_options_of(loaded.values()))
        roles = {"target": target, "weight": weight, "groups": groups}
        given = {role: column for role, column in roles.items() if column is not None}
        prepared = rescoring.prepare(loaded, stored, named_paths(tables), given, filter, metric, pos_label)
        options = (scheduler, workers, threads, memory_limit)
        with computing_for(prepared.stored, options, "evaluate", prepared.first.inputs.table):
            result = prepared.score(resampling)
            *_, last = prepared.rows.values()
            changes, _ = check_inputs(last.model, last.inputs.table)
        for sentence in change_sentences(changes):
            terminal.show_warning(sentence)
        if as_json:
            terminal.print_json(result.as_data())
        else:
            _print_result(result, require_better)
        if require_better and not result.is_last_better:
            raise typer.Exit(NOT_BETTER_STATUS)


def _names_of(paths: list[str]) -> list[str]:
    """Name the models by their files or, if those names repeat, by their paths, or else by their positions too."""
    shown = list(map(without_credentials, paths))
    choices: list[Any] = [[PurePosixPath(path).stem for path in shown], shown]
    numbered = [f"{path} ({number})" for number, path in enumerate(shown, 1)]
    return next((names for names in choices if len(set(names)) == len(names)), numbered)


def _print_result(result: "Rescored", require_better: bool) -> None:
    terminal.print_line(result.subject)
    for listing in result.tables():
        terminal.print_table(listing.title, listing.frame)
    terminal.print_line(result.standing.answer().text)
    if require_better:
        terminal.print_line(result.decision)
