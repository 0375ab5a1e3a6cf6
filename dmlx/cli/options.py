"""What the commands share: their cluster options, and how they fail."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from dmlx.errors import DmlxError

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output in that folder.")]
Scheduler = Annotated[str | None, typer.Option(help="Run on the Dask scheduler at this address.", metavar="ADDRESS")]
Workers = Annotated[int | None, typer.Option(min=1, help="Local worker processes.", show_default="one a core")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads in each local worker.", show_default="cores/workers")]

_INTERRUPTED = 130


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one message and a non-zero status for anything that is not a fault in dmlx."""
    try:
        yield
    except (DmlxError, OSError) as error:
        from dmlx.cli import terminal

        terminal.complain(str(error))
        raise typer.Exit(1) from error
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(_INTERRUPTED) from None


@contextmanager
def cluster(scheduler: str | None, workers: int | None, threads: int | None) -> Iterator[None]:
    """Compute on the cluster that the options ask for, and show progress, while the block runs."""
    if scheduler is not None and (workers or threads):
        raise DmlxError("--workers and --threads size a local cluster, so they cannot go with --scheduler.")
    from dmlx import engine
    from dmlx.cli import terminal
    from dmlx.engine.cluster import local_cluster, remote_cluster, report_compiling

    with local_cluster(workers, threads) if scheduler is None else remote_cluster(scheduler) as client:
        sizes = client.nthreads().values()
        terminal.note(f"Dask cluster: {len(sizes)} workers, {sum(sizes)} threads. Dashboard: {client.dashboard_link}")
        with terminal.ProgressDisplay() as display, engine.listening(display.update), warnings.catch_warnings():
            warnings.showwarning = terminal.show_warning  # type: ignore[assignment]
            report_compiling(client, display.compiling)
            yield
