"""The ``dmlx`` command. Each command imports what it needs when it runs, so that ``--help`` is quick."""

from typing import Annotated

import typer

import dmlx
from dmlx.cli.export import export
from dmlx.cli.options import Overwrite, Scheduler, Threads, Workers, cluster, plain_errors
from dmlx.cli.recommend import recommend
from dmlx.cli.running import run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"dmlx {dmlx.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train and evaluate classical machine-learning models on Parquet, with Dask."""


app.command()(run)


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A saved model.", metavar="MODEL")],
    data: Annotated[str, typer.Argument(help="A Parquet file, folder, glob or URL.", metavar="DATA")],
    out: Annotated[str, typer.Option(help="The folder for the predictions.")],
    keep: Annotated[list[str] | None, typer.Option(help="A column to copy to the output. Repeat it for more.")] = None,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
) -> None:
    """Write a model's predictions as Parquet, in the order of the input's rows."""
    with plain_errors():
        from dmlx.cli import terminal
        from dmlx.data.output import check_target
        from dmlx.engine import span

        predictions = dmlx.predict(dmlx.load(model), data, keep=keep or ())
        check_target(out, overwrite, reading=predictions.plan.source)
        with cluster(scheduler, workers, threads), span("predict"):
            predictions.to_parquet(out, overwrite=overwrite)
        terminal.say(f"Wrote {len(predictions):,} rows to {out}: {', '.join(predictions.columns)}")


app.command()(recommend)
app.command()(export)
