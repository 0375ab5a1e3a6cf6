"""The arguments that several commands take, and the options that serve scripts."""

from typing import Annotated

import typer

Data = Annotated[str, typer.Argument(help="A Parquet file, folder, glob or URL.", metavar="DATA")]
Model = Annotated[str, typer.Argument(help="A saved model.", metavar="MODEL")]

Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the file, as in evaluate.cv=3. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
