"""The ``dmlx`` command. Each command imports what it needs when it runs, so that ``--help`` is quick."""

from collections.abc import Callable
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import dmlx
from dmlx.cli import terminal
from dmlx.cli.auto import auto
from dmlx.cli.drafts import check, convert, describe, init, schema
from dmlx.cli.evaluate import evaluate
from dmlx.cli.models import export, inspect, predict, recommend
from dmlx.cli.options import plain_errors
from dmlx.cli.runs import cancel, run, status, submit
from dmlx.errors import without_credentials


class _Commands(TyperGroup):
    """Looks for ``--json`` before a command's arguments are parsed, so that a mistake in those is JSON too."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        terminal.expect_json("--json" in takewhile(lambda argument: argument != "--", args))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            terminal.print_json_error(without_credentials(error.format_message()), "usage", error.exit_code)
            raise


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"dmlx {dmlx.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train and evaluate classical machine-learning models on Parquet, with Dask.

    Start with `dmlx auto DATA --target COLUMN`, or with `dmlx init` and then `dmlx run pipeline.yaml`.
    """


def recover(
    path: Annotated[str, typer.Argument(help="The folder or file that an error named.", metavar="PATH")],
) -> None:
    """Finish a write that was killed at its last step. Use it when an error tells you to."""
    with plain_errors():
        was_unfinished = dmlx.recover(path)
        name = without_credentials(path)
        terminal.print_line(f"{name} is whole again." if was_unfinished else f"{name} has no unfinished write.")


def compile_kernels() -> None:
    """Compile all algorithms for this machine now, so that no run has to. It takes a few minutes."""
    with plain_errors():
        from dmlx import jit
        from dmlx.pipeline.warmup import compile_all_kernels

        jit.compile_listeners.append(lambda name: terminal.show_note(f"Compiling {name.lstrip('_')}"))
        compile_all_kernels()
        for folder, cause in jit.cache_failures.items():
            terminal.show_warning(f"Some kernels were not saved in {folder}, so runs will compile them again: {cause}")
        terminal.print_line("The kernels are compiled.")


_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Train": [convert, describe, auto, init, check, run],
    "Use a saved model": [inspect, predict, evaluate, recommend, export],
    "Work with a running cluster": [submit, status, cancel],
    "Set up and repair": [schema, recover],
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.command("compile", rich_help_panel="Set up and repair")(compile_kernels)
