"""The ``dmlx predict`` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dmlx
from dmlx.cli import terminal
from dmlx.cli.options import MemoryLimit, Overwrite, Scheduler, Threads, Workers, cluster, plain_errors
from dmlx.cli.scripting import Data, Json, Model, Quiet
from dmlx.errors import without_credentials

if TYPE_CHECKING:
    from dmlx.data.table import Table


def predict(
    model: Model,
    data: Data,
    out: Annotated[str, typer.Option(help="The folder for the predictions.", metavar="FOLDER")],
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy to the output. Repeatable.", metavar="COLUMN")
    ] = None,
    pipeline: Annotated[
        Path | None, typer.Option(help="Apply this file's derives, where the model does not hold them.", metavar="FILE")
    ] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Write a model's predictions as Parquet, in the order of the input's rows."""
    with plain_errors(), terminal.speaking(quiet):
        from dmlx.engine import span
        from dmlx.models.pipeline import as_estimator
        from dmlx.models.predict import unseen_categories
        from dmlx.models.unknown_categories import unseen_sentences
        from dmlx.pipeline.data_section import predict_with_file
        from dmlx.pipeline.file import read_pipeline

        fitted, table = as_estimator(dmlx.load(model)), dmlx.read_parquet(data)
        if pipeline is None:
            predictions = dmlx.predict(fitted, table, keep=keep or ())
        else:
            predictions, table = predict_with_file(read_pipeline(pipeline), fitted, table, keep or ())
        predictions.check_target(out, overwrite)
        with (
            cluster(scheduler, workers, threads, memory_limit, name="predict", reading=table, out=out),
            span("predict"),
        ):
            predictions.to_parquet(out, overwrite=overwrite)
            unseen = unseen_categories(fitted, table)
        for sentence in unseen_sentences(unseen):
            terminal.show_warning(sentence)
        print_written(predictions, out, as_json, unseen_categories=unseen.to_dict("index"))


def print_written(table: "Table", out: str, as_json: bool, **details: Any) -> None:
    folder = without_credentials(out)
    if as_json:
        terminal.print_json({"folder": folder, "rows": len(table), "columns": table.columns} | details)
    else:
        terminal.say(f"Wrote {len(table):,} rows to {folder}: {', '.join(table.columns)}")
