"""The cache of blocks that a fit visits many times, and the driver's estimate of the memory that is left for it.

The workers themselves decide what stays in memory (see `storage`). The estimate only shapes plans, such as the size of
shards. Nothing here changes a result.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary

from dask.utils import format_bytes

from dmlx.engine import context
from dmlx.engine.backends import LocalBackend, compute, current_backend, persist
from dmlx.engine.blocks import Blocks
from dmlx.engine.disk import free_disk_bytes
from dmlx.engine.graph import Task, broadcast, stage
from dmlx.engine.process import fork_safe
from dmlx.engine.storage import Budget, DiskFullError, StoredList, budget_setting, default_budget, local_folder, size_of
from dmlx.engine.thresholds import tuning

Overflow = Literal["recompute", "spill"]


class PlannedUse:
    """Counts against `memory_budget` until it is freed."""

    def __init__(self, fits: bool) -> None:
        self.fits = fits


_lock = fork_safe(threading.RLock())
_planned_bytes: WeakKeyDictionary[PlannedUse, float] = WeakKeyDictionary()


def memory_budget() -> int:
    """Return the bytes of rows that the workers can still hold together, given what this driver has cached."""
    if (total := budget_setting()) is None:
        total = sum(map(default_budget, current_backend().memory_limits()))
    with _lock:
        return max(0, int(total - sum(_planned_bytes.values())))


def plan_use(n_bytes: float) -> PlannedUse:
    """Take `n_bytes` from `memory_budget`, or what is left of it, and tell the user if they do not fit."""
    with _lock:
        free = memory_budget()
        use = PlannedUse(n_bytes <= free)
        _planned_bytes[use] = min(n_bytes, free)
    if not use.fits:
        share = f"{free / n_bytes:.0%} of {format_bytes(int(n_bytes))}"
        context.report_note(f"Plan: the workers hold {share} in memory, and the rest on local disk.")
    return use


def tie_to_results(use: PlannedUse, tasks: Sequence[Task]) -> None:
    """Make `use` last until the results of all `tasks` are dropped or released."""
    for task in tasks:
        task.held["planned use"] = use


def cache(blocks: Blocks, name: str, n_bytes: float, overflow: Overflow = "recompute") -> Blocks:
    """Keep blocks on the workers for many passes: in memory within the budget, and on local disk beyond it.

    Parameters
    ----------
    blocks : Blocks
        The blocks to keep. Those of a lost worker are computed again.
    name : str
        The name of their tasks on the dashboard: words of letters, joined by hyphens.
    n_bytes : float
        Roughly the size of all the blocks.
    overflow : {"recompute", "spill"}, default "recompute"
        What happens when the disk is full too: each pass computes the other blocks again, or the fit fails. Choose
        "spill" for blocks whose inputs are as large as they are, such as the result of a shuffle.

    Returns
    -------
    Blocks
        The same blocks. Their space is freed when this object, and all that was made from it, is dropped.
    """
    use = plan_use(n_bytes)
    budget = Budget.current()
    make = stage(name)
    tasks = [make(_store, partition.produce, partition.args, budget, overflow) for partition in blocks.partitions]
    tie_to_results(use, tasks)
    return blocks.with_results(persist(tasks, in_order=True))


class _Recomputed:
    """Stands for blocks that there was no room for. Iterating computes them again."""

    def __init__(self, produce: Callable[..., Iterable[Any]], args: tuple) -> None:
        self._produce = produce
        self._args = args

    def __iter__(self) -> Iterator[Any]:
        return iter(self._produce(*self._args))


def _store(produce: Callable[..., Iterable[Any]], args: tuple, budget: Budget, overflow: Overflow) -> Iterable[Any]:
    """Worker code: return the blocks of one partition, in a form that can be iterated many times."""
    if overflow == "spill":
        return StoredList(produce(*args), budget)
    try:
        return StoredList((_if_there_is_room(block, budget) for block in produce(*args)), budget)
    except DiskFullError:
        return _Recomputed(produce, args)


def _if_there_is_room(block: Any, budget: Budget) -> Any:
    """Return `block`, unless it would take the last of the disk, which is left for what cannot be computed again."""
    n_bytes = size_of(block)
    if budget.claim(n_bytes) is None and free_disk_bytes(local_folder()) - n_bytes < tuning.min_free_disk_bytes:
        raise DiskFullError("The local disk is nearly full.")
    return block


def exportable(name: str, tasks: Sequence[Task]) -> list[Task]:
    """Return persisted tasks in a form that the graph of a lazy output, such as a Dask array, does not compute again.

    Such a graph cannot refer to results that were persisted in this process, so they become constants.
    """
    if isinstance(current_backend(), LocalBackend):
        return [broadcast(name, result) for result in compute(tasks)]
    return list(tasks)
