"""The ``dmlx`` command. Each command imports what it needs when it runs, so that ``--help`` is quick."""

from typing import Annotated

import typer

import dmlx
from dmlx.cli.compiling import compile_kernels
from dmlx.cli.drafts import check, describe, init, schema
from dmlx.cli.export import export
from dmlx.cli.following import cancel, status
from dmlx.cli.inspecting import inspect
from dmlx.cli.predict import predict
from dmlx.cli.recommend import recommend
from dmlx.cli.recover import recover
from dmlx.cli.running import run, submit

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


app.command()(describe)
app.command()(init)
app.command()(check)
app.command()(run)
app.command()(submit)
app.command()(status)
app.command()(cancel)
app.command()(inspect)
app.command()(predict)
app.command()(recommend)
app.command()(recover)
app.command()(export)
app.command()(schema)
app.command("compile")(compile_kernels)
