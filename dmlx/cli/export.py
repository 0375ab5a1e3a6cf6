"""The ``dmlx export`` command."""

from typing import Annotated

import typer

import dmlx
from dmlx.cli.options import plain_errors
from dmlx.cli.scripting import Json
from dmlx.errors import DmlxError


def export(
    model: Annotated[str, typer.Argument(help="A saved model.", metavar="MODEL")],
    onnx: Annotated[bool, typer.Option("--onnx", help="Write ONNX.")] = False,
    out: Annotated[str | None, typer.Option(help="The new file.", show_default="MODEL, ending in .onnx")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Convert a tree, forest, boosted or linear model for other runtimes. It takes the raw columns there too."""
    with plain_errors():
        from dmlx.cli import terminal

        if not onnx:
            raise DmlxError(f"Name the format: dmlx export {model} --onnx")
        out = out or f"{model.removesuffix('.dmlx')}.onnx"
        graph = dmlx.to_onnx(dmlx.load(model), out, overwrite=overwrite).graph
        inputs, outputs = ({entry.name: entry.doc_string for entry in side} for side in (graph.input, graph.output))
        if as_json:
            terminal.print_json({"out": out, "inputs": inputs, "outputs": outputs})
            return
        terminal.say(f"Wrote {out}")
        for title, described in (("Inputs", inputs), ("Outputs", outputs)):
            terminal.say(f"{title}:")
            for name, words in described.items():
                terminal.say(f"  {name}: {words}")
