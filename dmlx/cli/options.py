"""What the commands share: their arguments and options, their handling of errors, and their cluster."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dmlx.cli import terminal
from dmlx.cli.signals import interruptible
from dmlx.errors import DmlxError, failure_of, without_credentials
from dmlx.garbage import lasting_imports

if TYPE_CHECKING:
    from dmlx.cluster.clients import Client
    from dmlx.cluster.status import Tracker
    from dmlx.data.table import Table

_SCHEDULER_NAMES = ("--scheduler", "--scheduler-file")
_MAX_THREADS = 1024
_EXIT_STATUSES = {"bad input": 1, "failed": 3, "cancelled": 4}  # 2 is for a mistake in the arguments
NOT_BETTER_STATUS = 5  # of ``evaluate --require-better``, which has then not failed

Data = Annotated[
    str,
    typer.Argument(help="Parquet, CSV, Delta or Iceberg: a file, folder, glob or URL. Or sample:NAME.", metavar="DATA"),
]
Format = Annotated[
    Literal["parquet", "csv", "delta", "iceberg"] | None,
    typer.Option("--format", help="parquet, csv, delta or iceberg.", metavar="FORMAT", show_default="inferred"),
]
CsvOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--csv-option", help="How to read CSV, as in skip=2 or decimal_separator=,. Repeatable.", metavar="KEY=VALUE"
    ),
]
Version = Annotated[
    str | None,
    typer.Option(
        "--version",
        help="A Delta version, an Iceberg snapshot, or a time.",
        metavar="VERSION",
        show_default="the latest",
    ),
]
Model = Annotated[str, typer.Argument(help="A saved model, such as RUN/models/NAME.dmlx.", metavar="MODEL")]
Tables = Annotated[
    list[str] | None,
    typer.Option("--table", help="A further table that the model joins. Repeatable.", metavar="NAME=PATH"),
]
File = Annotated[Path, typer.Argument(help="A pipeline file, such as `dmlx init` writes.", metavar="FILE")]

Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the file, as in evaluate.cv=3. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show only results, warnings and errors.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Also show how the data is spread and cached, and what is compiled.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output in the --out folder.")]
Scheduler = Annotated[
    str | None,
    typer.Option(
        *_SCHEDULER_NAMES, help="Use a running Dask cluster: its scheduler's address or file.", metavar="ADDRESS"
    ),
]
RequiredScheduler = Annotated[
    str,
    typer.Option(
        *_SCHEDULER_NAMES,
        help="The Dask cluster: its scheduler's address or file.",
        metavar="ADDRESS",
        envvar="DASK_SCHEDULER_ADDRESS",
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        min=1, help="Worker processes to start on this machine.", metavar="N", show_default="one for every four cores"
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(
        min=1, max=_MAX_THREADS, help="Threads in each of those workers.", metavar="N", show_default="cores / workers"
    ),
]
MemoryLimit = Annotated[
    str | None,
    typer.Option(help="Memory for each of those workers, such as 4GB.", metavar="SIZE", show_default="an equal share"),
]


def open_data(
    path: str, format: str | None, csv_options: list[str] | None, version: str | None, default_options: Any = None
) -> "Table":
    """Open a command's data, as its ``--format``, ``--csv-option`` and ``--version`` say."""
    from dmlx.data.formats import open_table

    return open_table(path, format, parse_csv_options(csv_options), version, default_options=default_options)


def named_paths(settings: list[str] | None) -> dict[str, str]:
    """Return the path of each ``--table NAME=PATH``, by name."""
    paths: dict[str, str] = {}
    for setting in settings or ():
        name, _, path = setting.partition("=")
        if not (name and path) or name in paths:
            raise DmlxError(f"--table takes NAME=PATH, and each name once, unlike {setting!r}.")
        paths[name] = path
    return paths


