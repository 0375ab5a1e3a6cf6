"""What the commands share: their cluster options, and how they fail."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from dmlx.cli.signals import interruptible
from dmlx.errors import DmlxError, without_credentials

if TYPE_CHECKING:
    from dmlx.cluster.status import Tracker
    from dmlx.data.table import Table

_SCHEDULER_NAMES = ("--scheduler", "--scheduler-file")
_MAX_THREADS = 1024

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output in that folder.")]
Scheduler = Annotated[
    str | None,
    typer.Option(*_SCHEDULER_NAMES, help="Run on this Dask scheduler: an address or a file.", metavar="ADDRESS"),
]
RequiredScheduler = Annotated[
    str,
    typer.Option(
        *_SCHEDULER_NAMES,
        help="The Dask scheduler: an address or a file.",
        metavar="ADDRESS",
        envvar="DASK_SCHEDULER_ADDRESS",
    ),
]
Workers = Annotated[int | None, typer.Option(min=1, help="Local worker processes.", show_default="one a core")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=_MAX_THREADS, help="Threads in each local worker.", show_default="cores/workers"),
]
MemoryLimit = Annotated[
    str | None,
    typer.Option(help="Memory for each local worker, as in 4GB.", metavar="SIZE", show_default="its share of all"),
]


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one message and a non-zero status for anything that is not a fault in dmlx."""
    try:
        with interruptible():
            yield
    except (DmlxError, OSError) as error:
        from dmlx.cli import terminal

        terminal.complain(without_credentials(str(error)))
        raise typer.Exit(1) from error


@contextmanager
def cluster(
    scheduler: str | None,
    workers: int | None,
    threads: int | None,
    memory_limit: str | None = None,
    *,
    name: str = "dmlx",
    reading: "Table | None" = None,
    out: str | None = None,
) -> Iterator["Tracker"]:
    """Compute on the cluster that the options ask for, and show progress, while the block runs.

    The dashboard lists the block as the run `name`, which writes to `out`. Workers must be able to read `reading`.
    """
    if scheduler is not None and (workers or threads or memory_limit):
        raise DmlxError(
            "--workers, --threads and --memory-limit size a local cluster, so they cannot go with --scheduler."
        )
    from dmlx.cli import terminal
    from dmlx.cluster.clients import describe, local_cluster, remote_cluster, reporting_compiles
    from dmlx.cluster.runs import RegistryClient, wait_until_ready

    is_local = scheduler is None
    starting = (
        local_cluster(workers, threads, _checked(memory_limit)) if scheduler is None else remote_cluster(scheduler)
    )
    with starting as client, (runs := RegistryClient(client)).driving(runs.enter(name, out)) as tracker:
        terminal.note(describe(client))
        with terminal.progress() as display:
            wait_until_ready(client, tracker, None if is_local else probe_of(reading))
            with reporting_compiles(client, display.compiling):
                yield tracker


def probe_of(table: "Table | None") -> Callable[[], object] | None:
    """What tells whether a worker can read the table's files, if it has any."""
    return None if table is None or table.stored is None else table.stored.probe()


def _checked(memory_limit: str | None) -> str:
    from dask.utils import parse_bytes

    from dmlx.cluster.clients import MIN_WORKER_MEMORY

    if memory_limit is None:
        return "auto"
    try:
        is_enough = parse_bytes(memory_limit) >= parse_bytes(MIN_WORKER_MEMORY)
    except (ValueError, OverflowError):
        is_enough = False
    if not is_enough:
        raise DmlxError(
            f"--memory-limit must be a size of at least {MIN_WORKER_MEMORY}, such as 4GB, not {memory_limit!r}."
        )
    return memory_limit
