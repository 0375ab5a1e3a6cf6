"""How many workers a local cluster has, and how they share the machine's cores and memory."""

from typing import NamedTuple

from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed.system import MEMORY_LIMIT

from dmlx.errors import DmlxError

# The libraries and the compiler take about 500 MB of a worker, and Dask pauses it at 80% of its limit.
LEAST_MEMORY = "800MB"


class LocalSize(NamedTuple):
    workers: int
    threads: int  # in each worker
    memory_limit: int  # bytes for each worker


def local_size(
    workers: int | None,
    threads: int | None,
    memory_limit: int | None,
    cores: int = CPU_COUNT,
    machine_memory: int = MEMORY_LIMIT,
) -> LocalSize:
    """Fill in what the user left open.

    By default there is a worker for each core, or fewer with more threads if the machine's memory would not suffice
    for so many. Each gets an equal share of that memory.
    """
    least_memory = parse_bytes(LEAST_MEMORY)
    most_workers = max(1, machine_memory // least_memory)
    if workers is None:
        workers = max(1, min(cores // (threads or 1), machine_memory // (memory_limit or least_memory)))
    elif workers > most_workers:
        raise DmlxError(
            f"--workers must be at most {most_workers:,} here, not {workers:,}: each needs {LEAST_MEMORY} of memory, "
            f"and the machine has {format_bytes(machine_memory)}. Use fewer workers, with more --threads."
        )
    return LocalSize(workers, threads or max(1, cores // workers), memory_limit or machine_memory // workers)