def parse_csv_options(settings: list[str] | None) -> dict[str, Any]:
    """Return each ``KEY=VALUE``. Numbers, booleans, lists and mappings are YAML, and a sign such as # is itself."""
    from ruamel.yaml import YAML, YAMLError

    options = {}
    for setting in settings or ():
        key, has_value, text = setting.partition("=")
        if not has_value or key in options:
            raise DmlxError(f"--csv-option takes KEY=VALUE, as in skip=2, and each key once, unlike {setting!r}.")
        is_yaml = re.fullmatch(r"[1-9]\d*|0|true|false|True|False|\[.*\]|\{.*\}", text)
        try:
            options[key] = YAML(typ="safe", pure=True).load(text) if is_yaml else text
        except YAMLError:
            raise DmlxError(f"--csv-option {setting} is not a list like [a, b] or a mapping like {{a: b}}.") from None
    return options


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn an error or a signal into one message and the exit status of its kind. A bug keeps its traceback."""
    try:
        with interruptible():
            yield
    except (typer.Exit, typer.Abort, typer.TyperException):
        raise
    except SystemExit as interruption:
        terminal.print_json_error("Interrupted.", "interrupted", interruption.code)
        raise
    except Exception as error:
        kind = failure_of(error)
        if isinstance(error, DmlxError | OSError):
            message = without_credentials(str(error))
            terminal.show_error(message)
        else:
            message = without_credentials(f"{type(error).__name__}: {error}")
            sys.stderr.write(without_credentials(traceback.format_exc()))
        terminal.print_json_error(message, kind, _EXIT_STATUSES[kind])
        raise typer.Exit(_EXIT_STATUSES[kind]) from error


@contextmanager
def on_cluster(
    scheduler: str | None,
    workers: int | None,
    threads: int | None,
    memory_limit: str | None = None,
    *,
    name: str = "dmlx",
    reading: "Table | None" = None,
    out: str | None = None,
    on_compile: Callable[[], None] = lambda: None,
) -> Iterator["Tracker"]:
    """Compute on the cluster that the options ask for, and show progress, while the block runs.

    The dashboard lists the block as the run `name`, which writes to `out`. Workers must be able to read `reading`.
    `on_compile` is called whenever a kernel has to be compiled.
    """
    if scheduler is not None and (workers or threads or memory_limit):
        raise DmlxError(
            "--workers, --threads and --memory-limit size a local cluster, so they cannot go with --scheduler."
        )
    with lasting_imports():
        from dmlx.cli.progress import showing_progress
        from dmlx.cluster.clients import local_cluster, remote_cluster, reporting_compiles
        from dmlx.cluster.runs import RegistryClient, wait_until_ready

    if scheduler is None:
        connection = local_cluster(workers, threads, _checked_memory_limit(memory_limit))
    else:
        connection = remote_cluster(scheduler)
    with connection as client:
        registry = RegistryClient(client)
        with registry.driving(registry.enter(name, out)) as tracker:
            terminal.show_note(_describe_cluster(client))
            with showing_progress(tracker) as display:
                wait_until_ready(client, tracker, None if scheduler is None else probe_of(reading))
                with reporting_compiles(client, display.compiling, lambda kernel: on_compile()):
                    yield tracker


@contextmanager
def in_this_process(on_compile: Callable[[], None] = lambda: None) -> Iterator["Tracker"]:
    """Do what `on_cluster` does, but compute on this process's threads. This suits a job of a few seconds."""
    from dmlx import jit
    from dmlx.cli.progress import showing_progress

    with showing_progress() as display, jit.notifying(display.compiling), jit.notifying(lambda kernel: on_compile()):
        yield display.tracker


def computing_for(
    stored: list["Table"], options: tuple[Any, Any, Any, Any], name: str, reading: "Table", out: str | None = None
) -> AbstractContextManager["Tracker"]:
    """Return where to score the `stored` tables: in this process if they are small and no option is given."""
    from dmlx.engine import tuning

    is_small = sum(len(table) * len(table.columns) for table in stored) <= tuning.max_cells_without_cluster
    if is_small and all(option is None for option in options):
        return in_this_process()
    return on_cluster(*options, name=name, reading=reading, out=out)


def _describe_cluster(client: "Client") -> str:
    from dmlx.engine.connection import ask, page_link

    threads = ask(client, "ncores").values()
    size = f"{terminal.counted(len(threads), 'worker')}, {terminal.counted(sum(threads), 'thread')} in all"
    return f"Dask cluster: {size if threads else 'waiting for a worker'}. Dashboard: {page_link(client)}"


def probe_of(table: "Table | None") -> Callable[[], object] | None:
    """Return a function that raises on a worker that cannot read the table's files, or None if it has no files."""
    from dmlx.data.parquet.source import ParquetSource

    origins = () if table is None else table.plan.origins
    probes = [files.probe() for files in origins if isinstance(files, ParquetSource)]
    return partial(_call_each, probes) if probes else None


def _call_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _checked_memory_limit(memory_limit: str | None) -> str:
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
