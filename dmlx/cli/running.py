"""The commands that run a pipeline."""

from pathlib import Path
from typing import Annotated

import typer

from dmlx.cli.options import Overwrite, Scheduler, Threads, Workers, cluster, plain_errors


def run(
    file: Annotated[Path, typer.Argument(help="A pipeline file.", metavar="FILE")],
    out: Annotated[
        str | None, typer.Option(help="The run folder: a path or URL.", show_default="runs/NAME-DATE-TIME")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the folder's unfinished run.")] = False,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    threads: Threads = None,
) -> None:
    """Cross-validate a pipeline's models, fit them on all rows, and write scores, models and a report."""
    with plain_errors():
        from dmlx.cli import terminal
        from dmlx.pipeline import folder, preparing, runner

        prepared = preparing.prepare(file)
        with folder.opened(prepared, out, overwrite, resume) as destination, cluster(scheduler, workers, threads):
            findings = runner.execute(prepared, destination)
        for listing in findings.tables():
            terminal.print_table(listing.title, listing.frame)
        terminal.say(f"Wrote {destination.name}: {', '.join(destination.files)}")
