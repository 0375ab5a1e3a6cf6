"""The commands that come before a run: ``convert``, ``describe``, ``init``, ``check`` and ``schema``."""

import os
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dmlx.cli import terminal
from dmlx.cli.options import (
    CsvOptions,
    Data,
    File,
    Format,
    Json,
    Overwrite,
    Quiet,
    Scheduler,
    Settings,
    Verbose,
    Version,
    in_this_process,
    on_cluster,
    open_data,
    parse_csv_options,
    plain_errors,
)
from dmlx.errors import DmlxError, OutputExistsError, without_credentials

if TYPE_CHECKING:
    from dmlx.data.table import Table

Target = Annotated[str, typer.Option(help="The column to predict.", metavar="COLUMN")]
Task = Annotated[
    Literal["classification", "regression"] | None,
    typer.Option(help="classification or regression.", metavar="TASK", show_default="inferred from the target"),
]


def convert(
    data: Data,
    out: Annotated[
        str | None, typer.Option(help="The folder to write.", metavar="FOLDER", show_default="DATA, ending in .parquet")
    ] = None,
    format: Format = None,
    csv_options: CsvOptions = None,
    version: Version = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Write CSV, or a snapshot of a Delta or Iceberg table, as a Parquet folder, and print the columns' types."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        import pandas as pd

        from dmlx.data.csv.doubts import warn_of_texts
        from dmlx.data.files import CSV_NAME

        if out is None and (not CSV_NAME.search(data) or "*" in data):
            raise DmlxError("Name the folder to write with --out.")
        out = CSV_NAME.sub(".parquet", data) if out is None else out
        table = open_data(data, format, csv_options, version)
        with reading_with(table, None, "convert"):
            table.to_parquet(out, overwrite=overwrite)
        warn_of_texts(table, table.columns)
        types = {field.name: str(field.type) for field in table.schema}
        folder = without_credentials(out)
        if as_json:
            terminal.print_json({"folder": folder, "rows": len(table), "columns": types})
            return
        terminal.print_table("Columns", pd.DataFrame({"column": list(types), "type": list(types.values())}))
        terminal.print_line(f"Wrote {len(table):,} rows to {folder}")


def describe(
    data: Data,
    format: Format = None,
    csv_options: CsvOptions = None,
    version: Version = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Summarise a table: each column's type, missing values, categories and range."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        from dmlx.cli import summaries
        from dmlx.pipeline.advice.survey import survey

        table = open_data(data, format, csv_options, version)
        with reading_with(table, scheduler, "describe"):
            summary = survey(table, table.columns)
        if as_json:
            columns = summary.description.reset_index().to_dict("records")
            terminal.print_json({"rows": summary.n_rows, "columns": columns, "concerns": summary.concerns})
        else:
            summaries.print_survey(without_credentials(data), summary)


def init(
    data: Data,
    target: Target,
    out: Annotated[Path, typer.Option(help="The file to write.", metavar="FILE")] = Path("pipeline.yaml"),
    task: Task = None,
    format: Format = None,
    csv_options: CsvOptions = None,
    version: Version = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the --out file if it exists.")] = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Write a first pipeline file for a table, leaving out ids and columns that leak the target."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        from dmlx.cli import summaries
        from dmlx.data.publication import new_file
        from dmlx.pipeline.advice.draft import draft
        from dmlx.pipeline.advice.draft_text import CREDENTIALS_NOTE, draft_text

        _check_out(out, overwrite)
        table = open_data(data, format, csv_options, version)
        with reading_with(table, scheduler, "init"):
            drafted = draft(table, target, task)
        reading = reading_keys(format, csv_options, version)
        text = draft_text(drafted, f"Predicting {target}", _as_seen_from(out, data), reading)
        out.parent.mkdir(parents=True, exist_ok=True)
        with new_file(out, overwrite) as handle:
            handle.write(text.encode())
        if without_credentials(data) != data:
            warnings.warn(CREDENTIALS_NOTE, stacklevel=1)
        if as_json:
            chosen = {key: getattr(drafted, key) for key in ("task", "pos_label", "features")}
            advice = {"concerns": drafted.survey.concerns, "offers": drafted.offers.made}
            terminal.print_json({"file": out, **chosen, **advice})
        else:
            summaries.print_draft(drafted)
            terminal.print_line(f"Wrote {out}. Look it over, then: dmlx run {shlex.quote(str(out))}")


def reading_keys(format: str | None, csv_options: list[str] | None, version: str | None) -> dict[str, Any]:
    """Return the keys of a pipeline's `data` section that the options for reading a table stand for."""
    from dmlx.data.lake.versions import checked_version

    return {"format": format, "options": parse_csv_options(csv_options) or None, "version": checked_version(version)}


def _check_out(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise DmlxError(f"--out must name a file that ends in .yaml or .yml, unlike {out}.")
    if os.path.lexists(out) and not overwrite:
        raise OutputExistsError(f"{out} exists. Choose another name with --out, or pass --overwrite.")


def _as_seen_from(file: Path, data: str) -> str:
    """Return `data` as the pipeline `file` must name it. Its relative paths start at its own folder."""
    from dmlx.pipeline.sources import is_local

    if not is_local(data) or os.path.isabs(os.path.expanduser(data)):
        return data
    path = Path(data)
    return Path(os.path.relpath(path.parent.resolve() / path.name, file.parent.resolve())).as_posix()


def check(
    file: File,
    settings: Settings = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read only the Parquet metadata, and no rows.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if a feature looks like an id, a leak or another mistake.")
    ] = False,
    scheduler: Scheduler = None,
    as_json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Validate a pipeline file without training, show what it would do, and point out doubtful features."""
    with plain_errors(), terminal.verbosity(quiet, verbose):
        from dmlx.cli import summaries
        from dmlx.pipeline import checks, preparation

        if quick and (strict or scheduler):
            raise DmlxError("--quick reads no rows, so it cannot go with --strict or --scheduler.")
        run = preparation.prepare(file, settings)
        plan = checks.plan_of(run) | {"rows": None, "joins": None, "concerns": None}
        if not quick:
            with reading_with(run.table, scheduler, "check"):
                plan |= {"concerns": checks.review(run), "rows": len(run.table)}
                plan["joins"] = run.tables.count_matches(run.file)
        refusal = "Some features look doubtful, and --strict allows none." if strict and plan["concerns"] else None
        if as_json:
            terminal.print_json(plan | ({"error": refusal} if refusal else {}))
        else:
            summaries.print_plan(plan)
        if refusal:
            raise DmlxError(refusal)


def schema() -> None:
    """Print the pipeline file's JSON Schema, for editors."""
    from dmlx.pipeline.json_schema import schema_text

    typer.echo(schema_text(), nl=False)


@contextmanager
def reading_with(table: "Table", scheduler: str | None, name: str) -> Iterator[None]:
    """Compute on `scheduler`, or else in this process's threads, since a few passes are not worth a new cluster."""
    from dmlx import engine

    computing = in_this_process() if scheduler is None else on_cluster(scheduler, None, None, name=name, reading=table)
    with computing, engine.span(name):
        yield
