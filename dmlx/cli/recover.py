"""The ``dmlx recover`` command."""

from typing import Annotated

import typer

import dmlx
from dmlx.cli import terminal
from dmlx.cli.options import plain_errors
from dmlx.errors import without_credentials


def recover(
    path: Annotated[str, typer.Argument(help="The folder or file that an error named.", metavar="PATH")],
) -> None:
    """Finish a write that was killed while its files were taking their names."""
    with plain_errors():
        was_unfinished = dmlx.recover(path)
        name = without_credentials(path)
        terminal.say(f"{name} is whole again." if was_unfinished else f"{name} has no unfinished write.")
